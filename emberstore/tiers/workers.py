"""Threads that share a call's work with the thread that made it.

They meet only in SimpleQueues. Futures and conditions take their locks in Python code, where
Ctrl-C can leave one held for ever.
"""

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_LIBC = ctypes.PyDLL(None)


class _Job(Generic[Result]):
    def __init__(self, work: Callable[[int, int], Result], total: int, part: int) -> None:
        self.work: Any = work
        self.starts = iter(range(0, total, part))
        self.outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._total, self._part = total, part
        # Frameworks make a thread flush denormals to zero. Helpers must round as the caller does.
        self._float_mode = ctypes.create_string_buffer(128)
        _LIBC.fegetenv(self._float_mode)

    def run(self, start: int) -> Result:
        result: Result = self.work(start, min(start + self._part, self._total))
        return result

    def help(self) -> None:
        _LIBC.fesetenv(self._float_mode)
        for start in self.starts:
            try:
                self.outcomes.put((self.run(start), None))
            except BaseException as error:
                self.outcomes.put((None, error))


class Workers:
    def __init__(self, threads: int, name: str) -> None:
        self.threads = threads
        self._name = name
        self._jobs: SimpleQueue[_Job[Any] | None] = SimpleQueue()
        self._helpers = 0
        self._hiring = threading.Lock()

    def split(self, work: Callable[[int, int], Result], total: int, part: int) -> list[Result]:
        """Call `work(start, stop)` on ranges of `part` items. The results are in any order."""
        if total <= part:
            return [work(0, total)]
        job, parts = _Job(work, total, part), -(-total // part)
        try:
            for _ in range(self._hire(min(self.threads, parts) - 1)):
                self._jobs.put(job)
            results = [job.run(start) for start in job.starts]
            while len(results) < parts:
                result, error = job.outcomes.get()
                if error:
                    raise error
                results.append(result)
        finally:
            deque(job.starts, 0)
            job.work = None  # a helper that comes late must not keep a view of the arena alive
        return results

    def close(self) -> None:
        for _ in range(self._helpers):
            self._jobs.put(None)

    def _hire(self, wanted: int) -> int:
        with self._hiring, contextlib.suppress(RuntimeError):  # none start while Python exits
            while self._helpers < wanted:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._helpers += 1
        return min(wanted, self._helpers)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.help()
