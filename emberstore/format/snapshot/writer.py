"""Writing a snapshot: a folder that appears whole or not at all, and never in place of another."""

import contextlib
import dataclasses
import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from emberstore._base.files import FileEntry, storage_errors, sync, sync_way_to, write_synced
from emberstore._base.folders import draft_folder
from emberstore._base.record import Chunk, Records, joined
from emberstore._base.threads import Background
from emberstore.format import envelope
from emberstore.format.layout import to_arrow
from emberstore.format.shards import WHOLE, Shard
from emberstore.format.snapshot.manifest import (
    KINDS,
    MANIFEST,
    UNFINISHED_SUFFIX,
    ArrowFile,
    Form,
    Manifest,
    SavedTable,
    schema_of,
)
from emberstore.format.streams import ID, TableStream, about_table
from emberstore.format.words import WordBatch, in_batches_of, remembered

FILE_BYTES = 32 << 20
DELTA_FILE_BYTES = 4 << 20  # reading a chain holds one file of each delta in memory
_BATCH_BYTES = 1 << 20
_WORDS_PER_BATCH = 1024  # even the longest words then fit in a file
_EXTRA = "extra.msgpack"


def write(
    folder: Path, manifest: Manifest, tables: Iterable[TableStream], extra: bytes | None
) -> None:
    """Write and sync everything. `manifest` has all but its tables and extra."""
    saved = write_tables(folder, tables, manifest.form)
    finish(folder, dataclasses.replace(manifest, world_size=1), saved, extra)


def write_tables(
    folder: Path, tables: Iterable[TableStream], form: Form, shard: Shard = WHOLE
) -> list[SavedTable]:
    """Write and sync one rank's files."""
    saver = _Saver(folder, shard)
    try:
        return [
            _write_table(n, _in_form(table, form), form, saver) for n, table in enumerate(tables)
        ]
    finally:
        if saver.last:
            saver.last.wait()  # a failed snapshot's folder cannot be removed under a write


def finish(
    folder: Path, manifest: Manifest, tables: Iterable[SavedTable], extra: bytes | None
) -> None:
    """Write the extra and the manifest, once all ranks' files are there."""
    saved = {table.info.name: table for table in tables}
    entry = None
    if extra is not None:
        write_synced(folder / _EXTRA, extra)
        entry = FileEntry.of(_EXTRA, extra)
    manifest = dataclasses.replace(manifest, tables=saved, extra=entry)
    write_synced(folder / MANIFEST, envelope.seal(Manifest.KIND, manifest.to_data()))
    sync(folder)


class _Saver:
    """Encodes, checksums and syncs one file in the background while the next is gathered."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._folder, self.shard = folder, shard
        self.last: Background[ArrowFile] | None = None

    def __call__(self, name: str, kind: str, table: pa.Table) -> Background[ArrowFile]:
        if self.last:
            self.last.result()
        self.last = Background(self._save, name, kind, table)
        return self.last

    def _save(self, name: str, kind: str, table: pa.Table) -> ArrowFile:
        def encode(sink: Any) -> None:
            with pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_table(table)

        ruler = pa.MockOutputStream()
        encode(ruler)
        data = pa.allocate_buffer(ruler.size())
        encode(pa.FixedSizeBufferWriter(data))
        write_synced(self._folder / name, data)
        return ArrowFile(name, data.size, zlib.crc32(data), kind, len(table), self.shard.rank)


class _Series:
    """One table's files of one kind. Their bytes do not depend on how the records come in."""

    def __init__(
        self,
        schema: pa.Schema,
        file_bytes: int,
        save: Callable[[int, pa.Table], Background[ArrowFile]],
    ) -> None:
        self.schema = schema
        self.files: list[Background[ArrowFile]] = []
        self._file_bytes, self._save = file_bytes, save
        self._batches: list[pa.RecordBatch] = []
        self._small: list[pa.RecordBatch] = []
        self._records: list[Records] = []
        self._bytes = self._small_bytes = self._count = 0

    def add_records(self, records: Records) -> None:
        size = max(1, _BATCH_BYTES // records.itemsize)
        while len(records):
            part, records = records[: size - self._count], records[size - self._count :]
            self._records.append(part)
            self._count += len(part)
            if self._count == size:
                self._end_batch()
            elif len(self._records) >= 1024:  # a delta gets a few rows from each chunk
                self._records = [joined(self._records)]
            if self._bytes >= self._file_bytes:
                self.end_file()

    def add(self, batch: pa.RecordBatch) -> None:
        step = max(1, 2 * _BATCH_BYTES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            self._small.append(batch.slice(start, step))
            self._small_bytes += self._small[-1].nbytes
            if self._small_bytes >= _BATCH_BYTES or len(self._small) >= 1024:
                self._end_batch()
            if self._bytes >= self._file_bytes:
                self.end_file()

    def end_file(self, *, even_if_empty: bool = False) -> None:
        self._end_batch()
        if self._batches or even_if_empty:
            table = pa.Table.from_batches(self._batches, self.schema)
            self._batches, self._bytes = [], 0
            self.files.append(self._save(len(self.files), table))

    def _end_batch(self) -> None:
        if parts := self._records:
            batch = to_arrow(parts[0] if len(parts) == 1 else joined(parts), self.schema)
            self._batches.append(batch)
            self._records, self._count, self._bytes = [], 0, self._bytes + batch.nbytes
        if self._small:
            small = self._small
            self._batches.append(small[0] if len(small) == 1 else pa.concat_batches(small))
            self._bytes += self._small_bytes
            self._small, self._small_bytes = [], 0


def _in_form(table: TableStream, form: Form) -> TableStream:
    source, settings = table.info.settings.layout, form.settings_for(table.info.settings)

    def converted(chunk: Chunk) -> Chunk:
        with about_table(table.info.name):
            rows = settings.layout.converted(chunk.rows, source)
        return Chunk(rows, chunk.counters if form.with_state else chunk.counters[:0])

    waiting = table.info.waiting if form.with_state else 0
    info = dataclasses.replace(table.info, settings=settings, waiting=waiting)
    return table._replace(info=info, chunks=map(converted, table.chunks))


def _write_table(number: int, table: TableStream, form: Form, saver: _Saver) -> SavedTable:
    def series_of(kind: str) -> _Series:
        # The number keeps "a" apart from "A" on filesystems that do not.
        stem = f"{number:03}-{table.info.name}-{kind}"
        stem += "" if saver.shard == WHOLE else f"-{saver.shard.rank:05}"
        return _Series(
            schema_of(kind, table.info.settings, form),
            FILE_BYTES if table.whole else DELTA_FILE_BYTES,
            lambda part, contents: saver(f"{stem}-{part:05}.arrow", kind, contents),
        )

    rows, counters, deleted, words, learned, forgotten = all_series = [
        series_of(kind) for kind in KINDS
    ]
    for chunk in table.chunks:
        for series, records in zip((rows, counters), chunk, strict=True):
            series.add_records(records)
    rows.end_file(even_if_empty=table.whole and not rows.files)  # it gives the columns
    for ids in table.deletions:
        deleted.add_records(ids.view(ID))
    for batch in table.words if saver.shard.rank == 0 else ():  # every rank has them all
        words.add(batch)

    def listing_forgotten(changes: WordBatch) -> WordBatch:
        forgotten.add_records(changes.ids[changes.forgotten].view(ID))
        return changes

    for kept in in_batches_of(_WORDS_PER_BATCH, remembered(map(listing_forgotten, table.learned))):
        learned.add(kept.to_arrow(learned.schema))
    for series in all_series:
        series.end_file()
    files = tuple(file.result() for series in all_series for file in series.files)
    return SavedTable(table.info, table.whole, files, table.all_learned)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, which takes its name if the block ends well."""
    with draft_for(path) as draft, storage_errors(f"write {path}", but=(FileExistsError,)):
        yield draft
        publish(draft, path.resolve())


@contextlib.contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, which is removed unless the block publishes it."""
    refuse_taken(path)
    with contextlib.ExitStack() as stack:
        with storage_errors(f"write {path}"):
            parent = path.resolve().parent
            parent.mkdir(parents=True, exist_ok=True)
            draft = stack.enter_context(draft_folder(parent, ".", UNFINISHED_SUFFIX))
        yield draft


def publish(draft: Path, path: Path) -> None:
    refuse_taken(path)
    draft.rename(path)  # this fails if a folder with files in it has just taken the name
    sync_way_to(path)


def refuse_taken(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(errno.EEXIST, "A snapshot never overwrites anything", str(path))
