"""What each call does to a table, given checked input and sole use of it.

Every call has the same steps: group the ids, promote their records, work out all that can be
refused, make the change, and trim the cache.
"""

from typing import NamedTuple

import numpy as np

from emberstore._base.arrays import require_finite
from emberstore._base.record import Bools, Floats, Ints, Records, select
from emberstore.cache import kernels, policy
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.tiers import compute, newcomers
from emberstore.tiers.disk import Disk
from emberstore.tiers.residency import NO_SLOTS, Residency
from emberstore.tiers.rules import TableRules
from emberstore.tiers.step import Step

_MAX_REMEMBERED_IDS = 1 << 20
_NO_SIGHTINGS = np.empty(0, np.int64)


class _Lookup(NamedTuple):
    """The last training lookup, whose update usually comes next. It pins nothing."""

    batch: Batch
    slots: Ints
    valid_at: int | None  # the arena's `removals`; None if some id had no row
    updates: int  # the table's, at that time


class Reading(NamedTuple):
    """A lookup that can no longer be refused, and has changed nothing yet."""

    batch: Batch
    slots: Ints
    now: int | None
    verdict: newcomers.Verdict | None
    complete: bool  # whether each id is known to have a row


class TieredTable:
    def __init__(self, state: TableState, disk: Disk) -> None:
        self.state = state
        self.tiers = Residency(state, disk)
        self.rules = TableRules(state.name, state.settings)
        self.dtype = np.dtype(state.settings.dtype)
        self._workers = disk.workers
        self._no_scales = np.empty(0, self.dtype)
        self._last: _Lookup | None = None
        self._in_use = NO_SLOTS  # by the call in progress

    def configure(self, settings: TableSettings) -> None:
        """Take new settings with the same row layout."""
        with self.tiers.health.changing:
            self.state.settings = settings
            self.rules = TableRules(self.state.name, settings)
        self.tiers.apply_capacity()

    def lookup(self, ids: Ints, now: int | None, bags: Bags | None = None) -> Floats:
        """A vector for each id or each bag: training at time `now`, or with None evaluating."""
        try:
            return self.finish_lookup(self.begin_lookup(ids, now), bags)
        finally:
            self.trim()

    def begin_lookup(self, ids: Ints, now: int | None, batch: Batch | None = None) -> Reading:
        """All of a lookup that can be refused. Whatever happens, `trim` must follow."""
        if now is not None:
            self.rules.require_function("initializer")
            self.rules.require_function("admission")
        tiers, batch = self.tiers, batch or Batch.of(ids)
        slots, hits = tiers.promote(batch.distinct)
        self._in_use, complete = slots, hits == len(slots)
        self._count_hits(batch, hits)
        if tiers.lookahead.active:
            tiers.lookahead.arrived(batch, slots)
        verdict = None
        if now is not None and not complete and len(new := newcomers.rowless(tiers, batch, slots)):
            verdict = newcomers.judge(self.rules, batch, newcomers.at(tiers, batch, new, now), now)
        return Reading(batch, slots, now, verdict, complete)

    def finish_lookup(self, reading: Reading, bags: Bags | None) -> Floats:
        batch, slots, now, verdict, complete = reading
        if now is None:
            self._warm(slots)
        else:
            if verdict or (complete and len(slots)) or slots.max(initial=-1) >= 0:
                with self.tiers.health.changing:
                    if verdict:
                        newcomers.admit(self.tiers, batch, slots, verdict, now)
                    self.tiers.mark_used(self.tiers.rows, slots, batch.sightings, now)
                    self.state.revision += 1
            self._advance_heat_clock(slots)
            if len(batch.ids) <= _MAX_REMEMBERED_IDS:
                self._remember(batch, slots, complete=complete)
        dim = self.state.settings.dim
        if bags is None:
            return compute.gather(self._workers, self._cells, slots, batch, dim)
        return compute.pool(self._workers, self._cells, slots, batch, bags, dim)

    def update(self, ids: Ints, grads: Floats, now: int, bags: Bags | None = None) -> None:
        """Step the rows, given a gradient for each id or each bag."""
        try:
            step = self.begin_update(ids, grads, now, bags)
            with self.tiers.health.changing:
                self.finish_update(step, accepted=(finite := step.run()))
        finally:
            self.trim()
        if not finite:
            step.refuse()

    def begin_update(self, ids: Ints, grads: Floats, now: int, bags: Bags | None) -> Step:
        """All of an update that changes nothing. Whatever happens, `trim` must follow."""
        state, optimizer = self.state, self.state.settings.optimizer
        if optimizer is None:
            raise ValueError(
                f"table {state.name!r} has no optimizer; give it one with "
                f"store.table({state.name!r}, optimizer=...)"
            )
        self.rules.require_function("optimizer")
        rule = self.rules.prepare(optimizer, now, state.updates + 1)
        if bags is not None:  # the step would not come across an empty bag's
            require_finite(grads, "grads", None)
        batch, slots = self._locate(ids)
        if bags is None:
            grouped = kernels.Gradients(grads, *batch.members(), self._no_scales)
        else:
            grouped = bags.gradients(batch, grads)
        cells, moment = self._cells, self.tiers.moment(now)
        undo = kernels.room_for_undo(len(slots), cells)
        update = kernels.Step(cells, self.tiers.rows.dirty, slots, grouped, moment, undo)
        return Step(self._workers, batch, update, rule)

    def finish_update(self, step: Step, *, accepted: bool) -> None:
        step.end(undo=not accepted)
        if accepted:
            self.state.updates += 1
            self.state.revision += 1

    def trim(self) -> None:
        """End a call: bring the cache back to its capacity."""
        in_use, self._in_use = self._in_use, NO_SLOTS
        if not self.tiers.health.fault:
            self.tiers.trim(in_use)

    def assign(self, ids: Ints, vectors: Floats, now: int) -> None:
        tiers = self.tiers
        try:
            batch, slots = self._locate(ids)
            new = newcomers.at(tiers, batch, newcomers.rowless(tiers, batch, slots), now)
            if len(new.positions) or (slots >= 0).any():
                rows, state = self.rules.blank_rows(new.headers), self.rules.fresh_state()
                with tiers.health.changing:
                    slots[new.positions] = newcomers.add_rows(tiers, rows, new.counter_slots, now)
                    kernels.overwrite(self._cells, slots, batch.groups, vectors, state)
                    tiers.mark_used(tiers.rows, slots, _NO_SIGHTINGS, now)
                    self.state.revision += 1
                self._warm(slots[new.positions])
        finally:
            self.trim()

    def work_ahead(self) -> None:
        """Between calls: bring in announced rows, sparing those that await their update."""
        self.tiers.work_ahead(self._awaiting_update)
        self._awaiting_update()  # so that the update need not find them again

    def touch(self, ids: Ints, now: int) -> None:
        try:
            slots = self._locate(ids)[1]
            if slots.max(initial=-1) >= 0:
                with self.tiers.health.changing:
                    self.tiers.mark_used(self.tiers.rows, slots, _NO_SIGHTINGS, now)
                    self.state.note_touch()
        finally:
            self.trim()

    def delete(self, ids: Ints) -> int:
        doomed = self.tiers.peek(Batch.of(ids).distinct)
        self.tiers.erase(doomed)
        return len(doomed.rows)

    def contains(self, ids: Ints) -> Bools:
        batch = Batch.of(ids)
        found = self.tiers.rows.find(batch.distinct)[0] >= 0
        uncached = batch.distinct[~found]
        if len(uncached) and self.tiers.rows.size < self.state.rows:
            found[~found] = np.isin(uncached, self.tiers.peek(uncached).rows["id"])
        answer: Bools = found[batch.groups]
        return answer

    def rows(self, ids: Ints) -> Records:
        """The rows that these ids have, each once, in order of first appearance."""
        distinct = Batch.of(ids).distinct
        rows = self.tiers.peek(distinct).rows
        order = distinct.argsort()
        return select(rows, order[distinct.searchsorted(rows["id"], sorter=order)].argsort())

    @property
    def _cells(self) -> Floats:
        return self.tiers.rows.cells(self.dtype)

    def _remember(self, batch: Batch, slots: Ints, *, complete: bool = False) -> None:
        complete = complete or slots.min(initial=0) >= 0
        valid_at = self.tiers.rows.removals if complete else None
        self._last = _Lookup(batch, slots, valid_at, self.state.updates)

    def _awaiting_update(self) -> Ints:
        """The slots of the last lookup's rows, if no update has followed it."""
        last, rows = self._last, self.tiers.rows
        if last is None or last.updates != self.state.updates:
            return NO_SLOTS
        if last.valid_at == rows.removals:
            return last.slots
        slots = rows.find(last.batch.distinct)[0]
        self._remember(last.batch, slots)
        return slots[slots >= 0]

    def _locate(self, ids: Ints) -> tuple[Batch, Ints]:
        last = self._last
        if last is None or not last.batch.is_of(ids):
            batch = Batch.of(ids)
            self._in_use = self.tiers.promote(batch.distinct)[0]
            self._warm(self._in_use)
        elif last.valid_at == self.tiers.rows.removals:
            self.tiers.cold.disk.take_turn()
            batch, self._in_use = last.batch, last.slots
        else:
            batch, self._in_use = last.batch, self.tiers.promote(last.batch.distinct)[0]
        return batch, self._in_use

    def _count_hits(self, batch: Batch, hits: int) -> None:
        misses, padding = len(batch.distinct) - hits, self.state.settings.padding_id
        if misses and padding is not None and padding in batch.distinct:
            misses -= 1
        self.tiers.traffic.hits += hits
        self.tiers.traffic.misses += misses

    def _warm(self, slots: Ints) -> None:
        policy.warm(self.tiers.rows, slots, self.state.heat_clock)
        self._advance_heat_clock(slots)

    def _advance_heat_clock(self, used: Ints) -> None:
        policy.learn(self.tiers.rows, used, self.state.heat_clock)
        cached = max(self.tiers.rows.size, self.tiers.counters.size)
        self.state.heat_clock = policy.advance(self.state.heat_clock, len(used), cached)
