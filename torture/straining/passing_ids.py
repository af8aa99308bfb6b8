"""A table fed with ids that arrive, are used for a while and go cold, beside a model of it."""

from collections import deque

import numpy as np

import emberstore as es
from emberstore._base.record import Ints
from torture.trials import require

NEW_PER_STEP = 500
COLD_STEPS = 40
_DIM, _MIN_COUNT, _DEPTH = 16, 3, 3
_IN_USE = 20 * NEW_PER_STEP  # the newest ids, which most of a batch is drawn from
_RETURNING = 100 * NEW_PER_STEP  # a few come from this far back, and may have expired
_RING = 200 * NEW_PER_STEP  # an id has expired before another takes its place in the model


class PassingIds:
    """Ids are known by their serial numbers, and `multiplier` turns those into ids."""

    def __init__(self, store: es.Store, name: str, multiplier: int, seed: int) -> None:
        self.table = store.table(
            name,
            _DIM,
            capacity=3_000,
            initializer=es.init.Constant(1),
            optimizer=es.optim.SGD(1),
            admission=es.admit.MinCount(_MIN_COUNT),
            demote_after_secs=COLD_STEPS // 4,
            max_cold_secs=COLD_STEPS,
        )
        self.newest = _RETURNING
        self._multiplier, self._rng = multiplier, np.random.default_rng(seed)
        self._serial, self._count, self._seen, self._value = np.zeros((4, _RING), np.int64)
        self._announced = deque(self._announce() for _ in range(_DEPTH))

    def train(self, now: int) -> None:
        self._announced.append(self._announce())
        serials = self._announced.popleft()
        ids, places = serials * self._multiplier, serials % _RING
        self._serial[places], self._seen[places] = serials, now
        np.add.at(self._count, places, 1)
        admitted = self._count[places] >= _MIN_COUNT
        self._value[places[admitted & (self._value[places] == 0)]] = 1
        vectors = self.table.lookup(ids)
        require((vectors == self._value[places, None]).all(), f"{self.table} gave a wrong row")
        rises = self._rng.integers(1, 4, len(ids))
        self.table.update(ids, np.repeat(-rises[:, None], _DIM, axis=1))
        np.add.at(self._value, places[admitted], rises[admitted])

    def evict(self, now: int) -> int:
        expired = now - self._seen > COLD_STEPS
        rows = int(np.count_nonzero(self._value[expired]))
        self._count[expired] = self._value[expired] = 0
        require(self.table.evict() == rows, f"{self.table} did not expire {rows} rows")
        waiting = np.count_nonzero(self._count) - np.count_nonzero(self._value)
        require(self.table.stats().waiting == waiting, f"{self.table} lacks {waiting} counters")
        return rows

    def check(self, table: es.Table) -> None:
        """Every row of this table, or of a reader's copy."""
        rows, places = table.scan().read_all().sort_by("id"), np.flatnonzero(self._value)
        places = places[(self._serial[places] * self._multiplier).argsort()]
        for column, found, expected in [
            ("id", rows["id"], self._serial[places] * self._multiplier),
            ("count", rows["count"], self._count[places]),
            ("last_seen", rows["last_seen"], self._seen[places]),
            ("vector", rows["vector"].combine_chunks().flatten(), self._value[places].repeat(_DIM)),
        ]:
            require(np.array_equal(found, expected), f"{table} has a wrong {column}")

    def _announce(self) -> Ints:
        self.newest += NEW_PER_STEP
        ages = self._rng.integers(0, _IN_USE, 4 * NEW_PER_STEP)
        ages[:50] = self._rng.integers(0, _RETURNING, 50)
        serials = self.newest - ages
        # The last of these are in vain: no lookup follows.
        self.table.prefetch(np.concatenate([serials, -serials[:50]]) * self._multiplier)
        return serials
