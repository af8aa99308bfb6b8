"""One table of a store or a snapshot as a file that other programs read."""

import json
import os
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore._base.record import select
from emberstore.format.exchange import write_vectors
from emberstore.format.layout import values_of
from emberstore.format.streams import WORDS_SCHEMA, Meter, Progress, TableInfo
from emberstore.store.sources import open_source

_DTYPES = ("float16", "float32", "float64")


def export_table(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    table: str | None = None,
    format: str | None = None,
    min_count: int = 0,
    dtype: str | None = None,
    with_state: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> int:
    """Write a table's rows in the order of their ids, and return how many were written.

    `source` is a snapshot, a delta, or a store, which is read at its last commit and may be
    training meanwhile. `table` may be left out if there is only one. The file has `id`, `vector`
    and, if the table has words, `word`. `with_state` adds `count`, `last_seen`, the
    optimizer's state and, where the format has room, the table's settings.

    `format` is by default told from the suffix of `out`, and `force` overwrites that file.
    `min_count` leaves out rows that were looked up fewer times, and `dtype` is the float type of
    the vectors. `progress` is called with (done, total).
    """
    min_count = checks.integer("min_count", min_count, 0)
    if dtype not in (None, *_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {checks.show(dtype)}")
    with open_source(checks.path("source", source)) as opened:
        opened.require_unsharded()
        names = list(opened.tables)
        if table not in names and not (table is None and len(names) == 1):
            raise ValueError(
                f"{source} has the tables {names}; choose one with table="
                if names
                else f"{source} has no tables; a store shows only what it has committed"
            )
        stream = opened.stream(table or names[0])
        layout, fallback_id = stream.info.settings.layout, stream.info.settings.fallback_id
        stored = layout.wide.schema
        columns = stored if with_state else pa.schema([stored.field("id"), stored.field("vector")])

        def batches() -> Iterator[pa.RecordBatch]:
            for rows, _ in Meter(progress, [stream.info]).watch(stream.chunks):
                wanted = rows["count"] >= min_count
                if fallback_id is not None:  # it stands for the rest, and their uses do not count
                    wanted |= rows["id"] == fallback_id
                kept = select(rows, wanted) if min_count else rows
                if len(kept):
                    yield _in_dtype(layout.readable(kept, columns), dtype)

        schema = _in_dtype(pa.RecordBatch.from_pylist([], columns), dtype).schema
        if with_state:
            schema = schema.with_metadata({b"emberstore": _describe(stream.info)})
        if has_words := stream.info.all_words:
            schema = schema.append(WORDS_SCHEMA.field("word"))
        exported = _with_words(batches(), stream.all_words()) if has_words else batches()
        path = checks.path("out", out)
        with storage_errors(f"write {path}", but=(FileExistsError, FileNotFoundError)):
            return write_vectors(path, schema, exported, format=format, force=force)


def _describe(info: TableInfo) -> bytes:
    return json.dumps({"settings": info.settings.to_data(), "updates": info.updates}).encode()


def _in_dtype(batch: pa.RecordBatch, dtype: str | None) -> pa.RecordBatch:
    """Only the vectors are converted: most optimizer state would not survive float16."""
    if dtype is None:
        return batch
    with np.errstate(over="ignore"):  # the writer names the row
        values = values_of(batch["vector"]).astype(dtype)
    column = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    return batch.set_column(batch.schema.get_field_index("vector"), "vector", column)


def _with_words(
    batches: Iterable[pa.RecordBatch], words: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Join two streams that are both in the order of their ids."""
    words = iter(words)
    current = next(words, None)
    for batch in batches:
        matches, last_id = [], batch["id"][-1].as_py()
        while current is not None:
            matches.append(current.filter(pc.is_in(current["id"], batch["id"])))
            if current["id"][-1].as_py() > last_id:
                break
            current = next(words, None)
        found = pa.Table.from_batches(matches, WORDS_SCHEMA)
        column = found["word"].take(pc.index_in(batch["id"], found["id"].combine_chunks()))
        yield batch.append_column("word", column.combine_chunks())
