"""What all of a store's tables share: RocksDB, its write queue, and the threads."""

import itertools
from pathlib import Path

from emberstore.tiers.health import Health
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.prefetcher import Prefetcher
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database
from emberstore.tiers.workers import Workers
from emberstore.tiers.write_behind import WriteBehind


class Disk:
    def __init__(self, path: Path, resources: Resources, *, read_only: bool) -> None:
        self.health = Health()
        self.database = Database(path, resources, read_only=read_only)
        self.resources = resources
        self._pacer = Pacer(self.database, resources, self.health)
        self.queue = WriteBehind(self.database, resources.queue_bytes, self.health, self._pacer)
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

    def get(self, family: str, keys: list[bytes]) -> list[bytes]:
        """The values that RocksDB has for these keys, in any order, read on several threads."""
        parts = self._readers.split(
            lambda start, stop: self.get_here(family, keys[start:stop]),
            len(keys),
            self.resources.keys_per_read(len(keys), self._readers.threads),
        )
        return list(itertools.chain.from_iterable(parts))

    def get_here(self, family: str, keys: list[bytes]) -> list[bytes]:
        """The same, on this thread alone."""
        return list(filter(None, self.database.get(family, keys)))

    def drop_family(self, family: str) -> None:
        self.prefetcher.held_bytes.pop(family, None)
        self.queue.drain()
        self.database.drop_family(family)

    def close(self) -> None:
        self.queue.stop()
        self.prefetcher.close()
        self.workers.close()
        self._readers.close()
        self.database.close()
