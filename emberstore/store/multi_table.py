"""Lookups and updates of several tables as one call: if one is refused, no table changes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import Ragged, as_bags, as_ids, as_vectors
from emberstore._base.interrupts import deferred
from emberstore._base.record import Bools, Floats, Ints
from emberstore.cache.batch import MODES, Pooling
from emberstore.optim import Optimizer
from emberstore.store.coordinator import Coordinator
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import Grouped, Lookup, TieredTable

Result = TypeVar("Result")

# With fewer ids for each table, threads spend longer passing the GIL round than they save.
_MIN_IDS_FOR_THREADS = 512


@dataclass(frozen=True, eq=False)
class Bags:
    """The arguments of `Table.pool`, to stand for a table's ids in a call over several tables.

    Bag b is `ids[offsets[b]:offsets[b + 1]]`. `mode` is "sum", "mean" or "sqrtn", and `weights`
    has a factor for each id.
    """

    ids: ArrayLike
    offsets: ArrayLike | None = None
    mode: str = "sum"
    weights: ArrayLike | None = None


class DistinctRows(NamedTuple):
    """Stands for a table's ids in a lookup by layers that expand and pool on a device."""

    grouped: Grouped  # with room
    precision: str  # that the room is made for


class Read(Protocol):
    @property
    def vectors(self) -> Floats: ...

    @property
    def found(self) -> Bools: ...


class TableCall(NamedTuple):
    """One table's part of a call, with its arguments checked against the table's settings."""

    table: TieredTable
    ids: Ints
    shape: tuple[int, ...]  # of the result or the gradients, without their last axis
    bags: Pooling | None = None
    grads: Any = None
    grouped: Grouped | None = None  # the ids of a lookup
    observe: bool = True  # whether an update marks its rows as used
    optimizer: Optimizer | None = None  # the table's, as it was when an overlapped step began

    @classmethod
    def of_bags(cls, table: TieredTable, ragged: Ragged, mode: str) -> "TableCall":
        bags = checked_pooling(ragged, mode, table.dtype, table.state.settings.padding_id)
        return cls(table, ragged.ids, bags.divisors.shape, bags)

    def with_grads(self, grads: Any, observe: bool) -> "TableCall":
        dim, dtype, of_bags = self.table.state.settings.dim, self.table.dtype, self.bags is not None
        return self._replace(
            grads=as_vectors(grads, "grads", self.shape, dim, dtype, of_bags=of_bags),
            observe=checks.flag("observe", observe),
        )

    def result(self, read: Read, return_found: bool) -> Any:
        """What a user gets: vectors in the shape of the call, and if asked for which had a row."""
        vectors = read.vectors
        if len(self.shape) != 1:
            vectors = vectors.reshape(*self.shape, vectors.shape[1])
        if not return_found:
            return vectors
        return vectors, read.found if self.bags else read.found.reshape(self.shape)


def checked_pooling(
    ragged: Ragged, mode: str, dtype: np.dtype[Any], padding: int | None
) -> Pooling:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {checks.show(mode)}")
    bags = Pooling.of(ragged.ids, ragged.offsets, ragged.weights_in(dtype), mode, padding)
    if mode != "sum" and not (finite := np.isfinite(bags.divisors)).all():
        raise ValueError(f"the weights of bag {finite.argmin()} overflow {dtype}")
    return bags


@contextlib.contextmanager
def using(session: Session, argument: str, names: Any, *, writing: bool) -> Iterator[Engine]:
    """The engine, with the locks of the tables that are the keys of `names`."""
    require_mapping(argument, names)
    with session.some(names, writing=writing) as engine:
        require_tables(engine, names)
        for name in names:
            if (table := engine.tables[name]).refusals:
                table.raise_refusal()
        yield engine


def require_mapping(argument: str, names: object) -> None:
    if not isinstance(names, Mapping):
        raise TypeError(f"{argument} must be a dict by table name, not {checks.show(names)}")


def require_tables(engine: Engine, names: Iterable[str]) -> None:
    for name in names:
        if name not in engine.tables:
            raise KeyError(f"no table {checks.show(name)}; the store has {[*engine.tables]}")


def checked_lookup(table: TieredTable, given: Any) -> TableCall:
    try:  # `naming` would slow a call over many small tables by a tenth.
        if isinstance(given, Bags):
            ragged = as_bags(given.ids, given.offsets, given.weights)
            return TableCall.of_bags(table, ragged, given.mode)
        if type(given) is DistinctRows:
            if given.precision != table.state.settings.dtype:
                raise ValueError("it was given another precision during this read; read again")
            ids = given.grouped.batch.ids
            return TableCall(table, ids, ids.shape, grouped=given.grouped)
        ids, shape = as_ids(given)
        return TableCall(table, ids, shape)
    except (TypeError, ValueError) as error:
        _name(error, table.state.name)
        raise


def checked_update(table: TieredTable, pair: Any, observe: bool) -> TableCall:
    name = table.state.name
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise TypeError(f"updates[{name!r}] must be a pair (ids, grads), not {checks.show(pair)}")
    call = checked_lookup(table, pair[0])
    with naming(name):
        return call.with_grads(pair[1], observe)


def lookup(calls: Sequence[TableCall], now: int | None, coordinator: Coordinator) -> list[Lookup]:
    """The caller holds the locks of the tables, which are distinct and at least one."""
    with _trimming(calls):
        begun = each(calls, lambda _, c: c.table.begin_lookup(c.ids, now, c.bags, c.grouped))
        if now is not None:
            coordinator.decide()
        with calls[0].table.runtime.health.changing:
            return each(calls, lambda i, c: c.table.finish_lookup(begun[i]))


def update(calls: Sequence[TableCall], now: int, coordinator: Coordinator) -> None:
    """As `lookup`. Only taking a step shows whether it overflows, so steps may be undone."""
    refusals = []
    with _trimming(calls):
        steps = each(
            calls,
            lambda _, c: c.table.begin_update(c.ids, c.grads, now, c.bags, c.observe, c.optimizer),
        )
        with calls[0].table.runtime.health.changing:
            finite = each(calls, lambda i, _: steps[i].run())
            try:
                if all(finite):
                    coordinator.decide()
            except Exception as error:  # another shard's refusal is raised once all is undone
                refusals.append(error)
            for call, step in zip(calls, steps, strict=True):
                call.table.finish_update(step, accepted=all(finite) and not refusals)
    if refusals:
        raise refusals.pop()
    if not all(finite):
        with naming(calls[finite.index(False)].table.state.name):
            steps[finite.index(False)].refuse()


@contextlib.contextmanager
def naming(table: str) -> Iterator[None]:
    """Say which table a refusal is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        _name(error, table)
        raise


def _name(error: Exception, table: str) -> None:
    if type(error) in (TypeError, ValueError) and not str(error).startswith(f"table {table!r}"):
        error.args = (f"table {table!r}: {error}",)


@contextlib.contextmanager
def _trimming(calls: Sequence[TableCall]) -> Iterator[None]:
    try:
        yield
    finally:
        for call in calls:
            call.table.trim()


def each(
    calls: Sequence[TableCall], work: Callable[[int, TableCall], Result], *, locked: bool = True
) -> list[Result]:
    """Do `work` for each table. All of it has ended before the first error is raised."""
    outcomes: list[Any] = [None] * len(calls)

    def attempt(start: int, stop: int) -> None:
        for i in range(start, stop):
            try:
                outcomes[i] = work(i, calls[i])
            except Exception as error:
                _name(error, calls[i].table.state.name)
                outcomes[i] = error

    runtime, ids = calls[0].table.runtime, sum(len(call.ids) for call in calls)
    # A paced call's threads are counted by each table for itself, so tables then go one by one.
    if ids < _MIN_IDS_FOR_THREADS * len(calls) or runtime.resources.paced:
        attempt(0, len(calls))
    else:
        # Ctrl-C here would leave helpers at work without the locks.
        with runtime.health.changing if locked else deferred:
            runtime.workers.split(attempt, len(calls), 1)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
