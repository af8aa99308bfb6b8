"""The cold-time rules: demote rows that are idle, and delete those that are idle for longer."""

import numpy as np

from emberstore._base import checks
from emberstore._base.record import Chunk, Ints, oldest_use, select
from emberstore.cache.arena import Arena
from emberstore.format.streams import chunk_records
from emberstore.tiers.residency import Residency


def demote_idle(table: Residency, now: int) -> None:
    limit = table.state.settings.demote_after_secs
    if limit is not None:
        for arena in table.arenas:
            for part in arena.sweep():
                table.demote(arena, _seen_before(arena, part, _cutoff(now, limit)))


def delete_expired(table: Residency, now: int) -> None:
    state = table.state
    if state.settings.max_cold_secs is None:
        return
    cutoff = _cutoff(now, state.settings.max_cold_secs)
    if state.oldest_seen >= cutoff:
        return
    # The disk goes first, because only that part can meet damage; but a partial sweep cannot be
    # taken back, so the whole of it is one change.
    with table.health.changing:
        oldest_on_disk = checks.INT64_MAX if table.all_cached else _sweep_disk(table, cutoff)
        table.note_oldest(min(oldest_on_disk, _sweep_cache(table, cutoff)))


def _cutoff(now: int, limit_secs: int) -> int:
    """A record last seen before this has been idle for more than the limit."""
    return max(now - limit_secs, checks.INT64_MIN)


def _seen_before(arena: Arena, part: slice, cutoff: int) -> Ints:
    slots: Ints = part.start + np.flatnonzero(arena.records["last_seen"][part] < cutoff)
    return slots


def _sweep_disk(table: Residency, cutoff: int) -> int:
    """Delete expired records that are not cached. Returns a bound on the oldest that is left."""
    oldest = checks.INT64_MAX
    for chunk in table.disk.scan():
        doomed = []
        for records in chunk:
            old = select(records, records["last_seen"] < oldest)  # no other can be due or oldest
            ids, seen = old["id"].copy(), old["last_seen"]
            # The disk's copy of a cached record may be out of date.
            current = (table.rows.find(ids)[0] < 0) & (table.counters.find(ids)[0] < 0)
            doomed.append(select(old, current & (seen < cutoff)))
            oldest = int(seen.min(initial=oldest, where=current & (seen >= cutoff)))
        table.erase(Chunk(*doomed))
    return oldest


def _sweep_cache(table: Residency, cutoff: int) -> int:
    """Delete expired records that are cached. Returns when the oldest that is left was seen."""
    for arena in table.arenas:
        for part in arena.sweep():
            # They go from the top down, so that removing some does not move the others.
            slots, size = _seen_before(arena, part, cutoff)[::-1], chunk_records(arena.dtype)
            for start in range(0, len(slots), size):
                doomed = arena.take(slots[start : start + size])
                none = doomed[:0]
                table.erase(Chunk(doomed, none) if arena is table.rows else Chunk(none, doomed))
    return min(oldest_use(arena.records[: arena.size]) for arena in table.arenas)


def clamp_times(table: Residency, now: int) -> int:
    """Bring every `last_seen` that is later than `now` back to it. Returns how many were."""
    count = 0
    with table.health.changing:
        for chunk in table.scan():
            ahead = chunk.where(lambda records: records["last_seen"] > now)
            table.set_last_seen(ahead, now)
            count += ahead.size
    return count
