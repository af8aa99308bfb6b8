"""Text logs, line by line, however they were saved."""

import codecs
import gzip
import io
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class LogError(Exception):
    """A log cannot be used. The message is one line, meant for the user."""


def wrong_line(path: Path, number: int, cause: object) -> LogError:
    return LogError(f"{path}, line {number}: {cause}")


def wrong_cell(name: str, expected: str, cell: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {reprlib.repr(cell)}")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold anything, without their endings. The file may be gzipped."""
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(data, "utf-16" if utf16 else "utf-8-sig", "replace") as text:
                for number, line in enumerate(text, 1):
                    if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
                        raise wrong_line(path, number, "this is not UTF-8 text")
                    if line.strip(" \t\n,;"):  # spreadsheets save an empty row as separators
                        yield number, line.removesuffix("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise LogError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
