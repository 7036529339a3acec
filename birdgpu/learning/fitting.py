"""Training on scores, wherever they come from: members, then bagging, then the blend."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import UsageError
from birdgpu.core.resources import Progress, no_progress
from birdgpu.ensemble.metrics import mean_auc, mean_average_precision
from birdgpu.extraction.extractors import MAX_WINDOW_S
from birdgpu.extraction.smile_statistics import SMILE_VERSION
from birdgpu.learning.bagging import CutFurther, SetSize, add_sets, size_of
from birdgpu.learning.combining import Combiner, fit_combiner
from birdgpu.learning.examples import DOMINANT, Examples
from birdgpu.learning.features import EMBEDDINGS, SMILE, Features
from birdgpu.learning.finishing import Calibration, calibrate
from birdgpu.learning.folds import assign_folds
from birdgpu.learning.gate import fit_gate
from birdgpu.learning.members import FeatureSubset, Members
from birdgpu.learning.model import Model, Tuning, finish
from birdgpu.learning.pruning import MEMBERS
from birdgpu.learning.recipe import COMBINERS, RECIPES, Recipe
from birdgpu.learning.score_sources import MatrixSource, ScoreSource
from birdgpu.learning.selection import tuning_auc
from birdgpu.learning.species_filter import species_filter_from
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore
from birdgpu.templates.bank import Bank, merge_banks


@dataclass(frozen=True, eq=False)
class Stage:
    """Some of the members, combined in one way: a step toward the model, or an alternative to it."""

    members: list[int]
    combiner: Combiner
    calibration: Calibration | None

    def apply(self, predictions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Finish the predictions of all members (members × recordings × species)."""
        return finish(self.combiner.apply(predictions[self.members]), self.calibration)


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model  # with every member and template; `pruned` drops those that it does not use
    stages: dict[str, Stage]  # the last is the model's own
    fit_stage: Callable[..., Stage]  # `_StageFitter.stage`, for other choices of members
    sets: list[SetSize]


def fit_model(
    examples: Examples,
    bank: Bank,
    source: ScoreSource,
    recipe: Recipe = RECIPES["default"],
    *,
    duration_s: NDArray[np.float64] | None = None,
    features: Features | None = None,
    cut_further: CutFurther | None = None,
    older_banks: Sequence[Bank] = (),
    compare: bool = False,
    runner: Runner | None = None,
    store: ResultStore | None = None,
    progress: Progress = no_progress,
) -> Fit:
    """Train on `examples`, whose scores against `bank` are in `source`. Nothing else bears on the model.

    With the examples' `duration_s`, a model with ridges also gets its gate and its length of window.
    `features` may hold the examples' "openSMILE" features and "embeddings". Bagging needs `cut_further`.
    `compare` adds a stage for each way to combine members, beside the recipe's. With a `runner` and a
    `store`, species are trained side by side, and an interrupted fit resumes.
    """
    features = {name: features[name] for name in (SMILE, EMBEDDINGS) if features and name in features}
    if recipe.smile != (SMILE in features):
        raise UsageError("pass openSMILE features if, and only if, the recipe takes them")
    examples = examples.split_lone_individuals()
    folds = assign_folds(examples.targets, examples.groups, recipe.folds, recipe.seed)
    members = Members(examples, folds, recipe, features, runner, store, progress)
    everyone, own_templates = np.arange(len(examples)), members.add_bank(bank)
    source.ensure(bank, examples.rows)

    first, gate, window_s = source, None, None
    if recipe.ridge:  # which reads the whole matrix many times
        first = _in_memory(source, examples, bank)
        kept = members.add_ridges(first)
        own_templates = [own[kept[own - members.first_template]] for own in own_templates]
        if duration_s is not None:
            # Embeddings can be sure of a call that the ridges on templates miss.
            ridge = None if EMBEDDINGS in features else members.names.index(MEMBERS[1])
            gate = fit_gate(examples, bank, first, kept, ridge)
            window_s = None if recipe.smile else _window_s(duration_s[examples.real], bank)
    subsets = {species: FeatureSubset(everyone, own) for species, own in enumerate(own_templates)}
    selected = members.add_forests("templates", subsets, first, recipe.template_counts)
    del first
    sets, selected_smile = [size_of(1, bank, examples, subsets)], None
    on_templates = len(members.names)
    if SMILE in features:
        subsets = dict.fromkeys(subsets, FeatureSubset(everyone, members.columns_of(SMILE)))
        selected_smile = members.add_forests(SMILE, subsets, source, recipe.smile_counts)
    if EMBEDDINGS in features:
        members.add_embeddings()
    if not members.names:
        raise UsageError("none of the bank's templates belongs to a species of the dataset")

    fitter, unbagged = _StageFitter(members, recipe), len(members.names)
    stages = {name: fitter.stage([member], "average") for member, name in enumerate(members.names)}
    if features and on_templates:
        stages[f"blend without {' and '.join(features)}"] = fitter.stage(range(on_templates), "blend")
    if recipe.bagging_sets or older_banks:
        stages["blend without bagging"] = so_far = fitter.stage(range(unbagged), "blend")
        aucs = fitter.aucs(so_far.apply(np.stack(members.predictions)))
        weak = np.flatnonzero(aucs < recipe.bagging_auc).tolist()
        sets += add_sets(members, selected, weak, source, recipe, cut_further, older_banks, selected_smile)
    for method in [other for other in COMBINERS if compare and other != recipe.combine] + [recipe.combine]:
        stages[method] = fitter.stage(range(len(members.names)), method)

    model = Model(
        species=examples.species,
        bank=merge_banks(members.banks) if len(members.banks) > 1 else bank,
        smile_version=SMILE_VERSION,
        smile_features=members.feature_sets.get(SMILE, 0),
        embedding_features=members.feature_sets.get(EMBEDDINGS, 0),
        window_s=window_s,
        members=tuple(members.names),
        ridges=tuple(members.ridges),
        forests=dict(sorted(members.forests.items())),
        combiner=stages[recipe.combine].combiner,
        calibration=stages[recipe.combine].calibration,
        gate=gate and gate.renumbered(members.first_template + np.arange(len(bank))),
        recipe=json.loads(recipe.to_json()),
        tuning=fitter.tuning(stages),
        species_filter=species_filter_from(examples.recordings, recipe.list_by) if recipe.list_by else None,
    )
    return Fit(model, stages, fitter.stage, sets)


def _window_s(duration_s: NDArray[np.float64], bank: Bank) -> float:
    """Return a length that most training recordings stay within. Best scores grow with the time searched."""
    return float(np.clip(np.quantile(duration_s, 0.9), bank.settings.max_template_s, MAX_WINDOW_S))


def _in_memory(source: ScoreSource, examples: Examples, bank: Bank) -> ScoreSource:
    if isinstance(source, MatrixSource):
        return source
    return MatrixSource(source.read(examples.rows, bank.ids), bank.ids, examples.rows)


class _StageFitter:
    """Fits and scores combinations of the members, on their out-of-fold predictions."""

    def __init__(self, members: Members, recipe: Recipe) -> None:
        self._members, self._recipe, self._examples = members, recipe, members.examples
        # Out of fold, a species with one recording is predicted by models that never saw it.
        self._tunable = self._examples.individuals_per_species() > 1

    def stage(self, chosen: Sequence[int], method: str, *, calibrated: bool = True) -> Stage:
        recipe, targets = self._recipe, self._examples.targets
        predictions = np.stack([self._members.predictions[member] for member in chosen])
        # Generated noise would give weight to the members that reject it, and not to those that rank species.
        rows = self._examples.real if method == "blend" else slice(None)
        combiner = fit_combiner(
            method,
            predictions[:, rows],
            targets[rows],
            self._tunable,
            shrinkage=recipe.shrinkage,
            seed=recipe.seed,
        )
        stage = Stage(list(chosen), combiner, None)
        if not (calibrated and recipe.calibrate):
            return stage
        return replace(stage, calibration=calibrate(combiner.apply(predictions), targets, self._tunable))

    def aucs(self, predictions: NDArray[np.float32]) -> NDArray[np.float64]:
        real = self._examples.real
        columns = zip(predictions[real].T, self._examples.targets[real].T, strict=True)
        return np.where(self._tunable, [tuning_auc(*column) for column in columns], np.nan)

    def tuning(self, stages: dict[str, Stage]) -> Tuning:
        examples, predictions = self._examples, np.stack(self._members.predictions)
        real = examples.subset(np.flatnonzero(examples.real))
        truth, figures = (real.targets == DOMINANT) & self._tunable, []
        for stage in stages.values():
            scores = stage.apply(predictions)
            figures.append(
                [metric(scores[examples.real], truth) for metric in (mean_auc, mean_average_precision)]
            )
        counts, max_features, min_samples_split = np.stack(self._members.choices, axis=1)
        return Tuning(
            recordings=tuple(str(recording.path) for recording in real.recordings),
            digests=real.digests,
            individuals=tuple(recording.individual for recording in real.recordings),
            targets=real.targets,
            predictions=scores[examples.real],
            auc=self.aucs(scores),
            stages=tuple(stages),
            stage_auc=np.array(figures)[:, 0],
            stage_map=np.array(figures)[:, 1],
            member_auc=np.array([self.aucs(member) for member in predictions]),
            feature_counts=counts,
            max_features=max_features,
            min_samples_split=min_samples_split,
        )
