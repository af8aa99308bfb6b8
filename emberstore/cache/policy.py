"""The replacement policy: demote the records that promise the fewest hits for their stay.

A batch notes each use, with `warm` or in a kernel of its own, then calls `learn` and `advance`. An
arena over its capacity then asks `coldest` for victims. Nothing is learned before it overflows.

Records that have been announced are spared until their lookup. Each slot has a byte for that. Its
low bits count the sightings still to come, so it does not matter how ids are split into calls. Its
top bit says that it was announced lately: a count that is not renewed lapses, since an announced
batch may never come. Announcements that lie further ahead are in a horizon. Its records go after
all that have no known use, and the furthest first, as in Belady's optimum.
"""

from typing import Any

import numpy as np

from emberstore._base.intrinsics import address, header, prefetch
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Ints
from emberstore.cache.arena import Arena
from emberstore.cache.hit_density import (
    CLOCK_TICKS,
    LEVELS,
    RANKS,
    TURN,
    Forecast,
    add_use,
    level_of,
    rank_of,
)
from emberstore.cache.horizon import DISTANCES, NOTHING_KNOWN, Outlook, nearness
from emberstore.cache.index import AHEAD, Words, prefetch_home
from emberstore.random import mix

_CANDIDATES_PER_VICTIM = 8  # 16 saves under 2% of re-reads, and doubles the time to choose
_MIN_CANDIDATES = 128
_SAMPLE_SALT = 0x75736573  # the index and the shards have taken the plain hash's bits

# Records with a known use rank above any forecast. The expected and those in use then go by level.
_FORESEEN = RANKS
_EXPECTED = _FORESEEN + DISTANCES
_IN_USE = _EXPECTED + LEVELS

_RENEWED = 0x80
_MAX_SIGHTINGS = _RENEWED - 1  # an id that has more is hot enough to stay anyway


class UseLog:
    """An arena's uses since a memory budget last heard of them, with a sample of their ids."""

    def __init__(self, rate: float, room: int) -> None:
        self.sampled: list[Ints] = []
        self.uses = self.largest_batch = 0
        self.created = 0  # the uses that made a record, and so would never have read one
        self.trained = 0  # those that an update follows
        self._below, self._room = int(rate * 2**32), room

    def add(self, distinct: Ints) -> bool:
        """Returns whether the log is full."""
        sample = np.empty(len(distinct), np.int64)
        if count := _sample(distinct, self._below, sample):
            self.sampled.append(sample[:count].copy())
            self._room -= count + 16  # an array takes as much memory as so many ids
        self.uses += len(distinct)
        self.largest_batch = max(self.largest_batch, len(distinct))
        return self._room <= 0


def advance(clock: float, ids_used: int, cached: int) -> float:
    """The policy's clock after a batch."""
    return (clock + TURN * ids_used / max(cached, 16)) % CLOCK_TICKS


def warm(arena: Arena, slots: Ints, clock: float) -> None:
    """Note one use of each slot. Slots of -1 are skipped."""
    _warm(arena.words, slots, int(clock))


def learn(arena: Arena, slots: Ints, clock: float) -> None:
    """Learn from the slots whose use was just noted. Slots of -1 are skipped."""
    if arena.forecast is None:
        return
    if arena.forecast.suits(arena.capacity):
        arena.forecast.observe(arena.words, slots, int(clock))
    else:  # the table may fit now, and a turn has another length
        arena.forecast = None


def coldest(
    arena: Arena, count: int, in_use: Ints, clock: float, outlook: Outlook = NOTHING_KNOWN
) -> Ints:
    """Victims' slots, from a window that moves round the arena. Those `in_use` go last."""
    if arena.forecast is None:
        arena.forecast = Forecast(arena.capacity, int(clock))
    window = max(_CANDIDATES_PER_VICTIM * count, _MIN_CANDIDATES, 2 * len(in_use) + count)
    ranks, victims = np.empty(min(window, arena.size), np.uint16), np.empty(count, np.int64)
    start, by_heat = arena.hand % arena.size, arena.forecast.ranks
    _rank_window(arena.words, arena.expected, arena.size, start, in_use, by_heat, int(clock), ranks)
    if outlook.span:
        _rank_foreseen(arena.words, arena.size, start, outlook, ranks)
    _pick_lowest(ranks, np.zeros(_IN_USE + LEVELS, np.int32), arena.size, start, victims)
    arena.hand = start + len(ranks)
    return victims


@kernel
def _sample(ids: Ints, below: int, sample: Ints) -> int:
    count = 0
    for row_id in ids:
        sample[count] = row_id
        count += int(np.int64(mix(row_id ^ _SAMPLE_SALT) >> np.uint64(32)) < below)
    return count


@kernel
def _warm(arena: Words, slots: Ints, now: int) -> None:
    for i in range(len(slots)):
        if i + AHEAD < len(slots) and slots[i + AHEAD] >= 0:
            prefetch(address(arena, slots[i + AHEAD]))
        if slots[i] >= 0:
            add_use(header(arena, slots[i]), now)


@kernel
def _rank_window(
    arena: Words,
    expected: Bytes,
    size: int,
    start: int,
    in_use: Ints,
    by_heat: Any,
    now: int,
    ranks: Any,
) -> None:
    for i in range(len(ranks)):
        slot = start + i if start + i < size else start + i - size
        if slot + 2 * AHEAD < size:
            prefetch(address(arena, slot + 2 * AHEAD))
        heat = header(arena, slot).heat
        ranks[i] = _EXPECTED + level_of(heat) if expected[slot] else rank_of(by_heat, heat, now)
    for slot in in_use:
        i = slot - start if slot >= start else slot - start + size
        if slot >= 0 and i < len(ranks):
            ranks[i] = _IN_USE + level_of(header(arena, slot).heat)


@kernel
def _rank_foreseen(arena: Words, size: int, start: int, outlook: Outlook, ranks: Any) -> None:
    for i in range(len(ranks)):
        slot = start + i if start + i < size else start + i - size
        if slot + 2 * AHEAD < size:
            prefetch(address(arena, slot + 2 * AHEAD))
            prefetch_home(outlook.entries, header(arena, slot + AHEAD).id)
        near = nearness(outlook, header(arena, slot).id) if ranks[i] < _FORESEEN else -1
        if near >= 0:
            ranks[i] = _FORESEEN + near


@kernel
def _pick_lowest(ranks: Any, tally: Any, size: int, start: int, victims: Ints) -> None:
    """Select by counting, since there are few ranks."""
    for rank in ranks:
        tally[rank] += 1
    limit, ties = 0, len(victims)
    while tally[limit] < ties:
        ties -= tally[limit]
        limit += 1
    picked = 0
    for i in range(len(ranks)):
        if ranks[i] < limit or (ranks[i] == limit and ties):
            ties -= ranks[i] == limit
            victims[picked] = start + i if start + i < size else start + i - size
            picked += 1


@kernel
def expect(expected: Bytes, slots: Ints, sightings: Ints) -> None:
    """Count announced sightings. Slots of -1 are skipped."""
    for i in range(len(slots)):
        if slots[i] >= 0:
            coming = (expected[slots[i]] & _MAX_SIGHTINGS) + sightings[i]
            expected[slots[i]] = min(coming, _MAX_SIGHTINGS) | _RENEWED


@kernel
def fulfil(expected: Bytes, slots: Ints, sightings: Ints) -> None:
    """Take off the sightings of a lookup. Slots of -1 are skipped."""
    for i in range(len(slots)):
        if slots[i] >= 0:
            left = (expected[slots[i]] & _MAX_SIGHTINGS) - sightings[i]
            expected[slots[i]] = expected[slots[i]] - sightings[i] if left > 0 else 0


@kernel
def lapse(expected: Bytes) -> bool:
    """Clear the counts that were not renewed since the last call. Returns whether any is left."""
    any_left = np.uint8(0)
    for slot in range(len(expected)):
        expected[slot] = expected[slot] & _MAX_SIGHTINGS if expected[slot] & _RENEWED else 0
        any_left |= expected[slot]
    return bool(any_left)
