"""Layers that move distinct rows, against the same layers on the CPU's own path.

test_torch_device.py runs these with the CPU for the device, and test_torch_cuda_device.py on a GPU.
"""

import gc
import threading
import weakref
from dataclasses import astuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.errors import BackgroundError
from emberstore.nn import _distinct
from emberstore.nn.torch import _features, _transfers
from emberstore.store import multi_table
from tests.support import Clock, contents

ROWS, DIM, PADDING = 300, 5, 7
START = np.random.default_rng(0).normal(size=(ROWS, DIM))


def filled(store, name="t", dim=DIM, **settings):
    defaults = {"capacity": 40, "optimizer": es.optim.Adam(0.1), "padding_id": PADDING}
    table = store.table(name, dim, **defaults | settings)
    ids = np.arange(0, ROWS, 2)  # The odd ones have no row yet.
    table.assign(ids, np.resize(START, (len(ids), dim)))
    return table


def skewed(rng, count):
    return torch.from_numpy(rng.zipf(1.3, count) % ROWS)


def rows_of(table):
    return torch.from_numpy(table.lookup(np.arange(ROWS), train=False))


def counts_of(table):
    return table.rows(np.arange(ROWS)).select(["id", "count", "last_seen"]).to_pydict()


def all_of(store):
    return {name: contents(table) for name, table in store.tables.items()}


def moved(work):
    before = astuple(enn.transfer_stats())
    work()
    return enn.TransferStats(*np.subtract(astuple(enn.transfer_stats()), before).tolist())


class Mixed(torch.nn.Module):
    """Every kind of read, over tables that differ in dim, precision and rules."""

    def __init__(self, store, transfer, capacity=40):
        super().__init__()
        sgd = {"optimizer": es.optim.SGD(0.05), "capacity": capacity}
        a = filled(store, "a", admission=es.admit.MinCount(2), **sgd)
        b = filled(store, "b", fallback_id=-1, admission=es.admit.MinCount(3), **sgd)
        c, d = filled(store, "c", 3, dtype="float64", **sgd), filled(store, "d", **sgd)
        tables = {"s": a, "s2": a, "w": a, "m": b, "q": d, "x": a, "x2": c, "wm": c}
        modes = {"m": "mean", "q": "sqrtn", "x": "max", "x2": "max", "wm": "mean"}
        modes = dict.fromkeys(tables, "sum") | modes
        self.bags = enn.EmbeddingBagCollection(tables, modes, transfer=transfer)
        self.lone = enn.EmbeddingCollection({"p": b, "j": d}, transfer=transfer)

    def forward(self, features):
        return self.bags(features) | self.lone(features)


def train_mixed(model, *, ids_on="cpu", wrap=lambda model: model, jagged=True, **options):
    """Returns every result and every gradient of weights."""
    rng, optimizer, seen = np.random.default_rng(1), enn.TableOptimizer(model, **options), []
    call = wrap(model)
    for step in range(4):
        features, learned = {"p": skewed(rng, 60).view(3, 4, 5).to(ids_on)}, []
        for name in [*model.bags, "j"]:
            lengths = torch.from_numpy(rng.multinomial(400, rng.dirichlet([0.3] * 12)))
            features[name] = skewed(rng, 400).to(ids_on), lengths.to(ids_on)
            if name.startswith("w"):
                learned.append(torch.tensor(rng.uniform(0.5, 2, 400), device=ids_on))
                features[name] += (learned[-1].requires_grad_(),)
        if not jagged:
            features["j"] = features["j"][0]
        results = [r.values() if r.is_nested else r for r in call(features).values()]
        sum(each.sin().mean() for each in results).backward()
        if step != 1:  # Two micro-batches share a step.
            optimizer.step()
            model.zero_grad()
        seen += [each.detach().cpu() for each in results] + [w.grad.cpu() for w in learned]
    return seen


@pytest.fixture
def twin(tmp_path, clock):
    with es.Store(tmp_path / "twin", clock=clock) as store:
        yield store


@pytest.mark.parametrize("ids_stay", [True, False])
def test_every_kind_of_read_trains_as_on_the_cpu(store, twin, device, ids_stay):
    ours = train_mixed(Mixed(store, "distinct").to(device), ids_on="cpu" if ids_stay else device)
    assert_close(ours, train_mixed(Mixed(twin, "vectors")), rtol=1e-4, atol=1e-5)
    for name in store.tables:
        assert_close(rows_of(store[name]), rows_of(twin[name]))
        assert counts_of(store[name]) == counts_of(twin[name])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_gives_the_same_bits(store, twin, device):
    def compiled(model):
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    ours = train_mixed(Mixed(store, "distinct").to(device), wrap=compiled, jagged=False)
    assert_close(
        ours, train_mixed(Mixed(twin, "distinct").to(device), jagged=False), rtol=0, atol=0
    )
    assert all_of(store) == all_of(twin)


@pytest.mark.parametrize("overlap", [False, True])
def test_no_bit_depends_on_capacity_or_overlap(store, twin, device, overlap):
    ours = train_mixed(Mixed(store, "distinct", 3).to(device), overlap=overlap)
    assert_close(ours, train_mixed(Mixed(twin, "distinct", None).to(device)), rtol=0, atol=0)
    for name in store.tables:
        assert store[name].rows(np.arange(ROWS)) == twin[name].rows(np.arange(ROWS))


def test_gradients_are_summed_in_input_order_within_pieces(store, device):
    table = store.table("t", DIM, initializer=es.init.Constant(0.0), optimizer=es.optim.SGD(1.0))
    layer, rng = enn.Embedding(table, transfer="distinct").to(device), np.random.default_rng(2)
    ids = rng.permutation(np.arange(6).repeat([1, 63, 64, 65, 128, 1000]))
    grads = rng.normal(size=(len(ids), DIM)).astype(np.float32)
    optimizer = enn.TableOptimizer(layer)
    layer(torch.from_numpy(ids)).backward(torch.from_numpy(grads).to(device))
    optimizer.step()
    for each in range(6):
        own = grads[ids == each]
        pieces = [sum(own[at : at + 64]) for at in range(0, len(own), 64)]
        assert_array_equal(table.lookup(each, train=False), -sum(pieces))


@pytest.mark.parametrize("dim", [1, 5, 64])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8", "int4"])
def test_rows_cross_as_they_are_stored(store, device, dtype, dim):
    table = filled(store, dim=dim, dtype=dtype, optimizer=None, fallback_id=ROWS)
    layer = enn.Embedding(table, freeze=True, transfer="distinct").to(device).eval()
    ids = torch.arange(ROWS).repeat(3)
    vectors, found = layer(ids, return_found=True)
    expected, had_rows = table.lookup(ids, train=False, return_found=True)
    assert_array_equal(vectors.cpu(), expected, strict=True)
    assert_array_equal(found.cpu(), had_rows)
    codes = {"int8": dim, "int4": -(-dim // 2)}.get(dtype)
    row_bytes = codes + codes % 2 + 4 if codes else dim * int(dtype[-2:]) // 8
    assert 0 <= moved(lambda: layer(ids)).uploaded_bytes - ROWS * row_bytes - 4 * len(ids) < 64


@pytest.mark.parametrize("capacity", [10, None])
def test_a_reader_serves_distinct_rows(store, device, capacity):
    expected = rows_of(filled(store, dtype="float16"))
    store.commit()
    with es.Store(store.path, read_only=True) as reader:
        layer = enn.Embedding(reader.table("t", capacity=capacity), transfer="distinct").to(device)
        for _ in range(2):  # The second time, rows may be cached.
            assert torch.equal(layer(torch.arange(ROWS).repeat(2)).cpu(), expected.repeat(2, 1))


@pytest.mark.parametrize(("count", "distinct"), [(4000, 10), (4000, 1000), (16_000, 1000)])
def test_the_bytes_that_cross_follow_the_distinct_ids(store, device, count, distinct):
    table = store.table("t", 64, optimizer=es.optim.SGD(0.1))
    layer = enn.Embedding(table, transfer="distinct").to(device)
    stats = moved(lambda: layer(torch.arange(count) % distinct).sum().backward())
    assert stats.downloaded_bytes == 256 * distinct
    assert 256 * distinct < stats.uploaded_bytes < 264 * distinct + 8.1 * count + 512


def test_a_collection_makes_one_transfer_each_way(store, device):
    model, rng = Mixed(store, "distinct").to(device), np.random.default_rng(3)
    features = {name: (skewed(rng, 6), torch.tensor([2, 0, 4])) for name in model.bags}
    stats = moved(lambda: sum(each.sum() for each in model.bags(features).values()).backward())
    assert (stats.uploads, stats.downloads) == (1, 1)


def test_a_collections_inputs_come_from_the_device_in_one_copy(store, device, monkeypatch):
    tables = dict.fromkeys("abc", filled(store))
    layers = enn.EmbeddingBagCollection(tables, "sum", transfer="distinct").to(device)

    def results(place):
        ids, lengths = torch.arange(6, device=place), torch.tensor([2, 0, 4], device=place)
        weights = ids[:3].bfloat16().requires_grad_()
        features = {"a": (ids, lengths.int()), "b": (ids[::2], lengths // 2, weights)}
        pooled = layers(features | {"c": ids.view(2, 3).T})
        return pooled, torch.autograd.grad(pooled["b"].sum(), weights)[0].cpu()

    expected, usual = results("cpu"), moved(lambda: results("cpu")).downloads
    if device == "cpu":
        monkeypatch.setattr(_features, "_is_remote", lambda _: True)
    assert moved(lambda: results(device)).downloads == usual + 1
    assert_close(results(device), expected, rtol=0, atol=0)


def test_an_unused_result_does_not_step_its_rows(store, device):
    table = filled(store, capacity=None)
    layers = enn.EmbeddingCollection({"a": table, "b": table}, transfer="distinct").to(device)
    optimizer = enn.TableOptimizer(layers)
    features = {"a": torch.tensor([2, 4]), "b": torch.tensor([4, 6])}
    sum(each.sum() for each in layers(features).values()).backward()
    optimizer.step()  # Adam would now move a row even for a gradient of zero.
    before = rows_of(table)
    layers(features)["a"].mul_(2).sum().backward()
    optimizer.step()
    assert (rows_of(table) != before).any(1).nonzero().flatten().tolist() == [2, 4]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("bags", [0, 2])
def test_no_ids_at_all(store, device, mode, bags):
    layer = enn.EmbeddingBagCollection({"f": filled(store)}, mode, transfer="distinct").to(device)
    optimizer, none = enn.TableOptimizer(layer), torch.zeros(0, dtype=torch.int64, device=device)
    pooled = layer({"f": (none, none.new_zeros(bags))})["f"]
    assert torch.equal(pooled.cpu(), torch.zeros(bags, DIM))
    pooled.sum().backward()
    optimizer.step()
    assert store["t"].updates == 1


def test_buffers_are_reused_and_bounded(store, twin, device, monkeypatch):
    monkeypatch.setattr(_transfers, "_CHANNELS", {})
    monkeypatch.setattr(_transfers, "MAX_BUFFER_BYTES", 4 << 16)
    for each, transfer in (store, "distinct"), (twin, "vectors"):
        layer = enn.Embedding(filled(each), transfer=transfer).to(device)
        optimizer = enn.TableOptimizer(layer)
        for micro_batches, buffers in [(1, 2)] * 10 + [(10, 4)] * 2:
            for number in range(micro_batches):  # Each gradient holds a buffer until the step.
                (layer(torch.arange(number, 50)) * (number + 1)).sum().backward()
            optimizer.step()
            if each is store:
                assert 0 < enn.transfer_stats().buffer_bytes <= buffers << 16
    assert all_of(store) == all_of(twin)


def test_a_refused_read_changes_nothing(store, device):
    layers = enn.EmbeddingBagCollection(
        {"a": filled(store, "a"), "b": filled(store, "b")}, transfer="distinct"
    )
    before, bags = all_of(store), (torch.tensor([1, 3]), torch.tensor([2]))
    with pytest.raises(ValueError, match=r"table 'b': weights must be finite.*\[1\] is inf"):
        layers.to(device)({"a": bags, "b": (*bags, torch.tensor([1, 1e39], dtype=torch.float64))})
    assert all_of(store) == before


def test_a_table_that_changes_precision_during_a_read_is_refused(store, device, monkeypatch):
    layer = enn.Embedding(filled(store), freeze=True, transfer="distinct").to(device)
    store.snapshot(folder := store.path.with_name("snapshot"))
    fill = _distinct.Plan.fill

    def restore_and_fill(plan, parcel):
        store.restore(folder, dtype="float16")
        fill(plan, parcel)

    with monkeypatch.context() as patch:
        patch.setattr(_distinct.Plan, "fill", restore_and_fill)
        with pytest.raises(ValueError, match="another precision"):
            layer(torch.arange(ROWS))
    assert torch.equal(layer(torch.arange(ROWS)).cpu(), rows_of(store["t"]))


class Held:
    """A layer with an overlapped step that has begun, and waits until `go` is set."""

    def __init__(self, store, device, monkeypatch, factor=1.0):
        go = self.go = threading.Event()
        download = _transfers.Channel.download

        def late(channel, tensors):
            landed, wait = download(channel, tensors)
            return landed, lambda: (wait(), go.wait())

        monkeypatch.setattr(_transfers.Channel, "download", late)
        self.table = filled(store, optimizer=es.optim.SGD(1.0))
        self.before, self.rule = rows_of(self.table), self.table.optimizer
        self.layer = enn.Embedding(self.table, transfer="distinct").to(device)
        self.optimizer = enn.TableOptimizer(self.layer, overlap=True)
        (self.layer(torch.tensor([2])).sum() * factor).backward()
        self.optimizer.step()


def test_an_overlapped_step_is_that_of_the_moment_of_its_call(path, device, monkeypatch):
    with es.Store(path, clock=(clock := Clock())) as store:
        held, then = Held(store, device, monkeypatch), clock()
        held.rule.lr, clock.now = 100.0, then + 500
        held.go.set()
        assert torch.equal(rows_of(held.table)[2], held.before[2] - 1)
        assert held.table.rows([2])["last_seen"].to_pylist() == [int(then)]


def test_calls_wait_for_an_overlapped_step(store, device, monkeypatch):
    held, seen = Held(store, device, monkeypatch), []
    other = threading.Thread(target=lambda: seen.append(rows_of(held.table)))
    other.start()
    held.table.prefetch([2])  # A hint does not wait.
    assert not seen
    held.go.set()
    store.commit()
    other.join()
    with es.Store(store.path, read_only=True) as reader:
        for rows in (*seen, rows_of(reader["t"])):
            assert torch.equal(rows[2], held.before[2] - 1)


NEXT_CALLS = {
    "layer": lambda held: held.layer(torch.tensor([4])),
    "lookup": lambda held: held.table.lookup([4]),
    "update": lambda held: held.table.update([4], np.ones((1, DIM))),
    "assign": lambda held: held.table.assign([4], np.ones((1, DIM))),
    "scan": lambda held: held.table.scan(),
    "after a reset": lambda held: held.table.store.table("t", reset_optimizer=True).lookup([4]),
    "several": lambda held: held.table.store.lookup({"t": [4]}),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_refused_step_is_raised_once_by_the_next_call(store, device, monkeypatch, call):
    held = Held(store, device, monkeypatch, factor=np.nan)
    held.go.set()
    with pytest.raises(ValueError, match=r"(?s)table 't': grads must be finite.*overlap=True"):
        NEXT_CALLS[call](held)
    assert torch.equal(rows_of(held.table), held.before)
    assert held.table.rows([4])["count"].to_pylist() == [0]
    held.optimizer.step()
    assert held.table.updates == 0


@pytest.mark.parametrize("end", ["commit", "close"])
def test_a_refusal_that_no_call_raised_follows_the_commit(store, device, monkeypatch, end):
    Held(store, device, monkeypatch, factor=np.inf).go.set()
    with pytest.raises(BackgroundError, match=r"overlap=True was refused.*must be finite"):
        getattr(store, end)()
    store.close()
    with es.Store(store.path) as again:
        assert len(again["t"]) == ROWS // 2


def test_an_overlapped_step_has_its_own_copy_of_a_gradient_that_was_shown(
    store, device, monkeypatch
):
    held, update = Held(store, device, monkeypatch), multi_table.update
    held.go.set()
    held.layer(torch.tensor([2])).sum().backward()
    shown, zeroed = held.optimizer.param_groups[0]["params"][0].grad, threading.Event()
    monkeypatch.setattr(multi_table, "update", lambda *given: zeroed.wait() and update(*given))
    held.optimizer.step()
    shown.zero_()
    zeroed.set()
    assert torch.equal(rows_of(held.table)[2], held.before[2] - 1 - 1)


def test_a_step_over_two_stores_stays_all_or_none(store, twin, device):
    layers = torch.nn.ModuleList(
        enn.Embedding(filled(each), transfer="distinct") for each in (store, twin)
    )
    optimizer, ids = enn.TableOptimizer(layers.to(device), overlap=True), torch.tensor([2])
    (layers[0](ids) + layers[1](ids) * np.nan).sum().backward()
    with pytest.raises(ValueError, match="must be finite"):
        optimizer.step()
    assert store["t"].updates == twin["t"].updates == 0


def test_an_overlapped_step_does_not_hold_its_store(path, device, monkeypatch):
    held = Held(es.Store(path), device, monkeypatch)
    go, store = held.go, weakref.ref(held.table.store)
    opener = weakref.ref(store(), lambda _: go.set())  # The store's end waits for the step.
    del held
    gc.collect()
    go.set()
    assert store() is opener() is None
    es.Store(path).close()


@pytest.mark.parametrize("transfer", ["vectors", "distinct"])
def test_a_weights_gradient_is_from_the_row_that_was_read(store, device, transfer):
    table = store.table("t", 2, initializer=es.init.Constant(1), admission=es.admit.MinCount(2))
    modes = {"first": "sum", "second": "mean"}
    layers = enn.EmbeddingBagCollection(dict.fromkeys(modes, table), modes, transfer=transfer)
    bags, weights = (torch.tensor([5]), torch.tensor([1])), torch.ones(1, requires_grad=True)
    pooled = layers.to(device)({"first": (*bags, weights), "second": bags})
    pooled["first"].sum().backward()
    assert (pooled["first"].sum(), pooled["second"].sum(), weights.grad) == (0, 2, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loaders_forked_worker_leaves_the_buffers_alone(store, device):
    layer = enn.Embedding(filled(store), transfer="distinct").to(device)
    layer(torch.tensor([2])).sum().backward()
    layer.zero_grad()
    buffers = [weakref.ref(b) for each in _transfers._CHANNELS.values() for b in each._buffers]
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: [each() is not None for each in buffers],
    )
    assert {*next(iter(loader))} == {True}
