"""Snapshots that are damaged, unfinished, or made to mislead."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore import tools
from tests.support import contents, flip_bit, python, truncate
from torture.damaging.forgery import replace_listed_file, rewrite_manifest
from torture.damaging.fuzz_vectors import ipc_bytes


@pytest.fixture(scope="module")
def whole_chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (folder / "words.txt").write_text("cat 1 2\ndog 3 4\n")
    with es.Store(folder / "store") as store:
        store.table("a", 2).lookup([1])
        tools.import_table(folder / "words.txt", store, table="t")
        store["t"].lookup(range(100))
        store.table("t", admission=es.admit.MinCount(2)).lookup([500])
        store.commit(7, {"offset": 1})
        store.snapshot(folder / "chain/base")
        store["t"].delete([5])
        store["t"].lookup([6, 501])
        store.snapshot(folder / "chain/delta", base=folder / "chain/base")
    return folder / "chain"


@pytest.fixture
def chain(whole_chain, tmp_path):
    return shutil.copytree(whole_chain, tmp_path / "chain")


def assert_refused_and_unchanged(store, snapshot, message):
    for name in "at":
        store.table(name, 3).lookup([9])
    store.commit(1)
    before = contents(store["t"])
    with pytest.raises(es.CorruptionError, match=message):
        store.restore(snapshot)
    assert (store.step, store.changed_since_commit, contents(store["t"])) == (1, False, before)
    assert len(store._session.engine()._disk.families) == 2


@pytest.mark.parametrize("damage", [flip_bit, truncate, lambda file: file.unlink()])
@pytest.mark.parametrize(
    "pattern",
    [
        *("base/*t-rows*", "base/*counters*", "base/*words*", "base/manifest*"),
        *("delta/*rows*", "delta/*deleted*", "delta/extra*", "delta/manifest*"),
    ],
)
def test_damage_is_named_by_verify_and_refused_by_restore(store, chain, pattern, damage):
    assert tools.verify(chain / "delta").ok
    (file,) = chain.glob(pattern)
    damage(file)
    named = str(file.parent if pattern == "base/manifest*" else file)
    (problem,) = tools.verify(chain / "delta").problems
    assert named in problem
    assert_refused_and_unchanged(store, chain / "delta", named)


def test_verify_names_every_damaged_and_stray_file(chain):
    files = sorted(chain.glob("*/*.arrow"))
    for file in files:
        flip_bit(file)
    files.append(shutil.copy(files[0], chain / "delta/copy.arrow"))
    problems = tools.verify(chain / "delta").problems
    assert sorted(problem.split()[0] for problem in problems) == sorted(map(str, files))


def first_file(data):
    return data["tables"][1]["files"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: first_file(m).update(name="../base/x.arrow"), "not a plain file name"),
        (lambda m: first_file(m).update(name="/x.arrow"), "not a plain file name"),
        (lambda m: first_file(m).update(rows=2), "should have 2 rows"),
        (lambda m: first_file(m).update(crc32=None), "needs a checksum"),
        (lambda m: m["tables"][1].update(name="../t"), "name must be"),
        (lambda m: m["tables"][1]["settings"].update(dtype="f4,f4"), "dtype is"),
        (lambda m: m["tables"][1]["settings"].update(dim=3), "lacks the rows"),
        (lambda m: m["tables"][1]["settings"].update(state=[["id", 1]]), "not a valid manifest"),
        (lambda m: m["tables"].append(m["tables"][0]), "twice"),
        (lambda m: m["base"].update(id="other", path="a" * 300), "is missing"),
        (lambda m: m["base"].update(path="/base"), "relative"),
        (lambda m: m.update(base=None), "names no base"),
        (lambda m: m.update(tables=7), "not a valid manifest"),
        (lambda m: m.pop("step"), "lacks 'step'"),
    ],
)
def test_a_manifest_is_not_trusted(store, chain, edit, message):
    rewrite_manifest(chain / "delta/manifest.msgpack", edit)
    assert_refused_and_unchanged(store, chain / "delta", message)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(version=3),
        lambda m: m["tables"][0]["settings"].update(initializer={"rule": "os.system"}),
    ],
)
def test_a_newer_format_or_an_unknown_rule_asks_for_an_upgrade(store, chain, edit):
    rewrite_manifest(chain / "delta/manifest.msgpack", edit)
    with pytest.raises(es.VersionError, match="upgrade"):
        store.restore(chain / "delta")


def test_keys_that_a_later_release_adds_are_passed_over(chain):
    def add(manifest):
        table = manifest["tables"][1]
        for record in (manifest, table, table["settings"], *table["files"]):
            record["later"] = manifest["base"]["later"] = manifest["extra"]["later"] = [1]

    rewrite_manifest(chain / "delta/manifest.msgpack", add)
    assert tools.verify(chain / "delta").ok


def test_a_link_out_of_the_snapshot_is_not_followed(store, chain, tmp_path):
    (file,) = chain.glob("base/*t-rows*")
    file.symlink_to(file.rename(tmp_path / "outside"))
    assert_refused_and_unchanged(store, chain / "base", "link")


def with_column(rows, name, values):
    return rows.set_column(
        rows.schema.get_field_index(name), name, pa.array(values, rows[name].type)
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.take(np.arange(len(rows))[::-1]), "do not ascend"),
        (lambda rows: rows.drop_columns("count"), "columns should be"),
        (lambda rows: with_column(rows, "count", [None] * len(rows)), "nulls"),
        (lambda rows: with_column(rows, "count", [-1] * len(rows)), "out of range"),
        (lambda rows: with_column(rows, "vector", [[1, np.nan]] * len(rows)), "not finite"),
    ],
)
def test_wrong_rows_under_a_right_checksum_are_refused(store, chain, edit, message):
    (file,) = chain.glob("base/*t-rows*")
    rows = edit(pa.ipc.open_file(file.read_bytes()).read_all())
    replace_listed_file(file, ipc_bytes(rows))
    assert file.name in tools.verify(chain / "base").problems[0]
    assert_refused_and_unchanged(store, chain / "base", message)


def test_a_word_may_be_as_long_as_in_an_import_and_no_longer(store, chain, tmp_path):
    (file,) = chain.glob("base/*words*")
    words = pa.ipc.open_file(file.read_bytes()).read_all()
    replace_listed_file(file, ipc_bytes(with_column(words, "word", [b"", b"w" * 65_537])))
    assert_refused_and_unchanged(store, chain / "base", "a word is over 65536 bytes")
    longest = with_column(words, "word", [b"", b"w" * 65_536])
    replace_listed_file(file, ipc_bytes(longest))
    store.restore(chain / "base")
    store.snapshot(tmp_path / "again")
    (file,) = tmp_path.glob("again/*words*")
    assert pa.ipc.open_file(file.read_bytes()).read_all().equals(longest)


@pytest.mark.parametrize("pause_before", ["os.fsync", "pathlib.Path.rename"])
def test_a_kill_during_a_snapshot_leaves_nothing_that_passes_for_one(store, tmp_path, pause_before):
    script = f"""
        import os, pathlib, sys, emberstore as es
        store = es.Store(sys.argv[1] + "/killed")
        store.table("t", 4).lookup(range(100))
        {pause_before} = lambda *_: (print("paused", flush=True), sys.stdin.read())
        store.snapshot(sys.argv[1] + "/out/s")
    """
    (tmp_path / "out").mkdir()
    with python(script, tmp_path, stdin=-1) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            (draft,) = (tmp_path / "out").iterdir()
            store.snapshot(tmp_path / "out/other")
            assert any(draft.iterdir())  # a live writer's draft is left alone
        finally:
            process.kill()
    assert "never finished" in tools.verify(draft).problems[0]
    with pytest.raises(es.CorruptionError, match="never finished"):
        store.restore(draft)
    store.snapshot(tmp_path / "out/s")
    assert sorted(folder.name for folder in (tmp_path / "out").iterdir()) == ["other", "s"]


def test_a_failed_snapshot_leaves_nothing_and_the_base_stands(store, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    store.table("t", 4).lookup([1])
    store.snapshot(tmp_path / "out/0")
    store["t"].delete([1])
    store.commit()  # so that only the snapshot has anything to sync
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(es.StorageError, match="No space left"):
            store.snapshot(tmp_path / "out/1", base=tmp_path / "out/0")
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["0"]
    store.snapshot(tmp_path / "out/1", base=tmp_path / "out/0")
    assert tools.verify(tmp_path / "out/1").ok
