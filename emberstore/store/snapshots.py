"""`Store.snapshot` and `Store.restore`."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path

from emberstore import _checks
from emberstore.format import extra as extra_format
from emberstore.format.files import storage_errors
from emberstore.format.manifest import TableState, new_id
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.chain import Chain, base_of
from emberstore.format.snapshot.manifest import Manifest
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Meter, Progress, TableInfo
from emberstore.tiers import bulk
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import carried_over
from emberstore.tiers.staging import staged_folder
from emberstore.tiers.table import TieredTable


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
    chosen = [engine.tables[name].tiers for name in chosen_tables(tables, engine.tables)]
    manifest = Manifest(engine.folder.head.store_id, now, engine.step)
    deltas: set[str] = set()
    if base_path is not None:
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
    meter = Meter(progress, [tiers.state.info for tiers in chosen])
    streams = (bulk.read(t, meter, changes_only=t.state.name in deltas) for t in chosen)
    with staged_folder(path) as draft:
        writer.write(draft, manifest, streams, engine.extra)
    if track:
        with engine.disk.health.changing:
            for tiers in chosen:
                bulk.start_tracking(tiers, manifest.id)


def restore(
    engine: Engine, path: Path, *, tables: Iterable[str] | None, progress: Progress | None
) -> None:
    with storage_errors(f"restore {path}"):
        chain = Chain(path)
        manifest = chain.manifest
        names = chosen_tables(tables, [*manifest.tables, *manifest.dropped])
        everything = manifest.tables.keys() <= set(names)
        extra = chain.snapshots[0].extra() if everything else None
        streams = [chain.stream(name) for name in names if name in manifest.tables]
        meter = Meter(progress, [stream.info for stream in streams])
        with engine.staging() as staged:
            for stream in streams:
                state = _restored(stream.info, engine.tables.get(stream.info.name), manifest.id)
                staged.add(state, stream._replace(chunks=meter.watch(stream.chunks)))
            with engine.disk.health.changing:
                staged.install(dropping=[name for name in names if name in manifest.dropped])
                if everything:
                    engine.step, engine.new_extra = manifest.step, extra or extra_format.pack(None)


def chosen_tables(wanted: Iterable[str] | None, known: Collection[str]) -> list[str]:
    if wanted is None:
        return list(known)
    if isinstance(wanted, str):
        raise TypeError(f"tables must be a list of names, such as [{wanted!r}]")
    names = list(dict.fromkeys(_checks.name("each of tables", name) for name in wanted))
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


def _restored(info: TableInfo, present: TieredTable | None, snapshot_id: str) -> TableState:
    """A table that is already here keeps its capacity, and its identity for those who hold it."""
    return TableState(
        info.name,
        carried_over(info.settings, present.state.settings) if present else info.settings,
        present.state.table_id if present else new_id(),
        rows=info.rows,
        waiting=info.waiting,
        words=info.words,
        updates=info.updates,
        last_token=info.token,
        snapshot_id=snapshot_id,
    )
