"""Ctrl-C, put off to the end of a block that must not be cut in half.

SIGINT's handler is replaced only for the length of the block, so that asyncio, Jupyter and the
user's own code always find the one that they set. Every training call pays for that, so the usual
way through calls no other Python function, and `_signal` spares it the enums of `signal`.
"""

import contextlib
import os
import sys
import threading
import time
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from _thread import get_ident
from collections.abc import Callable, Iterator
from types import FrameType

# A second Ctrl-C this long after the first is handled at once. A sooner one may be a key that
# repeats, or a launcher passing on a signal that its workers also had from the terminal.
PATIENCE_SECS = 1.0


class _Deferral:
    _handler: Callable[[int, FrameType | None], object]  # It is put back after the block.

    def __init__(self) -> None:
        self._main_thread = threading.main_thread().ident  # No other thread handles signals.
        self._depth = 0  # Nested blocks are counted only while the handler is replaced.
        self._pending_since: float | None = None
        self._stand_in = self._note_signal

    def __enter__(self) -> None:
        if get_ident() != self._main_thread:
            return
        if self._depth:
            self._depth += 1
        elif callable(handler := getsignal(SIGINT)):
            self._pending_since = None
            if handler is not self._stand_in:  # Another signal may have cut `__exit__` short.
                self._handler = handler
            try:
                signal(SIGINT, self._stand_in)
                self._depth = 1
            except ValueError:  # An embedded Python may have another main thread, or none.
                self._main_thread = None

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._depth and get_ident() == self._main_thread:
            self._depth -= 1
            if not self._depth:
                if (replaced := signal(SIGINT, self._handler)) is not self._stand_in:
                    signal(SIGINT, replaced)  # A handler that was set inside the block stays.
                if self._pending_since is not None:
                    self._handler(SIGINT, sys._getframe(1))

    def deliver(self) -> None:
        """Handle a waiting Ctrl-C now. Later ones are still put off, so the block can clean up."""
        if (
            self._depth == 1
            and self._pending_since is not None
            and get_ident() == self._main_thread
        ):
            self._pending_since = None
            self._handler(SIGINT, sys._getframe(1))

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._pending_since is None:
            self._pending_since = now
        elif now - self._pending_since >= PATIENCE_SECS:
            self._give_up()
            self._handler(number, frame)

    def _give_up(self) -> None:
        self._depth = 0
        if getsignal(SIGINT) is self._stand_in:
            signal(SIGINT, self._handler)

    def _restart_in_child(self) -> None:
        self._main_thread = get_ident()
        self._give_up()


deferred = _Deferral()
os.register_at_fork(after_in_child=deferred._restart_in_child)


@contextlib.contextmanager
def undoing(undo: Callable[[], None]) -> Iterator[None]:
    """A deferred block that is undone if it or Ctrl-C raises. `undo` may be called twice."""
    try:
        with deferred:
            try:
                yield
                deferred.deliver()
            except BaseException:
                undo()  # Inside the block, a key that repeats cannot cut it short.
                raise
    except BaseException:  # Ctrl-C can also come after `deliver`, as the block ends.
        undo()
        raise
