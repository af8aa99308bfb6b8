"""A training run whose state after each step is known, for tests that kill it."""

import hashlib

import numpy as np

import emberstore as es
from tests.support import Clock


def open_store(path, capacity):
    store = es.Store(path, clock=Clock(), disk_buffer="1MiB")
    store.table("a", 8, capacity=capacity, optimizer=es.optim.Adam(0.1), max_cold_secs=5)
    store.table("b", 3, capacity=capacity, admission=es.admit.MinCount(3))
    return store


def train_step(store, step):
    store._session._clock.now = step
    rng = np.random.default_rng(step)
    ids = rng.integers(0, 3000, 500)
    store["a"].update(ids, store["a"].lookup(ids) + rng.standard_normal((500, 8)))
    store["a"].evict()
    store["b"].lookup(ids)
    store["b"].delete(ids[:50])


def fingerprint(store):
    digest = hashlib.sha256()
    for table in (store["a"], store["b"]):
        rows = table.scan().read_all().sort_by("id")
        for column in rows.columns:
            values = column.combine_chunks()
            digest.update(np.asarray(getattr(values, "values", values)).tobytes())
        digest.update(repr((table.updates, table.stats().waiting)).encode())
    return digest.hexdigest()


def train_until_killed(path):
    print("opening", flush=True)
    store = open_store(path, capacity=200)
    for step in range((store.step or 0) + 1, 10**6):
        train_step(store, step)
        print("committing", step, flush=True)
        store.commit(step, extra={"step": step})
        print("committed", step, flush=True)
