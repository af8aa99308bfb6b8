"""PyTorch's layers over sharded tables, beside DistributedDataParallel."""

import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.distributed import ShardedStore
from emberstore.store.sources import open_source
from tests.distributed.ranks import on_both, on_ranks
from tests.distributed.support import everything, local_state
from tests.support import ROOT, TORCHRUN

ROWS, DIM = 60, 4
RULES = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}


class Model(nn.Module):
    def __init__(self, users, items):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items, self.top = users, items, nn.Linear(DIM, 1)

    def forward(self, users, items):
        return self.top(self.users(users) * self.items(items) + self.users(items[:, 0])).flatten()


def sharded_and_dense(store):
    """The same model on sharded tables, and on PyTorch's own layers."""
    start = torch.randn(2, ROWS, DIM, generator=torch.Generator().manual_seed(1))
    for name, rows in zip(("users", "items"), start, strict=True):
        store.table(name, DIM, capacity=5, optimizer=es.optim.SGD(0.1)).assign(range(ROWS), rows)
    return (
        Model(enn.Embedding(store["users"]), enn.EmbeddingBag(store["items"])),
        Model(
            nn.Embedding.from_pretrained(start[0], freeze=False),
            nn.EmbeddingBag.from_pretrained(start[1], freeze=False),
        ),
    )


def loss_of(model, step, group, *, whole):
    """The mean over the ranks of each one's summed loss, or this rank's. Some have no samples."""
    rng = np.random.default_rng(step)
    ends = np.append(0, rng.choice([0, 3, 8], group.size()).cumsum())
    users, items = (torch.from_numpy(rng.integers(0, ROWS, (ends[-1], *n))) for n in ((), (3,)))
    part = slice(None) if whole else slice(*ends[group.rank() : group.rank() + 2])
    loss = ((model(users[part], items[part]) - 1) ** 2).sum() / 8
    return loss / group.size() if whole else loss


def assert_same_weights(store, ours, dense):
    torch.testing.assert_close(ours.top.weight, dense.top.weight)
    for name in ("users", "items"):
        rows = torch.from_numpy(store[name].lookup(range(ROWS), train=False))
        torch.testing.assert_close(rows, getattr(dense, name).weight.data)


@on_ranks(2, 3)
def test_beside_ddp_tables_are_averaged_and_clipped_as_dense_layers_are(group, folder):
    with ShardedStore(folder, group) as store:
        ours, dense = sharded_and_dense(store)
        replica, tables = (
            DistributedDataParallel(ours, process_group=group),
            enn.TableOptimizer(ours),
        )
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, dense)]
        for step in range(20):
            replica.zero_grad()
            dense.zero_grad()
            with replica.no_sync():
                loss_of(replica, 100 + step, group, whole=False).backward()
            loss_of(replica, step, group, whole=False).backward()
            for seed in (100 + step, step):
                loss_of(dense, seed, group, whole=True).backward()
            if step % 2:
                norm = tables.clip_grad_norm_(0.5, ours.parameters())
                torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(dense.parameters(), 0.5))
            for optimizer in (*optimizers, tables):
                optimizer.step()
        assert_same_weights(store, ours, dense)
        assert store["users"].updates == 20

        if group.rank() == 0:  # as most programs save
            torch.save(ours.state_dict(), folder / "weights.pt")
        store.commit()
        ours.load_state_dict(torch.load(folder / "weights.pt", weights_only=True))


@on_ranks(2)
def test_a_step_is_taken_by_all_ranks_or_by_none(group, folder):
    with ShardedStore(folder, group) as store, es.Store() as local:
        tables = [
            store.table("t", 1, **RULES),
            store.table("u", 1, **RULES),
            local.table("v", 1, **RULES),
        ]
        layers, ids = nn.ModuleList(map(enn.Embedding, tables)), torch.arange(10)
        optimizer = enn.TableOptimizer(layers)

        vectors = [layer(ids) for layer in layers]
        if group.rank() == 1:
            vectors[0].sum().backward()
        optimizer.step()
        assert (tables[0].lookup(ids) == -0.5).all()
        assert [table.updates for table in tables] == [1, 0, 0]

        for culprit, some in ((1, layers[:2]), (1, layers), (2, layers)):
            vectors = [layer(ids) for layer in some]
            vectors[culprit] = vectors[culprit] * (torch.inf if group.rank() else 1)
            sum(vectors).sum().backward()
            before = [local_state(table) for table in tables]
            with pytest.raises(ValueError, match="finite"):
                enn.TableOptimizer(some).step()
            assert [local_state(table) for table in tables] == before
            optimizer.zero_grad()

        scaler, optimizer = torch.amp.GradScaler("cpu", 1024), enn.TableOptimizer(layers[0])
        for factor, scale, value in ((torch.inf, 512, -0.5), (3, 512, -2.5)):
            scaler.scale(layers[0](ids).sum() * (factor if group.rank() else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert (scaler.get_scale(), *set(tables[0].lookup(ids).flat)) == (scale, value)


@on_ranks(2)
def test_a_local_table_may_have_a_gradient_on_one_rank_only(group, folder):
    with ShardedStore(folder, group) as store, es.Store() as local:
        tables = store.table("t", 1, **RULES), local.table("v", 1, **RULES)
        layers, ids = nn.ModuleList(map(enn.Embedding, tables)), torch.arange(10)
        optimizer = enn.TableOptimizer(layers)
        sum(layer(ids).sum() for layer in layers[: 1 + group.rank()]).backward()
        optimizer.step()
        assert [table.lookup(0) for table in tables] == [-1, -group.rank()]


@on_ranks(2)
def test_what_a_layer_refuses_on_one_rank_is_raised_on_all(group, folder):
    """Or a loop that skips a bad batch would pair its next call with the others' present one."""
    with ShardedStore(folder, group) as store:
        table, ids, bad = store.table("t", 1, **RULES), torch.arange(10), group.rank() == 1
        layer, bag = enn.Embedding(table), enn.EmbeddingBag(table)
        collection, optimizer = enn.EmbeddingCollection({"f": table}), enn.TableOptimizer(layer)

        def backward_and_tamper():
            grads = torch.ones(10, 1)
            layer(ids).backward(grads)
            if bad:
                grads += 1

        def backward_beyond_the_limit():
            enn.TableOptimizer(layer, max_gradient_memory="1KiB")
            layer(torch.arange(1000 if bad else 1)).sum().backward()

        def set_lr():
            optimizer.param_groups[0]["lr"] = -1.0 if bad else 1.0

        for prepare, call, error, message in [
            (None, lambda: layer(ids * 1.0 if bad else ids), TypeError, "integers"),
            (None, lambda: bag(ids, torch.tensor([0, 11 if bad else 5])), ValueError, "offsets"),
            (None, lambda: collection({"g" if bad else "f": ids}), ValueError, "lacks"),
            (backward_and_tamper, optimizer.step, RuntimeError, "in place"),
            (backward_and_tamper, lambda: optimizer.clip_grad_norm_(1), RuntimeError, "in place"),
            (backward_beyond_the_limit, lambda: layer(ids), RuntimeError, "no step has"),
            (set_lr, optimizer.step, ValueError, "lr"),
        ]:
            if prepare:
                prepare()
            before = local_state(table)
            with pytest.raises(error, match=message):
                call()
            assert local_state(table) == before
            optimizer.zero_grad()


@on_ranks(2)
def test_zero_grad_discards_the_mean_on_a_rank_that_had_no_gradient(group, folder):
    with ShardedStore(folder, group) as store:
        layer, ids = enn.Embedding(store.table("t", 1, **RULES)), torch.arange(10)
        optimizer, loss = enn.TableOptimizer(layer), layer(ids).sum() * 100
        if group.rank() == 1:
            loss.backward()
        assert optimizer.clip_grad_norm_(1000) > 100
        layer.zero_grad()
        layer(ids).sum().backward()
        optimizer.step()
        assert (layer.table.lookup(ids) == -1).all()


def run_page(rank, folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group = functools.partial(  # what torchrun would tell it
        torch.distributed.init_process_group,
        init_method=f"file://{folder}/meeting",
        rank=rank,
        world_size=2,
    )
    exec(code, {})


@pytest.mark.slow
def test_the_program_in_the_docs_runs(pair, tmp_path):
    on_both(pair, run_page, tmp_path)
    with es.Store() as store:
        store.restore(tmp_path / "snapshots/10")
        assert store["items"].updates == 10


@pytest.mark.slow
def test_the_click_model_runs_under_torchrun_as_it_does_alone(tmp_path):
    def run(launcher, store):
        options = ["--impressions", "3202", "--commit-every", "4", "--store", tmp_path / store]
        done = subprocess.run(
            [sys.executable, *launcher, ROOT / "examples/torch_dlrm.py", *options],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        (auc,) = re.findall(r"Held-out AUC +([0-9.]+)", done.stdout)
        return float(auc)

    assert run(TORCHRUN, "sharded") == pytest.approx(run([], "alone"), abs=0.002)

    shards = []
    for folder in sorted((tmp_path / "sharded").iterdir()):
        with open_source(folder) as source:
            shards.append(np.concatenate([c.rows for c in source.stream("categories").chunks]))
    rows = np.sort(np.concatenate(shards), order="id")
    with es.Store(tmp_path / "alone") as alone:
        expected = everything(alone["categories"])
    assert min(map(len, shards)) > len(expected) / 3
    assert (rows["id"].tolist(), rows["count"].tolist()) == (
        expected["id"].to_pylist(),
        expected["count"].to_pylist(),
    )
    np.testing.assert_allclose(rows["vector"], expected["vector"].to_pylist(), atol=2e-3)
