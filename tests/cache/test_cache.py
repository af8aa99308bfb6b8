"""The hot tier: its index and its memory."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emberstore as es
from emberstore._base.record import HEADER
from emberstore.cache import policy
from emberstore.cache.arena import Arena, Pages
from emberstore.cache.batch import Batch
from tests.model import mix


def headers(ids):
    records = np.zeros(len(ids), HEADER)
    records["id"], records["count"] = ids, np.negative(ids)
    return records


@given(st.integers(1, 300), st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 199)))))
def test_an_arena_is_a_set_of_records(capacity, changes):
    arena, dirty = Arena(HEADER, capacity), {}
    for turn, (adding, ids) in enumerate(changes):
        if adding:
            new = sorted(ids - dirty.keys())
            arena.append(headers(new), dirty=turn % 2 == 0)
            dirty |= dict.fromkeys(new, turn % 2 == 0)
        else:
            gone = [i for i in ids if dirty.pop(i, None) is not None]
            arena.remove(arena.find(np.array(gone, np.int64))[0])
            arena.release_spare()
        slots, missing = arena.find(np.arange(200))
        assert np.flatnonzero(slots >= 0).tolist() == sorted(dirty)
        assert (arena.size, missing) == (len(dirty), 200 - len(dirty))
        assert arena.take(slots[slots >= 0]).tobytes() == headers(sorted(dirty)).tobytes()
        assert arena.dirty[slots[slots >= 0]].tolist() == [dirty[i] for i in sorted(dirty)]


def test_ids_whose_index_tags_collide_stay_apart(store):
    first_with_tag = {}
    for row_id in range(10**6):
        twin = first_with_tag.setdefault(mix(row_id) >> 32, row_id)
        if twin != row_id:
            break
    table = store.table("t", 1)
    table.assign([twin], [[1]])
    assert table.contains([twin, row_id]).tolist() == [True, False]
    table.assign([row_id], [[2]])
    assert table.lookup([twin, row_id]).tolist() == [[1], [2]]
    table.delete([row_id])
    assert table.lookup([twin, row_id], train=False).tolist() == [[1], [0]]


def test_pages_keep_their_contents_when_they_cannot_be_remapped():
    pages = Pages(100)
    held = pages.view(100)
    held[:] = 7
    pages.resize(1 << 20)
    assert pages.view(101).tolist() == [7] * 100 + [0]


def test_a_size_covers_all_that_the_cache_holds(store):
    table = store.table("t", 16, capacity="1MiB", optimizer=es.optim.Adam())
    for batch in (100, 1000, 50_000, 100):
        table.lookup(np.arange(batch) + 10 * batch)
        assert table.stats().cache_bytes <= 2**20
    assert table.stats().cache_bytes > 0.95 * 2**20
    assert len(store._session.engine().tables["t"].residency.rows.records) < 1.2 * 2**20 / 224


@pytest.mark.parametrize("size", [0, 1, 2**16 - 1, 2**16, 70_000])
@pytest.mark.parametrize("kinds", [3, 2**62])
def test_a_batch_groups_ids_in_order_of_first_appearance(size, kinds):
    ids = np.random.default_rng(0).integers(-kinds, kinds, size)
    batch, expected = Batch.of(ids), collections.Counter(ids.tolist())
    assert batch.distinct.tolist() == list(expected)
    assert batch.sightings.tolist() == list(expected.values())
    assert (batch.distinct[batch.groups] == ids).all()


@pytest.mark.parametrize("seed", range(20))
def test_the_policy_never_takes_a_slot_in_use_while_there_are_others(seed):
    """Rows are replaced in the middle of a call, so results depend on this."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 3000))
    arena, records = Arena(HEADER, size), np.zeros(size, HEADER)
    records["id"], records["heat"] = np.arange(size), rng.integers(-(2**31), 2**31, size)
    arena.append(records, dirty=False)
    arena.expected[:size], arena.hand = rng.integers(0, 2, size), int(rng.integers(size))
    in_use = (arena.hand + np.arange(rng.integers(1, size))) % size
    count = int(rng.choice([1, size - len(in_use)]))
    victims = policy.coldest(arena, count, in_use, float(rng.integers(10**5)))
    assert len(np.setdiff1d(victims, in_use)) == count
