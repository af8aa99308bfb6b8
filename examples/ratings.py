"""Factorize ratings in time order, forgetting users and items that have gone quiet."""

import argparse
import contextlib
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import flags
import numpy as np
import rating_log
from log_files import LogError
from rating_log import DAY_SECS, Ratings
from reporting import digest, progress_bar, rmse, show, show_cache

import emberstore as es

FACTORS = 8
BATCH_SIZE = 64
EVICT_EVERY_SECS = 7 * DAY_SECS


@dataclass
class LogClock:
    """The log's own time, so that rows age as they would have when it was written."""

    now: float

    def __call__(self) -> float:
        return self.now


@contextlib.contextmanager
def trusting_the_clock() -> Iterator[None]:
    """An evict that deletes most rows warns of a wrong clock. In a sparse log that is usual."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("evict deleted")

    logging.getLogger("emberstore").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("emberstore").removeFilter(is_news)


def predict(user_rows: np.ndarray, item_rows: np.ndarray, mean: float) -> np.ndarray:
    """A row is a bias, then the factors."""
    tastes = (user_rows[:, 1:] * item_rows[:, 1:]).sum(axis=1)
    return mean + user_rows[:, 0] + item_rows[:, 0] + tastes


def gradients(other_rows: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A user's gradients come from the items' rows, and an item's from the users'."""
    slopes = other_rows.copy()
    slopes[:, 0] = 1
    return errors[:, None] * slopes


def train(users: es.Table, items: es.Table, ratings: Ratings, mean: float, clock: LogClock) -> int:
    """One pass over the ratings. Returns the number of rows that expired."""
    expired, evicted_at = 0, clock.now
    with trusting_the_clock(), progress_bar() as progress:
        task = progress.add_task("Training", total=len(ratings))
        for batch in ratings.batches(BATCH_SIZE):
            clock.now = batch.times[-1]
            user_rows, item_rows = users.lookup(batch.users), items.lookup(batch.items)
            errors = predict(user_rows, item_rows, mean) - batch.stars
            users.update(batch.users, gradients(item_rows, errors))
            items.update(batch.items, gradients(user_rows, errors))
            if clock.now - evicted_at >= EVICT_EVERY_SECS:
                expired += users.evict() + items.evict()  # rows expire only when asked to
                evicted_at = clock.now
            progress.advance(task, len(batch))
    return expired


def make_table(
    store: es.Store, name: str, ids: np.ndarray, options: argparse.Namespace
) -> es.Table:
    return store.table(
        name,
        dim=1 + FACTORS,
        capacity=math.ceil(options.cached * len(np.unique(ids))),
        initializer=es.init.Normal(std=0.05),
        optimizer=es.optim.Adagrad(lr=0.3, initial_accumulator_value=1.0),
        max_cold_secs=options.max_cold_days * DAY_SECS,
    )


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    log = rating_log.read(options.data) if options.data else rating_log.generate(options.ratings)
    training, held_out = log.split_by_time()
    show("Ratings", f"{len(training):,} to train on, the latest {len(held_out):,} held out")
    mean = float(training.stars.mean(dtype=np.float64))
    clock = LogClock(training.times[0])

    with es.Store(clock=clock) as store:  # with no path, the store is removed at close
        users = make_table(store, "users", training.users, options)
        items = make_table(store, "items", training.items, options)
        expired = train(users, items, training, mean, clock)
        show_cache(users)
        show_cache(items)
        show("Expired", f"{expired:,} rows, idle for more than {options.max_cold_days} days")

        # New and expired ids read as zeros, which leaves the mean and the other side's bias.
        user_rows = users.lookup(held_out.users, train=False)
        item_rows = items.lookup(held_out.items, train=False)

    predictions = predict(user_rows, item_rows, mean)
    error, baseline = rmse(held_out.stars, predictions), rmse(held_out.stars, mean)
    show("Held-out RMSE", f"{error:.4f} (the global mean: {baseline:.4f})")
    show("Digest", digest(predictions))


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add_log(parser, "ratings", generated=300_000)
    flags.add_cached(parser, of="ids")
    parser.add_argument(
        "--max-cold-days",
        type=flags.positive_integer,
        default=60,
        help="a row idle for longer is deleted (%(default)s)",
    )
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
