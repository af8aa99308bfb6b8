"""A reader's lookups, which do their work without the table's lock and so side by side.

A lookup reads the cache under a share of the arenas' lock, which only keeps records from moving.
It reads its misses from disk with no lock at all, since a reader's files never change. The table's
lock is for what is left: to count, to tell the policy, and to cache what was read.

A small lookup is one kernel, because threads lose more by passing the GIL round than by its work.
"""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import header
from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.cache import index, kernels, parallel, policy
from emberstore.cache.batch import Batch, Pooling, group_ids
from emberstore.cache.hit_density import add_use, is_hottest
from emberstore.tiers.residency import Fetched
from emberstore.tiers.table import Grouped, Lookup, TieredTable

_MAX_SMALL_IDS = 1 << 13  # a larger lookup is shared among the store's threads
_MAX_SMALL_BYTES = 2 << 20
_new = tuple.__new__  # A named tuple's own call takes twice as long, with the GIL held.


class Served(NamedTuple):
    """A lookup that needed only the cache."""

    lookup: Lookup
    hits: int
    removals: int  # the arena's, for as long as which the lookup's slots are valid


def attempt(
    table: TieredTable, ids: Ints, bags: Pooling | None, grouped: Grouped | None
) -> Served | Fetched | None:
    """The part of a lookup that needs no lock. `finish` does the rest, which with None is all."""
    residency, state = table.residency, table.state
    if residency.prefetcher.active:
        return None
    rows, settings, count, now = residency.rows, state.settings, len(ids), int(state.heat_clock)
    dim, dtype, fallback_slot = settings.dim, table.dtype, -1
    small = (
        not (bags or grouped) and count <= _MAX_SMALL_IDS and count * dim <= _MAX_SMALL_BYTES // 4
    )
    if small:
        vectors, work = np.empty((count, dim), dtype), np.empty((3, count), np.int64)
        groups, buckets = np.empty(count, np.int32), np.empty(4 << count.bit_length(), np.uint16)
    elif grouped:
        batch, vectors = grouped
    else:
        vectors, batch = parallel.room_for_vectors(ids, bags, dim, dtype), Batch.of(ids)
    with residency.readers.share():
        has_all, removals = rows.size == state.rows, rows.removals
        if small:
            reads_zeros = has_all and settings.fallback_id is None
            arrays = ids, buckets, work, groups, vectors
            size, missing = _look_up(
                rows.entries, rows.words, table.cells, now, reads_zeros, *arrays
            )
            batch, slots = (
                _new(Batch, (ids, work[0, :size], work[1, :size], groups)),
                work[2, :size],
            )
        else:
            slots, missing = parallel.find(table.runtime.workers, rows, batch.distinct)
        if missing and not has_all:
            wanted = residency.without_cached_counters(batch.distinct[slots < 0])
        elif not small or (missing and not reads_zeros):
            sources = slots
            if missing and settings.fallback_id is not None:
                fallback_slot = int(rows.find(np.array([settings.fallback_id]))[0][0])
                sources = slots.copy()
                sources[table.rowless(batch, slots)] = fallback_slot

            def note_use(some: slice) -> None:
                policy.warm(rows, slots[some], now)

            workers = table.runtime.workers
            parallel.gather(workers, table.cells, sources, batch, bags, vectors, note_use)
    if missing and not has_all:
        return Fetched(wanted, residency.disk.read(wanted))
    lookup = _new(Lookup, (batch, bags, slots, None, None, not missing, vectors, fallback_slot))
    return _new(Served, (lookup, len(slots) - missing, removals))


def finish(
    table: TieredTable,
    ids: Ints,
    bags: Pooling | None,
    grouped: Grouped | None,
    begun: Served | Fetched | None,
) -> Lookup:
    """Call with the table's lock held."""
    if not isinstance(begun, Served):
        return table.lookup(ids, None, bags, grouped, begun)
    lookup, hits, removals = begun
    table.count_lookup(lookup.batch, lookup.slots, hits)
    table.residency.note_shared_use(lookup.batch.distinct, lookup.slots, hits, removals)
    return lookup


@kernel
def _look_up(
    entries: index.Buckets,
    arena: index.Words,
    cells: Floats,
    now: int,
    reads_zeros: bool,
    ids: Ints,
    buckets: Any,
    work: Ints,
    groups: Any,
    vectors: Floats,
) -> Any:
    """Returns how many ids are distinct, and how many of those are not cached.

    If any is not, it leaves the heat and `vectors` alone, unless such an id `reads_zeros`.
    """
    distinct, sightings, slots = work[0], work[1], work[2]
    size = group_ids(ids, buckets, distinct, sightings, groups)
    missing = index.find(entries, arena, distinct[:size], slots)
    if reads_zeros or not missing:
        for slot in slots[:size]:
            # A write would take a hot row out of the other cores' caches, and change nothing.
            if slot >= 0 and not is_hottest(header(arena, slot).heat, now):
                add_use(header(arena, slot), now)
        kernels.gather(cells, slots, groups, vectors, False)
    return size, missing
