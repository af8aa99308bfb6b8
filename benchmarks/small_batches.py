"""What the PyTorch layers cost when a batch is small, beside a peer in the same run."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

import emberstore as es
import emberstore.nn.torch as enn
from benchmarks.workload import machine

ROWS, DIM, FEATURES, STEP_IDS = 100_000, 64, 26, 256
Call = Callable[[int], object]


def filled(store: es.Store, name: str) -> es.Table:
    table = store.table(name, DIM, optimizer=es.optim.Adagrad(0.05))
    table.lookup(np.arange(ROWS))
    return table


def collection(store: es.Store, *, shared: bool, training: bool) -> tuple[Call, Call]:
    """A forward pass over one id for each feature, and the same through `nn.Embedding`s."""
    names = [f"C{n}" for n in range(FEATURES)]
    tables = {name: filled(store, "shared" if shared else name) for name in names}
    ours = enn.EmbeddingCollection(tables).train(training)
    theirs = {name: torch.nn.Embedding(ROWS, DIM) for name in names}
    drawn = torch.randint(ROWS, (64, FEATURES, 1), generator=torch.Generator().manual_seed(0))
    batches = [dict(zip(names, ids, strict=True)) for ids in drawn]

    def peer(n: int) -> object:
        batch = batches[n % len(batches)]
        return {name: layer(batch[name]) for name, layer in theirs.items()}

    return lambda n: ours(batches[n % len(batches)]), peer


class Bare(torch.autograd.Function):
    """The least that any layer could do: it checks nothing, and steps in the backward pass."""

    @staticmethod
    def forward(ctx, anchor: torch.Tensor, table: es.Table, ids: torch.Tensor) -> torch.Tensor:
        ctx.table, ctx.ids = table, ids.numpy()
        return torch.from_numpy(table.lookup(ctx.ids))

    @staticmethod
    def backward(ctx, grads: torch.Tensor) -> tuple:
        ctx.table.update(ctx.ids, grads.numpy())
        return None, None, None


def step(store: es.Store, *, bare: bool = False) -> tuple[Call, Call]:
    """A step through a layer and its optimizer, and the same through the NumPy API."""
    layer, table = enn.Embedding(filled(store, "layer")), filled(store, "numpy")
    optimizer, rng = enn.TableOptimizer(layer), np.random.default_rng(0)
    ids, grads = rng.integers(ROWS, size=(64, STEP_IDS)), rng.normal(size=(STEP_IDS, DIM))
    grads = grads.astype(np.float32)
    tensors, of_tensors = torch.from_numpy(ids).unbind(), torch.from_numpy(grads)

    def ours(n: int) -> None:
        optimizer.zero_grad()
        layer(tensors[n % len(ids)]).backward(of_tensors)
        optimizer.step()

    def least(n: int) -> None:
        Bare.apply(layer.anchor, layer.table, tensors[n % len(ids)]).backward(of_tensors)

    def peer(n: int) -> None:
        table.lookup(ids[n % len(ids)])
        table.update(ids[n % len(ids)], grads)

    return least if bare else ours, peer


def race(label: str, calls: tuple[Call, Call], target: float, rounds: int) -> None:
    """The two take turns, and each round gives a ratio."""
    times: list[list[float]] = [[], []]
    for _ in range(1 + rounds):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            for n in range(128):
                call(n)
            own.append((time.perf_counter() - start) / 128 * 1e6)
    ours, theirs = (own[1:] for own in times)  # The first round loads kernels.
    low, ratio, high = statistics.quantiles(np.divide(ours, theirs))
    print(
        f"  {label:<40}{np.median(ours):>6.0f} µs against {np.median(theirs):>4.0f}:"
        f" {ratio:.2f} times ({low:.2f} to {high:.2f}; target {target})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    print(f"{machine()}\n{ROWS:,} rows of dim {DIM} in each table, all cached; medians\n")
    with es.Store() as store:
        print(f"{FEATURES} features of one id each, against nn.Embedding")
        for shared in (False, True):
            label = "one table" if shared else f"{FEATURES} tables"
            with torch.no_grad():
                race(
                    f"{label}, serving", collection(store, shared=shared, training=False), 4, rounds
                )
            race(f"{label}, training", collection(store, shared=shared, training=True), 4, rounds)
        print(f"A step of {STEP_IDS} ids, against the NumPy API")
        race("a layer and its optimizer", step(store), 1.7, rounds)
        race("a bare autograd.Function", step(store, bare=True), 1.7, rounds)


if __name__ == "__main__":
    main()
