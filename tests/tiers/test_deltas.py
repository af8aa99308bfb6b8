"""A delta finds the changed records without reading the others."""

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore.format import envelope
from emberstore.format.manifest import FULL, Commit
from emberstore.tiers.disk import DiskTable, DiskView
from tests.support import contents

IDS = es.hash_ids(np.arange(20_000))


@pytest.fixture
def scans(monkeypatch):
    """Has an entry for each scan of all of a table's records."""
    made, scan = [], DiskView.scan
    monkeypatch.setattr(DiskView, "scan", lambda view: made.append(1) or scan(view))
    return made


def with_base(store, folder, capacity=100):
    table = store.table("t", 4, capacity=capacity, admission=es.admit.MinCount(2))
    table.lookup(IDS.repeat(2))
    store.snapshot(folder / "base")
    return table


def ids_in(folder, kind):
    files = sorted(folder.glob(f"*-{kind}-*.arrow"))
    return {i for f in files for i in pa.ipc.open_file(f.read_bytes()).read_all()["id"].to_pylist()}


def assert_restores_to(folder, table):
    with es.Store() as other:
        other.restore(folder)
        assert contents(other["t"]) == contents(table)
        assert other["t"].stats().waiting == table.stats().waiting


def test_a_delta_goes_back_through_the_runs_but_not_past_a_deletion(store, tmp_path):
    table = with_base(store, tmp_path)
    for ids in (IDS[:2], IDS[2:3]):
        table.lookup(ids)
        table.delete(IDS[:1] if len(ids) == 1 else [])
        store.commit()
    store.snapshot(tmp_path / "delta", base=tmp_path / "base")
    assert ids_in(tmp_path / "delta", "rows") == {*IDS[1:3]}
    assert_restores_to(tmp_path / "delta", table)


@pytest.mark.parametrize("capacity", [100, None])
def test_few_changes_are_found_after_a_merge_and_a_reopen(path, tmp_path, scans, capacity):
    with es.Store(path) as store:
        table = with_base(store, tmp_path, capacity)
        table.lookup([*IDS[:500], 1, 2, 2])
        table.delete(IDS[450:550])
        store.commit()
        table._live().residency.disk.compact(lambda *_: None)
        store.commit()
    with es.Store(path) as store:
        store["t"].touch(IDS[600:610])  # these are in the cache alone
        scans.clear()
        seen = []
        store.snapshot(
            tmp_path / "delta", base=tmp_path / "base", progress=lambda *p: seen.append(p)
        )
        assert not scans
        assert seen[-1] == (19_902, 19_902)
        assert ids_in(tmp_path / "delta", "rows") == {*IDS[:450], *IDS[600:610], 2}
        assert ids_in(tmp_path / "delta", "counters") == {1}
        assert ids_in(tmp_path / "delta", "deleted") == {*IDS[450:550]}
        assert_restores_to(tmp_path / "delta", store["t"])


def test_many_changes_are_found_by_a_scan_and_the_next_few_without(store, tmp_path, scans):
    table = with_base(store, tmp_path)
    for base, delta, changed, scanned in (("base", "1", 5000, 1), ("1", "2", 300, 0)):
        table.lookup(IDS[:changed])
        scans.clear()
        store.snapshot(tmp_path / delta, base=tmp_path / base)
        assert len(scans) == scanned
        assert ids_in(tmp_path / delta, "rows") == {*IDS[:changed]}
        assert not list(table._live().residency.disk.freeze().changes(FULL))
    assert_restores_to(tmp_path / "2", table)


def test_a_table_that_follows_no_snapshot_notes_nothing(store):
    table = store.table("t", 4, capacity=100)
    table.lookup(IDS[:1000])
    assert not list(table._live().residency.disk.freeze().changes(FULL))


def test_a_commit_by_a_release_that_notes_nothing_is_scanned(path, tmp_path, monkeypatch):
    with es.Store(path) as store:
        table = with_base(store, tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(DiskTable, "note_changes", lambda *_: None)
            table.lookup(IDS[:500])
            store.commit()
    (manifest,) = path.glob("commits/*/manifest.msgpack")
    content = msgpack.unpackb(manifest.read_bytes())
    del content["tables"][0]["noted"], content["format"], content["version"], content["crc32"]
    manifest.write_bytes(envelope.seal(Commit.KIND, content))
    with es.Store(path) as store:
        store.snapshot(tmp_path / "delta", base=tmp_path / "base")
    assert ids_in(tmp_path / "delta", "rows") == {*IDS[:500]}


def test_a_refused_update_leaves_a_close_nothing_to_commit(path, tmp_path):
    with es.Store(path) as store:
        table = store.table("t", 2, optimizer=es.optim.SGD())
        store.snapshot(tmp_path / "base")
        table.lookup([1])
        store.commit()
        committed = list(path.glob("commits/*"))
        with pytest.raises(ValueError, match="finite"):
            table.update([1], [[np.nan, 0]])
        assert len(contents(table)) == 1  # the scan writes the row back, and notes it again
    assert list(path.glob("commits/*")) == committed
