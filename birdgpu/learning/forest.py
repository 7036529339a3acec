"""Regression trees as plain arrays, so that predictions need no scikit-learn and files need no pickle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birdgpu.learning.examples import Indices

LEAF = -1
_MAX_WALKS = 1 << 20  # recordings × trees that are followed at once


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees laid end to end, each depth first, so that the node after a split is its left child."""

    sizes: NDArray[np.int32]  # nodes in each tree
    feature: NDArray[np.int32]  # the column that a node tests, or LEAF
    threshold: NDArray[np.float32]  # at or under it, go left
    jump: NDArray[np.int32]  # how many nodes further on the right child lies
    value: NDArray[np.float32]  # the mean target under the node

    @property
    def features(self) -> NDArray[np.int32]:
        """The columns that some split tests."""
        return np.unique(self.feature[self.feature != LEAF])

    def renumbered(self, columns: Indices) -> "Forest":
        """Return this forest for a matrix in which its column j is `columns[j]`."""
        return replace(self, feature=np.append(columns, LEAF)[self.feature].astype(np.int32))

    def predict(self, values: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the mean over the trees for each row of `values`."""
        means = np.empty(len(values))
        step = max(_MAX_WALKS // len(self.sizes), 1)
        for start in range(0, len(values), step):
            some = values[start : start + step]
            ends = np.tile(self._roots(), len(some))
            for walks, _, children in self._descend(some):
                ends[walks] = children
            means[start : start + step] = self.value[ends].reshape(len(some), -1).mean(axis=1, dtype=float)
        return means

    def contributions(self, row: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return how far each column's splits moved this row's prediction from the mean target."""
        total = np.zeros(len(row))
        for _, nodes, children in self._descend(row[None]):
            np.add.at(total, self.feature[nodes], self.value[children] - self.value[nodes])
        return total / len(self.sizes)

    def _roots(self) -> Indices:
        return np.cumsum(self.sizes, dtype=np.intp) - self.sizes

    def _descend(self, values: NDArray[np.float32]) -> Iterator[tuple[Indices, Indices, Indices]]:
        """Yield, level by level, the walks (row × trees + tree) that continue, their nodes and next nodes."""
        nodes = np.tile(self._roots(), len(values))
        walks = np.arange(len(nodes))
        rows = walks // len(self.sizes)
        while len(splits := np.flatnonzero((features := self.feature.take(nodes)) != LEAF)):
            if len(splits) < len(nodes):
                walks, rows, nodes, features = walks[splits], rows[splits], nodes[splits], features[splits]
            right = values[rows, features] > self.threshold.take(nodes)
            children = nodes + 1 + right * (self.jump.take(nodes) - 1)
            yield walks, nodes, children
            nodes = children


def join_forests(forests: Sequence[Forest]) -> Forest:
    """Return one forest with all these trees. If each has as many, it predicts the mean of the forests."""
    return Forest(**{name: np.concatenate([vars(f)[name] for f in forests]) for name in vars(forests[0])})


def constant_forest(value: float, trees: int) -> Forest:
    ones = np.ones(trees, np.int32)
    return Forest(ones, LEAF * ones, np.zeros(trees, np.float32), 0 * ones, np.full(trees, value, np.float32))


def grow_forest(
    values: NDArray[np.float32],
    targets: NDArray[np.float32],
    *,
    trees: int,
    max_features: int,
    min_samples_split: int,
    seed: int,
    weights: NDArray[np.float64] | None = None,
) -> tuple[Forest, NDArray[np.float64]]:
    """Grow the trees of an `ExtraTreesRegressor`. Return them, and the importance of each column.

    They are grown one by one, from the seeds that it would draw, since on a few hundred recordings its
    checks and copies take longer than the growing.
    """
    if not values.size or targets.min() == targets.max():
        mean = float(np.average(targets, weights=weights)) if len(targets) else 0.0
        return constant_forest(mean, trees), np.zeros(values.shape[1])
    from sklearn import config_context
    from sklearn.tree import ExtraTreeRegressor

    values, wanted, grown = np.asarray(values, np.float32), targets.astype(np.float64), []
    grid = {"max_features": min(max_features, values.shape[1]), "min_samples_split": min_samples_split}
    seeds, random = np.random.RandomState(seed), np.random.RandomState()
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for _ in range(trees):
            random.seed(seeds.randint(np.iinfo(np.int32).max))
            tree = ExtraTreeRegressor(random_state=random, **grid)
            grown.append(tree.fit(values, wanted, sample_weight=weights, check_input=False).tree_)
    importances = np.mean([tree.compute_feature_importances() for tree in grown], axis=0)
    return _from_trees(grown), importances


def _from_trees(trees: Sequence[Any]) -> Forest:
    feature, exact, left, right, value = (
        np.concatenate([getattr(tree, name).ravel() for tree in trees])
        for name in ("feature", "threshold", "children_left", "children_right", "value")
    )
    places = np.concatenate([np.arange(tree.node_count) for tree in trees])
    splits = left >= 0
    if (left != places + 1)[splits].any():
        raise RuntimeError("this scikit-learn does not lay out its trees depth first")
    # Rounded down, a threshold divides float32 values exactly as it did in float64.
    threshold = exact.astype(np.float32)
    threshold = np.where(threshold > exact, np.nextafter(threshold, np.float32(-np.inf)), threshold)
    return Forest(
        sizes=np.array([tree.node_count for tree in trees], np.int32),
        feature=np.where(splits, feature, LEAF).astype(np.int32),
        threshold=threshold,
        jump=np.where(splits, right - places, 0).astype(np.int32),
        value=value.astype(np.float32),
    )
