"""A training run whose state after each step is known, and a digest of that state."""

import dataclasses
import hashlib

import numpy as np
import pyarrow as pa

import emberstore as es
from emberstore.format.layout import to_arrow
from emberstore.format.settings import TableSettings
from emberstore.format.words import LEARNED_SCHEMA, WordBatch
from emberstore.tiers.rules import TableRules
from tests.released import history
from torture.crashing import ranks

_IDS, _BATCH, _DIM = (
    12_000,
    1500,
    16,
)  # so that a step fills the write buffers, and files are merged
EVICT_EVERY, FIRST_EXPIRY = 3, 9  # steps
TRAINED = {
    "a": {"dim": _DIM, "optimizer": es.optim.Adam(0.1), "demote_after_secs": 1, "max_cold_secs": 6},
    "b": {"dim": 3, "admission": es.admit.MinCount(3), "max_cold_secs": 6},
    "c": {
        "dim": 5,
        "dtype": "float16",
        "state_dtype": "bfloat16",
        "optimizer": es.optim.RowwiseAdam(0.1),
        "admission": es.admit.MinCount(2),
        "fallback_id": -1,
        "max_cold_secs": 6,
    },
}


class Trainer:
    """An open store, whose clock is the number of the step."""

    def __init__(self, path, capacity: int | None, **options) -> None:
        self.now, self._capacity = 0, capacity
        self._path, self._options = path, options
        self.open()

    def open(self) -> None:
        self.store = ranks.open_store(
            self._path, clock=lambda: self.now, disk_buffer="1MiB", **self._options
        )

    def declare(self) -> None:
        """A fallback row keeps the time at which it is made, so that is always 0."""
        now, self.now = self.now, 0
        for name, settings in TRAINED.items():
            self.store.table(name, capacity=self._capacity, **settings)
        self.now = now

    def train(self, step: int, *, evict: bool = True) -> None:
        """Without `evict`, the caller must do the evictions that are due after this step."""
        self.now, rng = step, np.random.default_rng(step)
        a, b, c = (self.store[name] for name in TRAINED)
        ids = rng.integers(0, _IDS, _BATCH)[ranks.rank :: ranks.world_size]
        b.prefetch(ids)
        updates = {"c": (ids[:500], c.lookup(ids[:500]) + 1)}
        self.store._update_overlapped(["c"], lambda: updates, True)  # as a layer's step does
        a.update(ids, a.lookup(ids) + rng.standard_normal((len(ids), _DIM)))
        b.lookup(ids)
        named = b.ids_of([f"word {n}" for n in ids[:300] % 1000])
        b.lookup(named[:200])  # the others expire without a record
        b.delete(np.append(ids[:50], named[:20]))
        c.touch(ids[-20:])  # This raises what has become of that step.
        for table in (a, b, c) if evict and step % EVICT_EVERY == 0 else ():
            table.evict()


def load_rules() -> None:
    """Load the tables' compiled rules into this process, without opening a store."""
    for name, given in (TRAINED | history.TABLES).items():
        settings = TableSettings(**given)
        rules = TableRules(name, dataclasses.replace(settings, state=settings.optimizer_state))
        for rule in filter(None, (settings.initializer, settings.optimizer, settings.admission)):
            rules.prepare(rule, now=0, step=1)


def digests(store: es.Store) -> dict[str, str]:
    """For each table, of every bit of this shard's rows, counters and learned words."""
    found = {}
    for name, table in store.tables.items():
        with store._session.whole() as engine:
            chunks = list(engine.tables[name].residency.scan())
            words = WordBatch.joined([*engine.tables[name].residency.disk.freeze().learned()])
            schema = engine.tables[name].state.settings.layout.schema
        rows = pa.Table.from_batches([to_arrow(rows, schema) for rows, _ in chunks], schema)
        waiting = hashlib.sha256()
        for _, counters in chunks:
            fields = [counters[field] for field in ("id", "count", "last_seen")]
            waiting.update(np.stack(fields, axis=1).tobytes())
        waiting.update(repr(words.to_arrow(LEARNED_SCHEMA).to_pydict()).encode())
        counts = f"{len(table)} rows, {table.stats().waiting} waiting, {table.updates} updates"
        found[name] = f"{digest_rows(rows)} {waiting.hexdigest()[:16]} {counts}"
    return found


def digest_rows(rows: pa.Table) -> str:
    """They are in the order of their ids."""
    digest = hashlib.sha256()
    for column in rows.columns:
        values = column.combine_chunks()
        is_list = pa.types.is_fixed_size_list(values.type)
        digest.update(np.asarray(values.flatten() if is_list else values).tobytes())
    return digest.hexdigest()[:16]
