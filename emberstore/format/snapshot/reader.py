"""Reading one snapshot's files. Each is checked whole before any of it is used."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base.record import HEADER, Records
from emberstore._base.threads import Background
from emberstore.errors import CorruptionError
from emberstore.format import extra as extra_format
from emberstore.format import ipc
from emberstore.format.layout import from_arrow, values_of
from emberstore.format.precision import is_finite
from emberstore.format.settings import TableSettings
from emberstore.format.snapshot.manifest import ArrowFile, Manifest, schema_of
from emberstore.format.streams import ID, chunk_records
from emberstore.format.words import MAX_WORD_BYTES


class Snapshot(NamedTuple):
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Snapshot":
        return cls(folder, Manifest.read(folder))

    def extra(self) -> bytes | None:
        entry = self.manifest.extra
        if entry is None:
            return None
        data = entry.read_bytes(self.folder)
        if not extra_format.is_valid(data):
            raise CorruptionError(f"{self.folder / entry.name} is not valid msgpack")
        return data

    def batches(self, table: str, kind: str, rank: int = 0) -> Iterator[pa.RecordBatch]:
        """A table's batches of one kind and rank, whose ids ascend throughout."""
        saved, last_id = self.manifest.tables[table], None
        schema = schema_of(kind, saved.info.settings, self.manifest.form)
        # The files of many deltas or ranks are open at once, so those are not read ahead.
        ahead = saved.whole and self.manifest.world_size == 1
        for file, data in self._load(saved.files_of(kind, rank), ahead=ahead):
            try:
                for batch in _decode(data, file, schema):
                    last_id = _check_values(batch, saved.info.settings, kind, last_id)
                    yield batch
            except (pa.ArrowException, ValueError) as error:
                raise CorruptionError(f"{self.folder / file.name} is not valid: {error}") from None

    def records(self, table: str, kind: str, rank: int) -> Iterator[tuple[Records]]:
        """Rows, counters or deletions, as a layer for `overlay`."""
        layout = self.manifest.tables[table].info.settings.layout
        dtype = {"rows": layout.record, "counters": HEADER, "deleted": ID}[kind]
        size = 2 * chunk_records(dtype)
        for batch in self.batches(table, kind, rank):
            for start in range(0, len(batch), size):
                records = from_arrow(batch.slice(start, size), dtype)
                if kind == "rows" and not self.manifest.form.with_state:
                    records["last_seen"] = self.manifest.time
                yield (records,)

    def _load(
        self, files: list[ArrowFile], *, ahead: bool
    ) -> Iterator[tuple[ArrowFile, memoryview]]:
        coming = None
        for file, following in itertools.zip_longest(files, files[1:]):
            data = coming.result() if coming else file.read(self.folder)
            coming = Background(following.read, self.folder) if ahead and following else None
            yield file, data


def _decode(data: memoryview, file: ArrowFile, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    rows = 0
    for message in ipc.messages(lambda at, size: data[at : at + size], len(data)):
        if message.unpacked_bytes is not None:  # the file's size would be no bound on memory
            raise ValueError("it is compressed")
    try:
        reader = pa.ipc.open_file(pa.py_buffer(data))
        if not reader.schema.equals(schema):
            raise ValueError(f"its columns should be {schema.names}, in the table's types")
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            batch.validate(full=True)
            rows += len(batch)
            if rows > file.rows:
                break
            if len(batch):
                yield batch
    except OSError as error:  # this is how Arrow reports a bad message
        raise ValueError(str(error)) from None
    if rows != file.rows:
        raise ValueError(f"it should have {file.rows} rows")


def _check_values(
    batch: pa.RecordBatch, settings: TableSettings, kind: str, last_id: int | None
) -> int:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_list = pa.types.is_fixed_size_list(column.type)
        if column.null_count or (is_list and column.flatten().null_count):
            raise ValueError(f"column {name!r} has nulls")
        if (is_list or name in ("scale", "bias")) and not is_finite(values_of(column)).all():
            raise ValueError(f"column {name!r} has a value that is not finite")
        if name == "count" and not 0 <= values_of(column).min() <= values_of(column).max() < 2**62:
            raise ValueError("a count is out of range")
    if (
        "word" in batch.schema.names
        and pc.max(pc.binary_length(batch["word"])).as_py() > MAX_WORD_BYTES
    ):
        raise ValueError(f"a word is over {MAX_WORD_BYTES} bytes long")
    ids = values_of(batch["id"])
    if (ids[1:] <= ids[:-1]).any() or (last_id is not None and ids[0] <= last_id):
        raise ValueError("its ids do not ascend")
    if (
        kind in ("rows", "counters")
        and settings.padding_id is not None
        and settings.padding_id in ids
    ):
        raise ValueError("it holds the padding id")
    return int(ids[-1])
