"""Traces for the replacement policy: public logs, and Zipf traffic that stays, drifts or scans."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import emberstore as es
from benchmarks.workload import Workload

CRITEO = "criteo/terabyte_day0_8k.tsv"
MOVIETWEETINGS = "movietweetings/ratings_100k.dat"


class Trace(NamedTuple):
    batches: list[np.ndarray]
    rows: int  # the ids that there are, of which a tenth are cached

    @property
    def capacity(self) -> int:
        return self.rows // 10


def zipf(workload: Workload, steps: int) -> Trace:
    return Trace([step.ids for step in workload.steps(steps)], workload.rows)


def jumping(workload: Workload, steps: int, period: int) -> Trace:
    """Every `period` steps the ranks are dealt afresh."""
    rng, by_rank = np.random.default_rng(workload.seed + 3), workload.ids.copy()

    def ids_of(step: int, ranks: np.ndarray) -> np.ndarray:
        if step % period == 0:
            rng.shuffle(by_rank)
        return by_rank[ranks]

    return _drawn(workload, steps, ids_of)


def sliding(workload: Workload, steps: int, period: int, *, rising: bool) -> Trace:
    """Every id moves a tenth of the ranks in `period` steps, and wraps around at the end.

    A rising id climbs to the top and then drops to the bottom. A fading one does the reverse.
    """

    def ids_of(step: int, ranks: np.ndarray) -> np.ndarray:
        moved = step * workload.rows // (10 * period)
        return workload.ids[(ranks + (moved if rising else -moved)) % workload.rows]

    return _drawn(workload, steps, ids_of)


def scanning(workload: Workload, steps: int) -> Trace:
    """The last 30 of every 100 steps hold nothing but one-time ids."""

    def ids_of(step: int, ranks: np.ndarray) -> np.ndarray:
        return (
            step * len(ranks) + np.arange(len(ranks)) if step % 100 >= 70 else workload.ids[ranks]
        )

    return _drawn(workload, steps, ids_of)


def criteo(folder: Path) -> Trace:
    """The 26 categories in one table, 32 impressions a batch. An empty cell is no id."""
    lines = (folder / CRITEO).read_text().splitlines()
    cells = (enumerate(line.split("\t")[14:]) for line in lines)
    return _logged([[f"{n}={cell}" for n, cell in row if cell] for row in cells], 32)


def movietweetings(folder: Path) -> Trace:
    """Users and movies in one table, in time order, 64 ratings a batch."""
    ratings = [line.split("::") for line in (folder / MOVIETWEETINGS).read_text().splitlines()]
    ratings.sort(key=lambda rating: int(rating[3]))
    return _logged([[f"user={user}", f"movie={movie}"] for user, movie, *_ in ratings], 64)


def _drawn(
    workload: Workload, steps: int, ids_of: Callable[[int, np.ndarray], np.ndarray]
) -> Trace:
    rng = np.random.default_rng(workload.seed + 2)
    cumulative = np.cumsum(np.arange(1, workload.rows + 1) ** -workload.exponent)
    draws = (rng.random(workload.batch) * cumulative[-1] for _ in range(steps))
    batches = [ids_of(step, cumulative.searchsorted(draw)) for step, draw in enumerate(draws)]
    return Trace(batches, workload.rows)


def _logged(examples: list[list[str]], batch: int) -> Trace:
    parts = (examples[start : start + batch] for start in range(0, len(examples), batch))
    batches = [es.hash_ids([word for example in part for word in example]) for part in parts]
    return Trace(batches, len(np.unique(np.concatenate(batches))))
