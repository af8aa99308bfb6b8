"""What narrow types gain: speed in equal memory, speed with all rows cached, and snapshot size."""

import argparse
import contextlib
import dataclasses
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import emberstore as es
from benchmarks import turns
from benchmarks.contenders import Emberstore, Fbgemm
from benchmarks.training import ROUNDING_DRIFT, race, require_agreement, spread
from benchmarks.workload import Step, Workload, machine, warm_page_cache
from emberstore.cache.arena import slot_bytes

WARM_UP = 3  # rounds
# The vectors' type, the state's, the optimizer, and the multiple of the first one's speed to reach.
SPILLED = {
    "float32, Adagrad": ("float32", "float32", "Adagrad", 1),
    "float16, Adagrad in bfloat16": ("float16", "bfloat16", "Adagrad", 1.3),
    "float16, RowwiseAdagrad": ("float16", "float32", "RowwiseAdagrad", 1.8),
}


class Trainer:
    """One spilled table, in its own process. Its cache has the bytes of 5% of the float32 rows."""

    def __init__(self, name: str, folder: str, rows: int, steps: int) -> None:
        dtype, state_dtype, rule, _ = SPILLED[name]
        workload = Workload(rows=rows, dtype=dtype, state_dtype=state_dtype)
        capacity = f"{rows // 20 * slot_bytes(workload.record_bytes)}B"
        optimizer = getattr(es.optim, rule)(workload.lr)
        self.contender = Emberstore(workload, Path(folder), capacity, optimizer)
        self.steps, self.folder = iter(workload.batches(steps)), Path(folder)

    def __call__(self, steps: int) -> dict:
        table = self.contender.table
        reads, began = table.stats().disk_reads, time.perf_counter()
        for _ in range(steps):
            vectors = self.contender.step(next(self.steps))
        secs, stats = time.perf_counter() - began, table.stats()
        if steps:
            np.save(self.folder.with_suffix(".npy"), vectors)
        return {"secs": secs, "reads": stats.disk_reads - reads, "cached": stats.cached_rows}


def spilled(args, scratch: Path) -> None:
    folders = {name: scratch / str(number) for number, name in enumerate(SPILLED)}
    found, total = {name: [] for name in SPILLED}, (WARM_UP + args.rounds) * args.spilled_steps
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, folder in folders.items():
            settings = {"name": name, "folder": str(folder), "rows": args.rows, "steps": total}
            contenders[name] = stack.enter_context(turns.Contender(__spec__.name, **settings))
            contenders[name].turn(steps=0)
        for _ in range(WARM_UP + args.rounds):
            for name, contender in contenders.items():
                warm_page_cache(folders[name])
                found[name].append(contender.turn(steps=args.spilled_steps))
    alike = [name for name, (_, _, rule, _) in SPILLED.items() if rule == "Adagrad"]
    require_agreement({n: np.load(folders[n].with_suffix(".npy")) for n in alike}, ROUNDING_DRIFT)
    print("\nSpilled, with equal bytes of cache")
    ids, first = args.spilled_steps * Workload.batch, None
    for name, rounds in found.items():
        times = [1e9 * turn["secs"] / ids for turn in rounds[WARM_UP:]]
        reads = statistics.mean(turn["reads"] for turn in rounds[WARM_UP:]) / args.spilled_steps
        first = first or sum(times)
        print(
            f"  {name:<30}{spread(times)} ns per id, {first / sum(times):.2f} times as fast "
            f"(target {SPILLED[name][3]}); {rounds[-1]['cached']:,} rows cached, "
            f"{reads:,.0f} read in a step",
            flush=True,
        )


def cached(args, scratch: Path) -> None:
    wide = Workload(rows=args.rows)
    half = dataclasses.replace(wide, dtype="float16")
    contenders = {
        "float32": Emberstore(wide, scratch / "wide", wide.rows),
        "float16": Emberstore(half, scratch / "half", half.rows),
        **{f"FBGEMM's float16, {n} thread(s)": Fbgemm(half, n) for n in (1, 2)},
    }
    show("All rows cached", race(contenders, half, scratch, args.rounds, args.steps), "float16")


class Lookups:
    def __init__(self, table: es.Table, workload: Workload) -> None:
        self.table, self.workload = table, workload

    def step(self, step: Step) -> np.ndarray:
        if self.workload.bag == 1:
            return self.table.lookup(step.ids)
        return self.table.pool(step.ids, self.workload.offsets, mode="sum")

    def close(self) -> None:
        pass


class FbgemmLookups:
    """FBGEMM's CPU table for inference. It is handed row numbers, and single ids as bags of one."""

    def __init__(self, layer: torch.nn.Module, workload: Workload, threads: int) -> None:
        self.layer, self.threads, self.offsets = layer, threads, torch.from_numpy(workload.offsets)

    @staticmethod
    def layer_for(workload: Workload) -> torch.nn.Module:
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as ops

        kind = ops.SparseType(workload.dtype)
        layer = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("t", workload.rows, workload.dim, kind, ops.EmbeddingLocation.HOST)],
            device="cpu",
            output_dtype=ops.SparseType.FP32,
            indices_dtype=torch.int64,
        )
        layer.initialize_weights()
        ((codes, scales),) = layer.split_embedding_weights()
        for part in workload.parts():
            packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(
                torch.from_numpy(workload.first_vectors(part)), kind.bit_rate()
            )
            codes[part], scales[part] = packed[:, :-4], packed[:, -4:]
        return layer

    def step(self, step: Step) -> np.ndarray:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        return self.layer(torch.from_numpy(step.positions), self.offsets).numpy()

    def close(self) -> None:
        pass


def serving(args, scratch: Path) -> None:
    codes = Workload(rows=args.rows, dtype="int8")
    with es.Store(scratch / "codes") as store:
        table = store.table("t", codes.dim, dtype=codes.dtype, capacity=None)
        for part in codes.parts():
            table.assign(codes.ids[part], codes.first_vectors(part))
        layer = FbgemmLookups.layer_for(codes)
        for title, bag in (("single ids", 1), ("bags of 20", 20)):
            # Both decode the same codes, so they must agree as closely as float32 tables do.
            workload = Workload(rows=args.rows, bag=bag, batch=codes.batch // bag * bag)
            contenders = {
                "int8": Lookups(table, workload),
                **{f"FBGEMM's, {n} thread(s)": FbgemmLookups(layer, workload, n) for n in (1, 2)},
            }
            times = race(contenders, workload, scratch, args.rounds, 3 * args.steps)
            show(f"Lookups of codes, {title}", times, "int8")


def sizes(args, scratch: Path) -> None:
    workload = Workload(rows=args.rows // 20)
    store = Emberstore(workload, scratch / "adam", workload.rows, es.optim.Adam()).store

    def size(name: str, **how) -> int:
        store.snapshot(scratch / name, track=False, **how)
        return sum(file.stat().st_size for file in (scratch / name).iterdir())

    full = size("full")
    print(f"\nSnapshots without state, against {full / workload.rows:.0f} bytes a row with Adam's")
    for dtype in ("float32", "float16", "int8", "int4"):
        slim = size(dtype, with_state=False, dtype=dtype)
        print(f"  {dtype:<10}{slim / workload.rows:>5.0f} bytes a row, {slim / full:.3f}")
    store.close(commit=False)


def show(title: str, times: dict[str, list[float]], ours: str) -> None:
    print(f"\n{title}")
    for name, measured in times.items():
        ratio = (
            ""
            if name == ours
            else f"; {ours} is {sum(measured) / sum(times[ours]):.2f} times as fast"
        )
        print(f"  {name:<32}{spread(measured, 1)} ns per id{ratio}", flush=True)


PARTS = {part.__name__: part for part in (spilled, cached, serving, sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=20, help="steps in a round")
    parser.add_argument("--spilled-steps", type=int, default=60, help="the same, when spilled")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--path", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        turns.serve(Trainer(**json.loads(args.serve)))
        return
    print(f"{machine()}\n{Workload(rows=args.rows)}")
    for part in args.only:
        with tempfile.TemporaryDirectory(dir=args.path) as scratch:
            PARTS[part](args, Path(scratch))


if __name__ == "__main__":
    main()
