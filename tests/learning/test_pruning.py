from collections import Counter
from dataclasses import replace

import numpy as np

from birdgpu.learning import pruning
from birdgpu.learning.fitting import fit_model
from birdgpu.learning.score_sources import MatrixSource
from birdgpu.spectrogram.settings import Settings
from birdgpu.templates.bank import Template, make_bank
from tests.learning.generated import QUICK, examples_of, scores_of

USEFUL, USELESS = "denoised-mel32x8-shift1", "linear-4x2"
EXAMPLES = examples_of("abc" * 20)


def bank_of(views):
    random = np.random.default_rng(0)
    origins = [
        {"species": recording.species, "source": str(recording.path), "source_digest": digest}
        for recording, digest in zip(EXAMPLES.recordings, EXAMPLES.digests, strict=True)
    ]
    return make_bank(
        Settings(), (Template(random.random((4, 4)), 0, view, **o) for o in origins for view in views)
    )


def kept_by(bank, useful):
    scores = np.where(useful, scores_of(EXAMPLES, bank), scores_of(EXAMPLES, bank, lift=0))
    model = fit_model(EXAMPLES, bank, MatrixSource(scores, bank.ids), QUICK).model.pruned()
    new = scores_of(replace(EXAMPLES, digests=("",) * 60), model.bank, seed=1)
    assert (model.predict(new).argmax(axis=1) == EXAMPLES.targets.argmax(axis=1)).all()
    return model.bank


def test_a_view_that_says_nothing_is_dropped_unless_the_bank_is_cheap_anyway(monkeypatch):
    bank = bank_of([USEFUL, USELESS] * 3)
    useful = np.array(bank.views) == USEFUL
    assert Counter(kept_by(bank, useful).views)[USEFUL] == 180
    monkeypatch.setattr(pruning, "MIN_TEMPLATES", 10)
    assert set(kept_by(bank, useful).views) == {USEFUL}


def test_templates_that_say_nothing_are_dropped_first(monkeypatch):
    monkeypatch.setattr(pruning, "MIN_TEMPLATES", 10)
    bank = bank_of([USEFUL] * 4)
    useful = np.arange(len(bank)) % 2 == 0
    kept = np.isin(bank.ids, kept_by(bank, useful).ids)
    assert kept[useful].mean() > 1.5 * kept[~useful].mean()


def test_steady_templates_are_dropped_unless_the_place_tells_the_species(monkeypatch):
    monkeypatch.setattr(pruning, "MIN_TEMPLATES", 10)
    plain = bank_of([USEFUL] * 4)
    steady = np.arange(len(plain)) % 4 == 0
    hums = np.random.default_rng(1).normal(0, 9, (len(plain), 4, 1)) * steady[:, None, None]
    bank = make_bank(
        Settings(), (replace(t, pixels=t.pixels + hum) for t, hum in zip(plain, hums, strict=True))
    )
    hum_ids = np.array(bank.ids)[steady]
    assert not np.isin(hum_ids, kept_by(bank, ~steady).ids).any()
    assert np.isin(hum_ids, kept_by(bank, steady).ids).mean() > 0.5


def test_a_species_that_only_hums_keeps_most_of_its_templates_in_their_own_view():
    bank = bank_of([USEFUL] * 4)
    hum = np.arange(4.0)[:, None] * 9
    bank = make_bank(Settings(), (replace(t, pixels=t.pixels + hum * (t.species == ("a",))) for t in bank))
    views = pruning.number_views(bank)
    assert [np.bincount(views[bank.indices_of(name)]).tolist() for name in "abc"] == [[60, 20]] * 3
