"""The disk tier that all of a store's tables share: RocksDB, its writer and its readers."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from emberstore.tiers.health import Health
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database
from emberstore.tiers.write_behind import WriteBehind

_MAX_KEYS_PER_READ = 512  # RocksDB holds a block in memory for each key of a read


class Disk:
    def __init__(self, path: Path, resources: Resources, *, read_only: bool) -> None:
        self.health = Health()
        self.database = Database(path, resources, read_only=read_only)
        self.queue = WriteBehind(self.database, resources.queue_bytes, self.health)
        self._readers = resources.readers
        # Below this, waking a thread costs more than the reads that it takes over.
        self._min_keys_per_read = 4 if resources.direct_io else 64
        self._pool = ThreadPoolExecutor(resources.readers, "emberstore-reader")

    def get(self, family: str, keys: list[bytes]) -> list[bytes]:
        """The values that RocksDB has for these keys, in any order, read on several threads."""
        size = max(self._min_keys_per_read, min(-(-len(keys) // self._readers), _MAX_KEYS_PER_READ))
        starts = iter(range(0, len(keys), size))

        def read_parts() -> list[bytes]:
            parts = [self.database.get(family, keys[start : start + size]) for start in starts]
            return list(filter(None, itertools.chain.from_iterable(parts)))

        helpers = []
        try:
            for _ in range(min(self._readers, -(-len(keys) // size)) - 1):
                helpers.append(self._pool.submit(read_parts))
        except RuntimeError:  # the interpreter is exiting, so this thread reads alone
            pass
        try:
            values = read_parts()
        finally:
            wait(helpers)
        for helper in helpers:
            values += helper.result()
        return values

    def close(self) -> None:
        self.queue.stop()
        self._pool.shutdown(wait=False)
        self.database.close()
