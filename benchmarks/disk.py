"""How much disk a store takes under rewrites, training and short jobs, and at its worst.

Disk is the allocated bytes under the store's folder, each file once, over those of its live
records. Rows are the standard workload's, with 5% cached. Only the public API is used.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.contenders import Emberstore
from benchmarks.disk_watch import Watch, allocated_bytes
from benchmarks.workload import Workload, machine

BATCH, COMMIT_EVERY = 50_000, 100


def committed(workload: Workload, folder: Path) -> Emberstore:
    built = Emberstore(workload, folder, workload.rows // 20)
    built.store.commit()
    return built


def times_live(size_bytes: int, workload: Workload) -> str:
    return f"{size_bytes / (workload.rows * workload.record_bytes):.2f}"


def assigning(table: es.Table, ids: np.ndarray) -> Iterator[None]:
    """Assign a batch for each item. Vectors are made once, since a pause would help merging."""
    vectors = np.ones((BATCH, table.dim), np.float32)
    for start in range(0, len(ids), BATCH):
        yield table.assign(batch := ids[start : start + BATCH], vectors[: len(batch)])


def assign(table: es.Table, ids: np.ndarray) -> None:
    list(assigning(table, ids))


def written_bytes() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["write_bytes"])


def rewrites(folder: Path, watch: Watch, args) -> None:
    workload = Workload(int(1_500_000 * args.scale), args.dim)
    orders = [np.random.default_rng(seed).permutation(workload.ids) for seed in range(10)]
    built, peaks = committed(workload, folder), []
    for ids in orders:
        assign(built.table, ids)
        built.store.commit()
        peaks.append(watch.take_peak())
    built.close()
    print(f"All of {workload.rows:,} rows rewritten between commits, ten times")
    print(f"  peak {times_live(max(peaks), workload)} (target 3.5)")
    print("  in each round", *(times_live(peak, workload) for peak in peaks))


def training(folder: Path, watch: Watch, args) -> None:
    workload = Workload(int(Workload.rows * args.scale), args.dim)
    steps, built = workload.batches(args.commits * COMMIT_EVERY), committed(workload, folder)
    peaks, totals = [watch.take_peak()], [(written_bytes(), built.table.stats().disk_writes)]
    for number, step in enumerate(steps, 1):
        built.step(step)
        if number % COMMIT_EVERY == 0:
            built.store.commit()
            peaks.append(watch.take_peak())
            totals.append((written_bytes(), built.table.stats().disk_writes))
    built.close()
    print(f"{len(steps):,} steps on {workload.rows:,} rows, with a commit every {COMMIT_EVERY}")
    print(f"  peak {times_live(max(peaks), workload)} (target 2.2)")
    print("  in the build and up to each commit", *(times_live(peak, workload) for peak in peaks))
    for name, first in (("all steps", 0), ("the last two thirds", args.commits // 3)):
        size_bytes, records = np.subtract(totals[-1], totals[first])
        print(
            f"  write amplification {size_bytes / (records * workload.record_bytes):.2f} (target "
            f"under 3) over {name}, which wrote back {records / workload.rows:.1f} times the table"
        )


def jobs(folder: Path, watch: Watch, args) -> None:
    workload, rng = Workload(int(1_000_000 * args.scale), args.dim), np.random.default_rng(0)
    committed(workload, folder).store.close()
    sizes, began = [], time.perf_counter()
    for _ in range(40):
        with es.Store(folder) as store:
            assign(store["t"], rng.choice(workload.ids, workload.rows // 10, replace=False))
            store.commit()
        sizes.append(allocated_bytes(folder))
    secs, peak = (time.perf_counter() - began) / len(sizes), times_live(watch.take_peak(), workload)
    print(f"40 jobs that each assign 10% of {workload.rows:,} rows, in {secs:.2f} s")
    most, last = times_live(max(sizes), workload), times_live(sizes[-1], workload)
    print(f"  peak {peak}; between jobs at most {most}, and at the end {last} (target 2.5)")
    with es.Store(folder) as store:
        for part in np.array_split(workload.ids[workload.rows // 100 :], 20):
            store["t"].delete(part)
        if compacts := hasattr(store, "compact"):
            store.compact()
        store.commit()
        left = f"{allocated_bytes(folder) / 2**20:,.1f} MiB for {len(store['t']):,} rows"
    print(f"  delete 99%, {'compact, ' * compacts}commit: {left} (target 25 MiB)")


def worst(folder: Path, watch: Watch, args) -> None:
    # The smallest rows carry the most in keys and filters for their size, and a table that is
    # smaller than the write buffers is written whole in every run.
    for rows, dim in ((500_000, args.dim), (2_000_000, 1), (50_000, args.dim)):
        with tempfile.TemporaryDirectory(dir=folder) as path:
            provoke(Workload(int(rows * args.scale), dim), Path(path), watch)


def provoke(workload: Workload, folder: Path, watch: Watch) -> None:
    """Commit when the files are at their stalest, and then replace them all, again and again."""
    watch.take_peak()  # It is still that of the table before.
    built, batches = committed(workload, folder), -(-workload.rows // BATCH)
    store, table, peaks = built.store, built.table, {}
    with tempfile.TemporaryDirectory(dir=folder.parent.parent) as elsewhere:
        store.snapshot(f"{elsewhere}/base")  # From here on the store tracks changes for a delta.
        orders = [np.random.default_rng(seed).permutation(workload.ids) for seed in range(3)]
        writes = (_ for ids in itertools.cycle(orders) for _ in assigning(table, ids))

        def sizes(passes: int) -> Iterator[int]:
            return (table.stats().disk_bytes for _ in itertools.islice(writes, passes * batches))

        def until_stalest() -> None:
            any(size >= 0.97 * most for size in sizes(3))

        most = max(sizes(3))
        for _ in range(3):
            until_stalest()
            store.commit()
            most = max(most, *sizes(2))
        peaks["rewriting"] = watch.take_peak()
        if hasattr(store, "compact"):
            until_stalest()
            store.compact()
            peaks["compact"] = watch.take_peak()
        until_stalest()
        store.restore(f"{elsewhere}/base")
        peaks["restore, which holds the table twice"] = watch.take_peak()
    built.close()
    print(f"At worst, with one commit held: {workload.rows:,} rows of dim {workload.dim}")
    for name, peak in peaks.items():
        print(f"  peak {times_live(peak, workload)} ({peak >> 20:,} MiB) in {name}")


PARTS = {part.__name__: part for part in (rewrites, training, jobs, worst)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="a factor for all numbers of rows")
    parser.add_argument("--dim", type=int, default=Workload.dim)
    parser.add_argument("--commits", type=int, default=15, help="in training")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    print(f"{machine()}\n{Path(es.__file__).parent}, dim {args.dim} with Adagrad")
    for name in args.only:
        print(flush=True)
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            (folder := Path(scratch, "store")).mkdir()
            with Watch(folder) as watch:
                PARTS[name](folder, watch, args)


if __name__ == "__main__":
    main()
