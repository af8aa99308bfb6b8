"""`emberstore plan`: its predictions, the files that it reads, and what it says."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emberstore as es
from benchmarks import traces
from benchmarks.budget import Tables
from benchmarks.workload import Workload
from emberstore import tools
from emberstore.format.exchange import TraceReader, source
from emberstore.tools.cli import main
from tests.support import public_data

SMALL = Workload(rows=40_000, batch=532)
ALICE, BOB = es.hash_ids(["alice", "bob"]).tolist()


def saved(path, content):
    if isinstance(content, np.ndarray):
        with path.open("wb") as file:
            np.save(file, content)
    elif isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def batches_in(path, columns=(), batch=2, shared_ids=True, **options):
    reader = TraceReader(path, columns, batch, shared_ids, **options)
    return [ids.tolist() for ids in reader.batches(lambda *_: None)]


def trained(table, batches):
    for ids in batches:
        table.update(ids, np.ones_like(table.lookup(ids)))
    return table.stats()


@pytest.mark.parametrize(
    "trace", [traces.zipf(SMALL, 200), traces.jumping(SMALL, 200, 50)], ids=["zipf", "jumping"]
)
def test_the_prediction_matches_a_real_table(trace, store, tmp_path):
    path = saved(tmp_path / "ids.npy", np.concatenate(trace.batches))
    shape = {"dim": 5, "dtype": "float64", "optimizer": es.optim.Adam()}
    plan = tools.plan(path, batch=SMALL.batch, capacities=["1MiB", 1500, 10**5], **shape)
    for point, capacity in zip(plan.capacities, [1500, "1MiB", 10**5], strict=True):
        stats = trained(store.table(f"t{capacity}", capacity=capacity, **shape), trace.batches)
        assert (point.rows, plan.distinct_ids) == (stats.capacity_rows, stats.rows)
        assert plan.lookups == stats.hits + stats.misses
        assert point.rereads == pytest.approx(stats.disk_reads, rel=0.02)
        assert point.hit_rate == pytest.approx(stats.hit_rate, abs=0.005)
        assert point.repeat_hit_rate == pytest.approx(
            stats.hits / (stats.hits + stats.disk_reads), abs=0.005
        )
        if stats.demotions:
            assert 0.95 * point.cache_bytes < stats.cache_bytes <= point.cache_bytes


def test_the_prediction_matches_a_real_table_on_a_click_log(store):
    path = public_data(traces.CRITEO)
    trace = traces.criteo(path.parents[1])
    plan = tools.plan(path, columns="15-40", batch=32, capacities=trace.capacity)
    table = store.table("t", 1, capacity=trace.capacity, optimizer=es.optim.SGD(0.1))
    stats = trained(table, trace.batches)
    assert (plan.distinct_ids, plan.lookups) == (stats.rows, stats.hits + stats.misses)
    assert plan.capacities[0].rereads == pytest.approx(stats.disk_reads, rel=0.02)


def test_a_sample_estimates_the_whole(tmp_path):
    trace = traces.zipf(Workload(rows=200_000, batch=2000), 300)
    path = saved(tmp_path / "ids.npy", np.stack(trace.batches))
    whole, part = (tools.plan(path, batch=1, capacities=20_000, max_ids=n) for n in (10**6, 15_000))
    assert (whole.sampled_one_in, part.sampled_one_in) == (1, 8)
    assert "estimated from 1 id in 8" in part.notes
    assert part.lookups == whole.lookups
    assert part.distinct_ids == pytest.approx(whole.distinct_ids, rel=0.03)
    assert part.capacities[0].rereads == pytest.approx(whole.capacities[0].rereads, rel=0.06)


def test_columns_are_features_unless_they_share_ids(tmp_path):
    path = saved(tmp_path / "edges.csv", "from,to\n1,2\n2,1\n")
    assert tools.plan(path, columns=["from", 2]).distinct_ids == 4
    assert tools.plan(path, columns="1-2", shared_ids=True).distinct_ids == 2


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("5\n6\n\n5", (), [[5, 6], [5]]),
        (gzip.compress(b"id\r\n5\r\n6\r\n", mtime=0), (), [[5, 6]]),
        (f"{2**64 - 1}\n{2**63}\n{-(2**63)}\n", (), [[-1, -(2**63)], [-(2**63)]]),
        ("alice\n bob \n+7\n7.0\n", (), [[ALICE, BOB], [7, 7]]),
        ("user,item\n1,\n,4\n5,6\n", ("item", "user"), [[1, 4], [6, 5]]),
        ("user,item\nalice,bob\n", ("item",), [[BOB]]),
        ("user,item\n1,2\n", ("2",), [[2]]),
        ('Clicks;\n\nuser;note\n1;"a;\nb"\n2;c\n', ("user",), [[1, 2]]),
        ("user\titem\n1\t2\n".encode("utf-16"), ("item",), [[2]]),
        ("0\t\t\n1\t\t9\n0\t8\t7\n", ("2-3",), [[9], [8, 7]]),
        ("1::20::5\n2::30::4\n", ("2",), [[20, 30]]),
        ("1\nNaN\nnan\nNULL\nNA\n\\N\n2\nalice\n", (), [[1], [], [], [2, ALICE]]),
        ("# edges\n1 2\n 3   4\n5 6\n", ("2",), [[2, 4], [6]]),
        (np.array([2**64 - 1, 3], np.uint64), (), [[-1, 3]]),
        (np.array([[1, 2], [3, 4], [5, 6]], ">i2"), (), [[1, 2, 3, 4], [5, 6]]),
        (np.asfortranarray([[1, 2], [3, 4]]), ("2",), [[2, 4]]),
        (np.array([["alice", ""], ["bob", "3"]]), (), [[ALICE, BOB, 3]]),
        ({"a": [1, None, 3], "b": [0.5] * 3}, ("a",), [[1], [3]]),
        ({"a": [1.0, float("nan"), None, 4.0]}, (), [[1], [4]]),
        ({"a": [[1, 2], None, [], [None, 3]]}, (), [[1, 2], [3]]),
        ({"a": pa.array(["bob", None, "alice"]).dictionary_encode()}, (), [[BOB], [ALICE]]),
        ({"a": [None, None], "b": ["", ""], "c": [1, 2]}, ("1-3",), [[1, 2]]),
    ],
)
def test_files_are_read(content, columns, expected, tmp_path):
    assert batches_in(saved(tmp_path / "trace", content), columns) == expected


@pytest.mark.parametrize("form", ["text", "parquet"])
@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ("user,item", ("user", "item")),
        ("1,2", ("user", "item")),
        ("C1-C3", ("C1", "C2", "C3")),
        ("USER", ("user",)),
        ("c3, 1-2", ("C3", "user", "item")),
        ("ad-id,c2-ad-id", ("ad-id", "C2", "C3")),
    ],
)
def test_columns_are_names_in_any_case_numbers_lists_and_ranges(form, columns, names, tmp_path):
    table = {"user": [1, 2], "item": [11, 12], "C1": "ae", "C2": "bd", "C3": "cf", "ad-id": "gh"}
    text = "".join(
        f"{','.join(map(str, r))}\n" for r in [table, *zip(*table.values(), strict=True)]
    )
    path = saved(tmp_path / "t", text if form == "text" else {k: [*v] for k, v in table.items()})
    plan = tools.plan(path, columns=columns)
    assert (plan.columns, plan.lookups) == (names, 2 * len(names))


def test_words_for_a_missing_value_are_ids_if_every_cell_is_a_word(tmp_path):
    path = saved(tmp_path / "trace", "alice\nNA\n")
    assert batches_in(path, keys="word") == [[ALICE, *es.hash_ids(["NA"])]]


def test_options_settle_what_a_file_leaves_open(tmp_path):
    path = saved(tmp_path / "trace", 'a,b\nwho "x\nalice 007\nbob 7\n')
    options = {"delimiter": " ", "header": True, "skip_lines": 1, "quoted": False}
    assert batches_in(path, ("2",), **options) == [[7, 7]]
    assert batches_in(path, ("2",), keys="word", **options) == [es.hash_ids(["007", "7"]).tolist()]


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1), st.integers(1, 9), st.data())
def test_batches_do_not_depend_on_how_a_file_is_cut(tmp_path, examples, batch, data):
    table = pa.table({"ids": pa.array(examples, pa.list_(pa.int8()))})
    with pa.ipc.new_file(tmp_path / "trace", table.schema) as file:
        file.write_table(table, data.draw(st.integers(1, 9)))
    parts = (examples[start : start + batch] for start in range(0, len(examples), batch))
    expected = [[row_id for example in part for row_id in example] for part in parts]
    assert batches_in(tmp_path / "trace", batch=batch) == expected


def test_a_fault_past_the_first_piece_names_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 64)
    with pytest.raises(ValueError, match=r"row 101: 0\.5 in column"):
        tools.plan(saved(tmp_path / "trace", np.append(np.arange(100), 0.5)))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b\n1,2\n", {}, r"columns= which hold the ids.* 1 \('a'\), 2 \('b'\)"),
        ("a,b\n1,2\n", {"columns": "c"}, "no column 'c'"),
        ("a,b\n1,2\n", {"columns": "2-3"}, "no column '2-3'"),
        ("a,a\n1,2\n", {"columns": "a"}, "several columns are named 'a'"),
        ("a,b\n1,\n", {"columns": "b"}, "no id in column b"),
        ("a,b\n1,2\n3\n4,5\n", {"columns": "a"}, "line 3: the line has 1 cells, not 2"),
        ("1\n1.23E+18\n", {}, "line 2: '1.23E.18' in column '1' is not a 64-bit integer"),
        ("1\nx\n", {"keys": "integer"}, "line 2: 'x'"),
        ({"a": [1.0, 2.0**60]}, {}, "row 2: .* has lost digits"),
        ({"a": [True]}, {}, "holds bool"),
        (np.array([{}]), {}, "pickled"),
        (np.zeros((1, 1, 1), int), {}, r"shape \(1, 1, 1\)"),
        (np.zeros(0, int), {}, "no id in the whole file"),
        (gzip.compress(b"1\n2\n" * 9999, mtime=0)[:-9], {}, "cut short"),
        (b"PAR1\x15 and no more", {}, "cut short"),
        (b"PK\x03\x04", {}, "not text, Parquet"),
        ("1\n", {"batch": 0}, "batch must be from 1"),
        ("1\n", {"capacities": "1B"}, "at least one row"),
        ("1\n", {"capacities": [0]}, "capacity must be"),
        ("1\n", {"optimizer": "lion"}, "optimizer must be one of"),
        ("1\n", {"delimiter": ";;"}, "delimiter must be"),
    ],
)
def test_bad_input_is_named(content, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tools.plan(saved(tmp_path / "trace", content), **options)


def test_a_trace_that_grows_meanwhile_is_refused(tmp_path):
    path = saved(tmp_path / "trace", {"a": [1, 2]})
    with pytest.raises(ValueError, match="changed while"):
        tools.plan(path, progress=lambda *_: saved(path, {"a": [1, 2, 3]}))


def test_the_command(tmp_path, capsys):
    path = saved(tmp_path / "log.csv", "n,\x1b[2Jitem\n" + "0,1\n0,2\n0,3\n" * 2)
    line = ["plan", str(path), "--columns", "2", "--batch", "3", "--dim", "8", "--optimizer", "sgd"]
    line += ["--header", "--capacity", "2", "--capacity", "1KiB"]
    assert main([*line, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["lookups"], report["distinct_ids"], report["best_hit_rate"]) == (6, 3, 0.5)
    assert [point["rereads"] for point in report["capacities"]] == [1, 0]
    assert main(line) == 0
    out, err = capsys.readouterr()
    assert r"column \x1b[2Jitem" in out
    memory = str(2 * report["row_bytes"])
    assert out.splitlines()[-2].split() == ["2", "66.7%", memory, "B", "33.3%", "66.7%", "1", "0.5"]
    assert "below 3 rows the largest batch does not fit" in err
    assert main(line[:2]) == 1
    assert "say with --columns" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("5\n", "", "1 lookup in 1 batch of 2, from column 1\n1 distinct id: its first"),
        (np.arange(3), "", "3 lookups in 2 batches of 2, from the whole file\n3 distinct ids"),
        (np.eye(2, dtype=int), "--columns 1-2", "4 lookups in 1 batch of 2, from columns 1, 2\n"),
        ("all,b\n1,2\n", "--columns all", "1 lookup in 1 batch of 2, from column all\n"),
    ],
)
def test_the_summary_words_its_counts_and_columns(content, flags, expected, tmp_path, capsys):
    path = saved(tmp_path / "trace", content)
    assert main(["plan", str(path), "--batch", "2", *flags.split()]) == 0
    assert capsys.readouterr().out.startswith(expected)


def test_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    path, plot = saved(tmp_path / "trace", np.arange(500) % 70), tmp_path / "plan.svg"
    plan = tools.plan(path, batch=10, plot=plot)
    assert f"at {plan.row_bytes} bytes a row" in plot.read_text()
    with pytest.raises(FileExistsError):
        tools.plan(path, plot=plot)


@pytest.mark.parametrize(
    ("shape", "row_bytes"),
    [
        ({"dtype": "float16"}, 50 + 128 + 256),
        ({"dtype": "bfloat16", "state_dtype": "bfloat16"}, 50 + 128 + 128),
        ({"dtype": "int8"}, 50 + 72),
        ({"dtype": "int4"}, 50 + 40),
    ],
)
def test_narrow_rows(shape, row_bytes, tmp_path):
    plan = tools.plan(saved(tmp_path / "trace", np.arange(9)), capacities="1MiB", **shape)
    optimizer = None if "int" in shape["dtype"] else es.optim.Adagrad()
    with es.Store() as store:
        stats = store.table("t", 64, capacity="1MiB", optimizer=optimizer, **shape).stats()
    assert (plan.row_bytes, plan.capacities[0].rows) == (row_bytes, stats.capacity_rows)
    assert plan.state_dtype == (optimizer and shape.get("state_dtype", "float32"))


@pytest.mark.parametrize("batch", [1, 3, 64])
def test_batches_by_column_are_the_same_batches(batch, tmp_path):
    columns = {
        "a": [n if n % 3 else None for n in range(50)],
        "b": [[n] * (n % 4) for n in range(50)],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "trace", row_group_size=7)
    reader = TraceReader(path, ("a", "b"), batch, shared_ids=True)
    assert [
        [ids.tolist() for ids in each] for each in reader.batches_by_column(lambda *_: None)
    ] == [
        [
            [n for n in columns["a"][start : start + batch] if n is not None],
            [n for bag in columns["b"][start : start + batch] for n in bag],
        ]
        for start in range(0, 50, batch)
    ]


def test_a_budget_is_predicted_for_a_table_for_each_column(tmp_path):
    steps = list(Tables(count=4, largest=20_000, batch=256).steps(150))
    names, memory = "abcd", {"memory": "2MiB", "disk_buffer": "1MiB"}
    path = saved(tmp_path / "trace", dict(zip(names, np.concatenate(steps, axis=1), strict=True)))
    plan = tools.plan(path, columns=[*names], batch=256, **memory)
    with es.Store(**memory) as store:
        tables = [store.table(name, 64, optimizer=es.optim.Adagrad()) for name in names]
        for step in steps:
            stats = [trained(table, [ids]) for table, ids in zip(tables, step, strict=True)]
    (budget,), (merged,) = plan.budgets, plan.capacities
    assert budget.rows == merged.rows == 2**20 // 562
    assert budget.rereads == pytest.approx(sum(each.disk_reads for each in stats), rel=0.1)
    assert [(t.column, t.distinct_ids) for t in budget.tables] == [
        (name, each.rows) for name, each in zip(names, stats, strict=True)
    ]
    for table, each in zip(budget.tables, stats, strict=True):
        assert table.rows == pytest.approx(each.cached_rows, abs=0.2 * budget.rows)
        assert table.hit_rate == pytest.approx(each.hit_rate, abs=0.05)


def test_the_command_shows_each_share(tmp_path, capsys):
    path = saved(tmp_path / "log.csv", "user,item\n" + "1,1\n1,2\n1,3\n" * 2)
    line = ["plan", str(path), "--columns", "user", "--columns", "item", "--batch", "3"]
    assert main([*line, "--memory", "8MiB", "--dtype", "float16", "--state-dtype", "bfloat16"]) == 0
    out = capsys.readouterr().out
    assert "306 bytes a cached row: dim 64, float16, Adagrad with bfloat16 state" in out
    assert "memory 8.0 MiB: 2.0 MiB of disk_buffer, and 20,560 rows for 2 tables" in out
    assert out.splitlines()[-2].split() == ["item", "3", "3", "918", "B", "50.0%", "0"]
    assert main([*line, "--memory", "8MiB", "--memory", "1TiB", "--shared-ids", "--json"]) == 0
    budgets = json.loads(capsys.readouterr().out)["budgets"]
    assert [[(t["column"], t["rows"]) for t in b["tables"]] for b in budgets] == [
        [("user+item", 3)]
    ] * 2
    for flags, cause in (("--memory 1KiB", "memory must be"), ("--disk-buffer 1MiB", "part of")):
        assert main([*line, *flags.split()]) == 1
        assert cause in capsys.readouterr().err
