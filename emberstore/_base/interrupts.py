"""Signals, put off: Ctrl-C to the end of a change, and a scheduler's to the end of the whole call.

A handler is replaced only for the length of the block, so that asyncio, Jupyter and the user's own
code always find the one that they set. Every training call pays for that, so the usual way through
calls no other Python function, and `_signal` spares it the enums of `signal`.
"""

import contextlib
import os
import sys
import threading
import time
from _signal import (  # type: ignore[import-not-found]
    SIGHUP,
    SIGINT,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
    getsignal,
    signal,
)
from _thread import get_ident
from collections.abc import Callable, Iterator
from inspect import CO_GENERATOR
from types import FrameType

# A second signal this long after the first is handled at once. A sooner one may be a key that
# repeats, or a launcher passing on a signal that its workers also had from the terminal.
PATIENCE_SECS = 1.0

_PREEMPTIONS = SIGTERM, SIGHUP, SIGUSR1, SIGUSR2  # what schedulers send before they stop a job
_NOTHING = contextlib.nullcontext()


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


def whole_call() -> contextlib.AbstractContextManager[None]:
    """A block whose end the handlers of `_PREEMPTIONS` wait for, so that they can commit.

    Enter it before any lock is taken. Those that are nested in it do nothing.
    """
    if (
        not (  # A loop here would double what a program with no handler pays.
            callable(getsignal(SIGTERM))
            or callable(getsignal(SIGHUP))
            or callable(getsignal(SIGUSR1))
            or callable(getsignal(SIGUSR2))
        )
        or get_ident() != deferred._main_thread
    ):
        return _NOTHING
    for number in _PREEMPTIONS:
        if isinstance(stand_in := getsignal(number), _StandIn):
            if stand_in.in_call():
                return _NOTHING
            stand_in.__exit__()
    return _StandIn(sys._getframe(1))


class _StandIn:
    """The handler of `_PREEMPTIONS` for the length of one call.

    Ctrl-C can keep `__exit__` from running, and a count of open blocks would then put SIGTERM off
    for ever. So the call lasts only while its frame is on the stack.
    """

    def __init__(self, frame: FrameType) -> None:
        # A context manager's frames leave the stack while its block runs.
        while frame.f_back and (
            frame.f_code.co_flags & CO_GENERATOR or frame.f_globals is vars(contextlib)
        ):
            frame = frame.f_back
        self._call: FrameType | None = frame
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self.pending_since: dict[int, float] = {}

    def __enter__(self) -> None:
        try:
            for number in _PREEMPTIONS:
                if callable(handler := getsignal(number)):
                    self._handlers[number] = handler
                    signal(number, self)
        except ValueError:  # An embedded Python may have another main thread, or none.
            pass

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._call = None
        for number, handler in self._handlers.items():
            if getsignal(number) is self:  # A handler that was set inside the block stays.
                signal(number, handler)
        if self.pending_since:
            try:
                self._deliver(next(iter(self.pending_since)), sys._getframe(1))
            finally:
                self.__exit__()  # The others run even if this one raises.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now, repeated = time.monotonic(), number in self.pending_since
        since = self.pending_since.setdefault(number, now)
        if not self.in_call():
            self.__exit__()
        elif repeated and now - since >= PATIENCE_SECS:
            self._deliver(number, frame)

    def in_call(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._call:
            frame = frame.f_back
        return frame is not None

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        if self.pending_since.pop(number, None) is not None:  # A repeat may have taken it.
            self._handlers[number](number, frame)


def _end_call_in_child() -> None:
    for number in _PREEMPTIONS:
        if isinstance(stand_in := getsignal(number), _StandIn):
            stand_in.pending_since.clear()  # Those were sent to the parent.
            stand_in.__exit__()


os.register_at_fork(after_in_child=_end_call_in_child)
