"""One small job under each trainer, and a program that kills such a job at random moments.

python -m tests.nn.trainers FOLDER
"""

import json
import logging
import os
import random
import signal
import sys
import traceback
import warnings
from pathlib import Path

import accelerate
import lightning.pytorch as pl
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.nn.lightning import StoreCheckpoints
from tests.nn.support import Model, batches, dense
from tests.support import Clock, contents

EPOCHS, BATCHES = 4, 4
RULE = es.optim.Adagrad(0.1)
# What the trainers say of this machine, of their own use of PyTorch, and of a folder used again.
NOISE = [
    "ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec",
    "ignore:Checkpoint directory",
    "ignore:torch.distributed is disabled",
]


def optimizer_for(model):
    adagrad = torch.optim.Adagrad(model.parameters(), 0.1)
    converted = any(isinstance(module, enn.Embedding) for module in model.modules())
    optimizer = enn.TableOptimizer(model, dense=adagrad) if converted else adagrad
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def model_over(store):
    model = Model(dense())
    return model if store is None else enn.convert(model, store, optimizer=RULE, capacity=5)


class Module(pl.LightningModule):
    """Without a store, it is the original that was converted."""

    def __init__(self, store=None, scores=(3, 1, 4, 2, 5, 6)):
        super().__init__()
        self.model, self.scores = model_over(store), scores

    def training_step(self, batch):
        self.log("score", float(self.scores[self.current_epoch]))
        return self.model(batch)

    def test_step(self, batch):
        self.log("loss", self.model(batch))

    def configure_optimizers(self):
        optimizer, schedule = optimizer_for(self)
        return [optimizer], [schedule]


def loader(data=None):
    data = batches(BATCHES) if data is None else data
    return torch.utils.data.DataLoader(data, batch_size=None)


def trainer(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    return pl.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        **quiet | usual | options,
    )


def under_lightning(store, folder):
    module, last = Module(store), folder / "last.ckpt"
    saver = ModelCheckpoint(folder, save_last=True, enable_version_counter=False)
    trainer(saver, StoreCheckpoints(store)).fit(
        module, loader(), ckpt_path=last if last.exists() else None
    )
    return module.model


def under_accelerate(store, folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = model_over(store)
    model, optimizer, schedule = accelerator.prepare(model, *optimizer_for(model))
    checkpoints = enn.CheckpointFolders(store, folder, keep=2)
    if last := checkpoints.resume():
        accelerator.load_state(last)
    for epoch in range(checkpoints.step or 0, EPOCHS):
        for batch in batches(BATCHES):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch) * (1 + torch.rand(())))
                if accelerator.sync_gradients:
                    every = [p for group in optimizer.param_groups for p in group["params"]]
                    accelerator.clip_grad_norm_(every, 0.3)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        with checkpoints.saving(epoch + 1) as target:
            accelerator.save_state(target)
    return model


def under_dcp(store, folder):
    model = model_over(store)
    optimizer, _ = optimizer_for(model)
    checkpoints = enn.CheckpointFolders(store, folder, keep=1)

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    if last := checkpoints.resume():
        dcp.load(found := state(), checkpoint_id=last)
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optim"]
        )
    for epoch in range(checkpoints.step or 0, EPOCHS):
        for batch in batches(BATCHES):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        with checkpoints.saving(epoch + 1) as target:
            dcp.save(state(), checkpoint_id=target)
    return model


def run(job, folder, fuse):
    """Run a job in a child, which is killed at its `fuse`-th moment. Returns what it left, if any.

    A moment is a step of an optimizer, or any opening, renaming or removal under `folder`.
    """
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), f"{job.__name__} failed with a fuse of {fuse}"
        return None if status else json.loads((folder / "outcome").read_text())
    moments = []

    def moment(*what):
        moments.append(str(what))
        if len(moments) == fuse:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(
            lambda event, given: (
                str(folder) in str(given[:2]) and moment(event, given)
                if event.startswith(("open", "os."))
                else None
            )
        )
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(lambda *_: moment())
        with es.Store(folder / "store", clock=Clock()) as store:
            model = job(store, folder / "checkpoints")
            rows = contents(store["embedding"]), store["embedding"].updates
            kept, files = len(store.kept), len(list((folder / "checkpoints").iterdir()))
        fuse, weights = None, model.head.weight.tolist()
        # The head is published when the store is made, and then by each commit.
        heads = [i for i, what in enumerate(moments) if "rename" in what and "head" in what]
        outcome = {"bits": [rows, weights], "spare": kept - files, "heads": heads}
        (folder / "outcome").write_text(json.dumps(outcome))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main(folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    trainer(max_epochs=1).fit(Module(), loader())  # The children then find everything imported.
    es.hash_ids(1)
    results = {}
    for job in (under_lightning, under_accelerate):
        rng, killed = random.Random(0), folder / f"{job.__name__}-killed"
        whole = run(job, folder / job.__name__, None)
        # The first kill falls between the first checkpoint's commit and its file.
        fuse, kills, heads = whole["heads"][2] + 3, 0, whole["heads"]
        while (outcome := run(job, killed, fuse)) is None:
            kills += 1
            fuse = rng.randrange(1, heads[-1] * 2 // 3) if kills < 7 else None
        results[job.__name__] = {"whole": whole, "resumed": outcome, "kills": kills}
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
