"""Kernel ridge regression, with the kernel exp(cosine - 1) between a row and stored training rows.

Training fits it to scores and to embeddings. Only models in format version 1 have pools and linear terms.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.arrays import as_bytes
from birdgpu.learning.examples import Indices
from birdgpu.learning.ridge import Floats, blocks, choose_landmarks, moments, solve_dual

if TYPE_CHECKING:
    from scipy.sparse import csr_array

PENALTY = 0.05
POWER = 4.0  # of the scores, so that close matches count for more

_LEVELS = 255  # a landmark's scores are stored in a byte each


@dataclass(frozen=True, eq=False)
class ScoreNormalizer:
    """Turns a row of features into a profile: each is standardised, and the row is centred and normalised.

    Scores are first raised to a `power`. A pooled profile then adds up the templates of each pool, and is
    standardised again.
    """

    mean: Floats  # for each feature, like `scale`
    scale: Floats
    power: float | None = None
    pools: NDArray[np.int32] | None = None  # each template's pool
    pool_mean: Floats | None = None
    pool_scale: Floats | None = None

    @cached_property
    def _pooling(self) -> "csr_array":
        from scipy.sparse import csr_array

        assert self.pools is not None
        return csr_array((np.ones(len(self.pools), np.float32), (self.pools, np.arange(len(self.pools)))))

    def apply(self, scores: Floats) -> Floats:
        """Return the profiles of recordings × templates, which is overwritten."""
        if self.power is not None:
            _raise(scores, self.power)
        _standardise(scores, self.mean, self.scale)
        if self.pools is None:
            return scores
        pooled = self._pool(scores)
        _standardise(pooled, self.pool_mean, self.pool_scale)
        return pooled

    def attribute(self, row: Floats, pulls: Floats) -> NDArray[np.floating]:
        """Split `pulls @ profile`, for one row of scores, into one part for each template."""
        [plain] = replace(self, pools=None).apply(row[None].copy())
        if self.pools is None or self.pool_scale is None:
            return pulls * plain
        sums, sizes = self._pooling @ plain, np.bincount(self.pools)
        profile = sums[None].copy()
        [length] = _standardise(profile, self.pool_mean, self.pool_scale)
        above_pool = (plain - (sums / sizes)[self.pools]) / (self.pool_scale[self.pools] * length)
        return pulls[:, self.pools] * ((profile[0] / sizes)[self.pools] + above_pool)

    def _pool(self, profiles: Floats) -> Floats:
        return np.vstack([(self._pooling @ profiles[rows].T).T for rows in blocks(len(profiles))])


def score_normalizer(
    scores: Floats, real: NDArray[np.bool_], weights: NDArray[np.float64]
) -> ScoreNormalizer:
    """Take the scales from the `real` rows. `weights` are the templates' shares of a squared profile."""
    mean, spread = moments(scores, real, lambda block: _raise(block, POWER))
    return ScoreNormalizer(mean, (spread / np.sqrt(weights / weights.mean())).astype(np.float32), POWER)


def _raise(scores: Floats, power: float) -> Floats:
    # Scores this low count for nothing, and their powers would be denormal numbers, which are slow.
    return np.power(scores.clip(0.02, None, out=scores), np.float32(power), out=scores)


def _standardise(values: Floats, mean: Floats | None, scale: Floats | None) -> Floats:
    """Standardise the columns, centre each row and give it length 1, in place. Return the old lengths."""
    assert mean is not None and scale is not None
    lengths = np.empty(len(values), np.float32)
    for rows in blocks(len(values)):
        block = values[rows]
        block -= mean
        block /= scale
        block -= block.mean(axis=1, keepdims=True)
        lengths[rows] = np.sqrt(np.einsum("rt,rt->r", block, block)).clip(1e-6, None)
        block /= lengths[rows, None]
    return lengths


@dataclass(frozen=True, eq=False)
class KernelRidge:
    """Members that share their landmarks, for all species. It stores every constant that it needs."""

    members: tuple[str, ...]
    columns: NDArray[np.int32]  # the features that it reads
    normalizer: ScoreNormalizer
    landmarks: NDArray[np.uint8] | Floats  # landmarks × columns
    dual: Floats  # members × species × landmarks
    intercept: NDArray[np.float64]
    term_sizes: NDArray[np.int32]  # members × species: the templates in each linear term
    term_places: NDArray[np.int32]  # their places in `columns`, end to end
    term_weights: Floats

    @cached_property
    def _landmark_profiles(self) -> Floats:
        return _profiles_of(self.landmarks, self.normalizer)

    @cached_property
    def _terms(self) -> "csr_array":
        from scipy.sparse import csr_array

        starts = np.concatenate([[0], np.cumsum(self.term_sizes)])
        shape = self.term_sizes.size, self._landmark_profiles.shape[1]
        return csr_array((self.term_weights, self.term_places, starts), shape)

    def renumbered(self, columns: Indices) -> "KernelRidge":
        return replace(self, columns=columns[self.columns].astype(np.int32))

    def predict(self, values: Floats) -> NDArray[np.float64]:
        """Return members × recordings × species."""
        predictions = np.empty((self.term_sizes.size, len(values)))
        dual = self.dual.reshape(len(predictions), -1).astype(np.float64)
        for rows in blocks(len(values)):
            profiles = self.normalizer.apply(values[rows].take(self.columns, axis=1))
            predictions[:, rows] = dual @ _kernel(self._landmark_profiles, profiles)
            if len(self.term_weights):  # SciPy takes longer to import than a short recording to match
                predictions[:, rows] += self._terms @ profiles.T
        return predictions.reshape(*self.term_sizes.shape, -1).transpose(0, 2, 1) + self.intercept

    def contributions(self, row: Floats, species: int) -> NDArray[np.float64]:
        """Return members × features: how far each moved this row's prediction from that of a flat profile.

        These are integrated gradients, which have a closed form here and add up exactly.
        """
        from scipy.special import exprel

        [profile] = self.normalizer.apply(row[None].take(self.columns, axis=1))
        slopes = exprel(self._landmark_profiles @ profile) / np.float32(np.e)
        pulls = (self.dual[:, species] * slopes) @ self._landmark_profiles
        pulls += self._terms[species :: len(self.intercept)].toarray()
        total = np.zeros((len(pulls), len(row)))
        total[:, self.columns] = self.normalizer.attribute(row[self.columns], pulls)
        return total


def fit_kernel_ridge(
    name: str, values: Floats, targets: Floats, max_landmarks: int, normalizer: ScoreNormalizer | None = None
) -> KernelRidge:
    """Fit one member to recordings × features: scores with their `score_normalizer`, or else any numbers."""
    chosen = values[choose_landmarks(targets, max_landmarks)]
    landmarks: NDArray[np.uint8] | Floats = chosen if normalizer is None else as_bytes(chosen)
    if normalizer is None:
        normalizer = ScoreNormalizer(*moments(values, np.ones(len(values), bool)))
    profiles, means = _profiles_of(landmarks, normalizer), targets.mean(axis=0, dtype=np.float64)
    dual = solve_dual(
        _kernel(profiles, profiles),
        lambda rows: _kernel(normalizer.apply(values[rows].copy()), profiles),
        targets - means,
        PENALTY,
    )
    return KernelRidge(
        (name,),
        np.arange(values.shape[1], dtype=np.int32),
        normalizer,
        landmarks,
        dual.T[None].astype(np.float32),
        means,
        term_sizes=np.zeros((1, len(means)), np.int32),
        term_places=np.empty(0, np.int32),
        term_weights=np.empty(0, np.float32),
    )


def _profiles_of(landmarks: NDArray[np.uint8] | Floats, normalizer: ScoreNormalizer) -> Floats:
    levels = _LEVELS if landmarks.dtype == np.uint8 else 1
    return normalizer.apply(np.divide(landmarks, levels, dtype=np.float32))


def _kernel(profiles: Floats, landmarks: Floats) -> NDArray[np.float64]:
    return np.exp(profiles @ landmarks.T - 1, dtype=np.float64)
