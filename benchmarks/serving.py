"""Serving: the server beside Redis, reader threads, a refresh, and the first lookup after warm_up.

Ids are those of the standard workload. Rivals take turns, and each figure is the median of the
rounds. The server's part needs `redis-server`, which it starts on loopback.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import emberstore as es
from benchmarks.snapshots import apart
from benchmarks.workload import Workload, machine, wait_until_idle, warm_page_cache

ROOT = Path(__file__).parent.parent
CALL_IDS, CHANGED = 1024, 0.001


def build(path: Path, workload: Workload) -> None:
    """Every row, and the counts that training on the workload's traffic leaves."""
    with es.Store(path) as store:
        table = store.table("t", workload.dim, capacity=None)
        for positions in workload.parts():
            table.assign(workload.ids[positions], workload.first_vectors(positions))
        for step in workload.batches(20):
            table.lookup(step.ids)
        store.compact()
        store.commit()


def requests(workload: Workload, size: int, count: int) -> np.ndarray:
    """Traffic with the same hot rows as that of `build`, and other draws."""
    batches = workload.batches(20 + -(-size * count // workload.batch))[20:]
    return np.concatenate([step.ids for step in batches])[: size * count].reshape(count, size)


def each_timed(call: Callable, batches: np.ndarray) -> list[float]:
    times = []
    for ids in batches:
        began = time.perf_counter()
        call(ids)
        times.append(time.perf_counter() - began)
    return times


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


@contextlib.contextmanager
def running(*command: object, **options: object) -> Iterator[subprocess.Popen]:
    arguments = [*map(str, command)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def redis_lookup(folder: Path, workload: Workload) -> Iterator[Callable]:
    """Keys are an id's 8 bytes and values a vector's, which is the quickest that Redis has."""
    import redis

    assert redis.utils.HIREDIS_AVAILABLE, "redis-py is several times slower without hiredis"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = "--bind", "127.0.0.1", "--port", port, "--dir", folder
    with running("redis-server", *where, "--save", "") as server:
        assert any("Ready to accept" in line for line in server.stdout), "Redis did not start"
        client = redis.Redis("127.0.0.1", port)
        for positions in workload.parts():
            vectors = workload.first_vectors(positions).view(f"V{4 * workload.dim}").reshape(-1)
            keys = workload.ids[positions].view("V8").tolist()
            client.mset(dict(zip(keys, vectors.tolist(), strict=True)))

        def lookup(ids: np.ndarray) -> np.ndarray:
            values = b"".join(client.mget(ids.view("V8").tolist()))
            return np.frombuffer(values, np.float32).reshape(len(ids), -1)

        print(f"Redis {client.info()['redis_version']}, redis-py {redis.__version__} with hiredis")
        yield lookup


@contextlib.contextmanager
def triton_lookup(path: Path) -> Iterator[Callable]:
    import tritonclient.http as triton

    with running(sys.executable, "-m", "emberstore", "serve", path, "--port", 0) as server:
        address = server.stdout.readline().split("http://")[1].strip()
        with triton.InferenceServerClient(address, network_timeout=600) as client:
            assert client.is_server_ready()

            def lookup(ids: np.ndarray) -> np.ndarray:
                tensor = triton.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)
                return client.infer("t", [tensor]).as_numpy("vectors")

            yield lookup


def server(folder: Path, workload: Workload, args: argparse.Namespace) -> None:
    if not shutil.which("redis-server"):
        raise SystemExit("this needs redis-server on the PATH; or leave out the part `server`")
    with redis_lookup(folder, workload) as theirs, triton_lookup(folder / "store") as ours:
        print("   ids  tritonclient and serve, µs  MGET and Redis, µs  times as fast")
        for size, count in ((32, 500), (1024, 200), (8192, 30)):
            rounds = []
            for batches in np.split(requests(workload, size, count * args.rounds), args.rounds):
                assert np.array_equal(ours(batches[0]), theirs(batches[0]))
                rounds.append([statistics.median(each_timed(c, batches)) for c in (ours, theirs)])
            served, redis = np.median(rounds, axis=0) * 1e6
            print(f"{size:>6}{served:>28,.0f}{redis:>20,.0f}  {spread([b / a for a, b in rounds])}")


def threads(folder: Path, workload: Workload, args: argparse.Namespace) -> None:
    calls, rng = 4000, np.random.default_rng(1)
    traffics = {
        "Zipf": requests(workload, CALL_IDS, calls),
        "uniform": rng.choice(workload.ids, (calls, CALL_IDS)),
    }
    with es.Store(folder / "store", read_only=True) as store, ThreadPoolExecutor(2) as pool:
        store.warm_up()
        table = store["t"]

        def look_up(batches: np.ndarray) -> None:
            for ids in batches:
                table.lookup(ids)

        def secs(batches: np.ndarray, count: int) -> float:
            began = time.perf_counter()
            list(pool.map(look_up, np.split(batches, count)))
            return time.perf_counter() - began

        print(f"\nCached lookups of {CALL_IDS:,} ids")
        for name, batches in traffics.items():
            rounds = [[secs(batches, count) for count in (1, 2)] for _ in range(2 * args.rounds)]
            one, two = calls / np.median(rounds, axis=0)
            gain = spread([a / b for a, b in rounds])
            print(f"  {name:<8} {one:,.0f} a second on one thread, {two:,.0f} on two: {gain} times")
        assert not table.stats().misses


def refresh(folder: Path, workload: Workload, args: argparse.Namespace) -> None:
    wide = Workload(rows=workload.rows // 4, dim=1024)
    build(folder / "wide", wide)
    print(f"\nA refresh after {CHANGED:.1%} of the rows changed, all of them among the cached")
    sources = {"now": ROOT} | ({"release": args.release} if args.release else {})
    shutil.copytree(folder / "store", folder / "trained")
    for name, case, share in (
        ("trained", workload, 1),
        ("trained", workload, 0.05),
        ("wide", wide, 1),
    ):
        with es.Store(folder / name) as trainer:
            print(f"  {case.rows:,} rows of dim {case.dim}, {share:.0%} cached")
            _refreshes(trainer, trainer.commit, trainer.path, case, share, sources, args.rounds)
    with es.Store(folder / "trained") as trainer, es.Store(folder / "follower") as follower:

        def send() -> None:
            trainer.publish(folder / "feed")
            follower.pull(folder / "feed")

        send()
        print(f"  {workload.rows:,} rows, all cached, in a store that pulls deltas")
        _refreshes(trainer, send, follower.path, workload, 1, {"now": ROOT}, args.rounds)


def _refreshes(
    trainer: es.Store,
    send: Callable,
    path: Path,
    workload: Workload,
    share: float,
    sources: dict[str, Path],
    rounds: int,
) -> None:
    cached, rng = workload.ids[: int(share * workload.rows)], np.random.default_rng(2)
    np.save(listing := path.parent / "cached.npy", cached)
    results: dict[str, list[dict]] = {name: [] for name in sources}
    with contextlib.ExitStack() as stack:
        readers, command = {}, (sys.executable, ROOT / "benchmarks/refreshing.py", path, listing)
        for name, source in sources.items():
            environment = os.environ | {"PYTHONPATH": str(source)}
            readers[name] = stack.enter_context(running(*command, stdin=-1, env=environment))
            assert Path(json.loads(readers[name].stdout.readline())["source"]).is_relative_to(
                source
            )
        for value in range(1 + rounds):  # the first loads kernels, and is left out
            ids = rng.choice(cached, int(CHANGED * workload.rows), replace=False)
            trainer["t"].assign(ids, np.full((len(ids), workload.dim), value + share, np.float32))
            send()
            wait_until_idle()
            warm_page_cache(path / "commits")
            for name, reader in readers.items():
                print(json.dumps([ids.tolist(), value + share]), file=reader.stdin, flush=True)
                results[name].append(json.loads(reader.stdout.readline()))
    for name, (_, *measured) in results.items():
        times = [1e3 * each["secs"] for each in measured]
        worst = max(measured, key=lambda each: each["peak"] / each["before"])
        more = worst["peak"] - worst["before"]
        print(
            f"    {name:<8}{statistics.median(times):>7,.1f} ms (at most {max(times):,.0f})"
            f", at most {more / 2**20:,.0f} MiB or {more / worst['before']:.1%} more memory"
        )
    if "release" in results:
        pairs = zip(results["now"][1:], results["release"][1:], strict=True)
        print(f"    {spread([old['secs'] / new['secs'] for new, old in pairs])} times as fast")


def first_lookups(path: Path, capacity: int, batches: np.ndarray, warm: bool) -> list[float]:
    """In a new process: the seconds of the warm-up, of the first lookup, and of a steady one."""
    with es.Store(path, read_only=True) as store:
        table, began = store.table("t", capacity=capacity), time.perf_counter()
        if warm:
            store.warm_up()
        warming, times = time.perf_counter() - began, each_timed(table.lookup, batches)
    return [warming, times[0], statistics.median(times[len(times) // 2 :])]


def first(folder: Path, workload: Workload, args: argparse.Namespace) -> None:
    print(f"\nThe first lookup of {CALL_IDS:,} ids in a new process, with compiled kernels on disk")
    path, batches = folder / "store", requests(workload, CALL_IDS, 2000)
    warm_page_cache(path)
    for share in (1, 0.05):
        arguments = first_lookups, path, int(share * workload.rows), batches
        rounds = [apart(*arguments, True)[0] for _ in range(args.rounds)]
        warming, at_first, steady = np.median(rounds, axis=0)
        print(
            f"  {share:.0%} cached: {at_first * 1e6:,.0f} µs after a warm_up of {warming:.1f} s, "
            f"and steadily {steady * 1e6:,.0f} µs: {spread([a / b for _, a, b in rounds])} times. "
            f"Without warm_up, {apart(*arguments, False)[0][1] * 1e6:,.0f} µs"
        )


PARTS = {part.__name__: part for part in (server, threads, first, refresh)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--release", type=Path, help="the source of 0.1.0, to refresh beside")
    args = parser.parse_args()
    workload = Workload(rows=args.rows)
    print(f"{machine()}\n{args.rows:,} rows of dim {workload.dim}\n")
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch, "store"), workload)
        for name in args.parts:
            PARTS[name](Path(scratch), workload, args)


if __name__ == "__main__":
    main()
