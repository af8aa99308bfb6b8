"""Parquet and Arrow IPC files."""

import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from emberstore.format.precision import ENCODING_KEY

from . import spark
from .columns import describe_text
from .declared import check_ipc, check_parquet
from .errors import Fault, damaged, decoding, shown
from .source import (
    CHUNK_BYTES,
    MAX_STATE_VALUES,
    METADATA_KEY,
    Chunk,
    Column,
    Frame,
    Options,
    positions_after,
    rows_per_chunk,
)

# Given column names and a row limit, a `Scan` yields batches and the progress after each.
Batches = Generator[tuple[pa.RecordBatch, tuple[int, int]], None, None]
Scan = Callable[[Sequence[str], int], Batches]

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_WRAPPERS = (pa.DictionaryType, pa.RunEndEncodedType)
_SAMPLE_ROWS = 64


def open_parquet(path: Path, options: Options) -> Frame:
    check_parquet(path, 2**31 if options.is_trace else MAX_STATE_VALUES)
    with decoding(), pq.ParquetFile(path, arrow_extensions_enabled=True) as file:
        return _open(file.schema_arrow, partial(scan_parquet, path), options)


def open_ipc(path: Path, options: Options) -> Frame:
    check_ipc(path)
    with decoding(), pa.memory_map(str(path)) as file:
        return _open(_ipc_reader(file).schema, partial(scan_ipc, path), options)


def scan_parquet(path: Path, names: Sequence[str], rows: int) -> Batches:
    # These settings read a row group page by page, however large it is.
    settings = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
    with pq.ParquetFile(path, arrow_extensions_enabled=True, **settings) as file:
        done = 0
        for batch in file.iter_batches(rows, columns=names, use_threads=False):
            done += len(batch)
            yield batch, (done, file.metadata.num_rows)


def scan_ipc(path: Path, names: Sequence[str], rows: int) -> Batches:
    with pa.memory_map(str(path)) as mapped, pa.OSFile(str(path)) as plain:
        reader = _ipc_reader(mapped)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            count = reader.num_record_batches
            # Mapped pages count as the process's memory, so map only batches too large to copy.
            if mapped.size() < count * 16 * CHUNK_BYTES:
                reader = _ipc_reader(plain)
            batches = ((reader.get_batch(n), (n + 1, count)) for n in range(count))
        else:
            batches = ((batch, (mapped.tell(), mapped.size())) for batch in reader)
        for batch, progress in batches:
            batch = batch.select(names)
            batch.validate(full=True)  # IPC trusts the offsets in the file.
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows), progress


def _ipc_reader(file: pa.NativeFile) -> pa.RecordBatchReader:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _open(schema: pa.Schema, scan: Scan, options: Options) -> Frame:
    columns, uses = [_by_type(field.name, field.type) for field in schema], Counter(schema.names)
    ranges: dict[str, range] = {}
    if not options.is_trace:
        if packed := [field.name for field in schema if ENCODING_KEY in (field.metadata or {})]:
            raise Fault(
                f"column {shown(packed[0])} holds a snapshot's packed values, not plain numbers; "
                "restore the snapshot's folder, or export its table first"
            )
        names = [c.name for c in columns if uses[c.name] == 1 and c.kind not in ("float", "other")]
        with closing(scan(names, _SAMPLE_ROWS)) as batches:
            top, _ = next(batches, (None, None)) if names else (None, None)
        if top is not None:
            columns = [_by_rows(c, top[c.name]) if c.name in names else c for c in columns]
        stored, ranges = _pandas_index(schema, columns)
        columns = [column._replace(is_index=column.name in stored) for column in columns]
        columns += [Column(name, "integer", is_index=True) for name in ranges]

    def chunks(wanted: Sequence[Column]) -> Iterator[Chunk]:
        stored = [column for column in wanted if column.name not in ranges]
        if repeated := [column.name for column in stored if uses[column.name] > 1]:
            raise Fault(f"several columns are named {shown(repeated[0])}; rename them")
        done, rows = 0, rows_per_chunk(8 * (sum(column.width for column in wanted) + 7))
        index = {column.name: ranges[column.name] for column in wanted if column.name in ranges}
        with closing(scan([column.name for column in stored], rows)) as batches:
            while True:
                with decoding(done + 1):
                    batch, progress = next(batches, (None, (0, 0)))
                    if batch is None:
                        break
                    cells = {c.name: plain(batch[c.name], c.width) for c in stored}
                steps = np.arange(done, done + len(batch))
                cells |= {name: pa.array(r.start + r.step * steps) for name, r in index.items()}
                yield Chunk(positions_after(done, len(batch)), cells, progress)
                done += len(batch)
        if any(len(labels) != done for labels in index.values()):
            raise Fault("rows were added or dropped after pandas saved the index; pass key_column=")

    return Frame(columns, chunks, options, metadata=(schema.metadata or {}).get(METADATA_KEY))


def _pandas_index(schema: pa.Schema, columns: list[Column]) -> tuple[list[Any], dict[str, range]]:
    """The stored columns of the index, and an index in even steps, which is only described."""
    try:
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = {
            "__index_level_0__" if i["name"] is None else str(i["name"]): labels
            for i in index
            if isinstance(i, dict) and len(labels := range(i["start"], i["stop"], i["step"]))
            if max(map(abs, (labels.start, labels.stop, labels.step))) < 2**63
        }
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise damaged("what pandas recorded of its index cannot be read") from None
    # With no name, it is the key only if it was set and nothing else can be.
    has_keys = any(column.kind in ("integer", "text") and column.width < 2 for column in columns)
    if has_keys or ranges.get("__index_level_0__", range(1))[:2] in (range(1), range(2)):
        ranges.pop("__index_level_0__", None)
    return list(index), {name: r for name, r in ranges.items() if name not in schema.names}


def _by_type(name: str, stored: pa.DataType) -> Column:
    if isinstance(stored, _WRAPPERS):
        return _by_type(name, stored.value_type)
    is_matrix = isinstance(stored, pa.FixedShapeTensorType) and sum(n > 1 for n in stored.shape) > 1
    if isinstance(stored, pa.BaseExtensionType) and not is_matrix:
        return _by_type(name, stored.storage_type)
    if spark.is_vector(stored):
        return _by_type(name, stored["values"].type)
    if isinstance(stored, LISTS) and not isinstance(stored.value_type, _WRAPPERS):
        if (item := _by_type(name, stored.value_type)).kind in ("integer", "float"):
            return item._replace(kind="list", width=getattr(stored, "list_size", 0))
    elif pa.types.is_integer(stored) or (pa.types.is_decimal(stored) and not stored.scale):
        return Column(name, "integer", stores_integers=True)
    elif pa.types.is_floating(stored) or pa.types.is_decimal(stored):
        return Column(name, "float", fractions=True, float64=stored == pa.float64())
    elif _is_text(stored):
        return Column(name, "text", 0)
    # Floats in a shape that is not known may still be what the user meant for the vector.
    has_floats = any(word in str(stored) for word in ("float", "double"))
    return Column(name, "other", 1 + has_floats, has_floats)


def _is_text(stored: pa.DataType) -> bool:
    return not pa.types.is_nested(stored) and any(k in str(stored) for k in ("string", "binary"))


def _by_rows(column: Column, top: pa.Array) -> Column:
    if column.kind == "list":
        if pa.types.is_struct(top.type):
            sizes = spark.sizes(top)
        else:
            sizes = pc.list_value_length(plain(top)).drop_null().to_pylist()
        return column._replace(width=column.width or next(iter(sizes), 1))
    texts = plain(top).drop_null().to_pylist()
    cells = [t.decode(errors="replace").strip() if isinstance(t, bytes) else str(t) for t in texts]
    found = describe_text(column.name, [cell for cell in cells if cell] or ["?"])
    if found.kind == "float":  # Keys such as "1.5" are saved as text on purpose.
        return column._replace(width=1)
    return found._replace(stores_integers=column.stores_integers)


def plain(cells: pa.Array, width: int = 0) -> pa.Array:
    """The same values, without what wraps them, and with all text as binary."""
    if isinstance(cells.type, pa.DictionaryType):
        return plain(cells.dictionary, width).take(cells.indices)
    if isinstance(cells.type, pa.RunEndEncodedType):
        return plain(pc.run_end_decode(cells), width)
    if isinstance(cells.type, pa.UuidType):
        words = [raw and str(uuid.UUID(bytes=raw)) for raw in cells.storage.to_pylist()]
        return pa.array(words, pa.binary())
    if isinstance(cells.type, pa.BaseExtensionType):
        return plain(cells.storage, width)
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())
    if width and spark.is_vector(cells.type):
        return spark.to_lists(cells, width)
    return cells.cast(pa.binary()) if _is_text(cells.type) else cells
