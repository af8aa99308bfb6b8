"""`Store.warm_up`: load the kernels, and cache the rows with the highest counts.

One scan tallies each table's counts in bins, which says from what count on its rows fit. A second
scan brings those in. So this takes no memory besides the caches.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.record import Ints
from emberstore.cache.arena import slot_bytes
from emberstore.store import rehearsal
from emberstore.store.table import TableHandle
from emberstore.tiers import carrying, shared
from emberstore.tiers.runtime import Resources

_BINS_PER_DOUBLING = 64
_BINS = 64 * _BINS_PER_DOUBLING
_TRIAL_IDS, _TRIAL_BYTES = 4096, 2 << 20


class _Claimant(NamedTuple):
    table: TableHandle
    rows: int
    row_bytes: int


def warm_up(
    tables: Sequence[TableHandle],
    resources: Resources,
    open_store: Callable[..., Any],
    *,
    fill: bool,
) -> None:
    rehearsal.rehearse(
        [table._settings for table in tables],
        open_store,
        reader=any(table.read_only for table in tables),
        budget=resources.budget is not None,
    )
    for claimants, room_bytes in _groups(tables, resources) if fill else ():
        _fill(claimants, room_bytes)
    for table in tables:
        with table._using() as live:
            live.residency.disk.load_indexes()
        if table._is_shared:
            _try_lookups(table)


def _groups(
    tables: Sequence[TableHandle], resources: Resources
) -> Iterator[tuple[list[_Claimant], int]]:
    """Tables that draw on the same memory, and its size."""
    sharing, pool_bytes = [], resources.budget.pool_bytes if resources.budget else 0
    for table in tables:
        with table._counting() as live:
            rows, quota = live.residency.rows, live.residency.quotas.get(live.residency.rows)
            claimant = _Claimant(table, live.state.rows, slot_bytes(rows.dtype.itemsize))
            capacity = quota.fixed if quota else rows.capacity
        if capacity is None:
            sharing.append(claimant)
        else:
            pool_bytes -= capacity * claimant.row_bytes
            yield [claimant], capacity * claimant.row_bytes
    yield sharing, max(0, pool_bytes)


def _fill(claimants: list[_Claimant], room_bytes: int) -> None:
    if sum(each.rows * each.row_bytes for each in claimants) <= room_bytes:
        for each in claimants:
            _bring_in(each, 0, each.rows)
        return
    tallies = np.zeros((len(claimants), _BINS), np.int64)
    for each, tally in zip(claimants, tallies, strict=True):
        for _, bins in _binned(each):
            tally += np.bincount(bins, minlength=_BINS)
    by_bin = np.array([each.row_bytes for each in claimants]) @ tallies
    from_top = by_bin[::-1].cumsum()[::-1]
    # This is the hottest bin that does not fit whole. Each table gets the same share of it.
    last = int(np.flatnonzero(from_top > room_bytes).max(initial=0))
    left_bytes, last_bytes = room_bytes - int(from_top[last] - by_bin[last]), int(by_bin[last])
    for each, tally in zip(claimants, tallies, strict=True):
        _bring_in(each, last, int(tally[last]) * left_bytes // max(1, last_bytes))


def _binned(claimant: _Claimant) -> Iterator[tuple[Ints, Ints]]:
    """Ascending ids, and the bin of each one's count for a byte of cache."""
    for batch in claimant.table.scan(["id", "count"]):
        counts = batch["count"].to_numpy()
        # Rows have from 2**5 to 2**20 bytes, so only a count of 0 is in the first bin.
        doublings = np.log2(1 + counts.clip(0) * (2**20 / claimant.row_bytes))
        bins = np.minimum(doublings * _BINS_PER_DOUBLING, _BINS - 1).astype(np.int64)
        yield batch["id"].to_numpy(), bins


def _bring_in(claimant: _Claimant, last_bin: int, from_last: int) -> None:
    """Cache the rows of all bins above the last, and so many of that one."""
    table = claimant.table
    with table._counting() as live:
        if live.residency.rows.size == live.state.rows:
            return
    for ids, bins in _binned(claimant):
        wanted = bins > last_bin
        ties = np.flatnonzero(bins == last_bin)[:from_last]
        wanted[ties], from_last = True, from_last - len(ties)
        # A writer's rows may change, so there the lock is held while they are read.
        with table._unlocked() if table.read_only else table._swept() as live:
            if not carrying.bring_in(live.residency, table._lock, ids[wanted]):
                return


def _try_lookups(table: TableHandle) -> None:
    """Have the memory for results mapped. These lookups are never finished, and so not counted."""
    with table._unlocked() as live:
        with table._lock:
            rows, row_bytes = live.residency.rows, live.dtype.itemsize * live.state.settings.dim
            ids = rows.records["id"][: min(rows.size, _TRIAL_IDS, _TRIAL_BYTES // row_bytes)].copy()
        for _ in range(2):
            with table._session.locks.lookups.share():
                shared.attempt(live, ids, None, None)
    table._read_shared(ids[:0], None)  # this one has nothing to count
