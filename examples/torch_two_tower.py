"""Train a two-tower retrieval model by sampled softmax, on ratings in time order."""

import argparse
import math
import sys
from collections import defaultdict

import flags
import numpy as np
import rating_log
import torch
from log_files import LogError
from rating_log import DAY_SECS, Ratings
from ratings import LogClock
from reporting import digest, progress_bar, show, show_cache

import emberstore as es
import emberstore.nn.torch as enn

DIM, BATCH_SIZE, NEGATIVES, K = 32, 256, 256, 20
LEARNING_RATE, START_STD = 0.1, 0.05
REFRESH_EVERY = 10  # steps
UNKNOWN = -1  # the row of every user or item that has none of its own


def sampled_softmax(
    users: torch.Tensor,
    items: torch.Tensor,
    negatives: torch.Tensor,
    chances: np.ndarray,
    is_hit: np.ndarray,
) -> torch.Tensor:
    """Less the log of how often it is drawn, a negative stands for all the items that were not."""
    corrected = users @ negatives.T - torch.from_numpy(np.log(len(chances) * chances)).float()
    corrected = corrected.masked_fill(torch.from_numpy(is_hit), -math.inf)
    logits = torch.cat([(users * items).sum(dim=1, keepdim=True), corrected], dim=1)
    return -logits.log_softmax(dim=1)[:, 0].sum()


def train(users: es.Table, items: es.Table, log: Ratings, clock: LogClock, seed: int) -> int:
    """One pass over the log. Returns the number of rows that expired."""
    towers = torch.nn.ModuleList([enn.Embedding(users), enn.Embedding(items)])
    optimizer, sampler, expired = enn.TableOptimizer(towers), items.sampler(seed=seed), 0
    with progress_bar() as progress:
        task = progress.add_task("Training", total=len(log))
        for step, batch in enumerate(log.batches(BATCH_SIZE)):
            clock.now = batch.times[-1]
            user_rows = towers[0](torch.from_numpy(batch.users))
            item_rows = towers[1](torch.from_numpy(batch.items))
            if step % REFRESH_EVERY == 0 or not len(sampler):
                expired += users.evict() + items.evict()
                sampler.refresh()
            if len(sampler):
                drawn, chances = sampler.draw(NEGATIVES)
                sampler.prefetch(NEGATIVES)
                # A draw is no sighting: it must neither admit an item nor keep one alive.
                negatives = towers[1](torch.from_numpy(drawn), observe=False)
                is_hit = batch.items[:, None] == drawn
                sampled_softmax(user_rows, item_rows, negatives, chances, is_hit).backward()
                optimizer.step()
            progress.advance(task, len(batch))
    return expired


def seen_by(training: Ratings, users: np.ndarray) -> list[list[int]]:
    seen = defaultdict(list)
    for user, item in zip(training.users.tolist(), training.items.tolist(), strict=True):
        seen[user].append(item)
    return [seen[user] for user in users.tolist()]


def recall(held_out: Ratings, users: np.ndarray, best: np.ndarray) -> float:
    """The share of later ratings whose item is among the best for its user. `users` ascend."""
    return (best[users.searchsorted(held_out.users)] == held_out.items[:, None]).any(axis=1).mean()


def most_popular(training: Ratings, seen: list[list[int]]) -> np.ndarray:
    items, counts = np.unique(training.items, return_counts=True)
    ranked = np.append(items[np.argsort(-counts, kind="stable")], [UNKNOWN] * K)
    return np.array([ranked[~np.isin(ranked, own)][:K] for own in seen])


def recommend(
    training: Ratings, users: np.ndarray, seen: list[list[int]], options: argparse.Namespace
) -> np.ndarray:
    clock = LogClock(training.times[0])
    with es.Store(clock=clock) as store:
        user_table, item_table = (
            store.table(
                name,
                DIM,
                capacity=math.ceil(options.cached * len(np.unique(ids))),
                initializer=es.init.Normal(std=START_STD),
                optimizer=es.optim.Adagrad(lr=LEARNING_RATE),
                admission=es.admit.MinCount(2),
                fallback_id=UNKNOWN,
                max_cold_secs=options.max_cold_days * DAY_SECS,
                seed=options.seed,
            )
            for name, ids in (("users", training.users), ("items", training.items))
        )
        expired = train(user_table, item_table, training, clock, options.seed)
        show_cache(item_table)
        show("Expired", f"{expired:,} rows, idle for more than {options.max_cold_days} days")
        queries, found = user_table.lookup(users, train=False, return_found=True)
        show(
            "Unknown users", f"{np.count_nonzero(~found):,} of {len(users):,} get the fallback row"
        )
        return item_table.top_k(queries, K, exclude=seen)[0]


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    log = rating_log.read(options.data) if options.data else rating_log.generate(options.ratings)
    training, held_out = log.split_by_time()
    show("Ratings", f"{len(training):,} to train on, the latest {len(held_out):,} held out")
    users = np.unique(held_out.users)
    seen = seen_by(training, users)
    best = recommend(training, users, seen, options)
    ours, popular = (recall(held_out, users, ids) for ids in (best, most_popular(training, seen)))
    show(f"Recall@{K}", f"{ours:.4f} (the most popular items: {popular:.4f})")
    show("Digest", digest(best))


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add_log(parser, "ratings", generated=100_000)
    flags.add_cached(parser, of="ids")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--max-cold-days",
        type=flags.positive_integer,
        default=90,
        help="a row idle for longer is deleted (%(default)s)",
    )
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
