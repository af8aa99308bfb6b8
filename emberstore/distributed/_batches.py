"""Calls that take ids: each id goes to its owner, and the answer comes back.

Owners take the ranks' ids in the order of the ranks, so a call does what one store would do with
the ranks' batches laid end to end. The caller holds the tables' locks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.arrays import require_finite
from emberstore._base.record import Bools, Bytes, Floats, Ints, Records, joined, select
from emberstore.distributed._calls import Call
from emberstore.distributed._routing import Counted, Route
from emberstore.distributed._shards import Shards
from emberstore.tiers import together
from emberstore.tiers.table import TieredTable
from emberstore.tiers.together import Request

NO_IDS = np.empty(0, np.int64)


class _Arrival(NamedTuple):
    """All ranks' ids for one of this rank's tables."""

    ids: Ints
    values: list[Bytes]  # what each rank sent beside its ids
    bounds: list[int]

    def joined_values(self, dtype: Any) -> Any:
        return np.concatenate(self.values).view(dtype)

    def vectors(self, table: TieredTable) -> Floats:
        vectors: Floats = self.joined_values(table.dtype).reshape(-1, table.state.settings.dim)
        return vectors

    def part(self, answers: Any, rank: int) -> Any:
        return answers[self.bounds[rank] : self.bounds[rank + 1]]


def lookup(shards: Shards, call: Call, requests: Sequence[Request], *, train: bool) -> list[Floats]:
    tables, engine = [request.table for request in requests], shards.session.engine()
    routes = [shards.route(request.table, request.ids) for request in requests]
    call.same["train"] = train
    if train:
        shards.start_clock(call)
    counts = [route.counts if train else NO_IDS for route in routes]
    arrivals, _ = _send(shards, call, tables, routes, counts)
    revisions = _revisions(tables)
    asked = [Request(table, a.ids, None) for table, a in zip(tables, arrivals, strict=True)]
    if not asked:
        return []
    if train:
        batches = (Counted.of_counts(a.ids, a.joined_values(np.int32)) for a in arrivals)
        asked = [request._replace(batch=next(batches)) for request in asked]
        found = together.lookup(asked, call.now, lambda: shards.decide(call, engine))
    else:
        found = together.lookup(asked, None)
    replies = [
        [arrival.part(vectors, rank) for arrival, vectors in zip(arrivals, found, strict=True)]
        for rank in range(call.shard.world_size)
    ]
    messages = shards.finish(call, tables, revisions=revisions, arrays=replies)
    return [
        route.spread(request.table, [message.arrays[i] for message in messages], request.bags)
        for i, (request, route) in enumerate(zip(requests, routes, strict=True))
    ]


def update(
    shards: Shards, call: Call, requests: Sequence[Request], *, average: bool = False
) -> None:
    """A request without `grads` has nothing to add; if no rank has, its table takes no step."""
    tables, engine = [request.table for request in requests], shards.session.engine()
    routes = [shards.route(request.table, request.ids) for request in requests]
    sums = [_finite_sums(request, route) for request, route in zip(requests, routes, strict=True)]
    for values in sums if average else ():
        values /= call.shard.world_size
    rules = {table.state.name: table.state.settings.optimizer for table in tables}
    call.same["optimizer"] = {name: rule and rule._to_data() for name, rule in rules.items()}
    shards.start_clock(call)
    given = [request.grads is not None for request in requests]
    arrivals, given_by_rank = _send(shards, call, tables, routes, sums, given)
    steps = [
        Request(table, arrival.ids, None, arrival.vectors(table))
        for i, (table, arrival) in enumerate(zip(tables, arrivals, strict=True))
        if any(flags[i] for flags in given_by_rank)
    ]
    revisions, refusals = _revisions(tables), []

    def confirm() -> bool:
        try:
            shards.decide(call, engine)
        except Exception as error:  # raised once the steps are undone
            refusals.append(error)
        return not refusals

    if steps:
        together.update(steps, call.now, confirm)
    if refusals:
        raise refusals.pop()
    shards.finish(call, tables, revisions=revisions)


def averaged(shards: Shards, call: Call, request: Request) -> tuple[Ints, Floats] | None:
    """The mean over the ranks of their gradients, by distinct id: the same bits on every rank."""
    table, world_size = request.table, call.shard.world_size
    route = shards.route(table, request.ids)
    sums = _sums(request, route)[0]
    (arrival,), given = _send(shards, call, [table], [route], [sums], request.grads is not None)
    owned = Route.of(arrival.ids, 1)
    means = owned.summed(table, arrival.vectors(table) / world_size, None)[0]
    messages = call.exchange([[owned.ids, means]] * world_size, last=True)
    if not any(given):
        return None
    ids, values = (np.concatenate([message.arrays[i] for message in messages]) for i in (0, 1))
    return ids.view(np.int64), values.view(table.dtype).reshape(-1, sums.shape[1])


def assign(shards: Shards, call: Call, table: TieredTable, ids: Ints, vectors: Floats) -> None:
    route = shards.route(table, ids)
    values = route.last_of_each(vectors)
    _change(
        shards,
        call,
        table,
        route,
        values,
        lambda a: table.assign(a.ids, a.vectors(table), call.now),
    )


def touch(shards: Shards, call: Call, table: TieredTable, ids: Ints) -> None:
    route = shards.route(table, ids)
    _change(
        shards, call, table, route, NO_IDS, lambda a: table.touch(a.ids, call.now), times_only=True
    )


def delete(shards: Shards, call: Call, table: TieredTable, ids: Ints) -> int:
    before, route = shards.rows(table), shards.route(table, ids)
    _change(shards, call, table, route, NO_IDS, lambda arrival: table.delete(arrival.ids))
    return before - shards.rows(table)


def contains(shards: Shards, call: Call, table: TieredTable, ids: Ints) -> Bools:
    route = shards.route(table, ids)
    (arrival,), _ = _send(shards, call, [table], [route], [NO_IDS])
    found = table.contains(arrival.ids)
    replies = _reply(call, lambda rank: arrival.part(found, rank)).view(np.bool_)
    answers: Bools = replies[route.places][route.batch.groups]
    return answers


def rows(shards: Shards, call: Call, table: TieredTable, ids: Ints) -> Records:
    """The rows that these ids have, each once, in order of first appearance."""
    route = shards.route(table, ids)
    (arrival,), _ = _send(shards, call, [table], [route], [NO_IDS])
    replies = _reply(call, lambda rank: table.rows(arrival.part(arrival.ids, rank).copy()))
    found, distinct = joined([replies.view(table.tiers.rows.dtype)]), route.batch.distinct
    order = distinct.argsort()
    return select(found, order[distinct.searchsorted(found["id"], sorter=order)].argsort())


def _send(
    shards: Shards,
    call: Call,
    tables: Sequence[TieredTable],
    routes: Sequence[Route],
    values: Sequence[Any],
    note: Any = None,
) -> tuple[list[_Arrival], list[Any]]:
    """The first round: each table's ids, an array that runs beside them or is empty, and hints."""
    call.same["tables"] = [table.state.name for table in tables]
    arrays: list[list[Any]] = [[] for _ in range(call.shard.world_size)]
    for route, beside in zip(routes, values, strict=True):
        for message, part in zip(arrays, route.parts(route.ids, beside), strict=True):
            message += part
    hinted = shards.hints.attach(arrays)
    messages = call.exchange(arrays, (hinted, note))
    hints = [(message.note[0], message.arrays[2 * len(tables) :]) for message in messages]
    shards.hints.deliver(shards.session.engine(), hints)
    arrivals = []
    for i in range(len(tables)):
        ids = [message.arrays[2 * i].view(np.int64) for message in messages]
        bounds = np.cumsum([0, *map(len, ids)]).tolist()
        sent = [message.arrays[2 * i + 1] for message in messages]
        arrivals.append(_Arrival(np.concatenate(ids), sent, bounds))
    return arrivals, [message.note[1] for message in messages]


def _change(
    shards: Shards,
    call: Call,
    table: TieredTable,
    route: Route,
    values: Any,
    work: Callable[[_Arrival], object],
    *,
    times_only: bool = False,
) -> None:
    """For a change that an owner cannot refuse."""
    shards.start_clock(call)
    (arrival,), _ = _send(shards, call, [table], [route], [values])
    revisions = _revisions([table])
    shards.decided(call, shards.session.engine())
    work(arrival)
    shards.finish(call, [table], revisions=revisions, times_only=times_only)


def _reply(call: Call, answer: Callable[[int], Any]) -> Bytes:
    messages = call.exchange([[answer(rank)] for rank in range(call.shard.world_size)], last=True)
    return np.concatenate([message.arrays[0] for message in messages])


def _revisions(tables: Sequence[TieredTable]) -> list[int]:
    return [table.state.revision for table in tables]


def _sums(request: Request, route: Route) -> tuple[Floats, bool]:
    table = request.table
    if request.grads is None:
        return np.empty((0, table.state.settings.dim), table.dtype), True
    return route.summed(table, request.grads, request.bags)


def _finite_sums(request: Request, route: Route) -> Floats:
    """Only the sender can say where in its batch a gradient is not finite."""
    sums, finite = _sums(request, route)
    with together.naming(request.table.state.name):
        if request.bags is not None:  # the sums leave out an empty bag's
            require_finite(request.grads, "grads", None)
        if not finite:
            require_finite(request.grads, "grads", request.ids)
            raise ValueError(
                f"the sum of the gradients for id {route.ids[np.isfinite(sums).all(1).argmin()]} "
                f"overflows {sums.dtype}; nothing was changed. Clip the gradients"
            )
    return sums
