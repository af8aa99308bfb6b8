"""Gradients last until a step or a `zero_grad`, whatever is done to the anchor's meanwhile."""

import copy
import io
import logging

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import DIM, START, Model, Twins, batches, dense, filled, matrix


def zeros(store):
    rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
    return enn.Embedding(store.table("t", 1, **rules))


def penalty(layer):
    return sum(parameter.square().sum() for parameter in layer.parameters())


def replace(layer, change):
    layer.anchor.grad = change(layer.anchor.grad)


MEDDLING = {
    "nothing": lambda layer: None,
    "a penalty's own pass": lambda layer: penalty(layer).backward(),
    "a cast": lambda layer: replace(layer, lambda grad: grad.half().to(grad.dtype)),
    "decay by hand": lambda layer: layer.anchor.grad.add_(0.1 * layer.anchor.detach()),
    "a mask": lambda layer: layer.anchor.grad.abs_().mul_(0),
    "the model's cast": lambda layer: layer.half().float(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("meddling", MEDDLING)
def test_no_value_of_the_anchors_gradient_loses_a_micro_batch(store, meddling, dtype):
    layer = zeros(store).to(dtype)
    optimizer = enn.TableOptimizer(layer)
    layer.anchor.register_hook(torch.zeros_like)
    for ids in torch.arange(3).view(3, 1):
        (layer(ids).sum() + penalty(layer)).backward()
        MEDDLING[meddling](layer)
    optimizer.step()
    assert layer.table.lookup([0, 1, 2]).flatten().tolist() == [-1, -1, -1]


CLEARING = {
    "the model's": lambda layer: layer.zero_grad(set_to_none=False),
    "foreach": lambda layer: torch.optim.SGD(layer.parameters(), foreach=True).zero_grad(False),
    "fused": lambda layer: torch.optim.Adam(layer.parameters(), fused=True).zero_grad(False),
    "zero_": lambda layer: layer.anchor.grad.zero_(),
    "None": lambda layer: setattr(layer.anchor, "grad", None),
}


@pytest.mark.parametrize("clearing", CLEARING)
def test_each_way_to_clear_is_heard_though_the_gradient_is_not_zero(store, clearing):
    layer = zeros(store)
    optimizer = enn.TableOptimizer(layer)
    for ids in torch.arange(3).view(3, 1):
        (layer(ids).sum() + layer.anchor.sum()).backward()
        if ids == 1:
            CLEARING[clearing](layer)
    assert layer.anchor.grad == 1
    optimizer.step()
    assert layer.table.lookup([0, 1, 2]).flatten().tolist() == [0, 0, -1]


def test_a_watched_gradient_can_be_saved_and_copied(store):
    layer = zeros(store)
    optimizer = enn.TableOptimizer(layer)
    layer(torch.tensor([0])).sum().backward()
    torch.save(layer.anchor.grad, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [0]
    copy.deepcopy(layer.anchor.grad).zero_()
    optimizer.step()
    assert layer.table.lookup([0]).item() == -1
    assert not vars(layer.anchor.grad)


def test_a_layer_has_no_weight_to_tie_or_read(store):
    layer, head = enn.Embedding(filled(store)), torch.nn.Linear(DIM, 40)
    for value in (head.weight, head.weight.data):
        with pytest.raises(AttributeError, match="make both over the same table"):
            layer.weight = value
    with pytest.raises(AttributeError, match=r"table\.assign"):
        head.weight = layer.weight
    assert [name for name, _ in layer.named_parameters()] == ["anchor"]


@pytest.mark.parametrize("attached", ["first", "last"])
def test_a_load_beside_other_rows_changes_no_dense_weight(store, attached):
    layer, inner = enn.Embedding(filled(store)), torch.nn.ModuleList()
    if attached == "first":
        inner.append(layer)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ModuleDict({"inner": inner}))
    if attached == "last":
        inner.append(layer)
    state, before = model.state_dict(), model[0].weight.clone()
    state["0.weight"] = before + 1
    layer.table.delete([1])
    with pytest.raises(RuntimeError, match="table 't' is not in the state"):
        model.load_state_dict(state)
    assert torch.equal(model[0].weight, before)


def test_a_stored_rate_of_zero_stands_and_is_warned_of(path):
    def day(store, *, state=None, lr=None):
        if lr:
            store["t"].optimizer.lr = lr
        model = Model(enn.Embedding(store["t"]))
        optimizer = enn.TableOptimizer(model)
        schedule = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 2))
        if state:
            optimizer.load_state_dict(state)
        for batch in batches(3):
            model(batch).backward()
            optimizer.step()
            schedule.step()
        return optimizer.state_dict()

    with es.Store(path) as store:
        filled(store)
        state = day(store)
    with es.Store(path) as store:
        before = matrix(store["t"])
        with pytest.warns(UserWarning, match=r"lr=0.*store\['t'\]\.optimizer\.lr") as caught:
            day(store)
        assert len(caught) == 1
        assert torch.equal(matrix(store["t"]), before)
        day(store, state=state)
        day(store, lr=0.1)
        assert not torch.equal(matrix(store["t"]), before)


def optimizers_for(model, kind):
    adam = torch.optim.Adam(model.parameters(), 0.03)
    if kind == "joined":
        return [enn.TableOptimizer(model, dense=adam)]
    tables = enn.TableOptimizer(model)
    return {"tables": [tables], "dense first": [adam, tables], "tables first": [tables, adam]}[kind]


@pytest.mark.parametrize("kind", ["tables", "joined", "dense first", "tables first"])
def test_get_state_dict_changes_nothing_and_its_result_can_be_set(store, kind):
    tables = filled(store, "t"), filled(store, "u", optimizer=es.optim.Ftrl(0.5))
    model = torch.nn.ModuleList(Model(enn.Embedding(table)) for table in tables)
    optimizers = optimizers_for(model, kind)
    store.commit()
    get_state_dict(model, optimizers)
    assert [table.optimizer.lr for table in tables] == [0.1, 0.5]
    assert not store.changed_since_commit

    sum(each(batches(1)[0]) for each in model).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] /= 2
    weights, state = get_state_dict(model, optimizers)
    fresh = optimizers_for(model, kind)
    set_state_dict(model, fresh, model_state_dict=weights, optim_state_dict=state)
    for old, new in zip(optimizers, fresh, strict=True):
        assert [g["lr"] for g in new.param_groups] == [g["lr"] for g in old.param_groups]
        assert_close(new.state_dict()["state"], old.state_dict()["state"])
        new.step()
    assert [table.optimizer.lr for table in tables] == [0.05, 0.25]


def test_clipping_beside_a_second_optimizer_is_logged_once(store, caplog):
    twins = Twins(filled(store))
    for number, batch in enumerate(batches(4)):
        twins.ours.zero_grad()
        twins.ours(batch).backward()
        if number:
            torch.nn.utils.clip_grad_norm_(twins.ours.parameters(), 0.1)
        twins.head.step()
        twins.tables.step()
        assert len(caplog.records) == min(number, 1)
    assert caplog.records[0].levelno == logging.WARNING
    assert "TableOptimizer's own clip_grad_norm_" in caplog.text


@pytest.mark.parametrize("form", ["offsets", "rows", "lengths"])
def test_bags_pooled_by_max_match_pytorchs(store, form):
    table, theirs = (
        filled(store, padding_id=0),
        dense(torch.nn.EmbeddingBag, mode="max", padding_idx=0),
    )
    table.assign([7], START[[3]])  # a tie, whose gradient goes to the first
    theirs.weight.data[7] = theirs.weight[3]
    ids, starts = torch.tensor([3, 7, 0, 0, 0, 0, 5, 9, 5]), torch.tensor([0, 3, 3, 6])
    given = (ids.view(3, 3),) if form == "rows" else (ids, starts)
    ours = enn.EmbeddingBag(table, "max")
    if form == "lengths":
        ours = enn.EmbeddingBagCollection({"f": table}, "max")
        found = ours({"f": (ids, torch.tensor([3, 0, 3, 3]))})["f"]
    else:
        found = ours(*given)
    optimizer, expected = enn.TableOptimizer(ours), theirs(*given)
    assert torch.equal(found, expected)
    (found.tanh().sum() + expected.tanh().sum()).backward()
    optimizer.step()
    assert_close(matrix(table)[1:], (theirs.weight - 0.1 * theirs.weight.grad)[1:])
    with pytest.raises(ValueError, match="takes no weights"):
        enn.EmbeddingBag(table, "max")(ids, starts, torch.ones(9))


def test_weight_decay_is_an_l2_penalty_on_the_distinct_rows_of_a_batch(store):
    table = filled(store, optimizer=es.optim.Adagrad(0.1, weight_decay=0.3))
    ours, theirs = Model(enn.Embedding(table)), Model(dense())
    optimizers = enn.TableOptimizer(ours), torch.optim.Adagrad(theirs.embedding.parameters(), 0.1)
    for batch in batches(5):
        ours(batch).backward()
        (theirs(batch) + 0.3 / 2 * theirs.embedding(batch.unique()).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(matrix(table), theirs.embedding.weight)
