"""Admission rules: which ids get a row. Until then an id reads zeros and costs a counter.

A training lookup counts its whole batch, then asks the rule about each id that has no row.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from emberstore import random
from emberstore._base import checks
from emberstore._rules.base import Rule, number, setting
from emberstore._rules.custom import CustomRule

__all__ = ["Admission", "Custom", "MinCount", "Never", "Probability"]


@dataclass
class Admission(Rule):
    _kind: ClassVar[str] = "admit"


@dataclass
class MinCount(Admission):
    """An id gets a row when its count reaches `n`."""

    n: int = setting(partial(checks.integer, low=1, high=2**53))

    @staticmethod
    def _apply(count: int, n: float) -> bool:
        return count >= n


@dataclass
class Probability(Admission):
    """Each sighting admits with chance `p`, however the sightings are split into batches."""

    p: float = number(at_least=0, at_most=1)

    @staticmethod
    def _apply(key: int, count: int, sightings: int, p: float) -> bool:
        for sighting in range(count - sightings, count):
            if random.uniform(key, sighting) < p:
                return True
        return False


@dataclass
class Never(Admission):
    """Only `assign` makes rows."""

    @staticmethod
    def _apply() -> bool:
        return False


@dataclass
class Custom(CustomRule, Admission):
    """Your own function, which returns whether an id without a row gets one now.

    It may name the numbers in `params`. `name` is what a store knows the rule by, and by default
    the function's.
    """
