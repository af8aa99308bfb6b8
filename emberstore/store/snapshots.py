"""`Store.snapshot` and `Store.restore`, given checked paths and sole use of the engine."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from emberstore._base import checks
from emberstore._base.files import new_id, storage_errors, sync
from emberstore.errors import CorruptionError, StorageError
from emberstore.format import extra as extra_format
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.chain import Chain, base_of
from emberstore.format.snapshot.history import History
from emberstore.format.snapshot.manifest import Manifest, SavedTable
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Meter, Progress, TableInfo, check_counts
from emberstore.store.coordinator import Coordinator, all_shared_settings
from emberstore.tiers import bulk
from emberstore.tiers.engine import Engine, Staging
from emberstore.tiers.residency import carried_over
from emberstore.tiers.table import TieredTable


class SnapshotRequest(NamedTuple):
    path: Path
    base: Path | None
    tables: Iterable[str] | None
    track: bool
    progress: Progress | None


def save(engine: Engine, coordinator: Coordinator, request: SnapshotRequest, now: int) -> None:
    """The leading shard makes a hidden folder, all write into it, and the leader names it."""
    path = request.path
    engine.health.require_whole()
    names = _chosen_tables(request.tables, engine.tables)
    manifest, deltas = _plan(engine, request, names, now)
    coordinator.require_same(
        {
            "name": path.name,
            "base": manifest.base and manifest.base.id,
            "tables": names,
            "track": request.track,
            "settings": all_shared_settings(engine),
        }
    )
    extra = engine.extra if coordinator.leads else None
    shard, tables = coordinator.shard, [engine.tables[name].residency for name in names]
    manifest = dataclasses.replace(manifest, id=coordinator.new_id(), world_size=shard.world_size)
    with writer.staged_folder(path) if coordinator.leads else contextlib.nullcontext(path) as made:
        draft = path.resolve().parent / coordinator.gather(made.name)[0]
        if not draft.is_dir():
            raise StorageError(
                f"a snapshot needs a folder that all ranks share, and {path.parent} is not the one "
                "that rank 0 writes to"
            )
        meter = Meter(request.progress, [table.state.info for table in tables])
        streams = (
            (bulk.read_changes if table.state.name in deltas else bulk.read)(table, meter)
            for table in tables
        )
        with storage_errors(f"write {path}"):
            own = writer.write_tables(draft, streams, shard)
            if not coordinator.leads:  # the leader syncs the folder once the manifest is there
                sync(draft)
        by_rank = coordinator.gather([table.to_data() for table in own])
        if coordinator.leads:
            saved = [_joined(draft, parts) for parts in zip(*by_rank, strict=True)]
            writer.finish(draft, manifest, saved, extra)
    coordinator.decide()
    with engine.health.changing:
        for table in tables if request.track else ():
            table.start_tracking(manifest.id)


def restore(
    engine: Engine,
    coordinator: Coordinator,
    path: Path,
    tables: Iterable[str] | None,
    progress: Progress | None,
) -> None:
    """All is read and checked first, and only then does any table change.

    A table that is a replica of the base of some deltas takes just those, in place. Any other is
    loaded beside the live one.
    """
    with storage_errors(f"restore {path}"), engine.staging() as staging:
        chain = Chain(path, lazy=True)
        manifest = chain.manifest
        names = _chosen_tables(tables, [*manifest.tables, *manifest.dropped])
        everything = manifest.tables.keys() <= set(names)
        extra = chain.snapshots[0].extra() if everything else None
        histories = [
            chain.history(name, _held(engine, manifest.tables[name].info), coordinator.shard)
            for name in names
            if name in manifest.tables
        ]
        meter = Meter(progress, [], sum(history.size for history in histories))
        infos = [
            _load(staging, history, engine.tables.get(history.info.name), meter, manifest.id)
            if history.whole
            else _try_deltas(engine.tables[history.info.name], history, meter)
            for history in histories
        ]
        coordinator.require_same({"snapshot": manifest.id, "tables": names})
        by_rank = coordinator.gather([(info.rows, info.waiting) for info in infos])
        for history, *counts in zip(histories, *by_rank, strict=True):
            check_counts(history.info, *map(sum, zip(*counts, strict=True)))
        coordinator.decide()
        with engine.health.changing:
            for history, info in zip(histories, infos, strict=True):
                if not history.whole:
                    _apply_deltas(engine.tables[info.name], history, info, manifest.id)
            staging.install(dropping=[name for name in names if name in manifest.dropped])
            if everything:
                engine.step, engine.new_extra = manifest.step, extra or extra_format.pack(None)
    coordinator.conclude(engine.tables.values())


def _plan(
    engine: Engine, request: SnapshotRequest, names: list[str], now: int
) -> tuple[Manifest, set[str]]:
    """The manifest without its tables and extra, and the tables that are written as changes."""
    manifest = Manifest(engine.folder.head.store_id, now, engine.step)
    if request.base is None:
        return manifest, set()
    with storage_errors(f"read {request.base}"):
        base = Snapshot.open(request.base)
    deltas = _tracked_since(base, [engine.tables[name].state for name in names], manifest.store_id)
    earlier = {*base.manifest.tables, *base.manifest.dropped, *base.manifest.left_out}
    absent = tuple(sorted(earlier - set(names)))
    manifest = dataclasses.replace(
        manifest,
        base=base_of(request.path, base),
        dropped=absent if request.tables is None else (),
        left_out=() if request.tables is None else absent,
    )
    return manifest, deltas


def _chosen_tables(wanted: Iterable[str] | None, known: Collection[str]) -> list[str]:
    if wanted is None:
        return list(known)
    if isinstance(wanted, str):
        raise TypeError(f"tables must be a list of names, such as [{wanted!r}]")
    names = list(dict.fromkeys(checks.name("each of tables", name) for name in wanted))
    if not names or not set(names) <= set(known):
        raise ValueError(f"tables must be some of {list(known)}, not {names}")
    return names


def _tracked_since(base: Snapshot, states: list[TableState], store_id: str) -> set[str]:
    """The tables whose changes since `base` are known. The others are new, and written whole."""
    tracked = []
    for state in states:
        saved = base.manifest.tables.get(state.name)
        if saved and state.snapshot_id == base.manifest.id:
            tracked.append(state)
        elif saved and (state.snapshot_id or state.table_id == saved.info.table_id):
            last = f"its last has id {state.snapshot_id}" if state.snapshot_id else "it has none"
            raise ValueError(
                f"base must be the last snapshot that table {state.name!r} wrote or restored, and "
                f"{base.folder} (id {base.manifest.id}) is not: {last}. A crash or a rollback "
                "forgets snapshots made after the commit, and untracked or read-only ones are "
                "never remembered. Write a full snapshot"
            )
    if not tracked and base.manifest.store_id != store_id:
        raise ValueError(f"base must be a snapshot of this store, and {base.folder} is not")
    return {state.name for state in tracked if state.tracks_changes}


def _joined(draft: Path, parts: Sequence[dict[str, object]]) -> SavedTable:
    """One table, from each rank's account of its own files."""
    tables = [SavedTable.from_data(part) for part in parts]
    if len({table.whole for table in tables}) > 1:
        raise CorruptionError(f"the shards of {tables[0].info.name!r} follow different snapshots")
    info = dataclasses.replace(
        tables[0].info,
        rows=sum(table.info.rows for table in tables),
        waiting=sum(table.info.waiting for table in tables),
    )
    files = tuple(file for table in tables for file in table.files)
    for file in files:
        file.check_size(draft)
    return SavedTable(info, tables[0].whole, files)


def _held(engine: Engine, info: TableInfo) -> str | None:
    """The snapshot of which the live table is a replica, if deltas could be applied to it."""
    table = engine.tables.get(info.name)
    if table is None or table.state.settings.layout != info.settings.layout:
        return None
    return table.state.held_snapshot


def _load(
    staging: Staging, history: History, present: TieredTable | None, meter: Meter, snapshot_id: str
) -> TableInfo:
    """A table that is already here keeps its capacity, and its identity for those who hold it."""
    info = history.info
    state = TableState(
        info.name,
        _settings(info, present),
        present.state.table_id if present else new_id(),
        updates=info.updates,
        last_token=info.token,
        snapshot_id=snapshot_id,
        snapshot_revision=0,
    )
    chunks = (changes.chunk for changes in history.changes(meter))
    staging.add(state).residency.load(chunks, history.words())
    return state.info


def _try_deltas(table: TieredTable, history: History, meter: Meter) -> TableInfo:
    """Read the deltas once without using them, so that damage in their last file costs nothing."""
    rows, waiting = bulk.counts_after(table.residency, history.changes(meter))
    for _ in history.words():
        pass
    return dataclasses.replace(history.info, rows=rows, waiting=waiting)


def _apply_deltas(table: TieredTable, history: History, info: TableInfo, snapshot_id: str) -> None:
    if history.snapshots:
        table.residency.apply_delta(history.changes(Meter(None, [])), history.words(), info)
    table.configure(_settings(info, table))
    table.residency.start_tracking(snapshot_id)


def _settings(info: TableInfo, present: TieredTable | None) -> TableSettings:
    return carried_over(info.settings, present.state.settings) if present else info.settings
