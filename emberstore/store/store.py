"""A store and its tables as users see them. Each refers to the other, so both are here."""

import contextlib
import enum
import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, Literal, Self, overload
from weakref import WeakValueDictionary

from numpy.typing import DTypeLike

from emberstore._base import checks, interrupts, machine, places
from emberstore._base.folders import Scratch
from emberstore._base.record import Bools, Floats
from emberstore.admit import Admission
from emberstore.errors import EmberstoreError
from emberstore.format import extra as extra_format
from emberstore.format.manifest import TableState
from emberstore.format.streams import Progress
from emberstore.init import Initializer
from emberstore.optim import Optimizer
from emberstore.store import (
    commits,
    feeds,
    metrics,
    multi_table,
    notebook,
    reading,
    refresh,
    snapshots,
    upkeep,
    warming,
)
from emberstore.store.config import read_config
from emberstore.store.coordinator import Coordinator
from emberstore.store.declare import CapacityWatch, declare, declaring
from emberstore.store.overlap import Overlap, Updates
from emberstore.store.session import Session
from emberstore.store.table import TableHandle
from emberstore.store.tasks import Awaited, Kind, Task
from emberstore.tiers.engine import Engine
from emberstore.tiers.runtime import DEFAULT_DISK_BUFFER, Resources


class _Stored(enum.Enum):
    """Marks an argument that was left out, since None means "turn it off"."""

    VALUE = enum.auto()

    def __repr__(self) -> str:
        return "<stored or default>"


_STORED = _Stored.VALUE
_SCRATCH_WARNING = "this is a scratch store, so nothing is kept after close; give Store a path"


class Table(TableHandle):
    """A map from int64 ids to trainable vectors. Get one from `Store.table`.

    Calls are safe from several threads. One that is refused changes nothing.
    """

    def __init__(self, store: "Store", state: TableState) -> None:
        super().__init__(store._session, store._coordinator, state)
        self._store = store

    @property
    def store(self) -> "Store":
        return self._store


class Store:
    """A folder of tables that commit together. One process writes it at a time.

    With no `path` it is a scratch store, removed at close. `clock` gives the time in seconds.
    `disk_buffer` is the one budget for all that the disk tier holds in memory, and `direct_io`
    keeps its files out of the page cache as well. `at` opens a kept commit, not the latest.

    With `read_only` it reads the newest commit, beside a writer if there is one. With
    `create=False` a missing store is an error. `threads` is how many may be busy at once, by
    default one for each core up to 8. `huge_pages` puts caches on them where the system has them.

    `memory`, such as "8GiB", is one budget for all caches and `disk_buffer`, which is then at most
    a quarter of it by default. It moves between the tables to where it saves most disk reads.
    """

    _coordinator = Coordinator()

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        read_only: bool = False,
        clock: Callable[[], float] = time.time,
        threads: int | None = None,
        direct_io: bool = False,
        disk_buffer: int | str = DEFAULT_DISK_BUFFER,
        huge_pages: bool = True,
        at: str | None = None,
        memory: int | str | None = None,
    ) -> None:
        create, read_only = checks.flag("create", create), checks.flag("read_only", read_only)
        resources = Resources.checked(threads, direct_io, disk_buffer, huge_pages, memory)
        if (wanted := resources.memory_bytes) and wanted > (available := machine.memory_bytes()):
            warnings.warn(
                f"memory is {wanted / 2**30:.1f} GiB, but this machine has "
                f"{available / 2**30:.1f} GiB for this process",
                stacklevel=2,
            )
        self._capacity_watch = CapacityWatch()
        at = None if at is None else checks.name("at", at)
        if not callable(clock):
            raise TypeError(
                f"clock must be a function that gives seconds, not {checks.show(clock)}"
            )
        if path is None and (read_only or not create):
            raise ValueError("path is needed with read_only=True or create=False")
        self._clock = functools.partial(clock)  # not every function can be held weakly
        scratch = Scratch() if path is None else None
        folder = scratch.folder if scratch else checks.path("path", path)
        # These are weak, since a table holds its store, and a store that nobody holds must end.
        self._handles: WeakValueDictionary[tuple[str, str], Table] = WeakValueDictionary()

        def undo() -> None:
            if hasattr(self, "_session"):
                self._session.close()
            elif scratch:
                scratch.remove()

        # Without the undoing, the traceback of a signal's handler would keep the store locked.
        with interrupts.undoing(undo), interrupts.whole_call():
            engine = self._coordinator.open_engine(
                folder, resources, create=create and not at, read_only=read_only, commit=at
            )
            self._session = Session(self, engine, self._clock, scratch)

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Open the store and declare the tables that a TOML `file` describes.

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
        state_dtype: DTypeLike | _Stored = _STORED,
        fallback_id: int | _Stored | None = _STORED,
    ) -> Table:
        """Get or create a table.

        On an existing table an argument left out keeps its stored value, and None turns a rule off.

        Args:
            name: letters, digits, "_" and ".".
            dim: the length of a vector. A new table needs it.
            capacity: the cache, as rows, a size, or None for no bound. By default "1GiB",
                or in a store with `memory` a share of that.
            dtype: what vectors are stored in: "float32" by default, "float64", "float16",
                "bfloat16", or for serving "int8" or "int4". The last four are read as float32.
            initializer: gives a new row its values. By default `init.Normal()`.
            optimizer: steps the rows in `update`. By default there is none.
            admission: decides when an id gets a row. By default it does at once.
            padding_id: an id that always reads as zeros, and is never trained.
            demote_after_secs: a row that is idle for so long leaves the cache at `evict`.
            max_cold_secs: a row that is idle for so long is deleted at `evict`.
            seed: for first values, admission and rounding. By default 0.
            reset_optimizer: start the optimizer's state afresh in every row.
            state_dtype: "bfloat16" halves the optimizer's state. By default it is float32, or
                float64 in such a table.
            fallback_id: ids without a row read this id's row in place of zeros, and train it. That
                row is made now, and is never deleted.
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
            "state_dtype": state_dtype,
            "fallback_id": fallback_id,
        }
        given = {key: value for key, value in arguments.items() if value is not _STORED}
        given["reset_optimizer"] = reset_optimizer
        with declaring(self._session, self._coordinator, name, given) as engine:
            declare(self._session, self._coordinator, name, given)
            return self._hand_out(engine, name)

    def __getitem__(self, name: str) -> Table:
        """The existing table of this `name`, with its stored settings."""
        with self._session.outline() as engine:
            return self._hand_out(engine, name)

    def __contains__(self, name: object) -> bool:
        return name in self.tables

    __iter__ = None  # or Python would try store[0]; iterate over `tables` instead

    @property
    def tables(self) -> Mapping[str, Table]:
        with self._session.outline() as engine:
            return MappingProxyType({name: self._handle(engine, name) for name in engine.tables})

    def drop(self, name: str) -> None:
        """Remove the table of this `name`. Like any change, this is durable at the next commit."""

        def on_table(task: Task) -> bool:
            return name in task.tables

        with (
            self._collective("drop"),
            self._settled(lambda task: task.blocking and on_table(task)) as engine,
        ):
            self._coordinator.require_same({"name": self._handle(engine, name).name})
            self._coordinator.decide()
            with engine.staging() as staging, engine.health.changing:
                self._session.tasks.cancel(on_table)
                staging.install(dropping=[name])

    @overload
    def lookup(
        self,
        ids: Mapping[str, Any],
        *,
        train: bool | None = None,
        return_found: Literal[False] = False,
    ) -> dict[str, Floats]: ...

    @overload
    def lookup(
        self, ids: Mapping[str, Any], *, train: bool | None = None, return_found: Literal[True]
    ) -> dict[str, tuple[Floats, Bools]]: ...

    def lookup(
        self, ids: Mapping[str, Any], *, train: bool | None = None, return_found: bool = False
    ) -> dict[str, Any]:
        """Look up several tables side by side. If one is refused, none changes.

        Args:
            ids: `{name: ids}`. In place of ids, `es.Bags` are pooled.
            train: as for `Table.lookup`.
            return_found: likewise. Each table's result is then a pair.
        """
        return_found = checks.flag("return_found", return_found)
        training = not self.read_only if train is None else checks.flag("train", train)
        began = time.perf_counter()
        if self.read_only and not training:
            calls, reads = reading.lookup(self._session, ids)
        else:
            calls, reads = self._look_up_locked(ids, train, training)
        self._session.latencies.add(time.perf_counter() - began)
        return {n: c.result(r, return_found) for n, c, r in zip(ids, calls, reads, strict=True)}

    def _look_up_locked(
        self, ids: Mapping[str, Any], train: bool | None, training: bool
    ) -> reading.Reads:
        with multi_table.using(self._session, "ids", ids, writing=training) as engine:
            for name in ids if train else ():
                engine.tables[name].require_trainable()
            calls = [multi_table.checked_lookup(engine.tables[n], ids[n]) for n in ids]
            if not calls:
                return [], []
            now = self._session.now() if training else None
            return calls, multi_table.lookup(calls, now, self._coordinator)

    def update(self, updates: Mapping[str, tuple[Any, Any]], *, observe: bool = True) -> None:
        """Update several tables: all of them, or none.

        Args:
            updates: `{name: (ids, grads)}`, with ids or `es.Bags`.
            observe: as for `Table.update`.
        """
        with multi_table.using(self._session, "updates", updates, writing=True) as engine:
            pairs = [(engine.tables[name], pair) for name, pair in updates.items()]
            if calls := [multi_table.checked_update(*pair, observe) for pair in pairs]:
                multi_table.update(calls, self._session.now(), self._coordinator)

    def _update_overlapped(
        self, names: Collection[str], fetch: Callable[[], Updates], observe: bool
    ) -> None:
        """A step of layers with `overlap=True`. `fetch` gives the updates of these tables."""
        # The thread must not hold the store, which would keep a dropped one locked.
        session, coordinator, overlap = self._session, self._coordinator, Overlap(fetch)

        def update() -> None:
            with multi_table.using(session, "names", dict.fromkeys(names), writing=True) as engine:
                tables, now = [engine.tables[name] for name in names], session.now()
                check = functools.partial(multi_table.checked_update, observe=observe)
                with overlap.released(tables, check) as calls:
                    multi_table.update(calls, now, coordinator)

        session.check_caller()
        overlap.start(update)

    def commit(
        self, step: int | None = None, extra: Any = None, *, keep: str | None = None
    ) -> None:
        """Make the present state of all tables durable, as one moment.

        `step` is a label, and `extra` any value that msgpack takes; left out, both stay as they
        were. `keep` holds this commit under a name until `release`. Once it has committed, it
        raises `BackgroundError` if work with `wait=False` failed and nobody took its result.
        """
        with self._collective("commit"):
            step = None if step is None else checks.integer("step", step)
            keep = None if keep is None else checks.name("keep", keep)
            packed = None if extra is None else extra_format.pack(extra)
            with self._session.alone():
                if self._session.scratch:
                    warnings.warn(_SCRATCH_WARNING, stacklevel=2)
                failure = commits.commit(self._session, self._coordinator, step, packed, keep)
        if failure:
            raise failure

    def rollback(self, name: str | None = None) -> None:
        """Return to the last explicit commit, or to the one that is kept under `name`.

        Like any change, this is durable at the next commit.
        """
        # A commit that was cut short may have left the shards at different ones.
        with self._coordinator.call("rollback", self._session, same_commit=False):
            name = None if name is None else checks.name("name", name)
            with self._session.tasks.after(upkeep.is_blocking, self._session.locked):
                self._session.engine(writing=True, healthy=False)
                commits.rollback(self._session, self._coordinator, name)

    def release(self, name: str) -> None:
        """Let go of the commit that is kept under `name`."""
        with self._collective("release"), self._session.whole(writing=True) as engine:
            commits.release(engine, self._coordinator, checks.name("name", name))

    @overload
    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        tables: Iterable[str] | None = None,
        track: bool = True,
        progress: Progress | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: Literal[False],
    ) -> Future[None]: ...

    @overload
    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        tables: Iterable[str] | None = None,
        track: bool = True,
        progress: Progress | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: bool = True,
    ) -> Future[None] | None: ...

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        tables: Iterable[str] | None = None,
        track: bool = True,
        progress: Progress | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        """Write the present state as Arrow files. Other threads go on meanwhile.

        Args:
            path: a new or empty folder.
            base: the last snapshot written or restored, to write only the changes since. It must
                match in `with_state` and `dtype`. With and without state are separate chains.
            tables: their names. By default all are written.
            track: with False, the next delta keeps the base that it has now.
            progress: is called with (done, total).
            with_state: with False, write only ids, vectors and words, for serving.
            dtype: convert the vectors to "float16", "bfloat16" or, without state, "int8" or "int4".
            wait: with False, return a future as soon as the moment is fixed.
        """
        session, coordinator = self._session, self._coordinator
        with self._collective("snapshot"):
            request = snapshots.SnapshotRequest(
                checks.path("path", path),
                None if base is None else checks.path("base", base),
                tables,
                checks.flag("track", track) and not self.read_only,
                progress,
                snapshots.checked_form(with_state, dtype),
            )
            return self._run(
                "snapshot", wait, lambda task: snapshots.begin(session, coordinator, task, request)
            )

    @overload
    def compact(
        self,
        tables: Iterable[str] | None = None,
        *,
        wait: Literal[False],
        progress: Progress | None = None,
    ) -> Future[None]: ...

    @overload
    def compact(
        self,
        tables: Iterable[str] | None = None,
        *,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> Future[None] | None: ...

    def compact(
        self,
        tables: Iterable[str] | None = None,
        *,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> Future[None] | None:
        """Merge away replaced and deleted rows. It changes no row, and other threads go on.

        The space is free at the next commit, unless the last explicit commit, a kept one or a
        reader holds it.

        Args:
            tables: their names. By default all are compacted.
            wait: with False, return a future at once.
            progress: is called with (done, total) in bytes.
        """
        session, coordinator = self._session, self._coordinator
        with self._collective("compact"):
            return self._run(
                "compact",
                wait,
                lambda task: upkeep.begin_compaction(session, coordinator, task, tables, progress),
            )

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        progress: Progress | None = None,
        dtype: DTypeLike | None = None,
        state_dtype: DTypeLike | None = None,
    ) -> None:
        """Replace tables by a snapshot's, all or none. Other tables stay.

        Like any change, this is durable at the next commit.

        Args:
            path: the snapshot's folder. A delta is followed to its bases.
            tables: their names. With all, the default, it also sets `step` and `extra`.
            progress: is called with (done, total).
            dtype: convert the vectors to this type. "int8" and "int4" drop the optimizer.
            state_dtype: convert the optimizer's state to this type.
        """
        with self._collective("restore"):
            request = snapshots.RestoreRequest.checked(path, tables, progress, dtype, state_dtype)
            folder = request.path
            with self._settled(lambda task: task.blocking or task.path == folder.resolve()):
                snapshots.restore(self._session, self._coordinator, request)

    @overload
    def publish(
        self,
        uri: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: Literal[False],
        storage_options: Mapping[str, Any] | None = None,
    ) -> Future[None]: ...

    @overload
    def publish(
        self,
        uri: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Future[None] | None: ...

    def publish(
        self,
        uri: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        with_state: bool = True,
        dtype: DTypeLike | None = None,
        wait: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Future[None] | None:
        """Add the present state to a feed, with the last commit's `step` and `extra`.

        The link is a delta where it can be. This does not commit; the next commit remembers it.

        Args:
            uri: a folder, or an fsspec URL such as "s3://bucket/feed". It has one publisher.
            tables: their names. By default all are published.
            with_state: with False, write only ids, vectors and words, for serving.
            dtype: convert the vectors to "float16", "bfloat16" or, without state, "int8" or "int4".
            wait: with False, return a future as soon as the moment is fixed.
            storage_options: go to fsspec's filesystem, and are never stored.
        """
        session, coordinator = self._session, self._coordinator
        with self._collective("publish"):
            form = snapshots.checked_form(with_state, dtype)
            place = places.place_at("uri", uri, storage_options)
            request = feeds.PublishRequest(place, tables, form)
            return self._run(
                "publish",
                wait,
                lambda task: feeds.begin_publishing(session, coordinator, task, request),
            )

    def pull(
        self, uri: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> bool:
        """Bring the feed's tables, `step` and `extra` to its newest link, and commit.

        It fetches only what the store lacks, and replaces local changes to those tables. It
        returns False if there was nothing new. If a link is damaged or missing, nothing changes.
        `uri` and `storage_options` are as for `publish`.
        """
        with self._collective("pull's start"):
            place = places.place_at("uri", uri, storage_options)
            self._session.check_process()
            self._session.engine(writing=True, healthy=False)
        with feeds.counting(self._session, place.name):
            return feeds.pull(self._session, self._coordinator, place, lambda: None)

    def forget(self, uri: str | os.PathLike[str]) -> None:
        """Stop tracking changes for the feed at `uri`, which is one of `feeds`.

        Its files stay, and its next link is full. This is durable at the next commit.
        """
        with self._collective("forget"):
            feeds.forget(self._session, self._coordinator, places.name_of("uri", uri))

    def refresh(self, *, warm: bool = True) -> bool:
        """Move a read-only store to the newest commit, and return whether there was one.

        Other threads go on looking up meanwhile. With `warm`, the caches are kept, and those of
        their rows that have changed are read from the new commit before it is served.
        """
        with self._collective("refresh"):
            return refresh.refresh(self._session, self._coordinator, warm=checks.flag("warm", warm))

    def warm_up(self, *, fill: bool = True) -> None:
        """Get ready for the first calls: load or compile the kernels that the tables need.

        With `fill` it also caches the rows with the highest counts, for which it scans the tables.
        It changes no row, and other threads go on.
        """
        fill = checks.flag("fill", fill)
        with self._session.whole() as engine:
            tables = [self._handle(engine, name) for name in engine.tables]
            resources = engine.resources
        warming.warm_up(tables, resources, Store, fill=fill)

    def metrics(self) -> dict[str, float]:
        """Hit rate, unknown ids, disk reads, latency, sizes, and the step and age of the commit.

        The dict is flat, for any logger. Each table's own figures have keys such as "items/hits".
        """
        return metrics.of_store(self._session)

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which this thread stays on one commit of a read-only store."""
        refresh.require_reader(self._session, "pinned")
        return self._session.pinned()

    def close(self, commit: bool = True) -> None:
        """Commit, then release everything. The last explicit commit stays open to `rollback`.

        It waits for background work, and with `commit=False` cancels it.
        """
        commit = checks.flag("commit", commit)
        if not self._session.forked:
            commits.close(self._session, self._coordinator, committing=commit)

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
        """It waits for no lock and asks no other shard, so a debugger can always show it."""
        with contextlib.suppress(EmberstoreError):
            return f"<{self._title()}{notebook.table_lines(self._session.engine())}>"
        return f"<{self._title()}>"

    def _title(self) -> str:
        return f"emberstore.Store {self.path}{' (closed)' if self.closed else ''}"

    def _repr_html_(self) -> str | None:
        """In a notebook. None shows the plain form, which a store that is out of use has."""
        with contextlib.suppress(EmberstoreError), self._session.whole() as engine:
            return notebook.store_html(self._title(), engine)
        return None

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
    def feeds(self) -> tuple[str, ...]:
        """The feeds that the tables remember from `publish` or `pull`."""
        return feeds.known(self._session)

    @property
    def changed_since_commit(self) -> bool:
        """Whether the tables have moved on from the last explicit commit."""
        with self._session.tasks.after(upkeep.is_sweep, self._session.locked):
            return self._session.engine().changed_since_commit

    def _collective(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self._coordinator.call(name, self._session)

    def _settled(self, awaited: Awaited) -> contextlib.AbstractContextManager[Engine]:
        return upkeep.settled(self._session, self._coordinator, awaited)

    def _run(
        self, kind: Kind, wait: bool, begin: Callable[[Task], upkeep.Work]
    ) -> Future[None] | None:
        task = Task(kind, self._session.locks, wait=checks.flag("wait", wait))
        future: Future[None] | None = upkeep.run(self._session, self._coordinator, task, begin)
        return future

    def _hand_out(self, engine: Engine, name: str) -> Table:
        """A table that the user asked for by name."""
        table = self._handle(engine, name)
        self._capacity_watch.note(engine, name)
        return table

    def _handle(self, engine: Engine, name: str) -> Table:
        if name not in engine.tables:
            raise KeyError(f"no table {checks.show(name)}; the store has {list(engine.tables)}")
        state = engine.tables[name].state
        key = name, state.table_id
        return self._handles.get(key) or self._handles.setdefault(key, self._new_table(state))

    def _new_table(self, state: TableState) -> Table:
        return Table(self, state)
