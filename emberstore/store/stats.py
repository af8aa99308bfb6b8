"""What `Table.stats` reports."""

from dataclasses import asdict, dataclass
from typing import Self

from emberstore.tiers.residency import Residency, capacity_rows


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """Sizes as of now. Traffic counts from when the table was opened, rolled back or rewritten."""

    rows: int
    cached_rows: int
    capacity_rows: int | None
    waiting: int  # ids with a counter and no row
    cached_counters: int
    updates: int
    hits: int  # distinct ids of a lookup whose row was cached
    misses: int  # the other distinct ids, new ones included
    disk_reads: int  # rows and counters read from the disk tier, scans aside
    prefetched: int  # those of them that `prefetch` brought in
    disk_writes: int  # rows and counters written to the disk tier
    demotions: int  # rows that left the cache for the disk tier
    cache_bytes: int  # cached rows with their state and index
    counter_bytes: int  # cached counters with their index
    disk_bytes: int  # the table's files
    reserved_bytes: int  # the block set aside for rows; memory is taken as it fills
    huge_pages: bool  # whether that block is on huge pages
    threads: int  # the store's

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    @classmethod
    def _of(cls, table: Residency) -> Self:
        state = table.state
        return cls(
            rows=state.rows,
            cached_rows=table.rows.size,
            capacity_rows=capacity_rows(state.settings),
            waiting=state.waiting,
            cached_counters=table.counters.size,
            updates=state.updates,
            cache_bytes=table.rows.used_bytes,
            counter_bytes=table.counters.used_bytes,
            disk_bytes=table.disk.size_bytes,
            reserved_bytes=table.rows.pages.size_bytes,
            huge_pages=table.rows.pages.on_huge_pages,
            threads=table.runtime.resources.threads,
            **asdict(table.traffic),
        )
