"""Tables in bulk: streams of records in the order of their ids, and how streams combine.

Scans, snapshots, restores, imports and exports all move rows in this one form.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Chunk, Ints, Records, joined, select
from emberstore.errors import CorruptionError
from emberstore.format.settings import TableSettings
from emberstore.format.words import MAX_WORD_BYTES as MAX_WORD_BYTES
from emberstore.format.words import WORDS_SCHEMA as WORDS_SCHEMA
from emberstore.format.words import WordBatch, overlay_words

Progress = Callable[[int, int], object]  # called with (done, total)
Layer = Iterable[Sequence[Records]]  # see `overlay_changes`

ID = np.dtype([("id", "<i8")])  # in a stream of records, a bare id stands for a deletion

_CHUNK_BYTES = 2 << 20
_MAX_CHUNK_RECORDS = 1 << 14


class Changes(NamedTuple):
    """Records to set, and other ids to delete."""

    chunk: Chunk
    deleted: Ints


@dataclass(frozen=True)
class TableInfo:
    """What travels with a table besides its records."""

    name: str
    table_id: str
    settings: TableSettings
    rows: int
    waiting: int
    words: int  # imported ones
    updates: int
    token: str
    learned: int = 0  # words

    @property
    def all_words(self) -> int:
        return self.words + self.learned


class TableStream(NamedTuple):
    """A table, or with `whole=False` its changes. Each part is lazy and can be read once."""

    info: TableInfo
    chunks: Iterable[Chunk]
    words: Iterable[pa.RecordBatch]
    deletions: Iterable[Ints] = ()
    whole: bool = True
    learned: Iterable[WordBatch] = ()
    all_learned: bool = True  # if not, `learned` has the changes since the base

    def all_words(self) -> Iterator[pa.RecordBatch]:
        """A whole table's imported and learned words, in the order of their ids."""
        both = overlay_words([map(WordBatch.from_arrow, self.words), self.learned])
        return (batch.to_arrow(WORDS_SCHEMA) for batch in both)


def chunk_records(record_dtype: np.dtype[np.void]) -> int:
    return max(1, min(_CHUNK_BYTES // record_dtype.itemsize, _MAX_CHUNK_RECORDS))


def counted(chunks: Iterable[Chunk], info: TableInfo) -> Iterator[Chunk]:
    """Check the counts, so that damage which the checksums missed is not a shorter table."""
    rows = waiting = 0
    for chunk in chunks:
        rows, waiting = rows + len(chunk.rows), waiting + len(chunk.counters)
        yield chunk
    check_counts(info, rows, waiting)


@contextlib.contextmanager
def about_table(name: str) -> Iterator[None]:
    """Name the table in a refusal, for a call that converts several."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None


def check_counts(info: TableInfo, rows: int, waiting: int) -> None:
    if (rows, waiting) != (info.rows, info.waiting):
        raise CorruptionError(
            f"table {info.name!r} should have {info.rows} rows and {info.waiting} counters, "
            f"but its files hold {rows} and {waiting}"
        )


class Meter:
    """Reports the records that pass, out of all that some tables hold and `others` more."""

    def __init__(
        self, progress: Progress | None, tables: Iterable[TableInfo], others: int = 0
    ) -> None:
        self._progress = progress
        self._done, self._total = 0, others + sum(table.rows + table.waiting for table in tables)

    def watch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield chunk
            self.add(chunk.size)

    def add(self, records: int) -> None:
        self._done += records
        if self._progress:
            self._progress(self._done, self._total)


def overlay(layers: Sequence[Layer], row_dtype: np.dtype[np.void]) -> Iterator[Chunk]:
    """The records that are left by `overlay_changes`."""
    return (changes.chunk for changes in overlay_changes(layers, row_dtype))


def overlay_changes(layers: Sequence[Layer], row_dtype: np.dtype[np.void]) -> Iterator[Changes]:
    """Merge streams of rows, counters and deletions. For each id, the first layer with it wins.

    A layer gives groups of arrays. Each array ascends, and each group comes after the one before.
    """
    sources = [iter(layer) for layer in layers]
    held: list[list[Records]] = [[] for _ in sources]
    while True:
        for position, source in enumerate(sources):
            while not held[position] and (group := next(source, None)) is not None:
                held[position] = [array for array in group if len(array)]
        if not any(held):
            return
        # Up to here, no layer can have more to say.
        limit = min(max(array["id"][-1] for array in group) for group in held if group)
        ready = []
        for position, group in enumerate(held):
            cuts = [(array, array["id"].searchsorted(limit, "right")) for array in group]
            ready += [array[:cut] for array, cut in cuts if cut]
            held[position] = [array[cut:] for array, cut in cuts if cut < len(array)]
        winners = _first_of_each_id(ready)
        rows, counters, deleted = (_of_kind(winners, d) for d in (row_dtype, HEADER, ID))
        yield Changes(Chunk(rows, counters), deleted["id"])


def _first_of_each_id(arrays: list[Records]) -> list[Records]:
    if len(arrays) == 1:
        return arrays
    ids = np.concatenate([array["id"] for array in arrays])
    wins = np.zeros(len(ids), np.bool_)
    wins[np.unique(ids, return_index=True)[1]] = True
    masks = np.split(wins, np.cumsum([len(array) for array in arrays[:-1]]))
    return [a if mask.all() else select(a, mask) for a, mask in zip(arrays, masks, strict=True)]


def _of_kind(arrays: list[Records], dtype: np.dtype[np.void]) -> Records:
    matching = [array for array in arrays if array.itemsize == dtype.itemsize and len(array)]
    if len(matching) <= 1:
        return matching[0] if matching else np.empty(0, dtype)
    records = joined(matching)
    return select(records, records["id"].argsort(kind="stable"))
