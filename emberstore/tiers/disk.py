"""What all of a store's tables share: RocksDB, the ways into and out of it, and the threads."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from emberstore._base.record import Ints
from emberstore._base.threads import Workers
from emberstore.tiers.health import Health
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.prefetcher import Prefetcher
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database
from emberstore.tiers.sst.catalog import Catalog
from emberstore.tiers.write_behind import WriteBehind

Result = TypeVar("Result")


class Disk:
    def __init__(self, path: Path, resources: Resources, *, read_only: bool) -> None:
        self.health = Health()
        self.database = Database(path, resources, read_only=read_only)
        self.resources = resources
        self.catalog = Catalog(self.database, resources)
        self._pacer = Pacer(self.database, resources, self.health)
        self.queue = WriteBehind(self.database, resources, self.health, self._pacer)
        self.workers = Workers(resources.threads, "emberstore-worker")
        self._readers = Workers(resources.readers, "emberstore-reader")
        self.prefetcher = Prefetcher(resources, self._pacer)

    def take_turn(self) -> None:
        """Before a call's work: wait for a free thread, and use no more than are free."""
        if self.resources.paced:
            self.workers.threads = self._pacer.wait_for_places()
            self._readers.threads = (
                self.resources.readers * self.workers.threads // self.resources.threads
            )

    def read_in_parts(self, read: Callable[[Ints], Result], ids: Ints) -> list[Result]:
        """On several threads. The results are in any order."""
        size = self.resources.keys_per_read(len(ids), self._readers.threads)
        return self._readers.split(lambda start, stop: read(ids[start:stop]), len(ids), size)

    def drop_family(self, family: str) -> None:
        self.prefetcher.forget(family)
        self.queue.discard(family)
        self.database.drop_family(family)
        self.catalog.forget(family)

    def close(self) -> None:
        self.queue.stop()
        self.prefetcher.close()
        self.workers.close()
        self._readers.close()
        self.database.close()
