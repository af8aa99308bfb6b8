"""The kernels that wait on memory, split over threads when a batch is large enough to gain.

Each row is handled by one thread from start to finish, so the thread count changes no bit.
"""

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
_STREAMED_BYTES = 8 << 20  # a larger result would only push the rows out of the processor's caches


def find(workers: Workers, arena: Arena, ids: Ints) -> tuple[Ints, int]:
    """Each id's slot or -1, and how many are missing."""
    if len(ids) <= _PART_IDS:  # the way through `split` would slow a small call noticeably
        return arena.find(ids)
    slots = np.empty(len(ids), np.int64)

    def part(start: int, stop: int) -> int:
        return arena.find(ids[start:stop], slots[start:stop])[1]

    return slots, sum(workers.split(part, len(ids), _PART_IDS))


def mark_used(
    workers: Workers, arena: Arena, slots: Ints, sightings: Ints, moment: kernels.Moment
) -> None:
    if len(slots) <= _PART_IDS:
        kernels.mark_used(arena.words, arena.dirty, slots, sightings, moment)
        return

    def part(start: int, stop: int) -> None:
        some = slice(start, stop)
        kernels.mark_used(arena.words, arena.dirty, slots[some], sightings[some], moment)

    workers.split(part, len(slots), _PART_IDS)


def room_for_vectors(ids: Ints, bags: Pooling | None, dim: int, dtype: np.dtype[Any]) -> Floats:
    """The result of a lookup, not filled yet. A large one starts on a line of memory."""
    count = len(ids if bags is None else bags.divisors)
    if bags is not None or not _is_streamed(count, dim * dtype.itemsize):
        return np.empty((count, dim), dtype)
    memory = np.empty(count * dim * dtype.itemsize + LINE_BYTES, np.uint8)
    return np.ndarray((count, dim), dtype, memory, -memory.ctypes.data % LINE_BYTES)


def gather(workers: Workers, cells: Floats, slots: Ints, batch: Batch, vectors: Floats) -> None:
    """Fill `vectors`, which came from `room_for_vectors`, with the vector of each id."""
    row_bytes = vectors.shape[1] * vectors.itemsize
    streamed = _is_streamed(len(vectors), row_bytes)

    def part(start: int, stop: int) -> None:
        kernels.gather(cells, slots, batch.groups[start:stop], vectors[start:stop], streamed)

    workers.split(part, len(vectors), part_size(row_bytes))


def pool(
    workers: Workers, cells: Floats, slots: Ints, batch: Batch, bags: Pooling, pooled: Floats
) -> None:
    def part(start: int, stop: int) -> None:
        kernels.pool(cells, slots, batch.groups, bags, pooled, start, stop)

    entries_per_bag = 1 + len(batch.ids) // max(1, len(pooled))
    workers.split(part, len(pooled), part_size(entries_per_bag * pooled.shape[1] * pooled.itemsize))


def sum_groups(workers: Workers, grads: Gradients, places: Ints) -> tuple[Floats, bool]:
    """The gradient of each distinct id, at its place, and whether all of them are finite."""
    sums = np.empty((len(places), grads.values.shape[1]), grads.values.dtype)

    def part(start: int, stop: int) -> bool:
        return kernels.sum_groups(grads, places, sums, start, stop)

    return sums, all(workers.split(part, len(sums), part_size(sums.shape[1] * sums.itemsize)))


def part_size(row_bytes: int) -> int:
    return max(1, _PART_BYTES // max(row_bytes, 64))


def _is_streamed(count: int, row_bytes: int) -> bool:
    return count * row_bytes >= _STREAMED_BYTES and row_bytes % LINE_BYTES == 0
