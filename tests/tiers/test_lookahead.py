"""Announcing far ahead saves reads, and finds its place again when the batches do not come."""

import errno
import os
from contextlib import closing

import numpy as np
import pytest

import emberstore as es
from benchmarks.lookahead import counting_reads
from benchmarks.policy import Baselines
from benchmarks.traces import Trace
from benchmarks.workload import Workload
from tests.support import Background, run_python, vectors_for

SMALL = Workload(rows=40_000, batch=532)  # a hundredth of the standard workload
ZIPF = [step.ids for step in SMALL.batches(420)]
LOOP = [SMALL.ids[(np.arange(532) + 532 * step) % 3600] for step in range(420)]


@pytest.fixture
def background(monkeypatch):
    return Background(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with es.Store(folder := tmp_path_factory.mktemp("lookahead")) as store:
        table = store.table("t", 1, capacity=1, optimizer=es.optim.SGD(1))
        table.assign(SMALL.ids, vectors_for(SMALL.ids, 1))
    return folder


@pytest.fixture
def run(folder, background):
    """Gives all the reads of 120 lookups, and the share that was made ahead of them."""

    def run(steps_of, capacity=2000, skip=0, **options):
        with es.Store(folder, **options) as store, counting_reads() as sizes:
            table = store.table("t", capacity=capacity)
            with closing(ids for ids in steps_of(table)) as steps:
                for step, ids in zip(range(skip + 120), steps, strict=False):
                    if step == skip:
                        before, sizes[:] = table.stats(), []
                    background.settle()
                    assert (table.lookup(ids) == vectors_for(ids, 1)).all()
                    background.settle()  # as during the model's step
                    table.update(ids, np.zeros((len(ids), 1), np.float32))
            store._session.engine().check()
            stats = table.stats()
            store.close(commit=False)
        ahead = (stats.prefetched - before.prefetched) / (stats.disk_reads - before.disk_reads)
        return sum(sizes), ahead

    return run


def ahead(batches, depth):
    return lambda table: es.prefetched(batches, lambda ids: (table, ids), depth)


def test_the_standard_workload_reads_less_the_more_is_known(run):
    none, _ = run(lambda _: ZIPF, skip=40)
    reads, shares = zip(*(run(ahead(ZIPF, n), skip=40) for n in (1, 4, 16, 64, 256)), strict=True)
    assert none > reads[0] > reads[1] > reads[2] > reads[3]
    assert max(reads[3:]) < 0.88 * none
    assert min(shares) > 0.99


@pytest.mark.parametrize(("batches", "capacity"), [(ZIPF, 100), (ZIPF, 700), (LOOP, 3200)])
def test_small_caches_and_loops_lose_nothing(run, batches, capacity):
    none, _ = run(lambda _: batches, capacity, 40)
    assert all(run(ahead(batches, depth), capacity, 40)[0] <= none for depth in (2, 100))


def reads_in_training(folder, background, capacity, steps_of):
    """As `run`, for steps that are each some lookups and then their updates."""
    with es.Store(folder) as store, counting_reads() as sizes:
        table = store.table("t", capacity=capacity)
        with closing(steps_of(table)) as steps:
            for step, parts in zip(range(110), steps, strict=False):
                if step == 70:
                    before, sizes[:] = table.stats().prefetched, []
                for ids in parts:
                    background.settle()
                    assert (table.lookup(ids) == vectors_for(ids, 1)).all()
                for ids in parts:
                    background.settle()
                    table.update(ids, np.zeros((len(ids), 1), np.float32))
        store._session.engine().check()
        prefetched = table.stats().prefetched - before
        store.close(commit=False)
    return sum(sizes), prefetched / sum(sizes)


def test_a_second_lookup_does_not_push_out_the_rows_that_await_an_update(folder, background):
    def halves(depth):
        return lambda table: (
            np.split(i, 2) for i in (ahead(ZIPF, depth)(table) if depth else ZIPF)
        )

    (none, _), (reads, share) = (
        reads_in_training(folder, background, 700, halves(n)) for n in (0, 64)
    )
    assert reads < 0.88 * none
    assert share > 0.99


@pytest.mark.parametrize("joined", [False, True])
def test_a_samplers_next_draws_overtake_batches_that_are_known_far_ahead(
    folder, background, joined
):
    def with_negatives(depth):
        def steps_of(table):
            sampler = table.sampler()
            for ids in ahead(ZIPF, depth)(table) if depth else ZIPF:
                drawn, _ = sampler.draw(64)
                sampler.prefetch(64 if depth else 0)
                yield [np.append(ids, drawn)] if joined else [ids, drawn]

        return reads_in_training(folder, background, 2000, steps_of)

    (none, _), (reads, share) = map(with_negatives, (0, 64))
    assert reads < 0.88 * none
    assert share > 0.99


def test_with_all_known_it_comes_near_the_optimum(run):
    rng = np.random.default_rng(0)
    batches = [SMALL.ids[rng.integers(0, 4000, 200)] for _ in range(120)]
    optimum = Baselines(Trace(batches, 20_000)).optimum() + len(np.unique(batches))
    assert optimum <= run(ahead(batches, 120))[0] < 1.15 * optimum


def test_ids_that_memory_has_no_room_for_wait_on_disk(run):
    """A 1MiB buffer holds one announcement, and a horizon of some 2,300 ids."""
    reads, share = run(ahead(ZIPF, 64), 600, disk_buffer="1MiB")
    assert reads < 0.95 * run(lambda _: ZIPF, 600)[0]
    assert share > 0.99


@pytest.mark.parametrize("call", ["pwrite", "pread"])
def test_a_spool_that_fails_only_loses_hints(run, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, "no space")

    none, _ = run(lambda _: ZIPF)
    failing = {name: getattr(os, name) for name in ("pwrite", "pread")} | {call: fail}
    monkeypatch.setattr("emberstore.tiers.spool.os", type("os", (), failing))
    reads, share = run(ahead(ZIPF, 64), disk_buffer="1MiB")
    assert 0 < share < 0.5
    assert reads < 1.05 * none  # the few that are known wait long in the cache


def test_the_spool_is_bounded_and_leaves_no_file_open(store, path, background):
    store.close()
    with es.Store(path, disk_buffer="1MiB") as store:
        table = store.table("t", 1, capacity=1)
        table.lookup([1, 2])
        spool = store._session.engine().runtime.spool
        for _ in range(200):
            table.prefetch(np.arange(5000))
        files = [reference().file for reference in spool._segments]
        assert 3 << 20 < sum(os.fstat(file.fileno()).st_size for file in files) <= 4 << 20
    assert all(file.closed for file in files)


def in_halves(table):
    return (half for ids in ahead(ZIPF, 40)(table) for half in np.split(ids, 2))


def in_pairs(table):
    steps = ahead(ZIPF, 40)(table)
    return map(np.concatenate, zip(steps, steps, strict=False))


def reordered(table):
    return (np.sort(ids) for ids in ahead(ZIPF, 40)(table))


def all_at_once(table):
    table.prefetch(np.concatenate(ZIPF))
    return ZIPF


def after_a_loop_that_ended_early(table):
    next(ahead(ZIPF[300:], 64)(table))
    return ahead(ZIPF, 64)(table)


def with_some_skipped(table):
    return (ids for step, ids in enumerate(ahead(ZIPF, 40)(table)) if step % 30 < 25)


def with_more_announced_than_used(table):
    return (ids[:400] for ids in ahead(ZIPF, 40)(table))


@pytest.mark.parametrize(
    ("steps_of", "least"),
    [
        (in_halves, 0.99),
        (in_pairs, 0.99),
        (reordered, 0.99),
        (all_at_once, 0.5),
        (after_a_loop_that_ended_early, 0.97),
        (with_some_skipped, 0.9),
        (with_more_announced_than_used, 0.9),
    ],
)
def test_lookups_need_not_match_the_announcements(run, steps_of, least):
    assert run(steps_of)[1] > least


def test_batches_that_were_not_announced_do_not_lose_its_place(run):
    def with_others_between(table):
        for step, ids in enumerate(ahead(ZIPF, 40)(table)):
            yield from (ids, ZIPF[-1 - step][:50])

    assert run(with_others_between)[1] > 0.85


def test_a_queue_that_lookups_never_meet_is_dropped(run, monkeypatch):
    monkeypatch.setattr("emberstore.tiers.prefetch._PERIOD_CALLS", 20)

    def after_wrong_hints(table):
        for ids in ZIPF[300:]:
            table.prefetch(ids)
        return (half for ids in ahead(ZIPF, 4)(table) for half in np.split(ids, 2))

    assert run(after_wrong_hints, skip=160)[1] > 0.99


def test_spooled_ids_can_be_read_while_python_exits(tmp_path):
    code = """
        import atexit, sys
        atexit.register(lambda: print(spooled.read().tolist()))  # this runs after all finalizers
        import numpy as np
        from emberstore.tiers.spool import Spool
        spooled = Spool(1 << 20).write(np.arange(3), sys.argv[1])
    """
    assert run_python(code, tmp_path).strip() == "[0, 1, 2]"
