"""Stable ids from text or integers: XXH64, so that programs in any language can make the same."""

from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.arrays import as_ids
from emberstore._base.intrinsics import load8, load32, load64
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bytes, Ints

_LISTS = list, tuple, np.ndarray

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)


def hash_ids(values: Any, salt: int | str = 0) -> "Ints | pa.LargeListArray":
    """Int64 ids, in the shape of `values`, that are the same in every process and release.

    `values` holds text, bytes or integers. Give each feature that shares a table its own `salt`,
    such as its name. An id is XXH64 of the UTF-8 bytes (of an integer's eight little-endian
    bytes), seeded with the salt; a text salt stands for its own id.

    Lists of different lengths, in Python, pandas or Arrow, give an Arrow array of lists of ids,
    which `Table.pool` takes as bags. Its `values` and `offsets` suit an `EmbeddingBag`.
    """
    seed = seed_of(salt)
    if (lists := _as_lists(values)) is not None:
        flat, lengths = lists
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        return pa.LargeListArray.from_arrays(offsets, hash_ids(flat, seed))
    if (text := text_of(values)) is not None:
        return hash_text(text[0], seed).reshape(text[1])
    numbers, shape = as_ids(values, "values")
    offsets = np.arange(0, 8 * len(numbers) + 1, 8)
    return _hashed(numbers.view(np.uint8), offsets, seed).reshape(shape)


def seed_of(salt: int | str) -> int:
    return int(hash_ids(salt).item()) if isinstance(salt, str) else checks.row_id("salt", salt)


def hash_text(array: pa.Array, seed: int) -> Ints:
    return _hashed(*buffers_of(array), seed)


def buffers_of(array: pa.Array) -> tuple[Bytes, Ints]:
    """The bytes of a large_binary array, and where each value starts and the last one ends."""
    array = array if len(array) else _NO_TEXT
    _, offsets, data = array.buffers()
    return (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset),
    )


def _hashed(data: Bytes, offsets: Ints, seed: int) -> Ints:
    ids = np.empty(len(offsets) - 1, np.int64)
    data.flags.writeable = offsets.flags.writeable = False  # This saves a second compilation.
    _hash_each(data, offsets, seed, ids)
    return ids


def _as_lists(values: Any) -> tuple[Any, Any] | None:
    """The flat values and the length of each list, if the values are not rectangular."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if not isinstance(values.type, pa.ListType | pa.LargeListType):
            return None
        lists = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        flat, lengths = lists.flatten(), lists.value_lengths().fill_null(0).to_numpy()
        return flat if len(flat) else [], lengths
    # A column of pandas, or an array of objects, holds lists even if their lengths happen to agree.
    is_column = getattr(values, "ndim", 0) == 1 and getattr(values, "dtype", None) == np.dtype(
        object
    )
    if not (is_column or isinstance(values, list | tuple)):
        return None
    first = next((item for item in values if item is not None), None)
    if not isinstance(first, _LISTS):
        return None
    items = [() if item is None else item for item in values]
    if not all(isinstance(item, _LISTS) and getattr(item, "ndim", 1) for item in items):
        return None
    lengths = [*map(len, items)]
    if not is_column and len(set(lengths)) == 1:
        return None
    flat = [value for item in items for value in item]
    if any(isinstance(value, _LISTS) for value in flat):
        raise ValueError("values may hold lists of different lengths, but no lists inside those")
    return flat, lengths


def text_of(values: Any, name: str = "values") -> tuple[pa.Array, tuple[int, ...]] | None:
    """The values as flat Arrow bytes and their shape, or None if they are not text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array, shape = values, (len(values),)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
    else:
        # A list stays objects, as NumPy's strings drop trailing NULs and turn numbers into text.
        flat = np.asarray(values, None if hasattr(values, "dtype") else object)
        if flat.dtype.kind not in "OSTU" or flat.size == 0:
            return None if flat.dtype.kind not in "OSTU" else (_NO_TEXT, flat.shape)
        items, shape = flat.ravel().tolist(), flat.shape
        if not any(isinstance(item, str | bytes) for item in items):
            return None
        try:
            array = pa.array(items, pa.large_binary())
        except (pa.ArrowException, UnicodeError) as error:
            raise TypeError(f"{name} must be all text or all integers: {error}") from None
    if not any(kind in str(array.type).split("<")[0] for kind in ("string", "binary")):
        return None
    if array.null_count:
        position = array.is_null().to_pylist().index(True)
        raise ValueError(f'{name}[{position}] is missing; fill it first, for example with ""')
    array = array.cast(pa.large_binary())
    if len(array) == 0:
        return _NO_TEXT, shape
    return (array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array), shape


_NO_TEXT = pa.Array.from_buffers(
    pa.large_binary(), 0, [None, pa.py_buffer(bytes(8)), pa.py_buffer(b"")]
)


@inline
def _rotate(x: Any, bits: int) -> Any:
    return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))


@inline
def _round(accumulator: Any, word: Any) -> Any:
    return _rotate(accumulator + word * _P2, 31) * _P1


@inline
def xxh64(at: Any, end: Any, seed: Any) -> Any:
    """The XXH64 hash of the bytes from one address up to another."""
    zero, length = np.uint64(0), np.uint64(end - at)
    h = seed + _P5
    if end - at >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while end - at >= 32:
            a, b = _round(a, load64(at)), _round(b, load64(at + 8))
            c, d = _round(c, load64(at + 16)), _round(d, load64(at + 24))
            at += 32
        h = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            h = (h ^ _round(zero, lane)) * _P1 + _P4
    h += length
    while end - at >= 8:
        h = _rotate(h ^ _round(zero, load64(at)), 27) * _P1 + _P4
        at += 8
    if end - at >= 4:
        h = _rotate(h ^ load32(at) * _P1, 23) * _P2 + _P3
        at += 4
    for i in range(at, end):
        h = _rotate(h ^ load8(i) * _P5, 11) * _P1
    h = (h ^ (h >> np.uint64(33))) * _P2
    h = (h ^ (h >> np.uint64(29))) * _P3
    return h ^ (h >> np.uint64(32))


@kernel
def _hash_each(data: Any, offsets: Ints, seed: int, ids: Ints) -> None:
    for i in range(len(ids)):
        at = np.int64(data.ctypes.data)
        ids[i] = np.int64(xxh64(at + offsets[i], at + offsets[i + 1], np.uint64(seed)))
