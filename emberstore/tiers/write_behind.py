"""A bounded queue of writes, applied to RocksDB in order by one background thread."""

import threading
from collections import deque
from typing import NamedTuple

from emberstore._record import Ints, Records
from emberstore.tiers.health import Health
from emberstore.tiers.keys import Space, as_bytes
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.rocks import Database

_MAX_PARCELS = 32  # a read searches each one
_IDS_PER_WRITE = 1024  # a write holds the GIL


class Parcel(NamedTuple):
    """Writes to one table. It never changes, and stays readable until RocksDB has it all."""

    family: str
    space: Space
    ids: Ints  # ascending and distinct
    values: Records | Ints | None  # None deletes

    @property
    def size_bytes(self) -> int:
        return self.ids.nbytes + (0 if self.values is None else self.values.nbytes)


class WriteBehind:
    def __init__(self, database: Database, limit_bytes: int, health: Health, pacer: Pacer) -> None:
        self.limit_bytes = limit_bytes
        self._database = database
        self._health = health
        self._pacer = pacer
        self._parcels: deque[Parcel] = deque()
        # Entered directly: a condition's own `with` is Python code, which Ctrl-C can cut in half.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="emberstore-writer", daemon=True)
        self._thread.start()

    def submit(self, parcel: Parcel) -> None:
        """Queue a parcel, first waiting for room."""
        with self._lock:
            self._changed.wait_for(lambda: self._stopped or self._has_room(parcel))
            self._health.check()
            self._parcels.append(parcel)
            self._pacer.writing = True
            self._changed.notify_all()

    def pending(self, family: str, space: Space) -> list[Parcel]:
        """Newest first. Whatever was submitted and is not listed is in RocksDB."""
        with self._lock:
            return [p for p in reversed(self._parcels) if p.family == family and p.space == space]

    def drain(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self._stopped or not self._parcels)
            self._health.check()

    def stop(self) -> None:
        """Abandon what is still queued."""
        with self._lock:
            self._stopped = self._pacer.stopped = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():  # the collector can run on any thread
            self._thread.join()

    def _has_room(self, parcel: Parcel) -> bool:
        needed = parcel.size_bytes + sum(queued.size_bytes for queued in self._parcels)
        return not self._parcels or (
            len(self._parcels) < _MAX_PARCELS and needed <= self.limit_bytes
        )

    def _run(self) -> None:
        try:
            while self._write_next():
                pass
        except BaseException as error:
            self._health.fail(f"a background write failed: {error}")
            self.stop()

    def _write_next(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._stopped or self._parcels)
            if self._stopped:
                return False
            family, space, ids, values = self._parcels[0]
        for start in range(0, len(ids), _IDS_PER_WRITE):
            self._pacer.wait_for_places(as_writer=True)
            part = slice(start, start + _IDS_PER_WRITE)
            encoded = None if values is None else as_bytes(values[part])
            self._database.write(family, space.keys(ids[part]), encoded)
        with self._lock:
            self._parcels.popleft()
            self._pacer.writing = bool(self._parcels)
            self._changed.notify_all()
        return True
