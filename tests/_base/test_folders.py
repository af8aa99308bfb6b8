"""What a death or a failure leaves behind."""

import errno
import fcntl
import os
import shutil
import tempfile

import pytest

import emberstore as es
from emberstore import tools
from emberstore._base import folders
from emberstore._base.folders import draft_folder
from emberstore.tiers.store_folder import StoreFolder
from tests.support import run_python


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def committed(path):
    with es.Store(path) as store:
        store.table("t", 4).lookup([1])
    return path


@pytest.mark.parametrize("files", [[], ["rows"]])
def test_a_draft_removes_those_that_nobody_holds(tmp_path, files):
    (abandoned := tmp_path / folders._new_name(".", ".draft")).mkdir()
    (unrelated := tmp_path / ".mine.draft").mkdir()
    for name in files:
        (abandoned / name).touch()
    with draft_folder(tmp_path, ".", ".draft") as one, draft_folder(tmp_path, ".", ".draft") as two:
        assert set(tmp_path.iterdir()) == {one, two, unrelated}
    assert list(tmp_path.iterdir()) == [unrelated]


def test_another_machine_s_folders_stay_unless_they_are_stale_drafts(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:  # from where no lock shows here
        elsewhere.setattr(folders, "_machine_tag", lambda: "0" * 8)
        written, stale, private = (tmp_path / folders._new_name(p, "") for p in (".", ".", "idle-"))
    for folder in (written, stale, private):
        folder.mkdir()
        (folder / "rows").touch()
        os.utime(folder, (0, 0))
        if folder != written:
            os.utime(folder / "rows", (0, 0))
    with draft_folder(tmp_path, ".", "") as draft:
        own, _lock = folders.private_folder(tmp_path, "idle-")
        assert set(tmp_path.iterdir()) == {written, private, draft, own}


def test_drafts_work_where_there_are_no_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with draft_folder(tmp_path, ".", "") as one, draft_folder(tmp_path, ".", "") as two:
        assert set(tmp_path.iterdir()) == {one, two}
    assert list(tmp_path.iterdir()) == []


def test_a_reader_removes_the_folder_of_one_that_died(committed, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    script = (
        "import os, sys, emberstore as es; s = es.Store(sys.argv[1], read_only=True); os._exit(0)"
    )
    run_python(script, committed, env=os.environ | {"TMPDIR": str(temporary)})
    assert len(list(temporary.iterdir())) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with es.Store(committed, read_only=True) as one, es.Store(committed, read_only=True):
        assert one["t"].lookup([1]).any()
        assert len(list(temporary.iterdir())) == 2
    assert list(temporary.iterdir()) == []


def test_an_open_frees_a_dead_writer_s_files_before_it_needs_room(committed, monkeypatch):
    (committed / "work" / "dead").mkdir()
    (unpublished := committed / "commits" / "000000000002").mkdir()
    monkeypatch.setattr(shutil, "copyfile", full_disk)
    with pytest.raises(es.StorageError, match="No space left"):
        es.Store(committed)
    assert (list((committed / "work").iterdir()), unpublished.exists()) == ([], False)


@pytest.mark.parametrize("exists", [False, True])
def test_an_import_whose_commit_fails_leaves_no_store(path, tmp_path, monkeypatch, exists):
    (file := tmp_path / "rows.csv").write_text("1,0.5,0.25\n")
    if exists:
        path.mkdir()
    monkeypatch.setattr(StoreFolder, "_put_extra", full_disk)
    with pytest.raises(es.StorageError, match="No space left"):
        tools.import_table(file, path, table="t")
    assert list(path.iterdir()) == [] if exists else not path.exists()


def test_an_export_that_runs_out_of_room_says_so_and_leaves_nothing(committed, monkeypatch):
    monkeypatch.setattr("emberstore._base.files._sync_descriptor", full_disk)
    with pytest.raises(es.StorageError, match="No space left"):
        tools.export_table(committed, committed.parent / "t.parquet")
    assert list(committed.parent.iterdir()) == [committed]


def test_a_store_that_this_process_holds_says_so_and_how_to_reach_it(path):
    with es.Store(path), pytest.raises(es.LockedError, match=r"this process.*table\.store.*close"):
        es.Store(path)
