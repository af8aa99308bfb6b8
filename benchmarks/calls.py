"""The cost of small calls, and of rows of each width, beside FBGEMM in the same run."""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.contenders import Emberstore, Fbgemm
from benchmarks.training import compare
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache

CALLS, ROUNDS = 100, 10


def median_micros(calls: dict, workload: Workload) -> dict[str, float]:
    """Each call's median over steps that only it sees, taking turns with the others."""
    steps = iter(workload.steps(len(calls) * CALLS * ROUNDS))
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            for _ in range(CALLS):
                step, began = next(steps), time.perf_counter()
                call(step)
                times[name].append(time.perf_counter() - began)
    return {name: 1e6 * statistics.median(secs) for name, secs in times.items()}


def small_calls(standard: Workload, folder: Path) -> None:
    cached = Emberstore(standard, folder / "cached", standard.rows)
    spilled = Emberstore(standard, folder / "spilled", standard.rows // 20)
    peer = Fbgemm(standard, 1)
    for step in standard.steps(60):
        spilled.step(step)
    print("\nMedian microseconds for a call")
    for batch in (1, 32, 1024):
        workload = dataclasses.replace(standard, batch=batch)
        cached.workload = spilled.workload = workload
        peer.use(workload)
        wait_until_idle()
        warm_page_cache(folder)
        calls = {
            "lookup(train=False)": lambda step: cached.table.lookup(step.ids, train=False),
            "lookup": lambda step: cached.table.lookup(step.ids),
            "lookup and update": cached.step,
            "FBGEMM's lookup and update": peer.step,
            "lookup and update, 5% cached": spilled.step,
        }
        print(f"  {batch:,} id(s)")
        for name, micros in median_micros(calls, workload).items():
            print(f"    {name:<32}{micros:>7,.0f}")
    cached.close()
    spilled.close()


def widths(standard: Workload, folder: Path, args) -> None:
    print(f"\nNanoseconds per id, with {standard.rows // 4:,} rows")
    for dim in (8, 32, 128, 256):
        workload = dataclasses.replace(standard, rows=standard.rows // 4, dim=dim)
        times = compare(workload, folder / str(dim), args, with_torch=False)
        ours, theirs = map(statistics.mean, times.values())
        print(
            f"  dim {dim:<4}{ours:>6,.0f} against FBGEMM's {theirs:,.0f}: {theirs / ours:.2f} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=20, help="steps in a round")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--only", choices=["calls", "widths"])
    args = parser.parse_args()
    standard = Workload(rows=args.rows)
    print(f"{machine()}\n{standard}")
    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        if args.only != "widths":
            small_calls(standard, Path(scratch))
        if args.only != "calls":
            widths(standard, Path(scratch), args)


if __name__ == "__main__":
    main()
