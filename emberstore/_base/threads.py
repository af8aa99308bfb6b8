"""Threads that share a call's work with the thread that made it, or start on it beforehand.

They meet only in SimpleQueues. Futures and conditions take their locks in Python code, where
Ctrl-C can leave one held for ever.
"""

import _thread
import contextlib
import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from emberstore._base import interrupts

Result = TypeVar("Result")

_LIBC = ctypes.PyDLL(None)
_RLock: Any = type(threading.RLock())
_STRIPES = 32


def on_own_thread() -> bool:
    """Whether this is a thread that a store started, which Ctrl-C never reaches."""
    return threading.current_thread().name.startswith("emberstore-")


def off_own_threads(close: Callable[..., None], *arguments: Any) -> None:
    """Close from a finalizer, which the collector may run on a thread that closing waits for."""
    if on_own_thread():
        threading.Thread(
            target=close, args=arguments, name="closing emberstore", daemon=False
        ).start()
    else:
        close(*arguments)


class _Stripe(threading.local):
    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers) % _STRIPES


_STRIPE = _Stripe()


class SharedLock:
    """Many threads can each hold a `share()` of it, or with `with` one thread holds it all.

    A share is one of some plain locks, so it is as cheap as those, and Ctrl-C cannot leave it held.
    Two threads that were given the same one take turns. A thread that holds a share must not ask
    for it all.
    """

    def __init__(self) -> None:
        self.stripes = [threading.RLock() for _ in range(_STRIPES)]

    def share(self) -> threading.RLock:
        return self.stripes[_STRIPE.number]

    def __enter__(self) -> None:
        interrupts.deferred.__enter__()
        deque(map(_RLock.acquire, self.stripes), 0)

    def __exit__(self, *_: object) -> None:
        deque(map(_RLock.release, self.stripes), 0)
        interrupts.deferred.__exit__()


class Job(Generic[Result]):
    """Calls of `work(start, stop)` on ranges of `part` items, for whichever thread comes first."""

    def __init__(self, work: Callable[[int, int], Result], total: int, part: int) -> None:
        self.parts = -(-total // part)
        self.when_helped: Callable[[], None] | None = None  # called if helpers do every part
        self._work: Any = work
        self._starts = iter(range(0, total, part))
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._helped = itertools.count(1)
        self._total, self._part = total, part
        # Frameworks make a thread flush denormals to zero. Helpers must round as the caller does.
        self._float_mode = ctypes.create_string_buffer(128)
        _LIBC.fegetenv(self._float_mode)

    @property
    def ready(self) -> bool:
        return self._outcomes.qsize() == self.parts

    def finish(self) -> list[Result]:
        """Do the parts that nobody has taken, and wait for the others. Results are in any order."""
        try:
            results = [self._run(start) for start in self._starts]
            while len(results) < self.parts:
                result, error = self._outcomes.get()
                if error:
                    raise error
                results.append(result)
        finally:
            self.cancel()
        return results

    def cancel(self) -> None:
        deque(self._starts, 0)
        # A helper that comes late must not keep a view of the arena alive.
        self._work = self.when_helped = None

    def help(self) -> None:
        _LIBC.fesetenv(self._float_mode)
        for start in self._starts:
            try:
                self._outcomes.put((self._run(start), None))
            except BaseException as error:
                self._outcomes.put((None, error))
            if next(self._helped) == self.parts:
                # Whoever is told holds this job, and a cycle would keep its cache in memory.
                then, self.when_helped = self.when_helped, None
                if then:
                    then()

    def _run(self, start: int) -> Result:
        result: Result = self._work(start, min(start + self._part, self._total))
        return result


class Workers:
    def __init__(self, threads: int, name: str) -> None:
        self.threads = threads
        self._name = name
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._hiring = threading.Lock()
        self._closed = False

    def split(self, work: Callable[[int, int], Result], total: int, part: int) -> list[Result]:
        """Call `work(start, stop)` on ranges of `part` items. The results are in any order."""
        if total <= part:
            return [work(0, total)]
        job = Job(work, total, part)
        try:
            self._offer(job, min(self.threads, job.parts) - 1)
            return job.finish()
        finally:
            job.cancel()

    def start(self, job: Job[Any]) -> None:
        """Have helpers work on a job, after those that were started before it."""
        self._offer(job, min(self.threads, job.parts))

    def close(self, *, wait: bool = False) -> None:
        self._closed = True
        for _ in self._helpers:
            self._jobs.put(None)
        for helper in self._helpers if wait else ():
            helper.join()

    def _offer(self, job: Job[Any], helpers: int) -> None:
        if len(self._helpers) < helpers:
            self._hire(helpers)
        for _ in range(min(helpers, len(self._helpers))):
            self._jobs.put(job)

    def _hire(self, wanted: int) -> None:
        # No thread starts while Python exits. One whose start Ctrl-C cut short would never end.
        with interrupts.deferred, self._hiring, contextlib.suppress(RuntimeError):
            while len(self._helpers) < wanted and not self._closed:
                helper = threading.Thread(target=self._serve, name=self._name, daemon=True)
                helper.start()
                self._helpers.append(helper)
            if self._closed:  # the thread that closed this may not have counted the last helper
                self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.help()
            del job  # or its results would stay in memory until the next one


class Background(Generic[Result]):
    """One call on a thread of its own. Unlike a future, it also works in an `atexit` handler.

    Unlike a `Thread`, it does not pass for finished once Ctrl-C has cut a wait for it short.
    """

    _result: Result

    def __init__(self, function: Callable[..., Result], *arguments: Any) -> None:
        self._error: BaseException | None = None
        self._busy = _thread.allocate_lock()
        self._busy.acquire()
        try:
            _thread.start_new_thread(self._run, (function, arguments))
        except RuntimeError:  # no thread starts while Python exits
            self._run(function, arguments)

    @property
    def running(self) -> bool:
        return self._busy.locked()

    def wait(self) -> None:
        with self._busy:
            pass

    def result(self) -> Result:
        self.wait()
        if self._error:
            raise self._error
        return self._result

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
        try:
            self._result = function(*arguments)
        except BaseException as error:
            self._error = error
        finally:
            self._busy.release()


def skip_destructors_at_exit() -> None:
    """Once Python has shut down, leave with the same status before C++ destructors run."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):  # only glibc has on_exit
        libc.on_exit(libc._exit, None)
