"""The confidence gate, which keeps unfamiliar background from being taken for a species.

The ridges compare a row's scores with one another, so they can name a species where every score is low. The
trees see only a species' own templates, so they can name it where all templates match well. The gate asks for
both kinds of evidence:

level    The mean, over the species' templates, of arctanh(score) in standard deviations.
support  The level plus a term for a ridge's prediction, so that more of one makes up for less of the other.
         A long window needs more, since it holds more sounds that can match by chance.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from birdgpu.learning.examples import DOMINANT, Examples, Indices
from birdgpu.learning.finishing import rarity_stretch
from birdgpu.learning.score_sources import ScoreSource
from birdgpu.templates.bank import Bank

# Unfamiliar background can match as well as the average recording, whose level is 0. But clean training
# recordings must not set the thresholds for faint ones, so these stay just above what background reaches.
_MAX_THRESHOLD = 0.1
_MIN_SUPPORT = 4.6  # in a window as long as the longest template
_SUPPORT_PER_LOG_SECOND = 0.2
_RIDGE_GAIN = 4.0  # levels per unit of asinh(stretch × prediction)
_MIN_COUNT = 10  # true pairs, and templates of one species


@dataclass(frozen=True, eq=False)
class ConfidenceGate:
    """Shrinks a high score whose level or support is under a limit. Faint training sets lower the level's."""

    sizes: NDArray[np.int32]  # each species' share of the next two; with 0 it is not checked
    columns: NDArray[np.int32]
    weights: NDArray[np.float64]
    offsets: NDArray[np.float64]  # for each species
    threshold: float  # of the level
    per_log_second: float = 0.3  # a best score grows with the length searched
    steepness: float = 6.0
    shrink_to: float = 0.15  # what a score is shrunk toward; lower ones stay as they are
    by_row: bool = False  # whether a row's first species decides for all, which keeps their order
    member: int | None = None  # the ridge of the support, which is not checked without one
    stretch: NDArray[np.float64] | float = 0.0  # of its predictions, for each species
    gain: float = _RIDGE_GAIN
    min_support: float = 0.0  # in a window of 1 s
    support_per_log_second: float = 0.0

    def renumbered(self, columns: Indices) -> "ConfidenceGate":
        return replace(self, columns=columns[self.columns].astype(np.int32))

    def apply(
        self,
        predictions: NDArray[np.float32],
        members: NDArray[np.float32],
        values: NDArray[np.float32],
        duration_s: NDArray[np.float64],
    ) -> NDArray[np.float32]:
        """Check recordings × species, given the members' predictions and the rows' features and lengths."""
        levels, ends = np.full(predictions.shape, np.inf), np.cumsum(self.sizes)
        for species in np.flatnonzero(self.sizes):
            own = slice(ends[species] - self.sizes[species], ends[species])
            levels[:, species] = _fisher_z(values[:, self.columns[own]]) @ self.weights[own]
        log_seconds = np.log(np.maximum(duration_s, 0.01))[:, None]
        levels -= self.offsets + log_seconds * self.per_log_second
        margins = levels - self.threshold
        if self.member is not None:
            supports = levels + self.gain * np.arcsinh(self.stretch * members[self.member])
            needed = self.min_support + log_seconds * self.support_per_log_second
            margins = np.minimum(margins, supports - needed)
        if self.by_row:
            margins = np.take_along_axis(margins, predictions.argmax(axis=1, keepdims=True), axis=1)
        trust = np.exp(self.steepness * np.minimum(margins, 0))
        shrunk = np.minimum(predictions, self.shrink_to)
        return (trust * predictions + (1 - trust) * shrunk).astype(np.float32)


def fit_gate(
    examples: Examples,
    bank: Bank,
    source: ScoreSource,
    kept: NDArray[np.bool_],
    ridge: int | None,
) -> ConfidenceGate | None:
    """Set the threshold from the examples' scores on other individuals' templates. None if too few.

    `ridge` is the number of the member for the support.
    """
    real, owners = examples.subset(np.flatnonzero(examples.real)), examples.owners(bank)
    columns = [own[kept[own]] for own in examples.columns_by_species(bank)]
    columns = [own if len(own) >= _MIN_COUNT else own[:0] for own in columns]
    weights, offsets = [], np.zeros(len(columns))
    levels = np.full(real.targets.shape, np.nan)  # of the true pairs
    for species, own in enumerate(columns):
        if not len(own):
            continue
        scores = _fisher_z(source.read(real.rows, [bank.ids[column] for column in own]))
        others = np.ma.masked_array(scores, real.groups[:, None] == owners[own])
        mean, spread = others.mean(axis=0).filled(0), others.std(axis=0).filled(1).clip(0.01, None)
        weights.append(1 / (spread * len(own)))
        offsets[species] = mean @ weights[-1]
        true = real.targets[:, species] == DOMINANT
        levels[true, species] = ((others[true] - mean) / spread).mean(axis=1).filled(np.nan)
    # At least half of the true pairs must pass, and more as one species fills the rows, since its own
    # average then becomes the level 0.
    shares = (real.targets == DOMINANT).mean(axis=0)
    under = (1 - shares @ shares / shares.sum()) / 2
    if np.isfinite(levels).sum() < _MIN_COUNT:
        return None
    threshold = min(float(np.nanquantile(levels, under)), _MAX_THRESHOLD)
    sizes = np.array([len(own) for own in columns], np.int32)
    templates = sizes, np.concatenate(columns, dtype=np.int32), np.concatenate(weights), offsets
    gate = ConfidenceGate(*templates, threshold, per_log_second=0, by_row=True)
    if ridge is None:
        return gate
    return replace(
        gate,
        member=ridge,
        stretch=rarity_stretch(examples.targets),
        min_support=_MIN_SUPPORT - _SUPPORT_PER_LOG_SECOND * math.log(bank.settings.max_template_s),
        support_per_log_second=_SUPPORT_PER_LOG_SECOND,
    )


def _fisher_z(scores: NDArray[np.float32]) -> NDArray[np.float64]:
    return np.arctanh(scores.clip(0, 0.99), dtype=np.float64)
