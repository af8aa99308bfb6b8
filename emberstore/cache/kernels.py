"""What a batch does to its rows. A slot of -1 stands for an id without a row."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address, header, prefetch
from emberstore._base.jit import inline, kernel
from emberstore._base.record import HEADER, NEW_BIT, Bools, Bytes, Floats, Ints
from emberstore._rules.abi import RuleCall, apply_rule
from emberstore.cache import simd
from emberstore.cache.batch import Gradients, Pooling
from emberstore.cache.hit_density import add_use
from emberstore.cache.index import AHEAD, Words

_HEADER_BYTES = HEADER.itemsize
ROWS_AHEAD = 4
_ENTRIES_AHEAD = 24  # this is further, since most of a skewed batch's entries repeat a row


class Moment(NamedTuple):
    """When a record is used, by the clock and by the table's change numbers."""

    now: int
    change: int
    snapshot_change: int
    heat_now: int  # the replacement policy's clock


@inline
def _vector_address(cells: Floats, slot: Any) -> Any:
    return address(cells, slot) + _HEADER_BYTES


@inline
def _mark(record: Any, moment: Moment) -> None:
    record.last_seen = max(record.last_seen, moment.now)
    still_new = record.stamp & NEW_BIT if record.stamp >> 1 > moment.snapshot_change else 0
    record.stamp = moment.change << 1 | still_new


@kernel
def mark_used(arena: Words, dirty: Bools, slots: Ints, sightings: Ints, moment: Moment) -> None:
    """Note that records were used and changed, and for a lookup add their `sightings` and heat."""
    for i in range(len(slots)):
        if i + AHEAD < len(slots) and slots[i + AHEAD] >= 0:
            prefetch(address(arena, slots[i + AHEAD]))
            prefetch(address(dirty, slots[i + AHEAD]))
        if slots[i] >= 0:
            record = header(arena, slots[i])
            if len(sightings):
                record["count"] += sightings[i]
                add_use(record, moment.heat_now)
            _mark(record, moment)
            dirty[slots[i]] = True


@kernel
def gather(cells: Floats, slots: Ints, groups: Any, vectors: Floats, streamed: bool) -> None:
    """If `streamed`, each vector must be whole lines of memory."""
    dim = vectors.shape[1]
    for i in range(len(groups)):
        if i + _ENTRIES_AHEAD < len(groups):
            coming = slots[np.uint32(groups[i + _ENTRIES_AHEAD])]
            if coming >= 0:
                simd.prefetch_span(_vector_address(cells, coming), dim * cells.itemsize)
        slot = slots[np.uint32(groups[i])]
        if slot < 0:
            simd.clear(address(vectors, i), dim, cells)
        elif streamed:
            simd.stream(address(vectors, i), _vector_address(cells, slot), dim * cells.itemsize)
        else:
            simd.copy(address(vectors, i), _vector_address(cells, slot), dim, cells)
    simd.end_streams()


@kernel
def pool(
    cells: Floats, slots: Ints, groups: Any, bags: Pooling, pooled: Floats, start: int, stop: int
) -> None:
    """Fill a range of bags' rows in `pooled`, adding each bag's entries in input order."""
    dim = pooled.shape[1]
    for bag in range(start, stop):
        total, divisor = address(pooled, bag), bags.divisors[bag]
        simd.clear(total, dim, cells)
        if divisor == 0:
            continue
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            if i + _ENTRIES_AHEAD < len(groups):
                coming = slots[np.uint32(groups[i + _ENTRIES_AHEAD])]
                if coming >= 0:
                    simd.prefetch_span(_vector_address(cells, coming), dim * cells.itemsize)
            slot = slots[np.uint32(groups[i])]
            if slot >= 0 and len(bags.weights):
                simd.add_scaled(total, _vector_address(cells, slot), bags.weights[i], dim, cells)
            elif slot >= 0:
                simd.add(total, _vector_address(cells, slot), dim, cells)
        if divisor != 1:
            for j in range(dim):
                pooled[bag, j] /= divisor


@kernel
def overwrite(cells: Floats, slots: Ints, groups: Any, vectors: Floats, state: Floats) -> None:
    """Give rows new vectors and the same fresh state. The last duplicate wins."""
    dim = vectors.shape[1]
    for i in range(len(groups)):
        slot = slots[groups[i]]
        if slot >= 0:
            vector = _vector_address(cells, slot)
            simd.copy(vector, address(vectors, i), dim, cells)
            if len(state):
                simd.copy(vector + dim * cells.itemsize, address(state, 0), len(state), cells)


@kernel
def admit(headers: Words, sightings: Ints, rule: RuleCall, admitted: Bools) -> int:
    """Returns the first id on which the rule failed, or -1."""
    for i in range(len(sightings)):
        answer = apply_rule(rule, header(headers, i), sightings[i], 0)
        if answer < 0:
            return i
        admitted[i] = answer > 0
    return -1


@kernel
def apply_each(cells: Floats, rule: RuleCall, answers: Any) -> int:
    """Call a rule on each row. Returns the first that it failed on or left not finite, or -1."""
    width = cells.shape[1] - _HEADER_BYTES // cells.itemsize
    for i in range(len(cells)):
        vector = _vector_address(cells, i)
        answers[i] = apply_rule(rule, header(cells, i), 0, vector)
        if answers[i] < 0 or not simd.all_finite(vector, width, cells):
            return i
    return -1


@inline
def _sum_group(grads: Gradients, group: int, total: int) -> None:
    values, members = grads.values, grads.members
    dim, start = values.shape[1], grads.ends[group - 1] if group else 0
    for member in range(start, grads.ends[group]):
        if member + 2 * ROWS_AHEAD < len(members):
            coming = address(values, members[member + 2 * ROWS_AHEAD])
            simd.prefetch_span(coming, dim * values.itemsize)
        if len(grads.scales):
            if member == start:
                simd.clear(total, dim, values)
            source = address(values, members[member])
            simd.add_scaled(total, source, grads.scales[member], dim, values)
        elif member == start:
            simd.copy(total, address(values, members[member]), dim, values)
        else:
            simd.add(total, address(values, members[member]), dim, values)


@kernel
def sum_groups(grads: Gradients, places: Ints, sums: Floats, start: int, stop: int) -> bool:
    """Put the sum of each group in a range at its place in `sums`. False if one is not finite."""
    finite = True
    for group in range(start, stop):
        total = address(sums, places[group])
        _sum_group(grads, group, total)
        finite &= simd.all_finite(total, sums.shape[1], sums)
    return finite


@inline
def _each_is_finite(grads: Gradients, group: int) -> bool:
    values, finite = grads.values, True
    for member in range(grads.ends[group - 1] if group else 0, grads.ends[group]):
        finite &= simd.all_finite(address(values, grads.members[member]), values.shape[1], values)
    return finite


class Update(NamedTuple):
    """One update, as all the threads that share it see it."""

    cells: Floats
    dirty: Bools
    slots: Ints
    grads: Gradients
    moment: Moment
    undo: Bytes  # a copy of each row from before its step


def room_for_undo(rows: int, cells: Floats) -> Bytes:
    """The copies are hardly ever read, so they are streamed, and each gets whole lines."""
    lines = -(-cells.shape[1] * cells.itemsize // simd.LINE_BYTES)
    return np.empty((rows + 1, lines * simd.LINE_BYTES), np.uint8)


@inline
def _saved(undo: Bytes, group: int) -> Any:
    return (address(undo, group) + simd.LINE_BYTES - 1) & -simd.LINE_BYTES


@kernel
def step(update: Update, rule: RuleCall, total: Floats, start: int, stop: int) -> int:
    """Sum the gradients of a range of groups and apply the optimizer, saving rows in `undo`.

    Returns `stop`, or ends early where the rule fails or a gradient or result is not finite.
    Checking here reads the gradients once instead of twice.
    """
    cells, dirty, slots, grads, moment, undo = update
    width = cells.shape[1] - _HEADER_BYTES // cells.itemsize
    rule.frame[0].grad = address(total, 0)
    for group in range(start, stop):
        if group + ROWS_AHEAD < stop and slots[group + ROWS_AHEAD] >= 0:
            simd.prefetch_span(address(cells, slots[group + ROWS_AHEAD]), cells.strides[0])
            prefetch(address(dirty, slots[group + ROWS_AHEAD]))
        _sum_group(grads, group, address(total, 0))
        slot, finite = slots[group], simd.all_finite(address(total, 0), len(total), cells)
        if slot >= 0:
            vector = _vector_address(cells, slot)
            simd.stream(_saved(undo, group), address(cells, slot), cells.strides[0])
            # The lookup has mostly set this, and a write would take the line from other threads.
            if not dirty[slot]:
                dirty[slot] = True
            if finite:
                finite = apply_rule(rule, header(cells, slot), 0, vector) >= 0
            finite &= simd.all_finite(vector, width, cells)
            _mark(header(cells, slot), moment)
        elif not finite:  # a sum that nobody uses may overflow
            finite = _each_is_finite(grads, group)
        if not finite:
            stop = group
            break
    simd.end_streams()
    return stop


@kernel
def restore(cells: Floats, slots: Ints, undo: Bytes) -> None:
    """Put back the rows that `step` saved."""
    for i in range(len(slots)):
        if slots[i] >= 0:
            simd.copy(address(cells, slots[i]), _saved(undo, i), cells.shape[1], cells)
