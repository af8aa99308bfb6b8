"""The horizon, against a list of the announcements."""

import numpy as np
import pytest

from emberstore._base.jit import kernel
from emberstore.cache.horizon import DISTANCES, Horizon, nearness


@kernel
def nearness_of(outlook, ids, found):
    for i in range(len(ids)):
        found[i] = nearness(outlook, ids[i])


def distances(horizon, ids):
    found = np.empty(len(ids), np.int64)
    nearness_of(horizon.outlook, ids, found)
    return [None if near < 0 else DISTANCES - 1 - near for near in found.tolist()]


@pytest.mark.parametrize(("depth", "period"), [(1, 1), (7, 1), (32, 1), (33, 2), (200, 8)])
def test_it_knows_the_period_of_each_next_use(depth, period):
    rng, horizon, coming = np.random.default_rng(depth), Horizon(), {}
    ids = np.arange(600)
    for number in range(5, 400):
        batch = rng.integers(0, len(ids), 9)
        assert horizon.add(batch, number, 1 << 20) == len(batch)
        coming[number] = set(batch.tolist())
        if len(coming) == depth:
            first = min(coming)
            if number % 13 == 0:
                uses = {i: n for n in sorted(coming, reverse=True) for i in coming[n]}
                expected = [uses[i] // period - first // period if i in uses else None for i in ids]
                assert distances(horizon, ids) == expected
            gone = coming.pop(first)
            horizon.remove(np.array([*gone], np.int64), first)
            for later in coming:
                coming[later] -= gone if later // period == first // period else set()


def test_it_takes_what_fits_and_gives_its_memory_back():
    horizon, ids = Horizon(), np.arange(5000)
    assert horizon.add(ids, 0, 8000) == 750
    assert (horizon.size_bytes, horizon.room(8000)) == (8000, 0)
    assert distances(horizon, ids[748:752]) == [0, 0, None, None]
    assert horizon.add(ids[750:], 0, 80_000) == 4250
    assert set(distances(horizon, ids)) == {0}
    horizon.remove(ids, 0)
    assert horizon.size_bytes == 0
