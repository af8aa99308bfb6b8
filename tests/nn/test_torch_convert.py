"""`convert` and `materialize`, against the model that was converted."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import ROWS, batches
from tests.support import contents

RULE = es.optim.Adagrad(0.1)


class Zoo(nn.Module):
    """Every kind of embedding, and every way to share one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain = nn.Embedding(ROWS, 4)
        self.again = self.plain
        self.tied = nn.EmbeddingBag(ROWS, 4, mode="max")
        self.tied.weight = self.plain.weight
        self.fields = nn.ModuleDict(
            {
                "zero-pad": nn.Embedding(ROWS, 4, padding_idx=0),
                "drawn_pad": nn.Embedding(ROWS, 4, padding_idx=-1),
                "mean": nn.EmbeddingBag(ROWS, 4, padding_idx=2),
                "frozen": nn.Embedding.from_pretrained(torch.randn(ROWS, 4)),
            }
        )
        nn.init.normal_(self.fields["drawn_pad"].weight)
        self.closed = nn.EmbeddingBag(ROWS, 4, mode="sum", include_last_offset=True)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        found = [layer(ids) for layer in (self.plain, self.again, self.tied, *self.fields.values())]
        weights = torch.linspace(1, 2, ids.numel())
        found.append(self.closed(ids.flatten(), torch.arange(len(ids) + 1) * 3, weights))
        return self.head(sum(each.sum(1) if each.dim() == 3 else each for each in found).tanh())


def train(model, optimizer, count=12):
    for batch in batches(count):
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()


def trained_pair(store):
    theirs, ours = Zoo(), Zoo()
    assert enn.convert(ours, store, optimizer=RULE, capacity=5) is ours
    train(ours, enn.TableOptimizer(ours, dense=torch.optim.Adagrad(ours.parameters(), 0.1)))
    train(theirs, torch.optim.Adagrad(theirs.parameters(), 0.1))
    return ours, theirs


def test_a_converted_model_trains_as_the_original_and_so_does_its_copy(store):
    ours, theirs = trained_pair(store)
    fields = [f"fields.{name}" for name in ("zero_pad", "drawn_pad", "mean", "frozen")]
    assert list(store.tables) == ["plain", *fields, "closed"]
    assert [store[name].padding_id for name in fields] == [0, None, 2, None]
    assert (store["plain"].capacity, store["fields.frozen"].updates) == (5, 0)
    assert ours.again is ours.plain
    every = torch.arange(ROWS + 2).remainder(ROWS).view(-1, 3)
    assert_close(ours(every), theirs(every))

    plain = enn.materialize(ours)
    assert repr(plain) == repr(theirs)
    assert plain.tied.weight is plain.again.weight is plain.plain.weight
    assert [p.requires_grad for p in plain.parameters()] == [
        p.requires_grad for p in theirs.parameters()
    ]
    assert plain.head.weight is not ours.head.weight
    assert_close(plain.state_dict(), theirs.state_dict())
    assert b"emberstore" not in pickle.dumps(plain)
    assert_close(torch.export.export(plain, (every,)).module()(every), theirs(every))
    assert isinstance(ours.plain, enn.Embedding)


def test_a_resumed_job_converts_again_and_keeps_its_rows(path):
    with es.Store(path) as store:
        ours, _ = trained_pair(store)
        before = {name: contents(table) for name, table in store.tables.items()}
        state, expected = ours.state_dict(), ours.eval()(batches(1)[0])
    for options, device in [({}, "cpu"), ({}, "meta"), ({"read_only": True}, "cpu")]:
        with es.Store(path, **options) as store:
            with torch.device(device):
                model = Zoo()
            enn.convert(model, store, optimizer=RULE).load_state_dict(state, assign=True)
            assert {name: contents(table) for name, table in store.tables.items()} == before
            assert torch.equal(model.eval()(batches(1)[0]), expected)


def test_weights_on_the_meta_device_are_never_allocated(store):
    model = nn.Sequential(nn.Embedding(10**15, 64, padding_idx=0, device="meta"), nn.Linear(64, 1))
    enn.convert(model, store, optimizer=RULE)
    assert len(store["0"]) == 0
    vectors = model[0](torch.arange(200) * 10**12)
    assert not vectors[0].any()
    assert vectors[1:].std().item() == pytest.approx(1, abs=0.05)  # as PyTorch draws them
    model[1](vectors).sum().backward()
    enn.TableOptimizer(model).step()
    assert (len(store["0"]), store["0"].updates) == (199, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_dtype_and_the_mode_are_carried_over_in_parts(store, monkeypatch, dtype):
    monkeypatch.setattr("emberstore.nn.torch._converted._PART_VALUES", 28)
    theirs = nn.Embedding(ROWS, 4, dtype=dtype).eval()
    ours = enn.convert(theirs, store, optimizer=RULE)
    assert_close(ours(torch.arange(ROWS)), theirs.weight.data, atol=0, rtol=0)
    assert not ours.training
    assert_close(enn.materialize(ours).weight, theirs.weight, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("include", "names"),
    [
        ("closed", ["a.closed"]),
        (["fields.*_pad", "closed"], ["a.fields.drawn_pad", "a.closed"]),
        (["again", "tied"], ["a.plain"]),
        (lambda path, module: getattr(module, "mode", "") == "mean", ["a.fields.mean"]),
    ],
)
def test_include_chooses_layers_and_a_later_call_takes_the_rest(store, include, names):
    model = enn.convert(Zoo(), store, optimizer=RULE, include=include, prefix="a.")
    assert list(store.tables) == names
    enn.convert(model, store, optimizer=es.optim.SGD(0.5))
    assert len(store.tables) == 6
    assert store[names[0]].optimizer == RULE
    assert_close(model(batches(1)[0]), Zoo()(batches(1)[0]))


def test_a_table_that_was_only_declared_keeps_its_settings_and_gets_the_weights(store):
    store.table("closed", 4, capacity=7)
    enn.convert(Zoo(), store, optimizer=RULE)
    assert store["closed"].capacity == 7
    assert_close(store["closed"].lookup(np.arange(ROWS)), Zoo().closed.weight.data.numpy())


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def tie(model, share=lambda weight: weight):
    model.out = nn.Linear(4, ROWS)
    model.out.weight = share(model.closed.weight)


def put(name, make):
    return lambda model: setattr(model, name, make())


OBSTACLES = {
    "closed cannot be converted, since its weight is tied to out.weight": tie,
    "tied to out.weight": lambda model: tie(model, lambda weight: nn.Parameter(weight.data[3:])),
    "max_norm": put("last", lambda: nn.Embedding(3, 4, max_norm=1)),
    "scale_grad_by_freq": put("last", lambda: nn.Embedding(3, 4, scale_grad_by_freq=True)),
    "Scaled with code of its own": put("last", lambda: Scaled(3, 4)),
    "ParametrizedEmbeddingBag": lambda model: nn.utils.parametrizations.weight_norm(model.closed),
    "hooks": lambda model: model.closed.register_forward_hook(print),
    "not finite": lambda model: model.closed.weight.data[5].fill_(torch.nan),
    "another layer reads": lambda model: setattr(model.tied, "padding_idx", 3),
    "two tables would be named": lambda m: m.fields.update({"zero_pad": nn.Embedding(3, 4)}),
    "has dim 4, but the model's has 5": put("old", lambda: nn.Embedding(3, 5)),
    "holds the optimizer state": put("old", lambda: nn.Embedding(3, 4)),
    "dim must be": put("last", lambda: nn.Embedding(1, 10_000)),
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_what_cannot_be_carried_over_raises_before_anything_changes(store, message):
    store.table("old", 4, optimizer=es.optim.Adam()).lookup([1])
    store.table("closed", 4, optimizer=es.optim.Adagrad(0.7))
    store.commit()
    OBSTACLES[message](model := Zoo())
    modules = list(model.modules())
    with pytest.raises(ValueError, match=message):
        enn.convert(model, store, optimizer=RULE)
    assert list(model.modules()) == modules
    assert not store.changed_since_commit


def test_bad_arguments_are_named(store):
    for error, message, model, options in [
        (ValueError, "tied to tied.weight", Zoo(), {"include": ["plain"]}),
        (ValueError, "include has 'nope', but", Zoo(), {"include": ["closed", "nope"]}),
        (TypeError, "include must be", Zoo(), {"include": 3}),
        (ValueError, "has no nn.Embedding", nn.Linear(1, 1), {}),
        (TypeError, "model must be", Zoo().parameters(), {}),
        (TypeError, "dim cannot be set", Zoo(), {"dim": 3}),
        (TypeError, "capacty", Zoo(), {"capacty": 3}),
        (TypeError, "emberstore.optim", Zoo(), {"optimizer": torch.optim.SGD}),
        (ValueError, "0-9 A-Z", Zoo(), {"prefix": "a/"}),
    ]:
        with pytest.raises(error, match=message):
            enn.convert(model, store, **{"optimizer": RULE} | options)
    assert not store.tables


def test_materialize_refuses_what_it_would_lose(store):
    model = enn.convert(nn.Sequential(nn.Embedding(5, 2)), store, optimizer=RULE)
    rows = copy.deepcopy(model(torch.tensor([3, 8])).detach())
    with pytest.raises(ValueError, match=r"1 rows outside .* 5, such as id 8"):
        enn.materialize(model)
    model[0].num_embeddings = 9
    assert torch.equal(enn.materialize(model)(torch.tensor([3, 8])), rows)
    model.append(enn.Embedding(store["0"]))
    with pytest.raises(ValueError, match="layer 1 over table '0' was not made by convert"):
        enn.materialize(model)
