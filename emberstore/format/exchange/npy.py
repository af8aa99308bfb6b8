"""NumPy's .npy and .npz files, read a slice at a time. Nothing is ever unpickled."""

import io
import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from emberstore.format.streams import MAX_WORD_BYTES

from .columns import KEY_NAMES
from .errors import Fault, damaged, decoding, shown
from .source import (
    CHUNK_BYTES,
    METADATA_KEY,
    Chunk,
    Column,
    Frame,
    Options,
    open_bytes,
    positions_after,
    rows_per_chunk,
)

_MAX_HEADER_BYTES = 1 << 14
_MAX_SETTINGS = 1 << 24  # bytes
_NUMPY_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

Opener = Callable[[], AbstractContextManager[tuple[Any, object]]]  # The first item is a stream.


class Stored(NamedTuple):
    """An array in a file, known so far by its header."""

    open: Opener
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    offset: int
    is_last: bool = True
    decode: Callable[[NDArray[Any]], NDArray[Any]] | None = None  # for floats that NumPy lacks

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


def open_npy(path: Path, options: Options) -> Frame:
    return open_arrays({"vector": _read_header(partial(open_bytes, path))}, options)


def open_npz(path: Path, options: Options) -> Frame:
    with decoding(), _open_archive(path) as archive:
        arrays = {
            name.removesuffix(".npy"): _read_header(partial(_member, archive, name))._replace(
                open=partial(_member, path, name)
            )
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        if not arrays:
            raise Fault("this is a zip archive of other files than NumPy's; unzip it")
        stored = arrays.pop(METADATA_KEY.decode(), None)
        if not stored:
            return open_arrays(arrays, options)
        if stored.dtype != np.uint8 or len(stored.shape) != 1 or stored.shape[0] > _MAX_SETTINGS:
            raise damaged("its settings are not a short array of bytes")
        settings = b"".join(map(bytes, _slices(stored, CHUNK_BYTES)))
        return open_arrays(arrays, options)._replace(metadata=settings)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            # Python unpacks the other kinds with no bound on the size.
            if any(member.compress_type not in _NUMPY_METHODS for member in archive.infolist()):
                raise Fault("it is compressed in a way that NumPy does not use; unzip it")
            yield archive
    except RuntimeError as error:  # It has a password, or a compression that Python lacks.
        raise damaged(str(error)) from error


@contextmanager
def _member(archive: Path | zipfile.ZipFile, name: str) -> Iterator[tuple[Any, None]]:
    opening = _open_archive(archive) if isinstance(archive, Path) else nullcontext(archive)
    with opening as opened, opened.open(name) as member:
        yield member, None


def _read_header(opener: Opener) -> Stored:
    with decoding(), opener() as (stream, _):
        head = io.BytesIO(data := stream.read(_MAX_HEADER_BYTES))
    try:
        is_first = npy_format.read_magic(head) == (1, 0)
        start = 10 if is_first else 12
        # NumPy's reader divides by zero, and so ends the process, at a dtype such as "M8[s/0]".
        if re.search(rb"[/\\]", data[start:][: int.from_bytes(data[8:start], "little")]):
            raise ValueError("it has a slash")
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        stored = Stored(opener, *read(head), head.tell())
    except Exception as error:  # It is parsed as Python, which fails in many ways.
        raise damaged("no valid NumPy header") from error
    if not all(0 <= size < 2**63 for size in stored.shape):
        raise damaged("an array has a shape that is negative or too large")
    return stored


def open_arrays(arrays: Mapping[str, Stored], options: Options) -> Frame:
    columns = [_describe(name, stored) for name, stored in arrays.items()]
    if not (options.is_trace or any(column.kind == "list" for column in columns)):
        found = ", ".join(f"{array.dtype} {array.shape}" for array in list(arrays.values())[:8])
        raise Fault(
            f"there is no matrix of numbers, only {found or 'other files'}; "
            "save a float array with one vector to a row"
        )
    has_keys = any(c.label in KEY_NAMES or len(arrays[c.name].shape) == 1 for c in columns)
    if not (has_keys or options.is_trace):
        if options.keys == "word":
            raise Fault('the file has no words; pass keys_file=, or keys="row"')
        options = replace(options, keys="row")

    def chunks(wanted: Sequence[Column]) -> Iterator[Chunk]:
        used = {column.name: arrays[column.name] for column in wanted}
        total = _check_readable(used)
        rows = rows_per_chunk(8 + sum(s.width * s.dtype.itemsize for s in used.values()))
        with ExitStack() as stack:
            slices = {n: stack.enter_context(closing(_slices(s, rows))) for n, s in used.items()}
            for done in range(0, total, rows):
                with decoding(done + 1):
                    cells = {name: _to_arrow(next(parts)) for name, parts in slices.items()}
                # NumPy has no null, so beside ids an empty word means none.
                if "id" in arrays and "word" in cells and cells["word"].type == pa.binary():
                    cells["word"] = pc.if_else(pc.equal(cells["word"], b""), None, cells["word"])
                count = min(rows, total - done)
                yield Chunk(positions_after(done, count), cells, (done + count, total))

    return Frame(columns, chunks, options)


def _describe(name: str, stored: Stored) -> Column:
    kind, rank = "f" if stored.decode else stored.dtype.kind, len(stored.shape)
    if rank in (1, 2) and kind in "iuf" and stored.dtype.itemsize <= 8:
        is_float64 = kind == "f" and stored.dtype.itemsize == 8
        plain = Column(name, "float" if kind == "f" else "integer", 1, kind == "f", is_float64)
        plain = plain._replace(stores_integers=kind != "f")
        return plain if rank == 1 else plain._replace(kind="list", width=stored.width)
    if rank == 1 and kind in "USO":
        return Column(name, "text", 0)
    return Column(name, "other", stored.width, kind == "f")


def _check_readable(arrays: Mapping[str, Stored]) -> int:
    """Returns the number of rows."""
    rows = next(reversed([*arrays.values()])).shape[:1]
    for name, (_, shape, _, dtype, *_) in arrays.items():
        if dtype.hasobject:
            raise Fault(
                f"array {shown(name)} is pickled, and loading it could run code; "
                "save it as numbers, or as numpy.array(words, dtype=str)"
            )
        is_plain = dtype.kind in "US" or (dtype.kind in "iuf" and dtype.itemsize <= 8)
        if not is_plain or len(shape) not in (1, 2) or 0 in shape[1:]:
            raise Fault(f"the array is {dtype} of shape {shape}; save a vector or a matrix")
        if not 0 < dtype.itemsize <= 4 * MAX_WORD_BYTES:
            raise damaged(f"array {shown(name)} has items of {dtype.itemsize} bytes")
        if shape[:1] != rows:
            raise Fault(
                f"array {shown(name)} has {shape[0]} rows and the vectors have {sum(rows)}; "
                "save arrays of one length"
            )
    return int(rows[0])


def _slices(stored: Stored, rows: int) -> Generator[NDArray[Any], None, None]:
    total, size = stored.shape[0], stored.dtype.itemsize
    with ExitStack() as stack:
        stream, _ = stack.enter_context(stored.open())
        if stored.by_column and not isinstance(stream, io.BufferedReader):
            # Each slice has a part in every column, and a zipped stream cannot jump back.
            zipped, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            declared = stored.offset + total * stored.width * size
            while stream.tell() <= declared and (block := zipped.read(CHUNK_BYTES)):
                stream.write(block)

        def read(start: int, count: int) -> NDArray[Any]:
            if stored.by_column:
                stream.seek(min(stored.offset + start * size, stream.seek(0, io.SEEK_END)))
            if len(data := stream.read(count * size)) < count * size:
                raise EOFError(f"an array ends before the {total} rows that it declares")
            return np.frombuffer(data, stored.dtype)

        # A zip member checks its checksum only if it is read from the start.
        (stream.read if stored.is_last else stream.seek)(stored.offset)
        for done in range(0, total, rows):
            count = min(rows, total - done)
            if stored.by_column:
                part = np.stack([read(n * total + done, count) for n in range(stored.width)], 1)
            else:
                part = read(done * stored.width, count * stored.width)
            # Reading to the end is what makes gzip and zip compare their checksums.
            if done + count == total and stored.is_last and stream.read(1):
                raise EOFError(f"an array goes on after the {total} rows that it declares")
            yield (stored.decode(part) if stored.decode else part).reshape(count, *stored.shape[1:])


def _to_arrow(part: NDArray[Any]) -> pa.Array:
    part = part.astype(part.dtype.newbyteorder("="), copy=False)
    if part.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_to_arrow(part.ravel()), part.shape[1])
    if part.dtype.kind == "U" and part.view(np.uint32).max() > 0x10FFFF:
        raise UnicodeError("a word is not Unicode")
    # Arrow's own conversion would end a word at its first NUL.
    return pa.array(part.tolist(), pa.binary()) if part.dtype.kind in "US" else pa.array(part)
