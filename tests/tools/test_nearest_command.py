"""`emberstore nearest`, beside NumPy."""

import json

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore.tools.cli import main

WORDS = ["king", "2024", "[red]\x1b[2J", *(f"w{n}" for n in range(20))]


@pytest.fixture
def rows(store, tmp_path):
    """Each id's word and vector, in a store whose writer stays open, and in a snapshot."""
    table = store.table("t", 4)
    ids = [*table.ids_of(WORDS), *table.ids_of(["paris", "w0"], "city"), *table.ids_of(["x"], 1)]
    ids = [*map(int, [*ids, *table.ids_of(["x"], 2)]), -5]
    vectors = np.random.default_rng(0).standard_normal((len(ids), 4), np.float32)
    table.assign(ids, vectors)
    store.commit()
    store.snapshot(tmp_path / "snapshot")
    table.delete(ids)
    words = [*WORDS, "paris", "w0", "x", "x", None]
    return dict(zip(ids, zip(words, vectors, strict=True), strict=True))


@pytest.mark.parametrize(
    ("arguments", "row_id"),
    [
        (["king"], es.hash_ids("king")),
        (["2024", "--metric", "dot"], es.hash_ids("2024")),
        (["-5"], -5),
        (["w0", "--salt", "city"], es.hash_ids("w0", "city")),
        (["x", "--salt", "2"], es.hash_ids("x", 2)),
        (["paris"], es.hash_ids("paris", "city")),
    ],
)
def test_it_gives_numpys_neighbours(store, rows, capsys, arguments, row_id):
    assert main(["nearest", str(store.path), "--table", "t", *arguments, "-k", "5", "--json"]) == 0
    report, (word, query) = json.loads(capsys.readouterr().out), rows.pop(int(row_id))
    scale = (lambda vector: 1) if "dot" in arguments else np.linalg.norm
    scores = {i: query @ vector / scale(query) / scale(vector) for i, (_, vector) in rows.items()}
    assert (report["id"], report["word"]) == (row_id, word)
    assert report["neighbours"] == [
        {"id": i, "word": rows[i][0], "score": pytest.approx(scores[i], rel=1e-5)}
        for i in sorted(scores, key=scores.get, reverse=True)[:5]
    ]


def test_a_snapshot_gives_the_same_and_words_stay_text(store, rows, tmp_path, capsys):
    report = tools.nearest(tmp_path / "snapshot", "king", k=10**9)
    assert report == tools.nearest(store.path, int(es.hash_ids("king")), k=100)
    assert len(report.neighbours) == len(rows) - 1
    assert main(["nearest", str(store.path), "king", "-k", "100"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[1]) for line in lines[2:]] == [n.id for n in report.neighbours]
    assert sum(line.endswith(r"  [red]\x1b[2J") for line in lines) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["queen"], "no row for the word 'queen'"),
        (["17"], "no row for the id or word '17'"),
        (["king", "--salt", "city"], "'king' with the salt 'city'"),
        (["x"], "'x' stands for 2 rows"),
        (["king", "--table", "u"], "has the tables ['t']; choose one with --table"),
        (["king", "--metric", "l2"], "metric must be"),
        (["king", "-k", "0"], "k must be"),
    ],
)
def test_what_cannot_be_found_is_named(store, rows, capsys, arguments, message):
    assert main(["nearest", str(store.path), *arguments]) == 1
    assert message in capsys.readouterr().err
