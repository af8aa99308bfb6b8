"""A set of records in memory, found by id, and the pages that they lie on."""

import contextlib
import functools
import mmap
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from emberstore._base import interrupts
from emberstore._base.record import Bools, Bytes, Floats, Ints, Records, as_matrix
from emberstore.cache import index
from emberstore.cache.hit_density import Forecast
from emberstore.cache.simd import LINE_BYTES

MAX_RECORDS = 2**31 - 1
_ENTRIES_PER_RECORD = 2
_MARK_BYTES = 2
_MAX_SPARE_BYTES = 16 << 20
_SWEEP_SLOTS = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK = 18


def slot_bytes(record_bytes: int) -> int:
    """All that one cached record costs: itself, its share of the index and its two marks."""
    return record_bytes + _ENTRIES_PER_RECORD * index.ENTRY_BYTES + _MARK_BYTES


class Keeper(Protocol):
    """Someone who has yet to read some of an arena's records as they were at an earlier moment."""

    def keep(self, slots: Ints) -> None:
        """These records are about to change or leave. A slot may be -1."""

    def follow(self, former_size: int) -> None:
        """The records beyond the arena's size have moved into the slots of some that left."""


class Arena:
    """Records in slots 0 to `size` - 1, with an index over them and two marks for each.

    `capacity` guides how memory is reserved. It is the caller who keeps to it, so a batch can
    exceed it for the length of a call. Slots stay valid until `removals` changes.
    """

    records: Records
    words: index.Words  # the same memory as `records`, in the form that kernels take
    dirty: Bools  # whether a record has changed since the disk tier last got it
    expected: Bytes  # announced sightings that are still to come, as policy.py counts them

    def __init__(
        self, record_dtype: np.dtype[np.void], capacity: int, huge_pages: bool = True
    ) -> None:
        self.dtype = record_dtype
        self.capacity = capacity
        self.size = 0
        self.removals = 0
        self.keepers: tuple[Keeper, ...] = ()
        # Records come, go and move under this lock, so a keeper can read without the table's.
        self.lock = threading.RLock()
        self.hand = 0  # where the replacement policy looks next
        self.forecast: Forecast | None = None  # what that policy has learned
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

    def before_change(self, slots: Ints) -> None:
        """Call this before writing to any field but `heat`, if there are `keepers`."""
        with self.lock:
            for keeper in self.keepers:
                keeper.keep(slots)

    def reserve(self, more: int) -> None:
        """Make sure that so many records can be appended. If this raises, nothing has changed."""
        size = self.size + more
        if size > MAX_RECORDS:
            raise MemoryError(f"a cache holds {MAX_RECORDS} rows at most; set a lower capacity")
        if size > len(self.records):
            self._resize(self._slots_for(size))
        if 3 * size > 2 * len(self._entries):
            self._rebuild_index(self._entries_for(size))

    def append(self, records: Records, *, dirty: bool) -> Ints:
        """Add records whose ids are not here yet, and return their slots."""
        start, stop = self.size, self.size + len(records)
        if stop > start:
            self.reserve(len(records))
            self.words[start:stop].reshape(-1)[:] = records.view(np.int64)
            self.dirty[start:stop], self.expected[start:stop] = dirty, 0
            with self.lock:
                index.insert(self._entries, self.words, start, stop)
                self.size = stop
        return np.arange(start, stop)

    def replace(self, slots: Ints, records: Records) -> None:
        """Put clean records whose ids are not here yet in place of others. No other one moves."""
        if len(slots):
            self.removals += 1
            with self.lock:
                self.before_change(slots)
                index.replace(self._entries, self.words, slots, as_matrix(records, "int64"))
            self.dirty[slots], self.expected[slots] = False, 0

    def remove(self, slots: Ints) -> None:
        """Remove distinct slots. Other records move to fill them."""
        if len(slots):
            self.removals += 1
            marks = self.dirty.view(np.uint8), self.expected
            with self.lock:
                self.before_change(slots)
                index.remove(self._entries, self.words, marks, self.size, np.sort(slots))
                self.size -= len(slots)
                for keeper in self.keepers:
                    keeper.follow(self.size + len(slots))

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
        if len(self._entries) > min(4 * entries, self._entries_for(self.capacity) * 9 // 8):
            self._rebuild_index(entries)

    def release_all_spare(self, *, index_too: bool) -> None:
        """Give back all that lies beyond a capacity that was lowered.

        To shrink the index means to build it again, so a series of small steps need do that only
        now and then, and at its end.
        """
        if len(self.records) > (slots := max(self.size, self.capacity)):
            self._resize(slots)
        if index_too and len(self._entries) > self._entries_for(slots):
            self._rebuild_index(self._entries_for(self.size))

    def _slots_for(self, size: int) -> int:
        # Some spare slots let a full cache take a batch's misses without remapping each time.
        spare = min(self.capacity // 8, _MAX_SPARE_BYTES // self.dtype.itemsize)
        return max(size, min(2 * size + 64, self.capacity + spare))

    def _entries_for(self, size: int) -> int:
        return _ENTRIES_PER_RECORD * max(size, min(2 * size + 64, self.capacity))

    def _resize(self, slots: int) -> None:
        usable = min(slots, len(self.records))
        with interrupts.deferred, self.lock:
            del self.records, self.words, self.dirty, self.expected
            try:
                # A streamed copy of the last row reads to the end of its line of memory.
                self.pages.resize(slots * self.dtype.itemsize + LINE_BYTES)
                for pages in self._mark_pages:
                    pages.resize(slots)
                usable = slots
            finally:
                self._make_views(usable)

    def _make_views(self, slots: int) -> None:
        memory = self.pages.view(slots * self.dtype.itemsize)
        self.records = memory.view(self.dtype)
        self.words = memory.view(np.int64).reshape(slots, self.dtype.itemsize // 8)
        dirty, self.expected = (pages.view(slots) for pages in self._mark_pages)
        self.dirty = dirty.view(np.bool_)

    def _rebuild_index(self, entries: int) -> None:
        size_bytes = entries * index.ENTRY_BYTES
        memory = Pages(size_bytes, self._huge_pages).view(size_bytes)
        rebuilt = memory.view(np.uint32).reshape(entries, 2)
        with interrupts.deferred, self.lock:
            vars(self).pop("_entries", None)  # the old index goes before the new one takes memory
            index.insert(rebuilt, self.words, 0, self.size)
            self._entries = rebuilt


class Pages:
    """Zero-filled memory that is taken from the system as it is touched, and resized in place."""

    def __init__(self, size_bytes: int, huge: bool = True) -> None:
        self._huge = huge
        self._map = _new_map(_rounded(size_bytes), huge)

    def view(self, size_bytes: int) -> Bytes:
        return np.frombuffer(self._map, np.uint8, size_bytes)

    @property
    def size_bytes(self) -> int:
        return len(self._map)

    @property
    def on_huge_pages(self) -> bool:
        """Whether the map asks for huge pages, has room for one, and the system offers them."""
        return self._huge and self.size_bytes >= 2 * _HUGE_PAGE_BYTES and _system_has_huge_pages()

    def resize(self, size_bytes: int) -> None:
        """Keep the contents. Drop all views first, or this has to copy."""
        size_bytes = _rounded(size_bytes)
        try:
            self._map.resize(size_bytes)
        except (AttributeError, BufferError, OSError, SystemError):
            # A view is still alive, or the system has no mremap.
            fresh, kept = _new_map(size_bytes, self._huge), min(size_bytes, len(self._map))
            fresh[:kept] = memoryview(self._map)[:kept]
            self._map = fresh


@functools.cache
def _system_has_huge_pages() -> bool:
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


def _rounded(size_bytes: int) -> int:
    # Linux aligns a map for huge pages if its length is a multiple of theirs.
    unit = _HUGE_PAGE_BYTES if size_bytes >= 4 * _HUGE_PAGE_BYTES else mmap.PAGESIZE
    return max(1, -(-size_bytes // unit)) * unit


def _new_map(size_bytes: int, huge: bool) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"no room for {size_bytes} bytes of cache; lower capacity") from error
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        # Huge pages spare a TLB miss on each row. Forked data-loader workers get no copy of the
        # cache, which would otherwise be duplicated page by page as training rewrites it.
        for advice in (mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                pages.madvise(advice)
    return pages
