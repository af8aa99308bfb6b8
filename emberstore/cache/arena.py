"""A set of records in memory, found by id."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from emberstore._base.record import Bools, Bytes, Floats, Ints, Records, as_matrix
from emberstore.cache import index
from emberstore.cache.forecast import Forecast
from emberstore.cache.pages import Pages
from emberstore.cache.simd import LINE_BYTES

MAX_RECORDS = 2**31 - 1
_ENTRIES_PER_RECORD = 2
_MARK_BYTES = 2
_MAX_SPARE_BYTES = 16 << 20
_SWEEP_SLOTS = 1 << 20


def slot_bytes(record_bytes: int) -> int:
    """All that one cached record costs: itself, its share of the index and its two marks."""
    return record_bytes + _ENTRIES_PER_RECORD * index.ENTRY_BYTES + _MARK_BYTES


class Arena:
    """Records in slots 0 to `size` - 1, with an index over them and two marks for each.

    `capacity` guides how memory is reserved. It is the caller who keeps to it, so a batch can
    exceed it for the length of a call. Slots stay valid until `removals` changes.
    """

    records: Records
    words: index.Words  # the same memory as `records`, in the form that kernels take
    dirty: Bools
    expected: Bytes  # see expected.py

    def __init__(
        self, record_dtype: np.dtype[np.void], capacity: int, huge_pages: bool = True
    ) -> None:
        self.dtype = record_dtype
        self.capacity = capacity
        self.size = 0
        self.removals = 0
        self.hand = 0  # where the replacement policy looks next
        self.forecast: Forecast | None = None  # and what it has learned
        self._huge_pages = huge_pages
        self.pages = Pages(0, huge_pages)
        self._mark_pages = [Pages(0, huge_pages) for _ in range(_MARK_BYTES)]
        self._make_views(0)
        self._rebuild_index(_ENTRIES_PER_RECORD)

    @property
    def used_bytes(self) -> int:
        return self.size * (self.dtype.itemsize + _MARK_BYTES) + self._entries.nbytes

    def cells(self, dtype: np.dtype[Any]) -> Floats:
        """The records as rows of floats, headers included."""
        return self.words.view(dtype)

    def find(self, ids: Ints, out: Ints | None = None) -> tuple[Ints, int]:
        """Each id's slot or -1, and how many are missing."""
        slots = np.empty(len(ids), np.int64) if out is None else out
        return slots, index.find(self._entries, self.words, ids, slots)

    def take(self, slots: Ints) -> Records:
        return self.records.take(slots)

    def append(self, records: Records, *, dirty: bool) -> Ints:
        """Add records whose ids are not here yet, and return their slots."""
        start, stop = self.size, self.size + len(records)
        if stop > start:
            self._reserve(stop)
            self.words[start:stop].reshape(-1)[:] = records.view(np.int64)
            self.dirty[start:stop], self.expected[start:stop] = dirty, 0
            index.insert(self._entries, self.words, start, stop)
            self.size = stop
        return np.arange(start, stop)

    def replace(self, slots: Ints, records: Records) -> None:
        """Put clean records whose ids are not here yet in place of others. No other one moves."""
        if len(slots):
            self.removals += 1
            index.replace(self._entries, self.words, slots, as_matrix(records, "int64"))
            self.dirty[slots], self.expected[slots] = False, 0

    def remove(self, slots: Ints) -> None:
        """Remove distinct slots. Other records move to fill them."""
        if len(slots):
            self.removals += 1
            marks = self.dirty.view(np.uint8), self.expected
            index.remove(self._entries, self.words, marks, self.size, np.sort(slots))
            self.size -= len(slots)

    def sweep(self) -> Iterator[slice]:
        """All slots in ranges of bounded size, last first, so that the caller may remove some."""
        for stop in range(self.size, 0, -_SWEEP_SLOTS):
            yield slice(max(0, stop - _SWEEP_SLOTS), stop)

    def release_spare(self) -> None:
        """Give back what an outsize batch or a mass removal left unused."""
        wanted = self._slots_for(self.size)
        if len(self.records) > min(2 * wanted, self._slots_for(self.capacity)):
            self._resize(wanted)
        entries = self._entries_for(self.size)
        if len(self._entries) > min(4 * entries, self._entries_for(self.capacity)):
            self._rebuild_index(entries)

    def _slots_for(self, size: int) -> int:
        # Some spare slots let a full cache take a batch's misses without remapping each time.
        spare = min(self.capacity // 8, _MAX_SPARE_BYTES // self.dtype.itemsize)
        return max(size, min(2 * size + 64, self.capacity + spare))

    def _entries_for(self, size: int) -> int:
        return _ENTRIES_PER_RECORD * max(size, min(2 * size + 64, self.capacity))

    def _reserve(self, size: int) -> None:
        if size > MAX_RECORDS:
            raise MemoryError(f"a cache holds {MAX_RECORDS} rows at most; set a lower capacity")
        if size > len(self.records):
            self._resize(self._slots_for(size))
        if 3 * size > 2 * len(self._entries):
            self._rebuild_index(self._entries_for(size))

    def _resize(self, slots: int) -> None:
        del self.records, self.words, self.dirty, self.expected
        self.pages.resize(slots * self.dtype.itemsize + LINE_BYTES)  # a stream reads past a row
        for pages in self._mark_pages:
            pages.resize(slots)
        self._make_views(slots)

    def _make_views(self, slots: int) -> None:
        memory = self.pages.view(slots * self.dtype.itemsize)
        self.records = memory.view(self.dtype)
        self.words = memory.view(np.int64).reshape(slots, self.dtype.itemsize // 8)
        dirty, self.expected = (pages.view(slots) for pages in self._mark_pages)
        self.dirty = dirty.view(np.bool_)

    def _rebuild_index(self, entries: int) -> None:
        size_bytes = entries * index.ENTRY_BYTES
        memory = Pages(size_bytes, self._huge_pages).view(size_bytes)
        self._entries = memory.view(np.uint32).reshape(entries, 2)
        index.insert(self._entries, self.words, 0, self.size)
