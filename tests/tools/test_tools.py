"""Export, import, inspect and verify, as functions and as the command."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import emberstore as es
from emberstore import tools
from emberstore.tools.cli import main
from tests.support import EDGE_IDS, column, contents, files_in, flip_bit, public_data

WITH_STATE = ["parquet", "arrow", "npz", "csv", "tsv", "csv.gz"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in the test's folder. Gives its output, or its error if it is to fail."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status and "--json" not in line else out

    return run


@pytest.fixture
def trained(store, clock):
    """An open store whose last commit has rows of counts 1 to 7, used a day apart."""
    table = store.table("t", 3, capacity=2, optimizer=es.optim.Adam(0.1), max_cold_secs=10**7)
    for times, row_id in enumerate(EDGE_IDS, 1):
        clock.now += 86_400
        table.update([row_id], table.lookup([row_id] * times)[:1])
    store.commit(12)
    return table


def vectors_of(table):
    return {row_id: row["vector"] for row_id, row in contents(table).items()}


@pytest.mark.parametrize("suffix", [*WITH_STATE, "txt", "vec.gz"])
def test_every_export_imports_back(trained, command, suffix):
    expected = vectors_of(trained)
    trained.lookup([99])  # the store is still training, and this is not committed
    assert "7 rows" in command(f"export store out.{suffix}")
    assert "7 rows" in command(f"import out.{suffix} copy --table u")
    with es.Store("copy") as copy:
        assert (vectors_of(copy["u"]), copy.changed_since_commit) == (expected, False)


@pytest.mark.parametrize("suffix", WITH_STATE)
def test_an_export_with_state_trains_on_as_the_original_does(trained, clock, command, suffix):
    command(f"export store out.{suffix} --with-state")
    command(f"import out.{suffix} copy --table t")
    with es.Store("copy", clock=clock) as copy:
        assert contents(copy["t"]) == contents(trained)
        if "sv" not in suffix:  # text has no room for the rules or Adam's step number
            for table in (copy["t"], trained):
                table.update([0, 5], table.lookup([0, 5]))
        assert contents(copy.table("t", optimizer=es.optim.Adam(0.1))) == contents(trained)


def test_export_filters_narrows_and_follows_a_chain(trained, store, command):
    store.snapshot("full")
    trained.delete([2**53])
    store.snapshot("delta", base="full")
    report = json.loads(
        command("export delta out --format parquet --min-count 5 --dtype float16 --json")
    )
    ids = [2**53 + 1, 2**63 - 1]
    exported = pq.read_table("out")
    assert (report["rows"], exported.column_names) == (2, ["id", "vector"])
    assert exported["id"].to_pylist() == ids
    values = exported["vector"].combine_chunks().flatten().to_numpy()
    np.testing.assert_array_equal(values, trained.lookup(ids).astype("f2").ravel(), strict=True)


def test_export_overwrites_only_with_force(trained, command, tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    assert "--force" in command("export store out.csv", 1)
    assert (tmp_path / "out.csv").read_text() == "mine"
    command("export store out.csv --force")
    assert (tmp_path / "out.csv").read_text().startswith("id,vector_0")


def parse_plainly(path):
    """Keys and float64 vectors of a public file, without the library."""
    data = path.read_bytes()
    if path.suffix == ".bin":
        head, rest = data.split(b"\n", 1)
        rows, size = {}, 4 * int(head.split()[1])
        while rest:
            word, rest = rest.split(b" ", 1)
            rows[word], rest = np.frombuffer(rest[:size], "<f4"), rest[size:]
        return rows
    lines = [line.split() for line in data.splitlines()][0 if "glove" in path.name else 1 :]
    return {cells[0]: [float(cell) for cell in cells[1:]] for cells in lines}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name",
    [
        "karate.emb",
        "test_glove.txt",
        "lee_fasttext.vec",
        "euclidean_vectors.bin",
        "high_precision.kv.txt",
    ],
)
def test_public_files_import_with_the_right_values(store, name, dtype):
    path = public_data(f"vectors/{name}")
    rows = parse_plainly(path)
    assert tools.import_table(path, store, table="t", dtype=dtype).rows == len(rows)
    ids = list(map(int, rows)) if name == "karate.emb" else es.hash_ids(list(rows))
    np.testing.assert_array_equal(
        store["t"].lookup(ids), np.array(list(rows.values()), dtype), strict=True
    )


def test_words_stay_through_training_snapshots_and_deltas(command, tmp_path):
    words = [f"w{n}é" for n in range(3000)] + ["2024"]
    text = "".join(f"{word} {n} 0.5\n" for n, word in enumerate(words))
    (tmp_path / "in.txt.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "more.txt").write_text("late 7 7\nw1é 8 8\n")
    command("import in.txt.gz store --table t")
    with es.Store("store") as store:
        table = store.table("t", optimizer=es.optim.Adagrad(0.5))
        table.update(es.hash_ids(["2024"]), [[1, 1]])
        store.snapshot("0")
        tools.import_table("more.txt", store, table="t", merge=True)
        store.snapshot("1", base="0")
        table.delete(es.hash_ids(["w0é"]))
        table.assign([5], [[5, 5]])
        store.snapshot("2", base="1")
    assert not list((tmp_path / "2").glob("*words*"))
    command("merge 2 merged")
    with es.Store("replica") as replica:
        replica.restore("merged")
    expected = {word: [n, 0.5] for n, word in enumerate(words[:-1]) if n}
    expected |= {"2024": [2999.5, 0], "late": [7, 7], "w1é": [8, 8], None: [5, 5]}
    for source in ("store", "2", "replica"):
        command(f"export {source} out.parquet --force")
        rows = pq.read_table("out.parquet").to_pydict()
        assert dict(zip(rows["word"], rows["vector"], strict=True)) == expected
    assert tools.inspect("replica").tables["t"].words == len(words) + 1


def test_a_matrix_is_keyed_by_row_and_usable_at_once_under_admission(store, tmp_path):
    matrix = np.arange(12.0).reshape(4, 3)
    np.save(tmp_path / "m.npy", matrix)
    rules = {"admission": es.admit.MinCount(5), "optimizer": es.optim.Adagrad(1), "padding_id": 0}
    table = store.table("t", 3, **rules)
    table.lookup([2, 2, 9])
    report = tools.import_table(tmp_path / "m.npy", store, table="t")
    assert (report.rows, report.dtype, len(report.notes)) == (3, "float32", 1)
    table.update([3], [[1, 1, 1]])
    assert table.lookup(range(4)).tolist() == [[0, 0, 0], [3, 4, 5], [6, 7, 8], [8, 9, 10]]
    assert (column(table, "count", [2]), table.stats().waiting) == ([3], 1)


def test_a_table_with_rows_needs_replace_or_merge(trained, store, tmp_path):
    file, before = tmp_path / "in.csv", contents(trained)
    file.write_text("id,a,b,c\n-1,1,2,3\n50,4,5,6\n")
    store.snapshot(tmp_path / "0")
    with pytest.raises(ValueError, match="has 7 rows"):
        tools.import_table(file, store, table="t")
    tools.import_table(file, store, table="t", merge=True)
    after = contents(trained)
    assert {i for i in after if after[i] != before.get(i)} == {-1, 50}
    assert (after[-1]["vector"], after[-1]["count"], after[-1]["exp_avg"]) == (
        [1, 2, 3],
        2,
        [0] * 3,
    )
    store.snapshot(tmp_path / "1", base=tmp_path / "0")

    file.write_text("id,a\n8,0.5\n")
    with pytest.raises(ValueError, match="has dim 3"):
        tools.import_table(file, store, table="t", merge=True)
    tools.import_table(file, store, table="t", replace=True)
    assert (vectors_of(trained), trained.optimizer) == ({8: [0.5]}, es.optim.Adam(0.1))
    store.snapshot(tmp_path / "2", base=tmp_path / "1")
    store.restore(tmp_path / "1")
    assert contents(trained) == after
    store.restore(tmp_path / "2")
    assert vectors_of(trained) == {8: [0.5]}


@pytest.fixture
def small_batches(monkeypatch):
    for module in ("lines", "source", "word2vec"):
        monkeypatch.setattr(f"emberstore.format.exchange.{module}.CHUNK_BYTES", 200)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("mode", ["--merge", "--replace"])
@pytest.mark.parametrize(
    ("last", "cause"), [("500 1 2 x", "'x'"), ("7 1 2 3", "key 7 has appeared")]
)
def test_a_fault_on_the_last_line_imports_nothing(
    trained, store, command, tmp_path, mode, last, cause
):
    store.close()
    before = files_in(store.path)
    (tmp_path / "in.txt").write_text("".join(f"{n} 1 2 3\n" for n in range(200)) + last)
    for target in ("store", "new"):
        error = command(f"import in.txt {target} --table t {mode}", 1)
        assert "in.txt, line 201" in error
        assert cause in error
    assert (files_in(store.path), (tmp_path / "new").exists()) == (before, False)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(("choice", "offset"), [("first", 0), ("last", 90)])
def test_repeated_keys_keep_the_chosen_row(store, tmp_path, choice, offset):
    lines = [f"w{n % 30} {n} {copy}\n" for n in range(120) for copy in (0, 90)]
    (tmp_path / "in.txt").write_text("".join(lines))
    report = tools.import_table(tmp_path / "in.txt", store, table="t", duplicates=choice)
    assert (report.rows, report.words, len(contents(store["t"]))) == (30, 30, 30)
    found = store["t"].lookup(es.hash_ids([f"w{n}" for n in range(30)]))
    assert found.tolist() == [[n + offset, offset] for n in range(30)]


def test_an_import_says_what_it_understood_and_a_dry_run_stops_there(capsys, tmp_path):
    (tmp_path / "in.csv").write_text("item,e0,e1,price\n101,0.5,2,9.5\n205,1,3,8.5\n")
    line = ["import", str(tmp_path / "in.csv"), str(tmp_path / "store"), "--table", "t"]
    for flags, last in [(["--dry-run"], "nothing was imported"), ([], "imported 2 rows of dim 2")]:
        assert main(line + flags) == 0
        out, err = capsys.readouterr()
        *understood, done = (" ".join(line.split()) for line in out.splitlines())
        assert understood == [
            "reading 1 file as csv",
            "key column 'item', as integers (they are text; --keys word takes them as words)",
            "vector columns 'e0', 'e1'",
            "dim 2",
            "first row 101 [0.5, 2]",
        ]
        assert (done.startswith(last), err) == (True, "note: columns not read: 'price'\n")
        assert (tmp_path / "store").exists() == (not flags)


def test_a_suggested_delimiter_can_be_pasted_into_a_shell(command, tmp_path):
    (tmp_path / "in.txt").write_text("7|5 1 2\n9|3 4 6\n")
    advice = "--delimiter '|' for the first, or --delimiter ' ' for"
    assert advice in command("import in.txt store --table t", 1)


def test_a_dry_run_needs_no_lock_and_words_stay_text(trained, command, tmp_path):
    np.save("m.npy", np.ones((1, 2)))
    (tmp_path / "words.txt").write_text("\x1b[2J\n")
    line = "import m.npy store --table t --keys-file words.txt --dry-run"
    assert "\x1b" not in command(line)
    report = json.loads(command(f"{line} --json"))
    assert (report["rows"], report["understood"]["first_key"]) == (0, "\x1b[2J")


def test_a_key_that_two_parts_have_names_the_second(command, tmp_path):
    (tmp_path / "parts").mkdir()
    for name in ("9.csv", "10.csv"):
        (tmp_path / "parts" / name).write_text("id,x\n7,0.5\n")
    assert "10.csv, line 2: the key 7 has" in command("import parts store --table t", 1)


def test_state_that_does_not_fit_is_refused_with_the_way_out(trained, command):
    command("export store out.parquet --with-state")
    with es.Store("other") as other:
        other.table("t", 3, optimizer=es.optim.Adagrad())
    assert "--no-state" in command("import out.parquet other --table t", 1)
    command("import out.parquet other --table t --no-state")
    with es.Store("other") as other:
        assert vectors_of(other["t"]) == vectors_of(trained)


@pytest.mark.parametrize("source", ["store", "snapshot"])
def test_inspect_reports_the_spread_of_counts_and_idle_times(trained, store, command, source):
    store.snapshot("snapshot")
    report = json.loads(command(f"inspect {source} --json"))
    table = report["tables"]["t"]
    assert (report["kind"], report["step"], table["rows"], table["updates"]) == (source, 12, 7, 7)
    assert {k: n for k, n in table["counts"].items() if n} == {"1": 1, "2-9": 6}
    assert {k: n for k, n in table["idle"].items() if n} == {"<1min": 1, "1d-7d": 6}
    assert 0 < table["size_bytes"] <= report["size_bytes"]
    text = command(f"inspect {source}")
    assert all(part in text for part in ("Adam(lr=0.1", "max_cold_secs", "count 2-9", "85.7%"))
    assert "count 2-9" not in command(f"inspect {source} --no-spread")


@pytest.mark.parametrize("kind", ["*.sst", "MANIFEST-*", "manifest.*", "extra.*"])
def test_verify_names_damage_in_any_live_commit_of_a_store(store, command, kind):
    store.table("t", 8).lookup(range(5000))
    store.commit(extra=[1], keep="old")
    store["t"].lookup([1])
    store.commit()
    assert "10,000 rows" in command("verify store")
    file = min((store.path / "commits").rglob(kind))
    flip_bit(file)
    assert str(file) in command("verify store", 1)
    report = json.loads(command("verify store --json", 1))
    assert (report["ok"], len(report["problems"])) == (False, 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("inspect nowhere", 1, "no store or snapshot at"),
        ("verify nowhere", 1, "no store or snapshot at"),
        ("merge store out", 1, "no snapshot at"),
        ("export store out.csv --table u", 1, "choose one with --table"),
        ("export store out.xyz", 1, "--format"),
        ("export store out.csv --dtype int8", 1, "dtype must be"),
        ("import absent.csv new --table t", 1, "absent.csv: No such file"),
        ("import odd.csv store --table t", 1, "open in another writer"),
        ("import odd.csv new --table a/b", 1, "table must be"),
        ("import odd.csv new --table t --merge --replace", 1, "--replace or --merge, not both"),
        ("import odd.csv new --table t", 1, r"\x1b[2J"),
        ("import odd.csv new", 2, "--table"),
        ("frobnicate", 2, "No such command"),
    ],
)
def test_an_error_is_one_plain_line(trained, command, tmp_path, line, status, message):
    (tmp_path / "odd.csv").write_text("word,a\n\x1b[2J,1\n\x1b[2J,2\n")
    error = command(line, status)
    assert error.startswith("error: ")
    assert message in error
    assert error[:-1].isprintable()


def test_python_dash_m_runs_the_command(tmp_path):
    pq.write_table(pa.table({"id": [1], "vector": [[0.5]]}), tmp_path / "in.parquet")
    arguments = ["import", tmp_path / "in.parquet", tmp_path / "store", "--table", "t", "--json"]
    first, second = (
        subprocess.run([sys.executable, "-m", "emberstore", *arguments], capture_output=True)
        for _ in range(2)
    )
    assert (first.returncode, json.loads(first.stdout)["rows"], first.stderr) == (0, 1, b"")
    assert (second.returncode, second.stdout, second.stderr.count(b"\n")) == (1, b"", 1)


def test_an_import_keeps_the_commit_that_training_resumes_from(trained, store, command, tmp_path):
    committed = contents(trained)
    trained.lookup([99])
    store.close()
    (tmp_path / "in.txt").write_text("cat 1 1\n")
    command("import in.txt store --table words")
    with es.Store("store") as reopened:
        assert (len(reopened["words"]), reopened.changed_since_commit) == (1, True)
        reopened.rollback()
        assert contents(reopened["t"]) == committed


def test_merging_into_a_vocabulary_keeps_it_and_asks_what_numbers_are(command, tmp_path):
    (tmp_path / "a.txt").write_text("cat 1 1\n2024 2 2\n")
    (tmp_path / "b.txt").write_text("2024 7.5 7\n")
    command("import a.txt store --table t")
    with es.Store("store") as store:
        store["t"].delete(es.hash_ids(["cat", "2024"]))
    assert "--keys word" in command("import b.txt store --table t --merge", 1)
    command("import b.txt store --table t --merge --keys word")
    table = tools.inspect("store").tables["t"]
    assert (table.rows, table.words) == (1, 2)


@pytest.mark.parametrize("marker", ["NaN", "#N/A", "null"])
def test_a_missing_key_does_not_turn_ids_into_words(command, tmp_path, marker):
    (tmp_path / "keys=a.csv").write_text(f"id,v0,v1\n1,2,3\n{marker},3,4\n")
    (tmp_path / "empty").mkdir()
    assert "keys=a.csv, line 3" in command("import keys=a.csv empty --table t", 1)
    (tmp_path / "keys=a.csv").write_text("id,v0,v1\n1,2,3\n1,3,4\n")
    command("import keys=a.csv empty --table t", 1)
    assert not any((tmp_path / "empty").iterdir())
