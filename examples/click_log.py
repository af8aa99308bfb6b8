"""Click logs, read from a Criteo-format file or generated, as a stream of ids."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from log_files import LogError, in_chunks, numbered_lines, wrong_cell, wrong_line

import emberstore as es

INTEGERS = [f"I{n}" for n in range(1, 14)]
CATEGORIES = [f"C{n}" for n in range(1, 27)]
FEATURES = INTEGERS + CATEGORIES

CHUNK_SIZE = 8192
HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 100_000  # these stay in memory
EMPTY_BUCKET = 99  # no integer has so many binary digits
SKETCH_SIZE = 16_384  # counts distinct ids to within about 1%

# Each column's name, pattern and description. Pandas writes 3 as 3.0 in a column with gaps.
COLUMNS = [
    ("label", r"[01](?:\.0)?", "0 or 1"),
    *((name, r"(?:-?[0-9]{1,18}(?:\.0)?)?", "an integer or empty") for name in INTEGERS),
    *((name, r"[0-9a-fA-F]*", "hexadecimal or empty") for name in CATEGORIES),
]
GOOD_LINE = re.compile("\t".join(pattern for _, pattern, _ in COLUMNS))


@dataclass(frozen=True)
class Impressions:
    ids: np.ndarray  # one for each feature of each impression
    numbers: np.ndarray  # the integer features again, on a log scale, for dense layers
    clicked: np.ndarray
    true_logits: np.ndarray  # NaN unless the log is generated

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(*(column[part] for column in vars(self).values()))

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def batches(self, size: int) -> Iterator[Self]:
        return (self[start : start + size] for start in range(0, len(self), size))


class ClickLog:
    """A log whose end is held out. A first pass checks and measures it in bounded memory."""

    def __init__(self, chunks: Callable[[], Iterator[Impressions]]) -> None:
        self._chunks = chunks
        size, tail = 0, deque(maxlen=MAX_HELD_OUT // CHUNK_SIZE + 2)
        ids = DistinctIds()
        for chunk in chunks():
            size += len(chunk)
            tail.append(chunk)
            if len(tail) == tail.maxlen:  # so its first chunk cannot be held out
                ids.add(tail[0].ids)
        held_out_size = min(int(HELD_OUT_SHARE * size), MAX_HELD_OUT)
        if held_out_size == 0:
            raise LogError(f"the log has {size} impressions, too few to hold some out")
        end = Impressions.join(tail)
        ids.add(end.ids[:-held_out_size])
        self.held_out = end[-held_out_size:]
        self.training_size = size - held_out_size
        self.training_ids = ids.count()

    def training_batches(self, size: int) -> Iterator[Impressions]:
        remaining = self.training_size
        for chunk in self._chunks():
            yield from chunk[:remaining].batches(size)
            remaining -= len(chunk)
            if remaining <= 0:
                return


class DistinctIds:
    """Hashed ids are spread evenly, so the range that the smallest few span gives their number."""

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)

    def add(self, ids: np.ndarray) -> None:
        hashes = ids.view(np.uint64).ravel()
        if len(self._smallest) == SKETCH_SIZE:
            hashes = hashes[hashes < self._smallest[-1]]
        self._smallest = np.union1d(self._smallest, hashes)[:SKETCH_SIZE]

    def count(self) -> int:
        if len(self._smallest) < SKETCH_SIZE:
            return len(self._smallest)
        return (SKETCH_SIZE - 1) * 2**64 // int(self._smallest[-1])


def read(path: Path) -> ClickLog:
    if path.exists() and not path.is_file():
        raise LogError(f"{path}: the log is read twice, so it must be a regular file")
    return ClickLog(lambda: map(_parse, in_chunks(_checked_lines(path), CHUNK_SIZE)))


def _checked_lines(path: Path) -> Iterator[str]:
    has_id = False  # Kaggle's CSV numbers its impressions, in a first column named Id.
    for position, (number, line) in enumerate(numbered_lines(path)):
        if not has_id and GOOD_LINE.fullmatch(line):
            yield line
            continue
        cells = [cell.strip(' "') for cell in line.split("\t" if "\t" in line else ",")]
        has_id = has_id or (position == 0 and cells[0].lower() == "id")
        if has_id and position == 0 and "label" not in map(str.lower, cells):
            raise wrong_line(path, number, "there is no Label column, as in Kaggle's test.csv")
        cells = cells[has_id:]
        if GOOD_LINE.fullmatch(tidied := "\t".join(cells)):
            yield tidied
        elif position > 0 or not _is_header(cells):
            raise wrong_line(path, number, _fault(cells))


def _is_header(cells: list[str]) -> bool:
    return len(cells) == len(COLUMNS) and all(re.match(r"[A-Za-z_]", cell) for cell in cells)


def _fault(cells: list[str]) -> ValueError:
    if len(cells) != len(COLUMNS):
        return ValueError(
            f"expected 40 tab-separated cells (label, 13 integers, 26 categories), not {len(cells)}"
        )
    return next(
        wrong_cell(name, expected, cell)
        for (name, pattern, expected), cell in zip(COLUMNS, cells, strict=True)
        if not re.fullmatch(pattern, cell)
    )


def _parse(lines: list[str]) -> Impressions:
    cells = pc.split_pattern(pc.ascii_lower(pa.array(lines)), "\t")
    labels, *columns = (pc.list_element(cells, n) for n in range(len(COLUMNS)))
    integers = [_integers(column) for column in columns[: len(INTEGERS)]]
    values = [*map(_buckets, integers), *columns[len(INTEGERS) :]]
    clicked = labels.cast(pa.float64()).to_numpy() == 1
    return Impressions(_ids(values), _log_scale(integers), clicked, np.full(len(lines), np.nan))


def _ids(values: list) -> np.ndarray:
    """All features share one table, so each salts its values. An empty cell is a value too."""
    ids = [es.hash_ids(value, salt=name) for name, value in zip(FEATURES, values, strict=True)]
    return np.stack(ids, axis=1)


def _integers(column: pa.Array) -> np.ndarray:
    return pc.if_else(pc.equal(column, ""), "nan", column).cast(pa.float64()).to_numpy()


def _log_scale(integers: list[np.ndarray]) -> np.ndarray:
    values = np.nan_to_num(np.stack(integers, axis=1))
    return (np.sign(values) * np.log1p(np.abs(values))).astype(np.float32)


def _buckets(values: np.ndarray) -> np.ndarray:
    """Integers by sign and number of binary digits, so that close counts share a row."""
    return np.nan_to_num(np.sign(values) * np.frexp(values)[1], nan=EMPTY_BUCKET).astype(np.int64)


def generate(impressions: int, seed: int = 0) -> ClickLog:
    return ClickLog(lambda: _generated_chunks(impressions, seed))


def _generated_chunks(impressions: int, seed: int) -> Iterator[Impressions]:
    """Clicks from a hidden model: a weight for each value, and interactions of six features."""
    rng = np.random.default_rng(seed)
    sizes = [20] * len(INTEGERS) + np.geomspace(10, 1e6, len(CATEGORIES)).astype(int).tolist()
    weights = [0.15 * rng.standard_normal(size, np.float32) for size in sizes]
    factors = {feature: rng.normal(0, 0.45, (sizes[feature], 3)) for feature in range(16, 22)}
    for start in range(0, impressions, CHUNK_SIZE):
        count = min(CHUNK_SIZE, impressions - start)
        # As in real logs, the nth most common value is about n times rarer than the first.
        values = [(size ** rng.random(count)).astype(np.int64) for size in sizes]
        linear = sum(weight[value] for weight, value in zip(weights, values, strict=True))
        vectors = np.stack([factor[values[feature]] for feature, factor in factors.items()])
        pairwise = (vectors.sum(axis=0) ** 2 - (vectors**2).sum(axis=0)).sum(axis=1) / 2
        logits = linear + pairwise - 1.5
        numbers = _log_scale(values[: len(INTEGERS)])
        yield Impressions(_ids(values), numbers, rng.logistic(size=count) < logits, logits)
