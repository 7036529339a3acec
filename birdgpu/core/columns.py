"""The table codec of every HDF5 file: one plain dataset per column, compressed and with a checksum.

Text is UTF-8. The bytes of a file name that is not UTF-8 are stored as they are, so it reads back unchanged.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import h5py
import numpy as np

_CHUNK_ROWS = 4096
_CHUNK_BYTES = 1 << 20


def write_columns(group: h5py.Group, columns: Mapping[str, Any]) -> None:
    """Write each value as a dataset: an array, a list or tuple of text, or a single number or word."""
    for name, values in columns.items():
        if isinstance(values, list | tuple):
            values = _encoded(values)
        if not (isinstance(values, np.ndarray) and values.ndim and values.size):
            group[name] = values
            continue
        rows = min(len(values), _CHUNK_ROWS, max(_CHUNK_BYTES // values[:1].nbytes, 1))
        is_text = values.dtype.kind == "S"
        dataset = group.create_dataset(
            name,
            data=values,
            chunks=(rows, *values.shape[1:]),
            compression=1,
            shuffle=not is_text,
            fletcher32=True,
        )
        if not is_text:
            # HDF5's checksum covers a chunk's bytes, but not the header that gives their type.
            add_checksum(dataset, [values])


def add_checksum(dataset: h5py.Dataset, blocks: Iterable[np.ndarray]) -> None:
    """Give a dataset the checksum that `read_column` verifies. It holds these blocks, end to end."""
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(
            np.ascontiguousarray(block, dataset.dtype).ravel().view(np.uint8).data, checksum
        )
    dataset.attrs["crc32"] = checksum


def read_column(group: h5py.Group, name: str, shape: tuple[int, ...] | None = None) -> Any:
    """Return an array, a tuple of text, or a single value. Damage raises one of `hdf5.DAMAGE`."""
    dataset = group[name]
    if shape not in (None, dataset.shape):
        raise ValueError(f"{name} has shape {dataset.shape}, where {shape} is needed")
    if h5py.check_string_dtype(dataset.dtype):
        return _decoded(dataset) if dataset.ndim else dataset.asstr(errors="surrogateescape")[()]
    values = dataset[()]
    if not dataset.ndim:
        return values.item()
    if "crc32" in dataset.attrs and dataset.attrs["crc32"] != zlib.crc32(values):
        raise ValueError(f"{name} fails its checksum")
    return values


def read_columns(group: h5py.Group) -> dict[str, Any]:
    """Return every dataset that is directly in `group`."""
    # An unfinished loop over `group.items()` holds h5py's lock for as long as anything keeps its traceback.
    return {name: read_column(group, name) for name in group if isinstance(group.get(name), h5py.Dataset)}


def _encoded(texts: Sequence[str]) -> np.ndarray:
    # Strings of one length, since HDF5 neither compresses nor checksums the other kind.
    encode = cache(lambda text: text.encode(errors="surrogateescape"))
    encoded = [encode(text) for text in texts]
    return np.array(encoded, h5py.string_dtype("utf-8", max(map(len, encoded), default=0) or 1))


def _decoded(dataset: h5py.Dataset) -> tuple[str, ...]:
    # Equal entries share one object, so a long path costs its length once.
    decode = cache(lambda encoded: encoded.decode(errors="surrogateescape"))
    return tuple(
        decode(encoded)
        for start in range(0, len(dataset), _CHUNK_ROWS)
        for encoded in dataset[start : start + _CHUNK_ROWS].tolist()
    )
