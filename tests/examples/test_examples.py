"""The examples, on small generated logs and on public data."""

import gzip
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import mannwhitneyu

import emberstore as es
from emberstore import tools
from tests.support import ROOT, files_in, public_data

sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script

import click_log
import click_model
import rating_log
import ratings
import reporting
from log_files import LogError

Report = dict[str, str]
Run = Callable[..., Report]


def run_script(name: str, *arguments: object, cwd: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def figures(line: str) -> list[float]:
    return [float(figure) for figure in re.findall(r"[0-9.]+", line.replace(",", ""))]


def assert_only_the_first_spilled(small: str, whole: str) -> None:
    rows, cached, _, disk_reads = figures(small)
    assert cached < 0.03 * rows  # expiry leaves fewer rows than the ids that capacity is a share of
    assert disk_reads > 1000
    rows, cached, _, disk_reads = figures(whole)
    assert (cached, disk_reads) == (rows, 0)


def write(folder: Path, data: str | bytes) -> Path:
    path = folder / "log"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def click_line(n: int, **changes: str) -> str:
    cells = {"label": str(n % 2)}
    cells |= {name: str(n * k - 1) if n % k else "" for k, name in enumerate(click_log.INTEGERS, 1)}
    cells |= {
        name: f"{n * k + 0xABC:08x}" if n % k else ""
        for k, name in enumerate(click_log.CATEGORIES, 1)
    }
    return "\t".join((cells | changes).values()) + "\n"


def read_clicks(path: Path) -> click_log.Impressions:
    log = click_log.read(path)
    return click_log.Impressions.join([*log.training_batches(7), log.held_out])


CLICKS = "".join(map(click_line, range(30)))
CLICK_HEADER = "\t".join(["label", *click_log.FEATURES]) + "\n"
RATINGS = "7::0120::4::300\n8::0120::2.5::100\n7::tt9::1::200\n"

WAYS_TO_SAVE: dict[str, Callable[[str], str | bytes]] = {
    "plain": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": lambda text: text.removesuffix("\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


class TestClickModel:
    @pytest.mark.parametrize(("source", "least_auc"), [("generated", 0.62), ("criteo", 0.6)])
    def test_learns_the_same_with_few_and_all_rows_cached(
        self, run: Run, tmp_path: Path, source: str, least_auc: float
    ) -> None:
        if source == "criteo":
            log = ["--data", public_data("criteo/terabyte_day0_8k.tsv")]
        else:
            log = ["--impressions", 40_000]
        small = run(click_model.main, *log, "--cached", 0.01, "--store", tmp_path / "small")
        whole = run(click_model.main, *log, "--cached", 1.0, "--store", tmp_path / "whole")
        exported = pq.read_table(tmp_path / "small-snapshots/001.parquet")
        assert exported.equals(pq.read_table(tmp_path / "whole-snapshots/001.parquet"))
        assert len(exported) == tools.verify(tmp_path / "small-snapshots/001").rows > 1000
        assert small["Digest"] == whole["Digest"]
        assert_only_the_first_spilled(small["Features"], whole["Features"])
        assert figures(small["Held-out AUC"])[0] > least_auc

    def test_logits_and_gradients_are_a_factorization_machines(self) -> None:
        rows = np.random.default_rng(0).normal(size=(1, 4, 3))
        pairs = sum(rows[0, a, 1:] @ rows[0, b, 1:] for a in range(4) for b in range(a))
        assert click_model.logits(rows, 0.5) == pytest.approx([0.5 + rows[0, :, 0].sum() + pairs])
        nudged = rows + np.eye(rows.size).reshape(-1, 4, 3)  # exact: linear in each entry
        slopes = click_model.logits(nudged, 0.5) - click_model.logits(rows, 0.5)
        assert click_model.gradients(rows, np.array([2.0])).ravel() == pytest.approx(2 * slopes)

    def test_a_second_run_starts_afresh(self, run: Run, tmp_path: Path) -> None:
        first = run_script("click_model.py", "--impressions", 2000, cwd=tmp_path)
        assert first.returncode == 0, first.stderr
        store = tmp_path / "runs" / "clicks"
        second = run(click_model.main, "--impressions", 2000, "--store", store)
        assert second["Digest"] in first.stdout

    def test_fails_if_the_reopened_model_differs(
        self, run: Run, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        commit = es.Store.commit
        monkeypatch.setattr(
            es.Store, "commit", lambda store, step, extra: commit(store, step, extra | {"bias": 9})
        )
        with pytest.raises(SystemExit, match="other predictions"):
            run(click_model.main, "--impressions", 100, "--store", tmp_path)

    @pytest.mark.parametrize("extra", [None, [1], {"owner": "someone else"}])
    def test_leaves_another_store_alone(self, run: Run, tmp_path: Path, extra: object) -> None:
        with es.Store(tmp_path) as store:
            store.table("features", dim=9).lookup([1, 2])
            store.commit(extra=extra)
        before = files_in(tmp_path)
        with pytest.raises(SystemExit, match="not this example's store"):
            run(click_model.main, "--impressions", 100, "--store", tmp_path)
        assert files_in(tmp_path) == before

    def test_leaves_other_files_alone(self, run: Run, tmp_path: Path) -> None:
        notes = write(tmp_path, "notes")
        with pytest.raises(es.NotAStoreError):
            run(click_model.main, "--impressions", 100, "--store", tmp_path)
        assert files_in(tmp_path) == {Path(notes.name): b"notes"}


class TestRatings:
    @pytest.mark.parametrize(
        "source", ["generated", pytest.param("movietweetings", marks=pytest.mark.slow)]
    )
    def test_beats_the_mean_with_few_and_all_rows_cached(self, run: Run, source: str) -> None:
        if source == "movietweetings":
            log = ["--data", public_data("movietweetings/ratings_100k.dat")]
        else:
            log = ["--ratings", 30_000]
        small = run(ratings.main, *log, "--cached", 0.01)
        whole = run(ratings.main, *log, "--cached", 1.0)
        assert small["Digest"] == whole["Digest"]
        assert small["Expired"] == whole["Expired"]
        assert figures(small["Expired"])[0] > 100
        for table in ("Users", "Items"):
            assert_only_the_first_spilled(small[table], whole[table])
        error, baseline = figures(small["Held-out RMSE"])
        assert error < 0.95 * baseline

    def test_a_log_with_long_gaps_is_not_taken_for_a_wrong_clock(
        self, run: Run, tmp_path: Path, caplog: pytest.LogCaptureFixture
    ) -> None:
        lines = (f"{n // 2}::{n // 3}::{n % 5}::{10**9 + n * 86_400 // 2}\n" for n in range(2000))
        report = run(ratings.main, "--data", write(tmp_path, "".join(lines)), "--max-cold-days", 20)
        assert figures(report["Expired"])[0] > 0
        assert not caplog.records

    def test_the_latest_ratings_are_held_out(self) -> None:
        log = rating_log.generate(1000)
        training, held_out = log.split_by_time()
        assert len(held_out) == 100
        assert [*training.times, *held_out.times] == sorted(log.times)


class TestReporting:
    @pytest.mark.parametrize("decimals", [0, 8])
    def test_auc_agrees_with_scipy_ties_or_not(self, decimals: int) -> None:
        rng = np.random.default_rng(0)
        clicked = rng.random(500) < 0.2
        scores = (rng.normal(size=500) + clicked).round(decimals)
        wins = mannwhitneyu(scores[clicked], scores[~clicked]).statistic
        expected = wins / clicked.sum() / (~clicked).sum()
        assert reporting.auc(clicked, scores) == pytest.approx(expected)

    def test_auc_needs_both_outcomes(self) -> None:
        assert np.isnan(reporting.auc(np.zeros(3, bool), np.arange(3.0)))

    def test_digest_sees_the_last_bit(self) -> None:
        ones = np.ones(3, np.float32)
        assert reporting.digest(ones) != reporting.digest(np.nextafter(ones, 2))

    @pytest.mark.parametrize("cached", ["0", "10", "nan", "10%"])
    def test_cached_must_be_a_share(self, cached: str, capsys: pytest.CaptureFixture[str]) -> None:
        with pytest.raises(SystemExit):
            ratings.main(["--cached", cached])
        assert "argument --cached" in capsys.readouterr().err


class TestClickLog:
    def test_reads_kaggles_csv_with_its_leading_id(self, tmp_path: Path) -> None:
        expected = read_clicks(write(tmp_path, CLICKS))
        lines = ["Id\t" + CLICK_HEADER.replace("label", "Label")]
        lines += [f"{10_000_000 + n}\t{click_line(n)}" for n in range(30)]
        found = read_clicks(write(tmp_path, "".join(lines).replace("\t", ",")))
        assert np.array_equal(found.ids, expected.ids)
        assert np.array_equal(found.clicked, expected.clicked)
        with pytest.raises(LogError, match="no Label column"):
            read_clicks(write(tmp_path, "".join(lines).replace("Label\t", "")))

    @pytest.mark.parametrize("size", [5, 64, 65, 1000, 1024])
    def test_streams_each_impression_once(self, size: int, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(click_log, "CHUNK_SIZE", 64)
        monkeypatch.setattr(click_log, "MAX_HELD_OUT", 100)
        ids = es.hash_ids(np.arange(size))[:, None]
        whole = click_log.Impressions(
            ids, np.zeros((size, 13)), np.zeros(size, bool), np.zeros(size)
        )
        log = click_log.ClickLog(lambda: whole.batches(64))
        parts = [*log.training_batches(10), log.held_out]
        assert np.array_equal(click_log.Impressions.join(parts).ids, ids)
        assert len(log.held_out) == min(size // 5, 100)
        assert log.training_ids == log.training_size == size - len(log.held_out)

    def test_estimates_many_distinct_ids(self) -> None:
        distinct = click_log.DistinctIds()
        for start in range(0, 200_000, 50_000):
            distinct.add(es.hash_ids(np.arange(start, start + 100_000)))
        assert distinct.count() == pytest.approx(250_000, rel=0.03)

    def test_cells_become_ids(self, tmp_path: Path) -> None:
        integers = ["", "0", "1", "-1", "4", "7", "7.0", "8"]
        text = "".join(click_line(n, I1=cell, C1="0A", C2="0a") for n, cell in enumerate(integers))
        log = read_clicks(write(tmp_path, text))
        assert log.clicked.tolist() == [False, True] * 4
        buckets = [click_log.EMPTY_BUCKET, 0, 1, -1, 3, 3, 3, 4]
        assert np.array_equal(log.ids[:, 0], es.hash_ids(buckets, salt="I1"))
        assert log.ids[0, 13:15].tolist() == [es.hash_ids("0a", salt) for salt in ("C1", "C2")]

    @pytest.mark.parametrize(
        "data",
        [
            *(pytest.param(save(CLICKS), id=way) for way, save in WAYS_TO_SAVE.items()),
            pytest.param(CLICK_HEADER + CLICKS, id="header"),
            pytest.param((CLICK_HEADER + CLICKS).replace("\t", ","), id="commas"),
            pytest.param(re.sub(r"(\w+|-1)", r'"\1"', CLICK_HEADER + CLICKS), id="quotes"),
            pytest.param(re.sub(r"(?m)^[01]", r"\g<0>.0", CLICKS), id="float labels"),
        ],
    )
    def test_reads_ordinary_forms(self, tmp_path: Path, data: str | bytes) -> None:
        expected = read_clicks(write(tmp_path, CLICKS))
        actual = read_clicks(write(tmp_path, data))
        assert actual.clicked.tolist() == [False, True] * 15
        assert np.array_equal(actual.ids, expected.ids)

    @pytest.mark.parametrize(
        ("line", "cause"),
        [
            (click_line(1, label="2"), "label must be 0 or 1, not '2'"),
            (click_line(1, label=""), "label must be 0 or 1, not ''"),
            (click_line(1, I3="1.5"), "I3 must be an integer or empty, not '1.5'"),
            (click_line(1, C26="1.2E+45"), "C26 must be hexadecimal or empty, not '1.2E+45'"),
            ("1\t2\t3\n", "expected 40 tab-separated cells"),
            (CLICK_HEADER, "label must be 0 or 1, not 'label'"),
        ],
        ids=["label", "no label", "integer", "category", "short", "second header"],
    )
    def test_names_a_wrong_line(self, tmp_path: Path, line: str, cause: str) -> None:
        with pytest.raises(LogError, match=re.escape(f"line 32: {cause}")):
            click_log.read(write(tmp_path, CLICKS + "\n" + line + CLICKS))

    def test_a_wrong_first_line_is_not_a_header(self, tmp_path: Path) -> None:
        with pytest.raises(LogError, match="line 1: label must be"):
            click_log.read(write(tmp_path, click_line(1, label="yes") + CLICKS))


class TestRatingLog:
    @pytest.mark.parametrize(
        "data",
        [
            *(pytest.param(save(RATINGS), id=way) for way, save in WAYS_TO_SAVE.items()),
            pytest.param(RATINGS.replace("::", "\t"), id="tabs"),
            pytest.param(RATINGS.replace("::", ", "), id="commas"),
            pytest.param(RATINGS.replace("7::", "7.0::"), id="float ids"),
            pytest.param(
                '"userId","movieId","rating","timestamp"\n' + RATINGS.replace("::", ","),
                id="header",
            ),
            pytest.param(
                'time,title,item,user,rating\n300,"A, B",0120,7,4\n100,,0120,8,2.5\n200,,tt9,7,1\n',
                id="other columns",
            ),
        ],
    )
    def test_reads_ordinary_forms(self, tmp_path: Path, data: str | bytes) -> None:
        log = rating_log.read(write(tmp_path, data))
        assert np.array_equal(log.users, es.hash_ids(["7", "8", "7"]))
        assert np.array_equal(log.items, es.hash_ids(["0120", "0120", "tt9"]))
        assert (log.stars.tolist(), log.times.tolist()) == ([4, 2.5, 1], [300, 100, 200])

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            (RATINGS + "1::2::3", "line 4: expected 4 cells separated by '::', not 3"),
            (RATINGS + "::2::3::4", "line 4: the user is empty"),
            (RATINGS + "1::2::nan::4", "line 4: the rating must be a number"),
            (RATINGS + "1::2::1365029107::4", "line 4: the rating must be a number"),
            (RATINGS + "1::2::3::1365029107000", "line 4: the time must be in seconds"),
            ("1::2::3::2013-04-03\n" + RATINGS, "line 1: the time must be in seconds"),
            ("userId,movieId,tag,timestamp\n1,2,3,4", "line 1: expected user::item::rating"),
            ('1,"2,3,4', "line 1: unexpected end of data"),
        ],
        ids=["short", "no user", "nan", "swapped", "milliseconds", "date", "header", "open quote"],
    )
    def test_names_a_wrong_line(self, tmp_path: Path, text: str, cause: str) -> None:
        with pytest.raises(LogError, match=re.escape(cause)):
            rating_log.read(write(tmp_path, text))


@pytest.mark.parametrize(
    ("read", "text"),
    [(click_log.read, CLICKS), (rating_log.read, RATINGS)],
    ids=["click", "rating"],
)
def test_unusable_files(tmp_path: Path, read: Callable[[Path], object], text: str) -> None:
    with pytest.raises(LogError, match="No such file"):
        read(tmp_path / "absent")
    with pytest.raises(LogError, match=r"regular file|Is a directory"):
        read(tmp_path)
    with pytest.raises(LogError, match=r"0 impressions|no ratings"):
        read(write(tmp_path, ""))
    with pytest.raises(LogError, match="line 1: this is not UTF-8"):
        read(write(tmp_path, b"\xe9" + text.encode()))
    with pytest.raises(LogError, match="ended before"):
        read(write(tmp_path, gzip.compress(text.encode())[:-12]))


@pytest.mark.parametrize(
    ("script", "text"),
    [("click_model.py", click_line(1)), ("ratings.py", "1::2::3::4\n")],
    ids=["click", "rating"],
)
def test_a_wrong_line_is_a_one_line_error(tmp_path: Path, script: str, text: str) -> None:
    log = write(tmp_path, text + "oops\n")
    result = run_script(script, "--data", log, cwd=tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*log, line 2: expected .*\n", result.stderr)
    assert list(tmp_path.iterdir()) == [log]
