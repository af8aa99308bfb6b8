"""Replacement by decayed frequency: each use counts for half as much every half-life.

A record's heat is log2 of the sum of 2**(t / half-life) over its uses at times t, in fixed point.
Scores kept this way stay comparable without ever being decayed, so a record can carry its own to
disk and back. Time is measured in ids used, and a half-life in multiples of the cache's size.
Heat wraps around in 32 bits; only differences are compared.
"""

from typing import Any

import numpy as np

from emberstore._jit import inline, kernel
from emberstore._record import Ints
from emberstore.cache.arena import Arena
from emberstore.cache.index import AHEAD, Words
from emberstore.cache.intrinsics import address, header, prefetch

_DOUBLING = 256  # units of heat
_HALF_LIFE_CACHES = 16
_CANDIDATES_PER_VICTIM = 16
_MIN_CANDIDATES = 128

# What one more use adds to the larger of two scores, by their distance. It ends at zero.
_GAIN = np.round(_DOUBLING * np.log2(1 + 2.0 ** -(np.arange(10 * _DOUBLING) / _DOUBLING)))
_GAIN = _GAIN.astype(np.int16)
_MAX_LEAD = len(_GAIN)

_COLDEST = -(2**31)
_EXPECTED, _IN_USE = 2**29, 2**30  # added to a lead, so that such records go last


def advance(clock: float, ids_used: int, cached: int) -> float:
    """The policy's clock after a batch."""
    return (clock + _DOUBLING * ids_used / (_HALF_LIFE_CACHES * max(cached, 16))) % 2**31


def unused_heat(clock: float) -> int:
    """The heat of a record that nobody has used."""
    return int(clock) - _MAX_LEAD


def warm(arena: Arena, slots: Ints, clock: float) -> None:
    """Note one use of each slot. Slots of -1 are skipped."""
    _warm(arena.words, slots, int(clock))


def coldest(arena: Arena, count: int, in_use: Ints, clock: float) -> Ints:
    """Slots to demote, from a window that moves round the arena. Those `in_use` go last."""
    window = max(_CANDIDATES_PER_VICTIM * count, _MIN_CANDIDATES, 2 * len(in_use) + count)
    leads = np.empty(min(window, arena.size), np.int32)
    start = arena.hand % arena.size
    _score_window(arena.words, arena.expected, arena.size, start, in_use, int(clock), leads)
    arena.hand = start + len(leads)
    return (start + np.argpartition(leads, count - 1)[:count]) % arena.size


@inline
def _lead(heat: Any, now: int) -> Any:
    """How far a score is ahead of a single use made now."""
    lead = np.int64(np.int32(heat - now))
    return lead if lead <= _MAX_LEAD else _COLDEST  # too high to be real: it has wrapped around


@inline
def add_use(record: Any, now: int) -> None:
    lead = _lead(record.heat, now)
    record.heat = now + max(lead, 0) + _GAIN[min(abs(lead), _MAX_LEAD - 1)]


@kernel
def _warm(arena: Words, slots: Ints, now: int) -> None:
    for slot in slots:
        if slot >= 0:
            add_use(header(arena, slot), now)


@kernel
def _score_window(
    arena: Words, expected: Any, size: int, start: int, in_use: Ints, now: int, leads: Any
) -> None:
    for i in range(len(leads)):
        slot = start + i if start + i < size else start + i - size
        if slot + 2 * AHEAD < size:
            prefetch(address(arena, slot + 2 * AHEAD))
        leads[i] = _lead(header(arena, slot).heat, now)
        if expected[slot]:
            leads[i] = _EXPECTED + max(leads[i], -_MAX_LEAD)
    for slot in in_use:
        i = slot - start if slot >= start else slot - start + size
        if slot >= 0 and i < len(leads):
            leads[i] = _IN_USE + max(leads[i], -_MAX_LEAD)
