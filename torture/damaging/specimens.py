"""A store and a snapshot chain with every kind of file, made once and copied for each trial."""

import os
import shutil
from pathlib import Path

import numpy as np

import emberstore as es
from emberstore import tools

# Enough for a file to have several filter and index partitions.
ROWS = 7000
IDS = np.arange(ROWS) * 4 - ROWS
WAITING = IDS[:300] + 1
TWIN_IDS = np.arange(120)
NOW = 1000.0


def clock() -> float:
    return NOW


def build(folder: Path, rows: int = ROWS) -> None:
    """Make `store`, the chain `chain/{0,1,2}`, `follower`, which holds `chain/0`, and `older`.

    The store has a kept, an explicit and a latest commit, and what a kill would leave behind.
    `older` has copies of it from earlier moments.
    """
    path, chain, ids = folder / "store", folder / "chain", IDS[:rows]
    rng = np.random.default_rng(0)

    def keep_copy(name: str) -> None:
        copy(path, folder / "older" / name)

    with es.Store(path, clock=clock) as store:
        keep_copy("new")
        rules = {"optimizer": es.optim.Adagrad(0.1), "admission": es.admit.MinCount(2)}
        items = store.table("items", 4, capacity=64, max_cold_secs=10**9, **rules)
        items.assign(ids, rng.normal(size=(len(ids), 4)))
        items.lookup(WAITING)
        (folder / "words.txt").write_text("".join(f"word{n} {n} 1\n" for n in range(50)))
        tools.import_table(folder / "words.txt", store, table="words")
        # Written twice with the same ids, so that two of its files differ in their values alone.
        twins = store.table("twins", 4, capacity=8)
        twins.assign(TWIN_IDS, rng.normal(size=(len(TWIN_IDS), 4)))
        store.commit(1, {"offset": 1}, keep="best")
        store.snapshot(chain / "0")
        keep_copy("first")

        twins.assign(TWIN_IDS, rng.normal(size=(len(TWIN_IDS), 4)))
        for number in (1, 2):
            items.update(ids[number::20], rng.normal(size=(len(ids[number::20]), 4)))
            items.lookup(WAITING[number::10] + 1)
            items.delete(ids[2 + number :: 50])
            if number == 1:
                store.commit(2, {"offset": 2})
            store.snapshot(chain / str(number), base=chain / str(number - 1))
        items.delete(ids[5::100])
        keep_copy("second")
    _leave_what_a_kill_would(path, folder / "older" / "second")

    with es.Store(folder / "follower", clock=clock) as follower:
        follower.restore(chain / "0")
        follower.commit()


def _leave_what_a_kill_would(path: Path, earlier: Path) -> None:
    shutil.copytree(earlier / "work", path / "work", dirs_exist_ok=True)
    latest = max((path / "commits").iterdir())
    unfinished = latest.with_name(f"{int(latest.name) + 1:012}")
    shutil.copytree(latest, unfinished, ignore=shutil.ignore_patterns("published"))
    shutil.copy(earlier / "emberstore.head", path / "emberstore.head.next")


def copy(source: Path, target: Path) -> Path:
    """As `cp -a`: files that are linked to each other stay so."""
    copies: dict[int, str] = {}

    def copy_file(old: str, new: str) -> None:
        first = copies.setdefault(os.stat(old).st_ino, new)
        shutil.copyfile(old, new) if first == new else os.link(first, new)

    return shutil.copytree(source, target, copy_function=copy_file)
