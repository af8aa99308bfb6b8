"""The traffic sorted out by part of the table, in files, so that parts are checked one by one."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from emberstore._base.record import Ints, Records

EVENT = np.dtype([("position", "<u4"), ("step", "<u4"), ("sightings", "<u4")])
_BUFFER_EVENTS = 1 << 20


class History:
    """An event is one row in one step. Its position counts from the first row of its part."""

    def __init__(self, folder: Path, part_rows: int) -> None:
        self._folder, self._part_rows = folder, part_rows
        self._events = np.empty(_BUFFER_EVENTS, EVENT)
        self._parts = np.empty(_BUFFER_EVENTS, np.int64)
        self._buffered = 0

    def add(self, step: int, batch: Ints) -> None:
        """Steps must come in order, and `flush` after the last."""
        rows, sightings = np.unique(batch, return_counts=True)
        if self._buffered + len(rows) > len(self._events):
            self.flush()
        room = slice(self._buffered, self._buffered + len(rows))
        self._parts[room], self._events["position"][room] = np.divmod(rows, self._part_rows)
        self._events["step"][room], self._events["sightings"][room] = step, sightings
        self._buffered = room.stop

    def flush(self) -> None:
        order = self._parts[: self._buffered].argsort(kind="stable")
        parts, starts = np.unique(self._parts[order], return_index=True)
        for part, events in zip(parts, np.split(self._events[order], starts)[1:], strict=True):
            with self._file(part).open("ab") as file:
                file.write(events.tobytes())
        self._buffered = 0

    def of_part(self, part: int, limit: int) -> Iterator[Records]:
        """A part's events in the order of their steps, at most `limit` at a time."""
        if self._file(part).exists():
            with self._file(part).open("rb") as file:
                while data := file.read(limit * EVENT.itemsize):
                    yield np.frombuffer(data, EVENT)

    def _file(self, part: int) -> Path:
        return self._folder / f"{part}.events"
