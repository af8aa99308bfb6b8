import numpy as np
import pytest

import emberstore as es
from emberstore import tools


@pytest.fixture
def table(store):
    table = store.table("t", 2, capacity=4, optimizer=es.optim.Adam(), max_cold_secs=10)
    train(table)
    return table


def train(table):
    table.update(np.arange(10), table.lookup(np.arange(10)))


def halve(vector):
    vector[0] /= 2


CHANGES = {
    "lookup": lambda store, table: table.lookup([50]),
    "update": lambda store, table: table.update([1], [[1.0, 1.0]]),
    "assign": lambda store, table: table.assign([1], [[1.0, 1.0]]),
    "delete": lambda store, table: table.delete([1]),
    "evict": lambda store, table: table.evict(),
    "transform": lambda store, table: table.transform(halve),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_a_new_token_and_a_rollback_the_old(store, table, clock, change):
    store.commit()
    first = table.state_token
    clock.now += 100
    CHANGES[change](store, table)
    table.touch([2])
    second = table.state_token
    store.rollback()
    assert table.state_token == first != second
    CHANGES[change](store, table)
    assert table.state_token not in (first, second)


def test_what_changes_no_vector_or_count_keeps_the_token(store, table):
    token = table.state_token
    table.lookup([1, 50], train=False)
    table.touch([1])
    table.prefetch([2])
    table.optimizer.lr = 0.5
    store.table("t", capacity=2, reset_optimizer=True)
    store.commit()
    assert table.state_token == token


def test_a_close_keeps_a_token_that_is_first_asked_for_after_the_commit(store, table, path):
    store.commit()
    token = table.state_token
    store.close()
    with es.Store(path) as again:
        assert again["t"].state_token == token


def test_snapshots_deltas_and_merges_keep_the_token(store, table, tmp_path):
    store.snapshot(tmp_path / "full")
    tokens = {"full": table.state_token}
    train(table)
    store.snapshot(tmp_path / "delta", base=tmp_path / "full")
    tools.merge(tmp_path / "delta", tmp_path / "merged")
    tokens["delta"] = tokens["merged"] = table.state_token
    for name, token in tokens.items():
        with es.Store() as other:
            other.restore(tmp_path / name)
            assert other["t"].state_token == token


def test_an_import_gives_a_new_token(store, table, path, tmp_path):
    tokens = {table.state_token}
    store.close()
    (tmp_path / "in.txt").write_text("1 2\n3 0.5 0.5\n")
    for how in ("merge", "replace"):
        tools.import_table(tmp_path / "in.txt", path, table="t", **{how: True})
        with es.Store(path) as again:
            tokens.add(again["t"].state_token)
    assert len(tokens) == 3
