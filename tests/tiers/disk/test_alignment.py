"""Direct reads are aligned for the file that they read."""

import contextlib
import os
import shutil
import subprocess

import numpy as np
import pytest

import emberstore as es
from emberstore._base import aio
from emberstore.tiers.disk import catalog
from tests.support import vectors_for

IDS = np.arange(3000)

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs direct I/O")


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def drive(tmp_path):
    """Mounts a filesystem on a loop device with sectors of a given size."""

    def mount(kind, sector_bytes):
        image, point = tmp_path / f"{kind}{sector_bytes}.image", tmp_path / f"{kind}{sector_bytes}"
        point.mkdir()
        with image.open("wb") as file:
            file.truncate(128 << 20)
        try:
            device = run("losetup", "--find", "--show", f"--sector-size={sector_bytes}", image)
            stack.callback(run, "losetup", "--detach", device)
            run(f"mkfs.{kind}", "-q", device)
            run("mount", device, point)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot mount {kind} on a loop device: {error}")
        stack.callback(run, "umount", "--lazy", point)
        return point

    with contextlib.ExitStack() as stack:
        yield mount


def write(path):
    with es.Store(path, direct_io=True) as store:
        store.table("t", 50, capacity=1).assign(IDS, vectors_for(IDS, 50))
    (file,) = path.glob("commits/*/db/*.sst")
    return file


def read_back(path, *, read_only):
    with es.Store(path, direct_io=True, read_only=read_only) as store:
        assert (store["t"].lookup(IDS, train=False) == vectors_for(IDS, 50)).all()
        assert store["t"].scan().read_all()["id"].to_pylist() == IDS.tolist()
        return store._session.engine()._disk._catalog._alignment


@pytest.mark.parametrize("has_statx", [True, False])
def test_a_drive_with_large_sectors_and_the_temporary_folder_elsewhere(
    drive, monkeypatch, has_statx
):
    large, small = drive("ext4", 4096) / "store", drive("ext4", 512)
    monkeypatch.setattr("tempfile.tempdir", str(small))
    if not has_statx:
        monkeypatch.setattr(aio, "stated_alignment", lambda _: 0)
    write(large)
    write(small / "store")
    for read_only in (True, False):
        assert read_back(large, read_only=read_only) == 4096
        assert read_back(small / "store", read_only=read_only) == 512


@pytest.mark.skipif(not shutil.which("fincore"), reason="cannot look into the page cache")
def test_on_btrfs_no_row_is_read_through_the_page_cache(drive):
    file = write(path := drive("btrfs", 512) / "store")
    with es.Store(path, direct_io=True, read_only=True) as store:
        store["t"].lookup([0])  # This loads the index and the filters.
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert (store["t"].lookup(IDS) == vectors_for(IDS, 50)).all()
        assert run("fincore", "--noheadings", "--output=PAGES", file) == "0"


def test_the_alignment_that_linux_states_is_used(path, monkeypatch):
    file, asked = write(path), []
    monkeypatch.setattr(aio, "stated_alignment", lambda at: asked.append(at.resolve()) or 16384)
    assert read_back(path, read_only=True) == 16384
    assert asked == [file.resolve()]


def test_a_trial_read_is_not_believed_without_a_device(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(bytes(8192))
    monkeypatch.setattr(aio, "stated_alignment", lambda _: 0)
    monkeypatch.setattr(os, "major", lambda _: 0)
    monkeypatch.setattr(os, "preadv", lambda *_: 512)
    assert catalog._direct_alignment(file) == 4096
