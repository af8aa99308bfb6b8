"""The engines of one opening of a store. A reader has one for each commit that is still in use."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from emberstore._base.threads import off_own_threads
from emberstore.tiers import forks
from emberstore.tiers.engine import Engine


class Lease:
    """Its engine stays open, and the writer leaves its commit alone, while anyone refers to it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._finalizer = weakref.finalize(self, off_own_threads, engine.close)
        self._finalizer.atexit = False  # the store's own ending sees to that

    def end(self) -> None:
        if self._finalizer.detach():  # calling it would do nothing, late in an exit
            self.engine.close()

    def disown(self) -> None:
        """In a forked child: keep RocksDB's handles from being freed."""
        self._finalizer.detach()
        engine = self.engine
        if engine.is_open:
            forks.keep_for_ever(engine, *engine.disk.database.cursors)


@dataclass
class Pin:
    """A task that is started under a pin inherits it, and may outlive its block."""

    lease: Lease | None


class Leases:
    def __init__(self, engine: Engine) -> None:
        self._all: list[weakref.ref[Lease]] = []
        # Not a thread-local, so that asyncio's tasks on one thread each have their own.
        self._pinned: ContextVar[Pin | None] = ContextVar("pinned", default=None)
        self.changing = threading.Lock()  # held to set `newest`, and last of all locks
        self.newest = self.add(engine)

    def add(self, engine: Engine) -> Lease:
        lease = Lease(engine)
        self._all = [weakref.ref(held) for held in (*self.live(), lease)]
        return lease

    def live(self) -> list[Lease]:
        return [lease for reference in self._all if (lease := reference())]

    def in_use(self) -> Lease:
        """The one that this thread's calls go to."""
        pin = self._pinned.get()
        return (pin and pin.lease) or self.newest

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Pin]:
        token = self._pinned.set(pin := Pin(self.in_use()))
        try:
            yield pin
        finally:
            self._pinned.reset(token)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for lease in self.live():
                stack.callback(lease.end)
