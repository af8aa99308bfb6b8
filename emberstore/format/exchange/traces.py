"""A log of ids, streamed as batches. Each cell is judged alone, so one pass is enough."""

import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base import checks
from emberstore._base.hashing import hash_ids
from emberstore._base.record import Ints
from emberstore.format.streams import Progress

from . import convert
from .arrow import LISTS, plain
from .columns import pick
from .errors import Fault, naming, shown
from .formats import detect_format, open_part
from .source import Options, Positions

_KEYS = ("auto", "integer", "word")
_FRACTION = r"[+-]?[0-9]*[.,][0-9]+(?:[eE][+-]?[0-9]+)?"
_MISSING = r"(?i:nan|null)|NA|\\N|"  # as NumPy, R and databases write it; or nothing at all


class TraceReader:
    """Each row is an example, and `batch` of them are a batch. See `emberstore.tools.plan`."""

    def __init__(
        self, path: Path, columns: tuple[str, ...], batch: int, shared_ids: bool, **reading: Any
    ) -> None:
        self._path, self._batch = path, checks.integer("batch", batch, 1, 2**31 - 1)
        self._is_shared = checks.flag("shared_ids", shared_ids)
        if reading.get("keys", "auto") not in _KEYS:
            raise ValueError(f"keys must be one of {', '.join(_KEYS)}, not {reading['keys']!r}")
        self._options = options = Options(id_columns=columns, **reading)
        checks.integer("skip_lines", options.skip_lines, 0)
        checks.flag("quoted", options.quoted)
        checks.flag("header", False if options.header is None else options.header)
        with naming(path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise Fault("this is a folder or a pipe; name a file, since a trace is read twice")
            if detect_format(path, options) not in ("csv", "parquet", "arrow", "npy"):
                raise Fault("this is not text, Parquet, Arrow or .npy; unpack it, or save it so")
            _, format, self._unit, frame = open_part(path, options)
            self._frame, self._is_array = frame, format == "npy"
            names = [column.name for column in frame.columns]
            if self._is_array:  # Unless columns are chosen, each row is one list of ids.
                width = min(max(frame.columns[0].width, 1), 1 << 20)
                names = [str(n + 1) for n in range(width)] if columns else ["all"]
            self._places = pick(names, columns, frame.examples, trace=True)
        self.columns, self.notes = tuple(names[p] for p in self._places), tuple(frame.notes)

    def pieces(self, progress: Progress) -> Iterator[tuple[int, list[tuple[Ints, Ints]]]]:
        """How many examples each piece has, and for each column its ids and the example of each."""
        stored, options = self._frame.columns, self._options
        wanted = stored if self._is_array else [stored[place] for place in self._places]
        salted = len(self.columns) > 1 and not self._is_shared
        with naming(self._path, self._unit):
            for positions, found, done in self._frame.chunks(wanted):
                cells = [found[column.name] for column in wanted]
                if self._is_array and options.id_columns and isinstance(cells[0].type, LISTS):
                    cells = [pc.list_element(cells[0], place) for place in self._places]
                read = partial(_to_ids, positions=positions, keys=options.keys, salted=salted)
                yield len(positions), list(map(read, self.columns, cells))
                progress(*done)

    def batches(self, progress: Progress) -> Iterator[Ints]:
        """The ids of each batch, example after example."""
        return (ids for [ids] in self.batches_by_column(progress, merged=True))

    def batches_by_column(self, progress: Progress, merged: bool = False) -> Iterator[list[Ints]]:
        size, examples = self._batch, 0
        begun: list[tuple[Ints, ...]] = []
        for count, columns in self.pieces(progress):
            if merged:
                ids, rows = map(np.concatenate, zip(*columns, strict=True))
                columns = [(ids[order := rows.argsort(kind="stable")], rows[order])]
            ends = np.arange(-examples % size or size, count + 1, size)
            cut = (np.split(ids, rows.searchsorted(ends)) for ids, rows in columns)
            *finished, rest = zip(*cut, strict=True)
            for part in finished:
                yield [*map(np.concatenate, zip(*begun, part, strict=True))]
                begun = []
            begun.append(rest)
            examples += count
        if examples % size:
            yield [*map(np.concatenate, zip(*begun, strict=True))]


def _to_ids(
    name: str, cells: pa.Array, positions: Positions, keys: str, *, salted: bool
) -> tuple[Ints, Ints]:
    """The ids in a column, and the row that each is in. An empty cell has none, a list several."""
    rows, what, salt = np.arange(len(cells)), f"column {shown(name)}", name if salted else 0
    while isinstance(cells.type, LISTS):
        rows = rows.repeat(pc.list_value_length(cells).fill_null(0).to_numpy())
        cells = plain(cells.flatten())
    if cells.type == pa.binary():
        cells = convert.trim(cells)
        filled = pc.and_(
            cells.is_valid(), ~convert.matches(cells, "" if keys == "word" else _MISSING)
        )
    elif pa.types.is_integer(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.int64(), safe=False)
        filled = cells.is_valid()
    elif pa.types.is_floating(cells.type):  # pandas saves integers with gaps so.
        filled = pc.invert(pc.is_nan(cells.cast(pa.float64()))).fill_null(False)
    else:
        raise Fault(f"{what} holds {cells.type}, not integers or words")
    cells, rows = cells.filter(filled), rows[filled.to_numpy(zero_copy_only=False)]
    if cells.type == pa.binary() and keys != "word" and convert.are_short_integers(cells):
        cells = cells.cast(pa.int64())
    if cells.type != pa.binary():
        ids, is_integer = np.empty(len(cells), np.int64), np.ones(len(cells), bool)
    elif keys == "word":
        return hash_ids(cells, salt), rows
    else:
        ids, is_integer = hash_ids(cells, salt), convert.parse_integers(cells)[1]
        refused = ~is_integer & (keys == "integer" or convert.matches(cells, _FRACTION))
        if (row := convert.first(refused)) is not None:
            raise Fault(
                f"{shown(cells[row].as_py())} in {what} is not a 64-bit integer; correct it, "
                'choose another column, or pass keys="word"',
                positions[rows[row]],
            )
    numbers = convert.to_integers(cells.filter(is_integer), what, positions[rows[is_integer]])
    ids[is_integer] = hash_ids(numbers.to_numpy(), salt) if salted else numbers.to_numpy()
    return ids, rows
