"""Text with columns, of vectors or of ids. Records are found here, and Arrow splits them."""

import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from .columns import describe_text, is_key_name
from .convert import count_numbers, first, first_not_utf8, is_fraction, is_number, matches
from .dialect import QUOTED, Dialect, find_dialect
from .errors import Fault, shown
from .lines import MAX_LINE_BYTES, Lines, join_lines, read_lines, sample
from .source import MAX_DIM, MAX_STATE_VALUES, Chunk, Column, Frame, Options

# A spreadsheet runs a cell that starts so. Exports put an apostrophe first, and also before
# apostrophes that are already there, so that taking one off gives the word back.
FORMULA_START = r"'*(?:[\t\r]|\s*[=+@-])"
_MAX_COLUMNS = MAX_DIM + MAX_STATE_VALUES + 64
_STRAY_QUOTE = "close it, or pass quoted=False if quotes are part of the words"

Rows = list[list[str]]


def open_csv(path: Path, options: Options) -> Frame:
    lines = list(sample(read_lines(path, options)).values())
    if max(line.count(mark) for line in lines for mark in "\t;,|") > _MAX_COLUMNS:
        raise Fault(f"there are over {_MAX_COLUMNS} columns; save one vector to a row")
    dialect = find_dialect(lines, options)
    head = sample(_records(path, options, dialect))
    rows = [[cell.strip() for cell in dialect.split(text)] for text in head.values()]
    top = _count_titles(rows, options)
    rows, start = rows[top:], list(head)[top]
    header = _is_header(rows, options, start) if options.header is None else options.header
    columns = _describe(rows, header, options)
    notes = [f"line {line} is taken for a title and not read" for line in list(head)[:top]]
    notes += [f"column {c.name[1:]} is empty and not read" for c in columns if c.kind == "empty"]
    if not (header or options.is_trace):
        check_key_is_first(rows, options)
        options = _by_place(columns, options)
    is_export = [column.name for column in columns[:3]] == ["id", "word", "vector_0"]

    def chunks(wanted: Sequence[Column]) -> Iterator[Chunk]:
        # Only the first two columns can be keys.
        keys = [c.name for c in wanted[:2] if c.width < 2 and not options.is_trace]
        for records in _records(path, options, dialect):
            records = records.where(records.numbers >= start + header)
            if len(records.numbers):
                cells = _split_columns(records, dialect, columns)
                for name in keys:
                    _check_keys(cells[name], records, None if is_export else dialect)
                if is_export:
                    escaped = f"^'({FORMULA_START})"
                    cells["word"] = pc.replace_substring_regex(cells["word"], escaped, r"\1")
                yield Chunk(records.numbers, cells, records.progress)

    return Frame(columns, chunks, options, notes, examples=rows[0])


def _count_titles(rows: Rows, options: Options) -> int:
    """Rows above the table. Among vectors, one that may be a damaged row stays, to be reported."""
    sizes = [(len(row), sum(map(bool, row))) for row in rows]
    is_text = [not any(map(count_numbers, row)) for row in rows]
    if options.is_trace:
        width = mode(len(row) for row in reversed(rows))
        full = [n for n, row in enumerate(rows) if len(row) == width]
        plain = [n for n in full if not (is_text[n] and rows[n][0] and 1 == sizes[n][1] < width)]
        return ([n for n in full if _names_columns(rows[n], options)] or plain or full)[0]
    width, filled = mode(reversed(sizes))
    enough = filled - 1 if filled > 2 else filled  # The header may leave an index unnamed.
    top = next(n for n, size in enumerate(sizes) if size[0] >= width and size[1] >= enough)
    is_header = is_text[top] or (_numbered(rows[top]) and is_key_name(rows[top][0]))
    return top if is_header or all(is_text[n] and sizes[n][1] == 1 for n in range(top)) else 0


def _names_columns(row: list[str], options: Options) -> bool:
    """Whether the row has a name that the caller gave for a trace's ids."""
    items = [item.lower() for item in options.id_columns or ()]
    names = {*items, *(part.strip() for item in items for part in re.split("[,-]", item))}
    return any(cell.lower() in names for cell in row if cell and not is_number(cell))


def _numbered(row: list[str]) -> int:
    """How many cells count up from 0 or 1, as pandas names a matrix's columns; 0 if not all do."""
    numbers = [cell for cell in row if count_numbers(cell)]
    runs = ([str(n + start) for n in range(len(numbers))] for start in (0, 1))
    return len(numbers) if numbers in runs else 0


def _is_header(rows: Rows, options: Options, line: int) -> bool:
    top, below = rows[0], rows[1:]
    columns = [(name, [*filter(None, cells)]) for name, *cells in zip(*rows, strict=False)]
    above_numbers = any(not is_number(n) and c and all(map(is_number, c)) for n, c in columns)
    if options.is_trace:
        # Above words it cannot be told from a row, but to read it as one adds a single example.
        return _names_columns(top, options) or (above_numbers and not any(map(is_number, top)))
    if not any(map(count_numbers, top)):
        return True
    numbered = _numbered(top)
    is_named = any(map(is_key_name, [top[0], *filter(None, top)]))
    fractions_follow = any(is_fraction(cell) for row in below for cell in row)
    lists_follow = bool(below) and count_numbers(below[0][-1]) > 1
    if numbered and (
        is_named or lists_follow or (fractions_follow and (numbered > 3 or above_numbers))
    ):
        return True
    # A frame of ids that is joined to a matrix has the header 0,0,1,2.
    joined = top[0] == "0" and _numbered(top[1:]) > 2
    lone = numbered and "0" in top[1:] and not re.search("[0-9]", top[0])
    if numbered > 1 or (fractions_follow and (joined or lone)):
        raise Fault(
            "the line could be a row or numbered column names; pass header=True or header=False",
            line,
        )
    return False


def _describe(rows: Rows, header: bool, options: Options) -> list[Column]:
    names = rows[0] if header else [""] * len(rows[0])
    uses, body, columns = Counter(names), rows[header:], []
    for place, name in enumerate(names, 1):
        cells = [cell for row in body for cell in row[place - 1 : place] if cell]
        if options.is_trace:
            unique = f"{name}#{place}" if uses[name] > 1 else name
            columns.append(Column(unique if name else str(place), "text"))
        # The index is the first column, and is known by having no name in the header.
        elif name or (header and place == 1 and (cells or not body)):
            columns.append(describe_text(name, cells))
        elif cells:
            columns.append(describe_text(f"{'#' * header}{place}", cells))
        else:
            columns.append(Column(f"#{place}", "empty"))
    return columns


def check_key_is_first(rows: Rows, options: Options) -> None:
    """Refuse rows that may be those of a data frame saved with its index and with no header."""
    if options.key_column or options.keys == "row" or len(rows) < 2 or min(map(len, rows)) < 4:
        return
    seconds = [row[1] for row in rows]
    are_ids = all(re.fullmatch("-?[0-9]+", cell) for cell in seconds)
    counts = [row[0] for row in rows] == [str(n) for n in range(len(rows))] != seconds
    fractions = all(any(map(is_fraction, row[2:])) for row in rows)
    if counts and are_ids and fractions and len(set(seconds)) == len(rows):
        raise Fault(
            'column 1 may be the key or only count the rows; pass key_column="1" for the first, '
            'or key_column="2" for the second'
        )


def _by_place(columns: list[Column], options: Options) -> Options:
    """Without a header, the key comes first and all else is the vector."""
    names = [column.name for column in columns if column.kind != "empty"]
    if not names:
        raise Fault("the first rows have only white space; remove them, or pass skip_lines=")
    key = None if options.keys == "row" else options.key_column or names[0]
    is_index = columns[0].counts_rows and len(names) > 2 and key == names[1]
    vector = options.vector_columns or [name for name in names[is_index:] if name != key]
    return replace(options, key_column=key, vector_columns=vector)


def _records(path: Path, options: Options, dialect: Dialect) -> Generator[Lines, None, None]:
    """Those that are not blank, ready to be split at the delimiter."""
    blank = rf'(?:[\s{re.escape(dialect.delimiter)}]|"")*'
    for records in _joined(path, options, dialect):
        strip = pc.ascii_trim if dialect.rewrite and not dialect.padded else pc.ascii_rtrim
        text = strip(records.text.view(pa.string()), " \r").view(pa.binary())
        if dialect.rewrite:
            text = pc.replace_substring_regex(text, *dialect.rewrite)
        yield records._replace(text=text).where(~matches(text, blank))


def _joined(path: Path, options: Options, dialect: Dialect) -> Iterator[Lines]:
    """Lines, joined where a quoted cell runs over several. Each has the number of its first."""
    mark = re.escape(dialect.delimiter)
    padding = " *" * dialect.padded
    cell = f'{padding}(?:(?:{QUOTED})?[^"{mark}{" " * dialect.padded}][^{mark}]*|{QUOTED})?'
    left_open = f'(?:{cell}{mark})*{padding}"(?:[^"]|"")*'
    # A line that begins inside quotes reads as if it began with one.
    start_with, stays, glue = b'"', left_open, b"\n"
    if dialect.wrapped:
        left_open = r".*(?:\[\s*[-+.0-9][-+.0-9eE,\s]*|array\(\[[^)]*)"
        start_with, stays, glue = b"", r"[-+.0-9eE,\s]*(?:\],\s*)?", b" "
    parts: list[bytes] = []
    start = size = 0
    for lines in read_lines(path, options):
        opens = matches(lines.text, left_open) if dialect.quoted or dialect.wrapped else np.zeros(0)
        if not (parts or opens.any()):
            yield lines
            continue
        stays_open = matches(pc.binary_join_element_wise(start_with, lines.text, b""), stays)
        numbers, records = [], []
        for row, line in enumerate(lines.text.to_pylist()):
            is_open = stays_open[row] if parts else opens[row]
            if not parts:
                start, size = lines.numbers[row], 0
            parts.append(line.rstrip() if dialect.wrapped else line)
            size += len(line) + 1
            if not is_open:
                numbers.append(start)
                records.append(glue.join(parts))
                parts = []
        yield Lines(np.array(numbers, np.int64), pa.array(records, pa.binary()), lines.progress)
        if parts and size > MAX_LINE_BYTES:
            break
    if parts:
        cause = f"a quote is never closed; {_STRAY_QUOTE}"
        raise Fault(
            "a bracket is never closed; save each vector whole" if dialect.wrapped else cause, start
        )


def _split_columns(records: Lines, dialect: Dialect, columns: list[Column]) -> dict[str, pa.Array]:
    block, names = join_lines(records.text), [str(place) for place in range(len(columns))]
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
        raise _ragged_row(records, dialect, len(names)) from error
    if len(table) != len(records.text):
        raise _ragged_row(records, dialect, len(names))
    found = {}
    for column, parts in zip(columns, table.columns, strict=True):
        cells = parts.chunk(0) if parts.num_chunks == 1 else parts.combine_chunks()
        if column.kind == "empty" and (row := first(matches(cells, r".*\S.*"))) is not None:
            cause = f"{shown(cells[row].as_py())} is in a column that is otherwise empty"
            raise Fault(f"{cause}; remove it", records.numbers[row])
        found[column.name] = cells
    return found


def _ragged_row(records: Lines, dialect: Dialect, width: int) -> Fault:
    for number, record in zip(records.numbers, records.text.to_pylist(), strict=True):
        if (count := len(dialect.split(record.decode(errors="replace")))) != width:
            return Fault(
                f"the line has {count} cells, not {width}; correct it, or pass delimiter= or "
                "skip_lines= if the table is not found as it should be",
                number,
            )
    number = records.numbers[first(matches(records.text, r".*\r.*")) or 0]
    return Fault("a cell has a line break outside quotes; put it in quotes", number)


def _check_keys(keys: pa.Array, records: Lines, doubted: Dialect | None) -> None:
    # Spreadsheets save in a code page, whose bytes would hash to other ids than the words'.
    if (row := first_not_utf8(keys)) is not None:
        advice = 'pass encoding="cp1252" or whichever the file was saved in'
        raise Fault(f"{shown(keys[row].as_py())} is not UTF-8; {advice}", records.numbers[row])
    swallowed = doubted and rf".*{re.escape(doubted.delimiter)}.*[0-9]\s*\n.*"
    if swallowed and (row := first(matches(keys, swallowed))) is not None:
        raise Fault(f"a quote runs on into the next rows; {_STRAY_QUOTE}", records.numbers[row])
