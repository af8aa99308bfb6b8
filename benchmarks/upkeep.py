"""What upkeep costs as a table grows, how long it holds up other threads, and what tables cost.

Only the public API is used, so a release can be measured too; calls that it lacks are left out.
"""

import argparse
import contextlib
import inspect
import itertools
import logging
import os
import resource
import shutil
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import rocksdict

import emberstore as es
from benchmarks.contenders import Emberstore
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache

DIM, CAPACITY, BATCH, CHANGED, ROUNDS = 16, 100_000, 50_000, 1000, 3
MAX_COLD_SECS = 1000
HAS_COMPACT = hasattr(es.Store, "compact")
HAS_BACKGROUND = "wait" in inspect.signature(es.Store.snapshot).parameters
DELTA = f"delta of {CHANGED:,} rows"


class Clock:
    now = 0

    def __call__(self) -> int:
        return self.now


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise SystemExit(fault)


def fill(store: es.Store, ids: np.ndarray) -> es.Table:
    table = store.table("t", DIM, capacity=CAPACITY, max_cold_secs=MAX_COLD_SECS)
    for start in range(0, len(ids), BATCH):
        table.lookup(ids[start : start + BATCH])
    return table


def scan(table: es.Table) -> None:
    require(sum(map(len, table.scan())) == len(table), "a scan missed rows")


def cpu_secs(work: Callable[[], object], folder: Path) -> float:
    """Of the whole process, with the files in the page cache."""
    wait_until_idle()
    warm_page_cache(folder)
    began = time.process_time()
    work()
    return time.process_time() - began


def rocksdb_cpu_secs(store: Path, copy: Path) -> float:
    """The peer: RocksDB's own iterator over the last commit, without making Arrow of the values."""
    # Even a read-only open writes in its folder, so only the table files are shared.
    shutil.copytree(
        max(store.glob("commits/*/db")),
        copy,
        copy_function=lambda a, b: (os.link if a.endswith(".sst") else shutil.copy)(a, b),
    )
    options, reading = rocksdict.Options(raw_mode=True), rocksdict.ReadOptions()
    reading.fill_cache(False)
    families = dict.fromkeys(rocksdict.Rdict.list_cf(str(copy), options), options)
    database = rocksdict.Rdict(str(copy), options, families, rocksdict.AccessType.read_only())
    (name,) = families.keys() - {"default"}
    family = database.get_column_family(name)
    return cpu_secs(lambda: deque(family.values(read_opt=reading), 0), copy)


def costs_at(folder: Path, rows: int) -> dict[str, float]:
    ids, clock, path, found = es.hash_ids(np.arange(rows)), Clock(), folder / "store", {}
    with es.Store(path, clock=clock) as store:
        # Rows that return leave stale old copies, so that no bound on the oldest is exact.
        returning, oldest, rest = np.split(ids, [rows // 1000, 2 * (rows // 1000)])
        for clock.now, part in ((0, returning), (100, oldest), (200, rest), (200, returning)):
            table = fill(store, part)
        store.commit()
        scans = [cpu_secs(lambda: scan(table), path) for _ in range(ROUNDS)]
        found["scan"] = statistics.median(scans)
        found["RocksDB's iterator"] = rocksdb_cpu_secs(path, folder / "copy")
        found["full snapshot"] = cpu_secs(lambda: store.snapshot(folder / "full"), path)
        table.lookup(np.random.default_rng(0).choice(rest, CHANGED, replace=False))
        store.commit()
        if HAS_COMPACT:
            store.compact()
            store.commit()

    def after_reopen(work: Callable[[es.Store], object]) -> float:
        secs = []
        for _ in range(ROUNDS):
            shutil.rmtree(folder / "delta", ignore_errors=True)
            store = es.Store(path, clock=clock)
            secs.append(cpu_secs(partial(work, store), path))
            store.close(commit=False)
        return statistics.median(secs)

    found[DELTA] = after_reopen(lambda s: s.snapshot(folder / "delta", base=folder / "full"))
    for name, cutoff, due in (("nothing", 50, 0), ("0.1%", 150, len(oldest))):
        clock.now = cutoff + MAX_COLD_SECS
        found[f"evict, {name} due"] = after_reopen(
            lambda store, due=due: require(store["t"].evict() == due, "evict took the wrong rows")
        )
    return found


def costs(folder: Path, args) -> None:
    print(f"CPU seconds at dim {DIM} with {CAPACITY:,} rows cached")
    print(f"Deltas and evictions follow {'a compaction and ' * HAS_COMPACT}a reopen")
    deltas = []
    for rows in (int(millions * 1e6 * args.scale) for millions in (1, 8, 10)):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            found = costs_at(Path(scratch), rows)
        deltas.append(found[DELTA])
        print(f"{rows:,} rows: {rows / found['scan']:,.0f} scanned in a CPU second")
        for name, secs in found.items():
            of_scan, of_full = secs / found["scan"], secs / found["full snapshot"]
            print(f"  {name:<22}{secs:7.3f} s {of_scan:7.3f} scans {of_full:7.3f} full snapshots")
    print(f"The last delta costs {deltas[-1] / deltas[0]:.2f} times the first (target 2)")
    print("Targets: a delta 0.05 full snapshots; an eviction 0.1 scans; a scan 5 times release 0.1")


@contextlib.contextmanager
def repeating(call: Callable[[], object]) -> Iterator[list[float]]:
    """Another thread makes the call and sleeps for a millisecond, in turns. Gives each wait."""
    done, waits = threading.Event(), []

    def repeat(last: float) -> None:
        stopped = False
        while not stopped:
            stopped = done.wait(0.001)
            call()
            last, before = time.perf_counter(), last
            waits.append(last - before)

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(repeat, time.perf_counter())
        try:
            yield waits
        finally:
            done.set()
        thread.result()


def beside_another_table(store: es.Store) -> Callable[[str, Callable[[], object]], None]:
    """Gives a function that does some work, and prints how long it held up two other threads."""
    # The other table spills, so it needs the write buffers and the disk tier too.
    other = store.table("other", DIM, capacity=1000, optimizer=es.optim.Adagrad())
    other.lookup(np.arange(20_000))
    rng, grads = np.random.default_rng(0), np.ones((32, DIM), np.float32)

    def step() -> None:
        other.lookup(ids := rng.integers(0, 20_000, len(grads)))
        other.update(ids, grads)

    def measure(name: str, work: Callable[[], object]) -> None:
        step()
        with repeating(step) as steps, repeating(lambda: None) as naps:
            began = time.perf_counter()
            work()
            secs = time.perf_counter() - began
        print(f"  {name:<44}{secs:9.3f}{max(steps):15.3f}{max(naps):17.3f}", flush=True)

    return measure


def in_background(call: Callable[..., Future], *arguments, **named) -> Callable[[], object]:
    return lambda: call(*arguments, **named, wait=False).result()


def stalls(folder: Path, args) -> None:
    rows, expired = int(4e6 * args.scale), int(3e6 * args.scale)
    ids, clock = es.hash_ids(np.arange(rows)), Clock()
    vectors, longest_secs = np.ones((BATCH, DIM), np.float32), {}
    print(f"Longest waits beside upkeep of {rows:,} rows of dim {DIM}, in seconds (target 0.15)")
    print(f"  {'':<44}{'it took':>9}{'another table':>15}{'sleeping thread':>17}")

    def rewrite(store: es.Store, name: str) -> None:
        for part in np.array_split(ids, -(-rows // BATCH)) * 2:
            began = time.perf_counter()
            store["t"].assign(part, vectors[: len(part)])
            longest_secs[name] = max(longest_secs.get(name, 0), time.perf_counter() - began)

    with es.Store(folder / "store", clock=clock) as store:
        for clock.now, part in enumerate(np.array_split(ids, 10)):
            table = fill(store, part)
        store.commit()
        measure = beside_another_table(store)
        measure("nothing", lambda: time.sleep(1))
        forms = {"": partial} | ({", wait=False": in_background} if HAS_BACKGROUND else {})
        for number, (form, call) in enumerate(forms.items()):
            full, delta = folder / f"full{number}", folder / f"delta{number}"
            measure(f"snapshot{form}", call(store.snapshot, full))
            fill(store, ids[-rows // 10 :])
            measure(f"delta of 10%{form}", call(store.snapshot, delta, base=full))
            clock.now, before = MAX_COLD_SECS + number + 1, len(table)
            measure(f"evict 10%{form}", call(table.evict))
            require(len(table) < before, "nothing expired")
        measure("merges, as all rows are assigned twice", lambda: rewrite(store, "by default"))
        measure("commit", store.commit)
        if HAS_COMPACT:
            measure("compact", store.compact)
    with es.Store(folder / "store", clock=clock, threads=1) as store:
        measure = beside_another_table(store)
        measure("those merges with threads=1", lambda: rewrite(store, "with threads=1"))
        store.close(commit=False)
    with es.Store(folder / "expired", clock=(clock := Clock())) as store:
        fill(store, np.arange(expired))
        clock.now = 2 * MAX_COLD_SECS
        table, measure = fill(store, np.arange(expired, rows)), beside_another_table(store)
        measure(f"evict {expired:,} consecutive ids", table.evict)
        measure("scan past them", lambda: scan(table))
        store.close(commit=False)
    for name, secs in longest_secs.items():
        print(f"The writer's own longest assignment of {BATCH:,} rows {name}: {secs:.3f} s")


def speed_beside_a_snapshot(trainer: Emberstore, steps: Iterator, alone: int, path: Path) -> str:
    def rate(count: int) -> float:
        began = time.perf_counter()
        deque(map(trainer.step, itertools.islice(steps, count)), 0)
        return count / (time.perf_counter() - began)

    rate(alone)
    before, began = rate(alone), time.perf_counter()
    snapshot, ends = trainer.store.snapshot(path, wait=False), [began]
    while len(ends) == 1 or not snapshot.done():
        trainer.step(next(steps))
        ends.append(time.perf_counter())
    snapshot.result()
    secs, usual = ends[-1] - began, statistics.harmonic_mean([before, rate(alone)])
    return (
        f"{(len(ends) - 1) / secs / usual:.2f} of the speed before and after, over {secs:.1f} s "
        f"and {len(ends) - 1:,} steps; longest step {np.diff(ends).max():.3f} s"
    )


def beside(folder: Path, args) -> None:
    if not HAS_BACKGROUND:
        print("Training stops for a snapshot, since there is no wait=False")
        return
    workload = Workload(int(Workload.rows * args.scale))
    alone, steps = max(5, int(120 * args.scale)), workload.batches(max(20, int(1500 * args.scale)))
    print(f"Training on {workload.rows:,} rows beside a background snapshot (target 0.5)")
    for name, capacity in (("all cached", workload.rows), ("5% cached", workload.rows // 20)):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            trainer = Emberstore(workload, Path(scratch, "store"), capacity)
            trainer.store.commit()
            path = Path(scratch, "snapshot")
            found = speed_beside_a_snapshot(trainer, itertools.cycle(steps), alone, path)
            trainer.close()
        print(f"  {name:<12}{found}", flush=True)


def create_and_use(folder: Path, count: int) -> tuple[float, float, int]:
    """The CPU seconds to create the tables, and to spill, commit, reopen and read; open files."""
    began, ids, written = time.process_time(), np.arange(200), {}
    with es.Store(folder) as store:
        for number in range(count):
            store.table(f"t{number}", DIM, capacity=50, optimizer=es.optim.Adagrad())
        created = time.process_time()
        for name, table in store.tables.items():
            table.update(ids, table.lookup(ids))
            written[name] = table.lookup(ids, train=False)
        store.commit()
        files = len(os.listdir("/dev/fd"))
    with es.Store(folder) as store:
        for name, vectors in written.items():
            require((store[name].lookup(ids, train=False) == vectors).all(), f"{name} is wrong")
        files = max(files, len(os.listdir("/dev/fd")))
    return created - began, time.process_time() - created, files


def tables(folder: Path, args) -> None:
    print("CPU seconds to create tables, under a limit of 1,024 open files")
    limits, created = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        for count in (max(1, int(count * args.scale)) for count in (40, 400, 1000)):
            secs, use_secs, files = create_and_use(folder / f"{count}-{len(created)}", count)
            created.append(secs)
            print(
                f"  {count:>5,} tables {secs:8.3f} s; {use_secs:.2f} s more to spill, commit, "
                f"reopen and read them, with {files} open files",
                flush=True,
            )
    except (es.StorageError, OSError) as error:
        print(f"  {count:>5,} tables failed: {error}")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    if len(created) > 1:
        print(f"Ten times the tables take {created[1] / created[0]:.1f} times the CPU (target 15)")


def load_kernels(folder: Path) -> None:
    create_and_use(folder / "tables", 1)
    with es.Store(folder / "store", clock=(clock := Clock())) as store:
        table = fill(store, np.arange(2 * CAPACITY))
        store.snapshot(folder / "full")
        store.commit()
        clock.now = 2 * MAX_COLD_SECS
        table.assign(np.arange(CHANGED), table.lookup(np.arange(CHANGED)))
        store.snapshot(folder / "delta", base=folder / "full")
        table.evict()
        scan(table)
        if HAS_COMPACT:
            store.compact()


PARTS = {part.__name__: part for part in (costs, stalls, beside, tables)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="a factor for rows and tables")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    logging.getLogger("emberstore").setLevel(logging.ERROR)  # Sweeps here take most of a table.
    print(f"{machine()}\n{Path(es.__file__).parent}")
    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        load_kernels(Path(scratch))
    for name in args.only:
        print(flush=True)
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            PARTS[name](Path(scratch), args)


if __name__ == "__main__":
    main()
