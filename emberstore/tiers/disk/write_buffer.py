"""Writes that wait in memory, until one background thread writes them as sorted files.

This stands in for RocksDB's memtable, which takes more than twice the processor time for each row.
Each table has an open buffer. When they hold enough together, the largest is sealed and written.
A buffer stays readable until all of it is in files.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from emberstore._base import interrupts
from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Chunk, Ints
from emberstore.cache import simd
from emberstore.cache.arena import Arena, Pages, slot_bytes
from emberstore.cache.index import Words
from emberstore.cache.kernels import ROWS_AHEAD
from emberstore.errors import StorageError
from emberstore.tiers.disk.families import Families, Family, Version
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.live_files import Files, LiveFile, file_errors
from emberstore.tiers.disk.merger import Merger, is_out_of_room
from emberstore.tiers.disk.sst.search import Found, deliver
from emberstore.tiers.runtime import Runtime

# A value's start and length are in units of 8 bytes, and a length of 0 stands for a deletion.
_ENTRY = np.dtype([("id", "i8"), ("start", "i8"), ("length", "i8")])
_START, _LENGTH = 1, 2
# Each value also costs an entry, an index that may have just doubled, and a place in the sort.
_OVERHEAD_BYTES = slot_bytes(_ENTRY.itemsize) + 32

# Larger files need less merging, but the rest of the budget must last while one is written.
_SEALED_AT = 3 / 5
_CHUNK_BYTES = 1 << 20  # how much of a file is made and written in one go

DELETED: Words = np.empty((1, 0), np.int64)


class _Memtable:
    """Values by id, in a block that only grows. The newest counts, and may be a deletion."""

    def __init__(self, *, huge_pages: bool) -> None:
        self._entries = Arena(_ENTRY, 1 << 30, huge_pages=False)
        self._pages = Pages(0, huge_pages)
        self._words: Ints = self._pages.view(0).view(np.int64)
        self._used = 0

    @property
    def size_bytes(self) -> int:
        return 8 * self._used + _OVERHEAD_BYTES * self._entries.size

    @property
    def ids(self) -> Ints:
        return self._entries.records["id"][: self._entries.size].copy()

    def put(self, ids: Ints, values: Words, positions: Ints) -> None:
        """Give distinct ids copies of some rows of `values`, or with `DELETED` delete them."""
        needed = self._used + len(ids) * values.shape[1]
        if needed > len(self._words):
            del self._words
            self._pages.resize(16 * needed)
            self._words = self._pages.view(16 * needed).view(np.int64)
        slots, new = self._entries.find(ids)
        if new:
            fresh = np.zeros(new, _ENTRY)
            fresh["id"] = ids[slots < 0]
            slots[slots < 0] = self._entries.append(fresh, dirty=False)
        _append(self._entries.words, slots, self._words, self._used, values, positions)
        self._used = needed

    def read(self, ids: Ints, found: Found) -> Ints:
        """Deliver the records that are here. Returns the ids of which nothing is known."""
        slots, unknown = self._entries.find(ids)
        if unknown == len(ids):
            return ids
        _deliver_each(self._entries.words, slots, self._words, found)
        rest: Ints = ids[slots < 0]
        return rest

    def in_order(self, chunk_bytes: int) -> Iterator[tuple[Ints, Bytes, Ints, Ints]]:
        """Ascending ids, the block, and the starts and sizes of their values in it."""
        entries = self._entries.words[: self._entries.size]
        order, data = entries[:, 0].argsort(), self._words.view(np.uint8)
        size = max(
            1, chunk_bytes // (8 * int(entries[:, _LENGTH].max(initial=0)) + _OVERHEAD_BYTES)
        )
        for start in range(0, len(order), size):
            part = entries.take(order[start : start + size], axis=0)
            yield part[:, 0], data, 8 * part[:, _START], 8 * part[:, _LENGTH]


@kernel
def _append(
    entries: Words, slots: Ints, words: Ints, used: int, values: Words, positions: Ints
) -> None:
    length = values.shape[1]
    for i in range(len(slots)):
        entries[slots[i], _START], entries[slots[i], _LENGTH] = used + i * length, length
        if length:
            if i + ROWS_AHEAD < len(slots):
                simd.prefetch_span(address(values, positions[i + ROWS_AHEAD]), 8 * length)
            target = address(words, used + i * length)
            simd.copy(target, address(values, positions[i]), length, values)


@kernel
def _deliver_each(entries: Words, slots: Ints, words: Ints, found: Found) -> None:
    for slot in slots:
        if slot >= 0 and entries[slot, _LENGTH]:
            deliver(found, address(words, entries[slot, _START]), 8 * entries[slot, _LENGTH])


class _Buffer:
    """One table's writes that will become one run."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.spaces: dict[Space, _Memtable] = {}
        self.size_bytes = 0
        self.versions: list[Version] = []  # those that wait for it to be written


class WriteBuffers:
    """The buffers of all of a store's tables, and the thread that writes them."""

    def __init__(self, families: Families, merger: Merger, runtime: Runtime) -> None:
        self._families, self._merger = families, merger
        self._runtime, self._health = runtime, runtime.health
        self._limit_bytes = runtime.resources.write_bytes
        self._open: dict[Family, _Buffer] = {}
        self._sealed: deque[_Buffer] = deque()
        self._open_bytes = self._sealed_bytes = 0
        self._untold_bytes = 0  # written since the merger was last woken
        # The lock is entered directly, since a condition's own `with` is Python code that Ctrl-C
        # can cut in half. So is its `wait`, for which Ctrl-C is put off.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="emberstore-writer", daemon=True)
        self._thread.start()

    def put(self, family: Family, space: Space, ids: Ints, values: Words, positions: Ints) -> None:
        """As `_Memtable.put`, waiting for room where need be."""
        each_bytes = 8 * values.shape[1] + _OVERHEAD_BYTES
        size = max(1, self._limit_bytes // 8 // each_bytes)
        for start in range(0, len(ids), size):
            part = slice(start, start + size)
            with interrupts.deferred, self._lock:
                self._wait_for_room(len(ids[part]) * each_bytes)
                with self._health.changing:
                    self._add(family, space, ids[part], values, positions[part])

    def read(self, family: Family, ids: Ints, found: Found) -> Ints:
        """Deliver the newest buffered records. Returns the ids for which the files are current."""
        with self._lock:
            for memtable in self._memtables(family, Space.RECORD):
                ids = memtable.read(ids, found)
        return ids

    def read_all(
        self, family: Family, space: Space, dtype: np.dtype[np.void]
    ) -> tuple[Chunk, Ints]:
        """The newest waiting values of a space, and all ids that have one or a waiting deletion."""
        with self._lock:
            known = ids = self.ids(family, space)
            found = Found.with_room(len(known), dtype)
            for memtable in self._memtables(family, space):
                ids = memtable.read(ids, found)
        return found.records(dtype), known

    def ids(self, family: Family, space: Space) -> Ints:
        """All that have a waiting value or deletion."""
        with self._lock:
            listed = [memtable.ids for memtable in self._memtables(family, space)]
        return np.unique(np.concatenate([np.empty(0, np.int64), *listed]))

    def drain(self, family: Family | None = None) -> None:
        """Wait until synced files have all the writes, or all of one family's."""

        def written() -> bool:
            return not any(family in (None, buffer.family) for buffer in self._sealed)

        with interrupts.deferred, self._lock:
            with self._health.changing:
                for name in [name for name in self._open if family in (None, name)]:
                    self._seal(name)
            self._wait_for(written)

    def version(self, family: Family) -> Version:
        """The family as of this call, which returns at once. `files_of` waits for its files."""
        version = Version()
        with interrupts.deferred, self._lock:
            if family in self._open:
                with self._health.changing:
                    self._seal(family)
            if own := [buffer for buffer in self._sealed if buffer.family is family]:
                own[-1].versions.append(version)
            else:
                self._families.fix(family, version)
        return version

    def wait_for_versions(self, family: Family) -> None:
        """Files that pass the buffers by must not get into a version from before them."""
        with interrupts.deferred, self._lock:
            self._wait_for(lambda: not any(b.versions for b in self._sealed if b.family is family))

    def files_of(self, version: Version) -> Files:
        if version.files is None:
            with interrupts.deferred, self._lock:
                self._wait_for(lambda: version.files is not None)
        self._runtime.check_running()
        assert version.files is not None
        return version.files

    def discard(self, family: Family) -> None:
        with self._lock:
            if buffer := self._open.pop(family, None):
                self._open_bytes -= buffer.size_bytes
            self.drain(family)

    def stop(self) -> None:
        """End the writer thread, and abandon what it has not written."""
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _memtables(self, family: Family, space: Space) -> Iterator[_Memtable]:
        """A family's buffered records, with the newest buffer first."""
        for buffer in (self._open.get(family), *reversed(self._sealed)):
            if buffer and buffer.family == family and space in buffer.spaces:
                yield buffer.spaces[space]

    def _wait_for_room(self, size_bytes: int) -> None:
        # Large writes leave some room, so that another table's small calls do not wait for them.
        is_large = size_bytes > self._limit_bytes // 1024
        room = self._limit_bytes - size_bytes - is_large * self._limit_bytes // 16
        self._wait_for(lambda: not self._sealed or self._open_bytes + self._sealed_bytes <= room)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not (self._stopped or condition()):
            self._runtime.give_way()
            self._changed.wait()
        self._health.check()

    def _add(self, family: Family, space: Space, ids: Ints, values: Words, positions: Ints) -> None:
        buffer = self._open.get(family) or self._open.setdefault(family, _Buffer(family))
        if space not in buffer.spaces:
            buffer.spaces[space] = _Memtable(huge_pages=self._runtime.resources.huge_pages)
        memtable = buffer.spaces[space]
        before = memtable.size_bytes
        memtable.put(ids, values, positions)
        buffer.size_bytes += memtable.size_bytes - before
        self._open_bytes += memtable.size_bytes - before
        while self._open_bytes >= _SEALED_AT * self._limit_bytes:
            self._seal(max(self._open.values(), key=lambda buffer: buffer.size_bytes).family)

    def _seal(self, family: Family) -> None:
        buffer = self._open.pop(family)
        self._sealed.append(buffer)
        self._open_bytes -= buffer.size_bytes
        self._sealed_bytes += buffer.size_bytes
        self._changed.notify_all()

    def _run(self) -> None:
        try:
            while self._write_next():
                pass
        except BaseException as error:
            if not self._runtime.closed:
                self._health.fail(f"a background write failed: {error}", error)
            self.stop()

    def _write_next(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._stopped or self._sealed)
            if self._stopped:
                return False
            buffer = self._sealed[0]
        self._merger.admit(buffer.family, buffer.size_bytes)
        try:
            files = self._write(buffer)
        except StorageError as error:
            if not is_out_of_room(error):
                raise
            self._merger.catch_up()  # a merge frees room when it ends, even if it fails
            files = self._write(buffer)
        with self._lock:
            # Callers need the memory, but only a commit needs the syncs.
            spaces, buffer.spaces = buffer.spaces, {}
            self._sealed_bytes -= buffer.size_bytes
            self._changed.notify_all()
        del spaces
        with file_errors("write rows"):
            while files:
                files.pop().sync()
        with self._lock:
            for version in buffer.versions:
                self._families.fix(buffer.family, version)
            # The merger looks at every table, so it hears of a row of small buffers only once.
            self._untold_bytes += buffer.size_bytes
            if len(self._sealed) == 1 or self._untold_bytes >= _CHUNK_BYTES:
                self._untold_bytes = 0
                self._merger.wake()
            self._sealed.popleft()
            self._changed.notify_all()
        return True

    def _write(self, buffer: _Buffer) -> list[LiveFile]:
        try:
            self._runtime.writing = True
            return self._families.add_run(buffer.family, self._entries(buffer), sync=lambda _: None)
        finally:
            self._runtime.writing = False

    def _entries(self, buffer: _Buffer) -> Iterator[Entries]:
        for space, memtable in sorted(buffer.spaces.items()):
            for chunk in memtable.in_order(_CHUNK_BYTES):
                self._runtime.pace(merging=False)
                yield Entries.within(space, *chunk)
