import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from birdgpu import BirdgpuError, load_model, save_model
from birdgpu.core.resources import Resources
from birdgpu.learning import selection
from birdgpu.learning.bagging import rows_of_sets
from birdgpu.learning.combining import Combiner
from birdgpu.learning.fitting import fit_model
from birdgpu.learning.score_sources import MatrixSource
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore
from birdgpu.templates.bank import merge_banks
from birdgpu.templates.selection import cap_templates
from tests.learning.generated import QUICK, QUICK_PAPER, bank_of, examples_of, scores_of

EXAMPLES = examples_of("abc" * 12)
BANK = bank_of(EXAMPLES, range(24))
SCORES = scores_of(EXAMPLES, BANK)
NEW = scores_of(replace(EXAMPLES, digests=("",) * 36), BANK, seed=1)


def fit(recipe=QUICK, **options):
    return fit_model(EXAMPLES, BANK, MatrixSource(SCORES, BANK.ids), recipe, **options).model


def columns_of(model):
    return [BANK.ids.index(each) for each in model.bank.ids]


@pytest.mark.parametrize("combine", ["average", "blend", "ols", "genetic"])
@pytest.mark.parametrize("recipe", [QUICK, QUICK_PAPER], ids=["default", "paper"])
def test_a_model_names_new_recordings_and_does_the_same_pruned_and_reloaded(recipe, combine, tmp_path):
    model = fit(replace(recipe, combine=combine))
    found = model.predict(NEW)
    assert (found.argmax(axis=1) == EXAMPLES.targets.argmax(axis=1)).mean() > 0.9
    assert 0 <= found.min() <= found.max() <= 1
    save_model(model.pruned(), tmp_path / "model.h5")
    again = load_model(tmp_path / "model.h5")
    assert_allclose(again.predict(NEW[:, columns_of(again)]), found, atol=1e-6)
    assert again.tuning.stages[-1] == combine
    assert_array_equal(again.tuning.predictions, model.tuning.predictions)


def test_pruning_drops_the_templates_that_no_tree_tests():
    model = fit(replace(QUICK_PAPER, trees=1, template_counts=()))
    tested = {int(column) for forest in model.forests.values() for column in forest.features}
    assert columns_of(model.pruned()) == sorted(tested)
    assert len(tested) < len(BANK)


def test_a_row_of_nan_gives_nan_and_a_row_of_zeros_gives_zeros():
    found = fit().predict([NEW[0], 0 * NEW[0], np.nan * NEW[0]])
    assert found[0].max() > 0.5
    assert_array_equal(found[1:], [[0] * 3, [np.nan] * 3])


def test_a_confident_score_needs_matches_as_good_as_in_training(tmp_path):
    save_model(fit(duration_s=np.full(36, 30.0)).pruned(), tmp_path / "model.h5")
    model, faint = load_model(tmp_path / "model.h5"), 0.65 * NEW
    unchecked = model.predict(faint).max(axis=1)
    assert unchecked.min() > 0.3
    assert model.predict(faint, duration_s=30).max() < 0.3
    assert_allclose(model.predict(NEW, duration_s=30).max(axis=1), model.predict(NEW).max(axis=1))
    assert model.predict(faint, duration_s=1).max() < 0.3
    assert_array_equal(model.predict(faint, duration_s=30).argsort(), model.predict(faint).argsort())


def test_trees_alone_cannot_name_a_species_where_every_template_matches(tmp_path):
    examples = examples_of("abcdefgh" * 8)
    bank = bank_of(examples, range(64))
    source = MatrixSource(scores_of(examples, bank), bank.ids)
    model = fit_model(examples, bank, source, QUICK, duration_s=np.full(64, 30.0)).model
    trees = Combiner(np.array([[name == "templates"] * 8 for name in model.members], float))
    save_model(replace(model, combiner=trees).pruned(), tmp_path / "model.h5")
    model = load_model(tmp_path / "model.h5")
    everything = np.random.default_rng(0).uniform(0.5, 0.8, (40, len(model.bank)))
    unchecked, checked = (np.median(model.predict(everything, duration_s=s).max(axis=1)) for s in (None, 30))
    assert unchecked > 0.5 > checked
    true = scores_of(replace(examples, digests=("",) * 64), model.bank, seed=1)
    assert np.median(model.predict(true, duration_s=30).max(axis=1)) > 0.5


def test_the_same_doubtful_evidence_counts_for_less_in_a_longer_window(tmp_path):
    examples = examples_of("abcdefgh" * 8)
    bank = bank_of(examples, range(64))
    source = MatrixSource(scores_of(examples, bank), bank.ids)
    fitted = fit_model(examples, bank, source, QUICK, duration_s=np.full(64, 30.0)).model
    save_model(fitted.pruned(), tmp_path / "model.h5")
    model, new = load_model(tmp_path / "model.h5"), replace(examples, digests=("",) * 64)
    doubtful, clear = (scores_of(new, model.bank, lift=lift, seed=1) for lift in (0.05, 0.2))
    short, long = (model.predict(doubtful, duration_s=s).max(axis=1) for s in (5, 600))
    assert (long <= short).all()
    assert (long > 0.5).sum() < (short > 0.5).sum()
    assert_allclose(model.predict(clear, duration_s=600), model.predict(clear))


def test_a_model_of_one_species_does_not_doubt_half_of_its_recordings():
    examples = examples_of("a" * 30)
    examples = replace(examples, real=examples.rows < 24, targets=np.float32(examples.rows < 24)[:, None])
    bank = bank_of(examples, range(24))
    scores, new = (scores_of(replace(examples, digests=("",) * 30), bank, seed=seed) for seed in (0, 1))
    scores[24:] = np.random.default_rng(0).uniform(0, 0.3, scores[24:].shape)
    model = fit_model(examples, bank, MatrixSource(scores, bank.ids), QUICK, duration_s=np.ones(30)).model
    assert np.isclose(model.predict(new, duration_s=1), model.predict(new)).mean() > 0.8
    assert model.predict(new / 2, duration_s=1).max() < 0.2


def test_contributions_add_up_to_the_difference_between_two_recordings():
    model = fit()
    combined = model.combiner.apply(model.predict_members(NEW[:2]))[:, 0]
    parts = [model.contributions(row, "a") for row in NEW[:2]]
    assert parts[0].sum() - parts[1].sum() == pytest.approx(combined[0] - combined[1], abs=1e-4)
    assert BANK.species[parts[0].argmax()] == ("a",)


@pytest.mark.parametrize("recipe", [QUICK, QUICK_PAPER], ids=["default", "paper"])
def test_species_with_few_recordings_or_no_templates_and_unlabelled_rows_train(recipe):
    examples = examples_of([*"ab" * 8, "once", "twice", "twice", *["bare"] * 4, "", ""])
    bank = bank_of(examples, range(19), each=6)
    model = fit_model(examples, bank, MatrixSource(scores_of(examples, bank, 0.3), bank.ids), recipe).model
    found = model.pruned().predict(
        scores_of(replace(examples, digests=("",) * 25), model.pruned().bank, 0.3, 1)
    )
    assert np.isfinite(found).all()
    assert [model.species[column] for column in found.argmax(axis=1)[15:19]] == [
        "b",
        "once",
        "twice",
        "twice",
    ]
    assert np.isnan(model.tuning.auc[model.species.index("once")])


def test_opensmile_features_join_the_blend_and_are_then_required():
    smile = np.random.default_rng(0).random((36, 20), np.float32)
    smile[:, :3] += 5 * EXAMPLES.targets
    source = MatrixSource(scores_of(EXAMPLES, BANK, lift=0), BANK.ids)
    model = fit_model(
        EXAMPLES, BANK, source, replace(QUICK_PAPER, smile=True), features={"openSMILE": smile}
    ).model.pruned()
    scores = np.full((36, len(model.bank)), 0.4)
    assert_array_equal(model.predict(scores, smile).argmax(axis=1), EXAMPLES.targets.argmax(axis=1))
    with pytest.raises(BirdgpuError, match="openSMILE"):
        model.predict(scores)


def test_bagging_adds_sets_for_weak_species_only_and_reads_only_their_recordings():
    examples = examples_of("abc" * 20)
    first, further = (
        bank_of(examples, range(9)),
        bank_of(examples, [r for r in range(9, 30) if r % 3], seed=1),
    )
    lifts = np.where([names == ("a",) for names in first.species], 0.35, 0)
    scores = np.hstack([np.where(lifts, scores_of(examples, first, 0.35), scores_of(examples, first, 0)),
                        scores_of(examples, further, 0.35)])  # fmt: skip
    scores[::3, len(first) :] = np.nan
    asked = []

    def cut(_, species, earlier):
        asked.append((species, len(earlier)))
        return further

    source = MatrixSource(scores, merge_banks([first, further]).ids)
    model = fit_model(examples, first, source, replace(QUICK_PAPER, bagging_sets=1), cut_further=cut).model
    assert asked == [(["b", "c"], 1)]
    assert model.members[2:] == ("set 2", "set 2, selected", "sets 1+2, selected")
    assert np.isnan(model.tuning.member_auc[2:, 0]).all()
    assert model.tuning.member_auc[2:, 1:].min() > 0.9 > model.tuning.member_auc[:2, 1:].max()
    assert model.combiner.weights[2:, 1:].sum(axis=0).min() > 0.7


def test_each_later_set_is_joined_to_the_first_and_to_opensmile_but_not_to_another(caplog):
    examples = examples_of("abc" * 12)
    rows = range(6), range(6, 12), [12, 13, 15, 16]  # the last set has no recording of c
    banks = [bank_of(examples, own, seed=seed) for seed, own in enumerate(rows)]
    source = MatrixSource(scores_of(examples, whole := merge_banks(banks), lift=0), whole.ids)
    smile = np.random.default_rng(0).random((36, 4), np.float32)
    recipe = replace(QUICK_PAPER, smile=True, bagging_sets=2)
    fit = fit_model(
        examples,
        banks[0],
        source,
        recipe,
        features={"openSMILE": smile},
        cut_further=lambda _, __, sets: banks[len(sets)],
    )
    parts = np.repeat(["openSMILE", "1", "2", "3"], [4, *map(len, banks)])
    read = {name: set(parts[fit.model.forests[m, 0].features]) for m, name in enumerate(fit.model.members)}
    assert list(read.items())[8:] == [
        ("set 3", {"3"}),
        ("set 3, selected", {"3"}),
        ("sets 1+3, selected", {"1", "3"}),
        ("sets 1+3+openSMILE, selected", {"1", "3", "openSMILE"}),
    ]
    assert [(size.species, size.templates, size.sources) for size in fit.sets] == [
        (3, 12, 6),
        (3, 12, 6),
        (2, 8, 4),
    ]
    assert "template set 3 lacks 1 species: c" in caplog.text


def test_a_metadata_column_splits_the_sets_unless_a_species_would_be_left_alone():
    examples = examples_of("aabbccddee", year=["14"] * 4 + ["15"] * 4 + ["16"] * 2)
    rows = rows_of_sets(examples, range(5), "Year")
    assert [rows[species].tolist() for species in (0, 3, 4)] == [[0, 1, 2, 3], [4, 5, 6, 7], list(range(10))]


def test_the_cap_shares_templates_among_species_and_their_recordings():
    examples = examples_of("aaaab")
    capped = cap_templates(bank_of(examples, range(5), each=10), 8)
    assert capped.sources == ("0.wav", "1.wav", "2.wav", "3.wav", *["4.wav"] * 4)


def test_a_stopped_run_resumes_and_changed_data_are_not_taken_for_the_same(tmp_path, monkeypatch):
    real, runs = selection.tune_species, []

    def counted(*arguments):
        runs.append(1)
        if len(runs) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    expected = fit().predict(NEW)
    monkeypatch.setattr(selection, "tune_species", counted)
    keeping = {"runner": Runner(Resources(threads=1)), "store": ResultStore(tmp_path)}
    with pytest.raises(KeyboardInterrupt):
        fit(**keeping)
    assert_array_equal(fit(**keeping).predict(NEW), expected)
    assert len(runs) == 4
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert_array_equal(fit(**keeping).predict(NEW), expected)
    fit_model(EXAMPLES, BANK, MatrixSource(SCORES * 0.9, BANK.ids), QUICK, **keeping)
    assert len(runs) == 10


def test_a_pool_of_processes_trains_the_same_model(tmp_path):
    with Runner(Resources(threads=2)) as runner:
        pooled = fit(QUICK_PAPER, runner=runner, store=ResultStore(tmp_path))
    assert_array_equal(pooled.predict(NEW), fit(QUICK_PAPER).predict(NEW))


def test_the_file_holds_plain_arrays_and_predicts_without_scikit_learn(tmp_path):
    model = fit()
    save_model(model, tmp_path / "model.h5")
    np.save(tmp_path / "scores.npy", NEW)
    kinds = set()
    with h5py.File(tmp_path / "model.h5") as file:
        file.visititems(
            lambda _, each: kinds.add(np.asarray(each[()]).dtype.kind if hasattr(each, "dtype") else "f")
        )
    assert kinds <= set("fiuS")
    code = (
        "import sys; sys.modules['sklearn'] = None; import birdgpu, numpy as np; path = sys.argv[1];"
        "model = birdgpu.load_model(path + '/model.h5');"
        "np.save(path + '/found', model.predict(np.load(path + '/scores.npy')))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert_allclose(np.load(tmp_path / "found.npy"), model.predict(NEW), atol=1e-6)


def test_a_damaged_model_is_refused(tmp_path):
    save_model(fit(), path := tmp_path / "model.h5")
    with h5py.File(path) as file:
        start = file["forests/threshold"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(start + 20)
        file.write(b"\xff" * 8)
    with pytest.raises(BirdgpuError, match="the model is damaged"):
        load_model(path)
