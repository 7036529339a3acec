"""Templates of fixed sizes around a recording's spectral peaks, at several resolutions.

A call's own box can hold a whole song, which another bird never repeats. Patches hold single notes and short
phrases, and also catch sounds too faint for the search for calls.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.arrays import Array, to_host
from birdgpu.core.box import Box
from birdgpu.core.errors import UsageError
from birdgpu.matching.engine import FLOOR
from birdgpu.spectrogram.levels import Spectrogram
from birdgpu.spectrogram.pieces import Piece
from birdgpu.spectrogram.settings import VIEWS, Settings, View
from birdgpu.spectrogram.views import views_of
from birdgpu.templates.calls import Call, Sound

MIN_PATCHES, MAX_PATCHES = 1, 5  # of each size from one recording
WHOLE = Box(0.0, math.inf, 0.0, math.inf)

_FIRST_FRAMES = 108  # n patches of each size take n² times so many frames
_STRIDE = 4  # peaks that a dense level finds for each patch that it keeps
_MIN_COLUMNS = 4  # fewer match any noise well
_NOISE_COLUMNS = 256  # enough for the median of a row

Image = NDArray[np.float32]


@dataclass(frozen=True)
class Level:
    """A view, and the sizes (rows × columns) of the patches that are cut from it.

    In a `dense` level, patches may lie twice as close, but each peak must be the highest around it. Its sizes
    take turns at the peaks, since all levels would otherwise hold the same few loud notes.
    """

    view: str
    sizes: tuple[tuple[int, int], ...]
    dense: bool = False


LEVELS = (
    Level("denoised-mel32x2-shift2", ((16, 12), (20, 32)), dense=True),
    Level("linear-mel64x2-shift1", ((16, 8), (48, 16)), dense=True),
    Level("denoised-mel48x2-shift3", ((12, 8), (32, 12)), dense=True),
    Level("denoised-mel32x8-shift1", ((16, 12), (24, 20)), dense=True),
    Level("linear-4x2-shift2", ((12, 16), (16, 8)), dense=True),
    Level("linear-8x2-shift1", ((8, 8), (24, 16)), dense=True),
    Level("linear-4x4-shift0", ((16, 8), (48, 12)), dense=True),
    Level("denoised-4x2-shift2", ((12, 16), (20, 8)), dense=True),
    Level("linear-mel48x8-shift1", ((16, 8), (32, 16)), dense=True),
)
"""The default model's. All three sound presets have 228 bins, so the sizes suit each of them."""


def default_levels(settings: Settings, views: Sequence[str] = VIEWS) -> tuple[Level, ...]:
    """Return the `LEVELS` of these kinds of view that fit the settings, or else the plain views."""
    levels = []
    for level in LEVELS:
        with suppress(UsageError):  # the band has too few bins
            view = settings.view(level.view)
            if view.kind in views and view.max_template_columns >= _MIN_COLUMNS:
                levels.append(level)
    return tuple(levels or (Level(view, LEVELS[0].sizes, dense=True) for view in views))


def patch_count(frames: float) -> int:
    """Return how many patches of each size a recording gives. A longer one mostly repeats itself.

    >>> [patch_count(seconds * 22_050 / 256) for seconds in (1, 5, 20, 600)]
    [1, 2, 4, 5]
    """
    return min(max(round(math.sqrt(frames / _FIRST_FRAMES)), MIN_PATCHES), MAX_PATCHES)


class PatchFinder:
    """Keeps the patches around the strongest peaks in each box, given a recording's pieces in order.

    A patch has its peak in the box, and may reach beyond it. Each box gives up to `count` patches of each
    level and size, or by default `patch_count` of its length. Sizes shrink to fit a small image.
    """

    def __init__(
        self,
        settings: Settings,
        levels: Sequence[Level],
        boxes: Sequence[Box] = (WHOLE,),
        count: int | None = None,
    ) -> None:
        self._settings, self._levels, self._boxes, self._count = settings, levels, boxes, count
        self._end_s = 0.0
        self._kept: list[dict[tuple[str, tuple[int, int]], list[Call]]] = [{} for _ in boxes]

    def wants(self, piece: Piece) -> bool:
        """Whether any box reaches into this piece."""
        start_s, end_s = self._owned_s(piece)
        return any(box.start_s < end_s and box.end_s > start_s for box in self._boxes)

    def update(self, piece: Piece, spectrogram: Spectrogram) -> dict[str, Array]:
        """Cut a piece, and return its images by view."""
        self._end_s = self._owned_s(piece)[1]
        names = [name for level in self._levels for name in (level.view, _denoised(level.view))]
        images = views_of(spectrogram, list(dict.fromkeys(names)), self._settings)
        saliences = {name: _salience(to_host(images[name])) for name in dict.fromkeys(names[1::2])}
        for number, level in enumerate(self._levels):
            view, image = self._settings.view(level.view), to_host(images[level.view])
            cutter = _PieceCutter(piece, level.view, view, image, saliences[_denoised(level.view)])
            for box, kept in zip(self._boxes, self._kept, strict=True):
                limit = self._limit(box) if piece.last else self._count or MAX_PATCHES
                for place, size in enumerate(level.sizes):
                    turn = number + place * _STRIDE // len(level.sizes) if level.dense else None
                    patches = [*kept.get((level.view, size), ()), *cutter.patches(box, size, limit, turn)]
                    kept[level.view, size] = sorted(patches, key=lambda patch: -patch.strength)[:limit]
        return images

    def patches(self) -> list[list[Call]]:
        """Return each box's patches: the strongest of every level and size, then the second, and so on."""
        return [
            _in_turn(patches[: self._limit(box)] for patches in kept.values())
            for box, kept in zip(self._boxes, self._kept, strict=True)
        ]

    def sounds(self) -> list[Sound]:
        """Return the patches of all boxes, each as a sound with one view."""
        return [[patch] for patches in self.patches() for patch in patches]

    def _limit(self, box: Box) -> int:
        seconds = max(min(box.end_s, self._end_s) - box.start_s, 0)
        return self._count or patch_count(seconds * self._settings.sample_rate / self._settings.hop)

    def _owned_s(self, piece: Piece) -> tuple[float, float]:
        first = piece.first_column
        return self._settings.seconds_at(first), self._settings.seconds_at(first + piece.owned_columns)


def _denoised(view: str) -> str:
    return view.replace("linear", "denoised")


def _in_turn(queues: Iterable[list[Call]]) -> list[Call]:
    return [patch for patch in chain.from_iterable(zip_longest(*queues)) if patch is not None]


def _salience(denoised: Image) -> Image:
    """Measure each pixel against the noise of its row, so that low rumble does not take every peak.

    Return that, blurred, at its local maxima, and 0 elsewhere.
    """
    sample = np.sort(np.abs(denoised[:, :: max(denoised.shape[1] // _NOISE_COLUMNS, 1)]), axis=1)
    rows = sample[:, sample.shape[1] // 2, None]
    noise = rows + 0.3 * np.median(rows) + FLOOR * np.abs(denoised).max()
    values = np.pad(denoised / noise.clip(np.finfo(np.float32).tiny, None), 2, mode="edge")
    values = values[:-2] + values[1:-1] + values[2:]
    values = (values[:, :-2] + values[:, 1:-1] + values[:, 2:]) / np.float32(9)
    nearby = np.maximum(np.maximum(values[:-2], values[1:-1]), values[2:])
    nearby = np.maximum(np.maximum(nearby[:, :-2], nearby[:, 1:-1]), nearby[:, 2:])
    return np.asarray(nearby * (values[1:-1, 1:-1] == nearby), np.float32)


class _PieceCutter:
    """Cuts one view of one piece."""

    def __init__(self, piece: Piece, name: str, view: View, image: Image, salience: Image) -> None:
        self._name, self._view, self._image, self._salience = name, view, image, salience
        self._first = view.from_plain(piece.first_column)
        self._owned = image.shape[1] if piece.last else math.ceil(view.from_plain(piece.owned_columns))
        self._floor = FLOOR * np.ptp(image)

    def patches(self, box: Box, size: tuple[int, int], limit: int, turn: int | None) -> Iterator[Call]:
        """Yield the patches around the box's strongest peaks. Only a size of a dense level has a `turn`."""
        view, (rows, columns) = self._view, self._image.shape
        height, width = min(size[0], rows), min(size[1], columns, view.max_template_columns)
        low, high = _extent(view.row_at(max(box.low_hz, 0)), view.row_at(max(box.high_hz, 0)), rows)
        edges = view.column_at(box.start_s) - self._first, view.column_at(box.end_s) - self._first
        start, end = _extent(*edges, self._owned)
        salience = self._salience[low:high, start:end]
        dense = turn is not None
        wanted = limit * (_STRIDE if dense else 1) * (width >= _MIN_COLUMNS)
        peaks = list(islice(_peaks(salience, height, width, dense), wanted))
        stride = max(len(peaks) // limit, 1)
        taken = peaks[(turn or 0) % stride :: stride][:limit]
        if taken and salience[taken[0]] < salience[peaks[0]] / 2:  # a lone call is needed in every size
            taken[0] = peaks[0]
        for row, column in taken:
            bottom = min(max(low + row - height // 2, 0), rows - height)
            left = min(max(start + column - width // 2, 0), columns - width)
            pixels = self._image[bottom : bottom + height, left : left + width].copy()
            # Under the floor of the score, a template would not even match the place that it came from.
            if pixels.std() > self._floor:
                first = self._first + left
                times = view.seconds_at(first), view.seconds_at(first + width)
                place = Box(*times, view.hz_at(bottom), view.hz_at(bottom + height))
                strength = 20 * math.log10(1 + salience[row, column])
                yield Call(pixels, self._name, bottom, round(first), place, strength, False, False)


def _peaks(salience: Image, height: int, width: int, dense: bool) -> Iterator[tuple[int, int]]:
    """Yield the middles of patches of this size, strongest first, by non-maximum suppression."""
    left, (rows, columns) = salience.copy(), (height // 4, width // 2) if dense else (height // 2, width)
    while left.size and left.flat[best := int(left.argmax())] > 0:
        row, column = divmod(best, left.shape[1])
        near = np.s_[max(row - rows, 0) : row + rows + 1, max(column - columns, 0) : column + columns + 1]
        left[near] = 0
        if not dense or salience[row, column] >= salience[near].max():
            yield row, column


def _extent(start: float, end: float, size: int) -> tuple[int, int]:
    return math.floor(min(max(start, 0), size)), math.ceil(min(max(end, 0), size))
