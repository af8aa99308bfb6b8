"""Bags against PyTorch and matrices against SciPy, with a cache smaller than one batch."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import emberstore as es
from tests.support import column, contents

ROWS, DIM = 40, 11
LENGTHS = [0, 3, 1, 0, 25, 2, 7, 0]  # empty bags first, in the middle and last
OFFSETS = np.cumsum([0, *LENGTHS])


def started(store, name="t", dtype="float64", **settings):
    start = np.random.default_rng(0).standard_normal((ROWS, DIM)).astype(dtype)
    optimizer = es.optim.Adagrad(0.1, initial_accumulator_value=0.1)
    table = store.table(name, DIM, capacity=5, dtype=dtype, optimizer=optimizer, **settings)
    table.assign(range(ROWS), start)
    return table, start


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_train_as_embedding_bag_does(store, mode, weighted, padding, dtype, tolerance):
    table, start = started(store, dtype=dtype, padding_id=padding)
    layer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(start), freeze=False, mode=mode, padding_idx=padding, include_last_offset=True
    )
    optimizer = torch.optim.Adagrad(layer.parameters(), 0.1, initial_accumulator_value=0.1)
    rng, close = np.random.default_rng(1), {"rtol": tolerance, "atol": tolerance}
    for _ in range(10):
        ids = rng.integers(0, ROWS, OFFSETS[-1])
        ids[2:4] = 0  # beside other ids, and alone in a bag
        weights = rng.standard_normal(len(ids)).astype(dtype) if weighted else None
        grads = rng.standard_normal((len(LENGTHS), DIM)).astype(dtype)
        expected = layer(*(None if a is None else torch.tensor(a) for a in (ids, OFFSETS, weights)))
        pooled = table.pool(ids, OFFSETS, mode=mode, weights=weights)
        np.testing.assert_allclose(pooled, expected.detach(), **close)
        table.update_pooled(ids, OFFSETS, grads, mode=mode, weights=weights)
        optimizer.zero_grad()
        expected.backward(torch.tensor(grads))
        optimizer.step()
    np.testing.assert_allclose(table.lookup(range(1, ROWS)), layer.weight.detach()[1:], **close)


@pytest.mark.parametrize(
    ("mode", "weights", "pooled", "factor"),
    [
        ("mean", None, 12 / 2, 1 / 2),
        ("sqrtn", None, 12 / 2**0.5, 1 / 2**0.5),
        ("mean", [3, 4, 9], 3 * 12 / 7, 3 / 7),
        ("sqrtn", [3, 4, 9], 3 * 12 / 5, 3 / 5),
        ("mean", [3, -3, 9], 0, 0),
    ],
)
def test_waiting_ids_count_in_the_divisor_and_padding_does_not(
    store, mode, weights, pooled, factor
):
    rules = {"admission": es.admit.Never(), "optimizer": es.optim.SGD(1), "padding_id": 0}
    table = store.table("t", 1, dtype="float64", **rules)
    table.assign([1], [[12]])
    assert table.pool([1, 2, 0], [0, 3], mode=mode, weights=weights).item() == pytest.approx(pooled)
    table.update_pooled([1, 2, 0], [0, 3], [[1]], mode=mode, weights=weights)
    assert table.lookup(1).item() == pytest.approx(12 - factor)


def matrix_forms():
    rng = np.random.default_rng(2)
    row, col, values = rng.integers(1, 6, 90), rng.integers(0, ROWS, 90), rng.standard_normal(90)
    coo = scipy.sparse.coo_array((values, (row, col)), shape=(7, ROWS))
    order = row.argsort()
    plain = (row[order].searchsorted(range(8)), col[order], values[order])
    unsorted = scipy.sparse.csr_matrix(plain[::-1], shape=coo.shape)
    assert not unsorted.has_canonical_format
    forms = {"coo": coo, "unsorted csr": unsorted, "plain": plain}
    return coo.toarray(), np.bincount(col, minlength=ROWS), forms | {"csc": coo.tocsc()}


@pytest.mark.parametrize("form", ["coo", "unsorted csr", "plain", "csc"])
def test_matmul_is_the_dense_product(store, form):
    (dense, counts, forms), (table, start) = matrix_forms(), started(store)
    np.testing.assert_allclose(table.matmul(forms[form]), dense @ start, atol=1e-12)
    assert form == "csc" or column(table, "count", range(ROWS)) == counts.tolist()
    grads = np.random.default_rng(3).standard_normal((7, DIM))
    table.update_matmul(forms[form], grads)
    g = dense.T @ grads
    expected = start - 0.1 * g / (np.sqrt(0.1 + g * g) + 1e-10)
    np.testing.assert_allclose(table.lookup(range(ROWS)), expected, atol=1e-12)


def test_a_matrix_may_be_as_wide_as_the_ids(store):
    table = store.table("t", 1)
    table.assign([2**62], [[3]])
    wide = scipy.sparse.coo_array(([True], ([1], [2**62])), shape=(2, 2**62 + 1))
    assert table.matmul(wide).tolist() == [[0], [3]]


@pytest.mark.parametrize(
    "lists",
    [
        pa.array([[9], [1, 2], None, [3]])[1:],
        pa.chunked_array([[[1, 2]], [[], [3]]], pa.large_list(pa.uint8())),
    ],
)
def test_an_arrow_list_array_needs_no_offsets(store, lists):
    (a, _), (b, _) = started(store, "a"), started(store, "b")
    nested, flat = {"weights": pa.array([[1, 2], [], [3]])}, {"weights": [1, 2, 3]}
    pooled = a.pool(lists, mode="mean", **nested)
    assert (pooled == b.pool([1, 2, 3], [0, 2, 2, 3], mode="mean", **flat)).all()
    a.update_pooled(lists, pooled, mode="mean", **nested)
    b.update_pooled([1, 2, 3], [0, 2, 2, 3], pooled, mode="mean", **flat)
    assert contents(a) == contents(b)
    assert a.pool(pa.array([[], []]), mode="sum").tolist() == [[0] * DIM] * 2
    assert a.pool([], [0], mode="sum").shape == (0, DIM)


def test_no_vector_is_built_for_each_id_and_threads_change_no_bit(tmp_path):
    rng, results = np.random.default_rng(0), []
    ids, offsets = rng.integers(0, 3000, 100_000), np.arange(0, 100_001, 100)
    for threads in (1, 4):
        with es.Store(threads=threads) as store:
            table = store.table("t", 256, optimizer=es.optim.SGD(0.1))
            table.update_pooled(ids, offsets, table.pool(ids, offsets, mode="mean"), mode="mean")
            tracemalloc.start()
            table.update_pooled(ids, offsets, table.pool(ids, offsets, mode="mean"), mode="mean")
            assert tracemalloc.get_traced_memory()[1] < len(ids) * 256 * 4 / 5
            tracemalloc.stop()
            results.append(table.lookup(range(3000)))
    assert (results[0] == results[1]).all()


GRADS = np.ones((2, DIM))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.pool([1, 2], [1, 2], mode="sum"), r"offsets\[0\] must be 0"),
        (lambda t: t.pool([1, 2], [0, 2, 1, 2], mode="sum"), r"offsets\[2\] is 1, below"),
        (lambda t: t.pool([1, 2], [0, 1], mode="sum"), r"offsets\[1\] is 1, but the last"),
        (lambda t: t.pool([1, 2], [0, 9], mode="sum"), r"offsets\[1\] is 9"),
        (lambda t: t.pool([1, 2], [], mode="sum"), "one entry more"),
        (lambda t: t.pool([1, 2], [0.0, 2.0], mode="sum"), "offsets must be an integer"),
        (lambda t: t.pool([1, 2], mode="sum"), "offsets is needed"),
        (lambda t: t.pool([[1, 2]], [0, 2], mode="sum"), "ids must be flat"),
        (lambda t: t.pool([1, 2], [0, 2], mode="max"), "sum, mean, sqrtn"),
        (lambda t: t.pool([1, 2], [0, 2], mode="sum", weights=[1]), "weights has shape"),
        (lambda t: t.pool([1, 2], [0, 2], mode="sum", weights=[1, np.nan]), r"weights\[1\]"),
        (lambda t: t.pool([1, 2], [0, 2], mode="mean", weights=[1e308] * 2), "bag 0 overflow"),
        (lambda t: t.pool(pa.array([[1, None]]), mode="sum"), "nulls"),
        (lambda t: t.update_pooled([1], [0, 1], GRADS, mode="sum"), "1 bags"),
        (lambda t: t.update_pooled([1], [0, 1, 1], GRADS * [[1], [np.inf]], mode="sum"), "bag 1"),
        (lambda t: t.update_matmul(([0, 1, 2], [1, 2], [1, 1e300]), GRADS), "id 2 overflows"),
        (lambda t: t.matmul(([0, 3], [1, 2], [1, 1])), r"indptr\[1\] is 3"),
        (lambda t: t.matmul(np.eye(3)), "SciPy sparse matrix"),
    ],
)
def test_wrong_bags_are_refused_and_change_nothing(store, call, message):
    table, _ = started(store)
    store.commit()
    before = contents(table)
    with pytest.raises((TypeError, ValueError), match=message):
        call(table)
    assert (contents(table), store.changed_since_commit) == (before, False)
