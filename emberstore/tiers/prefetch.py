"""What a table does about announced ids: it keeps those it has, and fetches the others.

An announcement waits until it is near: as near as the buffer has room for its records, and the
cache for its marks. Then it is planned, read and landed. Until then it only steers the replacement
policy, so looking far ahead pins no row and reads none too early.

Reads run in the background without the table's lock.
Planning and landing need it, and are done by whoever has it when they are due: a background
thread while the table is idle, or else the next call. None of this can change a result.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from emberstore._base.record import HEADER, Bools, Chunk, Ints, select
from emberstore._base.threads import Job
from emberstore.cache import policy
from emberstore.cache.arena import MAX_RECORDS, Arena, slot_bytes
from emberstore.cache.batch import Batch
from emberstore.errors import EmberstoreError
from emberstore.tiers.announcements import Announcements
from emberstore.tiers.disk import DiskTable
from emberstore.tiers.runtime import Runtime, Share

_NO_TICKET, _ABSENT = 0, -1
_ENTRY = np.dtype([("id", "i8"), ("ticket", "i8"), ("sightings", "i4"), ("renewed", "i4")])
_ID_BYTES = slot_bytes(_ENTRY.itemsize) + 8  # an id is also in its fetch

_MIN_NEAR, _MAX_NEAR = 2, 256  # with two, one is read while the other is looked up
_MAX_FETCHES = 1024
_MIN_KNOWN, _MAX_EARLY_SHARE = 3, 1 / 5  # see `Prefetcher.is_due`
_LANDED_SAMPLE, _SAMPLED_SLOTS = 32, 512
# An announcement lapses after one to two periods. A period has to last this long by both measures.
_PERIOD_CALLS, _PERIOD_CACHES = 256, 4


class _InFlight:
    """The announced ids that a table does not have in memory, and what it knows of each.

    An id is here with the ticket of the read that will fetch it, or with `_ABSENT` if that read
    found nothing. Any write of the id to the disk tier takes it out, and a read's result counts
    only for the ids that still hold its ticket. So a stale copy never replaces a newer record.

    Forgetting is always safe. Each change takes the entries away and puts them back when it is
    done, so one that is cut short forgets them all.
    """

    def __init__(self, share: Share, family: str) -> None:
        self._share, self._family = share, family
        self._entries: Arena | None = None

    def __len__(self) -> int:
        return self._entries.size if self._entries else 0

    @property
    def is_half_full(self) -> bool:
        return 2 * len(self) * _ID_BYTES > self._share.allowed(self._family)

    def add(self, ids: Ints, sightings: Ints) -> Ints:
        """Note distinct ids. Returns those that are new, as far as there is room."""
        entries = self._take()
        slots = entries.find(ids)[0]
        known = np.flatnonzero(slots >= 0)
        entries.records["sightings"][slots[known]] += sightings[known]
        entries.records["renewed"][slots[known]] = True
        room = self._share.allowed(self._family) // _ID_BYTES - entries.size
        fresh = np.flatnonzero(slots < 0)[: max(0, room)]
        records = np.zeros(len(fresh), _ENTRY)
        records["id"], records["sightings"], records["renewed"] = ids[fresh], sightings[fresh], True
        entries.append(records, dirty=False)
        self._put_back(entries)
        return ids[fresh]

    def tickets(self, ids: Ints) -> Ints:
        if not (self._entries and self._entries.size):
            return np.full(len(ids), _NO_TICKET)
        slots = self._entries.find(ids)[0]
        return np.where(slots >= 0, self._entries.records["ticket"][slots], _NO_TICKET)

    def holding(self, ids: Ints, ticket: int) -> Ints:
        held: Ints = ids[self.tickets(ids) == ticket]
        return held

    def issue(self, ids: Ints, ticket: int) -> None:
        entries = self._take()
        slots = entries.find(ids)[0]
        entries.records["ticket"][slots[slots >= 0]] = ticket
        self._put_back(entries)

    def claim(self, ids: Ints, ticket: int) -> tuple[Bools, Ints]:
        """Which of these ids still hold the ticket, and their sightings. They are forgotten."""
        entries = self._take()
        slots = entries.find(ids)[0]
        holding = slots >= 0
        holding[holding] = entries.records["ticket"][slots[holding]] == ticket
        slots = slots[holding]
        sightings = entries.records["sightings"][slots].astype(np.int64)
        entries.remove(slots)
        self._put_back(entries)
        return holding, sightings

    def forget(self, ids: Ints) -> None:
        if len(self):
            entries = self._take()
            slots = entries.find(ids)[0]
            entries.remove(slots[slots >= 0])
            self._put_back(entries)

    def age(self) -> None:
        """Forget the ids that were not announced since the last call."""
        entries = self._take()
        entries.remove(np.flatnonzero(entries.records["renewed"][: entries.size] == 0))
        entries.records["renewed"][: entries.size] = False
        self._put_back(entries)

    def _take(self) -> Arena:
        entries, self._entries = self._entries, None
        return entries or Arena(_ENTRY, MAX_RECORDS, huge_pages=False)

    def _put_back(self, entries: Arena) -> None:
        entries.release_spare()
        self._share.hold(self._family, entries.size * _ID_BYTES)
        self._entries = entries


@dataclass(eq=False)
class _Fetch:
    ticket: int
    announcement: int
    ids: Ints
    read: Job[Chunk] | None = None  # None while it waits for memory
    found: Chunk | None = None  # once the read is finished


@dataclass
class Landing:
    """Fetched records that are still current, and how often each was announced."""

    records: Chunk
    sightings: tuple[Ints, ...]


class Prefetcher:
    def __init__(
        self,
        family: str,
        arenas: tuple[Arena, Arena],
        disk: DiskTable,
        runtime: Runtime,
        folder: Path,
    ) -> None:
        self.active = False  # whether anything is announced; if not, calls skip this class
        self.announcements = Announcements(family, runtime, folder)
        self._family, (self._rows, self._counters) = family, arenas
        self._disk, self._runtime = disk, runtime
        self._work_ahead: Callable[[], None] | None = None
        self._overdue = False  # whether a call has passed waiting announcements by
        self._looked_up = False  # whether a lookup has come since the last announcement
        self._served_by: int | None = None  # the announcement of most of this call's misses
        self._fetches: deque[_Fetch] = deque()
        self._tickets = itertools.count(1)
        self._landed_sample: Ints = np.empty(0, np.int64)  # of the rows that landed last
        self._period_calls = self._period_ids = 0
        self._in_flight = _InFlight(runtime.in_flight, family)

    def announce(self, ids: Ints, work_ahead: Callable[[], None]) -> None:
        """This alone needs no lock. `work_ahead` will take it in the background, to do the rest."""
        self._work_ahead = work_ahead
        self.announcements.put(ids)
        # In a steady loop a lookup comes next, and should not have to wait for the planning.
        steady = self._looked_up and len(self._fetches) > 1
        self.active, self._looked_up = True, False
        if not steady:
            self._wake()

    def plan(self, *, all_cached: bool) -> None:
        """Mark the cached records of the near announcements. The others wait for `start_reads`."""
        self._overdue, announcements = False, self.announcements
        while announcements.waiting and self._make_room():
            self.active = True  # writes cancel tickets only once this is set; `announce` may lag
            _, ids, sightings, _ = announcements.take()
            for arena in (self._rows, self._counters):
                if arena.size:
                    slots = arena.find(ids)[0]
                    policy.expect(arena.expected, slots, sightings)
                    missing = np.flatnonzero(slots < 0)
                    ids, sightings = ids[missing], sightings[missing]
            if len(ids) and not all_cached and len(self._fetches) < _MAX_FETCHES:
                self._queue_fetches(self._in_flight.add(ids, sightings))
        if not all_cached:
            announcements.extend_horizon(self._room)

    def plan_if_urgent(self, *, all_cached: bool) -> None:
        """Plan at the start of a call, unless reads are under way and the planner has time."""
        announcements, self._served_by = self.announcements, None
        if announcements.waiting and (self._overdue or not (self._fetches and announcements.near)):
            self.plan(all_cached=all_cached)
            self.start_reads()
        self._overdue = announcements.waiting > 0

    def fetched_for(self, ids: Ints) -> Landing | None:
        """Finish the reads that these uncached ids wait for.

        A read that is mostly for later calls gives only these ids, since the rest would have to
        wait in the cache. Those whose reads have not started lose their tickets, since the caller
        reads them now.
        """
        tickets = self._in_flight.tickets(ids)
        numbers, counts = np.unique(tickets[tickets > 0], return_counts=True)
        wanted, landings = dict(zip(numbers.tolist(), counts.tolist(), strict=True)), []
        fetches = [fetch for fetch in self._fetches if fetch.ticket in wanted]
        if len(fetches) < len(wanted):  # Ctrl-C has lost a fetch, and left its tickets
            lost = wanted.keys() - {fetch.ticket for fetch in fetches}
            self._in_flight.forget(ids[np.isin(tickets, [*lost])])
        for fetch in fetches:
            if 2 * wanted[fetch.ticket] > len(ids):
                self._served_by = fetch.announcement
            if fetch.read is None:
                self._in_flight.forget(ids[tickets == fetch.ticket])
            elif 2 * wanted[fetch.ticket] >= len(fetch.ids):
                landings.append(self._collect(fetch))
            else:
                landings.append(self._collect_part(fetch, ids[tickets == fetch.ticket]))
        if not landings:
            return None
        self.start_reads()
        sightings = zip(*(landing.sightings for landing in landings), strict=True)
        records = Chunk.joined([landing.records for landing in landings])
        return Landing(records, (*map(np.concatenate, sightings),))

    def is_due(self, in_use: int) -> bool:
        """Whether the oldest read is done, and its rows can land without doing harm.

        In a full cache they must not wait long, so they have to be for the next lookup, and those
        that landed last have to be in use by now. Nor may they push out other announced rows, or
        the `in_use` that await an update. To land beside those makes the cache smaller by a batch,
        so that is done only if it is little, and enough is known ahead to make up for it.
        """
        fetch = self._next_fetch()
        if not (fetch and fetch.read and (fetch.found or fetch.read.ready)):
            return False
        fetch.found = self._finish(fetch)
        rows, size, near = self._rows, len(fetch.found.rows), self.announcements.near
        if self.announcements.waiting and near and fetch.announcement == near[-1].number:
            return False  # its lookup's misses will tell how far the lookups have come
        if not size or rows.size + size <= rows.capacity:
            return True
        if fetch.announcement > self.announcements.passed + 1:
            return False
        known = len(self.announcements.near) + self.announcements.waiting
        if in_use and (known < _MIN_KNOWN or size + in_use > _MAX_EARLY_SHARE * rows.capacity):
            return False
        slots = rows.find(self._landed_sample)[0]
        if 2 * np.count_nonzero(rows.expected[slots[slots >= 0]]) > len(slots):
            return False
        sample = rows.expected[: rows.size : 1 + rows.size // _SAMPLED_SLOTS]
        announced = rows.size * int(np.count_nonzero(sample)) // max(1, len(sample))
        return 2 * announced + size + in_use <= rows.capacity

    def collect_due(self) -> Landing:
        """Finish the read that `is_due`. That makes room for `start_reads`."""
        fetch = self._next_fetch()
        assert fetch is not None
        return self._collect(fetch)

    def start_reads(self) -> None:
        """Start the fetches' reads in order, as far as there is memory for their records."""
        family, held = self._family, 0
        allowed = self._runtime.fetched.allowed(family)
        for fetch in self._fetches:
            size_bytes = len(fetch.ids) * self._rows.dtype.itemsize
            if fetch.read is None:
                if held + size_bytes > allowed:
                    break
                fetch.read = self._runtime.read_ahead(self._disk.read_here, fetch.ids, self._wake)
            held += size_bytes
        self._runtime.fetched.hold(family, held)

    def cancel(self, ids: Ints) -> None:
        """Cancel the tickets of ids that are about to be written, since their reads are stale."""
        self._in_flight.forget(ids)

    def not_absent(self, ids: Ints) -> Ints:
        """Those of the ids that the disk tier may have."""
        return ids[self._in_flight.tickets(ids) != _ABSENT] if len(self._in_flight) else ids

    def arrived(self, batch: Batch, slots: Ints) -> None:
        """Stop expecting the records that a lookup has just promoted."""
        policy.fulfil(self._rows.expected, slots, batch.sightings)
        rowless = np.flatnonzero(slots < 0)
        if len(rowless):
            ids, counters = batch.distinct[rowless], self._counters
            policy.fulfil(counters.expected, counters.find(ids)[0], batch.sightings[rowless])
            self._in_flight.forget(ids)
        self.announcements.follow(batch, self._served_by)
        self._period_calls += 1
        self._period_ids += len(slots)
        cached = self._rows.size + self._counters.size
        if self._period_calls >= _PERIOD_CALLS and self._period_ids >= _PERIOD_CACHES * cached:
            self._age()
        self._looked_up = True
        if self._fetches or self.announcements.waiting:
            self._wake()

    def check(self, on_disk: Ints, cached: Ints) -> None:
        """Assert that nothing which is known or being read about an id is out of date."""
        assert self.active or not len(self._in_flight), "writes would cancel no read"
        self.announcements.check()
        tickets = self._in_flight.tickets(on_disk)
        assert _ABSENT not in tickets, "an id that is on disk is known as absent"
        assert not np.isin(on_disk[tickets > 0], cached).any(), "a cached record is being fetched"

    @property
    def _room(self) -> int:
        """How many records the cache holds."""
        return self._rows.capacity + self._counters.size

    def _make_room(self) -> bool:
        """Whether another announcement may come near. Reads that nobody came for give way to it."""
        near, passed = self.announcements.near, self.announcements.passed
        if len(near) >= _MIN_NEAR:
            marked = sum(announcement.distinct for announcement in near) + near[-1].distinct
            if len(near) >= _MAX_NEAR or 2 * marked > self._room:
                return False
        while self._buffer_is_full():
            if not (self._fetches and self._fetches[0].announcement <= passed):
                return len(near) < _MIN_NEAR
            self._drop_oldest()
        return True

    def _buffer_is_full(self) -> bool:
        size_bytes = sum(len(fetch.ids) for fetch in self._fetches) * self._rows.dtype.itemsize
        allowed = self._runtime.fetched.allowed(self._family)
        return size_bytes >= allowed or self._in_flight.is_half_full

    def _next_fetch(self) -> _Fetch | None:
        """The oldest that lookups have not passed by."""
        passed = self.announcements.passed
        return next((fetch for fetch in self._fetches if fetch.announcement > passed), None)

    def _wake(self) -> None:
        if self._work_ahead:
            self._runtime.schedule(self._family, self._work_ahead)

    def _queue_fetches(self, ids: Ints) -> None:
        """A long announcement is fetched in pieces, from its start."""
        size = max(1, self._runtime.fetched.limit_bytes // 2 // self._rows.dtype.itemsize)
        number = self.announcements.near[-1].number
        for start in range(0, len(ids), size):
            fetch = _Fetch(next(self._tickets), number, np.sort(ids[start : start + size]))
            self._in_flight.issue(fetch.ids, fetch.ticket)
            self._fetches.append(fetch)

    def _collect(self, fetch: _Fetch) -> Landing:
        self._fetches.remove(fetch)
        landing = self._claim(self._finish(fetch), fetch.ids, fetch.ticket)
        rows = landing.records.rows
        self._landed_sample = rows["id"][:: 1 + len(rows) // _LANDED_SAMPLE].copy()
        return landing

    def _collect_part(self, fetch: _Fetch, ids: Ints) -> Landing:
        """The fetch keeps the records of its other ids."""
        self._fetches.remove(fetch)  # if this is cut short, its ids are read again
        found = self._finish(fetch)
        landing = self._claim(found.where(lambda r: np.isin(r["id"], ids)), ids, fetch.ticket)
        fetch.ids = self._in_flight.holding(fetch.ids, fetch.ticket)
        if len(fetch.ids):
            fetch.found = found.where(lambda records: ~np.isin(records["id"], ids))
            self._fetches.insert(sum(f.ticket < fetch.ticket for f in self._fetches), fetch)
        return landing

    def _claim(self, found: Chunk, ids: Ints, ticket: int) -> Landing:
        """`found` is all that the disk tier had for these ids. Those that hold the ticket land."""
        current, sightings = [], []
        for records in found:
            holding, announced = self._in_flight.claim(records["id"].copy(), ticket)
            current.append(records if holding.all() else select(records, holding))
            sightings.append(announced)
        self._in_flight.issue(self._in_flight.holding(ids, ticket), _ABSENT)
        return Landing(Chunk(*current), (*sightings,))

    def _finish(self, fetch: _Fetch) -> Chunk:
        assert fetch.read is not None
        try:
            return fetch.found or Chunk.joined(fetch.read.finish())
        except EmberstoreError:  # a hint never raises: the call that needs these ids reads again
            self._in_flight.forget(self._in_flight.holding(fetch.ids, fetch.ticket))
            return Chunk(np.empty(0, self._rows.dtype), np.empty(0, HEADER))

    def _drop_oldest(self) -> None:
        fetch = self._fetches.popleft()
        self._in_flight.forget(self._in_flight.holding(fetch.ids, fetch.ticket))
        if fetch.read:
            fetch.read.cancel()

    def _age(self) -> None:
        self._period_calls = self._period_ids = 0
        announcements = self.announcements
        announcements.age()
        self._in_flight.age()
        while self._fetches and not len(
            self._in_flight.holding(self._fetches[0].ids, self._fetches[0].ticket)
        ):
            self._drop_oldest()
        self.start_reads()
        marks = [policy.lapse(a.expected[: a.size]) for a in (self._rows, self._counters)]
        if not (any(marks) or len(self._in_flight) or self._fetches or announcements.near):
            self.active = False
            if announcements.waiting:  # `announce` takes no lock, so it may have run just now
                self.active = True
