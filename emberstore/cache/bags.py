"""Bags: runs of a batch's ids whose vectors are combined into one."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.cache import simd
from emberstore.cache.batch import Batch
from emberstore.cache.kernels import ENTRIES_AHEAD, Gradients, vector_address

MODES = ("sum", "mean", "sqrtn")
_SUM, _MEAN = MODES.index("sum"), MODES.index("mean")


class Bags(NamedTuple):
    offsets: Ints  # bag b has the entries from offsets[b] up to offsets[b + 1]
    weights: Floats  # one for each entry, or none at all
    divisors: Floats  # one for each bag

    @classmethod
    def of(
        cls, ids: Ints, offsets: Ints, weights: Floats, mode: str, padding: int | None
    ) -> "Bags":
        bags = cls(offsets, weights, np.ones(len(offsets) - 1, weights.dtype))
        if MODES.index(mode) != _SUM:
            _measure(bags, ids, MODES.index(mode), padding is not None, padding or 0)
        return bags

    def gradients(self, batch: Batch, grads: Floats) -> Gradients:
        """Each entry's gradient as its bag's times a factor, so that none is ever stored."""
        if not len(self.weights) and (self.divisors == 1).all():
            return Gradients(grads, *batch.members(self.offsets), np.empty(0, grads.dtype))
        members, ends = batch.members()
        bag_of, factors = np.empty_like(members), np.empty(len(members), grads.dtype)
        scales = np.empty_like(factors)
        _spread(self, bag_of, factors, members, scales)
        return Gradients(grads, members, ends, scales)


@kernel
def _measure(bags: Bags, ids: Ints, mode: int, has_padding: bool, padding: int) -> None:
    for bag in range(len(bags.divisors)):
        total = 0.0
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            if not (has_padding and ids[i] == padding):
                weight = np.float64(bags.weights[i] if len(bags.weights) else 1.0)
                total += weight if mode == _MEAN else weight * weight
        bags.divisors[bag] = total if mode == _MEAN else np.sqrt(total)


@kernel
def _spread(bags: Bags, bag_of: Any, factors: Floats, members: Any, scales: Floats) -> None:
    """Turn `members` from entries into their bags, with each one's factor in `scales`."""
    for bag in range(len(bags.divisors)):
        divisor = bags.divisors[bag]
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            bag_of[i] = bag
            factors[i] = (bags.weights[i] if len(bags.weights) else 1) / divisor if divisor else 0
    for m in range(len(members)):
        scales[m] = factors[members[m]]
        members[m] = bag_of[members[m]]


@kernel
def pool(
    cells: Floats, slots: Ints, groups: Any, bags: Bags, pooled: Floats, start: int, stop: int
) -> None:
    """Fill a range of bags' rows in `pooled`, adding each bag's entries in input order."""
    dim = pooled.shape[1]
    for bag in range(start, stop):
        total, divisor = address(pooled, bag), bags.divisors[bag]
        simd.clear(total, dim, cells)
        if divisor == 0:
            continue
        for i in range(bags.offsets[bag], bags.offsets[bag + 1]):
            if i + ENTRIES_AHEAD < len(groups):
                coming = slots[np.uint32(groups[i + ENTRIES_AHEAD])]
                if coming >= 0:
                    simd.prefetch_span(vector_address(cells, coming), dim * cells.itemsize)
            slot = slots[np.uint32(groups[i])]
            if slot >= 0 and len(bags.weights):
                simd.add_scaled(total, vector_address(cells, slot), bags.weights[i], dim, cells)
            elif slot >= 0:
                simd.add(total, vector_address(cells, slot), dim, cells)
        if divisor != 1:
            for j in range(dim):
                pooled[bag, j] /= divisor
