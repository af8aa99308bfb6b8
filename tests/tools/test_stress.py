"""The stress tool: small runs, for correctness only, and proof that its check can fail."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

import emberstore as es
from emberstore import tools
from emberstore.tools import StressOptions, display
from emberstore.tools.cli import main
from emberstore.tools.stressing import checking, gauges, workload
from emberstore.tools.stressing.options import TRAFFICS
from emberstore.tools.stressing.reference import OPTIMIZERS
from emberstore.tools.stressing.run import needed_bytes
from emberstore.tools.stressing.workload import BatchSampler, SyntheticRows, shuffled, zipf_ranks
from tests.support import ROOT

SMALL = {"rows": 3000, "dim": 5, "capacity": 200, "steps": 12, "batch": 300, "commit_every": 5}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SMALL.items())
UPKEEP = "--delta-every 5 --expire-after 2 --evict-every 3"
IDS = SyntheticRows(3000, 5, seed=0).ids(np.arange(3000))
BATCHES = [BatchSampler(StressOptions(**SMALL)).batch(step) for step in range(1, 13)]
UNTRAINED = np.delete(IDS, np.concatenate(BATCHES))
KEY = np.uint64(7)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder. Partitions and buffers are made small, so that a run has many."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(checking, "_PARTITION_BYTES", 30_000)
    monkeypatch.setattr(checking, "_REPLAY_BYTES", 5_000)
    monkeypatch.setattr(checking, "_BUFFER_EVENTS", 1000)
    monkeypatch.setattr(workload, "_MAX_BUILD_BATCH", 700)
    return tmp_path / "scratch"


@pytest.fixture
def command(capsys):
    def run(line="", status=0):
        assert main(f"stress {FLAGS} {line}".split()) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("kind", TRAFFICS)
def test_each_traffic_leaves_every_row_right(command, scratch, kind, prefetch):
    report = json.loads(command(f"--traffic {kind} --prefetch {prefetch} --json").out)
    assert report["ok"]
    assert (report["check"]["rows"], report["check"]["steps"]) == (3000, 12)
    assert report["speed"]["disk_read_rate"] > 0
    assert (report["path"], list(scratch.iterdir())) == (None, [])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_matches_its_reference_bit_for_bit(optimizer):
    assert tools.stress(**SMALL, optimizer=optimizer).check.problems == []


@pytest.mark.parametrize(
    "types",
    [
        "--dtype float16 --optimizer rowwise_adagrad --dim 19",
        "--dtype bfloat16 --state-dtype bfloat16 --optimizer rowwise_adam --dim 19",
        f"--state-dtype bfloat16 {UPKEEP}",
    ],
)
def test_narrow_types_match_their_reference_bit_for_bit(command, types):
    assert json.loads(command(f"{types} --json").out)["ok"]


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 1, "steps": 1, "batch": 1},
        {"rows": 7, "traffic": "scan", "scan_share": 1, "prefetch": 50},
        {"capacity": "1MiB", "commit_every": 0, "build_order": "sorted", "exponent": 1},
        {"capacity": 1, "threads": 2, "disk_buffer": "1MiB", "seed": 2**63 - 1, "warmup": 11},
    ],
)
def test_odd_runs_are_right_too(options):
    assert tools.stress(**SMALL | options).check.problems == []


@pytest.mark.parametrize(
    "options",
    [
        {"delta_every": 5},
        {"expire_after": 3, "evict_every": 2, "optimizer": "adam", "prefetch": 3},
        {"delta_every": 7, "expire_after": 1, "evict_every": 1, "traffic": "drift"},
        {"delta_every": 1, "expire_after": 4, "evict_every": 5, "capacity": 3000},
        {"delta_every": 99, "expire_after": 99, "evict_every": 99},
        {"delta_every": 1, "expire_after": 1, "evict_every": 1, "background": True, "prefetch": 2},
    ],
)
def test_deltas_and_expiry_leave_every_row_right(scratch, caplog, options):
    report = tools.stress(**SMALL | options)
    assert (report.check.problems, caplog.messages) == ([], [])
    assert report.restored is None or report.restored.rows == report.check.rows > 0
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("flag", ["", "--background"])
def test_deltas_and_evictions_are_those_of_a_plain_replay(command, flag):
    seen, deltas, evictions = dict.fromkeys(range(3000), 0), [], []
    for step, batch in enumerate(BATCHES, 1):
        seen |= dict.fromkeys(batch.tolist(), step)
        if step % 3 == 0:
            before, seen = len(seen), {row: at for row, at in seen.items() if step - at <= 2}
            evictions.append((step, before - len(seen)))
        if step in (5, 10, 12):
            deltas.append((step, sum(at > (step - 1) // 5 * 5 for at in seen.values())))
    report = json.loads(command(f"{UPKEEP} {flag} --json").out)
    assert [(call["step"], call["rows"]) for call in report["deltas"]] == deltas
    assert [(call["step"], call["rows"]) for call in report["evictions"]] == evictions
    assert report["check"]["rows"] == report["restored"]["rows"] == len(seen)
    assert f"right: all {len(seen)} rows restored from the deltas" in command(UPKEEP).out


@pytest.mark.parametrize(("owner", "name"), [(es.Table, "update"), (es.Table, "evict")])
def test_a_stall_in_a_step_or_in_upkeep_is_reported(monkeypatch, owner, name):
    now, real, real_lookup = [0.0], getattr(owner, name), es.Table.lookup

    def lookup(table, ids, train=True):
        now[0] += 2**-10
        return real_lookup(table, ids, train=train)

    def stalling(table, *arguments, **named):
        now[0] += 8 * (table.updates == 6)
        return real(table, *arguments, **named)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(es.Table, "lookup", lookup)
    monkeypatch.setattr(owner, name, stalling)
    report = tools.stress(**SMALL, expire_after=2, evict_every=3)
    assert report.longest_stall_secs == pytest.approx(8, abs=0.02)
    assert report.train_secs == 8 + 12 * 2**-10
    assert report.p99_step_ratio == pytest.approx(1 + 0.9 * 8 * 2**10 * (name == "update"))


def test_a_count_of_one_is_singular(command):
    out = command("--rows 1 --steps 1 --batch 1").out
    assert out.startswith("1 row of dim 5")
    assert "\n1 step of 1 id, " in out


def test_the_report_agrees_with_the_store_that_is_kept(path):
    stages = []
    report = tools.stress(path, **SMALL, status=stages.append)
    assert stages[1:3] == ["Building", "Training"]
    assert report.table_bytes == 3000 * 2 * 5 * 4
    assert report.peak_disk_bytes >= report.disk_bytes > report.table_bytes
    assert [(commit.step, commit.changed_rows) for commit in report.commits] == [
        (0, 3000),
        *((end, len(np.unique(BATCHES[start:end]))) for start, end in [(0, 5), (5, 10), (10, 12)]),
    ]
    assert not list(path.glob("emberstore-scratch-*"))
    with es.Store(path, read_only=True) as store:
        rows = store["stress"].scan().read_all().to_pydict()
    counts = Counter(IDS[np.concatenate(BATCHES)].tolist())
    assert dict(zip(rows["id"], rows["count"], strict=True)) == {i: counts[i] for i in IDS.tolist()}


def test_hit_rate_is_whole_when_all_rows_fit():
    speed = tools.stress(**SMALL | {"capacity": 3000}).speed
    assert (speed.hit_rate, speed.disk_read_rate) == (1, 0)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_only_the_stores_calls_are_timed(monkeypatch, prefetch):
    now = [0.0]

    def takes(owner, name, secs):
        real = getattr(owner, name)

        def slow(*arguments, **named):
            now[0] += secs
            return real(*arguments, **named)

        monkeypatch.setattr(owner, name, slow)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    for owner, name in [(BatchSampler, "batch"), (SyntheticRows, "grads"), (SyntheticRows, "ids")]:
        takes(owner, name, 1000)
    for name, secs in {"lookup": 1, "update": 2, "prefetch": 4, "assign": 8}.items():
        takes(es.Table, name, secs)
    takes(es.Store, "commit", 16)
    report = tools.stress(**SMALL, prefetch=prefetch)
    step_secs = 7 if prefetch else 3
    assert (report.speed.p50_step_secs, report.build_secs) == (step_secs, 5 * 8 + 16)
    assert report.train_secs == 12 * step_secs + 3 * 16
    assert prefetch or report.speed.ids_per_sec == 300 / 3


def test_the_tools_own_memory_does_not_follow_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "_BUFFER_EVENTS", 300)

    def peak_bytes(rows):
        options = StressOptions(**SMALL | {"rows": rows, "traffic": "drift", "steps": 2})
        (tmp_path / str(rows)).mkdir()
        tracemalloc.start()
        try:
            next(BatchSampler(options).build_batches())
            expected = checking.Expected(options, tmp_path / str(rows))
            expected.log_traffic(lambda *_: None)
            next(expected.partitions())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1000)  # compiles
    assert peak_bytes(10**9) < 2 * peak_bytes(10**4)


# The check can fail


@pytest.fixture
def failing(command):
    """Runs the command, which must fail. Gives the findings."""

    def run(line=""):
        report = json.loads(command(f"{line} --json", status=1).out)
        assert not report["ok"]
        return report["check"]

    return run


@pytest.fixture
def before_last_commit(monkeypatch):
    def install(tamper):
        real = es.Store.commit

        def commit(store, step):
            if step == SMALL["steps"]:
                tamper(store["stress"])
            real(store, step)

        monkeypatch.setattr(es.Store, "commit", commit)

    return install


def faults(check):
    return check["wrong_rows"], check["missing_rows"], check["extra_rows"]


def test_one_changed_bit_is_caught(before_last_commit, failing):
    def flip(table):
        vector = table.lookup(UNTRAINED[-1:], train=False)
        vector.view(np.uint32)[0, -1] ^= 1
        table.assign(UNTRAINED[-1:], vector)

    before_last_commit(flip)
    check = failing()
    assert faults(check) == (1, 0, 0)
    assert f"{UNTRAINED[-1]} has a wrong vector" in check["problems"][0]


def test_lost_optimizer_state_is_caught(before_last_commit, failing):
    ids = IDS[BATCHES[-1][:1]]
    before_last_commit(lambda table: table.assign(ids, table.lookup(ids, train=False)))
    assert failing()["problems"] == [f"the row of id {ids[0]} has a wrong sum"]


def test_a_wrong_count_is_caught(before_last_commit, failing):
    ids = IDS[BATCHES[-1][:1]]
    before_last_commit(lambda table: table.lookup(ids))
    assert failing()["problems"] == [f"the row of id {ids[0]} has a wrong count"]


def test_a_stale_row_is_caught(monkeypatch, failing):
    real, victim = es.Table.update, IDS[BATCHES[-1][0]]

    def update(table, ids, grads):
        kept = (ids != victim) | (table.updates != 11)
        real(table, ids[kept], grads[kept])

    monkeypatch.setattr(es.Table, "update", update)
    check = failing()
    assert faults(check) == (1, 0, 0)
    assert f"{victim} has a wrong vector, sum" in check["problems"][0]


@pytest.mark.parametrize("row", [0, 1234, 2999])
def test_a_missing_row_is_caught_though_an_extra_one_makes_up_the_number(
    before_last_commit, failing, row
):
    def swap(table):
        table.delete(IDS[[row]])
        table.lookup([IDS[row] + 1])

    before_last_commit(swap)
    check = failing()
    assert faults(check) == (0, 1, 1)
    assert f"the row of id {IDS[row]} is missing" in check["problems"]


def test_extra_rows_at_both_ends_are_caught(before_last_commit, failing):
    before_last_commit(lambda table: table.lookup([-(2**63), 2**63 - 1]))
    assert faults(failing()) == (0, 0, 2)


def test_a_row_that_a_scan_gives_twice_is_caught(monkeypatch, failing):
    real = es.Table.scan

    def scan(table):
        rows = real(table).read_all()
        return rows.take(np.insert(np.arange(3000), 10, 10)).to_reader()

    monkeypatch.setattr(es.Table, "scan", scan)
    assert faults(failing()) == (0, 0, 1)


def test_a_lost_commit_is_caught(monkeypatch, failing):
    real = es.Store.commit
    monkeypatch.setattr(es.Store, "commit", lambda store, step: step == 12 or real(store, step))
    check = failing()
    assert faults(check) == (len(np.unique(BATCHES[10:])), 0, 0)
    assert "the store's step is 10, not 12" in check["problems"]


def test_wrong_lookups_of_right_rows_are_caught(monkeypatch, failing):
    real = es.Table.lookup

    def lookup(table, ids, train=True):
        vectors = real(table, ids, train=train)
        if train and table.updates == 6:
            return vectors[::-1]
        return vectors if train else np.zeros_like(vectors)  # as if a filter lost the rows

    monkeypatch.setattr(es.Table, "lookup", lookup)
    check = failing()
    assert (faults(check), check["wrong_steps"]) == ((0, 0, 0), 1)
    assert check["wrong_samples"] == check["sampled_rows"] > 0
    assert "the lookup of step 7 returned a wrong vector" in check["problems"]


def test_a_row_that_an_eviction_spares_is_caught(monkeypatch, failing):
    real = es.Table.evict

    def evict(table, **named):
        table.touch(UNTRAINED[:1])
        return real(table, **named)

    monkeypatch.setattr(es.Table, "evict", evict)
    check = failing(UPKEEP)
    assert (faults(check), check["wrong_upkeep"]) == ((0, 0, 1), 4)  # with the three deltas
    assert "the eviction of step 3 had a wrong number of rows" in check["problems"]


def test_a_delta_that_holds_an_unchanged_row_is_caught(monkeypatch, failing):
    real = es.Store.snapshot

    def snapshot(store, path, **named):
        if store["stress"].updates == 5:
            store["stress"].lookup(UNTRAINED[:1])
        return real(store, path, **named)

    monkeypatch.setattr(es.Store, "snapshot", snapshot)
    assert "the delta of step 5 had a wrong number of rows" in failing(UPKEEP)["problems"]


def test_a_chain_that_lacks_its_last_delta_is_caught(monkeypatch, command):
    real = es.Store.restore
    monkeypatch.setattr(es.Store, "restore", lambda store, path: real(store, path.with_name("10")))
    report = json.loads(command("--delta-every 5 --json", status=1).out)
    assert faults(report["check"]) == (0, 0, 0)
    assert faults(report["restored"]) == (len(np.unique(BATCHES[10:])), 0, 0)
    assert "restored from the deltas is wrong" in command("--delta-every 5", status=1).out


def test_the_text_report_says_what_was_wrong(before_last_commit, command):
    assert "right: all 3,000 rows" in command().out
    before_last_commit(lambda table: table.delete(IDS[:100]))
    out, err = command(status=1)
    assert "FAILED: rows wrong 0, missing 100" in out
    assert err.count("is missing") == 3


# Guards


@pytest.mark.parametrize("line", ["", "--path new/store"])
def test_too_little_free_disk_is_refused(monkeypatch, command, scratch, tmp_path, line):
    free = needed_bytes(StressOptions(**SMALL)) - 1
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    error = command(line, status=1).err
    assert "GiB free" in error
    assert "emberstore-scratch" not in error  # which is gone by then
    assert list(tmp_path.rglob("*")) == [scratch]


def test_the_estimate_of_disk_covers_the_rows(command):
    assert "may need" in command("--rows 1000G --dim 8192", status=1).err


def test_a_path_in_use_is_untouched(command, tmp_path):
    def everything():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    with es.Store("mine") as store:
        store.table("stress", 5).lookup([1])
    (tmp_path / "notes.png").write_text("mine")
    before = everything()
    for taken in ("mine", "notes.png", "."):
        assert "new or empty folder" in command(f"--path {taken}", status=1).err
    assert "pass --force" in command("--plot notes.png", status=1).err
    assert everything() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--rows 0", "rows must be from 1"),
        ("--rows 1.5", "rows must be an integer, not '1.5'"),
        ("--dim 9000", "dim must be from 1 to 8192"),
        ("--capacity 0", "capacity must be from 1"),
        ("--capacity lots", "capacity must be a size"),
        ("--capacity 1B", "capacity must hold at least one row"),
        ("--traffic burst", "one of zipf, uniform, drift, scan"),
        ("--optimizer lion", "optimizer must be one of"),
        ("--build-order any", "shuffled, sorted"),
        ("--exponent nan", "exponent must be finite"),
        ("--scan-share 2", "at most 1"),
        ("--warmup 12", "warmup must be from 0 to 11"),
        ("--batch 0", "batch must be from 1"),
        ("--prefetch -1", "prefetch must be from 0"),
        ("--delta-every -1", "delta_every must be from 0"),
        ("--expire-after -1", "expire_after must be from 0"),
        ("--evict-every 0", "evict_every must be from 1"),
        ("--threads 0", "threads must be from 1"),
        ("--disk-buffer 1KiB", "disk_buffer must be from 1MiB"),
        ("--plot out.gif", "plot must end in"),
        ("--plot nowhere/out.png", "No such folder"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_file(command, tmp_path, line, cause):
    assert cause in command(f"{line} --path store", status=1).err
    assert not list(tmp_path.glob("*/*"))


def test_a_missing_matplotlib_is_named_before_the_run(monkeypatch, command, path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[plot]"' in command("--plot out.png --path store", status=1).err
    assert not path.exists()


def test_the_plot_is_a_picture(command, tmp_path):
    (tmp_path / "out.png").write_text("old")
    command("--plot out.png --force")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_progress_goes_to_a_log_without_spoiling_the_json(monkeypatch, command):
    monkeypatch.setattr(display, "_LOG_EVERY_SECS", 0)
    out, err = command("--json")
    assert json.loads(out)["ok"]
    assert "Building (700 of 3,000)" in err
    assert "Checking (3,000 of 3,000)" in err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_run_that_is_stopped_leaves_no_scratch_folder(command, scratch, stop):
    line = f"-m emberstore stress {FLAGS} --steps 100000"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(ROOT)},
        # A shell starts its background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while process.poll() is None and not any(
                (folder / "store/emberstore.head").exists() for folder in scratch.iterdir()
            ):
                time.sleep(0.02)
            time.sleep(0.3)
            process.send_signal(stop)
            assert process.wait(60) == (-stop if stop == signal.SIGKILL else 130)
        finally:
            process.kill()
    if stop == signal.SIGKILL:
        assert list(scratch.iterdir())
        command()
    assert list(scratch.iterdir()) == []


# Gauges


def test_a_hard_link_counts_once(scratch):
    (scratch / "inner").mkdir()
    (scratch / "a").write_bytes(os.urandom(1 << 20))
    (scratch / "inner/b").write_bytes(os.urandom(1 << 20))
    os.link(scratch / "a", scratch / "inner/a")
    assert 2 << 20 <= gauges.disk_bytes(scratch) < 3 << 20
    assert 1 << 20 <= gauges.disk_bytes(scratch, without=scratch / "inner") < 2 << 20


def test_the_peak_of_disk_outlives_the_file_and_the_thinning_of_samples(scratch, monkeypatch):
    monitor, ticks = gauges.Monitor(scratch), iter(range(10**6))
    monkeypatch.setattr(gauges.Monitor, "secs", property(lambda _: next(ticks)))
    monitor.sample()
    (scratch / "a").write_bytes(os.urandom(1 << 20))
    peak = monitor.sample().disk_bytes
    (scratch / "a").unlink()
    for _ in range(3000):
        monitor.sample()
    assert len(monitor.samples) < 1100
    assert max(sample.disk_bytes for sample in monitor.samples) == peak >= 1 << 20
    assert [monitor.take_peak_disk_bytes(), monitor.take_peak_disk_bytes()] == [peak, 0]


def test_write_amplification_is_the_systems_bytes_over_the_rows(monkeypatch):
    readings = iter(range(0, 10**9, 600_000))
    monkeypatch.setattr(gauges, "written_bytes", lambda: next(readings))
    report = tools.stress(**SMALL | {"capacity": 3000})
    assert report.phases["build"].write_amplification == 600_000 / (3000 * 40)


def test_without_proc_the_figures_that_need_it_are_unknown(monkeypatch, command, tmp_path):
    monkeypatch.setattr(gauges, "_PROC", tmp_path / "absent")
    assert "write amplification unknown" in command("--plot out.svg").out


# Traffic


@pytest.mark.parametrize("exponent", [0.5, 1, 1.05, 2.5])
def test_zipf_draws_follow_the_law(exponent):
    weights = np.arange(1, 51) ** -float(exponent)
    counts = np.bincount(zipf_ranks(KEY, 50, float(exponent), 1_000_000))
    assert stats.chisquare(counts, 1_000_000 * weights / weights.sum()).pvalue > 1e-3


def test_zipf_draws_reach_the_tail_of_a_large_table():
    edges = np.array([0, *10 ** np.arange(11)])
    mass = -np.diff(special.zeta(1.05, edges + 1.0))
    counts, _ = np.histogram(zipf_ranks(KEY, 10**10, 1.05, 500_000), edges)
    assert stats.chisquare(counts, 500_000 * mass / mass.sum()).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 100_003])
def test_a_shuffle_has_every_row_once(size):
    assert np.array_equal(np.sort(shuffled(KEY, size, np.arange(size))), np.arange(size))


def test_a_shuffle_scatters_neighbours():
    rows = shuffled(KEY, 10**8, np.arange(20_000))
    for values in (rows, np.diff(rows) % 10**8):
        assert stats.kstest(values / 10**8, "uniform").pvalue > 1e-3


def test_ids_are_distinct_and_use_all_64_bits():
    ids = SyntheticRows(20_000, 1, seed=0).ids(np.arange(20_000))
    assert (ids[1:] > ids[:-1]).all()
    assert np.abs(np.unpackbits(ids.view(np.uint8)).reshape(-1, 64).mean(0) - 0.5).max() < 0.02
    assert not np.isin(SyntheticRows(20_000, 1, seed=1).ids(np.arange(20_000)), ids).any()


def batches_of(kind, steps, **options):
    source = BatchSampler(StressOptions(rows=100_000, batch=20_000, traffic=kind, **options))
    return [source.batch(step) for step in steps]


def hottest(batch, count=30):
    return {row for row, _ in Counter(batch.tolist()).most_common(count)}


def test_zipf_traffic_is_as_skewed_as_numpys_and_stays_put():
    first, later = batches_of("zipf", [1, 500])
    weights = np.arange(1, 100_001) ** -1.05
    reference = np.random.default_rng(0).choice(100_000, 20_000, p=weights / weights.sum())
    assert len(set(first)) == pytest.approx(len(set(reference)), rel=0.04)
    assert len(hottest(first) & hottest(later)) > 24
    assert np.median([*hottest(first)]) > 10_000
    assert not np.array_equal(first, later)
    assert not hottest(first) & hottest(batches_of("zipf", [1], seed=1)[0])


def test_uniform_traffic_is_uniform():
    counts = [np.bincount(b // 1000, minlength=100) for b in batches_of("uniform", range(1, 301))]
    assert stats.kstest(stats.chisquare(counts, axis=1).pvalue, "uniform").pvalue > 1e-3
    assert stats.chisquare(np.sum(counts, axis=0)).pvalue > 1e-3


def test_drift_replaces_the_hot_rows_bit_by_bit():
    first, *later = (hottest(batch, 60) for batch in batches_of("drift", [1, 2, 51, 101]))
    soon, halfway, after = (len(first & hot) for hot in later)
    assert soon > 48
    assert 18 < halfway < 42
    assert after == 0


def test_a_scan_passes_every_row_once_beside_the_zipf_traffic():
    batches = np.array(batches_of("scan", range(1, 21), scan_share=0.25))
    assert np.array_equal(np.sort(batches[:, -5000:], axis=None), np.arange(100_000))
    assert len(hottest(batches[0, :-5000]) & hottest(batches_of("zipf", [9])[0])) > 24
