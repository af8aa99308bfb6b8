"""Tables of 16-bit floats and of integer codes, against PyTorch's and FBGEMM's conversions."""

import itertools
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import emberstore as es
import emberstore.nn.torch as enn
from emberstore import tools
from tests.support import column, contents, run_python

HALVES = ["float16", "bfloat16"]
IDS = np.arange(500)


def nearest(values, dtype):
    return torch.tensor(values, dtype=torch.float32).to(getattr(torch, dtype)).float().numpy()


def by_fbgemm(values, dtype):
    import fbgemm_gpu  # noqa: F401 (this registers its ops)

    ops, bits = torch.ops.fbgemm, int(dtype[3:])
    packed = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(values), bits)
    return ops.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, bits).numpy()


def of_all_sizes(dim, largest=4):
    rng = np.random.default_rng(0)
    sizes = 10.0 ** rng.uniform(-9, largest, (len(IDS), 1))
    return (rng.standard_normal((len(IDS), dim)) * sizes).astype(np.float32)


def train(table, steps=6):
    rng = np.random.default_rng(1)
    for _ in range(steps):
        ids = rng.integers(0, 3000, 4000)
        table.update(ids, table.lookup(ids) + rng.standard_normal((4000, table.dim), np.float32))
    return table


@pytest.mark.parametrize("dim", [1, 19, 64])
@pytest.mark.parametrize("dtype", HALVES)
def test_assign_rounds_to_the_nearest_and_every_read_gives_float32(store, dtype, dim):
    table, values = store.table("t", dim, dtype=dtype, capacity=50), of_all_sizes(dim)
    table.assign(IDS, values)
    expected = nearest(values, dtype)
    assert (table.precision, table.dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(table.lookup(IDS), expected, strict=True)
    assert column(table, "vector", IDS) == expected.tolist()
    assert [row["vector"] for _, row in sorted(contents(table).items())] == expected.tolist()
    pooled = table.pool(IDS, np.arange(0, 501, 2), mode="sum")
    np.testing.assert_array_equal(pooled, expected[::2] + expected[1::2], strict=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("start", "step"), [(1, 1e-4), (-1, -1e-4), (2**-20, 2**-20 * 1e-3)])
def test_steps_below_the_precision_add_up(store, dtype, start, step):
    """Rounding to the nearest would leave each value where it started."""
    table = store.table("t", 64, dtype=dtype, optimizer=es.optim.SGD(1))
    table.assign(IDS, np.full((len(IDS), 64), start))
    for _ in range(200):
        table.update(IDS, np.full((len(IDS), 64), -step))
    moved = (table.lookup(IDS) - start) / (200 * step)
    assert moved.mean() == pytest.approx(1, abs=0.015)
    # The columns of a row, and the rows of a column, draw independently.
    assert moved.mean(axis=1).std() == pytest.approx(moved.std() / 8, rel=0.15)
    assert moved.mean(axis=0).std() == pytest.approx(moved.std() / len(IDS) ** 0.5, rel=0.3)


def test_state_in_16_bits_does_not_stall(store):
    table = store.table("t", 16, optimizer=es.optim.Adagrad(0.01), state_dtype="bfloat16")
    table.lookup(IDS)
    for _ in range(600):  # a sum that is rounded to the nearest stops at 256
        table.update(IDS, np.ones((len(IDS), 16)))
    assert table.state_dtype == "bfloat16"
    assert np.mean(column(table, "sum", IDS)) == pytest.approx(600, rel=0.005)


@pytest.mark.parametrize("dtype", HALVES)
def test_capacity_and_threads_change_no_bit(dtype):
    def trained(threads, capacity, seed=0):
        with es.Store(threads=threads, clock=lambda: 0) as store:
            rules = {"optimizer": es.optim.RowwiseAdam(), "initializer": es.init.Constant(0.5)}
            how = {"dtype": dtype, "state_dtype": "bfloat16", "capacity": capacity, "seed": seed}
            return contents(train(store.table("t", 72, **rules, **how)))

    assert trained(1, None) == trained(3, 100) != trained(1, None, seed=1)


@pytest.mark.slow
def test_a_processor_without_half_instructions_gives_the_same_bits():
    code = """
        import numpy as np, emberstore as es, zlib
        values = np.arange(2**16, dtype="u2").view("f2").astype("f4")
        values = values[abs(values) < 60_000][:63_000].reshape(-1, 9)
        table = es.Store().table("t", 9, dtype="float16", optimizer=es.optim.SGD(0.01))
        ids = np.arange(len(values))
        table.assign(ids, values)
        assert table.lookup(ids).tobytes() == values.tobytes()
        table.update(ids, values)
        print(zlib.crc32(table.lookup(ids)))
    """
    plain = os.environ | {"NUMBA_CPU_NAME": "generic"}
    assert run_python(code, env=plain) == run_python(code)


def test_a_custom_rule_computes_in_float32(store):
    def decay(vector, grad, m):
        for j in range(len(vector)):
            m[j] += grad[j] * 2**-30  # float16 has nothing as small
            vector[j] -= m[j] * 2**30

    table = store.table("t", 2, dtype="float16", optimizer=es.optim.Custom(decay, state={"m": 2}))
    table.assign([1], [[1, 2]])
    table.update([1], [[0.25, 0.5]])
    assert table.lookup(1).tolist() == [0.75, 1.5]
    assert column(table, "m", [1]) == [[2**-32, 2**-31]]


@pytest.mark.parametrize("dtype", HALVES)
def test_transform_rounds_to_the_nearest(store, dtype):
    def third(vector):
        for j in range(len(vector)):
            vector[j] /= 3

    table, values = store.table("t", 5, dtype=dtype), nearest(of_all_sizes(5), dtype)
    table.assign(IDS, values)
    table.transform(third)
    np.testing.assert_array_equal(table.lookup(IDS), nearest(values / np.float32(3), dtype))


@pytest.mark.parametrize("dtype", [*HALVES, "int8", "int4"])
def test_a_transform_that_rounding_undoes_changes_no_row(store, dtype):
    def nudge(vector):
        vector[1] += 1e-5

    table = store.table("t", 3, dtype=dtype)
    table.assign([1, 2], [[0, 1, 15], [0, 0, 1e-4]])
    assert table.transform(nudge).changed == 1
    table.delete([2])
    token = table.state_token
    assert table.transform(nudge).changed == 0
    assert table.state_token == token


def test_whatever_overflows_is_refused_and_changes_nothing(store, tmp_path):
    def grow(vector):
        vector[0] *= 2

    table = store.table("t", 2, dtype="float16", optimizer=es.optim.Adagrad(1e4))
    table.assign([1, 2], [[1, 1], [60_000, 1]])
    before = contents(table)
    for call in (
        lambda: table.assign([1, 2], [[0, 0], [1, -70_000]]),
        lambda: table.update([1, 2], [[1, 1], [-1, 1]]),
        lambda: table.transform(grow),
    ):
        with pytest.raises(ValueError, match=r"id 2 .*overflows float16"):
            call()
        assert contents(table) == before
    store.table("t", initializer=es.init.Constant(1e5))
    with pytest.raises(ValueError, match=r"id 3 .*overflows float16"):
        table.lookup([1, 3])
    assert contents(table) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float16", "state_dtype": "float16"}, "state_dtype must be one of"),
        ({"dtype": "float64", "state_dtype": "bfloat16"}, "does not go with dtype float64"),
        ({"dtype": "int8", "optimizer": es.optim.SGD(1)}, "for serving"),
    ],
)
def test_types_that_do_not_go_together_are_refused(store, settings, message):
    with pytest.raises(ValueError, match=message):
        store.table("t", 4, **settings)
    assert not store.tables


def test_a_table_keeps_its_types_through_a_reopen(path):
    with es.Store(path) as store:
        how = {"dtype": "bfloat16", "state_dtype": "bfloat16", "optimizer": es.optim.Adagrad()}
        before = contents(train(store.table("t", 3, capacity=100, **how), 2))
    with es.Store(path) as store:
        assert contents(store["t"]) == before
        with pytest.raises(ValueError, match="has dtype bfloat16, not float32"):
            store.table("t", dtype="float32")
        with pytest.raises(ValueError, match=r"has state_dtype bfloat16.*reset_optimizer=True"):
            store.table("t", state_dtype="float32")
        table = store.table("t", state_dtype="float32", reset_optimizer=True)
        assert column(table, "vector", [*before]) == [row["vector"] for row in before.values()]


def test_a_size_holds_more_rows_of_a_narrower_type(store):
    def cached(dtype):
        table = store.table(dtype, 256, dtype=dtype, capacity="64KiB")
        table.assign(IDS, np.ones((len(IDS), 256)))
        return table.stats().cached_rows

    counts = [cached(dtype) for dtype in ("float32", "float16", "int8", "int4")]
    assert all(more > 1.6 * fewer for fewer, more in itertools.pairwise(counts))


@pytest.mark.parametrize("dim", [4, 20, 64])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_codes_decode_to_the_values_that_fbgemm_gives(store, dtype, dim):
    table, values = store.table("t", dim, dtype=dtype, capacity=50), of_all_sizes(dim, 3)
    values[:2] = [[0], [0.3]]  # rows without a range
    table.assign(IDS, values)
    expected = by_fbgemm(values, dtype)
    np.testing.assert_array_equal(table.lookup(IDS), expected, strict=True)
    assert column(table, "vector", IDS) == expected.tolist()
    pooled = table.pool(IDS, np.arange(0, 501, 2), mode="sum", weights=np.full(500, 0.5))
    np.testing.assert_array_equal(pooled, expected[::2] / 2 + expected[1::2] / 2)


@pytest.mark.parametrize(("dtype", "levels"), [("int8", 255), ("int4", 15)])
@pytest.mark.parametrize("dim", [1, 7, 33])
def test_codes_of_any_dim_are_within_half_a_level(store, dtype, levels, dim):
    values = np.random.default_rng(0).standard_normal((len(IDS), dim))
    table = store.table("t", dim, dtype=dtype)
    table.assign(IDS, values)
    half_a_level = np.ptp(values, axis=1, keepdims=True) / levels / 2
    assert (abs(table.lookup(IDS) - values) <= half_a_level + 0.005).all()
    assert column(table, "vector", IDS) == table.lookup(IDS).tolist()


def test_a_table_of_codes_refuses_training(store):
    table = store.table("t", 2, dtype="int8")
    table.assign([1], [[0, 255]])
    before = contents(table)
    assert table.lookup([1, 2]).tolist() == [[0, 255], [0, 0]]
    for call in (
        lambda: table.lookup([2], train=True),
        lambda: table.pool([2], [0, 1], mode="sum", train=True),
        lambda: store.lookup({"t": [2]}, train=True),
        lambda: table.update([1], [[1, 1]]),
        lambda: store.update({"t": ([1], [[1, 1]])}),
    ):
        with pytest.raises(ValueError, match="int8 codes, which cannot be trained"):
            call()
    assert contents(table) == before


def test_an_export_with_state_comes_back_with_its_types(path, tmp_path):
    with es.Store(path) as store:
        how = {"dtype": "float16", "state_dtype": "bfloat16", "optimizer": es.optim.Adam()}
        before = contents(train(store.table("t", 3, **how), 2))
    tools.export_table(path, tmp_path / "t.parquet", with_state=True)
    assert {
        row.pop("id"): row for row in pq.read_table(tmp_path / "t.parquet").to_pylist()
    } == before
    with es.Store() as store:
        assert tools.import_table(tmp_path / "t.parquet", store, table="t").dtype == "float16"
        assert (store["t"].state_dtype, contents(store["t"])) == ("bfloat16", before)
        tools.import_table(tmp_path / "t.parquet", store, table="codes", dtype="int8")
        assert (store["codes"].precision, store["codes"].optimizer) == ("int8", None)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_import_rounds_to_the_precision_that_is_asked_for(store, tmp_path, dtype):
    np.save(file := tmp_path / "t.npy", values := of_all_sizes(6))
    tools.import_table(file, store, table="t", dtype=dtype)
    np.testing.assert_array_equal(store["t"].lookup(IDS), nearest(values, dtype))
    np.save(file, -values)
    tools.import_table(file, store, table="t", merge=True)
    np.testing.assert_array_equal(store["t"].lookup(IDS), nearest(-values, dtype))
    with pytest.raises(ValueError, match="replace=True"):
        tools.import_table(file, store, table="t", merge=True, dtype="float32")
    tools.import_table(file, store, table="t", replace=True, dtype="float32")
    np.testing.assert_array_equal(store["t"].lookup(IDS), -values)


def test_layers_train_a_16_bit_table_and_serve_its_codes(store, tmp_path):
    table = store.table("a", 8, dtype="bfloat16", optimizer=es.optim.SGD(0.5))
    table.assign(IDS, np.ones((len(IDS), 8)))
    layer = enn.Embedding(table)
    optimizer = enn.TableOptimizer(layer)
    layer(torch.from_numpy(IDS)).square().sum().div(4).backward()
    optimizer.step()
    assert (table.lookup(IDS) == 0.75).all()

    store.snapshot(tmp_path / "slim", with_state=False, dtype="int4")
    with es.Store() as server:
        server.restore(tmp_path / "slim")
        served = enn.Embedding(server["a"])
        with pytest.raises(ValueError, match="evaluation mode"):
            served(torch.tensor([1]))
        assert served.eval()(torch.tensor([1, -1]))[:, 0].tolist() == [0.75, 0]
        assert len(server["a"]) == len(IDS)
