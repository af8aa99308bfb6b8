"""The Paddle front, in both modes. It needs FLAGS_enable_pir_api=0."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from tests.nn.adapters.paddle import paddle  # first, to quieten its import

# isort: split
from emberstore.compat.paddle import CountFilterEntry, ProbabilityEntry, configure, sparse_embedding
from tests.support import EDGE_IDS, contents

static, initializers = paddle.static, paddle.nn.initializer
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:paddle")  # of A * B, for one
START = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _configured(store):
    assert configure(store, capacity=4, optimizer=es.optim.SGD(0.5)) is store


@contextlib.contextmanager
def static_program():
    paddle.enable_static()
    try:
        with static.program_guard(static.Program(), static.Program()):
            yield static.Executor(paddle.CPUPlace())
    finally:
        paddle.disable_static()


def total(values):
    """The operator itself, since `paddle.sum` refuses the older format of programs."""
    block = values.block
    result = block.create_var(dtype=values.dtype)
    attrs = {"dim": [], "reduce_all": True}
    block.append_op(type="reduce_sum", inputs={"X": values}, outputs={"Out": result}, attrs=attrs)
    return result


def run_dynamic(model, ids, *, steps=0):
    for _ in range(max(steps, 1)):
        result = model(paddle.to_tensor(np.asarray(ids, np.int64)))
        if steps:
            result.sum().backward()
    return result.numpy()


def run_static(model, ids, *, steps=0):
    ids = np.asarray(ids, np.int64)
    with static_program() as executor:
        result = model(static.data("ids", [None, *ids.shape[1:]], "int64"))
        if steps:
            paddle.optimizer.Adam().minimize(total(result))
        executor.run(static.default_startup_program())
        for _ in range(max(steps, 1)):
            (values,) = executor.run(feed={"ids": ids}, fetch_list=[result])
    assert result.shape[1:] == values.shape[1:]
    return values


@pytest.fixture(params=[run_dynamic, run_static], ids=["dynamic", "static"])
def run(request):
    """Gives `model(ids)`, after training on its sum if there are steps."""
    return request.param


def embedding(size=(10, 4), name="t", initializer=None, trainable=True, **options):
    attr = paddle.ParamAttr(name, initializer, trainable=trainable)
    return lambda ids: sparse_embedding(ids, size, param_attr=attr, **options)


def pretrained(**options):
    return embedding(initializer=initializers.Assign(START), **options)


def matrix(table):
    return table.lookup(range(10), train=False)


@pytest.mark.parametrize("shape", [(3, 2), (5, 1), (7,), (0, 2), (2, 1, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_output_is_the_inputs_shape_and_one_more_axis(run, store, shape, dtype):
    ids = np.resize(np.array(EDGE_IDS), shape)  # which size[0] does not bound
    vectors = run(embedding([128, 16], dtype=dtype), ids)
    assert (vectors.shape, vectors.dtype) == ((*shape, 16), dtype)
    assert vectors.all()
    assert_array_equal(vectors, store["t"].lookup(ids, train=False))


@pytest.mark.filterwarnings("ignore:(?s).*sequence_pool")
def test_sequence_offsets_are_kept(store):
    with static_program() as executor:
        vectors = pretrained()(static.data("ids", [None, 1], "int64", lod_level=1))
        pooled = static.nn.sequence_pool(vectors, "sum")
        paddle.optimizer.SGD().minimize(total(pooled * pooled) / 2)
        executor.run(static.default_startup_program())
        ids = paddle.base.create_lod_tensor(np.arange(5)[:, None], [[2, 3]], paddle.CPUPlace())
        (found,) = executor.run(feed={"ids": ids}, fetch_list=[vectors], return_numpy=False)
    assert (found.shape(), found.lod(), vectors.lod_level) == ([5, 1, 4], [[0, 2, 5]], 1)
    sums = np.repeat([START[:2].sum(axis=0), START[2:5].sum(axis=0)], [2, 3], axis=0)
    assert_allclose(matrix(store["t"])[:5], START[:5] - 0.5 * sums, atol=1e-6)


@pytest.mark.parametrize(
    ("padding_idx", "padding"),
    [(None, None), (0, 0), (127, 127), (-1, 127), (-128, 0), (128, None), (-129, None)],
)
def test_padding_reads_zeros_and_is_not_trained(run, store, padding_idx, padding):
    ids, one = [0, 127, 128, -1, -128, -129], initializers.Constant(1)
    vectors = run(embedding([128, 4], initializer=one, padding_idx=padding_idx), ids, steps=2)
    assert vectors[:, 0].tolist() == [0 if each == padding else 0.5 for each in ids]
    assert set(contents(store["t"])) == set(ids) - {padding}


def test_padding_belongs_to_the_call(run, store):
    def model(ids):
        return pretrained(padding_idx=1)(ids) + 2 * pretrained(padding_idx=2)(ids)

    assert_allclose(run(model, [1, 2], steps=1), [2 * START[1], START[2]])
    assert_allclose(matrix(store["t"])[1:3], [START[1] - 1, START[2] - 0.5])


@pytest.mark.parametrize("options", [{"is_test": True}, {"trainable": False}])
def test_a_test_or_frozen_lookup_creates_and_trains_nothing(run, store, options):
    def model(ids):
        return pretrained(**options)(ids) * embedding(name="other")(ids)

    run(model, [1, 99], steps=2)
    assert store["other"].updates == 2
    assert_array_equal(run(pretrained(**options), [1, 99]), [START[1], np.zeros(4)])
    assert [row["count"] for row in contents(store["t"]).values()] == [0] * 10


def test_no_grad_and_a_clone_for_test_create_nothing(store):
    with paddle.no_grad():
        assert not run_dynamic(embedding(), [1]).any()
    with static_program() as executor:
        vectors = embedding()(static.data("ids", [None], "int64"))
        paddle.optimizer.SGD().minimize(total(vectors))
        executor.run(static.default_startup_program())
        executor.run(feed={"ids": np.array([2])})
        test = static.default_main_program().clone(for_test=True)
        (found,) = executor.run(test, {"ids": np.array([1, 2])}, [vectors])
    assert found.any(axis=1).tolist() == [False, True]
    assert (len(store["t"]), store["t"].updates) == (1, 1)


@pytest.mark.parametrize("kind", [CountFilterEntry, paddle.distributed.CountFilterEntry])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_count_filter_admits_at_the_nth_sighting(run, kind, count):
    run(embedding(is_test=True), [7])  # an earlier call, which names no entry
    seen = [run(embedding(entry=kind(count)), [7]).any() for _ in range(4)]
    assert seen == [number >= count for number in range(1, 5)]


@pytest.mark.parametrize("kind", [ProbabilityEntry, paddle.distributed.ProbabilityEntry])
def test_a_probability_admits_that_share(run, kind):
    admitted = run(embedding(entry=kind(0.2)), range(4000)).any(axis=1)
    assert admitted.mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("options", "cached"),
    [
        ({}, 100),
        ({"table_class": "CommonSparseTable"}, 100),
        ({"table_class": "MemorySparseTable"}, 100),
        ({"table_class": "SSDSparseTable"}, 4),
    ],
)
def test_only_an_ssd_table_spills(run, store, options, cached):
    vectors = run(embedding(**options), range(100))
    assert_array_equal(run(embedding(**options), range(100)), vectors)
    assert len(store["t"]) == 100
    assert cached / 2 <= store["t"].stats().cached_rows <= cached


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_shared_table_takes_one_summed_step_as_a_dense_one_does(run, store, dtype):
    def model_over(lookup):
        return lambda ids: lookup(ids) ** 2 * lookup(9 - ids)

    configure(optimizer=es.optim.Adagrad(0.1, eps=1e-6))
    ids, spilling = [[0, 1, 1], [5, 9, 2]], pretrained(table_class="SSDSparseTable", dtype=dtype)
    run(model_over(spilling), ids, steps=3)
    dense = paddle.nn.Embedding(10, 4, weight_attr=initializers.Assign(START))
    optimizer = paddle.optimizer.Adagrad(0.1, parameters=dense.parameters())
    for _ in range(3):
        run_dynamic(model_over(dense), ids, steps=1)
        optimizer.step()
        optimizer.clear_grad()
    assert store["t"].updates == 3
    assert_allclose(matrix(store["t"]), dense.weight.numpy(), atol=1e-5)


@pytest.mark.parametrize("prune", [False, True])
def test_a_table_trains_when_minimize_is_given_its_parameters(store, prune):
    with static_program() as executor:
        weight = static.create_parameter(
            [1], "float32", default_initializer=initializers.Constant(2)
        )
        loss = total(pretrained()(static.data("ids", [None], "int64")) * weight)
        step = paddle.optimizer.SGD(0.0).minimize(loss, parameters=None if prune else [weight])
        executor.run(static.default_startup_program())
        executor.run(
            feed={"ids": np.array([3])}, fetch_list=[loss, step][: 1 + prune], use_prune=prune
        )
    assert_allclose(matrix(store["t"])[3], START[3] - 1)


def test_a_gradient_that_is_not_finite_changes_no_table(run, store):
    def model(scale):
        return lambda ids: pretrained(name="a")(ids) + pretrained(name="b")(ids) * scale

    with pytest.raises(Exception, match="table 'b' must be finite"):
        run(model(np.inf), [1], steps=1)
    assert_array_equal([matrix(store["a"]), matrix(store["b"])], [START, START])
    run(model(1.0), [1], steps=1)
    assert_allclose(matrix(store["a"])[1], START[1] - 0.5)


def test_only_a_static_table_may_have_no_name(store):
    def model(ids):
        return sparse_embedding(ids, [10, 4]) - sparse_embedding(ids, [10, 4])

    assert run_static(model, [1]).all()
    assert len(store.tables) == 2
    with pytest.raises(ValueError, match="needs a name"):
        run_dynamic(model, [1])


def test_a_pretrained_matrix_fills_only_a_new_table(run, store, path):
    vectors = run(pretrained(size=[1000, 4], entry=CountFilterEntry(5)), range(11), steps=1)
    assert_array_equal(vectors, [*START, np.zeros(4)])
    store.close()
    with configure(path):
        assert_allclose(run(pretrained(), range(10)), START - 0.5)
        run(pretrained(), [0], steps=1)  # by the stored optimizer
        assert_allclose(run(pretrained(), [0]), START[:1] - 1)


@pytest.mark.parametrize(
    "initializer",
    [
        None,
        initializers.Constant(3),
        initializers.Normal(2, 3),
        initializers.Uniform(-3, 5),
        initializers.TruncatedNormal(),
        initializers.TruncatedNormal(0, 0.01),
        initializers.TruncatedNormal(1, 2, -0.5, 4),
        initializers.XavierNormal(gain=2),
        initializers.XavierUniform(fan_in=5),
        initializers.KaimingNormal(),
        initializers.KaimingUniform(fan_in=7, nonlinearity="leaky_relu", negative_slope=0.5),
    ],
)
def test_an_initializer_draws_as_in_paddle(initializer):
    paddle.seed(0)
    theirs = paddle.create_parameter([2000, 16], "float32", attr=initializer).numpy()
    ours = run_dynamic(embedding([2000, 16], initializer=initializer), range(2000))
    at = [0.01, 0.2, 0.5, 0.8, 0.99]
    assert_allclose(np.quantile(ours, at), np.quantile(theirs, at), atol=0.1 * theirs.std())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": [10]}, "size must be"),
        ({"size": [0, 4]}, r"size\[0\]"),
        ({"size": [10, 0]}, r"size\[1\]"),
        ({"padding_idx": 1.5}, "padding_idx"),
        ({"is_test": "no"}, "is_test"),
        ({"dtype": "float16"}, "dtype"),
        ({"table_class": "DenseTable"}, "table_class"),
        ({"entry": paddle.distributed.ShowClickEntry("show", "click")}, "entry"),
        ({"name": "a/b"}, "name in param_attr"),
        ({"initializer": initializers.Orthogonal()}, "initializer"),
        ({"initializer": initializers.TruncatedNormal(50, 1)}, "bounds"),
        ({"initializer": initializers.Assign(START[:, :3])}, "4 columns"),
        ({"initializer": initializers.Assign(START * np.nan)}, "finite"),
    ],
)
def test_a_refused_call_makes_no_table(run, store, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run(embedding(**options), [1])
    assert not store.tables


def test_a_narrow_table_of_the_store_is_read_and_trained_as_float32(run, store):
    store.table("t", 4, dtype="float16").assign([1], [[1, 2, 3, 4]])
    run(embedding(), [1], steps=1)
    assert run(embedding(), [1]).tolist() == [[0.5, 1.5, 2.5, 3.5]]
    assert store["t"].precision == "float16"


def test_other_mistakes(run, tmp_path):
    run(embedding(entry=CountFilterEntry(2)), [1])
    for options in ({"size": [10, 5]}, {"dtype": "float64"}, {"entry": CountFilterEntry(3)}):
        with pytest.raises(ValueError, match="table 't'"):
            run(embedding(**options), [1])
    with pytest.raises(TypeError, match="not float32"):
        run(lambda ids: embedding()(ids.astype("float32")), [1])
    attr = paddle.ParamAttr("t", learning_rate=2.0)
    with pytest.warns(UserWarning, match="do not reach a table"):
        run(lambda ids: sparse_embedding(ids, [10, 4], param_attr=attr), [1])
    for kind, value in [(CountFilterEntry, -1), (ProbabilityEntry, 0), (ProbabilityEntry, 1.5)]:
        with pytest.raises(ValueError, match="must be"):
            kind(value)
    with pytest.raises(RuntimeError, match="before the first sparse_embedding"):
        configure(tmp_path / "late")
    assert not (tmp_path / "late").exists()


def test_a_lookup_in_a_branch_is_refused():
    def model(ids):
        return static.nn.cond(total(ids) > 0, lambda: embedding()(ids), lambda: embedding()(ids))

    with pytest.raises(RuntimeError, match="cond or while_loop"):
        run_static(model, [1])


def test_configure_reaches_tables_that_exist(store):
    run_dynamic(pretrained(table_class="SSDSparseTable"), [0], steps=1)
    assert configure(capacity=8, optimizer=es.optim.SGD(2.0)) is store
    run_dynamic(pretrained(), [0], steps=1)
    assert store["t"].capacity == 8
    assert_allclose(matrix(store["t"])[0], START[0] - 2.5)
    store.close()
    with pytest.raises(RuntimeError, match="closed"):
        run_dynamic(pretrained(), [0])
