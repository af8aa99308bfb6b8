"""What sharding costs on loopback, what a reader's lookups take, and what a replica pays."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache
from emberstore.format.shards import owners

RANKS, STEPS_PER_ROUND, CACHED = 2, 20, 0.05
REQUEST_IDS, REQUESTS, REQUESTS_AFTER_REFRESH = 256, 1000, 100


def filled(store: es.Store, workload: Workload, share: float, part: slice) -> es.Table:
    capacity = int(share * workload.rows) if share < 1 else None
    table = store.table(
        "t", workload.dim, capacity=capacity, optimizer=es.optim.Adagrad(workload.lr)
    )
    for positions in workload.parts():
        table.assign(workload.ids[positions[part]], workload.first_vectors(positions[part]))
    return table


def train(table: es.Table, batches: list[np.ndarray], grads: np.ndarray) -> float:
    began = time.perf_counter()
    for ids in batches:
        table.lookup(ids)
        table.update(ids, grads[: len(ids)])
    return time.perf_counter() - began


def run_rank(rank: int, folder: Path, workload: Workload, rounds: int) -> None:
    """Rank 0 also runs the contenders of one process, while the other waits."""
    import torch
    import torch.distributed as dist

    from emberstore.distributed import ShardedStore

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    alone, mine = dist.new_group([0]), slice(rank, None, RANKS)
    batches = [step.ids for step in workload.steps((rounds + 1) * STEPS_PER_ROUND)]
    grads = np.ascontiguousarray(workload.grads[mine])

    for share in (1, CACHED):
        with contextlib.ExitStack() as stack:

            def opened(store: es.Store) -> es.Store:
                stack.callback(store.close, commit=False)
                return store

            store = opened(ShardedStore(folder / f"two{share}"))
            sharded = filled(store, workload, share / RANKS if share < 1 else 1, mine)
            others = {}
            if rank == 0:
                plain, one = (
                    es.Store(folder / f"plain{share}"),
                    ShardedStore(folder / f"one{share}", alone),
                )
                for name, other in (("Store", plain), ("1 rank", one)):
                    others[name] = filled(opened(other), workload, share, slice(None))
            wire, times = store._coordinator.wire, {name: [] for name in (*others, "2 ranks")}
            sent = wire.bytes_sent
            for start in range(0, len(batches), STEPS_PER_ROUND):
                some = batches[start : start + STEPS_PER_ROUND]
                for name, table in others.items():
                    wait_until_idle()
                    times[name].append(train(table, some, workload.grads))
                wait_until_idle()
                dist.barrier()
                times["2 ranks"].append(train(sharded, [ids[mine].copy() for ids in some], grads))
            crossing = sum((owners(np.unique(ids[mine]), RANKS) != rank).sum() for ids in batches)
            totals = torch.tensor([wire.bytes_sent - sent, crossing])
            dist.all_reduce(totals)
            found = sharded.lookup(batches[-1], train=False)
            small = [train(sharded, [ids[mine][:REQUEST_IDS]], grads) for ids in batches]
            if rank == 0:
                expected = others["Store"].lookup(batches[-1], train=False)
                np.testing.assert_allclose(found, expected, atol=1e-3)
                report_training(share, times, workload.batch)
            if rank == 0 and share == 1:
                sent, crossing = totals.tolist()
                ids, small_ms = len(batches) * workload.batch, 1e3 * statistics.median(small)
                print(
                    f"  bytes exchanged: {sent / ids:.0f} per id, or {sent / crossing:.0f} per "
                    f"distinct id of another rank's ({crossing / ids:.1%} of the ids)\n"
                    f"  {REQUEST_IDS} ids on each of 2 ranks: {small_ms:.2f} ms a step",
                    flush=True,
                )
    dist.destroy_process_group()


def report_training(share: float, times: dict[str, list[float]], batch: int) -> None:
    print(f"\nLookup and update, {share:.0%} cached")
    ns = {name: np.array(secs[1:]) * 1e9 / STEPS_PER_ROUND / batch for name, secs in times.items()}
    for name, each in ns.items():
        print(
            f"  {name:<9}{np.median(each):6,.0f} ns per id ({each.min():,.0f} to {each.max():,.0f})"
            f"  {np.median(each / ns['1 rank']):.2f} x 1 rank",
            flush=True,
        )


def sharding(folder: Path, workload: Workload, rounds: int) -> None:
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(run_rank, r, folder, workload, rounds) for r in range(RANKS)]:
            job.result()


def timed(work: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def requests_of(workload: Workload) -> Iterator[np.ndarray]:
    """Over and over, but far apart: the stream is many times a reader's cache."""
    ids = np.concatenate([step.ids for step in workload.steps(60)])
    while True:
        yield from np.split(ids[: len(ids) // REQUEST_IDS * REQUEST_IDS], len(ids) // REQUEST_IDS)


def serving(folder: Path, workload: Workload, rounds: int) -> None:
    """The trainer commits before each refresh, and is idle while lookups are timed."""
    requests, path = requests_of(workload), folder / "trainer"
    batches = [step.ids for step in workload.steps(2)]
    times: dict[str, list[float]] = {}

    def serve(case: str, count: int) -> None:
        times.setdefault(case, []).extend(timed(table.lookup, next(requests)) for _ in range(count))

    def commit() -> None:
        train(trained, batches, workload.grads)
        trainer.commit()
        wait_until_idle()
        warm_page_cache(path / "work")

    with es.Store(path) as trainer:
        trained = filled(trainer, workload, CACHED, slice(None))
        commit()
        with es.Store(path, read_only=True) as reader, ThreadPoolExecutor(1) as pool:
            table, refreshes = reader["t"], []
            for _ in range(rounds):
                serve("", 3 * REQUESTS)
                serve("steady", REQUESTS)
                commit()
                refreshing = pool.submit(timed, reader.refresh)
                while not refreshing.done():
                    serve("during refresh()", 1)
                refreshes.append(refreshing.result())
                serve("just after refresh()", REQUESTS_AFTER_REFRESH)
                cached = table.stats().cached_rows
                commit()
                reader.refresh(warm=False)
                serve("just after refresh(warm=False)", REQUESTS_AFTER_REFRESH)
            assert (table.lookup(batches[0]) == trained.lookup(batches[0], train=False)).all()
        print(f"\nA reader's lookup of {REQUEST_IDS} ids, {CACHED:.0%} cached")
        for case, secs in list(times.items())[1:]:
            p50, p99 = 1e6 * np.percentile(secs, [50, 99])
            print(f"  {case:<32}p50 {p50:5,.0f} us  p99 {p99:6,.0f} us  of {len(secs):,}")
        print(f"  refresh() with {cached:,} rows cached: {statistics.median(refreshes):.2f} s")
        print(f"  on disk: {trained.stats().disk_bytes / len(trained):.0f} bytes a row")
        following(folder, trainer, workload)


def following(folder: Path, trainer: es.Store, workload: Workload) -> None:
    def restore(name: str) -> None:
        replica.restore(folder / name)
        replica.commit()

    trainer.snapshot(folder / "full")
    trainer["t"].lookup(workload.ids[::100])
    trainer.snapshot(folder / "delta", base=folder / "full")
    with es.Store(folder / "replica") as replica:
        full, delta = timed(restore, "full"), timed(restore, "delta")
        assert replica["t"].rows(workload.ids[:1000]) == trainer["t"].rows(workload.ids[:1000])
    print(f"\nA replica restores and commits: all in {full:.2f} s, a delta of 1% in {delta:.3f} s")


PARTS = {"sharding": sharding, "serving": serving}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    workload = Workload(args.rows)
    print(f"{machine()}\n{workload.rows:,} rows of dim {workload.dim}, Adagrad", flush=True)
    for name in [args.only] if args.only else PARTS:
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            PARTS[name](Path(scratch), workload, args.rounds)


if __name__ == "__main__":
    main()
