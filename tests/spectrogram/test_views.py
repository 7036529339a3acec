from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.signal import get_window

from birdgpu import match_templates
from birdgpu.core.errors import EngineUnavailableError, UsageError
from birdgpu.spectrogram.pieces import PieceStream, whole_piece
from birdgpu.spectrogram.settings import PRESETS, VIEWS, Settings
from birdgpu.spectrogram.stft import Strip
from birdgpu.spectrogram.views import image_of_file, image_of_signal, images_of, shrink, stacked_images
from tests.spectrogram.sounds import RATE, best_score, noise, save, sweep, with_calls

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
SONG = with_calls(noise(3), sweep(0.3, 2000, 4000, 0.02), [0.5, 2])


@pytest.mark.parametrize(("downsample", "sigma"), [(1, 1.5), (2, 1.5), (3, 1.85), (4, 2.2)])
@pytest.mark.parametrize("view", VIEWS)
def test_an_image_is_the_blurred_and_thinned_stft(view, downsample, sigma):
    frames = np.array([SONG[start : start + 512] for start in range(0, len(SONG) - 511, 256)])
    pixels = np.abs(np.fft.rfft(frames * get_window("hann", 512))).T[4:232]
    if view == "denoised":
        pixels = pixels**0.5 - np.quantile(pixels**0.5, 0.5, axis=1, keepdims=True, method="lower")
    expected = gaussian_filter(pixels, sigma, mode="nearest")[::downsample, ::downsample]
    image = image_of_signal(SONG, RATE, Settings(downsample=downsample), view)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, expected, atol=2e-6 * np.ptp(expected))


@pytest.mark.parametrize(("preset", "pitch"), [("default", 4000), ("low", 300), ("ultrasonic", 45_000)])
@pytest.mark.parametrize("downsample", [1, 2, 4])
def test_a_pip_lies_at_its_time_and_pitch(preset, pitch, downsample):
    settings = replace(PRESETS[preset], downsample=downsample)
    time = np.arange(settings.sample_rate) / settings.sample_rate
    pip = np.exp(-(((time - 0.4) / (settings.window / settings.sample_rate)) ** 2)) * np.sin(
        2 * np.pi * pitch * time
    )
    image = image_of_signal(pip, settings.sample_rate, settings) ** 2
    row, column = (np.average(places, weights=image) + 0.5 for places in np.indices(image.shape))
    assert settings.seconds_at(column) == pytest.approx(0.4, abs=0.1 * settings.column_s)
    assert settings.hz_at(row) == pytest.approx(pitch, abs=0.1 * settings.row_hz)


def test_the_image_of_a_file_joins_its_pieces_without_a_seam(tmp_path):
    signal = with_calls(noise(24), sweep(0.3, 2000, 4000, 0.02), [1, 9, 21])
    image = image_of_file(save(tmp_path / "a.wav", signal), Settings(piece_s=10))
    np.testing.assert_allclose(image, image_of_signal(signal, RATE), atol=1e-6)


@pytest.mark.parametrize("view", VIEWS)
def test_silence_and_sound_under_the_band_give_constant_images(view):
    assert not image_of_signal(np.zeros(RATE), RATE, view=view).any()
    assert not image_of_signal(noise(0.1, rate=8000), 8000, PRESETS["ultrasonic"], view).any()


def test_downsampling_by_4_does_not_alias_stripes_into_slow_waves():
    stripes = np.tile(np.cos(2 * np.pi * 0.22 * np.arange(400)), (8, 1))
    assert np.abs(shrink(stripes, Settings(downsample=4))[:, 3:-3]).max() < 0.02  # 0.12 at sigma 1.5


@pytest.mark.parametrize(
    ("signal", "rate", "view", "cause"),
    [
        (np.zeros((RATE, 2)), RATE, "linear", "channels, samples"),
        ([], RATE, "linear", "channels, samples"),
        (SONG, 0, "linear", "sample rate"),
        (SONG, RATE, "log", "linear, denoised"),
    ],
)
def test_wrong_arguments_are_refused_with_the_cause(signal, rate, view, cause):
    with pytest.raises(UsageError, match=cause):
        image_of_signal(signal, rate, view=view)


def assert_scores_agree(path, device):
    piece = next(iter(PieceStream(path, Settings())))
    host, other = (images_of(piece, Settings(), VIEWS, where) for where in (None, device))
    for view in VIEWS:
        assert str(other[view].device) == device
        image = other[view].cpu().numpy()
        np.testing.assert_allclose(image, host[view], atol=1e-4 * np.ptp(host[view]))
        for row in range(0, 100, 12):
            template = np.random.default_rng(row).random((14, 8)).cumsum(1)
            assert best_score(image, template, row) == pytest.approx(
                best_score(host[view], template, row), abs=1e-4
            )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("signal", "rate"),
    [
        (SONG, RATE),
        (SONG[:-256], RATE),
        (SONG, 8000),
        (np.array([SONG, noise(3, seed=1)]), 44_100),
        (np.r_[SONG, np.zeros(4 * RATE)], 32_000),
        (with_calls(SONG / 10, noise(0.05, 0.5), [1.2]), RATE),
        (with_calls(np.zeros(RATE), sweep(0.3, 2000, 4000), [0.5]), RATE),
    ],
    ids=["odd", "even", "8 kHz", "stereo", "gap", "thump", "no noise"],
)
def test_pytorch_gives_the_scores_of_numpy(tmp_path, signal, rate, device):
    pytest.importorskip("torchaudio")
    assert_scores_agree(save(tmp_path / "a.wav", signal, rate), device)


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_gives_the_scores_of_numpy_on_real_recordings(real_data, device):
    pytest.importorskip("torchaudio")
    for path in sorted(real_data.glob("nips4b/audio/*"))[::100]:
        assert_scores_agree(path, device)


@pytest.mark.parametrize("view", ["linear-4x2", "denoised-mel32x2"])
def test_a_near_call_keeps_its_shape_among_many_faint_sounds(view):
    call, quiet = sweep(0.3, 2000, 4000, 0.5), noise(10, 1e-5)
    busy = with_calls(quiet, sweep(0.1, 6000, 6500, 1e-4), np.arange(0.2, 9.5, 0.4))
    alone, among = (image_of_signal(with_calls(bed, call, [5.0]), RATE, view=view) for bed in (quiet, busy))
    assert np.corrcoef(alone.ravel(), among.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("view", ["linear-4x2", "denoised-mel32x2"])
def test_a_faint_call_still_matches_beside_a_full_scale_thump(view):
    faint = with_calls(noise(10, 1e-6), sweep(0.3, 2000, 4000, 1e-5), [1.0])
    quiet, loud = (
        image_of_signal(with_calls(faint, sweep(0.1, 300, 300, a), [8.0]), RATE, view=view) for a in (0, 1)
    )
    assert match_templates([loud], [quiet[8:24, 40:60]], [8]).scores.item() > 0.99


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_turns_down_thumps_as_each_piece_alone_does(device):
    pytest.importorskip("torchaudio")
    settings, views = Settings(), ["linear-4x2", "denoised-mel32x8"]
    faint = [with_calls(noise(s, 1e-5), sweep(0.1, 6000, 6500, 1e-4), [0.2, 0.6, 1.0]) for s in (2.4, 7, 3)]
    thumped = (with_calls(sound, sweep(0.1, 300, 300, 0.9), [2.25]) for sound in faint[:2])
    pieces = [
        whole_piece(sound[: len(sound) // 256 * 256], RATE, settings)
        for sound in (*thumped, faint[2], np.zeros(512))
    ]
    shapes = np.array([piece.samples.shape for piece in pieces])
    strip = Strip(
        np.hstack([piece.samples[0] for piece in pieces]), shapes[:, 1].cumsum() - shapes[:, 1], shapes
    )
    for view, (stack, widths) in stacked_images(strip, pieces, settings, views, device).items():
        for piece, image, width in zip(pieces, stack.cpu().numpy(), widths, strict=True):
            alone = images_of(piece, settings, [view])[view]
            np.testing.assert_allclose(image[:, :width], alone, atol=1e-4 * np.ptp(alone))


def test_a_device_that_is_not_there_is_a_clear_error():
    with pytest.raises(EngineUnavailableError, match="do not run on cuda:99"):
        image_of_signal(np.ones(5000), 22_050, device="cuda:99")
