"""A DLRM's training step on a GPU: over a table, and over PyTorch's and FBGEMM's own layers.

The standard workload's batch is 2,048 samples of 26 features, each a bag of one id. Without a GPU
the same runs on the CPU, which checks this script and measures nothing of use.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import turns
from benchmarks.workload import Workload, machine

FEATURES, NUMBERS, SPILLED_SHARE = 26, 13, 0.05
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIMIT, ON_CPU, MANAGED = "nn.EmbeddingBag, GPU", "nn.EmbeddingBag, CPU", "FBGEMM, managed cache"
PATHS = {
    "vectors": {"transfer": "vectors"},
    "distinct": {"transfer": "distinct"},
    "distinct, overlap": {"transfer": "distinct", "overlap": True},
}


def mlp(*sizes: int) -> nn.Module:
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*[each for a, b in pairs for each in (nn.Linear(a, b), nn.ReLU())][:-1])


class Dlrm(nn.Module):
    """The dense part, with the sizes that its authors give for Criteo's Kaggle log."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.bottom = mlp(NUMBERS, 512, 256, dim)
        self.top = mlp(dim + math.comb(FEATURES + 1, 2), 512, 256, 1)
        pairs = torch.ones(FEATURES + 1, FEATURES + 1).triu(1).flatten().nonzero().flatten()
        self.register_buffer("pairs", pairs)

    def forward(self, numbers: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        vectors = torch.cat([dense[:, None], pooled.view(len(dense), FEATURES, -1)], dim=1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], dim=1)).flatten()


class Pytorch:
    """`nn.EmbeddingBag` with sparse gradients. It is handed row numbers."""

    takes_ids = False

    def __init__(self, workload: Workload, device: str) -> None:
        weight = torch.empty(workload.rows, workload.dim, device=device)
        for part in workload.parts():
            weight[part[0] : part[-1] + 1] = torch.from_numpy(workload.first_vectors(part))
        self.layer = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
        self.optimizer = torch.optim.Adagrad(self.layer.parameters(), workload.lr)
        self.starts = torch.from_numpy(workload.offsets[:-1]).to(device)
        torch.sparse.check_sparse_tensor_invariants.disable()

    def pooled(self, rows: torch.Tensor, _following: torch.Tensor) -> torch.Tensor:
        return self.layer(rows.to(self.starts.device), self.starts).to(DEVICE)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def finish(self) -> None:
        pass


class Fbgemm(Pytorch):
    """Rows in managed memory under a cache on the GPU, with Adagrad in the backward pass."""

    def __init__(self, workload: Workload) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.MANAGED_CACHING, ops.ComputeDevice.CUDA
        self.layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.dim, *place)],
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=workload.lr,
            eps=1e-10,
            cache_load_factor=SPILLED_SHARE,
        )
        (weight,) = self.layer.split_embedding_weights()
        for part in workload.parts():
            weight[part[0] : part[-1] + 1] = torch.from_numpy(workload.first_vectors(part))
        self.starts = torch.from_numpy(workload.offsets).to(DEVICE)

    def step(self) -> None:
        pass


class Emberstore:
    takes_ids = True

    def __init__(self, workload, folder, spilled, release=None, overlap=False, **options) -> None:
        if release:
            sys.path.insert(0, release)
        import emberstore as es
        import emberstore.nn.torch as enn

        assert not release or Path(es.__file__).is_relative_to(release)
        capacity = int(workload.rows * (SPILLED_SHARE if spilled else 1))
        self.store, self.spilled = es.Store(folder), spilled
        rule = es.optim.Adagrad(workload.lr)
        self.table = self.store.table("t", workload.dim, capacity=capacity, optimizer=rule)
        for part in workload.parts():
            self.table.assign(workload.ids[part], workload.first_vectors(part))
        if spilled:
            self.store.commit()
        self.layer = enn.EmbeddingBag(self.table, "sum", **options).to(DEVICE)
        self.optimizer = enn.TableOptimizer(self.layer, **({"overlap": True} if overlap else {}))
        self.starts = torch.from_numpy(workload.offsets[:-1])

    def pooled(self, ids: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        pooled = self.layer(ids, self.starts)
        if self.spilled:
            self.layer.prefetch(following)
        return pooled

    step = Pytorch.step

    def finish(self) -> None:
        len(self.table)  # This waits for an overlapped step.


def contend(workload: dict, steps: int, kind: str, **options) -> None:
    """A contender's process. Each trains the same model on the same batches."""
    workload = Workload(**workload)
    sparse = {"pytorch": Pytorch, "fbgemm": Fbgemm, "emberstore": Emberstore}[kind](
        workload, **options
    )
    torch.manual_seed(0)
    model, samples = Dlrm(workload.dim).to(DEVICE), workload.batch // workload.bag // FEATURES
    dense = torch.optim.Adagrad(model.parameters(), 1e-3)
    numbers = torch.rand(samples, NUMBERS).to(DEVICE)
    clicks = (torch.rand(samples) < 0.25).float().to(DEVICE)
    batches = [
        torch.from_numpy(step.ids if sparse.takes_ids else step.positions)
        for step in workload.steps(steps + 1)
    ]
    pairs = itertools.pairwise(batches)

    def answer(steps: int) -> dict:
        began = time.perf_counter()
        for _ in range(steps):
            logits = model(numbers, sparse.pooled(*next(pairs)))
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
            loss.backward()
            sparse.step()
            dense.step()
            dense.zero_grad()
        sparse.finish()
        last = loss.item()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return {"ms": 1e3 * (time.perf_counter() - began) / steps, "loss": last}

    turns.serve(answer)


def has_managed_cache() -> bool:
    with contextlib.suppress(ImportError):
        import fbgemm_gpu

        return DEVICE.type == "cuda" and fbgemm_gpu.__variant__ == "cuda"
    return False


def lineup(spilled: bool, release: Path | None, folder: Path) -> dict[str, dict]:
    paths = ({"release": {"release": str(release.resolve())}} if release else {}) | PATHS
    contenders = {
        LIMIT: {"kind": "pytorch", "device": DEVICE.type},
        ON_CPU: {"kind": "pytorch", "device": "cpu"},
    }
    if has_managed_cache():
        contenders[MANAGED] = {"kind": "fbgemm"}
    for name, options in paths.items():
        place = {"folder": str(folder / name), "spilled": spilled}
        contenders[name] = {"kind": "emberstore"} | place | options
    return contenders


def race(contenders: dict[str, dict], workload: Workload, rounds: int, steps: int) -> dict:
    """Each contender's answers. The first round warms up, and is left out."""
    shared = {"workload": dataclasses.asdict(workload), "steps": (rounds + 1) * steps}
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(turns.Contender("benchmarks.gpu", **shared, **settings))
            for name, settings in contenders.items()
        }
        with ThreadPoolExecutor(len(running)) as threads:
            list(threads.map(lambda each: each.turn(steps=steps), running.values()))
        answers = {name: [] for name in running}
        for _ in range(rounds):
            for name, each in running.items():
                answers[name].append(each.turn(steps=steps))
    return answers


def report(answers: dict[str, list[dict]]) -> None:
    means = {name: statistics.mean(a["ms"] for a in each) for name, each in answers.items()}
    former = "release" if "release" in means else "vectors"
    print(f"  {'':<24}{'ms a step':>10}{'':<18}{'x ' + former:>10}{'x CPU':>8}{'last loss':>11}")
    for name, each in answers.items():
        times = [answer["ms"] for answer in each]
        print(
            f"  {name:<24}{means[name]:>10.2f}{f'  ({min(times):.2f} to {max(times):.2f})':<18}"
            f"{means[former] / means[name]:>10.2f}{means[ON_CPU] / means[name]:>8.2f}"
            f"{each[-1]['loss']:>11.5f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--samples", type=int, default=Workload.batch // FEATURES, help="in a step")
    parser.add_argument("--bag", type=int, default=1, help="ids of each feature in a sample")
    parser.add_argument("--cases", nargs="+", choices=["cached", "spilled"])
    parser.add_argument("--rounds", type=int, default=6 if DEVICE.type == "cuda" else 1)
    parser.add_argument("--steps", type=int, default=50, help="steps in a round")
    parser.add_argument("--release", type=Path, help="a checkout of 0.1.0, to measure as well")
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        contend(**args.serve)
        return
    workload = Workload(rows=args.rows, batch=args.samples * FEATURES * args.bag, bag=args.bag)
    distinct = len(np.unique(workload.steps(1)[0].ids)) / workload.batch
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU"
    print(f"{machine()}, {device}, torch {torch.__version__}\n{workload}")
    print(f"{distinct:.0%} of a batch's ids are distinct")
    for case in args.cases or ["cached", "spilled"]:
        with tempfile.TemporaryDirectory(dir=args.path) as folder:
            contenders = lineup(case == "spilled", args.release, Path(folder))
            answers = race(contenders, workload, args.rounds, args.steps)
        print(f"\n{case}")
        report(answers)


if __name__ == "__main__":
    main()
