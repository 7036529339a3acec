"""What a model is made of, and the two presets."""

import json
from dataclasses import asdict, dataclass

from birdgpu.core.errors import UsageError
from birdgpu.spectrogram.settings import VIEWS, check_views

COMBINERS = ("average", "blend", "ols", "genetic")
_MAXIMUM = {"trees": 100_000, "folds": 1000, "bagging_sets": 1000}


@dataclass(frozen=True)
class Recipe:
    """Every choice that shapes a model. Change a preset with `dataclasses.replace`."""

    views: tuple[str, ...] = VIEWS
    patches: bool = True  # cut patches at several resolutions of those views, instead of calls
    per_species: int | None = None  # sounds to cut for a species; None follows from `max_templates`
    per_recording: int = 30  # the most calls from one recording, without patches
    max_templates: int | None = 40_000
    max_landmarks: int = 4096

    ridge: bool = True
    smile: bool = False

    folds: int = 5
    trees: int = 8  # in each fold
    max_features: tuple[int, ...] = (30,)
    min_samples_split: tuple[int, ...] = (5,)
    max_negatives: int | None = 1000  # recordings of other species that one forest sees
    template_counts: tuple[int, ...] = (50,)  # the second pass tries the top so many; () skips it
    smile_counts: tuple[int, ...] = (50, 100, 150, 500, 3000, 8541)
    fine_search: bool = False

    bagging_sets: int = 0
    bagging_size: float = 1.0  # of each later set, per species, against the first
    bagging_auc: float = 0.98
    bagging_by: str | None = None  # a metadata column

    combine: str = "blend"
    shrinkage: float = 100.0  # a species' own blend counts for half once it has so many recordings
    calibrate: bool = True
    list_by: str | None = None  # a metadata column; a species scores 0 under a value that it never had
    seed: int = 0

    def __post_init__(self) -> None:
        check_views(self.views)
        if self.combine not in COMBINERS:
            raise UsageError(f"combine must be one of {', '.join(COMBINERS)}, not {self.combine!r}")
        if not (self.views and self.max_features and self.min_samples_split):
            raise UsageError("views, max_features and min_samples_split each need at least one value")
        minimum = {"folds": 2, "min_samples_split": 2, "bagging_sets": 0, "shrinkage": 0, "seed": 0}
        for name, value in vars(self).items():
            for number in value if isinstance(value, tuple) else (value,):
                if type(number) is int and number < minimum.get(name, 1):
                    raise UsageError(f"{name} must be {minimum.get(name, 1)} or more, not {number}")
                if type(number) is int and number > _MAXIMUM.get(name, number):
                    raise UsageError(f"{name} must be at most {_MAXIMUM[name]:,}, not {number:,}")
        if not 0 < self.bagging_auc <= 1:
            raise UsageError(f"bagging_auc must be above 0 and at most 1, not {self.bagging_auc}")
        if not 0 < self.bagging_size <= 1000:
            raise UsageError(f"bagging_size must be above 0 and at most 1000, not {self.bagging_size}")
        if self.seed >= 2**31:
            raise UsageError(f"seed must be under {2**31:,}")

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


RECIPES = {
    "default": Recipe(),
    "paper": Recipe(
        views=("linear",),
        patches=False,
        per_species=262,
        per_recording=130,
        max_templates=None,
        ridge=False,
        smile=True,
        folds=10,
        trees=500,
        max_features=(10, 30),
        min_samples_split=(5, 10),
        max_negatives=None,
        template_counts=(10, 50, 100, 150, 500),
        bagging_sets=2,
        bagging_size=2.25,
        combine="ols",
        shrinkage=0.0,
        calibrate=False,
    ),
}
