"""Threads that share a call's work with the thread that made it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")


class Workers:
    def __init__(self, threads: int, name: str) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), name)

    def split(self, work: Callable[[int, int], Result], total: int, part: int) -> list[Result]:
        """Call `work(start, stop)` on ranges of `part` items. The results are in any order."""
        if total <= part:
            return [work(0, total)]
        starts = iter(range(0, total, part))

        def take_parts() -> list[Result]:
            return [work(start, min(start + part, total)) for start in starts]

        helpers = []
        try:
            for _ in range(min(self.threads, -(-total // part)) - 1):
                helpers.append(self._pool.submit(take_parts))
        except RuntimeError:  # the interpreter is exiting, so this thread works alone
            pass
        try:
            results = take_parts()
        finally:
            helpers = [helper for helper in helpers if not helper.cancel()]
            wait(helpers)
        for helper in helpers:
            results += helper.result()
        return results

    def close(self) -> None:
        self._pool.shutdown(wait=False)
