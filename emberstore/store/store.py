"""A store as its users see it."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, Self
from weakref import WeakValueDictionary

from numpy.typing import DTypeLike

from emberstore._base import checks, interrupts
from emberstore._base.folders import Scratch
from emberstore._base.record import Floats
from emberstore.admit import Admission
from emberstore.format import extra as extra_format
from emberstore.format.streams import Progress
from emberstore.init import Initializer
from emberstore.optim import Optimizer
from emberstore.store import committing, restoring, serving, several, snapshots
from emberstore.store.config import read_config
from emberstore.store.declare import declare
from emberstore.store.session import Session
from emberstore.store.table import Table
from emberstore.tiers.engine import Engine
from emberstore.tiers.resources import Resources


class _Stored(enum.Enum):
    """Marks an argument that was left out, since None means "turn it off"."""

    VALUE = enum.auto()

    def __repr__(self) -> str:
        return "<stored or default>"


_STORED = _Stored.VALUE


class Store:
    """A folder of tables that commit together. One process writes it at a time.

    With no `path` it is a scratch store, removed at close. `clock` gives the time in seconds.
    `disk_buffer` is the one budget for all that the disk tier holds in memory, and `direct_io`
    keeps its files out of the page cache as well. `at` opens a kept commit, not the latest.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        read_only: bool = False,
        clock: Callable[[], float] = time.time,
        threads: int | None = None,
        direct_io: bool = False,
        disk_buffer: int | str = "256MiB",
        huge_pages: bool = True,
        at: str | None = None,
    ) -> None:
        create, read_only = checks.flag("create", create), checks.flag("read_only", read_only)
        resources = Resources.checked(threads, direct_io, disk_buffer, huge_pages)
        at = None if at is None else checks.name("at", at)
        if not callable(clock):
            raise TypeError(
                f"clock must be a function that gives seconds, not {checks.show(clock)}"
            )
        if path is None and (read_only or not create):
            raise ValueError("path is needed with read_only=True or create=False")
        scratch = Scratch() if path is None else None
        folder = scratch.folder if scratch else checks.path("path", path)
        # Weak, since each table holds its store, and one that nobody holds is released at once.
        self._handles: WeakValueDictionary[tuple[str, str], Table] = WeakValueDictionary()

        def undo() -> None:
            if hasattr(self, "_session"):
                self._session.close()
            elif scratch:
                scratch.remove()

        with interrupts.undoing(undo):  # or Ctrl-C's traceback would keep the store locked
            engine = self._open_engine(
                folder, resources, create=create and not at, read_only=read_only, commit=at
            )
            self._session = Session(engine, clock, scratch)

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Open the store and declare the tables that a TOML file describes.

        `overrides` are arguments of `Store`, such as `clock`, and win over the file's.
        """
        config = read_config(checks.path("file", file))
        store = cls(**config.store | overrides)
        try:
            for name, settings in config.tables.items():
                if store.read_only:  # a reader serves the stored rules, and chooses only this
                    settings = {k: v for k, v in settings.items() if k in ("dim", "capacity")}
                store.table(name, **settings)
        except BaseException:
            store.close(commit=False)
            raise
        return store

    def table(
        self,
        name: str,
        dim: int | _Stored = _STORED,
        *,
        capacity: int | str | _Stored | None = _STORED,
        dtype: DTypeLike | _Stored = _STORED,
        initializer: Initializer | _Stored = _STORED,
        optimizer: Optimizer | _Stored | None = _STORED,
        admission: Admission | _Stored | None = _STORED,
        padding_id: int | _Stored | None = _STORED,
        demote_after_secs: float | _Stored | None = _STORED,
        max_cold_secs: float | _Stored | None = _STORED,
        seed: int | _Stored = _STORED,
        reset_optimizer: bool = False,
    ) -> Table:
        """Get or create a table.

        A new table has `capacity="1GiB"`, `dtype="float32"`, `initializer=Normal()`, `seed=0` and
        no other rule, unless told otherwise. On an existing table an argument left out keeps its
        stored value, and None turns a rule off. `capacity` is rows, a size, or None for no bound.
        """
        arguments = {
            "dim": dim,
            "capacity": capacity,
            "dtype": dtype,
            "initializer": initializer,
            "optimizer": optimizer,
            "admission": admission,
            "padding_id": padding_id,
            "demote_after_secs": demote_after_secs,
            "max_cold_secs": max_cold_secs,
            "seed": seed,
        }
        given = {key: value for key, value in arguments.items() if value is not _STORED}
        name = checks.name("name", name)
        reset_optimizer = checks.flag("reset_optimizer", reset_optimizer)
        with self._session.whole() as engine:
            declare(engine, name, given, reset_optimizer=reset_optimizer)
            return self._handle(engine, name)

    def __getitem__(self, name: str) -> Table:
        """An existing table, with its stored settings."""
        with self._session.outline() as engine:
            return self._handle(engine, name)

    def __contains__(self, name: object) -> bool:
        return name in self.tables

    __iter__ = None  # or Python would try store[0]; iterate over `tables` instead

    @property
    def tables(self) -> Mapping[str, Table]:
        with self._session.outline() as engine:
            return MappingProxyType({name: self._handle(engine, name) for name in engine.tables})

    def drop(self, name: str) -> None:
        """Remove a table. Like any change, this is durable at the next commit."""
        with self._session.whole(writing=True) as engine, engine.staging() as staged:
            staged.install(dropping=[self._handle(engine, name).name])

    def lookup(self, ids: Mapping[str, Any], *, train: bool | None = None) -> dict[str, Floats]:
        """Look up several tables at once, given by name. Ids may be `Bags`, which are pooled.

        The tables are worked on side by side, and if one is refused none changes.
        """
        train = not self.read_only if train is None else checks.flag("train", train)
        return several.lookup(self._session, ids, train=train)

    def update(self, updates: Mapping[str, tuple[Any, Any]]) -> None:
        """Update several tables, given `{name: (ids, grads)}`: all of them, or none."""
        several.update(self._session, updates)

    def commit(
        self, step: int | None = None, extra: Any = None, *, keep: str | None = None
    ) -> None:
        """Make the present state of all tables durable, as one moment.

        `step` is a label, and `extra` any value that msgpack takes; left out, both stay as they
        were. `keep` holds this commit under a name until `release`.
        """
        step = None if step is None else checks.integer("step", step)
        keep = None if keep is None else checks.name("keep", keep)
        packed = None if extra is None else extra_format.pack(extra)
        committing.commit(self._session, step, packed, keep)

    def rollback(self, name: str | None = None) -> None:
        """Return to the last explicit commit, or to a kept one. Durable at the next commit."""
        committing.rollback(self._session, None if name is None else checks.name("name", name))

    def release(self, name: str) -> None:
        """Let go of a kept commit."""
        with self._session.whole(writing=True) as engine:
            engine.release(checks.name("name", name))

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        tables: Iterable[str] | None = None,
        track: bool = True,
        progress: Progress | None = None,
    ) -> None:
        """Write the present state as Arrow files, in a new folder. Other calls wait meanwhile.

        With `base`, the last snapshot written or restored, it holds only the changes since.
        `track=False` leaves that base as it is. `progress` is called with (done, total).
        """
        folder, track = checks.path("path", path), checks.flag("track", track)
        base_path = None if base is None else checks.path("base", base)
        with self._session.whole(writing=base is not None) as engine:
            snapshots.save(
                engine,
                folder,
                self._session.now(),
                base_path=base_path,
                tables=tables,
                track=track and not self.read_only,
                progress=progress,
            )

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Replace tables by a snapshot's, all or none, following a delta to its bases.

        With all of the snapshot's tables it also sets `step` and `extra`. Other tables stay.
        Like any change, this is durable at the next commit.
        """
        folder = checks.path("path", path)
        with self._session.whole(writing=True) as engine:
            restoring.restore(engine, folder, tables=tables, progress=progress)

    def refresh(self, *, warm: bool = True) -> bool:
        """Move a read-only store to the newest commit, and return whether there was one.

        Other threads go on looking up meanwhile. With `warm`, the rows that are cached are read
        from the new commit before it is served, which for that while takes a second cache.
        """
        return serving.refresh(self._session, warm=checks.flag("warm", warm))

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which this thread stays on one commit of a read-only store."""
        serving.require_reader(self._session, "pinned")
        return serving.pinned(self._session)

    def close(self, commit: bool = True) -> None:
        """Commit, then release everything. The last explicit commit stays open to `rollback`."""
        committing.close(self._session, commit=checks.flag("commit", commit))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(commit=kind is None)

    def __repr__(self) -> str:
        return f"<emberstore.Store {self.path}{' (closed)' if self.closed else ''}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Store cannot be pickled or copied; open it by path instead")

    @property
    def path(self) -> Path:
        return self._session.path

    @property
    def read_only(self) -> bool:
        return self._session.read_only

    @property
    def closed(self) -> bool:
        return self._session.closed

    @property
    def step(self) -> int | None:
        with self._session.outline() as engine:
            return engine.step

    @property
    def extra(self) -> Any:
        """A new copy of what was committed as `extra`, or None."""
        with self._session.outline() as engine:
            packed = engine.extra
        return None if packed is None else extra_format.unpack(packed)

    @property
    def kept(self) -> tuple[str, ...]:
        """The names of the kept commits."""
        with self._session.outline(healthy=False) as engine:
            return tuple(engine.folder.head.kept)

    @property
    def changed_since_commit(self) -> bool:
        """Whether the tables have moved on from the last explicit commit."""
        with self._session.whole() as engine:
            return engine.changed_since_commit

    def _open_engine(self, folder: Path, resources: Resources, **how: Any) -> Engine:
        return Engine.open(folder, resources, **how)

    def _handle(self, engine: Engine, name: str) -> Table:
        if name not in engine.tables:
            raise KeyError(f"no table {checks.show(name)}; the store has {list(engine.tables)}")
        key = name, engine.tables[name].state.table_id
        return self._handles.get(key) or self._handles.setdefault(key, self._new_table(*key))

    def _new_table(self, name: str, table_id: str) -> Table:
        return Table(self, name, table_id)
