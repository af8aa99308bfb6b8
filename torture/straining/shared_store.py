"""A store that many threads share, and what must be true of it at every moment.

Every update of `single`, `left` and `right` adds each row's own rise to all rows, so a row is
always its rise times the table's `updates`. `left` and `right` are only ever updated together.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import emberstore as es
from emberstore._base.record import Floats, Ints
from torture.trials import require

DIM = 8
PAIR = ("left", "right")
STEPPED = ("single", *PAIR)
EXACT = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}


class SharedStore:
    def __init__(self, folder: Path, rng: np.random.Generator, *, may_rewind: bool) -> None:
        self.folder, self.path = folder, folder / "store"
        # The largest is split over worker threads.
        self.ids = rng.integers(-(2**63), 2**63, rng.choice([40, 600, 600, 9_000]))
        self.options: dict[str, Any] = {
            "disk_buffer": "1MiB",
            "threads": [None, None, 1, 4][rng.integers(4)],
            "memory": [None, None, "16MiB"][rng.integers(3)],
        }
        ticks = itertools.count()
        self.store = es.Store(self.path, clock=lambda: next(ticks) / 20, **self.options)
        for name in STEPPED:
            capacity = len(self.ids) // int(rng.choice([1, 3, 20]))
            self.store.table(name, DIM, capacity=capacity, **EXACT).lookup(self.ids)
        self.store.table("owned", DIM, capacity=100, demote_after_secs=1, **EXACT)
        self.store.commit(0)
        self.reader = self.open_reader()
        self.may_rewind = may_rewind
        self.snapshots: list[Path] = []
        self.closing: set[es.Store] = set()
        self._rewinds_begun = self._rewinds_ended = 0
        self._lock = threading.Lock()

    def open_reader(self) -> es.Store:
        return es.Store(self.path, read_only=True, **self.options)

    def replace_reader(self) -> None:
        fresh = self.open_reader()
        with self._lock:
            former, self.reader = self.reader, fresh
        self.close(former)

    def close(self, store: es.Store) -> None:
        self.closing.add(store)
        store.close()
        require(store.closed, "close left the store open")

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Around a rollback or a restore, after which no thread can know what it will find."""
        with self._lock:
            self._rewinds_begun += 1
        try:
            yield
        finally:
            with self._lock:
                self._rewinds_ended += 1

    def mark(self) -> int:
        return self._rewinds_ended

    def rewound_since(self, mark: int) -> bool:
        return self._rewinds_begun > mark

    def check_scan(self, rows: pa.Table) -> int:
        require(np.array_equal(np.sort(rows["id"]), np.sort(self.ids)), "a scan has other ids")
        return steps_in_rows(rows)

    def check_moment(self, store: es.Store) -> None:
        """Of a store that stands still: a commit, or a restored snapshot."""
        for name in STEPPED:
            steps = self.check_scan(store[name].scan().read_all())
            require(steps == store[name].updates, f"{name} has rows and counts of two moments")
        require(len({store[name].updates for name in PAIR}) == 1, "tables are of two moments")
        require(len(store["owned"].scan().read_all()) == len(store["owned"]), "a wrong length")


def rises(ids: Ints) -> Floats:
    """Small whole numbers, so that sums are exact in any order."""
    return np.add.outer(ids % 13 + 1, np.arange(DIM)).astype(np.float32)


def steps_in(vectors: Floats, each_step: Floats) -> int:
    """How many updates these vectors have had. It must be the same for all."""
    steps = int(vectors[0, 0] // each_step[0, 0])
    require(np.array_equal(vectors, steps * each_step), "one call saw rows of two moments")
    return steps


def steps_in_rows(rows: pa.Table) -> int:
    return steps_in(vectors_of(rows), rises(rows["id"].to_numpy()))


def vectors_of(rows: pa.Table) -> Floats:
    return rows["vector"].combine_chunks().flatten().to_numpy().reshape(-1, DIM)
