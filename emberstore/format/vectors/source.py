"""What every format hands to the reader: a layout, and chunks of columns as the file has them."""

import gzip
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .errors import Fault

MAX_DIM = 8192
MAX_STATE_VALUES = 8 * MAX_DIM  # per row, over all state columns
CHUNK_BYTES = 1 << 22
COUNTERS = ("count", "last_seen")
METADATA_KEY = b"emberstore"

Keys = Literal["auto", "integer", "word", "row"]
Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Options:
    """The caller's answers to what a file may leave open. See `read_vectors`."""

    keys: Keys = "auto"
    key_column: str | None = None
    vector_columns: Sequence[str] = ()
    delimiter: str | None = None
    header: bool | None = None
    quoted: bool = True
    spaced_words: bool = False
    encoding: str | None = None
    skip_lines: int = 0


class Values(NamedTuple):
    """Where a vector or a piece of optimizer state is: in one list column, or a column a value."""

    columns: Sequence[str]
    width: int


@dataclass(frozen=True)
class Layout:
    """The part that each of a file's columns plays. With neither key, rows are numbered."""

    vector: Values
    id: str | None = None  # if it is text, the reader may yet find that it holds words
    word: str | None = None
    counters: Mapping[str, str] = field(default_factory=dict)
    state: Mapping[str, Values] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_dim(self.vector.width)
        widths = [values.width for values in self.state.values()]
        if 0 in widths or sum(widths) > MAX_STATE_VALUES:
            raise Fault(
                f"state columns must hold 1 to {MAX_STATE_VALUES} values a row; "
                "leave them out by naming the vector in vector_columns="
            )

    @property
    def values(self) -> dict[str, Values]:
        return {"vector": self.vector, **self.state}

    @property
    def columns(self) -> list[str]:
        """Every column that is read."""
        keys = [name for name in (self.id, self.word) if name is not None]
        values = [name for part in self.values.values() for name in part.columns]
        return [*keys, *self.counters.values(), *values]


class Chunk(NamedTuple):
    """Some rows, not yet checked. Numbers may still be text."""

    positions: Positions
    columns: Mapping[str, pa.Array]
    progress: tuple[int, int]


class Source(NamedTuple):
    layout: Layout
    chunks: Callable[[], Iterator[Chunk]]  # each call opens the file and starts from the top
    holds_float64: bool = False
    metadata: bytes | None = None
    notes: Sequence[str] = ()


def check_dim(dim: int, position: int | None = None) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise Fault(
            f"a vector has {dim} values, not 1 to {MAX_DIM}; save one vector to a row", position
        )


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // row_bytes)


def positions_after(done: int, count: int) -> Positions:
    return np.arange(done + 1, done + count + 1, dtype=np.int64)


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[BufferedIOBase, Callable[[], tuple[int, int]]]]:
    """The file's bytes, unzipped if need be, and a function that says how far they are read."""
    size = path.stat().st_size
    with path.open("rb") as file, gzip.open(file) if is_gzipped(path) else file as stream:
        yield stream, lambda: (file.tell(), size)
