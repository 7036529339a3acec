import numpy as np
import pytest
import soundfile
import soxr

from birdgpu.spectrogram.pieces import PieceStream
from birdgpu.spectrogram.same_sound import excerpt_of, fingerprint_of, holds_same_sound
from birdgpu.spectrogram.settings import Settings

RATE = 22_050


def noisy(seed, seconds):
    return np.random.default_rng(seed).normal(0, 0.01, seconds * RATE)


def same_sound(source, at_s, other):
    ours, theirs = (
        np.vstack([fingerprint_of(piece, Settings()) for piece in PieceStream(path, Settings())])
        for path in (source, other)
    )
    return holds_same_sound(excerpt_of(ours, at_s, Settings()), theirs)


def saved(path, signal, rate=RATE):
    soundfile.write(path, signal, rate)
    return path


@pytest.mark.parametrize(("at_s", "held"), [(5, False), (64, True), (69.9, True)])
def test_a_trimmed_resampled_copy_holds_only_the_moments_that_it_kept(tmp_path, at_s, held):
    signal = noisy(0, 70)
    copy = np.concatenate([noisy(1, 62), -0.5 * signal[60 * RATE + 7 :]])
    other = saved(tmp_path / "copy.wav", soxr.resample(copy, RATE, 16_000), 16_000)
    assert same_sound(saved(tmp_path / "source.wav", signal), at_s, other) == held


def test_equal_clicks_and_whistles_in_other_noise_are_not_the_same_sound(tmp_path):
    def call(seed):
        signal = noisy(seed, 3) / 10
        signal[RATE : RATE + 5000] += 0.3 * np.sin(np.arange(5000)) * np.hanning(5000)
        signal[RATE + 9000] = 0.9
        return saved(tmp_path / f"{seed}.wav", signal)

    first, second = call(0), call(1)
    assert not same_sound(first, 1.2, second)


def test_silence_is_no_sound_at_all(tmp_path):
    path = saved(tmp_path / "silence.wav", np.zeros(RATE))
    assert not same_sound(path, 0.5, path)


def agree(folder, source, other):
    return same_sound(saved(folder / "a.wav", source), 1, saved(folder / "b.wav", other))


def test_a_copy_is_known_under_a_loud_hum(tmp_path):
    signal = noisy(0, 2) / 5
    assert agree(tmp_path, signal, signal + 0.9 * np.sin(np.arange(len(signal)) / 20))


def test_a_gated_sound_is_known_in_a_copy_whose_silence_was_filled(tmp_path):
    signal = noisy(0, 2) * (np.arange(2 * RATE) < RATE // 2)
    assert agree(tmp_path, signal, signal + noisy(1, 2))


def test_a_shared_sliver_is_too_little(tmp_path):
    assert not agree(tmp_path, noisy(0, 2), noisy(0, 2)[:2000])


def test_short_clips_do_not_agree_by_chance(tmp_path):
    assert not any(agree(tmp_path, noisy(seed, 1)[:5500], noisy(9, 5)) for seed in range(5))


@pytest.mark.parametrize("seconds", range(18, 30, 2))
def test_two_steady_trills_of_one_rate_are_not_the_same_sound(tmp_path, seconds):
    def trill(seed, seconds):
        return np.resize(noisy(5, 1)[:50], seconds * RATE) * 10 + noisy(seed, seconds) / 100

    assert not agree(tmp_path, trill(0, 3), trill(1, seconds))
