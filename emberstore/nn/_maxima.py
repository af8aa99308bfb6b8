"""Bags pooled by their maximum. A table pools only by sums, so their ids are looked up singly."""

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.nn._request import IdRequest


def pool(bags: IdRequest, entries: Floats, padding_id: int | None) -> tuple[Floats, Ints]:
    """Each bag's maxima, and which entry gave each. An empty bag gives zeros, from entry -1."""
    assert bags.offsets is not None
    pooled = np.zeros((bags.size, entries.shape[1]), entries.dtype)
    winners = np.full(pooled.shape, -1, np.int64)
    counted = np.ones(len(entries), bool) if padding_id is None else bags.ids != padding_id
    _pool(entries, counted, bags.offsets, pooled, winners)
    return pooled.reshape(*bags.shape, entries.shape[1]), winners


def spread(grads: Floats, winners: Ints, entries: int) -> Floats:
    """The gradient of each entry, given that of the maxima."""
    result = np.zeros((entries + 1, winners.shape[1]), grads.dtype)  # The last row takes the -1s.
    result[winners, np.arange(winners.shape[1])] = grads.reshape(winners.shape)
    return result[:-1]


@kernel
def _pool(entries: Floats, counted: Ints, offsets: Ints, pooled: Floats, winners: Ints) -> None:
    for bag in range(len(pooled)):
        for i in range(offsets[bag], offsets[bag + 1]):
            if counted[i]:
                for j in range(entries.shape[1]):
                    if winners[bag, j] < 0 or entries[i, j] > pooled[bag, j]:
                        pooled[bag, j], winners[bag, j] = entries[i, j], i
