"""Writes that wait in memory, until one background thread hands them to RocksDB as sorted files.

This stands in for RocksDB's memtable, which takes more than twice the processor time for each row.
Each table has an open buffer. When they hold enough together, the largest is sealed and written.
A buffer stays readable until RocksDB has all of it.
"""

import threading
from collections import deque
from collections.abc import Iterator

import numpy as np

from emberstore._base import interrupts
from emberstore._base.record import Ints
from emberstore.cache.changes import OVERHEAD_BYTES, Changes
from emberstore.cache.found import Found
from emberstore.cache.index import Words
from emberstore.tiers.health import Health
from emberstore.tiers.keys import Entries, Space
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database

# Larger files need less merging, but the rest has to last while one is written.
_SEALED_AT = 3 / 5
_CHUNK_BYTES = 1 << 20  # of a file, made and written in one go


class _Buffer:
    def __init__(self, family: str) -> None:
        self.family = family
        self.spaces: dict[Space, Changes] = {}
        self.size_bytes = 0


class WriteBehind:
    def __init__(
        self, database: Database, resources: Resources, health: Health, pacer: Pacer
    ) -> None:
        self._limit_bytes, self._huge_pages = resources.write_bytes, resources.huge_pages
        self._database, self._health, self._pacer = database, health, pacer
        self._open: dict[str, _Buffer] = {}
        self._sealed: deque[_Buffer] = deque()
        self._open_bytes = self._sealed_bytes = 0
        # Entered directly: a condition's own `with` is Python code, which Ctrl-C can cut in half.
        # So is its `wait`, for which Ctrl-C is put off.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="emberstore-writer", daemon=True)
        self._thread.start()

    def put(self, family: str, space: Space, ids: Ints, values: Words, positions: Ints) -> None:
        """As `Changes.put`, waiting for room where need be."""
        each_bytes = 8 * values.shape[1] + OVERHEAD_BYTES
        size = max(1, self._limit_bytes // 8 // each_bytes)
        for start in range(0, len(ids), size):
            part = slice(start, start + size)
            with interrupts.deferred, self._lock:
                self._wait_for_room(len(ids[part]) * each_bytes)
                with self._health.changing:
                    self._add(family, space, ids[part], values, positions[part])

    def read(self, family: str, ids: Ints, found: Found) -> Ints:
        """Deliver the newest waiting records. Returns the ids for which RocksDB is up to date."""
        with self._lock:
            for buffer in (self._open.get(family), *reversed(self._sealed)):
                if buffer and buffer.family == family and Space.RECORD in buffer.spaces:
                    ids = buffer.spaces[Space.RECORD].read(ids, found)
        return ids

    def drain(self, family: str | None = None) -> None:
        """Wait until RocksDB has all the writes, or all of one family's."""

        def written() -> bool:
            return not any(family in (None, buffer.family) for buffer in self._sealed)

        with interrupts.deferred, self._lock:
            with self._health.changing:
                for name in [name for name in self._open if family in (None, name)]:
                    self._seal(name)
            self._changed.wait_for(lambda: self._stopped or written())
            self._health.check()

    def discard(self, family: str) -> None:
        with self._lock:
            if buffer := self._open.pop(family, None):
                self._open_bytes -= buffer.size_bytes
            self.drain(family)

    def stop(self) -> None:
        """Abandon what still waits."""
        with self._lock:
            self._stopped = self._pacer.stopped = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _wait_for_room(self, size_bytes: int) -> None:
        while self._sealed and not self._stopped:
            if self._open_bytes + self._sealed_bytes + size_bytes <= self._limit_bytes:
                break
            self._changed.wait()
        self._health.check()

    def _add(self, family: str, space: Space, ids: Ints, values: Words, positions: Ints) -> None:
        buffer = self._open.get(family) or self._open.setdefault(family, _Buffer(family))
        if space not in buffer.spaces:
            buffer.spaces[space] = Changes(huge_pages=self._huge_pages)
        changes = buffer.spaces[space]
        before = changes.size_bytes
        changes.put(ids, values, positions)
        buffer.size_bytes += changes.size_bytes - before
        self._open_bytes += changes.size_bytes - before
        while self._open_bytes >= _SEALED_AT * self._limit_bytes:
            self._seal(max(self._open.values(), key=lambda buffer: buffer.size_bytes).family)

    def _seal(self, family: str) -> None:
        buffer = self._open.pop(family)
        self._sealed.append(buffer)
        self._open_bytes -= buffer.size_bytes
        self._sealed_bytes += buffer.size_bytes
        self._pacer.writing = True
        self._changed.notify_all()

    def _run(self) -> None:
        try:
            while self._write_next():
                pass
        except BaseException as error:
            if not self._stopped:
                self._health.fail(f"a background write failed: {error}", error)
            self.stop()

    def _write_next(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._stopped or self._sealed)
            if self._stopped:
                return False
            buffer = self._sealed[0]
        self._database.ingest(buffer.family, self._entries(buffer), self._pacer.check_running)
        with self._lock:
            self._sealed.popleft()
            self._sealed_bytes -= buffer.size_bytes
            self._pacer.writing = bool(self._sealed)
            self._changed.notify_all()
        return True

    def _entries(self, buffer: _Buffer) -> Iterator[Entries]:
        for space, changes in sorted(buffer.spaces.items()):
            for chunk in changes.in_order(_CHUNK_BYTES):
                self._pacer.wait_for_places(as_writer=True)
                self._pacer.check_running()
                yield Entries(space, *chunk)
        if buffer.size_bytes < self._limit_bytes // 8:
            # Or with rising ids each commit would leave a file for good, beside the ones before.
            yield Entries.of(Space.END, np.zeros(1, np.int64), [b"."])
