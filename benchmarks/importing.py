"""Importing each kind of file, and reading a trace, in turns with release 0.1.0.

Each run is a process of its own, whose clock starts after a small file has loaded the kernels.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.workload import machine, wait_until_idle
from emberstore import tools

ROOT = Path(__file__).parent.parent
DIM = 64
EXPORTS = ("rows.parquet", "rows.arrow", "rows.npz", "rows.csv", "rows.txt")
_TIMED = """
import pathlib, sys, tempfile, time
from emberstore import tools

for file in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        if "trace" in pathlib.Path(file).name:
            tools.plan(file, columns=["1-8"], capacities=[1000])
        else:
            tools.import_table(file, folder + "/store", table="t")
        secs = time.perf_counter() - began
print(secs)
"""


def write_files(folder: Path, rows: int) -> None:
    folder.mkdir()
    with es.Store(folder / "store") as store:
        store.table("t", DIM, capacity=None).lookup(es.hash_ids(np.arange(rows)))
    for name in EXPORTS:
        tools.export_table(folder / "store", folder / name)
    _, *lines = (folder / "rows.txt").read_text().splitlines(keepends=True)
    (folder / "glove.txt").write_text("".join(f"w{line}" for line in lines))
    ids = np.random.default_rng(0).zipf(1.2, (rows, 8)) % 10**9
    np.savetxt(folder / "trace.csv", ids, "%d", ",")


def timed(source: Path, folder: Path, name: str) -> float:
    wait_until_idle()
    command = [sys.executable, "-c", _TIMED, folder / "small" / name, folder / "large" / name]
    environment = os.environ | {"PYTHONPATH": str(source.resolve())}
    return float(subprocess.check_output(command, cwd=folder, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", type=Path, help="the source of 0.1.0, to take turns with")
    args = parser.parse_args()
    print(f"{machine()}\n{args.rows:,} rows of dim {DIM}\n")
    sources = [ROOT, *filter(None, [args.release])]
    with tempfile.TemporaryDirectory() as scratch:
        write_files((folder := Path(scratch)) / "small", 1000)
        write_files(folder / "large", args.rows)
        for name in (*EXPORTS, "glove.txt", "trace.csv"):
            rounds = [[timed(each, folder, name) for each in sources] for _ in range(args.rounds)]
            rate = args.rows / statistics.median(secs[0] for secs in rounds)
            gain = statistics.median(secs[-1] / secs[0] for secs in rounds)
            beside = f", {gain:.2f} times the release's" if args.release else ""
            print(f"  {name:<14}{rate:>10,.0f} rows a second{beside}")


if __name__ == "__main__":
    main()
