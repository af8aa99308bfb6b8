"""TableOptimizer among PyTorch's own tools, against the same loop over `torch.nn.Embedding`."""

import signal
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from emberstore.cache import kernels
from emberstore.nn import NotSteppedWarning
from tests.nn.support import ROWS, START, Model, Twins, batches, dense, filled, matrix
from tests.support import handling, signal_before

EVERY_ID = torch.arange(ROWS + 2).remainder(ROWS).view(-1, 3)


@pytest.fixture
def twins(store):
    return Twins(filled(store))


def test_there_is_a_group_for_each_table(store):
    a, b = filled(store, "a"), filled(store, "b", optimizer=es.optim.Adam(0.5))
    bare = enn.Embedding(store.table("bare", 2), freeze=True)
    model = torch.nn.ModuleList([enn.Embedding(a), enn.EmbeddingBag(a), enn.Embedding(b), bare])
    optimizer = enn.TableOptimizer(model)
    assert isinstance(optimizer, torch.optim.Optimizer)
    found = [(group["name"], group["lr"]) for group in optimizer.param_groups]
    assert found == [("a", 0.1), ("b", 0.5), ("bare", 0.0)]
    optimizer.param_groups[1]["lr"] = torch.tensor(0.25)
    optimizer.step()
    assert (a.optimizer.lr, b.optimizer.lr) == (0.1, 0.25)


def test_misuse_is_named(twins, store):
    with pytest.raises(TypeError, match="not its parameters"):
        enn.TableOptimizer(twins.ours.parameters())
    with pytest.raises(ValueError, match="max_micro_batches"):
        enn.TableOptimizer(twins.ours, max_micro_batches=0)
    with pytest.raises(TypeError, match="only its model's tables"):
        twins.tables.add_param_group({"params": twins.ours.head.parameters()})
    other = enn.TableOptimizer(enn.Embedding(filled(store, "other")))
    with pytest.raises(ValueError, match=r"\['other'\], but the model has \['t'\]"):
        twins.tables.load_state_dict(other.state_dict())
    twins.ours(EVERY_ID).backward()
    twins.tables.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be"):
        twins.tables.step()
    twins.tables.param_groups[0]["lr"] = 0.1
    twins.tables.step()
    assert twins.table.updates == 1


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
    "one cycle, with betas": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_drive_the_tables_rule(store, name):
    table = filled(store, optimizer=es.optim.Adam(0.1))
    ours, theirs = Model(enn.Embedding(table)), Model(dense())
    optimizers = enn.TableOptimizer(ours), torch.optim.Adam(theirs.embedding.parameters(), 0.1)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        scheduler = SCHEDULERS[name](optimizer)
        for _ in range(8):
            optimizer.zero_grad()
            model(EVERY_ID).backward()  # dense Adam moves every row, so every row is read
            optimizer.step()
            scheduler.step()
    assert_close(matrix(table), theirs.embedding.weight)


def test_the_rate_can_be_set_on_the_table_and_is_committed(twins, store):
    twins.table.optimizer.lr = 0.5
    twins.tables.step()
    assert twins.tables.param_groups[0]["lr"] == twins.table.optimizer.lr == 0.5
    saved = twins.tables.state_dict()
    twins.tables.param_groups[0]["lr"] = 0.25
    twins.tables.step()
    store.commit()
    twins.table.optimizer.lr = 1.0
    store.rollback()
    resumed = enn.TableOptimizer(twins.ours)
    assert resumed.param_groups[0]["lr"] == 0.25
    resumed.load_state_dict(saved)
    resumed.step()
    assert twins.table.optimizer.lr == 0.5


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_step_hooks_are_called(twins, when, everywhere):
    register, seen = getattr(twins.tables, f"register_step_{when}_hook"), []
    if everywhere:
        register = getattr(
            sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{when}_hook"
        )
    twins.ours(EVERY_ID).backward()
    with register(lambda *_: seen.append(twins.table.updates)):
        twins.tables.step()
    assert seen == [0 if when == "pre" else 1]


def test_a_profile_shows_the_step(twins):
    with torch.autograd.profiler.profile() as profile:
        twins.tables.step()
    assert "Optimizer.step#TableOptimizer.step" in [event.name for event in profile.function_events]


def test_a_closure_runs_before_the_step(twins):
    def closure():
        loss = twins.ours(EVERY_ID)
        loss.backward()
        return loss

    with torch.no_grad():
        assert twins.tables.step(closure) == twins.theirs(EVERY_ID)
    assert twins.table.updates == 1


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaled_loss_trains_as_unscaled_and_an_overflow_changes_no_row(twins, unscale_first):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def step(batch, factor=1.0):
        twins.ours.zero_grad()
        for half in batch.chunk(2):
            scaler.scale(twins.ours(half) * factor / 2).backward()
        for optimizer in (twins.head, twins.tables):
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()

    for number, batch in enumerate(batches(6)):
        step(batch)
        if number == 2:
            before = matrix(twins.table)
            step(batch, torch.inf)
            assert torch.equal(matrix(twins.table), before)
    twins.train_theirs(batches(6))
    twins.assert_alike()
    assert (twins.table.updates, scaler.get_scale()) == (6, 512)


def test_an_overflow_in_a_table_alone_lowers_the_scale_and_is_no_forgotten_step(store):
    layer, scaler = enn.Embedding(filled(store)), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = enn.TableOptimizer(layer, max_micro_batches=2)
    for _ in range(5):
        scaler.scale(layer(EVERY_ID).sum() * 1e38).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (layer.table.updates, scaler.get_scale()) == (0, 2.0**15)


def test_a_scaler_copes_with_a_batch_of_padding_only(store):
    layer, scaler = enn.Embedding(filled(store, padding_id=-1)), torch.amp.GradScaler("cpu")
    optimizer = enn.TableOptimizer(layer)
    scaler.scale(layer(torch.tensor([-1, -1])).sum()).backward()
    scaler.unscale_(optimizer)
    assert optimizer.clip_grad_norm_(1.0, norm_type=torch.inf) == 0
    scaler.step(optimizer)
    assert_close(matrix(layer.table), torch.tensor(START))


@pytest.mark.parametrize("norm_type", [1.0, 2.0, torch.inf])
@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_by_norm_covers_tables_and_dense_weights_together(twins, norm_type, scaled):
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for batch in batches(4):
        twins.ours.zero_grad()
        scaler.scale(twins.ours(batch)).backward()
        scaler.unscale_(twins.head)
        scaler.unscale_(twins.tables)
        norm = twins.tables.clip_grad_norm_(0.3, twins.ours.parameters(), norm_type)
        scaler.step(twins.head)
        scaler.step(twins.tables)
        scaler.update()
        twins.all.zero_grad()
        twins.theirs(batch).backward()
        expected = torch.nn.utils.clip_grad_norm_(twins.theirs.parameters(), 0.3, norm_type)
        twins.all.step()
        assert_close(norm, expected)
        assert norm > 0.3
    twins.assert_alike()


def test_clipping_by_value_clamps_each_ids_sum(twins):
    twins.tables.clip_grad_value_(0.01)
    batch = batches(1)[0] % 5
    twins.ours(batch).backward()
    twins.tables.clip_grad_value_(0.01, twins.ours.parameters())
    twins.head.step()
    twins.tables.step()
    twins.theirs(batch).backward()
    torch.nn.utils.clip_grad_value_(twins.theirs.parameters(), 0.01)
    twins.all.step()
    twins.assert_alike()


def test_the_norm_of_bags_is_that_of_the_dense_gradient(store):
    ours = enn.EmbeddingBag(filled(store, padding_id=-1))
    theirs, batch = dense(torch.nn.EmbeddingBag, padding_idx=0), batches(1)[0] % 4
    optimizer = enn.TableOptimizer(ours)
    ours(batch.where(batch > 0, -1)).tanh().sum().backward()
    theirs(batch).tanh().sum().backward()
    assert_close(optimizer.clip_grad_norm_(1e9), theirs.weight.grad.norm())


def test_a_groups_gradient_can_be_read_replaced_and_added_to(twins):
    layer, (rows,) = twins.ours.embedding, twins.tables.param_groups[0]["params"]
    assert rows.grad is None
    layer(torch.tensor([9])).sum().backward()
    rows.grad = None
    layer(torch.tensor([5, 2, 5])).sum().backward()
    assert rows.grad.tolist() == [[1] * 4, [2] * 4]
    with pytest.raises(ValueError, match="present shape"):
        rows.grad = torch.ones(3, 4)
    rows.grad = rows.grad * 10
    rows.grad.add_(1)
    layer(torch.tensor([2])).sum().backward()
    twins.tables.step()
    moved = (torch.tensor(START) - matrix(twins.table))[:, 0]
    assert_close(moved, torch.zeros(ROWS).put(torch.tensor([2, 5]), torch.tensor([1.2, 2.1])))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["ours", "head", "tables"])
def test_zero_grad_on_the_model_or_any_optimizer_discards(twins, through, set_to_none):
    for batch in batches(3):
        twins.ours(batch.flip(0, 1)).backward()
        getattr(twins, through).zero_grad(set_to_none)
        twins.ours.head.zero_grad()
        twins.head.step()
        twins.tables.step()
        twins.ours(batch).mul(7).backward()
        loss = twins.ours(batch)
        getattr(twins, through).zero_grad(set_to_none)
        twins.ours.head.zero_grad()
        loss.backward()
        twins.head.step()
        twins.tables.step()
    twins.train_theirs(batches(3))
    twins.assert_alike()
    assert twins.table.updates == 3


def test_a_rebuilt_model_does_not_inherit_the_old_ones_gradients(twins):
    twins.ours(EVERY_ID).mul(torch.nan).backward()
    again = Twins(twins.table)
    again.ours(EVERY_ID).backward()
    again.head.step()
    enn.TableOptimizer(again.ours).step()  # a model's own outlast a new optimizer
    again.train_theirs([EVERY_ID])
    again.assert_alike()


DENSE = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "foreach": lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True),
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("name", DENSE)
def test_a_dense_optimizer_that_steps_and_clears_first_takes_nothing_away(twins, name, set_to_none):
    head = DENSE[name](twins.ours.parameters())
    for batch in batches(3):
        twins.ours(batch).backward()
        torch.nn.utils.clip_grad_norm_(twins.ours.parameters(), 1e-30)
        for optimizer in (head, twins.tables):
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert twins.table.updates == 3


def test_dense_steps_inside_the_backward_pass_take_nothing_away(twins):
    def step(parameter):
        optimizer = torch.optim.SGD([parameter], 0.1)
        optimizer.step()
        optimizer.zero_grad()

    for parameter in twins.ours.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for batch in batches(3):
        twins.ours(batch).backward()
        twins.tables.step()
    twins.train_theirs(batches(3))
    twins.assert_alike()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_steps_work_too(twins):
    steps = [torch.compile(each.step, backend="aot_eager") for each in (twins.head, twins.tables)]
    for batch in batches(3):
        twins.ours(batch).backward()
        for step, optimizer in zip(steps, (twins.head, twins.tables), strict=True):
            step()
            optimizer.zero_grad()
    twins.train_theirs(batches(3))
    twins.assert_alike()


@pytest.mark.parametrize("optimizer", [False, True])
def test_a_loop_with_only_a_dense_step_is_told(store, optimizer):
    model = Model(enn.Embedding(filled(store)))
    head = torch.optim.SGD(model.parameters(), 0.01)
    if optimizer:
        enn.TableOptimizer(model)

    def train():
        for batch in batches(40):
            head.zero_grad()
            model(batch).backward()
            head.step()

    with pytest.warns(NotSteppedWarning) as caught:
        train()
    assert len(caught) == 1


def test_a_loop_on_autograd_grad_is_told(twins):
    tables = enn.TableOptimizer(twins.ours, max_micro_batches=1)
    torch.autograd.grad(twins.ours(EVERY_ID), list(twins.ours.parameters()))
    with pytest.warns(NotSteppedWarning, match="had no gradient"):
        tables.step()


def test_a_step_that_always_follows_zero_grad_is_told(twins):
    def train():
        for batch in batches(40):
            twins.ours(batch).backward()
            twins.ours.zero_grad()
            twins.tables.step()

    with pytest.warns(NotSteppedWarning, match="before any zero_grad"):
        train()


@pytest.mark.parametrize(("passes", "size"), [(1100, 1), (24, 20_000)])
def test_a_long_run_of_micro_batches_is_summed_as_it_comes(store, passes, size):
    rule, zeros = es.optim.SGD(1.0), es.init.Constant(0)
    layer = enn.Embedding(store.table("t", 64, optimizer=rule, initializer=zeros))
    optimizer, ids = enn.TableOptimizer(layer), torch.arange(size) % 10
    alive = []
    with warnings.catch_warnings(action="ignore", category=NotSteppedWarning):
        for _ in range(passes):
            grads = np.ones((size, 64), np.float32)
            layer(ids).backward(torch.from_numpy(grads))
            alive.append(weakref.ref(grads))
    assert alive[0]() is None
    assert alive[-1]() is not None
    optimizer.step()
    assert (layer.table.lookup([0]) == -passes * (ids == 0).sum().item()).all()


def test_a_handler_of_sigterm_waits_for_the_step_of_every_store(store, monkeypatch):
    with es.Store() as other:
        tables, seen = [filled(store), filled(other)], []
        model = torch.nn.ModuleList(map(enn.Embedding, tables))
        optimizer = enn.TableOptimizer(model)
        sum(layer(EVERY_ID).sum() for layer in model).backward()
        signal_before(monkeypatch, kernels, "step", signal.SIGTERM)
        with handling(signal.SIGTERM, lambda *_: seen.extend(table.updates for table in tables)):
            optimizer.step()
    assert seen == [1, 1]
