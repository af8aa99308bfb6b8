"""When the ids that were announced far ahead will be used, for the replacement policy.

Announcements are numbered in order. An id's entry says in how many of them it appears, and the
number of the last. So the wait for its next use is exact for an id that comes once, and those are
the ones that victims are chosen among; for any other it is the mean wait between its uses.

An entry has the layout of the cache's index, and takes 8 bytes. Only the id's tag is kept, since
to take one id for another costs no more than a poorer victim.
"""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.jit import inline, kernel
from emberstore._base.record import Ints
from emberstore.cache.arena import Pages
from emberstore.cache.index import (
    AHEAD,
    ENTRY_BYTES,
    Buckets,
    erase,
    position_of_tag,
    prefetch_home,
    tag_of,
)

DISTANCES = 256  # how finely waits are told apart

_TAG, _USES = 0, 1
_COUNT_BITS = 16  # the rest of `_USES` is the low bits of the last announcement's number
_MASK = (1 << _COUNT_BITS) - 1
_MIN_ENTRIES = 256
_MAX_LOAD = 3 / 4


class Outlook(NamedTuple):
    """A horizon as kernels take it."""

    entries: Buckets
    first: int  # the number of the nearest announcement
    span: int  # how many there are from that to the furthest; 0 if nothing is known


NOTHING_KNOWN = Outlook(np.zeros((1, 2), np.uint32), 0, 0)


class Horizon:
    """Announcements enter at the far end and leave at the near one, both in order.

    It can tell fewer than 65,536 of them apart.
    """

    def __init__(self) -> None:
        self.outlook = NOTHING_KNOWN
        self._size = 0

    @property
    def size_bytes(self) -> int:
        return self.outlook.entries.nbytes if self.outlook.span else 0

    def room(self, allowed_bytes: int) -> int:
        """How many more ids fit in this much memory, or in what the horizon has already."""
        entries = max(allowed_bytes, self.size_bytes) // ENTRY_BYTES
        return int(entries * _MAX_LOAD) - self._size

    def add(self, ids: Ints, number: int, allowed_bytes: int) -> int:
        """Enter an announcement's ids from their start. Returns how many there was room for."""
        entries, first, span = self.outlook
        first, done = first if span else number, 0
        while done < len(ids):
            room = int(len(entries) * _MAX_LOAD) - self._size
            if room > 0:
                self.outlook = Outlook(entries, first, number + 1 - first)
                taken, new = _add(entries, ids[done:], number & _MASK, room)
                done, self._size = done + taken, self._size + new
            elif self.room(allowed_bytes) > 0:
                wanted = max(2 * len(entries), len(ids), _MIN_ENTRIES)
                entries = _rehashed(entries, min(wanted, allowed_bytes // ENTRY_BYTES))
            else:
                break
        return done

    def remove(self, distinct: Ints, number: int) -> None:
        """Take out the ids that were entered for the nearest announcement."""
        entries, first, span = self.outlook
        if number + 1 >= first + span:
            self.clear()
        else:
            self._size -= _remove(entries, distinct, number & _MASK)
            self.outlook = Outlook(entries, number + 1, first + span - number - 1)

    def clear(self) -> None:
        self.outlook, self._size = NOTHING_KNOWN, 0


@inline
def nearness(outlook: Outlook, row_id: Any) -> Any:
    """From 0 for an id at the far end to `DISTANCES` - 1 for the nearest; -1 if it is not there."""
    entries = outlook.entries
    uses = np.int64(entries[position_of_tag(entries, tag_of(row_id)), _USES])
    if not uses:
        return -1
    last = min(((uses >> _COUNT_BITS) - outlook.first) & _MASK, outlook.span - 1)
    return DISTANCES - 1 - DISTANCES * last // (outlook.span * (uses & _MASK))


def _rehashed(entries: Buckets, count: int) -> Buckets:
    # A map of its own goes back to the system when it is dropped.
    memory = Pages(count * ENTRY_BYTES, huge=False).view(count * ENTRY_BYTES)
    larger = memory.view(np.uint32).reshape(count, 2)
    _copy_entries(entries, larger)
    return larger


@kernel
def _copy_entries(source: Buckets, target: Buckets) -> None:
    for i in range(len(source)):
        if source[i, _USES]:
            position = position_of_tag(target, source[i, _TAG])
            target[position, _TAG], target[position, _USES] = source[i, _TAG], source[i, _USES]


@kernel
def _add(entries: Buckets, ids: Ints, number: int, room: int) -> tuple[int, int]:
    """Returns how many ids were taken, and how many of them were new."""
    new = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_home(entries, ids[i + AHEAD])
        tag = tag_of(ids[i])
        position = position_of_tag(entries, tag)
        uses = np.int64(entries[position, _USES])
        if not uses:
            if new == room:
                return i, new
            new += 1
        count = (uses & _MASK) + (uses == 0 or uses >> _COUNT_BITS != number)
        entries[position, _TAG], entries[position, _USES] = tag, number << _COUNT_BITS | count
    return len(ids), new


@kernel
def _remove(entries: Buckets, distinct: Ints, number: int) -> int:
    """Returns how many ids have no later use."""
    gone = 0
    for i in range(len(distinct)):
        if i + AHEAD < len(distinct):
            prefetch_home(entries, distinct[i + AHEAD])
        position = position_of_tag(entries, tag_of(distinct[i]))
        uses = np.int64(entries[position, _USES])
        if uses and uses >> _COUNT_BITS == number:
            erase(entries, position)
            gone += 1
        elif uses & _MASK > 1:
            entries[position, _USES] = uses - 1
    return gone
