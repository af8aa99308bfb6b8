"""What the layers do in every framework. test_frameworks.py runs it, or by hand:

EMBERSTORE_FRAMEWORK=torch pytest tests/nn/contract.py
"""

import functools
import gc
import importlib
import os
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from emberstore.nn import NotSteppedWarning
from tests.nn.only import support
from tests.nn.only.support import DIM, ROWS, START, matrix
from tests.support import EDGE_IDS, column, contents

fw = importlib.import_module(f"tests.nn.adapters.{os.environ['EMBERSTORE_FRAMEWORK']}")
nn = fw.nn
pytestmark = [pytest.mark.filterwarnings(rule) for rule in fw.WARNINGS]

PADDING = 999
MODES = ["sum", "mean", "sqrtn"]
BAGS = np.array([1, 4, 7, 4, 2, 7, 9]), np.array([0, 0, 3, 3, 4, 7, 7])  # three are empty
filled = functools.partial(support.filled, optimizer=es.optim.SGD(1.0))


def ids(*values):
    return fw.tensor(np.array(values, np.int64))


def learn(layer, *values, factor=1.0):
    """A backward pass that gives each id the gradient `factor` in every place."""
    fw.backward(lambda: fw.total(fw.call(layer, ids(*values))) * factor)


def pooled(vectors, bag_ids, offsets, weights, mode):
    """The definition of a bag, in float64."""
    result = np.zeros((len(offsets) - 1, vectors.shape[1]))
    for bag in range(len(result)):
        entries = [i for i in range(offsets[bag], offsets[bag + 1]) if bag_ids[i] != PADDING]
        if entries:
            w = weights[entries].astype(float)
            divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt(w @ w)}[mode]
            result[bag] = w @ vectors[bag_ids[entries]] / divisor
    return result


def slopes(function, at):
    """The gradient of a function, by central differences."""
    at, result = at.astype(float), np.zeros(at.shape)
    for index in np.ndindex(at.shape):
        nudge = np.zeros(at.shape)
        nudge[index] = 1e-6
        result[index] = (function(at + nudge) - function(at - nudge)) / 2e-6
    return result


@pytest.mark.parametrize("rule", ["SGD", "Adagrad"])
def test_fifty_steps_match_the_frameworks_own_embedding(store, rule):
    table = filled(store, optimizer=getattr(es.optim, rule)(0.05))
    ours, (theirs, weight) = nn.Embedding(table), fw.dense_embedding(START)
    optimizer, rng, squares = nn.TableOptimizer(fw.model(ours)), np.random.default_rng(1), 0
    for _ in range(50):
        batch = fw.tensor(rng.integers(0, ROWS, (8, 3)))
        target = fw.tensor(rng.normal(size=(8, 3, DIM)).astype(np.float32))

        def loss_of(layer, batch=batch, target=target):
            error = fw.tanh(fw.call(layer, batch)) - target
            return fw.total(error * error)

        optimizer.zero_grad()
        loss, _ = fw.backward(lambda: loss_of(ours))
        optimizer.step()
        expected, (grad,) = fw.backward(lambda: loss_of(theirs), [weight])
        squares += grad * grad
        move = grad if rule == "SGD" else grad / (np.sqrt(squares) + 1e-10)
        fw.assign(weight, (fw.numpy(weight) - 0.05 * move).astype(np.float32))
        assert loss == pytest.approx(expected, rel=1e-5)
    assert_allclose(matrix(table), fw.numpy(weight), atol=2e-5)
    assert np.abs(matrix(table) - START).max() > 0.1
    assert table.stats().disk_reads > 0


@pytest.mark.parametrize("shape", [(0,), (3,), (2, 0), (2, 3, 2)])
def test_the_result_has_the_shape_of_the_ids_and_one_more_axis(store, shape):
    table = filled(store)
    layer, batch = nn.Embedding(table), np.arange(np.prod(shape)).reshape(shape)
    optimizer = nn.TableOptimizer(fw.model(layer))
    assert_array_equal(fw.numpy(fw.call(layer, fw.tensor(batch))), START[batch], strict=True)
    fw.backward(lambda: fw.total(fw.call(layer, fw.tensor(batch))))
    optimizer.step()
    assert_array_equal(matrix(table), START - (np.arange(ROWS) < batch.size)[:, None])


def test_extreme_ids_each_have_their_own_row(store):
    table = store.table("t", DIM, capacity=2, optimizer=es.optim.SGD(1.0))
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer))
    first = fw.numpy(fw.call(layer, ids(*EDGE_IDS))).copy()
    learn(layer, *EDGE_IDS)
    optimizer.step()
    assert set(contents(table)) == set(EDGE_IDS)
    assert_array_equal(table.lookup(EDGE_IDS), first - 1)


def test_a_float64_table_gives_float64(store):
    table = filled(store, dtype="float64")
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer))
    assert fw.numpy(fw.call(layer, ids(1))).dtype == np.float64
    learn(layer, 1, factor=2.0**-40)
    optimizer.step()
    assert_array_equal(matrix(table)[1], START[1].astype(float) - 2.0**-40)


def test_float_ids_are_refused(store):
    table = store.table("t", DIM)
    with pytest.raises(TypeError, match="integers"):
        fw.call(nn.Embedding(table), fw.tensor(np.ones(2, np.float32)))
    assert len(table) == 0


def test_bad_arguments_are_refused(store):
    with pytest.raises(TypeError, match=r"Store\.table"):
        nn.Embedding(100)
    with pytest.raises(ValueError, match="sum, mean, sqrtn"):
        nn.EmbeddingBag(filled(store), mode="median")
    with pytest.raises(ValueError, match="no emberstore layer"):
        nn.TableOptimizer(fw.model(fw.dense_embedding(START)[0]))
    with pytest.raises(ValueError, match="'bare' has no optimizer"):
        nn.TableOptimizer(fw.model(nn.Embedding(store.table("bare", DIM))))


def test_a_table_used_by_two_features_gets_one_summed_step(store):
    table = filled(store, optimizer=es.optim.Adagrad(0.5))
    one, other = nn.Embedding(table), nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(one, other))
    fw.backward(
        lambda: (
            fw.total(fw.call(one, ids(1, 2, 2)))
            + fw.total(fw.call(one, ids(1))) * 2.0
            + fw.total(fw.call(other, ids(2, 3))) * 3.0
        )
    )
    optimizer.step()
    assert table.updates == 1
    assert column(table, "sum", [1, 2, 3]) == [[9.0] * DIM, [25.0] * DIM, [9.0] * DIM]
    assert_allclose(matrix(table)[1:4], START[1:4] - 0.5, atol=1e-6)


def test_bags_of_every_mode_and_lookups_mix_in_one_step(store):
    table = filled(store, padding_id=PADDING)
    plain, bags = nn.Embedding(table), [nn.EmbeddingBag(table, mode=mode) for mode in MODES]
    optimizer = nn.TableOptimizer(fw.model(plain, *bags))
    batch, offsets = np.array([[1, 2, PADDING], [2, 3, 5]]), [0, 3, 6]
    fw.backward(
        lambda: sum(
            (fw.total(fw.tanh(fw.padded(bag, batch, None))) for bag in bags),
            fw.total(fw.call(plain, ids(2, 6))),
        )
    )
    optimizer.step()

    def loss(vectors):
        each = [pooled(vectors, batch.ravel(), offsets, np.ones(6), mode) for mode in MODES]
        return np.tanh(each).sum() + vectors[[2, 6]].sum()

    assert table.updates == 1
    assert_allclose(START - matrix(table), slopes(loss, START), atol=1e-5)


def test_four_micro_batches_are_one_large_batch(store):
    batches = np.random.default_rng(2).integers(0, ROWS, (4, 12))
    tables = [filled(store, name, optimizer=es.optim.Adam(0.1)) for name in ("small", "large")]
    small, large = map(nn.Embedding, tables)
    optimizer = nn.TableOptimizer(fw.model(small, large))
    for layer, batch in [*((small, batch) for batch in batches), (large, batches)]:
        fw.backward(lambda layer=layer, b=batch: fw.total(fw.tanh(fw.call(layer, fw.tensor(b)))))
    optimizer.step()
    assert [table.updates for table in tables] == [1, 1]
    moments = [column(table, "exp_avg", np.arange(ROWS)) for table in tables]
    assert_allclose(*moments, atol=1e-6)
    assert_allclose(*map(matrix, tables), atol=1e-6)
    assert (matrix(tables[0]) != START).any()


def test_zero_grad_discards_and_a_step_uses_up(store):
    table = filled(store)
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer))
    learn(layer, 1)
    optimizer.zero_grad()
    optimizer.step()
    assert table.updates == 0
    learn(layer, 2)
    optimizer.step()
    optimizer.step()
    assert table.updates == 1
    assert_array_equal(matrix(table), START - (np.arange(ROWS) == 2)[:, None])


def test_adamw_decays_a_row_once_however_often_it_is_read(store):
    table = store.table("t", 1, optimizer=es.optim.AdamW(0.1, weight_decay=0.1))
    table.assign([1, 2], [[1.0], [1.0]])
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer))
    learn(layer, 1, 1, factor=0.0)
    learn(layer, 1, factor=0.0)
    optimizer.step()
    assert_allclose(table.lookup([1, 2]), [[0.99], [1.0]], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("same_store", [True, False])
def test_a_bad_gradient_in_one_table_stops_all(store, bad, same_store):
    with es.Store() as second:
        tables = [filled(store, "a"), filled(store if same_store else second, "b")]
        tables.append(filled(store, "c"))
        layers = [nn.Embedding(table) for table in tables]
        optimizer = nn.TableOptimizer(fw.model(*layers))
        for layer, factor in zip(layers, [1.0, bad, 1.0], strict=True):
            learn(layer, 1, factor=factor)
        with pytest.raises(ValueError, match="table 'b' must be finite"):
            optimizer.step()
        for table in tables:
            assert table.updates == 0
            assert_array_equal(matrix(table), START)
        optimizer.zero_grad()
        learn(layers[1], 1)
        optimizer.step()
        assert [table.updates for table in tables] == [0, 1, 0]


def test_evaluation_and_no_grad_change_nothing(store, clock):
    table = filled(store, admission=es.admit.MinCount(2))
    layer, batch = nn.Embedding(table), fw.tensor(np.arange(ROWS + 1000))
    optimizer, scale = nn.TableOptimizer(fw.model(layer)), fw.variable(np.float32(1))
    store.commit()
    before = contents(table)
    clock.now += 100
    expected = np.concatenate([START, np.zeros((1000, DIM))])
    assert_array_equal(fw.numpy(fw.call(layer, batch, training=False)), expected)
    with fw.no_grad():
        assert_array_equal(fw.numpy(fw.call(layer, batch)), expected)
    fw.backward(lambda: fw.total(fw.call(layer, batch, training=False) * scale), [scale])
    optimizer.step()
    assert contents(table) == before
    assert not store.changed_since_commit


def test_training_counts_each_occurrence_once(store):
    table = store.table("t", DIM, optimizer=es.optim.SGD(1.0), admission=es.admit.MinCount(3))
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer))
    learn(layer, 7, 7, 7, 8, 8)
    optimizer.step()
    assert {key: row["count"] for key, row in contents(table).items()} == {7: 3}


def test_a_frozen_table_does_not_move_and_the_rows_it_reads_stay(store, clock):
    settings = {"optimizer": es.optim.AdamW(0.1, weight_decay=0.1), "max_cold_secs": 50}
    tables = [filled(store, name, **settings) for name in ("frozen", "live")]
    frozen, live = map(nn.Embedding, tables)
    fw.freeze(frozen)
    optimizer, before = nn.TableOptimizer(fw.model(frozen, live)), contents(tables[0])
    clock.now += 100
    read = list(range(30))
    batch = ids(*read, 500)
    fw.backward(lambda: fw.total(fw.call(frozen, batch) * fw.call(live, batch)))
    optimizer.step()
    fw.call(frozen, ids(35), training=False)
    assert tables[0].evict() == ROWS - len(read)
    assert contents(tables[0]) == {i: before[i] | {"last_seen": clock.now} for i in read}
    assert [table.updates for table in tables] == [0, 1]


def test_a_read_only_store_serves_in_any_mode(store, path):
    filled(store, optimizer=es.optim.Adam())
    store.commit()
    with es.Store(path, read_only=True) as reader:
        vectors = fw.call(nn.Embedding(reader["t"]), ids(3, 500))
        assert_array_equal(fw.numpy(vectors), [START[3], np.zeros(DIM)])


@pytest.mark.parametrize("gradients", [True, False])
def test_forward_passes_with_no_backward_leak_nothing(store, gradients):
    layer, batch = nn.Embedding(filled(store, capacity=ROWS)), fw.tensor(np.arange(256) % ROWS)

    def held_after(passes):
        for _ in range(passes):
            if gradients:
                fw.call(layer, batch)
            else:
                with fw.no_grad():
                    fw.call(layer, batch)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    try:
        early, late = held_after(100), held_after(1000)
    finally:
        tracemalloc.stop()
    assert late - early < 200_000  # the ids alone would be 2 MB


def test_a_loop_with_no_table_optimizer_is_told(store):
    layer = nn.Embedding(filled(store))
    for _ in range(3):
        learn(layer, 1)
    with pytest.warns(NotSteppedWarning, match="'t'.*make a TableOptimizer"):
        learn(layer, 1)


@pytest.mark.parametrize("zeroing", [True, False])
def test_a_loop_that_forgets_the_step_is_told(store, zeroing):
    layer = nn.Embedding(filled(store))
    optimizer = nn.TableOptimizer(fw.model(layer), max_micro_batches=5)
    for stepping in (True, True, False):
        for _ in range(5):
            if zeroing:
                optimizer.zero_grad()
            learn(layer, 1)
        if stepping:
            optimizer.step()
    with pytest.warns(NotSteppedWarning, match="'t' has had 5 backward passes and no step"):
        learn(layer, 1)


def test_a_loop_left_in_evaluation_mode_is_told_unless_the_layer_is_frozen(store):
    frozen, forgotten = (nn.Embedding(filled(store, name)) for name in ("frozen", "forgotten"))
    fw.freeze(frozen)
    optimizer = nn.TableOptimizer(fw.model(frozen, forgotten), max_micro_batches=3)
    scale = fw.variable(np.float32(1))

    def steps(count, *, training):
        def loss():
            both = (fw.call(layer, ids(1), training=training) for layer in (frozen, forgotten))
            return sum(map(fw.total, both)) * scale

        for _ in range(count):
            fw.backward(loss, [scale])
            optimizer.step()
            optimizer.step()  # it follows no read, so it expects nothing

    for training in (False, True, False):
        steps(2, training=training)
    with pytest.warns(NotSteppedWarning, match="'forgotten' has been read for 3 steps") as caught:
        steps(4, training=False)
    assert len(caught) == 1


def test_gradients_are_bounded_and_none_is_lost(store):
    table = store.table("t", DIM, initializer=es.init.Constant(0), optimizer=es.optim.SGD(1.0))
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(fw.model(layer), max_gradient_memory="4KB")
    with warnings.catch_warnings(action="ignore", category=NotSteppedWarning):
        for _ in range(40):  # the same ids take no more room
            learn(layer, *range(100))
        learn(layer, *range(100, 200))
        with pytest.raises(RuntimeError, match=r"'t' holds .* no step has applied"):
            learn(layer, 200)
    optimizer.step()
    assert len(table) == 200
    assert_array_equal(table.lookup(np.arange(200))[:, 0], [-40] * 100 + [-1] * 100)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", [*fw.BAG_FORMS, "padded"])
def test_bags_and_their_gradients_follow_the_definition(store, form, mode, weighted):
    table = filled(store, padding_id=PADDING)
    layer, (bag_ids, offsets) = nn.EmbeddingBag(table, mode=mode), BAGS
    optimizer, rng = nn.TableOptimizer(fw.model(layer)), np.random.default_rng(3)
    if form == "padded":
        bag_ids = np.array([[PADDING] * 3, [1, 4, 4], [PADDING, 2, PADDING], [7, 4, PADDING]])
        offsets = np.arange(5) * 3
    weights = rng.uniform(0.5, 2, bag_ids.shape) if weighted else np.ones(bag_ids.shape)
    weights = weights.astype(np.float32)
    variable = fw.variable(weights) if weighted else None
    slant = rng.normal(size=(len(offsets) - 1, DIM)).astype(np.float32)

    def ours():
        if form == "padded":
            return fw.padded(layer, bag_ids, variable)
        return fw.BAG_FORMS[form](layer, bag_ids, offsets, variable)

    def theirs(vectors, weights):
        return pooled(vectors, bag_ids.ravel(), offsets, weights.ravel(), mode)

    assert_allclose(fw.numpy(ours()), theirs(START, weights), atol=1e-5)
    _, grads = fw.backward(lambda: fw.total(ours() * fw.tensor(slant)), [variable] * weighted)
    optimizer.step()
    expected = slopes(lambda vectors: (theirs(vectors, weights) * slant).sum(), START)
    assert_allclose(START - matrix(table), expected, atol=1e-5)
    if weighted:
        expected = slopes(lambda weights: (theirs(START, weights) * slant).sum(), weights)
        assert_allclose(grads[0], expected, atol=1e-5)


def test_weights_learn_over_a_frozen_table(store):
    table = filled(store)
    layer, weights = nn.EmbeddingBag(table, mode="sum"), fw.variable(np.ones((1, 2), np.float32))
    fw.freeze(layer)
    optimizer = nn.TableOptimizer(fw.model(layer))
    batch = np.array([[3, 5]])
    _, (grad,) = fw.backward(lambda: fw.total(fw.padded(layer, batch, weights)), [weights])
    optimizer.step()
    assert_allclose(grad, START[batch].sum(axis=2), atol=1e-6)
    assert table.updates == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_of_padding_only_gives_zeros_and_finite_gradients(store, mode):
    table = store.table("t", DIM, optimizer=es.optim.Adam(), padding_id=PADDING)
    layer, batch = nn.EmbeddingBag(table, mode=mode), np.full((2, 3), PADDING)
    optimizer, weights = nn.TableOptimizer(fw.model(layer)), fw.variable(np.ones((2, 3), "f"))
    assert_array_equal(fw.numpy(fw.padded(layer, batch, None)), np.zeros((2, DIM)))
    _, (grad,) = fw.backward(lambda: fw.total(fw.padded(layer, batch, weights)), [weights])
    optimizer.step()
    assert_array_equal(grad, np.zeros((2, 3)))
    assert len(table) == 0
