"""What it costs to publish and pull a small delta, in a table and in one ten times as large.

The two take turns in one process. The feed is a folder, where no network hides the difference.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.upkeep import BATCH, CAPACITY, CHANGED, require
from benchmarks.workload import machine, wait_until_idle, warm_page_cache

OPEN, REOPENED = "stores that stay open", "the first link after an open"


class Pair:
    """A trainer and its follower."""

    def __init__(self, folder: Path, rows: int, dim: int) -> None:
        self.folder, self.feed, self.rows = folder, folder / "feed", rows
        self.ids, self.rng = es.hash_ids(np.arange(rows)), np.random.default_rng(0)
        self.secs = defaultdict(list)
        self.open()
        table = self.trainer.table("t", dim, capacity=CAPACITY, optimizer=es.optim.SGD(0.1))
        for start in range(0, rows, BATCH):
            table.lookup(self.ids[start : start + BATCH])
        self.trainer.commit()
        self.timed("the full link", "publish", lambda: self.trainer.publish(self.feed))
        self.timed("the full link", "pull", lambda: self.follower.pull(self.feed))
        self.trainer.commit()

    def open(self) -> None:
        self.trainer, self.follower = (es.Store(self.folder / n) for n in ("trainer", "follower"))

    def close(self) -> None:
        self.trainer.close()
        self.follower.close()

    def timed(self, case: str, call: str, work: Callable[[], object]) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        self.secs[case, call, "wall"].append(time.perf_counter() - wall)
        self.secs[case, call, "CPU"].append(time.process_time() - cpu)

    def round(self, case: str) -> None:
        """A commit comes before each link, as it must for the link to have its step and extra."""
        ids = self.ids[self.rng.choice(self.rows, CHANGED, replace=False)]
        table = self.trainer["t"]
        table.update(ids, np.ones((CHANGED, table.dim), np.float32))
        self.trainer.commit()
        if case == REOPENED:
            self.close()
            self.open()
        wait_until_idle()
        self.timed(case, "publish", lambda: self.trainer.publish(self.feed))
        self.timed(case, "pull", lambda: self.follower.pull(self.feed))
        ours, theirs = (store["t"].rows(ids) for store in (self.trainer, self.follower))
        require(ours.equals(theirs), "the follower has other rows")

    def figures(self, case: str, clock: str, summary: Callable[..., float]) -> list[float]:
        """Publish, pull, and both."""
        calls = [np.array(self.secs[case, call, clock]) for call in ("publish", "pull")]
        return [summary(secs) for secs in (*calls, sum(calls))]


def report(small: Pair, large: Pair) -> None:
    print(f"Milliseconds to publish + pull = both, at {small.rows:,} and {large.rows:,} rows")
    for case, summary in (
        ("the full link", statistics.median),
        (OPEN, statistics.median),
        (OPEN, statistics.fmean),
        (REOPENED, statistics.median),
        (REOPENED, statistics.fmean),
    ):
        print(f"{case}, {summary.__name__.removeprefix('f')}")
        for clock in ("wall", "CPU"):
            each = [pair.figures(case, clock, summary) for pair in (small, large)]
            shown = ("{:8.1f} +{:8.1f} ={:8.1f}".format(*(1e3 * s for s in secs)) for secs in each)
            print(f"  {clock:<5}{'   '.join(shown)}   {each[1][2] / each[0][2]:5.2f} times")
    print(f"Target: a delta of {CHANGED:,} rows costs at most 2 times as much")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the smaller table")
    parser.add_argument("--dim", type=int, default=16)
    # Each round adds files, and it takes so many until every partition has been merged.
    parser.add_argument("--rounds", type=int, default=64)
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.path) as scratch:
        unseen = Pair(Path(scratch, "kernels"), 2 * CHANGED, args.dim)  # this loads the kernels
        unseen.round(REOPENED)
        unseen.close()
        pairs = [Pair(Path(scratch, str(n)), n * args.rows, args.dim) for n in (1, 10)]
        for case in (OPEN, REOPENED):
            warm_page_cache(Path(scratch))
            for _ in range(args.rounds):
                for pair in pairs:
                    pair.round(case)
        for pair in pairs:
            pair.close()
        report(*pairs)


if __name__ == "__main__":
    main()
