"""The few operations that NumPy, CuPy and PyTorch spell differently, so that the rest is written once."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A NumPy array, a CuPy array or a PyTorch tensor."""


def library_of(array: Any) -> Any:
    """Return torch or cupy for one of their arrays, and numpy for anything else."""
    if not isinstance(array, np.ndarray):
        # Whoever holds such an array has imported its library already.
        for name, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
            if isinstance(array, getattr(sys.modules.get(name), kind, ())):
                return sys.modules[name]
    return np


def is_tensor(array: Array) -> bool:
    return bool(library_of(array).__name__ == "torch")


def device_of(array: Array) -> AbstractContextManager[Any]:
    """Select the array's device. CuPy computes on the current one, wherever the array is."""
    return array.device if library_of(array).__name__ == "cupy" else nullcontext()


def beside(values: Any, array: Array) -> Array:
    """Return host values as an array of the same library, on the same device."""
    if is_tensor(array):
        return library_of(array).tensor(np.asarray(values)).to(array.device, non_blocking=True)
    return library_of(array).asarray(values)


def to_host(array: Array) -> Any:
    return array.cpu().numpy() if is_tensor(array) else array.get() if hasattr(array, "get") else array


def as_type(array: Array, name: str) -> Array:
    return array.to(getattr(library_of(array), name)) if is_tensor(array) else array.astype(name, copy=False)


def transposed(array: Array) -> Array:
    """Swap the last two axes, and lay the result out row by row."""
    swapped = array.swapaxes(-1, -2)
    return swapped.contiguous() if is_tensor(array) else library_of(array).ascontiguousarray(swapped)


def may_be_any(mask: Array) -> bool:
    """Return False only if nothing is set. A device is not asked, since that would wait for its queue."""
    return not isinstance(mask, np.ndarray) or bool(mask.any())


def quantile(array: Array, share: float, among: Array | None = None) -> Array:
    """Return, along the last axis, the element with that share of the others under it, rounding down.

    It is always one of the elements, since the libraries' own medians disagree on an even count. With a mask
    `among`, only those elements count, and the quantile of none is 0.
    """
    xp = library_of(array)
    if among is None or not may_be_any(~among):
        place = int(share * (array.shape[-1] - 1))
        return (np.partition(array, place) if xp is np else _sorted(array))[..., place]
    counts = among.sum(-1)
    places = as_type(share * as_type(counts - 1, "float64").clip(0, None), "int64")[..., None]
    take = xp.take_along_dim if is_tensor(array) else xp.take_along_axis
    return xp.where(counts > 0, take(_sorted(xp.where(among, array, np.inf)), places, -1)[..., 0], 0)


def median(array: Array, among: Array | None = None) -> Array:
    return quantile(array, 0.5, among)


def maxima_by_group(values: Array, groups: Array) -> Array:
    """Return, for each row of `values` (none negative), the maximum of group g in column g, or 0."""
    xp = library_of(values)
    maxima = xp.zeros_like(values)
    if is_tensor(values):
        return maxima.scatter_reduce_(1, groups, values, "amax")
    xp.maximum.at(maxima, (xp.arange(len(values))[:, None], groups), values)
    return maxima


def as_bytes(scores: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Return scores in steps of 1/255. Those under 0 count for nothing."""
    levels = scores.clip(0, 1).astype(np.result_type(scores, np.float32), copy=False)
    levels *= 255
    levels += 0.5
    return levels.astype(np.uint8)


def first_of_each(groups: NDArray[np.integer], count: int | NDArray[np.integer]) -> NDArray[np.bool_]:
    """Mark the first `count` members of each group. An array gives each member its group's count.

    >>> first_of_each(np.array([7, 3, 7, 7, 3]), 2)
    array([ True,  True,  True, False,  True])
    """
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), np.intp)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places < count


def _sorted(array: Array) -> Array:
    return array.sort().values if is_tensor(array) else library_of(array).sort(array)
