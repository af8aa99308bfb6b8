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


@pytest.mark.parametrize("chain", ["full", "slim"])
def test_learned_words_open_expire_and_continue_their_chains(files, clock, store, chain):
    words, folder = ["no row", "deleted", "größer", "second", "third"], files / "words" / chain
    ids = es.hash_ids(words, "salt")
    assert tools.verify(files / "words/store").ok
    with es.Store(files / "words/store", clock=clock) as writer:
        clock.now = 111
        writer["t"].touch(ids)
        writer["t"].evict()
        writer.snapshot(folder / "3", base=folder / "2", with_state=chain == "full")
    for step, known in (("1", [0, 1, 2]), ("2", [0, 2, 3]), ("3", [2, 3, 4])):
        store.restore(folder / step)
        assert store["t"].words(ids) == [w if n in known else None for n, w in enumerate(words)]


def test_a_store_of_codes_and_the_new_rules_open(files):
    with es.Store(files / "server", read_only=True) as store:
        assert_codes_at_step(store, 3, 15)
        for name, (optimizer, state) in RULES_OF_VERSION_2.items():
            assert store[name].optimizer == optimizer
            assert {key: contents(store[name])[1][key] for key in state} == state
