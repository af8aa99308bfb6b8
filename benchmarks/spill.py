"""Training with 5% of the rows cached: against an LRU, beside a model, and with direct I/O.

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

import numpy as np
import torch

import emberstore as es
from benchmarks import turns
from benchmarks.charts import draw_bars
from benchmarks.contenders import Emberstore, LruOverRocksdict
from benchmarks.training import require_agreement, spread
from benchmarks.workload import Workload, empty_page_cache, machine, warm_page_cache

DEPTH = 8
COLD_STEPS = 10  # in a turn; more would fill the page cache again
LRU, PLAIN, AHEAD = "OrderedDict LRU over rocksdict", "emberstore", "emberstore, prefetching"


class Trainer:
    """One contender, in its own process."""

    def __init__(self, name: str, folder: str, rows: int, steps: int, direct: bool = False) -> None:
        self.workload, self.folder, self.direct = Workload(rows=rows), Path(folder), direct
        self.depth = DEPTH if name == AHEAD else 0
        if name == LRU:
            self.contender = LruOverRocksdict(self.workload, self.folder, rows // 20)
        else:
            self.contender = Emberstore(self.workload, self.folder, rows // 20, direct_io=direct)
        self.table = getattr(self.contender, "table", None)
        self.steps = iter(self.workload.steps(steps))
        if self.depth:
            self.steps = es.prefetched(self.steps, lambda step: (self.table, step.ids), self.depth)

    def __call__(self, steps: int, model_secs: float = 0, threads: int = 1) -> dict:
        torch.set_num_threads(threads)
        reads, in_model = self._disk_reads(), 0.0

        def model() -> None:  # as a GPU's step does, it leaves the processor and the GIL free
            nonlocal in_model
            began = time.perf_counter()
            time.sleep(model_secs)
            in_model += time.perf_counter() - began

        began = time.perf_counter()
        for _ in range(steps):
            step = next(self.steps)
            vectors = self.contender.step(step, model) if model_secs else self.contender.step(step)
        secs = time.perf_counter() - began - in_model
        if steps:
            np.save(self.folder.with_suffix(".npy"), vectors)
        return {"secs": secs, "reads": self._disk_reads() - reads}

    def _disk_reads(self) -> int:
        return self.table.stats().disk_reads if self.table else 0


class Field:
    """The contenders of one comparison."""

    def __init__(self, stack: contextlib.ExitStack, args, names: list[str], **settings) -> None:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.path)))
        self.folders = {name: scratch / str(number) for number, name in enumerate(names)}
        self.steps, self.warm = args.steps, not settings.get("direct")
        steps = (2 * args.rounds + 4) * args.steps + args.rounds * COLD_STEPS
        settings |= {"rows": args.rows, "steps": steps}
        self.contenders = {}
        for name, folder in self.folders.items():
            contender = turns.Contender(__spec__.name, name=name, folder=str(folder), **settings)
            self.contenders[name] = stack.enter_context(contender)
            contender.turn(steps=0)

    def turn(self, name: str, cold: bool = False, **request) -> dict:
        if cold:
            empty_page_cache(self.folders[name])
        elif self.warm:
            warm_page_cache(self.folders[name])
        steps = COLD_STEPS if cold else self.steps
        return self.contenders[name].turn(steps=steps, **request) | {"steps": steps}

    def race(self, names: list[str], rounds: int, **request) -> dict[str, list[float]]:
        """Each contender's seconds for a step, in each round."""
        times = {name: [] for name in names}
        for _ in range(rounds):
            for name in names:
                turn = self.turn(name, **request)
                times[name].append(turn["secs"] / turn["steps"])
        require_agreement({name: np.load(self.folders[name].with_suffix(".npy")) for name in names})
        return times


def report(title: str, times: dict[str, list[float]]) -> dict[str, float]:
    """Returns each contender's mean."""
    means = {name: statistics.mean(secs) for name, secs in times.items()}
    print(f"\n{title}")
    for name, secs in times.items():
        print(f"  {name:<34}{spread([1e9 * each / Workload.batch for each in secs])} ns per id")
    for name in (PLAIN, AHEAD):
        print(f"  {name}: {means[LRU] / means[name]:.2f} times the LRU's speed")
    return means


def from_the_page_cache(args) -> None:
    names, batch = [PLAIN, AHEAD, LRU], Workload.batch
    with contextlib.ExitStack() as stack:
        field = Field(stack, args, names)
        field.race(names, 1)
        warm_up = {threads: field.race(names, 1, threads=threads)[LRU] for threads in (2, 1)}
        threads = min(warm_up, key=warm_up.get)
        means = report("Page cache warm", field.race(names, args.rounds, threads=threads))
        print("  (target 6, with prefetching)")
        if args.plot:
            bars = {name: 1e9 * secs / batch for name, secs in means.items()}
            draw_bars(args.plot, "ns per id", {"5% cached": bars})

        cold = field.race(names, args.rounds, threads=threads, cold=True)
        report(f"Page cache emptied before every {COLD_STEPS} steps", cold)

        waits = field.race([PLAIN, AHEAD], args.rounds, model_secs=means[PLAIN])
        print(f"\nWaiting on the store beside a model step of {1e3 * means[PLAIN]:.0f} ms")
        for name, secs in waits.items():
            print(f"  {name:<34}{spread([1e3 * each for each in secs], 1)} ms a step")
        print(f"  {sum(waits[AHEAD]) / sum(waits[PLAIN]):.2f} as long (target a third at most)")


def with_direct_io(args) -> None:
    if not shutil.which("fio"):
        raise SystemExit("the comparison with the device needs fio; install it, or use --only warm")
    with contextlib.ExitStack() as stack:
        field = Field(stack, args, [AHEAD], direct=True)
        device = field.folders[AHEAD].with_name("device")
        fio(device, "--rw=write", "--bs=1M")
        shapes = [(jobs, depth) for jobs in (1, 2) for depth in (32, 128)]
        best = max(shapes, key=lambda shape: random_reads(device, *shape))
        for _ in range(3):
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
    print(f"  {reads / secs / statistics.mean(theirs):.0%} of the device's rate (target 50%)")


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
    # All files are merged about every 530 steps, and a step beside a merge takes twice the CPU.
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--steps", type=int, default=60, help="steps in a round")
    parser.add_argument("--only", choices=["warm", "direct"])
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--plot", type=Path, help="a file for a picture")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        turns.serve(Trainer(**json.loads(args.serve)))
        return
    print(f"{machine()}\n{Workload(rows=args.rows)}")
    if args.only != "direct":
        from_the_page_cache(args)
    if args.only != "warm":
        with_direct_io(args)


if __name__ == "__main__":
    main()
