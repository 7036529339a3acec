import shutil
from dataclasses import replace

import numpy as np
import pytest

import birdgpu
from birdgpu import BirdgpuError
from birdgpu.cli.main import main
from birdgpu.formats.records import Dataset
from birdgpu.learning.features import Embeddings
from birdgpu.pipeline.audio_file import locate
from tests.learning.generated import QUICK

pytestmark = pytest.mark.usefixtures("little_noise")


def save_vectors(path, files, classes, width=8):
    features = np.eye(width)[classes] + np.random.default_rng(0).normal(0, 0.1, (len(files), width))
    np.savez(path, files=[str(file) for file in files], features=features)
    return path


def test_embeddings_name_what_the_sound_cannot_and_are_then_required(songs, tmp_path, capsys):
    dataset = [
        replace(r, species=("xy"[n % 2],)) for n, r in enumerate(birdgpu.read_dataset(songs / "train"))
    ]
    new = sorted(songs.glob("test/*/*"))
    vectors = save_vectors(tmp_path / "v.npz", [r.path for r in dataset] + new, np.arange(24) % 2)
    options = {"features": vectors, "threads": 1, "work": tmp_path / "work"}
    recipe = replace(QUICK, per_species=20)
    model = birdgpu.train_model(Dataset(tuple(dataset)), tmp_path / "m.h5", recipe, **options).model
    result = birdgpu.cross_validate(Dataset(tuple(dataset)), None, recipe, folds=3, **options)
    assert result.metrics.map == 1 > result.stages["blend without embeddings"].map

    command = ["predict", str(tmp_path / "m.h5"), str(songs / "test"), "-o", str(tmp_path / "p.csv")]
    assert main(command) != 0
    assert "trained with vectors of 8 numbers" in capsys.readouterr().err
    assert main([*command, "--features", str(vectors)]) == 0
    assert birdgpu.read_predictions(tmp_path / "p.csv").scores.argmax(axis=1).tolist() == [0, 1] * 3
    for files, width, message in (new[1:], 8, "no vector for 1 of .*arch/0.wav"), (new, 9, "have 9 numbers"):
        other = save_vectors(tmp_path / "other.npz", files, [0] * len(files), width)
        with pytest.raises(BirdgpuError, match=message):
            birdgpu.predict_recordings(model, new, features=other)


def test_vectors_follow_moved_recordings_but_never_go_to_another_sites(songs, tmp_path):
    for site in "north", "south":
        (tmp_path / site).mkdir()
        shutil.copy(songs / "test/arch/0.wav", tmp_path / site / "0500.wav")
    vectors = save_vectors(tmp_path / "v.npz", ["/elsewhere/north/0500.flac"], [0])
    assert Embeddings(vectors, [tmp_path / "north/0500.wav"]).width == 16
    with pytest.raises(BirdgpuError, match="no vector"):
        Embeddings(vectors, [tmp_path / "south/0500.wav"])


def test_a_window_pools_its_own_vectors_or_else_all(songs, tmp_path):
    path = songs / "test/arch/0.wav"
    times = {"start_s": [0, 3, 9], "end_s": [3, 6, 12]}
    np.savez(tmp_path / "v.npz", files=[str(path)] * 3, features=[[1], [3], [8]], **times)
    starts_s = np.array([0, 4, 10, 20])
    pooled = Embeddings(tmp_path / "v.npz", [path]).in_windows(locate([path])[0], starts_s, starts_s + 10)
    assert pooled.tolist() == [[2, 3], [5.5, 8], [8, 8], [4, 8]]
