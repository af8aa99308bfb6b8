"""The order of a table's announcements, and how far its lookups have come in it.

An announcement is *far* while it waits in the queue, where its ids only steer the replacement
policy through the horizon. It is *near* from when the prefetcher takes it until its lookup.

Nobody says which announcement a lookup belongs to: batches may be split, joined, skipped or never
announced. So each keeps a few of its ids as witnesses, and is reached once all were looked up.
Hot ids are in every batch, but some witness is nearly always a rare one.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from emberstore._base import interrupts
from emberstore._base.record import Bools, Ints
from emberstore.cache.batch import Batch
from emberstore.cache.horizon import Horizon
from emberstore.tiers.runtime import Runtime
from emberstore.tiers.spool import Spooled

_MAX_FAR = 4096  # each takes about 0.5 KB besides its ids
_MAX_IDS = 1 << 17  # a longer announcement is cut up, so that its start can be nearer than its end
_WITNESSES = 32


@dataclass(eq=False, slots=True)
class _Far:
    kept: Ints | Spooled
    size: int
    witnesses: Ints
    follows_gap: bool  # whether announcements just before it were dropped
    entered: int = 0  # how many of its ids the horizon has

    @property
    def ids(self) -> Ints:
        return self.kept.read() if isinstance(self.kept, Spooled) else self.kept

    @property
    def memory_bytes(self) -> int:
        return 0 if isinstance(self.kept, Spooled) else self.kept.nbytes


@dataclass(eq=False, slots=True)
class Near:
    number: int
    distinct: int
    signature: tuple[int, bytes]
    unseen: Ints  # its witnesses that no lookup has had yet
    renewed: bool = True


class Announcements:
    """`put` needs no lock, and the rest needs the table's."""

    def __init__(self, family: str, runtime: Runtime, folder: Path) -> None:
        self.horizon = Horizon()
        self.near: deque[Near] = deque()
        self.passed = -1  # the number of the last announcement that lookups have left behind
        self._family, self._runtime, self._folder = family, runtime, folder
        self._far: deque[_Far] = deque()
        self._lock = threading.Lock()  # for the queue's ends and its bytes
        self._memory_bytes = 0
        self._dropped = False
        self._next_number = 0  # that of the first in the queue
        self._within_horizon = 0  # how many of the queue's first have entered it whole
        self._strays = 0  # lookups in a row that reached no announcement
        self._moved = False  # whether any was reached in this period

    @property
    def waiting(self) -> int:
        return len(self._far)

    def put(self, ids: Ints) -> None:
        """What fits neither in memory nor in the spool is dropped."""
        for start in range(0, len(ids), _MAX_IDS):
            part = ids if len(ids) <= _MAX_IDS else ids[start : start + _MAX_IDS].copy()
            kept: Ints | Spooled | None = part
            if len(self._far) >= _MAX_FAR:
                kept = None
            elif self._memory_bytes + part.nbytes > self._runtime.unplanned.allowed(self._family):
                kept = self._runtime.spool.write(part, self._folder)
            if kept is None:
                self._dropped = True
                return
            far = _Far(kept, len(part), _witnesses_of(part).copy(), self._dropped)
            with self._lock:
                self._far.append(far)
                self._dropped = False
                self._count(far.memory_bytes)

    def take(self) -> Batch:
        """Make the first far announcement the last near one."""
        number, far, batch = self._pop()
        signature = far.size, far.witnesses.tobytes()
        self.near.append(Near(number, len(batch.distinct), signature, far.witnesses))
        return batch

    def extend_horizon(self, capacity: int) -> None:
        """Enter far announcements in order, while there is memory and none was dropped between."""
        share = self._runtime.horizons
        while self._within_horizon < len(self._far) and not self.horizon.suffices(capacity):
            far, allowed = self._far[self._within_horizon], share.allowed(self._family)
            # Spooled ids are read again at each try, so wait until that gets somewhere.
            if self.horizon.room(allowed) < min(far.size - far.entered, allowed // 256 + 1):
                break
            if far.follows_gap and self._within_horizon:
                break
            number = self._next_number + self._within_horizon
            with interrupts.deferred:  # a horizon that lost count of its ids could fill up
                far.entered += self.horizon.add(far.ids[far.entered :], number, allowed)
                share.hold(self._family, self.horizon.size_bytes)
                if far.entered < far.size:
                    break
                self._within_horizon += 1

    def follow(self, batch: Batch, served_by: int | None) -> None:
        """Note a lookup. `served_by` is the announcement that most of its misses were read for."""
        reached = self._reached_by(batch)
        if reached is None and served_by is not None and served_by - 1 > self.passed:
            reached = served_by - 1
        if reached is None and served_by is None:
            self._strays += 1
            if self._strays.bit_count() == 1:  # a search costs as much as the queue is long
                reached = self._skip_to(batch)
        if reached is not None:
            self.passed, self._strays, self._moved = reached, 0, True
            while self.near and self.near[0].number <= reached:
                self.near.popleft()

    def age(self) -> None:
        """Give up on those that were near for a whole period.

        If lookups reached none in that time, they may be anywhere in the queue or beyond it. The
        next announcement is sure to lie ahead of them, so the queue starts again from that.
        """
        lapsed = False
        while self.near and not self.near[0].renewed:
            self.passed, lapsed = self.near.popleft().number, True
        for near in self.near:
            near.renewed = False
        if lapsed and not self._moved:
            self._forget_horizon()
            for _ in range(len(self._far)):
                self._drop_first()
        self._moved = False

    def check(self) -> None:
        far = self._far.copy()
        assert all(f.entered == f.size for f in itertools.islice(far, self._within_horizon)), (
            "the horizon lacks an announcement"
        )
        entered = [number for number, f in enumerate(far, self._next_number) if f.entered]
        _, first, span, _ = self.horizon.outlook
        assert entered == [*range(first, first + span)], "the horizon is out of step"

    def _reached_by(self, batch: Batch) -> int | None:
        signature = len(batch.ids), _witnesses_of(batch.ids).tobytes()
        for near in self.near:
            if near.signature == signature:
                return near.number
        reached = None
        for near, seen in zip(self.near, _among(batch, (n.unseen for n in self.near)), strict=True):
            near.unseen = near.unseen[~seen]
            if not len(near.unseen):
                reached = near.number
        return reached

    def _skip_to(self, batch: Batch) -> int | None:
        """Drop the far announcements up to this lookup's own, as after a loop that ended early."""
        for count, seen in enumerate(_among(batch, (f.witnesses for f in self._far.copy())), 1):
            if seen.all():
                if count > 1:  # to enter the rest again is seldom dearer than to take these out
                    self._forget_horizon()
                    for _ in range(count - 1):
                        self._drop_first()
                return self._pop()[0]
        return None

    def _pop(self) -> tuple[int, _Far, Batch]:
        far, number = self._far[0], self._next_number
        batch = Batch.of(far.ids)
        with interrupts.deferred:
            if far.entered:
                # Distinct ids are in the order of their first appearance.
                count = batch.groups[: far.entered].max(initial=-1) + 1
                self.horizon.remove(batch.distinct[:count], number)
                self._runtime.horizons.hold(self._family, self.horizon.size_bytes)
            self._within_horizon = max(0, self._within_horizon - 1)
            self._drop_first()
        return number, far, batch

    def _drop_first(self) -> None:
        with self._lock:
            self._next_number += 1
            self._count(-self._far.popleft().memory_bytes)

    def _forget_horizon(self) -> None:
        with interrupts.deferred:
            self.horizon.clear()
            self._runtime.horizons.hold(self._family, 0)
            self._within_horizon = 0
            for far in self._far.copy():
                far.entered = 0

    def _count(self, change_bytes: int) -> None:
        # Ctrl-C can make the count wrong, but only until the queue is empty.
        self._memory_bytes = max(0, self._memory_bytes + change_bytes) if self._far else 0
        self._runtime.unplanned.hold(self._family, self._memory_bytes)


def _witnesses_of(ids: Ints) -> Ints:
    """Evenly spaced from the end, so that a batch which is looked up in parts is reached late."""
    return ids[:: -max(1, len(ids) // _WITNESSES)][:_WITNESSES]


def _among(batch: Batch, groups: Iterable[Ints]) -> list[Bools]:
    """For each group of ids, which of them the batch has."""
    if not (parts := list(groups)):
        return []
    count = len(batch.distinct)
    found = Batch.of(np.concatenate([batch.distinct, *parts])).groups[count:] < count
    return np.split(found, np.cumsum([*map(len, parts)])[:-1])
