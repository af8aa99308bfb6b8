"""What is special to Paddle."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from tests.nn.adapters.paddle import WARNINGS, dense_embedding, nn, paddle, tensor, variable
from tests.nn.only.support import (
    DIM,
    IDS,
    START,
    TARGETS,
    example,
    figures,
    filled,
    matrix,
    moved,
    run_the_manual,
    spilled,
)

pytestmark = [pytest.mark.filterwarnings(rule) for rule in WARNINGS]
BATCHES = list(zip(tensor(IDS).split(8), tensor(TARGETS).split(8), strict=True))


def model_over(embedding):
    head = paddle.nn.Linear(3 * DIM, 1)
    head.weight.set_value(START[:3].reshape(-1, 1) / 4)
    return paddle.nn.Sequential(embedding, paddle.nn.Flatten(), head)


def loss_of(model, batch):
    return paddle.nn.functional.mse_loss(model(batch[0]), batch[1])


def assert_as_dense(table, model, batches):
    embedding, weight = dense_embedding(START)
    reference = model_over(embedding)
    optimizer = paddle.optimizer.SGD(0.1, reference.parameters())
    for batch in batches:
        loss_of(reference, batch).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_allclose(matrix(table), weight.numpy(), atol=1e-5)
    assert_allclose(model[2].weight.numpy(), reference[2].weight.numpy(), atol=1e-5)


@pytest.mark.parametrize("tables_first", [True, False])
def test_a_dense_optimizer_may_step_and_clear_before_or_after(store, tables_first):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    optimizers = [nn.TableOptimizer(model), paddle.optimizer.SGD(0.1, model.parameters())]
    for batch in BATCHES:
        loss_of(model, batch).backward()
        for optimizer in optimizers if tables_first else optimizers[::-1]:
            optimizer.step()
            optimizer.clear_grad()
    assert_as_dense(table, model, BATCHES)


@pytest.mark.parametrize("after_forward", [False, True])
@pytest.mark.parametrize(
    "clear",
    [
        lambda model, tables: tables.clear_grad(),
        lambda model, tables: model.clear_gradients(),
        lambda model, tables: model.clear_gradients(set_to_zero=False),
        lambda model, tables: paddle.optimizer.SGD(0.1, model.parameters()).clear_grad(),
    ],
)
def test_every_way_to_clear_discards_the_earlier_pass(store, clear, after_forward):
    table = filled(store)
    model = nn.Embedding(table)
    tables = nn.TableOptimizer(model)
    model(tensor([1])).sum().backward()
    if not after_forward:
        clear(model, tables)
    loss = (model(tensor([2])) + model(tensor([3]))).sum()
    if after_forward:
        clear(model, tables)
    loss.backward()
    tables.step()
    assert moved(table) == [2, 3]


def test_a_rebuilt_model_does_not_inherit_the_old_ones_gradients(store):
    table = filled(store)
    old, new = nn.Embedding(table), nn.Embedding(table)
    old(tensor([1])).sum().backward()
    nn.TableOptimizer(new)
    new(tensor([2])).sum().backward()
    nn.TableOptimizer(new).step()  # a model's own outlast a new optimizer
    assert moved(table) == [2]


def test_a_gradient_that_paddle_reuses_is_not_disturbed(store):
    table, bias = filled(store), variable(np.zeros((1, DIM), np.float32))
    layer = nn.Embedding(table)
    tables = nn.TableOptimizer(layer)
    for row in (1, 2):
        ((layer(tensor([row])) + bias) * 2).sum().backward()
    bias.clear_gradient()
    tables.step()
    assert_allclose(matrix(table)[1:3], START[1:3] - 0.2)


def test_paddle_grad_of_the_weights_leaves_the_table_alone(store):
    table, weights = filled(store), variable(np.ones((1, 2), np.float32))
    layer = nn.EmbeddingBag(table, "sum")
    (grad,) = paddle.grad(layer(tensor([[3, 5]]), weights=weights).sum(), [weights])
    nn.TableOptimizer(layer).step()
    assert_allclose(grad.numpy(), [START[[3, 5]].sum(axis=1)], atol=1e-6)
    assert table.updates == 0


@pytest.mark.filterwarnings("ignore::UserWarning:paddle")
def test_model_fit_steps_through_a_callback(store):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    tables, callback = nn.TableOptimizer(model), paddle.callbacks.Callback()
    callback.on_train_batch_end = lambda *_: tables.step()
    trainer = paddle.Model(model)
    trainer.prepare(paddle.optimizer.SGD(0.1, model.parameters()), paddle.nn.MSELoss())
    data = paddle.io.TensorDataset([tensor(IDS), tensor(TARGETS)])
    trainer.fit(data, batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
    assert_as_dense(table, model, BATCHES)


@pytest.mark.parametrize("way", ["GradScaler", "loss_scale"])
def test_loss_scaling_is_as_unscaled_and_an_overflow_changes_no_row(store, monkeypatch, way):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    tables, dense = nn.TableOptimizer(model), paddle.optimizer.SGD(0.1, model.parameters())
    with monkeypatch.context() as patch:  # it turns itself off on the CPU, where it can run
        patch.setattr(paddle.base.core.Place, "is_gpu_place", lambda _: True)
        patch.setattr(paddle.CPUPlace, "is_gpu_place", lambda _: True)
        # It must not lower its scale: the line that it then prints fails under NumPy 2.4.
        scaler = paddle.amp.GradScaler(True, 1024, incr_every_n_steps=4, decr_every_n_nan_or_inf=2)
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")
    for number, batch in enumerate(BATCHES):
        scaler.scale(loss_of(model, batch) * (np.inf if number == 2 else 1)).backward()
        scaler.step(dense)
        if way == "GradScaler":
            scaler.step(tables)
        else:
            assert tables.step(loss_scale=scaler.scale(paddle.ones([1]))) is (number != 2)
        scaler.update()
        dense.clear_grad()
    assert scaler.scale(paddle.ones([1])).item() == 2048
    assert_as_dense(table, model, BATCHES[:2] + BATCHES[3:])


def test_a_state_dict_loads_beside_its_table_and_no_other(store, tmp_path):
    model, file = model_over(nn.Embedding(filled(store))), str(tmp_path / "model.pdparams")
    loss_of(model, BATCHES[0]).backward()
    nn.TableOptimizer(model).step()
    paddle.optimizer.SGD(0.1, model.parameters()).step()
    store.commit()
    paddle.save(model.state_dict(), file)
    expected = model.eval()(tensor(IDS)).numpy()
    with es.Store() as empty:
        other, state = model_over(nn.Embedding(empty.table("t", DIM))), paddle.load(file)
        with pytest.raises(RuntimeError, match="table 't' is not in the state"):
            other.set_state_dict(state)
        del state["0.state_token"]
        with pytest.warns(UserWarning, match="Skip loading"):
            other.set_state_dict(state)
        assert_array_equal(other[2].weight.numpy(), model[2].weight.numpy())
    store["t"].delete([1])
    store.rollback()
    again = model_over(nn.Embedding(store["t"]))
    assert again.set_state_dict(paddle.load(file)) == ([], [])
    assert_array_equal(again.eval()(tensor(IDS)).numpy(), expected)


def test_to_static_trains_around_the_layer(store):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    static = paddle.jit.to_static(model, full_graph=False, backend=None)
    tables, dense = nn.TableOptimizer(model), paddle.optimizer.SGD(0.1, model.parameters())
    for batch in BATCHES:
        loss_of(static, batch).backward()
        tables.step()
        dense.step()
        dense.clear_grad()
    assert_as_dense(table, model, BATCHES)


def test_a_whole_static_graph_is_refused(store):
    model = model_over(nn.Embedding(filled(store)))
    with pytest.raises(RuntimeError, match="only in dynamic mode"):
        paddle.jit.to_static(model, full_graph=True, backend=None)(tensor(IDS))


def test_recompute_around_the_layer_is_refused(store):
    layer, scale = nn.Embedding(filled(store)), variable(np.ones(1, np.float32))
    result = paddle.distributed.fleet.utils.recompute(lambda s: layer(tensor([1])) * s, scale)
    with pytest.raises(Exception, match="outside recompute"):
        result.sum().backward()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_result_follows_a_cast_of_the_model(store, dtype):
    layer = nn.Embedding(filled(store))
    layer.to(dtype=dtype)
    vectors = layer(tensor([1]))
    vectors.astype("float32").sum().backward()
    nn.TableOptimizer(layer).step()
    assert vectors.numpy().dtype == dtype
    assert_allclose(matrix(layer.table)[1], START[1] - 0.1)


def test_the_vectors_are_not_copied(store, monkeypatch):
    table, vectors = filled(store), START[:2].copy()
    monkeypatch.setattr(table, "lookup", lambda ids, **_: vectors)
    assert nn.Embedding(table)(tensor([0, 1])).data_ptr() == vectors.ctypes.data


def test_strided_ids_and_bfloat16_weights_keep_their_values(store):
    ids, weights = tensor([[1, 2], [3, 4]]).T, paddle.full([2, 2], 0.5, "bfloat16")
    result = nn.EmbeddingBag(filled(store), "sum", freeze=True)(ids, weights=weights)
    assert_allclose(result.numpy(), (START[[1, 2]] + START[[3, 4]]) / 2)
    assert result.stop_gradient


def test_prefetch_takes_every_form(store, monkeypatch):
    layer, announced = nn.EmbeddingBag(filled(store)), []
    monkeypatch.setattr(layer.table, "prefetch", lambda ids: announced.append(ids.tolist()))
    matrix = paddle.sparse.sparse_coo_tensor([[0, 1], [7, 3]], [1.0, 1.0], [2, 10])
    for ids in (tensor([[7], [3]]), matrix, matrix.to_sparse_csr()):
        layer.prefetch(ids)
    assert announced == [[7, 3]] * 3


def test_bad_inputs_are_refused(store):
    table = store.table("t", DIM)
    bag, sparse = nn.EmbeddingBag(table), paddle.ones([2, 2]).to_sparse_coo(2)
    for error, message, call in [
        (TypeError, "must be a tensor", lambda: bag([[1]])),
        (ValueError, "has its own", lambda: bag(sparse, weights=paddle.ones([4]))),
        (TypeError, "must be dense", lambda: bag(tensor([[1]]), weights=sparse)),
        (ValueError, "two sparse dim", lambda: bag(paddle.ones([2, 2]).to_sparse_coo(1))),
        (ValueError, "need offsets", lambda: bag(tensor([1, 2]))),
        (TypeError, "to an EmbeddingBag", lambda: nn.Embedding(table)(sparse)),
        (TypeError, "not its parameters", lambda: nn.TableOptimizer(bag.parameters())),
        (TypeError, "'t' cannot be pickled or copied", lambda: copy.deepcopy(bag)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(table) == 0


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_the_manual("Paddle")


def test_factorization_learns_the_same_with_few_and_all_rows_cached(run):
    options = example("paddle_factorization"), "--ratings", 20_000, "--epochs", 3
    report = run(*options)
    assert report["Digest"] == run(*options, "--cached", 1)["Digest"]
    error, baseline = figures(report["Held-out RMSE"])
    assert error < 0.85 * baseline
    assert spilled(report["Items"])


def test_the_graph_convolution_learns(run):
    report = run(example("paddle_graph"), "--nodes", 4000, "--epochs", 3)
    assert figures(report["Accuracy"])[0] > 0.8
    assert spilled(report["Nodes"])


def test_no_value_of_the_anchors_gradient_loses_a_micro_batch(store):
    rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
    layer = nn.Embedding(store.table("t", 1, **rules))
    optimizer = nn.TableOptimizer(layer)
    for each in range(3):
        layer(tensor([each])).sum().backward()
        layer.anchor.grad.scale_(0).abs_()
        layer.anchor.square().sum().backward()
    optimizer.step()
    assert_array_equal(layer.table.lookup([0, 1, 2]).flatten(), [-1, -1, -1])
