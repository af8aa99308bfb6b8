"""A batch of ids with its duplicates grouped, so that each row is found and stepped once."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._jit import kernel
from emberstore._record import Ints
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
        buckets = np.empty(1 << (2 * size).bit_length(), np.int32)
        count = _group(ids, buckets, distinct, sightings, groups)
        return cls(ids, distinct[:count], sightings[:count], groups)

    def is_of(self, ids: Ints) -> bool:
        if len(ids) != len(self.ids) or ids[:8].tobytes() != self.ids[:8].tobytes():
            return False
        return ids.tobytes() == self.ids.tobytes()

    def members(self) -> tuple[Any, Any]:
        """The positions in `ids`, group after group and each in input order; where groups end."""
        members, ends = np.empty(len(self.ids), np.int32), np.empty(len(self.distinct), np.int32)
        _sort_by_group(self.groups, self.sightings, ends, members)
        return members, ends


@kernel
def _group(ids: Ints, buckets: Any, distinct: Ints, sightings: Ints, groups: Any) -> int:
    mask = np.uint64(len(buckets) - 1)
    buckets[:] = 0
    count = 0
    for i in range(len(ids)):
        position = mix(ids[i]) & mask
        while buckets[position] and distinct[np.uint32(buckets[position] - 1)] != ids[i]:
            position = (position + np.uint64(1)) & mask
        if not buckets[position]:
            distinct[count], sightings[count] = ids[i], 0
            count += 1
            buckets[position] = count
        group = np.uint32(buckets[position] - 1)
        groups[i] = group
        sightings[group] += 1
    return count


@kernel
def _sort_by_group(groups: Any, sightings: Ints, cursors: Any, members: Any) -> None:
    start = 0
    for group in range(len(sightings)):
        cursors[group] = start
        start += sightings[group]
    for i in range(len(groups)):
        owner = np.uint32(groups[i])
        members[np.uint32(cursors[owner])] = i
        cursors[owner] += 1
