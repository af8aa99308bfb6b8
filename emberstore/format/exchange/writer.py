"""Writing: check the rows, and make the file appear whole or not at all."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from emberstore._base.files import sync, sync_way_to
from emberstore._base.folders import draft_folder
from emberstore._base.threads import Background

from . import write_binary, write_text
from .columns import RESERVED_NAMES
from .convert import first
from .errors import Fault, naming, shown
from .formats import TEXT_FORMATS, WRITABLE_FORMATS, format_for
from .source import COUNTERS, check_dim, rows_per_chunk

# A writer may keep scratch files beside the one it is given: the whole folder is removed.
_WRITERS: dict[str, Callable[[Path, pa.Schema, Iterator[pa.RecordBatch]], None]] = {
    "parquet": write_binary.write_parquet,
    "arrow": write_binary.write_ipc,
    "npz": write_binary.write_npz,
    "safetensors": write_binary.write_safetensors,
    "csv": partial(write_text.write_delimited, delimiter=","),
    "tsv": partial(write_text.write_delimited, delimiter="\t"),
    "word2vec": write_text.write_word2vec,
}


def write_vectors(
    path: str | os.PathLike[str],
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    *,
    format: str | None = None,
    force: bool = False,
) -> int:
    """Write `batches` to `path`, and return the number of rows.

    `schema` has `id` and `vector`, and may have `word`, `count`, `last_seen` and fixed-size lists
    of optimizer state. Raises `FileExistsError` if `path` exists and `force` is false, and
    `VectorFileError` if the file would not read back as these rows.
    """
    path = Path(path)
    format = format_for(path, format)
    schema = _in_file_order(schema)
    rows = 0

    def checked() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        step = rows_per_chunk(8 * sum(getattr(field.type, "list_size", 1) for field in schema))
        for batch in batches:
            for start in range(0, len(batch), step):
                part = batch.slice(start, step).select(schema.names)
                _check_finite(part)
                rows += len(part)
                yield part

    with naming(path):
        check_dim(schema.field("vector").type.list_size)
        _check_target(path, format, force)
        with draft_folder(path.parent, ".emberstore-", ".partial") as scratch:
            draft = Path(scratch, "draft.gz" if _names_gzip(path) else "draft")
            _WRITERS[format](draft, schema, _syncing(draft, checked()))
            _publish(draft, path, force)
    return rows


def _in_file_order(schema: pa.Schema) -> pa.Schema:
    expected = {"id": pa.int64(), "word": pa.binary()} | dict.fromkeys(COUNTERS, pa.int64())
    if not {"id", "vector"} <= set(schema.names) or "position" in schema.names:
        raise ValueError("the schema must have an id and a vector column, and no position")
    for field in schema:
        if field.name in expected:
            fits = field.type == expected[field.name]
        else:
            is_list = pa.types.is_fixed_size_list(field.type)
            fits = is_list and pa.types.is_floating(field.type.value_type)
        if not fits:
            raise ValueError(f"column {field.name!r} cannot have type {field.type}")
    names = [name for name in RESERVED_NAMES if name in schema.names]
    names += [name for name in schema.names if name not in RESERVED_NAMES]
    return pa.schema([schema.field(name) for name in names], schema.metadata)


def _names_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _check_target(path: Path, format: str, force: bool) -> None:
    if format not in WRITABLE_FORMATS:
        raise Fault(f"{format} is only read; write one of {', '.join(WRITABLE_FORMATS)}")
    if _names_gzip(path) and format not in TEXT_FORMATS:
        raise Fault(f"only text formats are gzipped; leave .gz off the name of a {format} file")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if not force:
        _refuse_existing(path)
    elif path.exists() and not path.is_file():
        raise Fault("this is a folder or a device; name a file")


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


def _check_finite(batch: pa.RecordBatch) -> None:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_fixed_size_list(column.type):
            values = column.flatten().to_numpy(zero_copy_only=False)
            if (bad := first(~np.isfinite(values))) is not None:
                raise Fault(
                    f"{shown(name)} of id {batch['id'][bad // column.type.list_size]} holds "
                    f"{values[bad]} as {values.dtype}; correct or delete the row, or write a "
                    "wider dtype"
                )


def _syncing(draft: Path, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Keep the disk busy while the file is written, so that little is left for the last sync."""

    def sync_so_far() -> None:
        with contextlib.suppress(FileNotFoundError):  # some writers begin in another file
            sync(draft)

    syncer: Background[None] | None = None
    for batch in batches:
        yield batch
        if not (syncer and syncer.running):
            if syncer:
                syncer.result()  # the system reports a failed write to one sync only
            syncer = Background(sync_so_far)
    if syncer:
        syncer.result()


def _publish(draft: Path, path: Path, force: bool) -> None:
    sync(draft)
    if force:
        draft.replace(path)
    else:
        try:
            os.link(draft, path)  # unlike a rename, fails if the name was taken meanwhile
        except OSError:  # or if the file system has no hard links
            _refuse_existing(path)
            draft.replace(path)
    sync_way_to(path)
