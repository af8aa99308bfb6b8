"""Keeping all of a store's busy threads, RocksDB's included, within `threads`.

RocksDB cannot be told to pause, so it goes first: the writer, prefetching and the callers wait for
a free place, and a call uses only as many helpers as there are places left.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from emberstore.errors import ClosedError
from emberstore.tiers.health import Health
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database

_POLL_SECS = 0.001


class Pacer:
    def __init__(self, database: Database, resources: Resources, health: Health) -> None:
        self.writing = False
        self.stopped = False
        self._reading: set[int] = set()
        self._database, self._resources, self._health = database, resources, health

    def check_running(self) -> None:
        if self.stopped:
            raise ClosedError("the store was closed")

    def wait_for_places(self, *, as_writer: bool = False) -> int:
        """Wait until a thread may run, and return how many may."""
        threads = self._resources.threads
        while self._resources.paced and not (self.stopped or self._health.fault):
            busy = self._database.running_jobs() + (self.writing and not as_writer)
            busy += len(self._reading) * threads // self._resources.readers
            if busy < threads:
                return threads - busy
            time.sleep(_POLL_SECS)
        return threads

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A place for a read ahead, or with direct I/O a share of one."""
        self.wait_for_places()
        try:
            self._reading.add(threading.get_ident())
            yield
        finally:
            self._reading.discard(threading.get_ident())
