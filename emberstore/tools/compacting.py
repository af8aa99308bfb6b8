"""Giving back the space of a store's replaced and deleted rows."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.format.streams import Progress
from emberstore.store.store import Store


@dataclass(frozen=True)
class Compaction:
    before_bytes: int
    after_bytes: int
    held_bytes: int  # the part of `after_bytes` that only earlier commits need
    held_by: tuple[str, ...]  # who keeps those commits
    committed: bool  # whether the compacted state is now the last explicit commit


def compact(
    store: str | os.PathLike[str],
    *,
    tables: Iterable[str] | None = None,
    progress: Progress | None = None,
) -> Compaction:
    """Compact a store that no writer has open.

    The last explicit commit, which `rollback` returns to, is replaced only if it has these rows.
    `tables` names some of its tables, and `progress` is called with (done, total).
    """
    path = checks.path("store", store)
    time = 0  # the store may go by a clock of its own, so the commit keeps the last one's time
    with storage_errors(f"compact {path}"), Store(path, create=False, clock=lambda: time) as opened:
        folder, time = opened._session.engine().folder, opened._session.last_time
        before = _size(path / "commits")
        opened.compact(tables, progress=progress)
        if committed := not opened.changed_since_commit and folder.head.explicit is not None:
            opened.commit()
    head, holders = folder.head, list[str]()
    with storage_errors(f"measure {path}"):
        commits = {int(c.name): c for c in path.glob("commits/*") if c.name.isdecimal()}
        after = _size(*commits.values())
        held = after - (_size(commits[head.latest]) if commits else 0)
    if head.explicit not in (None, head.latest):
        holders.append("the last explicit commit")
    holders += (f"the kept commit {name!r}" for name, n in head.kept.items() if n != head.latest)
    if commits.keys() - head.live_commits:
        holders.append("a reader")
    return Compaction(before, after, held, tuple(holders), committed)


def _size(*folders: Path) -> int:
    """Commits share files, and each counts once."""
    files = [file.stat() for folder in folders for file in folder.rglob("*") if file.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values())
