"""Calls over several tables: their arguments are checked and their locks taken here."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import as_bags, as_ids
from emberstore._base.record import Floats
from emberstore.store import inputs
from emberstore.store.session import Session
from emberstore.tiers import together
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import TieredTable


@dataclass(frozen=True, eq=False)
class Bags:
    """The arguments of `Table.pool`, to stand for a table's ids in a call over several tables."""

    ids: ArrayLike
    offsets: ArrayLike | None = None
    mode: str = "sum"
    weights: ArrayLike | None = None


def lookup(session: Session, ids: Mapping[str, Any], *, train: bool) -> dict[str, Floats]:
    requests, shapes = [], []
    with using(session, "ids", ids, writing=train) as engine:
        for name, given in ids.items():
            request, shape = request_of(engine.tables[name], given)
            requests.append(request)
            shapes.append(shape)
        found = together.lookup(requests, session.now() if train else None) if ids else []
    return {
        name: vectors.reshape(*shape, vectors.shape[1])
        for name, vectors, shape in zip(ids, found, shapes, strict=True)
    }


def update(session: Session, updates: Mapping[str, Any]) -> None:
    with using(session, "updates", updates, writing=True) as engine:
        if requests := [step(engine.tables[name], pair) for name, pair in updates.items()]:
            together.update(requests, session.now())


def step(table: TieredTable, pair: Any) -> together.Request:
    """A table's part of an update."""
    name = table.state.name
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise TypeError(f"updates[{name!r}] must be a pair (ids, grads), not {checks.show(pair)}")
    asked, shape = request_of(table, pair[0])
    with together.naming(name):
        grads = inputs.vectors(table, pair[1], "grads", shape, of_bags=asked.bags is not None)
    return asked._replace(grads=grads)


@contextlib.contextmanager
def using(session: Session, argument: str, names: object, *, writing: bool) -> Iterator[Engine]:
    if not isinstance(names, Mapping):
        raise TypeError(f"{argument} must be a dict by table name, not {checks.show(names)}")
    with session.some(names, writing=writing) as engine:
        for name in names:
            if name not in engine.tables:
                raise KeyError(f"no table {checks.show(name)}; the store has {[*engine.tables]}")
        yield engine


def request_of(table: TieredTable, given: Any) -> tuple[together.Request, tuple[int, ...]]:
    """A table's part of the call, and the shape of its result without the last axis."""
    with together.naming(table.state.name):
        if isinstance(given, Bags):
            ragged = as_bags(given.ids, given.offsets, given.weights)
            bags = inputs.bags(table, ragged, given.mode)
            return together.Request(table, ragged.ids, bags), bags.divisors.shape
        ids, shape = as_ids(given)
        return together.Request(table, ids, None), shape
