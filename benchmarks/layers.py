"""A step through the PyTorch layer beside the same step through the NumPy API, all rows cached."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import emberstore.nn.torch as enn
from benchmarks.contenders import Emberstore
from benchmarks.training import race
from benchmarks.workload import Step, Workload, machine

TARGET = 1.25


class Layer(Emberstore):
    def __init__(self, workload: Workload, folder: Path, capacity: int) -> None:
        super().__init__(workload, folder, capacity)
        self.layer = enn.Embedding(self.table)
        self.optimizer = enn.TableOptimizer(self.layer)
        self.grads = torch.from_numpy(workload.grads)

    def step(self, step: Step) -> np.ndarray:
        self.optimizer.zero_grad()
        vectors = self.layer(torch.from_numpy(step.ids))
        vectors.backward(self.grads)
        self.optimizer.step()
        return vectors.detach().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--batch", type=int, default=Workload.batch, help="ids in a step")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40, help="steps in a round")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    workload = Workload(rows=args.rows, batch=args.batch)
    print(f"{machine()}\n{workload}\n")

    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        folder = Path(scratch)
        contenders = {
            "emberstore": Emberstore(workload, folder / "numpy", workload.rows),
            "layer": Layer(workload, folder / "layer", workload.rows),
        }
        times = race(contenders, workload, folder, args.rounds, args.steps)
    plain, layer = times.values()
    for name, measured in [("NumPy API", plain), ("PyTorch layer", layer)]:
        mean, spread = statistics.mean(measured), f"{min(measured):,.0f} to {max(measured):,.0f}"
        step_ms = mean * workload.batch / 1e6
        print(f"  {name:<16}{mean:>7,.0f} ns per id  ({spread}), {step_ms:.2f} ms a step")
    target = f" (target {TARGET} at most)" if workload == Workload() else ""
    print(f"  {sum(layer) / sum(plain):.2f} times the NumPy API's time{target}")


if __name__ == "__main__":
    main()
