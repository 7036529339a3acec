"""`birdgpu crossval`: the whole of training, once without each fold."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError, UsageError
from birdgpu.core.files import StrPath
from birdgpu.core.hdf5 import kind_of
from birdgpu.core.resources import DECODE_TIMEOUT_S, Device, Devices, Progress, Resources, no_progress
from birdgpu.formats.memory import TableLike
from birdgpu.formats.names import listed
from birdgpu.formats.records import Dataset, Recording
from birdgpu.learning.bagging import SetSize
from birdgpu.learning.evaluation import Metrics, chance, measure, predict_from_duration
from birdgpu.learning.examples import DOMINANT, Examples, Indices
from birdgpu.learning.fitting import Fit
from birdgpu.learning.folds import assign_folds
from birdgpu.learning.members import SELECTED
from birdgpu.learning.model import Model
from birdgpu.learning.prediction import (
    Predictions,
    Rows,
    join_rows,
    overlapping_windows,
    read_rows,
    write_predictions,
)
from birdgpu.learning.recipe import Recipe
from birdgpu.learning.session import Session, open_session, read_inputs
from birdgpu.learning.species_filter import SpeciesFilter, value_of, values_of
from birdgpu.learning.stages import STEP, Stages, blend_of, plan_stages, save_stages, score_stage, stages_path
from birdgpu.pipeline.store import ResultStore
from birdgpu.spectrogram.settings import Settings
from birdgpu.templates.bank import Bank

FOLDS, MAX_FOLDS = 5, 10_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """Predictions by models that never saw the recording, and their figures beside two baselines."""

    predictions: Predictions
    folds: Indices  # of each recording, from 0
    metrics: Metrics
    stages: dict[str, Metrics]  # single members and other ways to combine them, held out just the same
    chance: Metrics
    duration_alone: Metrics
    pairs_matched: int
    unreadable: dict[str, str]
    truncated: dict[str, str]
    details: Stages  # what `report` draws


def cross_validate(
    dataset: Dataset | TableLike,
    output: StrPath | None = None,
    recipe: Recipe | str = "default",
    *,
    folds: int | None = None,
    species_filter: SpeciesFilter | None = None,
    audio_dir: StrPath | None = None,
    settings: Settings | None = None,
    bank: Bank | StrPath | None = None,
    scores: StrPath | None = None,
    older_banks: Sequence[Bank | StrPath] = (),
    features: StrPath | None = None,
    work: StrPath | None = None,
    overwrite: bool = False,
    engine: str = "auto",
    threads: int | None = None,
    device: Device = None,
    devices: Devices = None,
    scheduler: str | None = None,
    decode_timeout_s: float = DECODE_TIMEOUT_S,
    progress: Progress = no_progress,
) -> CrossValidation:
    """Predict each fold with a model whose templates, ranking, tuning and blend come from the other folds.

    The dataset's `fold` column is used if it has one, and else `folds` (5) that never split an individual.
    The other arguments are those of `train_model`; `output` gets the table of predictions, and its stages go
    beside it, into NAME.stages.h5.
    """
    if folds is not None and not 2 <= folds <= MAX_FOLDS:
        raise UsageError(f"folds must be 2 or more, up to {MAX_FOLDS:,}, not {folds}")
    resources = Resources(engine, threads, device, devices, scheduler, decode_timeout_s, progress)
    inputs = read_inputs(
        dataset,
        recipe,
        settings,
        bank,
        scores,
        older_banks,
        features,
        output,
        overwrite,
        audio_dir,
        resources,
    )
    if output is not None and (path := stages_path(output)).exists() and not _holds_stages(path):
        raise BirdgpuError(
            f"{path}: exists already, where the stages belong (move it, or name another output)"
        )
    with open_session(inputs, output, work, resources) as session:
        count, species = len(session.dataset), session.examples.species
        allowed = _allowed(species_filter, species, session.dataset.recordings, strict=True)
        _outer_folds(session, folds)  # so that folds that cannot be made are refused before the work
        session.prepare()
        numbers = _outer_folds(session, folds)
        splits = _splits(session.examples, numbers)
        banks = [session.first_set(train) for train, _ in splits]
        session.score_all(banks)
        examples, readable, seconds = session.examples, session.readable, session.scores.duration_s

        held_out, by_duration = _HeldOut(session, allowed, len(inputs.older)), np.zeros(allowed.shape)
        for number, ((train, test), first) in enumerate(zip(splits, banks, strict=True), 1):
            logger.info("fold %d of %d", number, len(splits))
            train, test = train[readable[train]], test[readable[test]]
            if len(test):
                held_out.add_fold(session.fit(train, first, compare=True), test)
                real = train[examples.real[train]]
                by_duration[test] = predict_from_duration(
                    seconds[real], examples.targets[real], seconds[test]
                )

        scored = readable[:count]
        targets, details = examples.targets[:count][scored], held_out.stages(scored)
        final = np.where(scored[:, None], held_out.finished[session.recipe.combine], np.float32("nan"))
        predictions = Predictions(tuple(str(recording.path) for recording in session.dataset), species, final)
        if output is not None:
            with ResultStore.beside(path).writing(path):
                session.store.check()
                save_stages(details, path)
            write_predictions(predictions, output, overwrite=overwrite)
        return CrossValidation(
            predictions,
            numbers,
            details.scores[session.recipe.combine].metrics,
            {name: details.scores[name].metrics for name in held_out.finished if name in details.scores},
            chance(targets),
            measure((by_duration * allowed)[scored], targets),
            session.scores.matched,
            session.unreadable,
            session.truncated,
            details,
        )


class _HeldOut:
    """Gathers each stage's predictions, fold by fold. A species that a fold's training rows lack gets 0."""

    def __init__(self, session: Session, allowed: NDArray[np.bool_], older: int) -> None:
        self._session, self._allowed, self._older = session, allowed, older
        self.finished: dict[str, NDArray[np.float32]] = defaultdict(
            lambda: np.zeros(allowed.shape, np.float32)
        )
        self._steps: dict[str, NDArray[np.float32]] = defaultdict(lambda: np.zeros(allowed.shape, np.float32))
        self._trained: dict[str, bool] = defaultdict(bool)  # for each planned member, whether any fold had it
        self._counts: dict[str, list[int]] = defaultdict(list)
        self._sets: list[SetSize] = []

    def add_fold(self, fit: Fit, test: Indices) -> None:
        session, model = self._session, fit.model.pruned(keep_members=True)
        rows, firsts = join_rows(self._rows(model, test))
        members = model.predict_members(rows.scores, rows.features)
        values = np.hstack([rows.features, rows.scores])
        cells = np.ix_(test, np.flatnonzero(np.isin(session.examples.species, model.species)))
        recordings = [session.examples.recordings[row] for row in test]
        allowed = self._allowed[cells] & _allowed(
            model.species_filter, model.species, recordings, strict=False
        )
        finished, steps, order = plan_stages(fit, session.recipe, self._older)
        for name, stage in finished.items():
            predictions = model.gated(stage.apply(members), members, values, rows.duration_s)
            self.finished[name][cells] = np.maximum.reduceat(predictions, firsts) * allowed
        for name, stage in steps.items():
            self._steps[name][cells] = np.maximum.reduceat(
                stage.combiner.apply(members[stage.members]), firsts
            )
        for name in order:
            self._trained[name] |= name in model.members
        for name, counts in zip(model.members, model.tuning.feature_counts, strict=True):
            if name.removesuffix(SELECTED.format("")) in set(model.members) - {name}:
                self._counts[name] += counts[counts > 0].tolist()
        self._sets += fit.sets

    def _rows(self, model: Model, test: Indices) -> list[Rows]:
        """Return what `predict` would read. Only a recording of several windows is matched again."""
        session = self._session
        session.scores.ensure(model.bank, test)
        scores, seconds = session.scores.read(test, model.bank.ids), session.scores.duration_s[test]
        features = np.hstack([scores[:, :0], *(values[test] for values in session.features.values())])
        rows = [Rows(scores[n, None], features[n, None], seconds[n, None]) for n in range(len(test))]
        if model.window_s is not None:
            long = [n for n in range(len(test)) if overlapping_windows(model.window_s).count(seconds[n]) > 1]
            files = [session.files[test[n]] for n in long]
            _, windows = read_rows(model, files, session.feature_sets, session.runner, session.store)
            for n, windowed in zip(long, windows, strict=True):
                rows[n] = windowed or rows[n]  # scores can stand in for a recording that is inaccessible
        return rows

    def stages(self, scored: NDArray[np.bool_]) -> Stages:
        """Score the stages on these rows. Members that no fold had are left out."""
        session = self._session
        absent = {name for name, trained in self._trained.items() if not trained}
        absent |= {
            STEP.format(m, name) for name in absent for m in ("average", blend_of(session.recipe.combine))
        }
        targets = session.examples.targets[: len(scored)][scored]
        return Stages(
            species=session.examples.species,
            recordings=int(scored.sum()),
            recipe=json.loads(session.recipe.to_json()),
            members=tuple(name for name in self._trained if name not in absent),
            scores={
                name: score_stage(values[scored], targets)
                for name, values in (self.finished | self._steps).items()
                if name not in absent
            },
            feature_counts={name: np.array(counts, np.int32) for name, counts in self._counts.items()},
            sets=tuple(self._sets),
        )


def _allowed(
    lists: SpeciesFilter | None, species: Sequence[str], recordings: Sequence[Recording], *, strict: bool
) -> NDArray[np.bool_]:
    """Return recordings × species. If `strict`, an empty column is an error."""
    if lists is None:
        return np.ones((len(recordings), len(species)), bool)
    if lists.column and strict:
        values_of(recordings, lists.column)
    return lists.allowed(species, [value_of(recording, lists.column or "") for recording in recordings])


def _holds_stages(path: Path) -> bool:
    try:
        return kind_of(path) == "stages"
    except BirdgpuError:
        return False


def _outer_folds(session: Session, count: int | None) -> Indices:
    dataset, name = session.dataset, session.dataset.path or "the dataset"
    labels = [recording.fold for recording in dataset]
    if not any(labels):
        real = session.examples.subset(np.arange(len(dataset)))
        if real.individuals_per_species().max() < 2:
            raise BirdgpuError(
                f"{name}: every species has a single individual, so none can be held out (one recordist on "
                "one day counts as one, and so do clips whose names show one source; "
                'say who is who in an "individual" column)'
            )
        return assign_folds(real.targets, real.groups, count or FOLDS, session.recipe.seed)
    if not all(labels):
        lacking = dataset[labels.index("")]
        raise BirdgpuError(
            f"{name}, row {lacking.row}: has no fold (give every row one, or remove the column)"
        )
    names, numbers = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise BirdgpuError(f'{name}: the "fold" column names only one fold (name more, or remove the column)')
    if count not in (None, len(names)):
        raise UsageError(
            f'{name}: has {len(names)} folds in its "fold" column (leave out the number, or the column)'
        )
    return numbers


def _splits(examples: Examples, numbers: Indices) -> list[tuple[Indices, Indices]]:
    """Return each fold's training and held-out rows. No individual is ever on both sides."""
    splits, purged, unseen = [], 0, np.zeros(len(examples.species), bool)
    for number in np.unique(numbers):
        test = np.flatnonzero(numbers == number)
        train = np.union1d(examples.training_rows(test), np.flatnonzero(~examples.real))
        purged += len(examples) - len(train) - len(test)
        seen = (examples.targets[train] == DOMINANT).any(axis=0)
        if not seen.any():
            raise BirdgpuError(
                "one fold holds an individual of every labelled recording (choose other folds)"
            )
        unseen |= ~seen
        splits.append((train, test))
    if purged:
        logger.warning(
            "the folds split individuals, copies or clips of one source, so a recording was left out of "
            "a fold's training %d time(s)",
            purged,
        )
    if unseen.any():
        names = np.array(examples.species)[unseen].tolist()
        logger.warning("one fold holds all the individuals of %s (they score 0 there)", listed(names))
    return splits
