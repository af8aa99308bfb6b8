"""Parquet, Arrow IPC, .npz and safetensors. Words are strings, unless one is not UTF-8."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from .arrow import Batches, scan_ipc, scan_parquet
from .convert import first, is_utf8, matches
from .errors import Fault, unwritable_word
from .safetensors import DTYPES
from .source import METADATA_KEY, rows_per_chunk

# Readers limit the footer, which lists every group. A terabyte is 8,192 groups of this size.
ROW_GROUP_BYTES = 128 << 20


def write_parquet(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    _write_with_strings(path, schema, batches, _fill_parquet, scan_parquet)


def write_ipc(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    _write_with_strings(path, schema, batches, _fill_ipc, scan_ipc)


def _write_with_strings(
    path: Path,
    schema: pa.Schema,
    batches: Iterator[pa.RecordBatch],
    fill: Callable[[Path, pa.Schema, Iterable[pa.RecordBatch]], None],
    scan: Callable[[Path, Sequence[str], int], Batches],
) -> None:
    """Write words as strings, and start again in bytes at the first that is not one."""
    if "word" not in schema.names:
        fill(path, schema, batches)
        return
    refused = []
    rows = 1

    def while_utf8() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in batches:
            if not is_utf8(batch["word"]):
                refused.append(batch)
                return
            rows = max(rows, len(batch))
            yield batch

    place = schema.get_field_index("word")
    fill(path, schema.set(place, pa.field("word", pa.string())), while_utf8())
    if refused:
        earlier = scan(path.rename(path.with_name("strings")), schema.names, rows)
        fill(path, schema, chain((batch for batch, _ in earlier), refused, batches))


def _fill_ipc(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.cast(schema))


def _fill_parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    # Ids and floats seldom repeat, so a dictionary would only cost time.
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_page_checksum=True) as writer:
        group: list[pa.RecordBatch] = []
        size = 0
        for batch in chain(batches, [None]):
            if batch is not None:
                group.append(batch.cast(schema))
                size += batch.nbytes
            if group and (batch is None or size >= ROW_GROUP_BYTES):
                rows = sum(map(len, group))
                writer.write_table(pa.Table.from_batches(group), row_group_size=max(rows, 1))
                group, size = [], 0


class _Array(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Iterable[NDArray[Any]]


def write_npz(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    if METADATA_KEY.decode() in schema.names:
        raise Fault(f"an .npz file keeps the name {METADATA_KEY.decode()}; write Parquet")
    arrays = _as_arrays(path, schema, batches, unicode=True)
    if (metadata := (schema.metadata or {}).get(METADATA_KEY)) is not None:
        data = np.frombuffer(metadata, np.uint8)
        arrays.append(_Array(METADATA_KEY.decode(), data.dtype, data.shape, [data]))
    with zipfile.ZipFile(path, "w") as archive:
        for array in arrays:
            _add_array(archive, *array)


def write_safetensors(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    if "__metadata__" in schema.names:
        raise Fault("a safetensors file keeps the name __metadata__; write Parquet")
    arrays = _as_arrays(path, schema, batches, unicode=False)
    header: dict[str, Any] = {array.name: None for array in arrays}
    if (metadata := (schema.metadata or {}).get(METADATA_KEY)) is not None:
        header["__metadata__"] = {METADATA_KEY.decode(): metadata.decode("latin-1")}
    arrays.sort(key=lambda array: -array.dtype.alignment)  # Then each can be mapped in place.
    names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    for name, dtype, shape, _ in arrays:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        kind, shape = ("U8", (*shape, dtype.itemsize)) if name == "word" else (names[dtype], shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(part.view(np.uint8).data for array in arrays for part in array.parts)


def _as_arrays(
    path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch], *, unicode: bool
) -> list[_Array]:
    """An array for each column. Its header needs the row count, so rows wait in an Arrow file."""
    rows, word_width = 0, 1

    def measured() -> Iterator[pa.RecordBatch]:
        nonlocal rows, word_width, unicode
        for batch in batches:
            rows += len(batch)
            if "word" in schema.names:
                if (row := first(matches(batch["word"], r"|.*\x00"))) is not None:
                    cause = "is empty or ends in NUL, which a padded array cannot hold"
                    raise unwritable_word(batch, row, cause, "Parquet or Arrow")
                word_width = max(word_width, pc.max(pc.binary_length(batch["word"])).as_py() or 0)
                unicode = unicode and is_utf8(batch["word"])
            yield batch

    def array(field: pa.Field) -> _Array:
        shape = (rows, field.type.list_size) if pa.types.is_nested(field.type) else (rows,)
        if field.name == "word":
            dtype = np.dtype(f"{'U' if unicode else 'S'}{word_width}")
        else:
            dtype = np.asarray(pa.array([], getattr(field.type, "value_type", field.type))).dtype
        scanned = scan_ipc(spool, [field.name], rows_per_chunk(dtype.itemsize))
        return _Array(field.name, dtype, shape, (_to_numpy(b[0], dtype) for b, _ in scanned))

    _fill_ipc(spool := path.with_name("rows"), schema, measured())
    return list(map(array, schema))


def _to_numpy(column: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "US":
        words = column.fill_null(b"").cast(pa.string() if dtype.kind == "U" else pa.binary())
        return np.array(words.to_pylist(), dtype)
    return np.asarray(column.flatten() if pa.types.is_nested(column.type) else column)


def _add_array(
    archive: zipfile.ZipFile,
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    parts: Iterable[NDArray[Any]],
) -> None:
    entry = zipfile.ZipInfo(f"{name}.npy")
    if dtype.kind in "US":  # padded to the longest word, so mostly zeros
        entry.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        npy_format.write_array_header_1_0(member, header)
        for part in parts:
            member.write(part.view(np.uint8).data)
