"""Random numbers for rules: each is a pure function of a key and a position.

Stored tables depend on these values, so they never change between releases.
"""

import math
from typing import Any

import numpy as np

from emberstore._base.jit import inline

__all__ = ["bits", "normal", "uniform"]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

# `normal` uses Marsaglia and Tsang's ziggurat, which covers the bell curve in layers of equal area.
_LAYERS = 256
_TAIL_START = 3.6541528853610088
_LAYER_AREA = 4.92867323399e-3


def _layer_widths() -> Any:
    widths = [_LAYER_AREA / math.exp(-0.5 * _TAIL_START**2), _TAIL_START]
    while len(widths) < _LAYERS:
        height = _LAYER_AREA / widths[-1] + math.exp(-0.5 * widths[-1] ** 2)
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_WIDTHS = _layer_widths()
_HEIGHTS = np.array([math.exp(-0.5 * width**2) for width in _WIDTHS])


@inline
def mix(value: Any) -> Any:
    """Scramble 64 bits one to one, with SplitMix64's finalizer."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def bits(key: Any, position: Any) -> Any:
    """64 random bits for this `key` and `position`. They can serve as a further key."""
    return mix(np.uint64(key) + np.uint64(position + 1) * _GOLDEN_RATIO)


@inline
def _fraction(word: Any) -> Any:
    return np.int64(word >> np.uint64(11)) * 2.0**-53


@inline
def uniform(key: Any, position: Any) -> Any:
    """A float64 for this `key` and `position`, from 0 up to but not including 1."""
    return _fraction(bits(key, position))


@inline
def _normal_tail(key: Any) -> Any:
    position = 0
    while True:
        excess = -math.log(1.0 - uniform(key, position)) / _TAIL_START
        if -2.0 * math.log(1.0 - uniform(key, position + 1)) > excess * excess:
            return _TAIL_START + excess
        position += 2


@inline
def normal(key: Any, position: Any) -> Any:
    """A standard normal float64 for this `key` and `position`. Nearly all cost one hash."""
    word = bits(key, position)
    while True:
        layer = np.int64(word & np.uint64(_LAYERS - 1))
        x = (2.0 * _fraction(word) - 1.0) * _WIDTHS[layer]
        if abs(x) < _WIDTHS[layer + 1]:
            return x
        if layer == 0:
            return math.copysign(_normal_tail(word), x)
        height = _HEIGHTS[layer] + uniform(word, 0) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        if height < math.exp(-0.5 * x * x):
            return x
        word = bits(word, 1)
