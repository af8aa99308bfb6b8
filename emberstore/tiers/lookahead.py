"""What a table does about announced ids: it keeps those it has, and fetches the others.

An announcement is planned, read and landed. Reads run in the background without the table's lock.
Planning and landing need it, and are done by whoever has it when they are due: a background
thread while the table is idle, or else the next call. None of this can change a result.
"""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np

from emberstore._base.record import HEADER, Chunk, Ints, Records, joined, select
from emberstore._base.threads import Job
from emberstore.cache import expected
from emberstore.cache.arena import Arena
from emberstore.cache.batch import Batch
from emberstore.errors import EmberstoreError
from emberstore.tiers.awaited import ABSENT, Awaited
from emberstore.tiers.cold import ColdTable
from emberstore.tiers.prefetcher import Turn

_MAX_WAITING = 1024  # announcements that are not planned, and fetches that are not landed
_WITNESSES, _SAMPLED_SLOTS = 32, 512
# An announcement lapses after one to two periods. A period has to last this long by both measures.
_PERIOD_CALLS, _PERIOD_CACHES = 256, 4


@dataclass
class _Fetch:
    ticket: int
    ids: Ints
    read: Job[Chunk] | None = None  # None while it waits for memory


@dataclass
class Landing:
    """Fetched records that are still current, and how often each was announced."""

    records: Chunk
    sightings: tuple[Ints, ...]


class Lookahead:
    def __init__(self, cold: ColdTable, rows: Arena, counters: Arena) -> None:
        self.active = False  # whether anything is announced; if not, calls skip all this
        self._turn: Turn | None = None
        self._cold, self._rows, self._counters = cold, rows, counters
        self._prefetcher = cold.disk.prefetcher
        self._inbox: deque[Ints] = deque(maxlen=_MAX_WAITING)
        self._overdue = False  # a call has passed the inbox by
        self._looked_up = False  # since the last announcement
        self._fetches: deque[_Fetch] = deque()
        self._tickets = itertools.count(1)
        self._witnesses: Ints = np.empty(0, np.int64)  # a sample of the rows that landed last
        self._period_calls = self._period_ids = 0
        self._awaited = Awaited(self._prefetcher.awaited, cold.family)
        cold.before_write = self._awaited.forget

    def announce(self, ids: Ints, turn: Turn) -> None:
        """The only call that needs no lock. `turn` takes it, in the background, to work ahead."""
        self._turn = turn
        room = self._prefetcher.unplanned.allowed(self._cold.family) // 8 - self._count_unplanned()
        if room > 0:
            self._inbox.append(ids if len(ids) <= room else ids[:room].copy())
            self._count_unplanned()
            # In a steady loop a lookup comes next, and should not have to wait for the planning.
            steady = self._looked_up and len(self._fetches) > 1
            self.active, self._looked_up = True, False
            if not steady:
                self._wake()

    def plan(self, *, all_cached: bool) -> None:
        """Mark the announced records that are cached. The others wait for `start_reads`."""
        self._overdue = False
        for _ in range(len(self._inbox)):
            _, ids, sightings, _ = Batch.of(self._inbox.popleft())
            for arena in (self._rows, self._counters):
                if arena.size:
                    slots = arena.find(ids)[0]
                    expected.add(arena.expected, slots, sightings)
                    missing = np.flatnonzero(slots < 0)
                    ids, sightings = ids[missing], sightings[missing]
            if len(ids) and not all_cached and len(self._fetches) < _MAX_WAITING:
                self._queue_fetches(self._awaited.add(ids, sightings))
        self._count_unplanned()

    def plan_if_urgent(self, *, all_cached: bool) -> None:
        """Before a call. If reads are under way, the background gets a chance to plan instead."""
        if self._inbox and (self._overdue or not self._fetches):
            self.plan(all_cached=all_cached)
            self.start_reads()
        self._overdue = bool(self._inbox)

    def fetched_for(self, ids: Ints) -> Landing | None:
        """Finish the reads that these uncached ids wait for, and those before them.

        Those whose reads have not started lose their tickets, since the caller reads them now.
        """
        tickets = self._awaited.tickets(ids)
        last = tickets.max(initial=0)
        due = [fetch.ticket for fetch in self._fetches if fetch.read and fetch.ticket <= last]
        self._awaited.forget(ids[tickets > max(due, default=0)])
        if not due:
            return None
        landing = self.collect(len(due))
        self.start_reads()
        return landing

    def is_due(self, in_use: int) -> bool:
        """Whether the oldest read is done, and its rows can land without doing harm.

        In a full cache they must not wait long, so those that landed last have to be in use by
        now. Nor may they push out other announced rows, or the `in_use` that await an update.
        """
        if not (self._fetches and self._fetches[0].read and self._fetches[0].read.ready):
            return False
        rows, size = self._rows, len(self._fetches[0].ids)
        if rows.size + size <= rows.capacity:
            return True
        slots = rows.find(self._witnesses)[0]
        if 2 * np.count_nonzero(rows.expected[slots[slots >= 0]]) > len(slots):
            return False
        sample = rows.expected[: rows.size : 1 + rows.size // _SAMPLED_SLOTS]
        announced = rows.size * int(np.count_nonzero(sample)) // max(1, len(sample))
        return 2 * announced + size + in_use <= rows.capacity

    def collect(self, count: int) -> Landing:
        """Finish the oldest reads. That makes room for `start_reads`."""
        found: tuple[list[Records], list[Records]] = [], []
        sightings: tuple[list[Ints], list[Ints]] = [], []
        for _ in range(count):
            fetch = self._fetches.popleft()
            for kind, records in enumerate(self._finish(fetch)):
                current, announced = self._awaited.claim(records["id"].copy(), fetch.ticket)
                found[kind].append(records if current.all() else select(records, current))
                sightings[kind].append(announced)
            self._awaited.issue(self._awaited.holding(fetch.ids, fetch.ticket), ABSENT)
        rows, counters = (parts[0] if count == 1 else joined(parts) for parts in found)
        self._witnesses = rows["id"][:: 1 + len(rows) // _WITNESSES].copy()
        return Landing(Chunk(rows, counters), (*map(np.concatenate, sightings),))

    def start_reads(self) -> None:
        """In order, as far as there is memory for their records."""
        family, held = self._cold.family, 0
        allowed = self._prefetcher.fetched.allowed(family)
        for fetch in self._fetches:
            size_bytes = len(fetch.ids) * self._rows.dtype.itemsize
            if fetch.read is None:
                if held + size_bytes > allowed:
                    break
                fetch.read = self._prefetcher.start(self._cold.read_here, fetch.ids, self._wake)
            held += size_bytes
        self._prefetcher.fetched.hold(family, held)

    def not_absent(self, ids: Ints) -> Ints:
        """Those of the ids that the disk tier may have."""
        return ids[self._awaited.tickets(ids) != ABSENT] if len(self._awaited) else ids

    def arrived(self, batch: Batch, slots: Ints) -> None:
        """After a lookup has promoted its records: they are no longer expected."""
        expected.subtract(self._rows.expected, slots, batch.sightings)
        rowless = np.flatnonzero(slots < 0)
        if len(rowless):
            ids, counters = batch.distinct[rowless], self._counters
            expected.subtract(counters.expected, counters.find(ids)[0], batch.sightings[rowless])
            self._awaited.forget(ids)
        self._period_calls += 1
        self._period_ids += len(slots)
        cached = self._rows.size + self._counters.size
        if self._period_calls >= _PERIOD_CALLS and self._period_ids >= _PERIOD_CACHES * cached:
            self._age()
        self._looked_up = True
        if self._fetches or self._inbox:
            self._wake()

    def _count_unplanned(self) -> int:
        count = sum(map(len, self._inbox.copy()))
        self._prefetcher.unplanned.hold(self._cold.family, 8 * count)
        return count

    def _wake(self) -> None:
        if self._turn:
            self._prefetcher.ask_turn(self._turn)

    def _queue_fetches(self, ids: Ints) -> None:
        """A long announcement is fetched in pieces, from its start."""
        size = max(1, self._prefetcher.fetched.limit_bytes // 2 // self._rows.dtype.itemsize)
        for start in range(0, len(ids), size):
            fetch = _Fetch(next(self._tickets), np.sort(ids[start : start + size]))
            self._awaited.issue(fetch.ids, fetch.ticket)
            self._fetches.append(fetch)

    def _finish(self, fetch: _Fetch) -> Chunk:
        assert fetch.read is not None
        try:
            return Chunk.joined(fetch.read.finish())
        except EmberstoreError:  # a hint never raises: the call that needs these ids reads again
            self._awaited.forget(self._awaited.holding(fetch.ids, fetch.ticket))
            return Chunk(np.empty(0, self._rows.dtype), np.empty(0, HEADER))

    def _age(self) -> None:
        self._period_calls = self._period_ids = 0
        self._awaited.age()
        while self._fetches and not len(
            self._awaited.holding(self._fetches[0].ids, self._fetches[0].ticket)
        ):
            if read := self._fetches.popleft().read:
                read.cancel()
        self.start_reads()
        marks = [expected.age(a.expected[: a.size]) for a in (self._rows, self._counters)]
        if not (any(marks) or len(self._awaited) or self._fetches):
            self.active = False
            if self._inbox:  # only now, since `announce` may have run meanwhile
                self.active = True
