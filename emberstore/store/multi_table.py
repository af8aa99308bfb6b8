"""Lookups and updates of several tables as one call: if one is refused, no table changes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import Ragged, as_bags, as_ids, as_vectors
from emberstore._base.record import Bools, Floats, Ints
from emberstore.cache.batch import MODES, Batch, Pooling
from emberstore.store.coordinator import Coordinator
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import Lookup, TieredTable

Result = TypeVar("Result")

# With fewer ids for each table, threads spend longer passing the GIL round than they save.
_MIN_IDS_FOR_THREADS = 512


@dataclass(frozen=True, eq=False)
class Bags:
    """The arguments of `Table.pool`, to stand for a table's ids in a call over several tables."""

    ids: ArrayLike
    offsets: ArrayLike | None = None
    mode: str = "sum"
    weights: ArrayLike | None = None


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
    batch: Batch | None = None  # the ids of a lookup, if they are grouped already
    observe: bool = True  # whether an update marks its rows as used

    @classmethod
    def of_bags(cls, table: TieredTable, ragged: Ragged, mode: str) -> "TableCall":
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {checks.show(mode)}")
        weights, padding = ragged.weights_in(table.dtype), table.state.settings.padding_id
        bags = Pooling.of(ragged.ids, ragged.offsets, weights, mode, padding)
        if mode != "sum" and not (finite := np.isfinite(bags.divisors)).all():
            raise ValueError(f"the weights of bag {finite.argmin()} overflow {table.dtype}")
        return cls(table, ragged.ids, bags.divisors.shape, bags)

    def with_grads(self, grads: Any, observe: bool) -> "TableCall":
        dim, dtype, of_bags = self.table.state.settings.dim, self.table.dtype, self.bags is not None
        return self._replace(
            grads=as_vectors(grads, "grads", self.shape, dim, dtype, of_bags=of_bags),
            observe=checks.flag("observe", observe),
        )

    def result(self, read: Read, return_found: bool) -> Any:
        """What a user gets: vectors in the shape of the call, and if asked for which had a row."""
        vectors = read.vectors.reshape(*self.shape, read.vectors.shape[1])
        if not return_found:
            return vectors
        return vectors, read.found if self.bags else read.found.reshape(self.shape)


@contextlib.contextmanager
def using(session: Session, argument: str, names: object, *, writing: bool) -> Iterator[Engine]:
    """The engine, with the locks of the tables that are the keys of `names`."""
    if not isinstance(names, Mapping):
        raise TypeError(f"{argument} must be a dict by table name, not {checks.show(names)}")
    with session.some(names, writing=writing) as engine:
        for name in names:
            if name not in engine.tables:
                raise KeyError(f"no table {checks.show(name)}; the store has {[*engine.tables]}")
        yield engine


def checked_lookup(table: TieredTable, given: Any) -> TableCall:
    with naming(table.state.name):
        if isinstance(given, Bags):
            ragged = as_bags(given.ids, given.offsets, given.weights)
            return TableCall.of_bags(table, ragged, given.mode)
        return TableCall(table, *as_ids(given))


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
        begun = _each(calls, lambda _, c: c.table.begin_lookup(c.ids, now, c.bags, c.batch))
        if now is not None:
            coordinator.decide()
        with calls[0].table.runtime.health.changing:
            return _each(calls, lambda i, c: c.table.finish_lookup(begun[i]))


def update(calls: Sequence[TableCall], now: int, coordinator: Coordinator) -> None:
    """As `lookup`. Only taking a step shows whether it overflows, so steps may be undone."""
    refusals = []
    with _trimming(calls):
        steps = _each(
            calls, lambda _, c: c.table.begin_update(c.ids, c.grads, now, c.bags, c.observe)
        )
        with calls[0].table.runtime.health.changing:
            finite = _each(calls, lambda i, _: steps[i].run())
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


def _each(calls: Sequence[TableCall], work: Callable[[int, TableCall], Result]) -> list[Result]:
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
        with runtime.health.changing:  # Ctrl-C here would leave helpers at work without the locks
            runtime.workers.split(attempt, len(calls), 1)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
