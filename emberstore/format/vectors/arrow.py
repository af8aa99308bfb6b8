"""Parquet and Arrow IPC files."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from emberstore.format.precision import ENCODING_KEY

from .columns import Column, choose_layout
from .declared import check_ipc, check_parquet
from .errors import Fault, decoding, shown
from .source import (
    CHUNK_BYTES,
    METADATA_KEY,
    Chunk,
    Options,
    Source,
    positions_after,
    rows_per_chunk,
)

# Given column names and a row limit, yields batches and the progress after each.
Batches = Generator[tuple[pa.RecordBatch, tuple[int, int]], None, None]
Scan = Callable[[Sequence[str], int], Batches]

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def open_parquet(path: Path, options: Options) -> Source:
    check_parquet(path)
    with decoding():
        schema = pq.read_schema(path)
    return _open(schema, partial(scan_parquet, path), options)


def open_ipc(path: Path, options: Options) -> Source:
    check_ipc(path)
    with decoding(), pa.memory_map(str(path)) as file:
        schema = ipc_reader(file).schema
    return _open(schema, partial(scan_ipc, path), options)


def scan_parquet(path: Path, names: Sequence[str], rows: int) -> Batches:
    # These settings read a row group page by page, however large it is.
    with pq.ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    ) as file:
        done = 0
        for batch in file.iter_batches(rows, columns=names, use_threads=False):
            done += len(batch)
            yield batch, (done, file.metadata.num_rows)


def scan_ipc(path: Path, names: Sequence[str], rows: int) -> Batches:
    with pa.memory_map(str(path)) as mapped, pa.OSFile(str(path)) as plain:
        reader = ipc_reader(mapped)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            count = reader.num_record_batches
            # Mapped pages count as the process's memory, so map only batches too large to copy.
            if mapped.size() < count * 16 * CHUNK_BYTES:
                reader = ipc_reader(plain)
            batches = ((reader.get_batch(n), (n + 1, count)) for n in range(count))
        else:
            batches = ((batch, (mapped.tell(), mapped.size())) for batch in reader)
        for batch, progress in batches:
            batch = batch.select(names)
            batch.validate(full=True)  # IPC trusts the offsets in the file
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows), progress


def ipc_reader(file: pa.NativeFile) -> pa.RecordBatchReader:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _open(schema: pa.Schema, scan: Scan, options: Options) -> Source:
    with decoding():
        layout, notes = choose_layout([_describe(field, scan) for field in schema], options)
    types = {}
    for name in (name for part in layout.values.values() for name in part.columns):
        stored = schema.field(name).type
        types[name] = stored.value_type if isinstance(stored, _LISTS) else stored
        if not _is_numeric(types[name]):
            raise Fault(f"column {shown(name)} does not hold numbers; pass vector_columns=")
        if ENCODING_KEY in (schema.field(name).metadata or {}):
            raise Fault(
                f"column {shown(name)} holds a snapshot's packed values, not plain numbers; "
                "restore the snapshot's folder, or export its table first"
            )
    names = layout.columns
    rows = rows_per_chunk(8 * (sum(part.width for part in layout.values.values()) + 8))

    def chunks() -> Iterator[Chunk]:
        done = 0
        with closing(scan(names, rows)) as batches:
            while True:
                with decoding(done + 1):
                    batch, progress = next(batches, (None, (0, 0)))
                if batch is None:
                    return
                columns = {name: _plain(batch[name]) for name in names}
                yield Chunk(positions_after(done, len(batch)), columns, progress)
                done += len(batch)

    metadata = (schema.metadata or {}).get(METADATA_KEY)
    return Source(layout, chunks, pa.float64() in types.values(), metadata, notes)


def _describe(field: pa.Field, scan: Scan) -> Column:
    stored = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if _is_numeric(stored):
        return Column(field.name, "integer" if pa.types.is_integer(stored) else "float")
    if stored in _TEXT + _BYTES:
        return Column(field.name, "text")
    if not (isinstance(stored, _LISTS) and _is_numeric(stored.value_type)):
        return Column(field.name, "other")
    if pa.types.is_fixed_size_list(stored):
        return Column(field.name, "list", stored.list_size)
    with closing(scan([field.name], 64)) as batches:
        lists = (values for batch, _ in batches for values in batch[0] if values.is_valid)
        return Column(field.name, "list", next(map(len, lists), 0))


def _is_numeric(stored: pa.DataType) -> bool:
    return bool(pa.types.is_integer(stored) or pa.types.is_floating(stored))


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
