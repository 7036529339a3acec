from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import birdgpu
from birdgpu.cli.main import main
from birdgpu.core.box import Box
from birdgpu.spectrogram.levels import spectrogram_of
from birdgpu.spectrogram.pieces import PieceStream
from birdgpu.templates.patches import LEVELS, WHOLE, Level, PatchFinder, default_levels
from tests.spectrogram.sounds import noise, save, sweep, with_calls

SETTINGS = birdgpu.Settings()


def patches_of(path, levels=LEVELS, boxes=(WHOLE,), count=None, settings=SETTINGS):
    finder = PatchFinder(settings, levels, boxes, count)
    for piece in filter(finder.wants, PieceStream(path, settings)):
        finder.update(piece, spectrogram_of(piece, settings))
    return finder.patches()


def holds(box, seconds, hz):
    return box.start_s < seconds < box.end_s and box.low_hz < hz < box.high_hz


def test_the_first_patch_of_every_level_and_size_lies_on_the_call(tmp_path):
    save(path := tmp_path / "a.wav", with_calls(noise(5), sweep(0.1, 3200, 3400), [2.0]))
    [patches] = patches_of(path)
    kinds = [(level.view, size) for level in LEVELS for size in level.sizes]
    assert [(patch.view, patch.pixels.shape) for patch in patches[: len(kinds)]] == kinds
    assert all(holds(patch.box, 2.05, 3300) for patch in patches[: len(kinds)])
    assert max(Counter((patch.view, patch.pixels.shape) for patch in patches).values()) == 2
    for patch in patches[: len(kinds)]:
        image, (height, width) = birdgpu.image_of_file(path, SETTINGS, patch.view), patch.pixels.shape
        assert_array_equal(
            patch.pixels, image[patch.row : patch.row + height, patch.column : patch.column + width]
        )


def test_the_sizes_share_out_the_notes_of_a_song(tmp_path):
    starts_s = 0.5 + np.arange(8) * 0.55
    save(path := tmp_path / "a.wav", with_calls(noise(5), sweep(0.1, 3200, 3400), starts_s))
    levels = [Level(f"denoised-4x2-shift{shift}", ((12, 8),), dense=True) for shift in range(4)]
    [patches] = patches_of(path, levels)
    assert [sum(holds(patch.box, start_s + 0.05, 3300) for patch in patches) for start_s in starts_s] == [
        1
    ] * 8


def test_each_box_gives_its_own_call_in_any_piece(tmp_path):
    sound = with_calls(noise(70), sweep(0.1, 3200, 3400), [2.0, 66.0])
    save(path := tmp_path / "a.wav", with_calls(sound, sweep(0.1, 7000, 7200, 0.01), [66.0]))
    boxes = [Box(1.9, 2.2, 0, np.inf), Box(65.9, 66.2, 6000, 8000), Box(80, 81, 0, np.inf)]
    [early], [late], outside = patches_of(path, [Level("linear-4x2", ((12, 16),))], boxes, 1)
    assert holds(early.box, 2.05, 3300)
    assert holds(late.box, 66.05, 7100)
    assert not outside


@pytest.mark.parametrize(("sound", "any_patches"), [(np.zeros(40_000), False), (sweep(0.12, 2e3, 4e3), True)])
def test_silence_gives_no_patches_and_a_very_short_clip_gives_narrower_ones(tmp_path, sound, any_patches):
    save(path := tmp_path / "a.wav", sound)
    assert bool(patches_of(path)[0]) == any_patches


def test_every_preset_has_all_levels_and_a_narrow_band_has_those_that_fit():
    assert all(default_levels(settings) == LEVELS for settings in birdgpu.PRESETS.values())
    narrow = birdgpu.Settings(low_hz=3000, high_hz=3400)
    assert [level.view for level in default_levels(narrow)] == ["linear", "denoised"]


@pytest.mark.parametrize("option", [[], ["--clips"]])
def test_templates_cuts_patches_that_match_their_own_recording(tmp_path, option):
    (folder := tmp_path / "birds/wren").mkdir(parents=True)
    save(folder / "a.wav", with_calls(noise(3), sweep(0.2, 3000, 5000), [1.0]))
    assert main(["templates", str(folder.parent), "--patches", *option, "-o", str(tmp_path / "b.h5")]) == 0
    bank = birdgpu.load_bank(tmp_path / "b.h5")
    assert set(bank.views) == {level.view for level in LEVELS}
    assert birdgpu.score_recordings(bank, folder / "a.wav")[0].min() > 0.999
