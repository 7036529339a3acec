"""Ridge regression on the whole row of scores, for all species at once.

It is solved in the dual, on cosines between profiles. With more rows than landmarks, the weights are confined
to the span of the landmarks' profiles, and all rows still count in the fit (the Nyström approximation).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from birdgpu.learning.examples import DOMINANT, Indices
from birdgpu.templates.selection import round_robin

PENALTY = 0.1

_BLOCK_ROWS = 512
_MAX_Z = 6.0  # so that no single template takes over a profile
_MIN_SPREAD = 0.1  # a flatter row holds only noise, which scaling to full length would magnify
_JITTER = 1e-4  # keeps the kernel of repeated landmarks positive definite under float32 rounding

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Profiler:
    """Turns a row of scores into a profile: a unit vector, mostly free of the effects of length and noise.

    Each template's arctanh(score) becomes a z-score, and exp(sharpness × z) is standardised again. Each
    view's part of the row is then centred, and scaled so that its squared length is the view's weight.
    """

    view_sizes: NDArray[np.int32]  # the templates come view by view
    view_weights: NDArray[np.float64]
    sharpness: float
    z_mean: Floats  # for each template, like the rest
    z_scale: Floats
    mean: Floats
    scale: Floats

    def apply(self, scores: Floats) -> Floats:
        """Return the profiles of recordings × templates, which is overwritten."""
        return self.of_z_scores(_standardise(stretch(scores), self.z_mean, self.z_scale))

    def of_z_scores(self, z_scores: Floats) -> Floats:
        profiles = _sharpen(z_scores, self.sharpness)
        profiles -= self.mean
        profiles /= self.scale
        parts = np.split(profiles, np.cumsum(self.view_sizes)[:-1], axis=1)
        for part, weight in zip(parts, self.view_weights, strict=True):
            if part.shape[1] > 2:  # or centring would leave nothing
                part -= part.mean(axis=1, keepdims=True)
            lengths = np.sqrt(np.einsum("rt,rt->r", part, part)).clip(
                _MIN_SPREAD * part.shape[1] ** 0.5, None
            )
            part *= (np.float32(weight**0.5) / lengths)[:, None]
        return profiles


@dataclass(frozen=True, eq=False)
class Ridge:
    """One member, for all species. It stores every constant that it needs."""

    members: tuple[str, ...]
    columns: NDArray[np.int32]  # the features that it reads
    profiler: Profiler
    weights: Floats  # columns × species
    intercept: NDArray[np.float64]

    def renumbered(self, columns: Indices) -> "Ridge":
        return replace(self, columns=columns[self.columns].astype(np.int32))

    def predict(self, values: Floats) -> NDArray[np.float64]:
        """Return members × recordings × species."""
        parts = [
            self.profiler.apply(values[rows].take(self.columns, axis=1)) @ self.weights
            for rows in blocks(len(values))
        ]
        return (np.vstack(parts) + self.intercept)[None]

    def contributions(self, row: Floats, species: int) -> NDArray[np.float64]:
        """Return members × features: how far each moved this row's prediction from that of a flat profile."""
        total = np.zeros((1, len(row)))
        total[:, self.columns] = self.profiler.apply(row[None, self.columns]) * self.weights[:, species]
        return total


def fit_ridge(
    name: str,
    scores: Floats,
    targets: Floats,
    max_landmarks: int,
    *,
    real: NDArray[np.bool_],
    views: Indices,
    view_weights: NDArray[np.float64],
    sharpness: float,
) -> Ridge:
    """Fit one member to `scores` (recordings × templates), which is overwritten.

    Only `real` rows set the templates' scales. `views` numbers each template's view, in ascending order.
    """
    present, sizes = np.unique(views, return_counts=True)
    weights = view_weights[present] / view_weights[present].sum()
    z_moments = moments(stretch(scores), real)
    z_scores = _standardise(scores, *z_moments)
    sharp_moments = moments(z_scores, real, lambda block: _sharpen(block, sharpness))
    profiler = Profiler(sizes.astype(np.int32), weights, sharpness, *z_moments, *sharp_moments)

    landmarks = profiler.of_z_scores(z_scores[choose_landmarks(targets, max_landmarks)])
    means = targets.mean(axis=0, dtype=np.float64)
    dual = solve_dual(
        landmarks @ landmarks.T + 1,  # the constant lets the intercept move from the mean
        lambda rows: profiler.of_z_scores(z_scores[rows].copy()) @ landmarks.T + 1,
        targets - means,
        PENALTY,
    )
    columns = np.arange(z_scores.shape[1], dtype=np.int32)
    return Ridge((name,), columns, profiler, landmarks.T @ dual.astype(np.float32), means + dual.sum(axis=0))


def solve_dual(
    kernel: NDArray[np.floating],
    kernel_of: Callable[[slice], NDArray[np.floating]],
    targets: NDArray[np.float64],
    penalty: float,
) -> NDArray[np.float64]:
    """Return landmarks × species, given the landmarks' own kernel and that of any rows with them."""
    from scipy.linalg import cho_factor, cho_solve

    identity = np.eye(len(kernel))
    if len(kernel) == len(targets):
        system, right = kernel + penalty * identity, targets
    else:
        system, right = penalty * (kernel + _JITTER * identity), np.zeros((len(kernel), targets.shape[1]))
        for rows in blocks(len(targets), 4 * _BLOCK_ROWS):
            block = kernel_of(rows).astype(np.float64)
            system += block.T @ block
            right += block.T @ targets[rows]
    factor = cho_factor(system.T, overwrite_a=True, check_finite=False)  # transposed, it needs no copy
    return np.asarray(cho_solve(factor, right, check_finite=False))


def choose_landmarks(targets: Floats, limit: int) -> Indices:
    """Return all rows if they fit, and otherwise as many from each species, and from the rows with none."""
    if len(targets) <= limit:
        return np.arange(len(targets))
    shuffled = np.random.default_rng(0).permutation(len(targets))
    dominant = targets[shuffled] == DOMINANT
    return np.sort(round_robin([shuffled[mask] for mask in (*dominant.T, ~dominant.any(axis=1))], limit))


def blocks(count: int, size: int = _BLOCK_ROWS) -> list[slice]:
    """Return runs of rows that are small enough for temporary copies."""
    return [slice(start, start + size) for start in range(0, count, size)]


def moments(
    values: Floats, real: NDArray[np.bool_], transform: Callable[[Floats], Floats] = np.asarray
) -> tuple[Floats, Floats]:
    """Return each column's mean and standard deviation over the `real` rows."""
    sums, squares = np.zeros((2, values.shape[1]))
    for rows in blocks(len(values), 32):  # which stay in the cache, and whose sums are exact enough
        some = transform(values[rows][real[rows]])
        sums += some.sum(axis=0)
        squares += np.einsum("rt,rt->t", some, some)
    mean = sums / max(real.sum(), 1)
    spread = np.sqrt((squares / max(real.sum(), 1) - mean**2).clip(0, None))
    # A template that hardly varied in training must not take over the profile of a new recording.
    return mean.astype(np.float32), spread.clip(max(0.05 * np.median(spread), 1e-3), None).astype(np.float32)


def stretch(scores: Floats) -> Floats:
    """Apply Fisher's z-transformation in place, which makes the scatter of correlations about even."""
    return np.arctanh(scores.clip(0.05, 0.995, out=scores), out=scores)


def _standardise(values: Floats, mean: Floats, scale: Floats) -> Floats:
    values -= mean
    values /= scale
    return values.clip(-_MAX_Z, _MAX_Z, out=values)


def _sharpen(z_scores: Floats, sharpness: float) -> Floats:
    z_scores *= np.float32(sharpness)
    return np.exp(z_scores, out=z_scores)
