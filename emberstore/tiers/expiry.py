"""The cold-time rules: demote rows that are idle, and delete those that are idle for longer."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.cache.arena import Arena
from emberstore.format.streams import chunk_records
from emberstore.format.words import WordBatch
from emberstore.tiers.disk import DiskView
from emberstore.tiers.residency import NO_SLOTS, Residency, Sweep

Hold = Callable[[], contextlib.AbstractContextManager[None]]  # the table's lock, for one slice

# Each of these takes some milliseconds.
_SLOTS_PER_HOLD, _IDS_PER_HOLD = 1 << 16, 8192
# An id that has been used since costs a read for nothing, as much as to scan some 32 records.
_RECORDS_PER_READ, _MIN_READS = 32, 1 << 14


def demote_idle(table: Residency, now: int, hold: Hold = contextlib.nullcontext) -> None:
    limit = table.state.settings.demote_after_secs
    if limit is not None:
        for arena in table.arenas:
            _each_idle(arena, _cutoff(now, limit), hold, functools.partial(table.demote, arena))


def begin(table: Residency, now: int) -> Sweep:
    """From here on the table behaves as if its expired records were gone. `finish` must follow."""
    limit = table.state.settings.max_cold_secs
    return table.begin_sweep(checks.INT64_MIN if limit is None else _cutoff(now, limit))


def finish(table: Residency, now: int, hold: Hold, check: Callable[[], None]) -> None:
    """Delete the doomed records and demote the idle ones, while other calls use the table.

    The cache goes first. Whatever is doomed after that is in the disk tier, even if it has been
    cached again, since a doomed record never changes. `hold` and `check` may raise to stop this.
    """
    if sweep := table.sweep:
        _each_idle(table.rows, sweep.cutoff, hold, lambda s: table.expire_slots(s, NO_SLOTS))
        _each_idle(table.counters, sweep.cutoff, hold, lambda s: table.expire_slots(NO_SLOTS, s))
        for ids in _candidates(table, sweep, hold, check):
            with hold():
                table.peek(ids)  # this deletes those whose current record is doomed
        for ids in _old_words(table, sweep, hold, check):
            with hold():
                table.expire_words(ids)
        with hold():
            table.sweep = None
    demote_idle(table, now, hold)


def _cutoff(now: int, limit_secs: int) -> int:
    """A record last seen before this has been idle for more than the limit."""
    return max(now - limit_secs, checks.INT64_MIN)


def _each_idle(arena: Arena, cutoff: int, hold: Hold, remove: Callable[[Ints], object]) -> None:
    """Go through the slots from the top. A record only moves down, so none is missed."""
    stop, most = arena.size, chunk_records(arena.dtype)
    while stop > 0:
        with hold():
            stop = min(stop, arena.size)
            start = max(0, stop - _SLOTS_PER_HOLD)
            slots = start + np.flatnonzero(arena.records["last_seen"][start:stop] < cutoff)
            stop = int(slots[-most]) if len(slots) > most else start
            remove(slots[-most:])


def _candidates(
    table: Residency, sweep: Sweep, hold: Hold, check: Callable[[], None]
) -> Iterator[Ints]:
    """The ids on disk that may be doomed, in full slices, since each waits for the lock."""
    with contextlib.ExitStack() as stack:
        with hold():
            if table.all_cached and table.traffic.disk_reads == sweep.disk_reads:
                return
            view = stack.enter_context(contextlib.closing(table.disk.freeze()))
        size = min(4 * chunk_records(table.rows.dtype), _IDS_PER_HOLD)
        waiting = np.empty(0, np.int64)
        for ids in _old_ids(table, sweep, view):
            check()
            waiting = np.concatenate([waiting, ids])
            while len(waiting) >= size:
                yield np.unique(waiting[:size])
                waiting = waiting[size:]
        yield np.unique(waiting)


def _old_ids(table: Residency, sweep: Sweep, view: DiskView) -> Iterator[Ints]:
    """The index of times also lists replaced records. If those are many, a scan takes over."""
    limit = max((table.state.rows + table.state.waiting) // _RECORDS_PER_READ, _MIN_READS)
    listed = sweep.rows + sweep.counters
    for ids in view.seen_between(sweep.start, sweep.cutoff):
        for start in range(0, len(ids), _MIN_READS):
            if listed - sweep.rows - sweep.counters > limit:
                yield from (chunk.where(sweep.dooms).ids for chunk in view.scan())
                return
            yield (part := ids[start : start + _MIN_READS])
            listed += len(part)


def _old_words(
    table: Residency, sweep: Sweep, hold: Hold, check: Callable[[], None]
) -> Iterator[Ints]:
    """The ids of the learned words whose time has passed since the last sweep.

    Most have a record by now, and go with that, so each word is looked at only once.
    """
    if not table.state.learned:  # a word that is learned from now on is not doomed
        return
    with contextlib.ExitStack() as stack:
        with hold():
            view = stack.enter_context(contextlib.closing(table.disk.freeze()))
        size = min(4 * chunk_records(table.rows.dtype), _IDS_PER_HOLD)
        for ids in view.learned_between(sweep.start, sweep.cutoff):
            check()
            yield from (ids[start : start + size] for start in range(0, len(ids), size))


def clamp_times(table: Residency, now: int) -> int:
    """Bring every `last_seen` that is later than `now` back to it. Returns how many were."""
    count = 0
    with table.health.changing:
        for chunk in table.scan():
            ahead = chunk.where(lambda records: records["last_seen"] > now)
            table.set_last_seen(ahead, now)
            count += ahead.size
        for learned in table.disk.freeze().learned() if table.state.learned else ():
            late = learned.take(learned.headers["last_seen"] > now)
            bare = late.take(~np.isin(late.ids, table.recorded(late.ids)))
            if bare.size:
                table.put_learned(WordBatch.of(bare.ids, bare.words, now), bare)
                table.note_touch()
            count += bare.size
    return count
