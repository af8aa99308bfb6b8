"""The PyTorch layers in autograd, beside PyTorch's own."""

import copy
import io
import os

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import DIM, ROWS, START, Model, Twins, batches, dense, filled, matrix
from tests.support import column, contents

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse CSR tensor support is in beta",
    "ignore:Sparse BSR tensor support is in beta",
    "ignore:Sparse invariant checks",
    "ignore:The PyTorch API of nested tensors",
)

IDS, STARTS = torch.tensor([1, 4, 4, 7, 2]), torch.tensor([0, 0, 3])


@pytest.fixture
def twins(store):
    return Twins(filled(store))


def train(twins, loss_of, count=4):
    for batch in batches(count):
        twins.ours.zero_grad()
        loss_of(batch).backward()
        twins.head.step()
        twins.tables.step()
    twins.train_theirs(batches(count))


class Recorder:
    """Stands in for a table, with its public names only, and keeps the arrays that pass."""

    def __init__(self, table):
        self.__table = table

    def __getattr__(self, name):
        assert not name.startswith("_")
        return getattr(self.__table, name)

    def lookup(self, ids, **options):
        self.vectors = self.__table.lookup(ids, **options)
        return self.vectors

    def update(self, ids, grads, **options):
        self.grads = grads
        self.__table.update(ids, grads, **options)


@pytest.mark.parametrize("through", ["backward", "a reshape"])
def test_neither_vectors_nor_gradients_are_copied(store, through):
    table = Recorder(filled(store))
    layer, addresses = enn.Embedding(table), []
    optimizer, vectors = enn.TableOptimizer(layer), layer(batches(1)[0])
    vectors.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    if through == "backward":
        vectors.backward(torch.ones_like(vectors))
    else:
        torch.nn.Linear(3 * DIM, 2)(vectors.flatten(1)).sum().backward()
    optimizer.step()
    assert vectors.data_ptr() == table.vectors.ctypes.data
    assert addresses == [table.grads.ctypes.data]


@pytest.mark.parametrize("first", [True, False])
def test_a_gradient_that_autograd_also_gives_to_a_parameter_is_kept_apart(store, first):
    layer, shift = enn.Embedding(filled(store)), torch.zeros(5 * DIM, requires_grad=True)
    optimizer = enn.TableOptimizer(layer)
    for _ in range(2):
        view = shift.view(5, DIM) if first else None
        vectors = layer(torch.arange(5))
        (vectors + (shift.view(5, DIM) if view is None else view)).mul(2).sum().backward()
    shift.grad.zero_()
    optimizer.step()
    assert_close(matrix(layer.table)[:5], torch.tensor(START[:5]) - 0.4)


def test_a_gradient_changed_before_the_step_is_refused(store):
    layer, grads = enn.Embedding(filled(store), transfer="vectors"), torch.ones(5, DIM)
    optimizer = enn.TableOptimizer(layer)
    layer(IDS).backward(grads)
    grads.zero_()
    with pytest.raises(RuntimeError, match="'t' was changed in place"):
        optimizer.step()
    assert layer.table.updates == 0


def test_inputs_and_results_may_be_changed_in_place(store):
    ours, theirs = enn.Embedding(filled(store)), dense()
    optimizer, ids = enn.TableOptimizer(ours), IDS.clone()
    loss = ours(ids).relu_().sum()
    ids.zero_()
    loss.backward()
    optimizer.step()
    theirs(IDS).relu_().sum().backward()
    assert_close(matrix(ours.table), theirs.weight - 0.1 * theirs.weight.grad)


def test_a_retained_graph_gives_its_gradient_again(twins):
    def loss_of(batch):
        loss = twins.ours(batch) / 2
        loss.backward(retain_graph=True)
        return loss

    train(twins, loss_of)
    twins.assert_alike()


def test_passes_that_do_not_accumulate_leave_the_table_alone(store):
    layer, weights = enn.EmbeddingBag(filled(store), "sum"), torch.ones(5, requires_grad=True)
    optimizer = enn.TableOptimizer(layer)
    (grad,) = torch.autograd.grad(layer(IDS, STARTS, weights).sum(), [weights])
    torch.autograd.grad(layer(IDS, STARTS).sum(), list(layer.parameters()))
    layer(IDS, STARTS, weights).sum().backward(inputs=[weights])
    optimizer.step()
    assert layer.table.updates == 0
    assert_close(grad, torch.tensor(START)[IDS].sum(1))


def test_a_sparse_gradient_trains(twins):
    vectors = twins.ours.embedding(torch.arange(4))
    torch.nn.functional.embedding(STARTS, vectors, sparse=True).sum().backward()
    twins.tables.step()
    assert_close((torch.tensor(START) - matrix(twins.table))[:4, 0], torch.tensor([0.2, 0, 0, 0.1]))


def test_a_penalty_on_the_vectors_gradient_trains(twins):
    for model in (twins.ours, twins.theirs):
        vectors = model.embedding(batches(1)[0])
        score = model.head(vectors.tanh().flatten(1)).sum()
        (slope,) = torch.autograd.grad(score, vectors, create_graph=True)
        (score + slope.square().sum()).backward()
    for optimizer in (twins.head, twins.tables, twins.all):
        optimizer.step()
    twins.assert_alike()


def test_a_penalty_on_the_weights_gradient_is_refused(store):
    layer, weights = enn.EmbeddingBag(filled(store), "sum"), torch.ones(5, requires_grad=True)
    score = layer(IDS, STARTS, weights).sum()
    (slope,) = torch.autograd.grad(score, weights, create_graph=True)
    assert_close(slope, torch.tensor(START)[IDS].sum(1))
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        (score + slope.square().sum()).backward()


def test_requires_grad_freezes_and_thaws(twins):
    twins.ours.embedding.requires_grad_(False)
    assert not twins.ours.embedding(torch.tensor([500])).requires_grad
    twins.ours(batches(1)[0]).backward()
    twins.tables.step()
    assert (twins.table.updates, len(twins.table)) == (0, ROWS)
    twins.ours.requires_grad_(True)
    train(twins, twins.ours)
    twins.assert_alike()


def test_a_layer_frozen_between_forward_and_backward_does_not_train(twins):
    loss = twins.ours(batches(1)[0])
    twins.ours.embedding.requires_grad_(False)
    loss.backward()
    twins.tables.step()
    assert twins.table.updates == 0


def test_inference_mode_changes_nothing(twins, store):
    store.commit()
    with torch.inference_mode():
        assert not twins.ours.embedding(torch.tensor([500])).any()
    assert not store.changed_since_commit


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_creates_counts_and_steps_once(store, reentrant):
    with es.Store(clock=lambda: 1000) as other:
        tables = [s.table("t", DIM, optimizer=es.optim.Adagrad(0.1)) for s in (store, other)]
        models = [Model(enn.Embedding(table)) for table in tables]
        optimizer, one = enn.TableOptimizer(torch.nn.ModuleList(models)), torch.ones(())
        for batch in batches(4):
            loss = checkpoint(
                lambda ids, one: models[0](ids) * one,
                *(batch, one.requires_grad_()),
                use_reentrant=reentrant,
            )
            expected = models[1](batch)
            assert loss == expected
            (loss + expected).backward()
            optimizer.step()
        assert contents(tables[0]) == contents(tables[1])
        assert tables[0].updates == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_trains_the_same(twins, backend):
    torch.compiler.reset()
    compiled = torch.compile(twins.ours, backend=backend)
    twins.tables = enn.TableOptimizer(compiled)
    train(twins, compiled, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(twins, compiled, 3)
    twins.assert_alike()
    expected = np.bincount(torch.cat([batches(2), batches(3)]).flatten(), minlength=ROWS)
    compiled.eval()(batches(1)[0])
    assert column(twins.table, "count", range(ROWS)) == expected.tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_and_function_transforms_are_refused(twins):
    layer = twins.ours.embedding.eval()
    for attempt in (lambda: torch.jit.trace(layer, IDS), lambda: torch.vmap(layer)(IDS)):
        with pytest.raises(RuntimeError, match="Look the vectors up first"):
            attempt()


@pytest.mark.parametrize("bucket_view", [False, True])
def test_distributed_data_parallel_takes_the_model(twins, tmp_path, monkeypatch, bucket_view):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(twins.ours, gradient_as_bucket_view=bucket_view)
        train(twins, wrapped)
    finally:
        torch.distributed.destroy_process_group()
    twins.assert_alike()


def test_autocast_trains_within_its_rounding(twins):
    train(twins, torch.autocast("cpu", torch.bfloat16)(twins.ours))
    assert twins.table.updates == 4
    assert_close(matrix(twins.table), twins.theirs.embedding.weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_result_follows_the_models_dtype(store, dtype):
    layer = enn.EmbeddingBag(filled(store), "sum").to(dtype)
    optimizer, weights = enn.TableOptimizer(layer), torch.ones(1, 2, dtype=dtype).requires_grad_()
    for _ in range(2):
        layer.zero_grad(set_to_none=False)
        result = layer(torch.tensor([[0, 1]]), None, weights)
        result.sum().backward()
    optimizer.step()
    assert result.dtype == weights.grad.dtype == dtype
    assert_close(matrix(layer.table)[:2], torch.tensor(START[:2]) - 0.1)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_offsets_mean_what_they_do_to_pytorch(store, mode, closed):
    ours = enn.EmbeddingBag(filled(store), mode, include_last_offset=closed)
    theirs = dense(torch.nn.EmbeddingBag, mode=mode, include_last_offset=closed)
    optimizer, offsets = enn.TableOptimizer(ours), torch.tensor([0, 0, 3, 5], dtype=torch.int32)
    weights = [torch.rand(5).requires_grad_() if mode == "sum" else None]
    weights.append(copy.deepcopy(weights[0]))
    results = [
        layer(IDS.int(), offsets, w) for layer, w in zip((ours, theirs), weights, strict=True)
    ]
    assert_close(*results)
    torch.stack(results).tanh().sum().backward()
    optimizer.step()
    assert_close(matrix(ours.table), theirs.weight - 0.1 * theirs.weight.grad)
    if mode == "sum":
        assert_close(weights[0].grad, weights[1].grad)


def test_a_sparse_matrix_with_duplicates_and_large_ids_multiplies_the_table(store):
    table = filled(store)
    table.assign([2**60], START[:1])
    entries, values = [[1, 0, 1, 1], [3, 5, 2**60, 3]], torch.tensor([1.0, 2, 3, 4])
    sparse = torch.sparse_coo_tensor(entries, values.requires_grad_(), (3, 2**61))
    result = enn.EmbeddingBag(table, "sum")(sparse)
    expected = np.stack([2 * START[5], 5 * START[3] + 3 * START[0], 0 * START[0]])
    assert_close(result, torch.tensor(expected))
    result.sum().backward()
    assert_close(values.grad, torch.tensor(START[[3, 5, 0, 3]].sum(1)))


def nested_forms():
    rows = [torch.tensor([1, 4]), torch.tensor([], dtype=torch.int64), torch.tensor([7])]
    padded, lengths = torch.tensor([[1, 4], [9, 9], [7, 9]]), torch.tensor([2, 0, 1])
    return {
        "jagged": lambda: torch.nested.nested_tensor(rows, layout=torch.jagged),
        "strided": lambda: torch.nested.nested_tensor(rows),
        "with gaps": lambda: torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged),
    }


@pytest.mark.parametrize("form", nested_forms())
def test_nested_ids_give_nested_vectors_or_bags(store, form):
    table, ids, start = filled(store), nested_forms()[form](), torch.tensor(START)
    layer, expected = enn.Embedding(table), [start[[1, 4]], start[:0], start[[7]]]
    optimizer, vectors = enn.TableOptimizer(layer), layer(ids)
    assert_close(list(vectors.unbind()), expected)
    assert_close(enn.EmbeddingBag(table, "sum")(ids), torch.stack([e.sum(0) for e in expected]))
    vectors.values().sum().backward()
    optimizer.step()
    assert (matrix(table) != start).any(1).nonzero().flatten().tolist() == [1, 4, 7]


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))


BAD_BAGS = {
    "must be a tensor": lambda: ([1, 2], STARTS),
    "need offsets": lambda: (IDS,),
    "only with flat ids": lambda: (IDS[None], STARTS),
    r"offsets\[0\] must be 0": lambda: (IDS, STARTS + 1),
    r"offsets\[1\] is 9, beyond the 5 ids": lambda: (IDS, torch.tensor([0, 9])),
    "below the 3": lambda: (IDS, torch.tensor([0, 3, 2])),
    "offsets must be integers": lambda: (IDS, STARTS.float()),
    "offsets must be flat": lambda: (IDS, STARTS[None]),
    "weights has shape": lambda: (IDS[None], None, torch.ones(5, 1)),
    "weights must be finite": lambda: (IDS, STARTS, torch.full([5], torch.nan)),
    "must be nested": lambda: (jagged(IDS, [0, 2, 5]), None, jagged(torch.ones(5), [0, 3, 5])),
    "has its own": lambda: (torch.eye(2).to_sparse(), None, torch.ones(2)),
    "two sparse dimensions": lambda: (torch.ones(2, 2, 2).to_sparse(),),
    "COO or CSR": lambda: (torch.eye(2).to_sparse_bsr((1, 1)),),
}


@pytest.mark.parametrize("message", BAD_BAGS)
def test_bad_bags_are_refused(store, message):
    table = store.table("t", DIM)
    with pytest.raises((TypeError, ValueError), match=message):
        enn.EmbeddingBag(table)(*BAD_BAGS[message]())
    assert len(table) == 0


def test_an_embedding_refuses_a_sparse_tensor(store):
    with pytest.raises(TypeError, match="give it to an EmbeddingBag"):
        enn.Embedding(filled(store))(torch.eye(2).to_sparse())


def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_state_dict_loads_beside_its_commit_or_snapshot(twins, store, path, tmp_path):
    train(twins, twins.ours)
    store.commit()
    state, batch = saved(twins.ours), batches(1)[0]
    store.snapshot(tmp_path / "snapshot")
    expected = twins.ours.eval()(batch)
    store.close()
    with es.Store(path, read_only=True) as reader, es.Store() as restored:
        restored.restore(tmp_path / "snapshot")
        for other in (reader, restored):
            model = Model(enn.Embedding(other["t"])).eval()
            assert model(batch) != expected
            model.load_state_dict(state)
            assert model(batch) == expected


@pytest.mark.parametrize("strict", [True, False])
def test_a_state_dict_is_refused_beside_another_state(twins, store, strict):
    store.commit(keep="start")
    train(twins, twins.ours)
    state = saved(twins.ours)
    store.rollback("start")
    train(twins, lambda batch: twins.ours(batch) * 2)  # as many steps, to other rows
    with es.Store() as empty:
        for model in (twins.ours, Model(enn.Embedding(empty.table("t", DIM)))):
            with pytest.raises(RuntimeError, match="table 't' is not in the state"):
                model.load_state_dict(state, strict=strict)
    weights = {key: value for key, value in state.items() if not key.endswith("_extra_state")}
    twins.ours.load_state_dict(weights, strict=False)
    assert torch.equal(twins.ours.head.weight, state["head.weight"])


def test_a_frozen_table_suits_every_state_dict_of_its_run(twins):
    twins.ours.embedding.requires_grad_(False)
    state = saved(twins.ours)
    train(twins, twins.ours)
    twins.ours.load_state_dict(state)
    assert torch.equal(twins.ours.head.weight, state["head.weight"])


def test_a_model_cannot_be_copied_whole(twins):
    for attempt in (copy.deepcopy, lambda model: torch.save(model, io.BytesIO())):
        with pytest.raises(TypeError, match="table 't' cannot be pickled"):
            attempt(twins.ours)


def test_a_loader_with_workers_can_be_prefetched(twins, monkeypatch):
    announced, prefetch = [], es.Table.prefetch
    monkeypatch.setattr(
        es.Table, "prefetch", lambda t, ids: prefetch(t, ids) or announced.append(ids)
    )
    workers = min(2, len(os.sched_getaffinity(0)))
    loader = DataLoader(batches(8).flatten(0, 1), batch_size=6, num_workers=workers)
    for _ in range(2):
        announced.clear()
        coming = es.prefetched(loader, lambda batch: (twins.ours.embedding, batch), depth=3)
        for number, batch in enumerate(coming):
            assert len(announced) == min(number + 4, 8)
            twins.ours.zero_grad()
            twins.ours(batch).backward()
            twins.head.step()
            twins.tables.step()
        assert_close(np.stack(announced), batches(8).flatten(1).numpy())
        twins.train_theirs(batches(8))
    twins.assert_alike()


def test_a_worker_that_uses_the_layer_gets_a_clear_error(twins):
    loader = DataLoader(range(4), num_workers=1, collate_fn=lambda _: twins.ours.embedding(IDS))
    with pytest.raises(es.ClosedError, match="forked"):
        list(loader)
    train(twins, twins.ours)
    twins.assert_alike()
