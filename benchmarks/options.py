"""What a user's own optimizer costs beside the built-in, and how well `threads` bounds the CPU."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import rules
from benchmarks.contenders import Emberstore
from benchmarks.training import race
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache


def custom_rules(workload: Workload, folder: Path) -> None:
    functions = {"Python": rules.adagrad}
    if shutil.which("cc"):
        functions["C"] = rules.build_in_c(folder)
    optimizers = {
        name: rules.as_rule(function, workload.lr) for name, function in functions.items()
    }
    contenders = {
        name: Emberstore(workload, folder / name, workload.rows, optimizer)
        for name, optimizer in ({"emberstore": None} | optimizers).items()
    }
    times = race(contenders, workload, folder, rounds=10, steps_per_round=60)
    built_in = statistics.mean(times.pop("emberstore"))
    print("\nAdagrad as a custom rule, all rows cached")
    for name, measured in times.items():
        print(f"  {name:<8}{statistics.mean(measured) / built_in:.2f} times the built-in's time")


def busy_cores(workload: Workload, folder: Path) -> None:
    print("\nCores kept busy with 5% of rows cached")
    for threads in (1, None):
        store = Emberstore(workload, folder / str(threads), workload.rows // 20, threads=threads)
        steps = workload.steps(200)
        wait_until_idle()
        warm_page_cache(folder)
        wall, cpu = time.perf_counter(), time.process_time()
        for step in steps:
            store.step(step)
        print(
            f"  threads={threads}: {(time.process_time() - cpu) / (time.perf_counter() - wall):.2f}"
        )
        store.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    workload = Workload(rows=args.rows)
    print(f"{machine()}\n{workload}")
    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        custom_rules(workload, Path(scratch))
        busy_cores(workload, Path(scratch))


if __name__ == "__main__":
    main()
