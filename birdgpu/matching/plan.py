"""Overlap-save along time: which FFT length a template gets, and where an image's blocks start."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from birdgpu.matching.engine import Image, TemplateSet

MAX_TEMPLATE_WIDTH = 4096

# The widest template of each class, and its FFT length. A template's class depends on its width alone, so
# its scores do not depend on the rest of the bank.
_CLASSES = ((12, 64), (22, 128), (40, 128), (64, 256), *((2**n, 2 ** (n + 1)) for n in range(7, 13)))


@dataclass(frozen=True)
class WidthClass:
    """Templates that share the transforms of an image's blocks."""

    members: NDArray[np.intp]
    length: int  # columns per block
    hop: int  # positions per block
    narrowest: int


def width_classes(templates: TemplateSet) -> Iterator[WidthClass]:
    narrower = 0
    for widest, length in _CLASSES:
        members = np.flatnonzero((templates.widths > narrower) & (templates.widths <= widest))
        if len(members):
            yield WidthClass(members, length, length - widest + 1, int(templates.widths[members].min()))
        narrower = widest


def block_counts(image_widths: Sequence[int], group: WidthClass) -> NDArray[np.int64]:
    positions = np.maximum(np.asarray(image_widths, np.int64) - group.narrowest + 1, 0)
    return -(-positions // group.hop)


def cut_blocks(images: Sequence[Image], group: WidthClass) -> NDArray[np.int64]:
    """Return a row of (image, first column) for each block, in order. Constant images have none."""
    counts = block_counts([0 if image.constant else image.width for image in images], group)
    owners = np.repeat(np.arange(len(images)), counts)
    within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return np.column_stack([owners, within * group.hop]).astype(np.int64, copy=False)


def count_flops(templates: TemplateSet, max_shift: int, image_widths: Sequence[int], fmas: int = 4) -> float:
    """Count the row sums, inverse transforms and normalisation at every shift, with `fmas` per product."""
    total = 0.0
    for group in width_classes(templates):
        row_sums = fmas * group.length * templates.heights[group.members].sum(dtype=np.int64)
        rest = 2.5 * group.length * math.log2(group.length / 2) + 20 * group.hop
        total += block_counts(image_widths, group).sum() * (row_sums + rest * len(group.members))
    return total * (2 * max_shift + 1)
