"""Lightning, Accelerate and `torch.distributed.checkpoint`, each with its own checkpoints."""

import json
import shutil

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.nn.lightning import StoreCheckpoints
from tests.nn import trainers
from tests.nn.support import batches, matrix
from tests.nn.trainers import NOISE, Module, loader, model_over, trainer
from tests.support import Clock, contents, run_python

pytestmark = pytest.mark.filterwarnings(*NOISE)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def other():
    with es.Store() as store:
        yield store


def bits(model):
    return contents(model.embedding.table), model.head.weight.tolist()


@pytest.mark.slow
def test_runs_that_are_killed_at_random_moments_resume_to_the_same_bits(tmp_path):
    code = "import pathlib, sys, tests.nn.trainers as t; t.main(pathlib.Path(sys.argv[1]))"
    results = json.loads(run_python(code, tmp_path).splitlines()[-1])
    assert set(results) == {"under_lightning", "under_accelerate"}
    for result in results.values():
        assert result["kills"] >= 4
        assert result["resumed"]["bits"] == result["whole"]["bits"]
        assert result["resumed"]["spare"] == result["whole"]["spare"] == 0


PRECISIONS = {
    "32": dict,
    "bf16": lambda: {"precision": "bf16-mixed"},
    "scaled": lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]},
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_lightning_accumulates_scales_and_clips_the_tables_too(store, precision):
    ours, theirs = Module(store), Module()
    for module in (ours, theirs):
        trainer(**PRECISIONS[precision]()).fit(module, loader())
    assert store["embedding"].updates >= 4
    assert_close(matrix(store["embedding"]), theirs.model.embedding.weight)
    assert_close(ours.model.head.weight, theirs.model.head.weight)


@pytest.mark.parametrize(
    "options",
    [{"save_last": True}, {"save_last": "link"}, {"save_weights_only": True}, {"io": "async"}],
    ids=str,
)
def test_each_of_lightnings_files_has_its_rows_and_no_others_are_kept(store, folder, options):
    options = dict(options)
    plugins = [AsyncCheckpointIO()] if options.pop("io", None) else []
    store.commit(keep="mine")
    saver = ModelCheckpoint(folder, monitor="score", save_top_k=1 if plugins else 2, **options)
    module, callback = (
        Module(store, (1, 3, 4, 2) if plugins else (3, 1, 4, 2)),
        StoreCheckpoints(store),
    )
    fitter = trainer(saver, callback, plugins=plugins)
    fitter.fit(module, loader())
    files = [file for file in folder.iterdir() if not file.is_symlink()]
    assert len(store.kept) == 1 + len(files)
    assert store.kept[0] == "mine"
    for file in files:
        epochs = torch.load(file, weights_only=True)["epoch"] + 1
        trainer(max_epochs=epochs).fit(expected := Module(), loader())
        callback.rollback(file)
        loaded = Module.load_from_checkpoint(file, store=store)
        assert_close(matrix(store["embedding"]), expected.model.embedding.weight)
        assert_close(loaded.model.head.weight, expected.model.head.weight)
    if not plugins:
        fitter.test(module, loader(), ckpt_path="best", verbose=False)
        assert store["embedding"].updates == 4


def test_a_commit_goes_only_with_the_last_file_that_names_it(store, folder, path, other):
    def fit(epochs, **options):
        fitter = trainer(
            ModelCheckpoint(folder, "auto"), StoreCheckpoints(lambda: store), max_epochs=epochs
        )
        fitter.fit(Module(store), loader(), **options)
        return fitter

    fit(1).save_checkpoint(folder / "by hand.ckpt")
    (folder / "by hand.ckpt").rename(folder / "renamed.ckpt")
    shutil.copy(folder / "auto.ckpt", away := folder.parent / "away.ckpt")
    (folder / "notes.txt").write_text("not a checkpoint")
    fit(3, ckpt_path=folder / "auto.ckpt")
    assert len(store.kept) == 2
    StoreCheckpoints(store).rollback(folder / "renamed.ckpt")
    assert store["embedding"].updates == 2
    for target, file in [(store, away), (other, folder / "auto.ckpt")]:
        with pytest.raises(ValueError, match="are not in the store"):
            StoreCheckpoints(target).rollback(file)
    with pytest.raises(ValueError, match="not a checkpoint that was saved with"):
        StoreCheckpoints(store).rollback(folder / "notes.txt")
    with (
        es.Store(path, read_only=True) as reader,
        pytest.raises(ValueError, match="open it with at="),
    ):
        StoreCheckpoints(reader).rollback(folder / "renamed.ckpt")
    (folder / "renamed.ckpt").unlink()
    fit(4, ckpt_path=folder / "auto.ckpt")
    assert len(store.kept) == 1


def test_a_new_run_goes_on_from_the_rows_of_one_that_finished(store, folder):
    for name in "ab":
        saver = ModelCheckpoint(folder / name)
        trainer(saver, StoreCheckpoints(store), max_epochs=1).fit(Module(store), loader())
    assert store["embedding"].updates == 4


SAVERS = {
    "StoreCheckpoints": lambda store, folder: trainer(ModelCheckpoint(folder)).fit(
        Module(store), loader()
    ),
    "CheckpointFolders, Accelerate": lambda store, folder: save_state(model_over(store), folder),
    "CheckpointFolders, a model": lambda s, folder: dcp.save(
        {"m": model_over(s)}, checkpoint_id=folder
    ),
    "CheckpointFolders, its state": lambda s, folder: save_dict(model_over(s), folder),
}


def save_state(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model)
    accelerator.save_state(folder)


def save_dict(model, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder)


@pytest.mark.parametrize("name", SAVERS)
def test_a_trainer_that_saves_no_rows_is_told_once(store, folder, name):
    with pytest.warns(
        UserWarning, match=f"no rows of table 'embedding'.*{name.split(',')[0]}"
    ) as caught:
        SAVERS[name](store, folder)
    assert sum("no rows" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("job", [trainers.under_accelerate, trainers.under_dcp])
@pytest.mark.parametrize("failing", [1, 3])
def test_a_save_that_fails_is_resumed_from_the_one_before(
    store, folder, tmp_path, monkeypatch, job, failing
):
    expected = bits(job(store, tmp_path / "whole"))
    finish, calls = enn._folders._finish, []

    def fail(target):
        calls.append(target)
        if len(calls) == failing:
            raise OSError("the disk is full")
        finish(target)

    monkeypatch.setattr(enn._folders, "_finish", fail)
    with es.Store(tmp_path / "other", clock=Clock()) as other:
        with pytest.raises(OSError, match="the disk is full"):
            job(other, folder)
        assert bits(job(other, folder)) == expected
        assert len(calls) == trainers.EPOCHS + 1
        assert len(other.kept) == len(list(folder.iterdir())) == len(store.kept)


def test_folders_can_be_chosen_saved_again_and_deleted_by_hand(store, folder, other):
    model, checkpoints = model_over(store), enn.CheckpointFolders(store, folder)
    (folder / "step-1").mkdir(parents=True)
    (folder / "step-1/mine").write_text("a user's file")

    def save(step):
        model(batches(1)[0])
        with checkpoints.saving(step) as target:
            torch.save(model.state_dict(), target / "weights")
        return target

    first, second, again = save(1), save(2), save(2)
    assert len({first, second, again, folder / "step-1"}) == 4
    assert (checkpoints.resume(), checkpoints.step) == (again, 2)
    assert (checkpoints.resume(first), checkpoints.step) == (first, 1)
    model.load_state_dict(torch.load(first / "weights", weights_only=True))
    shutil.rmtree(second)
    with pytest.raises(ValueError, match="nothing was saved"), checkpoints.saving(3):
        pass
    save(3)
    assert len(store.kept) == 3
    assert (folder / "step-1/mine").exists()
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        checkpoints.resume(folder / "step-1")
    with pytest.raises(ValueError, match="belongs to another store"):
        enn.CheckpointFolders(other, folder).resume()
    (first / "emberstore.json").write_text("{}")
    with pytest.raises(es.CorruptionError, match="is damaged"):
        checkpoints.resume()


def test_a_stored_rate_of_zero_is_warned_of_under_accelerate_too(store):
    model = model_over(store)
    store["embedding"].update([], [])
    store["embedding"].optimizer.lr = 0
    optimizer = accelerate.Accelerator(cpu=True).prepare(trainers.optimizer_for(model)[0])
    model(batches(1)[0]).backward()
    with pytest.warns(UserWarning, match="stored with lr=0"):
        optimizer.step()
