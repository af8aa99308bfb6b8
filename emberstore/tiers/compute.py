"""The kernels that wait on memory, split over threads when a batch is large enough to gain.

Each row is handled by one thread from start to finish, so the thread count changes no bit.
"""

from typing import NamedTuple

import numpy as np

from emberstore._record import Floats, Ints
from emberstore.cache import bags as bag_kernels
from emberstore.cache import kernels
from emberstore.cache.arena import Arena
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.cache.rule_call import RuleCall
from emberstore.tiers.rules import Prepared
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


def pool(
    workers: Workers, cells: Floats, slots: Ints, batch: Batch, bags: Bags, dim: int
) -> Floats:
    pooled = np.empty((len(bags.divisors), dim), cells.dtype)

    def part(start: int, stop: int) -> None:
        bag_kernels.pool(cells, slots, batch.groups, bags, pooled, start, stop)

    entries_per_bag = 1 + len(batch.ids) // max(1, len(pooled))
    workers.split(part, len(pooled), _part_size(entries_per_bag * dim * cells.itemsize))
    return pooled


def step(
    workers: Workers,
    arena: Arena,
    batch: Batch,
    slots: Ints,
    grads: kernels.Gradients,
    rule: Prepared,
    moment: kernels.Moment,
) -> ValueError | None:
    """Step every row, or else step none and return the reason."""
    cells = arena.cells(grads.values.dtype)
    undo = np.empty((len(slots), cells.shape[1]), cells.dtype)
    update = kernels.Step(cells, arena.dirty, slots, grads, moment, undo)

    def part(start: int, stop: int) -> _Part:
        call = rule.call._replace(frame=rule.call.frame.copy())
        total = np.empty(grads.values.shape[1], cells.dtype)
        return _Part(start, stop, kernels.step(update, call, total, start, stop), call, total)

    parts = workers.split(part, len(slots), _part_size(cells.strides[0]))
    failed = min((p for p in parts if p.reached < p.stop), key=lambda p: p.start, default=None)
    if failed is None:
        return None
    if failed.call.frame["failed"][0]:
        refusal = rule.refusal(failed.call)
    else:
        refusal = ValueError(
            f"{rule.name}'s step for id {batch.distinct[failed.reached]} overflows {cells.dtype} "
            "or is not a number; nothing was changed. Lower the learning rate or clip the gradients"
        )
    for start, stop, reached, *_ in parts:
        done = slice(start, min(reached + 1, stop))
        kernels.restore(cells, slots[done], undo[done])
    return refusal


class _Part(NamedTuple):
    start: int
    stop: int
    reached: int
    call: RuleCall
    total: Floats  # which the call's frame points to


def _part_size(row_bytes: int) -> int:
    return max(1, _PART_BYTES // max(row_bytes, 64))
