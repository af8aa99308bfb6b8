"""Where a table's records are, and how they move between the cache and the disk tier.

These hold between calls:

1. An id has a row, a counter or nothing. Its current record is in the first of these that knows
   the id: the two arenas (never both), the write buffers from the newest, RocksDB.
2. A cached record that is not dirty equals the one in the disk tier, but for its heat.
3. Each arena is within its capacity. Counters have their own, so they never displace a row.
4. A fetched record is cached only if its id was not written since it was announced.
5. `state.rows` and `state.waiting` count the records in all tiers.

Nothing here but `mark_used` and `erase` changes what a user can see.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from emberstore._base import checks
from emberstore._base.record import HEADER, Chunk, Ints, existed_at
from emberstore.cache import expected, kernels, policy
from emberstore.cache.arena import MAX_RECORDS, Arena, slot_bytes
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.streams import counted
from emberstore.tiers import compute
from emberstore.tiers.cold import ColdTable
from emberstore.tiers.disk import Disk
from emberstore.tiers.lookahead import Landing, Lookahead
from emberstore.tiers.prefetcher import Turn
from emberstore.tiers.vocabulary import Vocabulary

MAX_CACHED_COUNTERS = 1 << 20
NO_SLOTS = np.empty(0, np.int64)


@dataclass
class Traffic:
    hits: int = 0
    misses: int = 0
    disk_reads: int = 0
    prefetched: int = 0
    disk_writes: int = 0
    demotions: int = 0


def capacity_rows(settings: TableSettings) -> int | None:
    if not isinstance(settings.capacity, str):
        return settings.capacity
    row_bytes = slot_bytes(settings.layout.record.itemsize)
    rows = checks.size_bytes("capacity", settings.capacity) // row_bytes
    if rows < 1:
        raise ValueError(
            f"capacity must hold at least one row of {row_bytes} bytes, not {settings.capacity!r}"
        )
    return rows


def carried_over(settings: TableSettings, former: TableSettings) -> TableSettings:
    """Settings read from disk, with what this process gave the table: functions and capacity."""
    settings = settings.with_functions_of(former)
    kept = dataclasses.replace(settings, capacity=former.capacity)
    try:
        capacity_rows(kept)
    except ValueError:  # too small for one of these rows
        return settings
    return kept


class Residency:
    def __init__(self, state: TableState, disk: Disk) -> None:
        self.state = state
        self.health = disk.health
        self.traffic = Traffic()
        record = state.settings.layout.record
        self.cold = ColdTable(disk, state.family, record)
        self.vocabulary = Vocabulary(disk, state.family)
        self.rows, self.counters = (
            Arena(d, 1, disk.resources.huge_pages) for d in (record, HEADER)
        )
        self.lookahead = Lookahead(self.cold, self.rows, self.counters)
        self.apply_capacity()

    @property
    def arenas(self) -> tuple[Arena, Arena]:
        return self.rows, self.counters

    @property
    def all_cached(self) -> bool:
        """If so, an id that misses the cache is new, and the disk need not be asked."""
        return self.rows.size == self.state.rows and self.counters.size == self.state.waiting

    def apply_capacity(self) -> None:
        self.rows.capacity = min(capacity_rows(self.state.settings) or MAX_RECORDS, MAX_RECORDS)
        self.counters.capacity = min(self.rows.capacity, MAX_CACHED_COUNTERS)
        self.trim(NO_SLOTS)

    def promote(self, ids: Ints) -> tuple[Ints, int]:
        """Cache the records of distinct ids, even beyond capacity: `trim` must follow.

        Returns the slots of their rows, -1 where there is none, and how many were cached before.
        """
        self.cold.disk.take_turn()
        if self.lookahead.active:
            self.lookahead.plan_if_urgent(all_cached=self.all_cached)
        slots, misses = compute.find(self.cold.disk.workers, self.rows, ids)
        if misses and not self.all_cached:
            missing = np.flatnonzero(slots < 0)
            if self.lookahead.active and (landing := self.lookahead.fetched_for(ids[missing])):
                self._land(landing, slots[slots >= 0])
                slots[missing] = self.rows.find(ids[missing])[0]
                missing = missing[slots[missing] < 0]
            if len(missing) and (found := self._read_uncached(ids[missing])).size:
                self._cache(found, slots[slots >= 0])
                slots[missing] = self.rows.find(ids[missing])[0]
        return slots, len(ids) - misses

    def announce(self, ids: Ints, turn: Turn) -> None:
        """Needs no lock. While nothing is on disk or about to go there, there is nothing to do."""
        if len(ids) and not (self.all_cached and self.rows.size + len(ids) <= self.rows.capacity):
            self.lookahead.announce(ids, turn)

    def work_ahead(self, in_use: Callable[[], Ints]) -> None:
        """Do between calls what the next ones would have to do for announced ids."""
        self.cold.disk.take_turn()
        self.lookahead.plan(all_cached=self.all_cached)
        while self.lookahead.is_due(len(spared := in_use())):
            self._land(self.lookahead.collect(1), spared)
            self.trim(spared)
        # Last, or the readers would compete for the cores while this holds the table's lock.
        self.lookahead.start_reads()

    def peek(self, ids: Ints) -> Chunk:
        """Copies of the records of distinct ids, in any order, leaving them where they are."""
        row_slots, counter_slots = (arena.find(ids)[0] for arena in self.arenas)
        rows = self.rows.take(row_slots[row_slots >= 0])
        counters = self.counters.take(counter_slots[counter_slots >= 0])
        if self.all_cached:
            return Chunk(rows, counters)
        found = self._read_uncached(ids[row_slots < 0])
        return Chunk.joined([Chunk(rows, counters), found])

    def moment(self, now: int) -> kernels.Moment:
        state = self.state
        return kernels.Moment(now, state.change, state.snapshot_change, int(state.heat_clock))

    def mark_used(self, arena: Arena, slots: Ints, sightings: Ints, now: int) -> None:
        compute.mark_used(self.cold.disk.workers, arena, slots, sightings, self.moment(now))

    def trim(self, in_use: Ints) -> None:
        """Demote the coldest records until both arenas fit, sparing the rows `in_use` if it can."""
        for arena, spared in ((self.rows, in_use), (self.counters, NO_SLOTS)):
            if arena.size > arena.capacity:
                excess = arena.size - arena.capacity
                self.demote(arena, policy.coldest(arena, excess, spared, self.state.heat_clock))

    def demote(self, arena: Arena, slots: Ints) -> None:
        self._write_back(arena, slots[arena.dirty[slots]])
        with self.health.changing:
            arena.remove(slots)
            arena.release_spare()
        if arena is self.rows:
            self.traffic.demotions += len(slots)

    def flush(self) -> None:
        """Queue every changed record, keeping it cached."""
        for arena in self.arenas:
            for part in arena.sweep():
                self._write_back(arena, part.start + np.flatnonzero(arena.dirty[part]))

    def stream(self) -> Iterator[Chunk]:
        """Every record as of this call, in the order of their ids and in bounded memory."""
        self.flush()
        return counted(self.cold.stream(), self.state.info)

    def erase(self, doomed: Chunk) -> None:
        """Delete from every tier. Only the headers are read, and they must be current."""
        if not doomed.size:
            return
        ids, state = doomed.ids, self.state
        in_snapshot = doomed.where(lambda records: existed_at(records, state.snapshot_change)).ids
        with self.health.changing:
            self.cold.delete(ids, remembered=in_snapshot if state.tracks_changes else ids[:0])
            self.uncache(ids)
            self.state.rows -= len(doomed.rows)
            self.state.waiting -= len(doomed.counters)
            self.state.revision += 1

    def uncache(self, ids: Ints) -> None:
        """Drop the cached records of ids that have just been overwritten in the disk tier."""
        for arena in self.arenas:
            slots = arena.find(ids)[0]
            arena.remove(slots[slots >= 0])
            arena.release_spare()

    def _land(self, landing: Landing, in_use: Ints) -> None:
        places = self._cache(landing.records, in_use)
        for arena, slots, sightings in zip(self.arenas, places, landing.sightings, strict=True):
            expected.add(arena.expected, slots, sightings)
        self.traffic.disk_reads += landing.records.size
        self.traffic.prefetched += landing.records.size

    def _cache(self, found: Chunk, in_use: Ints) -> tuple[Ints, Ints]:
        """Add records from the disk tier and return their slots. No row `in_use` moves or leaves.

        In a full cache a row takes its victim's slot, which spares a copy of each.
        """
        rows, victims = self.rows, NO_SLOTS
        excess = rows.size + len(found.rows) - rows.capacity
        if (count := min(excess, len(found.rows), rows.size - len(in_use))) > 0:
            victims = policy.coldest(rows, count, in_use, self.state.heat_clock)
            self._write_back(rows, victims[rows.dirty[victims]])
            self.traffic.demotions += count
        with self.health.changing:
            rows.replace(victims, found.rows[: len(victims)])
            added = rows.append(found.rows[len(victims) :], dirty=False)
            counter_slots = self.counters.append(found.counters, dirty=False)
        return np.concatenate([victims, added]), counter_slots

    def _read_uncached(self, ids: Ints) -> Chunk:
        """The disk tier's records for ids that have no cached row."""
        if self.counters.size:
            ids = ids[self.counters.find(ids)[0] < 0]
        found = self.cold.read(self.lookahead.not_absent(ids))
        self.traffic.disk_reads += found.size
        return found

    def _write_back(self, arena: Arena, slots: Ints) -> None:
        self.cold.write(arena.records, slots)
        arena.dirty[slots] = False
        self.traffic.disk_writes += len(slots)
