"""The words behind a table's ids. They come with an import, and stay when rows are deleted."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base.record import Ints
from emberstore.format.layout import values_of
from emberstore.format.streams import WORDS_SCHEMA
from emberstore.tiers.disk import Disk
from emberstore.tiers.keys import Entries, Space, as_bytes

_WORDS_PER_READ = 1024  # a word may have 64 KiB


class Vocabulary:
    """An entry's value is the id's eight bytes, then the word's."""

    def __init__(self, disk: Disk, family: str) -> None:
        self._disk, self._family = disk, family

    def stream(self) -> Iterator[pa.RecordBatch]:
        """In the order of the ids."""
        cursor = self._disk.database.cursor(self._family, *Space.WORD.bounds)
        while values := cursor.read(_WORDS_PER_READ):
            entries = pa.array(values, pa.binary())
            ids = np.frombuffer(b"".join(pc.binary_slice(entries, 0, 8).to_pylist()), "<i8")
            words = pc.binary_replace_slice(entries, 0, 8, b"")
            yield pa.record_batch([ids, words], schema=WORDS_SCHEMA)

    def load(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Fill an empty vocabulary from batches in the order of the ids."""
        self._disk.database.ingest(self._family, map(_encode, batches))

    def put(self, batch: pa.RecordBatch) -> int:
        """Set the words of distinct ids. Returns how many had none."""
        entries = _encode(batch.sort_by("id"))
        known = len(self._disk.database.get(self._family, Space.WORD.keys(entries.ids)))
        self._disk.database.ingest(self._family, [entries])
        return len(entries.ids) - known


def _encode(batch: pa.RecordBatch) -> Entries:
    ids: Ints = values_of(batch["id"])
    values = list(map(bytes.__add__, as_bytes(ids), batch["word"].to_pylist()))
    return Entries.of(Space.WORD, ids, values)
