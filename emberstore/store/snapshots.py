"""`Store.snapshot` and `Store.restore`, given checked paths, and the steps that feeds share."""

import dataclasses
import errno
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from emberstore._base import checks, interrupts
from emberstore._base.files import new_id, storage_errors, sync
from emberstore.errors import CorruptionError, NotAStoreError, StorageError
from emberstore.format import extra as extra_format
from emberstore.format.manifest import FEED_CHAINS, FeedMark, TableState, TrackedBase
from emberstore.format.precision import STATE_DTYPES
from emberstore.format.settings import TableSettings, checked_dtype
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.chain import Chain, base_of
from emberstore.format.snapshot.history import History
from emberstore.format.snapshot.manifest import MANIFEST, Form, Manifest, SavedTable
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Meter, Progress, TableInfo, about_table, check_counts
from emberstore.format.words import check_word_count
from emberstore.store import upkeep
from emberstore.store.coordinator import Coordinator, all_shared_settings
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers import bulk, vocabulary
from emberstore.tiers.engine import Engine, Staging
from emberstore.tiers.frozen import FrozenTable, Preserved
from emberstore.tiers.residency import PendingBase, Residency, carried_over
from emberstore.tiers.table import TieredTable


class SnapshotRequest(NamedTuple):
    path: Path
    base: Path | None
    tables: Iterable[str] | None
    track: bool
    progress: Progress | None
    form: Form


class Plan(NamedTuple):
    """How each table of a snapshot is written."""

    chains: dict[str, int]  # by name
    deltas: set[str]  # those that are written as changes
    word_deltas: set[str]  # those whose learned words are too
    mark: FeedMark | None = None  # if it is a feed's link


class Incoming(NamedTuple):
    """What a restore or a pull is about to make of the store."""

    manifest: Manifest
    histories: list[History]
    dropping: list[str]
    extra: bytes | None  # None leaves it and the step as they are
    mark: FeedMark | None = None  # if it is a feed's link


class RestoreRequest(NamedTuple):
    path: Path
    tables: Iterable[str] | None
    progress: Progress | None
    dtype: str | None
    state_dtype: str | None

    @classmethod
    def checked(
        cls, path: Any, tables: Any, progress: Progress | None, dtype: Any, state_dtype: Any
    ) -> Self:
        return cls(
            checks.path("path", path),
            tables,
            progress,
            None if dtype is None else checked_dtype("dtype", dtype),
            None
            if state_dtype is None
            else checked_dtype("state_dtype", state_dtype, STATE_DTYPES),
        )


def checked_form(with_state: Any, dtype: Any) -> Form:
    dtype = None if dtype is None else checked_dtype("dtype", dtype)
    return Form(checks.flag("with_state", with_state), dtype).check()


def begin(
    session: Session, coordinator: Coordinator, task: Task, request: SnapshotRequest
) -> upkeep.Work:
    """The leading shard makes a hidden folder, all write into it, and the leader names it."""
    path, wanted = request.path.resolve(), request.tables
    if wanted is not None and not isinstance(wanted, str):
        wanted = list(wanted)

    def awaited(other: Task) -> bool:
        shared = wanted is None or any(name in other.tables for name in map(str, wanted))
        if other.kind == "snapshot":
            return request.base is not None and (shared or other.path == request.base.resolve())
        return shared and upkeep.is_sweep(other)

    with upkeep.settled(session, coordinator, awaited, writing=bool(request.base)) as engine:
        engine.health.require_whole()
        now, names = coordinator.now(session), upkeep.chosen_tables(wanted, engine.tables)
        manifest, deltas = _plan(engine, request, names, now)
        if session.tasks.running(lambda other: other.path == path and not other.cancelled):
            raise FileExistsError(errno.EEXIST, "A snapshot is being written", str(request.path))
        if coordinator.leads:
            writer.refuse_taken(request.path)
        coordinator.require_same(
            {
                "name": request.path.name,
                "base": manifest.base and manifest.base.id,
                "tables": names,
                "track": request.track,
                **request.form._asdict(),
                "wait": task.blocking,
                "settings": all_shared_settings(engine),
            }
        )
        plan = agreed_plan(coordinator, engine, dict.fromkeys(names, request.form.chain), deltas)
        extra = engine.extra if coordinator.leads else None
        shard, tables = coordinator.shard, [engine.tables[name].residency for name in names]
        manifest = dataclasses.replace(
            manifest, id=coordinator.new_id(), world_size=shard.world_size
        )
        with interrupts.deferred:
            task.path = path
            session.tasks.add(task, names)
            frozen = freeze(session, task, tables, plan, manifest, track=request.track)
    made = task.cleanup.enter_context(writer.draft_for(path)) if coordinator.leads else path
    draft = path.parent / coordinator.gather(made.name)[0]
    if not draft.is_dir():
        raise StorageError(
            f"a snapshot needs a folder that all ranks share, and {request.path.parent} is not "
            "the one that rank 0 writes to"
        )
    report = task.reporter(request.progress, lambda: upkeep.activity(tables))
    meter = Meter(report, [table.info for table in frozen])

    def work(peers: Coordinator) -> None:
        with storage_errors(f"write {request.path}"):
            streams = (table.stream(meter) for table in frozen)
            own = writer.write_tables(writer.into(draft), streams, request.form, shard)
            if not peers.leads:  # the leader syncs the folder once the manifest is there
                sync(draft)
        task.check()
        by_rank = peers.gather([table.to_data() for table in own])
        if peers.leads:
            with storage_errors(f"write {request.path}", but=(FileExistsError,)):
                saved = [joined(parts) for parts in zip(*by_rank, strict=True)]
                for file in (file for table in saved for file in table.files):
                    file.check_size(draft)
                writer.finish(writer.into(draft), manifest, saved, extra)
                sync(draft)
                task.check()
                writer.publish(draft, path)
        peers.gather(None)

    return work


def agreed_plan(
    coordinator: Coordinator, engine: Engine, chains: dict[str, int], based: Iterable[str]
) -> Plan:
    """A shard may have given up its notes, and then all write that table whole."""
    own = sorted(based)
    words = [n for n in own if engine.tables[n].state.bases[chains[n]].words_noted >= 0]
    by_rank = zip(*coordinator.gather([own, words]), strict=True)
    deltas, word_deltas = (set(own).intersection(*names) for names in by_rank)
    return Plan(chains, deltas, word_deltas)


def freeze(
    session: Session,
    task: Task,
    tables: list[Residency],
    plan: Plan,
    manifest: Manifest,
    *,
    track: bool,
) -> list[FrozenTable]:
    """Fix the moment. With `track`, the tables follow this snapshot once it is whole."""
    lease, frozen = session.lease_in_use(), []
    bases: list[tuple[Residency, PendingBase]] = []
    health, preserved = lease.engine.health, Preserved(lease.engine.work_folder)
    task.cleanup.callback(lambda: lease)  # a reader's refresh must not close this engine
    task.cleanup.callback(preserved.close)

    def settle(whole: bool) -> None:
        with health.changing:
            for table, base in bases:
                table.settle_base(base, whole=whole and not health.fault)

    task.on_settling = settle if track else None
    for table in tables:
        chain = plan.chains[name := table.state.name]
        delta, all_learned = chain if name in plan.deltas else None, name not in plan.word_deltas
        frozen.append(FrozenTable(table, preserved, delta=delta, all_learned=all_learned))
        task.cleanup.callback(frozen[-1].close)
        if track:
            base = table.state.new_base(manifest.id, replica=manifest.form == Form())
            base.mark = plan.mark
            bases.append((table, table.add_pending_base(chain, base, frozen[-1].view)))
    return frozen


def restore(session: Session, coordinator: Coordinator, request: RestoreRequest) -> None:
    """The caller holds every lock."""
    engine, (path, tables, progress, dtype, state_dtype) = session.engine(), request
    swept = upkeep.swept_tables(session)
    with storage_errors(f"restore {path}"):
        chain = Chain(path, lazy=True)
        manifest = chain.manifest
        names = upkeep.chosen_tables(tables, [*manifest.tables, *manifest.dropped])
        everything = manifest.tables.keys() <= set(names)
        extra = chain.snapshots[0].extra() or extra_format.pack(None) if everything else None
        histories = []
        for info in (manifest.tables[name].info for name in names if name in manifest.tables):
            with about_table(info.name):
                settings = info.settings.in_precision(dtype, state_dtype)
            info = dataclasses.replace(info, settings=settings)
            held = None if info.name in swept else _held(engine, info, manifest.form.chain)
            histories.append(chain.history(info.name, held, coordinator.shard)._replace(info=info))
        coordinator.require_same(
            {"snapshot": manifest.id, "tables": names, "dtype": dtype, "state_dtype": state_dtype}
        )
        dropping = [name for name in names if name in manifest.dropped]
        install(session, coordinator, Incoming(manifest, histories, dropping, extra), progress)


def install(
    session: Session, coordinator: Coordinator, incoming: Incoming, progress: Progress | None
) -> None:
    """All is read and checked first, and only then does any table change.

    A table that is a replica of the base of some deltas takes just those, in place. Any other is
    loaded beside the live one. The caller holds every lock.
    """
    engine, (manifest, histories, dropping, extra, mark) = session.engine(), incoming
    with engine.staging() as staging:
        meter = Meter(progress, [], sum(history.size for history in histories))
        live = [engine.tables.get(history.info.name) for history in histories]
        chains = [_chain_for(table, incoming) for table in live]
        infos = [
            _try_deltas(table, history, meter)
            if table and not history.whole
            else _load(staging, history, table, meter, incoming, chain)
            for history, table, chain in zip(histories, live, chains, strict=True)
        ]
        by_rank = coordinator.gather(
            [(i.rows, i.waiting, i.learned, h.whole) for i, h in zip(infos, histories, strict=True)]
        )
        disturbed = set(dropping)  # a pull's deltas are ordinary changes, which tasks outlast
        for history, *counts in zip(histories, *by_rank, strict=True):
            rows, waiting, learned, loaded = map(sum, zip(*counts, strict=True))
            check_counts(history.info, rows, waiting)
            check_word_count(history.info.name, history.info.learned, learned)
            if loaded or not mark:
                disturbed.add(history.info.name)
        coordinator.decide()
        with engine.health.changing:
            session.tasks.cancel(lambda task: not disturbed.isdisjoint(task.tables))
            for history, info, chain in zip(histories, infos, chains, strict=True):
                if not history.whole:
                    _apply_deltas(engine.tables[info.name], history, info, incoming, chain)
            staging.install(dropping=dropping)
            if extra:
                engine.step, engine.new_extra = manifest.step, extra
    coordinator.conclude(engine.tables.values())


def _plan(
    engine: Engine, request: SnapshotRequest, names: list[str], now: int
) -> tuple[Manifest, set[str]]:
    """The manifest without its tables and extra, and the tables that are written as changes."""
    manifest = Manifest(engine.folder.head.store_id, now, engine.step, form=request.form)
    if request.base is None:
        return manifest, set()
    try:
        with storage_errors(f"read {request.base}"):
            base = Snapshot.open(request.base)
    except NotAStoreError as error:
        raise NotAStoreError(
            f"{error}. A delta needs its base's {MANIFEST}, though none of its other files. "
            "store.publish needs no copy of a base at all"
        ) from None
    if (form := base.manifest.form) != request.form:
        raise ValueError(
            f"a delta must match its base, and {request.base} was written with "
            f"with_state={form.with_state} and dtype={form.dtype!r}"
        )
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


def _tracked_since(base: Snapshot, states: list[TableState], store_id: str) -> set[str]:
    """The tables whose changes since `base` are known. The others are new, and written whole."""
    tracked, form = [], base.manifest.form
    for state in states:
        saved, own = base.manifest.tables.get(state.name), state.bases.get(form.chain)
        if saved and own and own.snapshot_id == base.manifest.id:
            tracked.append(state)
        elif saved and (own or state.table_id == saved.info.table_id):
            last = f"its last has id {own.snapshot_id}" if own else "it has none"
            raise ValueError(
                f"base must be the last snapshot that table {state.name!r} wrote or restored, and "
                f"{base.folder} (id {base.manifest.id}) is not: {last}. A crash or a rollback "
                "forgets snapshots made after the commit, and untracked or read-only ones are "
                "never remembered. Write a full snapshot"
            )
    if not tracked and base.manifest.store_id != store_id:
        raise ValueError(f"base must be a snapshot of this store, and {base.folder} is not")
    saved_tables = base.manifest.tables
    return {
        state.name
        for state in tracked
        if state.bases[form.chain].tracks_changes
        and not state.bases[form.chain].converted
        # A commit of release 0.1.0 forgets that a restore changed the table's precision.
        and form.settings_for(state.settings).layout
        == saved_tables[state.name].info.settings.layout
    }


def joined(parts: Sequence[dict[str, object]]) -> SavedTable:
    """One table, from each rank's account of its own files."""
    tables = [SavedTable.from_data(part) for part in parts]
    if len({table.whole for table in tables}) > 1:
        raise CorruptionError(f"the shards of {tables[0].info.name!r} follow different snapshots")
    info = dataclasses.replace(
        tables[0].info,
        rows=sum(table.info.rows for table in tables),
        waiting=sum(table.info.waiting for table in tables),
        learned=sum(table.info.learned for table in tables),
    )
    files = tuple(file for table in tables for file in table.files)
    return SavedTable(info, tables[0].whole, files, tables[0].all_learned)


def _held(engine: Engine, info: TableInfo, chain: int) -> str | None:
    """The snapshot of which the live table is a replica, if deltas could be applied to it."""
    table = engine.tables.get(info.name)
    if table is None or table.state.settings.layout != info.settings.layout:
        return None
    return table.state.held_snapshot(chain)


def _chain_for(present: TieredTable | None, incoming: Incoming) -> int:
    if incoming.mark is None:
        return incoming.manifest.form.chain
    return present.residency.chain_for(incoming.mark.feed) if present else FEED_CHAINS[0]


def _ended(state: TableState, incoming: Incoming, chain: int) -> set[int]:
    """A restore makes a table forget its other snapshots, but not its feeds."""
    return {chain, *(n for n, base in state.bases.items() if not (incoming.mark or base.mark))}


def _load(
    staging: Staging,
    history: History,
    present: TieredTable | None,
    meter: Meter,
    incoming: Incoming,
    chain: int,
) -> TableInfo:
    """A table that is already here keeps its capacity, and its identity for those who hold it."""
    info, manifest, others = history.info, incoming.manifest, {}
    if present:
        ended = _ended(present.state, incoming, chain)
        emptied = present.state.emptied(info.settings)
        others = {n: base for n, base in emptied.bases.items() if n not in ended}
    # The rows are loaded with change number 0.
    records, converted = info.rows + info.waiting, _converted(info, manifest)
    base = TrackedBase(manifest.id, 0, 0, 0, records, converted=converted, mark=incoming.mark)
    state = TableState(
        info.name,
        _settings(info, present),
        present.state.table_id if present else new_id(),
        updates=info.updates,
        last_token=info.token,
        bases=others | {chain: base},
    )
    chunks = (changes.chunk for changes in history.changes(meter))
    staging.add(state).residency.load(chunks, history.words(), history.learned())
    return state.info


def _try_deltas(table: TieredTable, history: History, meter: Meter) -> TableInfo:
    """Read the deltas once without using them, so that damage in their last file costs nothing."""
    rows, waiting = bulk.counts_after(table.residency, history.changes(meter))
    for _ in history.words():
        pass
    learned = vocabulary.count_after(table.residency, history.learned(), whole=history.all_learned)
    return dataclasses.replace(history.info, rows=rows, waiting=waiting, learned=learned)


def _apply_deltas(
    table: TieredTable, history: History, info: TableInfo, incoming: Incoming, chain: int
) -> None:
    table.residency.stop_tracking(_ended(table.state, incoming, chain))
    if history.snapshots:
        table.residency.apply_learned(history.learned(), whole=history.all_learned)
        table.residency.apply_delta(history.changes(Meter(None, [])), history.words(), info)
    table.configure(_settings(info, table))
    converted = _converted(info, incoming.manifest)
    table.residency.start_tracking(chain, incoming.manifest.id, incoming.mark, converted=converted)


def _converted(info: TableInfo, manifest: Manifest) -> bool:
    return info.settings.layout != manifest.tables[info.name].info.settings.layout


def _settings(info: TableInfo, present: TieredTable | None) -> TableSettings:
    return carried_over(info.settings, present.state.settings) if present else info.settings
