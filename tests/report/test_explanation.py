"""Explanations add up to the score in the table."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

import birdgpu
from birdgpu.formats.table import write_table
from birdgpu.learning.combining import Combiner
from birdgpu.learning.features import EMBEDDINGS
from birdgpu.learning.gate import ConfidenceGate
from birdgpu.learning.kernel_ridge import fit_kernel_ridge
from birdgpu.learning.prediction import Predictions, write_predictions
from tests.report.pages import NAMES, cells_of


def sum_and_total(page):
    *terms, (_, total) = cells_of(page, ".steps")
    return sum(float(value.replace("−", "-")) for _, value in terms), float(total), dict(terms)


def test_the_gate_and_the_species_list_are_among_the_terms(trained, tmp_path, visit):
    never_satisfied = ConfidenceGate(
        np.ones(3, np.int32), np.arange(3), np.ones(3), np.zeros(3), threshold=100.0
    )
    model = replace(birdgpu.load_model(trained / "model.h5"), gate=never_satisfied)
    birdgpu.save_model(model, tmp_path / "model.h5")
    true = birdgpu.predict_recordings(model, trained / "new/arch.wav", threads=1).predictions
    allowed = np.array([name != NAMES[1] for name in true.species])
    write_predictions(Predictions(true.files, true.species, true.scores * allowed), tmp_path / "table.csv")
    options = {"model": tmp_path / "model.h5", "species": NAMES[:2], "threads": 1}
    page = visit(birdgpu.write_report(tmp_path / "table.csv", tmp_path / "page.html", **options).path)

    page.locator("#tabs button", has_text=NAMES[0]).click()
    added, total, terms = sum_and_total(page)
    assert total == pytest.approx(true.scores[0, true.species.index(NAMES[0])], abs=1e-3)
    assert added == pytest.approx(total, abs=4e-3)
    assert [value[0] for text, value in terms.items() if "The gate" in text] == ["−"]

    page.locator("#tabs button", has_text=NAMES[1]).click()
    added, total, terms = sum_and_total(page)
    assert (total, added) == (0, pytest.approx(0, abs=4e-3))
    assert any("species list" in text for text in terms)


def test_the_embeddings_share_of_the_best_window_stands_apart(trained, tmp_path, visit):
    model, (song, rate) = birdgpu.load_model(trained / "model.h5"), soundfile.read(trained / "new/arch.wav")
    soundfile.write(long := tmp_path / "long.wav", np.append(np.zeros(20 * rate), song), rate)
    times = {"start_s": [0, 20], "end_s": [1, 21]}
    np.savez(vectors := tmp_path / "v.npz", files=["long.wav"] * 2, features=[[1, 1, 1], [1, 0, 0]], **times)
    ridge = fit_kernel_ridge(EMBEDDINGS, *(np.float32(np.tile(np.eye(3), n)) for n in (2, 1)), 3)
    alone = {
        "members": (EMBEDDINGS,),
        "ridges": (ridge,),
        "forests": {},
        "combiner": Combiner(np.ones((1, 3))),
    }
    tuning = replace(model.tuning, member_auc=np.ones((1, 3)), feature_counts=np.full((1, 3), 6))
    model = replace(model, **alone, tuning=tuning, gate=None, embedding_features=6, window_s=10.0)
    birdgpu.save_model(model, tmp_path / "model.h5")
    birdgpu.predict_recordings(model, long, tmp_path / "table.csv", features=vectors, threads=1)
    options = {"model": tmp_path / "model.h5", "features": vectors, "threads": 1}
    page = visit(birdgpu.write_report(tmp_path / "table.csv", tmp_path / "page.html", **options).path)
    added, total, terms = sum_and_total(page)
    assert added == pytest.approx(total, abs=4e-3)
    assert float(terms["The embeddings, together"]) > 0.5
    assert any("best window, 15.0 to" in text for text in terms)


def test_right_predictions_are_no_mistakes_and_silence_has_no_species(trained, tmp_path, visit):
    model = birdgpu.load_model(trained / "model.h5")
    names = tuple(name.replace(NAMES[1], "Vireo_latimeri") for name in model.species)
    birdgpu.save_model(replace(model, species=names), tmp_path / "model.h5")
    soundfile.write(tmp_path / "silence.wav", np.zeros(22_050), 22_050)
    audio = [trained / "new/fall.wav", trained / "arch-0.wav", tmp_path / "silence.wav"]
    birdgpu.predict_recordings(tmp_path / "model.h5", audio, tmp_path / "table.csv", threads=1)
    labels = zip(map(str, audio), ("Vireo latimeri", NAMES[0], ""), strict=True)
    write_table(
        tmp_path / "labels.csv", ("file", "species"), [*labels, (str(trained / "arch-1.wav"), NAMES[0])]
    )
    options = {"model": tmp_path / "model.h5", "explain": audio, "species": NAMES[2], "threads": 1}
    report = birdgpu.write_report(
        tmp_path / "table.csv", tmp_path / "page.html", tmp_path / "labels.csv", **options
    )
    page = visit(report.path)

    assert not any("labelled" in text for text in page.locator("#recording option").all_text_contents())
    assert page.locator("#tabs button", has_text="Vireo_latimeri").text_content().endswith("✓")
    assert [row[1] for row in cells_of(page, "#recordings")] == ["Vireo_latimeri", NAMES[0], "(no species)"]
    page.select_option("#recording", "2")
    assert page.get_by_text("This recording is silent").is_visible()
    assert page.get_by_text("1 of the dataset's 4 recordings have no prediction").is_visible()
    assert page.get_by_text("trained on 1 of the 3 recordings").is_visible()
    assert str(tmp_path.parent) not in report.path.read_text()
