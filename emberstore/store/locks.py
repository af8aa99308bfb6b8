"""The locks of one opening of a store, in the order in which they are taken.

A table's call takes that table's lock. Whoever takes several takes the store's first, and a call
on the whole store takes them all. A reader changes engines with all held, so no call sees two.
Its lookups do most of their work under a share of `lookups` alone, which only a close waits for.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from emberstore._base.threads import SharedLock
from emberstore.errors import StorageError

_OWN_FRAMES = ("emberstore.", "contextlib")


class Locks:
    def __init__(self) -> None:
        self.refresh = threading.RLock()
        self.sole = threading.RLock()  # keeps out other calls on the whole store, and no others
        self.store = threading.RLock()
        self.tables: dict[str, threading.RLock] = {}
        self.lookups = SharedLock()
        self.newest = threading.Lock()  # held to set which engine a reader serves, and taken last
        self.in_task: set[int] = set()  # threads that are halfway through a call, with no lock

    def of_table(self, name: str) -> threading.RLock:
        """The lock of all tables ever given this name. Call with the store's or a table's held."""
        return self.tables.get(name) or self.tables.setdefault(name, threading.RLock())

    def any_held(self) -> bool:
        """Whether this thread holds the store's lock, a table's, or a share of `lookups`."""
        return any(map(is_held, (self.store, self.lookups.share(), *self.tables.copy().values())))

    def in_call(self) -> bool:
        return threading.get_ident() in self.in_task or self.any_held()

    def refuse_nesting(self) -> None:
        if self.in_call() or is_held(self.sole):
            refuse_if_called_back()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        with self.sole, self.store, holding() as take:
            taken = 0
            # A callback on a table that is waited for can get another table, and so add a lock.
            while fresh := list(self.tables.values())[taken:]:
                take(fresh)
                taken += len(fresh)
            yield

    @contextlib.contextmanager
    def every_one_within(self, secs: float) -> Iterator[bool]:
        """Take every lock, and give whether the calls in progress let go of them in time."""
        deadline = time.monotonic() + secs
        with contextlib.ExitStack() as stack:

            def take(lock: threading.RLock) -> bool:
                if taken := lock.acquire(timeout=max(0, deadline - time.monotonic())):
                    stack.callback(lock.release)
                return taken

            outer = self.refresh, self.sole, self.store
            yield all(map(take, outer)) and all(
                map(take, [*self.tables.values(), *self.lookups.stripes])
            )


_RLock: Any = type(threading.RLock())
# This says whether the thread holds an RLock. It is private, but conditions rely on it too.
is_held = _RLock._is_owned


@contextlib.contextmanager
def holding() -> Iterator[Callable[[Iterable[threading.RLock]], None]]:
    """Gives a function that takes locks until the block ends.

    Ctrl-C can stop an ExitStack between a lock and its note of it. Here each step is one C call.
    """
    held: list[threading.RLock] = []
    releases = map(_RLock.release, held)
    try:
        yield lambda locks: held.extend(filter(_RLock.acquire, list(locks)))
    finally:
        deque(releases, 0)


def refuse_if_called_back() -> None:
    """Refuse a thread that holds a lock already, and so would not be kept out by it.

    The library nests its own calls, and Ctrl-C can leave a lock held. Neither does harm, and the
    stack tells them from a user's code that runs in the middle of a call.
    """
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame).startswith(_OWN_FRAMES):
        frame = frame.f_back
    while frame:
        if _module(frame).startswith("emberstore."):
            raise StorageError(
                "a store cannot be used halfway through another call on it, as by a signal's "
                "handler, a clock or a progress function. Set a flag there, and act on it after "
                "the call; nothing was changed"
            )
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
