"""`save` and `load`, against a run that was never stopped."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import ROWS, batches
from tests.support import Clock, contents


def job(store, width=4, kind=torch.optim.Adam):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.EmbeddingBag(ROWS, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, width)
    )
    enn.convert(model, store, optimizer=es.optim.Adam(0.1), capacity=5)
    optimizer = enn.TableOptimizer(model, dense=kind(model.parameters(), 0.01))
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "opt": optimizer, "lr": schedule, "random": torch.default_generator}


def train(objects, start, stop):
    for batch in batches(8)[start:stop]:
        objects["opt"].zero_grad()
        objects["model"](batch).square().mean().backward()
        objects["opt"].step()
        objects["lr"].step()


def outcome(objects):
    model, optimizer = objects["model"], objects["opt"].state_dict()
    weights = {key: value.tolist() for key, value in model[1:].state_dict().items()}
    moments = {n: state["exp_avg"].tolist() for n, state in optimizer["state"].items()}
    return contents(model[0].table), weights, moments, copy.deepcopy(objects["lr"].state_dict())


@pytest.mark.parametrize("ending", ["killed", "closed"])
def test_a_resumed_run_has_the_bits_of_one_never_stopped(store, tmp_path, ending):
    train(whole := job(store), 0, 8)
    with es.Store(tmp_path / "other", clock=Clock()) as other:
        objects = job(other)
        assert enn.load(other, objects) is None
        train(objects, 0, 3)
        enn.save(other, objects, step=3, extra={"note": 1})
        train(objects, 3, 6)
        other.close(commit=ending == "closed")
    with es.Store(tmp_path / "other", clock=Clock()) as other:
        objects = job(other)
        objects["model"](batches(1)[0]).sum().backward()  # This gradient must not be applied.
        assert enn.load(other, objects) == other.step == 3
        train(objects, 3, 8)
        assert outcome(objects) == outcome(whole)
        enn.save(other, objects, step=8)
        assert (other.extra["note"], set(other.extra)) == (1, {"note", "emberstore.nn"})


def test_a_kept_save_loads_in_a_writer_a_reader_and_a_restored_store(store, path, tmp_path):
    train(objects := job(store), 0, 2)
    enn.save(store, objects, step=2, keep="best")
    store.snapshot(tmp_path / "snapshot")
    best = outcome(objects)
    train(objects, 2, 4)
    enn.save(store, objects, step=4)
    last = outcome(objects)
    assert (enn.load(store, objects, at="best"), outcome(objects)) == (2, best)
    assert (enn.load(store, objects), outcome(objects)) == (4, last)
    with es.Store(path, read_only=True) as reader:
        with pytest.raises(ValueError, match="open it with at='best'"):
            enn.load(reader, job(reader), at="best")
        assert (enn.load(reader, served := job(reader)), outcome(served)) == (4, last)
    with es.Store(path, read_only=True, at="best") as reader:
        assert (enn.load(reader, served := job(reader), at="best"), outcome(served)) == (2, best)
    with es.Store() as empty:
        for target in (empty, store):
            target.restore(tmp_path / "snapshot")
            assert (enn.load(target, again := job(target)), outcome(again)) == (2, best)


def test_a_compiled_models_save_loads_into_the_model_alone(store):
    train(objects := job(store), 0, 2)
    enn.save(store, objects | {"model": torch.compile(objects["model"], backend="eager")}, step=0)
    assert enn.load(store, {"model": (model := job(store)["model"])}) == 0
    assert torch.equal(model[3].weight, objects["model"][3].weight)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if state == "refused":
            raise ValueError("the holder refuses")
        self.state = state


SPOILERS = {
    r"3\.weight of shape \(5, 4\)": lambda store, objects: job(store, width=5),
    "another kind of optimizer": lambda store, objects: job(store, kind=torch.optim.SGD),
    r"the save has no \['more'\]": lambda store, objects: objects | {"more": Holder()},
    "the save lacks": lambda store, objects: objects | {"model": nn.Linear(1, 1)},
    "the holder refuses": lambda store, objects: objects | {"holder": Holder()},
    "changed and committed since": lambda store, objects: store.commit() or objects,
    r"pass at=, with one of \['a'\]": lambda store, objects: store.commit(9, "mine") or objects,
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_refused_load_changes_nothing(store, message):
    train(objects := job(store), 0, 1)
    enn.save(store, objects | {"holder": Holder("refused")}, step=1, keep="a")
    train(objects, 1, 3)
    given = SPOILERS[message](store, objects)
    watched = given if isinstance(given["model"], nn.Sequential) else objects
    before = outcome(watched)
    with pytest.raises((ValueError, RuntimeError), match=message):
        enn.load(store, given)
    assert outcome(watched) == before


def test_a_refused_save_commits_nothing(store):
    objects = job(store)
    store.commit(1, "mine", keep="plain")
    with es.Store() as other:
        for error, message, given, extra in [
            (TypeError, r"objects\['h'\]\['f'\] is .* pickling", {"h": Holder({"f": len})}, {}),
            (TypeError, "objects must be a dict", objects["model"], {}),
            (TypeError, "plain values go in extra", {"epoch": 3}, {}),
            (TypeError, "extra must be a dict", objects, [1]),
            (TypeError, "a save would replace it", objects, None),
            (ValueError, "of another store", job(other), {}),
        ]:
            with pytest.raises(error, match=message):
                enn.save(store, given, step=2, extra=extra)
    assert (store.step, store.extra, enn.load(store, objects)) == (1, "mine", None)
    with pytest.raises(ValueError, match="'plain' was not made by save"):
        enn.load(store, objects, at="plain")


def test_all_that_a_state_dict_may_hold_comes_back(store):
    tensors = [
        torch.arange(6.0).view(2, 3).T,
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([True, False]),
        torch.empty(0, 3),
        torch.eye(3).to_sparse(),
    ]
    plain = {
        (1, "a"): [None, True, -(2**127), float("inf"), b"x", ("tensor", 1), {2}, ["list", []]],
        "kinds": [torch.float16, torch.device("cpu"), torch.Size([2]), np.float32(2), np.int8(3)],
        "counts": collections.Counter({3: 2}),
        "numpy": np.random.default_rng(0).bit_generator.state,
    }
    enn.save(store, {"h": Holder([tensors, plain, np.eye(2, dtype="u2")])}, step=0)
    enn.load(store, {"h": (holder := Holder())})
    assert_close(holder.state[0], tensors, atol=0, rtol=0)
    assert repr(holder.state[1:]) == repr([plain, np.eye(2, dtype="u2")])
