import dataclasses

import numpy as np
import pytest
import torch

import emberstore as es
from tests.support import column, contents

ROWS, DIM = 12, 11
LIKE_TORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.05}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "eps": 1e-3, "lr_decay": 0.1, "weight_decay": 0.05}),
    ("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.5}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
]
EVERY = [
    getattr(es.optim, name)(lr=0.1)
    for name in es.optim.__all__
    if name not in ("Custom", "Optimizer")
]


def started(store, optimizer, dtype="float64"):
    start = np.random.default_rng(0).standard_normal((ROWS, DIM)).astype(dtype)
    table = store.table("t", DIM, capacity=5, dtype=dtype, optimizer=optimizer)
    table.assign(np.arange(ROWS), start)
    return table, start


def steps(dtype="float64"):
    """Batches with repeated ids and absent rows, and each one's gradient summed by row."""
    rng = np.random.default_rng(1)
    for _ in range(25):
        ids, grads = rng.integers(0, ROWS, 16), rng.standard_normal((16, DIM)).astype(dtype)
        summed = np.zeros((ROWS, DIM), dtype)
        np.add.at(summed, ids, grads)
        yield ids, grads, summed


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("name", "arguments"), LIKE_TORCH)
def test_matches_pytorch_on_the_rows_in_each_batch(store, name, arguments, dtype, tolerance):
    table, start = started(store, getattr(es.optim, name)(**arguments), dtype)
    rows = [torch.tensor(row, requires_grad=True) for row in start]
    reference = getattr(torch.optim, name)(rows, **arguments)
    for done, (ids, grads, summed) in enumerate(steps(dtype)):
        table.update(ids, grads)
        for i, row in enumerate(rows):
            row.grad = torch.from_numpy(summed[i]) if i in ids else None
            if name.startswith("Adam") and not reference.state[row]:
                zeros = {key: torch.zeros_like(row) for key in ("exp_avg", "exp_avg_sq")}
                reference.state[row].update(zeros)
            if name != "SGD":  # PyTorch counts steps for each tensor, and we for each table
                reference.state[row]["step"] = torch.tensor(float(done))
        reference.step()
    for i, ours in contents(table).items():
        expected = {"vector": rows[i].detach(), **reference.state[rows[i]]}
        assert ours.keys() - {"count", "last_seen"} == expected.keys() - {"step"}
        for key in ours.keys() & expected.keys():
            np.testing.assert_allclose(ours[key], expected[key], rtol=tolerance, atol=tolerance)


def test_rowwise_adagrad_adds_the_mean_square_to_one_accumulator(store):
    table, weights = started(store, es.optim.RowwiseAdagrad(0.1, 1e-3, weight_decay=0.01))
    sums = np.zeros((ROWS, 1))
    for ids, grads, summed in steps():
        table.update(ids, grads)
        rows = np.unique(ids)
        g = summed[rows] + 0.01 * weights[rows]
        sums[rows] += (g**2).mean(axis=1, keepdims=True)
        weights[rows] -= 0.1 * g / (np.sqrt(sums[rows]) + 1e-3)
    np.testing.assert_allclose(table.lookup(np.arange(ROWS)), weights, rtol=1e-12)
    np.testing.assert_allclose(column(table, "sum", range(ROWS)), sums, rtol=1e-12)


def test_rowwise_adam_has_one_second_moment_for_a_row(store):
    table, weights = started(store, es.optim.RowwiseAdam(0.1, (0.8, 0.9), 1e-3, weight_decay=0.01))
    first, second = np.zeros((ROWS, DIM)), np.zeros((ROWS, 1))
    for step, (ids, grads, summed) in enumerate(steps(), 1):
        table.update(ids, grads)
        rows = np.unique(ids)
        g = summed[rows] + 0.01 * weights[rows]
        first[rows] = 0.8 * first[rows] + 0.2 * g
        second[rows] = 0.9 * second[rows] + 0.1 * (g**2).mean(axis=1, keepdims=True)
        size = np.sqrt(second[rows] / (1 - 0.9**step)) + 1e-3
        weights[rows] -= 0.1 * first[rows] / (1 - 0.8**step) / size
    np.testing.assert_allclose(table.lookup(np.arange(ROWS)), weights, rtol=1e-10)
    np.testing.assert_allclose(column(table, "exp_avg_sq", range(ROWS)), second, rtol=1e-10)


def test_momentum_can_be_scheduled_but_not_turned_off_in_place(store):
    table = store.table("t", 1, optimizer=es.optim.SGD(1, momentum=0.5))
    table.assign([1], [[0]])
    table.update([1], [[1]])
    table.optimizer.momentum = 0.25
    table.update([1], [[1]])
    assert table.lookup(1).item() == -2.25
    with pytest.raises(AttributeError, match="give the table a new SGD"):
        table.optimizer.momentum = 0


def test_ftrl_rests_while_a_schedule_holds_its_rate_at_zero(store):
    table, _ = started(store, es.optim.Ftrl(0.0))
    before = table.rows(range(ROWS)).drop_columns("last_seen")
    table.update(*next(steps())[:2])
    assert table.rows(range(ROWS)).drop_columns("last_seen") == before


def test_ftrl_minimizes_the_papers_objective(store):
    """Each step is the argmin of the regularized losses so far, found here by search."""
    table = store.table("t", 1, dtype="float64", optimizer=es.optim.Ftrl(0.5, 1.0, 1.5, 0.2))
    table.assign([1], [[0.0]])
    candidates = np.linspace(-2, 2, 40_001)
    objective = 1.5 * abs(candidates) + 0.5 * (0.2 + 1.0 / 0.5) * candidates**2
    squares, path = 0.0, [0.0]
    for g in [1.0, 2.0, 0.5, -3.0, -2.5, -1.0, 0.25]:
        sigma = (np.sqrt(squares + g * g) - np.sqrt(squares)) / 0.5
        squares += g * g
        objective += g * candidates + 0.5 * sigma * (candidates - path[-1]) ** 2
        table.update([1], [[g]])
        path.append(table.lookup(1).item())
        assert path[-1] == pytest.approx(candidates[objective.argmin()], abs=1e-4)
    assert min(path) < 0 == path[1] < max(path)


def test_adamw_decays_a_repeated_id_once_and_absent_ids_not_at_all(store):
    table = store.table("t", 1, optimizer=es.optim.AdamW(lr=0.1, weight_decay=0.1))
    table.assign([1, 2], [[1], [1]])
    table.update([1, 1, 1], np.zeros((3, 1)))
    assert table.lookup([1, 2]).tolist() == [[np.float32(0.99)], [1.0]]


def test_gradients_are_summed_in_input_order(store):
    table = store.table("t", 1, initializer=es.init.Constant(0), optimizer=es.optim.SGD(1))
    table.lookup([1, 2])
    table.update([1, 2, 1, 2, 1, 2], [[1e8], [1e8], [1], [-1e8], [-1e8], [1]])
    assert table.lookup([1, 2]).tolist() == [[0], [-1]]


@pytest.mark.parametrize("optimizer", EVERY, ids=lambda rule: type(rule).__name__)
def test_capacity_threads_and_reopening_change_no_bit(tmp_path, clock, optimizer):
    def train(name, capacity, threads, reopen):
        store, rng = (
            es.Store(tmp_path / name, clock=clock, threads=threads),
            np.random.default_rng(2),
        )
        store.table("t", 40, capacity=capacity, optimizer=optimizer)
        for _ in range(3):
            ids = rng.integers(0, 12_000, 12_000)  # enough to be split over threads
            store["t"].update(ids, store["t"].lookup(ids) + rng.standard_normal((len(ids), 40)))
            if reopen:
                store.close()
                store = es.Store(tmp_path / name, clock=clock, threads=threads)
        with store:
            return store["t"].rows(np.arange(12_000))

    assert train("small", 100, 4, reopen=True).equals(train("whole", None, 1, reopen=False))


@pytest.mark.parametrize("position", [0, 20_000, 39_999])
def test_an_overflowing_step_changes_no_row_on_any_thread(path, position):
    with es.Store(path, threads=3) as store:
        table = store.table("t", 16, capacity=30_000, optimizer=es.optim.Adagrad(0.1))
        ids, grads = np.arange(40_000), np.ones((40_000, 16), np.float32)
        table.lookup(ids)
        before = table.rows(ids)
        grads[position, 5] = 1e30
        with pytest.raises(ValueError, match=f"id {position} overflows float32"):
            table.update(ids, grads)
        assert table.rows(ids).equals(before)
        assert table.updates == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_refused_step_restores_rows_of_every_length(store, dtype):
    ids = np.arange(5)
    for dim in range(1, 19):  # the saved copies are whole lines, which most rows are not
        table = store.table(f"t{dim}", dim, dtype=dtype, optimizer=es.optim.SGD(1))
        table.lookup(ids)
        before, grads = table.rows(ids), np.ones((5, dim))
        grads[-1, -1] = np.inf
        with pytest.raises(ValueError, match="finite"):
            table.update(ids, grads)
        assert table.rows(ids).equals(before)


def test_the_learning_rate_can_be_set_and_is_committed(path):
    shared = es.optim.SGD(lr=1)
    with es.Store(path) as store:
        a, b = (store.table(n, 1, initializer=es.init.Constant(), optimizer=shared) for n in "ab")
        shared.lr = 100  # each table took a copy
        a.optimizer.lr = 0.25
        for table in (a, b):
            table.update([1], table.lookup([1]) + 1)
        assert (a.lookup(1).item(), b.lookup(1).item()) == (-0.25, -1)
    with es.Store(path) as store:
        assert store["a"].optimizer == es.optim.SGD(lr=0.25)


def test_a_table_without_state_gains_an_optimizer(store):
    table = store.table("t", 2, capacity=2, admission=es.admit.MinCount(2))
    table.assign(range(5), np.ones((5, 2)))
    table.lookup([3, 77])
    with pytest.raises(ValueError, match="has no optimizer"):
        table.update([1], [[1, 1]])
    table.optimizer = es.optim.Adagrad(lr=1, initial_accumulator_value=7)
    table.update([1], [[3, 0]])
    assert table.lookup([0, 1], train=False).tolist() == [[1, 1], [0.25, 1]]
    assert column(table, "sum", [0, 1]) == [[7, 7], [16, 7]]
    table.lookup([77])
    assert column(table, "count", [3, 77]) == [1, 2]


def test_state_is_discarded_only_when_asked(store):
    table = store.table("t", 2, optimizer=es.optim.Adam(0.1))
    table.update([1], table.lookup([1]) + 1)
    before = contents(table)
    for other in (es.optim.Adagrad(0.1), es.optim.SGD(0.1)):
        with pytest.raises(ValueError, match="reset_optimizer=True"):
            store.table("t", optimizer=other)
    assert store.table("t", optimizer=None).optimizer is None
    store.table("t", optimizer=es.optim.AdamW(0.2))  # the same state, so it carries on
    assert contents(table) == before
    store.table("t", optimizer=es.optim.RowwiseAdagrad(0.1), reset_optimizer=True)
    assert contents(table)[1] == {
        "vector": before[1]["vector"],
        "count": 1,
        "last_seen": 1000,
        "sum": [0],
    }


@pytest.mark.parametrize("optimizer", EVERY, ids=lambda rule: type(rule).__name__)
def test_settings_are_checked_whenever_they_are_set(optimizer):
    for field in dataclasses.fields(optimizer):
        for bad in (-1, float("nan"), "0.1", None):
            with pytest.raises((TypeError, ValueError), match=f"'s {field.name} must be"):
                setattr(optimizer, field.name, bad)
    with pytest.raises(AttributeError, match="learning_rate"):
        optimizer.learning_rate = 0.1
    assert optimizer.lr == 0.1


def test_helper_threads_flush_denormals_only_if_the_caller_does(path):
    ids, grads = np.arange(50_000), np.full((50_000, 64), 1e-20, np.float32)
    with es.Store(path, threads=4) as store:
        table = store.table("t", 64, optimizer=es.optim.Adam())
        table.lookup(ids)
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        try:
            table.update(ids, grads)
        finally:
            torch.set_flush_denormal(False)
        assert not table.rows(ids)["exp_avg_sq"].combine_chunks().flatten().to_numpy().any()
        table.update(ids, grads)
        assert table.rows(ids)["exp_avg_sq"].combine_chunks().flatten().to_numpy().all()
