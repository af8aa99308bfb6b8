"""Snapshots for serving, and conversions on the way out and in."""

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore import tools
from emberstore.format import envelope
from emberstore.format.manifest import FULL
from emberstore.format.snapshot.manifest import Manifest
from tests.support import Gates, arrow_files, column, contents

IDS = np.arange(300)
DTYPES = [None, "float16", "bfloat16", "int8", "int4"]


@pytest.fixture
def table(store):
    rules = {"optimizer": es.optim.Adam(0.1), "admission": es.admit.MinCount(2)}
    table = store.table("t", 9, capacity=40, **rules)
    table.lookup([*IDS, *IDS, 1000])
    return step(table, IDS)


def step(table, ids):
    table.update(ids, table.lookup(ids) + 1)
    return table


def vectors(table):
    return {i: row["vector"] for i, row in contents(table).items()}


def as_assigned(table, dtype):
    with es.Store() as store:
        copy, rows = store.table("t", table.dim, dtype=dtype or "float32"), vectors(table)
        copy.assign(list(rows), list(rows.values()))
        return vectors(copy)


def saved(folder, kind="rows"):
    files = sorted(folder.glob(f"*-{kind}-*.arrow"))
    return pa.concat_tables(pa.ipc.open_file(file.read_bytes()).read_all() for file in files)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_slim_chain_gives_a_server_the_vectors_alone(store, table, clock, tmp_path, dtype):
    how = {"with_state": False, "dtype": dtype}
    clock.now = 2000
    store.snapshot(tmp_path / "1", **how)
    assert not {"count", "last_seen", "exp_avg"} & {*saved(tmp_path / "1").column_names}
    with es.Store() as server, es.Store() as fresh:
        server.restore(tmp_path / "1")
        served = server["t"]
        assert vectors(served) == as_assigned(table, dtype)
        assert {(row["count"], row["last_seen"]) for row in contents(served).values()} == {
            (0, 2000)
        }
        assert (served.optimizer, served.stats().waiting) == (None, 0)
        assert (served.precision, served.state_token) == (dtype or "float32", table.state_token)

        step(table, IDS[:5]).delete([7, 8])
        table.lookup([8, 1000])  # one row is a counter now, and one counter a row
        store.snapshot(tmp_path / "2", base=tmp_path / "1", **how)
        assert saved(tmp_path / "2")["id"].to_pylist() == [*range(5), 1000]
        family = served._live().state.family
        server.restore(tmp_path / "2")
        assert served._live().state.family == family  # the delta was applied in place
        assert vectors(served) == as_assigned(table, dtype)
        assert served.state_token == table.state_token

        tools.merge(tmp_path / "2", tmp_path / "merged")
        assert tools.verify(tmp_path / "2").ok
        for name in ("2", "merged"):
            fresh.restore(tmp_path / name)
            assert contents(fresh["t"]) == contents(served)


def test_slim_and_full_chains_have_separate_bases(path, tmp_path):
    def link(chain, number):
        base = tmp_path / f"{chain}{number - 1}" if number else None
        with es.Store(path) as store:
            store.snapshot(
                folder := tmp_path / f"{chain}{number}", base=base, with_state=chain == "f"
            )
            with es.Store() as other:
                other.restore(folder)
                assert vectors(other["t"]) == vectors(store["t"])
        return [
            {*saved(folder, kind)["id"].to_pylist()}
            for kind in ("rows", "deleted")[: 1 + bool(number)]
        ]

    def change(row_id):
        with es.Store(path) as store:
            step(store["t"], [row_id]).delete([100 + row_id])

    with es.Store(path) as store:
        store.table("t", 2, capacity=5, optimizer=es.optim.SGD(1)).lookup(IDS)
    link("f", 0), change(1), link("s", 0), change(2)
    assert link("s", 1) == [{2}, {102}]
    change(3)
    assert link("f", 1) == [{1, 2, 3}, {101, 102, 103}]
    change(4)
    assert link("s", 2) == [{3, 4}, {103, 104}]
    assert link("f", 2) == [{4}, {104}]


def test_both_chains_may_be_written_in_the_background_at_once(store, table, tmp_path, monkeypatch):
    gates = Gates(monkeypatch)
    full = store.snapshot(tmp_path / "f", wait=False)
    step(table, [1])
    slim = store.snapshot(tmp_path / "s", with_state=False, wait=False)
    step(table, [2])
    assert gates.finish(slim).result() is gates.finish(full).result()
    store.snapshot(tmp_path / "f2", base=tmp_path / "f")
    store.snapshot(tmp_path / "s2", base=tmp_path / "s", with_state=False)
    assert [saved(tmp_path / name)["id"].to_pylist() for name in ("f2", "s2")] == [[1, 2], [2]]


def test_a_chain_that_is_left_behind_stops_taking_notes(store, tmp_path):
    table = store.table("t", 2)
    table.lookup(IDS[:10])
    store.snapshot(tmp_path / "full")
    for day in range(1, 6):
        table.lookup(IDS[10 * day : 10 * day + 10])
        store.snapshot(tmp_path / str(day), with_state=False)
        table.delete(IDS[10 * day - 10 : 10 * day])
    assert sum(map(len, table._live().residency.disk.freeze().deletions(FULL))) == 10
    store.snapshot(tmp_path / "delta", base=tmp_path / "full")
    with es.Store() as other:
        other.restore(tmp_path / "full")
        other.restore(tmp_path / "delta")
        assert contents(other["t"]) == contents(table)


@pytest.mark.parametrize("how", [{}, {"with_state": False}, {"with_state": False, "dtype": "int4"}])
def test_a_delta_must_match_its_base(store, table, tmp_path, how):
    store.snapshot(tmp_path / "1", with_state=False, dtype="int8")
    with pytest.raises(ValueError, match="with_state=False and dtype='int8'"):
        store.snapshot(tmp_path / "2", base=tmp_path / "1", **how)
    assert not (tmp_path / "2").exists()


def test_codes_need_a_snapshot_without_state(store, table, tmp_path):
    with pytest.raises(ValueError, match="needs with_state=False"):
        store.snapshot(tmp_path / "1", dtype="int8")


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_value_that_overflows_fails_the_snapshot_and_keeps_the_base(
    store, table, tmp_path, dtype
):
    how = {"with_state": False, "dtype": dtype}
    store.snapshot(tmp_path / "1", **how)
    table.assign([3], np.full((1, 9), 1e6))
    with pytest.raises(ValueError, match=f"table 't': the vector of id 3 .* overflows {dtype}"):
        store.snapshot(tmp_path / "2", base=tmp_path / "1", **how)
    table.assign([3], np.ones((1, 9)))
    store.snapshot(tmp_path / "2", base=tmp_path / "1", **how)
    assert saved(tmp_path / "2")["id"].to_pylist() == [3]


def test_a_restore_that_cannot_convert_names_the_table(store, table, tmp_path):
    store.table("wide", 2, dtype="float64").assign([3], [[1e6, 0]])
    store.snapshot(tmp_path / "1")
    with pytest.raises(ValueError, match=r"table 'wide': the vector of id 3 .* overflows float16"):
        store.restore(tmp_path / "1", dtype="float16")
    with pytest.raises(ValueError, match="table 'wide': state_dtype bfloat16 does not go with"):
        store.restore(tmp_path / "1", state_dtype="bfloat16")
    assert (table.precision, table.state_dtype) == ("float32", "float32")


def test_a_table_is_no_replica_of_a_snapshot_that_holds_less(store, table, tmp_path):
    store.snapshot(tmp_path / "1", dtype="float16")
    expected = as_assigned(table, "float16")
    store.restore(tmp_path / "1", dtype="float32")
    assert vectors(table) == expected


def test_a_restore_converts_vectors_and_state_and_training_goes_on(store, table, tmp_path):
    store.snapshot(tmp_path / "1")
    with es.Store() as other:
        other.restore(tmp_path / "1", dtype="float16", state_dtype="bfloat16")
        narrow = other["t"]
        assert vectors(narrow) == as_assigned(table, "float16")
        moments = column(narrow, "exp_avg", IDS), column(table, "exp_avg", IDS)
        assert moments[0] != moments[1]
        np.testing.assert_allclose(*moments, rtol=2**-8)
        ours, theirs = (step(each, IDS).lookup(IDS) for each in (narrow, table))
        np.testing.assert_allclose(ours, theirs, atol=0.005)
        other.snapshot(tmp_path / "2", base=tmp_path / "1")
        store.restore(tmp_path / "2")
        assert (table.precision, vectors(table)) == ("float16", vectors(narrow))


@pytest.mark.parametrize("with_state", [True, False])
@pytest.mark.parametrize("links", [1, 2])
def test_a_table_that_was_restored_in_another_type_is_written_whole(
    store, table, tmp_path, with_state, links
):
    how = {"with_state": with_state, "dtype": "float16"}
    with es.Store(tmp_path / "relay") as relay:
        for number in range(links):  # the second is applied in place
            base = tmp_path / "0" if number else None
            store.snapshot(last := tmp_path / str(number), base=base, **how)
            relay.restore(last, dtype="bfloat16")
    with es.Store(tmp_path / "relay") as relay, es.Store() as other:
        relay.snapshot(tmp_path / "next", base=last, **how)
        other.restore(tmp_path / "next")
        assert vectors(other["t"]) == as_assigned(relay["t"], "float16")


def test_a_server_may_convert_each_link_itself(store, table, tmp_path):
    with es.Store() as server:
        for number in range(2):
            step(table, IDS[:5])
            store.snapshot(tmp_path / str(number), base=tmp_path / "0" if number else None)
            server.restore(tmp_path / str(number), dtype="int8")
            assert vectors(server["t"]) == as_assigned(table, "int8")


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_a_file_of_packed_values_is_not_imported_as_numbers(store, table, tmp_path, dtype):
    store.snapshot(tmp_path / "1", with_state=False, dtype=dtype)
    (name,) = arrow_files(tmp_path / "1")
    with pytest.raises(ValueError, match="restore the snapshot's folder"):
        tools.import_table(tmp_path / "1" / name, store, table="other")


@pytest.mark.parametrize(
    ("settings", "how", "versions"),
    [
        ({"optimizer": es.optim.SGD(1)}, {}, (1, 1)),
        ({}, {"with_state": False, "track": False}, (1, 2)),
        ({}, {"dtype": "float16"}, (1, 2)),
        ({}, {"with_state": False}, (2, 2)),
        ({"dtype": "float16"}, {}, (2, 2)),
        ({"state_dtype": "bfloat16"}, {}, (2, 2)),
        ({"optimizer": es.optim.SGD(1, momentum=0.5)}, {}, (2, 2)),
        ({"optimizer": es.optim.RowwiseAdam()}, {}, (2, 2)),
    ],
)
def test_files_state_the_oldest_version_that_holds_them(
    path, tmp_path, monkeypatch, settings, how, versions
):
    with es.Store(path) as store:
        store.table("t", 2, **settings).lookup([1])
        store.snapshot(tmp_path / "1", **how)
    manifests = *path.glob("commits/*/manifest.msgpack"), tmp_path / "1" / "manifest.msgpack"
    assert tuple(msgpack.unpackb(file.read_bytes())["version"] for file in manifests) == versions
    if versions[1] == 2:
        monkeypatch.setattr(envelope, "FORMAT_VERSION", 1)
        with pytest.raises(es.VersionError, match="upgrade"):
            Manifest.read(tmp_path / "1")
