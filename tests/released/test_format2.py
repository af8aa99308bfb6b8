"""Files of version 2 open with the values that a plain model gives."""

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from tests.released.history import NARROW_TABLES, RULES_OF_VERSION_2, model_after, play, time_of
from tests.released.support import copy_of
from tests.support import contents


@pytest.fixture
def files(tmp_path):
    return copy_of("format2", tmp_path)


def assert_at_step(store, step):
    for name in NARROW_TABLES:
        assert contents(store[name]) == model_after(step, name).contents()


def assert_codes_at_step(store, step, levels):
    for name in NARROW_TABLES:
        rows = model_after(step, name).rows
        assert contents(store[name]).keys() == rows.keys()
        values = np.array([row["vector"] for row in rows.values()])
        half_a_level = np.ptp(values, axis=1, keepdims=True) / levels / 2
        assert (abs(store[name].lookup([*rows]) - values) <= half_a_level + 0.002).all()


@pytest.mark.parametrize("name", ["store", "server", "full/2", "int8/2", "int4"])
def test_the_files_are_whole(files, name):
    report = tools.verify(files / name)
    assert report.ok, report.problems
    assert report.rows


def test_a_writer_trains_on_and_continues_both_chains(files, clock, store):
    with es.Store(files / "store", clock=clock) as writer:
        assert_at_step(writer, 3)
        clock.now = time_of(4)
        for name in NARROW_TABLES:
            play(4, writer[name])
        writer.snapshot(files / "full/4", base=files / "full/2")
        writer.snapshot(files / "int8/4", base=files / "int8/2", with_state=False, dtype="int8")
    for step in (1, 2, 4):
        store.restore(files / f"full/{step}")
        assert_at_step(store, step)
        store.restore(files / f"int8/{step}")
        assert_codes_at_step(store, step, 255)


def test_a_store_of_codes_and_the_new_rules_open(files):
    with es.Store(files / "server", read_only=True) as store:
        assert_codes_at_step(store, 3, 15)
        for name, (optimizer, state) in RULES_OF_VERSION_2.items():
            assert store[name].optimizer == optimizer
            assert {key: contents(store[name])[1][key] for key in state} == state
