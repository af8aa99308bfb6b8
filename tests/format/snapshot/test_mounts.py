"""Snapshots on a bucket's mount, and beside a base that was uploaded."""

import errno
import os
import shutil

import pytest

import emberstore as es
from emberstore import tools
from emberstore._base import folders
from tests.support import contents


@pytest.fixture(params=[errno.ENOSYS, errno.EMFILE], ids=["no renames", "only of files"])
def mount(tmp_path, monkeypatch, request):
    def rename(source, target, real=os.rename):
        if "mount" in os.fspath(target).split("/") and (
            request.param == errno.ENOSYS or os.path.isdir(source)
        ):
            raise OSError(request.param, os.strerror(request.param))
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    (tmp_path / "mount").mkdir()
    return tmp_path / "mount"


def test_snapshots_and_merges_need_no_rename(store, mount):
    (mount / folders._new_name(".", ".emberstore-partial")).mkdir()  # a killed writer's
    (mount / "1").mkdir()
    table = store.table("t", 2)
    table.lookup(range(100))
    store.snapshot(mount / "0")
    table.delete([1])
    store.snapshot(mount / "1", base=mount / "0", wait=False).result()
    tools.merge(mount / "1", mount / "merged")
    assert sorted(os.listdir(mount)) == ["0", "1", "merged"]
    for name in ("1", "merged"):
        with es.Store() as other:
            other.restore(mount / name)
            assert contents(other["t"]) == contents(table)


def test_until_its_last_file_is_there_a_folder_is_no_snapshot(store, mount, monkeypatch):
    def move(source, target, *how, real=shutil.move):
        assert not os.listdir(mount / "0") or not tools.verify(mount / "0").ok
        if len(os.listdir(source.parent)) == 1 or target.name == "manifest.msgpack":
            assert len(os.listdir(mount / "0")) == 2
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, target, *how)

    for name in "ab":
        store.table(name, 2).lookup([1])
    monkeypatch.setattr(shutil, "move", move)
    with pytest.raises(es.StorageError, match="No space left"):
        store.snapshot(mount / "0")
    assert os.listdir(mount) == []


def test_a_delta_needs_only_the_manifest_of_its_base(store, tmp_path):
    table = store.table("t", 2)
    table.lookup(range(100))
    store.snapshot(tmp_path / "out/0")
    shutil.move(tmp_path / "out", tmp_path / "uploaded")
    table.delete([1])
    with pytest.raises(es.NotAStoreError, match=r"manifest\.msgpack.*publish"):
        store.snapshot(tmp_path / "out/1", base=tmp_path / "out/0")
    shutil.copytree(
        tmp_path / "uploaded", tmp_path / "out", ignore=shutil.ignore_patterns("*.arrow")
    )
    store.snapshot(tmp_path / "out/1", base=tmp_path / "out/0")
    with es.Store() as other:
        other.restore(shutil.move(tmp_path / "out/1", tmp_path / "uploaded"))
        assert contents(other["t"]) == contents(table)
