"""Memory, disk and commit time as a table grows tenfold under one cache, by the stress tool."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workload import machine


def stress(rows: int, args) -> dict:
    """In a process of its own, so that its peak memory is its own."""
    with tempfile.TemporaryDirectory(dir=args.path) as folder:
        options = {"rows": rows, "dim": 16, "capacity": args.capacity, "steps": 500, "prefetch": 4}
        flags = [f"--{name}={value}" for name, value in (options | {"path": folder}).items()]
        command = [sys.executable, "-m", "emberstore", "stress", "--json", *flags, *args.flags]
        return json.loads(subprocess.check_output(command))


def summary(report: dict) -> dict[str, float]:
    commits = report["commits"][1:]  # the first ends the build
    return {
        "peak memory, MiB": report["peak_memory_bytes"] / 2**20,
        "disk at the end, times the rows": report["disk_ratio"],
        "disk at its peak, times the rows": report["peak_disk_ratio"],
        "write amplification": report["write_amplification"] or float("nan"),
        "build, thousand rows a second": report["options"]["rows"] / report["build_secs"] / 1e3,
        "training, ns per id": 1e9 / report["speed"]["ids_per_sec"],
        "commit, seconds": statistics.median(commit["secs"] for commit in commits),
        "commit, thousand changed rows": statistics.median(c["changed_rows"] for c in commits)
        / 1e3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="of the larger table")
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args, flags = parser.parse_known_args()
    args.flags = flags  # passed on to the stress tool, which fails on a wrong row
    print(machine(), flush=True)
    stress(1000, args)  # so that compiling counts in neither
    small, large = (summary(stress(rows, args)) for rows in (args.rows // 10, args.rows))
    print(f"{'rows, all found right':<34}{args.rows // 10:>13,}{args.rows:>13,}")
    for name in small:
        print(f"{name:<34}{small[name]:>13,.2f}{large[name]:>13,.2f}")


if __name__ == "__main__":
    main()
