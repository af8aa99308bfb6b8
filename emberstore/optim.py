"""Optimizers, applied only to the rows in a batch. State lives and travels with its row.

In the formulas w is the row's vector and g the sum of its gradients in the batch. Where PyTorch
has the optimizer, the formula and the names are PyTorch's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from emberstore._base import checks
from emberstore._base.intrinsics import sum_of_squares
from emberstore._base.record import Floats
from emberstore._rules.base import Rule, number, setting
from emberstore._rules.custom import CustomRule, named

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Custom",
    "Ftrl",
    "Optimizer",
    "RowwiseAdagrad",
    "RowwiseAdam",
]


@dataclass
class Optimizer(Rule):
    """The base of the optimizers. Their `_parameters` reach `_apply` in the vector's type.

    Each has a learning rate, `lr`, which may be set between steps.
    """

    _kind: ClassVar[str] = "optim"

    lr: float = number(1e-3, at_least=0)

    def _state_lengths(self, dim: int) -> dict[str, int]:
        """The arrays kept with each row: their names and lengths."""
        return {}

    def _initial_values(self) -> dict[str, float]:
        """What fills a new row's state arrays, where it is not zero."""
        return {}


@dataclass
class SGD(Optimizer):
    """g += weight_decay * w;  w -= lr * g

    With momentum: momentum_buffer = momentum * momentum_buffer + g;  w -= lr * momentum_buffer
    """

    _: KW_ONLY
    weight_decay: float = number(0.0, at_least=0)
    momentum: float = number(0.0, at_least=0)

    def __setattr__(self, name: str, value: Any) -> None:
        changes = name == "momentum" and name in vars(self)
        if changes and bool(checks.real("SGD's momentum", value, at_least=0)) != bool(
            self.momentum
        ):
            raise AttributeError(
                "only SGD with momentum keeps a buffer in each row, so momentum cannot be turned "
                "on or off in place; give the table a new SGD"
            )
        super().__setattr__(name, value)

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"momentum_buffer": dim} if self.momentum else {}

    def _function(self) -> Callable[..., Any]:
        return self._apply_momentum if self.momentum else self._apply

    def _version(self) -> int:
        return 2 if self.momentum else 1

    def _to_data(self) -> dict[str, Any]:
        data = super()._to_data()
        if not self.momentum:  # a reader of version 1 refuses a setting that it does not know
            del data["momentum"]
        return data

    @staticmethod
    def _apply(vector: Floats, grad: Floats, lr: float, weight_decay: float) -> None:
        for j in range(len(vector)):
            vector[j] -= lr * (grad[j] + weight_decay * vector[j])

    @staticmethod
    def _apply_momentum(
        vector: Floats,
        grad: Floats,
        momentum_buffer: Floats,
        lr: float,
        weight_decay: float,
        momentum: float,
    ) -> None:
        for j in range(len(vector)):
            g = grad[j] + weight_decay * vector[j]
            momentum_buffer[j] = momentum * momentum_buffer[j] + g
            vector[j] -= lr * momentum_buffer[j]


@dataclass
class _Accumulating(Optimizer):
    lr: float = number(1e-2, at_least=0)
    eps: float = number(1e-10, at_least=0)
    _: KW_ONLY
    lr_decay: float = number(0.0, at_least=0)
    weight_decay: float = number(0.0, at_least=0)
    initial_accumulator_value: float = number(0.0, at_least=0, below=1e38)

    def _initial_values(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _parameters(self, step: int) -> dict[str, float]:
        lr = self.lr / (1 + (step - 1) * self.lr_decay)
        return {"lr": lr, "eps": self.eps, "weight_decay": self.weight_decay}


@dataclass
class Adagrad(_Accumulating):
    """g += weight_decay * w;  sum += g**2;  w -= lr * g / (sqrt(sum) + eps)

    `sum` starts at `initial_accumulator_value`. The table's update number t takes the rate
    lr / (1 + (t - 1) * lr_decay).
    """

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"sum": dim}

    @staticmethod
    def _apply(
        vector: Floats, grad: Floats, sum: Floats, lr: float, eps: float, weight_decay: float
    ) -> None:
        for j in range(len(vector)):
            g = grad[j] + weight_decay * vector[j]
            sum[j] += g * g
            vector[j] -= lr * g / (np.sqrt(sum[j]) + eps)


@dataclass
class RowwiseAdagrad(_Accumulating):
    """As `Adagrad`, with one accumulator for the whole row: sum += mean(g**2)"""

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"sum": 1}

    @staticmethod
    def _apply(
        vector: Floats, grad: Floats, sum: Floats, lr: float, eps: float, weight_decay: float
    ) -> None:
        for j in range(len(vector)):
            grad[j] += weight_decay * vector[j]
        sum[0] += sum_of_squares(grad) / len(vector)
        rate = lr / (np.sqrt(sum[0]) + eps)
        for j in range(len(vector)):
            vector[j] -= rate * grad[j]


def _betas(argument: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{argument} must be a pair of numbers, not {checks.show(value)}")
    return tuple(checks.real(argument, beta, at_least=0, below=1) for beta in value)


@dataclass
class Adam(Optimizer):
    """Adam, whose step number t is the table's count of updates. `betas` is (beta1, beta2).

    g += weight_decay * w
    exp_avg += (1 - beta1) * (g - exp_avg);  exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g**2
    w -= lr / (1 - beta1**t) * exp_avg / (sqrt(exp_avg_sq / (1 - beta2**t)) + eps)
    """

    betas: tuple[float, float] = setting(_betas, (0.9, 0.999))
    eps: float = number(1e-8, at_least=0)
    weight_decay: float = number(0.0, at_least=0)

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"exp_avg": dim, "exp_avg_sq": dim}

    def _parameters(self, step: int) -> dict[str, float]:
        beta1, beta2 = self.betas
        return {
            "l2": self.weight_decay,
            "shrink": 1.0,
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "rate": self.lr / (1 - beta1**step),
            "unbias": 1 / math.sqrt(1 - beta2**step),
            "eps": self.eps,
        }

    @staticmethod
    def _apply(
        vector: Floats,
        grad: Floats,
        exp_avg: Floats,
        exp_avg_sq: Floats,
        l2: float,
        shrink: float,
        gain1: float,
        beta2: float,
        gain2: float,
        rate: float,
        unbias: float,
        eps: float,
    ) -> None:
        for j in range(len(vector)):
            g = grad[j] + l2 * vector[j]
            exp_avg[j] += gain1 * (g - exp_avg[j])
            exp_avg_sq[j] = beta2 * exp_avg_sq[j] + gain2 * g * g
            move = rate * exp_avg[j] / (np.sqrt(exp_avg_sq[j]) * unbias + eps)
            vector[j] = shrink * vector[j] - move


@dataclass
class AdamW(Adam):
    """As `Adam`, with the decay kept out of the gradient: w *= 1 - lr * weight_decay first."""

    weight_decay: float = number(1e-2, at_least=0)

    def _parameters(self, step: int) -> dict[str, float]:
        return super()._parameters(step) | {"l2": 0.0, "shrink": 1 - self.lr * self.weight_decay}


@dataclass
class RowwiseAdam(Adam):
    """As `Adam`, with one second moment for the whole row, which follows mean(g**2)."""

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"exp_avg": dim, "exp_avg_sq": 1}

    def _version(self) -> int:
        return 2

    @staticmethod
    def _apply(
        vector: Floats,
        grad: Floats,
        exp_avg: Floats,
        exp_avg_sq: Floats,
        l2: float,
        shrink: float,
        gain1: float,
        beta2: float,
        gain2: float,
        rate: float,
        unbias: float,
        eps: float,
    ) -> None:
        for j in range(len(vector)):
            grad[j] += l2 * vector[j]
        exp_avg_sq[0] = beta2 * exp_avg_sq[0] + gain2 * sum_of_squares(grad) / len(vector)
        row_rate = rate / (np.sqrt(exp_avg_sq[0]) * unbias + eps)
        for j in range(len(vector)):
            exp_avg[j] += gain1 * (grad[j] - exp_avg[j])
            vector[j] = shrink * vector[j] - row_rate * exp_avg[j]


@dataclass
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), with `lr` as the paper's alpha.

    z += g - (sqrt(n + g**2) - sqrt(n)) / lr * w;  n += g**2
    w = 0 if |z| <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    With `lr` at 0, where a warm-up may start, a step changes neither the row nor its state.
    """

    lr: float = number(0.1, at_least=0)
    beta: float = number(1.0, at_least=0)
    l1: float = number(0.0, at_least=0)
    l2: float = number(0.0, at_least=0)

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {"z": dim, "n": dim}

    def _version(self) -> int:
        return 1 if self.lr else 2

    @staticmethod
    def _apply(
        vector: Floats,
        grad: Floats,
        z: Floats,
        n: Floats,
        lr: float,
        beta: float,
        l1: float,
        l2: float,
    ) -> None:
        if lr == 0:
            return
        for j in range(len(vector)):
            old_root = np.sqrt(n[j])
            n[j] += grad[j] * grad[j]
            root = np.sqrt(n[j])
            z[j] += grad[j] - (root - old_root) / lr * vector[j]
            if abs(z[j]) <= l1:
                vector[j] = 0
            else:
                vector[j] = (np.copysign(l1, z[j]) - z[j]) / ((beta + root) / lr + l2)


def _length(argument: str, value: object) -> int | str:
    return (
        "dim"
        if isinstance(value, str) and value == "dim"
        else checks.integer(f'{argument}, unless "dim",', value, 1)
    )


@dataclass
class Custom(CustomRule, Optimizer):
    """Your own function, which steps `vector` by `grad`.

    `state` names the arrays kept with each row, each with its length or "dim". They start as
    zeros, or as `initial_state` says. The function may name `lr`, and the numbers in `params`.
    `name` is what a store knows the rule by, and by default the function's.
    """

    _: KW_ONLY
    lr: float = number(1e-3, at_least=0)
    state: Mapping[str, int | str] = field(default_factory=dict, metadata={"check": named(_length)})
    initial_state: Mapping[str, float] = field(
        default_factory=dict,
        metadata={"check": named(partial(checks.real, above=-1e38, below=1e38))},
    )

    def __post_init__(self) -> None:
        if unknown := self.initial_state.keys() - self.state.keys():
            raise ValueError(f"initial_state must name arrays of state, not {min(unknown)!r}")
        super().__post_init__()

    def _own_arguments(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(self.state), ("lr", *self.params)

    def _state_lengths(self, dim: int) -> dict[str, int]:
        return {
            name: dim if length == "dim" else int(length) for name, length in self.state.items()
        }

    def _initial_values(self) -> dict[str, float]:
        return dict(self.initial_state)

    def _parameters(self, step: int) -> dict[str, float]:
        return {"lr": self.lr, **self.params}
