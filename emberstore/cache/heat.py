"""A record's heat: when it was last used, and how often it had been used by then.

Time is the policy's clock, in ticks. A turn of `TURN` ticks passes when as many ids have been used
as the cache holds, so the same numbers suit a cache of any size.

The top 22 bits are the tick of the last use, which wraps around. The low 10 are the warmth: 0 for
a record never used, or else 1 + log2 of its uses in fixed point, where a use counts for half as
much after each half-life. Heat needs no upkeep, so a record can carry it to disk and back.
"""

from typing import Any

import numpy as np

from emberstore._base.jit import inline

TURN = 64
CLOCK_TICKS = 1 << 22
LEVELS = 15  # never used; used once; then one for each half doubling

_WARMTH_BITS = 10
_MAX_WARMTH = (1 << _WARMTH_BITS) - 1
_DOUBLING = 128  # units of warmth
_HALF_LIFE_TURNS = 32
_TICKS_PER_UNIT = _HALF_LIFE_TURNS * TURN // _DOUBLING

# The warmth after one more use, by the warmth before it, which may have decayed far below 1.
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
