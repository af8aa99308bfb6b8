"""What a stress run measured and found, as dataclasses and as a figure of six charts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from emberstore._base.record import Ints
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing.gauges import Sample
from emberstore.tools.stressing.options import StressOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_EXAMPLES = 3  # problems that are spelled out for each kind of fault
_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Phase:
    wall_secs: float
    peak_memory_bytes: int  # of the process, from its start to the end of this phase
    peak_disk_bytes: int
    rows_written: int  # from the cache to the disk tier
    written_bytes: int | None  # by the operating system's count, if it keeps one
    write_amplification: float | None  # `written_bytes` over the bytes of `rows_written`


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Figures for a range of steps. Only the time inside prefetch, lookup and update counts."""

    last_step: int
    ids_per_sec: float
    p50_step_secs: float
    p99_step_secs: float
    max_step_secs: float
    hit_rate: float  # of each batch's distinct ids; a row that was prefetched in time is a hit
    disk_read_rate: float  # rows read from the disk tier, prefetched too, for each distinct id


@dataclass(frozen=True, kw_only=True)
class CommitReport:
    step: int  # 0 after the build
    secs: float
    changed_rows: int  # since the commit before
    rows_written: int  # the changed rows that were still dirty in the cache


@dataclass(frozen=True, kw_only=True)
class Upkeep:
    """One delta or one eviction."""

    step: int
    secs: float  # for which the training loop waited
    rows: int  # that the delta holds, or that the eviction deleted


@dataclass
class Findings:
    """The result of comparing the table with its expected contents."""

    rows: int = 0  # found by the scan and compared
    wrong_rows: int = 0
    missing_rows: int = 0
    extra_rows: int = 0
    sampled_rows: int = 0  # looked up after the reopen
    wrong_samples: int = 0
    steps: int = 0  # training steps whose lookups were compared by checksum
    wrong_steps: int = 0
    problems: list[str] = field(default_factory=list)  # the first few of each kind
    wrong_upkeep: int = 0  # deltas and evictions with a wrong number of rows

    def _record(self, kind: str, subjects: Ints, message: str) -> None:
        """Count faults in the field `kind`. `message` has {} for an id or a step."""
        before = getattr(self, kind)
        self.problems += map(message.format, subjects[: max(0, MAX_EXAMPLES - before)].tolist())
        setattr(self, kind, before + len(subjects))

    def _require(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            self.problems.append(f"{what} is {found}, not {wanted}")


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
    train_secs: float  # in the store, with the warm-up, commits, deltas and evictions
    reopen_secs: float
    commits: tuple[CommitReport, ...]
    base_memory_bytes: int | None  # before the store was opened
    peak_memory_bytes: int
    disk_bytes: int  # at the end
    disk_ratio: float  # `disk_bytes` over `table_bytes`
    peak_disk_bytes: int
    peak_disk_ratio: float
    write_amplification: float | None
    phases: dict[str, Phase]  # build, train and check
    timeline: tuple[Speed, ...]  # all steps, in up to a hundred intervals
    check: Findings  # Its `problems` include those of `restored`.
    restored: Findings | None  # for the table that the chain of deltas gives
    deltas: tuple[Upkeep, ...]
    evictions: tuple[Upkeep, ...]
    longest_stall_secs: float  # how late a sleeping thread woke, in training and its upkeep
    p99_step_ratio: float  # the p99 step over the median, after the warm-up

    @property
    def ok(self) -> bool:
        return not self.check.problems


def draw(file: PlotFile, report: StressReport, samples: Sequence[Sample]) -> None:
    options = report.options
    with file.figure(13, 7) as figure:
        figure.suptitle(
            f"{options.rows:,} rows of dim {options.dim}, {report.capacity_rows:,} cached, "
            f"{options.optimizer}, {options.traffic} traffic: "
            f"{'every row is right' if report.ok else 'THE CHECK FAILED'}",
            color="black" if report.ok else "red",
        )
        charts = [figure.add_subplot(2, 3, number) for number in range(1, 7)]
        _draw_steps(charts[:3], report)
        _draw_commits(charts[3], report)
        _draw_resources(charts[4:], report, samples)
        for chart in charts:
            chart.set_xlim(left=0)
            chart.set_ylim(0, 1.3 * chart.dataLim.y1 or 1)  # The legend needs room at the top.
            chart.grid(alpha=0.3)
            if chart.get_legend_handles_labels()[0]:
                chart.legend(loc="upper center", ncols=3, fontsize="small", frameon=False)


def _draw_steps(charts: Sequence["Axes"], report: StressReport) -> None:
    speed, latency, cache = charts
    timeline, overall = report.timeline, report.speed
    steps = [point.last_step for point in timeline]
    speed.plot(steps, [point.ids_per_sec / 1e6 for point in timeline], ".-")
    speed.set(title=f"{overall.ids_per_sec:,.0f} ids per second", ylabel="million ids per second")
    latency.plot(steps, [1e3 * point.max_step_secs for point in timeline], "C1.", label="most")
    latency.plot(steps, [1e3 * point.p50_step_secs for point in timeline], label="median")
    p50, p99 = 1e3 * overall.p50_step_secs, 1e3 * overall.p99_step_secs
    latency.set(title=f"Step time: p50 {p50:,.1f} ms, p99 {p99:,.1f} ms", ylabel="ms")
    cache.plot(steps, [100 * point.hit_rate for point in timeline], label="hits")
    cache.plot(steps, [100 * point.disk_read_rate for point in timeline], label="disk reads")
    cache.set(title=f"Hit rate {overall.hit_rate:.1%}", ylabel="% of distinct ids")
    for chart in charts:
        chart.set_xlabel("step")
        if report.options.warmup:
            chart.axvspan(0, report.options.warmup, color="0.92", label="warm-up")


def _draw_commits(chart: "Axes", report: StressReport) -> None:
    commits = report.commits[1:]
    changed = [commit.changed_rows / 1e3 for commit in commits]
    chart.plot(changed, [1e3 * commit.secs for commit in commits], "o")
    chart.set(title="Commits in training", xlabel="thousand rows changed", ylabel="ms")
    chart.set_xlim(right=1.1 * max(changed))


def _draw_resources(
    charts: Sequence["Axes"], report: StressReport, samples: Sequence[Sample]
) -> None:
    memory, disk = charts
    known = [(secs, size / _MIB) for secs, size, _ in samples if size]
    memory.plot([secs for secs, _ in known], [size for _, size in known])
    peak = report.peak_memory_bytes / _MIB
    memory.plot([0, samples[-1].secs], [peak, peak], ":", color="0.4")
    memory.set(title=f"Memory: peak {peak:,.0f} MiB", ylabel="MiB resident")
    ratios = [sample.disk_bytes / report.table_bytes for sample in samples]
    disk.plot([sample.secs for sample in samples], ratios)
    disk.set(title=f"Disk: peak {report.peak_disk_bytes / _MIB:,.0f} MiB")
    disk.set_ylabel("times the rows' bytes")
    ends = [0.0, *itertools.accumulate(phase.wall_secs for phase in report.phases.values())]
    for chart in charts:
        chart.set_xlabel("seconds")
        for at, name in enumerate(report.phases):
            chart.axvspan(ends[at], ends[at + 1], color=f"C{at}", alpha=0.12, lw=0, label=name)
