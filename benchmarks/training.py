"""Lookup plus Adagrad update with all rows cached, beside FBGEMM in the same run.

Contenders take turns at the same steps, and their vectors must agree at the end.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.charts import draw_bars
from benchmarks.contenders import Emberstore, EmberstoreTables, Fbgemm, TorchEmbedding
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache

# A row in 16 bits wanders from the exact one by its rounding, which adds up over the steps.
ROUNDING_DRIFT = 0.1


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
    require_agreement(last, 1e-4 if workload.dtype == "float32" else ROUNDING_DRIFT)
    for contender in contenders.values():
        contender.close()
    return {name: measured[1:] for name, measured in times.items()}


def require_agreement(results: dict, tolerance: float = 1e-4) -> None:
    def side_by_side(vectors):
        return np.hstack(list(vectors.values())) if isinstance(vectors, dict) else vectors

    (first, expected), *others = results.items()
    for name, vectors in others:
        # Adagrad's first step is lr * sign(g), so a sum that rounds across zero differs for good.
        agreeing = np.isclose(side_by_side(vectors), side_by_side(expected), atol=tolerance).mean()
        if agreeing < 0.999:
            raise SystemExit(f"{name} and {first} agree on only {agreeing:.2%} of values")


def spread(values: list[float], digits: int = 0) -> str:
    mean, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.mean, min, max))
    return f"{mean:>8} ({low} to {high})"


def cases(standard: Workload) -> dict[str, tuple[Workload, float]]:
    """Each case's workload, and the multiple of FBGEMM's speed that it aims for."""
    found = {}
    for dim in (64, 16):
        for law, exponent in (("Zipf", standard.exponent), ("uniform", 0.0)):
            for form, bag in (("single ids", 1), ("bags of 20", 20)):
                batch = standard.batch // bag * bag
                case = dataclasses.replace(
                    standard, dim=dim, exponent=exponent, bag=bag, batch=batch
                )
                found[f"dim {dim}, {law}, {form}"] = case, 3.5 if case == standard else 2
    tables = dataclasses.replace(standard, rows=standard.rows // 26, tables=26)
    return found | {"26 tables of dim 64": (tables, 1.5)}


def compare(workload: Workload, folder: Path, args, *, with_torch: bool) -> dict[str, list[float]]:
    """Each contender's times; a peer's at its better thread count."""
    ours = EmberstoreTables if workload.tables > 1 else Emberstore
    peers = {"FBGEMM": Fbgemm} | (
        {"nn.Embedding(sparse=True)": TorchEmbedding} if with_torch else {}
    )
    contenders = {"emberstore": ours(workload, folder, workload.rows)}
    for name, peer in peers.items():
        contenders |= {(name, threads): peer(workload, threads) for threads in (1, 2)}
    times = race(contenders, workload, folder, args.rounds, args.steps)
    best = {name: min(times[name, 1], times[name, 2], key=sum) for name in peers}
    return {"emberstore": times["emberstore"]} | best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=20, help="steps in a round")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--path", type=Path, help="a folder for the stores")
    parser.add_argument("--plot", type=Path, help="a file for a picture")
    args = parser.parse_args()
    standard, bars = Workload(rows=args.rows), {}
    print(f"{machine()}\n{standard}")
    for title, (workload, target) in cases(standard).items():
        if args.only in title:
            with tempfile.TemporaryDirectory(dir=args.path) as scratch:
                times = compare(workload, Path(scratch), args, with_torch=workload == standard)
            print(f"\n{title}")
            for name, measured in times.items():
                print(f"  {name:<28}{spread(measured)} ns per id")
            ratio = sum(times["FBGEMM"]) / sum(times["emberstore"])
            print(f"  {ratio:.2f} times FBGEMM's speed (target {target:g})", flush=True)
            bars[title] = {name: statistics.mean(measured) for name, measured in times.items()}
    if args.plot:
        draw_bars(args.plot, "ns per id", bars)


if __name__ == "__main__":
    main()
