"""Errors that name the file, the place in it, the cause and the way out."""

import errno
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

_BAD_BYTES = (EOFError, OSError, UnicodeError, pa.ArrowException, zipfile.BadZipFile, zlib.error)


class VectorFileError(ValueError):
    """A vector file is wrong or ambiguous, or its format cannot hold the rows."""


class Fault(Exception):
    """A `VectorFileError` raised by code that knows the line or row but not the file."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


@contextmanager
def naming(path: Path, position_unit: str = "line") -> Iterator[None]:
    """Turn each `Fault` into a `VectorFileError` about `path`."""
    try:
        yield
    except Fault as fault:
        place = "" if fault.position is None else f", {position_unit} {fault.position}"
        raise VectorFileError(f"{path}{place}: {fault}") from fault.__cause__


@contextmanager
def decoding(position: int | None = None) -> Iterator[None]:
    """Turn a decoder's complaint into a `Fault`. Errors of the machine pass unchanged."""
    try:
        yield
    except MemoryError:
        raise
    except pa.ArrowNotImplementedError as error:
        cause = f"pyarrow cannot read it ({' '.join(str(error).split())})"
        raise Fault(f"{cause}; save it again, in plainer types", position) from error
    except _BAD_BYTES as error:
        # Arrow and gzip report bad bytes with no errno, and a bad offset in a zip gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise damaged(" ".join(str(error).split()), position) from error


def damaged(detail: str, position: int | None = None) -> Fault:
    return Fault(f"the file is cut short or damaged ({detail}); copy or save it again", position)


def shown(value: object) -> str:
    """A value from a file, short and on one line."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(names: Sequence[str]) -> str:
    few = [*map(shown, names[:6]), "...", shown(names[-1])] if len(names) > 8 else map(shown, names)
    return ", ".join(few)


def unwritable_word(batch: pa.RecordBatch, row: int, cause: str, other_formats: str) -> Fault:
    word = batch["word"][row].as_py()
    subject = "the word" if word is None else f"the word {shown(word)}"
    return Fault(f"{subject} of id {batch['id'][row]} {cause}; write {other_formats}")
