"""A store's threads for announced ids: some that read, and one that gives idle tables a turn."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from emberstore._record import Ints
from emberstore.format.streams import Chunk
from emberstore.tiers.pacing import Pacer
from emberstore.tiers.resources import Resources
from emberstore.tiers.workers import Job, Workers


class Turn(NamedTuple):
    """How the background gets at a table, without keeping its store open."""

    work_ahead: "weakref.WeakMethod[Any]"
    table: str


class Prefetcher:
    def __init__(self, resources: Resources, pacer: Pacer) -> None:
        self.held_bytes: dict[str, int] = {}  # by each family's reads, until they land
        self._resources, self._pacer = resources, pacer
        self._readers = Workers(resources.readers, "emberstore-prefetcher")
        self._planner = Workers(1, "emberstore-planner")
        self._turns: set[Turn] = set()

    @property
    def free_bytes(self) -> int:
        return self._resources.prefetch_bytes - sum(self.held_bytes.copy().values())

    def start(
        self, read: Callable[[Ints], Chunk], ids: Ints, then: Callable[[], None]
    ) -> Job[Chunk]:
        def part(start: int, stop: int) -> Chunk:
            with self._pacer.reading():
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
