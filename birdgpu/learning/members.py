"""Training a model's members, each with out-of-fold predictions for the blend."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.hashing import key_of
from birdgpu.core.resources import Progress
from birdgpu.learning.examples import Examples, Indices
from birdgpu.learning.features import EMBEDDINGS, Features, feature_columns
from birdgpu.learning.forest import Forest
from birdgpu.learning.kernel_ridge import KernelRidge, fit_kernel_ridge
from birdgpu.learning.pruning import MEMBERS, RidgeData, useful_templates, weigh_views
from birdgpu.learning.recipe import Recipe
from birdgpu.learning.ridge import Ridge
from birdgpu.learning.score_sources import ScoreSource
from birdgpu.learning.selection import ForestTask, TrainingData, Tuned, unpack_tuned
from birdgpu.pipeline.extractor import Arrays
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore
from birdgpu.templates.bank import Bank

SELECTED = "{}, selected"
RIDGE_VERSION = 6
"""Raise it when the same scores give other ridges than before."""


@dataclass(frozen=True, eq=False)
class FeatureSubset:
    """What one species' forest is given: rows of the examples, and features in the model's numbering."""

    rows: Indices
    features: Indices
    usable: NDArray[np.bool_] | None = None  # folds × features


class Members:
    """The members so far. Features are numbered as in `Model`: the feature sets, then the templates."""

    def __init__(
        self,
        examples: Examples,
        folds: Indices,
        recipe: Recipe,
        features: Features,
        runner: Runner | None,
        store: ResultStore | None,
        progress: Progress,
    ) -> None:
        self.examples, self._folds, self._recipe = examples, folds, recipe
        self._runner, self._store, self._progress = runner, store, progress
        self.feature_sets = {name: values.shape[1] for name, values in features.items()}
        self._features = np.hstack([np.empty((len(examples), 0), np.float32), *features.values()])
        self.first_template = self._features.shape[1]
        self.names: list[str] = []
        self.predictions: list[NDArray[np.float32]] = []  # recordings × species
        self.choices: list[NDArray[np.int32]] = []  # 3 × species: features, max_features, min_samples_split
        self.ridges: list[Ridge | KernelRidge] = []
        self.forests: dict[tuple[int, int], Forest] = {}
        self.banks: list[Bank] = []
        self._numbers: dict[str, int] = {}
        self._ids = [""] * self.first_template
        self._owners = np.full(self.first_template, -1)

    def add_bank(self, bank: Bank) -> list[Indices]:
        """Number a bank's templates as features, and return those of each species."""
        self.banks.append(bank)
        new = np.array([id_ not in self._numbers for id_ in bank.ids], bool)
        for column in np.flatnonzero(new).tolist():
            self._numbers[bank.ids[column]] = len(self._ids)
            self._ids.append(bank.ids[column])
        self._owners = np.concatenate([self._owners, self.examples.owners(bank)[new]])
        numbers = np.array([self._numbers[id_] for id_ in bank.ids], np.intp)
        return [numbers[columns] for columns in self.examples.columns_by_species(bank)]

    def add_ridges(self, source: ScoreSource) -> NDArray[np.bool_]:
        """Fit the ridges on the first bank, and return which of its templates they keep.

        Their out-of-fold predictions come from all templates of the views that are kept, since the choice
        among those has seen every label.
        """
        examples, bank, limit = self.examples, self.banks[0], self._recipe.max_landmarks
        ids, numbers = np.array(bank.ids, object), np.unique(self._folds)

        def read(rows: Indices, columns: Indices) -> NDArray[np.float32]:
            return source.read(examples.rows[rows], ids[columns].tolist())

        data = RidgeData.of(examples, self._folds, bank, read, limit)
        labels = examples.digests, examples.targets, examples.groups, examples.real, self._folds
        key = key_of("ridges", RIDGE_VERSION, labels, bank.settings, bank.ids, data.owners, limit)
        self._progress("fits of the ridges", 0, len(numbers) + 2)
        weights = self._cached(key, partial(weigh_views, data))
        predictions = np.zeros((len(MEMBERS), *examples.targets.shape), np.float32)
        for done, number in enumerate(numbers, 1):
            self._progress("fits of the ridges", done, len(numbers) + 2)
            held = self._folds == number
            split = np.flatnonzero(~held), np.flatnonzero(held), weights[data.views] > 0
            predictions[:, held] = self._cached(
                key_of(key, held), partial(data.predict_held_out, *split, weights)
            )
        self._progress("fits of the ridges", len(numbers) + 1, len(numbers) + 2)
        kept = useful_templates(data, weights)
        ridges = data.fit(np.arange(len(examples)), kept, weights)
        for ridge, predicted in zip(ridges, predictions, strict=True):
            self._add_ridge(ridge.renumbered(self.first_template + np.arange(len(bank))), predicted)
        return kept

    def add_embeddings(self) -> None:
        """Fit a kernel ridge on the user's vectors. Generated noise has none, and so no prediction."""
        examples, columns = self.examples, self.columns_of(EMBEDDINGS)

        def fit(rows: NDArray[np.bool_]) -> KernelRidge:
            values, limit = self._features[np.ix_(rows, columns)], self._recipe.max_landmarks
            return fit_kernel_ridge(EMBEDDINGS, values, examples.targets[rows], limit).renumbered(columns)

        predictions = np.full(examples.targets.shape, np.nan, np.float32)
        for number in np.unique(self._folds[examples.real]):
            held, train = (examples.real & rows for rows in (self._folds == number, self._folds != number))
            predictions[held] = fit(train).predict(self._features[held])[0] if train.any() else 0
        self._add_ridge(fit(examples.real), predictions)

    def columns_of(self, feature_set: str) -> Indices:
        return feature_columns(self.feature_sets)[feature_set]

    def _add_ridge(self, ridge: Ridge | KernelRidge, predictions: NDArray[np.float32]) -> None:
        self.ridges.append(ridge)
        member = self._add(*ridge.members)
        self.predictions[member], self.choices[member][0] = predictions, len(ridge.columns)

    def _cached(self, key: str, compute: Callable[[], NDArray[np.float64]]) -> NDArray[np.float64]:
        if (arrays := self._load(key)) is None:
            self._save(key, arrays := {"values": compute()})
        return arrays["values"]

    def add_forests(
        self,
        name: str,
        subsets: Mapping[int, FeatureSubset],
        source: ScoreSource,
        counts: Sequence[int],
    ) -> dict[int, FeatureSubset]:
        """Train a forest for each species with a subset and, given `counts`, another on its best features.

        Return the subsets narrowed to the selected features.
        """
        subsets = {species: subset for species, subset in subsets.items() if len(subset.features)}
        if not subsets:
            return {}
        members = [self._add(label) for label in ([name, SELECTED.format(name)] if counts else [name])]
        order, kept = list(subsets), {}
        for number, passes in self._tune(self._tasks(subsets, source, counts)):
            species = order[number]
            subset = subsets[species]
            for member, tuned in zip(members, passes, strict=True):
                self.forests[member, species] = tuned.forest.renumbered(subset.features)
                self.predictions[member][subset.rows, species] = tuned.predictions
                self.choices[member][:, species] = tuned.count, tuned.max_features, tuned.min_samples_split
            ever = passes[-1].usable.any(axis=0)
            kept[species] = FeatureSubset(subset.rows, subset.features[ever], passes[-1].usable[:, ever])
            self._progress(f"species trained on {name}", len(kept), len(subsets))
        return dict(sorted(kept.items()))

    def _read(self, subset: FeatureSubset, source: ScoreSource) -> NDArray[np.float32]:
        """Return the subset's rows × its features, of which the templates come last."""
        is_template = subset.features >= self.first_template
        parts = [self._features[np.ix_(subset.rows, subset.features[~is_template])]]
        if ids := [self._ids[feature] for feature in subset.features[is_template]]:
            parts.append(source.read(self.examples.rows[subset.rows], ids))
        return np.hstack(parts)

    def _tasks(
        self,
        subsets: Mapping[int, FeatureSubset],
        source: ScoreSource,
        counts: Sequence[int],
    ) -> Iterator[ForestTask]:
        examples = self.examples
        for species, subset in subsets.items():
            rows, owners = subset.rows, self._owners[subset.features]
            labels = examples.targets[rows, species], self._folds[rows], examples.groups[rows]
            data = TrainingData(self._read(subset, source), *labels, owners, examples.real[rows])
            yield ForestTask(data, self._recipe, counts, subset.usable)

    def _tune(self, tasks: Iterable[ForestTask]) -> Iterator[tuple[int, list[Tuned]]]:
        """Yield each task's number and result, in any order. Only those that are not in the store are run."""
        if self._runner is None or self._store is None:
            yield from enumerate(unpack_tuned(task.run()) for task in tasks)
            return
        stored: list[tuple[int, list[Tuned]]] = []
        started: list[tuple[int, str]] = []

        def missing() -> Iterator[ForestTask]:
            for number, task in enumerate(tasks):
                if (arrays := self._load(key := task.key())) is None:
                    started.append((number, key))
                    yield task
                else:
                    stored.append((number, unpack_tuned(arrays)))

        with closing(self._runner.map(ForestTask.run, missing(), self._store)) as results:
            for index, arrays in results:
                number, key = started[index]
                self._save(key, arrays)
                yield number, unpack_tuned(arrays)
                while stored:
                    yield stored.pop()
        yield from stored

    def _load(self, key: str) -> Arrays | None:
        return None if self._store is None else self._store.get(key)

    def _save(self, key: str, arrays: Arrays) -> None:
        if self._store is not None:
            self._store.put(key, arrays)

    def _add(self, name: str) -> int:
        self.names.append(name)
        self.predictions.append(np.full(self.examples.targets.shape, np.nan, np.float32))
        self.choices.append(np.zeros((3, len(self.examples.species)), np.int32))
        return len(self.names) - 1
