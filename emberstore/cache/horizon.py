"""When the ids that were announced far ahead will be used, for the replacement policy.

Announcements are numbered in order, and the stretch that is known is cut into at most 32 periods
of equal length. An id's entry has a bit for each period that it appears in, which tells its next
use closely enough at any depth. As the stretch grows, pairs of periods become one.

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

DISTANCES = 32  # periods, and so bits

_TAG, _USES = 0, 1
# Multiplying a single bit by this de Bruijn number gives top bits that tell its place.
_DE_BRUIJN = 0x077CB531
_PLACE_OF = np.argsort([(_DE_BRUIJN << place) % 2**32 >> 27 for place in range(DISTANCES)])
_MIN_ENTRIES = 256
_MAX_LOAD = 3 / 4
_MAX_CACHES, _MIN_YIELD = 4, 1 / 8  # see `Horizon.suffices`


class Outlook(NamedTuple):
    """A horizon as kernels take it."""

    entries: Buckets
    first: int  # the number of the nearest announcement
    span: int  # how many there are from that to the furthest; 0 if nothing is known
    shift: int  # an announcement's period is its number, shifted right by this


NOTHING_KNOWN = Outlook(np.zeros((1, 2), np.uint32), 0, 0, 0)


class Horizon:
    """Announcements enter at the far end and leave at the near one, both in order."""

    def __init__(self) -> None:
        self.outlook = NOTHING_KNOWN
        self._size = 0
        self._yield = 0.0  # how many ids an announcement at either end lately had to itself

    @property
    def size_bytes(self) -> int:
        return self.outlook.entries.nbytes if self.outlook.span else 0

    def suffices(self, capacity: int) -> bool:
        """Whether it reaches past the next use of all that a cache could keep until then.

        To look further would only make the periods longer. That is so once it has several caches
        of ids, or has more than one and further announcements bring few new ones.
        """
        saturated = self._yield * self.outlook.span < _MIN_YIELD * self._size
        return self._size > capacity * (1 if saturated else _MAX_CACHES)

    def room(self, allowed_bytes: int) -> int:
        """How many more ids fit in this much memory, or in what the horizon has already."""
        entries = max(allowed_bytes, self.size_bytes) // ENTRY_BYTES
        return int(entries * _MAX_LOAD) - self._size

    def add(self, ids: Ints, number: int, allowed_bytes: int) -> int:
        """Enter an announcement's ids from their start. Returns how many there was room for."""
        entries, first, span, shift = self.outlook
        first, done, before = first if span else number, 0, self._size
        if (number >> shift) - (first >> shift) == DISTANCES:
            _join_periods(entries, first >> shift)
            shift += 1
            self.outlook = Outlook(entries, first, span, shift)
        while done < len(ids):
            room = int(len(entries) * _MAX_LOAD) - self._size
            if room > 0:
                self.outlook = Outlook(entries, first, number + 1 - first, shift)
                taken, new = _add(entries, ids[done:], _bit_of(number, shift), room)
                done, self._size = done + taken, self._size + new
            elif self.room(allowed_bytes) > 0:
                wanted = max(2 * len(entries), len(ids), _MIN_ENTRIES)
                entries = _rehashed(entries, min(wanted, allowed_bytes // ENTRY_BYTES))
            else:
                break
        self._yield = (self._yield + self._size - before) / 2
        return done

    def remove(self, distinct: Ints, number: int) -> None:
        """Take out the ids that were entered for the nearest announcement.

        Their other uses in its period are forgotten too, which are few for any likely victim.
        """
        entries, first, span, shift = self.outlook
        if number + 1 >= first + span:
            self.clear()
        else:
            gone = _remove(entries, distinct, _bit_of(number, shift))
            self._size, self._yield = self._size - gone, (self._yield + gone) / 2
            self.outlook = Outlook(entries, number + 1, first + span - number - 1, shift)

    def clear(self) -> None:
        self.outlook, self._size = NOTHING_KNOWN, 0


@inline
def nearness(outlook: Outlook, row_id: Any) -> Any:
    """From 0 for an id at the far end to `DISTANCES` - 1 for the nearest; -1 if it is not there."""
    entries = outlook.entries
    uses = entries[position_of_tag(entries, tag_of(row_id)), _USES]
    if not uses:
        return -1
    return DISTANCES - 1 - _lowest_place(_counted_from(uses, outlook.first >> outlook.shift))


@inline
def _counted_from(uses: Any, period: int) -> Any:
    """The bits, turned so that the lowest is this period's."""
    twice = np.uint64(uses) | np.uint64(uses) << np.uint64(DISTANCES)
    return np.int64(np.uint32(twice >> np.uint64(period % DISTANCES)))


@inline
def _lowest_place(bits: Any) -> Any:
    return _PLACE_OF[((bits & -bits) * _DE_BRUIJN & 0xFFFFFFFF) >> 27]


def _bit_of(number: int, shift: int) -> int:
    return 1 << (number >> shift) % DISTANCES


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
def _join_periods(entries: Buckets, first_period: int) -> None:
    for i in range(len(entries)):
        left, joined = _counted_from(entries[i, _USES], first_period), 0
        while left:
            joined |= 1 << (first_period + _lowest_place(left)) // 2 % DISTANCES
            left &= left - 1
        entries[i, _USES] = joined


@kernel
def _add(entries: Buckets, ids: Ints, bit: int, room: int) -> tuple[int, int]:
    """Returns how many ids were taken, and how many of them were new."""
    new = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_home(entries, ids[i + AHEAD])
        tag = tag_of(ids[i])
        position = position_of_tag(entries, tag)
        new += entries[position, _USES] == 0
        if new > room:
            return i, room
        entries[position, _TAG] = tag
        entries[position, _USES] |= bit
    return len(ids), new


@kernel
def _remove(entries: Buckets, distinct: Ints, bit: int) -> int:
    """Returns how many ids have no later use."""
    gone = 0
    for i in range(len(distinct)):
        if i + AHEAD < len(distinct):
            prefetch_home(entries, distinct[i + AHEAD])
        position = position_of_tag(entries, tag_of(distinct[i]))
        if entries[position, _USES] == bit:
            erase(entries, position)
            gone += 1
        else:
            entries[position, _USES] &= ~bit
    return gone
