"""What `train` and `crossval` share: checked inputs, and the examples with their templates and scores.

A recording is hashed once, and decoded once to cut and, unless its images were kept, once to match.
openSMILE and later sets each need a further pass. Groups are found once, before any fold.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError, UsageError
from birdgpu.core.files import StrPath, check_output, refuse_input_as_output
from birdgpu.core.resources import Resources
from birdgpu.extraction.scores import open_scores
from birdgpu.extraction.smile_statistics import SMILE_VERSION
from birdgpu.formats.memory import TableLike, needs_decoder
from birdgpu.formats.records import Dataset
from birdgpu.learning.copies import confirmed, find_copies
from birdgpu.learning.examples import Examples, Indices, make_examples
from birdgpu.learning.features import EMBEDDINGS, FeatureSet, feature_sets
from birdgpu.learning.fitting import Fit, fit_model
from birdgpu.learning.noise import generate_noise
from birdgpu.learning.prediction import check_species_names
from birdgpu.learning.recipe import RECIPES, Recipe
from birdgpu.learning.score_sources import StoredScores
from birdgpu.learning.species_filter import values_of
from birdgpu.pipeline.audio_file import identify, locate
from birdgpu.pipeline.dataset import as_dataset
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore, work_folder
from birdgpu.pipeline.stored_images import MAX_STORED_BYTES, StoredImages
from birdgpu.spectrogram.settings import PRESETS, Settings
from birdgpu.templates.bank import Bank, as_bank, merge_banks
from birdgpu.templates.cutting import Cutter
from birdgpu.templates.extractors import SoundExtractor
from birdgpu.templates.origins import log_clip_groups
from birdgpu.templates.patches import Level, default_levels
from birdgpu.templates.selection import Quota, cap_templates, patch_quota, species_share

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of a run: read, and checked as far as they can be before the work."""

    dataset: Dataset
    recipe: Recipe
    settings: Settings
    bank: Bank | None
    scores: StrPath | None
    older: list[Bank]  # narrowed to the dataset's species
    feature_sets: dict[str, FeatureSet]


def read_inputs(
    dataset: Dataset | TableLike,
    recipe: Recipe | str,
    settings: Settings | None,
    bank: Bank | StrPath | None,
    scores: StrPath | None,
    older_banks: Sequence[Bank | StrPath],
    features: StrPath | None,
    output: StrPath | None,
    overwrite: bool,
    audio_dir: StrPath | None,
    resources: Resources,
) -> Inputs:
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            raise UsageError(f"no preset named {recipe!r} (choose from {', '.join(RECIPES)})")
        recipe = RECIPES[recipe]
    if scores is not None and bank is None:
        raise UsageError("scores hold no templates, so name their bank too")
    if output is not None:
        table = dataset.path if isinstance(dataset, Dataset) else dataset
        refuse_input_as_output(output, [table, bank, scores, features, *older_banks])
        check_output(output, overwrite=overwrite)
    dataset = as_dataset(dataset, audio_dir, resources)
    _check_dataset(dataset, recipe)
    if output is not None:
        refuse_input_as_output(output, [recording.path for recording in dataset])
    sets = feature_sets(
        SMILE_VERSION if recipe.smile else None, features, [recording.path for recording in dataset]
    )
    older = [_of_species(other, dataset.species_names) for other in older_banks]
    bank = None if bank is None else as_bank(bank)
    return Inputs(dataset, recipe, _settings_of(settings, bank, older), bank, scores, older, sets)


def _check_dataset(dataset: Dataset, recipe: Recipe) -> None:
    species = dataset.species_names
    if not species:
        raise BirdgpuError(f'{dataset.path or "the dataset"}: no recording has a species (fill in "species")')
    check_species_names(species)
    for column in filter(None, [recipe.bagging_by, recipe.list_by]):
        values_of(dataset, column)
    if len({recording.species for recording in dataset}) == 1:
        logger.warning("every recording has the same species, so the model can tell it only from plain noise")
    if empty := sum(not recording.species and not recording.background_species for recording in dataset):
        logger.info("%s recording(s) have no species, and count as examples of none", f"{empty:,}")


def _settings_of(given: Settings | None, bank: Bank | None, older: Sequence[Bank]) -> Settings:
    banks = [*older] if bank is None else [bank, *older]
    choices = {other.settings for other in banks} | ({given} if given else set())
    if len(choices) > 1:
        raise UsageError(
            "the banks and the sound settings must all agree (leave out the settings, or cut anew)"
        )
    return choices.pop() if choices else PRESETS["default"]


def _of_species(older: Bank | StrPath, species: Sequence[str]) -> Bank:
    bank = as_bank(older)
    if not (shared := set(species).intersection(bank.species_names)):
        name = "an older bank" if older is bank else older
        raise BirdgpuError(f"{name}: has no templates of the dataset's species (are they named alike?)")
    return bank.of_species(shared)


class _NoTemplatesError(BirdgpuError):
    """The same command would fail again, so there is nothing to resume."""


class Session:
    """One run's examples, and all that is made from them once for every fold. Call `prepare` first."""

    def __init__(self, inputs: Inputs, runner: Runner, store: ResultStore) -> None:
        self.dataset, self.recipe, self.settings = inputs.dataset, inputs.recipe, inputs.settings
        self._bank, self._older, self.runner, self.store = inputs.bank, inputs.older, runner, store
        folder = store.folder if needs_decoder(recording.path for recording in self.dataset) else None
        recipe, noise = self.recipe, generate_noise(self.settings, folder, events=self.recipe.ridge)
        recordings = [*self.dataset, *noise]
        self._levels = default_levels(self.settings, recipe.views) if recipe.patches else ()
        calls = 0 if recipe.patches else recipe.per_recording
        extractor = SoundExtractor(self.settings, recipe.views, calls, self._levels, fingerprint=True)
        extractor.max_image_bytes = 0 if runner.is_remote else MAX_STORED_BYTES // len(self.dataset)
        images = StoredImages(store, extractor.key, [level.view for level in self._levels])
        with ExitStack() as stack:
            given = None if inputs.scores is None else stack.enter_context(open_scores(inputs.scores))
            # Scores can stand in for a recording that is inaccessible, whose digest they then supply.
            known = [*store.files(), *(file for file in (given.records if given else ()) if not file.error)]
            files = identify(locate(r.path for r in recordings), known, runner.resources.progress)
            self.scores = StoredScores(files, self.settings, runner, store, images)
            if given is not None:
                self.scores.add_scores(given)
        self.examples = make_examples(recordings, [file.digest for file in files], len(noise))
        log_clip_groups(self.examples)
        self._cutter = Cutter(recordings, files, extractor, runner, store)
        self.files, self.feature_sets = files, inputs.feature_sets
        self.features: dict[str, NDArray[np.float32]] = {}

    @property
    def unreadable(self) -> dict[str, str]:
        return self._by_name(self.scores.unreadable)

    @property
    def truncated(self) -> dict[str, str]:
        return self._by_name(self.scores.truncated)

    @property
    def readable(self) -> NDArray[np.bool_]:
        return ~np.isin(self.examples.rows, list(self.scores.unreadable))

    def prepare(self) -> Bank:
        """Return the first set of all rows, once all rows are scored against it and their copies are tied."""
        bank = self.first_set(self.examples.rows)
        self.score_all([bank, *self._older])
        self._extract_features()
        if not self.readable[self.examples.real].any():
            path, cause = next(iter(self.unreadable.items()))
            raise BirdgpuError(f"no recording could be read, such as {path}: {cause}")
        rows = np.flatnonzero(self.readable & self.examples.real)
        confirm = partial(confirmed, cutter=self._cutter, runner=self.runner, store=self.store)
        given = [bank, bank if self._bank is None else self._bank, *self._older]
        self.examples, (bank, whole, *self._older) = find_copies(
            self.examples, rows, [bank, *self._older], self.scores, confirm, given
        )
        self._bank = None if self._bank is None else whole
        return bank

    def score_all(self, banks: Sequence[Bank]) -> None:
        self.scores.ensure(merge_banks(banks) if len(banks) > 1 else banks[0], self.examples.rows)

    def first_set(self, rows: Indices) -> Bank:
        """Return the first template set for these training rows, with nothing of any other row in it."""
        examples = self.examples.subset(rows).with_own_species()
        if self._bank is not None:
            bank = cap_templates(self._without_others(self._bank, rows), self.recipe.max_templates)
            cause = (
                "the bank has no templates but those of the held-out recordings (name a larger one, or none)"
            )
        else:
            bank = self._cut(examples, self._cutter.rows_by_species(rows.tolist()), 1.0, shared=True)
            band = f"{self.settings.low_hz:g} and {self.settings.high_hz:g} Hz"
            cause = f"no sound was found between {band} in any labelled recording (choose another band)"
            if not self._cutter.counts:
                file = next(self._cutter.files[row] for row in rows if self._cutter.recordings[row].species)
                cause = f"no recording could be opened, such as {file.name}: {file.error}"
        if not len(bank):
            raise _NoTemplatesError(f"{self.dataset.path or 'the dataset'}: {cause}")
        return bank

    def later_set(self, examples: Examples, species: Sequence[str], earlier: Sequence[Bank]) -> Bank:
        """Return templates of these species, from individuals that no earlier set has used for them."""
        used = defaultdict(set)
        for bank in earlier:
            for names, owner in zip(bank.species, examples.owners(bank).tolist(), strict=True):
                for name in names:
                    used[name].add(owner)
        groups = dict(zip(examples.rows.tolist(), examples.groups.tolist(), strict=True))
        rows = self._cutter.rows_by_species(groups)
        unused = {name: [row for row in rows[name] if groups[row] not in used[name]] for name in species}
        return self._cut(examples, unused, self.recipe.bagging_size, shared=False)

    def fit(self, rows: Indices, bank: Bank, *, compare: bool = False) -> Fit:
        """Train on these rows alone. The model knows the species that they hold."""
        examples = self.examples.subset(rows).with_own_species()
        if not examples.species:
            raise BirdgpuError(f"{self.dataset.path or 'the dataset'}: no labelled recording could be read")
        if not self.recipe.bagging_sets:
            self.runner.stop_decoders()
        return fit_model(
            examples,
            bank,
            self.scores,
            self.recipe,
            duration_s=self.scores.duration_s[rows],
            features={name: values[rows] for name, values in self.features.items()},
            cut_further=self.later_set,
            older_banks=[self._without_others(other, rows) for other in self._older],
            compare=compare,
            runner=self.runner,
            store=self.store,
            progress=self.runner.resources.progress,
        )

    def _cut(
        self, examples: Examples, candidates: Mapping[str, Sequence[int]], size: float, shared: bool
    ) -> Bank:
        groups = dict(zip(examples.rows.tolist(), examples.groups.tolist(), strict=True))
        selectors = self._cutter.select(
            candidates, groups, _quota(self.recipe, self._levels, len(examples.species), size)
        )
        return cap_templates(self._cutter.bank(selectors, shared=shared), self.recipe.max_templates)

    def _extract_features(self) -> None:
        for name, feature_set in self.feature_sets.items():
            # Generated noise has no embeddings.
            rows = np.flatnonzero(self.readable & (self.examples.real | (name != EMBEDDINGS))).tolist()
            features, files = feature_set.features([self.files[row] for row in rows], self.runner, self.store)
            self.features[name] = np.zeros((len(self.examples), features.shape[1]), np.float32)
            self.features[name][rows] = features
            self.scores.unreadable |= {row: f.error for row, f in zip(rows, files, strict=True) if f.error}

    def _without_others(self, bank: Bank, rows: Indices) -> Bank:
        others = self.examples.subset(np.setdiff1d(self.examples.rows, rows))
        kept = others.owners(bank) < 0
        return bank if kept.all() else bank.subset(kept)

    def _by_name(self, causes: dict[int, str]) -> dict[str, str]:
        return {str(self.examples.recordings[row].path): causes[row] for row in sorted(causes)}


@contextmanager
def open_session(
    inputs: Inputs, output: StrPath | None, work: StrPath | None, resources: Resources
) -> Iterator[Session]:
    """Lock the work folder, which goes once the block succeeds unless it is the user's `work`."""
    from threadpoolctl import threadpool_limits

    with work_folder(output, work) as store, Runner(resources) as runner, threadpool_limits(resources.cores):
        runner.warm_up(recording.path for recording in inputs.dataset)
        try:
            yield Session(inputs, runner, store)
        except _NoTemplatesError:
            if work is None:
                store.clear()
            raise


def _quota(recipe: Recipe, levels: Sequence[Level], species: int, size: float) -> Quota:
    per_species = recipe.per_species or Quota.per_species
    if recipe.per_species is None and recipe.max_templates is not None:
        views = 1 if levels else len(recipe.views)  # that each sound is cut from
        per_species = math.ceil(species_share(recipe.max_templates, species) / views)
    per_species = math.ceil(size * per_species)
    return patch_quota(per_species, levels) if levels else Quota(per_species, recipe.per_recording)
