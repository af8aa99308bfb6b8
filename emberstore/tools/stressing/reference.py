"""The optimizers written a second time, from their formulas and with none of the store's code.

They round as the store must, in float32 and in the same order, so rows are compared bit for bit.
"""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from emberstore import optim
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bools, Floats, Ints
from emberstore.random import bits, mix

_LR, _EPS, _BETA1, _BETA2, _DECAY, _PENALTY = 0.05, 1e-8, 0.9, 0.999, 0.01, 0.01
FIRST_VALUE = 0.03125  # of a row that expired and came back
TABLE = "stress"
_ROUNDING_KEY = int.from_bytes(
    hashlib.sha256(f"round/0/{TABLE}".encode()).digest()[:8], "little", signed=True
)

OPTIMIZERS: dict[str, optim.Optimizer] = {
    "sgd": optim.SGD(_LR),
    "adagrad": optim.Adagrad(_LR, _EPS),
    "rowwise_adagrad": optim.RowwiseAdagrad(_LR, _EPS),
    "adam": optim.Adam(_LR, (_BETA1, _BETA2), _EPS),
    "adamw": optim.AdamW(_LR, (_BETA1, _BETA2), _EPS, _DECAY),
    "ftrl": optim.Ftrl(_LR, 1.0, _PENALTY, _PENALTY),
    "momentum": optim.SGD(_LR, momentum=_BETA1),
    "rowwise_adam": optim.RowwiseAdam(_LR, (_BETA1, _BETA2), _EPS),
}
_SGD, _ADAGRAD, _ROWWISE, _ADAM, _ADAMW, _FTRL, _MOMENTUM, _ROWWISE_ADAM = range(len(OPTIMIZERS))
_f32 = np.float32


class Updates(NamedTuple):
    """One entry for each row of each step, with earlier steps first."""

    positions: Ints
    ids: Ints
    steps: Ints  # from 1
    grads: Floats  # summed over the row's repeats in the batch
    new: Bools  # whether the row had been evicted, and so starts afresh


class _Grid(NamedTuple):
    """The values of a type, as a part of float32's."""

    lost_bits: int  # of the 23 in a fraction
    least_exponent: int  # below which the values are evenly spaced


_GRIDS = {"float32": _Grid(0, -126), "float16": _Grid(13, -14), "bfloat16": _Grid(16, -126)}


def nearest(vectors: Floats, dtype: str) -> Any:
    """What `assign` keeps of these values."""
    lost_bits, least_exponent = _GRIDS[dtype]
    exponents = np.maximum(np.frexp(vectors)[1] - 1, least_exponent) - 23 + lost_bits
    return np.ldexp(np.rint(np.ldexp(vectors, -exponents)), exponents)


def replay(optimizer: str, dtypes: tuple[str, str], values: Floats, updates: Updates) -> Floats:
    """Update `values`, whose rows are a vector and then state. Return what each lookup saw."""
    before, grids = np.empty_like(updates.grads), tuple(_GRIDS[dtype] for dtype in dtypes)
    _replay(list(OPTIMIZERS).index(optimizer), grids, values, updates, before)
    return before


@kernel
def _replay(optimizer: int, grids: Any, values: Floats, updates: Updates, before: Floats) -> None:
    dim = before.shape[1]
    for i in range(len(before)):
        row, grad = values[updates.positions[i]], updates.grads[i]
        vector, state = row[:dim], row[dim:]
        if updates.new[i]:
            for j in range(len(row)):
                row[j] = FIRST_VALUE if j < dim else 0.0
        for j in range(dim):
            before[i, j] = vector[j]
        if optimizer == _SGD:
            for j in range(dim):
                vector[j] -= _f32(_LR) * grad[j]
        elif optimizer == _ADAGRAD:
            _adagrad(vector, state, grad)
        elif optimizer == _ROWWISE:
            _rowwise_adagrad(vector, state, grad)
        elif optimizer == _FTRL:
            _ftrl(vector, state[:dim], state[dim:], grad)
        elif optimizer == _MOMENTUM:
            for j in range(dim):
                state[j] = _f32(_BETA1) * state[j] + grad[j]
                vector[j] -= _f32(_LR) * state[j]
        elif optimizer == _ROWWISE_ADAM:
            _rowwise_adam(vector, state, grad, updates.steps[i])
        else:
            _adam(vector, state, grad, updates.steps[i], _DECAY if optimizer == _ADAMW else 0.0)
        key = np.int64(bits(mix(updates.ids[i]), _ROUNDING_KEY ^ updates.steps[i]))
        for j in range(len(row) if grids[1].lost_bits else dim if grids[0].lost_bits else 0):
            row[j] = _rounded(row[j], grids[int(j >= dim)], (key + j * (key >> 32)) % 2**32 / 2**32)


@inline
def _rounded(value: Any, grid: _Grid, draw: float) -> float:
    """One of the two neighbours on the grid: the outer if `draw` is among the highest."""
    ulp = math.ldexp(1.0, max(math.frexp(value)[1] - 1, grid.least_exponent) - 23)
    ulps_apart = 1 << grid.lost_bits
    ulps = int(np.rint(abs(value) / ulp)) + int(draw * ulps_apart)
    return math.copysign(ulps // ulps_apart * ulps_apart * ulp, value)


@inline
def _sum_of_squares(g: Floats) -> float:
    """Eight interleaved sums, and then the values that are left."""
    total, whole = 0.0, len(g) // 8 * 8
    for lane in range(9):
        part = 0.0
        for j in range(lane, whole, 8) if lane < 8 else range(whole, len(g), 1):
            part += g[j] * g[j]
        total += part
    return total


@inline
def _adagrad(w: Floats, squares: Floats, g: Floats) -> None:
    for j in range(len(w)):
        squares[j] += g[j] * g[j]
        w[j] -= _f32(_LR) * g[j] / (np.sqrt(squares[j]) + _f32(_EPS))


@inline
def _rowwise_adagrad(w: Floats, squares: Floats, g: Floats) -> None:
    squares[0] += _sum_of_squares(g) / len(w)
    rate = _f32(_LR) / (np.sqrt(squares[0]) + _f32(_EPS))
    for j in range(len(w)):
        w[j] -= rate * g[j]


@inline
def _adam(w: Floats, moments: Floats, g: Floats, step: Any, decay: float) -> None:
    first, second = moments[: len(w)], moments[len(w) :]
    rate = _f32(_LR / (1 - math.pow(_BETA1, float(step))))
    unbias = _f32(1 / math.sqrt(1 - math.pow(_BETA2, float(step))))
    for j in range(len(w)):
        first[j] += _f32(1 - _BETA1) * (g[j] - first[j])
        second[j] = _f32(_BETA2) * second[j] + _f32(1 - _BETA2) * g[j] * g[j]
        move = rate * first[j] / (np.sqrt(second[j]) * unbias + _f32(_EPS))
        w[j] = _f32(1 - _LR * decay) * w[j] - move


@inline
def _rowwise_adam(w: Floats, moments: Floats, g: Floats, step: Any) -> None:
    dim = len(w)
    moments[dim] = _f32(_BETA2) * moments[dim] + _f32(1 - _BETA2) * _sum_of_squares(g) / dim
    unbias = _f32(1 / math.sqrt(1 - math.pow(_BETA2, float(step))))
    rate = _f32(_LR / (1 - math.pow(_BETA1, float(step))))
    rate /= np.sqrt(moments[dim]) * unbias + _f32(_EPS)
    for j in range(dim):
        moments[j] += _f32(1 - _BETA1) * (g[j] - moments[j])
        w[j] -= rate * moments[j]


@inline
def _ftrl(w: Floats, z: Floats, n: Floats, g: Floats) -> None:
    lr, penalty = _f32(_LR), _f32(_PENALTY)
    for j in range(len(w)):
        grown = n[j] + g[j] * g[j]
        z[j] += g[j] - (np.sqrt(grown) - np.sqrt(n[j])) / lr * w[j]
        n[j] = grown
        pull = np.copysign(penalty, z[j]) - z[j]
        w[j] = pull / ((_f32(1) + np.sqrt(grown)) / lr + penalty) if abs(z[j]) > penalty else 0
