"""Initializers. A row's first value depends on the seed, the table's name and the id alone."""

from dataclasses import dataclass
from typing import ClassVar

from emberstore import random
from emberstore._base.record import Floats
from emberstore._rules.base import Rule, number
from emberstore._rules.custom import CustomRule

__all__ = ["Constant", "Custom", "Initializer", "Normal", "TruncatedNormal", "Uniform"]


@dataclass
class Initializer(Rule):
    _kind: ClassVar[str] = "init"


@dataclass
class Normal(Initializer):
    mean: float = number(0.0)
    std: float = number(0.01, at_least=0)

    @staticmethod
    def _apply(vector: Floats, key: int, mean: float, std: float) -> None:
        for j in range(len(vector)):
            vector[j] = mean + std * random.normal(key, j)


@dataclass
class TruncatedNormal(Initializer):
    """Normal, drawn again while more than two `std` from the mean."""

    mean: float = number(0.0)
    std: float = number(0.01, at_least=0)

    @staticmethod
    def _apply(vector: Floats, key: int, mean: float, std: float) -> None:
        draws = filled = 0
        while filled < len(vector):
            x = random.normal(key, draws)
            draws += 1
            if abs(x) <= 2.0:
                vector[filled] = mean + std * x
                filled += 1


@dataclass
class Uniform(Initializer):
    low: float = number(-0.05)
    high: float = number(0.05)

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError(f"Uniform's low ({self.low}) must not be above high ({self.high})")

    @staticmethod
    def _apply(vector: Floats, key: int, low: float, high: float) -> None:
        for j in range(len(vector)):
            vector[j] = low + (high - low) * random.uniform(key, j)


@dataclass
class Constant(Initializer):
    value: float = number(0.0)

    @staticmethod
    def _apply(vector: Floats, value: float) -> None:
        for j in range(len(vector)):
            vector[j] = value


@dataclass
class Custom(CustomRule, Initializer):
    """Your own function, which fills `vector`. The vector starts as zeros.

    It may name the numbers in `params`. `name` is what a store knows the rule by, and by default
    the function's.
    """
