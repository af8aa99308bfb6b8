"""Entries in a table's column family. A key is one byte for the kind of entry, then the id.

The id is big-endian with its sign bit flipped, so RocksDB's order is the order of int64. That
number is the id's rank. Python holds a key as the integer that its nine bytes spell.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emberstore._base.record import Bytes, Ints, Records
from emberstore.format.manifest import FEED_CHAINS, FULL, SLIM

KEY_BYTES = 9


class Space(enum.IntEnum):
    RECORD = 0  # the value is the id's row or counter
    DELETION = 1  # the id was deleted since the table's last snapshot; the value is the id
    WORD = 2  # the value is the id, then the word that it stands for
    CHANGE = 3  # the id's record was written since the table's last snapshot; the value is the id
    SLIM_DELETION, SLIM_CHANGE = 4, 5  # as those, since its last snapshot without state
    END = 254  # one key without a meaning, with which release 0.1.0 ends its small files

    @classmethod
    def _missing_(cls, value: object) -> "Space | None":
        """After the slim chain's pair comes one for each of `FEED_CHAINS`."""
        if not isinstance(value, int) or value // 2 - 1 not in FEED_CHAINS:
            return None
        space = int.__new__(cls, value)
        space._name_, space._value_ = f"FEED_{value}", value
        return space

    def key(self, row_id: int) -> int:
        return self << 64 | int(row_id) + 2**63


# Each chain of snapshots has its own notes, so that none pays for the time since another's base.
DELETIONS = {FULL: Space.DELETION, SLIM: Space.SLIM_DELETION}
CHANGES = {FULL: Space.CHANGE, SLIM: Space.SLIM_CHANGE}
DELETIONS |= {chain: Space(2 * chain + 2) for chain in FEED_CHAINS}
CHANGES |= {chain: Space(2 * chain + 3) for chain in FEED_CHAINS}
NOTES = sorted([*DELETIONS.values(), *CHANGES.values()])


def space_of(key: int) -> int:
    return key >> 64


def rank_of(key: int) -> int:
    return key & 2**64 - 1


def id_of(key: int) -> int:
    return rank_of(key) - 2**63


class Entries(NamedTuple):
    """Ascending ids, and the addresses and sizes of their values. An empty value deletes."""

    space: Space
    ids: Ints
    addresses: Ints
    sizes: Ints
    held: object  # what the addresses point into

    @classmethod
    def within(cls, space: Space, ids: Ints, data: Bytes, starts: Ints, sizes: Ints) -> "Entries":
        return cls(space, ids, data.ctypes.data + starts, np.ascontiguousarray(sizes), data)

    @classmethod
    def of(cls, space: Space, ids: Ints, values: Sequence[bytes]) -> "Entries":
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        data = np.frombuffer(b"".join(values), np.uint8)
        return cls.within(space, ids, data, sizes.cumsum() - sizes, sizes)

    def part(self, start: int, stop: int) -> "Entries":
        ids, addresses, sizes = (array[start:stop] for array in self[1:4])
        return Entries(self.space, ids, addresses, sizes, self.held)


def as_bytes(items: Records | Ints) -> list[bytes]:
    """Each item as a bytes object, without a Python loop."""
    values: list[bytes] = items.view(f"V{items.itemsize}").tolist()
    return values
