"""What a plan says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CapacityReport:
    rows: int
    cache_bytes: int  # when full; as a table's `capacity`, this size gives these rows
    hit_rate: float  # of all lookups, as in `Table.stats`
    repeat_hit_rate: float  # of the lookups that are not first sightings
    rereads: int  # misses of ids seen before, each a read from disk


@dataclass(frozen=True)
class Plan:
    path: str
    columns: tuple[str, ...]
    batch: int  # examples in each
    batches: int
    lookups: int  # the distinct ids of each batch, summed
    distinct_ids: int  # and so first sightings, which miss at any capacity
    largest_batch: int  # in distinct ids
    sampled_one_in: int  # above 1, `distinct_ids`, rates and re-reads are estimates
    dim: int
    dtype: str
    optimizer: str | None
    row_bytes: int  # all that a cached row costs
    capacities: tuple[CapacityReport, ...]
    notes: tuple[str, ...]

    @property
    def best_hit_rate(self) -> float:
        """With every row cached."""
        return 1 - self.distinct_ids / self.lookups
