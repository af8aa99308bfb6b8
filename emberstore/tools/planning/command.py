"""The `plan` subcommand, and what it prints."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emberstore.tools import display
from emberstore.tools.counts import to_count
from emberstore.tools.display import progress_bar, say
from emberstore.tools.planning import run
from emberstore.tools.planning.report import Plan
from emberstore.tools.stressing.reference import OPTIMIZERS


def plan_command(
    context: typer.Context,
    trace: Annotated[
        Path, Argument(help="Text, Parquet, Arrow or .npy: an example a row, in training order.")
    ],
    columns: Annotated[
        list[str] | None,
        Option(help="Those with ids: a name, a number from 1 or a range, 15-40; may be repeated."),
    ] = None,
    batch: Annotated[int, Option(help="Rows of the file in each lookup.")] = run.BATCH,
    capacities: Annotated[
        list[str] | None,
        Option(
            "--capacity",
            help="Rows, 250k, or a size, 4GiB; may be repeated. By default 1% to all of the ids.",
        ),
    ] = None,
    dim: Annotated[int, Option(help="The length of a vector.")] = run.DIM,
    optimizer: Annotated[str, Option(help=f"One of {', '.join(OPTIMIZERS)} or none.")] = "adagrad",
    dtype: Annotated[str, Option(help="float32 or float64.")] = "float32",
    shared_ids: Annotated[
        bool, Option("--shared-ids", help="Equal values in different columns are one id.")
    ] = False,
    keys: Annotated[str, Option(help="How text is read: auto, integer or word.")] = "auto",
    delimiter: Annotated[str | None, Option(help=r"One character, \t or ::.")] = None,
    header: Annotated[bool | None, Option(help="Whether a text file has one.")] = None,
    quoted: Annotated[bool, Option(help="Whether quotes enclose cells.")] = True,
    skip_lines: Annotated[int, Option(min=0, help="Lines to pass over at the top.")] = 0,
    max_ids: Annotated[int, Option(help="Sample a trace with more distinct ids.")] = run.MAX_IDS,
    plot: Annotated[Path | None, Option(help="Draw a picture too, as .png, .svg or .pdf.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the picture if it exists.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Replay a log of ids, and show the hit rate and memory of a range of capacities."""
    arguments = {name: value for name, value in context.params.items() if name != "as_json"}
    arguments["columns"] = columns or ()
    arguments["capacities"] = [to_count(text) for text in capacities or ()]
    arguments["delimiter"] = "\t" if delimiter == r"\t" else delimiter
    with progress_bar("Replaying") as progress:
        report = run.plan(**arguments, progress=progress)
    if as_json:
        display.show_json(report, best_hit_rate=report.best_hit_rate)
    else:
        _show(report)


def _show(plan: Plan) -> None:
    say(
        f"{plan.lookups:,} lookups in {plan.batches:,} batches of {plan.batch:,}, "
        f"from column{'s' * (len(plan.columns) > 1)} {', '.join(plan.columns)}"
    )
    say(
        f"{plan.distinct_ids:,} distinct ids: their first sightings are "
        f"{1 - plan.best_hit_rate:.1%} of the lookups, and miss at any capacity"
    )
    optimizer = plan.optimizer or "no optimizer"
    say(f"{plan.row_bytes:,} bytes a cached row: dim {plan.dim}, {plan.dtype}, {optimizer}")
    say("")
    lines = [("capacity", "of ids", "memory", "hit rate", "on repeats", "re-reads", "a batch")]
    lines += [
        (
            f"{point.rows:,}",
            f"{min(point.rows / plan.distinct_ids, 1):.1%}",
            display.size(point.cache_bytes),
            f"{point.hit_rate:.1%}",
            f"{point.repeat_hit_rate:.1%}",
            f"{point.rereads:,}",
            f"{point.rereads / plan.batches:,.1f}",
        )
        for point in plan.capacities
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    for note in plan.notes:
        say(f"note: {note}", error=True)
