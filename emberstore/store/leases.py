"""The engines of one opening of a store. A reader has one for each commit that is still in use."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

from emberstore.tiers.engine import Engine
from emberstore.tiers.workers import off_own_threads


class Lease:
    """Its engine stays open, and the writer leaves its commit alone, while anyone refers to it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.end = weakref.finalize(self, off_own_threads, engine.close)
        self.end.atexit = False  # the session's own ending sees to that, after any last `close`


class Leases:
    def __init__(self, engine: Engine) -> None:
        self._all: list[weakref.ref[Lease]] = []
        # Not a thread-local, so that asyncio's tasks on one thread each have their own.
        self._pinned: ContextVar[Lease | None] = ContextVar("pinned", default=None)
        self.newest = self.add(engine)

    def add(self, engine: Engine) -> Lease:
        lease = Lease(engine)
        self._all = [weakref.ref(held) for held in (*self.live(), lease)]
        return lease

    def live(self) -> list[Lease]:
        return [lease for reference in self._all if (lease := reference())]

    def in_use(self) -> Lease:
        """The one that this thread's calls go to."""
        return self._pinned.get() or self.newest

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        token = self._pinned.set(self.in_use())
        try:
            yield
        finally:
            self._pinned.reset(token)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for lease in self.live():
                stack.callback(lease.end)
