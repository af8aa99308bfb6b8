"""CSV and TSV. Records are found and numbered here, and Arrow splits them into columns."""

import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from .columns import choose_layout
from .convert import first, first_not_utf8, matches, split
from .dialect import QUOTED, Dialect, Shape, find_dialect, find_shape, split_cells
from .errors import Fault, shown
from .lines import MAX_LINE_BYTES, Lines, join_lines, read_lines, sample
from .source import MAX_DIM, MAX_STATE_VALUES, Chunk, Layout, Options, Positions, Source

# A spreadsheet runs a cell that starts so. Exports put an apostrophe first, and also before
# apostrophes that are already there, so that taking one off gives the word back.
FORMULA_START = r"'*(?:[\t\r]|\s*[=+@-])"
_MAX_COLUMNS = MAX_DIM + MAX_STATE_VALUES + 64
_STRAY_QUOTE = "close it, or pass quoted=False if quotes are part of the words"


def open_delimited(path: Path, options: Options) -> Source:
    head = sample(read_lines(path, options))
    dialect = find_dialect(head, options)
    if max(text.count(dialect.delimiter) for _, text in head) > _MAX_COLUMNS:
        raise Fault(f"there are over {_MAX_COLUMNS} columns; save one vector to a row")
    shape = find_shape(sample(read_records(path, options, dialect)), dialect, options.header)
    columns = [column for column in shape.columns if column.kind != "other"]
    if not shape.has_header:
        options = _by_place([column.name for column in columns], options)
    layout, notes = choose_layout(columns, options)
    is_export = [column.name for column in columns[:3]] == ["id", "word", "vector_0"]

    def chunks() -> Iterator[Chunk]:
        for records in read_records(path, options, dialect):
            blank = matches(records.text, rf'(?:[\s{re.escape(dialect.delimiter)}]|"")*')
            records = records.where(~blank & (records.numbers >= shape.first_line))
            if len(records.numbers):
                cells = split_columns(records, dialect, shape)
                _check_keys(cells, layout, dialect, records.numbers, is_export)
                if is_export:
                    cells["word"] = pc.replace_substring_regex(
                        cells["word"], f"^'({FORMULA_START})", r"\1"
                    )
                yield Chunk(records.numbers, cells, records.progress)

    return Source(layout, chunks, notes=[*shape.notes, *notes])


def _by_place(names: list[str], options: Options) -> Options:
    """Without a header, the key comes first and all else is the vector."""
    key = None if options.keys == "row" else options.key_column or names[0]
    vector = options.vector_columns or [name for name in names if name != key]
    return replace(options, key_column=key, vector_columns=vector)


def read_records(path: Path, options: Options, dialect: Dialect) -> Generator[Lines, None, None]:
    """Lines, joined where a quoted cell runs over several. Each has the number of its first."""
    mark = re.escape(dialect.delimiter)
    padding = " *" * dialect.padded
    cell = f'{padding}(?:(?:{QUOTED})?[^"{mark}{" " * dialect.padded}][^{mark}]*|{QUOTED})?'
    left_open = f'(?:{cell}{mark})*{padding}"(?:[^"]|"")*'
    parts: list[bytes] = []
    start = size = 0
    for lines in read_lines(path, options):
        opens = matches(lines.text, left_open) if dialect.quoted else np.zeros(0, bool)
        if not (parts or opens.any()):
            yield lines
            continue
        # A line that begins inside quotes reads as if it began with one.
        stays_open = matches(pc.binary_join_element_wise(b'"', lines.text, b""), left_open)
        numbers, records = [], []
        for row, line in enumerate(lines.text.to_pylist()):
            is_open = stays_open[row] if parts else opens[row]
            if not parts:
                start, size = lines.numbers[row], 0
            parts.append(line)
            size += len(line) + 1
            if not is_open:
                numbers.append(start)
                records.append(b"\n".join(parts))
                parts = []
        yield Lines(np.array(numbers, np.int64), pa.array(records, pa.binary()), lines.progress)
        if parts and size > MAX_LINE_BYTES:
            break
    if parts:
        raise Fault(f"a quote is never closed; {_STRAY_QUOTE}", start)


def split_columns(records: Lines, dialect: Dialect, shape: Shape) -> dict[str, pa.Array]:
    text = pc.ascii_rtrim(records.text.view(pa.string()), " \r").view(pa.binary())
    if dialect.padded:
        mark = re.escape(dialect.delimiter)
        text = pc.replace_substring_regex(text, f"({QUOTED})| *({mark}) *", r"\1\2")
    block = join_lines(text)
    names = [column.name for column in shape.columns]
    try:
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=block.size + 1),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoted and '"',
                newlines_in_values=True,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise _ragged_row(text, records.numbers, dialect, len(names)) from error
    if len(table) != len(text):
        raise _ragged_row(text, records.numbers, dialect, len(names))

    columns = {}
    for column, chunked in zip(shape.columns, table.columns, strict=True):
        cells = chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()
        if column.kind == "list":
            cells = split(pc.replace_substring_regex(cells, r"^\s*\[|\]\s*$|,", " "))
        elif column.kind == "other" and (row := first(matches(cells, r".*\S.*"))) is not None:
            raise Fault(
                f"{shown(cells[row].as_py())} is in a column that is otherwise empty; remove it",
                records.numbers[row],
            )
        columns[column.name] = cells
    return columns


def _ragged_row(text: pa.Array, numbers: Positions, dialect: Dialect, width: int) -> Fault:
    for number, record in zip(numbers, text.to_pylist(), strict=True):
        if (count := len(split_cells(record.decode(errors="replace"), dialect))) != width:
            return Fault(
                f"the line has {count} cells, not {width}; correct it, or pass delimiter= or "
                "skip_lines= if the table is not found as it should be",
                number,
            )
    row = first(matches(text, r".*\r.*")) or 0
    return Fault("a cell has a line break outside quotes; put it in quotes", numbers[row])


def _check_keys(
    cells: dict[str, pa.Array], layout: Layout, dialect: Dialect, numbers: Positions, trusted: bool
) -> None:
    for keys in (cells[name] for name in (layout.id, layout.word) if name is not None):
        # Spreadsheets save in a code page, whose bytes would hash to other ids than the words'.
        if (row := first_not_utf8(keys)) is not None:
            raise Fault(
                f'{shown(keys[row].as_py())} is not UTF-8; pass encoding="cp1252" or whichever '
                "the file was saved in",
                numbers[row],
            )
        swallowed_a_row = rf".*{re.escape(dialect.delimiter)}.*[0-9]\s*\n.*"
        if not trusted and (row := first(matches(keys, swallowed_a_row))) is not None:
            raise Fault(f"a quote runs on into the next rows; {_STRAY_QUOTE}", numbers[row])
