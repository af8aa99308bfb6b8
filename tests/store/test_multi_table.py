"""Calls over several tables, against the same calls on each table alone."""

import threading

import numpy as np
import pytest

import emberstore as es
from tests.support import contents

DIMS = {"a": 3, "b": 16, "c": 1}


def declare(store, capacity):
    for name, dim in DIMS.items():
        admission = es.admit.MinCount(2) if name == "b" else None
        rules = {"optimizer": es.optim.Adam(0.1), "admission": admission}
        store.table(name, dim, capacity=capacity, **rules)


def everything(store):
    return {
        name: (contents(table), table.updates, table.stats().waiting)
        for name, table in store.tables.items()
    }


@pytest.mark.parametrize(("size", "capacity"), [(6, 4), (6, None), (2000, 300)])
def test_one_call_equals_a_call_for_each_table(store, clock, size, capacity):
    rng = np.random.default_rng(0)
    with es.Store(clock=clock) as reference:
        declare(store, capacity)
        declare(reference, None)
        for step in range(6):
            a, b, c = rng.integers(0, 2 * size, (3, size))
            a, offsets, weights, train = (
                a.reshape(2, -1),
                [0, 2, 2, size],
                rng.random(size),
                step != 4,
            )
            ids = {"c": es.Bags(c, offsets, "mean", weights), "a": a, "b": b.tolist()}
            found = store.lookup(ids, train=train)
            expected = {
                "c": reference["c"].pool(c, offsets, mode="mean", weights=weights, train=train),
                "a": reference["a"].lookup(a, train=train),
                "b": reference["b"].lookup(b, train=train),
            }
            assert list(found) == list(expected)
            for name in found:
                np.testing.assert_array_equal(found[name], expected[name], strict=True)
            grads = {name: rng.standard_normal(vectors.shape) for name, vectors in found.items()}
            store.update({name: (ids[name], grads[name]) for name in ids})
            reference["a"].update(a, grads["a"])
            reference["b"].update(b, grads["b"])
            reference["c"].update_pooled(c, offsets, grads["c"], mode="mean", weights=weights)
            assert all(t.stats().cached_rows <= (capacity or 99) for t in store.tables.values())
        assert everything(store) == everything(reference)


@pytest.mark.parametrize("size", [4, 2000])
@pytest.mark.parametrize("bad", ["a", "c"])
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "grads must be finite"), (3e38, "Adam's step .* overflows")]
)
def test_a_refused_table_stops_them_all(store, size, bad, value, message):
    declare(store, size // 2)
    ids = np.arange(size).repeat(2)
    found = store.lookup(dict.fromkeys(DIMS, ids))
    before = everything(store)
    grads = {name: np.ones_like(vectors) for name, vectors in found.items()}
    grads[bad][-2:, 0] = value
    with pytest.raises(ValueError, match=f"table '{bad}': {message}"):
        store.update({name: (ids, grads[name]) for name in DIMS})
    assert everything(store) == before
    assert all(table.stats().cached_rows <= size // 2 for table in store.tables.values())


def test_a_rule_that_fails_leaves_the_other_tables_uncounted(store):
    def nothing_for_seven(vector, id):
        vector[:] = np.nan if id == 7 else 1

    declare(store, 2)
    store.table("d", 2, initializer=es.init.Custom(nothing_for_seven))
    before = everything(store)
    with pytest.raises(ValueError, match=r"table 'd': nothing_for_seven .* id 7"):
        store.lookup({"a": [1, 2, 3], "b": [1], "d": [6, 7]})
    assert everything(store) == before


@pytest.mark.parametrize(
    ("call", "argument", "error", "message"),
    [
        ("lookup", [1, 2], TypeError, "ids must be a dict"),
        ("lookup", {"a": [1], "x": [1]}, KeyError, "no table 'x'"),
        ("lookup", {"a": [1], "b": [1.5]}, TypeError, "table 'b'.*ids"),
        ("lookup", {"a": [1], "b": es.Bags([1], [0, 2])}, ValueError, "table 'b'.*offsets"),
        ("lookup", {"a": [1], "b": es.Bags([1], [0, 1], "max")}, ValueError, "table 'b'.*mode"),
        ("update", {"a": [1, 2]}, TypeError, r"updates\['a'\] must be a pair"),
        ("update", {"c": ([1], [[1]]), "a": ([1], [[1]])}, ValueError, "table 'a'.*shape"),
    ],
)
def test_bad_arguments_change_nothing(store, call, argument, error, message):
    declare(store, 2)
    store["c"].lookup([1])
    before = everything(store)
    with pytest.raises(error, match=message):
        getattr(store, call)(argument)
    assert everything(store) == before


def test_no_tables_and_a_reader(store, path):
    declare(store, 2)
    assert store.lookup({}) == {}
    store.update({})
    vectors = store.lookup({"a": [1]})["a"]
    store.commit()
    with es.Store(path, read_only=True) as reader:
        assert reader["a"].store is reader
        assert reader.lookup({"a": [1, 2]})["a"].tolist() == [*vectors.tolist(), [0, 0, 0]]
        with pytest.raises(es.ReadOnlyError):
            reader.update({"a": ([1], vectors)})


def test_threads_that_name_tables_in_opposite_orders_see_whole_calls(store):
    for name in "ab":
        store.table(name, 1, initializer=es.init.Constant(0), optimizer=es.optim.SGD(1))
    store.lookup({"a": [1], "b": [1]})
    seen = []

    def train(names):
        for _ in range(100):
            store.update({name: ([1], [[-1]]) for name in names})
            seen.append(
                {vectors.item() for vectors in store.lookup(dict.fromkeys(names, 1)).values()}
            )

    threads = [threading.Thread(target=train, args=(names,)) for names in ("ab", "ba")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {len(values) for values in seen} == {1}
    assert store["a"].lookup(1) == 200


def test_a_store_that_nobody_holds_is_released_at_once(path):
    table = es.Store(path).table("t", 1)
    assert not table.store.closed
    del table
    es.Store(path).close()
