"""What the disk tier may use, and how that is shared out."""

import os
from dataclasses import dataclass
from typing import Self

from emberstore._base import aio, checks

_MAX_KEYS_PER_READ = 2048  # a few milliseconds, so that threads can share the work evenly


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Resources:
    threads: int
    direct_io: bool
    disk_buffer_bytes: int
    huge_pages: bool
    paced: bool  # whether `threads` was chosen, and is a tighter bound than the machine's

    @classmethod
    def checked(
        cls,
        threads: int | None = None,
        direct_io: bool = False,
        disk_buffer: int | str = "256MiB",
        huge_pages: bool = True,
    ) -> Self:
        if isinstance(disk_buffer, str):
            size = checks.size_bytes("disk_buffer", disk_buffer)
        else:
            size = checks.integer("disk_buffer", disk_buffer)
        if not 1 << 20 <= size <= 1 << 42:
            raise ValueError(f"disk_buffer must be from 1MiB to 4TiB, not {disk_buffer!r}")
        direct_io, huge_pages = (
            checks.flag("direct_io", direct_io),
            checks.flag("huge_pages", huge_pages),
        )
        if threads is None:
            return cls(min(_available_cores(), 8), direct_io, size, huge_pages, paced=False)
        threads = checks.integer("threads", threads, 1, 1024)
        return cls(threads, direct_io, size, huge_pages, paced=threads < _available_cores())

    @property
    def write_bytes(self) -> int:
        """Demoted records on their way to RocksDB."""
        return self.disk_buffer_bytes * 3 // 8

    @property
    def prefetch_bytes(self) -> int:
        """Announced records on their way from it."""
        return self.disk_buffer_bytes // 8

    @property
    def index_bytes(self) -> int:
        """The indexes and filters of its files."""
        return self.disk_buffer_bytes * 15 // 32

    @property
    def block_cache_bytes(self) -> int:
        """RocksDB's own, which only scans and merges use."""
        return self.disk_buffer_bytes // 32

    @property
    def readers(self) -> int:
        if not self.direct_io:
            return self.threads
        # A direct read spends most of its time waiting, and an SSD needs many at once.
        return min((4 if aio.is_available() else 16) * self.threads, 128)

    def keys_per_read(self, keys: int, readers: int) -> int:
        # For fewer, waking a thread costs more than the reads that it takes over.
        fewest = 4 if self.direct_io else 64
        return max(fewest, min(-(-keys // readers), _MAX_KEYS_PER_READ))
