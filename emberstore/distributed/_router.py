"""Calls that take ids: each id goes to its owner, and the answer comes back.

Owners take the ranks' ids in the order of the ranks, so a call does what one store would do with
the ranks' batches laid end to end. The caller is in a collective call, and holds the tables' locks.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base.arrays import require_finite
from emberstore._base.hashing import buffers_of
from emberstore._base.record import Bools, Bytes, Floats, Ints, Records, joined
from emberstore.cache import parallel
from emberstore.distributed._calls import Message
from emberstore.distributed._coordinator import RankCoordinator
from emberstore.distributed._routing import Answer, Counted, Route
from emberstore.format.shards import owners
from emberstore.format.words import WordBatch
from emberstore.store import multi_table
from emberstore.store.multi_table import TableCall
from emberstore.store.session import Session
from emberstore.tiers import vocabulary
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import MAX_REMEMBERED_IDS, TieredTable

NO_IDS = np.empty(0, np.int64)
_MAX_HINTS = 1024
_MAX_HINTED_IDS = 1 << 22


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

    def call(self, table: TieredTable, **more: Any) -> TableCall:
        return TableCall(table, self.ids, self.ids.shape, **more)

    def part(self, answers: Any, rank: int) -> Any:
        return answers[self.bounds[rank] : self.bounds[rank + 1]]


class _Hints:
    """Announced ids ride to their owners with the next lookup or update, and cost no round."""

    def __init__(self, session: Session, world_size: int) -> None:
        self._waiting: deque[tuple[str, Ints]] = deque(maxlen=_MAX_HINTS)
        self._session = session
        self._world_size = world_size

    def add(self, table: str, ids: Ints) -> None:
        """This needs no lock. What does not fit is dropped, since it is only a hint."""
        room = _MAX_HINTED_IDS - sum(len(waiting) for _, waiting in self._waiting.copy())
        if room > 0:
            self._waiting.append((table, ids if len(ids) <= room else ids[:room].copy()))

    def attach(self, arrays: list[list[Any]]) -> list[str]:
        """Add ids and counts to each rank's arrays. Returns the table of each such pair."""
        tables = []
        for _ in range(len(self._waiting)):
            table, ids = self._waiting.popleft()
            route = Route.of(ids, self._world_size)
            for message, part in zip(arrays, route.parts(route.ids, route.counts), strict=True):
                message += part
            tables.append(table)
        return tables

    def deliver(self, engine: Engine, received: Sequence[tuple[list[str], list[Bytes]]]) -> None:
        """The ranks' n-th announcements for a table are one batch, as their lookups will be."""
        batches: dict[tuple[int, str], list[Ints]] = {}
        for tables, arrays in received:
            seen = Counter[str]()
            for name, ids, counts in zip(tables, arrays[::2], arrays[1::2], strict=True):
                seen[name] += 1
                sightings = ids.view(np.int64).repeat(counts.view(np.int32))
                batches.setdefault((seen[name], name), []).append(sightings)
        for (_, name), parts in sorted(batches.items()):
            if table := engine.tables.get(name):
                # This rank may not have used the table yet. No other call can be changing it.
                self._session.locks.of_table(name)
                table.residency.announce(np.concatenate(parts), self._session.planner_task(name))


class Router:
    def __init__(self, ranks: RankCoordinator, session: Session) -> None:
        self._ranks, self._session, self._world_size = ranks, session, ranks.shard.world_size
        self.hints = _Hints(session, self._world_size)
        self._last_routes = weakref.WeakKeyDictionary[TieredTable, Route]()

    def lookup(self, calls: Sequence[TableCall], *, train: bool) -> list[Answer]:
        tables = [call.table for call in calls]
        results = [
            parallel.room_for_vectors(c.ids, c.bags, c.table.state.settings.dim, c.table.dtype)
            for c in calls
        ]
        routes = [self._route(call.table, call.ids) for call in calls]
        self._ranks.require_same({"train": train})
        counts = [route.counts if train else NO_IDS for route in routes]
        arrivals, _ = self._send(tables, routes, counts, timed=train)
        if not calls:
            return []
        revisions = _revisions(tables)
        owned = [
            a.call(t, batch=Counted.of_counts(a.ids, a.joined_values(np.int32)) if train else None)
            for t, a in zip(tables, arrivals, strict=True)
        ]
        reads = multi_table.lookup(owned, self._now if train else None, self._ranks)
        replies: list[list[Any]] = [[] for _ in range(self._world_size)]
        for table, arrival, read in zip(tables, arrivals, reads, strict=True):
            found, fallback = read.found, self._own_fallback(table)
            for rank, reply in enumerate(replies):
                reply += arrival.part(read.vectors, rank), arrival.part(found, rank), fallback
        messages = self._ranks.last_round(tables, _changed(tables, revisions), replies)
        return [
            route.spread(call, [message.arrays[3 * i : 3 * i + 3] for message in messages], vectors)
            for i, (call, route, vectors) in enumerate(zip(calls, routes, results, strict=True))
        ]

    def update(self, calls: Sequence[TableCall], *, average: bool = False) -> None:
        """A call without `grads` has nothing to add; if no rank has, its table takes no step."""
        tables, calls = [call.table for call in calls], self._redirected(calls)
        routes = [self._route(call.table, call.ids) for call in calls]
        sums = [_finite_sums(call, route) for call, route in zip(calls, routes, strict=True)]
        for values in sums if average else ():
            values /= self._world_size
        rules = {table.state.name: table.state.settings.optimizer for table in tables}
        self._ranks.require_same({"optimizer": {n: r and r._to_data() for n, r in rules.items()}})
        self._ranks.require_same({"observe": [call.observe for call in calls]})
        given = [call.grads is not None for call in calls]
        arrivals, given_by_rank = self._send(tables, routes, sums, given, timed=True)
        owned = [
            arrival.call(table, grads=arrival.vectors(table), observe=calls[i].observe)
            for i, (table, arrival) in enumerate(zip(tables, arrivals, strict=True))
            if any(flags[i] for flags in given_by_rank)
        ]
        revisions = _revisions(tables)
        if owned:
            multi_table.update(owned, self._now, self._ranks)
        self._ranks.conclude(tables, _changed(tables, revisions))

    def averaged(self, call: TableCall) -> tuple[Ints, Floats] | None:
        """The mean of the ranks' gradients, by distinct id: the same bits on every rank."""
        table, world_size = call.table, self._world_size
        route = self._route(table, call.ids)
        sums = route.summed(call)[0]
        (arrival,), given = self._send([table], [route], [sums], call.grads is not None)
        owned = Route.of(arrival.ids, 1)
        means = owned.summed(arrival.call(table, grads=arrival.vectors(table) / world_size))[0]
        messages = self._ranks.current.exchange([[owned.ids, means]] * world_size, last=True)
        if not any(given):
            return None
        ids, values = (np.concatenate([message.arrays[i] for message in messages]) for i in (0, 1))
        return ids.view(np.int64), values.view(table.dtype).reshape(-1, sums.shape[1])

    def assign(self, table: TieredTable, ids: Ints, vectors: Floats) -> None:
        route = self._route(table, ids)
        values = route.last_of_each(vectors)
        self._change(
            table, route, values, lambda a: table.assign(a.ids, a.vectors(table), self._now)
        )

    def touch(self, table: TieredTable, ids: Ints) -> None:
        route = self._route(table, ids)
        self._change(table, route, NO_IDS, lambda a: table.touch(a.ids, self._now), times_only=True)

    def delete(self, table: TieredTable, ids: Ints) -> int:
        # A pending sweep may delete some of these rows first, and they count as its own.
        before, route = self._ranks.total_rows(table), self._route(table, ids)
        expired = table.residency.expired
        self._change(table, route, NO_IDS, lambda arrival: table.delete(arrival.ids))
        return before - self._ranks.total_rows(table) - (table.residency.expired - expired)

    def contains(self, table: TieredTable, ids: Ints, *, last: bool = True) -> Bools:
        route = self._route(table, ids)
        (arrival,), _ = self._send([table], [route], [NO_IDS])
        found = table.contains(arrival.ids)
        replies = self._reply(lambda rank: arrival.part(found, rank), last=last).view(np.bool_)
        answers: Bools = replies[route.places][route.batch.groups]
        return answers

    def rows(self, table: TieredTable, ids: Ints) -> Records:
        """The rows that these ids have, each once, in order of first appearance."""
        route = self._route(table, ids)
        (arrival,), _ = self._send([table], [route], [NO_IDS])
        replies = self._reply(lambda rank: table.rows(arrival.part(arrival.ids, rank).copy()))
        return route.batch.in_order(joined([replies.view(table.state.settings.layout.record)]))

    def learn(self, table: TieredTable, ids: Ints, words: pa.Array) -> None:
        """An owner may find that another word has an id, so the ranks decide before any writes."""
        call, (ids, words) = self._ranks.current, vocabulary.distinct(ids, words)
        call.same["tables"] = [table.state.name]
        if self._ranks.leads:
            call.now = self._session.now()
        ranks = owners(ids, self._world_size)
        parts = (np.flatnonzero(ranks == rank) for rank in range(self._world_size))
        arrived = _received(call.exchange([_to_send(ids[p], words.take(p)) for p in parts]))
        learning = vocabulary.begin_learning(table.residency, arrived.ids, arrived.words, self._now)
        revisions = _revisions([table])
        self._ranks.decide()
        vocabulary.finish_learning(table.residency, learning)
        self._ranks.last_round([table], _changed([table], revisions), times_only=True)

    def words(self, table: TieredTable, ids: Ints) -> WordBatch:
        (arrival,), _ = self._send([table], [Route.of(ids, self._world_size)], [NO_IDS])
        asked = (arrival.part(arrival.ids, rank).copy() for rank in range(self._world_size))
        found = (vocabulary.words_of(table.residency, part) for part in asked)
        replies = [_to_send(batch.ids, batch.words) for batch in found]
        return _received(self._ranks.current.exchange(replies, last=True))

    @property
    def _now(self) -> int:
        """Rank 0's time, after a first round that was `timed`."""
        return self._ranks.current.now

    def _own_fallback(self, table: TieredTable) -> Any:
        """The fallback row's vector, on the rank that has it."""
        fallback = table.state.settings.fallback_id
        if fallback is None or not self._ranks.shard.owns(ids := np.array([fallback])).all():
            return NO_IDS
        return table.lookup(ids, None).vectors

    def _redirected(self, calls: Sequence[TableCall]) -> list[TableCall]:
        """Gradients for a fallback row go to its owner, which takes two rounds to find out."""

        def redirected(call: TableCall) -> TableCall:
            settings = call.table.state.settings
            if settings.fallback_id is None:
                return call
            own = self.contains(call.table, call.ids, last=False) | (
                call.ids == settings.padding_id
            )
            return call._replace(ids=np.where(own, call.ids, settings.fallback_id))

        return [*map(redirected, calls)]

    def _route(self, table: TieredTable, ids: Ints) -> Route:
        """An update usually has the ids of the lookup before it."""
        route = self._last_routes.get(table)
        if route is None or not route.batch.is_of(ids):
            route = Route.of(ids, self._world_size)
            if len(ids) <= MAX_REMEMBERED_IDS:
                self._last_routes[table] = route
        return route

    def _send(
        self,
        tables: Sequence[TieredTable],
        routes: Sequence[Route],
        values: Sequence[Any],
        note: Any = None,
        *,
        timed: bool = False,
    ) -> tuple[list[_Arrival], list[Any]]:
        """The first round: each table's ids, an array that runs beside them or is empty, and hints.

        The time rides along too, since `Coordinator.now` would cost each step another round.
        """
        call = self._ranks.current
        call.same["tables"] = [table.state.name for table in tables]
        if timed and self._ranks.leads:
            call.now = self._session.now()
        arrays: list[list[Any]] = [[] for _ in range(self._world_size)]
        for route, beside in zip(routes, values, strict=True):
            for message, part in zip(arrays, route.parts(route.ids, beside), strict=True):
                message += part
        hinted = self.hints.attach(arrays)
        messages = call.exchange(arrays, (hinted, note))
        hints = [(message.note[0], message.arrays[2 * len(tables) :]) for message in messages]
        self.hints.deliver(self._session.engine(), hints)
        arrivals = []
        for i in range(len(tables)):
            ids = [message.arrays[2 * i].view(np.int64) for message in messages]
            bounds = np.cumsum([0, *map(len, ids)]).tolist()
            sent = [message.arrays[2 * i + 1] for message in messages]
            arrivals.append(_Arrival(np.concatenate(ids), sent, bounds))
        return arrivals, [message.note[1] for message in messages]

    def _change(
        self,
        table: TieredTable,
        route: Route,
        values: Any,
        work: Callable[[_Arrival], object],
        *,
        times_only: bool = False,
    ) -> None:
        """Make a change that an owner cannot refuse, and that so needs no round to decide."""
        (arrival,), _ = self._send([table], [route], [values], timed=True)
        revisions = _revisions([table])
        self._ranks.current.decided = True
        work(arrival)
        self._ranks.last_round([table], _changed([table], revisions), times_only=times_only)

    def _reply(self, answer: Callable[[int], Any], *, last: bool = True) -> Bytes:
        answers = [[answer(rank)] for rank in range(self._world_size)]
        messages = self._ranks.current.exchange(answers, last=last)
        return np.concatenate([message.arrays[0] for message in messages])


def _to_send(ids: Ints, words: pa.Array) -> list[Any]:
    data, offsets = buffers_of(words)
    return [ids, offsets - offsets[0], data[offsets[0] : offsets[-1]]]


def _received(messages: Sequence[Message]) -> WordBatch:
    """All ranks' words, given what `_to_send` made of them."""
    parts = []
    for ids, *buffers in (message.arrays for message in messages):
        held = [None, *map(pa.py_buffer, buffers)]
        words = pa.Array.from_buffers(pa.large_binary(), len(ids) // 8, held)
        parts.append(WordBatch.of(ids.view(np.int64), words))
    return WordBatch.joined(parts)


def _revisions(tables: Sequence[TieredTable]) -> list[int]:
    return [table.state.revision for table in tables]


def _changed(tables: Sequence[TieredTable], before: list[int]) -> list[bool]:
    return [now != then for now, then in zip(_revisions(tables), before, strict=True)]


def _finite_sums(call: TableCall, route: Route) -> Floats:
    """Only the sender can say where in its batch a gradient is not finite."""
    sums, finite = route.summed(call)
    with multi_table.naming(call.table.state.name):
        if call.bags is not None:  # the sums leave out an empty bag's gradient
            require_finite(call.grads, "grads", None)
        if not finite:
            require_finite(call.grads, "grads", call.ids)
            raise ValueError(
                f"the sum of the gradients for id {route.ids[np.isfinite(sums).all(1).argmin()]} "
                f"overflows {sums.dtype}; nothing was changed. Clip the gradients"
            )
    return sums
