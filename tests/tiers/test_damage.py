"""Folders that hold something else, a newer format, or a damaged store."""

import shutil

import msgpack
import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore.format import envelope
from emberstore.tiers.disk.keys import Entries, Space
from tests.support import contents, files_in, flip_bit, truncate, vectors_for
from tests.tiers.disk.support import compact, disk_of, family_of
from torture.damaging import harms
from torture.damaging.forgery import rewrite_manifest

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


@pytest.mark.parametrize("name", ["emberstore.head", "commits/*/manifest.msgpack"])
def test_a_newer_format_is_refused_untouched(path, name):
    with es.Store(path) as store:
        store.table("t", 4)
    (file,) = path.glob(name)
    content = msgpack.unpackb(file.read_bytes()) | {"version": envelope.FORMAT_VERSION + 1}
    del content["crc32"]
    file.write_bytes(envelope.seal(content["format"], content))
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
        lost = Entries.of(Space.RECORD, IDS[:1], [b""])
        disk_of(store)._families.add_run(family_of(store["t"]), [lost])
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


def write_twice(store):
    """Two files that differ in their values alone: the older, then the newer."""
    for value in (1, 2):
        store.table("t", 4, capacity=1).assign(IDS[:100], np.full((100, 4), value))
        store.commit()
    older, newer = sorted(store.path.glob("work/*/*.sst"))
    assert older.stat().st_size == newer.stat().st_size
    return older, newer


def test_an_older_table_file_of_the_same_size_is_refused(path):
    with es.Store(path) as store:
        write_twice(store)
    older, newer = sorted(path.rglob("*.sst"))
    newer.write_bytes(older.read_bytes())
    with pytest.raises(es.CorruptionError, match=f"{newer.name} .* taken its place"):
        es.Store(path, read_only=True)


def test_a_table_file_replaced_while_the_store_is_open_is_not_read_or_committed(store, path):
    older, newer = write_twice(store)
    with es.Store(path, read_only=True) as reader:
        for file in list(path.rglob(newer.name)):
            harms.overwrite(file, older.read_bytes(), in_place=False)
        for opened in (store, reader):
            with pytest.raises(es.CorruptionError, match="taken its place"):
                opened["t"].lookup(IDS[:100], train=False)
    with pytest.raises(es.CorruptionError, match="taken its place"):
        store.commit()


@pytest.mark.parametrize("commits_before", [0, 1])
def test_an_older_head_is_refused_and_costs_no_commit(path, commits_before):
    with es.Store(path) as store:
        if commits_before:
            store.commit(1)
        head = (path / "emberstore.head").read_bytes()
        store.table("t", 4).lookup([1])
    (path / "emberstore.head").write_bytes(head)
    before = files_in(path)
    for read_only in (False, True):
        with pytest.raises(es.CorruptionError, match="older than commit"):
            es.Store(path, read_only=read_only)
    assert files_in(path) == before


def test_no_commit_depends_on_the_small_files_in_the_working_folder(copied):
    with es.Store(copied) as store:
        flip_bit(next(copied.glob("work/*/MANIFEST-*")))
        store["t"].assign([-1], np.ones((1, 8)))
    assert tools.verify(copied).rows == 2 * len(IDS) + 1


def test_verify_finds_a_flip_in_any_region_of_a_table_file(copied):
    (file,) = copied.rglob("*.sst")
    whole, regions = file.read_bytes(), harms.regions_of(file)
    assert sum(len(span) for spans in regions.values() for span in spans) == len(whole)
    for spans in regions.values():
        file.write_bytes(harms.flipped(whole, spans[len(spans) // 2][2]))
        assert file.name in tools.verify(copied).problems[0]


def test_keys_that_a_later_release_adds_are_passed_over(copied):
    def add_to_commit(commit):
        table = commit["tables"][0]
        for record in (commit, table, table["settings"], commit["extra"], *commit["files"]):
            record["later"] = [1]

    rewrite_manifest(copied / "emberstore.head", lambda head: head.update(later=1))
    rewrite_manifest(next(copied.rglob("manifest.*")), add_to_commit)
    extra, vectors = read_everything(copied)
    assert extra == {"offset": 5}
    assert (vectors == vectors_for(IDS, 8)).all()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("*.head", lambda m: m.update(latest="1"), "latest must be an integer"),
        ("*.head", lambda m: m.pop("latest"), "lacks 'latest'"),
        ("*.head", lambda m: m.update(latest=0), "beyond the last"),
        ("*.head", lambda m: m.update(kept=[1]), "not a valid manifest"),
        ("*.head", lambda m: m.update(version=None), "version must be"),
        ("manifest.*", lambda m: m["tables"][0].pop("rows"), "lacks 'rows'"),
        ("manifest.*", lambda m: m["tables"][0].update(change=2**31), "change must be"),
        ("manifest.*", lambda m: m["tables"][0].update(heat_clock=np.nan), "heat_clock must be"),
        ("manifest.*", lambda m: m["tables"][0]["settings"].update(capacity="1B"), "holds no row"),
        ("manifest.*", lambda m: m["tables"].append(m["tables"][0]), "a table twice"),
        ("manifest.*", lambda m: m["files"][-1].update(crc32=None), "no checksum"),
    ],
)
def test_a_manifest_is_not_trusted(copied, name, edit, message):
    rewrite_manifest(next(copied.rglob(name)), edit)
    with pytest.raises(es.CorruptionError, match=message):
        es.Store(copied)


def test_a_merge_that_meets_damage_is_reported_as_damage(copied):
    flip_bit(next(copied.rglob("*.sst")))
    store = es.Store(copied)
    absent = np.array([-1, 2**40])
    store["t"].assign(absent, np.ones((2, 8)))
    store.commit()
    for call in (lambda: compact(store["t"]), store.commit, store.close):
        with pytest.raises(es.CorruptionError, match="checksum"):
            call()


def test_an_extra_that_is_lost_while_the_store_is_open_is_reported_as_damage(copied):
    with es.Store(copied) as store:
        next(copied.rglob("extra.*")).unlink()
        with pytest.raises(es.CorruptionError, match=r"extra\.msgpack is missing"):
            store.commit(2)
        store.commit(2, extra="a new one")
    assert read_everything(copied)[0] == "a new one"


def test_a_change_number_that_no_stamp_could_hold_is_not_committed(copied):
    rewrite_manifest(
        next(copied.rglob("manifest.*")), lambda m: m["tables"][0].update(change=2**31 - 1)
    )
    with pytest.raises(es.StorageError, match="format's limits"), es.Store(copied) as store:
        store.commit(2)
    assert read_everything(copied)[0] == {"offset": 5}


def test_a_manifest_too_large_to_read_back_is_not_written(store, monkeypatch):
    store.table("t", 4).lookup([1])
    store.commit(1)
    before = contents(store["t"])
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "MAX_BYTES", 500)
        with pytest.raises(es.StorageError, match="could not be read back"):
            store.commit(2)
    store.rollback()
    assert (store.step, contents(store["t"])) == (1, before)
