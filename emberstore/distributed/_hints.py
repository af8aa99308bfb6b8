"""Announced ids. They ride to their owners with the next lookup or update, and cost no round."""

import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from emberstore._base.record import Bytes, Ints
from emberstore.distributed._routing import Route
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine
from emberstore.tiers.prefetcher import Turn

_MAX_WAITING = 1024
_MAX_IDS = 1 << 22


class Hints:
    def __init__(self, session: Session, world_size: int) -> None:
        self._waiting: deque[tuple[str, Ints]] = deque(maxlen=_MAX_WAITING)
        self._session = session
        self._work_ahead = weakref.WeakMethod(session.work_ahead)
        self._world_size = world_size

    def add(self, table: str, ids: Ints) -> None:
        """Needs no lock. What does not fit is dropped, since it is only a hint."""
        room = _MAX_IDS - sum(len(waiting) for _, waiting in self._waiting.copy())
        if room > 0:
            self._waiting.append((table, ids if len(ids) <= room else ids[:room].copy()))

    def attach(self, arrays: list[list[Any]]) -> list[str]:
        """Add ids and counts to each rank's arrays. Returns the table of each such pair."""
        tables = []
        for _ in range(len(self._waiting)):
            table, ids = self._waiting.popleft()
            route = Route.of(ids, self._world_size)
            for message, part in zip(arrays, route.parts(route.ids, route.counts), strict=True):
                message += part
            tables.append(table)
        return tables

    def deliver(self, engine: Engine, received: Sequence[tuple[list[str], list[Bytes]]]) -> None:
        """The ranks' n-th announcements for a table are one batch, as their lookups will be."""
        batches: dict[tuple[int, str], list[Ints]] = {}
        for tables, arrays in received:
            seen = Counter[str]()
            for name, ids, counts in zip(tables, arrays[::2], arrays[1::2], strict=True):
                seen[name] += 1
                sightings = ids.view(np.int64).repeat(counts.view(np.int32))
                batches.setdefault((seen[name], name), []).append(sightings)
        for (_, name), parts in sorted(batches.items()):
            if table := engine.tables.get(name):
                # This rank may not have used the table yet. No other call can be changing it.
                self._session.table_lock(name)
                table.tiers.announce(np.concatenate(parts), Turn(self._work_ahead, name))
