"""How many disk reads a cache would save at each size, and the best division of memory by that.

A sample of ids, chosen by hash, is kept in the order of their last use. The depth at which an id
returns is the size of the LRU cache that would have kept it (SHARDS). The real policy does better
than LRU, but by much the same in each table, and unlike LRU it gets a share of the hits from a
share of the rows that they need. So a curve is the concave hull of what was seen.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.cache.batch import Batch
from emberstore.cache.policy import UseLog

_SAMPLES = 8192  # in a cache that had all the memory
_FEW_SAMPLES = 32
_BINS_PER_DOUBLING = 8
_EDGES = np.append(0, np.unique(np.ceil(2 ** np.arange(0, 31.1, 1 / _BINS_PER_DOUBLING))))

# Memory moves only if that saves this share of all reads, and this many times what it costs its
# former owners. Two tables that are much alike then do not pass it to and fro.
_MIN_SAVING, _MIN_ADVANTAGE = 0.005, 1.25
_SMALL_CHANGE = 1 / 256  # of the memory: such a gain need not wait for a larger reason to move


class Returns(NamedTuple):
    """Uses that would be hits."""

    by_size: Floats  # in a cache that reaches each bin of `_EDGES`
    if_whole: float  # only in one that holds every record


class Demand:
    """One arena's recent traffic. It takes at most about 100 KB."""

    def __init__(self, most_records: int) -> None:
        """`most_records` is what the arena would hold with all the memory."""
        self._rate = min(1, _SAMPLES / max(1, most_records))
        self._depth = min(_SAMPLES, most_records) + 1
        self._stack: Ints = np.empty(0, np.int64)  # the last used comes last
        self.log = UseLog(self._rate, _SAMPLES)
        self.evidence = Returns(np.zeros(len(_EDGES) - 1), 0.0)

    def digest(self, records: int) -> Returns:
        """Empty the log of an arena whose table has this many records, for `add`."""
        log, self.log = self.log, UseLog(self._rate, _SAMPLES)
        batch = Batch.of(np.concatenate([self._stack, *log.sampled]))
        count = len(batch.ids)
        depths, last = np.zeros(count, np.int64), np.full(len(batch.distinct), -1)
        _find_depths(batch.groups, last, np.zeros(count + 1, np.int32), depths)
        depths, self._stack = depths[len(self._stack) :], batch.ids[np.sort(last)[-self._depth :]]
        returns = depths[depths > 0]
        # A cache that is too small by the sample's error loses more than one too large by it.
        sizes = (returns + np.sqrt(returns * (1 - self._rate))) / self._rate
        by_size = np.bincount(_bins_of(sizes), minlength=len(_EDGES) - 1) / self._rate
        if log.trained:  # an update reads its rows again unless the whole batch fits
            by_size[_bins_of(log.largest_batch)] += log.trained
        well_sampled = records * self._rate >= _FEW_SAMPLES
        unexplained = (len(depths) - len(returns)) / self._rate if well_sampled else log.uses
        return Returns(by_size, max(0, unexplained - log.created))

    def add(self, more: Returns) -> None:
        by_size, if_whole = self.evidence
        self.evidence = Returns(by_size + more.by_size, if_whole + more.if_whole)

    def fade(self, kept: float) -> None:
        self.evidence = Returns(kept * self.evidence.by_size, kept * self.evidence.if_whole)


class Applicant(NamedTuple):
    evidence: Returns
    slot_bytes: int
    need: int  # slots beyond these would stay empty
    slots: int  # those that it has now


def divide(applicants: Sequence[Applicant], memory_bytes: int) -> list[int]:
    """Each one's slots from now on. What nobody has a use for is left over."""
    sizes = np.array([applicant.slot_bytes for applicant in applicants])
    needs = np.array([applicant.need for applicant in applicants])
    present = np.minimum([applicant.slots for applicant in applicants], needs)
    edges = np.minimum(_EDGES, needs[:, None])
    widths = np.diff(edges)
    slopes = np.array([applicant.evidence.by_size for applicant in applicants])
    if_whole = np.array([applicant.evidence.if_whole for applicant in applicants])
    _to_concave_slopes(slopes, widths, if_whole, np.empty(len(_EDGES), np.int64))

    # The slopes only fall, so to take the steepest bytes first is the best choice.
    order = (-slopes / sizes[:, None]).argsort(axis=None, kind="stable")
    costs = (widths * (slopes > 0) * sizes[:, None]).reshape(-1)[order]
    taken = np.clip(memory_bytes - (costs.cumsum() - costs), 0, costs)
    best = (np.bincount(order // widths.shape[1], taken, len(sizes)) // sizes).astype(np.int64)

    def hits(slots: Ints) -> Any:
        return (slopes * np.clip(slots[:, None] - edges[:, :-1], 0, widths)).sum(axis=1)

    change, reads = hits(best) - hits(present), (hits(needs) - hits(present)).sum()
    gain, loss = change[change > 0].sum(), -change[change < 0].sum()
    if gain - loss > _MIN_SAVING * reads and gain > _MIN_ADVANTAGE * loss:
        wanted = np.maximum(best, present)
    else:
        small = best * sizes <= _SMALL_CHANGE * memory_bytes
        wanted = np.where(small, np.maximum(best, present), present)
    # Those with more than their best share pay, in proportion, and no more than is needed.
    spare = np.maximum(wanted - best, 0)
    if (short := int(wanted @ sizes) - memory_bytes) > 0:
        wanted -= np.minimum(np.ceil(spare * (short / (spare @ sizes))).astype(np.int64), spare)
    return [*map(int, wanted)]


def _bins_of(sizes: Any) -> Any:
    return np.clip(_EDGES.searchsorted(sizes) - 1, 0, len(_EDGES) - 2)


@kernel
def _find_depths(groups: Any, last: Ints, tree: Any, depths: Ints) -> None:
    """For each use, the distinct ids since the id's last, itself included; 0 if there was none.

    `tree` is a Fenwick tree that counts the uses which are no longer their id's last.
    """
    replaced = 0
    for i in range(len(groups)):
        before = last[groups[i]]
        last[groups[i]] = i
        if before >= 0:
            earlier, node = 0, before
            while node:
                earlier += tree[node]
                node &= node - 1
            depths[i] = i - before - (replaced - earlier)
            node = before + 1
            while node < len(tree):
                tree[node] += 1
                node += node & -node
            replaced += 1


@kernel
def _to_concave_slopes(curves: Floats, widths: Floats, if_whole: Floats, starts: Ints) -> None:
    """Turn hits by bin into hits for each slot, pooling neighbours wherever that would rise."""
    for curve in range(len(curves)):
        hits, slots = curves[curve], widths[curve]
        bins = 0
        while bins < len(slots) and slots[bins] > 0:
            bins += 1
        beyond = if_whole[curve]
        for i in range(bins, len(slots)):
            beyond += hits[i]
            hits[i] = 0
        # Each pool's mean slope is kept at its first bin.
        pools = 0
        for i in range(bins):
            start, total, width = i, hits[i] + (beyond if i == bins - 1 else 0), slots[i]
            while pools and hits[starts[pools - 1]] * width <= total:
                pools -= 1
                for j in range(starts[pools], start):
                    total += hits[starts[pools]] * slots[j]
                    width += slots[j]
                start = starts[pools]
            hits[start], starts[pools] = total / width, start
            pools += 1
        starts[pools] = bins
        for pool in range(pools):
            for i in range(starts[pool], starts[pool + 1]):
                hits[i] = hits[starts[pool]]
