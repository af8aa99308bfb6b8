"""Each sync that POSIX asks for, whether or not this machine's filesystem would miss it."""

import os
import shutil

import pytest

import emberstore as es
from emberstore import tools


class Record:
    """The inodes that were synced, and the calls that publish or remove, in their order."""

    def __init__(self, monkeypatch):
        self.events = []
        monkeypatch.setattr("emberstore._base.files._sync_descriptor", self._sync)
        for module, name in ((os, "replace"), (os, "rename"), (os, "link"), (shutil, "rmtree")):
            monkeypatch.setattr(module, name, self._noting(name, getattr(module, name)))

    def unsynced(self, paths, *, before=None, after=None):
        start = self.events.index(after) if after else 0
        stop = self.events.index(before) if before else None
        return [path for path in paths if path.stat().st_ino not in self.events[start:stop]]

    def _sync(self, descriptor):
        self.events.append(os.fstat(descriptor).st_ino)

    def _noting(self, name, function):
        def noted(*arguments, **options):
            self.events.append(name)
            return function(*arguments, **options)

        return noted


@pytest.fixture
def nested(tmp_path):
    """A folder that its user has just made, and the folders whose lists lead to it."""
    (folder := tmp_path / "runs" / "ctr").mkdir(parents=True)
    return folder, [folder, folder.parent, tmp_path]


def test_a_new_store_syncs_the_way_to_it(nested, monkeypatch):
    (folder, way), record = nested, Record(monkeypatch)
    with es.Store(folder):
        assert record.unsynced([*way, folder / "emberstore.head"], before="replace") == []
        assert record.unsynced([folder], after="replace") == []


def test_all_that_a_commit_needs_is_synced_before_the_head_moves(store, path, monkeypatch):
    store.table("t", 4).lookup([1])
    record = Record(monkeypatch)
    store.commit(extra=1)
    needed = [path, path / "emberstore.head", path / "commits", *(path / "commits").rglob("*")]
    needed = [p for p in needed if p.suffix != ".sst" and p.name != "published"]
    assert record.unsynced(needed, before="replace") == []
    assert record.unsynced([path], after="replace") == []


def test_an_open_syncs_the_head_before_it_removes_the_commit_before(path, monkeypatch):
    with monkeypatch.context() as patch:  # as if the writer died just after each rename
        patch.setattr("emberstore.tiers.store_folder.StoreFolder.remove_unused", lambda *_: None)
        with es.Store(path) as store:
            store.commit(1)
            store.commit(2)
    record = Record(monkeypatch)
    with es.Store(path):
        assert record.unsynced([path], before="rmtree") == []


def test_a_snapshot_is_synced_before_it_takes_its_name(store, nested, monkeypatch):
    store.table("t", 4, admission=es.admit.MinCount(2)).lookup([1, 1, 2])
    store.commit(extra=1)
    (folder, way), record = nested, Record(monkeypatch)
    store.snapshot(snapshot := folder / "snapshot")
    assert record.unsynced([snapshot, *snapshot.iterdir()], before="rename") == []
    assert record.unsynced(way, after="rename") == []


def test_an_export_is_synced_before_it_takes_its_name(store, path, nested, monkeypatch):
    store.table("t", 4).lookup([1])
    store.commit()
    (folder, way), record = nested, Record(monkeypatch)
    tools.export_table(path, file := folder / "t.parquet")
    assert record.unsynced([file], before="link") == []
    assert record.unsynced(way, after="link") == []
