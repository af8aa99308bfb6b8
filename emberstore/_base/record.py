"""The header of a record. A record has the same bytes in the cache, in a buffer and on disk.

A row is a header followed by its vector and optimizer state. A counter, which stands for an id
that waits for admission, is a header alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

HEADER = np.dtype(
    [
        ("id", "<i8"),
        ("count", "<i8"),  # sightings in training lookups
        ("last_seen", "<i8"),  # whole seconds of the store's clock
        ("stamp", "<u4"),  # twice the table's change number at the last change, plus NEW_BIT
        ("heat", "<i4"),  # the replacement policy's score, kept so that it survives demotion
    ],
    align=True,
)

# This marks a record made since the table's last snapshot. No delta needs to hear of its deletion,
# so the list of deletions never outgrows that snapshot.
NEW_BIT = 1

Records: TypeAlias = NDArray[np.void]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.floating[Any]]


def changed_since(records: Records, change: int) -> Bools:
    changed: Bools = records["stamp"] >> 1 > change
    return changed


def existed_at(records: Records, snapshot_change: int) -> Bools:
    """Which records the table's last snapshot holds, in any version."""
    existed: Bools = ~changed_since(records, snapshot_change) | (records["stamp"] & NEW_BIT == 0)
    return existed


def select(records: Records, which: Ints | Bools) -> Records:
    """A copy of some records. Indexing would copy them field by field, several times slower."""
    return records.take(np.flatnonzero(which) if which.dtype == np.bool_ else which)


def joined(arrays: Sequence[Records]) -> Records:
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def as_matrix(records: Records, dtype: str) -> Any:
    """A view with one row of `dtype` for each record, header included."""
    return records.view(dtype).reshape(len(records), records.itemsize // np.dtype(dtype).itemsize)


def oldest_use(records: Records) -> int:
    """The lowest `last_seen`; for no records, the highest there can be."""
    return int(records["last_seen"].min(initial=np.iinfo(np.int64).max))


class Chunk(NamedTuple):
    """Some of a table's records."""

    rows: Records
    counters: Records

    @property
    def size(self) -> int:
        return len(self.rows) + len(self.counters)

    @property
    def ids(self) -> Ints:
        return np.concatenate([self.rows["id"], self.counters["id"]])

    @classmethod
    def joined(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        return chunks[0] if len(chunks) == 1 else cls(*map(joined, zip(*chunks, strict=True)))

    def where(self, test: Callable[[Records], Bools]) -> "Chunk":
        return Chunk(*(select(records, test(records)) for records in self))
