"""Snapshots, evictions and compactions that are under way, and who has heard of their end.

A task works without the store's lock: on its caller's thread, or with `wait=False` on its own.
Whoever needs its end waits before taking any lock, so that other tables go on meanwhile.
"""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, Literal, cast

from emberstore._base import interrupts
from emberstore.errors import BackgroundError, ClosedError
from emberstore.format.streams import Progress
from emberstore.store.locks import Locks

POLL_SECS = 0.02
_IN_USE_SECS = 0.5  # for so long after a call, its table counts as in use
_LONGEST_REST_SECS = 0.1
_PATIENCE_SECS = 1.0  # how long a cancellation waits for a user's progress function to return

Kind = Literal["snapshot", "publish", "evict", "compact"]
Awaited = Callable[["Task"], bool]


class _Outcome(Future[Any]):
    """The future of work that has started already, so that only the store can cancel it.

    The work cannot end while a caller holds the future's condition. A signal's handler that commits
    would wait for ever there, and Ctrl-C can leave it held. So callers keep off it until the end.
    """

    def __init__(self) -> None:
        super().__init__()
        self.collected = self.forked = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self.add_done_callback(lambda future: cast(_Outcome, future)._unfinished.release())

    def done(self) -> bool:
        return self._state != "PENDING"

    def cancelled(self) -> bool:
        return self._state.startswith("CANCELLED")

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with contextlib.ExitStack() as stack:
            if not self.done():
                stack.enter_context(interrupts.whole_call())
                stack.enter_context(interrupts.deferred)
            super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.forked:
            raise ClosedError("this work belongs to the process that this one was forked from")
        if not self.done():
            _wait_for(self._unfinished, timeout)
        if not self.done():
            raise TimeoutError
        error = super().exception()
        self.collected = True
        return error

    def cancel(self) -> bool:
        return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def _set_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()


def _wait_for(lock: threading.Lock, secs: float | None) -> None:
    """Wait until a lock is free, in ways in which no signal finds or leaves it held."""
    if secs is None:
        with lock:
            return
    deadline = time.monotonic() + secs
    while lock.locked() and (left := deadline - time.monotonic()) > 0:
        with interrupts.whole_call(), interrupts.deferred:
            if lock.acquire(timeout=min(left, POLL_SECS)):
                lock.release()


def _let_go_of_frames(error: BaseException) -> None:
    """A future may be kept for months, and these frames hold a table's files and its cache."""
    chain = [error]
    for each in chain:
        if each.__traceback__:
            frames = "".join(traceback.format_tb(each.__traceback__)).rstrip()
            each.add_note(f"In the background (most recent call last):\n{frames}")
            each.__traceback__ = None
        chain += (e for e in (each.__cause__, each.__context__) if e and e not in chain)


class Task:
    def __init__(self, kind: Kind, locks: Locks, *, wait: bool) -> None:
        self.kind, self.blocking = kind, wait
        self.tables: Collection[str] = ()
        self.path: Path | str | None = None  # a snapshot's, or the name of a feed
        self.future = _Outcome()
        self.error: BaseException | None = None  # a failure in the background
        self.succeeded = self.cancelled = False
        self.alone = False  # whether it was cancelled without the other shards
        self.has_progress = False  # whether it runs a user's function, which may want a lock
        self.on_stuck: Callable[[], None] | None = None  # if that outlasts a cancellation
        self.cleanup = contextlib.ExitStack()  # closed when the work ends, however it ends
        # This is called once after that, with every lock held, and told whether it succeeded.
        self.on_settling: Callable[[bool], None] | None = None
        self.in_call = threading.Lock()  # held by the call that makes the task
        self._in_thread = threading.Lock()
        self._locks, self._reporting, self._ended = locks, False, False
        self._marked: set[int] = set()
        self._activity: int | None = None
        self._in_use_until = 0.0

    @property
    def running(self) -> bool:
        # Once false it stays so, though a waiter holds each of these locks for a moment.
        if not self._ended:
            busy = self.in_call.locked() or self._in_thread.locked()
            if not busy or self.future.done():
                self._ended = True
        return not self._ended

    def wait(self, secs: float | None = None) -> None:
        for lock in (self.in_call, self._in_thread):
            _wait_for(lock, secs)

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError(f"the {self.kind} was cancelled")

    def rest(self, secs: float) -> None:
        """Leave the locks and the cores to others. Each slice of the work ends here."""
        if secs:
            time.sleep(secs)
        self.check()

    def pace(self, activity: int, worked_secs: float) -> float:
        """How long to rest after a slice, given a number that rises while the tables are in use.

        Beside other calls, a task in the background works a third of the time. On few cores, that
        is what leaves training most of its speed.
        """
        now = time.monotonic()
        if activity != self._activity:
            self._in_use_until = now + _IN_USE_SECS * (self._activity is not None)
            self._activity = activity
        in_use = now < self._in_use_until and not self.blocking
        return min(2 * worked_secs, _LONGEST_REST_SECS) if in_use else 0

    def reporter(self, progress: Progress | None, activity: Callable[[], int]) -> Progress:
        """What the work calls after each slice."""
        since, self.has_progress = time.monotonic(), bool(progress)

        def report(done: int, total: int) -> None:
            nonlocal since
            self.rest(self.pace(activity(), time.monotonic() - since))
            self._reporting = True
            try:
                self.check()
                if progress:
                    progress(done, total)
            finally:
                self._reporting = False
            self.check()
            since = time.monotonic()

        return report

    @contextlib.contextmanager
    def holding(self, lock: threading.RLock) -> Iterator[None]:
        """Take a table's lock, unless its holder cancels this task. Put Ctrl-C off first."""
        while not lock.acquire(timeout=POLL_SECS):
            self.check()
        try:
            self.check()
            yield
        finally:
            lock.release()

    def perform(self, work: Callable[[], Any]) -> Any:
        try:
            self.mark_thread()
            result = work()
            self.succeeded = True
            return result
        finally:
            self.cleanup.__exit__(*sys.exc_info())

    def mark_thread(self) -> None:
        """From here on this thread is halfway through a call, though it may hold no lock."""
        self._marked.add(thread := threading.get_ident())
        self._locks.in_task.add(thread)

    def unmark_thread(self) -> None:
        if (thread := threading.get_ident()) in self._marked:
            self._locks.in_task.discard(thread)

    def settle_if_idle(self) -> None:
        """With no other shard to agree with, a task need not hold its files until a commit."""
        if self.on_settling and not self.cancelled:
            with self._locks.every_one_within(2 * POLL_SECS) as idle:
                if idle and not self.cancelled:
                    self.settle()

    def start(self, work: Callable[[], Any]) -> None:
        """Put Ctrl-C off first."""
        self._in_thread.acquire()
        # This callback comes first, so a waiter finds the future done and waits for no other.
        release = self._in_thread.release
        self.future.add_done_callback(lambda _: release())
        thread = threading.Thread(None, self._run, "emberstore-upkeep", ([work],), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # no thread starts while Python exits
            thread.run()

    def join_cancelled(self, secs: float) -> None:
        """A progress function may wait for a lock that the caller holds. It stops the task next."""
        start = time.monotonic()
        while self.running:
            reporting = self._reporting
            if time.monotonic() - start > (_PATIENCE_SECS if reporting else secs):
                if reporting and not self.alone and (on_stuck := self.on_stuck):
                    on_stuck()
                return
            self.wait(POLL_SECS)

    def settle(self) -> None:
        on_settling, self.on_settling = self.on_settling, None
        if on_settling:
            on_settling(self.succeeded)

    def _run(self, work: list[Callable[[], Any]]) -> None:
        """The work is in a list, so that nothing holds on to its tables once the future is done."""
        try:
            try:
                result = self.perform(work.pop())
            finally:
                self.unmark_thread()  # the future's callbacks may use the store
        except BaseException as error:
            if self.cancelled or isinstance(error, CancelledError):
                self.future._set_cancelled()
            else:
                _let_go_of_frames(error)
                self.error = error
                self.future.set_exception(error)
        else:
            self.future.set_result(result)


class Tasks:
    """A session's tasks, until they are settled and any failure is heard of.

    A task is added with its tables' locks held. All shards have the same list.
    """

    def __init__(self, locks: Locks) -> None:
        self.all: tuple[Task, ...] = ()
        self._locks, self._changing = locks, threading.Lock()

    def add(self, task: Task, tables: Collection[str]) -> None:
        task.tables = frozenset(tables)
        task.mark_thread()  # or a signal's handler could wait for the call that it interrupts
        with self._changing:
            self.all += (task,)

    def running(self, wanted: Awaited) -> list[Task]:
        return [task for task in self.all if task.running and wanted(task)]

    @contextlib.contextmanager
    def after(
        self, awaited: Awaited, locked: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> Iterator[Any]:
        """Enter `locked()` at a time when no `awaited` task runs.

        A thread that is halfway through another call cannot wait, and enters at once.
        """
        while True:
            with locked() as value:
                pending = self.running(awaited) if self.all else []
                if not pending:
                    yield value
                    return
            if self._locks.in_call():
                with locked() as value:
                    yield value
                return
            pending[0].wait()

    def forget(self, ended: Collection[Task]) -> None:
        with self._changing:
            self.all = tuple(task for task in self.all if task not in ended)

    def cancel(self, wanted: Awaited, *, alone_within: float | None = None) -> None:
        """Stop tasks, on all shards at once unless a time is given to wait for them."""
        chosen = [task for task in self.all if wanted(task)]
        for task in chosen:
            task.alone, task.cancelled = alone_within is not None, True
        for task in chosen:
            task.join_cancelled(float("inf") if alone_within is None else alone_within)
        for task in chosen if alone_within is None else ():
            task.settle()

    def report(self, failed: Collection[Task]) -> BackgroundError | None:
        """One error for these tasks, which are then forgotten."""
        self.forget(failed)
        if not failed:
            return None
        causes = "; ".join(f"{task.path or task.kind}: {task.error!r}" for task in failed)
        error = BackgroundError(
            f"work that was started with wait=False failed, and nobody asked for its result "
            f"({causes}). The call that raises this has done its own work"
        )
        error.__cause__ = next(iter(failed)).error
        return error

    def disown(self) -> None:
        """In a forked child, never free what would remove the parent's unfinished snapshot."""
        for task in self.all:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(task))
            task.future.forked = task.running
        self.all = ()
