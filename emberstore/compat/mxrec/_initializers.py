"""TensorFlow's initializers as rules. v1, v2 and Keras have classes of the same names."""

import math
from typing import Any

import numpy as np

from emberstore import init
from emberstore._base import checks

_LIBRARIES = ("tensorflow", "keras", "tf_keras")
# The standard deviation of a unit normal that is cut at two.
_CUT_STD = 0.87962566103423978


def translate(initializer: Any, rows: int, dim: int) -> tuple[init.Initializer, int]:
    """The rule and the table's seed. Variance scaling takes its fans from `rows` and `dim`."""
    if isinstance(initializer, init.Initializer):
        return initializer, 0
    # A user's subclass may draw in any way, whatever it inherits.
    known = type(initializer).__module__.partition(".")[0] in _LIBRARIES
    rule = _rule(initializer, rows, dim) if known else None
    if rule is None:
        raise TypeError(
            "initializer must be one of TensorFlow's normal, truncated normal, uniform, constant "
            f"or variance-scaling initializers, or an es.init rule, not {checks.show(initializer)}"
        )
    seed = initializer.get_config().get("seed")
    return rule, int(seed) if isinstance(seed, int | np.integer) else 0


def _rule(given: Any, rows: int, dim: int) -> init.Initializer | None:
    match type(given).__name__:
        case "RandomNormal":
            return init.Normal(given.mean, given.stddev)
        case "TruncatedNormal":
            return init.TruncatedNormal(given.mean, given.stddev)
        case "RandomUniform":
            return init.Uniform(given.minval, 1 if given.maxval is None else given.maxval)
        case "Zeros":
            return init.Constant(0)
        case "Ones":
            return init.Constant(1)
        case "Constant":
            if len(values := np.unique(given.value)) != 1:
                raise ValueError(
                    "a constant initializer must hold one number; to set rows, call "
                    "emb_table.table.assign(ids, vectors)"
                )
            return init.Constant(values.item())
    if not any(base.__name__ == "VarianceScaling" for base in type(given).__mro__):
        return None
    fan = {"fan_in": rows, "fan_out": dim, "fan_avg": (rows + dim) / 2}[given.mode]
    std = math.sqrt(given.scale / fan)
    if given.distribution == "uniform":
        return init.Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)
    if given.distribution == "untruncated_normal":
        return init.Normal(0, std)
    return init.TruncatedNormal(0, std / _CUT_STD)
