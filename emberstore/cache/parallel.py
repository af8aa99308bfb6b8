"""The kernels that wait on memory, split over threads when a batch is large enough to gain.

Each row is handled by one thread from start to finish, so the thread count changes no bit.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emberstore._base.record import Floats, Ints
from emberstore._base.threads import Workers
from emberstore.cache import kernels
from emberstore.cache.arena import Arena
from emberstore.cache.batch import Batch, Gradients, Pooling
from emberstore.cache.simd import LINE_BYTES

_PART_BYTES = 1 << 20
_PART_IDS = 4096
_FEW_IDS = 16  # At any dim these make one part, and are not streamed.
_ALL = slice(None)


def find(workers: Workers, arena: Arena, ids: Ints) -> tuple[Ints, int]:
    """Each id's slot or -1, and how many are missing."""
    if len(ids) <= _PART_IDS:  # the way through `split` would slow a small call noticeably
        return arena.find(ids)
    slots = np.empty(len(ids), np.int64)

    def part(start: int, stop: int) -> int:
        return arena.find(ids[start:stop], slots[start:stop])[1]

    return slots, sum(workers.split(part, len(ids), _PART_IDS))


def for_slices(workers: Workers, work: Callable[[slice], None], slots: Ints) -> None:
    workers.split(lambda start, stop: work(slice(start, stop)), len(slots), _PART_IDS)


def room_for_vectors(ids: Ints, bags: Pooling | None, dim: int, dtype: np.dtype[Any]) -> Floats:
    """The result of a lookup, not filled yet. A large one starts on a line of memory."""
    count = len(ids if bags is None else bags.divisors)
    if count <= _FEW_IDS or bags is not None or not _is_streamed(count, dim * dtype.itemsize):
        return np.empty((count, dim), dtype)
    return on_a_line((count, dim), dtype)


def on_a_line(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Floats:
    """An empty array that starts on a line of memory."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE_BYTES)


def gather(
    workers: Workers,
    cells: Floats,
    slots: Ints,
    batch: Batch,
    bags: Pooling | None,
    vectors: Floats,
    note_use: Callable[[slice], None] | None = None,
) -> None:
    """Fill `vectors`, which came from `room_for_vectors`, with the vector of each id or each bag.

    A matrix of bytes in its place gets the vector of each distinct id, as it is stored.

    `note_use` is given each distinct id's position once, by the thread that is first to need its
    row and just before that. A pass of its own would wait for every row a second time.
    """
    if vectors.itemsize == 1:
        _gather_stored(workers, cells.view(np.uint8), slots, vectors, note_use)
        return
    if bags is None and len(vectors) <= _FEW_IDS:  # The way through `split` would cost more.
        if note_use:
            note_use(_ALL)
        kernels.gather(cells, slots, batch.groups, vectors, False)
        return
    groups, count, row_bytes = batch.groups, len(vectors), vectors.shape[1] * vectors.itemsize
    streamed = _is_streamed(count, row_bytes)
    size = part_size(row_bytes if bags is None else (1 + len(groups) // max(1, count)) * row_bytes)
    seen = [0, len(slots)]  # how many distinct ids come before each part
    if note_use and count > size:
        starts = np.arange(size, count, size)
        seen[1:1] = batch.distinct_before(starts if bags is None else bags.offsets[starts])

    def part(start: int, stop: int) -> None:
        if note_use:
            note_use(slice(*seen[start // size : start // size + 2]))
        if bags is None:
            kernels.gather(cells, slots, groups[start:stop], vectors[start:stop], streamed)
        else:
            kernels.pool(cells, slots, groups, bags, vectors, start, stop)

    workers.split(part, count, size)


def _gather_stored(
    workers: Workers, rows: Any, slots: Ints, stored: Any, note_use: Callable[[slice], None] | None
) -> None:
    def part(start: int, stop: int) -> None:
        if note_use:
            note_use(slice(start, stop))
        kernels.gather_stored(rows, slots[start:stop], stored[start:stop])

    workers.split(part, len(slots), min(_PART_IDS, part_size(stored.shape[1])))


def sum_groups(workers: Workers, grads: Gradients, places: Ints) -> tuple[Floats, bool]:
    """The gradient of each distinct id, at its place, and whether all of them are finite."""
    sums = np.empty((len(places), grads.values.shape[1]), grads.values.dtype)

    def part(start: int, stop: int) -> bool:
        return kernels.sum_groups(grads, places, sums, start, stop)

    return sums, all(workers.split(part, len(sums), part_size(sums.shape[1] * sums.itemsize)))


def part_size(row_bytes: int) -> int:
    return max(1, _PART_BYTES // max(row_bytes, 64))


def _is_streamed(count: int, row_bytes: int) -> bool:
    return count * row_bytes >= kernels.STREAMED_BYTES and row_bytes % LINE_BYTES == 0
