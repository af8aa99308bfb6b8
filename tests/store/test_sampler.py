import numpy as np
import pytest
from scipy import stats

import emberstore as es
from emberstore.store import sampler as sampling

IDS = np.arange(60) * 7 - 100
COUNTS = np.append(np.arange(57) % 9, [40, 300, 2000])


def counted(store, **settings):
    table = store.table("t", 1, **{"capacity": 5} | settings)
    table.assign(IDS, np.zeros((len(IDS), 1)))
    table.lookup(IDS.repeat(COUNTS))
    return table


def chances_for(power):
    weights = np.maximum(COUNTS, 1.0) ** power
    return weights / weights.sum()


def tally(ids):
    return np.bincount(IDS.searchsorted(ids), minlength=len(IDS))


@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_draws_follow_the_chances_that_come_with_them(store, power):
    ids, chances = counted(store, fallback_id=1).sampler(power=power).draw(200_000)
    expected = chances_for(power)
    np.testing.assert_allclose(chances, expected[IDS.searchsorted(ids)], rtol=1e-12)
    assert stats.chisquare(tally(ids), len(ids) * expected).pvalue > 0.01
    assert stats.chisquare(tally(ids), len(ids) * chances_for(power + 0.02)).pvalue < 1e-6


@pytest.mark.parametrize(("pool", "power"), [(1, 0.3), (8, 0.75), (25, 0)])
def test_a_small_pool_gives_those_chances_on_average(store, monkeypatch, pool, power):
    """One draw from each pool, since the draws from one pool are not independent."""
    monkeypatch.setattr(sampling, "_MIN_BLOCK", 16)
    sampler, expected, drawn = (
        counted(store).sampler(power=power, pool=pool),
        chances_for(power),
        [],
    )
    for _ in range(1500):
        (row_id,), (chance,) = sampler.draw(1)
        assert chance == pytest.approx(expected[IDS.searchsorted(row_id)], rel=1e-12)
        assert len(sampler) == pool
        drawn.append(row_id)
        sampler.refresh()
    assert stats.chisquare(tally(drawn), len(drawn) * expected).pvalue > 0.01


def test_draws_depend_on_the_seed_and_the_contents_alone(monkeypatch):
    monkeypatch.setattr(sampling, "_MIN_BLOCK", 16)

    def drawn(capacity, chunk, sizes, seed=0):
        monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", chunk)
        with es.Store() as store:
            sampler = counted(store, capacity=capacity).sampler(pool=10, seed=seed)
            return np.hstack([sampler.draw(n) for n in sizes]).tolist()

    assert drawn(None, 1000, [50]) == drawn(2, 7, [20, 0, 30]) != drawn(None, 1000, [50], seed=1)


def test_a_resumed_run_draws_the_same(path):
    with es.Store(path) as store:
        table = counted(store)
        sampler = table.sampler(pool=20, seed=3)
        sampler.refresh()
        sampler.draw(10)
        table.lookup(range(500))  # the table moves on, and the pool does not
        store.commit(extra=sampler.state_dict())
        expected = [sampler.draw(50), sampler.refresh(), sampler.draw(50)]
    with es.Store(path) as store:
        sampler = store["t"].sampler()
        sampler.load_state_dict(store.extra)
        np.testing.assert_equal([sampler.draw(50), sampler.refresh(), sampler.draw(50)], expected)
        with pytest.raises(ValueError, match=r"must come from Sampler\.state_dict"):
            sampler.load_state_dict(store.extra | {"ids": b""})


def test_prefetch_announces_the_coming_draws_in_turn(store, monkeypatch):
    announced = []
    monkeypatch.setattr(es.Table, "prefetch", lambda _, ids: announced.extend(ids))
    sampler = counted(store).sampler()
    sampler.draw(3)
    sampler.prefetch(10)
    sampler.prefetch(10)
    first = sampler.draw(10)[0]
    sampler.prefetch(10)
    assert announced == [*first, *sampler.draw(20)[0]]


def test_sampling_changes_nothing_and_works_on_a_reader(path):
    with es.Store(path) as store:
        token = counted(store).state_token
        expected = store["t"].sampler().draw(20)
        assert store["t"].state_token == token
    with es.Store(path, read_only=True) as reader:
        np.testing.assert_equal(reader["t"].sampler().draw(20), expected)


def test_an_empty_table_has_nothing_to_draw_until_a_refresh(store):
    table = store.table("t", 1, fallback_id=0)
    sampler = table.sampler()
    assert len(sampler.draw(0)[0]) == 0
    with pytest.raises(ValueError, match="had no rows"):
        sampler.draw(1)
    table.lookup([5])
    sampler.refresh()
    np.testing.assert_equal(sampler.draw(2), ([5, 5], [1, 1]))


@pytest.mark.parametrize("wrong", [{"power": -1}, {"power": 9}, {"pool": 0}, {"seed": 0.5}])
def test_wrong_arguments_are_named(store, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        store.table("t", 1).sampler(**wrong)
