"""A batch of ids with its duplicates grouped, so that each row is found and stepped once."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address, prefetch
from emberstore._base.jit import kernel
from emberstore._base.record import Ints
from emberstore.cache.index import AHEAD
from emberstore.random import mix


class Batch(NamedTuple):
    ids: Ints  # as given
    distinct: Ints  # in order of first appearance
    sightings: Ints  # how often each distinct id appears
    groups: Any  # for each given id, its position in `distinct`

    @classmethod
    def of(cls, ids: Ints) -> "Batch":
        size = len(ids)
        distinct, sightings = np.empty(size, np.int64), np.empty(size, np.int64)
        groups = np.empty(size, np.int32)
        narrow = size < 2**16  # then twice the buckets take the same room in the processor's cache
        buckets = np.empty(
            1 << (2 * size).bit_length() + narrow, np.uint16 if narrow else np.uint32
        )
        count = _group(ids, buckets, distinct, sightings, groups)
        return cls(ids, distinct[:count], sightings[:count], groups)

    def is_of(self, ids: Ints) -> bool:
        return len(ids) == len(self.ids) and ids.tobytes() == self.ids.tobytes()

    def members(self, offsets: Ints | None = None) -> tuple[Any, Any]:
        """The positions in `ids`, group after group and each in input order; where groups end.

        Given the `offsets` of bags, each position's bag stands in its place.
        """
        members, ends = np.empty(len(self.ids), np.int32), np.empty(len(self.distinct), np.int32)
        offsets = np.empty(0, np.int64) if offsets is None else offsets
        _sort_by_group(self.groups, self.sightings, offsets, ends, members)
        return members, ends


@kernel
def _group(ids: Ints, buckets: Any, distinct: Ints, sightings: Ints, groups: Any) -> int:
    """A bucket holds its group plus one. Whether an id is new cannot be predicted, so that is
    never branched on: each id is entered as if it were, and kept if it turns out to be."""
    mask, one, count = np.uint64(len(buckets) - 1), np.uint64(1), np.uint64(0)
    buckets[:] = 0
    for i in range(len(ids)):  # each id's home, for now
        groups[i] = mix(ids[i]) & mask
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch(address(buckets, np.uint32(groups[i + AHEAD])))
        distinct[count], sightings[count] = ids[i], 0
        position = np.uint64(np.uint32(groups[i]))
        while True:
            taken = np.uint64(buckets[position])
            group = taken - one if taken else count
            if distinct[group] == ids[i]:
                break
            position = (position + one) & mask
        buckets[position], groups[i] = group + one, group
        sightings[group] += 1
        count += np.uint64(taken == 0)
    return int(count)


@kernel
def _sort_by_group(groups: Any, sightings: Ints, offsets: Ints, cursors: Any, members: Any) -> None:
    start = bag = 0
    for group in range(len(sightings)):
        cursors[group] = start
        start += sightings[group]
    for i in range(len(groups)):
        while len(offsets) and offsets[bag + 1] <= i:
            bag += 1
        owner = np.uint32(groups[i])
        members[np.uint32(cursors[owner])] = bag if len(offsets) else i
        cursors[owner] += 1
