"""The check of the tiers' invariants can fail, and a batch that is too large harms nothing."""

import numpy as np
import pytest

import emberstore as es
from emberstore._base.record import HEADER
from emberstore.format.manifest import FULL
from tests.support import Background, run_python


def counter_of(row_id):
    return np.array([(row_id, 1, 1000, 2, 0)], HEADER)


def both_kinds(table):
    table.counters.append(counter_of(table.rows.records["id"][0]), dirty=True)


def unindexed(table):
    table.rows.records["id"][0] = 12345


def changed_in_secret(table):
    table.rows.records["vector"][0] += 1


def overfull(table):
    table.rows.capacity -= 1


def written_behind_the_prefetcher(table):
    table.disk.write(np.array([-1]), counter_of(-1), np.array([0]))


def prefetcher_skipped(table):
    table.prefetcher.active = False


def with_state(name, value):
    return lambda table: setattr(table.state, name, value)


def padded(table):
    object.__setattr__(table.state.settings, "padding_id", 0)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (both_kinds, "two records"),
        (padded, "padding has a record"),
        (unindexed, "index does not find"),
        (changed_in_secret, "clean record is not on disk"),
        (overfull, "over its capacity"),
        (written_behind_the_prefetcher, "known as absent"),
        (prefetcher_skipped, "cancel no read"),
        (with_state("rows", 21), "count is wrong"),
        (with_state("waiting", 1), "count is wrong"),
        (with_state("words", 1), "count is wrong"),
        (with_state("oldest_seen", 1001), "expiry would pass"),
        (with_state("change", 0), "stamp is ahead"),
        (lambda table: table.disk.freeze().forget_notes(FULL), "delta would miss"),
    ],
)
def test_the_check_notices_each_broken_invariant(store, tmp_path, monkeypatch, fault, complaint):
    background, table = Background(monkeypatch), store.table("t", 2, capacity=5)
    store.snapshot(tmp_path / "base")
    table.lookup(range(20))
    table.lookup([0])
    store.commit()
    table.prefetch([-1])
    background.settle()
    engine = store._session.engine()
    engine.check()
    fault(engine.tables["t"].residency)
    with pytest.raises(AssertionError, match=complaint):
        engine.check()


def test_the_check_moves_no_record(store):
    table = store.table("t", 2, capacity=5, admission=es.admit.MinCount(2))
    table.lookup([*range(20), *range(10)])
    before = table.stats()
    store._session.engine().check()
    assert table.stats() == before
    assert before.disk_writes
    assert not before.disk_bytes  # the write buffers were read, and not emptied


TOO_LARGE = """
    import re, resource, sys, numpy as np, emberstore as es
    from tests.support import contents

    with es.Store(sys.argv[1]) as store:
        for name in "vw":
            store.table(name, 8192, capacity=3).lookup(range(5))
    store = es.Store(sys.argv[1], read_only=sys.argv[2] == "reader")
    w, few, many = store["w"], np.arange(5), np.arange(2_000_000)
    offsets = np.arange(len(many) + 1)
    expected = store.lookup({"v": few, "w": es.Bags(few, [0, 5])}) | {"w": w.lookup(few)}

    def seen():
        tables = store.tables.values()
        counts = [(t.stats().hits, t.stats().misses, t.stats().waiting) for t in tables]
        return counts[1], [(contents(t), t.state_token) for t in tables]

    def refused(call, spare_bytes):
        before, status = seen(), open("/proc/self/status").read()
        used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", status)[1])
        resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, -1))
        try:
            call()
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        else:
            raise AssertionError("it was not refused")
        after = seen()
        store._session.engine().check()
        assert (store.lookup({"w": few})["w"] == expected["w"]).all()
        return before, after

    for call in (
        lambda: store.lookup({"w": many}),
        lambda: store.lookup({"v": few, "w": many % 5}),
        lambda: w.lookup(many % 5),
        lambda: w.pool(many % 5, offsets, mode="sum"),
    ):
        before, after = refused(call, 4 << 30)
        assert before == after
    if not store.read_only:
        # There is room for the 512 MiB of new rows, but not for the cache to take them as well.
        new = 10 + np.arange(16_384)
        zeros = np.zeros((len(new), 8192), np.float32)
        for call in (lambda: w.pool(new, [0, len(new)], mode="sum"), lambda: w.assign(new, zeros)):
            before, after = refused(call, 768 << 20)
            assert before[1] == after[1]
    store.close()
"""


@pytest.mark.parametrize("kind", ["reader", "writer"])
def test_a_batch_that_memory_cannot_hold_changes_nothing_and_the_next_works(path, kind):
    run_python(TOO_LARGE, path, kind)
