"""The images that templates are cut from and matched against. Written once for NumPy and PyTorch."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from birdgpu.core.arrays import Array, as_type, beside, is_tensor, library_of, may_be_any, transposed
from birdgpu.core.files import StrPath
from birdgpu.core.resources import Device, device_name
from birdgpu.spectrogram.levels import Spectrogram, measure_batch, recorded_bins, spectrogram_of
from birdgpu.spectrogram.pieces import Piece, PieceStream, whole_piece
from birdgpu.spectrogram.settings import PRESETS, Settings, View, check_views
from birdgpu.spectrogram.stft import Strip, frames_in, strip_magnitudes
from birdgpu.spectrogram.waveform import Pair

_QUIETEST = 1e-5  # of the ceiling: under this lies the FFT's rounding, which a square root would magnify
_LIMIT = 10.0  # times the ceiling, where the floor of the score reaches the background
_TINY = 1e-30  # a silent piece has the ceiling 0
_BLOCK_COLUMNS = 8  # at least the width of the blur
_BLOCK_ROWS = 16


def images_of(
    piece: Piece, settings: Settings, views: Sequence[str], device: str | None = None
) -> dict[str, Array]:
    """Return the piece's float32 image (rows × columns) in each view.

    With a PyTorch `device`, such as "cuda:1", all the work is done there and the images are tensors.
    """
    check_views(views)
    return views_of(spectrogram_of(piece, settings, device), views, settings)


def stacked_images(
    strip: Strip, pieces: Sequence[Piece], settings: Settings, views: Sequence[str], device: str
) -> dict[str, tuple[Array, NDArray[np.int64]]]:
    """Return each view of a batch as one tensor (pieces × rows × columns), with each piece's own width."""
    frames = frames_in(strip.shapes[:, 1], settings)
    recorded = [recorded_bins(piece, settings) for piece in pieces]
    batch = measure_batch(strip_magnitudes(strip, settings, device), frames, recorded)
    return {
        name: (stack, -(-frames // settings.view(name).column_frames))
        for name, stack in views_of(batch, views, settings).items()
    }


def image_of_signal(
    signal: ArrayLike,
    rate: float,
    settings: Settings = PRESETS["default"],
    view: str = "linear",
    *,
    device: Device = None,
) -> Array:
    """Return one image (rows × columns) of a signal of n samples, or channels × n, at `rate` Hz.

    >>> image_of_signal([math.sin(n) for n in range(44_100)], 44_100).shape
    (114, 43)
    """
    return images_of(whole_piece(signal, rate, settings), settings, [view], device_name(device))[view]


def image_of_file(
    path: StrPath | Pair,
    settings: Settings = PRESETS["default"],
    view: str = "linear",
    *,
    device: Device = None,
) -> Array:
    """Return one image (rows × columns) of a whole recording: the images of its pieces, side by side."""
    # Pieces meet in the middle of their overlap, where the blur of neither has reached an edge.
    half, geometry = settings.max_template_columns // 2, settings.view(view)
    parts: list[Array] = []
    width = 0
    for piece in PieceStream(path, settings):
        image = images_of(piece, settings, [view], device_name(device))[view]
        first = round(geometry.from_plain(piece.first_column))
        end = None if piece.last else round(geometry.from_plain(piece.owned_columns + half))
        parts.append(image[:, width - first : end])
        width += parts[-1].shape[1]
    return library_of(parts[0]).hstack(parts)


def views_of(spectrogram: Spectrogram, views: Sequence[str], settings: Settings) -> dict[str, Array]:
    """Return the images of one piece or of a batch, by view."""
    images: dict[str, Array] = {}
    geometries = {name: settings.view(name) for name in views}
    for kind, plain in {(view.kind, view.blur is None) for view in geometries.values()}:
        pixels = _full_size(spectrogram, kind, settings, plain=plain)
        narrowed: dict[int, Array] = {}  # shared by the views with as many frames per column
        for name, view in geometries.items():
            if (view.kind, view.blur is None) != (kind, plain):
                continue
            if view.blur is None:
                images[name] = shrink(pixels, settings)
                continue
            if view.column_frames not in narrowed:
                narrowed[view.column_frames] = _shrink_columns(pixels, view.column_frames, view.blur)
            images[name] = _shrink_bands(narrowed[view.column_frames], view)
    return {name: images[name] for name in views}


def view_of(spectrogram: Spectrogram, view: str, settings: Settings) -> Array:
    return views_of(spectrogram, [view], settings)[view]


def _full_size(spectrogram: Spectrogram, kind: str, settings: Settings, *, plain: bool) -> Array:
    """A thump must not raise the floor of the score. The `plain` views cap it, and the others turn it down.

    A cap also flattens a near call among many faint sounds, whereas a limiter keeps its shape.
    """
    ceiling = spectrogram.ceiling
    if not isinstance(ceiling, float):
        ceiling = as_type(ceiling, "float32")[:, None, None]
    low, high = (0.0 if kind == "linear" else _QUIETEST) * ceiling, ceiling if plain else None
    pixels = spectrogram.magnitude.clip(low, high) if plain or kind == "denoised" else spectrogram.magnitude
    if kind == "denoised":
        pixels **= 0.5
        pixels -= spectrogram.background[..., None].clip(low, high) ** 0.5
    if plain:
        return pixels
    peaks, limit = spectrogram.peaks[..., None, :], _LIMIT * ceiling + _TINY
    if not may_be_any(peaks > limit):
        return pixels
    gains = _limiter_gains(peaks / limit, max(settings.max_template_columns * settings.downsample // 5, 1))
    return pixels * (gains if kind == "linear" else gains**0.5)


def _limiter_gains(peaks: Array, block: int) -> Array:
    """Return a gain per frame that keeps `peaks` under 1, and holds for a `block` on each side of one."""
    xp, frames = library_of(peaks), peaks.shape[-1]
    places = beside(np.arange(-2 * block, (frames // block + 3) * block).clip(0, frames - 1), peaks)
    levels = xp.log(xp.amax(peaks[..., places].reshape(*peaks.shape[:-1], -1, block), -1).clip(1, None))
    edges = xp.maximum(levels[..., :-1], levels[..., 1:])
    edges = xp.maximum(edges[..., :-2], edges[..., 2:])  # each is the highest of the four blocks around it
    ramp = beside(np.arange(block, dtype=np.float32) / block, peaks)
    between = edges[..., :-1, None] * (1 - ramp) + edges[..., 1:, None] * ramp
    return xp.exp(-between.reshape(*peaks.shape[:-1], -1)[..., :frames])


def shrink(pixels: Array, settings: Settings) -> Array:
    """Blur with a Gaussian that repeats the edges, and keep every nth row and column from the first."""
    step, sigma = settings.downsample, settings.blur_sigma
    return transposed(_shrink_rows(transposed(_shrink_rows(pixels, step, sigma)), step, sigma))


def _weights(values: NDArray[np.float32], pixels: Array) -> Array:
    # PyTorch may round a float32 product's inputs to TF32 or less.
    return beside(values, pixels).double() if is_tensor(pixels) else values


def _shrink_bands(pixels: Array, view: View) -> Array:
    rows = [_weights(weights, pixels) @ pixels[..., bins, :] for bins, weights in _band_blocks(view)]
    return as_type(library_of(pixels).concatenate(rows, axis=-2), "float32")


def _shrink_columns(pixels: Array, step: int, blur: float) -> Array:
    """Like `_shrink_rows` along time, but as matrix products on blocks of frames, which is much faster."""
    xp, frames, kernel = library_of(pixels), pixels.shape[-1], _block_kernel(step, blur)
    block = _BLOCK_COLUMNS * step
    radius = (len(kernel) - block) // 2
    edges = (pixels[..., :1], radius), (pixels[..., -1:], -frames % block + block - radius)
    left, right = (xp.broadcast_to(edge, (*pixels.shape[:-1], count)) for edge, count in edges)
    blocks = xp.concatenate([left, pixels, right], axis=-1).reshape(-1, block)
    blocks, weights = blocks.double() if is_tensor(blocks) else blocks, _weights(kernel, blocks)
    columns = blocks @ weights[:block]
    columns[:-1] += blocks[1:, : 2 * radius] @ weights[block:]
    return columns.reshape(*pixels.shape[:-1], -1)[..., : -(-frames // step)]


@cache
def _block_kernel(step: int, blur: float) -> NDArray[np.float32]:
    """Return frames × columns of weights, for a block and the start of the next."""
    bell = _bell(blur * step)
    kernel = np.zeros((_BLOCK_COLUMNS * step + len(bell) - 1, _BLOCK_COLUMNS), np.float32)
    for column in range(_BLOCK_COLUMNS):
        kernel[column * step :][: len(bell), column] = bell
    return kernel


def _bell(sigma: float) -> list[float]:
    radius = round(4 * sigma)
    bell = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    total = sum(bell)
    return [value / total for value in bell]


@cache
def _band_blocks(view: View) -> list[tuple[slice, NDArray[np.float32]]]:
    """Return the weights of a few rows at a time, with only the bins that those rows reach."""
    blocks = []
    for weights in np.split(_bands(view), range(_BLOCK_ROWS, view.rows, _BLOCK_ROWS)):
        first, last = np.flatnonzero(weights.any(axis=0))[[0, -1]].tolist()
        blocks.append((slice(first, last + 1), weights[:, first : last + 1].copy()))
    return blocks


def _bands(view: View) -> NDArray[np.float32]:
    """Return rows × bins of Gaussian weights. No band is narrower than the blur of a single bin."""
    assert view.blur is not None
    settings = view.settings
    # Like every view, this one is cut off at 0 Hz, so its first edge is found from its second.
    edges = view.hz_at(np.arange(view.rows + 1)) / settings.bin_hz
    widths = np.diff(edges) if view.row_bins is None else np.full(view.rows, view.row_bins)
    distances = (np.array(settings.bins) - (edges[1:] - widths / 2)[:, None]) / widths.clip(1)[:, None]
    weights = np.where(abs(distances) <= 4 * view.blur, np.exp(-0.5 * (distances / view.blur) ** 2), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _shrink_rows(pixels: Array, step: int, sigma: float) -> Array:
    # Sums of slices compute only the rows that are kept. A GPU would round a convolution's inputs to TF32.
    weights, height = _bell(sigma), pixels.shape[-2]
    radius = len(weights) // 2
    edges = [pixels[..., :1, :]] * radius, [pixels[..., -1:, :]] * radius
    padded = library_of(pixels).concatenate([*edges[0], pixels, *edges[1]], axis=-2)
    taps = [padded[..., start : start + height : step, :] for start in range(len(weights))]
    total = taps[radius] * weights[radius]
    for index in range(radius):
        pair = taps[index] + taps[-1 - index]
        pair *= weights[index]
        total += pair
    return total
