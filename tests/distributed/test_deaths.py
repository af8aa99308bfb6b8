"""Ranks that die, fall silent, or live on separate hosts."""

import contextlib
import ctypes
import itertools
import os
import random
import shutil
import signal
import subprocess
import traceback
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import emberstore as es
from emberstore.distributed import PeerError, ShardedStore
from emberstore.format.snapshot import writer
from emberstore.tiers.store_folder import StoreFolder
from tests.distributed import ranks
from tests.distributed.ranks import Process, on_both
from tests.support import Clock

IDS = np.arange(600)
CLONE_NEWNET = 0x40000000


def declare(store):
    rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
    store.table("a", 4, capacity=40, **rules)
    store.table("b", 2, capacity=40, admission=es.admit.MinCount(3), **rules)


def train_step(store, step, part=slice(None)):
    """Gradients are whole numbers, so their sums are exact in any order."""
    rng = np.random.default_rng(step)
    ids, grads = rng.choice(IDS, 300)[part], rng.integers(-9, 9, (300, 4))[part]
    store.lookup({"a": ids, "b": ids})
    store.update({"a": (ids, grads), "b": (ids, grads[:, :2])})
    store["b"].delete(ids[ids % 9 == step % 9])


def summary(store):
    return {name: (t.rows(IDS).to_pydict(), len(t), t.updates) for name, t in store.tables.items()}


def rejoin(rank, meeting, *how):
    if dist.is_initialized():
        dist.destroy_process_group()
    ranks.join(meeting, rank, 2, *how)


def reopened(rank, folder, read_only=False):
    store = ShardedStore(folder / f"disk{rank}", read_only=read_only)
    try:
        return store.step or 0, store.extra, summary(store)
    finally:
        store.close(commit=False)


def die_at_operation(number):
    """Before this many more of the calls that touch the disk or the wire."""
    counter = itertools.count(1)

    def fatal(function):
        def call(*arguments, **options):
            if next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "replace", "mkdir"):
        setattr(os, name, fatal(getattr(os, name)))
    dist.all_to_all_single = fatal(dist.all_to_all_single)


def tear_next_commit(pipe, *, as_victim):
    """The victim dies in place of publishing, once a named pipe tells it that its peer has."""
    replace = os.replace

    def publish(*paths):
        if as_victim:
            pipe.read_bytes()
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)
        pipe.write_bytes(b"")

    return mock.patch.object(os, "replace", publish)


def train_until_death(rank, folder, victim, phase, fuse):
    """The victim lights its fuse, of seconds or of operations, as `phase` begins.

    The survivor returns the step that it opened at, and the last that it knows to be committed.
    """

    def reach(point):
        if point != phase:
            return
        if fuse == "publish":
            patches.enter_context(tear_next_commit(folder / "pipe", as_victim=rank == victim))
        elif rank == victim and isinstance(fuse, int):
            die_at_operation(fuse)
        elif rank == victim:
            signal.setitimer(signal.ITIMER_REAL, fuse)  # unhandled, it kills wherever it lands

    store = opened = committed = None
    patches = contextlib.ExitStack()
    try:
        reach("opening")
        store = ShardedStore(folder / f"disk{rank}", clock=Clock(), disk_buffer="1MiB")
        opened = committed = store.step or 0
        declare(store)
        for step in itertools.count(opened + 1):
            reach(step == opened + 3 and "training")
            train_step(store, step, slice(rank, None, 2))
            reach(step == opened + 1 and "committing")
            store.commit(step, {"step": step})
            committed = step
    except PeerError:
        patches.close()
        if store:
            with pytest.raises(PeerError, match="restart all ranks"):
                store.close()
            assert store.closed
    return opened, committed


def published(folder, rank):
    shard = StoreFolder(folder / f"disk{rank}/shard-0000{rank}", create=False, read_only=True)
    shard.read_head()
    return shard.head.latest


@pytest.mark.parametrize("kills", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_kills_always_leave_all_ranks_on_one_commit(pair, tmp_path, kills):
    rng, step, torn_commits = random.Random(0), 0, 0
    os.mkfifo(tmp_path / "pipe")
    with es.Store(clock=Clock()) as reference:
        declare(reference)
        expected = [{}]
        on_both(pair, rejoin, tmp_path / "meeting")
        for kill in range(kills):
            victim = rng.randrange(2)
            phase = ["opening", "committing", "committing", "training", "committing"][kill % 5]
            fuse = 1e-6 + 0.1 * rng.random() ** 2 if kill % 2 else rng.randint(1, 30)
            if kill % 10 == 4:  # too narrow a moment to leave to chance
                fuse = "publish"
            for rank, process in enumerate(pair):
                process.start(train_until_death, rank, tmp_path, victim, phase, fuse)
            opened, committed = pair[1 - victim].result()
            pair[victim].process.join()
            assert pair[victim].process.exitcode in (-signal.SIGKILL, -signal.SIGALRM)
            assert opened in (None, step)
            pair[victim].kill()
            pair[victim] = Process()
            torn = step > 0 and published(tmp_path, 0) != published(tmp_path, 1)
            torn_commits += torn

            # A reader repairs nothing, so the next kill may land in the recovery.
            on_both(pair, rejoin, tmp_path / f"meeting{kill}")
            first, second = on_both(pair, reopened, tmp_path, step > 0 and kill % 3 > 0)
            assert first == second
            assert first[0] in ({step} if opened is None else {committed, committed + 1})
            if fuse == "publish":
                assert (torn, first[0]) == (True, step + 1)
            if phase == "training":
                assert first[0] >= step + 2
            step = first[0]
            while len(expected) <= step:
                train_step(reference, len(expected))
                expected.append(summary(reference))
            assert first[1:] == ({"step": step} if step else None, expected[step])
    # Whatever the clocks do, one kill in ten tears a commit, and two come after two whole ones.
    assert torn_commits >= kills // 10
    assert step >= kills // 2
    on_both(pair, reopened, tmp_path)
    assert [len(list(folder.iterdir())) for folder in tmp_path.glob("disk*/*/commits")] == [1, 1]


@contextlib.contextmanager
def wire_breaking_at(number):
    """From this all-to-all on, each fails as it does once a peer has died."""
    counter, all_to_all = itertools.count(), dist.all_to_all_single

    def failing(*arguments):
        if next(counter) >= number:
            raise RuntimeError("Connection closed by peer")
        all_to_all(*arguments)

    with mock.patch.object(dist, "all_to_all_single", failing):
        yield


@ranks.on_ranks(2)
def test_a_death_in_any_round_is_a_peer_error_from_then_on(group, folder):
    for number in itertools.count():
        store = ShardedStore(folder / str(number), group, disk_buffer="1MiB")
        table = store.table("t", 2, optimizer=es.optim.SGD(1))
        try:
            with wire_breaking_at(number):
                table.update([1, 2], table.lookup([1, 2]))
                table.delete([1])
                table.evict()
                store.commit(1)
            break
        except PeerError:
            assert (store["t"].dim, store.step in (None, 1)) == (2, True)
            for call in (table.evict, store.commit, store.rollback, store.close):
                with pytest.raises(PeerError):
                    call()
        finally:
            store.close(commit=False)
    assert number > 10


@ranks.on_ranks(2)
def test_a_death_that_makes_a_write_fail_is_a_peer_error(group, folder):
    """The leader hears of a death first, and removes the folder that another rank is writing to."""

    def write_tables(*_):
        dist.barrier(group)  # both have found the folder
        patches.enter_context(wire_breaking_at(0))
        raise FileNotFoundError

    store, patches = ShardedStore(folder / "store", group), contextlib.ExitStack()
    patches.enter_context(mock.patch.object(writer, "write_tables", write_tables))
    with patches, pytest.raises(PeerError) as raised:
        store.snapshot(folder / "snapshot")
    assert "cannot write" in "".join(traceback.format_exception(raised.value))
    store.close(commit=False)


def look_up_alone(rank, folder):
    patient, hasty = dist.group.WORLD, dist.new_group()
    store = ShardedStore(folder, hasty)
    table = store.table("t", 2)
    store.commit(1)
    ranks.set_timeout(hasty, 0.5)
    if rank == 0:
        with pytest.raises(PeerError, match="timeout"):
            table.lookup([1])
        with pytest.raises(PeerError, match="out of step"):
            table.lookup([1])
    dist.barrier(patient)
    store.close(commit=False)
    with ShardedStore(folder, patient) as again:
        return again.step


def test_a_silent_peer_gives_an_error_at_the_groups_timeout(pair, tmp_path):
    on_both(pair, rejoin, tmp_path / "meeting")
    assert on_both(pair, look_up_alone, tmp_path / "store") == [1, 1]


@ranks.on_ranks(2)
def test_the_advice_for_a_group_without_cpu_tensors_names_the_timeout(group, folder):
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        pytest.raises(ValueError, match=r'new_group\(backend="gloo", timeout=timeout\)'),
    ):
        ShardedStore(folder, group)


def interrupt_one(rank, folder):
    def interrupted(*_):
        raise KeyboardInterrupt

    store = ShardedStore(folder)
    store.table("t", 2).lookup([1])
    store.commit(1)
    store["t"].lookup(IDS)
    if rank == 1:
        with pytest.raises(KeyboardInterrupt):
            store.snapshot(folder.parent / "snapshot", progress=interrupted)
    else:
        with pytest.raises(PeerError):
            store.snapshot(folder.parent / "snapshot")
    with pytest.raises(PeerError, match="out of step"):
        store.close()


def test_ctrl_c_on_one_rank_commits_nothing(pair, tmp_path):
    on_both(pair, rejoin, tmp_path / "meeting")
    for rank, process in enumerate(pair):
        process.start(interrupt_one, rank, tmp_path / "store")
    pair[1].result()
    pair[1].kill()
    pair[0].result()
    assert [path.name for path in tmp_path.glob("store/*/commits/*")] == [f"{1:012}"] * 2
    assert not list(tmp_path.glob("*snapshot*")) + list(tmp_path.glob(".*"))


def leave_the_network(rank):
    return ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)


def train_across_the_link(rank, folder):
    ip(f"address add 192.0.2.{rank + 1}/30 dev wire", "link set wire up", "link set lo up")
    ranks.join(folder / "meeting", rank, 2, "wire")
    store = ShardedStore(folder / f"disk{rank}", clock=Clock())
    declare(store)
    for step in (1, 2, 3):
        train_step(store, step, slice(rank, None, 2))
        store.commit(step)
    store.snapshot(folder / "shared/3")
    train_step(store, 4, slice(rank, None, 2))
    dist.barrier()
    if rank == 1:
        ip("link set wire down")
    ranks.set_timeout(dist.group.WORLD, 1)
    with pytest.raises(PeerError):
        store.commit(4)
    store.close(commit=False)
    ip("link set wire up")


def test_ranks_in_separate_network_namespaces_with_separate_folders(pair, tmp_path):
    if not (shutil.which("ip") and all(on_both(pair, leave_the_network))):
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    try:
        pair[0].call(ip, f"link add wire type veth peer name wire netns {pair[1].process.pid}")
    except AssertionError:
        pytest.skip("this kernel makes no veth devices")
    on_both(pair, train_across_the_link, tmp_path)
    on_both(pair, rejoin, tmp_path / "again", "wire")
    with es.Store(clock=Clock()) as reference, es.Store() as restored:
        declare(reference)
        for step in (1, 2, 3):
            train_step(reference, step)
        assert on_both(pair, reopened, tmp_path) == [(3, None, summary(reference))] * 2
        restored.restore(tmp_path / "shared/3")
        assert summary(restored) == summary(reference)
    shards = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("disk*/*"))
    assert shards == ["disk0/shard-00000", "disk1/shard-00001"]
