"""One memory budget for 26 tables: its re-reads against one merged table, and its peak memory.

The tables have 3 to 400,000 rows, evenly spaced on a log scale, and each gets 2,048 ids of a step
by Zipf 1.05. They start empty, so every disk read is a re-read. Each contender has the same bytes
of cache: 5% of all rows. The merged table holds all the ids, and needs no division.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import emberstore as es
from benchmarks.workload import machine
from emberstore.cache.arena import slot_bytes

DISK_BUFFER = 32 << 20


@dataclass
class Tables:
    count: int = 26
    largest: int = 400_000
    batch: int = 2048
    dim: int = 64
    exponent: float = 1.05

    @property
    def sizes(self) -> list[int]:
        return [round(size) for size in np.geomspace(3, self.largest, self.count)]

    @property
    def row_bytes(self) -> int:
        """Of a cached row with Adagrad's state."""
        return slot_bytes(32 + 8 * self.dim)

    def steps(self, count: int, flip_every: int = 0) -> Iterator[list[np.ndarray]]:
        """With `flip_every`, the even and the odd tables take turns at a 16th of their traffic."""
        rng = np.random.default_rng(0)
        laws = [np.cumsum(np.arange(1.0, size + 1) ** -self.exponent) for size in self.sizes]
        for step in range(count):
            quiet = step // flip_every % 2 if flip_every else None
            draws = (self.batch // (16 if n % 2 == quiet else 1) for n in range(self.count))
            yield [
                es.hash_ids(law.searchsorted(rng.random(size) * law[-1]), salt=number)
                for number, (law, size) in enumerate(zip(laws, draws, strict=True))
            ]


class Outcome(NamedTuple):
    rereads: int
    secs: float
    moved: float  # the memory that changed tables in the second half, as a share of it all


def train(
    store: es.Store, tables: Tables, steps: Sequence[list[np.ndarray]], **capacity
) -> Outcome:
    names = [f"t{number}" for number in range(len(steps[0]))]
    optimizer = es.optim.Adagrad(0.05)
    made = [store.table(name, tables.dim, optimizer=optimizer, **capacity) for name in names]
    secs, shares = 0.0, []
    for step in steps:
        start = time.perf_counter()
        vectors = store.lookup(dict(zip(names, step, strict=True)))
        store.update({name: (ids, vectors[name]) for name, ids in zip(names, step, strict=True)})
        secs += time.perf_counter() - start
        shares.append([table.stats().share_bytes or 0 for table in made])
    lost = -np.diff(shares[len(shares) // 2 :], axis=0).clip(max=0).sum()
    reads = sum(table.stats().disk_reads for table in made)
    return Outcome(reads, secs, lost / max(1, sum(shares[-1])))


def contest(tables: Tables, steps: Sequence[list[np.ndarray]], rows: int) -> dict[str, Outcome]:
    outcomes = {}
    with es.Store(disk_buffer=DISK_BUFFER) as store:
        merged = [[np.concatenate(step)] for step in steps]
        outcomes["one merged table"] = train(store, tables, merged, capacity=rows)
    with es.Store(disk_buffer=DISK_BUFFER) as store:
        outcomes["equal capacities"] = train(store, tables, steps, capacity=rows // tables.count)
    with es.Store(disk_buffer=DISK_BUFFER, memory=DISK_BUFFER + rows * tables.row_bytes) as store:
        outcomes["one budget"] = train(store, tables, steps)
    return outcomes


def show_rereads(args) -> None:
    tables = Tables(dim=args.dim)
    rows = round(args.cached * sum(tables.sizes))
    print(f"{sum(tables.sizes):,} rows, {rows:,} cached, {args.steps} steps")
    print(
        "| Traffic | Contender | Re-reads | Against merged | Memory moved | Time against merged |"
    )
    print("|---|---|---|---|---|---|")
    for traffic, flip_every in (("steady", 0), ("shifting", 100)):
        outcomes = contest(tables, list(tables.steps(args.steps, flip_every)), rows)
        merged = outcomes["one merged table"]
        for name, (reads, secs, moved) in outcomes.items():
            print(
                f"| {traffic} | {name} | {reads:,} | {reads / merged.rereads:.3f} | {moved:.1%} "
                f"| {secs / merged.secs:.2f} |",
                flush=True,
            )


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_memory(scale: int, memory: str, dim: int, steps: int, path: str) -> dict[str, int]:
    """Load every row, then train on traffic that shifts. Call it in a process of its own."""
    tables = Tables(largest=Tables.largest * scale, dim=dim)
    traffic = list(tables.steps(steps, 100))
    with es.Store(memory="2MiB") as store:  # so that loading the kernels is not counted
        train(store, tables, traffic[:3])
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_bytes("VmRSS")
    with es.Store(path, memory=memory) as store:
        for number, size in enumerate(tables.sizes):
            table = store.table(f"t{number}", dim, optimizer=es.optim.Adagrad(0.05))
            for start in range(0, size, 8192):
                table.lookup(es.hash_ids(np.arange(start, min(start + 8192, size)), salt=number))
        train(store, tables, traffic)
        store.commit()
    return {"rows": sum(tables.sizes), "before": before, "peak": resident_bytes("VmHWM")}


def show_memory(args) -> None:
    print(f"| Rows | Before the store, MiB | Peak above that under {args.memory}, MiB |")
    print("|---|---|---|")
    for scale in args.scales:
        with tempfile.TemporaryDirectory(dir=args.path) as folder:
            arguments = scale, args.memory, args.dim, args.steps, folder
            code = (
                "import json; from benchmarks.budget import measure_memory; "
                f"print(json.dumps(measure_memory{arguments!r}))"
            )
            found = json.loads(subprocess.check_output([sys.executable, "-c", code]))
        before, above = found["before"] / 2**20, (found["peak"] - found["before"]) / 2**20
        print(f"| {found['rows']:,} | {before:.0f} | {above:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("rereads", "memory"))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--dim", type=int, default=Tables.dim)
    parser.add_argument("--cached", type=float, default=0.05, help="the share of the rows")
    parser.add_argument("--memory", default="256MiB", help="the budget whose peak is measured")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="of the largest")
    parser.add_argument("--path", type=Path, help="a folder on the disk to use")
    args = parser.parse_args()
    print(machine())
    if args.only != "memory":
        show_rereads(args)
    if args.only != "rereads":
        show_memory(args)


if __name__ == "__main__":
    main()
