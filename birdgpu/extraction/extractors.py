"""The extractors of scores: each template's best match in a whole recording, or in each window or segment."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from birdgpu.core.arrays import beside, library_of, to_host
from birdgpu.core.errors import UsageError
from birdgpu.core.hashing import key_of
from birdgpu.core.resources import Resources
from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.pipeline.extractor import Arrays, Batch, BatchExtractor, Reducer
from birdgpu.spectrogram.pieces import Piece
from birdgpu.spectrogram.settings import Settings
from birdgpu.templates.bank import Bank
from birdgpu.templates.matcher import BATCH_PAIRS, Runs, TemplateGroup

VERSION = 1
"""Raise it when a score changes by more than the engines' bounds."""

MIN_RUN = 4  # columns
MAX_WINDOW_S = 86_400.0
BLOCK = 128  # windows that are summarised at a time: always the same ones, so that rounding never differs

_RUNS_PER_WINDOW = 16
_SLIVER = 0.1
_GATHERED_VALUES = {"numpy": 1 << 18, "cupy": 1 << 26}  # which stay in cache, or fill a device

Spans = NDArray[np.float64]
"""Rows × 2: start and end in seconds."""


@dataclass(frozen=True)
class Windows:
    """Windows from the start of a recording. The last ends with the recording."""

    length_s: float
    overlap_s: float = 0.0

    def check(self, settings: Settings) -> None:
        shortest_s = math.ceil(100 * MIN_RUN * settings.column_s) / 100
        if not shortest_s <= self.length_s <= MAX_WINDOW_S:
            raise UsageError(
                f"the window must last from {shortest_s:g} to {MAX_WINDOW_S:,g} s, not {self.length_s:g}"
            )
        longest_s = self.length_s - max(shortest_s, self.length_s / 100)
        if not 0 <= self.overlap_s <= longest_s + 1e-9:
            raise UsageError(
                f"the overlap of {self.length_s:g} s windows must be from 0 to {longest_s:g} s, "
                f"not {self.overlap_s:g}"
            )

    @property
    def step_s(self) -> float:
        return self.length_s - self.overlap_s

    def count(self, duration_s: float) -> int:
        """A rest of under a tenth of a step, such as an MP3's padding, joins the last window.

        >>> Windows(5).count(60.03), Windows(5).count(61), Windows(5).count(0.2), Windows(4, 2).count(10)
        (12, 13, 1, 4)
        """
        return max(math.ceil((duration_s - self.overlap_s) / self.step_s - _SLIVER), 1)

    def spans(self, numbers: NDArray[np.integer]) -> Spans:
        starts = numbers * self.step_s
        return np.column_stack([starts, starts + self.length_s])

    def spans_in(self, duration_s: float) -> Spans:
        spans = self.spans(np.arange(self.count(duration_s)))
        spans[-1, 1] = duration_s
        return spans


def scores_attributes(settings: Settings, windows: Windows | None) -> dict[str, Any]:
    """Return the attributes that say how the scores in a file were made."""
    lengths = {"window_s": windows.length_s, "overlap_s": windows.overlap_s} if windows else {}
    return {"settings": settings.to_json(), **lengths}


def read_windows(file: h5py.File) -> Windows | None:
    attributes = file.attrs
    return (
        Windows(float(attributes["window_s"]), float(attributes["overlap_s"]))
        if "window_s" in attributes
        else None
    )


def templates_key(ids: NDArray[np.bytes_]) -> str:
    """Return a short name for a list of templates, so that it need be read from only one part file."""
    return hashlib.sha256(ids.tobytes()).hexdigest()[:32]


class BestScores(BatchExtractor):
    """One row of `scores` per recording and, with `positions`, of `start_s` and `low_hz`."""

    compress = checksums = False  # or one writer could not keep up with a GPU
    _needs_runs = False

    def __init__(self, bank: Bank, *, positions: bool = False) -> None:
        self.bank, self.positions = bank, positions
        self._ids = np.array(bank.ids, np.bytes_)
        self.attributes = scores_attributes(bank.settings, None) | {"templates_key": templates_key(self._ids)}
        self.key = key_of("best scores", VERSION, bank.settings, self.attributes["templates_key"], positions)

    def part_header(self) -> Mapping[str, Any]:
        return self.attributes | {"templates": self._ids}

    def start(self, resources: Resources) -> None:
        self.matcher = self.bank.matcher(resources, runs=self._needs_runs)
        self.imaging, self.description = self.matcher.imaging, self.matcher.description

    def reducer(self) -> Reducer:
        return _BestReducer(self)

    def empty(self, count: int) -> Arrays:
        """Return rows with no match yet. `columns` are of each template's view of the whole recording."""
        shape = count, len(self.bank)
        best = {"scores": np.full(shape, -np.inf, np.float32)}
        if self.positions:
            best |= {"columns": np.full(shape, np.nan), "rows": np.full(shape, -1, np.int32)}
        return best

    def summarise(self, best: Arrays, first: int) -> Arrays:
        """Return what to store of some best matches, which are a recording's rows from `first` on.

        A template that fits nowhere has the score 0 and the column NaN.
        """
        if not self.positions:
            return best
        start_s, low_hz = np.empty((2, *best["scores"].shape), np.float32)
        for group in self.matcher.groups:
            own = _columns_of(group, best)
            start_s[own] = group.view.seconds_at(best["columns"][own])
            low_hz[own] = group.view.hz_at(best["rows"][own])
        low_hz[np.isnan(start_s)] = np.nan
        return {"scores": best["scores"], "start_s": start_s, "low_hz": low_hz}


def _columns_of(group: TemplateGroup, best: Arrays) -> tuple[slice, Any]:
    return slice(None), slice(None) if len(group.columns) == best["scores"].shape[1] else group.columns


def _better(best: Arrays, other: Arrays) -> Arrays:
    """Return the better match of each pair. The first wins a tie."""
    wins = other["scores"] > best["scores"]
    return {name: np.where(wins, other[name], values) for name, values in best.items()}


class _BestReducer:
    def __init__(self, extractor: BestScores) -> None:
        self._extractor = extractor
        self._best: dict[str, Arrays] = {}

    def submit(self, batch: Batch) -> Callable[[], None]:
        queued, locations = self._extractor.matcher.submit(batch), batch.locations
        first_columns = np.array([[piece.first_column] for piece in batch.pieces])

        def collect() -> None:
            best = self._extractor.empty(len(locations))
            for group, wait in queued:
                matches, own = wait(), _columns_of(group, best)
                best["scores"][own] = matches.scores
                if self._extractor.positions:
                    columns = matches.frames + group.view.from_plain(first_columns)
                    best["columns"][own] = np.where(matches.frames < 0, np.nan, columns)
                    best["rows"][own] = matches.rows
            best = self._extractor.summarise(best, 0)
            for index, location in enumerate(locations):
                row = {name: values[index : index + 1] for name, values in best.items()}
                self._best[location] = _better(self._best[location], row) if location in self._best else row

        return collect

    def finish(self, file: AudioFile) -> Arrays:
        return self._best.pop(file.location, {})


class WindowScores(BestScores):
    """One row per window, or per segment of each location. A match belongs to the rows that hold its middle.

    Positions are first reduced to the best in each `run` of columns, by default a sixteenth of a window, so a
    match can be hidden by a better one that lies just across the edge of a row.
    """

    _needs_runs = True

    def __init__(
        self,
        bank: Bank,
        rows: Windows | Mapping[str, Spans],
        *,
        positions: bool = False,
        run: int | None = None,
    ) -> None:
        super().__init__(bank, positions=positions)
        self.rows, self.run = rows, run or MIN_RUN
        if isinstance(rows, Windows):
            rows.check(bank.settings)
            self.attributes |= scores_attributes(bank.settings, rows)
            columns = min(rows.length_s, bank.settings.piece_s) / bank.settings.column_s
            self.run = run or max(int(columns / _RUNS_PER_WINDOW), MIN_RUN)
        self.key = key_of(self.key, self.run, rows if isinstance(rows, Windows) else "segments")

    def key_for(self, file: AudioFile) -> str:
        return self.key if isinstance(self.rows, Windows) else key_of(self.key, self.rows[file.location])

    def start(self, resources: Resources) -> None:
        super().start(resources)
        if isinstance(self.rows, Windows):
            per_piece = math.ceil(self.bank.settings.piece_s / self.rows.step_s)
        else:
            per_piece = max(map(len, self.rows.values()))
        max_pieces = max(min(BATCH_PAIRS // (len(self.bank) * per_piece), self.imaging.max_pieces), 1)
        self.imaging = replace(self.imaging, max_pieces=max_pieces)

    def reducer(self) -> Reducer:
        return _WindowReducer(self)

    def is_one_window(self, piece: Piece) -> bool:
        """Whether the piece is a whole recording, and certain to have a single window."""
        settings = self.bank.settings
        max_s = (piece.columns + 1) * settings.column_s + settings.window / settings.sample_rate
        return piece.is_whole and isinstance(self.rows, Windows) and self.rows.count(max_s) == 1

    def rows_in(self, location: str, piece: Piece) -> tuple[NDArray[np.intp], Spans]:
        """Return the rows that may hold the middle of a match that starts in this piece, and their spans."""
        if self.is_one_window(piece):
            return np.zeros(1, np.intp), np.array([[0, np.inf]])
        settings = self.bank.settings
        start_s = settings.seconds_at(piece.first_column)
        end_s = settings.seconds_at(piece.first_column + piece.columns + 1)
        if isinstance(self.rows, Windows):
            first = max(int((start_s - self.rows.length_s) // self.rows.step_s), 0)
            numbers = np.arange(first, int(end_s // self.rows.step_s) + 1)
            return numbers, self.rows.spans(numbers)
        spans = self.rows[location]
        numbers = np.flatnonzero((spans[:, 0] <= end_s) & (spans[:, 1] >= start_s))
        return numbers, spans[numbers]


@dataclass
class _OpenRecording:
    best: Arrays = field(default_factory=dict)  # the rows from `first` on
    first: int = 0
    summaries: list[Arrays] = field(default_factory=list)


class _WindowReducer:
    def __init__(self, extractor: WindowScores) -> None:
        self._extractor = extractor
        self._open: dict[str, _OpenRecording] = defaultdict(_OpenRecording)

    def submit(self, batch: Batch) -> Callable[[], None]:
        extractor = self._extractor
        numbers, spans = zip(*map(extractor.rows_in, batch.locations, batch.pieces), strict=True)
        counts = [len(own) for own in numbers]
        places = np.repeat(np.arange(len(counts)), counts)
        locations, pieces, ends = batch.locations, batch.pieces, np.cumsum(counts).tolist()

        def reduce(groups: Iterator[Runs]) -> Arrays:
            best = extractor.empty(len(places))
            for runs in groups:
                _best_in_spans(runs, pieces, places, np.concatenate(spans), best)
            return best

        run = extractor.run
        if all(map(extractor.is_one_window, pieces)):  # so only the best match in each piece counts
            run = 2 * max(piece.columns for piece in pieces)
        best = extractor.matcher.reduce_runs(batch, run, reduce)

        def collect() -> None:
            for location, piece, own, end in zip(locations, pieces, numbers, ends, strict=True):
                self._add(
                    location, piece, own, {name: rows[end - len(own) : end] for name, rows in best.items()}
                )

        return collect

    def _add(self, location: str, piece: Piece, numbers: NDArray[np.intp], best: Arrays) -> None:
        recording, rows = self._open[location], self._extractor.rows
        if not recording.best and len(numbers) and numbers[-1] == len(numbers) - 1:
            recording.best = best
        elif len(numbers):
            self._extend(recording, numbers[-1] + 1 if isinstance(rows, Windows) else len(rows[location]))
            places = numbers - recording.first
            for name, values in _better({n: v[places] for n, v in recording.best.items()}, best).items():
                recording.best[name][places] = values
        if isinstance(rows, Windows) and not piece.last:
            # Neither a later piece nor a last sliver can change these.
            owned_s = self._extractor.bank.settings.seconds_at(piece.first_column + piece.owned_columns)
            while recording.first + BLOCK <= (owned_s - rows.length_s) // rows.step_s - 1:
                self._summarise(recording, BLOCK)

    def finish(self, file: AudioFile) -> Arrays:
        recording, rows = self._open.pop(file.location, _OpenRecording()), self._extractor.rows
        if file.error:
            return {}
        spans = rows.spans_in(file.duration_s) if isinstance(rows, Windows) else rows[file.location]
        self._extend(recording, len(spans))
        last = len(spans) - 1 - recording.first
        for sliver in range(last + 1, len(recording.best["scores"])):
            if (wins := recording.best["scores"][sliver] > recording.best["scores"][last]).any():
                for values in recording.best.values():
                    values[last, wins] = values[sliver, wins]
        while recording.first < len(spans):
            self._summarise(recording, min(BLOCK, len(spans) - recording.first))
        parts = recording.summaries
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return arrays | {"window_start_s": spans[:, 0], "window_end_s": spans[:, 1]}

    def _extend(self, recording: _OpenRecording, end: int) -> None:
        if (lacking := end - recording.first - len(recording.best.get("scores", ()))) > 0:
            more = self._extractor.empty(lacking)
            recording.best = {n: np.concatenate([recording.best.get(n, v[:0]), v]) for n, v in more.items()}

    def _summarise(self, recording: _OpenRecording, count: int) -> None:
        best = {name: values[:count] for name, values in recording.best.items()}
        best["scores"] = np.where(np.isinf(best["scores"]), np.float32(0), best["scores"])
        recording.summaries.append(self._extractor.summarise(best, recording.first))
        recording.best = {name: values[count:] for name, values in recording.best.items()}
        recording.first += count


def _best_in_spans(
    runs: Runs, pieces: list[Piece], places: NDArray[np.intp], spans: Spans, best: Arrays
) -> None:
    """Fill in row i of `best` with the best matches in piece `places[i]` whose middle lies in `spans[i]`.

    The runs are reduced where they are. Only matches that start in a piece's own columns count.
    """
    view, matches, halves = runs.group.view, runs.matches, runs.group.widths / 2
    xp, owned = library_of(matches.scores), [p.columns + 1 if p.last else p.owned_columns for p in pieces]
    offsets = view.from_plain(np.array([piece.first_column for piece in pieces]))[places]
    limits = view.from_plain(np.array(owned))[places]
    lows, highs = (view.column_at(np.where(spans > 0, spans, -np.inf)) - offsets[:, None]).T
    lows, highs = (edges.clip(0, limits + halves.max()) for edges in (lows, highs))
    firsts = runs.firsts[places] + ((lows - halves.max()).clip(0) // runs.length).astype(np.int64)
    ends = runs.firsts[places] + ((highs - halves.min()).clip(0) // runs.length).astype(np.int64) + 1
    counts = np.minimum(ends, runs.firsts[places + 1]) - firsts
    halves, every = beside(halves, matches.scores), xp.arange(len(halves))

    # Spans of like lengths are gathered together, so that few runs are looked at in vain.
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 0)]
    while len(order):
        depth = int(counts[order[0]])
        some, order = np.split(order, [max(_GATHERED_VALUES[xp.__name__] // (depth * len(every)), 1)])
        near = xp.asarray(firsts[some, None] + np.minimum(np.arange(depth), counts[some, None] - 1))
        low, high, limit = xp.asarray(np.stack([lows[some], highs[some], limits[some]]))[:, :, None]
        first_frames = xp.ceil(low - halves).clip(0, None).astype(np.int32)[:, None]
        end_frames = xp.ceil(xp.minimum(high - halves, limit)).astype(np.int32)[:, None]
        frames = matches.frames[near]
        scores = xp.where((frames >= first_frames) & (frames < end_frames), matches.scores[near], -xp.inf)
        cells = np.ix_(some, runs.group.columns)
        best["scores"][cells] = highest = to_host(scores.max(axis=1))
        if "columns" in best:
            winners = xp.take_along_axis(near, scores.argmax(axis=1), 1), every
            columns = to_host(matches.frames[winners]) + offsets[some, None]
            best["columns"][cells] = np.where(np.isinf(highest), np.nan, columns)
            best["rows"][cells] = to_host(matches.rows[winners])
