"""STFT magnitudes: of one piece in NumPy, or of a whole batch of pieces on a PyTorch device.

Frame f starts at sample `f * hop`, with no padding. Channels are averaged as power, since the mean of their
samples can cancel a call.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.arrays import Array, beside, transposed
from birdgpu.core.resources import require_torch
from birdgpu.spectrogram.settings import Settings

_CACHED_SAMPLES = 2**16  # frames are transformed in groups that stay in the cache
_MIN_PLAN_FRAMES = 256


@dataclass(frozen=True, eq=False)
class Strip:
    """Pieces end to end in one array, channel after channel, each channel padded to `padded_length`."""

    samples: NDArray[np.float32]
    starts: NDArray[np.int64]  # of each piece, a multiple of the hop
    shapes: NDArray[np.int64]  # pieces × 2: channels and samples

    def piece(self, index: int, settings: Settings) -> NDArray[np.float32]:
        channels, length = self.shapes[index]
        own = self.samples[self.starts[index] :][: channels * padded_length(length, settings)]
        return own.reshape(channels, -1)[:, :length]


def padded_length(length: Array, settings: Settings) -> Array:
    return -(-length // settings.hop) * settings.hop


def frames_in(length: Array, settings: Settings) -> Array:
    return (length - settings.window) // settings.hop + 1


def magnitude_of(samples: NDArray[np.float32], settings: Settings, device: str | None = None) -> Array:
    """Return bins × frames for channels × samples."""
    if device is not None:
        padded = np.pad(samples, ((0, 0), (0, -samples.shape[1] % settings.hop)))
        strip = Strip(padded.ravel(), np.zeros(1, np.int64), np.array([samples.shape]))
        return strip_magnitudes(strip, settings, device)[0]
    power = _power_on_host(samples[0], settings)
    for channel in samples[1:]:
        power += _power_on_host(channel, settings)
    if len(samples) > 1:
        power /= len(samples)
    power **= 0.5
    return power


def strip_magnitudes(strip: Strip, settings: Settings, device: str) -> Array:
    """Return pieces × bins × frames, from one copy and one FFT. A short piece repeats its last frame."""
    require_torch(device)
    import torch
    from torchaudio.functional import spectrogram

    # cuFFT plans anew for every count of frames, so only powers of two are used.
    planned = max(1 << (len(strip.samples) // settings.hop - 1).bit_length(), _MIN_PLAN_FRAMES)
    samples = torch.zeros((planned - 1) * settings.hop + settings.window, dtype=torch.float32, device=device)
    samples[: len(strip.samples)].copy_(torch.from_numpy(strip.samples), non_blocking=True)
    power = spectrogram(
        samples,
        pad=0,
        window=beside(_hann(settings.window), samples),
        n_fft=settings.window,
        hop_length=settings.hop,
        win_length=settings.window,
        power=2.0,
        normalized=False,
        center=False,
    )[settings.bins.start : settings.bins.stop].T

    channels, lengths = strip.shapes.T
    frames = frames_in(lengths, settings)
    layout = [
        strip.starts // settings.hop,
        padded_length(lengths, settings) // settings.hop,
        frames,
        channels,
    ]
    firsts, strides, counts, widths = beside(layout, samples)[:, :, None]
    places = firsts + torch.minimum(torch.arange(frames.max(), device=device), counts - 1)
    total = power[places]
    for channel in range(1, channels.max()):
        present = channel < widths
        total += power[places + channel * strides * present] * present[:, :, None]
    return transposed(total.div_(widths[:, :, None]).sqrt_())


@cache
def _hann(length: int) -> NDArray[np.float32]:
    return np.hanning(length + 1)[:-1].astype(np.float32)


def _power_on_host(channel: NDArray[np.float32], settings: Settings) -> NDArray[np.float32]:
    frames = np.lib.stride_tricks.sliding_window_view(channel, settings.window)[:: settings.hop]
    power = np.empty((len(settings.bins), len(frames)), np.float32)
    step = max(_CACHED_SAMPLES // settings.window, 16)
    # Only with a norm does NumPy transform in float32. SciPy is no faster, and takes 0.2 s to import.
    window = _hann(settings.window) * settings.window
    for start in range(0, len(frames), step):
        spectra = np.fft.rfft(frames[start : start + step] * window, norm="forward")
        squares = np.square(spectra.view(np.float32), out=spectra.view(np.float32))
        band = squares[:, 2 * settings.bins.start : 2 * settings.bins.stop]
        np.add(band[:, ::2].T, band[:, 1::2].T, out=power[:, start : start + step])
    return power
