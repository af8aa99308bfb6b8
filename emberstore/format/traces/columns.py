"""Which of a trace's columns hold the ids."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from emberstore.format.vectors.errors import Fault, shown
from emberstore.format.vectors.source import Chunk

_NUMBERS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_MAX_LISTED = 12


class Columns(NamedTuple):
    """The chosen columns of an open file."""

    names: Sequence[str]
    chunks: Callable[[], Iterator[Chunk]]  # each call starts from the top
    notes: Sequence[str] = ()


def is_by_number(wanted: str) -> bool:
    return _NUMBERS.fullmatch(wanted) is not None


def choose(names: Sequence[str], wanted: Sequence[str], examples: Sequence[str] = ()) -> list[int]:
    """The places of the columns `wanted`: each a name, a number from 1, or a range such as 2-5."""
    if not wanted and len(names) == 1:
        return [0]
    labels = [shown(label) for label in (examples or names)[:_MAX_LISTED]]
    listed = ", ".join(f"{n} ({label})" for n, label in enumerate(labels, 1))
    listed += f" and so on to {len(names)}" * (len(names) > _MAX_LISTED)
    if not wanted:
        raise Fault(f"say with columns= which hold the ids; the columns are {listed}")
    places: list[int] = []
    for item in wanted:
        if names.count(item) > 1:
            raise Fault(f"several columns are named {shown(item)}; choose by number from {listed}")
        if item in names:
            places.append(names.index(item))
            continue
        match = _NUMBERS.fullmatch(item)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= len(names):
            raise Fault(f"there is no column {shown(item)}; the columns are {listed}")
        places += range(first - 1, last)
    return list(dict.fromkeys(places))
