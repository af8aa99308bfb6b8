"""The words that `ids_of` has met lately, so that it need not read them from disk again.

An entry is an id and a tag, which is a second hash of the word. So another word with that id finds
no entry. Four entries share a line of memory: a new one takes the last place, and a hit moves it up
by one, so words that come once do not displace those that keep coming.

A word that has no record must be marked as used again when time moves on. Its tag is mixed with a
number for the present moment, and matches only while that lasts.
"""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base.hashing import hash_text
from emberstore._base.intrinsics import address, prefetch
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Ints
from emberstore.cache.arena import Pages
from emberstore.cache.index import AHEAD
from emberstore.random import mix

ENTRY_BYTES = 16
_WAYS = 4
_SEED = secrets.randbits(63)  # no salt can be chosen to make the two hashes one


def tags_of(words: pa.Array) -> Ints:
    """They are odd, and an empty entry has 0."""
    return hash_text(words, _SEED) | 1


def moment_of(now: int, period: int) -> int:
    """What a passing tag is mixed with. It is even, so the tag stays odd."""
    return hash(f"{now} {period}") & -2


class KnownWords:
    """It takes no memory before `reserve`."""

    def __init__(self) -> None:
        self.clear()

    @property
    def size_bytes(self) -> int:
        return int(self._sets.nbytes)

    def clear(self) -> None:
        self._sets: Any = np.empty((0, _WAYS, 2), np.int64)

    def reserve(self, wanted: int, most: int) -> None:
        """Have room for the `wanted` entries, up to `most`. To grow forgets them, so it is rare."""
        if len(self._sets) < min(wanted, most // 2) // _WAYS or not len(self._sets):
            size_bytes = max(1, min(4 * wanted, most) // _WAYS) * _WAYS * ENTRY_BYTES
            self.clear()
            memory = Pages(size_bytes, False).view(size_bytes)
            self._sets = memory.view(np.int64).reshape(-1, _WAYS, 2)

    def unknown(self, ids: Ints, tags: Ints, moment: int) -> Ints:
        """The positions of the words that have no entry."""
        positions = np.empty(len(ids), np.int64)
        return positions[: _find_unknown(self._sets, ids, tags, moment, positions)]

    def add(self, ids: Ints, tags: Ints) -> None:
        if len(self._sets):
            _add_each(self._sets, ids, tags)

    def remove(self, ids: Ints) -> None:
        if len(self._sets):
            _remove_each(self._sets, ids)

    def entries(self) -> tuple[Ints, Ints]:
        ids, tags = self._sets.reshape(-1, 2).T
        return ids[tags != 0], tags[tags != 0]


@inline
def _set_of(sets: Any, row_id: Any) -> Any:
    return np.int64((mix(row_id) >> np.uint64(32)) * np.uint64(len(sets)) >> np.uint64(32))


@kernel
def _find_unknown(sets: Any, ids: Ints, tags: Ints, moment: int, positions: Ints) -> int:
    count = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch(address(sets, _set_of(sets, ids[i + AHEAD])))
        at, known = _set_of(sets, ids[i]), False
        for way in range(_WAYS):
            tag = sets[at, way, 1]
            if sets[at, way, 0] == ids[i] and (tag == tags[i] or tag == tags[i] ^ moment):
                known, above = True, max(0, way - 1)
                sets[at, way, 0], sets[at, way, 1] = sets[at, above, 0], sets[at, above, 1]
                sets[at, above, 0], sets[at, above, 1] = ids[i], tag
                break
        if not known:
            positions[count] = i
            count += 1
    return count


@kernel
def _add_each(sets: Any, ids: Ints, tags: Ints) -> None:
    for i in range(len(ids)):
        at, place = _set_of(sets, ids[i]), _WAYS - 1
        for way in range(_WAYS - 1, -1, -1):
            if sets[at, way, 1] == 0:
                place = way
            elif sets[at, way, 0] == ids[i]:
                place = way
                break
        sets[at, place, 0], sets[at, place, 1] = ids[i], tags[i]


@kernel
def _remove_each(sets: Any, ids: Ints) -> None:
    for row_id in ids:
        at = _set_of(sets, row_id)
        for way in range(_WAYS):
            if sets[at, way, 0] == row_id:
                sets[at, way, 1] = 0
