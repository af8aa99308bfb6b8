"""Disk reads of the spilled standard workload with batches announced ahead, against none.

Reads are counted where the disk tier gives records, so one that is made ahead and then not used
counts too. Every depth starts from the same commit with an empty cache, and counts after a warm-up.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import emberstore as es
from benchmarks.workload import Workload, machine
from emberstore.tiers.disk import DiskTable


class Outcome(NamedTuple):
    reads: int
    prefetched: float  # the share of the reads that no lookup had to make
    secs: float


@contextlib.contextmanager
def counting_reads() -> Iterator[list[int]]:
    """Gives a list that gets the number of records of each read, on whatever thread."""
    sizes, read = [], DiskTable.read_here

    def counted(table, ids):
        found = read(table, ids)
        sizes.append(found.size)
        return found

    with mock.patch.object(DiskTable, "read_here", counted):
        yield sizes


def build(path: Path, workload: Workload) -> None:
    with es.Store(path) as store:
        table = store.table("t", workload.dim, capacity=1, optimizer=es.optim.Adagrad(workload.lr))
        for part in np.array_split(np.sort(workload.ids), 1 + workload.rows // 50_000):
            table.assign(part, np.zeros((len(part), workload.dim), np.float32))


def train(
    table: es.Table,
    batches: Sequence[np.ndarray],
    grads: np.ndarray,
    depth: int | None,
    counted: range,
) -> Outcome:
    """Batches after the `counted` are only announced, as in the middle of a longer job."""
    steps = batches if depth is None else es.prefetched(batches, lambda ids: (table, ids), depth)
    with counting_reads() as sizes:
        for step, ids in enumerate(steps):
            if step == counted.start:
                before, reads_before, start = table.stats(), sum(sizes), time.perf_counter()
            table.lookup(ids)
            table.update(ids, grads)
            if step == counted.stop - 1:
                break
        secs, after, reads = time.perf_counter() - start, table.stats(), sum(sizes) - reads_before
    ahead = (after.prefetched - before.prefetched) / max(1, after.disk_reads - before.disk_reads)
    return Outcome(reads, ahead, secs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 1, 2, 4, 8, 16, 32, 64, 256])
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--batch", type=int, default=Workload.batch)
    parser.add_argument("--dim", type=int, default=Workload.dim)
    parser.add_argument("--cached", type=float, default=0.05, help="the share of the rows")
    parser.add_argument("--warmup", type=int, default=100)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--path", type=Path, help="a folder on the disk to use")
    args = parser.parse_args()
    workload = Workload(rows=args.rows, dim=args.dim, batch=args.batch)
    counted = range(args.warmup, args.warmup + args.steps)
    batches = [step.ids for step in workload.batches(counted.stop + max(args.depths))]
    print(machine())
    print("| Depth | Reads a step | Against none | Read ahead | Time against none |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.path) as folder:
        build(path := Path(folder, "store"), workload)
        outcomes = {}
        for depth in (None, *args.depths):
            with contextlib.ExitStack() as stack:
                stack.callback((store := es.Store(path)).close, commit=False)
                table = store.table("t", capacity=round(args.cached * workload.rows))
                reads, ahead, secs = outcomes[depth] = train(
                    table, batches, workload.grads, depth, counted
                )
            none = outcomes[None]
            print(
                f"| {'none' if depth is None else depth} | {reads / args.steps:,.0f} "
                f"| {reads / none.reads:.3f} | {ahead:.0%} | {secs / none.secs:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
