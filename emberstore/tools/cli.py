"""The `emberstore` command. Each subcommand calls one public function and prints its result."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import emberstore
from emberstore import tools
from emberstore.format.exchange import FORMATS, WRITABLE_FORMATS
from emberstore.format.precision import DTYPES
from emberstore.serve.options import TOKEN_VARIABLE, Limits, Options, read_token
from emberstore.serve.supervisor import serve
from emberstore.tools import display
from emberstore.tools.counts import counted, format_bytes, to_count
from emberstore.tools.display import progress_bar, say
from emberstore.tools.planning import BATCH, DIM, MAX_IDS
from emberstore.tools.stressing.options import BUILD_ORDERS, TRAFFICS
from emberstore.tools.stressing.reference import OPTIMIZERS

app = typer.Typer(
    help="Inspect, check, export, import, compact and stress emberstore's stores and snapshots.",
    add_completion=False,
    rich_markup_mode=None,
)

_FAILURES = (emberstore.EmberstoreError, ValueError, TypeError, OSError, MemoryError, ImportError)

StoreOrSnapshot = Annotated[Path, Argument(help="A store, a snapshot or a delta.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Plot = Annotated[Path | None, Option(help="Draw a picture too, as .png, .svg or .pdf.")]
ForcePlot = Annotated[bool, Option("--force", help="Overwrite the picture if it exists.")]

_STRESS = tools.StressOptions


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that `kill` and `timeout` leave no scratch folder behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"emberstore {emberstore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("inspect")
def _inspect(
    path: StoreOrSnapshot,
    spread: Annotated[bool, Option(help="Read every row, for counts and idle times.")] = True,
    as_json: AsJson = False,
) -> None:
    """Show tables, settings, rows and sizes, and how counts and idle times are spread."""
    with progress_bar("Reading") as progress:
        report = tools.inspect(path, spread=spread, progress=progress)
    if as_json:
        display.show_json(report)
    else:
        display.show_inspection(report)


@app.command("verify")
def _verify(path: StoreOrSnapshot, as_json: AsJson = False) -> None:
    """Read everything, and name what is damaged."""
    with progress_bar("Verifying") as progress:
        report = tools.verify(path, progress=progress)
    if as_json:
        display.show_json(report, ok=report.ok)
    elif report.ok:
        say(f"{path} is whole: {counted(report.rows, 'row')} read")
    for problem in () if as_json else report.problems:
        say(f"damaged: {problem}", error=True)
    raise typer.Exit(0 if report.ok else 1)


@app.command("export")
def _export(
    source: StoreOrSnapshot,
    out: Annotated[Path, Argument(help="The file to write.")],
    table: Annotated[str | None, Option(help="Needed if there are several.")] = None,
    format: Annotated[
        str | None, Option(help=f"One of {', '.join(WRITABLE_FORMATS)}; by default by suffix.")
    ] = None,
    min_count: Annotated[int, Option(help="Leave out rows looked up fewer times.")] = 0,
    dtype: Annotated[str | None, Option(help="float16, float32 or float64.")] = None,
    with_state: Annotated[
        bool, Option("--with-state", help="Add counts, times, optimizer state and settings.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Overwrite the file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write one table to a file. A store is read at its last commit, even while it trains."""
    choices: dict[str, Any] = {"format": format, "min_count": min_count, "dtype": dtype}
    try:
        with progress_bar("Exporting") as progress:
            rows = tools.export_table(
                source,
                out,
                table=table,
                with_state=with_state,
                force=force,
                progress=progress,
                **choices,
            )
    except FileExistsError:
        raise ValueError(f"{out} exists; pass --force to overwrite it") from None
    if as_json:
        display.show_json({"path": str(out), "rows": rows, "size_bytes": out.stat().st_size})
    else:
        say(f"wrote {counted(rows, 'row')} to {out} ({format_bytes(out.stat().st_size)})")


@app.command("import")
def _import(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A file, a folder of parts, or a quoted pattern.")],
    store: Annotated[Path, Argument(help="The store, which is made if need be.")],
    table: Annotated[str, Option(help="The table, which is made if need be.")],
    replace: Annotated[bool, Option("--replace", help="Discard the table's rows.")] = False,
    merge: Annotated[bool, Option("--merge", help="Keep rows that the file lacks.")] = False,
    with_state: Annotated[
        bool, Option("--with-state/--no-state", help="Take counts, state and settings too.")
    ] = True,
    duplicates: Annotated[str, Option(help="For a repeated key: error, first or last.")] = "error",
    format: Annotated[str | None, Option(help=f"One of {', '.join(FORMATS)}.")] = None,
    dtype: Annotated[str | None, Option(help=f"The table's: one of {', '.join(DTYPES)}.")] = None,
    keys: Annotated[str, Option(help="auto, integer, word, or row to number the rows.")] = "auto",
    key_column: Annotated[str | None, Option(help="Its name, or its number from 1.")] = None,
    keys_file: Annotated[Path | None, Option(help="The keys of a bare matrix, in order.")] = None,
    vector_columns: Annotated[
        list[str] | None, Option(help="Names, a range or a numbered series; may be repeated.")
    ] = None,
    delimiter: Annotated[str | None, Option(help=r"One character, or \t.")] = None,
    header: Annotated[bool | None, Option(help="Whether a CSV or TSV file has one.")] = None,
    quoted: Annotated[bool, Option(help="Whether quotes enclose cells.")] = True,
    spaced_words: Annotated[
        bool, Option("--spaced-words", help="Words may end in a number: route 66.")
    ] = False,
    encoding: Annotated[str | None, Option(help="If the text is not UTF-8.")] = None,
    skip_lines: Annotated[int, Option(min=0, help="Lines to pass over at the top.")] = 0,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show how the file is understood.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Load a file of vectors into a table and commit: all of it, or none."""
    arguments = {name: value for name, value in context.params.items() if name != "as_json"}
    arguments["vector_columns"] = vector_columns or ()
    arguments["delimiter"] = "\t" if delimiter == r"\t" else delimiter
    arguments["on_understood"] = None if as_json else display.show_understood
    with progress_bar("Importing") as progress:
        report = tools.import_table(**arguments, progress=progress)
    if as_json:
        display.show_json(report)
    else:
        display.show_imported(report, dry_run=dry_run)


@app.command("merge")
def _merge(
    delta: Annotated[Path, Argument(help="The newest snapshot of a chain.")],
    out: Annotated[Path, Argument(help="A new folder.")],
    as_json: AsJson = False,
) -> None:
    """Write a chain as one full snapshot, on which the next delta still applies."""
    with progress_bar("Merging") as progress:
        tools.merge(delta, out, progress=progress)
    report = tools.inspect(out, spread=False)
    if as_json:
        display.show_json(report)
    else:
        say(f"wrote {out} ({format_bytes(report.size_bytes)})")


@app.command("compact")
def _compact(
    store: Annotated[Path, Argument(help="A store that no writer has open.")],
    tables: Annotated[
        list[str] | None, Option("--table", help="By default all; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Merge away replaced and deleted rows, and give their space back."""
    with progress_bar("Compacting") as progress:
        report = tools.compact(store, tables=tables or None, progress=progress)
    if as_json:
        display.show_json(report)
        return
    before, after = format_bytes(report.before_bytes), format_bytes(report.after_bytes)
    say(f"compacted {store} from {before} to {after}")
    if report.held_by:
        say(f"{format_bytes(report.held_bytes)} is still held by {' and '.join(report.held_by)}")


@app.command("follow")
def _follow(
    uri: Annotated[str, Argument(help="A feed: a folder, or a URL such as s3://bucket/feed.")],
    store: Annotated[Path, Argument(help="The store, which is made if need be.")],
    every: Annotated[float, Option(help="Seconds between looks at the feed.")] = 5.0,
    once: Annotated[bool, Option("--once", help="Pull once, and fail if that does.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON each time.")] = False,
) -> None:
    """Keep a store at a feed's newest link, until Ctrl-C or SIGTERM."""

    def report(pulled: tools.Pulled) -> None:
        if as_json:
            print(json.dumps(vars(pulled)))
        elif pulled.changed:
            step = "" if pulled.step is None else f" at step {pulled.step}"
            say(f"pulled link {pulled.link}{step}")
        sys.stdout.flush()

    # To be stopped is the way in which a follower ends well.
    with _sigterm_as_interrupt(), contextlib.suppress(*() if once else (KeyboardInterrupt,)):
        tools.follow(uri, store, every=every, once=once, report=report)


@app.command("serve")
def _serve(
    store: Annotated[Path, Argument(help="The store. With --follow it is made if need be.")],
    host: Annotated[str, Option(help="Beyond loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="With 0, any that is free.")] = 8000,
    follow: Annotated[str | None, Option(help="A feed to pull into the store.")] = None,
    memory: Annotated[
        str | None, Option(help="For each process, such as 8GiB; by default the capacities.")
    ] = None,
    workers: Annotated[int, Option(help="Processes that answer, each with its own caches.")] = 1,
    every: Annotated[float, Option(help="Seconds between looks for a new link or commit.")] = 1.0,
    fill: Annotated[bool, Option(help="Scan the tables at the start, to fill the caches.")] = True,
    token_file: Annotated[
        Path | None, Option(help=f"Holds the bearer token; by default ${TOKEN_VARIABLE} does.")
    ] = None,
    allow_anyone: Annotated[
        bool, Option("--allow-anyone", help="Listen beyond loopback with no token.")
    ] = False,
    max_body: Annotated[str, Option(help="The largest request.")] = "16MiB",
    max_ids: Annotated[int, Option(help="The most ids, or bags, in one.")] = 1 << 18,
    max_result: Annotated[str, Option(help="The largest result.")] = "64MiB",
) -> None:
    """Answer lookups over the KServe v2 (Triton) HTTP protocol, until Ctrl-C or SIGTERM."""
    options = Options(
        store=store,
        host=host,
        port=port,
        workers=workers,
        follow=follow,
        every=every,
        memory=int(memory) if memory and memory.isdecimal() else memory,
        fill=fill,
        limits=Limits.checked(max_body, max_ids, max_result),
        token=read_token(token_file),
        allow_anyone=allow_anyone,
    )

    def announce(url: str) -> None:
        say(f"serving {store} at {url}")
        sys.stdout.flush()

    serve(options, announce)


# An id may be negative, and must not pass for an option.
@app.command("nearest", context_settings={"ignore_unknown_options": True})
def _nearest(
    source: StoreOrSnapshot,
    key: Annotated[str, Argument(help="An id, or a word.")],
    table: Annotated[str | None, Option(help="Needed if there are several.")] = None,
    k: Annotated[int, Option("-k", help="How many rows to show.")] = 10,
    metric: Annotated[str, Option(help="cosine or dot.")] = "cosine",
    salt: Annotated[str, Option(help="The word's: an integer, or text.")] = "0",
    as_json: AsJson = False,
) -> None:
    """Show the rows that are nearest to one. A store is read at its last commit."""
    seed = int(salt) if salt.removeprefix("-").isdecimal() else salt
    with progress_bar("Reading") as progress:
        report = tools.nearest(
            source, key, table=table, k=k, metric=metric, salt=seed, progress=progress
        )
    if as_json:
        display.show_json(report)
        return
    named = "" if report.word is None else f" ({report.word})"
    say(f"nearest to {report.id}{named} in table {report.table}")
    has_words = any(row.word is not None for row in report.neighbours)
    say(f"{report.metric:>11}  {'id':>20}" + "  word" * has_words)
    for row in report.neighbours:
        say(f"{row.score:11.5g}  {row.id:20}" + ("" if row.word is None else f"  {row.word}"))


@app.command("stress")
def _stress(
    context: typer.Context,
    rows: Annotated[str, Option(help="Such as 250000, 250k or 100M.")] = str(_STRESS.rows),
    dim: Annotated[int, Option(help="The length of a vector.")] = _STRESS.dim,
    capacity: Annotated[
        str | None, Option(help="Rows to cache, or a size such as 1GiB; by default 5% of the rows.")
    ] = None,
    path: Annotated[
        Path | None, Option(help="A new or empty folder, to keep the store; by default scratch.")
    ] = None,
    optimizer: Annotated[str, Option(help=f"One of {', '.join(OPTIMIZERS)}.")] = _STRESS.optimizer,
    build_order: Annotated[
        str, Option(help=f"The order of the ids: {' or '.join(BUILD_ORDERS)}.")
    ] = _STRESS.build_order,
    traffic: Annotated[str, Option(help=f"One of {', '.join(TRAFFICS)}.")] = _STRESS.traffic,
    exponent: Annotated[float, Option(help="Of the Zipf law.")] = _STRESS.exponent,
    drift_steps: Annotated[
        int, Option(help="In drift, how long a row keeps its rank.")
    ] = _STRESS.drift_steps,
    scan_share: Annotated[
        float, Option(help="In scan, how much of each batch it takes.")
    ] = _STRESS.scan_share,
    steps: Annotated[int, Option(help="Each is a lookup and an update.")] = _STRESS.steps,
    warmup: Annotated[
        int | None, Option(help="First steps that the speed leaves out; by default a tenth.")
    ] = None,
    batch: Annotated[int, Option(help="Ids in a step.")] = _STRESS.batch,
    prefetch: Annotated[int, Option(help="Batches to announce ahead.")] = _STRESS.prefetch,
    commit_every: Annotated[
        int, Option(help="Steps between commits; 0 for one at the end.")
    ] = _STRESS.commit_every,
    delta_every: Annotated[
        int, Option(help="Steps between delta snapshots; 0 for none.")
    ] = _STRESS.delta_every,
    expire_after: Annotated[
        int, Option(help="Steps for which a row may be idle; 0 for no expiry.")
    ] = _STRESS.expire_after,
    evict_every: Annotated[
        int, Option(help="Steps between evictions, if rows expire.")
    ] = _STRESS.evict_every,
    background: Annotated[
        bool, Option("--background", help="Take deltas and evict beside training.")
    ] = False,
    threads: Annotated[int | None, Option(help="By default one for each core, up to 8.")] = None,
    direct_io: Annotated[bool, Option("--direct-io", help="Bypass the page cache.")] = False,
    disk_buffer: Annotated[str, Option(help="The disk tier's memory.")] = str(_STRESS.disk_buffer),
    seed: Annotated[int, Option(help="For ids, values and traffic.")] = _STRESS.seed,
    dtype: Annotated[str, Option(help="float32, float16 or bfloat16.")] = _STRESS.dtype,
    state_dtype: Annotated[str, Option(help="float32 or bfloat16.")] = _STRESS.state_dtype,
    plot: Plot = None,
    force: ForcePlot = False,
    as_json: AsJson = False,
) -> None:
    """Build a large table, train it, measure it, then reopen it and check every row."""
    arguments = {name: value for name, value in context.params.items() if name != "as_json"}
    arguments |= {"rows": to_count(rows), "capacity": capacity and to_count(capacity)}
    arguments["disk_buffer"] = int(disk_buffer) if disk_buffer.isdecimal() else disk_buffer
    with _sigterm_as_interrupt(), display.Stages() as stages:
        report = tools.stress(**arguments, progress=stages.progress, status=stages.status)
    if as_json:
        display.show_json(report, ok=report.ok)
    else:
        display.show_stress(report)
    for problem in () if as_json else report.check.problems:
        say(f"wrong: {problem}", error=True)
    raise typer.Exit(0 if report.ok else 1)


@app.command("plan")
def _plan(
    context: typer.Context,
    trace: Annotated[
        Path, Argument(help="Text, Parquet, Arrow or .npy: an example a row, in training order.")
    ],
    columns: Annotated[
        list[str] | None,
        Option(help="Those with ids: names, numbers from 1 or ranges, as in user,15-40."),
    ] = None,
    batch: Annotated[int, Option(help="Rows of the file in each lookup.")] = BATCH,
    capacities: Annotated[
        list[str] | None,
        Option(
            "--capacity",
            help="Rows, 250k, or a size, 4GiB; may be repeated. By default 1% to all of the ids.",
        ),
    ] = None,
    dim: Annotated[int, Option(help="The length of a vector.")] = DIM,
    optimizer: Annotated[str, Option(help=f"One of {', '.join(OPTIMIZERS)} or none.")] = "adagrad",
    dtype: Annotated[str, Option(help=f"One of {', '.join(DTYPES)}.")] = "float32",
    state_dtype: Annotated[str | None, Option(help="bfloat16 halves the state.")] = None,
    memory: Annotated[
        list[str] | None,
        Option(help="A budget, 8GiB, shared by a table for each column; may be repeated."),
    ] = None,
    disk_buffer: Annotated[
        str | None, Option(help="Its part of that; by default a quarter, up to 256MiB.")
    ] = None,
    shared_ids: Annotated[
        bool, Option("--shared-ids", help="Equal values in different columns are one id.")
    ] = False,
    keys: Annotated[str, Option(help="How text is read: auto, integer or word.")] = "auto",
    delimiter: Annotated[str | None, Option(help=r"One character, \t or ::.")] = None,
    header: Annotated[bool | None, Option(help="Whether a text file has one.")] = None,
    quoted: Annotated[bool, Option(help="Whether quotes enclose cells.")] = True,
    skip_lines: Annotated[int, Option(min=0, help="Lines to pass over at the top.")] = 0,
    max_ids: Annotated[int, Option(help="Sample a trace with more distinct ids.")] = MAX_IDS,
    plot: Plot = None,
    force: ForcePlot = False,
    as_json: AsJson = False,
) -> None:
    """Replay a log of ids, and show the hit rate and memory of capacities or of budgets."""
    arguments = {name: value for name, value in context.params.items() if name != "as_json"}
    arguments["columns"] = columns or ()
    arguments["capacities"] = [to_count(text) for text in capacities or ()]
    arguments["memory"] = [to_count(text) for text in memory or ()]
    arguments["disk_buffer"] = disk_buffer and to_count(disk_buffer)
    arguments["delimiter"] = "\t" if delimiter == r"\t" else delimiter
    with progress_bar("Replaying") as progress:
        report = tools.plan(**arguments, progress=progress)
    if as_json:
        display.show_json(report, best_hit_rate=report.best_hit_rate)
    else:
        display.show_plan(report, columns_chosen=bool(columns))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 1 for a failure, 2 for wrong usage."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return int(app(arguments or ["--help"], "emberstore", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:  # The reader has exited, as in `emberstore inspect | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _FAILURES as error:
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        say(f"error: {display.with_flags(cause)}", error=True)
        return 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage errors.
            raise
        say(f"error: {error.format_message().rstrip('.')}. See --help.", error=True)
        return 2
