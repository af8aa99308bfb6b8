"""A real SIGINT, at the moments when it would do most harm."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import traceback
from functools import partial

import numpy as np
import pytest

import emberstore as es
from emberstore._base import interrupts
from emberstore._base.files import remove_tree
from emberstore._base.threads import Background
from emberstore.cache import kernels
from emberstore.store.locks import is_held
from emberstore.store.session import Session
from emberstore.tiers.runtime import Change
from emberstore.tiers.store_folder import StoreFolder
from emberstore.tools import importing
from tests.support import run_python


@pytest.fixture(autouse=True)
def default_handler():
    former = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    yield
    assert signal.signal(signal.SIGINT, former) is signal.default_int_handler


@pytest.fixture
def table(store):
    table = store.table("t", 1, optimizer=es.optim.SGD(1))
    table.assign([1], [[0]])
    store.commit()
    return table


def press_before(monkeypatch, owner, name, times=1):
    function = getattr(owner, name)

    def pressed(*arguments):
        monkeypatch.setattr(owner, name, function)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return function(*arguments)

    monkeypatch.setattr(owner, name, pressed)


def committed_state(store):
    with es.Store(store.path, read_only=True) as reader:
        return reader["t"].lookup(1).item(), reader["t"].updates


@pytest.mark.parametrize("times", [1, 3])
def test_it_waits_for_a_change_to_end(store, table, monkeypatch, times):
    monkeypatch.setattr(interrupts, "PATIENCE_SECS", np.inf)
    press_before(monkeypatch, kernels, "step", times)
    with pytest.raises(KeyboardInterrupt):
        table.update([1], [[-1]])
    store.commit()
    assert committed_state(store) == (1, 1)


def test_one_who_insists_gets_through_and_loses_the_change(store, table, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE_SECS", 0)
    press_before(monkeypatch, kernels, "step", times=2)
    with pytest.raises(KeyboardInterrupt):
        table.update([1], [[-1]])
    with pytest.raises(es.StorageError, match="cut short"):
        store.commit()
    store.rollback()
    assert committed_state(store) == (0, 0)


@pytest.mark.parametrize("call", ["commit", "close"])
def test_it_waits_for_a_commit_to_end(store, table, monkeypatch, call):
    table.update([1], [[-1]])
    press_before(monkeypatch, StoreFolder, "prepare")
    with pytest.raises(KeyboardInterrupt):
        getattr(store, call)()
    assert committed_state(store) == (1, 1)


def test_an_open_that_is_interrupted_lets_go_at_once(path, monkeypatch):
    press_before(monkeypatch, StoreFolder, "check_out")
    with pytest.raises(KeyboardInterrupt) as interrupted:
        es.Store(path)
    es.Store(path).close()
    assert interrupted.traceback  # which kept the first one's frames alive


def test_the_user_s_handler_is_called_once_after_the_change(table, monkeypatch):
    seen, state = [], table.store._session.engine().tables["t"].state
    signal.signal(signal.SIGINT, handler := lambda _, frame: seen.append(frame and state.updates))
    press_before(monkeypatch, kernels, "step")
    table.update([1], [[-1]])
    assert (seen, signal.signal(signal.SIGINT, signal.default_int_handler)) == ([1], handler)


def test_a_signal_that_is_ignored_stays_so(table, monkeypatch):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    press_before(monkeypatch, kernels, "step")
    table.update([1], [[-1]])
    assert signal.signal(signal.SIGINT, signal.default_int_handler) == signal.SIG_IGN


def test_a_change_on_another_thread_does_not_hold_it_up():
    entered, done = threading.Event(), threading.Event()

    def change():
        with interrupts.deferred:
            entered.set()
            done.wait()

    other = Background(change)
    entered.wait()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        done.set()
        other.result()


@pytest.mark.parametrize("save", [es.Store.commit, lambda s: s.snapshot(s.path.with_name("s"))])
def test_a_change_that_could_not_record_its_failure_is_not_saved(store, table, monkeypatch, save):
    def terminate(*_):
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(kernels, "step", terminate)
        patch.setattr(Change, "__exit__", lambda *_: terminate(interrupts.deferred.__exit__()))
        with pytest.raises(SystemExit):
            table.update([1], [[-1]])
    with pytest.raises(es.StorageError, match="cut short"):
        save(store)


def press_at_each_new_place():
    """A profiler that presses once, at the first place where Python looks and none has pressed."""
    places = set()

    def press(frame, event, _):
        if event not in ("call", "c_return") or frame.f_code.co_filename == __file__:
            return
        callers = itertools.islice(traceback.walk_stack(frame), 3)
        place = event, *((caller.f_code.co_filename, line) for caller, line in callers)
        if place not in places and not interrupts.deferred._depth:
            places.add(place)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    return press


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
@pytest.mark.parametrize("kind", ["lookup", "commit", "close", "open"])
def test_at_no_place_does_it_leave_a_lock_held(path, kind):
    press, finished = press_at_each_new_place(), False
    with es.Store(path) as store:
        store.table("t", 1).lookup([1])
    while not finished:
        if store.closed and kind != "open":
            store = es.Store(path)
        call = {"lookup": partial(store.lookup, {"t": [1]}), "open": partial(es.Store, path)}
        call = call.get(kind) or getattr(store, kind)
        try:
            sys.setprofile(press)
            result = call()
            finished = sys.getprofile() is not None
            sys.setprofile(None)
            store = result if kind == "open" else store
        except KeyboardInterrupt:
            if store.closed:
                es.Store(path).close()
        locks = store._session.locks
        assert not any(map(is_held, (locks.refresh, locks.store, *locks.tables.values())))
        if finished or kind == "open":
            store.close()


def test_it_waits_for_a_kernel_or_a_rule_to_load(path):
    script = """
        import sys, emberstore as es
        from tests._base.test_interrupts import press_at_each_new_place
        table, press = es.Store(sys.argv[1]).table("t", 1), press_at_each_new_place()
        while not len(table):
            try:
                sys.setprofile(press)
                table.lookup([1])
            except KeyboardInterrupt:
                pass
            sys.setprofile(None)
        print(table.lookup([2]).shape)
    """
    assert run_python(script, path) == "(1, 1)\n"


def test_a_second_one_does_not_stop_an_interrupted_open_from_letting_go(path, monkeypatch):
    press_before(monkeypatch, StoreFolder, "check_out")
    press_before(monkeypatch, Session, "close")
    with pytest.raises(KeyboardInterrupt) as interrupted:
        es.Store(path)
    es.Store(path).close()
    assert interrupted.traceback


def test_it_waits_for_a_folder_to_be_removed(tmp_path, monkeypatch):
    (tmp_path / "outer/inner").mkdir(parents=True)
    press_before(monkeypatch, os, "close")
    with pytest.raises(KeyboardInterrupt):
        remove_tree(tmp_path / "outer")
    assert not list(tmp_path.iterdir())


def test_an_import_that_is_interrupted_twice_leaves_no_lock_held(store, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    class CutShort:
        def __init__(self, *arguments):
            self.block = real(*arguments)

        def __enter__(self):
            return self.block.__enter__()

        __exit__ = interrupt

    real = importing.importing
    monkeypatch.setattr(importing, "importing", CutShort)
    monkeypatch.setattr(importing, "_import", interrupt)
    gc.disable()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            importing.import_table(tmp_path / "rows.csv", store, table="t")
        assert not store._session.locks.any_held()
    finally:
        gc.enable()
