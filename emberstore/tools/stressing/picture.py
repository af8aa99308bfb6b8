"""A stress run as six charts."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing.gauges import Sample
from emberstore.tools.stressing.report import StressReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIB = 2**20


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
        _steps(charts[:3], report)
        _commits(charts[3], report)
        _resources(charts[4:], report, samples)
        for chart in charts:
            chart.set_xlim(left=0)
            chart.set_ylim(0, 1.3 * chart.dataLim.y1 or 1)  # with room for the legend
            chart.grid(alpha=0.3)
            if chart.get_legend_handles_labels()[0]:
                chart.legend(loc="upper center", ncols=3, fontsize="small", frameon=False)


def _steps(charts: Sequence["Axes"], report: StressReport) -> None:
    speed, latency, cache = charts
    timeline, overall = report.timeline, report.speed
    steps = [stretch.last_step for stretch in timeline]
    speed.plot(steps, [stretch.ids_per_sec / 1e6 for stretch in timeline], ".-")
    speed.set(title=f"{overall.ids_per_sec:,.0f} ids per second", ylabel="million ids per second")
    latency.plot(steps, [1e3 * stretch.max_step_secs for stretch in timeline], "C1.", label="most")
    latency.plot(steps, [1e3 * stretch.p50_step_secs for stretch in timeline], label="median")
    p50, p99 = 1e3 * overall.p50_step_secs, 1e3 * overall.p99_step_secs
    latency.set(title=f"Step time: p50 {p50:,.1f} ms, p99 {p99:,.1f} ms", ylabel="ms")
    cache.plot(steps, [100 * stretch.hit_rate for stretch in timeline], label="hits")
    cache.plot(steps, [100 * stretch.disk_read_rate for stretch in timeline], label="disk reads")
    cache.set(title=f"Hit rate {overall.hit_rate:.1%}", ylabel="% of distinct ids")
    for chart in charts:
        chart.set_xlabel("step")
        if report.options.warmup:
            chart.axvspan(0, report.options.warmup, color="0.92", label="warm-up")


def _commits(chart: "Axes", report: StressReport) -> None:
    commits = report.commits[1:]
    changed = [commit.changed_rows / 1e3 for commit in commits]
    chart.plot(changed, [1e3 * commit.secs for commit in commits], "o")
    chart.set(title="Commits in training", xlabel="thousand rows changed", ylabel="ms")
    chart.set_xlim(right=1.1 * max(changed))


def _resources(charts: Sequence["Axes"], report: StressReport, samples: Sequence[Sample]) -> None:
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
