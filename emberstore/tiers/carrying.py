"""Carrying a reader's cache over to its next commit, at the cost of what has changed.

A record can differ between two commits only if it is in a file that just one of them has. Those
ids, as far as they are cached, are read from the next commit while the former goes on serving. At
the switch the next table takes the former's arena, and overwrites the rows that did change.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from emberstore._base.record import Ints, Records, as_matrix, select
from emberstore.errors import EmberstoreError
from emberstore.format.streams import chunk_records
from emberstore.tiers.disk import Difference
from emberstore.tiers.residency import NO_SLOTS, Residency

# These are small enough that a lookup never waits long for a table's lock or for the GIL.
_SLOTS_PER_HOLD = 1 << 14
_MAX_IDS_PER_READ = 2048
# To list files' ids is worth it up to these multiples of the cache's bytes and of the table's. Past
# either, it is quicker to read again all that is cached of the files' ranges.
_LISTED_PER_CACHED, _LISTED_PER_STORED = 2, 1 / 2


class Carrying:
    """One table's way to the next commit. `close` must follow. `lock` is the table's."""

    def __init__(self, former: Residency, successor: Residency, lock: threading.RLock) -> None:
        self.former, self.successor, self.lock = former, successor, lock
        self.size_bytes = 0  # of the changed rows that it holds
        self._changed: list[Records] = []
        self._gone = [NO_SLOTS]
        self._difference = Difference(NO_SLOTS, NO_SLOTS, NO_SLOTS)
        self._was_whole = False

    def prepare(self, room_bytes: int) -> bool:
        """Read the cached rows that have changed. False if the cache cannot be carried over."""
        former, rows = self.former, self.former.rows
        with self.lock:
            # A snapshot that is being written would need a copy of each row that it has to read.
            if rows.keepers or former.state.settings.layout != self.successor.state.settings.layout:
                return False
            former.arrivals = []
            self._was_whole = 0 < rows.size == former.state.rows
            cached_bytes, disk = rows.used_bytes, self.successor.disk
        most_bytes = min(_LISTED_PER_CACHED * cached_bytes, _LISTED_PER_STORED * disk.size_bytes)
        self._difference = disk.difference(former.disk, int(most_bytes))
        suspects = self._difference.ids
        if len(self._difference.firsts):
            suspects = np.concatenate([NO_SLOTS, *self._cached_suspects()])
            suspects.sort()
        for ids in _in_parts(suspects, former):
            self._compare(ids[np.append(True, ids[1:] != ids[:-1])])
            if self.size_bytes > room_bytes:
                self.close()
                return False
        return True

    def switch(self) -> None:
        """Call with the table's lock held. Suspects that were cached meanwhile are dropped."""
        arrivals = np.concatenate([NO_SLOTS, *(self.former.arrivals or ())])
        gone = np.concatenate([*self._gone, arrivals[self._difference.covers(arrivals)]])
        self.successor.inherit(self.former, self._changed, np.unique(gone))

    def cache_added_rows(self) -> None:
        """After the switch, so that a table that was all cached stays so if it has the room."""
        table = self.successor
        if self._was_whole and table.rows.size < table.state.rows:
            with contextlib.suppress(EmberstoreError):  # a lookup of such a row meets it again
                parts: Iterable[Ints] = [self._difference.ids]
                if len(self._difference.firsts):
                    parts = (chunk.rows["id"].copy() for chunk in table.disk.scan())
                for ids in parts:
                    if not bring_in(table, self.lock, ids):
                        break

    def close(self) -> None:
        with self.lock:
            self.former.arrivals = None
        self._changed, self.size_bytes = [], 0

    def _cached_suspects(self) -> Iterator[Ints]:
        rows = self.former.rows
        # A record only ever moves to a lower slot, so this may meet one twice but misses none.
        for stop in range(rows.size, 0, -_SLOTS_PER_HOLD):
            with self.lock:
                ids = rows.words[: rows.size, 0][max(0, stop - _SLOTS_PER_HOLD) : stop].copy()
            yield ids[self._difference.covers(ids)]

    def _compare(self, ascending: Ints) -> None:
        with self.lock:
            slots = self.former.rows.find(ascending)[0]
            cached = self.former.rows.take(slots[slots >= 0])
        if len(ids := ascending[slots >= 0]):
            rows = self.successor.disk.read_here(ids).rows
            positions = ids.searchsorted(rows["id"])
            before = select(cached, positions)
            before["heat"] = rows["heat"]
            differs = (as_matrix(rows, "int64") != as_matrix(before, "int64")).any(axis=1)
            self._changed.append(select(rows, differs))
            self._gone.append(np.delete(ids, positions))
            self.size_bytes += self._changed[-1].nbytes


def bring_in(table: Residency, lock: threading.RLock, ascending: Ints) -> bool:
    """Cache the rows of these ids, but demote none. Returns whether there was room for all.

    It reads without the lock, so a writer has to hold that throughout.
    """
    for ids in _in_parts(ascending, table):
        with lock:
            ids = table.without_cached_counters(ids[table.rows.find(ids)[0] < 0])
        if len(ids):
            rows = table.disk.read_here(ids).rows
            with lock:
                if not table.preload(rows):
                    return False
    return True


def _in_parts(ids: Ints, table: Residency) -> Iterator[Ints]:
    """As many at a time as one read should take."""
    size = min(_MAX_IDS_PER_READ, chunk_records(table.rows.dtype))
    return (ids[start : start + size] for start in range(0, len(ids), size))
