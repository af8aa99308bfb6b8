"""One table's records in the disk tier."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from emberstore._record import HEADER, Ints, Records
from emberstore.errors import CorruptionError
from emberstore.format.streams import Chunk, chunk_records
from emberstore.tiers.disk import Disk
from emberstore.tiers.keys import Space, as_bytes
from emberstore.tiers.rocks import Cursor
from emberstore.tiers.write_behind import Parcel

_MAX_PARCEL_BYTES = 8 << 20


class ColdTable:
    """Reads see every earlier write, whether it is still queued or already in RocksDB."""

    def __init__(self, disk: Disk, family: str, record_dtype: np.dtype[np.void]) -> None:
        self.disk = disk
        self.family = family
        self.before_write: Callable[[Ints], None] = lambda ids: None
        self._dtype = record_dtype

    def read(self, ids: Ints) -> Chunk:
        """The records of these distinct ids, in any order."""
        return self._read(np.sort(ids), self.disk.get)

    def read_here(self, ascending: Ints) -> Chunk:
        """The same on this thread alone, which need not hold the table's lock."""
        return self._read(ascending, self.disk.get_here)

    def _read(self, ids: Ints, get: Callable[[str, list[bytes]], list[bytes]]) -> Chunk:
        queued: list[Records] = []
        for parcel in self.disk.queue.pending(self.family, Space.RECORD):
            positions = parcel.ids.searchsorted(ids)
            found = parcel.ids.take(positions, mode="clip") == ids
            if found.any():
                ids = ids[~found]
                if parcel.values is not None:
                    queued.append(parcel.values.take(positions[found]))
        values = get(self.family, Space.RECORD.keys(ids)) if len(ids) else []
        for records in queued:
            values += as_bytes(records)
        return self._decode(values)

    def write(self, records: Records) -> None:
        """Queue rows or counters of distinct ids."""
        self.write_some(records, np.arange(len(records)))

    def write_some(self, records: Records, positions: Ints) -> None:
        """Queue copies of the records at these positions, in parcels that fit the queue."""
        ids = records["id"][positions]
        order = ids.argsort()
        size = max(1, min(self.disk.queue.limit_bytes // 4, _MAX_PARCEL_BYTES) // records.itemsize)
        for start in range(0, len(order), size):
            part = order[start : start + size]
            self._submit(Space.RECORD, ids[part], records.take(positions[part]))

    def delete(self, ids: Ints, remembered: Ints) -> None:
        """Delete records, and note for the next delta that the `remembered` ones are gone."""
        self._submit(Space.RECORD, np.sort(ids), None)
        remembered = np.sort(remembered)
        self._submit(Space.DELETION, remembered, remembered)

    def stream(self) -> Iterator[Chunk]:
        """Every record as of this call, in the order of their ids."""
        return map(self._decode, self._scan(self._cursor(Space.RECORD)))

    def deletions(self) -> Iterator[Ints]:
        """The ids noted by `delete` as of this call, in order. Some may have come back since."""
        scan = self._scan(self._cursor(Space.DELETION))
        return (np.frombuffer(b"".join(values), "<i8") for values in scan)

    def forget_deletions(self) -> None:
        for ids in self.deletions():
            self._submit(Space.DELETION, ids, None)

    def load(self, chunks: Iterable[Chunk]) -> None:
        """Fill an empty table, without the queue, from chunks that follow each other by id."""
        self.disk.database.ingest(self.family, filter(all, map(_encode, chunks)))

    def _submit(self, space: Space, ids: Ints, values: Records | Ints | None) -> None:
        if len(ids):
            if space is Space.RECORD:
                self.before_write(ids)
            self.disk.queue.submit(Parcel(self.family, space, ids, values))

    def _cursor(self, space: Space) -> Cursor:
        self.disk.queue.drain()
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


def _encode(chunk: Chunk) -> tuple[list[bytes], list[bytes]]:
    ids, values = chunk.rows["id"], as_bytes(chunk.rows)
    if len(chunk.counters):
        ids, values = chunk.ids, values + as_bytes(chunk.counters)
        order = ids.argsort()
        ids, values = ids[order], list(map(values.__getitem__, order.tolist()))
    return Space.RECORD.keys(ids), values
