"""Many tables in one store, all larger than their caches.

It runs in a process of its own, whose limit on open files and peak of memory are its alone.
"""

import json
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import emberstore as es
from emberstore._base.record import Floats, Ints
from torture import trials
from torture.straining import footprint
from torture.straining.footprint import MIB
from torture.trials import require

MAX_OPEN_FILES = 1_024
_DIM, _ROWS, _CAPACITY, _BATCH, _PASSES = 64, 4_000, 500, 1_000, 2
_DISK_BUFFER = 32 * MIB

# The guide's sum, in "Choose the memory".
_ROW_BYTES = 50 + 4 * _DIM
_TABLE_BYTES = 300_000
_WORKSPACE_BYTES = _BATCH * (60 + 6 * _ROW_BYTES)
_SPARE_ROWS, _LAST_LOOKUP_BYTES = _CAPACITY // 8, 40 * _BATCH
_SNAPSHOT_BYTES = 200 * MIB


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Train, commit, snapshot and read many tables, within the memory budget and 1,024 files."""
    code = f"import torture.tables as t; t.report({str(folder)!r}, {count}, {seed})"
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    require(done.returncode == 0, done.stderr)
    return Counter(json.loads(done.stdout))


def report(folder: str, count: int, seed: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, hard))
    Trial(Path(folder) / "first", 1, seed, None).run()  # loads the code, which is the constant
    trial = Trial(Path(folder) / "measured", count, seed, footprint.memory_bytes())
    print(json.dumps(trial.run()))


def budget_bytes(tables: int) -> int:
    """For one opening of a store."""
    each = (_CAPACITY + _SPARE_ROWS) * _ROW_BYTES + _LAST_LOOKUP_BYTES + _TABLE_BYTES
    return tables * each + _DISK_BUFFER + _WORKSPACE_BYTES


class Trial:
    def __init__(self, folder: Path, count: int, seed: int, constant_bytes: int | None) -> None:
        self._constant_bytes = constant_bytes
        self._folder, self._names = folder, [f"t{number}" for number in range(count)]
        self._rng = np.random.default_rng(seed)
        self._ids = self._rng.integers(-(2**63), 2**63, _ROWS)
        self._outcomes = Counter[str]()

    def run(self) -> Counter[str]:
        budget = budget_bytes(len(self._names))
        footprint.reset_peak_memory()
        with self._open() as store:
            rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
            for name in self._names:
                store.table(name, _DIM, capacity=_CAPACITY, **rules)
            for done in range(_PASSES):
                self._train(store, done)
            self._measure("training", budget)
            with self._open(read_only=True) as reader:
                self._check(reader, _PASSES)
                self._measure("with a reader", 2 * budget)
                self._train(store, _PASSES)
                reader.refresh()
                self._check(reader, _PASSES + 1)
                self._measure("with a refresh", 3 * budget)
            store.rollback()
            self._count_files()
            store.snapshot(self._folder / "snapshot")
        with self._open() as store:
            self._check(store, _PASSES + 1)
            store.restore(self._folder / "snapshot")
            self._check(store, _PASSES + 1)
            self._measure("with a snapshot and a restore", 2 * budget + _SNAPSHOT_BYTES)
        return self._outcomes

    def _open(self, *, read_only: bool = False) -> es.Store:
        return es.Store(self._folder / "store", read_only=read_only, disk_buffer=_DISK_BUFFER)

    def _train(self, store: es.Store, done: int) -> None:
        """Add each row's own gradient once more, and commit."""
        tables = store.tables
        for ids in self._rng.permutation(self._ids).reshape(-1, _BATCH):
            for number, table in enumerate(tables.values()):
                tables[self._names[(number + 1) % len(tables)]].prefetch(ids)
                self._expect(table, ids, done * _rises(ids, number), table.lookup(ids))
                table.update(ids, -_rises(ids, number))
            self._count_files()
        store.commit()

    def _check(self, store: es.Store, passes: int) -> None:
        for number, name in enumerate(self._names):
            table, ids = store[name], self._rng.choice(self._ids, _BATCH)
            self._expect(table, ids, passes * _rises(ids, number), table.lookup(ids, train=False))
            scanned = 0
            for batch in table.scan():
                ids, vectors = batch["id"].to_numpy(), batch["vector"].flatten().to_numpy()
                self._expect(table, ids, passes * _rises(ids, number), vectors.reshape(-1, _DIM))
                scanned += len(ids)
            require(scanned == len(table) == _ROWS, f"{table} has {scanned} rows")
            self._count_files()

    def _expect(self, table: es.Table, ids: Ints, expected: Floats, found: Floats) -> None:
        require(np.array_equal(found, expected), f"{table} gave a wrong row")
        self._outcomes["rows checked"] += len(ids)

    def _count_files(self) -> None:
        self._outcomes |= {"open files, most": footprint.open_files()}

    def _measure(self, stage: str, allowed: int) -> None:
        if self._constant_bytes is not None:
            used = footprint.peak_memory_bytes() - self._constant_bytes
            require(used <= allowed, f"{stage}: {used // MIB} MiB, of {allowed // MIB} allowed")
            self._outcomes[f"MiB at the peak, {stage} ({allowed // MIB} allowed)"] = used // MIB
            footprint.reset_peak_memory()


def _rises(ids: Ints, table: int) -> Floats:
    """Whole numbers, so sums are exact."""
    return np.add.outer(ids % 1009 + table, np.arange(_DIM)).astype(np.float32)


if __name__ == "__main__":
    trials.main(run, count=200, unit="tables")
