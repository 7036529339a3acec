"""Feature sets that a model reads beside its templates' scores: openSMILE's, and the user's embeddings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError
from birdgpu.core.files import StrPath
from birdgpu.formats.paths import PathResolver
from birdgpu.formats.vectors import read_vectors
from birdgpu.learning.examples import Indices
from birdgpu.pipeline.audio_file import AudioFile, locate

if TYPE_CHECKING:
    from birdgpu.pipeline.runner import Runner
    from birdgpu.pipeline.store import ResultStore

SMILE = "openSMILE"
EMBEDDINGS = "embeddings"

Features = Mapping[str, NDArray[np.float32]]
"""Recordings × features, by the name of their set."""


class FeatureSet(Protocol):
    def features(
        self, files: Sequence[AudioFile], runner: "Runner", store: "ResultStore"
    ) -> tuple[NDArray[np.float32], list[AudioFile]]:
        """Return files × features, and the files as found, with an `error` where the set failed."""


class Embeddings:
    """The user's vectors for some recordings. A recording's features are their mean and their maximum."""

    def __init__(self, path: StrPath, recordings: Sequence[Path]) -> None:
        """Refuse recordings that have no vector, unless they are missing themselves."""
        self.path, self._vectors = path, read_vectors(path)
        self.width = 2 * self._vectors.values.shape[1]
        folder, written = self._vectors.folder, self._vectors.files
        resolved = PathResolver(dict.fromkeys(recordings)).resolve_all({folder / n: n for n in written})
        meant = {
            name: locate([recording])[0].location
            for name in set(written)
            if (recording := resolved.get(folder / name))
            # Recorders name files by time, so one in a folder of another name may be another site's.
            and ((folder / name).is_file() or name.parent.name in ("", recording.absolute().parent.name))
        }
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(written):
            self._rows[meant.get(name, "")].append(row)
        files = locate(recordings)
        if lacking := [
            f.name for f in files if not self._rows[f.location] and (f.waveform or f.path.exists())
        ]:
            raise BirdgpuError(
                f"{path}: has no vector for {len(lacking):,} of the recordings, such as {lacking[0]} "
                f"(add them, or leave those recordings out; it names recordings like {written[0]})"
            )

    def features(
        self, files: Sequence[AudioFile], runner: "Runner", store: "ResultStore"
    ) -> tuple[NDArray[np.float32], list[AudioFile]]:
        pooled = np.full((len(files), self.width), np.nan, np.float32)
        for row, file in zip(pooled, files, strict=True):
            if rows := self._rows[file.location]:
                row[:] = _pool(self._vectors.values[rows])
        cause = f"has no vector in {self.path}"
        return pooled, [f if f.error or self._rows[f.location] else f.unreadable(cause) for f in files]

    def in_windows(
        self, file: AudioFile, starts_s: NDArray[np.float64], ends_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return windows × features, from the vectors whose middle is in each, or else from all."""
        rows = self._rows[file.location]
        values, middles = self._vectors.values[rows], self._vectors.spans[rows].mean(axis=1)
        order = np.argsort(middles, kind="stable")  # with the vectors that have no time last
        firsts, ends = np.searchsorted(middles[order], [starts_s, np.append(ends_s[:-1], np.inf)])
        pooled = np.tile(_pool(values), (len(starts_s), 1))
        for window in np.flatnonzero(ends > firsts):
            pooled[window] = _pool(values[order[firsts[window] : ends[window]]])
        return pooled


def _pool(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.concatenate([values.mean(axis=0), values.max(axis=0)])


def feature_sets(
    smile_version: int | None, features: StrPath | None, recordings: Sequence[Path]
) -> dict[str, FeatureSet]:
    """Open the sets, in the order of a model's columns. What is missing is an error before any work."""
    sets: dict[str, FeatureSet] = {}
    if smile_version is not None:
        from birdgpu.extraction.smile import SmileStatistics

        sets[SMILE] = SmileStatistics(smile_version)
    if features is not None:
        sets[EMBEDDINGS] = Embeddings(features, recordings)
    return sets


def feature_columns(widths: Mapping[str, int]) -> dict[str, Indices]:
    ends = np.cumsum([0, *widths.values()])
    return {name: np.arange(*ends[number : number + 2]) for number, name in enumerate(widths)}
