"""The kernels that wait on memory, split over threads when a batch is large enough to gain.

Each row is handled by one thread from start to finish, so the thread count changes no bit.
"""

import numpy as np

from emberstore._record import Floats, Ints
from emberstore.cache import kernels
from emberstore.cache.arena import Arena
from emberstore.cache.batch import Batch
from emberstore.cache.rule_call import RuleCall
from emberstore.tiers.workers import Workers

_PART_BYTES = 1 << 20
_PART_IDS = 4096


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
    vectors = np.empty((len(batch.ids), dim), cells.dtype)

    def part(start: int, stop: int) -> None:
        kernels.gather(cells, slots, batch.groups[start:stop], vectors[start:stop])

    workers.split(part, len(vectors), _part_size(dim * cells.itemsize))
    return vectors


def step(
    workers: Workers,
    arena: Arena,
    slots: Ints,
    grads: kernels.Gradients,
    rule: RuleCall,
    moment: kernels.Moment,
) -> int | None:
    """Step every row or none. Returns the first group that was not finite, if one was not."""
    cells = arena.cells(grads.values.dtype)
    undo = np.empty((len(slots), cells.shape[1]), cells.dtype)
    update = kernels.Step(cells, arena.dirty, slots, grads, moment, undo)

    def part(start: int, stop: int) -> tuple[int, int, int]:
        own_rule = rule._replace(frame=rule.frame.copy())
        total = np.empty(grads.values.shape[1], cells.dtype)
        return start, stop, kernels.step(update, own_rule, total, start, stop)

    parts = workers.split(part, len(slots), _part_size(cells.strides[0]))
    failures = [reached for _, stop, reached in parts if reached < stop]
    if not failures:
        return None
    for start, stop, reached in parts:
        done = slice(start, min(reached + 1, stop))
        kernels.restore(cells, slots[done], undo[done])
    return min(failures)


def _part_size(row_bytes: int) -> int:
    return max(1, _PART_BYTES // max(row_bytes, 64))
