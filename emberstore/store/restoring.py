"""`Store.restore`: all is read and checked first, and only then does any table change.

A table that holds the base of some deltas takes just those, in place. Any other is loaded beside
the live one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from emberstore._base.files import new_id, storage_errors
from emberstore._base.record import Chunk
from emberstore.format import extra as extra_format
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.shards import WHOLE, Shard
from emberstore.format.snapshot.chain import Chain
from emberstore.format.snapshot.history import History
from emberstore.format.streams import Meter, Progress, TableInfo, TableStream, check_counts
from emberstore.store.snapshots import chosen_tables
from emberstore.tiers import bulk, following
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import carried_over
from emberstore.tiers.swap import Staged
from emberstore.tiers.table import TieredTable

Counts = list[tuple[int, int]]  # each table's rows and counters


def restore(
    engine: Engine,
    path: Path,
    *,
    tables: Iterable[str] | None,
    progress: Progress | None,
    shard: Shard = WHOLE,
    summed: Callable[[dict[str, Any], Counts], Counts] = lambda what, counts: counts,
    decided: Callable[[], object] = lambda: None,
) -> None:
    """`summed` adds up what all shards have read, and `decided` comes before the first change."""
    with storage_errors(f"restore {path}"), engine.staging() as staged:
        chain = Chain(path, lazy=True)
        manifest = chain.manifest
        names = chosen_tables(tables, [*manifest.tables, *manifest.dropped])
        everything = manifest.tables.keys() <= set(names)
        extra = chain.snapshots[0].extra() if everything else None
        histories = [
            chain.history(name, _held(engine, manifest.tables[name].info), shard)
            for name in names
            if name in manifest.tables
        ]
        meter = Meter(progress, [], sum(history.size for history in histories))
        infos = [
            _load(staged, history, engine.tables.get(history.info.name), meter, manifest.id)
            if history.whole
            else _try_out(engine.tables[history.info.name], history, meter)
            for history in histories
        ]
        what = {"snapshot": manifest.id, "tables": names}
        totals = summed(what, [(info.rows, info.waiting) for info in infos])
        for history, (rows, waiting) in zip(histories, totals, strict=True):
            check_counts(history.info, rows, waiting)
        decided()
        with engine.disk.health.changing:
            for history, info in zip(histories, infos, strict=True):
                if not history.whole:
                    _follow(engine.tables[info.name], history, info, manifest.id)
            staged.install(dropping=[name for name in names if name in manifest.dropped])
            if everything:
                engine.step, engine.new_extra = manifest.step, extra or extra_format.pack(None)


def _held(engine: Engine, info: TableInfo) -> str | None:
    table = engine.tables.get(info.name)
    if table is None or table.state.settings.layout != info.settings.layout:
        return None
    return table.state.held_snapshot


def _load(
    staged: Staged, history: History, present: TieredTable | None, meter: Meter, snapshot_id: str
) -> TableInfo:
    """A table that is already here keeps its capacity, and its identity for those who hold it."""
    info = history.info
    state = TableState(
        info.name,
        _settings(info, present),
        present.state.table_id if present else new_id(),
        words=info.words,
        updates=info.updates,
        last_token=info.token,
        snapshot_id=snapshot_id,
        snapshot_revision=0,
    )

    def counting() -> Iterator[Chunk]:
        for chunk, _ in history.changes(meter):
            state.rows += len(chunk.rows)
            state.waiting += len(chunk.counters)
            yield chunk

    staged.add(state, TableStream(info, counting(), history.words()))
    return state.info


def _try_out(table: TieredTable, history: History, meter: Meter) -> TableInfo:
    """Read the deltas once without using them, so that damage in their last file costs nothing."""
    rows, waiting = following.outcome(table.tiers, history.changes(meter))
    for _ in history.words():
        pass
    return dataclasses.replace(history.info, rows=rows, waiting=waiting)


def _follow(table: TieredTable, history: History, info: TableInfo, snapshot_id: str) -> None:
    if history.snapshots:
        following.apply(table.tiers, history.changes(Meter(None, [])), history.words(), info)
    table.configure(_settings(info, table))
    bulk.start_tracking(table.tiers, snapshot_id)


def _settings(info: TableInfo, present: TieredTable | None) -> TableSettings:
    return carried_over(info.settings, present.state.settings) if present else info.settings
