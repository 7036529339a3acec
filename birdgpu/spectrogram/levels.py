"""Spectrograms, with the levels of their backgrounds.

The same code measures one piece on the host and a whole batch on a device. It never branches on a device's
values, so the host does not wait for them, and the number of operations does not grow with the batch.

Bins above half the source's own rate are empty, and so is one whose median is 40 dB under that of the
75th-percentile bin, unless it ever rises above that level. Medians leave out frames that are 120 dB under the
loudest. If 15% of the frames are that silent, a bin's background is held to 3 times the median of the 61 bins
around it, since its own median may be the call.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from birdgpu.core.arrays import (
    Array,
    as_type,
    beside,
    library_of,
    maxima_by_group,
    may_be_any,
    median,
    quantile,
)
from birdgpu.spectrogram.pieces import Piece
from birdgpu.spectrogram.settings import Settings
from birdgpu.spectrogram.stft import magnitude_of

_SILENT = 1e-6  # of the loudest pixel: what decoders and resamplers leave of digital silence
_EMPTY = 0.01  # 40 dB
_GATED = 0.15  # the share of silent frames from which the recording may have passed a noise gate
_NEIGHBOURS = 30  # bins on each side
_CAP = 1000.0  # times the background
_EVENT = 5.0  # times the background, which white noise reaches in one pixel of 30 million
_HEADROOM = 10.0  # times the peak of a typical event


@dataclass(frozen=True, eq=False)
class Spectrogram:
    """An STFT magnitude before shrinking, and what views and the search for calls need to know of it.

    For a batch, every field is an array with one more axis in front.
    """

    magnitude: Array  # bins × frames, with the empty bins zeroed
    sounding: Array  # for each frame, whether it is more than digital silence
    occupied: Array  # for each bin, whether it holds more than the residue of a filter
    background: Array  # for each bin, its median over the sounding frames
    peaks: Array  # for each frame, its largest magnitude
    noise: Any  # the median of `background`
    ceiling: Any  # the plain views' cap, which keeps a thump from raising the floor of the score


def spectrogram_of(piece: Piece, settings: Settings, device: str | None = None) -> Spectrogram:
    return measure(magnitude_of(piece.samples, settings, device), recorded_bins(piece, settings))


def recorded_bins(piece: Piece, settings: Settings) -> int:
    """Count the bins under half the source's own sample rate."""
    return max(math.ceil(piece.native_rate / 2 / settings.bin_hz) - settings.bins.start, 0)


def measure(magnitude: Array, recorded: int | None = None) -> Spectrogram:
    """Measure a magnitude (bins × frames), of which the source could hold only the first `recorded` bins."""
    bins, frames = magnitude.shape
    batch = measure_batch(magnitude[None], [frames], [bins if recorded is None else recorded])
    *arrays, noise, ceiling = (field[0] for field in vars(batch).values())
    return Spectrogram(*arrays, float(noise), float(ceiling))  # type: ignore[call-arg]


def measure_batch(magnitude: Array, frames: ArrayLike, recorded: ArrayLike) -> Spectrogram:
    """Measure pieces × bins × frames. After its own number of `frames`, a piece repeats its last one."""
    xp, (_, bins, longest) = library_of(magnitude), magnitude.shape
    frames = beside(frames, magnitude)
    in_band = beside(np.arange(bins) < np.reshape(recorded, (-1, 1)), magnitude)
    peaks = xp.amax(magnitude, 1) * in_band[:, :1]
    loudest = as_type(xp.amax(peaks, 1), "float64")
    sounding = peaks > _column(_SILENT * loudest, peaks)
    sounding &= beside(np.arange(longest), magnitude) < frames[:, None]

    background = median(magnitude, sounding[:, None])
    occupied = _occupied(magnitude, background, in_band) & (loudest > 0)[:, None]
    if may_be_any(~occupied):
        magnitude, background = magnitude * occupied[:, :, None], background * occupied
    noise = as_type(median(background, occupied), "float64")
    if may_be_any(gated := sounding.sum(1) < (1 - _GATED) * as_type(frames, "float64")):
        background = xp.where(gated[:, None], _without_bumps(background, noise), background)
    ceiling = xp.minimum(_CAP * noise, loudest)
    if may_be_any(ceiling < loudest):
        # In a very clean recording the calls themselves are above the cap, and must keep their shape.
        threshold = _EVENT * xp.maximum(background, _column(noise, background))
        usual = _usual_peak(peaks, sounding, (magnitude > threshold[:, :, None]).any(1) & sounding)
        ceiling = xp.minimum(xp.maximum(ceiling, _HEADROOM * as_type(usual, "float64")), loudest)
    return Spectrogram(magnitude, sounding, occupied, background, peaks, noise, ceiling)


def _column(levels: Array, like: Array) -> Array:
    """Return one level per piece as a column, in the type of `like`."""
    return as_type(levels, str(like.dtype).removeprefix("torch."))[:, None]


def _occupied(magnitude: Array, background: Array, in_band: Array) -> Array:
    """A bin is empty if its median is far under the usual one, and it never rises to that either.

    The second test spares the bins of a brief call in a recording that has no noise.
    """
    usual = quantile(background, 0.75, in_band)[:, None]
    occupied = background >= _EMPTY * usual
    if may_be_any(~occupied & in_band):
        occupied |= library_of(magnitude).amax(magnitude, 2) > usual
    return occupied & in_band


def _without_bumps(background: Array, noise: Array) -> Array:
    """Behind a noise gate only calls are left, so the median of their bins is no noise. That of others is.

    The running median of a slope is the slope itself, so coloured noise keeps its level.
    """
    xp, bins = library_of(background), background.shape[1]
    near = np.add.outer(np.arange(bins), np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)).clip(0, bins - 1)
    around = median(background[:, beside(near, background)])
    return xp.minimum(background, xp.minimum(3 * around, _column(30 * noise, background)))


def _usual_peak(peaks: Array, sounding: Array, events: Array) -> Array:
    """Return how loud each piece's ordinary sounds are, given each frame's peak and whether it is an event.

    A thump can outlast a few brief calls, and can fall inside a long song. So events are counted both one
    by one and frame by frame, and the fainter answer stands.
    """
    xp = library_of(peaks)
    # An event's frames share the count of ordinary frames before them, so silence does not end an event.
    by_event = maxima_by_group(peaks * events, (sounding & ~events).cumsum(1) * events)
    fainter = xp.minimum(quantile(by_event, 0.25, by_event > 0), median(peaks, events))
    return xp.maximum(median(peaks, sounding), fainter)
