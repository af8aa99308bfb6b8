"""Paddle's entries, which are admission rules."""

from dataclasses import dataclass

import paddle

from emberstore._base import checks
from emberstore.admit import Admission, MinCount, Probability


@dataclass(frozen=True)
class CountFilterEntry:
    """An id gets a row at its `count_filter`-th sighting. With 0, as with 1, that is the first."""

    count_filter: int

    def __post_init__(self) -> None:
        checks.integer("count_filter", self.count_filter, 0, 2**53)


@dataclass(frozen=True)
class ProbabilityEntry:
    """Each sighting gives an id a row with this chance."""

    probability: float

    def __post_init__(self) -> None:
        checks.real("probability", self.probability, above=0, at_most=1)


def admission_of(entry: object) -> Admission | None:
    if isinstance(entry, paddle.distributed.CountFilterEntry):
        entry = CountFilterEntry(entry._count_filter)
    elif isinstance(entry, paddle.distributed.ProbabilityEntry):
        entry = ProbabilityEntry(entry._probability)
    if isinstance(entry, CountFilterEntry):
        return MinCount(max(entry.count_filter, 1))
    if isinstance(entry, ProbabilityEntry):
        return Probability(entry.probability)
    if entry is not None:
        raise TypeError(
            "entry must be a CountFilterEntry, a ProbabilityEntry or None, not "
            f"{checks.show(entry)}"
        )
    return None
