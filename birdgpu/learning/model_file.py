"""The model file: plain HDF5 arrays, each with a checksum. It is in format version 2, and 1 is read too.

The attributes hold the format version, the settings and the recipe. Features are numbered in the order
openSMILE, embeddings, templates.

/species, /members    Their names.
/window_s             The window in which a long recording is scored, if any.
/smile_features       0 or 8,541. /smile_version is the version of those statistics.
/embedding_features   Twice the length of the user's vectors.
/bank                 The templates, laid out as in a bank file.
/forests              The nodes of all trees, depth first: `feature` (-1 at a leaf), `threshold`, `jump` to
                      the right child, and `value`. `sizes` counts each tree's nodes, `trees` each forest's
                      trees, and `places` gives its member and species.
/ridges/N             The `weights` of its `columns`, and the scales under `profiler`. A kernel ridge has
                      `landmarks` and their `dual` weights instead.
/combiner             Members × species `weights`, a `rule`, and for "ols" an `intercept`.
/calibration, /check  The constants of the curve and of the gate.
/species_lists        With `list_by`: the `column`, its `values`, and the `species` of each.
/tuning               The training recordings, their targets and out-of-fold predictions, AUC by species and
                      member, AUC and MAP by stage, and the chosen feature counts and grid points.
"""

import json
from typing import Any, TypeVar

import h5py
import numpy as np

from birdgpu.core.columns import read_column, write_columns
from birdgpu.core.errors import BirdgpuError
from birdgpu.core.files import StrPath
from birdgpu.core.hdf5 import DAMAGE, create_file, open_file
from birdgpu.learning.combining import Combiner, LinearCombiner
from birdgpu.learning.finishing import Calibration
from birdgpu.learning.forest import Forest, join_forests
from birdgpu.learning.gate import ConfidenceGate
from birdgpu.learning.kernel_ridge import KernelRidge, ScoreNormalizer
from birdgpu.learning.model import Model, Tuning
from birdgpu.learning.ridge import Profiler, Ridge
from birdgpu.learning.species_filter import SpeciesFilter
from birdgpu.templates.bank import read_bank, write_bank

FORMAT_VERSION = 2

Part = TypeVar("Part")


def _datasets(names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names.split()} | renamed


# For each part, attribute -> dataset. The dataset names are the file format, and never follow a rename.
# An attribute that is None is not stored, and one without a dataset takes its default.
_DATASETS: dict[type, dict[str, str]] = {
    Model: _datasets("species members smile_features smile_version embedding_features window_s"),
    Combiner: _datasets("weights rule"),
    LinearCombiner: _datasets("weights rule intercept"),
    Calibration: _datasets("stretch gain offset"),
    ConfidenceGate: _datasets(
        "sizes columns weights offsets per_log_second steepness by_row member stretch gain min_support "
        "support_per_log_second",
        threshold="bar",
        shrink_to="doubted",
    ),
    Tuning: _datasets(
        "recordings digests individuals targets predictions auc stages stage_auc stage_map member_auc "
        "feature_counts max_features min_samples_split"
    ),
    Ridge: _datasets("members columns weights intercept"),
    Profiler: _datasets("view_sizes view_weights sharpness z_mean z_scale mean scale"),
    KernelRidge: _datasets("members columns landmarks dual intercept term_sizes term_places term_weights"),
    ScoreNormalizer: _datasets("power mean scale pools pool_mean pool_scale"),
    Forest: _datasets("sizes feature threshold jump value"),
}
# The model's attribute, its group and its type.
_GROUPS = (
    ("combiner", "combiner", Combiner),
    ("calibration", "calibration", Calibration),
    ("gate", "check", ConfidenceGate),
    ("tuning", "tuning", Tuning),
)


def save_model(model: Model, path: StrPath, *, overwrite: bool = False) -> None:
    """Write a model file, which appears whole or not at all."""
    with create_file(path, "model", FORMAT_VERSION, overwrite=overwrite) as file:
        file.attrs.update(
            settings=model.bank.settings.to_json(), recipe=json.dumps(model.recipe, sort_keys=True)
        )
        write_columns(file, _columns(model))
        write_bank(file.create_group("bank"), model.bank)
        for attribute, group, _ in _GROUPS:
            if (part := getattr(model, attribute)) is not None:
                write_columns(file.create_group(group), _columns(part))
        if model.species_filter is not None:
            _write_species_lists(file.create_group("species_lists"), model.species_filter)
        ridges = file.create_group("ridges")
        for number, ridge in enumerate(model.ridges):
            profiler = ridge.profiler if isinstance(ridge, Ridge) else ridge.normalizer
            write_columns(ridges.create_group(f"{number}/profiler"), _columns(profiler))
            write_columns(ridges[str(number)], _columns(ridge))
        if forests := list(model.forests.values()):
            index = {
                "places": np.array(list(model.forests)),
                "trees": np.array([len(forest.sizes) for forest in forests]),
            }
            write_columns(file.create_group("forests"), _columns(join_forests(forests)) | index)


def load_model(path: StrPath) -> Model:
    """Read a model file. It holds no code, and needs no scikit-learn."""
    with open_file(path, "model", FORMAT_VERSION) as file:
        try:
            parts: dict[str, Any] = {"calibration": None, "gate": None}
            parts |= {name: _read(kind, file[group]) for name, group, kind in _GROUPS if group in file}
            if "combiner/intercept" in file:
                parts["combiner"] = _read(LinearCombiner, file["combiner"])
            if "species_lists" in file:
                parts["species_filter"] = _read_species_lists(file["species_lists"])
            return _read(
                Model,
                file,
                bank=read_bank(file["bank"]),
                ridges=tuple(_read_ridge(file["ridges"][name]) for name in file["ridges"]),
                forests=_read_forests(file["forests"]) if "forests" in file else {},
                recipe=json.loads(file.attrs["recipe"]),
                **parts,
            )
        except DAMAGE as error:
            raise BirdgpuError(
                f"{path}: the model is damaged: {error} (copy it or train it again)"
            ) from error


def _read_ridge(group: h5py.Group) -> Ridge | KernelRidge:
    if "landmarks" in group:
        return _read(KernelRidge, group, normalizer=_read(ScoreNormalizer, group["profiler"]))
    return _read(Ridge, group, profiler=_read(Profiler, group["profiler"]))


def _read_forests(group: h5py.Group) -> dict[tuple[int, int], Forest]:
    joined = _read(Forest, group)
    tree_ends = np.cumsum(read_column(group, "trees"))[:-1]
    node_ends = np.cumsum(joined.sizes, dtype=np.int64)[tree_ends - 1]
    parts = {
        name: np.split(values, tree_ends if name == "sizes" else node_ends)
        for name, values in vars(joined).items()
    }
    return {
        (member, species): Forest(**{name: values[number] for name, values in parts.items()})
        for number, (member, species) in enumerate(read_column(group, "places").tolist())
    }


def _write_species_lists(group: h5py.Group, lists: SpeciesFilter) -> None:
    species = [";".join(sorted(names)) for names in lists.species.values()]
    write_columns(group, {"column": lists.column, "values": list(lists.species), "species": species})


def _read_species_lists(group: h5py.Group) -> SpeciesFilter:
    lists = zip(read_column(group, "values"), read_column(group, "species"), strict=True)
    species = {value: frozenset(names.split(";")) for value, names in lists}
    return SpeciesFilter(species, read_column(group, "column"), complete=False)


def _columns(part: Any) -> dict[str, Any]:
    values = {dataset: getattr(part, name) for name, dataset in _DATASETS[type(part)].items()}
    return {dataset: value for dataset, value in values.items() if value is not None}


def _read(kind: type[Part], group: h5py.Group, **others: Any) -> Part:
    stored = {name: dataset for name, dataset in _DATASETS[kind].items() if dataset in group}
    return kind(**{name: read_column(group, dataset) for name, dataset in stored.items()}, **others)
