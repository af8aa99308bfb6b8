"""`Store(memory=)`: the memory that all of a store's caches share, and who has how much of it.

Each arena has a `Quota`, with two numbers. Its *limit* is what the budget means it to have, and
what it *holds* is its capacity. A quota that holds more than its limit *owes*: its table sheds
records, and only then is that memory free for another to hold. So the limits may move at any time
without a table's lock, while neither they nor the holdings ever add up to more than the pool.

An arena gets what it asks for until the pool runs out. From when half is taken each logs its uses,
and a *review* now and then sets the limits by `cache/demand.py`. Nothing is measured while all
tables fit and none grows.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator

from emberstore._base import interrupts
from emberstore.cache import demand
from emberstore.cache.arena import MAX_RECORDS

# A turn is as many uses as the caches hold records. Reviews come soon after one that moved memory,
# and less and less often while none does. Each costs some tenths of a millisecond for a quota.
_SOONEST_TURNS, _LATEST_TURNS, _MIN_USES_PER_QUOTA = 1 / 8, 1, 64
_MIN_QUIET_USES_PER_QUOTA = 2048
_LARGE_MOVE = 1 / 64  # of the pool
_HALF_LIFE_TURNS = 4


class Quota:
    """One arena's part of a budget, in slots. Only the `Budget` changes it."""

    def __init__(self, slot_bytes: int, records: Callable[[], int], pool_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self.records = records  # how many the table has for this arena, in any tier
        self.limit = self.held = 0
        self.fixed: int | None = None  # a capacity that the user gave
        self.serving = False  # whether its table is one of the store's present ones
        self.left = False
        self.demand = demand.Demand(pool_bytes // slot_bytes)
        self.refused_at = -1  # the budget's `changes` when it last asked in vain
        self.heard_at = -1  # the budget's `roll_calls` when its log was last read
        self.reviewed_records = 0

    @property
    def size_bytes(self) -> int:
        return self.held * self.slot_bytes


class Budget:
    """It outlives rollbacks and refreshes. A method that takes one quota needs its table's lock."""

    def __init__(self, pool_bytes: int) -> None:
        self.pool_bytes = pool_bytes
        self.fixed_tables: set[str] = set()  # the ids of those that this process gave a capacity
        self.on_debt: Callable[[], None] = lambda: None  # called once a quota has come to owe
        self.contended = False  # whether the pool has run out, or soon may
        self.changes = 0  # goes up whenever a request that was refused might be granted
        self.roll_calls = 0  # goes up to have each table's next call bring its log
        self.uses_to_review = 0  # tables count this down without a lock, since it need not be exact
        self._countdown = 0  # where that started
        self._uses = 0  # from the last review to then
        self._collecting = False  # whether it leads to a review, or first to a roll call for one
        self._quotas: tuple[Quota, ...] = ()
        self._lock = threading.Lock()
        self._doubled = False

    def join(self, quotas: Iterable[Quota]) -> None:
        """Count these quotas as those of the store's present tables."""
        with self._changing():
            for quota in (joining := tuple(quotas)):
                quota.serving = True
            self._enter(joining)
            self._fit()

    def retire(self, quotas: Iterable[Quota]) -> None:
        """Ask for all the memory of tables that are replaced, though a call may still use them."""
        with self._changing():
            for quota in quotas:
                quota.serving, quota.limit = False, 0

    def leave(self, quotas: Iterable[Quota]) -> None:
        """Forget tables that are gone. It takes no lock, since the collector may call it."""
        for quota in quotas:
            quota.left = True
        self.changes += 1

    def fix(self, quota: Quota, slots: int | None) -> None:
        """Set slots aside for a quota, or with None let it share the rest."""
        if slots != quota.fixed:
            with self._changing():
                quota.fixed = slots
                self._fit()

    def grow(self, quota: Quota, slots: int) -> None:
        """Let a quota hold so many slots or some more, as far as its limit and the pool allow."""
        with self._lock:
            changes, quotas, size = self.changes, self._present(), quota.slot_bytes
            if slots > quota.limit and quota.fixed is None and quota.serving and not self._doubled:
                unassigned = (self.pool_bytes - _limits_bytes(quotas)) // size
                # Doubling keeps the requests few, but it must not take what others will need.
                ample = max(slots - quota.limit, min(quota.limit + 16, unassigned // 16))
                quota.limit = min(quota.limit + min(ample, unassigned), MAX_RECORDS)
                if 2 * unassigned * size < self.pool_bytes or quota.limit < slots:
                    self._start_measuring(quotas)
            free = (self.pool_bytes - sum(each.size_bytes for each in quotas)) // size
            quota.held = max(quota.held, min(quota.limit, quota.held + free))
            quota.refused_at = changes if min(quota.held, quota.limit) < slots else -1

    def give_back(self, quota: Quota, held: int) -> None:
        """Note that an arena now has memory for only so many slots."""
        with self._lock:
            quota.held = held
            self.changes += 1

    def hear(self, quota: Quota) -> None:
        """Read a quota's log, and hold a review if one is due."""
        starved = quota.demand.log.largest_batch > quota.limit
        evidence = quota.demand.digest(quota.records())
        with interrupts.deferred, self._lock:
            quota.demand.add(evidence)
            quota.heard_at = self.roll_calls
            is_due = self.uses_to_review <= 0 or (starved and not self._collecting)
            if is_due:
                self._uses += self._countdown - self.uses_to_review
                if self._collecting:
                    self._review()
                else:
                    self._count_down(self._soonest(self._quotas), collecting=True)
        if is_due:
            self._call_in_debts()

    @contextlib.contextmanager
    def doubling(self, pairs: Iterable[tuple[Quota, Quota]]) -> Iterator[None]:
        """A block in which a reader's next tables are warmed beside those that they will replace.

        Each pair splits the former's limit if the pool has no room for both. Whichever of them
        serves at the end has it all again, and what was learned of the traffic.
        """
        former = {(old, new): old.limit * old.slot_bytes for old, new in pairs}
        try:
            with self._changing():
                paired = sum(former.values())
                room = self.pool_bytes - _limits_bytes(self._present()) + paired
                self._doubled = True
                self._enter(new for _, new in former)
                for (old, new), size_bytes in former.items():
                    part = min(size_bytes, size_bytes * room // max(1, 2 * paired))
                    old.limit, new.limit = part // old.slot_bytes, part // new.slot_bytes
                    if old.slot_bytes == new.slot_bytes:
                        new.demand, new.reviewed_records = old.demand, old.reviewed_records
            yield
        finally:
            with self._changing():
                self._doubled = False
                for pair, size_bytes in former.items():
                    for quota in pair:
                        quota.limit = quota.serving * size_bytes // quota.slot_bytes
                self._fit()

    def check(self) -> None:
        with self._lock:
            quotas = self._present()
            assert _limits_bytes(quotas) <= self.pool_bytes, "the limits exceed the budget"
            held_bytes = sum(quota.size_bytes for quota in quotas)
            assert held_bytes <= self.pool_bytes, "the caches exceed the budget"

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with interrupts.deferred, self._lock:
            self.changes += 1
            yield
        self._call_in_debts()

    def _call_in_debts(self) -> None:
        if any(quota.held > quota.limit for quota in self._present()):
            self.on_debt()

    def _present(self) -> list[Quota]:
        return [quota for quota in self._quotas if not quota.left]

    def _enter(self, quotas: Iterable[Quota]) -> None:
        self._quotas = tuple(dict.fromkeys([*self._present(), *quotas]))

    def _fit(self) -> None:
        """Give fixed quotas their limits, and cut the others' to what is left.

        A rollback or a restore can widen rows until even the fixed ones have to be cut.
        """
        if self._doubled:
            return
        room, serving = self.pool_bytes, [quota for quota in self._present() if quota.serving]
        for fixed in (True, False):
            group = [quota for quota in serving if (quota.fixed is not None) == fixed]
            wanted = [quota.fixed or quota.limit for quota in group]
            total = sum(n * quota.slot_bytes for n, quota in zip(wanted, group, strict=True))
            for slots, quota in zip(wanted, group, strict=True):
                quota.limit = slots if total <= room else slots * room // total
            room -= _limits_bytes(group)

    def _start_measuring(self, quotas: Iterable[Quota]) -> None:
        if not self.contended:
            self.contended = True
            self._count_down(self._soonest(quotas), collecting=False)

    def _count_down(self, uses: int, *, collecting: bool) -> None:
        self.uses_to_review = self._countdown = uses
        self._collecting = collecting
        self.roll_calls += collecting

    def _soonest(self, quotas: Iterable[Quota]) -> int:
        """The fewest uses between two reviews."""
        limits = [quota.limit for quota in quotas if quota.limit and quota.fixed is None]
        return max(int(_SOONEST_TURNS * sum(limits)), _MIN_USES_PER_QUOTA * max(1, len(limits)))

    def _review(self) -> None:
        quotas, uses, self._uses = self._present(), self._uses, 0
        sharing = [c for c in quotas if c.serving and c.fixed is None and (c.limit or c.records())]
        before, soonest = [quota.limit for quota in sharing], self._soonest(quotas)
        room = self.pool_bytes - _limits_bytes(quotas) + _limits_bytes(sharing)
        turn, moved_bytes = max(sum(before), soonest), 0
        if sharing and not self._doubled:
            growing = any(quota.records() > quota.reviewed_records for quota in sharing)
            applicants = [*map(_application, sharing)]
            needed = sum(each.need * each.slot_bytes for each in applicants)
            self.contended = needed > (room // 2 if growing else room)
            for quota, limit in zip(sharing, demand.divide(applicants, room), strict=True):
                moved_bytes += max(0, limit - quota.limit) * quota.slot_bytes
                quota.limit = limit
                quota.demand.fade(0.5 ** (uses / (_HALF_LIFE_TURNS * turn)))
        latest = max(int(_LATEST_TURNS * turn), _MIN_QUIET_USES_PER_QUOTA * len(sharing))
        pause = 0 if _LARGE_MOVE * room < moved_bytes else min(2 * uses, latest) - soonest
        self._count_down(pause if pause > 0 else soonest, collecting=pause <= 0)
        self.changes += 1


def _application(quota: Quota) -> demand.Applicant:
    """A table that grows needs room for the records that will come before the next review."""
    records, former = quota.records(), quota.reviewed_records
    quota.reviewed_records = records
    growth = min(2 * max(0, records - former), records // 4)
    need = min(records + growth + records // 64, MAX_RECORDS)
    return demand.Applicant(quota.demand.evidence, quota.slot_bytes, need, quota.limit)


def _limits_bytes(quotas: Iterable[Quota]) -> int:
    return sum(quota.limit * quota.slot_bytes for quota in quotas)
