"""One row per window or segment."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from birdgpu import (
    BirdgpuError,
    Matcher,
    Template,
    make_bank,
    match_recordings,
    merge_scores,
    open_scores,
)
from birdgpu.cli.main import main
from birdgpu.extraction import extractors
from birdgpu.matching.cuda import engine as cuda
from birdgpu.matching.reference import score_map
from birdgpu.spectrogram.pieces import PieceStream
from birdgpu.spectrogram.views import images_of
from birdgpu.templates import matcher
from tests.extraction.jobs import SETTINGS, stored, write_noise
from tests.matching.cuda.host import HostRuntime


def by_brute_force(bank, path, spans):
    """The best score among all positions whose middle lies in each span."""
    best = np.full((len(spans), len(bank)), -np.inf)
    for piece in PieceStream(path, SETTINGS):
        images = images_of(piece, SETTINGS, bank.views)
        for j, name in enumerate(bank.views):
            view, pixels = SETTINGS.view(name), bank.pixels[j]
            scores = np.fmax.reduce(
                score_map(images[name], pixels, bank.rows[j], view.max_shift), initial=-np.inf
            )
            frames = np.arange(len(scores)) * view.column_frames  # of the STFT, from the piece's start
            middles = frames + piece.first_column * 2 + (pixels.shape[1] - 1) / 2 * view.column_frames
            seconds = (middles * 64 + 64) / 8000
            own = frames < piece.owned_columns * 2 if not piece.last else True
            for row, (start, end) in enumerate(spans):
                inside = scores[own & (seconds >= start) & (seconds < end)]
                best[row, j] = max(best[row, j], inside.max(initial=-np.inf))
    return np.where(np.isinf(best), 0, best)


@pytest.fixture
def mixed(audio, bank):
    """The bank, with templates of two more resolutions from the last piece of the longest recording."""
    more = [
        Template(
            images_of(list(PieceStream(audio[5], SETTINGS))[-1], SETTINGS, [view])[view][2:8, 3:9], 2, view
        )
        for view in ("denoised-mel12x4-shift1", "linear-4x1")
    ]
    return make_bank(SETTINGS, [*map(Template, bank.pixels, bank.rows.tolist(), bank.views), *more])


@pytest.fixture
def every_position(monkeypatch):
    monkeypatch.setattr(extractors, "MIN_RUN", 1)
    monkeypatch.setattr(extractors, "_RUNS_PER_WINDOW", 10_000)


@pytest.mark.parametrize("engine", ["cpu", "torch", "cuda"])
def test_each_window_has_the_best_match_whose_middle_it_holds(
    audio, mixed, every_position, monkeypatch, engine
):
    monkeypatch.setattr(cuda, "CupyRuntime", lambda device: HostRuntime())
    monkeypatch.setattr(matcher, "RUN_TEMPLATES", {"host": 4, "device": 4})
    monkeypatch.setattr(extractors, "BLOCK", 2)
    pytest.importorskip("torchaudio")
    match_recordings(mixed, [audio[5], audio[0]], "scores.h5", window_s=0.701, overlap_s=0.3, engine=engine)
    starts = 0.401 * np.arange(12)
    long, short = np.column_stack([starts, [*starts[:-1] + 0.701, 5]]), [(0, 0.701), (0.401, 1)]
    with open_scores("scores.h5") as scores:
        assert scores.recordings == [audio[5]] * 12 + [audio[0]] * 2
        assert_allclose(np.column_stack([scores.window_start_s, scores.window_end_s]), [*long, *short])
        assert_allclose(scores[scores.rows_of(audio[5])], by_brute_force(mixed, audio[5], long), atol=1e-4)
        assert_allclose(scores[scores.rows_of(audio[0])], by_brute_force(mixed, audio[0], short), atol=1e-4)


def test_the_best_window_is_the_whole_recordings_match_at_the_same_place(audio, mixed):
    match_recordings(mixed, audio[3], "whole.h5", positions=True)
    match_recordings(mixed, audio[3], "windows.h5", positions=True, window_s=0.495)  # the rest is a sliver
    best = stored("windows.h5").argmax(axis=0), np.arange(len(mixed))
    assert len(stored("windows.h5")) == 3
    for name in ("scores", "start_s", "low_hz"):
        assert_allclose(stored("windows.h5", name)[best], stored("whole.h5", name)[0], atol=1e-5)


@pytest.mark.parametrize("engine", ["cpu", "torch", "cuda"])
@pytest.mark.parametrize("window_s", [0.9, 0.98, 3])
def test_a_short_recording_has_its_best_matches_alone_or_beside_a_long_one(
    audio, mixed, monkeypatch, engine, window_s
):
    monkeypatch.setattr(cuda, "CupyRuntime", lambda device: HostRuntime())
    pytest.importorskip("torchaudio")
    expected = by_brute_force(mixed, audio[0], [(0, 1)])[0]
    for name, paths in ("alone.h5", audio[:1]), ("beside.h5", [audio[0], audio[5]]):
        match_recordings(mixed, paths, name, window_s=window_s, engine=engine)
        with open_scores(name) as scores:
            windows = scores[scores.rows_of(audio[0])]
        assert len(windows) == (2 if window_s == 0.9 else 1)
        assert_allclose(windows.max(axis=0), expected, atol=1e-4)


def test_a_template_of_any_resolution_is_found_where_it_was_cut(audio, mixed):
    match_recordings(mixed, audio[5], "scores.h5", positions=True)
    first_s = list(PieceStream(audio[5], SETTINGS))[-1].first_column * 128 / 8000
    assert_allclose(stored("scores.h5")[0, -2:], 1, atol=1e-4)
    # Column 3 is centred on frame 12 or 3, whose own centre is 64 samples in.
    edges = np.array([12 * 64 + 64 - 128, 3 * 64 + 64 - 32]) / 8000
    assert_allclose(stored("scores.h5", "start_s")[0, -2:], first_s + edges, atol=1e-5)
    low, high = 2.5 * 62.5 + 700, 60.5 * 62.5 + 700
    assert_allclose(
        stored("scores.h5", "low_hz")[0, -2:], [low * (high / low) ** (2 / 12) - 700, 9 * 62.5], 1e-5
    )


def test_windows_grow_merge_and_keep_a_row_for_an_unreadable_recording(audio, bank):
    match_recordings(bank, [*audio, "absent.wav"], "all.h5", window_s=1)
    assert np.isnan(stored("all.h5")).all(axis=1).tolist() == [False] * 13 + [True]
    match_recordings(bank.subset([4, 1]), audio[3:], "grown.h5", window_s=1)
    summary = match_recordings(bank, [*audio, "absent.wav"], "grown.h5", window_s=1)
    assert (summary.recordings, summary.rows, summary.pairs_matched) == (7, 14, 3 * 12 + 3 * 10)
    for number in (1, 2):
        match_recordings(bank, [*audio, "absent.wav"], f"{number}.h5", window_s=1, shard=(number, 2))
    merge_scores(["2.h5", "1.h5"], "merged.h5")
    for path in "grown.h5", "merged.h5":
        assert stored(path, "recordings") == stored("all.h5", "recordings")
        for name in "scores", "window_start_s", "window_end_s":
            assert_allclose(stored(path, name), stored("all.h5", name), atol=1e-5)
    for other in {"window_s": 2}, {"window_s": 1, "overlap_s": 0.5}, {}:
        with pytest.raises(BirdgpuError, match="other settings"):
            match_recordings(bank, audio, "all.h5", **other)


def test_a_table_with_times_gives_one_row_per_segment_in_its_order(audio, mixed, every_position):
    rows = [(5, 3.101, 4.501), (0, 0, 0.5), (5, 0.201, 3.301), (0, 7, 8), (5, 4.8, 9)]
    lines = [f"{audio[number]},{start},{end}\n" for number, start, end in rows]
    Path("segments.csv").write_text("file,start_s,end_s\n" + "".join(lines[:2]))
    match_recordings(mixed, "segments.csv", "scores.h5")
    Path("segments.csv").write_text("file,start_s,end_s\n" + "".join(lines))
    assert "starts after its end" in match_recordings(mixed, "segments.csv", "scores.h5").unreadable[audio[0]]
    expected = [by_brute_force(mixed, audio[number], [span])[0] for number, *span in rows]
    expected[3] = np.nan * expected[3]
    assert_allclose(stored("scores.h5"), expected, atol=1e-4)
    assert_array_equal(stored("scores.h5", "window_start_s"), [row[1] for row in rows])
    assert match_recordings(mixed, "segments.csv", "scores.h5").pairs_matched == 0


def test_a_recording_shorter_than_a_template_has_one_window_of_zeros(audio, bank):
    match_recordings(bank, write_noise(Path("short.wav"), 0, 0.02), "scores.h5", window_s=1, positions=True)
    assert stored("scores.h5").tolist() == [[0] * len(bank)]
    assert np.isnan(stored("scores.h5", "start_s")).all()


@pytest.mark.parametrize(
    "options", ["--window 0", "--window nan", "--window 1e9", "--overlap 1", "--window 1 --overlap 1"]
)
def test_windows_that_make_no_sense_are_refused(audio, options):
    assert main(["match", "bank.h5", "audio", "-o", "scores.h5", *options.split()]) == 2
    assert not list(Path().glob("*scores*"))


def test_a_recording_that_is_restored_during_an_unfinished_run_keeps_its_windows(audio, bank):
    def stop_at_the_output(what, done, total):
        if what == "rows written":
            raise KeyboardInterrupt

    match_recordings(bank, audio[4], "scores.h5", window_s=1)
    before, original = stored("scores.h5"), Path(audio[4]).read_bytes()
    write_noise(Path(audio[4]), 99, 3)
    with pytest.raises(KeyboardInterrupt):
        match_recordings(bank, audio[4], "scores.h5", window_s=1, progress=stop_at_the_output)
    Path(audio[4]).write_bytes(original)
    assert match_recordings(bank, audio[4], "scores.h5", window_s=1).pairs_matched == 0
    assert_array_equal(stored("scores.h5"), before)
    assert stored("scores.h5", "duration_s").tolist() == [3, 3, 3]


def test_runs_that_do_not_fit_on_the_device_are_reduced_on_the_host(audio, bank, monkeypatch):
    def submit(self, images, run=None, *, download=True, original=Matcher.submit):
        if not download:
            raise MemoryError
        return original(self, images, run)

    match_recordings(bank, audio, "roomy.h5", window_s=1)
    monkeypatch.setattr(Matcher, "submit", submit)
    match_recordings(bank, audio, "short.h5", window_s=1)
    assert_array_equal(stored("short.h5"), stored("roomy.h5"))
