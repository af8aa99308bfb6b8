"""A sampler's draws beside NumPy's search, its memory by table size, and `top_k` beside faiss."""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import emberstore as es
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache

POOL, DRAWS, QUERIES, K = 1_000_000, 50_000, 256, 20


def in_turns(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after a round of warm-up."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(secs[1:]) for name, secs in times.items()}


def sampling(args, scratch: Path) -> None:
    rng = np.random.default_rng(0)
    with es.Store(scratch / "counts") as store:
        table = store.table("t", 1, capacity=POOL // 10, initializer=es.init.Constant(0))
        for rows in (args.sampled_rows // 10, args.sampled_rows):
            for start in range(len(table), rows, 100_000):
                again = start + rng.zipf(1.5, 20_000) % 100_000
                table.lookup(np.append(np.arange(start, start + 100_000), again))
            table.sampler(pool=1)  # so that no kernel is loaded while memory is traced
            tracemalloc.start()
            began, sampler = time.perf_counter(), table.sampler(pool=POOL)
            secs, (held, peak) = time.perf_counter() - began, tracemalloc.get_traced_memory()
            tracemalloc.stop()
            print(
                f"A sampler over {rows:,} rows holds {held >> 20} MiB, peaks at {peak >> 20}, and "
                f"takes {secs:.1f} s to make",
                flush=True,
            )
        ends, marks = rng.random(POOL).cumsum(), iter(rng.random((51, DRAWS)) * POOL / 2)
        wait_until_idle()
        calls = {
            "draw": partial(sampler.draw, DRAWS),
            "search": lambda: ends.searchsorted(next(marks)),
        }
        secs = in_turns(calls, 50)
        print(
            f"{DRAWS:,} draws take {1e3 * secs['draw']:.1f} ms, "
            f"{secs['draw'] / secs['search']:.2f} times NumPy's searchsorted (target 2)"
        )
        store.close(commit=False)


def searching(args, scratch: Path) -> None:
    workload, rng = Workload(rows=args.rows), np.random.default_rng(0)
    index, found = faiss.IndexFlatIP(workload.dim), {}
    queries = rng.standard_normal((QUERIES, workload.dim), np.float32)
    with es.Store(scratch / "vectors") as store:
        table = store.table("t", workload.dim, capacity=workload.rows // 20)
        for part in workload.parts():
            index.add(vectors := rng.standard_normal((len(part), workload.dim), np.float32))
            table.assign(workload.ids[part], vectors)
        store.commit()
        wait_until_idle()
        warm_page_cache(scratch)
        secs = in_turns(
            {
                "ours": lambda: found.update(ours=table.top_k(queries, K)[0]),
                "faiss": lambda: found.update(faiss=workload.ids[index.search(queries, K)[1]]),
            },
            args.rounds,
        )
    print(
        f"top_k of {QUERIES} queries over {workload.rows:,} rows with 5% cached takes "
        f"{secs['ours']:.2f} s, {secs['ours'] / secs['faiss']:.2f} times faiss's flat index "
        f"(target 2); {(found['ours'] == found['faiss']).mean():.2%} of the ids are the same"
    )


PARTS = {part.__name__: part for part in (sampling, searching)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows, help="to search")
    parser.add_argument("--sampled-rows", type=int, default=100_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    print(machine())
    for part in args.only:
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            PARTS[part](args, Path(scratch))


if __name__ == "__main__":
    main()
