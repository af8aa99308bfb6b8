"""Training with 5% of the rows cached: against three peers, beside a model, and with direct I/O.

Contenders take turns at the same steps, with the page cache alike, and must agree at the end.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numba
import numpy as np
import torch

import emberstore as es
from benchmarks import mapped, turns
from benchmarks.charts import draw_bars
from benchmarks.contenders import Emberstore, LruOverRocksdict
from benchmarks.training import require_agreement, spread
from benchmarks.workload import (
    Step,
    Workload,
    empty_page_cache,
    machine,
    wait_until_idle,
    warm_page_cache,
)

DEPTH = 8
COLD_STEPS = 10  # in a turn; more would fill the page cache again
WARM_UP = 3  # rounds
PLAIN, AHEAD = "emberstore", "emberstore, prefetching"
LRU, MEMMAP, LMDB = "OrderedDict LRU over rocksdict", "numpy.memmap, compiled Adagrad", "LMDB"
PEERS = {"lru": LRU, "memmap": MEMMAP, "lmdb": LMDB}
MAPPED = {MEMMAP: mapped.Memmap, LMDB: mapped.Lmdb}
PARTS = ("warm", "cold", "model", "direct")


def memory_bytes(workload: Workload) -> int:
    """What emberstore is given: its cached records, and the default `disk_buffer`."""
    return workload.rows // 20 * workload.record_bytes + (256 << 20)


class Trainer:
    """One contender, in its own process. A request names one of its methods."""

    def __init__(self, name: str, folder: str, rows: int, direct: bool = False) -> None:
        self.workload, self.folder = Workload(rows=rows), Path(folder)
        if name in MAPPED:
            self.contender = MAPPED[name](self.workload, self.folder)
            self.contender.sync()
        elif name == LRU:
            self.contender = LruOverRocksdict(self.workload, self.folder, rows // 20)
        else:
            self.contender = Emberstore(self.workload, self.folder, rows // 20, direct_io=direct)
        self.table = getattr(self.contender, "table", None)
        self.batches, self.done = np.load(self.folder.with_name("batches.npy")), 0
        self.steps = (Step(None, ids) for ids in self.batches)
        if name == AHEAD:
            self.steps = es.prefetched(self.steps, lambda step: (self.table, step.ids), DEPTH)

    def __call__(self, method: str, **arguments) -> dict:
        return getattr(self, method)(**arguments)

    def ready(self) -> dict:
        return {"index_bytes": getattr(self.contender, "index_bytes", 0)}

    def train(self, steps: int, model_secs: float = 0, threads: int = 1) -> dict:
        torch.set_num_threads(threads)
        if isinstance(self.contender, tuple(MAPPED.values())):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        reads, cpu_secs, step_secs = self._disk_reads(), time.process_time(), []

        def model() -> None:  # as a GPU's step does, it leaves the processor and the GIL free
            nonlocal began
            asleep = time.perf_counter()
            time.sleep(model_secs)
            began += time.perf_counter() - asleep

        for _ in range(steps):
            began = time.perf_counter()
            step = next(self.steps)
            vectors = self.contender.step(step, model) if model_secs else self.contender.step(step)
            step_secs.append(time.perf_counter() - began)
        cpu_secs, reads = time.process_time() - cpu_secs, self._disk_reads() - reads
        np.save(self.folder.with_suffix(".npy"), vectors)
        self.done += steps
        return {"secs": sum(step_secs), "each": step_secs, "reads": reads, "cpu_secs": cpu_secs}

    def sync(self) -> dict:
        began = time.perf_counter()
        self.contender.sync()
        return {"secs": time.perf_counter() - began}

    def cool(self) -> dict:
        """A mapped peer keeps the pages of its hottest rows, in as much memory as emberstore."""
        self.contender.close()  # The system does not drop a page that is mapped.
        empty_page_cache(self.folder)
        self.contender.open(cold=True)
        recent = self.batches[max(0, self.done - 60) : self.done]
        ids, counts = np.unique(recent, return_counts=True)
        self.contender.read(ids[np.argsort(-counts)[: memory_bytes(self.workload) // 4096]])
        return {}

    def misses(self) -> dict:
        """The CPU time of lookups that only read, and that nearly all miss."""
        rng, workload = np.random.default_rng(0), self.workload
        batches = rng.choice(workload.ids, (60, workload.batch // 4))
        for timed in np.split(batches, [40]):  # The first part pushes changed rows out.
            wait_until_idle()
            warm_page_cache(self.folder)
            reads, began = self._disk_reads(), time.process_time()
            for ids in timed:
                self.table.lookup(ids, train=False)
        return {"cpu_secs": time.process_time() - began, "reads": self._disk_reads() - reads}

    def _disk_reads(self) -> int:
        return self.table.stats().disk_reads if self.table else 0


Turns = dict[str, list[dict]]  # what each contender's `train` returned in each round


class Field:
    """The contenders of one comparison, which can each take `steps` steps."""

    def __init__(self, stack: contextlib.ExitStack, args, names: list[str], steps: int, **settings):
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.path)))
        batches = [step.ids for step in Workload(rows=args.rows).batches(steps + DEPTH)]
        np.save(scratch / "batches.npy", batches)
        self.folders = {name: scratch / str(number) for number, name in enumerate(names)}
        self.steps, self.warm = args.steps, not settings.get("direct")
        self.contenders, self.index_bytes, self.threads = {}, {}, dict.fromkeys(names, 1)
        for name, folder in self.folders.items():
            settings |= {"name": name, "folder": str(folder), "rows": args.rows}
            self.contenders[name] = stack.enter_context(turns.Contender(__spec__.name, **settings))
            self.index_bytes[name] = self.ask(name, "ready")["index_bytes"]

    def ask(self, name: str, method: str, **arguments) -> dict:
        return self.contenders[name].turn(method=method, **arguments)

    def turn(self, name: str, cold: bool = False, **request) -> dict:
        if cold and name in MAPPED:
            self.ask(name, "cool")
        elif cold:
            empty_page_cache(self.folders[name])
        elif self.warm:
            warm_page_cache(self.folders[name])
        request = {"threads": self.threads[name]} | request
        turn = self.ask(name, "train", steps=COLD_STEPS if cold else self.steps, **request)
        if cold and name in MAPPED:
            turn["sync_secs"] = self.ask(name, "sync")["secs"]
        return turn

    def race(self, names: list[str], rounds: int, **request) -> Turns:
        found = {name: [] for name in names}
        for _ in range(rounds):
            for name in names:
                found[name].append(self.turn(name, **request))
        return found

    def warm_up(self, names: list[str]) -> None:
        """It also finds each peer's better thread count."""
        self.race(names, WARM_UP - 2)
        tried = {threads: self.race(names, 1, threads=threads) for threads in (2, 1)}
        for name in names:
            self.threads[name] = min(tried, key=lambda threads: tried[threads][name][0]["secs"])

    def require_agreement(self, names: list[str]) -> None:
        require_agreement({name: np.load(self.folders[name].with_suffix(".npy")) for name in names})


def step_means(rounds: list[dict]) -> list[float]:
    return [statistics.mean(turn["each"]) for turn in rounds]


def report(title: str, found: Turns) -> dict[str, float]:
    """Returns each contender's mean seconds for a step."""
    means = {name: statistics.mean(step_means(rounds)) for name, rounds in found.items()}
    print(f"\n{title}")
    for name, rounds in found.items():
        times = [1e9 * secs / Workload.batch for secs in step_means(rounds)]
        print(f"  {name:<34}{spread(times)} ns per id")
    for peer in [peer for peer in PEERS.values() if peer in found]:
        ratios = f"{means[peer] / means[PLAIN]:.2f}, prefetching {means[peer] / means[AHEAD]:.2f}"
        print(f"  times the speed of {peer}: {ratios}", flush=True)
    return means


def warm_race(field: Field, args) -> None:
    names = list(field.contenders)
    # The system writes a mapped peer's pages back even while it is frozen, at its rivals' cost. So
    # each takes all of its turns in a row, and then syncs.
    found, rounds = {}, args.rounds if "warm" in args.only else 0
    for group in [[n for n in names if n not in MAPPED], *([n] for n in names if n in MAPPED)]:
        field.warm_up(group)
        found |= field.race(group, rounds)
        if group[0] in MAPPED:
            field.ask(group[0], "sync")
    field.require_agreement(names)
    if not rounds:
        return
    means = report("Page cache warm (target 7 times the LRU)", found)
    for name in (PLAIN, AHEAD):
        median, p99 = np.percentile([turn["each"] for turn in found[name]], [50, 99])
        cpu_secs, reads = (sum(turn[key] for turn in found[name]) for key in ("cpu_secs", "reads"))
        print(
            f"  {name}: p99 step {1e3 * p99:.0f} ms, {p99 / median:.2f} times the median (target "
            f"3); all CPU over the rows read, {1e6 * cpu_secs / reads:.2f} µs"
        )
    if args.plot:
        bars = {name: 1e9 * secs / Workload.batch for name, secs in means.items()}
        draw_bars(args.plot, "ns per id", {"5% cached": bars})


def cold_race(field: Field, args) -> None:
    found = field.race(list(field.contenders), args.rounds, cold=True)
    field.require_agreement(list(found))
    report(f"Page cache emptied before every {COLD_STEPS} steps", found)
    for name in [name for name in MAPPED if name in found]:
        times = [1e9 * turn["sync_secs"] / (COLD_STEPS * Workload.batch) for turn in found[name]]
        print(f"  {name:<34}{spread(times)} ns per id more, to write its pages back")


def beside_a_model(field: Field, args) -> None:
    model_secs = statistics.mean(step_means(field.race([PLAIN, AHEAD], 2)[PLAIN]))
    found = field.race([PLAIN, AHEAD], args.rounds, model_secs=model_secs)
    field.require_agreement([PLAIN, AHEAD])
    waits = {name: step_means(rounds) for name, rounds in found.items()}
    print(f"\nWaiting on the store beside a model step of {1e3 * model_secs:.0f} ms")
    for name, secs in waits.items():
        print(f"  {name:<34}{spread([1e3 * each for each in secs], 1)} ms a step")
    print(f"  {sum(waits[AHEAD]) / sum(waits[PLAIN]):.2f} as long (target a third at most)")


def from_the_page_cache(args) -> None:
    peers = [PEERS[peer] for peer in args.peers] if {"warm", "cold"} & {*args.only} else []
    lengths = {
        "warm": args.rounds * args.steps,
        "cold": args.rounds * COLD_STEPS,
        "model": (args.rounds + 2) * args.steps,
    }
    steps = WARM_UP * args.steps + sum(lengths.get(part, 0) for part in args.only)
    with contextlib.ExitStack() as stack:
        field = Field(stack, args, [PLAIN, AHEAD, *peers], steps)
        ours = f"{memory_bytes(Workload(rows=args.rows)) >> 20} MiB"
        print(f"emberstore has {ours}, for its cache and its disk tier.")
        for name in [name for name in MAPPED if name in peers]:
            print(
                f"{name} has {field.index_bytes[name] >> 20} MiB of index, and the page cache, in "
                f"which {ours} of its hottest pages outlast an emptying."
            )
        warm_race(field, args)
        if "cold" in args.only:
            cold_race(field, args)
        if "model" in args.only:
            beside_a_model(field, args)
        if "warm" in args.only:  # This comes last, since it spoils the cache.
            cost = field.ask(PLAIN, "misses")
            micros = 1e6 * cost["cpu_secs"] / cost["reads"]
            print(f"\nA miss that only reads, from the page cache: {micros:.2f} µs of CPU")


def with_direct_io(args) -> None:
    if not shutil.which("fio"):
        raise SystemExit("the comparison with the device needs fio; install it, or use --only")
    with contextlib.ExitStack() as stack:
        field = Field(stack, args, [AHEAD], (WARM_UP + args.rounds) * args.steps, direct=True)
        device = field.folders[AHEAD].with_name("device")
        fio(device, "--rw=write", "--bs=1M")
        shapes = [(jobs, depth) for jobs in (1, 2) for depth in (32, 128)]
        best = max(shapes, key=lambda shape: random_reads(device, *shape))
        for _ in range(WARM_UP):
            field.turn(AHEAD)
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(field.turn(AHEAD))
            theirs.append(random_reads(device, *best))
    secs, reads = (sum(turn[key] for turn in ours) for key in ("secs", "reads"))
    print("\nDirect I/O")
    print(f"  {AHEAD:<34}{spread([turn['reads'] / turn['secs'] for turn in ours])} rows a second")
    print(f"  {'fio, {} job(s) of depth {}'.format(*best):<34}{spread(theirs)} reads a second")
    print(f"  {1e9 * secs / (args.rounds * args.steps * Workload.batch):,.0f} ns per id")
    print(f"  {reads / secs / statistics.mean(theirs):.0%} of the device's rate (target 60%)")


def random_reads(file: Path, jobs: int, depth: int) -> float:
    shape = f"--numjobs={jobs}", f"--iodepth={depth}", "--ioengine=libaio", "--group_reporting"
    report = fio(file, "--rw=randread", "--bs=4k", "--runtime=3", "--time_based", *shape)
    return report["jobs"][0]["read"]["iops"]


def fio(file: Path, *options: str) -> dict:
    command = ["fio", "--name=device", f"--filename={file.name}", "--size=2G", "--direct=1"]
    output = subprocess.check_output([*command, "--output-format=json", *options], cwd=file.parent)
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    # A step beside a merge takes more CPU, so the rounds must cover whole cycles of merging.
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--steps", type=int, default=60, help="steps in a round")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--plot", type=Path, help="a file for a picture")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        turns.serve(Trainer(**json.loads(args.serve)))
        return
    print(f"{machine()}\n{Workload(rows=args.rows)}")
    if set(args.only) != {"direct"}:
        from_the_page_cache(args)
    if "direct" in args.only:
        with_direct_io(args)


if __name__ == "__main__":
    main()
