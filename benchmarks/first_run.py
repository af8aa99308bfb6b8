"""The time that a first run spends compiling, beside a second run that finds its kernels cached."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import emberstore as es
from benchmarks.workload import machine


def stages() -> dict[str, float]:
    times, start, rng = {}, time.perf_counter(), np.random.default_rng(0)

    def lap(stage: str) -> None:
        nonlocal start
        times[stage], start = time.perf_counter() - start, time.perf_counter()

    with tempfile.TemporaryDirectory() as folder, es.Store(folder) as store:
        table = store.table("t", 16, capacity=1_000, optimizer=es.optim.Adagrad())
        table.update(np.arange(500), table.lookup(np.arange(500)))
        lap("the first step")
        store.commit()
        lap("the first commit")
        for ids in rng.integers(5_000, size=(20, 500)):
            table.update(ids, table.lookup(ids))
        lap("the first rows read from disk")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().child:
        print(json.dumps(stages()))
        return
    print(f"{machine()}\n")
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.first_run", "--child"]
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        first, second = (
            json.loads(
                subprocess.run(command, env=environment, capture_output=True, check=True).stdout
            )
            for _ in range(2)
        )
    for times in (first, second):
        times["in all"] = sum(times.values())
    for stage in first:
        print(f"  {stage:<32}{first[stage]:>5.1f} s, and in a second run {second[stage]:.1f} s")


if __name__ == "__main__":
    main()
