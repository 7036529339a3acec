"""Fitting the ridges: weighing the views, and dropping the views and templates that cost more than they give.

A view or template pays for itself if its share of the weights is large enough for its share of the matching.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.arrays import first_of_each
from birdgpu.learning.combining import least_squares
from birdgpu.learning.examples import DOMINANT, Examples, Indices
from birdgpu.learning.kernel_ridge import KernelRidge, fit_kernel_ridge, score_normalizer
from birdgpu.learning.ridge import Floats, Ridge, blocks, fit_ridge
from birdgpu.templates.bank import Bank, PackedPixels
from birdgpu.templates.origins import link, mask_own_matches

MEMBERS = "ridge", "ridge, sharp"
"""The first, a kernel ridge, also uses faint and overlapping calls, and the place. The second, a linear one,
uses only the closest matches, and does better on one loud singer from a new place."""
SHARPNESS = 1.2
MIN_TEMPLATES = 4000  # matching fewer costs less than decoding, so none of them is dropped
MIN_RETURN = 0.8  # the share of the weights that each share of the cost must bring
STEADY_SHARE = 1 / 4  # of each species' templates

_TINY = np.finfo(np.float32).tiny
_WEIGHING_ROWS = 1500  # enough to weigh a few views
_PRIOR_ROWS = 15  # the prior of equal weights counts as much as so many rows
_PROBE_SHARPNESS = 0.8  # of one linear ridge that stands in for both members


def steadiness(pixels: PackedPixels) -> NDArray[np.float64]:
    """Return the share of each template's variance that lies between its rows, and so is constant in time.

    >>> hum, click, dot = np.array([[[1, 1], [3, 3]], [[1, 3], [1, 3]], [[0, 0], [0, 4]]])
    >>> steadiness(PackedPixels.pack([hum, click, dot])).round(2)
    array([1.  , 0.  , 0.33])
    """
    shares = np.empty(len(pixels))
    for shape in np.unique(pixels.shapes, axis=0):
        alike = np.flatnonzero((pixels.shapes == shape).all(axis=1))
        for some in (alike[block] for block in blocks(len(alike))):
            stack = np.stack([pixels[j] for j in some.tolist()])
            shares[some] = stack.mean(axis=2).var(axis=1) / stack.var(axis=(1, 2)).clip(_TINY, None)
    return shares


def number_views(bank: Bank) -> Indices:
    """Number each template's view. The steadiest templates of each species count as one more.

    They mostly describe the noise of a place. That helps if a species was recorded in the same places each
    time, and otherwise lets any background with many colours of noise pass for a bird.
    """
    views, order = link(bank.views), np.argsort(-steadiness(bank.pixels), kind="stable")
    species = link([(names,) for names in bank.species])[order]
    counts = (STEADY_SHARE * np.bincount(species)).astype(np.intp)
    views[order[first_of_each(species, counts[species])]] = views.max() + 1
    return np.unique(views, return_inverse=True)[1]


def matching_costs(bank: Bank) -> NDArray[np.float64]:
    """Return each template's relative cost: a sum over its rows and an FFT, for every shift and column."""
    views = {name: bank.settings.view(name) for name in set(bank.views)}
    # Under three shifts, the engines wait on memory.
    places = {name: max(2 * view.max_shift + 1, 3) / view.column_frames for name, view in views.items()}
    return np.array([places[name] for name in bank.views]) * (bank.pixels.shapes[:, 0] + 20.0)


@dataclass(frozen=True, eq=False)
class RidgeData:
    """What the ridges learn from. `read` takes rows of the examples, and positions in the bank."""

    examples: Examples
    folds: Indices
    read: Callable[[Indices, Indices], Floats]
    owners: Indices  # for each template, like the next two: the group that it came from, or -1
    views: Indices
    costs: NDArray[np.float64]
    max_landmarks: int

    @classmethod
    def of(
        cls,
        examples: Examples,
        folds: Indices,
        bank: Bank,
        read: Callable[[Indices, Indices], Floats],
        max_landmarks: int,
    ) -> "RidgeData":
        views = number_views(bank)
        return cls(examples, folds, read, examples.owners(bank), views, matching_costs(bank), max_landmarks)

    def fit(
        self,
        rows: Indices,
        wanted: NDArray[np.bool_],
        view_weights: NDArray[np.float64],
        *,
        probe: bool = False,
    ) -> list[Ridge | KernelRidge]:
        """Fit the `MEMBERS`, or one `probe`, on the `wanted` templates. Columns are positions in the bank."""
        columns = np.flatnonzero(wanted)
        columns, examples = columns[np.argsort(self.views[columns], kind="stable")], self.examples
        mask_own_matches(scores := self.read(rows, columns), examples.groups[rows], self.owners[columns])
        targets, real, views = examples.targets[rows], examples.real[rows], self.views[columns]
        ridges: list[Ridge | KernelRidge] = []
        if not probe:
            normalizer = score_normalizer(scores, real, view_weights[views] / np.bincount(views)[views])
            ridges.append(fit_kernel_ridge(MEMBERS[0], scores, targets, self.max_landmarks, normalizer))
        linear = fit_ridge(
            MEMBERS[1],
            scores,
            targets,
            self.max_landmarks,
            real=real,
            views=views,
            view_weights=view_weights,
            sharpness=_PROBE_SHARPNESS if probe else SHARPNESS,
        )
        return [ridge.renumbered(columns) for ridge in (*ridges, linear)]

    def predict_held_out(
        self,
        train: Indices,
        held: Indices,
        wanted: NDArray[np.bool_],
        view_weights: NDArray[np.float64],
        *,
        probe: bool = False,
    ) -> NDArray[np.float64]:
        """Return members × held × species, from ridges that have none of the held-out rows' templates."""
        wanted = wanted & ~np.isin(self.owners, self.examples.groups[held])
        if not (wanted.any() and len(train)):
            return np.zeros((1 if probe else len(MEMBERS), len(held), self.examples.targets.shape[1]))
        ridges = self.fit(train, wanted, view_weights, probe=probe)
        scores = self.read(held, ridges[0].columns.astype(np.intp))
        columns = np.arange(scores.shape[1], dtype=np.int32)
        return np.concatenate([replace(ridge, columns=columns).predict(scores) for ridge in ridges])


def weigh_views(data: RidgeData) -> NDArray[np.float64]:
    """Return each view's weight, by stacking ridges on single views. It is 0 for a view that is dropped."""
    count = data.views.max() + 1
    if count == 1:
        return np.ones(1)
    rows = _sample_rows(data.examples)
    folds, targets = data.folds[rows], data.examples.targets[rows]
    known = np.isin(data.owners, [-1, *data.examples.groups[rows]])
    predictions = np.zeros((count, *targets.shape))
    for view in range(count):
        for held in (folds == fold for fold in np.unique(folds)):
            wanted = known & (data.views == view)
            [predictions[view, held]] = data.predict_held_out(
                rows[~held], rows[held], wanted, np.ones(count), probe=True
            )
    real, means = data.examples.real[rows], targets.mean(axis=0)
    values, wanted = (predictions[:, real] - means).reshape(count, -1), (targets[real] - means).ravel()
    weights = least_squares(values @ values.T, values @ wanted, _PRIOR_ROWS / real.sum())
    kept = _paying(weights, np.bincount(data.views, data.costs), np.bincount(data.views))
    return weights * kept / weights[kept].sum()


def useful_templates(data: RidgeData, view_weights: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the templates to keep, by their squared weights in a ridge on all views that are kept."""
    kept = view_weights[data.views] > 0
    if kept.sum() > MIN_TEMPLATES:
        [ridge] = data.fit(np.arange(len(data.examples)), kept, view_weights, probe=True)
        assert isinstance(ridge, Ridge)
        counts = (data.examples.targets == DOMINANT).sum(axis=0).clip(1, None)
        uses = np.square(ridge.weights) @ (1 / counts)  # every species counts alike
        kept[ridge.columns] = _paying(uses, data.costs[ridge.columns], np.ones(len(uses)))
    return kept


def _paying(
    uses: NDArray[np.floating], costs: NDArray[np.number], sizes: NDArray[np.number]
) -> NDArray[np.bool_]:
    """Mark the items that pay, and the best of the rest until they hold `MIN_TEMPLATES`."""
    returns = uses / max(uses.sum(), 1e-30) / (costs / costs.sum())
    order = np.argsort(-returns, kind="stable")
    kept = returns >= MIN_RETURN
    kept[order[np.cumsum(sizes[order]) - sizes[order] < MIN_TEMPLATES]] = True
    return kept


def _sample_rows(examples: Examples) -> Indices:
    """Return the noise, and of a large set whole species, so that each keeps enough rows to learn from."""
    random, dominant = np.random.default_rng(0), examples.targets == DOMINANT
    ranks = random.permutation(dominant.shape[1] + 1)
    turns = np.where(dominant.any(axis=1), ranks[dominant.argmax(axis=1)], ranks[-1]).astype(np.float64)
    for turn in np.unique(turns):  # a common species must leave room for others
        turns[random.permutation(np.flatnonzero(turns == turn))[_WEIGHING_ROWS // 10 :]] = np.inf
    turns[~examples.real] = -1
    return np.sort(np.argsort(turns, kind="stable")[:_WEIGHING_ROWS])
