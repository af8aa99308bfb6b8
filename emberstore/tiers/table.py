"""What each call does to a table, given checked input and sole use of it.

Every call has the same steps: group the ids, promote their records, work out all that can be
refused, make the change, and trim the cache. Memory that grows with the batch is taken before the
change, so a batch that is too large is refused like any other.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emberstore._base import checks
from emberstore._base.arrays import require_finite
from emberstore._base.record import HEADER, NEW_BIT, Bools, Floats, Ints, Records, select
from emberstore.cache import kernels, parallel, policy
from emberstore.cache.batch import Batch, Pooling
from emberstore.cache.simd import CELL_TYPES
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.optim import Optimizer
from emberstore.tiers.disk import DiskTier
from emberstore.tiers.residency import NO_SLOTS, Fetched, Residency
from emberstore.tiers.rules import Step, TableRules
from emberstore.tiers.runtime import Runtime

MAX_REMEMBERED_IDS = 1 << 20
_NO_SIGHTINGS = np.empty(0, np.int64)


class _LastLookup(NamedTuple):
    """The last training lookup, whose update usually comes next. Its rows may still be demoted."""

    batch: Batch
    slots: Ints
    valid_at: int | None  # the arena's `removals`; None if some id had no row
    updates: int  # the table's, at that time


class _Candidates(NamedTuple):
    """The ids of a batch that could have a row, and do not."""

    positions: Ints  # among the batch's distinct ids
    headers: Records  # their counters, or new headers
    counter_slots: Ints  # -1 for an id that has no counter


class _Verdict(NamedTuple):
    """What the rules make of the candidates. Reaching it changes nothing."""

    candidates: _Candidates
    admitted: Bools
    rows: Records  # one for each that is admitted


class Grouped(NamedTuple):
    """Ids that are grouped already."""

    batch: Batch
    room: Any = None  # if given, it gets each distinct id's vector as stored, and is the result


class Lookup(NamedTuple):
    """A lookup that can no longer be refused. Until it is finished, it has changed nothing."""

    batch: Batch
    bags: Pooling | None
    slots: Ints
    now: int | None
    verdict: _Verdict | None
    complete: bool  # whether each id is known to have a row
    vectors: Floats  # room for the result
    fallback_slot: int  # -1 if there is no such row

    @property
    def found(self) -> Bools:
        """Whether each id was read from a row of its own."""
        found: Bools = (self.slots >= 0)[self.batch.groups]
        return found


class TieredTable:
    def __init__(self, state: TableState, disk: DiskTier, runtime: Runtime) -> None:
        self.state, self.runtime = state, runtime
        self.residency = Residency(state, disk, runtime)
        self.rules = TableRules(state.name, state.settings)
        self.dtype = np.dtype(state.settings.layout.wide.dtype)  # of lookups and gradients
        self._cell_type = np.dtype(CELL_TYPES[state.settings.dtype])
        self._trainable = state.settings.trainable
        self.refusals: list[Exception] = []  # of an overlapped step, shared by all of its tables
        self._last: _LastLookup | None = None
        self._in_use = NO_SLOTS  # the rows of the call in progress

    def configure(self, settings: TableSettings) -> None:
        """Take new settings with the same row layout."""
        with self.runtime.health.changing:
            self.residency.configure(settings)
            self.rules = TableRules(self.state.name, settings)
        self.residency.trim(NO_SLOTS)

    def take_refusal(self) -> Exception | None:
        """Another of the step's tables, under its own lock, may have just taken it."""
        with contextlib.suppress(IndexError):
            return self.refusals.pop()
        return None

    def raise_refusal(self) -> None:
        if error := self.take_refusal():
            raise error

    def require_trainable(self) -> None:
        if not self._trainable:
            raise ValueError(
                f"table {self.state.name!r} holds {self.state.settings.dtype} codes, which cannot "
                "be trained; look up with train=False, put its layer in evaluation mode, or "
                'restore its snapshot with dtype="float32"'
            )

    def missing_fallback(self, settings: TableSettings, now: int) -> Records:
        """The fallback row that these settings need, unless it is here. This changes nothing."""
        headers = np.zeros(int(settings.fallback_id is not None), HEADER)
        headers["id"], headers["last_seen"] = settings.fallback_id or 0, now
        present = self.residency.peek(headers["id"].copy())
        headers["count"] = present.counters["count"].sum()
        rules, needed = TableRules(self.state.name, settings), headers[len(present.rows) :]
        if len(needed):
            rules.require_functions("initializer")
        return rules.new_rows(needed, np.zeros(len(needed), np.int64), now)

    def add_fallback(self, rows: Records) -> None:
        """Add what `missing_fallback` gave."""
        if len(rows):
            replaced = self.residency.peek(rows["id"].copy())
            with self.runtime.health.changing:
                self.residency.put_rows(rows, replaced)

    def lookup(
        self,
        ids: Ints,
        now: int | None,
        bags: Pooling | None = None,
        grouped: Grouped | None = None,
        fetched: Fetched | None = None,
    ) -> Lookup:
        """A vector for each id or each bag: training at time `now`, or with None evaluating."""
        try:
            return self.finish_lookup(self.begin_lookup(ids, now, bags, grouped, fetched))
        finally:
            self.trim()

    def begin_lookup(
        self,
        ids: Ints,
        now: int | None,
        bags: Pooling | None,
        grouped: Grouped | None = None,
        fetched: Fetched | None = None,
    ) -> Lookup:
        """All of a lookup that can be refused. Whatever happens, `trim` must follow."""
        now = now if self._trainable else None
        if now is not None and self.rules.codeless:
            self.rules.require_functions("initializer", "admission")
        residency, (batch, vectors) = self.residency, grouped or (Batch.of(ids), None)
        if vectors is None:
            vectors = parallel.room_for_vectors(ids, bags, self.state.settings.dim, self.dtype)
        slots, hits, fallback_slot = self._promote_for_reading(batch, fetched)
        complete = hits == len(slots)
        self.count_lookup(batch, slots, hits)
        if residency.prefetcher.active:
            residency.prefetcher.arrived(batch, slots)
        verdict = None
        if now is not None and not complete and len(rowless := self.rowless(batch, slots)):
            verdict = self._judge(batch, self._candidates(batch, rowless, now), now)
        fields = batch, bags, slots, now, verdict, complete, vectors, fallback_slot
        return tuple.__new__(Lookup, fields)  # The class's own call takes twice as long.

    def finish_lookup(self, lookup: Lookup) -> Lookup:
        batch, bags, slots, now, verdict, complete, vectors, fallback_slot = lookup
        residency, rows, workers = self.residency, self.residency.rows, self.runtime.workers

        def read(note_use: Callable[[slice], None] | None) -> None:
            sources = slots
            if fallback_slot >= 0 and not complete:
                sources = slots.copy()
                sources[self.rowless(batch, slots)] = fallback_slot
            parallel.gather(workers, self.cells, sources, batch, bags, vectors, note_use)

        if now is None:
            read(lambda some: policy.warm(rows, slots[some], self.state.heat_clock))
        elif verdict or (complete and len(slots)) or slots.max(initial=-1) >= 0:
            with self.runtime.health.changing:
                if verdict:
                    self._admit(batch, slots, verdict, now)
                read(residency.marker(rows, slots, batch.sightings, now))
                residency.note_change()
        else:
            read(None)
        residency.advance_heat_clock(slots)
        if now is not None and len(batch.ids) <= MAX_REMEMBERED_IDS:
            # Whoever takes distinct rows brings back their summed gradients.
            expected = batch.once_each() if vectors.itemsize == 1 else batch
            self._remember(expected, slots, complete=complete)
        return lookup

    def update(
        self, ids: Ints, grads: Floats, now: int, bags: Pooling | None = None, observe: bool = True
    ) -> None:
        """Step the rows, given a gradient for each id or each bag."""
        try:
            step = self.begin_update(ids, grads, now, bags, observe)
            with self.runtime.health.changing:
                self.finish_update(step, accepted=(finite := step.run()))
        finally:
            self.trim()
        if not finite:
            step.refuse()

    def begin_update(
        self,
        ids: Ints,
        grads: Floats,
        now: int,
        bags: Pooling | None,
        observe: bool,
        optimizer: Optimizer | None = None,
    ) -> Step:
        """All of an update that changes nothing. Whatever happens, `trim` must follow."""
        state, optimizer = self.state, optimizer or self.state.settings.optimizer
        if optimizer is None:
            self.require_trainable()
            raise ValueError(
                f"table {state.name!r} has no optimizer; give it one with "
                f"store.table({state.name!r}, optimizer=...)"
            )
        self.rules.require_functions("optimizer")
        rule = self.rules.prepare(optimizer, now, state.updates + 1)
        if bags is not None:  # the step would not come across an empty bag's gradient
            require_finite(grads, "grads", None)
        batch, slots = self._locate(ids)
        if self.residency.prefetcher.active:
            self.residency.prefetcher.stepped(batch)
        if (fallback := state.settings.fallback_id) is not None:
            batch, slots = self._redirected(batch, slots, fallback)
        if self.residency.rows.keepers:
            self.residency.rows.before_change(slots)
        cells, dirty = self.cells, self.residency.rows.dirty
        moment = self.residency.moment(now if observe else checks.INT64_MIN)  # times only advance
        undo = kernels.room_for_undo(len(slots), cells)
        gradients, rounding = batch.gradients(grads, bags), self.rules.rounding(state.updates + 1)
        update = kernels.Update(cells, dirty, slots, gradients, moment, undo, *rounding)
        return Step(self.runtime.workers, batch, update, rule, state.settings.layout)

    def finish_update(self, step: Step, *, accepted: bool) -> None:
        step.end(undo=not accepted)
        if accepted:
            self.residency.note_change(updates=self.state.updates + 1)

    def trim(self) -> None:
        """End a call: bring the cache back to its capacity."""
        in_use, self._in_use = self._in_use, NO_SLOTS
        if not self.runtime.health.fault:
            self.residency.trim(in_use)

    def assign(self, ids: Ints, vectors: Floats, now: int) -> None:
        residency, packed = self.residency, self.state.settings.layout.packed(vectors, ids)
        try:
            batch, slots = self._locate(ids)
            new = self._candidates(batch, self.rowless(batch, slots), now)
            if len(new.positions) or (slots >= 0).any():
                rows, blank = self.rules.blank_rows(new.headers), self.rules.blank_row()
                residency.rows.reserve(len(rows))
                with self.runtime.health.changing:
                    residency.rows.before_change(slots)
                    slots[new.positions] = residency.add_rows(rows, new.counter_slots, now)
                    kernels.overwrite(self.cells.view(np.uint8), slots, batch.groups, packed, blank)
                    residency.mark_used(residency.rows, slots, _NO_SIGHTINGS, now)
                    residency.note_change()
                self._warm(slots[new.positions])
        finally:
            self.trim()

    def work_ahead(self) -> None:
        """Bring in announced rows between calls, sparing those that await their update."""
        self.residency.work_ahead(self._awaiting_update)
        self._awaiting_update()  # this finds those rows again, so that the update need not

    def touch(self, ids: Ints, now: int) -> None:
        try:
            slots = self._locate(ids)[1]
            if slots.max(initial=-1) >= 0:
                with self.runtime.health.changing:
                    self.residency.mark_used(self.residency.rows, slots, _NO_SIGHTINGS, now)
                    self.residency.note_touch()
        finally:
            self.trim()

    def delete(self, ids: Ints) -> int:
        doomed = self.residency.peek(Batch.of(ids[ids != self.state.settings.fallback_id]).distinct)
        with self.runtime.health.changing:
            self.residency.erase(doomed)
        return len(doomed.rows)

    def contains(self, ids: Ints) -> Bools:
        batch, rows = Batch.of(ids), self.residency.rows
        self.residency.expire_cached(batch.distinct)
        found = rows.find(batch.distinct)[0] >= 0
        uncached = batch.distinct[~found]
        if len(uncached) and rows.size < self.state.rows:
            found[~found] = np.isin(uncached, self.residency.peek(uncached).rows["id"])
        answer: Bools = found[batch.groups]
        return answer

    def rows(self, ids: Ints) -> Records:
        """The rows that these ids have, each once, in order of first appearance."""
        batch = Batch.of(ids)
        return batch.in_order(self.residency.peek(batch.distinct).rows)

    @property
    def cells(self) -> Floats:
        return self.residency.rows.cells(self._cell_type)

    def _promote_for_reading(self, batch: Batch, fetched: Fetched | None) -> tuple[Ints, int, int]:
        """As `Residency.promote`, and the slot of the fallback row, which comes in with them."""
        ids, fallback = batch.distinct, self.state.settings.fallback_id
        if fallback is None or not len(ids):
            self._in_use, hits = self.residency.promote(ids, fetched)
            return self._in_use, hits, -1
        if fallback in ids:
            self._in_use, hits = self.residency.promote(ids, fetched)
            return self._in_use, hits, int(self._in_use[ids == fallback][0])
        was_cached = int(self.residency.rows.find(np.array([fallback]))[1] == 0)
        self._in_use, hits = self.residency.promote(np.append(ids, fallback), fetched)
        policy.warm(self.residency.rows, self._in_use[-1:], self.state.heat_clock)
        slots = self._in_use[:-1]
        return slots, min(hits - was_cached, int((slots >= 0).sum())), int(self._in_use[-1])

    def _redirected(self, batch: Batch, slots: Ints, fallback: int) -> tuple[Batch, Ints]:
        """The batch with the fallback id in place of each id that reads its row."""
        if not len(rowless := self.rowless(batch, slots)):
            return batch, slots
        targets = batch.distinct.copy()
        targets[rowless] = fallback
        batch = Batch.of(targets[batch.groups])
        self._in_use = self.residency.promote(batch.distinct)[0]
        return batch, self._in_use

    def rowless(self, batch: Batch, slots: Ints) -> Ints:
        """Where the candidates are among the batch's distinct ids. Padding is never one."""
        positions, padding = (slots < 0).nonzero()[0], self.state.settings.padding_id
        return positions if padding is None else positions[batch.distinct[positions] != padding]

    def _candidates(self, batch: Batch, positions: Ints, now: int) -> _Candidates:
        ids, counters = batch.distinct[positions], self.residency.counters
        headers = np.zeros(len(ids), HEADER)
        headers["id"], headers["last_seen"] = ids, now
        headers["stamp"] = self.state.change << 1 | NEW_BIT
        counter_slots, uncounted = counters.find(ids)
        if uncounted < len(ids):
            counted = counter_slots >= 0
            headers[counted] = counters.take(counter_slots[counted])
        return _Candidates(positions, headers, counter_slots)

    def _judge(self, batch: Batch, candidates: _Candidates, now: int) -> _Verdict:
        sightings = batch.sightings[candidates.positions]
        admitted = self.rules.admitted(candidates.headers, sightings, now)
        rows = self.rules.new_rows(select(candidates.headers, admitted), sightings[admitted], now)
        self.residency.rows.reserve(len(rows))
        if len(rows) < len(admitted):
            self.residency.counters.reserve(int((candidates.counter_slots[~admitted] < 0).sum()))
        return _Verdict(candidates, admitted, rows)

    def _admit(self, batch: Batch, slots: Ints, verdict: _Verdict, now: int) -> None:
        """Give the candidates rows or counters, and fill in the `slots` of their rows."""
        (positions, headers, counter_slots), admitted, rows = verdict
        residency = self.residency
        if len(rows) < len(admitted):
            waiting, new = ~admitted, ~admitted & (counter_slots < 0)
            counter_slots[new] = residency.add_counters(select(headers, new), now)
            sightings = batch.sightings[positions[waiting]]
            residency.mark_used(residency.counters, counter_slots[waiting], sightings, now)
        slots[positions[admitted]] = residency.add_rows(rows, counter_slots[admitted], now)

    def _remember(self, batch: Batch, slots: Ints, *, complete: bool = False) -> None:
        complete = complete or slots.min(initial=0) >= 0
        valid_at = self.residency.rows.removals if complete else None
        self._last = tuple.__new__(_LastLookup, (batch, slots, valid_at, self.state.updates))

    def _awaiting_update(self) -> Ints:
        """The slots of the last lookup's rows, if no update has followed it."""
        last, rows = self._last, self.residency.rows
        if last is None or last.updates != self.state.updates:
            return NO_SLOTS
        if last.valid_at == rows.removals:
            return last.slots
        slots = rows.find(last.batch.distinct)[0]
        self._remember(last.batch, slots)
        return slots[slots >= 0]

    def _locate(self, ids: Ints) -> tuple[Batch, Ints]:
        """Group and promote ids, reusing what still holds of the last lookup's work."""
        last = self._last
        if last is None or not last.batch.is_of(ids):
            batch = Batch.of(ids)
            self._in_use = self.residency.promote(batch.distinct)[0]
            self._warm(self._in_use)
        elif last.valid_at == self.residency.rows.removals and not self.residency.sweep:
            self.runtime.claim_threads()
            batch, self._in_use = last.batch, last.slots
        else:
            batch, self._in_use = last.batch, self.residency.promote(last.batch.distinct)[0]
        return batch, self._in_use

    def count_lookup(self, batch: Batch, slots: Ints, hits: int) -> None:
        traffic, padding = self.residency.traffic, self.state.settings.padding_id
        traffic.hits += hits
        if misses := len(slots) - hits:
            padded = padding is not None and padding in batch.distinct
            traffic.misses += misses - padded
            traffic.unknown_ids += int(np.count_nonzero(slots < 0)) - padded

    def _warm(self, slots: Ints) -> None:
        """Tell the replacement policy of a use that `mark_used` does not count."""
        policy.warm(self.residency.rows, slots, self.state.heat_clock)
        self.residency.advance_heat_clock(slots)
