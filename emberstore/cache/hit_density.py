"""Which records are worth their place in the cache, as learned from the traffic itself.

A sample of ids is watched from each use to the next, cached or not. That gives the rate at which
records return, for each level of warmth and span of age. A record is worth the most hits per tick
that keeping it for some while can earn. Steady traffic thus ranks by frequency, drifting traffic
by recency, and ids that never return rank last. The measure is known as hit density.

Time is the policy's clock, in ticks. A turn of `TURN` ticks passes when as many ids have been used
as the cache holds, so the same numbers suit a cache of any size.

A record's heat says when it was last used, and how often by then. The top 22 bits are the tick of
the last use, which wraps around. The low 10 are the warmth: 0 for a record never used, or else
1 + log2 of its uses in fixed point, where a use counts for half as much after each half-life. Heat
needs no upkeep, so a record can carry it to disk and back.
"""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address, header, prefetch
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Floats, Ints
from emberstore.cache.index import AHEAD, Words
from emberstore.random import mix

TURN = 64
CLOCK_TICKS = 1 << 22
LEVELS = 15  # never used; used once; then one for each half doubling

_WARMTH_BITS = 10
_MAX_WARMTH = (1 << _WARMTH_BITS) - 1
_DOUBLING = 128  # units of warmth
_HALF_LIFE_TURNS = 32
_TICKS_PER_UNIT = _HALF_LIFE_TURNS * TURN // _DOUBLING

# `_WARMED` gives the warmth after one more use from that before, which may have decayed below 1.
_FADED = 9 * _DOUBLING
_USES = 2.0 ** (np.arange(-_FADED - 1, _MAX_WARMTH) / _DOUBLING)
_WARMED = np.minimum(1 + np.round(_DOUBLING * np.log2(1 + _USES)), _MAX_WARMTH).astype(np.int16)


@inline
def age_of(heat: Any, now: int) -> Any:
    """Ticks since the last use."""
    return (now - (np.int64(heat) >> _WARMTH_BITS)) & (CLOCK_TICKS - 1)


@inline
def level_of(heat: Any) -> Any:
    warmth = np.int64(heat) & _MAX_WARMTH
    return min((warmth + 3 * _DOUBLING // 4) // (_DOUBLING // 2), LEVELS - 1) if warmth else 0


@inline
def add_use(record: Any, now: int) -> None:
    warmth = np.int64(record.heat) & _MAX_WARMTH
    # Counting boundaries crossed keeps many short gaps from each rounding to no decay.
    decay = (age_of(record.heat, now) + (~now & (_TICKS_PER_UNIT - 1))) // _TICKS_PER_UNIT
    faded = max(warmth - decay + _FADED, 0) if warmth else 0
    record.heat = now << _WARMTH_BITS | _WARMED[faded]


_WATCHED = 1 << 14
_WATCHED_TURNS = 4  # the sample is thin enough for a watch to outlast this many turns of new ids
_MEMORY_TURNS = 4  # the half-life of what was seen
_PRIOR_RETURNS = 8  # how many returns it takes to outweigh the expected rate
_REVIEWS_PER_TURN = 16
_MIN_IDS_PER_REVIEW = 2048

# Spans of age grow by half doublings up to 64 turns. Rates are learned by span, and interpolated
# to finer steps, which keeps the order close to LRU's where recency is all that counts.
_EDGES = np.array([0, 4, *np.round(8 * 2 ** (np.arange(19) / 2))], np.int64)
_SPANS, _HORIZON, _STEPS_PER_SPAN = len(_EDGES) - 1, int(_EDGES[-1]), 4
_STEPS = _SPANS * _STEPS_PER_SPAN
_STEP_OF = np.interp(np.arange(_HORIZON), _EDGES, np.arange(0, _STEPS + 1, _STEPS_PER_SPAN))
_STEP_OF = _STEP_OF.astype(np.uint8)
_STEP_MIDDLES = np.maximum((np.arange(_STEPS) + 0.5) / _STEPS_PER_SPAN - 0.5, 0)
_SPAN_BEFORE, _SHARE_AFTER = _STEP_MIDDLES.astype(np.int64), _STEP_MIDDLES % 1
RANKS = LEVELS * _STEPS

# Until something is learned, warm records are expected to return more often, and old ones less.
_LEVEL_USES = 2 ** ((np.arange(LEVELS)[:, None] - 1) / 2)
_EXPECTED = _LEVEL_USES / (8 * TURN + np.sqrt(_LEVEL_USES) * (_EDGES[:-1] + _EDGES[1:]))


class _Evidence(NamedTuple):
    tags: Any  # part of the hash of each watched id
    heats: Any  # its heat after its last use; 0 for a free place
    returns: Floats  # by level and span
    waits: Floats  # ticks that watched ids spent at each level and span


class Forecast:
    """`ranks` orders every level and age by worth. Its memory is fixed, at about 140 KB."""

    def __init__(self, capacity: int, now: int) -> None:
        self.capacity = capacity
        self.ranks = _FIRST_RANKS
        self._sampled_below = min(2**32, 2**32 * _WATCHED // (_WATCHED_TURNS * capacity))
        self._review_ids = max(_MIN_IDS_PER_REVIEW, capacity // _REVIEWS_PER_TURN)
        self._reviewed_at, self._unreviewed_ids = now, 0
        self._evidence = _Evidence(
            *np.zeros((2, _WATCHED), np.int32), *np.zeros((2, LEVELS, _SPANS))
        )

    def suits(self, capacity: int) -> bool:
        """A turn has another length in another cache, but a budget often moves a little."""
        return 2 * capacity <= 3 * self.capacity and 2 * self.capacity <= 3 * capacity

    def observe(self, arena: Words, slots: Ints, now: int) -> None:
        """Learn from the records that were just used. Slots of -1 are skipped."""
        _watch(*self._evidence, arena, slots, self._sampled_below, now, self._reviewed_at)
        self._unreviewed_ids += len(slots)
        if self._unreviewed_ids >= self._review_ids:
            self._review(now)

    def _review(self, now: int) -> None:
        _, heats, returns, waits = self._evidence
        elapsed = (now - self._reviewed_at) % CLOCK_TICKS
        _count_waits(heats, waits, now, elapsed)
        worth = np.empty((LEVELS, _SPANS))
        _estimate(returns, waits, worth)
        self.ranks = _ranked(worth)
        kept = 0.5 ** (elapsed / (_MEMORY_TURNS * TURN))
        returns *= kept
        waits *= kept
        self._reviewed_at, self._unreviewed_ids = now, 0


@inline
def rank_of(ranks: Any, heat: Any, now: int) -> Any:
    return ranks[level_of(heat), _STEP_OF[min(age_of(heat, now), _HORIZON - 1)]]


def _ranked(worth: Floats) -> Any:
    """Each level and step's place in the order of worth. The unused and the older come first."""
    logs = np.log(worth)
    before, after = logs[:, _SPAN_BEFORE], logs[:, np.minimum(_SPAN_BEFORE + 1, _SPANS - 1)]
    stepped = before + (after - before) * _SHARE_AFTER - 1e-6 * np.arange(_STEPS)
    stepped[0] -= 1000
    ranks = np.empty(RANKS, np.uint16)
    ranks[stepped.argsort(axis=None, kind="stable")] = np.arange(RANKS)
    return ranks.reshape(LEVELS, _STEPS)


_FIRST_RANKS = _ranked(_EXPECTED)


@inline
def _span_of(age: int) -> Any:
    return _STEP_OF[age] // _STEPS_PER_SPAN


@inline
def _add_wait(waits: Floats, heat: Any, now: int, elapsed: int) -> None:
    """Count the part of a watch that lies within the last `elapsed` ticks."""
    age = age_of(heat, now)
    start, stop = max(age - elapsed, 0), min(age, _HORIZON)
    while start < stop:
        span = _span_of(start)
        end = min(stop, _EDGES[span + 1])
        waits[level_of(heat), span] += end - start
        start = end


@kernel
def _watch(
    tags: Any,
    heats: Any,
    returns: Floats,
    waits: Floats,
    arena: Words,
    slots: Ints,
    sampled_below: int,
    now: int,
    reviewed_at: int,
) -> None:
    elapsed = (now - reviewed_at) & (CLOCK_TICKS - 1)
    for i in range(len(slots)):
        if i + AHEAD < len(slots) and slots[i + AHEAD] >= 0:
            prefetch(address(arena, slots[i + AHEAD]))
        if slots[i] < 0:
            continue
        record = header(arena, slots[i])
        hashed = np.int64(mix(record.id))
        if hashed & 0xFFFFFFFF >= sampled_below:
            continue
        place, tag = (hashed >> 32) & (_WATCHED - 1), np.int32(hashed >> 32 ^ hashed)
        # A watch that another id cuts short still counts for as long as it lasted.
        if heats[place]:
            _add_wait(waits, heats[place], now, elapsed)
            age = age_of(heats[place], now)
            if tags[place] == tag and age < _HORIZON:
                returns[level_of(heats[place]), _span_of(age)] += 1
        tags[place], heats[place] = tag, record.heat


@kernel
def _count_waits(heats: Any, waits: Floats, now: int, elapsed: int) -> None:
    for heat in heats:
        if heat:
            _add_wait(waits, heat, now, elapsed)


@kernel
def _estimate(returns: Floats, waits: Floats, worth: Floats) -> None:
    for level in range(LEVELS):
        rates = worth[level]
        # Where little was seen, a rate keeps the proportion to the expected of the span before.
        surprise = 1.0
        for span in range(_SPANS):
            expected = surprise * _EXPECTED[level, span]
            seen, waited = returns[level, span], waits[level, span]
            rates[span] = (seen + _PRIOR_RETURNS) / (waited + _PRIOR_RETURNS / expected)
            surprise = rates[span] / _EXPECTED[level, span]
        # A quiet span is worth sitting out if a busy one follows, as when ids come round in a loop.
        for span in range(_SPANS):
            waiting, hits, ticks, best = 1.0, 0.0, 0.0, 0.0
            for later in range(span, _SPANS):
                # x / (1 + x) is near enough to 1 - exp(-x), and needs no call.
                mean = rates[later] * (_EDGES[later + 1] - _EDGES[later])
                returning = waiting * mean / (1 + mean)
                hits += returning
                ticks += returning / rates[later]
                waiting -= returning
                best = max(best, hits / ticks)
            rates[span] = best
