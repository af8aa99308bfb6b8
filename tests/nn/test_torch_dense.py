"""One optimizer for tables and dense weights, against one of PyTorch's over the whole model."""

import copy
import gc
import signal
import weakref

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.cache import kernels
from tests.nn.support import Model, batches, dense, filled, matrix
from tests.support import handling, signal_before


def pair(store):
    """Both models with Adagrad, which leaves a row alone while its gradient is zero."""
    ours = Model(enn.Embedding(filled(store, optimizer=es.optim.Adagrad(0.1))))
    theirs = Model(dense())
    joined = enn.TableOptimizer(ours, dense=torch.optim.Adagrad(ours.parameters(), 0.1))
    return (ours, joined), (theirs, torch.optim.Adagrad(theirs.parameters(), 0.1))


def assert_alike(ours, theirs):
    assert_close(matrix(ours.embedding.table), theirs.embedding.weight)
    assert_close(ours.head.state_dict(), theirs.head.state_dict())


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@pytest.mark.parametrize("clip", ["method", "groups", "value"])
def test_one_scheduler_scaler_and_clip_serve_both(store, clip):
    runs, norms = pair(store), []
    for model, optimizer in runs:
        scaler, schedule = torch.amp.GradScaler("cpu"), lr_scheduler.StepLR(optimizer, 2, 0.5)
        own = isinstance(optimizer, enn.TableOptimizer) and clip != "groups"
        for number, batch in enumerate(batches(7)):
            optimizer.zero_grad()
            for half in batch.chunk(2):
                scaler.scale(model(half) * (torch.inf if number == 3 else 1)).backward()
            scaler.unscale_(optimizer)
            if clip == "value" and own:
                optimizer.clip_grad_value_(0.05)
            elif clip == "value":
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
            elif own:
                norms.append(optimizer.clip_grad_norm_(0.3, model.parameters()))
            else:
                norms.append(torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), 0.3))
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        assert scaler.get_scale() == 2**15
    assert_alike(runs[0][0], runs[1][0])
    assert_close(norms[:7], norms[7:], equal_nan=True)
    assert store["t"].updates == 6


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_that_misses_the_tables_is_warned_of_once(store, scaled):
    (model, optimizer), _ = pair(store)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)

    def train(clip):
        for batch in batches(3):
            optimizer.zero_grad()
            scaler.scale(model(batch)).backward()
            sum(parameter.square().sum() for parameter in model.parameters()).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    train(lambda *_: None)
    with pytest.warns(UserWarning, match="does not reach table 't'.*clip_grad_norm_") as caught:
        train(torch.nn.utils.clip_grad_norm_)
    assert len(caught) == 1


def test_a_refused_gradient_leaves_the_dense_weights_too(store):
    (model, optimizer), _ = pair(store)
    before = model.head.weight.clone()
    (model(batches(1)[0]) + model.embedding(torch.tensor(1)).sum() * torch.nan).backward()
    with pytest.raises(ValueError, match="must be finite"):
        optimizer.step()
    assert torch.equal(model.head.weight, before)


def test_the_state_resumes_with_groups_that_were_added(store):
    def make():
        model = Model(enn.Embedding(store["t"]))
        adam = torch.optim.Adam([model.head.weight, model.embedding.anchor], 0.1)
        optimizer = enn.TableOptimizer(model, dense=adam)
        optimizer.add_param_group({"params": [model.head.bias], "lr": 0.2})
        return model, adam, optimizer, lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3, 0.2], 8)

    def train(model, _, optimizer, schedule, some):
        for batch in some:
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: model(batch).backward())
            schedule.step()
        return copy.deepcopy((matrix(store["t"]), model.head.state_dict()))

    filled(store, optimizer=es.optim.Adagrad())
    first = make()
    train(*first, batches(6)[:3])
    states = copy.deepcopy([each.state_dict() for each in (first[0], *first[2:])])
    store.commit()
    expected = train(*first, batches(6)[3:])
    store.rollback()
    model, adam, optimizer, schedule = make()
    for each, state in zip((model, optimizer, schedule), states, strict=True):
        each.load_state_dict(state)
    assert [group.get("name") for group in optimizer.param_groups] == [None, "t", None]
    adam.load_state_dict(adam.state_dict())  # This makes new groups, which must be followed.
    assert_close(train(model, adam, optimizer, schedule, batches(6)[3:]), expected, atol=0, rtol=0)


def test_misuse_is_named(store):
    (model, optimizer), _ = pair(store)
    for bad, message in [
        (model.parameters(), "must be an optimizer"),
        (optimizer, "must be an optimizer"),
        (torch.optim.LBFGS(model.parameters()), "cannot be LBFGS"),
    ]:
        with pytest.raises(TypeError, match=message):
            enn.TableOptimizer(model, dense=bad)
    with pytest.raises(ValueError, match="the state has 1 groups"):
        optimizer.load_state_dict(enn.TableOptimizer(model).state_dict())


def test_a_handler_of_sigterm_finds_both_stepped(store, monkeypatch):
    (model, optimizer), _ = pair(store)
    before, seen = model.head.weight.clone(), []
    model(batches(1)[0]).backward()
    signal_before(monkeypatch, kernels, "step", signal.SIGTERM)
    with handling(signal.SIGTERM, lambda *_: seen.append(torch.equal(model.head.weight, before))):
        optimizer.step()
    assert seen == [False]


def test_a_dropped_model_frees_its_store_at_once(path):
    pair(es.Store())  # PyTorch's first optimizer leaves a cycle of frames behind.
    gc.disable()
    try:
        (model, optimizer), _ = pair(es.Store(path))
        model(batches(1)[0]).backward()
        store = weakref.ref(model.embedding.table.store)
        del model, optimizer
        assert store() is None
    finally:
        gc.enable()
