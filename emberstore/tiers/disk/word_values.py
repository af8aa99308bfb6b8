"""The bytes of words in a table's files.

An imported word follows its id. A learned word follows a record's header, whose `count` is the
word's size, and is padded to a multiple of 8 bytes. So the write buffers, the search and the time
index take it for a record.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from emberstore._base.hashing import buffers_of
from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import HEADER, Bytes, Ints, as_matrix, select
from emberstore.cache import simd
from emberstore.cache.index import Words
from emberstore.format.words import MAX_WORD_BYTES, WordBatch

_ID_BYTES = 8


def decode_imported(addresses: Ints, sizes: Ints) -> WordBatch | None:
    """None if a value is of the wrong size."""
    if (sizes < _ID_BYTES).any():
        return None
    ids = _heads(addresses, _ID_BYTES).view(np.int64)
    return WordBatch.of(ids, _strings(addresses + _ID_BYTES, sizes - _ID_BYTES))


def decode_learned(addresses: Ints, sizes: Ints) -> WordBatch | None:
    """None if a value is of the wrong size."""
    if (sizes < HEADER.itemsize).any():
        return None
    headers = _heads(addresses, HEADER.itemsize).view(HEADER)
    lengths = headers["count"]
    if ((lengths < 0) | (lengths > MAX_WORD_BYTES) | (_value_bytes(lengths) != sizes)).any():
        return None
    return WordBatch(headers, _strings(addresses + HEADER.itemsize, lengths))


def encode_learned(batch: WordBatch) -> tuple[Bytes, Ints, Ints]:
    """A block of values, and their starts and sizes in it."""
    text, offsets = buffers_of(batch.words)
    headers, lengths = select(batch.headers, np.arange(batch.size)), np.diff(offsets)
    headers["count"], sizes = lengths, _value_bytes(lengths)
    data, starts = np.zeros(sizes.sum(), np.uint8), sizes.cumsum() - sizes
    data.view(np.int64)[starts[:, None] // 8 + np.arange(HEADER.itemsize // 8)] = as_matrix(
        headers, "int64"
    )
    _copy_each(text.ctypes.data + offsets[:-1], lengths, data, starts + HEADER.itemsize)
    return data, starts, sizes


def learned_by_size(batch: WordBatch) -> Iterator[tuple[Ints, Words]]:
    """Ids and their values, in groups whose values are of one size."""
    data, starts, sizes = encode_learned(batch)
    ids, order = batch.ids, sizes.argsort()
    for group in np.split(order, 1 + np.flatnonzero(np.diff(sizes[order]))) if batch.size else ():
        values = _heads(data.ctypes.data + starts[group], int(sizes[group[0]]))
        yield ids[group], values.view(np.int64).reshape(len(group), -1)


def _value_bytes(lengths: Ints) -> Ints:
    return HEADER.itemsize + (lengths + 7 & -8)


def _heads(addresses: Ints, size_bytes: int) -> Bytes:
    """So many bytes from each address, one after the other."""
    out, starts = np.empty(len(addresses) * size_bytes, np.uint8), np.arange(len(addresses))
    _copy_each(addresses.copy(), np.full(len(starts), size_bytes), out, starts * size_bytes)
    return out


def _strings(addresses: Ints, sizes: Ints) -> pa.Array:
    offsets = np.append(0, sizes.cumsum())
    data = np.empty(offsets[-1], np.uint8)
    _copy_each(addresses, np.ascontiguousarray(sizes), data, offsets[:-1])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers)


@kernel
def _copy_each(addresses: Ints, sizes: Ints, out: Bytes, starts: Ints) -> None:
    for i in range(len(addresses)):
        if sizes[i]:  # An empty last word starts past the end.
            simd.copy(address(out, starts[i]), addresses[i], sizes[i], out)
