"""What a stress run found."""

from dataclasses import dataclass

from emberstore.tools.stressing.checking import Findings
from emberstore.tools.stressing.options import StressOptions


@dataclass(frozen=True, kw_only=True)
class Phase:
    wall_secs: float
    peak_memory_bytes: int  # of the process, from its start to the end of this phase
    peak_disk_bytes: int
    rows_written: int  # that the cache sent to the disk tier
    written_bytes: int | None  # by the system's count, if it keeps one
    write_amplification: float | None  # those bytes, over the bytes of those rows


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Over some steps. Time is the store's alone: in prefetch, lookup and update."""

    last_step: int
    ids_per_sec: float
    p50_step_secs: float
    p99_step_secs: float
    max_step_secs: float
    hit_rate: float  # of each batch's distinct ids; a row that was prefetched in time is a hit
    disk_read_rate: float  # rows read from the disk tier, prefetched too, for each distinct id


@dataclass(frozen=True, kw_only=True)
class Commit:
    step: int  # 0 after the build
    secs: float
    changed_rows: int  # since the commit before
    rows_written: int  # those that were still waiting in the cache


@dataclass(frozen=True, kw_only=True)
class StressReport:
    options: StressOptions
    path: str | None  # of the store, if it was kept
    threads: int
    capacity_rows: int | None
    table_bytes: int  # the rows' vectors and optimizer state
    build_secs: float  # in the store, with the commit that ends the build
    speed: Speed  # after the warm-up
    ids_per_sec_with_commits: float
    train_secs: float  # in the store, with the warm-up and the commits
    reopen_secs: float
    commits: tuple[Commit, ...]
    base_memory_bytes: int | None  # before the store was opened
    peak_memory_bytes: int
    disk_bytes: int  # at the end
    disk_ratio: float  # to `table_bytes`
    peak_disk_bytes: int
    peak_disk_ratio: float
    write_amplification: float | None
    phases: dict[str, Phase]  # build, train and check
    timeline: tuple[Speed, ...]  # all steps, in up to a hundred stretches
    check: Findings

    @property
    def ok(self) -> bool:
        return not self.check.problems
