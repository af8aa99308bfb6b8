"""Announced ids that memory has no room for, in files without names.

To drop them instead would leave holes in what is known of the batches to come, and the batches in
the holes would not be prefetched.
"""

import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emberstore._base.record import Ints

_SEGMENTS = 64


class _Segment:
    """A file that only grows. It is gone once no announcement refers to it."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self.size_bytes = 0
        # At an exit the planner may still be reading, until its store has closed.
        weakref.finalize(self, self.file.close).atexit = False


class Spooled(NamedTuple):
    segment: _Segment
    start: int
    size_bytes: int

    def read(self) -> Ints:
        """No ids if the file fails, since a hint never raises."""
        try:
            data = os.pread(self.segment.file.fileno(), self.size_bytes, self.start)
        except OSError:
            data = b""
        return np.frombuffer(data if len(data) == self.size_bytes else b"", np.int64).copy()


class Spool:
    """All of a store's tables share one. Any thread may use it."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._segments: list[weakref.ref[_Segment]] = []

    def write(self, ids: Ints, folder: Path) -> Spooled | None:
        """None if the spool or the disk is full."""
        try:
            if spooled := self._reserve(ids.nbytes, folder):
                done = os.pwrite(spooled.segment.file.fileno(), ids.data, spooled.start)
                return spooled if done == ids.nbytes else None
        except OSError:
            pass
        return None

    def _reserve(self, size_bytes: int, folder: Path) -> Spooled | None:
        with self._lock:
            live = [segment for reference in self._segments if (segment := reference())]
            if sum(segment.size_bytes for segment in live) + size_bytes > self._limit_bytes:
                return None
            if not live or live[-1].size_bytes >= self._limit_bytes // _SEGMENTS:
                live.append(_Segment(folder))
                self._segments = [*map(weakref.ref, live)]
            start, live[-1].size_bytes = live[-1].size_bytes, live[-1].size_bytes + size_bytes
            return Spooled(live[-1], start, size_bytes)
