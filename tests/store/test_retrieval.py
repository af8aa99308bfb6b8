"""Negatives that leave no trace, the fallback row, and whole tables as arrays."""

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore._base import machine
from tests.support import column, contents, vectors_for

RULES = {"optimizer": es.optim.SGD(1), "initializer": es.init.Constant(1)}


@pytest.fixture
def table(store):
    """Id 1 has a row, id 2 a counter, 0 is the padding and -1 the fallback."""
    how = {"admission": es.admit.MinCount(2), "fallback_id": -1, "padding_id": 0, "capacity": 1}
    table = store.table("t", 1, max_cold_secs=10, **how, **RULES)
    table.lookup([1, 1, 2])
    table.assign([-1], [[5]])
    return table


@pytest.mark.parametrize(
    "update",
    [
        lambda t, ids: t.update(ids, [[1]] * 3, observe=False),
        lambda t, ids: t.update_pooled(ids, [0, 3], [[1]], mode="sum", observe=False),
        lambda t, ids: t.update_matmul(([0, 3], ids, [1, 1, 1]), [[1]], observe=False),
        lambda t, ids: t.store.update({"t": (ids, [[1]] * 3)}, observe=False),
    ],
)
def test_rows_that_are_only_drawn_as_negatives_train_and_expire_on_time(store, clock, update):
    table = store.table("t", 1, capacity=1, max_cold_secs=10, **RULES)
    table.lookup([1, 2])
    for clock.now in range(1001, 1011):
        table.lookup([1])
        update(table, [1, 2, 3])
        assert table.evict() == 0
        store.compact()
    assert contents(table)[2] == {"vector": [-9], "count": 1, "last_seen": 1000}
    clock.now += 1
    assert (table.evict(), contents(table).keys()) == (1, {1})


def test_a_delta_has_the_rows_that_trained_unobserved(store, tmp_path):
    table = store.table("t", 1, capacity=1, **RULES)
    table.lookup([1, 2, 3])
    store.snapshot(tmp_path / "1")
    table.update([1, 2], [[1], [2]], observe=False)
    store.snapshot(tmp_path / "2", base=tmp_path / "1")
    with es.Store() as other:
        other.restore(tmp_path / "2")
        assert other["t"].lookup([1, 2, 3]).tolist() == [[0], [-1], [1]]


def test_ids_without_a_row_read_and_train_the_fallback(store, table):
    ids = [[1, 3], [0, 4]]
    vectors, found = table.lookup(ids, return_found=True)
    assert vectors[..., 0].tolist() == [[1, 5], [0, 5]]
    assert found.tolist() == [[True, False], [False, False]]
    table.update(ids, [[[1], [2]], [[4], [8]]])
    assert table.lookup([1, -1], train=False).tolist() == [[0], [-5]]
    assert (column(table, "count", [-1]), len(table), table.fallback_id) == ([0], 2, -1)

    bags = es.Bags([1, 9, 0, -1], [0, 3, 4], mode="mean")
    ((pooled, found),) = store.lookup({"t": bags}, train=False, return_found=True).values()
    assert (pooled.tolist(), found.tolist()) == ([[-2.5], [-5]], [True, False, False, True])
    store.update({"t": (bags, [[2], [4]])})
    assert table.lookup([1, 9], train=False).tolist() == [[-1], [-10]]


def test_the_fallback_row_is_never_deleted_while_it_is_the_fallback(store, table, clock, tmp_path):
    clock.now += 100
    assert table.delete([-1]) == 0
    assert table.evict() == 1
    assert table.transform(lambda vector: es.DELETE) == (0, 0)
    assert contents(table).keys() == {-1}
    np.save(tmp_path / "rows.npy", np.ones((2, 1), np.float32))
    tools.import_table(tmp_path / "rows.npy", store, table="t", replace=True)
    assert contents(table).keys() == {-1, 1}

    clock.now += 100
    assert table.evict() == 1
    store.table("t", fallback_id=2)
    assert (table.evict(), contents(table).keys()) == (1, {2})


def test_a_slim_snapshot_serves_the_fallback(store, table, tmp_path):
    store.snapshot(tmp_path / "slim", with_state=False, dtype="int8")
    with es.Store() as server:
        server.restore(tmp_path / "slim")
        assert server["t"].lookup([7, 0]).tolist() == [[5], [0]]


def test_a_fallback_that_cannot_be_made_is_refused(store, table):
    before = contents(table)
    with pytest.raises(ValueError, match="both 0"):
        store.table("t", fallback_id=0)
    with pytest.raises(ValueError, match="not finite"):
        store.table("t", fallback_id=7, initializer=es.init.Constant(1e300))
    assert (contents(table), table.fallback_id) == (before, -1)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("rows", [0, 40_000])
def test_to_numpy_gives_ascending_ids_and_their_vectors(store, dtype, rows):
    table = store.table("t", 3, dtype=dtype, capacity=100)
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, rows)
    table.assign(ids, vectors_for(ids, 3))
    found, vectors = table.to_numpy()
    np.testing.assert_array_equal(found, np.sort(ids), strict=True)
    np.testing.assert_array_equal(vectors, table.lookup(found), strict=True)


def test_to_numpy_refuses_what_memory_cannot_hold(table, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 23)
    with pytest.raises(MemoryError, match=r"the 2 rows of table 't'.*scan"):
        table.to_numpy()
