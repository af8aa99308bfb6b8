"""A store's tables as a whole: opened at a commit, committed together, rolled back together.

The caller has sole use of the engine and all its tables for the length of each call.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

from emberstore._base import interrupts
from emberstore._base.files import remove_tree, storage_errors
from emberstore.errors import CorruptionError
from emberstore.format.manifest import Commit, Head, TableState
from emberstore.tiers import forks
from emberstore.tiers.commits import StoreFolder
from emberstore.tiers.disk import Disk
from emberstore.tiers.health import Health
from emberstore.tiers.residency import carried_over
from emberstore.tiers.resources import Resources
from emberstore.tiers.swap import Staged
from emberstore.tiers.table import TieredTable


class CommitRequest(NamedTuple):
    explicit: bool
    time: int
    step: int | None = None
    extra: bytes | None = None
    keep: str | None = None
    head_id: str | None = None


class Engine:
    origin: Commit  # the commit that the tables grew from
    tables: dict[str, TieredTable]
    health: Health  # that of `disk`, and still there once it is closed
    step: int | None
    new_extra: bytes | None  # None while `extra` is still the origin's

    def __init__(self, folder: StoreFolder, resources: Resources, number: int) -> None:
        """Open a commit of a folder whose head was read. The engine closes the folder."""
        self.folder = folder
        self.resources = resources
        self._disk: Disk | None = None
        try:
            with interrupts.deferred, storage_errors(f"open {folder.path}"):
                self._open_at(number)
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
                forks.before_opening(read_only=read_only)
                number = folder.choose(commit)
                if not allow_shard:
                    folder.require_unsharded()
                return cls(folder, resources, number)
            except BaseException:
                folder.close()
                raise

    def successor(self) -> Self | None:
        """For a reader: another engine, if the commit that it asked for is now a different one."""
        with storage_errors(f"open {self.folder.path}"):
            folder = StoreFolder(self.folder.path, create=False, read_only=True)
            try:
                return self.moved_to(folder, folder.choose(self.folder.wanted))
            except BaseException:
                folder.close()
                raise

    def moved_to(self, folder: StoreFolder, number: int) -> Self | None:
        if (folder.head.store_id, number) != (self.origin.store_id, self.origin.number):
            return type(self)(folder, self.resources, number)
        self.folder.head = folder.head  # its kept commits may be others
        folder.close()
        return None

    @property
    def disk(self) -> Disk:
        assert self._disk is not None
        return self._disk

    @property
    def is_open(self) -> bool:
        return self._disk is not None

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
            or self._differs_from_origin(lambda state: state.to_data() | {"heat_clock": 0})
        )

    def staging(self) -> contextlib.closing[Staged]:
        return contextlib.closing(Staged(self.disk, self.tables))

    def commit(self, request: CommitRequest) -> None:
        with interrupts.deferred, storage_errors("commit"):
            self.publish(*self.prepare(request))

    def prepare(self, request: CommitRequest) -> tuple[Commit, Head]:
        """The first phase: all is durable, but the store still opens at the commit before."""
        self.health.require_whole()
        explicit, time, step, extra, keep, head_id = request
        head, changed = self.folder.head, not explicit and self.changed_since_commit
        for table in self.tables.values():
            table.tiers.flush()
            table.state.change += 1
        self.disk.queue.drain()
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
        checkpoint = self.disk.database.checkpoint
        commit = self.folder.prepare(commit, checkpoint, extra or self.new_extra or self.origin)
        next_head = dataclasses.replace(
            head,
            id=head_id,
            latest=commit.number,
            explicit=commit.number if explicit else head.explicit,
            kept=head.kept | ({keep: commit.number} if keep else {}),
        )
        return commit, self.folder.prepare_head(next_head)

    def publish(self, commit: Commit, head: Head) -> None:
        with self.disk.health.changing:
            self.folder.publish(head)
            self.origin, self.step, self.new_extra = commit, commit.step, None
        self._remove_unused()

    def release(self, name: str) -> None:
        with storage_errors(f"release {name!r}"):
            self.publish_release(self.prepare_release(name))

    def prepare_release(self, name: str, head_id: str | None = None) -> Head:
        self.folder.number_of(name)
        kept = {other: n for other, n in self.folder.head.kept.items() if other != name}
        head = dataclasses.replace(self.folder.head, id=head_id, kept=kept)
        return self.folder.prepare_head(head)

    def publish_release(self, head: Head) -> None:
        with self.disk.health.changing:
            self.folder.publish(head)
        self._remove_unused()

    def rollback(self, number: int) -> None:
        former = {table.state.table_id: table.state.settings for table in self.tables.values()}
        with interrupts.deferred, storage_errors("roll back"):
            self._open_at(number)
            for table in self.tables.values():
                if settings := former.get(table.state.table_id):
                    table.configure(carried_over(table.state.settings, settings))

    def close(self) -> None:
        with interrupts.deferred:
            self.tables = {}
            try:
                self._close_disk(self._disk)
            finally:
                self._disk = None
                self.folder.close()

    def _open_at(self, number: int) -> None:
        """Open a commit beside the current state, and only then let go of that state."""
        commit = self.folder.read_commit(number)
        if not (self.is_open or self.folder.read_only):
            self.folder.remove_unused(number, None)  # what a dead writer left may fill the disk
        work, read_only = self.folder.check_out(commit), self.folder.read_only
        disk = None
        try:
            disk = Disk(work, self.resources, read_only=read_only and number > 0)
            tables = _open_tables(commit, disk, read_only=read_only)
        except BaseException:
            self._close_disk(disk)
            remove_tree(work, ignore_errors=True)
            raise
        old = self._disk
        with disk.health.changing:
            self._disk, self.health, self.tables = disk, disk.health, tables
            self.origin, self.step, self.new_extra = commit, commit.step, None
        self._close_disk(old)
        self._remove_unused()

    def _close_disk(self, disk: Disk | None) -> None:
        if disk is not None:
            disk.close()
            remove_tree(disk.database.path, ignore_errors=True)

    def _remove_unused(self) -> None:
        if not self.folder.read_only:
            self.folder.remove_unused(self.origin.number, self.disk.database.path)

    def _differs_from_origin(self, describe: Any) -> bool:
        now = {name: describe(table.state) for name, table in self.tables.items()}
        return now != {state.name: describe(state) for state in self.origin.tables}


def _visible_part(state: TableState) -> object:
    return state.family, state.revision, state.settings.to_data() | {"capacity": None}


def _open_tables(commit: Commit, disk: Disk, *, read_only: bool) -> dict[str, TieredTable]:
    families = set(disk.database.families)
    for state in commit.tables:
        if state.family not in families:
            raise CorruptionError(f"commit {commit.number} has no data for table {state.name!r}")
        families.remove(state.family)
    for family in () if read_only else families:
        disk.database.drop_family(family)
    return {state.name: TieredTable(state.copy(), disk) for state in commit.tables}
