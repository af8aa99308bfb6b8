"""How a CSV or TSV file was saved: its delimiter, its header and where its rows begin."""

import re
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from .columns import KEY_NAMES, Column
from .errors import Fault
from .lines import is_number
from .source import Options

QUOTED = '"(?:[^"]|"")*"'
_DELIMITERS = "\t;,|"  # the comma comes late because it may be a decimal mark
_INTEGER = re.compile(r"\s*[+-]?[0-9]+\s*")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    padded: bool = False  # spaces follow each delimiter


class Shape(NamedTuple):
    columns: list[Column]  # of kind "other" where the file has an empty column with no name
    has_header: bool
    first_line: int  # of the rows
    notes: list[str]


def find_dialect(head: Sequence[tuple[int, str]], options: Options) -> Dialect:
    """The dialect that makes the largest share of the first lines' cells numbers."""

    def score(delimiter: str) -> tuple[float, int]:
        dialect = Dialect(delimiter, options.quoted)
        cells = [cell for _, text in head for cell in split_cells(text, dialect) if cell.strip()]
        share = sum(map(_is_value, cells)) / max(len(cells), 1)
        return share, 0 if share else len(cells)

    # An export's words may look like anything, but its header leaves no doubt.
    if export := re.match(r"id([,\t])word\1vector_0", head[0][1]):
        return Dialect(options.delimiter or export[1], options.quoted)
    declared = re.fullmatch("sep=([\t -~])", head[0][1])
    delimiter = options.delimiter or (declared[1] if declared else max(_DELIMITERS, key=score))
    # A space before a word may be part of the word, but one before a number is padding.
    cells = split_cells(head[-1][1], Dialect(delimiter, quoted=False))[1:]
    padded = bool(cells) and all(cell.startswith(" ") for cell in cells)
    return Dialect(delimiter, options.quoted, padded)


def split_cells(record: str, dialect: Dialect) -> list[str]:
    """One record's cells. For the top of the file and for messages: Arrow splits the rest."""
    mark = re.escape(dialect.delimiter)
    start = mark + " *" * dialect.padded
    quoted = f"{QUOTED}|" * dialect.quoted
    cells = re.findall(f"{start}({quoted})([^{mark}]*)", dialect.delimiter + record)
    return [inside[1:-1].replace('""', '"') + after for inside, after in cells]


def find_shape(head: Sequence[tuple[int, str]], dialect: Dialect, header: bool | None) -> Shape:
    rows = [Row(line, split_cells(text, dialect)) for line, text in head]
    rows = [row for row in rows if row.filled]
    if not rows:
        raise Fault("every cell is empty; copy or save the file again")
    titles, rows = _split_titles(rows)
    if header is None:
        header = _is_header(rows)
    body = rows[1:] if header else rows
    width = len(rows[0].cells)
    names = [cell.strip() for cell in rows[0].cells] if header else [""] * width

    notes = [f"line {row.line} is taken for a title and not read" for row in titles]
    columns = []
    for place, name in enumerate(names):
        cells = [cell for row in body for cell in row.cells[place : place + 1] if cell.strip()]
        # The index is the first column, and is known by having no name in the header.
        is_index = header and not place and bool(cells or not body)
        if name or is_index:
            columns.append(_describe(name, cells))
        elif cells:
            columns.append(_describe("", cells)._replace(name=f"{'#' * header}{place + 1}"))
        else:
            columns.append(Column(f"#{place + 1}", "other"))
            notes.append(f"column {place + 1} is empty and not read")
    return Shape(columns, header, rows[0].line + header, notes)


def _split_titles(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Rows above the table. One that might be a damaged row stays, and is reported later."""
    width, filled = mode((len(row.cells), row.filled) for row in reversed(rows))
    enough = filled - 1 if filled > 2 else filled  # the header may leave an index unnamed
    top = next(n for n, row in enumerate(rows) if len(row.cells) >= width and row.filled >= enough)
    under_titles_is_header = not any(map(_is_value, rows[top].cells))
    if under_titles_is_header or all(
        row.filled == 1 and not any(map(_is_value, row.cells)) for row in rows[:top]
    ):
        return rows[:top], rows[top:]
    return [], rows


def _is_header(rows: list[Row]) -> bool:
    cells = [cell.strip() for cell in rows[0].cells]
    numbers = [cell for cell in cells if _is_value(cell)]
    if not numbers:
        return True
    # pandas calls the columns of a matrix 0, 1, 2 and so on.
    if not any(numbers == [str(n + start) for n in range(len(numbers))] for start in (0, 1)):
        return False
    named = cells[0].lower() in KEY_NAMES
    fractions_follow = any(
        is_number(cell) and not _INTEGER.fullmatch(cell) for row in rows[1:] for cell in row.cells
    )
    if named or (len(numbers) > 3 and fractions_follow):
        return True
    if len(numbers) == 1:
        return False
    raise Fault(
        "the line could be a row or numbered column names; pass header=True or header=False",
        rows[0].line,
    )


def _describe(name: str, cells: Sequence[str]) -> Column:
    if all(_INTEGER.fullmatch(cell) for cell in cells):
        return Column(name, "integer")
    if name and name.lower() in KEY_NAMES:
        return Column(name, "text")
    if _is_list(cells[0]):
        return Column(name, "list", len(cells[0].strip(" []").replace(",", " ").split()))
    # With no header, a key such as 7.0 is left for the reader, which can name its line.
    return Column(name, "float" if name and all(map(is_number, cells)) else "text")


def _is_list(cell: str) -> bool:
    match = re.fullmatch(r"\s*\[\s*([^\s,]+)[\s,].*\]\s*|\s*\[(.*\..*)\]\s*", cell, re.DOTALL)
    return match is not None and is_number(match[1] or match[2])


def _is_value(cell: str) -> bool:
    return is_number(cell) or _is_list(cell)
