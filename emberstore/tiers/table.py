"""What each call does to a table, given checked input and sole use of it.

Every call has the same steps: group the ids, promote their records, work out all that can be
refused, make the change, and trim the cache.
"""

from typing import NamedTuple

import numpy as np

from emberstore._arrays import require_finite
from emberstore._record import HEADER, NEW_BIT, Bools, Floats, Ints, Records, select
from emberstore.cache import kernels, policy
from emberstore.cache.arena import Arena
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.tiers import compute
from emberstore.tiers.disk import Disk
from emberstore.tiers.residency import NO_SLOTS, Residency
from emberstore.tiers.rules import TableRules

_MAX_REMEMBERED_IDS = 1 << 20
_NO_SIGHTINGS = np.empty(0, np.int64)


class _Lookup(NamedTuple):
    """The last training lookup, whose update usually comes next. It pins nothing."""

    batch: Batch
    slots: Ints
    valid_at: int | None  # the arena's `removals`; None if some id had no row


class _Newcomers(NamedTuple):
    """The ids of a batch that have no row."""

    positions: Ints  # among the batch's distinct ids
    headers: Records  # their counters, or new headers
    counter_slots: Ints


class TieredTable:
    def __init__(self, state: TableState, disk: Disk) -> None:
        self.state = state
        self.tiers = Residency(state, disk)
        self.rules = TableRules(state.name, state.settings)
        self._dtype = np.dtype(state.settings.dtype)
        self._workers = disk.workers
        self._last: _Lookup | None = None

    def configure(self, settings: TableSettings) -> None:
        """Take new settings with the same row layout."""
        with self.tiers.health.changing:
            self.state.settings = settings
            self.rules = TableRules(self.state.name, settings)
        self.tiers.apply_capacity()

    def lookup(self, ids: Ints, now: int | None, bags: Bags | None = None) -> Floats:
        """A vector for each id or each bag: training at time `now`, or with None evaluating."""
        if now is not None:
            self.rules.require_function("initializer")
            self.rules.require_function("admission")
        tiers, batch = self.tiers, Batch.of(ids)
        slots, hits = tiers.promote(batch.distinct)
        try:
            self._count_hits(batch, hits)
            if tiers.lookahead.active:
                tiers.lookahead.arrived(batch, slots)
            if now is None:
                self._warm(slots)
            else:
                self._sight(batch, slots, now)
                self._advance_heat_clock(len(slots))
            dim = self.state.settings.dim
            if bags is None:
                vectors = compute.gather(self._workers, self._cells, slots, batch, dim)
            else:
                vectors = compute.pool(self._workers, self._cells, slots, batch, bags, dim)
            if now is not None and len(ids) <= _MAX_REMEMBERED_IDS:
                self._remember(batch, slots)
        finally:
            self._trim(slots)
        return vectors

    def update(self, ids: Ints, grads: Floats, now: int, bags: Bags | None = None) -> None:
        """Step the rows, given a gradient for each id or each bag."""
        tiers, state, optimizer = self.tiers, self.state, self.state.settings.optimizer
        if optimizer is None:
            raise ValueError(
                f"table {state.name!r} has no optimizer; give it one with "
                f"store.table({state.name!r}, optimizer=...)"
            )
        self.rules.require_function("optimizer")
        rule, moment = self.rules.prepare(optimizer, now, state.updates + 1), self._moment(now)
        if bags is not None:  # the step would not come across an empty bag's
            require_finite(grads, "grads", None)
        batch, slots = self._locate(ids)
        try:
            if bags is None:
                grouped = kernels.Gradients(grads, *batch.members(), np.empty(0, self._dtype))
            else:
                grouped = bags.gradients(batch, grads)
            with tiers.health.changing:
                refusal = compute.step(
                    self._workers, tiers.rows, batch, slots, grouped, rule, moment
                )
                if refusal is None:
                    state.updates += 1
                    state.revision += 1
        finally:
            self._trim(slots)
        if refusal:
            require_finite(grads, "grads", ids)
            raise refusal

    def assign(self, ids: Ints, vectors: Floats, now: int) -> None:
        tiers = self.tiers
        batch, slots = self._locate(ids)
        try:
            new = self._newcomers(batch, self._rowless(batch, slots), now)
            if len(new.positions) or (slots >= 0).any():
                rows, state = self.rules.blank_rows(new.headers), self.rules.fresh_state()
                with tiers.health.changing:
                    self._add_rows(rows, slots, new.positions, new.counter_slots, now)
                    kernels.overwrite(self._cells, slots, batch.groups, vectors, state)
                    self._mark_used(tiers.rows, slots, _NO_SIGHTINGS, now)
                    self.state.revision += 1
                self._warm(slots[new.positions])
        finally:
            self._trim(slots)

    def work_ahead(self) -> None:
        """Between calls: bring in announced rows, sparing those that await their update."""
        self.tiers.work_ahead(self._slots_of_last)
        self._slots_of_last()

    def touch(self, ids: Ints, now: int) -> None:
        slots = self._locate(ids)[1]
        try:
            if slots.max(initial=-1) >= 0:
                with self.tiers.health.changing:
                    self._mark_used(self.tiers.rows, slots, _NO_SIGHTINGS, now)
                    self.state.note_touch()
        finally:
            self._trim(slots)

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
        return self.tiers.rows.cells(self._dtype)

    def _remember(self, batch: Batch, slots: Ints) -> None:
        complete = len(slots) == 0 or slots.min() >= 0
        self._last = _Lookup(batch, slots, self.tiers.rows.removals if complete else None)

    def _slots_of_last(self) -> Ints:
        """Those of the last lookup's rows that are cached, found again if they have moved."""
        last, rows = self._last, self.tiers.rows
        if last is None:
            return NO_SLOTS
        if last.valid_at == rows.removals:
            return last.slots
        slots = rows.find(last.batch.distinct)[0]
        self._remember(last.batch, slots)
        return slots[slots >= 0]

    def _locate(self, ids: Ints) -> tuple[Batch, Ints]:
        last = self._last
        if last is None or not np.array_equal(last.batch.ids, ids):
            batch = Batch.of(ids)
            slots = self.tiers.promote(batch.distinct)[0]
            self._warm(slots)
            return batch, slots
        if last.valid_at == self.tiers.rows.removals:
            self.tiers.cold.disk.take_turn()
            return last.batch, last.slots
        return last.batch, self.tiers.promote(last.batch.distinct)[0]

    def _count_hits(self, batch: Batch, hits: int) -> None:
        misses, padding = len(batch.distinct) - hits, self.state.settings.padding_id
        if misses and padding is not None and padding in batch.distinct:
            misses -= 1
        self.tiers.traffic.hits += hits
        self.tiers.traffic.misses += misses

    def _sight(self, batch: Batch, slots: Ints, now: int) -> None:
        """Count the batch and admit whom the rule allows, filling in their `slots`."""
        rowless = self._rowless(batch, slots)
        if len(rowless):
            self._admit(batch, slots, self._newcomers(batch, rowless, now), now)
        elif slots.max(initial=-1) >= 0:
            with self.tiers.health.changing:
                self._mark_used(self.tiers.rows, slots, batch.sightings, now)
                self.state.revision += 1

    def _admit(self, batch: Batch, slots: Ints, newcomers: _Newcomers, now: int) -> None:
        positions, headers, counter_slots = newcomers
        sightings = batch.sightings[positions]
        admitted = self.rules.admitted(headers, sightings, now)
        rows = self.rules.new_rows(select(headers, admitted), sightings[admitted], now)
        with self.tiers.health.changing:
            if not admitted.all():
                waiting = ~admitted
                self._keep_waiting(
                    select(headers, waiting), counter_slots[waiting], sightings[waiting], now
                )
            self._add_rows(rows, slots, positions[admitted], counter_slots[admitted], now)
            self._mark_used(self.tiers.rows, slots, batch.sightings, now)
            self.state.revision += 1

    def _rowless(self, batch: Batch, slots: Ints) -> Ints:
        """Where in the batch the ids are that could have a row and do not."""
        positions, padding = (slots < 0).nonzero()[0], self.state.settings.padding_id
        return positions if padding is None else positions[batch.distinct[positions] != padding]

    def _newcomers(self, batch: Batch, positions: Ints, now: int) -> _Newcomers:
        ids = batch.distinct[positions]
        headers = np.zeros(len(ids), HEADER)
        headers["id"], headers["last_seen"] = ids, now
        headers["stamp"] = self.state.change << 1 | NEW_BIT
        counter_slots, uncounted = self.tiers.counters.find(ids)
        if uncounted < len(ids):
            counted = counter_slots >= 0
            headers[counted] = self.tiers.counters.take(counter_slots[counted])
        headers["heat"] = policy.unused_heat(self.state.heat_clock)
        return _Newcomers(positions, headers, counter_slots)

    def _keep_waiting(self, headers: Records, slots: Ints, sightings: Ints, now: int) -> None:
        counters, first_time = self.tiers.counters, slots < 0
        slots[first_time] = counters.append(select(headers, first_time), dirty=True)
        self.state.waiting += int(first_time.sum())
        self.state.oldest_seen = min(self.state.oldest_seen, now)
        self._mark_used(counters, slots, sightings, now)

    def _add_rows(
        self, rows: Records, slots: Ints, positions: Ints, counter_slots: Ints, now: int
    ) -> None:
        """Add rows in place of their counters, and note in `slots` where they went."""
        if len(rows):
            slots[positions] = self.tiers.rows.append(rows, dirty=True)
            replaced = counter_slots[counter_slots >= 0]
            self.tiers.counters.remove(replaced)
            self.state.rows += len(rows)
            self.state.waiting -= len(replaced)
            self.state.oldest_seen = min(self.state.oldest_seen, now)

    def _mark_used(self, arena: Arena, slots: Ints, sightings: Ints, now: int) -> None:
        compute.mark_used(self._workers, arena, slots, sightings, self._moment(now))

    def _moment(self, now: int) -> kernels.Moment:
        state = self.state
        return kernels.Moment(now, state.change, state.snapshot_change, int(state.heat_clock))

    def _warm(self, slots: Ints) -> None:
        policy.warm(self.tiers.rows, slots, self.state.heat_clock)
        self._advance_heat_clock(len(slots))

    def _advance_heat_clock(self, ids_used: int) -> None:
        cached = max(self.tiers.rows.size, self.tiers.counters.size)
        self.state.heat_clock = policy.advance(self.state.heat_clock, ids_used, cached)

    def _trim(self, in_use: Ints) -> None:
        if not self.tiers.health.fault:
            self.tiers.trim(in_use)
