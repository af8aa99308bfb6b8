"""Rows that one thread alone uses, in a table that all threads share, beside a model of them."""

import numpy as np

import emberstore as es
from emberstore._base.record import Ints
from torture.straining.shared_store import DIM, SharedStore, vectors_of
from torture.trials import require

_ROWS = 150
_ABSENT = -1


class OwnedRows:
    def __init__(self, shared: SharedStore, owner: int, rng: np.random.Generator) -> None:
        self._shared, self._rng, self._table = shared, rng, shared.store["owned"]
        self._first = owner * _ROWS
        self._values, self._counts = np.full(_ROWS, _ABSENT), np.zeros(_ROWS, np.int64)
        self._mark = shared.mark()

    def call(self) -> str:
        if self._shared.rewound_since(self._mark):
            mark = self._shared.mark()
            self._values, self._counts = self._read(self._table)
            self._mark = mark
        calls = [self.lookup, self.update, self.assign, self.delete, self.contains, self.rows]
        call = self._rng.choice([*calls, self.touch, self.prefetch, self.refused_update])
        call(self._rng.integers(0, _ROWS, self._rng.integers(1, _ROWS)))
        return call.__name__

    def check(self, table: es.Table) -> None:
        self._expect(self._read(table), (self._values, self._counts), "rows")

    def lookup(self, places: Ints) -> None:
        train = bool(self._rng.integers(2))
        found = self._table.lookup(self._first + places, train=train)
        values = np.maximum(self._values[places], 0)
        if train:
            self._values[places] = values
            np.add.at(self._counts, places, 1)
        self._expect(found, _vectors(values), "lookup")

    def update(self, places: Ints) -> None:
        rises = self._rng.integers(0, 9, len(places))
        self._table.update(self._first + places, -_vectors(rises))
        np.add.at(self._values, places, rises * (self._values[places] != _ABSENT))

    def refused_update(self, places: Ints) -> None:
        grads = np.ones((len(places), DIM))
        grads[-1] = np.nan
        try:
            self._table.update(self._first + places, grads)
        except ValueError:
            return
        require(False, "a gradient of NaN was accepted")

    def assign(self, places: Ints) -> None:
        values = self._rng.integers(0, 1_000, len(places))
        self._table.assign(self._first + places, _vectors(values))
        self._values[places] = values

    def delete(self, places: Ints) -> None:
        deleted = self._table.delete(self._first + places)
        had = np.count_nonzero(self._values[np.unique(places)] != _ABSENT)
        self._values[places], self._counts[places] = _ABSENT, 0
        self._expect(deleted, had, "delete")

    def contains(self, places: Ints) -> None:
        found = self._table.contains(self._first + places)
        self._expect(found, self._values[places] != _ABSENT, "contains")

    def rows(self, _: Ints) -> None:
        self.check(self._table)

    def touch(self, places: Ints) -> None:
        self._table.touch(self._first + places)

    def prefetch(self, places: Ints) -> None:
        # Other threads' ids too, which they may be changing now.
        self._table.prefetch(self._first + 3 * places - _ROWS)

    def _read(self, table: es.Table) -> tuple[Ints, Ints]:
        rows = table.rows(self._first + np.arange(_ROWS))
        places = rows["id"].to_numpy() - self._first
        values, counts = np.full(_ROWS, _ABSENT), np.zeros(_ROWS, np.int64)
        values[places], counts[places] = vectors_of(rows)[:, 0], rows["count"]
        return values, counts

    def _expect(self, found: object, expected: object, call: str) -> None:
        right = np.array_equal(found, expected) or self._shared.rewound_since(self._mark)
        require(right, f"{call} differs from the model of a thread's own rows")


def _vectors(values: Ints) -> Ints:
    return values[:, None].repeat(DIM, axis=1)
