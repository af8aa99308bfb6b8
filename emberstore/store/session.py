"""One opening of a store: its clock, who may use its engine, and how it ends.

A writer has one engine. A reader has one for each commit that is still in use, each under a lease.

A session ends by `close`, when its store is dropped, or with its process; in a forked child it is
disowned. It never commits by itself, since only `Store.close` knows to.
"""

import contextlib
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import time as _system_time

from emberstore._base import checks
from emberstore._base.folders import Scratch
from emberstore._base.interrupts import whole_call
from emberstore._base.threads import off_own_threads, skip_destructors_at_exit
from emberstore.errors import ClosedError, EmberstoreError, ReadOnlyError
from emberstore.store.locks import Locks, holding, is_held, refuse_if_called_back
from emberstore.store.tasks import Tasks
from emberstore.tiers.engine import Engine

_PATIENCE_SECS = 5.0  # how long an exit waits for a call that a daemon thread is making
_LEAP_SECS = 7 * 86_400  # a clock that is wrong by less delays expiry by no more than this

_ALL: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Lease:
    """Its engine stays open, and the writer leaves its commit alone, while anyone refers to it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._finalizer = weakref.finalize(self, off_own_threads, engine.close)
        self._finalizer.atexit = False  # the session's own finalizer ends its leases

    def end(self) -> None:
        if self._finalizer.detach():  # late in an exit, calling the finalizer would do nothing
            self.engine.close()

    def disown(self) -> None:
        self._finalizer.detach()


@dataclass
class _Pin:
    """A task that is started under a pin inherits it, and may outlive its block."""

    lease: Lease | None


class _ClockWatch:
    """Warns once of a time that is far ahead, since a record's `last_seen` never goes back.

    A pause leaps ahead and stays there, and a replay goes back to before its last leap.
    """

    def __init__(self) -> None:
        self._leap = 0, 0  # the last one ahead: from when, and to when
        self._warned = False

    def note_jump(self, before: int, now: int) -> None:
        latest, system, (left, reached) = max(before, now), _system_time(), self._leap
        if latest > 100 * system:
            cause = f"gave {latest}, which looks like milliseconds or finer, and not seconds"
        elif latest > system + _LEAP_SECS:
            cause = f"gave {latest}, {(latest - system) / 86_400:.0f} days ahead of the system's"
        elif left <= now < min(before, reached - _LEAP_SECS):
            cause = f"leapt from {left} to {reached} and came back to {now}"
        else:
            # A new store's time is 0, which no clock gave.
            self._leap = (before, now) if 0 != before < now else (0, 0)
            return
        if not self._warned:
            self._warned = True
            logging.getLogger("emberstore").warning(
                "the store's clock %s. Rows that were used then cannot expire before that time. "
                "If it was wrong, put the clock right and call clamp_times() on each table.",
                cause,
            )


class Session:
    def __init__(
        self, owner: object, engine: Engine, clock: Callable[[], float], scratch: Scratch | None
    ) -> None:
        """The session ends with its `owner` at the latest, so it must never lead to that.

        A user's clock may, so the owner has to keep the clock alive.
        """
        self.path = engine.folder.path
        self.read_only = engine.folder.read_only
        self.scratch = scratch
        self.last_time = engine.origin.time  # kept so that a close does not depend on the clock
        self.closed = self.forked = False
        self.lost_changes = False  # whether it ended with changes, and without a `close`
        self.locks = Locks()
        self.tasks = Tasks(self.locks)
        self._clock = weakref.proxy(clock)
        self._clock_watch = _ClockWatch()
        self._leases: list[weakref.ref[Lease]] = []
        self.newest = self.lease(engine)
        # This is no thread-local, so that asyncio's tasks on one thread each have their own.
        self._pin: ContextVar[_Pin | None] = ContextVar("pin", default=None)
        self._abandoned = False
        if budget := engine.resources.budget:
            budget.on_debt = _weakly(self._schedule_reclaiming)
            engine.join_budget()
        self._process = os.getpid()
        _ALL.add(self)
        self._finalizer = weakref.finalize(owner, off_own_threads, self._abandon)  # also at exit

    def now(self) -> int:
        seconds = self._clock()
        if not (type(seconds) is float and -1e18 <= seconds <= 1e18):
            seconds = checks.real("the clock's time", seconds, at_least=-1e18, at_most=1e18)
        now = math.floor(seconds)
        if abs(now - self.last_time) > _LEAP_SECS:
            self._clock_watch.note_jump(self.last_time, now)
        self.last_time = now
        return now

    def engine(self, *, writing: bool = False, healthy: bool = True) -> Engine:
        """The engine, for a caller who holds a lock."""
        if self.closed:
            self.stop_daemon_at_exit()
            raise ClosedError(f"the store at {self.path} is closed")
        if writing and self.read_only:
            raise ReadOnlyError(f"the store at {self.path} was opened with read_only=True")
        engine = self.lease_in_use().engine
        if healthy:
            engine.health.check()
        return engine

    def check_open(self) -> None:
        self.engine(healthy=False)

    def check_process(self) -> None:
        """Call this before taking a lock, which in a forked child a dead thread may hold."""
        if self.forked:
            raise ClosedError(
                f"the store at {self.path} belongs to the process that this one was forked from; "
                "send ids to that process, or open the store here with read_only=True"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store's lock and every table's."""
        self._check_caller()
        with whole_call(), self.locks.whole():
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[Engine]:
        """A writer's engine, whose set of tables stays as it is while calls on them go on."""
        self._check_caller()
        with whole_call(), self.locks.sole:
            yield self.engine(writing=True)

    @contextlib.contextmanager
    def whole(self, *, writing: bool = False, healthy: bool = True) -> Iterator[Engine]:
        """The engine, for sole use."""
        with self.locked():
            yield self.engine(writing=writing, healthy=healthy)

    @contextlib.contextmanager
    def outline(self, *, healthy: bool = True) -> Iterator[Engine]:
        """The engine, to read only what no table's call changes. It waits for none of those.

        So it is safe halfway through one, whose lock keeps out the calls on the whole store. To
        wait for the store's lock there could deadlock with them.
        """
        self.check_process()
        with whole_call(), contextlib.nullcontext() if self.locks.any_held() else self.locks.store:
            yield self.engine(healthy=healthy)

    @contextlib.contextmanager
    def some(self, names: Iterable[str], *, writing: bool) -> Iterator[Engine]:
        """The engine, with these tables' locks."""
        self._check_caller()
        with whole_call(), holding() as take:
            with self.locks.store:
                take(map(self.locks.of_table, self.engine().tables.keys() & names))
                engine = self.engine(writing=writing)
            yield engine

    @contextlib.contextmanager
    def without_refreshes(self) -> Iterator[None]:
        self._check_caller()
        if is_held(self.locks.refresh):
            refuse_if_called_back()
        with whole_call(), self.locks.refresh:
            yield

    def lease(self, engine: Engine) -> Lease:
        """From now on the session closes this engine, unless its lease has been dropped before."""
        lease = Lease(engine)
        self._leases = [weakref.ref(held) for held in (*self._live_leases(), lease)]
        return lease

    def lease_in_use(self) -> Lease:
        """The lease whose engine this thread's calls go to."""
        pin = self._pin.get()
        return (pin and pin.lease) or self.newest

    @contextlib.contextmanager
    def pinned(self, *, wait: bool = True) -> Iterator[None]:
        """Keep this thread's calls on one engine through any refresh.

        The end may wait for the calls of tasks that were started in the block, unless told not to.
        """
        token = self._pin.set(pin := _Pin(self.lease_in_use()))
        try:
            yield
        finally:
            try:
                if wait and not self.forked:
                    self._unpin(pin)
            finally:
                self._pin.reset(token)

    def planner_task(self, name: str) -> Callable[[], None]:
        """`work_ahead` for a table to keep. It is weak, or the engine would hold its own lease."""
        return _weakly(self.work_ahead, name)

    def work_ahead(self, name: str, lease: Lease | None = None) -> bool:
        """What the planner's thread runs when a table's announced ids or debt need something done.

        Returns whether it has more to give back to the memory budget.
        """
        try:
            with self.locks.tables[name]:
                engine = (lease or self.newest).engine
                if not self.closed and (table := engine.tables.get(name)):
                    engine.health.check()
                    table.work_ahead()
                    return table.residency.owes
        except EmberstoreError:
            pass  # the next call meets the same condition, and raises it to someone who can act
        except Exception:
            logging.getLogger("emberstore").exception("prefetching for table %r failed", name)
        return False

    def stop_daemon_at_exit(self) -> None:
        """End a daemon thread in place of an error, whose traceback could abort Python's exit."""
        if self._abandoned and threading.current_thread().daemon:
            raise SystemExit

    def close(self) -> None:
        """Call with every lock held."""
        self.closed = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._finalizer.detach)
            stack.callback(self._remove_scratch)
            # Even after Ctrl-C, the store can be opened again.
            stack.callback(self.newest.engine.folder.close)
            for lease in self._live_leases():
                stack.callback(lease.end)
            self._cancel_tasks()

    def disown(self) -> None:
        """In a forked child, end without touching anything that the parent uses."""
        self.forked = self.closed = True
        self._finalizer.detach()
        self.tasks.disown()
        for lease in self._live_leases():
            lease.disown()

    def _schedule_reclaiming(self) -> None:
        self.newest.engine.runtime.schedule("budget", _weakly(self._reclaim))

    def _reclaim(self) -> None:
        """Have each table give a part of what it owes, since an idle one makes no call that would.

        The rest waits its turn behind the planner's other work.
        """
        owed = [
            self.work_ahead(name, lease)
            for lease in self._live_leases()
            for name, table in lease.engine.tables.copy().items()
            if table.residency.owes and name in self.locks.tables
        ]
        if any(owed):
            self._schedule_reclaiming()

    def _check_caller(self) -> None:
        self.check_process()
        self.locks.refuse_nesting()

    def _live_leases(self) -> list[Lease]:
        return [lease for reference in self._leases if (lease := reference())]

    def _unpin(self, pin: _Pin) -> None:
        """Send the tasks that inherited a pin to the newest commit, but none in mid-call."""
        lease = pin.lease  # this keeps its engine from closing until the locks are released
        with whole_call(), self.locks.newest:
            if lease is self.newest:
                pin.lease = None
                return
        with whole_call(), self.locks.whole():
            pin.lease = None

    def _abandon(self) -> None:
        if os.getpid() != self._process:  # the fork came before this could be disowned
            return
        self._abandoned = self.closed = True
        with self.locks.every_one_within(_PATIENCE_SECS) as idle:
            self.lost_changes = not idle or self.newest.engine.has_unsaved_state
            for task in self.tasks.running(lambda task: bool(task.path) and not task.blocking):
                logging.getLogger("emberstore").warning(
                    "the store ended without close(), which cancels the snapshot %s", task.path
                )
            if idle:
                self.close()
            else:  # closing under a call could damage what it commits, which a kill cannot
                skip_destructors_at_exit()
                self._cancel_tasks()
                self._remove_scratch()

    def _cancel_tasks(self) -> None:
        self.tasks.cancel(lambda _: True, alone_within=_PATIENCE_SECS)
        if self._abandoned and self.tasks.running(lambda _: True):
            skip_destructors_at_exit()
        self.tasks.all = ()

    def _remove_scratch(self) -> None:
        if self.scratch:
            self.scratch.remove()


def _weakly(method: Callable[..., object], *arguments: object) -> Callable[[], None]:
    """A call of a method, which does nothing once its object is gone."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive(*arguments)

    return call


def _disown_all() -> None:
    for session in list(_ALL):
        session.disown()


os.register_at_fork(after_in_child=_disown_all)
