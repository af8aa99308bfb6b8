"""Entries in a table's column family. A key is one byte for the kind of entry, then the id.

The id is big-endian with its sign bit flipped, so RocksDB's order is the order of int64.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emberstore._base.record import Bytes, Ints, Records

_KEY = np.dtype([("space", "u1"), ("id", ">i8")])


class Space(enum.IntEnum):
    RECORD = 0  # the value is the id's row or counter
    DELETION = 1  # the id was deleted since the table's last snapshot; the value is the id
    WORD = 2  # the value is the id, then the word that it stands for
    CHANGE = 3  # the id's record was written since the table's last snapshot; the value is the id
    END = 254  # one key, which makes small files overlap so that they are merged

    def keys(self, ids: Ints) -> list[bytes]:
        keys = np.empty(len(ids), _KEY)
        keys["space"] = self
        keys["id"] = ids ^ np.int64(-(2**63))
        return as_bytes(keys)

    @property
    def bounds(self) -> tuple[bytes, bytes]:
        return bytes([self]), bytes([self + 1])


class Entries(NamedTuple):
    """Ascending ids, and where in `data` their values are. An empty value deletes."""

    space: Space
    ids: Ints
    data: Bytes
    starts: Ints
    sizes: Ints

    @classmethod
    def of(cls, space: Space, ids: Ints, values: Sequence[bytes]) -> "Entries":
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        data = np.frombuffer(b"".join(values), np.uint8)
        return cls(space, ids, data, sizes.cumsum() - sizes, sizes)


def as_bytes(items: Records | Ints) -> list[bytes]:
    """Each item as a bytes object, without a Python loop."""
    values: list[bytes] = items.view(f"V{items.itemsize}").tolist()
    return values
