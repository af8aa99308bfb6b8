"""A batch of ids with its duplicates grouped, so that each row is found and stepped once.

A batch may also be cut into bags: stretches of its ids whose vectors are pooled into one.
"""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address, prefetch
from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints, Records, select
from emberstore.cache.index import AHEAD
from emberstore.random import mix

MODES = ("sum", "mean", "sqrtn")
_SUM, _MEAN = MODES.index("sum"), MODES.index("mean")
_ONCE, _FIRST = np.ones(1, np.int64), np.zeros(1, np.int32)  # Nothing writes to a batch.


class Gradients(NamedTuple):
    """A batch's gradients, and which of them belong to each distinct id."""

    values: Floats
    members: Any  # rows of `values`, group after group
    ends: Any  # where each group ends in `members`
    scales: Floats  # a factor for each of `members`, or none at all


class Pooling(NamedTuple):
    """How a batch is cut into bags, and how the vectors of each bag are pooled."""

    offsets: Ints  # bag b has the entries from offsets[b] up to offsets[b + 1]
    weights: Floats  # one for each entry, or none at all
    divisors: Floats  # one for each bag

    @classmethod
    def of(
        cls, ids: Ints, offsets: Ints, weights: Floats, mode: str, padding: int | None
    ) -> "Pooling":
        bags = cls(offsets, weights, np.ones(len(offsets) - 1, weights.dtype))
        if MODES.index(mode) != _SUM:
            _measure(bags, ids, MODES.index(mode), padding is not None, padding or 0)
        return bags


class Batch(NamedTuple):
    ids: Ints  # as given
    distinct: Ints  # in order of first appearance
    sightings: Ints  # how often each distinct id appears
    groups: Any  # for each given id, its position in `distinct`

    @classmethod
    def of(cls, ids: Ints) -> "Batch":
        size = len(ids)
        if size == 1:  # A request to a server has one id for each of many tables.
            return tuple.__new__(cls, (ids, ids, _ONCE, _FIRST))
        distinct, sightings = np.empty(size, np.int64), np.empty(size, np.int64)
        groups = np.empty(size, np.int32)
        narrow = size < 2**16  # then twice the buckets take the same room in the processor's cache
        buckets = np.empty(
            1 << (2 * size).bit_length() + narrow, np.uint16 if narrow else np.uint32
        )
        count = group_ids(ids, buckets, distinct, sightings, groups)
        return cls(ids, distinct[:count], sightings[:count], groups)

    def once_each(self) -> "Batch":
        """The batch of this one's distinct ids."""
        count = len(self.distinct)
        groups = np.arange(count, dtype=np.int32)
        return Batch(self.distinct, self.distinct, np.ones(count, np.int64), groups)

    def is_of(self, ids: Ints) -> bool:
        return len(ids) == len(self.ids) and _equal(ids, self.ids)

    def distinct_before(self, positions: Ints) -> list[int]:
        """How many distinct ids come before each of these ascending positions."""
        counts = np.empty_like(positions)
        _count_distinct(self.groups, positions, counts)
        return list(counts.tolist())

    def in_order(self, records: Records) -> Records:
        """Records of some of the batch's ids, in the order of their first appearance."""
        order = self.distinct.argsort()
        positions = order[self.distinct.searchsorted(records["id"], sorter=order)]
        return select(records, positions.argsort())

    def members(self, offsets: Ints | None = None) -> tuple[Any, Any]:
        """The positions in `ids`, group after group and each in input order; where groups end.

        Given the `offsets` of bags, each position's bag stands in its place.
        """
        members, ends = np.empty(len(self.ids), np.int32), np.empty(len(self.distinct), np.int32)
        offsets = np.empty(0, np.int64) if offsets is None else offsets
        _sort_by_group(self.groups, self.sightings, offsets, ends, members)
        return members, ends

    def gradients(self, grads: Floats, bags: Pooling | None) -> Gradients:
        """In a bag, an entry's gradient is the bag's times a factor, so none is ever stored."""
        offsets = None if bags is None else bags.offsets
        if bags is None or (not len(bags.weights) and (bags.divisors == 1).all()):
            return Gradients(grads, *self.members(offsets), np.empty(0, grads.dtype))
        members, ends = self.members()
        bag_of, factors = np.empty_like(members), np.empty(len(members), grads.dtype)
        scales = np.empty_like(factors)
        _spread(bags, bag_of, factors, members, scales)
        return Gradients(grads, members, ends, scales)


@kernel
def group_ids(ids: Ints, buckets: Any, distinct: Ints, sightings: Ints, groups: Any) -> int:
    """A bucket holds its group plus one. Whether an id is new cannot be predicted, so that is
    never branched on: each id is entered as if it were, and kept if it turns out to be."""
    mask, one, count = np.uint64(len(buckets) - 1), np.uint64(1), np.uint64(0)
    buckets[:] = 0
    for i in range(len(ids)):  # `groups` holds each id's home bucket until the next loop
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
def _equal(ours: Ints, theirs: Ints) -> bool:
    differing = 0
    for i in range(len(ours)):
        differing |= ours[i] ^ theirs[i]
    return differing == 0


@kernel
def _count_distinct(groups: Any, positions: Ints, counts: Ints) -> None:
    highest, start = np.int32(-1), np.uint64(0)
    for n in range(len(positions)):
        for i in range(start, np.uint64(positions[n])):
            highest = max(highest, groups[i])
        counts[n], start = highest + 1, np.uint64(positions[n])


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


@kernel
def _measure(bags: Pooling, ids: Ints, mode: int, has_padding: bool, padding: int) -> None:
    for bag in range(len(bags.divisors)):
        total = 0.0
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            if not (has_padding and ids[i] == padding):
                weight = np.float64(bags.weights[i] if len(bags.weights) else 1.0)
                total += weight if mode == _MEAN else weight * weight
        bags.divisors[bag] = total if mode == _MEAN else np.sqrt(total)


@kernel
def _spread(bags: Pooling, bag_of: Any, factors: Floats, members: Any, scales: Floats) -> None:
    """Turn `members` from entries into their bags, with each one's factor in `scales`."""
    for bag in range(len(bags.divisors)):
        divisor = bags.divisors[bag]
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            bag_of[i] = bag
            factors[i] = (bags.weights[i] if len(bags.weights) else 1) / divisor if divisor else 0
    for m in range(len(members)):
        scales[m] = factors[members[m]]
        members[m] = bag_of[members[m]]
