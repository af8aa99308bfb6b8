"""What `Table.stats` reports."""

from dataclasses import asdict, dataclass
from typing import Self

from emberstore._base.readable import format_bytes, html_table
from emberstore.tiers.residency import Residency, capacity_rows


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """Sizes as of now. Traffic counts from when the table was opened, rolled back or rewritten."""

    rows: int
    cached_rows: int
    capacity_rows: int | None  # under a memory budget, what the table's share holds now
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
    share_bytes: int | None = None  # what its rows and counters have of a memory budget, if any

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def _repr_html_(self) -> str:
        """In a notebook."""
        read_ahead = f", {self.prefetched:,} of them prefetched" * bool(self.prefetched)
        lines = {
            "rows": f"{self.rows:,}" + f", and {self.waiting:,} ids waiting" * bool(self.waiting),
            **self._summary(),
            "disk reads": f"{self.disk_reads:,}{read_ahead}",
            "disk writes": f"{self.disk_writes:,}",
            "updates": f"{self.updates:,}",
        }
        return html_table("TableStats", (), list(lines.items()))

    def _summary(self) -> dict[str, str]:
        """The figures that say whether a cache is large enough, as people read them."""
        share = {} if self.share_bytes is None else {"share": format_bytes(self.share_bytes)}
        return {
            "cached": f"{self.cached_rows:,} ({self.cached_rows / max(1, self.rows):.0%})",
            "capacity": "no bound" if self.capacity_rows is None else f"{self.capacity_rows:,}",
            "memory": format_bytes(self.cache_bytes + self.counter_bytes),
            **share,
            "hit rate": f"{self.hit_rate:.1%}" if self.hits + self.misses else "no lookups",
            "on disk": format_bytes(self.disk_bytes),
        }

    @classmethod
    def _of(cls, table: Residency) -> Self:
        state, capacity, share = table.state, capacity_rows(table.state.settings), None
        if quota := table.quotas.get(table.rows):
            slots = quota.limit if quota.fixed else quota.held  # a capacity is set aside whole
            capacity = max(1, slots)
            share = slots * quota.slot_bytes + table.quotas[table.counters].size_bytes
        return cls(
            rows=state.rows,
            cached_rows=table.rows.size,
            capacity_rows=capacity,
            share_bytes=share,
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
