"""Checks of single arguments. Each error names the argument, its value and what is allowed."""

import math
import numbers
import os
import re
import reprlib
from fractions import Fraction
from pathlib import Path

import numpy as np

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
UINT64_MAX = 2**64 - 1

_NAME = re.compile(r"[0-9A-Za-z_.]{1,128}")
# A Path makes one slash of a URL's two. fsspec joins protocols with "::".
_URL = re.compile(r"(?:[^/]*::)?[A-Za-z][0-9A-Za-z+._-]+:/")
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([KMGT])(I?))?B\s*", re.IGNORECASE)


def show(value: object) -> str:
    """A value as it appears in a message: short, with control characters escaped."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 140
    return shortener.repr(value)


def integer(argument: str, value: object, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    if type(value) is int and low <= value <= high:  # A manifest may have thousands.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be an integer, not {show(value)}")
    if not low <= int(value) <= high:
        raise ValueError(f"{argument} must be from {low} to {high}, not {show(value)}")
    return int(value)


def row_id(argument: str, value: object) -> int:
    """An id, with values from 2**63 up reinterpreted bit for bit."""
    number = integer(argument, value, INT64_MIN, UINT64_MAX)
    return number - 2**64 if number > INT64_MAX else number


def real(
    argument: str,
    value: object,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, not {show(value)}")
    number = float(value)
    if not (above < number < below and at_least <= number <= at_most):
        limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
        allowed = [f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit)]
        raise ValueError(f"{argument} must be {' and '.join(['finite', *allowed])}, not {number}")
    return number


def flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False, not {show(value)}")
    return bool(value)


def name(argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, not {show(value)}")
    if not _NAME.fullmatch(value):
        raise ValueError(
            f"{argument} must be 1 to 128 of the characters 0-9 A-Z a-z _ . but is {show(value)}"
        )
    return str(value)


def path(argument: str, value: object) -> Path:
    """An absolute path, which a later change of directory cannot move."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} must be a string or a path, not {show(value)}")
    if not os.fspath(value):
        raise ValueError(f"{argument} is empty; for the current folder, pass '.'")
    if is_url(text := os.fsdecode(value)):
        raise ValueError(
            f"{argument} must be a local path, and {show(without_secrets(text))} is a URL. To "
            "reach object storage, use store.publish and store.pull, or emberstore follow"
        )
    return Path(value).expanduser().absolute()


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_secrets(text: str) -> str:
    """A URL, or a message with some, without passwords and queries."""
    return re.sub(r"(:/\S*?)\?\S*", r"\1", re.sub(r"(://?[^/:@\s]*):[^/\s]*@", r"\1@", text))


def size_bytes(argument: str, value: object) -> int:
    """The bytes in a size such as "256MiB" or "1.5 GB"."""
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        raise (ValueError if isinstance(value, str) else TypeError)(
            f'{argument} must be a size such as "512MiB", in B, KB, MB, GB, TB, KiB, MiB, GiB '
            f"or TiB, not {show(value)}"
        )
    amount, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(Fraction(amount) * (1024 if binary else 1000) ** power)
