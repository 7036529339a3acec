"""Whether a recording holds the very sound of a moment in another, even if trimmed or newly compressed.

Two calls can look alike in a spectrogram, but the noise around them never agrees in phase. So the waveforms
are whitened, which gives every frequency the same weight, and only their signs are kept, which gives every
moment the same weight. Any two clicks would agree otherwise.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from birdgpu.spectrogram.pieces import Piece, Samples
from birdgpu.spectrogram.settings import Settings

Fingerprint = NDArray[np.uint8]
"""Two bits per sample, for a positive and a negative sign: a row holds eight samples."""

_LANES = 4  # transforms that SciPy does at once, for little more than the cost of one
_WHITENED = 1 << 15  # samples, at most, that are whitened together
_COLUMNS = 86  # that are compared: 2 s by default
_RESIDUE = 1e-3  # of the mean magnitude: under this, a band was filtered out
_SURE = 12  # standard deviations over all lags, where chance gives about 5
_PART_SAMPLES = 512
_MIN_PARTS = 10
_DISSENT = 0.08  # the share of parts that may disagree; half do by chance


def fingerprint_of(piece: Piece, settings: Settings) -> Fingerprint:
    """Return the fingerprint of the samples that a piece owns. A recording's is its pieces', end to end."""
    signs = _signs(piece.samples)[: None if piece.last else piece.owned_columns * settings.column_samples]
    return np.column_stack([np.packbits(signs > 0), np.packbits(signs < 0)])


def excerpt_of(fingerprint: Fingerprint, at_s: float, settings: Settings) -> Fingerprint:
    """Return as much of a fingerprint as is compared, around a moment."""
    length = _COLUMNS * settings.column_samples // 8
    start = round(at_s * settings.sample_rate / 8) - length // 2
    return fingerprint[max(min(start, len(fingerprint) - length), 0) :][:length]


def holds_same_sound(excerpt: Fingerprint, other: Fingerprint) -> bool:
    """Say whether `other` holds the sound of the excerpt anywhere."""
    signs = _unpacked(excerpt)
    # Cross-correlation by overlap-save. The padding lets the excerpt begin before the other sound does.
    padded = np.pad(other, ((len(excerpt), 0), (0, 0)))
    step = _block_length(len(padded), 3 * len(excerpt))
    size = fft.next_fast_len(step + len(excerpt), real=True)
    spectrum = fft.rfft(signs, 8 * size).conj()
    for first in range(0, len(padded), _LANES * step):
        blocks = np.zeros((_LANES, 8 * size), np.float32)
        for lane, block in enumerate(blocks):
            samples = _unpacked(padded[first + lane * step :][:size])
            block[: len(samples)] = samples
        by_lag = fft.irfft(fft.rfft(blocks) * spectrum, 8 * size)[:, : 8 * step]
        lane, lag = np.unravel_index(np.abs(by_lag).argmax(), by_lag.shape)
        peak, products = by_lag[lane, lag], signs * blocks[lane, lag:][: len(signs)]
        if abs(peak) > _SURE * by_lag.std() and _agree(np.sign(peak) * products):
            return True
    return False


def _block_length(total: int, limit: int) -> int:
    """Return the length of equal blocks that fill every lane. Empty lanes would hide the scatter of lags."""
    return -(-total // (_LANES * -(-total // (_LANES * limit))))


def _unpacked(fingerprint: Fingerprint) -> NDArray[np.float32]:
    return np.subtract(*np.unpackbits(fingerprint.T, axis=1), dtype=np.float32)


def _signs(samples: Samples) -> NDArray[np.float32]:
    signal = samples.mean(axis=0)
    length = fft.next_fast_len(_block_length(len(signal), _WHITENED), real=True)
    spectra = fft.rfft(np.pad(signal, (0, -len(signal) % length)).reshape(-1, length))
    magnitude = np.abs(spectra)
    spectra *= 1 / (magnitude + (_RESIDUE * magnitude.mean() or 1))
    return np.sign(fft.irfft(spectra, length).ravel()[: len(signal)]) * (signal != 0)


def _agree(products: NDArray[np.float32]) -> bool:
    """Two very regular calls can agree while they last. A copy agrees between the calls too."""
    parts = np.add.reduceat(products, np.arange(0, len(products), _PART_SAMPLES))
    votes = np.count_nonzero(parts)
    return bool(votes >= _MIN_PARTS and (parts < 0).sum() <= _DISSENT * votes)
