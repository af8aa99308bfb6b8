"""Draws of a table's ids by their counts, from a pool of bounded size.

A table with more rows than the pool is thinned as it is scanned, by VarOpt sampling (Cohen et al.,
2009). Ids that weigh more than a *floor* all stay. Any other stays with the chance of its weight
over the floor, and then counts for the floor. So the pool weighs exactly what the table does, and
each id's expected share of it is its share of the table.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.arrays import MAX_BATCH
from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.format.layout import values_of
from emberstore.random import bits, uniform
from emberstore.store.coordinator import Coordinator

# The block of a collective call, with this shard's ids and counts and the id to leave out.
Scanning = Callable[[], contextlib.AbstractContextManager[tuple[pa.RecordBatchReader, int | None]]]

_MAX_POWER = 8  # then no sum of weights overflows
_MIN_BLOCK = 1 << 16
_OWN_POOL, _COMMON_POOL, _DRAWS = range(3)  # what a stream of random numbers is for


class _Pool(NamedTuple):
    ids: Ints
    weights: Floats  # their own
    floor: float = 0.0

    @property
    def shares(self) -> Floats:
        return np.maximum(self.weights, self.floor)


def _thinned(pools: list[_Pool], size: int, key: int) -> _Pool:
    """One pool of at most `size` ids that stands for all of these."""
    ids, weights = (np.concatenate([pool[field] for pool in pools]) for field in (0, 1))
    if len(ids) <= size:  # only a full pool has a floor, so the others are empty then
        return _Pool(ids, weights, max(pool.floor for pool in pools))
    shares = np.concatenate([pool.shares for pool in pools])
    ascending = np.sort(shares)
    # If the h heaviest stay, the others' weight is spread over the places that are left.
    floors = ascending.cumsum()[-size:] / np.arange(1, size + 1)
    fitting = np.flatnonzero(ascending[-size:] <= floors)
    floor = float(floors[fitting[-1] if len(fitting) else 0])
    # Evenly spaced marks fill just so many places. A shuffle keeps a pattern in the ids out of it.
    heavy, light = np.flatnonzero(shares > floor), np.flatnonzero(shares <= floor)
    _shuffle(light, key)
    marks = (np.arange(size - len(heavy)) + _uniforms(key, -1, 1)) * floor
    chosen = light[shares[light].cumsum()[:-1].searchsorted(marks, "right")]
    kept = np.sort(np.concatenate([heavy, chosen]))
    return _Pool(ids[kept], weights[kept], floor)


class Sampler:
    """Draws a table's ids, with chances that follow their counts. Get one from `Table.sampler`.

    It knows the table as of its last `refresh`, so it may draw an id that has been deleted since.
    In a sharded store `refresh` is collective, and each rank has draws of its own.
    """

    def __init__(
        self,
        scanning: Scanning,
        prefetch: Callable[[Ints], None],
        peers: Coordinator,
        power: float,
        pool: int,
        seed: int,
    ) -> None:
        self._scanning, self._prefetch, self._peers = scanning, prefetch, peers
        self._lock = threading.Lock()
        self._drawn = self._announced = 0  # since the last refresh
        self._refresh(lambda: _Arguments.checked(power, pool, seed), 0)

    def draw(self, n: int) -> tuple[Ints, Floats]:
        """`n` ids, with replacement, and the chance of each: its weight over the whole table's."""
        n = checks.integer("n", n, 0, MAX_BATCH)
        with self._lock:
            places = self._places(self._drawn, n)
            self._drawn += n
            return self._pool.ids[places], self._chances[places]

    def prefetch(self, n: int) -> None:
        """Announce to the table the `n` draws that follow those already drawn or announced."""
        n = checks.integer("n", n, 0, MAX_BATCH)
        with self._lock:
            start = max(self._announced, self._drawn)
            ids, self._announced = self._pool.ids[self._places(start, n)], start + n
        self._prefetch(ids)

    def refresh(self) -> None:
        """Scan the table again, and draw from a new pool from here on."""
        self._refresh(lambda: self._arguments, self._refreshes + 1)

    def state_dict(self) -> dict[str, Any]:
        """All that decides the coming draws, in a form that `Store.commit` takes as `extra`."""
        with self._lock:
            ids, weights, floor = self._pool
            numbers = {"refreshes": self._refreshes, "drawn": self._drawn, "floor": floor}
            arrays = {
                "ids": ids.astype("<i8").tobytes(),
                "weights": weights.astype("<f8").tobytes(),
            }
            return self._arguments._asdict() | numbers | arrays

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on as the sampler that gave this `state` would, with its arguments and its pool."""
        try:
            arguments = _Arguments.checked(*(state[key] for key in _Arguments._fields))
            refreshes, drawn = (checks.integer(k, state[k], 0) for k in ("refreshes", "drawn"))
            ids, weights = (
                np.frombuffer(state["ids"], "<i8"),
                np.frombuffer(state["weights"], "<f8"),
            )
            pool = _Pool(ids, weights, checks.real("floor", state["floor"], at_least=0))
            if len(ids) != len(weights) or not (np.isfinite(weights) & (weights > 0)).all():
                raise ValueError("its pool is damaged")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"state must come from Sampler.state_dict: {error!r}") from None
        self._take(arguments, refreshes, pool, drawn)

    def __len__(self) -> int:
        """The number of ids in the pool."""
        return len(self._pool.ids)

    def __repr__(self) -> str:
        return f"<emberstore.Sampler of {len(self):,} ids, with power {self._arguments.power:g}>"

    def _refresh(self, checked: Callable[[], "_Arguments"], number: int) -> None:
        peers = self._peers
        with self._scanning() as (scan, left_out):
            arguments = checked()  # inside the block, other ranks hear of a refusal
            peers.require_same({"arguments": [*arguments, number]})
            own = _Pool(np.empty(0, np.int64), np.empty(0))
            for step, (ids, counts) in enumerate(_blocks(scan, max(arguments.pool, _MIN_BLOCK))):
                kept = ids != left_out
                weights = np.maximum(counts[kept], 1).astype(np.float64) ** arguments.power
                key = _key(arguments.seed, number, _OWN_POOL, peers.shard.rank, step)
                own = _thinned([own, _Pool(ids[kept], weights)], arguments.pool, key)
            message = [own.ids, own.weights, np.array([own.floor])]
            pools = [
                _Pool(ids.view(np.int64), weights.view(np.float64), floor.view(np.float64).item())
                for ids, weights, floor in peers.exchange([message] * peers.shard.world_size)
            ]
        pool = _thinned(pools, arguments.pool, _key(arguments.seed, number, _COMMON_POOL))
        order = pool.ids.argsort()
        self._take(arguments, number, _Pool(pool.ids[order], pool.weights[order], pool.floor), 0)

    def _take(self, arguments: "_Arguments", refreshes: int, pool: _Pool, drawn: int) -> None:
        ends = pool.shares.cumsum()
        chances = pool.weights / ends[-1:]
        with self._lock:
            self._arguments, self._refreshes, self._pool = arguments, refreshes, pool
            self._ends, self._chances, self._drawn, self._announced = ends, chances, drawn, drawn
            self._key = _key(arguments.seed, refreshes, _DRAWS, self._peers.shard.rank)

    def _places(self, start: int, n: int) -> Ints:
        if n and not len(self):
            raise ValueError(
                "the table had no rows at this sampler's last scan; call refresh() once it has some"
            )
        marks = _uniforms(self._key, start, n) * (self._ends[-1] if n else 0)
        places: Ints = self._ends[:-1].searchsorted(marks, "right")
        return places


class _Arguments(NamedTuple):
    power: float
    pool: int
    seed: int

    @classmethod
    def checked(cls, power: Any, pool: Any, seed: Any) -> "_Arguments":
        return cls(
            checks.real("power", power, at_least=0, at_most=_MAX_POWER),
            checks.integer("pool", pool, 1, MAX_BATCH),
            checks.row_id("seed", seed),
        )


def _blocks(scan: pa.RecordBatchReader, size: int) -> Iterator[tuple[Ints, Ints]]:
    """Blocks of one size, since where a scan's batches end depends on what is cached."""
    parts, held = [np.empty((2, 0), np.int64)], 0
    for batch in scan:
        parts.append(np.stack([values_of(batch["id"]), values_of(batch["count"])]))
        held += len(batch)
        while held >= size:
            block, rest = np.split(np.concatenate(parts, axis=1), [size], axis=1)
            parts, held = [rest.copy()], held - size
            yield block[0], block[1]
    last = np.concatenate(parts, axis=1)
    yield last[0], last[1]


def _key(*numbers: int) -> int:
    return _chained(np.array(numbers, np.int64))


def _uniforms(key: int, start: int, count: int) -> Floats:
    _fill(values := np.empty(count), key, start)
    return values


@kernel
def _chained(numbers: Ints) -> int:
    key = np.uint64(0)
    for number in numbers:
        key = bits(key, number)
    return np.int64(key)  # type: ignore[return-value]


@kernel
def _fill(values: Floats, key: int, start: int) -> None:
    for i in range(len(values)):
        values[i] = uniform(key, start + i)


@kernel
def _shuffle(items: Ints, key: int) -> None:
    """NumPy's own shuffle may change between its releases."""
    for i in range(len(items)):
        j = int(uniform(key, i) * (i + 1))
        items[i], items[j] = items[j], items[i]
