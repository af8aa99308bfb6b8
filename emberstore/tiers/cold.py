"""One table's records in the disk tier."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from emberstore._base.record import HEADER, Chunk, Ints, Records, as_matrix
from emberstore.cache.changes import DELETED
from emberstore.cache.found import Found
from emberstore.cache.index import Words
from emberstore.errors import CorruptionError
from emberstore.format.streams import chunk_records
from emberstore.tiers.disk import Disk
from emberstore.tiers.keys import Entries, Space
from emberstore.tiers.rocks import Cursor


class ColdTable:
    """Reads see every earlier write, whether it is still queued or already in RocksDB."""

    def __init__(self, disk: Disk, family: str, record_dtype: np.dtype[np.void]) -> None:
        self.disk = disk
        self.family = family
        self.before_write: Callable[[Ints], None] = lambda ids: None
        self._dtype = record_dtype

    def read(self, ids: Ints) -> Chunk:
        """The records of these distinct ids, in any order."""
        return Chunk.joined(self.disk.read_in_parts(self.read_here, np.sort(ids)))

    def read_here(self, ascending: Ints) -> Chunk:
        """The same on this thread alone, which need not hold the table's lock."""
        found = Found.with_room(len(ascending), self._dtype)
        ids = self.disk.queue.read(self.family, ascending, found)
        if not len(ids) or self.disk.catalog.read(self.family, ids, found):
            return Chunk(*found.records(self._dtype))
        rest = self._decode(self.disk.database.get(self.family, Space.RECORD.keys(ids)))
        return Chunk.joined([Chunk(*found.records(self._dtype)), rest])

    def write(self, records: Records, positions: Ints | None = None) -> None:
        """Queue copies of rows or counters of distinct ids: all, or those at `positions`."""
        positions = np.arange(len(records)) if positions is None else positions
        if len(positions):
            ids, words = records["id"][positions], as_matrix(records, "int64")
            self.before_write(ids)
            self.disk.queue.put(self.family, Space.RECORD, ids, words, positions)

    def delete(self, ids: Ints, remembered: Ints) -> None:
        """Delete records, and note for the next delta that the `remembered` ones are gone."""
        self.before_write(ids)
        self._put(Space.RECORD, ids, DELETED)
        self._put(Space.DELETION, remembered, remembered.reshape(-1, 1))

    def stream(self) -> Iterator[Chunk]:
        """Every record as of this call, in the order of their ids."""
        return map(self._decode, self._scan(self._cursor(Space.RECORD)))

    def deletions(self) -> Iterator[Ints]:
        """The ids noted by `delete` as of this call, in order. Some may have come back since."""
        scan = self._scan(self._cursor(Space.DELETION))
        return (np.frombuffer(b"".join(values), "<i8") for values in scan)

    def forget_deletions(self) -> None:
        for ids in self.deletions():
            self._put(Space.DELETION, ids.copy(), DELETED)

    def load(self, chunks: Iterable[Chunk]) -> None:
        """Fill an empty table, without the queue, from chunks that follow each other by id."""
        self.disk.database.ingest(self.family, map(_encode, chunks))

    def _put(self, space: Space, ids: Ints, values: Words) -> None:
        self.disk.queue.put(self.family, space, ids, values, np.arange(len(ids)))

    def _cursor(self, space: Space) -> Cursor:
        self.disk.queue.drain(self.family)
        return self.disk.database.cursor(self.family, *space.bounds)

    def _scan(self, cursor: Cursor) -> Iterator[list[bytes]]:
        while values := cursor.read(chunk_records(self._dtype)):
            yield values

    def _decode(self, values: list[bytes]) -> Chunk:
        """Rows and counters are told apart by their length."""
        data = b"".join(values)
        if len(data) == len(values) * self._dtype.itemsize:
            return Chunk(np.frombuffer(data, self._dtype), np.empty(0, HEADER))
        lengths = np.fromiter(map(len, values), np.int64, len(values))

        def records_of(dtype: np.dtype[np.void]) -> Records:
            matching = itertools.compress(values, (lengths == dtype.itemsize).tolist())
            return np.frombuffer(b"".join(matching), dtype)

        chunk = Chunk(records_of(self._dtype), records_of(HEADER))
        if chunk.size != len(values):
            raise CorruptionError(f"{self.disk.database.path} holds a record of the wrong size")
        return chunk


def _encode(chunk: Chunk) -> Entries:
    ids, data = chunk.ids, np.concatenate([records.view(np.uint8) for records in chunk])
    sizes = np.repeat([records.itemsize for records in chunk], [*map(len, chunk)])
    order = ids.argsort() if len(chunk.counters) else slice(None)
    return Entries(Space.RECORD, ids[order], data, (sizes.cumsum() - sizes)[order], sizes[order])
