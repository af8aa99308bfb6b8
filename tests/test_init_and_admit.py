import numpy as np
import pytest
from scipy import stats

import emberstore as es
from tests.support import column


@pytest.mark.parametrize(
    ("initializer", "law"),
    [
        (es.init.Normal(), stats.norm(0, 0.01)),
        (es.init.Normal(3, 2), stats.norm(3, 2)),
        (es.init.TruncatedNormal(1, 0.5), stats.truncnorm(-2, 2, 1, 0.5)),
        (es.init.Uniform(-1, 3), stats.uniform(-1, 4)),
    ],
)
def test_first_values_follow_their_law_independently(store, initializer, law):
    values = store.table("t", 16, dtype="float64", initializer=initializer).lookup(range(20_000))
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 0.001
    assert law.support()[0] <= values.min() <= values.max() <= law.support()[1]
    neighbours = np.hstack([values[:-1], values[1:]])
    assert abs(np.corrcoef(neighbours.T) - np.eye(32)).max() < 0.035


def test_normal_has_the_right_tails(store):
    table = store.table("t", 16, dtype="float64", initializer=es.init.Normal(std=1))
    values = table.lookup(range(400_000)).ravel()
    edges = [-np.inf, -4.2, -3.9, -3.65, -3.3, -3, -2, -0.2, 0, 0.2, 2, 3, 3.3, 3.65, 4, np.inf]
    expected = np.diff(stats.norm.cdf(edges)) * len(values)
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 0.001


def test_a_first_value_depends_on_seed_name_and_id_alone(store):
    first = store.table("t", 4).lookup([5, 6, 7])
    with es.Store() as other:
        assert (other.table("t", 4, capacity=1).lookup([7, 9, 6, 5])[[3, 2, 0]] == first).all()
        assert (other.table("u", 4).lookup([5, 6, 7]) != first).all()
        other.drop("t")
        assert (other.table("t", 4, seed=1).lookup([5, 6, 7]) != first).all()


def test_an_initializer_that_overflows_makes_no_row(store):
    table = store.table("t", 4, initializer=es.init.Constant(1e300))
    with pytest.raises(ValueError, match="not finite as float32"):
        table.lookup([1])
    assert (len(table), table.stats().waiting) == (0, 0)


def test_the_whole_batch_is_counted_before_admission(store):
    table = store.table("t", 4, initializer=es.init.Constant(1), admission=es.admit.MinCount(3))
    assert table.lookup([7, 7, 7, 8])[:, 0].tolist() == [1, 1, 1, 0]
    assert table.contains([7, 8]).tolist() == [True, False]


def test_counters_spill_survive_a_restart_and_never_displace_a_row(path):
    with es.Store(path) as store:
        table = store.table("t", 4, capacity=8, admission=es.admit.MinCount(3))
        table.assign(range(-8, 0), np.ones((8, 4)))
        for _ in range(2):
            assert not table.lookup(range(5000)).any()
        stats = table.stats()
        assert (stats.rows, stats.cached_rows, stats.demotions) == (8, 8, 0)
        assert (stats.waiting, stats.cached_counters) == (5000, 8)
    with es.Store(path) as store:
        assert store["t"].lookup(range(5001)).any(axis=1).tolist() == [True] * 5000 + [False]
        assert set(column(store["t"], "count", range(5000))) == {3}


def test_probability_applies_to_each_sighting_however_batches_fall(store):
    ids, settings = np.arange(20_000), {"initializer": es.init.Uniform(0, 1)}
    table = store.table("t", 4, admission=es.admit.Probability(0.2), **settings)
    for sightings in (1, 2, 3):
        first_values = table.lookup(ids)[table.contains(ids), 0]
        assert stats.binomtest(len(table), len(ids), 1 - 0.8**sightings).pvalue > 0.001
        assert stats.kstest(first_values, "uniform").pvalue > 0.001  # not tied to admission
    with es.Store() as other:
        at_once = other.table("t", 4, admission=es.admit.Probability(0.2), **settings)
        at_once.lookup(ids.repeat(3))
        assert (at_once.contains(ids) == table.contains(ids)).all()


@pytest.mark.parametrize("rule", [es.admit.Never(), es.admit.Probability(0)])
def test_assign_bypasses_admission_and_keeps_the_count(store, rule):
    table = store.table("t", 4, admission=rule, optimizer=es.optim.SGD(1))
    table.update([1, 1], table.lookup([1, 1]) + 1)
    assert len(table) == 0
    table.assign([1], [[1, 2, 3, 4]])
    assert table.lookup(1).tolist() == [1, 2, 3, 4]
    assert (column(table, "count", [1]), table.stats().waiting) == ([3], 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: es.admit.MinCount(0),
        lambda: es.admit.MinCount(2.5),
        lambda: es.admit.Probability(1.5),
        lambda: es.init.Normal(std=-1),
        lambda: es.init.Uniform(1, 0),
        lambda: es.init.Constant(float("inf")),
    ],
)
def test_impossible_rules_are_refused(make):
    with pytest.raises((TypeError, ValueError), match="must"):
        make()
