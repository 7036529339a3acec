"""From combined predictions to scores in [0, 1]: squashing, or calibration."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from birdgpu.learning.examples import DOMINANT

KNEE = 0.6

_RARITY = 0.5  # members shrink a rare species' predictions, which this power of its share undoes
_STRETCH = 3.0
_PRIOR = np.array([5.0, -4.0])  # gain and offset, where the data say little
_MAX_CELLS = 2_000_000


def squash(scores: ArrayLike) -> NDArray[np.float64]:
    """Clip negatives, and bend values above 0.6 with tanh so that they stay under 1 and keep their order.

    >>> squash([-0.1, 0.5, 1.0, 1.5]).round(3)
    array([0.   , 0.5  , 0.905, 0.991])
    """
    values = np.asarray(scores, np.float64).clip(0, None)
    return np.where(values > KNEE, KNEE + (1 - KNEE) * np.tanh((values - KNEE) / (1 - KNEE)), values)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A rising curve for each species: logistic(gain * asinh(stretch * prediction) + offset)."""

    stretch: NDArray[np.float64]
    gain: float
    offset: float

    def apply(self, predictions: NDArray[np.float64]) -> NDArray[np.float64]:
        return _logistic(self.gain * np.arcsinh(self.stretch * predictions) + self.offset)


def _logistic(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits))


def rarity_stretch(targets: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return a factor for each species that makes its predictions comparable with those of the others."""
    counts = (targets == DOMINANT).sum(axis=0).clip(1, None)
    return np.asarray(_STRETCH * (counts / counts.mean()) ** -_RARITY)


def calibrate(
    predictions: NDArray[np.float64], targets: NDArray[np.float32], tunable: NDArray[np.bool_]
) -> Calibration:
    """Fit the curve to out-of-fold predictions (recordings × species), so that it gives probabilities."""
    stretch = rarity_stretch(targets)
    rows = np.random.default_rng(0).permutation(len(targets))[: max(_MAX_CELLS // targets.shape[1], 1)]
    cells = np.ix_(rows, np.flatnonzero(tunable))
    values, wanted = np.arcsinh(stretch[tunable] * predictions[cells]).ravel(), targets[cells].ravel()

    def loss(curve: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits, away = curve[0] * values + curve[1], curve - _PRIOR
        misses = _logistic(logits) - wanted
        total = ((1 - wanted) * logits + np.logaddexp(0, -logits)).sum() + away @ away / 2
        return total, np.array([misses @ values, misses.sum()]) + away

    from scipy.optimize import minimize

    gain, offset = minimize(loss, _PRIOR, jac=True, bounds=[(0.1, None), (None, None)]).x
    return Calibration(stretch, float(gain), float(offset))
