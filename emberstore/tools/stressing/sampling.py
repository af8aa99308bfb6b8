"""Zipf draws and shuffles over any number of rows, without a table of them."""

import math
from typing import Any

import numpy as np

from emberstore._base.jit import inline, kernel
from emberstore._base.record import Ints
from emberstore.random import bits, uniform


def zipf_ranks(key: np.uint64, size: int, exponent: float, count: int) -> Ints:
    """Ranks below `size`, where rank r has a chance in proportion to (r + 1) ** -exponent."""
    ranks = np.empty(count, np.int64)
    _zipf(key, size, exponent, ranks)
    return ranks


def shuffled(key: np.uint64, size: int, positions: Ints, rounds: Ints | None = None) -> Ints:
    """What a shuffle of `range(size)` has at these positions. Each round is another shuffle."""
    values = np.empty_like(positions)
    rounds = np.zeros_like(positions) if rounds is None else rounds
    _shuffle(key, size, max(2, (size - 1).bit_length()), positions, rounds, values)
    return values


@kernel
def _shuffle(key: Any, size: int, width: int, positions: Ints, rounds: Ints, values: Ints) -> None:
    mask, half = np.uint64((1 << width) - 1), np.uint64(width // 2)
    for i in range(len(values)):
        x, round_key = np.uint64(positions[i]), bits(key, rounds[i])
        while True:  # each line is one to one on `width` bits; repeat until back in range
            for stage in range(4):
                salt = bits(round_key, stage)
                x = (x * (salt | np.uint64(1)) + (salt >> np.uint64(24))) & mask
                x ^= x >> half
            if x < np.uint64(size):
                break
        values[i] = x


@kernel
def _zipf(key: Any, size: int, exponent: float, ranks: Ints) -> None:
    """Hörmann and Derflinger's rejection-inversion, which is exact and seldom rejects."""
    power = 1.0 - exponent
    low, high = _area(1.5, power) - 1.0, _area(size + 0.5, power)
    surely = 2.0 - _area_inverse(_area(2.5, power) - 2.0**-exponent, power)
    draws = filled = 0
    while filled < len(ranks):
        area = high + uniform(key, draws) * (low - high)
        draws += 1
        x = _area_inverse(area, power)
        k = max(1.0, np.floor(min(x + 0.5, float(size))))
        if k - x <= surely or area >= _area(k + 0.5, power) - k**-exponent:
            ranks[filled] = int(k) - 1
            filled += 1


@inline
def _area(x: float, power: float) -> float:
    """The integral of t ** (power - 1) from 1 to x."""
    return math.expm1(power * math.log(x)) / power if power else math.log(x)


@inline
def _area_inverse(area: float, power: float) -> float:
    return math.exp(math.log1p(max(area * power, -1.0)) / power if power else area)
