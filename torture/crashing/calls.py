"""Every kind of call, with random arguments.

Each function gets a store ready, and returns the call. Equal seeds give equal calls.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import emberstore as es
from emberstore import tools
from torture.crashing.trainer import Trainer

Call = Callable[[], object]


class Calls:
    def __init__(self, trainer: Trainer, inputs: Path, seed: int) -> None:
        """`inputs` has the snapshots "full" and "delta", a "feed", and the file "rows.parquet"."""
        self._trainer, self._store, self._inputs = trainer, trainer.store, inputs
        self._a, self._b = self._store["a"], self._store["b"]
        self._rng = np.random.default_rng(seed)
        self._ids = self._rng.integers(0, 12_000, self._rng.choice([1, 100, 8000]))
        self._values = self._rng.standard_normal((len(self._ids), self._a.dim))
        self._out = outputs_of(self._store)
        shutil.rmtree(self._out, ignore_errors=True)
        self._out.mkdir()

    def lookup(self) -> Call:
        return partial(self._a.lookup, self._ids, train=bool(self._rng.integers(4)))

    def lookup_with_admission(self) -> Call:
        return partial(self._b.lookup, self._ids)

    def lookup_after_prefetch(self) -> Call:
        return lambda: (self._a.prefetch(self._ids), self._a.lookup(self._ids))

    def update(self) -> Call:
        return partial(self._a.update, self._ids, self._values)

    def pool(self) -> Call:
        return partial(self._a.pool, self._ids, [0, len(self._ids)], mode="mean")

    def update_pooled(self) -> Call:
        offsets = [0, len(self._ids)]
        return partial(self._a.update_pooled, self._ids, offsets, self._values[:1], mode="sum")

    def lookup_several(self) -> Call:
        return partial(self._store.lookup, {"a": self._ids, "b": self._ids})

    def update_several(self) -> Call:
        self._store.table("d", self._a.dim, optimizer=es.optim.SGD(1)).lookup(self._ids[:500])
        return partial(self._store.update, dict.fromkeys("ad", (self._ids, self._values)))

    def update_overlapped(self) -> Call:
        start = partial(
            self._store._update_overlapped, ["a"], lambda: {"a": (self._ids, self._values)}
        )
        return lambda: (start(True), self._a.contains(self._ids))

    def learn_words(self) -> Call:
        return partial(self._b.ids_of, [f"word {n}" for n in self._ids])

    def top_k(self) -> Call:
        return partial(self._a.top_k, self._values[:4], 3)

    def compact(self) -> Call:
        return self._store.compact

    def publish(self) -> Call:
        return partial(self._store.publish, self._out / "feed")

    def pull(self) -> Call:
        return partial(self._store.pull, self._inputs / "feed")

    def assign(self) -> Call:
        return partial(self._a.assign, self._ids, self._values)

    def delete(self) -> Call:
        return partial(self._a.delete, self._ids)

    def touch(self) -> Call:
        return partial(self._a.touch, self._ids)

    def evict(self) -> Call:
        self._trainer.now += 3
        return self._a.evict

    def read(self) -> Call:
        return lambda: (self._a.rows(self._ids), self._b.contains(self._ids), self._a.stats())

    def scan(self) -> Call:
        return lambda: self._a.scan().read_all()

    def transform(self) -> Call:
        return partial(self._a.transform, _halve_or_delete)

    def create_table(self) -> Call:
        if "d" in self._store:
            self._store.drop("d")
        return partial(self._store.table, "d", self._a.dim)

    def reset_optimizer(self) -> Call:
        return partial(self._store.table, "a", reset_optimizer=True)

    def drop(self) -> Call:
        self._store.table("d", self._a.dim).lookup(self._ids)
        return partial(self._store.drop, "d")

    def commit(self) -> Call:
        return partial(self._store.commit, keep="best")

    def release(self) -> Call:
        self._store.commit(keep="best")
        return partial(self._store.release, "best")

    def rollback(self) -> Call:
        return self._store.rollback

    def snapshot(self) -> Call:
        return partial(self._store.snapshot, self._out / "snapshot")

    def snapshot_delta(self) -> Call:
        self._store.snapshot(self._out / "base")
        self._a.delete(self._ids[:100])
        return partial(self._store.snapshot, self._out / "snapshot", base=self._out / "base")

    def restore(self) -> Call:
        return partial(self._store.restore, self._inputs / "delta")

    def restore_in_place(self) -> Call:
        self._store.restore(self._inputs / "full")
        return self.restore()

    def import_table(self) -> Call:
        how = {str(self._rng.choice(["merge", "replace"])): True}
        file = self._inputs / "rows.parquet"
        return partial(tools.import_table, file, self._store, table="a", **how)

    def export_table(self) -> Call:
        return partial(tools.export_table, self._store.path, self._out / "rows.parquet", table="a")

    def close(self) -> Call:
        return self._store.close

    def open(self) -> Call:
        self._store.commit()
        self._store.close()
        return self._trainer.open


KINDS = [name for name in vars(Calls) if not name.startswith("_")]


def outputs_of(store: es.Store) -> Path:
    return store.path.with_name(f"{store.path.name}-outputs")


def make_inputs(trainer: Trainer, inputs: Path) -> None:
    trainer.declare()
    trainer.train(1)
    trainer.store.snapshot(inputs / "full")
    trainer.train(2)
    trainer.store.snapshot(inputs / "delta", base=inputs / "full")
    tools.export_table(inputs / "delta", inputs / "rows.parquet", table="a", with_state=True)
    trainer.store.publish(inputs / "feed")
    trainer.store.commit()


def _halve_or_delete(id, vector):
    for i in range(len(vector)):
        vector[i] /= 2
    return es.DELETE if id % 10 == 0 else 0
