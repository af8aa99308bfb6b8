"""What a store or a snapshot holds."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from emberstore._base import checks
from emberstore.format.snapshot.chain import Chain
from emberstore.format.streams import Meter, Progress
from emberstore.store.sources import Source, open_source

# Each bucket's lowest value.
_COUNTS = {
    "0": 0,
    "1": 1,
    "2-9": 2,
    "10-99": 10,
    "100-999": 100,
    "1000-9999": 1000,
    "10000+": 10**4,
}
_IDLE_SECS = {
    "<1min": 0,
    "1min-1h": 60,
    "1h-1d": 3600,
    "1d-7d": 86_400,
    "7d-30d": 7 * 86_400,
    "30d+": 30 * 86_400,
}


@dataclass(frozen=True)
class TableReport:
    rows: int
    waiting: int
    words: int
    updates: int
    size_bytes: int  # in a delta, of its own files alone
    settings: dict[str, Any]
    counts: dict[str, int] | None  # rows by how often they were looked up
    idle: dict[str, int] | None  # rows by the time since their last use, when this was saved


@dataclass(frozen=True)
class Inspection:
    path: str
    kind: str  # "store", "snapshot" or "delta"
    id: str
    step: int | None
    time: int  # by the store's clock, when this was saved
    size_bytes: int
    bases: tuple[str, ...]  # a delta's, newest first
    dropped: tuple[str, ...]
    kept: tuple[str, ...]  # a store's kept commits
    tables: dict[str, TableReport]


def inspect(
    path: str | os.PathLike[str], *, spread: bool = True, progress: Progress | None = None
) -> Inspection:
    """Describe a snapshot, or a store's last commit. `spread=False` reads no rows."""
    folder = checks.path("path", path)
    with open_source(folder) as source:
        origin, meter = source.origin, Meter(progress, source.tables.values())
        tables = {name: _report(source, name, meter if spread else None) for name in source.tables}
        if isinstance(origin, Chain):
            manifest, kept = origin.manifest, {}
            kind, identity = "delta" if manifest.base else "snapshot", manifest.id
            files, dropped = manifest.files, manifest.dropped
            bases = tuple(str(snapshot.folder) for snapshot in origin.snapshots[1:])
        else:
            commit, kept = origin.origin, origin.folder.head.kept
            kind, identity, bases, dropped = "store", commit.store_id, (), ()
            files = [*commit.files, commit.extra] if commit.extra else list(commit.files)
    size_bytes = sum(file.size for file in files)
    return Inspection(
        *(str(folder), kind, identity, source.step, source.time, size_bytes),
        *(bases, dropped, tuple(kept), tables),
    )


def _report(source: Source, name: str, meter: Meter | None) -> TableReport:
    info, origin = source.tables[name], source.origin
    if isinstance(origin, Chain):
        size_bytes = sum(file.size for file in origin.manifest.tables[name].files)
    else:
        size_bytes = origin.tables[name].residency.disk.size_bytes
    counts = idle = None
    if meter:
        counts, idle = dict.fromkeys(_COUNTS, 0), dict.fromkeys(_IDLE_SECS, 0)
        for rows, _ in meter.watch(source.stream(name).chunks):
            _tally(counts, _COUNTS, rows["count"])
            _tally(idle, _IDLE_SECS, source.time - rows["last_seen"].astype(np.float64))
    settings = info.settings.to_data() | {"state": dict(info.settings.state)}
    return TableReport(
        info.rows, info.waiting, info.all_words, info.updates, size_bytes, settings, counts, idle
    )


def _tally(totals: dict[str, int], buckets: dict[str, int], values: Any) -> None:
    positions = np.searchsorted(list(buckets.values())[1:], values, "right")
    for label, count in zip(buckets, np.bincount(positions, minlength=len(buckets)), strict=True):
        totals[label] += int(count)
