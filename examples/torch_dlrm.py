"""Train a DLRM-style click model in PyTorch. Kill it, run it again, and it resumes.

Under torchrun the table is sharded over the ranks, which divide each batch between them.
"""

import argparse
import itertools
import math
import sys
from pathlib import Path

import click_log
import flags
import numpy as np
import torch
import torch_ranks
from log_files import LogError
from reporting import auc, digest, progress_bar, show, show_cache
from torch import nn

import emberstore as es
import emberstore.nn.torch as enn

DIM = 16
BATCH_SIZE = 256
TABLE_LR, TABLE_EPS, DENSE_LR = 0.05, 1e-4, 3e-3
OWNER = "examples/torch_dlrm.py"  # committed with the model, so that a later run knows its store


class Dlrm(nn.Module):
    """The integers become one more vector, and an MLP reads the dot products of all pairs."""

    def __init__(self, categories: nn.Module) -> None:
        super().__init__()
        vectors = len(click_log.CATEGORIES) + 1
        self.categories = categories
        self.bottom = nn.Sequential(
            nn.Linear(len(click_log.INTEGERS), 64), nn.ReLU(), nn.Linear(64, DIM)
        )
        self.top = nn.Sequential(
            nn.Linear(DIM + math.comb(vectors, 2), 64), nn.ReLU(), nn.Linear(64, 1)
        )
        pairs = torch.ones(vectors, vectors).triu(1).flatten().nonzero().flatten()
        self.register_buffer("pairs", pairs, persistent=False)

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        vectors = torch.cat([dense[:, None], self.categories(ids)], dim=1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], dim=1)).flatten()


def category_ids(batch: click_log.Impressions) -> np.ndarray:
    return batch.ids[:, len(click_log.INTEGERS) :]


def logits(model: nn.Module, batch: click_log.Impressions) -> torch.Tensor:
    return model(torch.from_numpy(batch.numbers), torch.from_numpy(category_ids(batch)))


def learn(model: nn.Module, optimizers: list, batch: click_log.Impressions) -> None:
    part = batch[torch_ranks.own_part()]
    clicked = torch.from_numpy(part.clicked).float()
    model.zero_grad()
    losses = nn.functional.binary_cross_entropy_with_logits(
        logits(model, part), clicked, reduction="none"
    )
    # Gradients are averaged over the ranks, whose parts may be uneven.
    (losses.sum() / (len(batch) / torch_ranks.world_size())).backward()
    for optimizer in optimizers:
        optimizer.step()


@torch.no_grad()  # so no row is made or changed, and unknown ids read as zeros
def predict(model: Dlrm, impressions: click_log.Impressions) -> np.ndarray:
    return torch.cat([logits(model, batch) for batch in impressions.batches(BATCH_SIZE)]).numpy()


def make_table(store: es.Store, capacity: int | None) -> es.Table:
    return store.table(
        "categories",
        dim=DIM,
        capacity=capacity,
        initializer=es.init.Normal(std=0.01),
        optimizer=es.optim.Adagrad(lr=TABLE_LR, eps=TABLE_EPS),
    )


def train(store: es.Store, log: click_log.ClickLog, options: argparse.Namespace) -> Dlrm:
    """One pass over the log, from where the store's last commit left off."""
    run = {"owner": OWNER, "log": [log.training_size, digest(log.held_out.ids)]}
    require_same_run(store, run)
    capacity = math.ceil(options.cached * log.training_ids / torch_ranks.world_size())
    table = make_table(store, capacity if options.cached < 1 else None)
    torch.manual_seed(0)
    model = Dlrm(enn.Embedding(table))
    optimizer = enn.TableOptimizer(model, dense=torch.optim.Adam(model.parameters(), DENSE_LR))
    objects = {"model": model, "optimizer": optimizer}
    done, steps = enn.load(store, objects) or 0, math.ceil(log.training_size / BATCH_SIZE)
    if done:
        show("Resumed", f"at step {done:,} of {steps:,}")

    batches = itertools.islice(log.training_batches(BATCH_SIZE), done, None)
    part, replica = torch_ranks.own_part(), torch_ranks.replicated(model)
    batches = es.prefetched(batches, lambda batch: (table, category_ids(batch[part])))
    with progress_bar() as progress:
        task = progress.add_task("Training", total=steps, completed=done)
        for step, batch in enumerate(batches, done + 1):
            learn(replica, [optimizer], batch)
            if step % options.commit_every == 0 or step == steps:
                # The rows, the dense weights and the place in the log: all are kept, or none.
                enn.save(store, objects, step=step, extra=run)
            progress.advance(task)
    show_cache(table)
    return model


def require_same_run(store: es.Store, run: dict) -> None:
    saved = store.extra
    if saved is None and not (store.tables or store.kept):
        return
    if not isinstance(saved, dict) or saved.get("owner") != OWNER or "emberstore.nn" not in saved:
        sys.exit(f"error: {store.path} is not this example's store; choose another --store")
    if saved["log"] != run["log"]:
        sys.exit(f"error: {store.path} was trained on another log; choose another --store")


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    print(f"Reading {options.data}" if options.data else "Generating a click log", flush=True)
    log = click_log.read(options.data) if options.data else click_log.generate(options.impressions)
    held_out = log.held_out
    show("Impressions", f"{log.training_size:,} to train on, the last {len(held_out):,} held out")
    with torch_ranks.open_store(options.store) as store:
        predictions = predict(train(store, log, options), held_out)
    clicks = held_out.clicked
    show("Held-out AUC", f"{auc(clicks, predictions):.4f} over {clicks.sum():,} clicks")
    show("Digest", digest(predictions))


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add_log(parser, "impressions", generated=500_000)
    flags.add_cached(parser)
    parser.add_argument(
        "--commit-every", type=flags.positive_integer, default=200, help="in steps (%(default)s)"
    )
    parser.add_argument(
        "--store", type=Path, default="runs/dlrm", help="the store's folder (%(default)s)"
    )
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        with torch_ranks.joined():
            main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
