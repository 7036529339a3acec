"""`birdgpu predict`: species for new recordings, and the table that holds them."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from birdgpu.core.errors import BirdgpuError, UsageError
from birdgpu.core.files import StrPath, check_output, refuse_input_as_output
from birdgpu.core.resources import DECODE_TIMEOUT_S, Device, Devices, Progress, Resources, no_progress
from birdgpu.extraction.extractors import BestScores, Windows, WindowScores
from birdgpu.formats.audio import detect_format, file_of, find_recordings, read_file_table, recordings_by_row
from birdgpu.formats.cells import escape_cell, read_decimal, unescape_cell
from birdgpu.formats.memory import Audio, as_path, as_paths, dataframe
from birdgpu.formats.paths import AudioFolder, places_of
from birdgpu.formats.table import Row, Table, column_key, read_table, write_table
from birdgpu.learning.examples import Indices
from birdgpu.learning.features import EMBEDDINGS, Embeddings, FeatureSet, feature_sets
from birdgpu.learning.model import Model
from birdgpu.learning.model_file import load_model
from birdgpu.learning.species_filter import SpeciesFilter, value_of
from birdgpu.pipeline.audio_file import AudioFile, locate
from birdgpu.pipeline.dataset import read_dataset
from birdgpu.pipeline.extractor import Arrays
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore, work_folder

if TYPE_CHECKING:
    from pandas import DataFrame

_NUMBER = re.compile(r"[-+]?[.,]?\d")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """A score for each species in each recording."""

    files: tuple[str, ...]
    species: tuple[str, ...]
    scores: NDArray[np.float32]  # files × species, in [0, 1]; a row of NaN for an unreadable recording

    def __repr__(self) -> str:
        return f"<Predictions of {len(self.species):,} species in {len(self.files):,} recordings>"

    def to_dataframe(self) -> "DataFrame":
        """Return one column per species, indexed by file."""
        return dataframe(self.scores, {"file": self.files}, self.species)


def write_predictions(predictions: Predictions, path: StrPath, *, overwrite: bool = False) -> None:
    """Write a CSV table. An unreadable recording has empty cells, which no one can take for an absence."""
    rows = (
        [file, *([None] * len(scores) if np.isnan(scores).any() else scores)]
        for file, scores in zip(predictions.files, predictions.scores, strict=True)
    )
    write_table(path, ["file", *predictions.species], rows, overwrite=overwrite)


def read_predictions(path: StrPath) -> Predictions:
    """Read what `write_predictions` wrote, or a spreadsheet has saved since."""
    keys = [key for key in read_table(path, ["file"], header_only=True).headings if key != "file"]
    table = read_file_table(Path(path), (), keys)  # named, a column may not appear twice
    notes = [key for key in keys if not any(_NUMBER.match(row.cells[key]) for row in table.rows)]
    if not (keys := [key for key in keys if key not in notes]):
        raise BirdgpuError(
            f"{path}: holds no predictions (it needs a file column, then one column per species)"
        )
    for key in notes:
        logger.warning('%s: the column "%s" holds no scores, and is left out', path, table.headings[key])
    scores = np.array([_scores_of(table, row, keys) for row in table.rows], np.float32)
    files = tuple(unescape_cell(row.cells["file"]) for row in table.rows)
    return Predictions(files, tuple(unescape_cell(table.headings[key]) for key in keys), scores)


def check_species_names(species: Sequence[str]) -> None:
    """Refuse names that a table's header could not tell apart."""
    seen = {"file": "file", "": ""}
    for name in species:
        if (key := column_key(escape_cell(name))) in seen:
            other = (
                f"cannot be told from {seen[key]!r} in a table's header" if key else "cannot head a column"
            )
            raise BirdgpuError(f"the species {name!r} {other} (spell it the same, or rename it)")
        seen[key] = name


def _scores_of(table: Table, row: Row, keys: Sequence[str]) -> list[float]:
    if not any(row.cells[key] for key in keys):
        return [np.nan] * len(keys)
    scores = []
    for key in keys:
        try:
            scores.append(read_decimal(row.cells[key]))
            if not 0 <= scores[-1] <= 1:
                raise ValueError
        except ValueError:
            cause = f'{row.cells[key]!r} under "{table.headings[key]}" is not a score from 0 to 1'
            raise table.error(row, cause) from None
    return scores


_BATCH_SCORES = 1 << 25


@dataclass(frozen=True)
class Identification:
    """Predictions, and the cause for each recording that has none or was read only in part."""

    predictions: Predictions
    unreadable: dict[str, str]
    truncated: dict[str, str]


def predict_recordings(
    model: Model | StrPath,
    audio: Audio,
    output: StrPath | None = None,
    *,
    audio_dir: StrPath | None = None,
    features: StrPath | None = None,
    species_filter: SpeciesFilter | None = None,
    overwrite: bool = False,
    engine: str = "auto",
    threads: int | None = None,
    device: Device = None,
    devices: Devices = None,
    scheduler: str | None = None,
    decode_timeout_s: float = DECODE_TIMEOUT_S,
    progress: Progress = no_progress,
) -> Identification:
    """Match recordings against the model's templates, and score every species.

    There is one row for each recording that is listed, except that the table in `output` has each once.
    `audio_dir` is where the recordings of tables are, if not beside them. `features` is the file of their
    embeddings, if the model needs them. In a recording that is longer than the model's `window_s`, each
    species gets the score of its best window.
    `species_filter` zeroes the species that cannot occur, and is by default the model's own. Its column is
    read from the tables or metadata in `audio`. The rest is as in `match_recordings`.
    A run with an `output` keeps its scores in OUTPUT.work until it succeeds, and resumes from them.
    """
    resources = Resources(engine, threads, device, devices, scheduler, decode_timeout_s, progress)
    audio = as_paths(audio)
    if output is not None:
        refuse_input_as_output(output, [model, features, *audio])
        check_output(output, overwrite=overwrite)
    with Runner(resources) as runner:
        runner.warm_up(audio)
        model = model if isinstance(model, Model) else load_model(model)
        paths = (recordings_by_row if output is None else find_recordings)(audio, audio_dir)
        if output is not None:
            refuse_input_as_output(output, paths)
        allowed = _allowed(model, species_filter, audio, audio_dir, paths)
        sets = sets_for(model, features, paths)
        with work_folder(output) as store:
            files, scores = _predict(model, locate(paths), sets, runner, store)
            if all(file.error for file in files):
                others = f" (nor could the other {len(files) - 1:,})" * (len(files) > 1)
                raise BirdgpuError(f"{files[0].name} could not be read{others}: {files[0].error}")
            predictions = Predictions(tuple(map(str, paths)), model.species, scores * allowed)
            if output is not None:
                store.check()
                write_predictions(predictions, output, overwrite=overwrite)
    if seen := sum(model.trained_on(file.digest) for file in files):
        logger.warning(
            "the model was trained on %s of these recordings, whose scores say nothing of its accuracy "
            "(`birdgpu crossval` measures that)",
            f"{seen:,}",
        )
    unreadable = {file.name: file.error for file in files if file.error}
    return Identification(predictions, unreadable, {f.name: f.truncated for f in files if f.truncated})


@dataclass(frozen=True, eq=False)
class Rows:
    """What a model reads of a recording: one row, or one per window."""

    scores: NDArray[np.float32]
    features: NDArray[np.float32]
    duration_s: NDArray[np.float64]
    arrays: Arrays = field(default_factory=dict)  # all that the extractor gave


def join_rows(recordings: Sequence[Rows]) -> tuple[Rows, Indices]:
    """Return the rows of all these recordings, and the first row of each."""
    columns = zip(*((rows.scores, rows.features, rows.duration_s) for rows in recordings), strict=True)
    scores, features, duration_s = map(np.concatenate, columns)
    return Rows(scores, features, duration_s), np.cumsum([0, *(len(rows.scores) for rows in recordings[:-1])])


def sets_for(model: Model, features: StrPath | None, paths: Sequence[Path]) -> dict[str, FeatureSet]:
    """Open the feature sets that the model needs for these recordings."""
    if model.embedding_features and features is None:
        raise UsageError(
            f"this model was trained with vectors of {model.embedding_features // 2:,} numbers, and needs "
            "them for these recordings too (name their file of features)"
        )
    if features is not None and not model.embedding_features:
        logger.warning("the model reads no embeddings, so %s is not used", features)
    smile = model.smile_version if model.smile_features else None
    sets = feature_sets(smile, features if model.embedding_features else None, paths)
    if isinstance(given := sets.get(EMBEDDINGS), Embeddings) and given.width != model.embedding_features:
        raise BirdgpuError(
            f"{features}: its vectors have {given.width // 2:,} numbers, and the model was trained with "
            f"{model.embedding_features // 2:,} (compute them as for training)"
        )
    return sets


def overlapping_windows(length_s: float) -> Windows:
    """Windows overlap by half, so that a song on the edge of one lies whole in another."""
    return Windows(length_s, length_s / 2)


def read_rows(
    model: Model,
    files: Sequence[AudioFile],
    sets: Mapping[str, FeatureSet],
    runner: Runner,
    store: ResultStore,
    *,
    positions: bool = False,
) -> tuple[list[AudioFile], Iterator[Rows | None]]:
    """Match the recordings. Return the files as they were found, and the rows of those without an error."""
    extractor = BestScores(model.bank, positions=positions)
    if model.window_s is not None:
        # Only the best window counts, so it hardly matters which of two a match on the edge falls in.
        run = math.ceil(min(model.window_s, model.bank.settings.piece_s) / model.bank.settings.column_s / 2)
        extractor = WindowScores(
            model.bank, overlapping_windows(model.window_s), positions=positions, run=run
        )
    files, whole = runner.run(extractor, files, store), np.empty((len(files), 0), np.float32)
    for feature_set in sets.values():
        features, again = feature_set.features(files, runner, store)
        files = [
            new if new.error and not file.error else file for file, new in zip(files, again, strict=True)
        ]
        whole = np.hstack([whole, features])

    def rows_of(file: AudioFile, arrays: Arrays, features: NDArray[np.float32]) -> Rows | None:
        if file.error:
            return None
        if len(scores := arrays["scores"]) == 1:
            return Rows(scores, features[None], np.array([file.duration_s]), arrays)
        starts_s, ends_s = arrays["window_start_s"], arrays["window_end_s"]
        features = np.tile(features, (len(scores), 1))
        if isinstance(embeddings := sets.get(EMBEDDINGS), Embeddings):
            features[:, -embeddings.width :] = embeddings.in_windows(file, starts_s, ends_s)
        return Rows(scores, features, ends_s - starts_s, arrays)

    return files, map(rows_of, files, store.read(extractor, files), whole)


def _predict(
    model: Model, files: list[AudioFile], sets: Mapping[str, FeatureSet], runner: Runner, store: ResultStore
) -> tuple[list[AudioFile], NDArray[np.float32]]:
    """Return the files as they were found, and each species' best window, or NaN for an unreadable file."""
    files, recordings = read_rows(model, files, sets, runner, store)
    runner.stop_decoders()
    scores = np.full((len(files), len(model.species)), np.nan, np.float32)
    limit = _BATCH_SCORES // (len(model.bank) + len(model.members) * len(model.species))
    batch: dict[int, Rows] = {}
    count = 0
    with threadpool_limits(runner.resources.cores):
        for number, rows in enumerate(recordings):
            if rows is not None:
                batch[number], count = rows, count + len(rows.scores)
            if batch and (count >= limit or number == len(files) - 1):
                joined, firsts = join_rows(list(batch.values()))
                windows = model.predict(joined.scores, joined.features, duration_s=joined.duration_s)
                scores[list(batch)], batch, count = np.maximum.reduceat(windows, firsts), {}, 0
                runner.resources.progress("recordings identified", number + 1, len(files))
    return files, scores


def _allowed(
    model: Model,
    given: SpeciesFilter | None,
    audio: Sequence[StrPath],
    audio_dir: StrPath | None,
    paths: Sequence[Path],
) -> NDArray[np.bool_]:
    """Return recordings × species. The model's own lists are skipped where their column is missing."""
    if (lists := given or model.species_filter) is None:
        return np.ones((1, 1), bool)
    values: dict[tuple[str, str], str] = {}
    for source in map(as_path, audio if lists.column else ()):
        if cells := _column_of(source, audio_dir, lists.column or ""):
            values |= zip(places_of(cells), cells.values(), strict=True)
        elif given:
            raise UsageError(
                f"{source}: a list for each {lists.column} needs a table with the columns "
                f'"file" and "{lists.column}"'
            )
    if lists.column and not values:
        logger.warning('no table gives the recordings\' "%s", so no species is ruled out', lists.column)
    return lists.allowed(model.species, [values.get(place, "") for place in places_of(paths)])


def _column_of(source: Path, audio_dir: StrPath | None, column: str) -> dict[Path, str]:
    """Return the cells of a table's column, or of an archive's metadata, by recording, if it has them."""
    key, kind = column_key(column), detect_format(source)
    if kind in ("table", "annotations"):
        with suppress(BirdgpuError):  # as in Kaggle's metadata, which has no "file" column
            table = read_file_table(source, [key])
            folder = None if audio_dir is None else AudioFolder(audio_dir)
            return {file_of(table, row, folder): row.cells[key] for row in table.rows}
    if kind in ("table", "archive", "folder"):
        with suppress(BirdgpuError):
            cells = {
                recording.path: value_of(recording, column) for recording in read_dataset(source, audio_dir)
            }
            return cells if any(cells.values()) else {}
    return {}
