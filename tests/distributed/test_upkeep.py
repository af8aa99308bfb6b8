"""Background work on a sharded store, whose ranks go at different paces."""

import functools
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch.distributed as dist

import emberstore as es
from emberstore.distributed import PeerError, ShardedStore
from emberstore.distributed._mail import Mail
from emberstore.store.tasks import Task
from tests.distributed import ranks
from tests.distributed.ranks import on_both, on_ranks
from tests.distributed.support import assert_same_table, everything, on_all
from tests.distributed.test_deaths import rejoin
from tests.support import ROOT, TORCHRUN, Clock, Gates, arrow_files, in_small_slices

IDS = np.arange(120)
OPEN_STORES = []  # a store that is dropped would tell the other rank that it leaves


def gated(body):
    @functools.wraps(body)
    def with_gates(group, folder):
        with pytest.MonkeyPatch.context() as patch:
            in_small_slices(patch)
            body(group, folder, Gates(patch))

    return with_gates


def half_expired(store, clock, part=slice(None)):
    table = store.table("t", 3, capacity=9, optimizer=es.optim.SGD(1), max_cold_secs=10)
    table.lookup(IDS[part])
    clock.now += 11
    table.lookup(IDS[60:][part])
    return table


def opened(group, folder):
    store = ShardedStore(folder / "store", group, clock=(clock := Clock()))
    return store, half_expired(store, clock, slice(group.rank(), None, group.size()))


def same_everywhere(group, text):
    return len(set(on_all(group, int(text[:15], 16)))) == 1


@on_ranks(1, 3)
@gated
def test_a_snapshot_has_the_files_of_a_blocking_one_while_training_goes_on(group, folder, gates):
    store, table = opened(group, folder)
    meeting = store._coordinator.wire.meeting_place()[0]
    with store:
        for name, base in (("0", None), ("1", folder / "0")):
            store.snapshot(folder / f"twin{name}", base=base, track=False)
            future = store.snapshot(folder / name, base=base, wait=False)
            for step in range(3):
                gates.advance(future, group.rank())
                table.update(IDS[step::7], table.lookup(IDS[step::7]))
                table.delete(IDS[step + int(name) :: 30])
                store.commit()
            gates.free(future)
            if group.rank() == group.size() - 1:
                assert future.result() is None
                assert arrow_files(folder / name) == arrow_files(folder / f"twin{name}")
        store.snapshot(folder / "2", base=folder / "1")
        with es.Store() as plain:
            plain.restore(folder / "2")
            assert_same_table(table, plain["t"], exact=True)
    dist.barrier(group)
    assert not [key for key in meeting.list_keys() if "emberstore/" in key and "left" not in key]


@on_ranks(1, 3)
@gated
def test_calls_during_a_sweep_do_what_one_store_does_after_it(group, folder, gates):
    store, table = opened(group, folder)
    with store, es.Store(clock=(clock := Clock())) as plain:
        single, token = half_expired(plain, clock), table.state_token
        future, deleted = table.evict(wait=False), single.evict()
        gates.advance(future, group.rank())
        assert not table.lookup([1, 2, 3], train=False).any()
        assert table.delete([4, 5, 6, 100]) == single.delete([4, 5, 6, 100]) == 1
        ids = IDS[50:70] if group.rank() == 0 else IDS[:0]
        assert (table.lookup(ids) == single.lookup(IDS[50:70])[: len(ids)]).all()
        assert (gates.free(future).result(), len(table)) == (deleted, len(single))
        assert_same_table(table, single, exact=True)
        assert table.state_token != token
        assert same_everywhere(group, table.state_token)


@on_ranks(2)
@gated
def test_one_rank_may_wait_for_a_sweep_while_the_other_is_in_the_next_call(group, folder, gates):
    store, table = opened(group, folder)
    with store, pytest.MonkeyPatch.context() as patch:
        token, future = table.state_token, table.evict(wait=False)
        if group.rank() == 0:
            assert (len(table), future.result(0)) == (60, 60)
        else:  # its sweep starts only once it waits for the other rank
            send = dist.all_to_all_single
            patch.setattr(dist, "all_to_all_single", lambda *a: (gates.free(future), send(*a)))
        assert not table.contains(IDS[:60]).any()
        assert (len(table), table.state_token == token) == (60, False)
        assert same_everywhere(group, table.state_token)


@on_ranks(2)
def test_a_failure_on_one_rank_is_the_outcome_on_all(group, folder):
    def progress(*_):
        if group.rank() == 1:
            raise es.StorageError("no room")

    store, table = opened(group, folder)
    with store:
        store.snapshot(folder / "out/0")
        table.delete([1])
        future = store.snapshot(folder / "out/1", progress=progress, wait=False)
        if group.rank() == 0:  # one rank's asking counts for all
            with pytest.raises(es.StorageError, match="on rank 1: no room"):
                future.result()
        store.commit()
        store.snapshot(folder / "out/2", base=folder / "out/0")
        assert sorted(path.name for path in (folder / "out").iterdir()) == ["0", "2"]
        store.compact(progress=progress, wait=False)
        table.delete([2])
        with pytest.raises(es.BackgroundError, match="no room"):
            store.close()
    with ShardedStore(folder / "store", group) as store:
        assert len(store["t"]) == 118


@on_ranks(2)
@gated
def test_a_rollback_cancels_on_all_ranks_even_where_the_work_is_done(group, folder, gates):
    store, table = opened(group, folder)
    with store:
        store.commit()
        before = everything(table)
        futures = [store.snapshot(folder / "out/s", wait=False), table.evict(wait=False)]
        futures.append(store.compact(wait=False))
        for future in futures if group.rank() == 0 else ():
            gates.free(future)
        store.rollback()
        for future in futures:
            with pytest.raises(CancelledError):
                future.result(0)
        assert (everything(table), len(table), table.evict()) == (before, 120, 60)
        store.compact()
        assert not list((folder / "out").iterdir())


@on_ranks(2)
@gated
def test_a_rank_that_leaves_alone_is_a_peer_error_on_the_other(group, folder, gates):
    store, _ = opened(group, folder)
    future = store.snapshot(folder / "out/s", wait=False)
    if group.rank() == 0:
        with pytest.raises(PeerError, match="closed its store"):
            gates.free(future).result()
        with pytest.raises(PeerError):
            store.commit()
        assert not list((folder / "out").iterdir())
    store.close(commit=False)
    assert future.cancelled() == (group.rank() == 1)


@on_ranks(2)
def test_ranks_must_agree_on_waiting(group, folder):
    store, table = opened(group, folder)
    with store:
        for call in (functools.partial(store.snapshot, folder / "s"), table.evict, store.compact):
            with pytest.raises(ValueError, match="same wait"):
                call(wait=group.rank() == 0)
        assert (len(table), store._session.tasks.all) == (120, ())


@on_ranks(2)
@gated
def test_progress_may_read_a_table_while_another_rank_waits_for_the_result(group, folder, gates):
    store, table = opened(group, folder)
    read = threading.Event()

    def progress(*_):
        if not read.is_set():
            assert table._lock.acquire(blocking=False), "a call that waits for rank 0 holds it"
            table._lock.release()
        assert len(table) == 120
        read.set()

    with store, pytest.MonkeyPatch.context() as patch:
        future = store.snapshot(folder / "s", progress=group.rank() and progress, wait=False)
        if group.rank() == 0:
            gates.free(future).exception()
        else:  # its part is written only once it waits for the other rank
            send = dist.all_to_all_single
            patch.setattr(dist, "all_to_all_single", lambda *a: (gates.finish(future), send(*a)))
        assert table.contains(IDS).all()
        assert future.result(0) is None


@on_ranks(2, 3)
def test_a_rollback_does_not_wait_for_another_rank_s_progress_function(group, folder):
    store, table = opened(group, folder)
    inside, go = threading.Event(), threading.Event()
    meeting = store._coordinator.wire.meeting_place()[0]

    def progress(*_):
        inside.set()
        if group.rank() == 1:
            go.wait()

    with store:
        store.commit()
        future = store.snapshot(folder / "out/s", progress=progress, wait=False)
        (task,) = store._session.tasks.all
        inside.wait()
        store.rollback()
        go.set()
        with pytest.raises(CancelledError):
            future.result()
        task.wait()
        store.commit()
        assert (len(table), list((folder / "out").iterdir())) == (120, [])
    dist.barrier(group)
    assert not [key for key in meeting.list_keys() if "emberstore/" in key and "left" not in key]


@on_ranks(2)
def test_a_restore_counts_right_if_a_sweep_has_ended_on_one_rank_only(group, folder):
    store, table = opened(group, folder)
    with store, pytest.MonkeyPatch.context() as patch:
        store.snapshot(folder / "base")
        assert table.evict() == 60
        store.snapshot(folder / "s", base=folder / "base")
        go, exchange, join = threading.Event(), Mail.exchange, Task.join_cancelled

        def last_round_late(mail, messages):
            received = exchange(mail, messages)
            if group.rank() == 0 and mail._rounds == 2:
                go.wait()
            return received

        patch.setattr(Mail, "exchange", last_round_late)
        patch.setattr(Task, "join_cancelled", lambda *a: (go.set(), join(*a)))
        future = table.evict(wait=False)
        if group.rank() == 1:
            assert future.result() == 0
        store.restore(folder / "s")
        assert (future.result(0), len(table)) == (0, 60)


@on_ranks(2)
def test_rank_0_may_take_the_meeting_place_away_once_it_has_its_result(group, folder):
    store, table = opened(group, folder)
    meeting = store._coordinator.wire.meeting_place()[0]
    with store, pytest.MonkeyPatch.context() as patch:
        patch.setattr("emberstore.distributed._mail._FAREWELL_SECS", ranks.PATIENCE_SECS)
        # Rank 1 lingers until rank 0 has nothing left to do but wait for it.
        name, started = "close" if group.rank() else "_see_others_out", threading.Event()
        step = getattr(Mail, name)

        def together(*arguments, **keywords):
            started.wait()
            dist.barrier(group)
            step(*arguments, **keywords)

        patch.setattr(Mail, name, together)
        future = table.evict(wait=False)
        started.set()
        assert future.result() == 60
        if group.rank() == 0:
            assert not [key for key in meeting.list_keys() if "emberstore/" in key]


def test_under_torchrun(tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *TORCHRUN, "-m", "tests.distributed.upkeep_program", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True, timeout=600)
    with es.Store() as plain:
        plain.restore(tmp_path / "1")
        assert len(plain["t"]) == 70


def evict_without_a_meeting_file(rank, folder):
    store, table = opened(dist.group.WORLD, folder)
    with store:
        return table.evict(wait=False).result()


def test_the_folder_in_which_the_ranks_met_may_be_gone(pair, tmp_path):
    (tmp_path / "gone").mkdir()
    on_both(pair, rejoin, tmp_path / "gone/meeting")
    shutil.rmtree(tmp_path / "gone")
    assert on_both(pair, evict_without_a_meeting_file, tmp_path) == [60, 60]


def snapshot_until_death(rank, folder):
    hasty = dist.new_group()
    store, _ = opened(hasty, folder)
    store.commit()
    dist.barrier()
    ranks.set_timeout(hasty, 3)
    gates = Gates(pytest.MonkeyPatch())
    future = store.snapshot(folder / "out/s", wait=False)
    if rank == 0:
        with pytest.raises(PeerError, match="timeout"):
            gates.free(future).result()
        store.close(commit=False)
    OPEN_STORES.append(store)


def test_a_dead_rank_is_a_peer_error_at_the_groups_timeout(pair, tmp_path):
    on_both(pair, rejoin, tmp_path / "meeting")
    for rank, process in enumerate(pair):
        process.start(snapshot_until_death, rank, tmp_path)
    pair[1].result()
    pair[1].kill()
    pair[0].result()
    assert not list((tmp_path / "out").iterdir())
