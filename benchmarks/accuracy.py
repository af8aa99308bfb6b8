"""The held-out scores of the two NumPy examples, trained and served in each precision."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import emberstore as es

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import click_log
import click_model
import rating_log
import ratings
from reporting import auc, rmse

# The vectors' type, the optimizer and its state's type. The first is that of the examples.
TRAINED = [
    ("float32", "Adagrad", "float32"),
    ("float16", "Adagrad", "float32"),
    ("float16", "Adagrad", "bfloat16"),
    ("bfloat16", "Adagrad", "bfloat16"),
    ("float32", "RowwiseAdagrad", "float32"),
    ("float16", "RowwiseAdagrad", "float32"),
]
SERVED = ("float16", "int8", "int4")  # from slim snapshots of the first

Score = Callable[[es.Store], float]
Declare = Callable[..., es.Table]


def train_on_clicks(log: click_log.ClickLog, table: Declare, _: ratings.LogClock) -> Score:
    bias, held_out = click_model.train(table("features", std=0.01, lr=0.05), log), log.held_out
    return lambda store: auc(
        held_out.clicked, click_model.predict(store["features"], bias, held_out)
    )


def train_on_ratings(log: rating_log.Ratings, table: Declare, clock: ratings.LogClock) -> Score:
    training, held_out = log.split_by_time()
    mean, clock.now = float(training.stars.mean(dtype=np.float64)), training.times[0]
    how = {"std": 0.05, "lr": 0.3, "max_cold_secs": 60 * rating_log.DAY_SECS}
    ratings.train(table("users", **how), table("items", **how), training, mean, clock)

    def score(store: es.Store) -> float:
        rows = store.lookup({"users": held_out.users, "items": held_out.items}, train=False)
        return rmse(held_out.stars, ratings.predict(rows["users"], rows["items"], mean))

    return score


def declare(
    store: es.Store,
    dtype: str,
    rule: str,
    state_dtype: str,
    name: str,
    std: float,
    lr: float,
    **rules,
) -> es.Table:
    optimizer = getattr(es.optim, rule)(lr, initial_accumulator_value=1.0)
    rules |= {"dtype": dtype, "state_dtype": state_dtype, "optimizer": optimizer}
    return store.table(name, 1 + click_model.FACTORS, initializer=es.init.Normal(std=std), **rules)


def scores(train: Callable[..., Score], log: object) -> Iterator[tuple[str, float]]:
    for dtype, rule, state_dtype in TRAINED:
        clock = ratings.LogClock(0)
        with es.Store(clock=clock) as store:
            score = train(log, partial(declare, store, dtype, rule, state_dtype), clock)
            yield f"{dtype}, {rule} in {state_dtype}", score(store)
            for served in SERVED if (dtype, rule, state_dtype) == TRAINED[0] else ():
                with tempfile.TemporaryDirectory() as scratch, es.Store() as server:
                    store.snapshot(f"{scratch}/slim", with_state=False, dtype=served)
                    server.restore(f"{scratch}/slim")
                    yield f"  served as {served}", score(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=Path, help="a Criteo log; by default `make run`'s own")
    parser.add_argument("--ratings", type=Path, help="a ratings log; by default a generated one")
    args = parser.parse_args()
    clicks = click_log.read(args.clicks) if args.clicks else click_log.generate(1_300_000)
    stars = rating_log.read(args.ratings) if args.ratings else rating_log.generate(300_000)
    for title, train, log in (("AUC", train_on_clicks, clicks), ("RMSE", train_on_ratings, stars)):
        found = dict(scores(train, log))
        first = next(iter(found.values()))
        print(f"\nHeld-out {title}")
        for name, score in found.items():
            print(f"  {name:<40}{score:.4f}  {score - first:+.4f}", flush=True)


if __name__ == "__main__":
    main()
