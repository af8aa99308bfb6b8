from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore.store import nearest

RNG = np.random.default_rng(0)
IDS = np.sort(RNG.integers(-(2**63), 2**63, 3000))
VECTORS, QUERIES = RNG.standard_normal((3000, 10)), RNG.standard_normal((7, 10)).astype(np.float32)


def filled(store, vectors=VECTORS, **settings):
    table = store.table("t", vectors.shape[1], **{"capacity": 100} | settings)
    table.assign(IDS[: len(vectors)], vectors)
    return table


def by_sorting(table, queries, k, metric="dot"):
    vectors, queries = table.lookup(IDS).astype(np.float64), queries.astype(np.float64)
    if metric == "cosine":
        vectors, queries = (
            v / np.linalg.norm(v, axis=1, keepdims=True) for v in (vectors, queries)
        )
    scores = queries @ vectors.T
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return IDS[order], np.take_along_axis(scores, order, 1)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int8", "int4"])
def test_it_gives_the_best_rows_in_every_precision(store, dtype, metric):
    table = filled(store, dtype=dtype)
    ids, scores = table.top_k(QUERIES, 20, metric=metric)
    expected_ids, expected_scores = by_sorting(table, QUERIES, 20, metric)
    assert (ids.tolist(), scores.dtype) == (expected_ids.tolist(), table.dtype)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-7)


def test_rows_that_blas_cannot_tell_apart_come_in_their_exact_order(store):
    """The large values cancel, and in float32 they swallow the small ones first."""
    vectors = np.zeros((3000, 8), np.float32)
    vectors[:, 0], vectors[:, 1:7], vectors[:, 7] = 2**24, VECTORS[:, :6], -(2**24)
    exact = [sum(map(Fraction, row.tolist())) for row in vectors]
    expected = sorted(range(3000), key=lambda i: -exact[i])[:50]
    assert np.argsort(-(vectors @ np.ones(8, np.float32)))[:50].tolist() != expected
    assert filled(store, vectors).top_k(np.ones(8), 50)[0].tolist() == IDS[expected].tolist()


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_scores_at_the_ends_of_float32_keep_their_order_by_the_cosine(store, scale):
    table = filled(store, VECTORS * scale)
    expected = by_sorting(table, QUERIES, 5, "cosine")[0]
    assert table.top_k(QUERIES * scale, 5, metric="cosine")[0].tolist() == expected.tolist()


def test_the_capacity_the_threads_and_the_blocks_change_no_bit(monkeypatch):
    def found(capacity, threads):
        with es.Store(threads=threads) as store:
            return filled(store, capacity=capacity).top_k(VECTORS[:70], 100, metric="cosine")

    expected = found(None, 1)
    monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", 333)
    monkeypatch.setattr(nearest, "_SCORES_PER_BLOCK", 1500)
    monkeypatch.setattr(nearest, "_SMALL_PRODUCT", 1)
    np.testing.assert_equal(found(3, 4), expected)


def test_ties_go_by_id_and_places_that_no_row_fills_are_marked(store):
    table = store.table("t", 2, fallback_id=0, initializer=es.init.Constant(9))
    table.assign([7, -1, 3, 5], [[1, 0], [1, 0], [0, 0], [2, 0]])
    ids, scores = table.top_k([1, 0], 6, metric="cosine")
    assert (ids.tolist(), scores.tolist()) == (
        [-1, 5, 7, 3, -1, -1],
        [1, 1, 1, 0, -np.inf, -np.inf],
    )
    assert table.top_k([[[0, 0]]], 2)[0].tolist() == [[[-1, 3]]]
    assert table.top_k(np.empty((0, 2)), 2)[0].shape == (0, 2)


@pytest.mark.parametrize(
    "form", [list, pa.array, np.array, lambda lists: [set(ids) for ids in lists]]
)
def test_each_query_may_have_its_own_ids_to_leave_out(store, form):
    table = filled(store)
    best = by_sorting(table, QUERIES, 8)[0]
    assert (
        table.top_k(QUERIES, 5, exclude=form(best[:, :3].tolist()))[0].tolist()
        == best[:, 3:].tolist()
    )


def test_one_flat_list_is_left_out_for_all_queries(store):
    table = filled(store)
    best = by_sorting(table, QUERIES, 9)[0]
    expected = [[i for i in ids if i not in best[:, 0]][:2] for ids in best]
    assert table.top_k(QUERIES, 2, exclude=best[:, 0])[0].tolist() == expected
    assert table.top_k(QUERIES[:2], 1, exclude=[[], best[1, :2]])[0].ravel().tolist() == [
        best[0, 0],
        best[1, 2],
    ]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"queries": np.ones((2, 9))}, "the table's dim, 10"),
        ({"queries": [[0] * 10, [1e300] * 10]}, "query 1 has a value that is not finite"),
        ({"k": 0}, "k must be"),
        ({"k": 2**50}, "do not fit in memory"),
        ({"metric": "l2"}, 'metric must be "dot" or "cosine"'),
        ({"exclude": [[1], [2]]}, "2 lists of ids, for 7 queries"),
        ({"exclude": [0.5]}, "exclude must be an integer"),
    ],
)
def test_wrong_arguments_are_named(store, wrong, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        store.table("t", 10).top_k(**{"queries": QUERIES, "k": 1} | wrong)
