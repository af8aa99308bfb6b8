import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from tests.support import EDGE_IDS, column, contents, vectors_for


def test_a_row_reads_the_same_before_and_after_demotion(store):
    table = store.table("t", 4, capacity=4)
    first = table.lookup([1, 2, 3, 3])
    assert (table.lookup([1, 2, 3, 3]) == first).all()
    table.lookup(range(10, 20))
    assert (table.lookup([1, 2, 3, 3]) == first).all()
    assert table.stats().disk_reads == 3


@pytest.mark.parametrize(("dim", "dtype"), [(64, "float32"), (24, "float64"), (50, "float32")])
def test_a_large_lookup_gives_an_ordinary_array(store, dim, dtype):
    table, vectors = store.table("t", dim, dtype=dtype), vectors_for(np.arange(1000), dim)
    vectors[900:] = 0
    table.assign(np.arange(900), vectors[:900])
    ids = np.random.default_rng(0).integers(0, 1000, (500, 100))  # over 8 MiB, which is streamed
    found = table.lookup(ids, train=False)
    assert (found == vectors[ids]).all()
    assert (found.dtype, found.flags.writeable, found.flags.c_contiguous) == (dtype, True, True)


def test_no_id_and_no_vector_is_reserved(path):
    vectors = np.arange(len(EDGE_IDS))[:, None] * np.ones(4)  # the first is all zeros
    with es.Store(path) as store:
        store.table("t", 4, capacity=1).assign(EDGE_IDS, vectors)
    with es.Store(path) as store:
        assert (store["t"].lookup(EDGE_IDS) == vectors).all()
        assert sorted(contents(store["t"])) == sorted(EDGE_IDS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("dim", [1, 3, 1025, 4097, 8192])
def test_every_dim_round_trips_through_disk(path, dim, dtype):
    vectors = np.random.default_rng(0).standard_normal((9, dim)).astype(dtype)
    with es.Store(path) as store:
        table = store.table("t", dim, dtype=dtype, capacity=2, optimizer=es.optim.SGD(1))
        table.assign(range(9), vectors)
        table.update([8, 8], vectors[:2])
    vectors[8] -= vectors[0] + vectors[1]
    with es.Store(path) as store:
        np.testing.assert_array_equal(
            store["t"].lookup(range(9), train=False), vectors, strict=True
        )


def test_evaluation_changes_nothing_but_fills_the_cache(store, clock):
    table = store.table("t", 4, capacity=3, admission=es.admit.MinCount(2))
    table.lookup([*range(8), *range(10)])
    store.commit()
    before = contents(table)
    clock.now += 50
    assert not table.lookup(range(8, 1008), train=False).any()
    table.lookup([0, 1], train=False)
    reads = table.stats().disk_reads
    table.lookup([0, 1], train=False)
    assert table.stats().disk_reads == reads
    assert not store.changed_since_commit
    assert (contents(table), table.stats().waiting) == (before, 2)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3, 2)])
def test_results_take_the_shape_of_the_ids(store, shape):
    table = store.table("t", 4, optimizer=es.optim.SGD(1))
    ids = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert table.lookup(ids).shape == (*shape, 4)
    table.update(ids, table.lookup(ids))
    assert table.contains(ids).shape == shape
    assert not table.lookup(ids).any()
    assert (len(table), table.updates, len(table.rows(ids))) == (ids.size, 1, ids.size)


def test_a_result_belongs_to_the_caller_and_so_do_the_ids(store):
    table = store.table("t", 4, initializer=es.init.Constant(1), optimizer=es.optim.SGD(1))
    table.lookup([3, 4])
    ids = np.array([1, 2])
    table.lookup(ids)[:] = 9
    ids[:] = [3, 4]  # the table remembers a lookup's ids for the update that follows
    table.update(ids, np.ones((2, 4)))
    assert table.lookup([1, 2, 3, 4])[:, 0].tolist() == [1, 1, 0, 0]


def test_an_update_finds_rows_that_moved_since_their_lookup(store):
    table = store.table("t", 4, capacity=4, initializer=es.init.Constant(1))
    table.optimizer = es.optim.SGD(1)
    table.lookup([1, 2, 3, 4])
    table.assign(range(5, 13), np.full((8, 4), 7))
    table.update([1, 2, 3, 4], np.ones((4, 4)))
    assert table.lookup(range(1, 13))[:, 0].tolist() == [0] * 4 + [7] * 8


def test_a_batch_may_be_far_larger_than_the_cache(store):
    table, ids = store.table("t", 8, capacity=64), np.arange(10_000)
    table.assign(ids, vectors_for(ids, 8))
    assert (table.lookup(ids[::-1]) == vectors_for(ids[::-1], 8)).all()
    assert (len(table), table.stats().cached_rows) == (10_000, 64)


def test_assign_takes_the_last_duplicate_and_resets_state(store):
    table = store.table("t", 1, optimizer=es.optim.Adagrad(1, initial_accumulator_value=2))
    table.update([1], table.lookup([1]) + 5)
    table.assign([1, 2, 1], [[10], [20], [30]])
    assert table.rows([1, 2]).drop_columns("last_seen").to_pydict() == {
        "id": [1, 2],
        "vector": [[30], [20]],
        "count": [1, 0],
        "sum": [[2], [2]],
    }


def test_padding_is_never_counted_stored_or_trained(store):
    table = store.table("t", 4, padding_id=-1, optimizer=es.optim.SGD(1))
    store.commit()
    assert not table.lookup([-1, -1]).any()
    table.assign([-1], np.ones((1, 4)))
    assert not store.changed_since_commit
    table.update([-1, 5], table.lookup([-1, 5]) + 1)
    assert not table.lookup(-1).any()
    stats = table.stats()
    assert (list(contents(table)), stats.waiting, stats.hits, stats.misses) == ([5], 0, 0, 1)
    with pytest.raises(ValueError, match="delete that id first"):
        store.table("t", padding_id=5)


def test_padding_beside_rows_asks_no_admission(store):
    table = store.table("t", 4, padding_id=0, admission=es.admit.MinCount(2))
    table.lookup([1, 1])
    assert table.lookup([0, 1]).any(axis=1).tolist() == [False, True]
    assert column(table, "count", [0, 1]) == [3]


def test_a_scan_is_one_moment_while_training_goes_on(store):
    table, ids = store.table("t", 2, capacity=500), np.arange(40_000)
    table.assign(ids, vectors_for(ids, 2))
    reader = table.scan(["vector", "id"])
    table.assign(ids, np.zeros((len(ids), 2)))
    batches = [reader.read_next_batch()]
    table.delete(ids[::2])
    store.commit()
    store.drop("t")
    scanned = pa.Table.from_batches([*batches, *reader]).sort_by("id")
    assert len(batches[0]) < len(ids)
    assert scanned.to_pydict() == {"vector": vectors_for(ids, 2).tolist(), "id": ids.tolist()}


@pytest.mark.parametrize("end", ["close", "rollback"])
def test_a_scan_that_is_cut_off_says_so(store, end):
    store.table("t", 4).lookup([1])
    store.commit()
    reader = store["t"].scan()
    getattr(store, end)()
    for _ in range(2):  # it must not look finished the second time
        with pytest.raises(es.ClosedError, match="during this scan"):
            reader.read_all()


def test_rows_come_in_the_order_asked_with_a_scans_columns(store):
    table = store.table("t", 4, capacity=2, optimizer=es.optim.Adam())
    table.lookup(range(6))
    assert column(table, "id", [5, 0, 77, 3, 0, 1]) == [5, 0, 3, 1]
    assert table.rows([]).schema == table.scan().schema
    assert " ".join(table.scan().schema.names) == "id vector count last_seen exp_avg exp_avg_sq"


def test_an_existing_table_keeps_what_is_left_out(path):
    rules = {"optimizer": es.optim.Adam(0.5), "admission": es.admit.MinCount(2), "padding_id": 3}
    with es.Store(path) as store:
        store.table("t", 4, capacity="1MiB", dtype=np.float64, max_cold_secs=9, seed=7, **rules)
    with es.Store(path) as store:
        table = store.table("t", 4, admission=None)
        assert table is store["t"] is store.tables["t"]
        assert (table.capacity, table.dtype, table.max_cold_secs) == ("1MiB", np.float64, 9)
        assert (table.optimizer, table.padding_id, table.seed) == (es.optim.Adam(0.5), 3, 7)
        assert table.admission is None
        for wrong in ({"dim": 5}, {"dtype": "float32"}):
            with pytest.raises(ValueError, match=f"has {next(iter(wrong))}"):
                store.table("t", capacity=1, **wrong)
        assert table.capacity == "1MiB"


def test_awkward_names_are_just_names(path):
    names = ["..", ".", "a", "A", "default", "x" * 128]
    with es.Store(path) as store:
        for value, name in enumerate(names):
            store.table(name, 1).assign([1], [[value]])
    with es.Store(path) as store:
        assert [store[name].lookup(1).item() for name in names] == list(range(len(names)))
    assert [p.name for p in path.parent.iterdir()] == ["store"]


def test_a_dropped_table_is_gone_and_its_name_is_free(store):
    old = store.table("t", 4)
    old.lookup([1])
    store.drop("t")
    with pytest.raises(KeyError, match="no table 't'"):
        store["t"]
    assert len(store.table("t", 2)) == 0
    with pytest.raises(es.ClosedError, match="dropped"):
        old.lookup([1])


@pytest.mark.parametrize("change", ["drop", "gain an optimizer"])
def test_a_scan_outlives_its_table(store, change):
    table = store.table("t", 4, capacity=10)
    table.lookup(range(50_000))
    reader = table.scan()
    if change == "drop":
        store.drop("t")
    else:
        table.optimizer = es.optim.Adam()
    assert len(reader.read_all()) == 50_000


def test_gradients_that_are_skipped_may_sum_to_infinity(store):
    table = store.table("t", 1, padding_id=0, optimizer=es.optim.SGD(1))
    table.update([0, 0], [[3e38], [3e38]])
    assert table.updates == 1


def test_a_table_shows_its_rows_cache_and_rule(store):
    table = store.table("t", 4, dtype="float16", capacity=10, optimizer=es.optim.Adagrad(0.5))
    table.lookup(range(1200))
    assert ": 1,200 rows of dim 4 in float16, 10 cached, Adagrad(lr=0.5, " in repr(table)
    store.drop("t")
    assert repr(table) == f"<emberstore.Table 't' of {store.path}: no longer usable>"
