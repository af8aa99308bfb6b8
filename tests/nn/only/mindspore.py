"""What is special to MindSpore."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from tests.nn.adapters.mindspore import WARNINGS, dense_embedding, ms, nn, tensor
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
BATCHES = [(tensor(IDS[i : i + 8]), tensor(TARGETS[i : i + 8])) for i in range(0, len(IDS), 8)]


def model_over(embedding):
    head = ms.nn.Dense(3 * DIM, 1, tensor(START[:3].reshape(1, -1) / 4), "zeros")
    return ms.nn.SequentialCell([embedding, ms.nn.Flatten(), head])


def train(model, after_each=lambda: None):
    dense = ms.nn.SGD(model.trainable_params(), 0.1)
    gradients = ms.grad(lambda x, y: ms.ops.mse_loss(model(x), y), None, dense.parameters)
    for batch in BATCHES:
        dense(gradients(*batch))
        after_each()
    return model


def assert_as_dense(table, model):
    embedding, weight = dense_embedding(START)
    reference = train(model_over(embedding))
    assert_allclose(matrix(table), weight.asnumpy(), atol=1e-5)
    assert_allclose(model[2].weight.asnumpy(), reference[2].weight.asnumpy(), atol=1e-5)


def test_without_set_train_it_trains_in_a_gradient_function_and_nowhere_else(store):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    assert_as_dense(table, train(model, nn.TableOptimizer(model).step))
    before = table.state_token
    model(tensor(IDS + 500))
    train(model.set_train(False), nn.TableOptimizer(model).step)
    assert table.state_token == before


def test_model_train_steps_through_a_callback(store):
    table = filled(store)
    model = model_over(nn.Embedding(table))
    tables = nn.TableOptimizer(model)
    trainer = ms.train.Model(model, ms.nn.MSELoss(), ms.nn.SGD(model.trainable_params(), 0.1))
    data = ms.dataset.NumpySlicesDataset((IDS, TARGETS), shuffle=False).batch(8)
    trainer.train(1, data, ms.train.LambdaCallback(on_train_step_end=lambda _: tables.step()))
    assert_as_dense(table, model)


def test_a_step_with_a_loss_scale(store):
    table, scaler = filled(store), ms.amp.DynamicLossScaler(1024, 2, 100)
    layer = nn.Embedding(table)
    tables = nn.TableOptimizer(layer)

    def learn(factor):
        ms.grad(lambda: scaler.scale(layer(tensor([3])).sum() * factor), None, [layer.anchor])()
        return tables.step(loss_scale=scaler.scale_value)

    assert not learn(np.inf)
    assert not moved(table)
    assert learn(1.0)
    assert_allclose(matrix(table)[3], START[3] - 0.1)
    with pytest.raises(ValueError, match="loss_scale must be above 0"):
        tables.step(loss_scale=0)


def test_a_gradient_that_is_changed_in_place_afterwards_is_not_disturbed(store):
    table, bias = filled(store), ms.Parameter(ms.ops.zeros((1, DIM)), "bias")
    layer = nn.Embedding(table)
    grads = ms.grad(lambda: ((layer(tensor([1])) + bias) * 2).sum(), None, [bias, layer.anchor])()
    grads[0].asnumpy()[...] = 0
    nn.TableOptimizer(layer).step()
    assert_allclose(matrix(table)[1], START[1] - 0.2)


def test_a_gradient_of_the_weights_alone_leaves_the_table_alone(store):
    layer = nn.EmbeddingBag(filled(store), "sum")
    grad = ms.grad(lambda w: layer(tensor([[3, 5]]), None, w).sum())(ms.ops.ones((1, 2)))
    nn.TableOptimizer(layer).step()
    assert_allclose(grad.asnumpy(), [START[[3, 5]].sum(axis=1)], atol=1e-6)
    assert layer.table.updates == 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_around_the_layer_is_refused(store, reentrant):
    executor = ms.graph.api._pynative_executor
    model = model_over(nn.Embedding(store.table("t", DIM)))
    model.recompute(use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="outside recompute"):
        train(model)
    executor.set_grad_flag(False)  # which an exception leaves on, for the later tests
    assert len(store["t"]) == 0


def test_unfreezing_every_parameter_trains_again(store):
    table = filled(store)
    model = model_over(nn.Embedding(table, freeze=True))
    assert len(model.trainable_params()) == 2
    for parameter in model.get_parameters():
        parameter.requires_grad = True
    assert_as_dense(table, train(model, nn.TableOptimizer(model).step))


@pytest.mark.parametrize("way", ["cell", "state_dict", "load_state_dict"])
def test_a_checkpoint_loads_beside_its_table_and_no_other(store, tmp_path, way):
    model, file = model_over(nn.Embedding(filled(store))), str(tmp_path / "model.ckpt")
    train(model, nn.TableOptimizer(model).step)
    store.commit()
    ms.save_checkpoint(model if way == "cell" else model.state_dict(), file)

    def loaded(table):
        other = model_over(nn.Embedding(table))
        if way == "load_state_dict":
            other.load_state_dict(ms.load_checkpoint(file))
        else:
            ms.load_param_into_net(other, ms.load_checkpoint(file))
        return other

    with es.Store() as empty, pytest.raises(RuntimeError, match="table 't' is not in the state"):
        loaded(empty.table("t", DIM))
    store["t"].delete([1])
    store.rollback()
    assert_array_equal(loaded(store["t"])(tensor(IDS)).asnumpy(), model(tensor(IDS)).asnumpy())


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_compiling_the_layer_is_refused(store, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the compiler leaves a report of its failure
    layer = kind(filled(store))

    @ms.jit
    def compiled(ids):
        return layer(ids)

    with pytest.raises(RuntimeError, match="only in PyNative mode"):
        compiled(tensor(IDS))


def test_the_vectors_are_not_copied(store, monkeypatch):
    table, vectors = filled(store), START[:2].copy()
    monkeypatch.setattr(table, "lookup", lambda ids, **_: vectors)
    assert np.shares_memory(nn.Embedding(table)(tensor([0, 1])).asnumpy(), vectors)


def test_prefetch_takes_every_form(store, monkeypatch):
    layer, announced = nn.EmbeddingBag(filled(store)), []
    monkeypatch.setattr(layer.table, "prefetch", lambda ids: announced.append(ids.tolist()))
    layer.prefetch(tensor([[7], [3]]))
    layer.prefetch(ms.COOTensor(tensor([[0, 7], [1, 3]]), ms.ops.ones(2), (2, 10)))
    layer.prefetch(ms.CSRTensor(tensor([0, 1, 2]), tensor([7, 3]), ms.ops.ones(2), (2, 10)))
    assert announced == [[7, 3]] * 3


def test_bad_inputs_are_refused(store):
    table = store.table("t", DIM)
    bag, sparse = nn.EmbeddingBag(table), ms.COOTensor(tensor([[0, 7]]), ms.ops.ones(1), (2, 10))
    for error, message, call in [
        (TypeError, "must be a dense tensor", lambda: bag([[1]])),
        (ValueError, "has its own", lambda: bag(sparse, weights=ms.ops.ones(1))),
        (ValueError, "need offsets", lambda: bag(tensor([1, 2]))),
        (TypeError, "to an EmbeddingBag", lambda: nn.Embedding(table)(sparse)),
        (TypeError, "not its parameters", lambda: nn.TableOptimizer(bag.trainable_params())),
        (TypeError, "'t' cannot be pickled or copied", lambda: copy.deepcopy(bag)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(table) == 0


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_the_manual("MindSpore")


def test_the_example_learns(run):
    report = run(example("mindspore_factorization"), "--ratings", 20_000, "--epochs", 3)
    error, baseline = figures(report["Held-out RMSE"])
    assert error < 0.85 * baseline
    assert spilled(report["Items"])
