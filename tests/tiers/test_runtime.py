"""Threads, huge pages, and the file that declares them."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers import runtime
from tests.support import ROOT

CONFIG = """
[store]
path = "runs/ctr"
threads = 3
huge_pages = false

[tables.items]
dim = 8
capacity = "1MiB"
optimizer = { rule = "Adam", lr = 0.5, betas = [0.5, 0.75] }
admission = { rule = "MinCount", n = 2 }

[tables."a.b"]
dim = 2
capacity = "none"
initializer = "Constant"
"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "store.toml").write_bytes(text.encode(encoding))
        return tmp_path / "store.toml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_declares_the_store_and_its_tables(config, clock, tmp_path, encoding):
    with es.Store.from_config(config(CONFIG.replace("\n", "\r\n"), encoding), clock=clock) as store:
        items, other = store["items"], store["a.b"]
        assert (store.path, items.stats().threads) == (tmp_path / "runs/ctr", 3)
        assert (items.dim, items.capacity, items.admission) == (8, "1MiB", es.admit.MinCount(2))
        assert items.optimizer == es.optim.Adam(0.5, (0.5, 0.75))
        assert (other.capacity, other.initializer) == (None, es.init.Constant())
        items.optimizer.lr = 0.1
    with es.Store.from_config(tmp_path / "store.toml", read_only=True) as reader:
        assert reader["items"].optimizer.lr == 0.1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "threads",
            "thread",
            "[store]: unknown key 'thread' (did you mean threads?); the keys are",
        ),
        ("threads = 3", 'threads = "3"', "[store]: threads must be an integer"),
        ("[store]", "[stores]", "unknown key 'stores'"),
        ("dim = 8", "", "[tables.items]: dim is missing"),
        ("dim = 8", 'dim = 8\ndtype = "float8"', "one of float32, float64, float16"),
        ('"1MiB"', '"8B"', "at least one row"),
        (
            '"Adam"',
            '"adam"',
            "one of the rules SGD, Adagrad, RowwiseAdagrad, Adam, AdamW, RowwiseAdam,",
        ),
        ('"Adam"', '"Custom"', "optimizer must name"),
        ("lr = 0.5", "rate = 0.5", "optimizer: unknown key 'rate'; the keys are lr, betas"),
        ("n = 2", "n = 0", "admission: MinCount's n must be from 1"),
        ("dim = 2", "dim = ", "line 14"),
    ],
)
def test_a_wrong_config_is_explained_and_opens_nothing(config, tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"store.toml.*{re.escape(message)}"):
        es.Store.from_config(config(CONFIG.replace(old, new)))
    assert not (tmp_path / "runs").exists()


def test_the_guides_config_opens(config):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    with es.Store.from_config(config(text.replace("4GiB", "4MiB"))) as store:
        assert store["items"].admission == es.admit.MinCount(3)


def test_a_config_that_contradicts_the_store_changes_nothing(config):
    es.Store.from_config(config(CONFIG)).close()
    with pytest.raises(ValueError, match="has dim 2"):
        es.Store.from_config(config(CONFIG.replace("1MiB", "2MiB").replace("dim = 2", "dim = 3")))
    with es.Store(config(CONFIG).parent / "runs/ctr") as store:
        assert store["items"].capacity == "1MiB"


@pytest.mark.parametrize("wanted", [True, False])
def test_stats_say_whether_rows_are_on_huge_pages(wanted):
    with es.Store(huge_pages=wanted) as store:
        table = store.table("t", 256)
        assert not table.stats().huge_pages
        table.lookup(range(20_000))
        stats = table.stats()
        start = store._session.engine().tables["t"].residency.rows.words.ctypes.data
        maps = re.findall(
            r"^(\w+)-(\w+) .*?^THPeligible:\s+(\d)",
            Path("/proc/self/smaps").read_text(),
            re.M | re.S,
        )
        (eligible,) = (flag for low, high, flag in maps if int(low, 16) <= start < int(high, 16))
    assert stats.huge_pages == (eligible == "1")
    assert wanted or not stats.huge_pages
    assert stats.cache_bytes / 1.1 < stats.reserved_bytes < 2.2 * stats.cache_bytes


@pytest.mark.parametrize("busy", [(), ("writing",), ("writing", "merging")])
def test_a_call_uses_only_the_threads_that_the_disk_tier_leaves_free(monkeypatch, busy):
    monkeypatch.setattr("emberstore._base.machine.cores", lambda: 16)
    before = set(threading.enumerate())
    with es.Store(threads=3) as store:
        vars(store._session.engine().runtime).update(dict.fromkeys(busy, True))
        store.table("t", 64).lookup(np.arange(50_000))
        started = [thread.name for thread in set(threading.enumerate()) - before]
    assert started.count("emberstore-worker") == 3 - 1 - len(busy)


class Time:
    """Sleeping moves this clock on, and has the other thread do its part."""

    def __init__(self):
        self.now, self.meanwhile = 1.0, lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, secs):
        self.now += secs
        self.meanwhile()


def test_on_one_thread_calls_and_merges_take_turns(monkeypatch):
    monkeypatch.setattr("emberstore._base.machine.cores", lambda: 16)
    monkeypatch.setattr(runtime, "time", time := Time())
    shared = runtime.Runtime(runtime.Resources.checked(threads=1))
    shared.merging = True

    def merge_step():  # the merger's thread would stay in `pace`, so this one is let out at once
        with monkeypatch.context() as patch:
            patch.setattr(runtime.Runtime, "_is_pacing", False)
            shared.pace(merging=True)

    def secs(call):
        began = time.now
        call()
        return time.now - began

    assert secs(lambda: shared.pace(merging=True)) == 0  # nobody waits
    for callers_next, pause in [(None, 0.125), ("waits", 0.025), ("needs the disk tier", 0)]:
        time.meanwhile = merge_step
        assert secs(shared.claim_threads) == pytest.approx(0.025, abs=0.003)
        assert secs(shared.claim_threads) == 0
        time.meanwhile = lambda: None
        if callers_next == "waits":
            time.meanwhile = lambda: setattr(shared, "_waiting_since", time.now)
        elif callers_next:
            shared.give_way()
        assert secs(lambda: shared.pace(merging=True)) == pytest.approx(pause, abs=0.003)
        shared._waiting_since = None
