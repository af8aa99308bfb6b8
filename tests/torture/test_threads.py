import itertools
import threading

import pytest

from emberstore.store import commits
from emberstore.tiers.table import TieredTable
from torture import threads
from torture.straining.caller import Caller
from torture.trials import Broken


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    monkeypatch.setattr(threads, "CALLS", 25)


def test_threads_that_mix_every_call(tmp_path):
    assert threads.run(tmp_path, 3, seed=1).total() == 3 * threads.THREADS * threads.CALLS


def test_a_lost_update_is_noticed(tmp_path, monkeypatch):
    update, calls = TieredTable.update, itertools.count()
    monkeypatch.setattr(TieredTable, "update", lambda *given: next(calls) % 2 or update(*given))
    with pytest.raises(Broken):
        threads.run(tmp_path, 1, seed=1)


def test_a_close_that_does_not_commit_is_noticed(tmp_path, monkeypatch):
    # If a thread happened to commit last, the close would have nothing left to lose.
    monkeypatch.setattr(Caller, "commit", lambda _: None)
    monkeypatch.setattr(Caller, "keep_and_release", lambda _: None)
    close = commits.close
    monkeypatch.setattr(commits, "close", lambda *call, committing: close(*call, committing=False))
    with pytest.raises(Broken, match=r"has not had|differs from the model"):
        threads.run(tmp_path, 1, seed=1)


def test_a_deadlock_is_reported_with_its_stacks(monkeypatch, capsys):
    freed = threading.Event()
    monkeypatch.setattr(threads, "PATIENCE_SECS", 0)
    try:
        with pytest.raises(Broken, match="stuck"):
            threads.side_by_side([freed.wait])
    finally:
        freed.set()
    assert "in wait" in capsys.readouterr().err
