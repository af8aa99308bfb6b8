"""Writers on machines that share a store's folder."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import subprocess

import numpy as np
import pytest

import emberstore as es
from emberstore._base import folders, machine
from emberstore.tiers.store_folder import StoreFolder
from tests.support import run_python, vectors_for

LOCKING = ["nfs4 local_lock=none", "lustre flock"]
NOT_LOCKING = ["nfs local_lock=all", "lustre localflock", "gpfs rw", "fuse.sshfs rw", "nfs ENOLCK"]


class Machines:
    """Has this process act as one machine or another, on the kind of mount that each names."""

    def __init__(self, monkeypatch, folder):
        self._patch, self._device, self._flock = monkeypatch, folder.stat().st_dev, fcntl.flock

    def become(self, name, mount, boot=None):
        def flock(descriptor, operation):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                return  # No other machine sees it.
            if "ENOLCK" in mount:
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
            # On FUSE, Linux has to list the lock. Nobody then gets to see it.
            if mount not in NOT_LOCKING or ("fuse" in mount and operation == fcntl.LOCK_EX):
                self._flock(descriptor, operation)

        kind, option = mount.split()
        mounted = machine.Mount(self._device, None, None, kind, {option})
        self._patch.setattr(fcntl, "flock", flock)
        self._patch.setattr(machine, "mounts", lambda: [mounted])
        self._patch.setattr(machine, "boot_id", lambda: boot or name)
        self._patch.setattr(folders, "_machine_tag", lambda: name * 8)


@pytest.fixture
def machines(monkeypatch, tmp_path):
    return Machines(monkeypatch, tmp_path)


def die(path):
    """Leave what a killed writer leaves."""
    folder = StoreFolder(path, create=True, read_only=False)
    folder.read_head()
    for lock in folder.locks.values():
        lock.abandon()


def claims(path):
    return list(path.glob("emberstore.writer.*"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((mount, mount) for mount in LOCKING + NOT_LOCKING),
        (LOCKING[0], NOT_LOCKING[0]),
        (NOT_LOCKING[0], LOCKING[0]),
        ("ext4 rw", LOCKING[0]),  # The first runs on the server.
        (NOT_LOCKING[0], "ext4 rw"),
    ],
)
def test_a_writer_on_another_machine_is_refused(path, machines, first, second):
    machines.become("a", first)
    with es.Store(path) as store:
        store.table("t", 1).assign([1], [[5]])
        machines.become("b", second)
        with pytest.raises(es.LockedError):
            es.Store(path)
        assert (len(claims(path)), len(list(path.glob("work/*")))) == (1, 1)
    with es.Store(path) as store:
        assert store["t"].lookup(1) == 5
    assert not claims(path)


@pytest.mark.parametrize("mount", [LOCKING[0], NOT_LOCKING[0]])
def test_two_machines_cannot_both_create_a_store(path, machines, monkeypatch, mount):
    prepare = StoreFolder.prepare_head

    def meanwhile(*call):
        monkeypatch.setattr(StoreFolder, "prepare_head", prepare)
        machines.become("b", mount)
        with pytest.raises(es.LockedError):
            es.Store(path)
        return prepare(*call)

    machines.become("a", mount)
    monkeypatch.setattr(StoreFolder, "prepare_head", meanwhile)
    es.Store(path).close()


def test_a_claim_that_is_taken_for_dead_before_it_is_locked_counts_for_nothing(path, monkeypatch):
    es.Store(path).close()
    monkeypatch.setattr(machine, "lock_stays_here", lambda _: claims(path)[0].unlink())
    with pytest.raises(es.LockedError):
        es.Store(path)


@pytest.mark.parametrize("mount", LOCKING + NOT_LOCKING)
@pytest.mark.parametrize(("name", "boot"), [("a", "a"), ("a", "restarted"), ("c", "a"), ("b", "b")])
def test_a_dead_writer_keeps_out_only_a_machine_that_cannot_know(path, machines, mount, name, boot):
    machines.become("a", mount)
    die(path)
    machines.become(name, mount, boot)
    if name == "b" and mount in NOT_LOCKING:
        with pytest.raises(es.LockedError, match="if it has died, remove") as caught:
            es.Store(path)
        os.unlink(str(caught.value).split("remove ")[-1])
    es.Store(path).close()
    assert not claims(path)


def test_a_writer_that_locks_only_the_folder_and_this_one_keep_each_other_out(path):
    with es.Store(path):
        assert folders.FolderLock.try_take(path) is None
    with contextlib.ExitStack() as stack:
        stack.callback(folders.FolderLock.try_take(path).release)
        with pytest.raises(es.LockedError):
            es.Store(path)


def test_on_a_local_disk_a_folder_has_no_claim_without_a_head(path, monkeypatch):
    """Release 0.1 would refuse to make a store in what a kill at that moment leaves."""
    found, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *both: (found.append(claims(path)), replace(*both)))
    with es.Store(path):
        assert (found[0], len(claims(path))) == ([], 1)


def test_a_local_disk_without_room_for_a_claim_still_opens(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folders.Claim, "_open", full)
    with es.Store(path), pytest.raises(es.LockedError):
        es.Store(path)


@pytest.fixture(params=["locking", "not locking"])
def two_mounts(request, tmp_path):
    """One folder through two FUSE mounts, which share no more than two machines would."""
    options = ["--enable-lock-forwarding"] if request.param == "locking" else []
    (tmp_path / "server").mkdir()
    with contextlib.ExitStack() as stack:
        for point in (tmp_path / "a", tmp_path / "b"):
            point.mkdir()
            command = ["bindfs", "--multithreaded", *options, tmp_path / "server", point]
            if not shutil.which("bindfs") or subprocess.run(command, check=False).returncode:
                pytest.skip("cannot mount with bindfs")
            stack.callback(subprocess.run, ["fusermount", "-uz", point], check=True)
        yield tmp_path / "a/store", tmp_path / "b/store", bool(options)


def test_writers_on_fuse(two_mounts, monkeypatch):
    here, there, locking = two_mounts
    with es.Store(here), monkeypatch.context() as elsewhere:
        elsewhere.setattr(folders, "_machine_tag", lambda: "0" * 8)
        assert (".local-" in claims(here)[0].name) != locking
        with pytest.raises(es.LockedError):
            es.Store(there)
    run_python("import os, sys, emberstore as es; s = es.Store(sys.argv[1]); os._exit(0)", here)
    es.Store(here).close()
    assert not claims(here)


def test_a_reader_on_another_machine_never_gets_wrong_rows(path, machines):
    ids = np.arange(5000)
    machines.become("a", LOCKING[0])
    with es.Store(path) as store:
        store.table("t", 8, capacity=1).assign(ids, vectors_for(ids, 8))
        store.commit()
        with es.Store(path, read_only=True) as reader:
            store.drop("t")
            store.commit()
            assert not (path / "commits/000000000001").exists()
            with contextlib.suppress(es.CorruptionError, es.StorageError):
                assert (reader["t"].lookup(ids) == vectors_for(ids, 8)).all()
