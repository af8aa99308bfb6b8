"""The layers in a model on a GPU, against PyTorch's own layers on the same GPU."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.distributed import ShardedStore
from emberstore.nn.torch import _inputs
from tests.nn.device_cases import moved
from tests.nn.test_frameworks import run_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ROWS, DIM, LR = 200, 8, 0.1
FIRST = np.random.default_rng(0).standard_normal((ROWS, DIM)).astype(np.float32)


@pytest.fixture(autouse=True, params=["vectors", "distinct"])
def transfer(request, monkeypatch):
    """Every test runs with each of them for the default."""
    monkeypatch.setattr(_inputs, "checked_transfer", lambda given: given or request.param)
    return request.param


def table_in(store):
    table = store.table("t", DIM, capacity=20, optimizer=es.optim.SGD(LR))
    table.assign(np.arange(ROWS), FIRST)
    return table


def rows_of(layer):
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return layer.weight.detach().cpu()
    return torch.from_numpy(layer.table.lookup(np.arange(ROWS), train=False))


def theirs(kind=torch.nn.Embedding, **options):
    return kind.from_pretrained(torch.tensor(FIRST), freeze=False, **options).cuda()


def batches(count=5, device="cuda"):
    draws = np.random.default_rng(1).integers(0, ROWS, (count, 16, 4))
    return torch.from_numpy(draws).to(device).unbind()


class Pair:
    """The same small model twice: over a table, and over `torch.nn.Embedding`."""

    def __init__(self, store, overlap=False):
        self.overlap = overlap
        torch.manual_seed(0)
        head = torch.nn.Linear(DIM, 1)
        self.ours = torch.nn.Sequential(enn.Embedding(table_in(store)), copy.deepcopy(head)).cuda()
        self.theirs = torch.nn.Sequential(theirs(), head).cuda()

    def train(self, loop, wrap=lambda model: model, **tolerance):
        """`loop(model, optimizers)` must leave both models the same, and not as they were."""
        dense = torch.optim.SGD(self.ours.parameters(), LR)
        loop(wrap(self.ours), [dense, enn.TableOptimizer(self.ours, overlap=self.overlap)])
        loop(self.theirs, [torch.optim.SGD(self.theirs.parameters(), LR)])
        assert_close(rows_of(self.ours[0]), rows_of(self.theirs[0]), **tolerance)
        assert_close(self.ours[1].weight, self.theirs[1].weight, **tolerance)
        assert np.abs(rows_of(self.ours[0]).numpy() - FIRST).max() > 1e-3


def plain_loop(model, optimizers, forward=lambda model, ids: model(ids)):
    for ids in batches():
        model.zero_grad()
        forward(model, ids).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_trains_as_with_pytorchs_embedding(store, overlap, transfer):
    stats = moved(lambda: Pair(store, overlap).train(plain_loop))
    assert stats.uploads == stats.downloads == (5 if transfer == "distinct" else 0)


@pytest.mark.slow
def test_the_contract_holds(tmp_path, monkeypatch, transfer):
    monkeypatch.setenv("EMBERSTORE_DEVICE", "cuda")
    options = ["-p", "tests.nn.distinct_by_default"] if transfer == "distinct" else []
    run_in("torch", "tests/nn/contract.py", tmp_path, *options)


@pytest.mark.parametrize(("layer_on", "ids_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_vectors_are_on_the_gpu_if_the_layer_or_the_ids_are(store, layer_on, ids_on):
    ours, reference = enn.Embedding(table_in(store)).to(layer_on), theirs()
    optimizer, ids = enn.TableOptimizer(ours), batches(1, ids_on)[0]
    vectors, expected = ours(ids), reference(ids.cuda())
    assert_close(vectors, expected, rtol=0, atol=0)
    (vectors.square().sum() + expected.square().sum()).backward()
    optimizer.step()
    assert_close(rows_of(ours), (reference.weight - LR * reference.weight.grad).detach().cpu())


@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
@pytest.mark.parametrize("ids_on", ["cuda", "cpu"])
@pytest.mark.parametrize("form", ["offsets", "padded", "jagged", "coo", "csr", "lengths"])
def test_every_form_of_bags_and_the_gradient_of_their_weights(store, form, ids_on):
    table, reference = table_in(store), theirs(torch.nn.EmbeddingBag, mode="sum")
    ours = enn.EmbeddingBagCollection({"f": table}, "sum").cuda()
    optimizer, bag = enn.TableOptimizer(ours), ours["f"]
    ids, offsets = torch.arange(0, 36, 3, device=ids_on), torch.arange(0, 13, 4, device=ids_on)
    weights = torch.linspace(0.5, 2, 12, device=ids_on, requires_grad=True)
    jagged, shape = torch.nested.nested_tensor_from_jagged, (3, ROWS)
    places = torch.stack([torch.arange(12, device=ids_on) // 4, ids])
    pooled = {
        "offsets": lambda: bag(ids, offsets[:-1], weights),
        "padded": lambda: bag(ids.view(3, 4), per_sample_weights=weights.view(3, 4)),
        "jagged": lambda: bag(jagged(ids, offsets), per_sample_weights=jagged(weights, offsets)),
        "coo": lambda: bag(torch.sparse_coo_tensor(places, weights, shape)),
        "csr": lambda: bag(torch.sparse_csr_tensor(offsets, ids, weights, shape)),
        "lengths": lambda: ours({"f": (ids, offsets.diff(), weights)})["f"],
    }[form]()
    their_weights = weights.detach().cuda().requires_grad_()
    expected = reference(ids.cuda(), offsets[:-1].cuda(), their_weights)
    assert_close(pooled, expected)
    (pooled.square().sum() + expected.square().sum()).backward()
    optimizer.step()
    assert_close(weights.grad.cuda(), their_weights.grad)
    assert_close(rows_of(bag), (reference.weight - LR * reference.weight.grad).detach().cpu())


@pytest.mark.parametrize("ids_on", ["cuda", "cpu"])
def test_sequences_come_out_jagged_on_the_gpu(store, ids_on):
    layers = enn.EmbeddingCollection({"f": table_in(store)}).cuda()
    ids, lengths = torch.tensor([5, 7, 9], device=ids_on), torch.tensor([2, 0, 1], device=ids_on)
    result = layers({"f": (ids, lengths)})["f"]
    assert_close(result.values(), torch.tensor(FIRST[[5, 7, 9]]).cuda())
    assert_close(result.offsets(), torch.tensor([0, 2, 2, 3]).cuda())


def test_mixed_precision_with_clipping_and_an_overflow(store):
    def loop(model, optimizers):
        scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
        for step, ids in enumerate(batches()):
            model.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(ids).float().square().mean() * (1e9 if step == 2 else 1)
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            if len(optimizers) == 2:
                optimizers[1].clip_grad_norm_(0.5, model.parameters())
            else:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128

    Pair(store).train(loop, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_trains_a_float32_table(store, dtype):
    layer = enn.Embedding(table_in(store)).to("cuda", dtype)
    optimizer, vectors = enn.TableOptimizer(layer), layer(torch.tensor([3, 3, 4]).cuda())
    assert_close(vectors, torch.tensor(FIRST[[3, 3, 4]]).to("cuda", dtype))
    vectors.sum().backward()
    optimizer.step()
    assert_close(rows_of(layer)[3:5], torch.tensor(FIRST[3:5]) - LR * torch.tensor([[2], [1]]))


def test_micro_batches_add_up_and_zero_grad_discards(store):
    def loop(model, optimizers):
        for step, ids in enumerate(batches()):
            model(ids).square().mean().backward()
            if step == 1:
                model.zero_grad(set_to_none=False)
        for optimizer in optimizers:
            optimizer.step()

    Pair(store).train(loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_and_steps_once(store, reentrant):
    def forward(model, ids):
        one = torch.ones(1, device="cuda", requires_grad=True)
        return checkpoint(lambda one: one * model(ids), one, use_reentrant=reentrant)

    Pair(store).train(lambda model, optimizers: plain_loop(model, optimizers, forward))
    assert sum(store["t"].rows(np.arange(ROWS))["count"].to_pylist()) == 5 * 16 * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model(store):
    Pair(store).train(plain_loop, lambda model: torch.compile(model, backend="aot_eager"))


class Late(torch.autograd.Function):
    """Its gradient is written only after the GPU has spun for a while."""

    @staticmethod
    def forward(ctx, vectors):
        return vectors.clone()

    @staticmethod
    def backward(ctx, grad):
        late = torch.zeros_like(grad)
        torch.cuda._sleep(200_000_000)
        return late.add_(grad)


@pytest.mark.parametrize("layer_on", ["cuda", "cpu"])
def test_a_gradient_from_another_stream_is_waited_for(store, layer_on):
    layer = enn.Embedding(table_in(store)).to(layer_on)
    optimizer, side = enn.TableOptimizer(layer), torch.cuda.Stream()
    for _ in range(2):  # the first use of a kernel waits for all streams
        with torch.cuda.stream(side):
            loss = Late.apply(layer(torch.tensor([3, 4]).cuda())).sum()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        optimizer.step()
        layer.zero_grad()
    assert_close(rows_of(layer)[3:5], torch.tensor(FIRST[3:5]) - 2 * LR)


def test_prefetching_ids_that_are_on_the_gpu(store):
    layer = enn.Embedding(table_in(store)).cuda()
    for ids in es.prefetched(batches(), lambda ids: (layer, ids), depth=2):
        assert_close(layer(ids), theirs()(ids), rtol=0, atol=0)


def test_a_model_that_is_made_and_loaded_on_the_gpu(store):
    with torch.device("cuda"):
        layer, saved = enn.Embedding(table_in(store)), io.BytesIO()
        optimizer = enn.TableOptimizer(layer)
        torch.save(layer.state_dict(), saved)
        state = torch.load(io.BytesIO(saved.getvalue()), map_location="cuda")
        layer.load_state_dict(state)
        layer(torch.tensor([3])).sum().backward()
        optimizer.step()
    assert_close(rows_of(layer)[3], torch.tensor(FIRST[3]) - LR)
    with pytest.raises((RuntimeError, ValueError), match="'t'"):
        layer.load_state_dict(state)


def test_a_table_itself_says_that_it_needs_ids_on_the_cpu(store):
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        table_in(store).lookup(torch.tensor([3]).cuda())


@pytest.mark.parametrize(("own", "overlap"), [(True, False), (False, False), (False, True)])
def test_sharded_tables_beside_nccl(tmp_path, monkeypatch, own, overlap):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'meeting'}", world_size=1, rank=0)
    try:
        with ShardedStore(
            tmp_path / "store", dist.new_group(backend="gloo") if own else None
        ) as store:
            Pair(store, overlap).train(plain_loop, torch.nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()
