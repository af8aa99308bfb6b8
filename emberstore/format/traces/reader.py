"""A trace file as batches of ids."""

import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.format.streams import Progress
from emberstore.format.vectors.errors import Fault, decoding, naming
from emberstore.format.vectors.formats import SIGNATURES
from emberstore.format.vectors.lines import wide_encoding
from emberstore.format.vectors.source import Chunk, Options, is_gzipped, open_bytes

from .binary import open_arrow, open_npy
from .cells import to_ids
from .columns import Columns
from .text import open_text

_KEYS = ("auto", "integer", "word")
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19]")


@dataclass(frozen=True)
class TraceOptions:
    """See `emberstore.tools.plan`."""

    columns: tuple[str, ...]
    batch: int
    shared_ids: bool
    keys: str
    delimiter: str | None
    header: bool | None
    quoted: bool
    skip_lines: int

    def __post_init__(self) -> None:
        checks.integer("batch", self.batch, 1, 2**31 - 1)
        checks.integer("skip_lines", self.skip_lines, 0)
        checks.flag("shared_ids", self.shared_ids)
        checks.flag("quoted", self.quoted)
        if self.header is not None:
            checks.flag("header", self.header)
        if self.keys not in _KEYS:
            raise ValueError(f"keys must be one of {', '.join(_KEYS)}, not {self.keys!r}")
        if self.delimiter is not None and not re.fullmatch("::|[\t !#-~]", self.delimiter):
            raise ValueError(
                f"delimiter must be one ASCII character, a tab or '::', not {self.delimiter!r}"
            )


class TraceReader:
    """Each row of the file is an example, and `options.batch` of them are a batch."""

    def __init__(self, path: Path, options: TraceOptions) -> None:
        self._path, self._options = path, options
        with naming(path):
            format = _format_of(path)
        self._unit = "line" if format == "text" else "row"
        with naming(path, self._unit):
            self._source = _open(path, format, options)
        self.columns, self.notes = tuple(self._source.names), tuple(self._source.notes)

    def ids(self, progress: Progress) -> Iterator[tuple[Ints, Ints]]:
        """Pieces of the trace: its ids in order, and where among them each example ends."""
        with naming(self._path, self._unit):
            for chunk in self._source.chunks():
                yield self._ids_of(chunk)
                progress(*chunk.progress)

    def batches(self, progress: Progress) -> Iterator[Ints]:
        size, examples = self._options.batch, 0
        begun: list[Ints] = []
        for ids, ends in self.ids(progress):
            *finished, rest = np.split(ids, ends[(-examples - 1) % size :: size])
            for part in finished:
                yield np.concatenate([*begun, part])
                begun = []
            begun.append(rest)
            examples += len(ends)
        if examples % size:
            yield np.concatenate(begun)

    def batches_by_column(self, progress: Progress) -> Iterator[list[Ints]]:
        """The same batches and ids, with each column's apart."""
        size, examples = self._options.batch, 0
        begun: list[tuple[Ints, ...]] = []
        with naming(self._path, self._unit):
            for chunk in self._source.chunks():
                ends = np.arange(-examples % size or size, len(chunk.positions) + 1, size)
                columns = (
                    np.split(ids, rows.searchsorted(ends)) for ids, rows in self._parts(chunk)
                )
                *finished, rest = zip(*columns, strict=True)
                for part in finished:
                    yield [*map(np.concatenate, zip(*begun, part, strict=True))]
                    begun = []
                begun.append(rest)
                examples += len(chunk.positions)
                progress(*chunk.progress)
        if examples % size:
            yield [*map(np.concatenate, zip(*begun, strict=True))]

    def _parts(self, chunk: Chunk) -> list[tuple[Ints, Ints]]:
        salted = len(self.columns) > 1 and not self._options.shared_ids
        return [
            to_ids(name, cells, chunk.positions, self._options.keys, salted=salted)
            for name, cells in chunk.columns.items()
        ]

    def _ids_of(self, chunk: Chunk) -> tuple[Ints, Ints]:
        ids, rows = map(np.concatenate, zip(*self._parts(chunk), strict=True))
        ends = np.bincount(rows, minlength=len(chunk.positions)).cumsum()
        return ids[rows.argsort(kind="stable")], ends


def _format_of(path: Path) -> str:
    if not stat.S_ISREG(path.stat().st_mode):
        raise Fault("this is a folder or a pipe; name a file, since a trace is read twice")
    with open_bytes(path) as (stream, _), decoding():
        head = stream.read(1 << 12)
    format = next((name for mark, name in SIGNATURES.items() if head.startswith(mark)), "text")
    if format == "npz" or (format == "text" and _NOT_TEXT.search(head) and not wide_encoding(head)):
        raise Fault(
            "this is not text, Parquet, Arrow or .npy; unpack it, or save it as one of them"
        )
    if format in ("parquet", "arrow") and is_gzipped(path):
        raise Fault(f"a gzipped {format} file cannot be read in parts; run gunzip on it")
    return format


def _open(path: Path, format: str, options: TraceOptions) -> Columns:
    if format == "npy":
        return open_npy(path, options.columns)
    if format != "text":
        return open_arrow(path, options.columns, parquet=format == "parquet")
    text = Options(
        delimiter=options.delimiter,
        header=options.header,
        quoted=options.quoted,
        skip_lines=options.skip_lines,
    )
    return open_text(path, options.columns, text)
