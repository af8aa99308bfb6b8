"""One opening of a store: who may use its engine, and when it ends.

A table's call takes that table's lock. A call on the whole store takes the store's lock and then
every table's. A reader changes engines with all of them held, so no call ever sees two.
"""

import contextlib
import ctypes
import logging
import math
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from emberstore import _checks
from emberstore.errors import ClosedError, EmberstoreError, ReadOnlyError
from emberstore.store.leases import Leases
from emberstore.tiers.engine import Engine
from emberstore.tiers.workers import off_own_threads

_OPEN: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(self, engine: Engine, clock: Callable[[], float], *, scratch: bool) -> None:
        self.path = engine.folder.path
        self.read_only = engine.folder.read_only
        self.scratch = scratch
        self.forked = False
        self.last_time = engine.origin.time  # so that a close does not depend on the clock
        self.leases = Leases(engine)
        self.refresh_lock = threading.RLock()  # taken before any other
        self._clock = clock
        self._store_lock = threading.RLock()
        self._table_locks: dict[str, threading.RLock] = {}
        # Runs at exit too. It never commits: only `close` knows that the state is wanted.
        self._release = weakref.finalize(
            self, off_own_threads, _release, self.leases, engine.folder.path if scratch else None
        )
        _OPEN.add(self)

    @property
    def closed(self) -> bool:
        return not self._release.alive

    def now(self) -> int:
        seconds = self._clock()
        if not (type(seconds) is float and -1e18 <= seconds <= 1e18):
            seconds = _checks.real("the clock's time", seconds, at_least=-1e18, at_most=1e18)
        now = self.last_time = math.floor(seconds)
        return now

    def table_lock(self, name: str) -> threading.RLock:
        """The lock of all tables ever given this name. Call with the store's lock held."""
        return self._table_locks.setdefault(name, threading.RLock())

    def engine(self, *, writing: bool = False, healthy: bool = True) -> Engine:
        """The engine, for a caller who holds a lock."""
        if self.closed:
            raise ClosedError(f"the store at {self.path} is closed")
        if writing and self.read_only:
            raise ReadOnlyError(f"the store at {self.path} was opened with read_only=True")
        engine = self.leases.in_use().engine
        if healthy:
            engine.health.check()
        return engine

    def check_process(self) -> None:
        """Before any lock is taken: in a forked child it may be held by a thread that is gone."""
        if self.forked:
            raise ClosedError(
                f"the store at {self.path} belongs to the process that this one was forked from; "
                "send ids to that process, or open the store here with read_only=True"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.check_process()
        with self._store_lock, contextlib.ExitStack() as stack:
            for lock in list(self._table_locks.values()):
                stack.enter_context(lock)
            yield

    @contextlib.contextmanager
    def whole(self, *, writing: bool = False, healthy: bool = True) -> Iterator[Engine]:
        with self.locked():
            yield self.engine(writing=writing, healthy=healthy)

    @contextlib.contextmanager
    def some(self, names: Iterable[str], *, writing: bool) -> Iterator[Engine]:
        """The engine, with these tables' locks. Whoever takes several holds the store's lock."""
        self.check_process()
        with contextlib.ExitStack() as stack:
            with self._store_lock:
                for name in self.engine().tables.keys() & names:
                    stack.enter_context(self.table_lock(name))
                engine = self.engine(writing=writing)
            yield engine

    def work_ahead(self, name: str) -> None:
        """On a background thread, whenever a table's announced ids have something to be done."""
        try:
            with self._table_locks[name]:
                if table := self.engine().tables.get(name):
                    table.work_ahead()
        except EmberstoreError:
            pass  # the next call meets the same condition, and raises it to someone who can act
        except Exception:
            logging.getLogger("emberstore").exception("prefetching for table %r failed", name)

    def close(self) -> None:
        _OPEN.discard(self)
        try:
            self._release()
        finally:
            # Even after Ctrl-C, the store can be opened again.
            self.leases.newest.engine.folder.close()

    def _disown(self) -> None:
        """In a forked child. Freeing a RocksDB handle here would write to the parent's files."""
        self.forked = True
        self._release.detach()
        for lease in self.leases.live():
            lease.end.detach()
            engine = lease.engine
            for lock in engine.folder.locks.values():
                lock.abandon()
            for handle in (engine, *(engine.disk.database.cursors if engine.is_open else ())):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


def _release(leases: Leases, scratch: Path | None) -> None:
    try:
        leases.close()
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def _disown_all() -> None:
    for session in list(_OPEN):
        session._disown()
    _OPEN.clear()


os.register_at_fork(after_in_child=_disown_all)
