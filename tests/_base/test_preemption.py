"""Handlers of the signals that a scheduler sends before it stops a job."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import emberstore as es
from emberstore._base import interrupts
from emberstore._base.threads import Background
from emberstore.cache import kernels
from tests._base.test_interrupts import committed_state
from tests.support import handling, signal_before


@pytest.fixture
def table(store):
    table = store.table("t", 1, optimizer=es.optim.SGD(1))
    table.assign([1], [[0]])
    store.commit()
    return table


def committing_and_exiting(store):
    def handler(*_):
        store.commit()
        sys.exit()

    return handler


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_handler_that_commits_and_exits_saves_the_call(store, table, monkeypatch, name):
    signal_before(monkeypatch, kernels, "step", number := signal.Signals[name])
    with handling(number, committing_and_exiting(store)), pytest.raises(SystemExit):
        table.update([1], [[-1]])
    assert committed_state(store) == (1, 1)


def at_every_place(call, number, stride=1):
    """Make the call again and again, each time with the signal at a later place."""

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(places) == place:
            sys.setprofile(None)
            signal.raise_signal(number)

    for place in itertools.count(0, stride):
        places = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(profile)
                call()
            finally:
                sys.setprofile(None)
        if next(places) <= place:
            return
        yield


CALLS = {
    "lookup": (1, lambda table: table.lookup([1])),
    "update": (1, lambda table: table.update([1], [[0]])),
    "pool": (3, lambda table: table.pool([1], [0, 1], mode="sum")),
    "several": (3, lambda table: table.store.lookup({"t": [1]})),
    "describe": (1, lambda table: (len(table), table.store.step, table.prefetch([1]))),
    "evict": (3, lambda table: table.evict()),
    "commit": (199, lambda table: table.store.commit()),
}


@pytest.mark.parametrize("kind", CALLS)
def test_wherever_it_comes_its_handler_runs_once_and_has_the_store(store, table, kind):
    (stride, call), seen = CALLS[kind], []
    call(table)
    with handling(signal.SIGTERM, lambda *_: seen.append(store.changed_since_commit)):
        signals = sum(1 for _ in at_every_place(lambda: call(table), signal.SIGTERM, stride))
    assert len(seen) == signals > 5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
@pytest.mark.parametrize("then", ["a signal", "a call"])
def test_at_no_place_does_ctrl_c_leave_it_put_off(table, monkeypatch, then):
    seen = []
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGTERM, lambda *_: seen.append(None)),
    ):
        for _ in at_every_place(lambda: table.lookup([1]), signal.SIGINT):
            if then == "a call":
                signal_before(monkeypatch, kernels, "step", signal.SIGTERM)
                table.update([1], [[0]])
            else:
                signal.raise_signal(signal.SIGTERM)
            assert seen.pop() is None


def test_it_waits_for_a_snapshot(store, table, tmp_path):
    table.update([1], [[-1]])
    with handling(signal.SIGTERM, committing_and_exiting(store)), pytest.raises(SystemExit):
        store.snapshot(tmp_path / "s", progress=lambda *_: signal.raise_signal(signal.SIGTERM))
    assert committed_state(store) == (1, 1)
    store.restore(tmp_path / "s")


@pytest.mark.parametrize(
    ("patience", "expected"), [(np.inf, ["end", "signal"]), (0, ["signal", "end"])]
)
def test_one_that_is_repeated_later_gets_through(monkeypatch, patience, expected):
    monkeypatch.setattr(interrupts, "PATIENCE_SECS", patience)
    seen = []
    with handling(signal.SIGTERM, lambda *_: seen.append("signal")), interrupts.whole_call():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        seen.append("end")
    assert seen == expected


def test_each_handler_runs_though_the_call_and_another_raise(table, monkeypatch):
    seen = []
    signal_before(monkeypatch, kernels, "step", signal.SIGTERM, signal.SIGUSR1)
    with (
        handling(signal.SIGTERM, lambda *_: sys.exit()),
        handling(signal.SIGUSR1, lambda number, _: seen.append(number)),
        pytest.raises(SystemExit),
    ):
        table.update([1], [[np.nan]])
    assert seen == [signal.SIGUSR1]


def test_a_signal_without_a_handler_is_left_alone():
    with handling(signal.SIGHUP, signal.SIG_IGN), handling(signal.SIGTERM, print):
        before = signal.getsignal(signal.SIGUSR2)
        with interrupts.whole_call():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            assert signal.getsignal(signal.SIGUSR2) == before


def test_a_call_on_another_thread_does_not_hold_it_up():
    entered, done, seen = threading.Event(), threading.Event(), []

    def call():
        with interrupts.whole_call():
            entered.set()
            done.wait()

    with handling(signal.SIGTERM, lambda *_: seen.append(done.is_set())):
        other = Background(call)
        assert entered.wait(60)
        signal.raise_signal(signal.SIGTERM)
        done.set()
        other.result()
    assert seen == [False]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_in_a_call_has_the_handler_and_not_the_signal():
    seen = []
    with handling(signal.SIGTERM, handler := lambda *_: seen.append(None)):
        with interrupts.whole_call():
            signal.raise_signal(signal.SIGTERM)
            if not (child := os.fork()):
                os._exit(bool(seen) or signal.getsignal(signal.SIGTERM) is not handler)
        assert (os.waitpid(child, 0)[1], seen) == (0, [None])
