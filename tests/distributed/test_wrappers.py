"""A converted model on two ranks under FSDP, DDP and Lightning, against one process."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.distributed import ShardedStore
from tests.distributed.ranks import join, on_both, on_ranks
from tests.nn.support import Model, batches, dense, matrix

DATA = batches(24).view(4, 3, 2, 6, 3)  # steps, micro-batches, ranks, samples, ids


def converted(store, rank, prefix=""):
    model = Model(dense())
    model.embedding.weight.data += rank  # Only rank 0's weights count.
    return enn.convert(model, store, optimizer=es.optim.Adagrad(0.1), capacity=5, prefix=prefix)


def sharded(model, group, *, layer_too=False):
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (model.embedding, model) if layer_too else (model,):
        fully_shard(module, mesh=mesh)
    return model


def joined(model):
    return enn.TableOptimizer(model, dense=torch.optim.Adagrad(model.parameters(), 0.1))


def in_one_process():
    model, norms = Model(dense()), []
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    for step in DATA:
        optimizer.zero_grad()
        for batch in step:
            model(batch.flatten(0, 1)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return model, norms


def train(model, optimizer, rank, steps, before_pass=lambda last: None):
    norms = []
    for number, step in enumerate(steps):
        before_pass(True)
        model(step[0, rank].flip(0, 1) // 2).backward()
        model.zero_grad(set_to_none=bool(number % 2))  # It must discard that pass on every rank.
        for i, batch in enumerate(step):
            before_pass(i == len(step) - 1)
            model(batch[rank]).backward()
        norms.append(optimizer.clip_grad_norm_(1.0))
        optimizer.step()
    return norms


@on_ranks(2)
def test_under_fsdp_micro_batches_add_up_as_in_one_process(group, folder):
    theirs, expected = in_one_process()
    with ShardedStore(folder, group) as store:
        for prefix, layer_too, syncing in [
            ("a", False, True),
            ("b", True, True),
            ("c", True, False),
        ]:
            model = sharded(converted(store, group.rank(), prefix), group, layer_too=layer_too)

            def before_pass(last, model=model, syncing=syncing):
                model.set_requires_gradient_sync(syncing or last)

            assert_close(train(model, joined(model), group.rank(), DATA, before_pass), expected)
            assert_close(matrix(model.embedding.table), theirs.embedding.weight)
            assert_close(model.head.weight.full_tensor(), theirs.head.weight)


@on_ranks(2)
def test_under_ddp_with_the_fp16_hook_micro_batches_add_up_as_in_one_process(group, folder):
    theirs, expected = in_one_process()
    with ShardedStore(folder, group) as store:
        for prefix, view in [("a", False), ("b", True)]:
            model = converted(store, group.rank(), prefix)
            replica = DistributedDataParallel(
                model, process_group=group, gradient_as_bucket_view=view
            )
            replica.register_comm_hook(group, fp16_compress_hook)
            rounding = {"atol": 2e-3, "rtol": 2e-3}  # The dense gradients pass through float16.
            assert_close(train(replica, joined(replica), group.rank(), DATA), expected, **rounding)
            assert_close(matrix(model.embedding.table), theirs.embedding.weight, **rounding)
            assert_close(enn.materialize(model).state_dict(), theirs.state_dict(), **rounding)


@on_ranks(2)
def test_no_wrapper_loses_a_micro_batch_beside_a_second_optimizer(group, folder):
    with ShardedStore(folder, group) as store:
        for name in ("fsdp", "ddp"):
            rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
            model = torch.nn.Sequential(enn.Embedding(store.table(name, 1, **rules)))
            if name == "fsdp":
                fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
            else:
                model = DistributedDataParallel(model, process_group=group)
                model.register_comm_hook(group, fp16_compress_hook)
            others, tables = torch.optim.SGD(model.parameters()), enn.TableOptimizer(model)
            for ids in torch.arange(3).view(3, 1):
                (model(ids) * 1).sum().backward()
            others.step()
            others.zero_grad()
            tables.step()
            assert store[name].lookup([0, 1, 2]).flatten().tolist() == [-1, -1, -1]


@on_ranks(2)
def test_a_sharded_model_resumes_by_load_or_by_its_own_checkpoint(group, folder):
    rank = group.rank()
    with ShardedStore(folder / "store", group) as store:

        def job():
            model = sharded(converted(store, rank), group)
            return model, joined(model)

        def finish(model, optimizer):
            train(model, optimizer, rank, DATA[2:])
            return matrix(model.embedding.table), model.head.weight.full_tensor()

        def state(model, optimizer):
            return dict(zip("mo", get_state_dict(model, optimizer), strict=True))

        first, checkpoints = job(), enn.CheckpointFolders(store, folder / "checkpoints", keep=1)
        assert checkpoints.resume() is None
        for step in (1, 2):
            train(*first, rank, DATA[step - 1 : step])
            with checkpoints.saving(step) as target:
                dcp.save(state(*first), checkpoint_id=target, process_group=group)
        enn.save(store, dict(zip("mo", first, strict=True)), step=2)
        expected = finish(*first)

        second = job()
        with pytest.raises(ValueError, match="the save has no"):
            enn.load(store, {"m" if rank else "x": second[0]})
        assert enn.load(store, dict(zip("mo", second, strict=True))) == 2
        assert_close(finish(*second), expected, atol=0, rtol=0)

        third = job()
        last = checkpoints.resume()
        dcp.load(found := state(*third), checkpoint_id=last, process_group=group)
        set_state_dict(*third, model_state_dict=found["m"], optim_state_dict=found["o"])
        assert_close(finish(*third), expected, atol=0, rtol=0)
        assert len(store.kept) == 1


@on_ranks(2)
def test_replicas_over_plain_stores_are_pointed_to_a_sharded_one(group, folder):
    for wrap in (
        lambda m: DistributedDataParallel(m, process_group=group),
        lambda m: sharded(m, group),
    ):
        with es.Store() as store:
            model = wrap(converted(store, 0))
            with pytest.warns(UserWarning, match="drift apart.*ShardedStore") as caught:
                [model(batch).backward() for batch in DATA[0, :, 0]]
            assert len(caught) == 1
    store = None if group.rank() else es.Store(folder)
    dist.barrier(group)
    if group.rank():
        with pytest.raises(es.LockedError, match="ShardedStore"):
            es.Store(folder)
    dist.barrier(group)
    if store:
        store.close()


def fit_under_lightning(rank, folder):
    warnings.resetwarnings()
    from lightning.pytorch.callbacks import ModelCheckpoint

    from emberstore.nn.lightning import StoreCheckpoints
    from tests.nn.trainers import Module, loader, trainer

    data, last = DATA[:, 0], folder / "checkpoints/last.ckpt"
    trainer().fit(theirs := Module(), loader(data.flatten(1, 2)))
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "test"}
    names |= {"MASTER_ADDR": "127.0.0.1"}
    os.environ.update({key: str(value) for key, value in names.items()})  # as torchrun sets them
    join(folder / "meeting", rank, 2)
    for epochs in (2, 4):
        with ShardedStore(folder / "store") as store:
            saver = ModelCheckpoint(last.parent, save_last=True)
            options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
            fitter = trainer(saver, StoreCheckpoints(store), max_epochs=epochs, **options)
            fitter.fit(
                ours := Module(store), loader(data[:, rank]), ckpt_path=last if epochs > 2 else None
            )
            rows = matrix(store["embedding"])
            store["embedding"].delete([1, 2])  # The next run must go back to its checkpoint.
            assert len(store.kept) == len(list(last.parent.iterdir())) == 2
    assert_close(rows, theirs.model.embedding.weight)
    assert_close(ours.model.head.weight, theirs.model.head.weight)


@pytest.mark.slow
def test_lightning_trains_saves_and_resumes_on_two_ranks(pair, tmp_path):
    on_both(pair, fit_under_lightning, tmp_path)
