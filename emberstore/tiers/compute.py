"""The kernels that wait on memory, split over threads when a batch is large enough to gain.

Each row is handled by one thread from start to finish, so the thread count changes no bit.
"""

import numpy as np

from emberstore._base.record import Floats, Ints
from emberstore._base.threads import Workers
from emberstore.cache import bags as bag_kernels
from emberstore.cache import kernels
from emberstore.cache.arena import Arena
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.cache.simd import LINE_BYTES

_PART_BYTES = 1 << 20
_PART_IDS = 4096
_STREAMED_BYTES = 8 << 20  # a larger result would only push the rows out of the processor's caches


def find(workers: Workers, arena: Arena, ids: Ints) -> tuple[Ints, int]:
    """Each id's slot or -1, and how many are missing."""
    slots = np.empty(len(ids), np.int64)

    def part(start: int, stop: int) -> int:
        return arena.find(ids[start:stop], slots[start:stop])[1]

    return slots, sum(workers.split(part, len(ids), _PART_IDS))


def mark_used(
    workers: Workers, arena: Arena, slots: Ints, sightings: Ints, moment: kernels.Moment
) -> None:
    def part(start: int, stop: int) -> None:
        some = slice(start, stop)
        kernels.mark_used(arena.words, arena.dirty, slots[some], sightings[some], moment)

    workers.split(part, len(slots), _PART_IDS)


def gather(workers: Workers, cells: Floats, slots: Ints, batch: Batch, dim: int) -> Floats:
    count, row_bytes = len(batch.ids), dim * cells.itemsize
    streamed = count * row_bytes >= _STREAMED_BYTES and row_bytes % LINE_BYTES == 0
    if streamed:
        memory = np.empty(count * row_bytes + LINE_BYTES, np.uint8)
        vectors = np.ndarray((count, dim), cells.dtype, memory, -memory.ctypes.data % LINE_BYTES)
    else:
        vectors = np.empty((count, dim), cells.dtype)

    def part(start: int, stop: int) -> None:
        kernels.gather(cells, slots, batch.groups[start:stop], vectors[start:stop], streamed)

    workers.split(part, count, part_size(row_bytes))
    return vectors


def pool(
    workers: Workers, cells: Floats, slots: Ints, batch: Batch, bags: Bags, dim: int
) -> Floats:
    pooled = np.empty((len(bags.divisors), dim), cells.dtype)

    def part(start: int, stop: int) -> None:
        bag_kernels.pool(cells, slots, batch.groups, bags, pooled, start, stop)

    entries_per_bag = 1 + len(batch.ids) // max(1, len(pooled))
    workers.split(part, len(pooled), part_size(entries_per_bag * dim * cells.itemsize))
    return pooled


def part_size(row_bytes: int) -> int:
    return max(1, _PART_BYTES // max(row_bytes, 64))
