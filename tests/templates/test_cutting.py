import hashlib
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile

from birdgpu import BirdgpuError, cut_templates, load_bank
from birdgpu.core.errors import EngineUnavailableError, UsageError
from birdgpu.spectrogram.settings import PRESETS
from birdgpu.templates import cutting
from birdgpu.templates.table import Flag
from tests.templates.chirps import RATE, write_chirps, write_dataset


def counts(labels, **options):
    return Counter(Path(source).stem for source in cut_templates(labels, **options).bank.sources)


def test_templates_lie_on_the_calls_and_name_their_source(tmp_path):
    bank = cut_templates(write_dataset(tmp_path, "file,species,individual", "a.wav,Wren;Jay,R7")).bank
    assert bank.species == (("Wren", "Jay"),) * 3
    assert bank.individuals == ("R7",) * 3
    assert set(bank.source_digests) == {hashlib.sha256((tmp_path / "a.wav").read_bytes()).hexdigest()[:32]}
    np.testing.assert_allclose(bank.boxes[:, :2].mean(axis=1), [0.3, 0.8, 1.3], atol=0.03)
    np.testing.assert_allclose(bank.boxes[:, 2:].mean(axis=1), 3300, atol=200)


@pytest.mark.parametrize("wanted", range(1, 7))
def test_recordings_are_taken_alone_then_clean_then_best_then_shortest(tmp_path, wanted):
    for name, seconds in {
        "short": 2,
        "long": 3,
        "unrated": 1.9,
        "poor": 1.8,
        "busy": 1.7,
        "mixed": 1.6,
    }.items():
        write_chirps(tmp_path / f"{name}.wav", seconds=seconds)
    labels = write_dataset(
        tmp_path,
        "file,species,quality,background_species",
        *("mixed.wav,Wren;Jay,A,", "busy.wav,Wren,A,Jay", "poor.wav,Wren,E,", "unrated.wav,Wren,,"),
        *("long.wav,Wren,A,", "short.wav,Wren,A,", *(f"jay{n}.wav,Jay,A," for n in range(6))),
    )
    bank = cut_templates(labels, per_species=wanted, per_recording=1).bank.of_species("Wren")
    order = ["short", "long", "unrated", "poor", "busy", "mixed"]
    assert {Path(source).stem for source in bank.sources} == set(order[:wanted])


def test_no_recording_or_species_exceeds_its_share_and_none_is_decoded_in_vain(tmp_path, decoder_tasks):
    labels = write_dataset(
        tmp_path, "file,species", *(f"{n}.wav,Wren" for n in "abcde"), "j.wav,Jay", "n.wav,"
    )
    assert counts(labels, per_species=5, per_recording=2) == {"a": 2, "b": 2, "c": 1, "j": 2}
    decoded = [Path(file.name).stem for task, file in decoder_tasks if task != "HeaderDurations"]
    assert sorted(decoded) == ["a", "b", "c", "j"]


def test_an_interrupted_run_resumes_without_cutting_again(tmp_path, decoder_tasks, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    labels = write_dataset(tmp_path / "audio", "file,species", "a.wav,Wren", "b.wav,Jay")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cutting, "save_bank", stop)
        cut_templates(labels, output=tmp_path / "bank.h5")
    decoder_tasks.clear()
    cut_templates(labels, output=tmp_path / "bank.h5")
    assert not decoder_tasks
    assert load_bank(tmp_path / "bank.h5").ids == cut_templates(labels).bank.ids
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audio", "bank.h5"]


def test_the_strongest_calls_are_kept_in_both_views(tmp_path):
    write_chirps(tmp_path / "a.wav", [0.05, 0.4, 0.1, 0.2])
    write_chirps(tmp_path / "b.wav", [0.05, 0.1, 0.4, 0.2])
    labels = write_dataset(tmp_path, "file,species", "a.wav,Wren", "b.wav,Wren")
    bank = cut_templates(labels, views=["linear", "denoised"], per_species=3, per_recording=2).bank
    assert bank.views == ("linear", "denoised") * 3
    np.testing.assert_allclose(bank.boxes[:, :2].mean(axis=1), np.repeat([0.8, 1.8, 1.3], 2), atol=0.03)


def test_each_recording_is_of_another_individual_unless_more_are_asked_for(tmp_path, caplog):
    caplog.set_level("INFO")
    labels = write_dataset(
        tmp_path, "file,species,recordist", "a.wav,Wren,Ann", "b.wav,Wren,Ann", "c.wav,Wren,Bo"
    )
    assert set(counts(labels)) == {"a", "c"}
    assert "too few individuals to reach the target for 1 species: Wren" in caplog.text
    assert set(counts(labels, recordings_per_individual=2)) == {"a", "b", "c"}


def test_a_recording_without_calls_does_not_use_up_its_individual(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(RATE), RATE)
    labels = write_dataset(tmp_path, "file,species,recordist", "a.wav,Wren,Ann", "b.wav,Wren,Ann")
    assert counts(labels) == {"b": 3}


def test_a_copy_of_a_recording_does_not_count_toward_the_target(tmp_path):
    write_chirps(tmp_path / "a.wav")
    shutil.copy(tmp_path / "a.wav", tmp_path / "b.wav")
    labels = write_dataset(tmp_path, "file,species", "a.wav,Wren", "b.wav,Wren", "c.wav,Wren")
    assert counts(labels, per_species=6) == {"a": 3, "c": 3}


def test_the_same_templates_come_whatever_the_threads_row_order_and_folder(tmp_path):
    rows = [f"{n}.wav,{species}" for n, species in enumerate(["A", "A;B", "B", "A", "C;B", "A", "C"])]
    first = cut_templates(write_dataset(tmp_path / "x", "file,species", *rows), per_species=5, threads=1).bank
    again = cut_templates(tmp_path / "x/labels.csv", per_species=5, threads=5).bank
    moved = cut_templates(write_dataset(tmp_path / "y", "file,species", *rows[::-1]), per_species=5).bank
    assert len(first) == 3 * 5
    assert again.ids == first.ids
    assert sorted(zip(moved.ids, moved.source_digests, strict=True)) == sorted(
        zip(first.ids, first.source_digests, strict=True)
    )


def test_unreadable_recordings_are_listed_and_skipped(tmp_path, caplog):
    labels = write_dataset(tmp_path, "file,species", "a.wav,Wren", "b.wav,Jay", "c.wav,Wren", "d.wav,Wren")
    (tmp_path / "a.wav").unlink()
    (tmp_path / "b.wav").write_bytes(b"")
    (tmp_path / "c.wav").write_text("<html>Not found</html>")
    result = cut_templates(labels)
    assert [Path(name).name for name in result.unreadable] == ["a.wav", "b.wav", "c.wav"]
    assert (len(result.bank), result.species_without_templates) == (3, ("Jay",))
    assert (
        f"labels.csv, row 2: {tmp_path}/a.wav: no such file (paths are relative to the table," in caplog.text
    )
    assert "b.wav: the file is empty" in caplog.text
    assert "no templates for 1 species: Jay" in caplog.text


def test_a_steady_sound_gives_flagged_templates(tmp_path):
    t = np.arange(3 * RATE) / RATE
    buzz = 0.2 * np.sin(2 * np.pi * 5000 * t) * (1 + 0.3 * np.sin(2 * np.pi * 9 * t))
    soundfile.write(tmp_path / "a.wav", buzz + np.random.default_rng(0).normal(0, 0.002, len(t)), RATE)
    bank = cut_templates(write_dataset(tmp_path, "file,species", "a.wav,Cicada", "b.wav,Wren")).bank
    assert set(zip(bank.species, bank.flags.tolist(), strict=True)) == {
        (("Cicada",), Flag.STEADY),
        (("Wren",), 0),
    }


@pytest.mark.parametrize(("hz", "edge", "preset"), [(220, "lower", "low"), (8950, "upper", "ultrasonic")])
def test_calls_at_the_edge_of_the_band_bring_advice(tmp_path, caplog, hz, edge, preset):
    write_chirps(tmp_path / "a.wav", hz=hz)
    cut_templates(write_dataset(tmp_path, "file,species", "a.wav,Odd", "b.wav,Wren"))
    (message,) = caplog.messages
    assert f"{edge} edge" in message
    assert "1 species: Odd " in message
    assert f"--preset {preset}" in message


def test_the_low_preset_holds_a_hoot_without_advice(tmp_path, caplog):
    write_chirps(tmp_path / "a.wav", hz=220)
    assert len(cut_templates(write_dataset(tmp_path, "file,species", "a.wav,Owl"), PRESETS["low"]).bank) == 3
    assert not caplog.messages


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("empty.wav,Wren", "no recording could be read"),
        ("silent.wav,Wren", "no calls"),
        ("a.wav,", "has a species"),
    ],
)
def test_a_bank_that_would_be_empty_is_an_error(tmp_path, row, message):
    (tmp_path / "empty.wav").touch()
    soundfile.write(tmp_path / "silent.wav", np.zeros(RATE), RATE)
    with pytest.raises(BirdgpuError, match=f"labels.csv: .*{message}"):
        cut_templates(write_dataset(tmp_path, "file,species", row))


def test_a_dataset_whose_sound_is_elsewhere_gets_one_message(tmp_path, caplog):
    (table := tmp_path / "labels.csv").write_text("file,species\na.wav,Wren\nb.wav,Wren\n")
    with pytest.raises(BirdgpuError, match=r"none of its 2 recordings was found.*audio_dir"):
        cut_templates(table)
    assert not caplog.messages


@pytest.mark.parametrize("options", [{"views": "log"}, {"views": []}, {"per_species": 0}, {"device": -1}])
def test_wrong_options_are_refused_before_anything_is_read(options):
    with pytest.raises(UsageError):
        cut_templates("nowhere.csv", **options)


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(EngineUnavailableError, match="no CUDA device 99"):
        cut_templates("nowhere.csv", device=99)


@pytest.mark.gpu
def test_a_gpu_cuts_what_the_cpu_cuts(tmp_path):
    labels = write_dataset(tmp_path, "file,species", "a.wav,Wren")
    host, device = cut_templates(labels).bank, cut_templates(labels, device=0).bank
    np.testing.assert_array_equal(device.boxes, host.boxes)
    np.testing.assert_allclose(device.pixels.values, host.pixels.values, rtol=1e-3, atol=1e-5)


def test_nips4b_gives_thousands_of_templates_and_every_species_some(real_data):
    result = cut_templates(real_data / "nips4b/labels.csv")
    assert 4000 < len(result.bank) < 6000
    assert (result.unreadable, result.species_without_templates) == ({}, ())
