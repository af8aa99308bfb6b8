"""Where a table's records are, how they move between the tiers, and how many there are.

`Residency` alone adds, moves and removes a table's records, and it alone writes the `TableState`.
It keeps these invariants between calls, and `Residency.check` asserts them:

1. An id has a row, a counter or nothing; the padding id has nothing. Its current record is in the
   cache if it is cached, and then in one of the two arenas only. Otherwise it is in the disk tier.
2. A cached record that is not dirty equals the one in the disk tier, but for its heat.
3. Each arena is within its capacity. Counters have their own, so they never displace a row. Under a
   memory budget a capacity is what the arena's quota holds, or one record if that is nothing.
4. A prefetched record lands only if its id was neither written nor cached since it was announced.
5. `rows`, `waiting`, `words` and `learned` count the current rows, counters, imported words and
   learned words of all tiers. No id has two words.
6. No record was last seen before `oldest_seen`, unless the pending sweep dooms it or it is the
   fallback row, and none is stamped later than `change`. So it is with a learned word whose id has
   no record.
7. For each base, present or pending, that tracks changes and whose `noted` is not -1, the disk tier
   has noted for its chain the id of each of its records that changed since that snapshot.
8. No call is given a record that the pending sweep dooms: whoever meets one deletes it. It also
   dooms the old learned words without a record, and no id is given a record while it has one.
9. `known_words` has entries only for ids that have a word.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from emberstore._base import checks, interrupts
from emberstore._base.record import (
    HEADER,
    Bools,
    Chunk,
    Ints,
    Records,
    changed_since,
    existed_at,
    joined,
    oldest_use,
    select,
)
from emberstore.cache import kernels, parallel, policy
from emberstore.cache.arena import MAX_RECORDS, Arena, slot_bytes
from emberstore.cache.known_words import KnownWords
from emberstore.format.layout import headers_of
from emberstore.format.manifest import TableState, TrackedBase
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Changes, TableInfo, counted
from emberstore.format.words import NO_WORDS, WordBatch
from emberstore.tiers.budget import Quota
from emberstore.tiers.disk import DiskTable, DiskTier, DiskView
from emberstore.tiers.prefetch import Landing, Prefetcher
from emberstore.tiers.runtime import Runtime

MAX_CACHED_COUNTERS = 1 << 20
_SHED_BYTES = 8 << 20  # given back to a budget in one go, which takes some milliseconds
NO_SLOTS = np.empty(0, np.int64)
# To note an id, read its record and forget it again costs as much as to scan some 32 records. Past
# that share of the table, a scan costs no more than the writes that made it necessary.
_RECORDS_PER_NOTE, _MIN_NOTES = 32, 4096


@dataclass
class Traffic:
    hits: int = 0
    misses: int = 0
    disk_reads: int = 0
    prefetched: int = 0
    disk_writes: int = 0
    demotions: int = 0


@dataclass
class Sweep:
    """An eviction, whose records count as deleted from its call on, and how many it has met."""

    start: int  # no record was last seen before this
    cutoff: int
    change: int  # a clock that steps back can give a later record a time before the cutoff
    disk_reads: int  # the table's, at the call; each later one may bring a doomed record back
    fallback_id: int | None
    rows: int = 0
    counters: int = 0
    words: int = 0  # those that went without a record

    def dooms(self, records: Records) -> Bools:
        doomed: Bools = (records["last_seen"] < self.cutoff) & ~changed_since(records, self.change)
        return doomed if self.fallback_id is None else doomed & (records["id"] != self.fallback_id)


@dataclass(eq=False)
class PendingBase:
    """A snapshot that is being written, and what the table's state will say if it succeeds."""

    chain: int
    base: TrackedBase
    view: DiskView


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
    except ValueError:  # the former capacity is too small for one of these rows
        return settings
    return kept


class Residency:
    """The caller holds the table's lock, and makes each visible change under `health.changing`."""

    def __init__(self, state: TableState, disk: DiskTier, runtime: Runtime) -> None:
        self.state, self.runtime, self.health = state, runtime, runtime.health
        self.traffic = Traffic()
        self.sweep: Sweep | None = None
        self.expired = 0  # the rows that sweeps have deleted since the table was opened
        self._pending: list[PendingBase] = []
        record, huge_pages = state.settings.layout.record, runtime.resources.huge_pages
        self.rows, self.counters = Arena(record, 1, huge_pages), Arena(HEADER, 1, huge_pages)
        self.disk = DiskTable(disk, state)  # others only read from it
        self.known_words = KnownWords()
        self.prefetcher = Prefetcher(state.family, self.arenas, self.disk, runtime, disk.path)
        self._budget = budget = runtime.resources.budget
        self.quotas: dict[Arena, Quota] = {}  # empty without a budget
        if budget:
            counts = (lambda: state.rows), (lambda: state.waiting)
            for arena, count in zip(self.arenas, counts, strict=True):
                size = slot_bytes(arena.dtype.itemsize)
                self.quotas[arena] = Quota(size, count, budget.pool_bytes)
        self.configure(state.settings)

    @property
    def arenas(self) -> tuple[Arena, Arena]:
        return self.rows, self.counters

    @property
    def all_cached(self) -> bool:
        """Whether every record is cached, so that a miss is a new id and needs no disk read."""
        return self.rows.size == self.state.rows and self.counters.size == self.state.waiting

    @property
    def owes(self) -> bool:
        """Whether the budget wants memory back, which each `trim` gives a part of."""
        return any(quota.held > quota.limit for quota in self.quotas.values())

    @property
    def _tracking(self) -> list[tuple[int, TrackedBase]]:
        """The bases, present and pending, that a delta could follow, each with its chain."""
        bases = [*self.state.bases.items(), *((p.chain, p.base) for p in self._pending)]
        return [(chain, base) for chain, base in bases if base.tracks_changes]

    @property
    def _newest_base(self) -> int:
        """The change number that NEW_BIT and deletions go by.

        A delta on an older base lists some ids as deleted that it never had, which does no harm.
        """
        if not (self.state.bases or self._pending):
            return 0
        return max((base.snapshot_change for _, base in self._tracking), default=-1)

    def configure(self, settings: TableSettings) -> None:
        """Take new settings with the same row layout. `trim` must follow."""
        if (former := self.state.settings.fallback_id) not in (None, settings.fallback_id):
            # Sweeps have passed over that row, which can expire from now on.
            row = self.peek(np.array([former])).rows
            self.state.oldest_seen = min(self.state.oldest_seen, oldest_use(row))
        if settings.max_cold_secs != self.state.settings.max_cold_secs:
            self.known_words.clear()  # without expiry, no word is ever marked as used again
        self.state.settings = settings
        capacity = min(capacity_rows(settings) or MAX_RECORDS, MAX_RECORDS)
        if budget := self._budget:
            is_fixed = self.state.table_id in budget.fixed_tables
            budget.fix(self.quotas[self.rows], capacity if is_fixed else None)
        elif capacity != self.rows.capacity:
            self.rows.capacity, self.rows.forecast = capacity, None
            self.counters.capacity = min(capacity, MAX_CACHED_COUNTERS)

    # These move records between the tiers. None changes what a user can see.

    def promote(self, ids: Ints) -> tuple[Ints, int]:
        """Cache the records of distinct ids, even beyond capacity: `trim` must follow.

        Returns the slots of their rows, -1 where there is none, and how many were cached before.
        """
        self.runtime.claim_threads()
        if self.prefetcher.active:
            self.prefetcher.plan_if_urgent(all_cached=self.all_cached)
        slots, misses = parallel.find(self.runtime.workers, self.rows, ids)
        if misses and not self.all_cached:
            missing = np.flatnonzero(slots < 0)
            if self.prefetcher.active and (landing := self.prefetcher.fetched_for(ids[missing])):
                self._land(landing, slots[slots >= 0])
                slots[missing] = self.rows.find(ids[missing])[0]
                missing = missing[slots[missing] < 0]
            if len(missing) and (found := self._read_uncached(ids[missing])).size:
                self._cache(found, slots[slots >= 0])
                slots[missing] = self.rows.find(ids[missing])[0]
        if self.sweep and self.expire_cached(ids):
            slots, missing_now = self.rows.find(ids)
            misses = max(misses, missing_now)
        if self._budget and self._budget.contended:
            self._log_uses(self.rows, ids[slots >= 0] if misses else ids)
            if misses and (self.counters.size or self.state.settings.admission):
                rowless = ids[slots < 0]
                self._log_uses(self.counters, rowless[self.counters.find(rowless)[0] >= 0])
        return slots, len(ids) - misses

    def announce(self, ids: Ints, work_ahead: Callable[[], None]) -> None:
        """This needs no lock. It does nothing while no row is on disk or about to go there."""
        fits = self.rows.size + len(ids) <= self.rows.capacity
        if self._budget and self.quotas[self.rows].fixed is None:
            fits |= not self._budget.contended
        if len(ids) and not (self.all_cached and fits):
            self.prefetcher.announce(ids, work_ahead)

    def work_ahead(self, in_use: Callable[[], Ints]) -> None:
        """Do between calls what the next ones would have to do for announced ids."""
        self.runtime.claim_threads()
        if self.owes:
            self.trim(in_use())
        self.prefetcher.plan(all_cached=self.all_cached)
        while self.prefetcher.is_due(len(spared := in_use())):
            self._land(self.prefetcher.collect_due(), spared)
            self.trim(spared)
        self.prefetcher.plan(all_cached=self.all_cached)  # landing has made room in the buffer
        # Reads start last, or they would compete for the cores while this holds the table's lock.
        self.prefetcher.start_reads()

    def preload(self, rows: Records, heat_clock: float) -> None:
        """Cache current rows as far as there is room. Their heat goes by another cache's clock."""
        self.state.heat_clock = heat_clock
        unseen = select(rows, self.rows.find(rows["id"].copy())[0] < 0)
        self._ask_for(self.rows, self.rows.size + len(unseen))
        self.rows.append(unseen[: self.rows.capacity - self.rows.size], dirty=False)

    def trim(self, in_use: Ints) -> None:
        """Demote the coldest records until both arenas fit, sparing the rows `in_use` if it can."""
        for arena, spared in ((self.rows, in_use), (self.counters, NO_SLOTS)):
            if self._budget:
                self._ask_for(arena, arena.size)
                if self.quotas[arena].held > self.quotas[arena].limit:
                    self._shed(arena, spared)
                    continue
            if arena.size > arena.capacity:
                excess = arena.size - arena.capacity
                self.demote(arena, self._victims(arena, excess, spared))

    def demote(self, arena: Arena, slots: Ints) -> None:
        self._write_back(arena, slots[arena.dirty[slots]])
        with self.health.changing:
            arena.remove(slots)
            arena.release_spare()
        if arena is self.rows:
            self.traffic.demotions += len(slots)

    def flush(self) -> None:
        """Hand every dirty record to the disk tier, and keep it cached."""
        for arena in self.arenas:
            for part in arena.sweep():
                self.flush_part(arena, part)

    def flush_part(self, arena: Arena, part: slice) -> int:
        """Returns the bytes of the records that were dirty."""
        slots = part.start + np.flatnonzero(arena.dirty[: arena.size][part])
        self._write_back(arena, slots)
        return len(slots) * arena.dtype.itemsize

    def advance_heat_clock(self, used: Ints) -> None:
        """End a batch for the replacement policy, once the use of these slots has been noted."""
        policy.learn(self.rows, used, self.state.heat_clock)
        cached = max(self.rows.size, self.counters.size)
        self.state.heat_clock = policy.advance(self.state.heat_clock, len(used), cached)

    # These read records wherever they are.

    def peek(self, ids: Ints) -> Chunk:
        """Copies of the records of distinct ids, in any order, leaving them where they are."""
        self.expire_cached(ids)
        row_slots, counter_slots = (arena.find(ids)[0] for arena in self.arenas)
        rows = self.rows.take(row_slots[row_slots >= 0])
        counters = self.counters.take(counter_slots[counter_slots >= 0])
        if self.all_cached:
            return Chunk(rows, counters)
        found = self._read_uncached(ids[row_slots < 0])
        if (sweep := self.sweep) and self._expire(found.where(sweep.dooms)):
            found = found.where(lambda records: ~sweep.dooms(records))
        return Chunk.joined([Chunk(rows, counters), found])

    def recorded(self, ids: Ints) -> Ints:
        """Those of some distinct ids that have a row or a counter."""
        self.expire_cached(ids)
        cached = self.rows.find(ids)[0] >= 0
        return np.concatenate([ids[cached], self.peek(ids[~cached]).ids])

    def read_learned(self, ids: Ints) -> WordBatch:
        """The learned words of distinct ids, in any order."""
        if self.sweep and self.state.learned:
            self.expire_words(ids)
        return self.disk.read_learned(ids) if self.state.learned else NO_WORDS

    def expire_words(self, ids: Ints) -> None:
        """Delete the doomed among the learned words of distinct ids."""
        self._expire_words(ids[~np.isin(ids, self.recorded(ids))])

    def scan(self) -> Iterator[Chunk]:
        """Every record as of this call, in the order of their ids and in bounded memory."""
        self.flush()
        return counted(self.disk.scan(), self.state.info)

    # These change what a user can see. Only they change `len(table)`.

    def moment(self, now: int) -> kernels.Moment:
        state = self.state
        return kernels.Moment(now, state.change, self._newest_base, int(state.heat_clock))

    def mark_used(self, arena: Arena, slots: Ints, sightings: Ints, now: int) -> None:
        parallel.for_slices(self.runtime.workers, self.marker(arena, slots, sightings, now), slots)

    def marker(
        self, arena: Arena, slots: Ints, sightings: Ints, now: int
    ) -> Callable[[slice], None]:
        """`mark_used`, for slices of the slots on any thread. The caller has to cover them all."""
        if arena.keepers:
            arena.before_change(slots)
        if self._budget and self._budget.contended and arena is self.rows and len(sightings):
            self.quotas[arena].demand.log.trained += len(slots)
        moment = self.moment(now)
        return lambda some: kernels.mark_used(
            arena.words, arena.dirty, slots[some], sightings[some], moment
        )

    def add_rows(self, rows: Records, counter_slots: Ints, now: int) -> Ints:
        """Cache new rows in place of their counters, if they had any. Returns their slots."""
        if self.sweep:
            self._expire_words(rows["id"][counter_slots < 0])
        state, slots = self.state, self.rows.append(rows, dirty=True)
        if len(rows):
            replaced = counter_slots[counter_slots >= 0]
            self.counters.remove(replaced)
            state.rows += len(rows)
            state.waiting -= len(replaced)
            self._log_uses(self.rows, rows["id"], created=True)
            state.oldest_seen = min(state.oldest_seen, now)
        return slots

    def add_counters(self, headers: Records, now: int) -> Ints:
        """Cache counters for ids that had no record. Returns their slots."""
        if self.sweep:
            self._expire_words(headers["id"])
        self.state.waiting += len(headers)
        self._log_uses(self.counters, headers["id"], created=True)
        self.state.oldest_seen = min(self.state.oldest_seen, now)
        return self.counters.append(headers, dirty=True)

    def put_rows(self, rows: Records, replaced: Chunk) -> None:
        """Write rows straight to the disk tier, in place of the records that their ids have now."""
        if self.sweep:
            self._expire_words(rows["id"][~np.isin(rows["id"], replaced.ids)])
        rows["stamp"] = self.state.change << 1
        self._write_through(rows)
        self._uncache(replaced.ids)
        self.state.rows += len(rows) - len(replaced.rows)
        self.state.waiting -= len(replaced.counters)
        self.note_change()

    def set_last_seen(self, current: Chunk, now: int) -> None:
        """Rewrite copies of current records with this time, even if theirs is later."""
        if current.size:
            for records in current:
                is_new = ~existed_at(records, self._newest_base)
                records["last_seen"], records["stamp"] = now, self.state.change << 1 | is_new
                self._write_through(records)
            self._uncache(current.ids)
            self.note_touch()

    def put_words(self, batch: pa.RecordBatch, among: Ints | None = None) -> None:
        """Import words, in place of any that their ids have."""
        self.known_words.clear()
        if self.state.learned:
            self._forget(self.disk.read_learned(batch["id"].to_numpy()))
        self.state.words += self.disk.put_words(batch, among)
        self.state.words_change = self.state.change

    def put_learned(self, batch: WordBatch, replaced: WordBatch) -> None:
        """Write learned words, in place of those that their ids have now."""
        state = self.state
        batch.headers["stamp"] = state.change << 1
        self.known_words.remove(replaced.ids)
        self.disk.write_learned(batch)
        state.learned += batch.size - replaced.size
        state.learned_bytes += batch.word_bytes - replaced.word_bytes
        state.oldest_seen = min(state.oldest_seen, oldest_use(batch.headers))
        self._note_words(batch.ids)

    def erase(self, doomed: Chunk) -> None:
        """Delete from every tier. Only the headers are read, and they must be current."""
        if doomed.size:
            self._erase(doomed)
            self.note_change()

    def begin_sweep(self, cutoff: int) -> Sweep:
        """Doom the records that were last seen before this. The caller has to meet them all."""
        state = self.state
        reads, fallback_id = self.traffic.disk_reads, state.settings.fallback_id
        sweep = Sweep(state.oldest_seen, cutoff, state.change, reads, fallback_id)
        if state.oldest_seen < cutoff:
            self.sweep, state.oldest_seen = sweep, cutoff
            self.end_period()
        return sweep

    def expire_cached(self, ids: Ints) -> bool:
        """Delete the doomed among the cached records of distinct ids. Returns whether any was."""
        if not self.sweep:
            return False
        found = (arena.find(ids)[0] for arena in self.arenas)
        return self.expire_slots(*(slots[slots >= 0] for slots in found))

    def expire_slots(self, row_slots: Ints, counter_slots: Ints) -> bool:
        assert self.sweep is not None
        old = (
            headers_of(arena.take(slots[arena.records["last_seen"][slots] < self.sweep.cutoff]))
            for arena, slots in zip(self.arenas, (row_slots, counter_slots), strict=True)
        )
        return self._expire(Chunk(*old).where(self.sweep.dooms))

    def load(
        self,
        chunks: Iterable[Chunk],
        words: Iterable[pa.RecordBatch] = (),
        learned: Iterable[WordBatch] = (),
    ) -> None:
        """Fill an empty table, which nobody can see yet, from streams in the order of the ids."""
        state = self.state

        def counting_records(chunk: Chunk) -> Chunk:
            state.rows += len(chunk.rows)
            state.waiting += len(chunk.counters)
            state.oldest_seen = min(state.oldest_seen, *map(oldest_use, chunk))
            return chunk

        def counting_words(batch: pa.RecordBatch) -> pa.RecordBatch:
            state.words += len(batch)
            return batch

        self.disk.load(map(counting_records, chunks))
        self.disk.load_words(map(counting_words, words))
        self._load_learned(learned)

    def apply_learned(self, changes: Iterable[WordBatch], *, whole: bool) -> None:
        """The part of a delta that has learned words: their changes, or with `whole` all."""
        self.known_words.clear()
        if whole:
            self._load_learned(changes)
        for batch in () if whole else changes:
            old, forgotten = self.read_learned(batch.ids), batch.forgotten
            gone = np.isin(old.ids, batch.ids[forgotten])
            self._forget(old.take(gone))
            self.put_learned(batch.take(~forgotten), old.take(~gone))

    def apply_delta(
        self, changes: Iterable[Changes], words: Iterable[pa.RecordBatch], outcome: TableInfo
    ) -> None:
        """Bring a replica of a delta's base up to that delta, given the counts that will result."""
        for chunk, deleted in changes:
            self._delete(deleted)
            for records in chunk:
                self._write_through(records)
            self._uncache(chunk.ids)
        for batch in words:  # between a table's whole copies, words are only added or replaced
            self.disk.put_words(batch, among=NO_SLOTS)  # the outcome has the count
        state = self.state
        state.rows, state.waiting, state.words = outcome.rows, outcome.waiting, outcome.words
        self.note_change(updates=outcome.updates)
        self.set_token(outcome.token)

    # These keep the numbers by which commits, snapshots and expiry tell what has changed.

    def note_change(self, *, updates: int | None = None) -> None:
        """Count a call that changed records, and if it is given set the number of updates."""
        self.state.revision += 1
        if updates is not None:
            self.state.updates = updates

    def note_touch(self) -> None:
        """Count a change of times alone, which keeps the state token."""
        self.state.revision += 1
        self.state.token_revision += 1

    def set_token(self, token: str) -> None:
        self.state.last_token, self.state.token_revision = token, self.state.revision

    def end_period(self) -> None:
        """Stamp later changes with a higher number than all earlier ones."""
        self.state.change += 1

    def start_tracking(self, chain: int, snapshot_id: str, *, converted: bool) -> None:
        """Count changes only from this snapshot, which holds the table as it is now."""
        state = self.state
        for former in state.bases:
            self.disk.freeze().forget_notes(former)
        state.bases = {chain: dataclasses.replace(state.new_base(snapshot_id), converted=converted)}
        self.end_period()

    def add_pending_base(self, chain: int, base: TrackedBase, view: DiskView) -> PendingBase:
        """Count changes from this snapshot too, which will hold the table as it is now."""
        self._pending.append(pending := PendingBase(chain, base, view))
        self.end_period()
        return pending

    def settle_base(self, pending: PendingBase, *, whole: bool) -> None:
        """Forget a pending base, or make it its chain's. Then no earlier one can be."""
        if pending in self._pending:
            position, chain = self._pending.index(pending), pending.chain
            earlier = (p for p in self._pending[:position] if not whole or p.chain != chain)
            self._pending = [*earlier, *self._pending[position + 1 :]]
            if whole:
                pending.view.forget_notes(chain)
                self.state.bases[chain] = pending.base

    def check(self) -> None:
        """Assert the invariants above. It moves no record, but holds them all in memory at once."""
        state, (on_disk, noted) = self.state, self.disk.read_all()
        cached = Chunk(*(arena.records[: arena.size] for arena in self.arenas))
        uncached = on_disk.where(lambda records: ~np.isin(records["id"], cached.ids))
        current = Chunk.joined([cached, uncached])
        assert len(np.unique(current.ids)) == current.size, "an id has two records"
        assert state.settings.padding_id not in current.ids.tolist(), "padding has a record"
        for arena, records, stored in zip(self.arenas, cached, on_disk, strict=True):
            slots = arena.find(records["id"].copy())[0]
            assert (slots == np.arange(arena.size)).all(), "the index does not find a record"
            clean = select(records, ~arena.dirty[: arena.size])
            assert _but_for_heat(clean) <= _but_for_heat(stored), "a clean record is not on disk"
            assert arena.size <= arena.capacity, "an arena is over its capacity"
            if quota := self.quotas.get(arena):
                assert arena.capacity <= max(1, quota.held), "an arena has more than its share"
        self.prefetcher.check(on_disk.ids, cached.ids)
        counts = len(current.rows), len(current.counters), sum(map(len, self.disk.words()))
        assert counts == (state.rows, state.waiting, state.words), "a count is wrong"
        for records in current:
            spared = select(records, ~self.sweep.dooms(records)) if self.sweep else records
            spared = select(spared, spared["id"] != state.settings.fallback_id)
            assert oldest_use(spared) >= state.oldest_seen, "expiry would pass over a record"
            assert (records["stamp"] >> 1 <= state.change).all(), "a stamp is ahead of the table"
        for chain, base in self._tracking:
            for records in on_disk if base.noted >= 0 else ():
                changed = records["id"][changed_since(records, base.snapshot_change)]
                assert np.isin(changed, noted[chain]).all(), "a delta would miss a record"
        self._check_words(current.ids)

    def _check_words(self, recorded: Ints) -> None:
        state, (learned, noted) = self.state, self.disk.read_all_learned()
        sizes = learned.size, learned.word_bytes
        assert sizes == (state.learned, state.learned_bytes), "the count of words is wrong"
        every = np.concatenate([learned.ids, *(batch["id"] for batch in self.disk.words())])
        assert len(np.unique(every)) == len(every), "an id has two words"
        assert np.isin(self.known_words.entries()[0], every).all(), "a word that is gone is known"
        bare = select(learned.headers, ~np.isin(learned.ids, recorded))
        spared = select(bare, ~self.sweep.dooms(bare)) if self.sweep else bare
        assert oldest_use(spared) >= state.oldest_seen, "expiry would pass over a word"
        for chain, base in self._tracking:
            if base.words_noted >= 0:
                changed = learned.ids[changed_since(learned.headers, base.snapshot_change)]
                assert np.isin(changed, noted[chain]).all(), "a delta would miss a word"

    def _load_learned(self, batches: Iterable[WordBatch]) -> None:
        state = self.state

        def counting(batch: WordBatch) -> WordBatch:
            state.learned += batch.size
            state.learned_bytes += batch.word_bytes
            state.oldest_seen = min(state.oldest_seen, oldest_use(batch.headers))
            return batch

        state.learned = state.learned_bytes = 0
        self.disk.load_learned(map(counting, batches))

    def _forget(self, learned: WordBatch) -> None:
        if learned.size:
            self.known_words.remove(ids := learned.ids)
            self.disk.delete_learned(ids)
            self.state.learned -= learned.size
            self.state.learned_bytes -= learned.word_bytes
            self._note_words(ids)

    def _expire_words(self, unrecorded: Ints) -> None:
        if self.sweep and self.state.learned and len(unrecorded):
            learned = self.disk.read_learned(unrecorded)
            if (doomed := self.sweep.dooms(learned.headers)).any():
                with self.health.changing:
                    self._forget(learned.take(doomed))
                    self.sweep.words += int(doomed.sum())

    def _note_words(self, ids: Ints) -> None:
        """Once a base's notes far outnumber the words, a delta is better off with all of those."""
        chains = set()
        for chain, base in self._tracking:
            if base.words_noted >= 0:
                base.words_noted += len(ids)
                if base.words_noted > 2 * self.state.learned + _MIN_NOTES:
                    base.words_noted = -1
                else:
                    chains.add(chain)
        for chain in chains if len(ids) else ():
            self.disk.note_learned(chain, ids)

    def _erase(self, doomed: Chunk) -> None:
        state, newest = self.state, self._newest_base
        if state.learned:
            self._forget(self.disk.read_learned(doomed.ids))
        self._delete(doomed.ids)
        self._note_deletions(doomed.where(lambda records: existed_at(records, newest)).ids)
        state.rows -= len(doomed.rows)
        state.waiting -= len(doomed.counters)

    def _expire(self, doomed: Chunk) -> bool:
        """The sweep's end counts as the change, since that is the same call on every shard."""
        if doomed.size and self.sweep:
            with self.health.changing:
                self._erase(doomed)
                self.expired += len(doomed.rows)
                self.sweep.rows += len(doomed.rows)
                self.sweep.counters += len(doomed.counters)
        return doomed.size > 0

    def _ask_for(self, arena: Arena, size: int) -> None:
        """Under a budget, raise the capacity toward this size if there is memory for that."""
        if budget := self._budget:
            quota = self.quotas[arena]
            if size > quota.limit or size > arena.capacity:
                if quota.refused_at != budget.changes:
                    budget.grow(quota, size)
                arena.capacity = max(1, quota.held)

    def _shed(self, arena: Arena, in_use: Ints) -> None:
        """Give the budget some of what this arena owes, once the system has that memory back."""
        assert self._budget is not None
        quota = self.quotas[arena]
        limit, step = quota.limit, max(1, _SHED_BYTES // quota.slot_bytes)
        held = min(quota.held, max(limit, min(quota.held, arena.size) - step))
        with interrupts.deferred:
            arena.capacity = max(1, held)
            if arena.size > arena.capacity:
                self.demote(arena, self._victims(arena, arena.size - arena.capacity, in_use))
            arena.release_all_spare(index_too=held == limit)
            self._budget.give_back(quota, held)

    def _log_uses(self, arena: Arena, distinct: Ints, *, created: bool = False) -> None:
        """Tell a contended budget what this arena is used for."""
        budget = self._budget
        if budget and budget.contended and (quota := self.quotas[arena]).fixed is None:
            log = quota.demand.log
            is_full = log.add(np.ascontiguousarray(distinct))
            log.created += created * len(distinct)
            budget.uses_to_review -= len(distinct)
            is_due = is_full or quota.heard_at != budget.roll_calls or budget.uses_to_review <= 0
            if is_due and not created:  # records are made where nothing may fail
                budget.hear(quota)

    def _victims(self, arena: Arena, count: int, in_use: Ints) -> Ints:
        outlook = self.prefetcher.announcements.horizon.outlook
        return policy.coldest(arena, count, in_use, self.state.heat_clock, outlook)

    def _land(self, landing: Landing, in_use: Ints) -> None:
        places = self._cache(landing.records, in_use)
        for arena, slots, sightings in zip(self.arenas, places, landing.sightings, strict=True):
            policy.expect(arena.expected, slots, sightings)
        self.traffic.disk_reads += landing.records.size
        self.traffic.prefetched += landing.records.size

    def _cache(self, found: Chunk, in_use: Ints) -> tuple[Ints, Ints]:
        """Add records from the disk tier and return their slots. No row `in_use` moves or leaves.

        In a full cache a row takes the slot of a victim that is demoted, which spares two copies.
        """
        rows, victims = self.rows, NO_SLOTS
        self._ask_for(rows, rows.size + len(found.rows))
        excess = rows.size + len(found.rows) - rows.capacity
        count = max(0, min(excess, len(found.rows), rows.size - len(in_use)))
        rows.reserve(len(found.rows) - count)
        self.counters.reserve(len(found.counters))
        if count:
            victims = self._victims(rows, count, in_use)
            self._write_back(rows, victims[rows.dirty[victims]])
            self.traffic.demotions += count
        with self.health.changing:
            rows.replace(victims, found.rows[:count])
            added = rows.append(found.rows[count:], dirty=False)
            counter_slots = self.counters.append(found.counters, dirty=False)
        return np.concatenate([victims, added]), counter_slots

    def _uncache(self, ids: Ints) -> None:
        """Drop the cached records of ids that have just been overwritten in the disk tier."""
        for arena in self.arenas:
            slots = arena.find(ids)[0]
            arena.remove(slots[slots >= 0])
            arena.release_spare()

    def _read_uncached(self, ids: Ints) -> Chunk:
        """The disk tier's records for ids that have no cached row."""
        if self.counters.size:
            ids = ids[self.counters.find(ids)[0] < 0]
        found = self.disk.read(self.prefetcher.not_absent(ids) if self.prefetcher.active else ids)
        self.traffic.disk_reads += found.size
        return found

    def _write_back(self, arena: Arena, slots: Ints) -> None:
        self._write(arena.records, slots)
        arena.dirty[slots] = False
        self.traffic.disk_writes += len(slots)

    def _write_through(self, records: Records) -> None:
        self._write(records, np.arange(len(records)))
        self.state.oldest_seen = min(self.state.oldest_seen, oldest_use(records))

    def _write(self, records: Records, positions: Ints) -> None:
        if len(positions):
            ids = records["id"][positions]
            if self.prefetcher.active:
                self.prefetcher.cancel(ids)
            if bases := [(chain, base) for chain, base in self._tracking if base.noted >= 0]:
                self._note_changes(bases, ids, records["stamp"][positions] >> 1)
            self.disk.write(ids, records, positions)

    def _note_changes(self, bases: list[tuple[int, TrackedBase]], ids: Ints, changes: Ints) -> None:
        wanted = {chain: np.zeros(len(ids), np.bool_) for chain, _ in bases}
        limit = max((self.state.rows + self.state.waiting) // _RECORDS_PER_NOTE, _MIN_NOTES)
        for chain, base in bases:
            changed = changes > base.snapshot_change
            base.noted += int(np.count_nonzero(changed))
            if base.noted > limit:
                base.noted = -1
            else:
                wanted[chain] |= changed
        for chain, changed in wanted.items():
            self.disk.note_changes(chain, ids[changed])

    def _note_deletions(self, ids: Ints) -> None:
        """A chain that is left behind would gather notes for ever, so it gives up at some point."""
        bases = self._tracking
        newest_chain = max(bases, key=lambda item: item[1].snapshot_change)[0] if bases else None
        for base in (base for chain, base in bases if chain != newest_chain):
            if len(ids) > base.deletions_left:
                base.snapshot_change = -1
            base.deletions_left = max(0, base.deletions_left - len(ids))
        for chain in {chain for chain, _ in self._tracking}:
            self.disk.note_deletions(chain, ids)

    def _delete(self, ids: Ints) -> None:
        self.prefetcher.cancel(ids)
        self.disk.delete(ids)
        self._uncache(ids)


def _but_for_heat(records: Records) -> set[bytes]:
    copies = joined([records])
    copies["heat"] = 0
    return set(copies.view(f"V{copies.itemsize}").tolist())
