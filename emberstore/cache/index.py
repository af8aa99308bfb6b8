"""The hash index from ids to slots: open addressing with linear probing.

An entry is two uint32 values: a tag, which is the top of the id's hash, and the slot plus one
(zero marks an empty entry). The id itself is only in the slot's header, so no id is reserved and
an entry takes 8 bytes. The tag alone fixes an entry's home, so deletion never reads the arena.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberstore._base.intrinsics import address, header, prefetch
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Ints
from emberstore.cache import simd
from emberstore.random import mix

Buckets: TypeAlias = NDArray[np.uint32]
Words: TypeAlias = NDArray[np.int64]

ENTRY_BYTES = 8
_TAG, _SLOT = 0, 1
_GUESSED = 4
AHEAD = 32  # how many ids ahead a loop prefetches: enough to cover a trip to memory


@inline
def tag_of(row_id: Any) -> Any:
    return np.uint32(mix(row_id) >> np.uint64(32))


@inline
def _home(entries: Buckets, tag: Any) -> Any:
    return np.int64((np.uint64(tag) * np.uint64(len(entries))) >> np.uint64(32))


@inline
def _next(entries: Buckets, position: Any) -> Any:
    return position + 1 if position + 1 < len(entries) else 0


@inline
def _probe(entries: Buckets, arena: Words, row_id: Any, trust_tag: bool) -> Any:
    """The position of the id's entry, or of the empty one where the search ends."""
    tag = tag_of(row_id)
    position = _home(entries, tag)
    while entries[position, _SLOT]:
        if entries[position, _TAG] == tag and (
            trust_tag or header(arena, np.int64(entries[position, _SLOT]) - 1).id == row_id
        ):
            break
        position = _next(entries, position)
    return position


@inline
def position_of_tag(entries: Buckets, tag: Any) -> Any:
    """As `_probe`, for a table that knows ids by their tags alone."""
    position = _home(entries, tag)
    while entries[position, _SLOT] and entries[position, _TAG] != tag:
        position = _next(entries, position)
    return position


@inline
def prefetch_home(entries: Buckets, row_id: Any) -> None:
    home = address(entries, _home(entries, tag_of(row_id)))
    prefetch(home)
    prefetch(home + (_GUESSED - 1) * ENTRY_BYTES)


@inline
def _guess(entries: Buckets, row_id: Any) -> Any:
    """The slot plus one of an entry near the id's home that has its tag, or else 0.

    The length of a probe cannot be predicted, so this looks at a few entries without a branch.
    """
    tag, found = tag_of(row_id), np.uint32(0)
    home, last = np.uint64(_home(entries, tag)), np.uint64(len(entries) - 1)
    for step in range(_GUESSED):
        position = min(home + np.uint64(step), last)
        found = max(found, entries[position, _SLOT] * np.uint32(entries[position, _TAG] == tag))
    return found


@kernel
def find(entries: Buckets, arena: Words, ids: Ints, slots: Ints) -> int:
    """Write each id's slot, or -1. Returns how many are missing."""
    # There are two passes, so that each waits on one kind of memory, which it can prefetch.
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_home(entries, ids[i + AHEAD])
        found = _guess(entries, ids[i]) or entries[_probe(entries, arena, ids[i], True), _SLOT]
        slots[i] = np.int64(found) - 1
    missing = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids) and slots[i + AHEAD] >= 0:
            prefetch(address(arena, slots[i + AHEAD]))
        if slots[i] >= 0 and header(arena, slots[i]).id != ids[i]:
            slots[i] = np.int64(entries[_probe(entries, arena, ids[i], False), _SLOT]) - 1
        missing += slots[i] < 0
    return missing


@inline
def _enter(entries: Buckets, arena: Words, slot: Any) -> None:
    row_id = header(arena, slot).id
    position = _probe(entries, arena, row_id, False)
    entries[position, _TAG] = tag_of(row_id)
    entries[position, _SLOT] = slot + 1


@kernel
def insert(entries: Buckets, arena: Words, start: int, stop: int) -> None:
    """Index the records in a range of slots, none of whose ids is indexed yet."""
    for slot in range(start, stop):
        if slot + 2 * AHEAD < stop:
            prefetch(address(arena, slot + 2 * AHEAD))
            prefetch_home(entries, header(arena, slot + AHEAD).id)
        _enter(entries, arena, slot)


@inline
def _distance(entries: Buckets, start: Any, position: Any) -> Any:
    return position - start if position >= start else position - start + len(entries)


@inline
def erase(entries: Buckets, hole: Any) -> None:
    """Empty an entry, shifting later ones back so that no tombstones slow the probes."""
    position = _next(entries, hole)
    while entries[position, _SLOT]:
        home = _home(entries, entries[position, _TAG])
        if _distance(entries, home, position) >= _distance(entries, hole, position):
            entries[hole, _TAG] = entries[position, _TAG]
            entries[hole, _SLOT] = entries[position, _SLOT]
            hole = position
        position = _next(entries, position)
    entries[hole, _SLOT] = 0


@kernel
def remove(entries: Buckets, arena: Words, marks: Any, size: int, ascending: Ints) -> None:
    """Remove records, filling each one's slot with the last record so that none stays empty."""
    for i in range(len(ascending) - 1, -1, -1):
        if i >= AHEAD:
            prefetch_home(entries, header(arena, ascending[i - AHEAD]).id)
        slot = ascending[i]
        size -= 1
        erase(entries, _probe(entries, arena, header(arena, slot).id, False))
        if slot != size:
            entries[_probe(entries, arena, header(arena, size).id, False), _SLOT] = slot + 1
            simd.copy(address(arena, slot), address(arena, size), arena.shape[1], arena)
            for mark in marks:
                mark[slot] = mark[size]


@kernel
def replace(entries: Buckets, arena: Words, slots: Ints, records: Words) -> None:
    """Overwrite slots with records, none of whose ids is indexed yet."""
    for i in range(len(slots)):
        if i + AHEAD < len(slots):
            prefetch(address(arena, slots[i + AHEAD]))
            prefetch(address(records, i + AHEAD))
            prefetch_home(entries, header(arena, slots[i + AHEAD // 2]).id)
            prefetch_home(entries, header(records, i + AHEAD // 2).id)
        erase(entries, _probe(entries, arena, header(arena, slots[i]).id, False))
        simd.copy(address(arena, slots[i]), address(records, i), arena.shape[1], arena)
        _enter(entries, arena, slots[i])
