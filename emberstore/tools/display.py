"""What the command prints: reports, progress and errors."""

import contextlib
import dataclasses
import json
import re
import shlex
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import rich.progress
from rich.console import Console

from emberstore.format.streams import Progress
from emberstore.tools.counts import counted, format_bytes
from emberstore.tools.importing import Imported, Understood
from emberstore.tools.inspecting import Inspection
from emberstore.tools.planning import BudgetReport, Plan, ShareReport, describe_columns
from emberstore.tools.stressing.report import StressReport, Upkeep

_OPTIONS = (
    "columns|delimiter|dtype|duplicates|encoding|force|format|header|key_column|keys|merge|quoted|"
    "keys_file|replace|skip_lines|spaced_words|table|vector_columns|with_state"
)
_ARGUMENT = re.compile(rf'(?<= )({_OPTIONS})=("[^"]*"|True|False|[0-9]+)?(?![\w/])')
_LOG_EVERY_SECS = 30


def say(text: str, *, error: bool = False) -> None:
    """Print a line. Control characters are escaped, since names and words come from files."""
    stream = sys.stderr if error else sys.stdout
    safe = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show_json(report: Any, **more: Any) -> None:
    fields = report if isinstance(report, dict) else dataclasses.asdict(report)
    print(json.dumps(fields | more, indent=2))


def with_flags(message: str) -> str:
    """Rewrite the Python arguments that a message suggests, such as `force=True`, as flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        if value == "False":
            return f"--no-{name.removeprefix('with-')}"
        if value in (None, "True"):
            return f"--{name}"
        return f"--{name} {shlex.quote(value.strip(chr(34)))}"

    return _ARGUMENT.sub(flag, message)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Show a bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:  # In some releases of rich, a disabled bar prints an empty line.
        yield lambda done, total: None
        return
    with rich.progress.Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class Stages:
    """Progress through long work: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=None)
        self._status, self._logged_at = "", time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # Some releases of rich would print an empty line.
            self._bar.stop()

    def status(self, text: str) -> None:
        """The text before a colon names the stage, and a new stage resets the bar."""
        if text.partition(":")[0] != self._status.partition(":")[0]:
            self._bar.reset(self._task, description=text)
        self._status = text
        self._bar.update(self._task, description=text)

    def progress(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total)
        if self._bar.disable and time.monotonic() - self._logged_at >= _LOG_EVERY_SECS:
            self._logged_at = time.monotonic()
            say(f"{self._status} ({done:,} of {total:,})", error=True)


def show_understood(found: Understood) -> None:
    say(f"reading {counted(found.files, 'file')} as {found.format}")
    _field("key", with_flags(found.key))
    _field("vector", found.vector)
    _field("dim", found.dim)
    _field("counters and state", ", ".join(found.also) or None)
    if found.first_vector:
        values = [f"{value:.7g}" for value in found.first_vector]
        values = [*values[:5], "...", values[-1]] if len(values) > 7 else values
        _field("first row", f"{found.first_key!r:.60} [{', '.join(values)}]")
    sys.stdout.flush()  # A log shows this while a long import runs.
    _show_notes(found.notes)


def show_imported(report: Imported, *, dry_run: bool) -> None:
    _show_notes(report.notes[len(report.understood.notes) if report.understood else 0 :])
    rows, keyed = counted(report.rows, "row"), "words" if report.words else "integers"
    done = f"imported {rows} of dim {report.dim}, keyed by {keyed}, into {report.table!r}"
    say("nothing was imported: this is a dry run" if dry_run else done)


def _show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"note: {with_flags(note)}", error=True)


def show_inspection(report: Inspection) -> None:
    say(f"{report.kind} {report.path}")
    _field("id", report.id)
    _field("step", report.step)
    _field("size", format_bytes(report.size_bytes))
    for base in report.bases:
        _field("base", base)
    _field("dropped", ", ".join(report.dropped) or None)
    _field("kept", ", ".join(report.kept) or None)
    for name, table in report.tables.items():
        say("")
        say(f"table {name}")
        _field("rows", f"{table.rows:,}")
        for label in ("waiting", "words", "updates"):
            _field(label, f"{getattr(table, label):,}" if getattr(table, label) else None)
        _field("size", format_bytes(table.size_bytes))
        for label, value in table.settings.items():
            _field(label, _setting(value))
        for title, buckets in (("count", table.counts), ("idle", table.idle)):
            for label, rows in (buckets or {}).items():
                if rows:
                    bar = "#" * round(30 * rows / table.rows)
                    _field(f"{title} {label}", f"{rows:>13,} {rows / table.rows:6.1%} {bar}")


def show_plan(plan: Plan, *, columns_chosen: bool) -> None:
    say(
        f"{counted(plan.lookups, 'lookup')} in {counted(plan.batches, 'batch', 'batches')} "
        f"of {plan.batch:,}, from {describe_columns(plan.columns, chosen=columns_chosen)}"
    )
    sightings = "its first sighting is" if plan.distinct_ids == 1 else "their first sightings are"
    miss = "misses" if plan.distinct_ids == 1 else "miss"
    say(
        f"{counted(plan.distinct_ids, 'distinct id')}: {sightings} "
        f"{1 - plan.best_hit_rate:.1%} of the lookups, and {miss} at any capacity"
    )
    optimizer = plan.optimizer or "no optimizer"
    if plan.state_dtype == "bfloat16":
        optimizer += " with bfloat16 state"
    say(f"{plan.row_bytes:,} bytes a cached row: dim {plan.dim}, {plan.dtype}, {optimizer}")
    say("")
    lines = [("capacity", "of ids", "memory", "hit rate", "on repeats", "re-reads", "a batch")]
    lines += [
        (
            f"{point.rows:,}",
            f"{min(point.rows / plan.distinct_ids, 1):.1%}",
            format_bytes(point.cache_bytes),
            f"{point.hit_rate:.1%}",
            f"{point.repeat_hit_rate:.1%}",
            f"{point.rereads:,}",
            f"{point.rereads / plan.batches:,.1f}",
        )
        for point in plan.capacities
    ]
    _aligned(lines)
    for budget in plan.budgets:
        _show_budget(budget)
    for note in plan.notes:
        say(f"note: {note}", error=True)


def _show_budget(budget: BudgetReport) -> None:
    say("")
    say(
        f"memory {format_bytes(budget.memory_bytes)}: {format_bytes(budget.disk_buffer_bytes)} of "
        f"disk_buffer, and {counted(budget.rows, 'row')} for {counted(len(budget.tables), 'table')}"
    )
    rows, size = (sum(getattr(t, key) for t in budget.tables) for key in ("rows", "share_bytes"))
    ids = sum(table.distinct_ids for table in budget.tables)
    total = ShareReport("all", ids, rows, size, budget.hit_rate, budget.rereads)
    lines = [("column", "ids", "cached", "share", "hit rate", "re-reads")]
    lines += [
        (
            table.column,
            f"{table.distinct_ids:,}",
            f"{table.rows:,}",
            format_bytes(table.share_bytes),
            f"{table.hit_rate:.1%}",
            f"{table.rereads:,}",
        )
        for table in (*budget.tables, total)
    ]
    _aligned(lines)


def _aligned(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def show_stress(report: StressReport) -> None:
    options, speed, phases, check = report.options, report.speed, report.phases, report.check
    say(
        f"{counted(options.rows, 'row')} of dim {options.dim} with {options.optimizer} "
        f"({format_bytes(report.table_bytes)}), room for {report.capacity_rows:,} in the cache"
    )
    steps, ids = counted(options.steps, "step"), counted(options.batch, "id")
    say(f"{steps} of {ids}, {options.traffic} traffic")
    rate = options.rows / report.build_secs
    _field("build", f"{_time(report.build_secs)}, {rate:,.0f} rows/s, {options.build_order}")
    with_commits = report.ids_per_sec_with_commits
    _field("ids per second", f"{speed.ids_per_sec:,.0f}; with commits {with_commits:,.0f}")
    p50, p99, most = map(_time, (speed.p50_step_secs, speed.p99_step_secs, speed.max_step_secs))
    _field("step time", f"p50 {p50}, p99 {p99}, most {most}")
    ratio, stall = report.p99_step_ratio, _time(report.longest_stall_secs)
    _field("stalls", f"p99 step {ratio:.1f} times the median; a sleeping thread waited {stall}")
    _field("hit rate", f"{speed.hit_rate:.1%}; {speed.disk_read_rate:.2f} disk reads for each id")
    _field("commits", _commits(report))
    _field("deltas", _upkeep(report.deltas))
    _field("evictions", _upkeep(report.evictions))
    _field("training", f"{_time(report.train_secs)} of {_time(phases['train'].wall_secs)} in store")
    base, trained = report.base_memory_bytes, format_bytes(phases["train"].peak_memory_bytes)
    before = f", {format_bytes(base)} before the store opened" if base else ""
    _field(
        "peak memory",
        f"{format_bytes(report.peak_memory_bytes)}; {trained} before the check{before}",
    )
    _field("disk", f"{format_bytes(report.disk_bytes)}, {report.disk_ratio:.2f} times the rows")
    peaks = ", ".join(
        f"{name} {phase.peak_disk_bytes / report.table_bytes:.2f}" for name, phase in phases.items()
    )
    peak = format_bytes(report.peak_disk_bytes)
    _field("peak disk", f"{peak}, {report.peak_disk_ratio:.2f} times the rows; {peaks}")
    overall, build, train = (
        "unknown" if part.write_amplification is None else f"{part.write_amplification:.2f}"
        for part in (report, phases["build"], phases["train"])
    )
    _field("write amplification", f"{overall}; build {build}, training {train}")
    _field("check", f"{_time(phases['check'].wall_secs)}; reopen {_time(report.reopen_secs)}")
    _field("store", report.path)
    if report.ok:
        say(f"right: all {counted(check.rows, 'row')}, and every lookup of {steps}")
        if report.restored:
            say(f"right: all {counted(report.restored.rows, 'row')} restored from the deltas")
    else:
        say(
            f"FAILED: rows wrong {check.wrong_rows:,}, missing {check.missing_rows:,}, "
            f"extra {check.extra_rows:,}; lookups wrong in {check.wrong_steps:,} steps, "
            f"and for {check.wrong_samples:,} ids after the reopen"
        )
        if check.wrong_upkeep:
            say(f"FAILED: deltas or evictions with a wrong number of rows: {check.wrong_upkeep:,}")
        if report.restored and report.restored.problems:
            say("FAILED: the table that was restored from the deltas is wrong")


def _commits(report: StressReport) -> str:
    commits = report.commits[1:]
    secs = [commit.secs for commit in commits]
    changed = statistics.median(commit.changed_rows for commit in commits)
    return (
        f"{len(commits):,}; median {_time(statistics.median(secs))} "
        f"for {changed:,.0f} changed rows, most {_time(max(secs))}"
    )


def _upkeep(calls: Sequence[Upkeep]) -> str | None:
    if not calls:
        return None
    secs, rows = [call.secs for call in calls], statistics.median(call.rows for call in calls)
    median, most = _time(statistics.median(secs)), _time(max(secs))
    return f"{len(calls):,}; median {median} for {rows:,.0f} rows, most {most}"


def _time(secs: float) -> str:
    return f"{secs:,.1f} s" if secs >= 1 else f"{1e3 * secs:.{1 if secs >= 0.01 else 2}f} ms"


def _field(label: str, value: object) -> None:
    if value is not None:
        say(f"  {label:<19} {value}")


def _setting(value: Any) -> object:
    if not isinstance(value, dict):
        return value
    pairs = ", ".join(f"{key}={item}" for key, item in value.items() if key != "rule")
    return f"{value['rule']}({pairs})" if "rule" in value else pairs or None
