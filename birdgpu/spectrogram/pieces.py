"""Recordings as streams of overlapping pieces, so that memory does not grow with their length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from birdgpu.core.errors import UnreadableRecordingError, UsageError
from birdgpu.core.files import StrPath
from birdgpu.spectrogram.decoding import Decoder, open_decoder, silence_damage
from birdgpu.spectrogram.settings import Settings
from birdgpu.spectrogram.waveform import MAX_CHANNELS, MAX_RATE, MIN_RATE, Pair, Waveform

Samples = NDArray[np.float32]

_MIN_PEAK = 1e-12
_MAX_RESAMPLED = 2**20  # samples that one step of upsampling may make


@dataclass(frozen=True, eq=False)
class Piece:
    """A stretch of a recording that becomes one image.

    The piece owns the first `owned_columns` of its `columns`, and shares the rest with the next piece. So
    every column of the recording has one owner, and a template that starts in it fits in that piece.
    """

    samples: Samples  # channels × n, finite, at the settings' rate, and at least a window long
    first_column: int  # in the image of the whole recording
    columns: int
    owned_columns: int
    native_rate: float  # of the source, which holds no sound above half of it

    @property
    def last(self) -> bool:
        return self.owned_columns == self.columns

    @property
    def is_whole(self) -> bool:
        """Whether this is the recording's only piece."""
        return self.last and not self.first_column

    def on_channel(self, channel: int | None) -> "Piece":
        """Keep one channel, counted from 1, or all for None."""
        return replace(self, samples=self.samples[channel - 1 : channel]) if channel else self


class PieceStream:
    """A recording that yields its pieces when iterated, decoding as it goes.

    `native_rate` is set once the first piece has come, and `duration_s` and `truncated` after the last.
    `truncated` is None, or says why some of the sound is missing. If there is no sound at all, iterating
    raises `UnreadableRecordingError`.
    """

    def __init__(self, path: StrPath | Pair, settings: Settings) -> None:
        self.path = Waveform.of(*path).named() if isinstance(path, tuple) else path
        self.settings = settings
        self.native_rate = 0
        self.duration_s = 0.0
        self.truncated: str | None = None

    def __iter__(self) -> Iterator[Piece]:
        with open_decoder(self.path) as decoder:
            if not MIN_RATE <= decoder.rate <= MAX_RATE:
                raise UnreadableRecordingError(self.path, f"its header gives a rate of {decoder.rate} Hz")
            self.native_rate = decoder.rate
            blocks = _resampled(self._counted(decoder), decoder.rate, self.settings.sample_rate)
            yield from _pieces(blocks, self.settings, decoder.rate)

    def _counted(self, decoder: Decoder) -> Iterator[Samples]:
        count = 0
        for block in decoder.blocks():
            count += len(block)
            self.duration_s = count / decoder.rate
            yield block
        if count == 0:
            raise UnreadableRecordingError(self.path, "holds no sound" + _because(decoder.fault))
        self.truncated = decoder.fault


def _because(fault: str | None) -> str:
    return f" ({fault})" if fault else ""


def whole_piece(signal: ArrayLike, rate: float, settings: Settings) -> Piece:
    """Return a signal in memory (n samples, or channels × n) as one piece, however long it is."""
    samples = np.atleast_2d(np.asarray(signal, np.float32))
    if samples.ndim != 2 or samples.size == 0 or len(samples) > MAX_CHANNELS:
        raise UsageError(f"a signal has the shape (samples,) or (channels, samples), not {np.shape(signal)}")
    if not MIN_RATE <= rate <= MAX_RATE:
        raise UsageError(f"the sample rate must be from {MIN_RATE} to {MAX_RATE:,} Hz, not {rate}")
    blocks = list(
        _resampled([silence_damage(np.ascontiguousarray(samples.T))[0]], rate, settings.sample_rate)
    )
    return _last_piece(np.concatenate(blocks), 0, settings, rate)


def _resampled(blocks: Iterable[Samples], rate: float, target: int) -> Iterator[Samples]:
    stream = None
    for block in blocks:
        if rate == target:
            yield block
            continue
        if stream is None:
            import soxr

            stream = soxr.ResampleStream(rate, target, block.shape[1])
        step = max(int(_MAX_RESAMPLED * rate / target / block.shape[1]), 1)
        for start in range(0, len(block), step):
            yield stream.resample_chunk(block[start : start + step])
    if stream:
        yield stream.resample_chunk(block[:0], last=True)


def _pieces(blocks: Iterable[Samples], settings: Settings, native_rate: float) -> Iterator[Piece]:
    columns = settings.piece_columns
    owned = columns - settings.max_template_columns
    length = columns * settings.column_samples - settings.hop + settings.window
    held: list[Samples] = []
    count = first_column = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        # A piece goes out only once a further column is certain, so the last one always adds something.
        while settings.columns_in(count) > columns:
            samples = np.concatenate(held)
            held = [samples[owned * settings.column_samples :].copy()]
            samples = _channels_first(samples[:length])  # which frees the other copies before the yield
            yield Piece(samples, first_column, columns, owned, native_rate)
            del samples
            count = len(held[0])
            first_column += owned
    yield _last_piece(np.concatenate(held), first_column, settings, native_rate)


def _last_piece(samples: Samples, first_column: int, settings: Settings, native_rate: float) -> Piece:
    if len(samples) < settings.window:
        samples = np.pad(samples, ((0, settings.window - len(samples)), (0, 0)))
    columns = settings.columns_in(len(samples))
    return Piece(_channels_first(samples), first_column, columns, columns, native_rate)


def _channels_first(samples: Samples) -> Samples:
    """Transpose, and amplify floats so small that their power would underflow. Scores ignore the gain."""
    result = np.ascontiguousarray(samples.T)
    if np.abs(result[:, ::1009]).max() < _MIN_PEAK and 0 < (peak := np.abs(result).max()) < _MIN_PEAK:
        return np.ldexp(result, -np.frexp(peak)[1])
    return result
