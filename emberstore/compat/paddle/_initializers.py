"""Paddle's initializers as rules, or as a pretrained matrix."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import paddle

from emberstore import init, random
from emberstore._base import checks
from emberstore._base.record import Floats

_NEGLIGIBLE_TAIL = 8  # standard deviations
_MIN_KEPT = 0.01  # the share of draws between the bounds, below which drawing again takes too long


class Initialization(NamedTuple):
    rule: init.Initializer
    seed: int = 0
    pretrained: Any = None  # rows 0 to n - 1


def translate(initializer: Any, rows: int, dim: int) -> Initialization:
    """Fans come from `rows` and `dim`, as those of a dense parameter of that shape would."""
    default = paddle.nn.initializer.XavierUniform()
    given = initializer or paddle.base.initializer._global_weight_initializer() or default
    if isinstance(given, paddle.nn.initializer.NumpyArrayInitializer):
        matrix = np.asarray(given._value)
        if matrix.ndim != 2 or matrix.shape[1] != dim:
            raise ValueError(
                f"a pretrained matrix must have {dim} columns, not the shape {matrix.shape}"
            )
        return Initialization(_rule(default, rows, dim), pretrained=matrix)
    return Initialization(_rule(given, rows, dim), getattr(given, "_seed", 0))


def _rule(given: Any, rows: int, dim: int) -> init.Initializer:
    # A user's subclass may draw in any way, whatever it inherits.
    known = type(given).__module__.startswith("paddle.")
    match type(given).__name__.removesuffix("Initializer") if known else None:
        case "Constant":
            return init.Constant(given._value)
        case "Normal":
            return init.Normal(given._mean, given._std_dev)
        case "TruncatedNormal":
            return _truncated(given._mean, given._std_dev, given._a, given._b)
        case "Uniform":
            return init.Uniform(given._low, given._high)
        case "Xavier" | "XavierNormal" | "XavierUniform":
            fans = (given._fan_in or rows) + (given._fan_out or dim)
            return _centred(given._gain * math.sqrt(2 / fans), uniform=given._uniform)
        case "MSRA" | "KaimingNormal" | "KaimingUniform":
            fan = given._fan_in or (dim if given._mode == "fan_out" else rows)
            gain = paddle.nn.initializer.calculate_gain(given._nonlinearity, given._negative_slope)
            return _centred(gain / math.sqrt(fan), uniform=given._uniform)
    raise TypeError(
        "the initializer must be Paddle's Constant, Normal, TruncatedNormal, Uniform or Assign, or "
        f"of its Xavier or Kaiming kinds, not {checks.show(given)}"
    )


def _centred(std: float, *, uniform: bool) -> init.Initializer:
    return init.Uniform(-math.sqrt(3) * std, math.sqrt(3) * std) if uniform else init.Normal(0, std)


def _truncated(mean: float, std: float, low: float, high: float) -> init.Initializer:
    """Paddle's bounds are values, not multiples of `std`."""
    if min(mean - low, high - mean) >= _NEGLIGIBLE_TAIL * std:
        return init.Normal(mean, std)
    if math.isclose(mean - low, 2 * std) and math.isclose(high - mean, 2 * std):
        return init.TruncatedNormal(mean, std)
    if not std or NormalDist(mean, std).cdf(high) - NormalDist(mean, std).cdf(low) < _MIN_KEPT:
        raise ValueError(
            f"TruncatedNormal's bounds {low} and {high} must hold at least {_MIN_KEPT:.0%} of a "
            f"normal with mean {mean} and std {std}"
        )
    params = {"mean": mean, "std": std, "low": low, "high": high}
    return init.Custom(_normal_between, name="paddle.truncated_normal", params=params)


def _normal_between(
    vector: Floats, key: int, mean: float, std: float, low: float, high: float
) -> None:
    draws = filled = 0
    while filled < len(vector):
        value = mean + std * random.normal(key, draws)
        draws += 1
        if low <= value <= high:
            vector[filled] = value
            filled += 1
