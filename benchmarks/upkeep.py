"""What a scan, a delta and an expiry cost as a table grows, and how long they stop other threads.

Times are the CPU seconds of the whole process, with the files in the page cache.
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rocksdict

import emberstore as es
from benchmarks.workload import machine, wait_until_idle, warm_page_cache

DIM, CAPACITY, BATCH, CHANGED, ROUNDS = 16, 100_000, 50_000, 1000, 3
MAX_COLD_SECS = 1000


class Cost(NamedTuple):
    cpu_secs: float
    stall_secs: float  # the longest that a thread which sleeps for a millisecond had to wait


class Clock:
    now = 0

    def __call__(self) -> int:
        return self.now


def cost_of(work: Callable[[], object], folder: Path) -> Cost:
    wait_until_idle()
    warm_page_cache(folder)
    done, waits, own_secs = threading.Event(), [0.0], []

    def sleep_in_turns() -> None:
        while not done.is_set():
            began = time.perf_counter()
            time.sleep(0.001)
            waits.append(time.perf_counter() - began)
        own_secs.append(time.thread_time())

    sleeper, began = threading.Thread(target=sleep_in_turns), time.process_time()
    sleeper.start()
    work()
    done.set()
    sleeper.join()
    return Cost(time.process_time() - began - own_secs[0], max(waits))


def typical(measure: Callable[[int], Cost]) -> Cost:
    costs = list(map(measure, range(ROUNDS)))
    return Cost(statistics.median(c.cpu_secs for c in costs), max(c.stall_secs for c in costs))


def fill(store: es.Store, ids: np.ndarray) -> es.Table:
    table = store.table("t", DIM, capacity=CAPACITY, max_cold_secs=MAX_COLD_SECS)
    for start in range(0, len(ids), BATCH):
        table.lookup(ids[start : start + BATCH])
    return table


def scan(table: es.Table) -> None:
    deque(table.scan(), 0)


def iterate_with_rocksdb(store: es.Store) -> None:
    """The peer: RocksDB's own iterator over the same files, without making Arrow of the values."""
    (family,) = store._session.engine()._disk._database._families.values()
    options = rocksdict.ReadOptions()
    options.fill_cache(False)
    deque(family.values(read_opt=options), 0)


def merge_all(store: es.Store) -> None:
    (family,) = store._session.engine()._disk._database._families.values()
    family.compact_range(None, None)


def measure(folder: Path, rows: int) -> dict[str, Cost]:
    ids, clock, path, costs = es.hash_ids(np.arange(rows)), Clock(), folder / "store", {}
    with es.Store(path, clock=clock) as store:
        returning, oldest, rest = np.split(ids, [rows // 1000, 2 * (rows // 1000)])
        for clock.now, part in ((0, returning), (100, oldest), (200, rest), (200, returning)):
            table = fill(store, part)
        store.commit()
        costs["scan"] = typical(lambda _: cost_of(lambda: scan(table), path))
        costs["RocksDB's iterator"] = cost_of(lambda: iterate_with_rocksdb(store), path)
        costs["full snapshot"] = cost_of(lambda: store.snapshot(folder / "full"), path)
        table.lookup(np.random.default_rng(0).choice(rest, CHANGED, replace=False))
        store.commit()
        merge_all(store)
        store.commit()

    def delta(number: int) -> Cost:
        with es.Store(path, clock=clock) as store:
            out, base = folder / f"delta{number}", folder / "full"
            cost = cost_of(lambda: store.snapshot(out, base=base), path)
            store.close(commit=False)
        return cost

    costs[f"delta of {CHANGED:,} rows"] = typical(delta)
    with es.Store(path, clock=clock) as store:
        for name, cutoff, due in (("nothing", 50, 0), ("0.1%", 150, len(oldest))):
            clock.now = cutoff + MAX_COLD_SECS
            costs[f"evict, {name} due"] = cost_of(store["t"].evict, path)
            assert len(store["t"]) == rows - due
        store.close(commit=False)
    return costs


def scan_past_deletions(folder: Path, count: int) -> Cost:
    with es.Store(folder / "deletions", clock=(clock := Clock())) as store:
        fill(store, np.arange(count))
        clock.now = 2 * MAX_COLD_SECS
        table = fill(store, np.arange(count, 3 * count))
        table.evict()
        return cost_of(lambda: scan(table), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 8_000_000, 10_000_000])
    parser.add_argument("--deletions", type=int, default=3_000_000)
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    print(f"{machine()}\ndim {DIM}, capacity {CAPACITY:,}")
    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        measure(Path(scratch), 2 * CAPACITY)  # this loads the kernels
        stall = scan_past_deletions(Path(scratch), args.deletions).stall_secs
    print(f"A scan past {args.deletions:,} expired ids stops other threads for {stall:.3f} s")
    for rows in args.rows:
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            costs = measure(Path(scratch), rows)
        print(f"\n{rows:,} rows: {rows / costs['scan'].cpu_secs:,.0f} scanned in a CPU second")
        for name, (secs, stall) in costs.items():
            of_scan, of_full = (secs / costs[peer].cpu_secs for peer in ("scan", "full snapshot"))
            print(
                f"  {name:<22}{secs:7.3f} s  {of_scan:6.3f} of a scan  {of_full:6.3f} of a full "
                f"snapshot  longest stall {stall:.3f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
