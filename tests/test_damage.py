"""Folders that hold something else, a newer format, or a damaged store."""

import shutil

import numpy as np
import pytest

import emberstore as es
from emberstore.format import envelope
from emberstore.tiers.keys import Space
from tests.support import files_in, flip_bit, truncate, vectors_for

IDS = np.arange(20_000)


@pytest.fixture(scope="module")
def whole_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "store"
    with es.Store(path) as store:
        store.table("t", 8, capacity=100).assign(IDS, vectors_for(IDS, 8))
        store.commit(1, {"offset": 5})
    return path


@pytest.fixture
def copied(whole_store, path):
    return shutil.copytree(whole_store, path)


def read_everything(path):
    with es.Store(path) as store:
        return store.extra, store["t"].lookup(IDS, train=False)


@pytest.mark.parametrize("damage", [flip_bit, truncate, lambda file: file.unlink()])
@pytest.mark.parametrize(
    "kind", ["*.head", "manifest.*", "extra.*", "CURRENT", "MANIFEST-*", "OPTIONS-*", "*.sst"]
)
def test_damage_to_any_file_raises_and_nothing_is_removed(copied, kind, damage):
    file = next(copied.rglob(kind))
    damage(file)
    before = files_in(copied)
    with pytest.raises(es.CorruptionError, match=file.name):
        read_everything(copied)
    assert files_in(copied) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda table: table.lookup(IDS),
        lambda table: table.assign(IDS, np.ones((len(IDS), 8))),
        lambda table: table.contains(IDS),
        lambda table: table.delete(IDS),
        lambda table: table.rows(IDS),
        lambda table: table.scan().read_all(),
    ],
)
def test_a_damaged_block_is_never_a_new_row_or_a_shorter_table(copied, call):
    flip_bit(next(copied.rglob("*.sst")))
    with es.Store(copied) as store:
        with pytest.raises(es.CorruptionError, match="checksum"):
            call(store["t"])
        assert (len(store["t"]), store.changed_since_commit) == (len(IDS), False)
        assert (store["t"].lookup(IDS[:5], train=False) == vectors_for(IDS[:5], 8)).all()


def test_a_damaged_kept_commit_does_not_cost_the_present_state(copied):
    with es.Store(copied) as store:
        store.commit(keep="best")
        flip_bit(next(copied.rglob("manifest.*")))
        store["t"].lookup([-1])
        with pytest.raises(es.CorruptionError):
            store.rollback("best")
        assert len(store["t"]) == len(IDS) + 1


def test_a_commit_from_another_store_is_refused(copied, tmp_path):
    with es.Store(tmp_path / "other") as other:
        other.commit()
    shutil.rmtree(copied / "commits")
    shutil.copytree(tmp_path / "other" / "commits", copied / "commits")
    with pytest.raises(es.CorruptionError, match="another store"):
        es.Store(copied)


def test_a_newer_format_is_refused_untouched(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "FORMAT_VERSION", envelope.FORMAT_VERSION + 1)
        with es.Store(path) as store:
            store.table("t", 4)
    before = files_in(path)
    with pytest.raises(es.VersionError, match="upgrade"):
        es.Store(path)
    assert files_in(path) == before


@pytest.mark.parametrize("name", ["notes.txt", "work/mine.txt", "commits/1", "CURRENT"])
def test_a_folder_with_other_files_is_refused_untouched(path, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("mine")
    before = sorted(path.rglob("*"))
    with pytest.raises(es.NotAStoreError, match="holds other files"):
        es.Store(path)
    with pytest.raises(es.NotAStoreError, match="is a file"):
        es.Store(path / name)
    assert sorted(path.rglob("*")) == before


@pytest.mark.parametrize("option", [{"create": False}, {"read_only": True}])
def test_a_missing_store_is_not_made_unless_asked(path, option):
    with pytest.raises(es.NotAStoreError, match="no store at"):
        es.Store(path, **option)
    assert not path.exists()


def test_rows_that_are_missing_without_a_trace_are_noticed(copied):
    with es.Store(copied) as store:
        engine = store._session.engine()
        lost = Space.RECORD.keys(IDS[:1]), [None]
        engine.disk.database.ingest(engine.tables["t"].state.family, [lost])
        with pytest.raises(es.CorruptionError, match="should have 20000 rows"):
            store["t"].scan().read_all()


def test_a_kept_commit_opens_when_the_latest_is_damaged(copied):
    with es.Store(copied) as store:
        store.commit(keep="best")
        store["t"].delete(IDS[:5])
        store.commit(2)
    flip_bit(max(copied.rglob("manifest.*")))
    for read_only in (True, False):
        with es.Store(copied, read_only=read_only, at="best") as store:
            assert (store.step, len(store["t"])) == (1, len(IDS))
    assert read_everything(copied)[0] == {"offset": 5}
