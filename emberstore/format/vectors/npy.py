"""NumPy's .npy and .npz files, read a slice at a time. Nothing is ever unpickled."""

import io
import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from emberstore.format.streams import MAX_WORD_BYTES

from .columns import Column, choose_layout
from .errors import Fault, damaged, decoding, shown
from .source import (
    CHUNK_BYTES,
    METADATA_KEY,
    Chunk,
    Options,
    Source,
    open_bytes,
    positions_after,
    rows_per_chunk,
)

_MAX_HEADER_BYTES = 1 << 14
_MAX_METADATA_BYTES = 1 << 24
_NUMPY_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class Stored(NamedTuple):
    """An array in a file, known so far by its header."""

    open: Opener
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    header_bytes: int

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


def open_npy(path: Path, options: Options) -> Source:
    return _open({"vector": npy_array(path)}, options, None)


def npy_array(path: Path) -> Stored:
    @contextmanager
    def opener() -> Iterator[IO[bytes]]:
        with open_bytes(path) as (stream, _):
            yield cast(IO[bytes], stream)

    return _read_header(opener)


def open_npz(path: Path, options: Options) -> Source:
    with decoding(), _open_archive(path) as archive:
        arrays = {
            name.removesuffix(".npy"): _read_header(partial(archive.open, name))._replace(
                open=partial(_open_member, path, name)
            )
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        stored = arrays.pop(METADATA_KEY.decode(), None)
        return _open(arrays, options, _read_metadata(stored) if stored else None)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            # Python unpacks the other kinds with no bound on the size.
            if any(member.compress_type not in _NUMPY_METHODS for member in archive.infolist()):
                raise Fault("it is compressed in a way that NumPy does not use; save it with NumPy")
            yield archive
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise damaged(str(error)) from error


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with _open_archive(path) as archive, archive.open(name) as member:
        yield member


def _read_header(opener: Opener) -> Stored:
    with decoding(), opener() as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    try:
        is_first_version = npy_format.read_magic(head) == (1, 0)
        text = io.BytesIO(head.getvalue()[head.tell() :])
        length = int.from_bytes(text.read(2 if is_first_version else 4), "little")
        if re.search(rb"[/\\]", text.read(length)):  # NumPy dies of a dtype such as "M8[s/0]"
            raise ValueError("it has a slash")
        if is_first_version:
            shape, by_column, dtype = npy_format.read_array_header_1_0(head)
        else:
            shape, by_column, dtype = npy_format.read_array_header_2_0(head)
    except Exception as error:  # it is parsed as Python, which fails in many ways
        raise damaged("no valid NumPy header") from error
    if not all(0 <= size < 2**63 for size in shape):
        raise damaged("an array has a shape that is negative or too large")
    return Stored(opener, shape, by_column, dtype, head.tell())


def _read_metadata(stored: Stored) -> bytes:
    if stored.dtype != np.uint8 or len(stored.shape) != 1 or stored.shape[0] > _MAX_METADATA_BYTES:
        raise damaged("its settings are not a short array of bytes")
    return b"".join(part.tobytes() for part in read_slices(stored, _MAX_METADATA_BYTES))


def _open(arrays: Mapping[str, Stored], options: Options, metadata: bytes | None) -> Source:
    columns = [_describe(name, stored) for name, stored in arrays.items()]
    if not any(column.kind == "list" for column in columns):
        found = ", ".join(f"{array.dtype} {array.shape}" for array in list(arrays.values())[:8])
        raise Fault(
            f"there is no matrix of numbers, only {found or 'other files'}; "
            "save a float array with one vector to a row"
        )
    if all(len(stored.shape) != 1 for stored in arrays.values()):
        if options.keys == "word":
            raise Fault('the file has no words; pass keys="row"')
        options = replace(options, keys="row")
    layout, notes = choose_layout(columns, options)
    used = {name: arrays[name] for name in layout.columns}
    values = [used[name] for part in layout.values.values() for name in part.columns]
    if any(len(stored.shape) != 2 for stored in values):
        raise Fault("the vector must be one matrix; name it in vector_columns=")
    total = values[0].shape[0]
    for name, stored in used.items():
        _check_readable(name, stored, total)
    rows = rows_per_chunk(8 + sum(s.width * s.dtype.itemsize for s in used.values()))

    def chunks() -> Iterator[Chunk]:
        with ExitStack() as stack:
            slices = {
                n: stack.enter_context(closing(read_slices(s, rows))) for n, s in used.items()
            }
            for done in range(0, total, rows):
                with decoding(done + 1):
                    columns = {name: to_arrow(next(parts)) for name, parts in slices.items()}
                if layout.word is not None and "id" in arrays:
                    columns[layout.word] = _empty_as_null(columns[layout.word])
                count = min(rows, total - done)
                yield Chunk(positions_after(done, count), columns, (done + count, total))

    holds_float64 = any(s.dtype.kind == "f" and s.dtype.itemsize == 8 for s in values)
    return Source(layout, chunks, holds_float64, metadata, notes)


def _describe(name: str, stored: Stored) -> Column:
    kind, rank = stored.dtype.kind, len(stored.shape)
    is_numeric = kind in "iuf" and stored.dtype.itemsize <= 8
    if rank == 2 and is_numeric:
        return Column(name, "list", stored.width)
    if rank == 1 and is_numeric:
        return Column(name, "float" if kind == "f" else "integer")
    return Column(name, "text" if rank == 1 and kind in "USO" else "other")


def _check_readable(name: str, stored: Stored, rows: int) -> None:
    if stored.dtype.hasobject:
        raise Fault(
            f"array {shown(name)} is pickled, and loading it could run code; "
            "save it as numpy.array(words, dtype=str)"
        )
    if not 0 < stored.dtype.itemsize <= 4 * MAX_WORD_BYTES:
        raise damaged(f"array {shown(name)} has items of {stored.dtype.itemsize} bytes")
    if stored.shape[0] != rows:
        raise Fault(
            f"array {shown(name)} has {stored.shape[0]} rows and the vectors have {rows}; "
            "save arrays of one length"
        )


def read_slices(stored: Stored, rows: int) -> Generator[NDArray[Any], None, None]:
    total = stored.shape[0]
    with ExitStack() as stack:
        stream = stack.enter_context(stored.open())
        if stored.by_column and not isinstance(stream, io.BufferedReader):
            # Each slice has a part in every column, and a zipped stream cannot jump back.
            unzipped = stack.enter_context(tempfile.TemporaryFile())
            declared = stored.header_bytes + total * stored.width * stored.dtype.itemsize
            while unzipped.tell() <= declared and (block := stream.read(CHUNK_BYTES)):
                unzipped.write(block)
            unzipped.seek(0)
            stream = unzipped

        def read(start: int, count: int) -> NDArray[Any]:
            size = stored.dtype.itemsize
            if stored.by_column:
                stream.seek(min(stored.header_bytes + start * size, stream.seek(0, io.SEEK_END)))
            data = stream.read(count * size)
            if len(data) < count * size:
                raise EOFError(f"an array ends before the {total} rows that it declares")
            return np.frombuffer(data, stored.dtype)

        stream.read(stored.header_bytes)
        for done in range(0, total, rows):
            count = min(rows, total - done)
            if stored.by_column:
                part = np.stack([read(n * total + done, count) for n in range(stored.width)], 1)
            else:
                part = read(done * stored.width, count * stored.width)
            # Reading to the end is what makes gzip and zip compare their checksums.
            if done + count == total and stream.read(1):
                raise EOFError(f"an array goes on after the {total} rows that it declares")
            yield part.reshape(count, *stored.shape[1:])


def to_arrow(part: NDArray[Any]) -> pa.Array:
    part = part.astype(part.dtype.newbyteorder("="), copy=False)
    if part.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(part.ravel()), part.shape[1])
    if part.dtype.kind == "U" and part.view(np.uint32).max() > 0x10FFFF:
        raise UnicodeError("a word is not Unicode")
    # Arrow's own conversion would end a word at its first NUL.
    return pa.array(part.tolist(), pa.binary()) if part.dtype.kind in "US" else pa.array(part)


def _empty_as_null(words: pa.Array) -> pa.Array:
    """NumPy has no null, so beside ids an empty word means none."""
    return pc.if_else(pc.equal(words, b""), None, words) if words.type == pa.binary() else words
