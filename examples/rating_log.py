"""Ratings, read from a file or generated. They are held in memory, to be put in time order."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from log_files import LogError, in_chunks, numbered_lines, wrong_cell, wrong_line

import emberstore as es

DAY_SECS = 86_400
HELD_OUT_SHARE = 0.1
SEPARATORS = ["::", "\t", ";", ","]
HEADINGS = ["user", "item|movie", "rating", "time"]  # patterns, in the default order of columns
NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")

Rating = tuple[str, str, float, float]


@dataclass(frozen=True)
class Ratings:
    users: np.ndarray
    items: np.ndarray
    stars: np.ndarray
    times: np.ndarray

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, part: slice | np.ndarray) -> Self:
        return type(self)(self.users[part], self.items[part], self.stars[part], self.times[part])

    def batches(self, size: int) -> Iterator[Self]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def split_by_time(self) -> tuple[Self, Self]:
        """The ratings to train on, oldest first, and the latest ones, which are held out."""
        held_out_size = int(HELD_OUT_SHARE * len(self))
        if held_out_size == 0:
            raise LogError(f"the log has {len(self)} ratings, too few to hold some out")
        ordered = self[np.lexsort((self.items, self.users, self.times))]
        return ordered[:-held_out_size], ordered[-held_out_size:]


def read(path: Path) -> Ratings:
    chunks = [_columns(chunk) for chunk in in_chunks(_checked_ratings(path), 65_536)]
    if not chunks:
        raise LogError(f"{path}: there are no ratings in it")
    return Ratings(*map(np.concatenate, zip(*chunks, strict=True)))


def _columns(ratings: list[Rating]) -> tuple[np.ndarray, ...]:
    users, items, stars, times = zip(*ratings, strict=True)
    return es.hash_ids(users), es.hash_ids(items), np.array(stars, np.float32), np.array(times)


def _checked_ratings(path: Path) -> Iterator[Rating]:
    separator, order, width = "", [0, 1, 2, 3], 4
    for position, (number, line) in enumerate(numbered_lines(path)):
        try:
            separator = separator or next((mark for mark in SEPARATORS if mark in line), "::")
            cells = _split(line, separator)
            if position == 0 and not any(map(NUMBER.fullmatch, cells)):
                order, width = _column_order(cells), len(cells)
            elif len(cells) != width:
                raise ValueError(
                    f"expected {width} cells separated by {separator!r}, not {len(cells)}"
                )
            else:
                yield _rating(*(cells[column] for column in order))
        except (ValueError, csv.Error) as error:
            raise wrong_line(path, number, error) from None


def _split(line: str, separator: str) -> list[str]:
    if separator != "::" and '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _column_order(header: list[str]) -> list[int]:
    matches = [
        [column for column, name in enumerate(header) if re.search(heading, name, re.IGNORECASE)]
        for heading in HEADINGS
    ]
    order = [columns[0] for columns in matches if len(columns) == 1]
    if len(set(order)) != len(HEADINGS):
        raise ValueError(
            "expected user::item::rating::unix_time, or a header that names each of "
            "user, item (or movie), rating and time once"
        )
    return order


def _rating(user: str, item: str, stars: str, time: str) -> Rating:
    if not user or not item:
        raise ValueError(f"the {'item' if user else 'user'} is empty")
    # The ranges catch swapped columns, and milliseconds, which would expire every row at once.
    if not NUMBER.fullmatch(stars) or abs(float(stars)) > 100:
        raise wrong_cell("the rating", "a number from -100 to 100", stars)
    if not NUMBER.fullmatch(time) or not 0 <= float(time) < 2**32:
        raise wrong_cell("the time", "in seconds since 1970", time)
    # Pandas may write the id 7 as 7.0.
    return user.removesuffix(".0"), item.removesuffix(".0"), float(stars), float(time)


def generate(count: int, seed: int = 0) -> Ratings:
    """A year of ratings from hidden biases and tastes. Users come and go; items stay."""
    rng = np.random.default_rng(seed)
    user_count, item_count = count // 40 + 1, count // 100 + 1
    users = rng.integers(user_count, size=count)
    items = (item_count * rng.random(count) ** 3).astype(np.int64)  # a few are popular
    days = (rng.uniform(0, 365, user_count)[users] + rng.exponential(30, count)) % 365
    user_rows = rng.normal(0, 0.5, (user_count, 4))[users]
    item_rows = rng.normal(0, 0.5, (item_count, 4))[items]
    tastes = (user_rows[:, 1:] * item_rows[:, 1:]).sum(axis=1)
    stars = 3.3 + user_rows[:, 0] + item_rows[:, 0] + tastes + rng.normal(0, 0.5, count)
    times = 1_700_000_000 + np.floor(days * DAY_SECS)
    return Ratings(users, items, stars.round().clip(1, 5).astype(np.float32), times)
