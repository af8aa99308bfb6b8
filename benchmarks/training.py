"""Lookup plus Adagrad update on the standard workload, beside peers in the same run.

Contenders take turns at the same steps. Each turn starts with the page cache warm and is timed
with its own compaction running, which is left to finish before the next contender starts. Their
vectors must agree at the end.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import Emberstore, LruOverRocksdict, TorchEmbedding
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache


def race(
    contenders: dict, workload: Workload, folder: Path, rounds: int, steps_per_round: int
) -> dict:
    """Each contender's nanoseconds per id in each round, after a round of warm-up."""
    steps = workload.steps((rounds + 1) * steps_per_round)
    times = {name: [] for name in contenders}
    last = {}
    for start in range(0, len(steps), steps_per_round):
        for name, contender in contenders.items():
            wait_until_idle()
            warm_page_cache(folder)
            began = time.perf_counter()
            for step in steps[start : start + steps_per_round]:
                last[name] = contender.step(step)
            elapsed = time.perf_counter() - began
            times[name].append(1e9 * elapsed / (steps_per_round * workload.batch))
    for name, contender in contenders.items():
        # Adagrad's first step is lr * sign(g), so a sum that rounds across zero differs for good.
        agreeing = np.isclose(last[name], last["emberstore"], atol=1e-4).mean()
        if agreeing < 0.9999:
            raise SystemExit(f"{name} and emberstore agree on only {agreeing:.2%} of values")
        contender.close()
    return {name: measured[1:] for name, measured in times.items()}


def report(title: str, times: dict, target: float) -> None:
    means = {name: statistics.mean(measured) for name, measured in times.items()}
    ours = means.pop("emberstore")
    print(f"\n{title}")
    for name, measured in times.items():
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}"
        print(f"  {name:<38}{statistics.mean(measured):>7,.0f} ns per id  ({spread})")
    print(f"  {min(means.values()) / ours:.1f} times the best peer's speed (target {target:g})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=60, help="steps in a round")
    parser.add_argument("--only", choices=["cached", "spilled"])
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    workload = Workload(rows=args.rows)
    print(f"{machine()}\n{workload}")

    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        folder = Path(scratch)
        if args.only != "spilled":
            contenders = {"emberstore": Emberstore(workload, folder / "cached", workload.rows)}
            for threads in (1, 2):
                name = f"nn.Embedding(sparse=True), {threads} thread(s)"
                contenders[name] = TorchEmbedding(workload, threads)
            report(
                "All rows cached", race(contenders, workload, folder, args.rounds, args.steps), 2.5
            )
        if args.only != "cached":
            capacity = workload.rows // 20
            contenders = {
                "emberstore": Emberstore(workload, folder / "spilled", capacity),
                "OrderedDict LRU over rocksdict": LruOverRocksdict(
                    workload, folder / "lru", capacity
                ),
            }
            report(
                "5% of rows cached", race(contenders, workload, folder, args.rounds, args.steps), 3
            )


if __name__ == "__main__":
    main()
