"""What every format hands to the readers: its columns, and chunks of them as the file has them."""

import gzip
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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
_KEYS = ("auto", "integer", "word", "row")

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Options:
    """The caller's answers to what a file may leave open. docs/vector-files.md explains each."""

    format: str | None = None
    dtype: str | None = None
    keys: str = "auto"
    key_column: str | None = None
    keys_file: str | os.PathLike[str] | None = None
    vector_columns: Sequence[str] = ()
    delimiter: str | None = None
    header: bool | None = None
    quoted: bool = True
    spaced_words: bool = False
    encoding: str | None = None
    skip_lines: int = 0
    id_columns: Sequence[str] | None = None  # only for a trace, in which any cell may be empty

    def __post_init__(self) -> None:
        if self.dtype not in (None, "float32", "float64"):
            raise ValueError(f'dtype must be "float32" or "float64", not {self.dtype!r}')
        if self.keys not in _KEYS:
            raise ValueError(f"keys must be one of {', '.join(_KEYS)}, not {self.keys!r}")
        if self.keys == "row" and (self.key_column, self.keys_file) != (None, None):
            raise ValueError('keys="row" reads no keys; leave out key_column= and keys_file=')
        if self.delimiter is not None and not re.fullmatch("::|[\t !#-~]", self.delimiter):
            raise ValueError(
                f"delimiter must be one ASCII character, a tab or '::', not {self.delimiter!r}"
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"there is no text encoding {self.encoding!r}") from None

    @property
    def is_trace(self) -> bool:
        return self.id_columns is not None


class Column(NamedTuple):
    """A column, as its type or its first rows show it."""

    name: str
    kind: Literal["integer", "float", "text", "list", "other", "empty"]
    width: int = 1  # the numbers in a cell; text may spell none, or several as in "1 2 3"
    fractions: bool = False  # whether those may be other than integers
    float64: bool = False  # whether they are stored as that
    stores_integers: bool = False  # though they may be handed over as digits
    counts_rows: bool = False
    is_index: bool = False  # whether a data frame says so

    @property
    def label(self) -> str:
        return self.name.lstrip("# ").strip().lower()  # numpy.savetxt starts a header with "# "


class Chunk(NamedTuple):
    """Some rows, not yet checked. Numbers may still be text."""

    positions: Positions
    columns: Mapping[str, pa.Array]
    progress: tuple[int, int]


class Frame(NamedTuple):
    columns: Sequence[Column]
    chunks: Callable[[Sequence[Column]], Iterator[Chunk]]  # each call starts from the top
    options: Options  # the caller's, with what the format settles
    notes: Sequence[str] = ()
    metadata: bytes | None = None
    examples: Sequence[str] = ()  # the first row, to show where columns have no names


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
