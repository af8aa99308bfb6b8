"""`Store.snapshot`."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.format.manifest import TableState
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.chain import base_of
from emberstore.format.snapshot.manifest import Manifest
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Meter, Progress, TableStream
from emberstore.tiers import bulk
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import Residency
from emberstore.tiers.staging import staged_folder


class Plan(NamedTuple):
    """A snapshot that is about to be written."""

    manifest: Manifest  # without its tables and extra
    tables: list[Residency]
    deltas: set[str]  # those of them that are written as changes

    def streams(self, progress: Progress | None) -> Iterator[TableStream]:
        meter = Meter(progress, [tiers.state.info for tiers in self.tables])
        for tiers in self.tables:
            yield bulk.read(tiers, meter, changes_only=tiers.state.name in self.deltas)

    def track(self) -> None:
        for tiers in self.tables:
            bulk.start_tracking(tiers, self.manifest.id)


def save(
    engine: Engine,
    path: Path,
    now: int,
    *,
    base_path: Path | None,
    tables: Iterable[str] | None,
    track: bool,
    progress: Progress | None,
) -> None:
    planned = plan(engine, path, now, base_path, tables)
    with staged_folder(path) as draft:
        writer.write(draft, planned.manifest, planned.streams(progress), engine.extra)
    if track:
        with engine.disk.health.changing:
            planned.track()


def plan(
    engine: Engine, path: Path, now: int, base_path: Path | None, tables: Iterable[str] | None
) -> Plan:
    engine.health.require_whole()
    chosen = [engine.tables[name].tiers for name in chosen_tables(tables, engine.tables)]
    manifest = Manifest(engine.folder.head.store_id, now, engine.step)
    if base_path is None:
        return Plan(manifest, chosen, set())
    with storage_errors(f"read {base_path}"):
        base = Snapshot.open(base_path)
    deltas = _followers(base, [tiers.state for tiers in chosen], manifest.store_id)
    earlier = {*base.manifest.tables, *base.manifest.dropped, *base.manifest.left_out}
    absent = tuple(sorted(earlier - {tiers.state.name for tiers in chosen}))
    manifest = dataclasses.replace(
        manifest,
        base=base_of(path, base),
        dropped=absent if tables is None else (),
        left_out=() if tables is None else absent,
    )
    return Plan(manifest, chosen, deltas)


def chosen_tables(wanted: Iterable[str] | None, known: Collection[str]) -> list[str]:
    if wanted is None:
        return list(known)
    if isinstance(wanted, str):
        raise TypeError(f"tables must be a list of names, such as [{wanted!r}]")
    names = list(dict.fromkeys(checks.name("each of tables", name) for name in wanted))
    if not names or not set(names) <= set(known):
        raise ValueError(f"tables must be some of {list(known)}, not {names}")
    return names


def _followers(base: Snapshot, states: list[TableState], store_id: str) -> set[str]:
    """The tables whose changes since `base` are known. The others are new, and written whole."""
    following = []
    for state in states:
        saved = base.manifest.tables.get(state.name)
        if saved and state.snapshot_id == base.manifest.id:
            following.append(state)
        elif saved and (state.snapshot_id or state.table_id == saved.info.table_id):
            last = f"its last has id {state.snapshot_id}" if state.snapshot_id else "it has none"
            raise ValueError(
                f"base must be the last snapshot that table {state.name!r} wrote or restored, and "
                f"{base.folder} (id {base.manifest.id}) is not: {last}. A crash or a rollback "
                "forgets snapshots made after the commit, and untracked or read-only ones are "
                "never remembered. Write a full snapshot"
            )
    if not following and base.manifest.store_id != store_id:
        raise ValueError(f"base must be a snapshot of this store, and {base.folder} is not")
    return {state.name for state in following if state.tracks_changes}
