"""A store's tables as a whole: opened at a commit, committed together, rolled back together.

The caller has sole use of the engine and all its tables for the length of each call, unless that
says otherwise.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from emberstore._base import interrupts
from emberstore._base.files import remove_tree, storage_errors
from emberstore.errors import CorruptionError, StorageError
from emberstore.format.manifest import Commit, Head, TableState
from emberstore.tiers.budget import Quota
from emberstore.tiers.disk import Checkpoint, DiskTier
from emberstore.tiers.residency import carried_over
from emberstore.tiers.runtime import Health, Resources, Runtime
from emberstore.tiers.store_folder import StoreFolder
from emberstore.tiers.table import TieredTable


class CommitRequest(NamedTuple):
    explicit: bool
    time: int
    step: int | None = None
    extra: bytes | None = None
    keep: str | None = None


class FixedCommit(NamedTuple):
    """A commit whose moment is fixed, and of which nothing is written yet."""

    request: CommitRequest
    commit: Commit
    extra: bytes | Commit
    write_checkpoint: Callable[[Path], Checkpoint]


class Staging:
    """Tables that are built beside the live ones, and then take their place all at once.

    Closing it discards whatever was not installed.
    """

    def __init__(self, live: dict[str, TieredTable], disk: DiskTier, runtime: Runtime) -> None:
        self._live, self._disk, self._runtime = live, disk, runtime
        self._tables: dict[str, TieredTable] = {}
        self._unused_families: set[str] = set()

    def add(self, empty: TableState) -> TieredTable:
        self._unused_families.add(empty.family)
        self._disk.create(empty.family)
        table = self._tables[empty.name] = TieredTable(empty, self._disk, self._runtime)
        return table

    def install(self, dropping: Iterable[str] = ()) -> None:
        with self._runtime.health.changing:
            replaced = [self._live[n] for n in (*self._tables, *dropping) if n in self._live]
            self._unused_families = {table.state.family for table in replaced}
            for name in self._tables.keys() & self._live.keys():
                self._tables[name].refusals = self._live[name].refusals
            self._live.update(self._tables)
            dropped = [self._live.pop(name) for name in self._live.keys() & set(dropping)]
            if budget := self._runtime.resources.budget:
                # A rollback brings such a table back with its stored capacity, which is ignored.
                budget.fixed_tables -= {table.state.table_id for table in dropped}
                budget.leave(quotas_of(replaced))
                budget.join(quotas_of(self._tables.values()))

    def close(self) -> None:
        # If this fails, the next open drops any family that no table names.
        with interrupts.deferred, contextlib.suppress(Exception):
            for family in self._unused_families:
                self._runtime.forget(family)
                self._disk.drop(family)


class Engine:
    origin: Commit  # the commit that the tables grew from
    tables: dict[str, TieredTable]
    runtime: Runtime
    health: Health  # the runtime's, which every call checks
    step: int | None
    new_extra: bytes | None  # None while `extra` is still the origin's
    compacted: bool  # whether a commit would free space, though no row has changed
    _disk: DiskTier

    def __init__(self, folder: StoreFolder, resources: Resources, number: int) -> None:
        """Open a commit of a folder whose head was read. The engine closes the folder."""
        self.folder = folder
        self.resources = resources
        self.is_open, self.tables = False, {}
        try:
            with interrupts.deferred, storage_errors(f"open {folder.path}"):
                self._open_at(folder.read_commit(number))
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(
        cls,
        path: Path,
        resources: Resources,
        *,
        create: bool,
        read_only: bool,
        commit: int | str | None = None,
        allow_shard: bool = False,
    ) -> Self:
        with storage_errors(f"open {path}"):
            folder = StoreFolder(path, create=create, read_only=read_only)
            try:
                number = folder.choose(commit)
                if not allow_shard:
                    folder.require_unsharded()
                return cls(folder, resources, number)
            except BaseException:
                folder.close()
                raise

    @property
    def extra(self) -> bytes | None:
        with storage_errors("read extra"):
            return self.new_extra or self.folder.read_extra(self.origin)

    @property
    def changed_since_commit(self) -> bool:
        head, origin = self.folder.head, self.origin
        if origin.number != (head.explicit or 0) and (
            origin.changed or origin.number != head.latest
        ):
            return True
        return self._differs_from_origin(_visible_part)

    @property
    def has_unsaved_state(self) -> bool:
        return (
            (self.origin.number, self.origin.step) != (self.folder.head.latest, self.step)
            or self.new_extra is not None
            or self.compacted
            or self._differs_from_origin(_part_worth_saving)
        )

    @property
    def work_folder(self) -> Path:
        """On the store's disk, and removed when the engine closes."""
        return self._disk.path

    def staging(self) -> contextlib.closing[Staging]:
        return contextlib.closing(Staging(self.tables, self._disk, self.runtime))

    def catch_up(self) -> None:
        """Wait for the disk tier's work that a commit would wait for. This needs no table."""
        self._disk.catch_up()

    def fix_commit(self, request: CommitRequest) -> FixedCommit:
        self.health.require_whole()
        if any(table.residency.sweep for table in self.tables.values()):
            raise StorageError("a commit cannot be made halfway through an evict")
        explicit, time, step, extra, _ = request
        self.compacted = False
        head, changed = self.folder.head, not explicit and self.changed_since_commit
        for table in self.tables.values():
            table.residency.flush()
            table.residency.end_period()
        commit = Commit(
            head.store_id,
            head.latest + 1,
            head.rank,
            head.world_size,
            parent=self.origin.number,
            step=self.step if step is None else step,
            time=time,
            changed=changed,
            tables=tuple(table.state.copy() for table in self.tables.values()),
        )
        saved_extra = extra or self.new_extra or self.origin
        return FixedCommit(request, commit, saved_extra, self._disk.freeze())

    def prepare(self, fixed: FixedCommit, head_id: str) -> tuple[Head, Commit]:
        """The first phase of a commit: all is durable, but the store opens at the one before.

        The tables may be in use meanwhile.
        """
        head, explicit, keep = self.folder.head, fixed.request.explicit, fixed.request.keep
        commit = self.folder.prepare(fixed.commit, fixed.write_checkpoint, fixed.extra)
        next_head = dataclasses.replace(
            head,
            id=head_id,
            latest=commit.number,
            explicit=commit.number if explicit else head.explicit,
            kept=head.kept | ({keep: commit.number} if keep else {}),
        )
        return self.folder.prepare_head(next_head), commit

    def prepare_release(self, name: str, head_id: str) -> Head:
        """The first phase of letting go of a kept commit."""
        self.folder.number_of(name)
        kept = {other: n for other, n in self.folder.head.kept.items() if other != name}
        head = dataclasses.replace(self.folder.head, id=head_id, kept=kept)
        return self.folder.prepare_head(head)

    def publish(
        self,
        head: Head,
        commit: Commit | None = None,
        sole_use: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """The second phase: make a prepared head, and its new commit if any, the store's."""
        with self.health.changing:
            self.folder.publish(head)
            if commit:
                with sole_use():
                    self.origin, self.step, self.new_extra = commit, commit.step, None
        self._remove_unused()

    def rollback(self, commit: Commit) -> None:
        former = {table.state.table_id: table.state.settings for table in self.tables.values()}
        with interrupts.deferred:
            self._open_at(commit)
            for table in self.tables.values():
                if settings := former.get(table.state.table_id):
                    table.configure(carried_over(table.state.settings, settings))

    def join_budget(self) -> None:
        """Let the tables draw on the memory budget, if any, as the store's present ones."""
        if budget := self.resources.budget:
            budget.join(quotas_of(self.tables.values()))

    def check(self) -> None:
        """Assert the invariants of every table, and that the disk tier holds no other table."""
        families = sorted(table.state.family for table in self.tables.values())
        assert families == sorted(self._disk.families), "tables and families do not match"
        for table in self.tables.values():
            table.residency.check()
        if budget := self.resources.budget:
            budget.check()

    def close(self) -> None:
        with interrupts.deferred:
            self._leave_budget()
            self.tables = {}
            try:
                if self.is_open:
                    _shut(self.runtime, self._disk, self._disk.path)
            finally:
                self.is_open = False
                vars(self).pop("_disk", None)  # a closed store must not hold on to its buffers
                self.folder.close()

    def _open_at(self, commit: Commit) -> None:
        """Open a commit beside the current state, and only then let go of that state."""
        read_only = self.folder.read_only
        if not (self.is_open or read_only):
            # A dead writer's files may fill the disk.
            self.folder.remove_unused(commit.number, None)
        work, runtime, disk = self.folder.check_out(), Runtime(self.resources), None
        try:
            disk = DiskTier(
                work,
                runtime,
                read_only=read_only and commit.number > 0,
                checked=self.folder.checkpoint(commit),
            )
            tables = _open_tables(commit, disk, runtime, read_only=read_only)
        except BaseException:
            _shut(runtime, disk, work)
            raise
        old = (self.runtime, self._disk, self._disk.path) if self.is_open else None
        with runtime.health.changing:
            self.runtime, self.health, self._disk = runtime, runtime.health, disk
            self.origin, self.step, self.new_extra = commit, commit.step, None
            self._leave_budget()
            self.tables, self.is_open, self.compacted = tables, True, False
        if old:
            self.join_budget()
            _shut(*old)
        self._remove_unused()

    def _leave_budget(self) -> None:
        if budget := self.resources.budget:
            budget.leave(quotas_of(self.tables.values()))

    def _remove_unused(self) -> None:
        if not self.folder.read_only:
            self.folder.remove_unused(self.origin.number, self._disk.path)

    def _differs_from_origin(self, describe: Callable[[TableState], object]) -> bool:
        now = {name: describe(table.state) for name, table in self.tables.items()}
        return now != {state.name: describe(state) for state in self.origin.tables}


def quotas_of(tables: Iterable[TieredTable]) -> list[Quota]:
    return [quota for table in tables for quota in table.residency.quotas.values()]


def _visible_part(state: TableState) -> object:
    return state.family, state.revision, state.settings.to_data() | {"capacity": None}


def _part_worth_saving(state: TableState) -> object:
    """These two also move when records only pass between the tiers."""
    data = state.to_data()
    bases = [base | {"noted": 0} for base in data["bases"]]
    return data | {"heat_clock": 0, "noted": 0, "bases": bases}


def _open_tables(
    commit: Commit, disk: DiskTier, runtime: Runtime, *, read_only: bool
) -> dict[str, TieredTable]:
    families = set(disk.families)
    for state in commit.tables:
        if state.family not in families:
            raise CorruptionError(f"commit {commit.number} has no data for table {state.name!r}")
        families.remove(state.family)
    for family in () if read_only else families:
        disk.drop(family)
    tables = {state.name: TieredTable(state.copy(), disk, runtime) for state in commit.tables}
    for table in tables.values() if read_only else ():
        table.residency.share()
    return tables


def _shut(runtime: Runtime, disk: DiskTier | None, work: Path) -> None:
    runtime.close()
    if disk:
        disk.close()
    remove_tree(work, ignore_errors=True)
