"""Traces in CSV, TSV or plain text. Unlike in a vector file, any cell may be empty."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode

import pyarrow.compute as pc

from emberstore.format.vectors.columns import Column
from emberstore.format.vectors.convert import matches
from emberstore.format.vectors.delimited import read_records, split_columns
from emberstore.format.vectors.dialect import Dialect, Row, Shape, find_dialect, split_cells
from emberstore.format.vectors.errors import Fault
from emberstore.format.vectors.lines import is_number, read_lines, sample
from emberstore.format.vectors.source import Chunk, Options

from .columns import Columns, choose, is_by_number

# Arrow splits at one character, so this one stands in for separators that take a pattern.
_STAND_IN = "\x1f"
_PATTERNS = {"::": "::", " ": " +"}


def open_text(path: Path, wanted: Sequence[str], options: Options) -> Columns:
    head = sample(read_lines(path, options))
    delimiter = options.delimiter or _find_delimiter([text for _, text in head], options.quoted)
    if pattern := _PATTERNS.get(delimiter):
        dialect = Dialect(_STAND_IN, quoted=False)
        head = [(line, re.sub(pattern, _STAND_IN, text.strip())) for line, text in head]
    else:
        dialect = find_dialect(head, replace(options, delimiter=delimiter))
        head = sample(read_records(path, options, dialect))
    rows = [Row(n, [cell.strip() for cell in split_cells(text, dialect)]) for n, text in head]
    rows = [row for row in rows if row.filled]
    if not rows:
        raise Fault("every cell is empty")
    titles, rows = _split_titles(rows, wanted)
    header = _is_header(rows, wanted) if options.header is None else options.header
    numbers = [str(place + 1) for place in range(len(rows[0].cells))]
    names = numbers
    if header:
        names = [name or number for name, number in zip(rows[0].cells, numbers, strict=True)]
    places = choose(names, wanted, rows[0].cells)
    shape = Shape([Column(number, "text") for number in numbers], header, rows[0].line + header, [])
    chosen = [names[p] if names.count(names[p]) == 1 else f"{names[p]}#{p + 1}" for p in places]

    def chunks() -> Iterator[Chunk]:
        for records in read_records(path, options, dialect):
            if pattern:
                text = pc.replace_substring_regex(records.text, r"^ +|[ \r]+$", "")
                records = records._replace(
                    text=pc.replace_substring_regex(text, pattern, _STAND_IN)
                )
            blank = matches(records.text, rf'(?:[\s{re.escape(dialect.delimiter)}]|"")*')
            records = records.where(~blank & (records.numbers >= shape.first_line))
            if len(records.numbers):
                cells = split_columns(records, dialect, shape)
                columns = {name: cells[numbers[p]] for name, p in zip(chosen, places, strict=True)}
                yield Chunk(records.numbers, columns, records.progress)

    notes = [f"line {row.line} is taken for a title and not read" for row in titles]
    return Columns(chosen, chunks, notes)


def _find_delimiter(lines: list[str], quoted: bool) -> str:
    """The one that cuts the most lines into equally many cells. Spaces part only numbers."""

    def agreeing(mark: str) -> int:
        widths = Counter(len(split_cells(line, Dialect(mark, quoted))) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    counts = {mark: agreeing(mark) for mark in "\t;,|"}
    counts["::"] = sum("::" in line for line in lines)
    counts[" "] = sum(len(c) > 1 and all(map(is_number, c)) for c in map(str.split, lines))
    best = max(counts, key=counts.__getitem__)
    return best if 2 * counts[best] >= len(lines) else "\t"


def _split_titles(rows: list[Row], wanted: Sequence[str]) -> tuple[list[Row], list[Row]]:
    """Lines above the table: of another width, or with a text in their first cell alone."""
    width = mode(len(row.cells) for row in reversed(rows))
    names = {item for item in wanted if not is_by_number(item)}
    full = [n for n, row in enumerate(rows) if len(row.cells) == width]

    def is_title(row: Row) -> bool:
        return width > 1 and row.filled == 1 and bool(row.cells[0]) and not is_number(row.cells[0])

    named = [n for n in full if names & set(rows[n].cells)]
    top = (named or [n for n in full if not is_title(rows[n])] or full)[0]
    return rows[:top], rows[top:]


def _is_header(rows: list[Row], wanted: Sequence[str]) -> bool:
    """Above words it cannot be told from a row, but to read it as one adds a single example."""
    if any(item in rows[0].cells for item in wanted if not is_by_number(item)):
        return True
    if any(map(is_number, rows[0].cells)):
        return False
    below = zip(*(row.cells for row in rows[1:]), strict=False)
    return any(any(cells) and all(map(is_number, filter(None, cells))) for cells in below)
