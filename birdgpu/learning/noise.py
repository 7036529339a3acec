"""Generated recordings of no species. A model that has heard only birds names one for rain or a clock too.

Lengths and rates are for the default settings. They scale with the longest template, and frequencies with the
top of the band.
"""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from birdgpu.core.files import atomic_output
from birdgpu.formats.records import Recording
from birdgpu.spectrogram.settings import Settings
from birdgpu.spectrogram.waveform import Waveform

STEADY_COUNT = 21
EVENT_COUNT = 112
SHORTEST, LONGEST = 0.2, 6.0  # the steady sounds' lengths, in longest templates

_VERSION = 3  # of the sounds, which a kept work folder holds by name

Samples = NDArray[np.floating]


def generate_noise(settings: Settings, folder: Path | None, *, events: bool) -> list[Recording]:
    """Make silence, an offset and coloured noise of 1 to 30 s, and perhaps 3 or 4.5 s of other sounds.

    With a `folder` they are files, which a cluster's workers can read.
    """
    sounds: dict[str, Callable[[], Samples]] = {}
    for number, length_s in enumerate(
        settings.max_template_s * np.geomspace(SHORTEST, LONGEST, STEADY_COUNT)
    ):
        length = 2 * round(length_s * settings.sample_rate / 2)
        sounds[f"v{_VERSION}-{number:02}"] = partial(_steady, number, length)
    for number in range(EVENT_COUNT if events else 0):
        sounds[f"{settings.high_hz:g}-v{_VERSION}-{number:03}"] = _Synthesizer(number, settings).sound
    recordings = []
    for name, sound in sounds.items():
        file = f"noise-{settings.sample_rate}-{settings.max_template_s:g}-{name}.wav"
        path = folder / file if folder else Waveform.of(_pcm(sound()), settings.sample_rate).named(file)
        if not path.exists():
            import soundfile

            with atomic_output(path, overwrite=True) as temporary:
                # Through memory, since libsndfile reports a full disk as an unknown error.
                soundfile.write(wav := BytesIO(), _pcm(sound()), settings.sample_rate, "PCM_16", format="WAV")
                temporary.write_bytes(wav.getbuffer())
        recordings.append(Recording(path))
    return recordings


def _pcm(samples: Samples) -> NDArray[np.int16]:
    return np.rint(samples * 2**15).astype(np.int16)


def _steady(number: int, length: int) -> Samples:
    if number in (STEADY_COUNT // 2, STEADY_COUNT // 2 + 1):
        return np.full(length, 0.01 * (number - STEADY_COUNT // 2))
    random, size = np.random.default_rng(number), 2 * fft.next_fast_len(length // 2, real=True)
    slope = (0.0, -0.5, -1.0, 0.5, -1.5)[number % 5]
    samples = _noise(random, np.linspace(0.005, 1.005, size // 2 + 1, dtype=np.float32) ** slope)[:length]
    return np.asarray(samples * (10 ** random.uniform(-3, -1) / samples.std()))


def _noise(random: np.random.Generator, gains: Samples) -> Samples:
    """Return noise with a gain for each frequency. As a sum over so many bins, it is Gaussian."""
    return _shaped((random.random(2 * len(gains), np.float32) - 0.5).view(np.complex64), gains)


def _shaped(spectrum: NDArray[np.complex64], gains: Samples) -> Samples:
    samples = fft.irfft(spectrum * gains.astype(np.float32, copy=False))
    return np.asarray(samples / samples.std())


class _Synthesizer:
    """A source-filter model with random parameters. It makes no whistles, which any bird might."""

    def __init__(self, number: int, settings: Settings) -> None:
        self._number, self._random, self._settings = number, np.random.default_rng([1, number]), settings
        self._rate = settings.sample_rate * settings.max_template_s / 5  # samples per scaled second
        self._length = 2 ** round(np.log2(3 * self._rate)) * int(self._random.integers(2, 4)) // 2
        self._length_s = self._length / self._rate
        top_hz = 5000 * settings.sample_rate / settings.high_hz
        self._hz = np.linspace(0, top_hz, self._length // 2 + 1, dtype=np.float32)

    def sound(self) -> Samples:
        kinds = (
            *(self._clicks, self._bursts, self._voice, self._buzz),
            *(self._engine, self._voice, self._crackle, self._barks),
        )
        events = kinds[self._number % len(kinds)]()
        samples = events / np.abs(events).max() + self._hiss() * self._between(0.001, 0.1)
        return 0.5 * samples / np.abs(samples).max()

    def _clicks(self) -> Samples:
        return self._hiss() * self._pulses(self._between(1, 40), self._between(0.002, 0.03))

    def _crackle(self) -> Samples:
        """Sharp, bright clicks of several kinds, as of fire, drops or twigs."""
        layers = (
            _noise(self._random, self._colour(-0.7, 0.7))
            * self._pulses(self._between(0.5, 8), self._between(0.001, 0.015), regular=0) ** 2
            for _ in range(3)
        )
        return np.asarray(sum(layers))

    def _bursts(self) -> Samples:
        return self._hiss() * self._pulses(self._between(0.3, 3), self._between(0.04, 0.8))

    def _barks(self) -> Samples:
        """Short, hoarse bursts with most of their sound under 2 kHz, as of dogs, coughs or knocks."""
        hump = np.exp(
            -0.5 * np.square(np.log((self._hz + 1) / self._between(500, 1500)) / self._between(0.3, 0.8))
        )
        length_s, per_s = self._between(0.015, 0.06), self._between(1, 3)
        return _noise(self._random, (hump + 0.03) * self._colour(-0.5, 0)) * self._pulses(
            per_s, length_s, rise=1
        )

    def _buzz(self) -> Samples:
        low, width = self._random.uniform(500, 9500), self._between(60, 1500)
        band = _noise(self._random, np.exp(-0.5 * np.square((self._hz - low) / width).clip(0, 50)))
        phase = np.arange(self._length, dtype=np.float32) * (2 * np.pi * self._between(0.3, 60) / self._rate)
        return band * (1 + self._random.uniform(0, 1) * np.sin(phase))

    def _engine(self) -> Samples:
        pitch = self._between(25, 250) * np.exp(self._wander(self._between(0.5, 4), 0.1))
        return self._harmonics(pitch) + self._hiss() * self._between(0.05, 1)

    def _voice(self) -> Samples:
        """Howls, cries and speech: arching pitch, formants and some breath."""
        syllables = self._wander(self._between(1.2, 9), 1)
        loudness = (syllables - np.quantile(syllables, self._random.uniform(0.3, 0.8))).clip(0) ** 0.5
        contour = self._random.uniform(0, 0.3) * loudness + self._wander(self._between(3, 25), 0.05)
        voiced = self._harmonics(self._between(130, 650) * np.exp(contour))
        return (voiced + self._hiss() * self._between(0.02, 0.7)) * loudness

    def _harmonics(self, pitch_hz: Samples) -> Samples:
        cycles = pitch_hz * self._settings.high_hz / 10_000 / self._settings.sample_rate
        phase, count = np.pi * np.modf(np.cumsum(cycles))[0].clip(1e-3, 1 - 1e-3), int(0.5 / cycles.max())
        phase = phase.astype(np.float32)
        return _shaped(fft.rfft(np.sin((2 * count + 1) * phase) / np.sin(phase) - 1), self._colour())

    def _pulses(self, per_s: float, decay_s: float, regular: float = 0.5, rise: int = 0) -> Samples:
        """Return an envelope of decaying pulses, which are `regular` with that chance, and may `rise`."""
        random, envelope = self._random, np.zeros(self._length, np.float32)
        starts_s = np.arange(random.uniform(0, min(1 / per_s, 1)), self._length_s, 1 / per_s)
        if random.random() >= regular:
            starts_s = random.uniform(0, self._length_s, len(starts_s))
        times = np.arange((6 + 2 * rise) * decay_s * self._rate) / (decay_s * self._rate)
        shape = times**rise * np.exp(-times)
        for start in (starts_s * self._rate).astype(int):
            envelope[start : start + len(shape)] += random.uniform(0.3, 1) * shape[: self._length - start]
        return envelope

    def _wander(self, per_s: float, spread: float) -> Samples:
        knots = self._random.normal(0, spread, round(per_s * self._length_s) + 2)
        places = np.linspace(0, self._length - 1, len(knots))
        return np.interp(np.arange(self._length), places, knots).astype(np.float32)

    def _hiss(self) -> Samples:
        return _noise(self._random, self._colour())

    def _colour(self, min_slope: float = -2.0, max_slope: float = 0.3) -> Samples:
        """Return a gain for each frequency: a slope, with resonances."""
        pitch = np.log(self._hz + 300)
        knots = np.linspace(pitch[0], pitch[-1], self._random.integers(6, 30))
        slope = self._random.uniform(min_slope, max_slope)
        gains = slope * (knots - knots[0]) + self._random.normal(0, 0.8, len(knots))
        return np.exp(np.interp(pitch, knots, gains), dtype=np.float32)

    def _between(self, low: float, high: float) -> float:
        return float(np.exp(self._random.uniform(np.log(low), np.log(high))))
