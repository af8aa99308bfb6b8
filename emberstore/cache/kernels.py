"""What a batch does to its rows. A slot of -1 stands for an id without a row.

`cells` are the records as a matrix, whose type says the vectors' precision: see `simd.CELL_TYPES`.
"""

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
from emberstore.random import bits, mix

_HEADER_BYTES = HEADER.itemsize
ROWS_AHEAD = 4
_BYTES_AHEAD = 4096
STREAMED_BYTES = 8 << 20  # to write more would only push the rows out of the processor's caches
_ENTRIES_AHEAD = 24  # this is further, since most of a skewed batch's entries repeat a row


class Moment(NamedTuple):
    """When a record is used, by the clock and by the table's change numbers."""

    now: int
    change: int
    snapshot_change: int
    heat_now: int  # the replacement policy's clock


@inline
def _vector_address(cells: Any, slot: Any) -> Any:
    return address(cells, slot) + _HEADER_BYTES


@inline
def _ahead(row_bytes: int) -> int:
    """How many rows ahead to prefetch. A narrow row is done sooner, and memory is no faster."""
    return max(ROWS_AHEAD, min(_BYTES_AHEAD // row_bytes, AHEAD))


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
            simd.clear(address(vectors, i), dim, vectors)
        elif streamed:
            simd.widen_streamed(address(vectors, i), _vector_address(cells, slot), dim, cells)
        else:
            simd.widen(address(vectors, i), _vector_address(cells, slot), dim, cells)
    simd.end_streams()


@kernel
def gather_stored(rows: Bytes, slots: Ints, stored: Bytes) -> None:
    """Copy each slot's vector as it is stored. Bytes of zero are zeros in every precision."""
    size, ahead = stored.shape[1], _ahead(stored.shape[1])
    for i in range(len(slots)):
        if i + ahead < len(slots) and slots[i + ahead] >= 0:
            simd.prefetch_span(_vector_address(rows, slots[i + ahead]), size)
        if slots[i] < 0:
            stored[i] = 0
        else:
            simd.copy(address(stored, i), _vector_address(rows, slots[i]), size, rows)


@kernel
def pool(
    cells: Floats, slots: Ints, groups: Any, bags: Pooling, pooled: Floats, start: int, stop: int
) -> None:
    """Fill a range of bags' rows in `pooled`, adding each bag's entries in input order."""
    dim = pooled.shape[1]
    for bag in range(start, stop):
        total, divisor = address(pooled, bag), bags.divisors[bag]
        simd.clear(total, dim, pooled)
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
def overwrite(rows: Bytes, slots: Ints, groups: Any, vectors: Bytes, blank: Bytes) -> None:
    """Give rows new vectors, followed by the bytes of a `blank` row. The last duplicate wins."""
    size = vectors.shape[1]
    rest = _HEADER_BYTES + size
    for i in range(len(groups)):
        slot = slots[groups[i]]
        if slot >= 0:
            simd.copy(_vector_address(rows, slot), address(vectors, i), size, rows)
            simd.copy(address(rows, slot) + rest, address(blank, 0) + rest, len(blank) - rest, rows)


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
def _sum_group(grads: Gradients, group: int, total: int, ahead: int) -> None:
    values, members = grads.values, grads.members
    dim, start = values.shape[1], grads.ends[group - 1] if group else 0
    for member in range(start, grads.ends[group]):
        if member + ahead < len(members):
            coming = address(values, members[member + ahead])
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
    finite, ahead = True, _ahead(grads.values.strides[0])
    for group in range(start, stop):
        total = address(sums, places[group])
        _sum_group(grads, group, total, ahead)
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
    state_like: Any  # says the precision of the state, as `cells` does for the vector
    rounding_key: int  # differs between tables and between updates


def room_for_undo(rows: int, cells: Floats) -> Bytes:
    """The copies are hardly ever read, so many are streamed, and each gets whole lines."""
    lines = -(-cells.shape[1] * cells.itemsize // simd.LINE_BYTES)
    return np.empty((rows + 1, lines * simd.LINE_BYTES), np.uint8)


@inline
def _saved(undo: Bytes, group: int) -> Any:
    return (address(undo, group) + simd.LINE_BYTES - 1) & -simd.LINE_BYTES


@inline
def _step_row(update: Update, rule: RuleCall, slot: int, work: Floats) -> Any:
    """Rules see floats, so a narrow row is stepped in `work` and then rounded into its slot."""
    cells, like, dim = update.cells, update.state_like, update.grads.values.shape[1]
    record, vector, state_values = (
        header(cells, slot),
        _vector_address(cells, slot),
        len(work) - 2 * dim,
    )
    if simd.is_wide(cells) and simd.is_wide(like):
        stepped = apply_rule(rule, record, 0, vector) >= 0
        return stepped and simd.all_finite(vector, dim + state_values, work)
    state = (vector + dim * cells.itemsize + like.itemsize - 1) & -like.itemsize
    wide_vector = address(work, dim)
    wide_state = wide_vector + dim * work.itemsize
    simd.widen(wide_vector, vector, dim, cells)
    simd.widen(wide_state, state, state_values, like)
    stepped = apply_rule(rule, record, 0, wide_vector) >= 0
    key = bits(mix(record.id), update.rounding_key)
    stepped &= simd.narrow(vector, wide_vector, dim, cells, key, 0)
    return stepped and simd.narrow(state, wide_state, state_values, like, key, dim)


@kernel
def step(update: Update, rule: RuleCall, work: Floats, start: int, stop: int) -> int:
    """Sum the gradients of a range of groups and apply the optimizer, saving rows in `undo`.

    Returns `stop`, or ends early where the rule fails or a gradient or result is not finite.
    Checking here reads the gradients once instead of twice. `work` has room for a gradient, a
    vector and its state.
    """
    cells, dirty, slots, grads, moment, undo = update[:6]
    total = rule.frame[0].grad = address(work, 0)
    ahead, grads_ahead = _ahead(cells.strides[0]), _ahead(grads.values.strides[0])
    for group in range(start, stop):
        if group + ahead < stop and slots[group + ahead] >= 0:
            simd.prefetch_span(address(cells, slots[group + ahead]), cells.strides[0])
            prefetch(address(dirty, slots[group + ahead]))
        _sum_group(grads, group, total, grads_ahead)
        slot, finite = slots[group], simd.all_finite(total, grads.values.shape[1], work)
        if slot >= 0:
            if undo.size < STREAMED_BYTES:
                simd.copy(_saved(undo, group), address(cells, slot), cells.strides[0] // 8, slots)
            else:
                simd.stream(_saved(undo, group), address(cells, slot), cells.strides[0])
            # The lookup has mostly set this, and a write would take the line from other threads.
            if not dirty[slot]:
                dirty[slot] = True
            finite = finite and _step_row(update, rule, slot, work)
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
