"""A trained model: from rows of scores to species."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from birdgpu.core.errors import UsageError
from birdgpu.formats.records import individual_of
from birdgpu.learning.combining import Combiner
from birdgpu.learning.features import EMBEDDINGS, SMILE, feature_columns
from birdgpu.learning.finishing import Calibration, squash
from birdgpu.learning.forest import Forest
from birdgpu.learning.gate import ConfidenceGate
from birdgpu.learning.kernel_ridge import KernelRidge
from birdgpu.learning.ridge import Ridge
from birdgpu.learning.species_filter import SpeciesFilter
from birdgpu.templates.bank import Bank


@dataclass(frozen=True, eq=False)
class Tuning:
    """Results on the inner folds. They chose the model, so its scores are optimistically biased."""

    recordings: tuple[str, ...]
    digests: tuple[str, ...]
    targets: NDArray[np.float32]  # recordings × species: 1 dominant, 0.5 background
    predictions: NDArray[np.float32]  # recordings × species, out of fold
    auc: NDArray[np.float64]  # for each species; NaN where it has too few recordings
    stages: tuple[str, ...]  # the last is the model itself
    stage_auc: NDArray[np.float64]
    stage_map: NDArray[np.float64]
    member_auc: NDArray[np.float64]  # members × species; NaN where a species lacks the member
    feature_counts: NDArray[np.int32]  # members × species, like the next two; 0 where it has no meaning
    max_features: NDArray[np.int32]
    min_samples_split: NDArray[np.int32]
    individuals: tuple[str, ...] = ()  # of the recordings; that of a clip names its whole recording


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Members predict each species, a combiner joins them, and a curve brings the result into [0, 1].

    Members read a row of the `feature_sets`, then one score per template of `bank`.
    """

    species: tuple[str, ...]
    bank: Bank
    smile_features: int  # 0 if the model needs no openSMILE
    members: tuple[str, ...]
    ridges: tuple[Ridge | KernelRidge, ...]
    forests: Mapping[tuple[int, int], Forest]  # by member and species
    combiner: Combiner
    calibration: Calibration | None  # without one, predictions are clipped and squashed
    gate: ConfidenceGate | None
    recipe: Mapping[str, Any]  # a record of the `Recipe`; predictions do not depend on it
    tuning: Tuning
    species_filter: SpeciesFilter | None = None  # for `predict_recordings`, from a column of the training set
    smile_version: int = 1  # of the statistics that it was trained on; files of format 1 do not say
    embedding_features: int = 0  # twice the length of the user's vectors: their mean and their maximum
    window_s: float | None = None  # a longer recording is scored by windows of this length

    @property
    def feature_sets(self) -> dict[str, int]:
        """The width of each set that the model needs beside its scores, in the order of its columns."""
        widths = {SMILE: self.smile_features, EMBEDDINGS: self.embedding_features}
        return {name: width for name, width in widths.items() if width}

    @property
    def _first_template(self) -> int:
        return sum(self.feature_sets.values())

    def __repr__(self) -> str:
        return f"<Model of {len(self.species):,} species, {len(self.bank):,} templates>"

    def trained_on(self, digest: str) -> bool:
        """Whether the recording with this digest, or a clip or template of it, went into the model."""
        return bool(digest) and individual_of(digest) in self._training_sources

    @cached_property
    def _training_sources(self) -> set[str]:
        digests = {*self.tuning.digests, *self.bank.source_digests}
        return {*map(individual_of, digests), *self.tuning.individuals, *self.bank.individuals}

    def predict(
        self, scores: ArrayLike, features: ArrayLike | None = None, *, duration_s: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """Return recordings × species, in [0, 1], from recordings × templates of `bank`.

        `features` holds any `feature_sets`, side by side. A row may be a whole recording or a window of one,
        and should not last much longer than `window_s`. A row with a NaN gives NaN, and one of zeros, which
        is what digital silence scores, gives zeros. With `duration_s` (one number, or one per row) a high
        score also has to pass the `gate`, so that unfamiliar background is not taken for a species.
        """
        values = self._features(scores, features)
        readable = np.isfinite(values).all(axis=1)
        predictions = np.full((len(values), len(self.species)), np.nan, np.float32)
        if readable.any():
            values = values if readable.all() else values[readable]
            members = self._members(values)
            finished = finish(self.combiner.apply(members), self.calibration)
            if duration_s is not None:
                duration_s = np.broadcast_to(duration_s, len(predictions))[readable]
            predictions[readable] = self.gated(finished, members, values, duration_s)
        return predictions

    def gated(
        self,
        predictions: NDArray[np.float32],
        members: NDArray[np.float32],
        values: NDArray[np.float32],
        duration_s: ArrayLike | None,
    ) -> NDArray[np.float32]:
        """Zero the silent rows, and apply the gate. `values` holds the feature sets and then the scores."""
        predictions = predictions * values[:, self._first_template :].any(axis=1, keepdims=True)
        if self.gate is None or duration_s is None:
            return predictions
        return self.gate.apply(predictions, members, values, np.asarray(duration_s, np.float64))

    def predict_members(self, scores: ArrayLike, features: ArrayLike | None = None) -> NDArray[np.float32]:
        """Return members × recordings × species uncombined, with NaN where a species lacks a member."""
        return self._members(self._features(scores, features))

    def contributions(
        self, scores: ArrayLike, species: str, features: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Return how far each template of `bank` moved one recording's prediction of this species.

        `scores` is the recording's row. Positive values raised the score. They are in the units of the
        combined prediction, before its final curve. With the `feature_shares` they add up to it less a
        constant. Under a rule other than the sum they are the mean over the chosen members.
        """
        return self._contributions(scores, species, features)[self._first_template :]

    def feature_shares(self, scores: ArrayLike, species: str, features: ArrayLike | None) -> dict[str, float]:
        """Return how far each of the `feature_sets` moved the prediction, in the units of `contributions`."""
        total = self._contributions(scores, species, features)
        return {name: float(total[own].sum()) for name, own in feature_columns(self.feature_sets).items()}

    def _contributions(
        self, scores: ArrayLike, species: str, features: ArrayLike | None
    ) -> NDArray[np.float64]:
        if species not in self.species:
            raise UsageError(f"the model has no species {species!r}")
        index = self.species.index(species)
        [row] = self._features(np.atleast_2d(scores), None if features is None else np.atleast_2d(features))
        parts = {
            member: forest.contributions(row)
            for member in range(len(self.members))
            if (forest := self.forests.get((member, index)))
        }
        for ridge in self.ridges:
            parts |= zip(self._members_of(ridge), ridge.contributions(row, index), strict=True)
        stand_in = np.mean(list(parts.values()), axis=0) if parts else np.zeros(len(row))
        weights = self.combiner.weights[:, index]
        return sum(
            (weight * parts.get(member, stand_in) for member, weight in enumerate(weights)), 0 * stand_in
        )

    def pruned(self, *, keep_members: bool = False) -> "Model":
        """Return this model without the members that have no weight and the features that nothing reads."""
        present = np.zeros(self.combiner.weights.shape, bool)
        for ridge in self.ridges:
            present[self._members_of(ridge)] = True
        for place in self.forests:
            present[place] = True
        weighted = (self.combiner.weights != 0) | keep_members
        needed = weighted | (weighted & ~present).any(axis=0)  # all members stand in for one that is missing
        if self.gate is not None and self.gate.member is not None:
            needed[self.gate.member] = True
        forests = {place: forest for place, forest in self.forests.items() if needed[place]}
        ridges = [ridge for ridge in self.ridges if needed[self._members_of(ridge)].any()]

        used = np.zeros(self._first_template + len(self.bank), bool)
        for columns in [f.features for f in forests.values()] + [r.columns for r in ridges]:
            used[columns] = True
        if self.gate is not None:
            used[self.gate.columns] = True
        widths, templates = {}, used[self._first_template :]
        for name, own in feature_columns(self.feature_sets).items():
            used[own] = used[own].any() or keep_members
            widths[name] = int(used[own].sum())
        templates[0] |= not templates.any()  # a bank cannot be empty
        places = np.cumsum(used) - 1
        return replace(
            self,
            bank=self.bank if templates.all() else self.bank.subset(templates),
            smile_features=widths.get(SMILE, 0),
            embedding_features=widths.get(EMBEDDINGS, 0),
            gate=self.gate and self.gate.renumbered(places),
            ridges=tuple(ridge.renumbered(places) for ridge in ridges),
            forests={place: forest.renumbered(places) for place, forest in forests.items()},
        )

    def _members_of(self, ridge: Ridge | KernelRidge) -> list[int]:
        return [self.members.index(name) for name in ridge.members]

    def _features(self, scores: ArrayLike, features: ArrayLike | None) -> NDArray[np.float32]:
        values = np.asarray(scores, np.float32)
        if values.ndim != 2 or values.shape[1] != len(self.bank):
            raise UsageError(f"scores must be recordings × {len(self.bank):,} templates, not {values.shape}")
        if not self.feature_sets:
            return values
        if features is None or np.shape(features) != (len(values), self._first_template):
            wanted = " and ".join(f"{width:,} {name}" for name, width in self.feature_sets.items())
            raise UsageError(f"this model also needs recordings × {wanted} features")
        return np.hstack([np.asarray(features, np.float32), values])

    def _members(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        predictions = np.full((len(self.members), len(values), len(self.species)), np.nan, np.float32)
        for ridge in self.ridges:
            predictions[self._members_of(ridge)] = ridge.predict(values)
        by_column = np.asfortranarray(values)  # a forest reads few columns
        for (member, species), forest in self.forests.items():
            predictions[member, :, species] = forest.predict(by_column)
        return predictions


def finish(combined: NDArray[np.float64], calibration: Calibration | None) -> NDArray[np.float32]:
    return (calibration.apply(combined) if calibration else squash(combined)).astype(np.float32)
