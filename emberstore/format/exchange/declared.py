"""The sizes that Arrow and Parquet files declare, checked before Arrow makes room for them.

pyarrow has no limit on what a page or a buffer unpacks to, shows no page headers, and aborts the
process when asked about a damaged column. So the numbers in Parquet's Thrift are read here.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from emberstore.format import ipc

from .errors import Fault, damaged

# Vectors hardly compress, so only a damaged or misleading file goes beyond both.
MAX_UNPACKED_BYTES = 256 << 20
MAX_PACKING_RATIO = 100

_MAX_PAGE_HEADER_BYTES = 16 << 20  # Arrow's own limit
# The numbers of fields in parquet.thrift: in the footer, a row group, a column and a page.
_ROW_GROUPS = 4
_COLUMNS, _ROWS = 1, 3
_VALUES, _COLUMN_SIZE, _FIRST_DATA_PAGE, _DICTIONARY_PAGE = (3, 5), (3, 7), (3, 9), (3, 11)
_UNPACKED_SIZE, _STORED_SIZE = 2, 3
_PAGE_VALUES, _DICTIONARY_VALUES, _PAGE_VALUES_V2 = (5, 1), (7, 1), (8, 1)
# These are the types of Thrift's compact protocol.
_BOOLS, _INTEGERS, _LISTS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), (9, 10), 8, 12
_FIXED_BYTES = {1: 1, 2: 1, 3: 1, 7: 8}
_MAX_NESTING = 16

Struct = dict[int, Any]  # by field number


def check_ipc(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        try:
            for message in ipc.messages(lambda at, n: os.pread(file.fileno(), n, at), size):
                _check_unpacked("record batch", message.stored_bytes, message.unpacked_bytes or 0)
        except ValueError as error:
            raise damaged(str(error)) from None


def check_parquet(path: Path, max_width: int) -> None:
    """A column's totals in the footer do not bind its pages, so each page's header is read."""
    with path.open("rb") as file, path.open("rb") as pages:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 8))
        footer_bytes, magic = int.from_bytes(file.read(4), "little"), file.read(4)
        if magic != b"PAR1" or footer_bytes > size - 8:
            raise damaged("it does not end in a Parquet footer that is not encrypted")
        footer = _Thrift(file, size - 8 - footer_bytes, size - 8)
        for number, kind in footer.fields():
            if number != _ROW_GROUPS or kind not in _LISTS:
                footer.value(kind)
                continue
            for group in footer.structs():
                columns = group.get(_COLUMNS)
                for column in columns if isinstance(columns, list) else ():
                    _check_column(pages, size, column, _number_at(group, _ROWS) * max_width)


def _check_column(file: BinaryIO, file_bytes: int, column: Struct, max_values: int) -> None:
    at, left, values = _number_at(column, *_FIRST_DATA_PAGE), _number_at(column, *_VALUES), 0
    if 0 < _number_at(column, *_DICTIONARY_PAGE) < at:
        at = _number_at(column, *_DICTIONARY_PAGE)
    if left > 0 and not 0 <= at <= at + _number_at(column, *_COLUMN_SIZE) <= file_bytes:
        raise damaged("a column lies outside the file")
    while values < left:
        header = _Thrift(file, at, min(at + _MAX_PAGE_HEADER_BYTES, file_bytes))
        stored = _number_at(page := header.value(_STRUCT), _STORED_SIZE)
        if not (page and header.at <= (at := header.at + stored) <= file_bytes):
            raise damaged("a page is missing, or runs past the end of the file")
        # An entry of a dictionary takes up to 16 bytes in memory, besides its text.
        unpacked = max(_number_at(page, _UNPACKED_SIZE), 16 * _number_at(page, *_DICTIONARY_VALUES))
        _check_unpacked("page", stored, unpacked)
        values += max(0, _number_at(page, *_PAGE_VALUES), _number_at(page, *_PAGE_VALUES_V2))
        if values > max_values:
            raise Fault("a column declares too many values a row; save one vector to a row")


def _check_unpacked(what: str, stored_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(MAX_UNPACKED_BYTES, MAX_PACKING_RATIO * stored_bytes):
        raise Fault(
            f"a {what} of {stored_bytes} bytes declares that it unpacks to {unpacked_bytes}; "
            "copy the file again, or save it uncompressed or in smaller parts"
        )


class _Thrift:
    """Reads a stretch of a file, and keeps its integers, structs and lists of structs."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self.at, self._end = file, file.seek(start), end

    def fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while (mark := self._skip(1)) & 15:
            number = number + (mark >> 4) if mark >> 4 else self.value(_INTEGERS[0])
            if mark & 15 not in _BOOLS:  # Their type is their value.
                yield number, mark & 15

    def structs(self, depth: int = 0) -> Iterator[Struct]:
        """One at a time, those in the list that comes next."""
        length, kind = divmod(self._skip(1), 16)
        for _ in range(length if length < 15 else self._unsigned()):
            if (item := self.value(kind, depth + 1)) and kind == _STRUCT:
                yield item

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _INTEGERS:
            return (number := self._unsigned()) >> 1 ^ -(number & 1)
        if depth > _MAX_NESTING or kind not in (_STRUCT, _BINARY, *_LISTS, *_FIXED_BYTES):
            raise damaged("its metadata is nested too deeply, or has an unknown type")
        if kind == _STRUCT:
            return {number: self.value(kind, depth + 1) for number, kind in self.fields()}
        if kind in _LISTS:
            return list(self.structs(depth))
        self._skip(_FIXED_BYTES.get(kind) or self._unsigned())
        return None

    def _skip(self, count: int) -> int:
        """Returns the last of the bytes."""
        self.at += count
        if self.at > self._end:
            raise damaged("its metadata declares more than it holds")
        if count != 1:
            self._file.seek(self.at - 1)
        return self._file.read(1)[0]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._skip(1)) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise damaged("its metadata has a number with no end")


def _number_at(value: Any, *fields: int) -> int:
    """The integer at the end of a path of fields, or 0 if there is none."""
    for field in fields:
        value = value.get(field) if isinstance(value, dict) else None
    return value if isinstance(value, int) else 0
