import copy

import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash

import emberstore as es
from tests.support import contents

ONES = np.ones((2, 4))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (np.array([1, -2], np.int8), [1, -2]),
        (np.array([1, 2], ">i8"), [1, 2]),
        (np.array([2**64 - 1, 2**63], np.uint64), [-1, -(2**63)]),
        ([-5, 2**63 + 1], [-5, 1 - 2**63]),
        (np.array([3, 2**60 + 1], object), [3, 2**60 + 1]),
        (np.arange(8)[::-4], [7, 3]),
        (np.broadcast_to(np.int64(4), 2), [4, 4]),
        (pa.array([9, 1, 2], pa.int32())[1:], [1, 2]),
        (pa.chunked_array([[1], [2**64 - 2]], pa.uint64()), [1, -2]),
        (torch.tensor([5, 6]), [5, 6]),
        (range(2), [0, 1]),
    ],
)
def test_integers_in_any_form_are_ids(store, given, meant):
    table = store.table("t", 4)
    assert (table.lookup(given) == table.lookup(meant)).all()
    assert set(contents(table)) == set(meant)


@pytest.mark.parametrize(
    "given",
    [
        np.arange(8).reshape(2, 4),
        np.asfortranarray(np.arange(8, dtype=np.float32).reshape(2, 4)),
        np.arange(8, dtype=">f4").reshape(2, 4),
        np.frombuffer(b"x" + np.arange(8, dtype="f4").tobytes(), "f4", offset=1).reshape(2, 4),
        pa.FixedSizeListArray.from_arrays(pa.array(np.arange(-4, 8, dtype="f4")), 4)[1:],
    ],
)
def test_numbers_in_any_form_are_vectors(store, given):
    table = store.table("t", 4, optimizer=es.optim.SGD(0.5))
    table.assign([1, 2], given)
    table.update([1, 2], given)
    assert (2 * table.lookup([1, 2])).ravel().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.lookup(np.array([1.0])), TypeError, "ids must be integers, not float64"),
        (lambda t: t.lookup([1, 2.5]), TypeError, "must be an integer, not 2.5"),
        (lambda t: t.lookup(["a"]), TypeError, "hash_ids"),
        (lambda t: t.lookup([True]), TypeError, "not bool"),
        (lambda t: t.lookup(None), TypeError, "not None"),
        (lambda t: t.lookup([2**64]), ValueError, "18446744073709551616"),
        (lambda t: t.lookup([[1], [2, 3]]), ValueError, "rectangular"),
        (lambda t: t.lookup(pa.array([1, None])), ValueError, "1 nulls"),
        (lambda t: t.lookup(np.ma.array([1, 2], mask=[0, 1])), ValueError, "masked"),
        (lambda t: t.lookup([9], train="no"), TypeError, "train must be True or False"),
        (lambda t: t.delete([1.0]), TypeError, "integer"),
        (lambda t: t.update([1, 2], ONES.T), ValueError, r"shape \(4, 2\).*need \(2, 4\)"),
        (lambda t: t.update([1, 2], ONES * 1j), TypeError, "real numbers"),
        (lambda t: t.update([1, 2], ONES * [[1], [np.nan]]), ValueError, "id 2 at position 1.*nan"),
        (lambda t: t.update([1, 99], ONES * [[1], [np.inf]]), ValueError, "id 99.*inf"),
        (lambda t: t.update([1, 1], ONES * 3e38), ValueError, "id 1 overflows"),
        (lambda t: t.assign([1, 9], ONES * [[1], [1e39]]), ValueError, "finite as float32"),
        (lambda t: t.assign([1, 9], ONES[0]), ValueError, "shape"),
        (lambda t: t.scan(["id", "nope"]), ValueError, "some of.*'vector'"),
        (lambda t: t.scan("id"), TypeError, "list of names"),
        (copy.deepcopy, TypeError, "cannot be pickled or copied"),
    ],
)
def test_a_refused_call_names_the_cause_and_changes_nothing(store, clock, call, error, message):
    table = store.table("t", 4, capacity=2, optimizer=es.optim.Adam())
    table.lookup([1, 2, 3])
    store.commit()
    before = contents(table)
    clock.now += 5
    with pytest.raises(error, match=message):
        call(table)
    assert (contents(table), table.updates, store.changed_since_commit) == (before, 0, False)
    assert table.stats().cached_rows <= 2


@pytest.mark.parametrize(
    "wrong",
    [
        *({"name": name} for name in ["", "a/b", "a b", "é", "a\n", "x" * 129, 5]),
        *({"dim": dim} for dim in [0, 8193, 4.0, True, None]),
        *({"capacity": capacity} for capacity in [0, -1, 1.5, "10", "1 parsec", "8B"]),
        *({"dtype": dtype} for dtype in ["float8", "int32", "nope", None]),
        {"optimizer": es.optim.SGD},
        {"optimizer": es.init.Normal()},
        {"initializer": None},
        {"admission": 3},
        {"padding_id": 1.0},
        {"max_cold_secs": -1},
        {"demote_after_secs": "1d"},
        {"seed": None},
    ],
    ids=str,
)
def test_a_wrong_table_argument_is_named(store, wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} must"):
        store.table(**{"name": "t", "dim": 4} | wrong)
    assert not store.tables


@pytest.mark.parametrize(
    "wrong", [{"threads": 0}, {"disk_buffer": "1KiB"}, {"clock": 5}, {"direct_io": "yes"}], ids=str
)
def test_a_wrong_store_argument_is_named_and_makes_no_folder(path, wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} must"):
        es.Store(path, **wrong)
    assert not path.exists()


def test_a_broken_clock_changes_nothing(store, clock):
    table = store.table("t", 4)
    clock.now = float("nan")
    with pytest.raises(ValueError, match="clock"):
        table.lookup([1])
    assert len(table) == 0


def test_a_capacity_beyond_the_machine_warns(store):
    with pytest.warns(UserWarning, match="this machine has") as caught:
        table = store.table("t", 4, capacity="900TiB")
    assert caught[0].filename == __file__
    assert table.lookup([1]).any()


def xxh64(data, seed=0):
    return np.uint64(xxhash.xxh64_intdigest(data, seed)).astype(np.int64)


def as_column(lists):
    """What pandas holds in a column of lists."""
    return np.fromiter(lists, object)


def test_hash_ids_is_xxh64():
    words = ["é\0" * (size // 3) + "x" * (size % 3) for size in range(100)]
    assert es.hash_ids(words, 7).tolist() == [xxh64(word.encode(), 7) for word in words]
    numbers = np.array([[0, -1], [2**62, 5]])
    salted = es.hash_ids(numbers, salt="user")
    seed = xxhash.xxh64_intdigest(b"user")
    assert salted.tolist() == [[xxh64(n.tobytes(), seed) for n in row] for row in numbers]


@pytest.mark.parametrize(
    "values",
    [
        [b"a", ""],
        np.array(["a", ""]),
        np.array(["a", ""], object),
        pa.array(["x", "a", ""])[1:],
        pa.chunked_array([["a"], [""]], pa.large_string()),
        pa.array(["a", ""]).dictionary_encode(),
    ],
)
def test_text_hashes_the_same_in_any_form(values):
    assert es.hash_ids(values).tolist() == [xxh64(b"a"), xxh64(b"")]


@pytest.mark.parametrize(
    "form",
    [
        list,
        pa.array,
        lambda lists: pa.chunked_array([[lists[0], *lists[:2]], lists[2:]])[1:],
        as_column,
    ],
)
@pytest.mark.parametrize("lists", [[["a", "b"], [], None, ["a"]], [[5], [], None, [6, 7]]])
def test_hash_ids_of_ragged_lists_are_bags(store, form, lists):
    found = es.hash_ids(form(lists), salt=7)
    expected = [es.hash_ids(each or [], salt=7).tolist() for each in lists]
    assert found.to_pylist() == expected
    table = store.table("t", 2)
    pooled = table.pool(found, mode="sum")
    assert np.array_equal(pooled, [table.lookup(ids).sum(0) for ids in expected])


def test_hash_ids_keeps_shapes_and_refuses_what_is_ambiguous():
    assert [es.hash_ids(v).shape for v in ("a", 5, [], [["a", "b"]])] == [(), (), (0,), (1, 2)]
    for wrong in (
        ["a", 1],
        [1.5],
        ["a", None],
        pa.array([None, "a"]),
        [["a"], [1, 2]],
        [[[1]], []],
    ):
        with pytest.raises((TypeError, ValueError), match="values"):
            es.hash_ids(wrong)
