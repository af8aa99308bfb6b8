"""Who is calling, for the few cases in which a framework has no hook that would say."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """The caller's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_inside(module: str, function: str | None = None) -> bool:
    return any(module_of(f) == module and function in (None, f.f_code.co_name) for f in frames())
