"""The optimizers written a second time, from their formulas and with none of the store's code.

They round as the store must, in float32 and in the same order, so rows are compared bit for bit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from emberstore import optim
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bools, Floats, Ints

_LR, _EPS, _BETA1, _BETA2, _DECAY, _PENALTY = 0.05, 1e-8, 0.9, 0.999, 0.01, 0.01
FIRST_VALUE = 0.03125  # of a row that expired and came back

OPTIMIZERS: dict[str, optim.Optimizer] = {
    "sgd": optim.SGD(_LR),
    "adagrad": optim.Adagrad(_LR, _EPS),
    "rowwise_adagrad": optim.RowwiseAdagrad(_LR, _EPS),
    "adam": optim.Adam(_LR, (_BETA1, _BETA2), _EPS),
    "adamw": optim.AdamW(_LR, (_BETA1, _BETA2), _EPS, _DECAY),
    "ftrl": optim.Ftrl(_LR, 1.0, _PENALTY, _PENALTY),
}
_SGD, _ADAGRAD, _ROWWISE, _ADAM, _ADAMW, _FTRL = range(len(OPTIMIZERS))
_f32 = np.float32


class Updates(NamedTuple):
    """One entry for each row of each step, with earlier steps first."""

    positions: Ints
    steps: Ints  # from 1
    grads: Floats  # summed over the row's repeats in the batch
    new: Bools  # whether the row had been evicted, and so starts afresh


def replay(optimizer: str, values: Floats, updates: Updates) -> Floats:
    """Update `values`, whose rows are a vector and then state. Return what each lookup saw."""
    before = np.empty_like(updates.grads)
    _replay(list(OPTIMIZERS).index(optimizer), values, updates, before)
    return before


@kernel
def _replay(optimizer: int, values: Floats, updates: Updates, before: Floats) -> None:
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
        else:
            _adam(vector, state, grad, updates.steps[i], _DECAY if optimizer == _ADAMW else 0.0)


@inline
def _adagrad(w: Floats, squares: Floats, g: Floats) -> None:
    for j in range(len(w)):
        squares[j] += g[j] * g[j]
        w[j] -= _f32(_LR) * g[j] / (np.sqrt(squares[j]) + _f32(_EPS))


@inline
def _rowwise_adagrad(w: Floats, squares: Floats, g: Floats) -> None:
    total = 0.0
    for j in range(len(w)):
        total += g[j] * g[j]
    squares[0] += total / len(w)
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
def _ftrl(w: Floats, z: Floats, n: Floats, g: Floats) -> None:
    lr, penalty = _f32(_LR), _f32(_PENALTY)
    for j in range(len(w)):
        grown = n[j] + g[j] * g[j]
        z[j] += g[j] - (np.sqrt(grown) - np.sqrt(n[j])) / lr * w[j]
        n[j] = grown
        pull = np.copysign(penalty, z[j]) - z[j]
        w[j] = pull / ((_f32(1) + np.sqrt(grown)) / lr + penalty) if abs(z[j]) > penalty else 0
