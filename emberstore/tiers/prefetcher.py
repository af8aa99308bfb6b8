"""A store's threads for announced ids: some that read, and one that gives idle tables a turn."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from emberstore._base.record import Chunk, Ints
from emberstore._base.threads import Job, Workers, on_own_thread
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.resources import Resources


class Turn(NamedTuple):
    """How the background gets at a table, without keeping its store open."""

    work_ahead: "weakref.WeakMethod[Any]"
    table: str


class Share:
    """Memory that all of a store's tables draw on. Each says what it holds, by its family."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._held: dict[str, int] = {}

    def hold(self, family: str, size_bytes: int) -> None:
        if size_bytes:
            self._held[family] = size_bytes
        else:
            self._held.pop(family, None)

    def allowed(self, family: str) -> int:
        """What the others leave to this table."""
        held = self._held.copy()
        return self.limit_bytes - sum(held.values()) + held.get(family, 0)


class Prefetcher:
    def __init__(self, resources: Resources, pacer: Pacer) -> None:
        self.unplanned = Share(resources.prefetch_bytes // 4)  # ids as they were announced
        self.awaited = Share(resources.prefetch_bytes // 4)  # those that are not cached
        self.fetched = Share(resources.prefetch_bytes // 2)  # their records, until they land
        self._resources, self._pacer = resources, pacer
        self._readers = Workers(resources.readers, "emberstore-prefetcher")
        self._planner = Workers(1, "emberstore-planner")
        self._turns: set[Turn] = set()

    def forget(self, family: str) -> None:
        for share in (self.unplanned, self.awaited, self.fetched):
            share.hold(family, 0)

    def start(
        self, read: Callable[[Ints], Chunk], ids: Ints, then: Callable[[], None]
    ) -> Job[Chunk]:
        def part(start: int, stop: int) -> Chunk:
            # A caller who takes over a part has a place already.
            with self._pacer.reading() if on_own_thread() else contextlib.nullcontext():
                self._pacer.check_running()
                return read(ids[start:stop])

        job = Job(part, len(ids), self._resources.keys_per_read(len(ids), self._readers.threads))
        job.when_helped = then
        self._readers.start(job)
        return job

    def ask_turn(self, turn: Turn) -> None:
        """Let a table work ahead soon. Requests that pile up count as one."""

        def take(*_: int) -> None:
            self._turns.discard(turn)
            if work_ahead := turn.work_ahead():
                work_ahead(turn.table)

        if turn not in self._turns:
            self._turns.add(turn)
            self._planner.start(Job(take, 1, 1))

    def close(self) -> None:
        self._readers.close(wait=True)
        self._planner.close()  # it may be waiting for a lock that the caller holds
