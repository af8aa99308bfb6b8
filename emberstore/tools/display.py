"""What the command prints: reports, progress and errors."""

import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import rich.progress
from rich.console import Console

from emberstore.format.streams import Progress
from emberstore.tools.inspecting import Inspection

_OPTIONS = (
    "delimiter|dtype|duplicates|encoding|force|format|header|key_column|keys|merge|quoted|"
    "replace|skip_lines|spaced_words|table|vector_columns|with_state"
)
_ARGUMENT = re.compile(rf'(?<= )({_OPTIONS})=("[^"]*"|True|False)?(?![\w/])')


def say(text: str, *, error: bool = False) -> None:
    """One line. Names and words come from files, so nothing in them may steer the terminal."""
    stream = sys.stderr if error else sys.stdout
    safe = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show_json(report: Any, **more: Any) -> None:
    fields = report if isinstance(report, dict) else dataclasses.asdict(report)
    print(json.dumps(fields | more, indent=2))


def with_flags(message: str) -> str:
    """The library's messages give the way out as Python arguments."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        if value == "False":
            return f"--no-{name.removeprefix('with-')}"
        return f"--{name}" if value in (None, "True") else f"--{name} {value.strip(chr(34))}"

    return _ARGUMENT.sub(flag, message)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """On standard error, and only on a terminal."""
    console = Console(stderr=True)
    with rich.progress.Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:,.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:,.1f} TiB"


def show_inspection(report: Inspection) -> None:
    say(f"{report.kind} {report.path}")
    _field("id", report.id)
    _field("step", report.step)
    _field("size", size(report.size_bytes))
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
        _field("size", size(table.size_bytes))
        for label, value in table.settings.items():
            _field(label, _setting(value))
        for title, buckets in (("count", table.counts), ("idle", table.idle)):
            for label, rows in (buckets or {}).items():
                if rows:
                    bar = "#" * round(30 * rows / table.rows)
                    _field(f"{title} {label}", f"{rows:>13,} {rows / table.rows:6.1%} {bar}")


def _field(label: str, value: object) -> None:
    if value is not None:
        say(f"  {label:<19}{value}")


def _setting(value: Any) -> object:
    if not isinstance(value, dict):
        return value
    pairs = ", ".join(f"{key}={item}" for key, item in value.items() if key != "rule")
    return f"{value['rule']}({pairs})" if "rule" in value else pairs or None
