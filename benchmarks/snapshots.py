"""Snapshot, delta, restore and export at two table sizes, beside a plain copy of the same bytes.

Each operation runs in a process of its own, so that its peak memory is its own, and starts with
its input in the page cache. Times include the sync to disk.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.workload import machine, wait_until_idle, warm_page_cache
from emberstore import tools

DIM, CAPACITY, BATCH = 64, 100_000, 50_000


def build(folder: Path, rows: int, with_state: bool) -> None:
    with es.Store(folder / "store") as store:
        optimizer = es.optim.Adagrad() if with_state else None
        table = store.table("t", DIM, capacity=CAPACITY, optimizer=optimizer)
        for start in range(0, rows, BATCH):
            table.lookup(es.hash_ids(np.arange(start, min(start + BATCH, rows))))
        store.commit()
        wait_until_idle()
        store.commit()


def timed(work: Callable[[], object], reads: Path) -> float:
    wait_until_idle()
    warm_page_cache(reads)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def snapshot(folder: Path) -> float:
    shutil.rmtree(folder / "full", ignore_errors=True)
    with es.Store(folder / "store") as store:
        store["t"].lookup(es.hash_ids(np.arange(CAPACITY)))  # a full cache of changed rows
        return timed(lambda: store.snapshot(folder / "full"), store.path / "work")


def delta(folder: Path) -> None:
    with es.Store(folder / "store") as store:
        store["t"].lookup(es.hash_ids(np.arange(0, len(store["t"]), 100)))
        store.snapshot(folder / "delta", base=folder / "full")


def restore(folder: Path) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    with es.Store(folder / "out") as store:
        store.table("t", DIM, capacity=CAPACITY)
        return timed(lambda: (store.restore(folder / "full"), store.commit()), folder / "full")


def export(folder: Path, suffix: str) -> float:
    out = folder / f"export.{suffix}"
    seconds = timed(
        lambda: tools.export_table(folder / "full", out, with_state=True), folder / "full"
    )
    out.unlink()
    return seconds


def plain_copy(folder: Path) -> float:
    def copy() -> None:
        with (folder / "copy").open("wb") as target:
            for path in sorted((folder / "full").glob("*.arrow")):
                target.write(path.read_bytes())
            os.fsync(target.fileno())

    seconds = timed(copy, folder / "full")
    (folder / "copy").unlink()
    return seconds


def with_peak(function: Callable, *arguments: object) -> tuple[float, float]:
    result = function(*arguments)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(peak[1]) / 1024


def apart(function: Callable, *arguments: object) -> tuple[float, float]:
    """The function's result, and the peak MiB of the process that ran it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak, function, *arguments).result()


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


OPERATIONS = {
    "snapshot": (snapshot,),
    "restore": (restore,),
    "export to Arrow": (export, "arrow"),
    "export to Parquet": (export, "parquet"),
    "plain copy": (plain_copy,),
}


def measure(folder: Path, rows: int, rounds: int, with_state: bool) -> None:
    apart(build, folder, rows, with_state)
    results = {name: [] for name in OPERATIONS}
    for _ in range(rounds):
        for name, (function, *arguments) in OPERATIONS.items():
            results[name].append(apart(function, folder, *arguments))
    apart(delta, folder)
    full, changes = size_of(folder / "full"), size_of(folder / "delta")
    print(f"\n{rows:,} rows: {full / 1e6:,.0f} MB; a delta of 1% of them is {changes / full:.2%}")
    copy_secs = statistics.median(seconds for seconds, _ in results["plain copy"])
    for name, measured in results.items():
        times, peaks = zip(*measured, strict=True)
        seconds = statistics.median(times)
        print(
            f"  {name:<18}{rows / seconds:>11,.0f} rows/s  {seconds:6.2f} s ({min(times):.2f} to "
            f"{max(times):.2f})  {seconds / copy_secs:4.1f} x the copy  peak {max(peaks):4.0f} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--with-state", action="store_true", help="Adagrad doubles a row's size")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    print(f"{machine()}\ndim {DIM}, capacity {CAPACITY:,}, state: {args.with_state}")
    for rows in args.rows:
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            measure(Path(scratch), rows, args.rounds, args.with_state)


if __name__ == "__main__":
    main()
