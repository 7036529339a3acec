"""The scores that training draws on. Each pair is matched when it is first needed, and only once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError
from birdgpu.core.hdf5 import open_file, open_hdf5
from birdgpu.extraction.extractors import VERSION, BestScores
from birdgpu.extraction.ledger import arrays_of
from birdgpu.extraction.scores import Scores, read_block
from birdgpu.learning.examples import Indices
from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import PART_VERSION, ResultStore, read_audio_files, skipping_damage
from birdgpu.pipeline.stored_images import StoredImages
from birdgpu.spectrogram.settings import Settings
from birdgpu.templates.bank import Bank
from birdgpu.templates.origins import row_batches


class ScoreSource(Protocol):
    def ensure(self, bank: Bank, rows: Indices) -> None:
        """Make these rows ready to be read against these templates."""

    def read(self, rows: Indices, ids: Sequence[str]) -> NDArray[np.float32]:
        """Return a new array of these rows × the templates with these ids."""


class MatrixSource:
    """Scores in memory: the examples' `rows` (by default 0, 1, …) × the templates with `ids`."""

    def __init__(self, matrix: NDArray[np.float32], ids: Sequence[str], rows: Indices | None = None) -> None:
        self._rows = {
            row: place for place, row in enumerate(range(len(matrix)) if rows is None else rows.tolist())
        }
        self._matrix, self._columns = matrix, {id_: column for column, id_ in enumerate(ids)}

    def ensure(self, bank: Bank, rows: Indices) -> None:
        if missing := len(set(bank.ids).difference(self._columns)):
            raise BirdgpuError(f"the scores lack {missing:,} of the bank's templates")

    def read(self, rows: Indices, ids: Sequence[str]) -> NDArray[np.float32]:
        columns = np.array([self._columns[id_] for id_ in ids], np.intp)
        places = np.array([self._rows[row] for row in rows.tolist()], np.intp)
        scores = np.empty((len(places), len(columns)), np.float32)
        for place, row in zip(places.tolist(), scores, strict=True):  # several times as fast as `np.ix_`
            row[:] = self._matrix[place].take(columns)
        return scores


@dataclass(eq=False)
class _Matrix:
    """The stored scores against one list of templates, which may lie in many files."""

    columns: dict[str, int]
    parts: Indices  # for each example, its file's place in `paths`, or -1
    rows: Indices  # and its row there
    paths: list[Path] = field(default_factory=list)


class StoredScores:
    """The store's part files and the user's scores file, read as one matrix of examples × templates.

    `files` has one entry per example, and is kept up to date with what the decoders find. One with an `error`
    is not tried again. The user's file is never written to.
    """

    def __init__(
        self,
        files: list[AudioFile],
        settings: Settings,
        runner: Runner,
        store: ResultStore,
        images: StoredImages | None = None,
    ) -> None:
        self._images = images
        self._files, self._settings, self._runner, self._store = files, settings, runner, store
        self._rows_by_digest = defaultdict(list)
        for row, file in enumerate(files):
            self._rows_by_digest[file.digest].append(row)
        self._matrices: dict[str, _Matrix] = {}
        self._parts_read: set[Path] = set()
        self.duration_s = np.full(len(files), np.nan)
        self.unreadable: dict[int, str] = {}
        self.truncated: dict[int, str] = {}
        self.matched = 0
        self._add_parts()

    def add_scores(self, scores: Scores) -> None:
        if scores.settings != self._settings:
            raise BirdgpuError(f"{scores.path}: was made with other settings than the bank (match it again)")
        if scores.has_windows:
            raise BirdgpuError(
                f"{scores.path}: holds windows or segments, and training needs whole recordings (match them)"
            )
        self._add(str(scores.path), scores.file, scores.records)

    def ensure(self, bank: Bank, rows: Indices) -> None:
        alike = defaultdict(list)
        for column, id_ in enumerate(bank.ids):
            alike[tuple(matrix for matrix in self._matrices.values() if id_ in matrix.columns)].append(column)
        lacking: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for holders, columns in alike.items():
            held = np.any([matrix.parts[rows] >= 0 for matrix in holders], axis=0) | np.zeros(len(rows), bool)
            lacking[tuple(rows[~held].tolist())] += columns
        for missing, columns in lacking.items():
            if wanted := [row for row in missing if not self._files[row].error]:
                self._match(bank if len(columns) == len(bank) else bank.subset(sorted(columns)), wanted)
            self.unreadable |= {row: self._files[row].error for row in missing if self._files[row].error}

    def read(self, rows: Indices, ids: Sequence[str]) -> NDArray[np.float32]:
        scores = np.full((len(rows), len(ids)), np.nan, np.float32)
        for matrix in self._matrices.values():
            columns = np.array([matrix.columns.get(id_, -1) for id_ in ids], np.intp)
            across, parts = np.flatnonzero(columns >= 0), matrix.parts[rows]
            for part in np.unique(parts[parts >= 0]) if len(across) else ():
                with open_hdf5(matrix.paths[part]) as file:
                    for down in row_batches(np.flatnonzero(parts == part), len(across)):
                        block = read_block(
                            arrays_of(file)["scores"], matrix.rows[rows[down]], columns[across]
                        )
                        scores[np.ix_(down, across)] = block
        if (lost := np.isnan(scores.sum(axis=1))).any():
            name = self._files[rows[lost.argmax()]].name
            raise BirdgpuError(f"{name}: changed or went missing during training (run the command again)")
        return scores

    def _match(self, bank: Bank, rows: list[int]) -> None:
        extractor = BestScores(bank)
        extractor.attributes["scores_version"] = VERSION
        files = self._runner.run(
            extractor, [self._files[row] for row in rows], self._store, images=self._images
        )
        for row, file in zip(rows, files, strict=True):
            self._files[row] = file
        self.matched += len(bank) * sum(not file.error for file in files)
        self._add_parts()

    def _add_parts(self) -> None:
        for path in sorted(set(self._store.parts()) - self._parts_read):
            self._parts_read.add(path)
            with skipping_damage(path), open_file(path, None, PART_VERSION) as part:
                made_with = part.attrs.get("scores_version"), part.attrs.get("settings")
                if made_with == (VERSION, self._settings.to_json()):
                    self._add(part.attrs["templates_key"], part, read_audio_files(part))

    def _add(self, key: str, file: h5py.File, records: Sequence[AudioFile]) -> None:
        """Rows are found by digest, so those of a recording that has changed do not count."""
        if key not in self._matrices:
            columns = {id_.decode(): column for column, id_ in enumerate(file["templates"][()].tolist())}
            self._matrices[key] = _Matrix(columns, *np.full((2, len(self._files)), -1))
        matrix = self._matrices[key]
        for theirs, record in enumerate(records):
            for row in () if record.error else self._rows_by_digest.get(record.digest, ()):
                matrix.parts[row], matrix.rows[row] = len(matrix.paths), theirs
                self.duration_s[row] = record.duration_s
                if record.truncated:
                    self.truncated[row] = record.truncated
        matrix.paths.append(Path(file.filename))
