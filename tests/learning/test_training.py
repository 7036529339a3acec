import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import birdgpu
from birdgpu import BirdgpuError, load_model, predict_recordings, read_dataset, train_model
from birdgpu.core.resources import Resources
from birdgpu.formats.records import Dataset, Recording
from birdgpu.learning import fitting, selection, session
from birdgpu.pipeline import audio_file, stored_images
from birdgpu.spectrogram.settings import Settings
from birdgpu.templates.patches import LEVELS
from tests.learning.generated import QUICK, QUICK_PAPER

RIGHT = [0, 0, 1, 1, 2, 2]


def predict(model, audio, **options):
    return predict_recordings(model, audio, threads=1, **options).predictions.scores


def test_a_model_names_songs_that_it_has_not_heard_and_engines_agree(model_path, songs):
    found = predict(model_path, songs / "test", engine="cpu")
    assert found.argmax(axis=1).tolist() == RIGHT
    assert found.max(axis=1).min() > 0.5
    assert_allclose(predict(model_path, songs / "test/fall", engine="numpy"), found[2:4], atol=0.01)
    assert sorted(path.name for path in songs.iterdir()) == ["model.h5", "test", "train"]


def test_silence_noise_hum_and_clicks_get_no_confident_species(model_path, tmp_path):
    random, t = np.random.default_rng(7), np.arange(160_000) / 16_000
    sounds = {
        "zeros": 0 * t,
        "dither": random.integers(-1, 2, len(t)) / 32768,
        "rumble": np.cumsum(random.normal(0, 1e-4, len(t))),
        "hum": 0.1 * np.sin(2 * np.pi * 50 * t) ** 3,
        "click": (t == 5) * 0.5,
        "instant": random.normal(0, 0.1, 100),
    }
    for name, sound in sounds.items():
        soundfile.write(tmp_path / f"{name}.wav", sound, 16_000)
    assert predict(model_path, tmp_path).max() < 0.3


def test_a_song_scores_as_well_in_a_long_quiet_recording_as_in_a_short_one(model_path, songs, tmp_path):
    song, rate = soundfile.read(short := songs / "test/fall/0.wav")
    quiet = np.random.default_rng(0).normal(0, song[:1000].std(), 130 * rate)
    quiet[100 * rate :][: len(song)] = song
    soundfile.write(tmp_path / "long.wav", quiet, rate)
    alone, within = predict(model_path, [short, tmp_path / "long.wav"])
    assert within[1] > alone[1] - 0.1 > 0.5 > within[[0, 2]].max()


@pytest.mark.usefixtures("little_noise")
def test_given_scores_are_reused_and_left_as_they_were(songs, tmp_path):
    bank = birdgpu.cut_templates(songs / "train", threads=1).bank
    birdgpu.match_recordings(bank, songs / "train", scores := tmp_path / "scores.h5", threads=1)
    before = scores.read_bytes()
    training = train_model(songs / "train", None, QUICK, bank=bank, scores=scores, threads=1)
    assert training.pairs_matched == 4 * len(bank)  # the generated noise alone
    assert scores.read_bytes() == before
    assert predict(training.model, songs / "test").argmax(axis=1).tolist() == RIGHT
    with pytest.raises(BirdgpuError, match="name their bank too"):
        train_model(songs / "train", scores=scores)


@pytest.mark.usefixtures("little_noise")
def test_an_interrupted_run_resumes_without_cutting_or_matching_again(
    songs, tmp_path, monkeypatch, decoder_tasks
):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(selection, "tune_species", stop)
        train_model(songs / "train", tmp_path / "model.h5", QUICK_PAPER, threads=1)
    decoder_tasks.clear()
    (tmp_path / ".model.h5.0123abcd.partial").touch()
    assert train_model(songs / "train", tmp_path / "model.h5", QUICK_PAPER, threads=1).pairs_matched == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.h5"]
    assert {task for task, _ in decoder_tasks} == {"HeaderDurations"}


@pytest.mark.usefixtures("little_noise")
@pytest.mark.parametrize(
    ("piece_s", "megabytes", "to_match"),
    [(60, 10, []), (2, 10, ["Imaging"]), (60, 1, ["Imaging"])],
    ids=["short", "long", "no room"],
)
def test_a_recording_is_hashed_once_and_decoded_again_to_match_only_if_its_images_are_too_large(
    songs, monkeypatch, decoder_tasks, piece_s, megabytes, to_match
):
    monkeypatch.setattr(session, "MAX_STORED_BYTES", megabytes << 20)
    hashed, digest_file = Counter(), audio_file.digest_file
    monkeypatch.setattr(audio_file, "digest_file", lambda path: hashed.update([path]) or digest_file(path))
    settings = Settings(piece_s=piece_s, max_template_s=1)
    train_model(songs / "train", None, QUICK, settings=settings, threads=1)
    assert set(hashed.values()) == {1}
    assert all(file.digest for _, file in decoder_tasks)  # so no decoder hashes it again
    for path in songs.glob("train/*/*"):
        tasks = sorted(task for task, file in decoder_tasks if Path(file.name) == path)
        assert tasks == [*to_match, "SoundExtractor"]


@pytest.mark.usefixtures("little_noise")
def test_only_recordings_that_gave_no_templates_are_decoded_to_match(songs, decoder_tasks):
    train_model(songs / "train", None, replace(QUICK, per_species=2), threads=1)
    counts = Counter((task, file.name) for task, file in decoder_tasks if "/train/" in file.name)
    assert set(counts.values()) == {1}
    assert sum(task == "Imaging" for task, _ in counts) == 18 - 3 * 2


@pytest.mark.usefixtures("little_noise")
@pytest.mark.parametrize("case", ["kept", "older bank", "damaged"])
def test_scores_in_training_are_those_of_match_whether_or_not_images_were_kept(
    songs, tmp_path, monkeypatch, caplog, case
):
    monkeypatch.setattr(stored_images, "HOST_COLUMNS", 600)  # so that there are several batches
    older = [birdgpu.cut_templates(songs / "train", threads=1).bank] * (
        case == "older bank"
    )  # of another view
    resources = Resources(threads=1)
    inputs = session.read_inputs(
        songs / "train", QUICK, None, None, None, older, None, None, False, None, resources
    )
    if case == "damaged":
        with session.open_session(inputs, None, tmp_path, resources) as run:
            run.first_set(run.examples.rows)
        with h5py.File(run.store.parts()[0], "r+") as part:
            part["arrays"][LEVELS[0].view][:1000] = 0
    with session.open_session(inputs, None, tmp_path, resources) as run:
        for bank in run.prepare(), *older:
            expected = birdgpu.score_recordings(bank, [r.path for r in run.dataset], threads=1)[0]
            assert_allclose(run.scores.read(np.flatnonzero(run.examples.real), bank.ids), expected, atol=1e-6)
        assert_allclose(run.scores.duration_s[run.examples.real], 3.5, atol=0.01)
    assert ("its work is done again" in caplog.text) == (case == "damaged")


@pytest.mark.usefixtures("little_noise")
def test_train_keeps_a_recompressed_copy_with_its_original_in_the_inner_folds(songs, tmp_path, monkeypatch):
    dataset, assign_folds, seen = read_dataset(songs / "train"), fitting.assign_folds, []
    monkeypatch.setattr(fitting, "assign_folds", lambda *given: seen.append(given[1]) or assign_folds(*given))
    soundfile.write(copy := tmp_path / "copy.mp3", *soundfile.read(dataset[6].path), compression_level=0.8)
    train_model(Dataset((*dataset, replace(dataset[6], path=copy))), None, QUICK_PAPER, threads=1)
    [groups] = seen
    assert np.flatnonzero(groups == groups[6]).tolist() == [6, 18]


@pytest.mark.usefixtures("little_noise")
def test_a_column_of_the_training_set_rules_species_out(songs, tmp_path, caplog):
    years = {"arch": "2014", "fall": "2015", "warble": "2015"}
    recordings = [replace(r, metadata={"year": years[r.species[0]]}) for r in read_dataset(songs / "train")]
    train_model(Dataset(tuple(recordings)), tmp_path / "m.h5", replace(QUICK, list_by="year"), threads=1)
    files = sorted(songs.glob("test/*/0.wav"))
    (tmp_path / "new.csv").write_text("file,year\n{},2015\n{},2014\n{},2016\n".format(*files))
    assert (predict(tmp_path / "m.h5", tmp_path / "new.csv") > 0).tolist() == [
        [0, 1, 1],
        [1, 0, 0],
        [1, 1, 1],
    ]
    assert (predict(tmp_path / "m.h5", files) > 0).all()
    assert 'no table gives the recordings\' "year"' in caplog.text


@pytest.mark.usefixtures("little_noise")
def test_a_run_with_an_unreadable_recording_can_be_repeated_on_its_work(songs, tmp_path):
    dataset = Dataset((*read_dataset(songs / "train"), Recording(tmp_path / "gone.wav", ("arch",))))
    first, again = (train_model(dataset, None, QUICK_PAPER, work=tmp_path, threads=1) for _ in range(2))
    assert again.unreadable == {str(tmp_path / "gone.wav"): "no such file"}
    assert_allclose(again.model.tuning.predictions, first.model.tuning.predictions, atol=1e-3)


@pytest.mark.usefixtures("little_noise")
def test_predict_warns_of_recordings_whose_clips_were_trained_on(songs, marks, tmp_path, caplog):
    train_model(marks, tmp_path / "model.h5", replace(QUICK, per_species=2), threads=1)
    predict(tmp_path / "model.h5", [tmp_path / "whole", songs / "test"])
    assert "trained on 12 of these recordings" in caplog.text


def test_an_older_bank_of_other_species_is_refused(songs):
    others = Dataset(tuple(replace(each, species=("other",)) for each in read_dataset(songs / "test")))
    with pytest.raises(BirdgpuError, match="no templates of the dataset's species"):
        train_model(songs / "train", older_banks=[birdgpu.cut_templates(others, threads=1).bank])


@pytest.mark.usefixtures("little_noise")
def test_the_paper_preset_runs_with_opensmile(songs, tmp_path):
    pytest.importorskip("opensmile")
    recipe = replace(QUICK_PAPER, smile=True, smile_counts=(50,), max_features=(30,), combine="average")
    train_model(songs / "train", tmp_path / "model.h5", recipe, threads=1)
    stored = load_model(tmp_path / "model.h5")
    assert (stored.smile_features, stored.smile_version) == (8541, 2)
    assert predict(tmp_path / "model.h5", songs / "test").argmax(axis=1).tolist() == RIGHT


@pytest.mark.usefixtures("little_noise")
def test_a_dask_cluster_trains_the_same_model(songs, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    local = train_model(songs / "train", None, QUICK_PAPER, threads=1).model
    ran_here = []
    monkeypatch.setattr(selection, "tune_species", lambda *_: ran_here.append(1))
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster:
        address = cluster.scheduler_address
        remote = train_model(songs / "train", tmp_path / "model.h5", QUICK_PAPER, scheduler=address).model
        assert not ran_here
    assert_allclose(remote.tuning.predictions, local.tuning.predictions, atol=1e-3)


@pytest.mark.usefixtures("little_noise")
def test_a_later_set_comes_from_individuals_not_yet_used(songs):
    recordings = [
        replace(each, individual=str(row // 2)) for row, each in enumerate(read_dataset(songs / "train"))
    ]
    recipe = replace(QUICK_PAPER, per_species=2)
    inputs = session.Inputs(Dataset(tuple(recordings)), recipe, Settings(), None, None, [], {})
    with session.open_session(inputs, None, None, Resources(threads=1)) as run:
        banks = [run.first_set(run.examples.rows)]
        for _ in range(3):
            banks.append(run.later_set(run.examples, ["fall"], banks))
    assert [set(bank.individuals) for bank in banks] == [{"0", "3", "6"}, {"4"}, {"5"}, set()]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([(), ()], "no recording has a species"),
        ([("a b",), ("a_b",)], "cannot be told from"),
        ([("File",), ()], "'file'"),
    ],
)
def test_labels_that_cannot_make_a_model_are_refused_at_once(songs, names, message):
    recordings = [
        replace(each, species=name) for each, name in zip(read_dataset(songs / "train"), names, strict=False)
    ]
    with pytest.raises(BirdgpuError, match=message):
        train_model(Dataset(tuple(recordings)))


@pytest.mark.usefixtures("little_noise")
def test_a_dataset_of_silence_is_refused(tmp_path):
    (tmp_path / "a").mkdir()
    soundfile.write(tmp_path / "a/1.wav", np.zeros(22_050), 22_050)
    with pytest.raises(BirdgpuError, match="no sound was found"):
        train_model(tmp_path, threads=1)


def test_a_name_that_is_not_utf8_comes_back_from_the_model_file(songs, tmp_path):
    shutil.copytree(songs / "train", tmp_path / "audio")
    odd = (tmp_path / "audio/arch/0.wav").rename(tmp_path / "audio/arch" / os.fsdecode(b"m\xe9sange.wav"))
    train_model(tmp_path / "audio", tmp_path / "model.h5", QUICK, threads=1)
    model = load_model(tmp_path / "model.h5")
    assert str(odd) in model.tuning.recordings
    assert str(odd) in model.bank.sources
