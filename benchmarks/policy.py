"""Re-reads from disk by a real table, beside those of LRU and of Belady's optimum.

A re-read is a miss of an id that was seen before. Each cache looks up a batch's distinct ids,
takes in those that it lacks, and then drops rows until it fits. Nothing here is timed.
"""

import argparse
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks import traces
from benchmarks.traces import Trace
from benchmarks.workload import Workload

STEPS = 1000


def table_rereads(trace: Trace) -> int:
    with es.Store() as store:
        table = store.table("replay", 1, capacity=trace.capacity)
        for batch in trace.batches:
            table.lookup(batch)
        return table.stats().disk_reads


class Baselines:
    """Textbook caches over the same trace."""

    def __init__(self, trace: Trace) -> None:
        distinct = [ids[np.sort(np.unique(ids, return_index=True)[1])] for ids in trace.batches]
        ids, numbers = np.unique(np.concatenate(distinct), return_inverse=True)
        self._ends = np.cumsum([len(batch) for batch in distinct])
        self._batches = np.split(numbers, self._ends[:-1])
        self._ids, self._capacity = len(ids), trace.capacity

    def lru(self) -> int:
        ends = zip(self._batches, self._ends, strict=True)
        return self._rereads(np.arange(end - len(batch), end) for batch, end in ends)

    def optimum(self) -> int:
        """Drop the rows whose next use is furthest off."""
        next_step, priorities = np.full(self._ids, len(self._batches), np.int32), []
        for step, batch in reversed(list(enumerate(self._batches))):
            priorities.append(-next_step[batch])
            next_step[batch] = step
        return self._rereads(reversed(priorities))

    def _rereads(self, priorities: Iterable[np.ndarray]) -> int:
        """For a cache that keeps the ids whose last use had the highest priority."""
        place, misses = np.full(self._ids, -1), 0
        cached, priority = np.empty(0, np.int64), np.empty(0, np.int64)
        for batch, given in zip(self._batches, priorities, strict=True):
            hit = place[batch] >= 0
            misses += int((~hit).sum())
            priority[place[batch[hit]]] = given[hit]
            cached, priority = np.append(cached, batch[~hit]), np.append(priority, given[~hit])
            if (excess := len(cached) - self._capacity) > 0:
                dropped = priority.argpartition(excess - 1)[:excess]
                place[cached[dropped]] = -1
                cached, priority = np.delete(cached, dropped), np.delete(priority, dropped)
            place[cached] = np.arange(len(cached))
        return misses - self._ids


def cases(data: Path | None) -> dict[str, Callable[[], Trace | str]]:
    """How to make each trace. One that cannot be made gives the reason."""

    def public(load: Callable[[Path], Trace], file: str) -> Trace | str:
        if data and (data / file).is_file():
            return load(data)
        return f"skipped: pass --data, or set EMBERSTORE_TEST_DATA, to a folder with {file}"

    tenth = Workload(rows=Workload.rows // 10, batch=Workload.batch // 10)
    made = {
        "zipf": partial(traces.zipf, Workload(), STEPS),
        "criteo": partial(public, traces.criteo, traces.CRITEO),
        "movietweetings": partial(public, traces.movietweetings, traces.MOVIETWEETINGS),
        "scan": partial(traces.scanning, tenth, STEPS),
    }
    for period in (5, 20, 50, 100, 250):
        made[f"jump-{period}"] = partial(traces.jumping, tenth, STEPS, period)
    for name, rising in (("fade", False), ("rise", True)):
        for period in (10, 100, 1000):
            made[f"{name}-{period}"] = partial(traces.sliding, tenth, STEPS, period, rising=rising)
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TRACE", help=", ".join(cases(None)))
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("EMBERSTORE_TEST_DATA"),
        help="the folder of public data (default: $EMBERSTORE_TEST_DATA)",
    )
    arguments = parser.parse_args()
    made = cases(arguments.data)
    if unknown := [name for name in arguments.names if name not in made]:
        parser.error(f"there is no trace {unknown[0]!r}; choose from {', '.join(made)}")

    print("| Trace | Capacity | LRU's re-reads | emberstore | Optimum |\n|---|---|---|---|---|")
    for name in arguments.names or made:
        trace = made[name]()
        if isinstance(trace, str):
            print(f"| {name} | {trace} |")
            continue
        baselines = Baselines(trace)
        lru = baselines.lru()
        ratios = f"{table_rereads(trace) / lru:.3f} | {baselines.optimum() / lru:.3f}"
        print(f"| {name} | {trace.capacity:,} | {lru:,} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
