import copy
import pickle

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

import birdgpu
from birdgpu import SpeciesClassifier, TemplateFeatures, UsageError
from tests.formats.test_memory import no_processes  # noqa: F401

RATE = 8000
SETTINGS = birdgpu.Settings(
    sample_rate=RATE, window=128, hop=64, low_hz=200, high_hz=3800, piece_s=4, max_template_s=0.6
)
RECIPE = birdgpu.Recipe(per_species=24, folds=2, trees=2)
SONGS = {"jay": (1000, 2000), "tit": (3000, 2000), "wren": (3400, 3000)}  # from and to, in Hz


def sing(*sweeps, seed):
    random, time = np.random.default_rng(seed), np.linspace(0, 1, RATE // 4)
    samples = random.normal(0, 0.01, RATE * (len(sweeps) + 1) // 2)
    for number, (first_hz, last_hz) in enumerate(sweeps):
        pitch = (first_hz + (last_hz - first_hz) * time) * random.uniform(0.99, 1.01)
        start = RATE // 4 + number * RATE // 2
        samples[start : start + len(time)] += (
            0.3 * np.hanning(len(time)) * np.sin(2 * np.pi * pitch.cumsum() / RATE)
        )
    return samples.astype(np.float32), RATE


LABELS = np.array([*SONGS] * 6)
WAVES = [sing(SONGS[name], seed=seed) for seed, name in enumerate(LABELS)]
GROUPS = np.arange(len(LABELS)) // 3


def features(**options):
    return TemplateFeatures(settings=SETTINGS, **options)


def classifier():
    return SpeciesClassifier(RECIPE, settings=SETTINGS)


@pytest.fixture(scope="module")
def trained():
    return classifier().fit(WAVES[:12], LABELS[:12], groups=GROUPS[:12])


def test_features_are_the_scores_of_the_bank_that_the_command_cuts(tmp_path):
    rows = ["file,species"]
    for number, (wave, name) in enumerate(zip(WAVES[:3], LABELS, strict=False)):
        soundfile.write(tmp_path / f"{number}.wav", *wave, "FLOAT")
        rows.append(f"{number}.wav,{name}")
    (table := tmp_path / "labels.csv").write_text("\n".join(rows))
    bank = birdgpu.cut_templates(table, SETTINGS, patches=True).bank
    fitted = features().fit(WAVES[:3], LABELS[:3])
    assert (tuple(fitted.get_feature_names_out()), fitted.bank_.species) == (bank.ids, bank.species)
    assert_allclose(fitted.transform(WAVES[:3]), birdgpu.score_recordings(bank, table)[0], atol=1e-4)
    assert features().fit(table).bank_.species == bank.species
    # This bank knows the files' digests, and not the waveforms'.
    assert TemplateFeatures(bank).fit_transform(WAVES[:3]).max() < 0.9998


@pytest.mark.usefixtures("no_processes")
@pytest.mark.parametrize("groups", [None, GROUPS // 2])
def test_fit_transform_hides_each_templates_own_group_and_nothing_else(groups):
    hidden = (fitted := features(per_species=30)).fit_transform(WAVES, LABELS, groups=groups)
    plain, groups = fitted.transform(WAVES), np.arange(len(WAVES)) if groups is None else groups
    assert_allclose(plain.max(axis=0), 1, atol=1e-4)
    own = groups[:, None] == groups[plain.argmax(axis=0)]
    assert_allclose(hidden, np.where(own, np.where(own, 0, plain).max(axis=0), plain), atol=1e-5)


def test_a_pipeline_is_tuned_in_worker_processes():
    pipeline = make_pipeline(features(), RidgeClassifier())
    search = GridSearchCV(pipeline, {"templatefeatures__per_species": [4, 8]}, cv=GroupKFold(2), n_jobs=2)
    search.fit(WAVES, LABELS, groups=GROUPS)
    assert search.best_score_ == 1
    shuffled = np.random.default_rng(0).permutation(LABELS)
    assert cross_val_score(clone(pipeline), WAVES, shuffled, cv=2).mean() < 0.6


def test_set_output_gives_a_dataframe_with_the_index_of_its_input():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"file": WAVES[:4], "species": LABELS[:4]}, index=[7, 5, 3, 1])
    table = (fitted := features(per_species=2).set_output(transform="pandas")).fit_transform(frame)
    assert (list(table.index), tuple(table.columns)) == ([7, 5, 3, 1], fitted.bank_.ids)
    assert fitted.bank_.species_names == [*SONGS]
    assert len(fitted.transform(frame.iloc[[0, 1, 0]])) == 3


def test_single_labels_are_predicted_with_probabilities(trained):
    assert_array_equal(trained.classes_, [*SONGS])
    assert_array_equal(trained.predict(WAVES[12:]), LABELS[12:])
    probabilities = trained.predict_proba([WAVES[12], (np.zeros(RATE), RATE), WAVES[12]])
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(probabilities[1:], [[1 / 3] * 3, probabilities[0]])


def test_a_prediction_does_not_depend_on_the_other_recordings(trained):
    together = trained.predict_proba(WAVES[12:])
    assert_allclose(trained.predict_proba(WAVES[:11:-1]), together[::-1], atol=1e-5)
    assert_allclose(trained.predict_proba(WAVES[14]), together[[2]], atol=1e-5)


def test_a_recording_that_is_listed_twice_is_trained_on():
    rows = [*range(9), 0]
    assert_array_equal(
        classifier().fit([WAVES[i] for i in rows], LABELS[rows]).predict(WAVES[12:]), LABELS[12:]
    )


@pytest.mark.usefixtures("no_processes")
def test_several_labels_come_in_any_form():
    sets = [["jay"], ["tit"], ["wren"], ["jay", "tit"], ["tit", "wren"], []] * 4
    waves = [sing(*(SONGS[name] for name in names), seed=seed) for seed, names in enumerate(sets)]
    matrix = np.array([[name in names for name in SONGS] for names in sets], int)
    fitted = classifier().fit(waves[:18], sets[:18])
    assert_array_equal(fitted.predict(waves[18:]), matrix[18:])
    for y in (sets[18:], matrix[18:], [";".join(names) for names in sets[18:]]):
        assert fitted.score(waves[18:], y) == 1
    assert fitted.score(waves[18:], sets[17:-1]) == 0
    assert_array_equal(classifier().fit(waves[:18], matrix[:18]).predict(waves[18:]), matrix[18:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_estimators_models_banks_and_matchers_can_be_copied(trained, duplicate):
    assert_array_equal(duplicate(trained).predict_proba(WAVES[12:]), trained.predict_proba(WAVES[12:]))
    image = np.random.default_rng(0).random((40, 100))
    matcher = birdgpu.Matcher([image[10:20, 60:72]], [9], max_shift=1)
    matches = duplicate(matcher).match([image])
    assert (matches.frames.item(), matches.rows.item(), matches.scores.item()) == (
        60,
        10,
        pytest.approx(1, 1e-4),
    )


def test_mistakes_are_refused_with_the_cause(trained):
    with pytest.raises(UsageError, match="y has 2 entries, for 3 recordings"):
        classifier().fit(WAVES[:3], LABELS[:2])
    with pytest.raises(UsageError, match="needs its rate"):
        features().fit(np.zeros((3, RATE)), LABELS[:3])
    with pytest.raises(birdgpu.UnreadableRecordingError, match=r"absent\.wav: no such file"):
        trained.predict([WAVES[0], "absent.wav"])


def test_an_empty_cell_is_no_label_and_no_group():
    pandas = pytest.importorskip("pandas")
    waves, y = [*WAVES[:6], sing(seed=99)], pandas.Series([*LABELS[:6], None])
    assert features().fit(waves, y).bank_.species_names == [*SONGS]
    fitted = classifier().fit(waves, y)
    assert (list(fitted.classes_), fitted.predict(waves[-1:]).tolist()) == ([*SONGS], [[0, 0, 0]])
    for gap in None, np.nan, pandas.NA:
        hidden = features().fit_transform(WAVES[:6], LABELS[:6], groups=[gap] * 6)
        assert_array_equal(hidden, features().fit_transform(WAVES[:6], LABELS[:6]))


def test_scores_are_raised_to_the_power():
    plain, raised = features(), features(power=4)
    assert_allclose(raised.fit_transform(WAVES[:3]), plain.fit_transform(WAVES[:3]) ** 4, rtol=1e-5)
    assert_allclose(raised.transform(WAVES[3:5]), plain.transform(WAVES[3:5]) ** 4, rtol=1e-5)
    with pytest.raises(UsageError, match="power must be a whole number"):
        features(power=0).fit(WAVES[:3])


def test_a_single_group_is_refused_since_it_would_hide_every_score():
    with pytest.raises(UsageError, match="in one group"):
        features().fit_transform(WAVES[:3], LABELS[:3], groups=["Marsh"] * 3)


def test_a_waveform_is_explained_with_its_sound(trained, tmp_path):
    birdgpu.save_model(trained.model_, tmp_path / "model.h5")
    report = birdgpu.write_report(
        tmp_path / "model.h5", tmp_path / "why.html", explain=WAVES[12], device="cpu"
    )
    assert not report.unreadable
    assert "data:audio/" in report.path.read_text()
