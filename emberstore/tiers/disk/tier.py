"""The records that are not cached, and the words behind ids.

A write waits in a buffer, and then goes to RocksDB in a sorted file. A read tries the buffers, and
then searches the files in compiled code; RocksDB reads only what that search gives up on. So a read
sees every earlier write, wherever that is by now. Scans read the files likewise.
Each table is a column family.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base.record import HEADER, Chunk, Ints, Records, as_matrix
from emberstore.cache.index import Words
from emberstore.errors import CorruptionError
from emberstore.format.layout import values_of
from emberstore.format.manifest import TableState
from emberstore.format.streams import ID, WORDS_SCHEMA, chunk_records
from emberstore.tiers.disk.catalog import Catalog
from emberstore.tiers.disk.checkpoint import Checkpoint
from emberstore.tiers.disk.keys import Entries, Space, as_bytes
from emberstore.tiers.disk.rocks import Cursor, Database
from emberstore.tiers.disk.rocks_guards import keep_for_ever
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.disk.write_buffer import DELETED, WriteBuffers
from emberstore.tiers.runtime import Runtime

_WORDS_PER_READ = 1024  # a word may have 64 KiB


class DiskTier:
    """What all of a store's tables share on disk, in a folder that nobody else uses."""

    def __init__(self, path: Path, runtime: Runtime, *, read_only: bool) -> None:
        self.path = path
        self._runtime = runtime
        self._database = Database(path, runtime.resources, read_only=read_only)
        self._catalog = Catalog(self._database, runtime.resources)
        self._buffers = WriteBuffers(self._database, runtime)
        runtime.count_merges = self._database.running_jobs

    @property
    def families(self) -> list[str]:
        return self._database.families

    def create(self, family: str) -> None:
        self._database.create_family(family)

    def drop(self, family: str) -> None:
        self._buffers.discard(family)
        self._database.drop_family(family)
        self._catalog.forget(family)

    def checkpoint(self, folder: Path) -> Checkpoint:
        """Make every write so far durable in a new folder, once the buffers are all written."""
        self._buffers.drain()
        self._database.checkpoint(folder)
        return Checkpoint.sealed(folder)

    def disown(self) -> None:
        """Keep RocksDB's handles in a forked child, where freeing one writes to shared files."""
        keep_for_ever(self, *self._database.cursors)

    def close(self) -> None:
        """Abandon what no checkpoint holds. The runtime must be closed first."""
        self._buffers.stop()
        self._database.close()


class DiskTable:
    """One table in the disk tier. Only `read_here` may be called without the table's lock."""

    def __init__(self, tier: DiskTier, state: TableState) -> None:
        family, record_dtype = state.family, state.settings.layout.record
        self._database, self._catalog, self._buffers = tier._database, tier._catalog, tier._buffers
        self._runtime, self._family, self._dtype = tier._runtime, family, record_dtype

    @property
    def size_bytes(self) -> int:
        return self._database.file_bytes(self._family)

    def read(self, ids: Ints) -> Chunk:
        """The records of these distinct ids, in any order. Several threads share the work."""
        return Chunk.joined(self._runtime.read_in_parts(self.read_here, np.sort(ids)))

    def read_here(self, ascending: Ints) -> Chunk:
        """As `read`, on this thread alone."""
        found = Found.with_room(len(ascending), self._dtype)
        ids = self._buffers.read(self._family, ascending, found)
        if not len(ids) or self._catalog.read(self._family, ids, found):
            return found.records(self._dtype)
        rest = self._decode(self._database.get(self._family, Space.RECORD.keys(ids)), self._dtype)
        return Chunk.joined([found.records(self._dtype), rest])

    def read_all(self) -> tuple[Chunk, Ints]:
        """Every record, and the ids noted as changed. Unlike a scan, it leaves the buffers alone.

        It is for checks: it holds them all at once, and has RocksDB read the files.
        """
        return self._read_all(Space.RECORD, self._dtype), self._read_all(Space.CHANGE, ID).ids

    def write(self, ids: Ints, records: Records, positions: Ints) -> None:
        """Buffer copies of the rows or counters at `positions`, which have these distinct ids."""
        self._buffers.put(self._family, Space.RECORD, ids, as_matrix(records, "int64"), positions)

    def delete(self, ids: Ints, remembered: Ints) -> None:
        """Delete records, and note for the next delta that the `remembered` ones are gone."""
        self._put(Space.RECORD, ids, DELETED)
        self._put(Space.DELETION, remembered, remembered.reshape(-1, 1))

    def scan(self) -> Iterator[Chunk]:
        """Every record as of this call, in the order of their ids."""
        return self._scan(Space.RECORD, self._dtype)

    def load(self, chunks: Iterable[Chunk]) -> None:
        """Fill an empty table, without the buffers, from chunks that follow each other by id."""
        self._database.ingest(self._family, map(_encode_records, chunks))

    def note_changes(self, ids: Ints) -> None:
        """Note for the next delta that the records of these distinct ids are about to change."""
        self._put(Space.CHANGE, ids, ids.reshape(-1, 1))

    def changes(self) -> Iterator[Ints]:
        """The ids noted by `note_changes` as of this call, in order."""
        return (chunk.ids for chunk in self._scan(Space.CHANGE, ID))

    def deletions(self) -> Iterator[Ints]:
        """The ids noted by `delete` as of this call, in order. Some may have come back since."""
        return (chunk.ids for chunk in self._scan(Space.DELETION, ID))

    def forget_notes(self) -> None:
        """Forget both kinds of noted ids, which no later delta needs."""
        for space, noted in {
            Space.DELETION: self.deletions(),
            Space.CHANGE: self.changes(),
        }.items():
            for ids in noted:
                self._put(space, ids, DELETED)

    def words(self) -> Iterator[pa.RecordBatch]:
        """The words in the order of their ids. They come with an import, and outlast the rows."""
        cursor = self._database.cursor(self._family, *Space.WORD.bounds)
        while values := cursor.read(_WORDS_PER_READ):
            entries = pa.array(values, pa.binary())
            ids = np.frombuffer(b"".join(pc.binary_slice(entries, 0, 8).to_pylist()), "<i8")
            words = pc.binary_replace_slice(entries, 0, 8, b"")
            yield pa.record_batch([ids, words], schema=WORDS_SCHEMA)

    def load_words(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Give words to a table that has none, from batches in the order of the ids."""
        self._database.ingest(self._family, map(_encode_words, batches))

    def put_words(self, batch: pa.RecordBatch) -> int:
        """Set the words of distinct ids. Returns how many had none."""
        entries = _encode_words(batch.sort_by("id"))
        known = len(self._database.get(self._family, Space.WORD.keys(entries.ids)))
        self._database.ingest(self._family, [entries])
        return len(entries.ids) - known

    def _put(self, space: Space, ids: Ints, values: Words) -> None:
        self._buffers.put(self._family, space, ids, values, np.arange(len(ids)))

    def _scan(self, space: Space, dtype: np.dtype[np.void]) -> Iterator[Chunk]:
        self._buffers.drain(self._family)
        cursor = self._database.cursor(self._family, *space.bounds)
        return itertools.chain(self._catalog.scan(cursor, space, dtype), self._rest(cursor, dtype))

    def _rest(self, cursor: Cursor, dtype: np.dtype[np.void]) -> Iterator[Chunk]:
        while values := cursor.read(chunk_records(dtype)):
            yield self._decode(values, dtype)

    def _read_all(self, space: Space, dtype: np.dtype[np.void]) -> Chunk:
        # The buffers go first, since the writer thread moves records from them into files.
        buffered, known = self._buffers.read_all(self._family, space, dtype)
        in_files = self._rest(self._database.cursor(self._family, *space.bounds), dtype)
        older = [chunk.where(lambda records: ~np.isin(records["id"], known)) for chunk in in_files]
        return Chunk.joined([buffered, *older])

    def _decode(self, values: list[bytes], row_dtype: np.dtype[np.void]) -> Chunk:
        """Rows and counters are told apart by their length."""
        data = b"".join(values)
        if len(data) == len(values) * row_dtype.itemsize:
            return Chunk(np.frombuffer(data, row_dtype), np.empty(0, HEADER))
        lengths = np.fromiter(map(len, values), np.int64, len(values))

        def records_of(dtype: np.dtype[np.void]) -> Records:
            matching = itertools.compress(values, (lengths == dtype.itemsize).tolist())
            return np.frombuffer(b"".join(matching), dtype)

        chunk = Chunk(records_of(row_dtype), records_of(HEADER))
        if chunk.size != len(values):
            raise CorruptionError(f"{self._database.path} holds a record of the wrong size")
        return chunk


def _encode_records(chunk: Chunk) -> Entries:
    ids, data = chunk.ids, np.concatenate([records.view(np.uint8) for records in chunk])
    sizes = np.repeat([records.itemsize for records in chunk], [*map(len, chunk)])
    order = ids.argsort() if len(chunk.counters) else slice(None)
    return Entries(Space.RECORD, ids[order], data, (sizes.cumsum() - sizes)[order], sizes[order])


def _encode_words(batch: pa.RecordBatch) -> Entries:
    """A value is the id's eight bytes, then the word's."""
    ids: Ints = values_of(batch["id"])
    values = list(map(bytes.__add__, as_bytes(ids), batch["word"].to_pylist()))
    return Entries.of(Space.WORD, ids, values)
