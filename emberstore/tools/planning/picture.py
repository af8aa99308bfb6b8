"""A plan as a plot."""

from emberstore.tools import display
from emberstore.tools.planning.report import Plan
from emberstore.tools.plots import PlotFile


def draw(plan: Plan, file: PlotFile) -> None:
    points = plan.capacities
    rows = [point.rows for point in points]
    with file.figure(8, 4.5) as figure:
        axes = figure.subplots()
        axes.plot(rows, [100 * p.repeat_hit_rate for p in points], "o-", label="ids seen before")
        axes.plot(rows, [100 * p.hit_rate for p in points], "s-", label="all lookups")
        axes.axhline(
            100 * plan.best_hit_rate, color="gray", linestyle=":", label="all but first sightings"
        )
        axes.set(xscale="log", xlabel="capacity, in rows", ylabel="hit rate, %")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        memory = axes.secondary_xaxis("top")
        memory.minorticks_off()
        memory.set_xticks(rows, [display.size(point.cache_bytes) for point in points])
        memory.tick_params(labelsize="small", labelrotation=45)
        memory.set_xlabel(f"memory, at {plan.row_bytes:,} bytes a row")
        axes.grid(alpha=0.3)
        axes.legend()
