"""Counts and sizes as people type and read them."""

import re
from fractions import Fraction

from emberstore._base.readable import format_bytes as format_bytes

_COUNT = re.compile(r"([0-9][0-9_]{0,30}(?:\.[0-9]{1,12})?)([kKMG]?)")


def to_count(text: str) -> int | str:
    """Parse 250000, 250k or 1.5M. Other text, such as a size, is returned for later checks."""
    if match := _COUNT.fullmatch(text):
        value = Fraction(match[1].replace("_", "")) * 1000 ** " KMG".index(match[2].upper() or " ")
        if value.denominator == 1:
            return int(value)
    return text


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
