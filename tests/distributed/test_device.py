"""Layers that move distinct rows, and steps that overlap, over sharded tables."""

import datetime
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.distributed import ShardedStore
from emberstore.nn.torch import _transfers
from tests.distributed import ranks
from tests.distributed.ranks import on_both, on_ranks
from tests.distributed.support import everything

DIM = 5
RULES = {"optimizer": es.optim.SGD(0.25), "fallback_id": -1, "admission": es.admit.MinCount(3)}


def trained(store, name, rank, dtype="float32", transfer=None, overlap=False):
    """Gradients are small integers, so their sums are exact in any order."""
    table = store.table(name, DIM, dtype=dtype, capacity=7, padding_id=0, **RULES)
    layers = enn.EmbeddingBagCollection({"a": table, "b": table}, "sum", transfer=transfer)
    optimizer, rng = enn.TableOptimizer(layers, overlap=overlap), np.random.default_rng(rank)
    seen = []
    for step in range(5):
        features = {key: torch.from_numpy(rng.zipf(1.3, (rank * 40, 3)) % 50) for key in "ab"}
        seen += (pooled := layers(features)).values()
        if rank or step % 2:  # One rank has no samples, and at times no backward pass.
            (pooled["a"].sum() + 2 * pooled["b"].sum()).backward()
        optimizer.step()
    return [each.detach().tolist() for each in seen], everything(table), table.updates


@on_ranks(2)
def test_distinct_rows_give_what_vectors_give(group, folder):
    rank = group.rank()
    for dtype in ("float32", "float16"):
        found = []
        # Without weights that learn, ranks may even differ in the way that they take.
        for transfer, overlap in (
            ("vectors", False),
            ("distinct", True),
            ([None, "distinct"][rank], False),
        ):
            with ShardedStore(folder / f"{dtype}{len(found)}", group, clock=lambda: 5) as store:
                found.append(trained(store, "t", rank, dtype, transfer, overlap))
        assert found[0] == found[1] == found[2]


@on_ranks(2)
def test_rows_travel_between_ranks_as_they_are_stored(group, folder):
    sent, ids = {}, np.arange(2000)
    with ShardedStore(folder, group) as store:
        for dtype in ("float32", "float16", "int8"):
            table, wire = store.table(dtype, 64, dtype=dtype), store._coordinator.wire
            table.assign(ids, np.random.default_rng(0).random((len(ids), 64)))
            before = wire.bytes_sent
            vectors = table.lookup(ids, train=False)
            sent[dtype] = wire.bytes_sent - before
            layer = enn.Embedding(table, freeze=True, transfer="distinct").eval()
            assert layer(torch.from_numpy(ids)).tolist() == vectors.tolist()
    assert sent["int8"] < 0.35 * sent["float32"] < sent["float16"] < 0.55 * sent["float32"]


def beside_a_group_for_gpus(rank, folder):
    """This default group carries no CPU tensors, as NCCL's does not."""
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=ranks.PATIENCE_SECS - 1)
    dist.init_process_group("cuda:gloo", f"file://{folder}/meeting", timeout, 2, rank)
    found = []
    for overlap in (False, True):
        with ShardedStore(folder / str(overlap), clock=lambda: 5) as store:
            assert store._coordinator.wire.meeting_place()[1] == timeout.total_seconds()
            found.append(trained(store, "t", rank, transfer="distinct", overlap=overlap))
            store.snapshot(folder / f"snapshot-{overlap}", wait=False).result()
    assert found[0] == found[1]

    go, download = threading.Event(), _transfers.Channel.download
    with pytest.MonkeyPatch.context() as patch, ShardedStore(folder / "True") as store:
        patch.setattr(_transfers.Channel, "download", lambda *a: (download(*a)[0], go.wait))
        layer = enn.Embedding(store["t"], transfer="distinct")
        optimizer = enn.TableOptimizer(layer, overlap=True)
        (layer(torch.tensor([1])).sum() * [1, np.nan][rank]).backward()
        optimizer.step()  # It returns before any rank has its gradient.
        go.set()
        if rank == 0:  # A call that one rank makes alone leaves the refusal for all to hear.
            store["t"].scan()
        with pytest.raises(ValueError, match="must be finite"):
            layer(torch.tensor([1]))
        assert store["t"].updates == found[0][2]
        layer(torch.tensor([1])).sum().backward()
        optimizer.param_groups[0]["lr"] = [0.5, -1][rank]
        with pytest.raises(ValueError, match="lr"):
            optimizer.step()  # All ranks hear at once of what one refuses beforehand.
        store.close(commit=False)
    dist.destroy_process_group()


def test_a_store_makes_its_own_group_and_steps_on_it_in_the_background(pair, tmp_path):
    on_both(pair, beside_a_group_for_gpus, tmp_path)
