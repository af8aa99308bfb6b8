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
from emberstore._base.record import HEADER, Bools, Bytes, Floats, Ints, Records, joined
from emberstore.cache import parallel
from emberstore.cache.batch import Batch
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
from emberstore.tiers.table import MAX_REMEMBERED_IDS, Grouped, TieredTable

NO_IDS = np.empty(0, np.int64)
_MAX_HINTS = 1024
_MAX_HINTED_IDS = 1 << 22

_Kind = tuple[str, bool]  # of a hint: its table, and whether its ids come soon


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

    def lookup(self, table: TieredTable, *, counted: bool) -> TableCall:
        """Vectors travel as they are stored, so a narrow table's are not widened here."""
        if counted:
            batch: Batch = Counted.of_counts(self.ids, self.joined_values(np.int32))
        else:
            batch = Batch.of(self.ids)
        settings, room = table.state.settings, None
        if settings.dtype != table.dtype.name:
            room = np.empty((len(batch.distinct), settings.layout.stored_vector.itemsize), np.uint8)
        return self.call(table, grouped=Grouped(batch, room))

    def part(self, answers: Any, rank: int) -> Any:
        return answers[self.bounds[rank] : self.bounds[rank + 1]]


class _Hints:
    """Announced ids ride to their owners with the next lookup or update, and cost no round."""

    def __init__(self, session: Session, world_size: int) -> None:
        self._waiting: deque[tuple[_Kind, Ints]] = deque(maxlen=_MAX_HINTS)
        self._session = session
        self._world_size = world_size

    def add(self, table: str, ids: Ints, soon: bool) -> None:
        """This needs no lock. What does not fit is dropped, since it is only a hint."""
        room = _MAX_HINTED_IDS - sum(len(waiting) for _, waiting in self._waiting.copy())
        if room > 0:
            self._waiting.append(((table, soon), ids if len(ids) <= room else ids[:room].copy()))

    def attach(self, arrays: list[list[Any]]) -> list[_Kind]:
        """Add ids and counts to each rank's arrays. Returns the kind of each such pair."""
        kinds = []
        for _ in range(len(self._waiting)):
            kind, ids = self._waiting.popleft()
            route = Route.of(ids, self._world_size)
            for message, part in zip(arrays, route.parts(route.ids, route.counts), strict=True):
                message += part
            kinds.append(kind)
        return kinds

    def deliver(self, engine: Engine, received: Sequence[tuple[list[_Kind], list[Bytes]]]) -> None:
        """The ranks' n-th announcements for a table are one batch, as their lookups will be."""
        batches: dict[tuple[int, str, bool], list[Ints]] = {}
        for kinds, arrays in received:
            seen = Counter[_Kind]()
            for (name, soon), ids, counts in zip(kinds, arrays[::2], arrays[1::2], strict=True):
                seen[name, soon] += 1
                sightings = ids.view(np.int64).repeat(counts.view(np.int32))
                batches.setdefault((seen[name, soon], name, soon), []).append(sightings)
        for (_, name, soon), parts in sorted(batches.items()):
            if table := engine.tables.get(name):
                # This rank may not have used the table yet. No other call can be changing it.
                self._session.locks.of_table(name)
                work_ahead = self._session.planner_task(name)
                table.residency.announce(np.concatenate(parts), work_ahead, soon)


class Router:
    def __init__(self, ranks: RankCoordinator, session: Session) -> None:
        self._ranks, self._session, self._world_size = ranks, session, ranks.shard.world_size
        self.hints = _Hints(session, self._world_size)
        self._last_routes = weakref.WeakKeyDictionary[TieredTable, Route]()

    def lookup(self, calls: Sequence[TableCall], *, train: bool) -> list[Answer]:
        tables = [call.table for call in calls]
        results = [*map(_room_for_result, calls)]
        routes = [self._route_of_lookup(call) for call in calls]
        self._ranks.require_same({"train": train})
        counts = [route.counts if train else NO_IDS for route in routes]
        if train:
            self.read_clock()
        arrivals, _ = self._send(tables, routes, counts)
        if not calls:
            return []
        revisions = _revisions(tables)
        owned = [a.lookup(table, counted=train) for table, a in zip(tables, arrivals, strict=True)]
        reads = multi_table.lookup(owned, self._now if train else None, self._ranks)
        replies: list[list[Any]] = [[] for _ in range(self._world_size)]
        for table, arrival, read in zip(tables, arrivals, reads, strict=True):
            found, fallback = read.found, self._own_fallback(table)
            is_narrow = read.vectors.itemsize == 1
            stored = read.vectors.take(read.batch.groups, 0) if is_narrow else read.vectors
            for rank, reply in enumerate(replies):
                reply += arrival.part(stored, rank), arrival.part(found, rank), fallback
        messages = self._ranks.last_round(tables, _changed(tables, revisions), replies)
        return [
            route.spread(call, [message.arrays[3 * i : 3 * i + 3] for message in messages], vectors)
            for i, (call, route, vectors) in enumerate(zip(calls, routes, results, strict=True))
        ]

    def update(
        self, calls: Sequence[TableCall], *, average: bool = False, timed: bool = False
    ) -> None:
        """A call without `grads` has nothing to add; if no rank has, its table takes no step.

        `average` is for a step of layers. Its ranks may differ in `observe`, and then none does.
        `timed` says that `read_clock` has been called.
        """
        if not timed:
            self.read_clock()
        tables, calls = [call.table for call in calls], self._redirected(calls)
        routes = [self._route(call.table, call.ids) for call in calls]
        sums = [_finite_sums(call, route) for call, route in zip(calls, routes, strict=True)]
        for values in sums if average else ():
            values /= self._world_size
        rules = {c.table.state.name: c.optimizer or c.table.state.settings.optimizer for c in calls}
        self._ranks.require_same({"optimizer": {n: r and r._to_data() for n, r in rules.items()}})
        given, observe = [c.grads is not None for c in calls], all(c.observe for c in calls)
        if not average:
            self._ranks.require_same({"observe": observe})
        arrivals, notes = self._send(tables, routes, sums, (given, observe))
        given_by_rank, observe_by_rank = zip(*notes, strict=True)
        owned = [
            arrival.call(
                table,
                grads=arrival.vectors(table),
                observe=all(observe_by_rank),
                optimizer=calls[i].optimizer,
            )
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
        self.read_clock()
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
        """Rank 0's time, once a call's first round has followed `read_clock`."""
        return self._ranks.current.now

    def read_clock(self) -> None:
        """The time rides with the first round, since `Coordinator.now` would cost another."""
        if self._ranks.leads:
            self._ranks.current.now = self._session.now()

    def _own_fallback(self, table: TieredTable) -> Any:
        """The fallback row's vector as it is stored, on the rank that has it."""
        fallback = table.state.settings.fallback_id
        if fallback is None or not self._ranks.shard.owns(ids := np.array([fallback])).all():
            return NO_IDS
        row = table.rows(ids).view(np.uint8)  # a lookup would count, and disturb the lookahead
        return row[HEADER.itemsize :][: table.state.settings.layout.stored_vector.itemsize]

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

    def _route_of_lookup(self, call: TableCall) -> Route:
        if call.grouped is None:
            return self._route(call.table, call.ids)
        route = Route.of_batch(call.grouped.batch, self._world_size)
        if len(route.ids) <= MAX_REMEMBERED_IDS:  # The update will have the distinct ids.
            once = route._replace(batch=route.batch.once_each(), counts=np.ones_like(route.counts))
            self._last_routes[call.table] = once
        return route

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
    ) -> tuple[list[_Arrival], list[Any]]:
        """A round with each table's ids, an array that runs beside them or is empty, and hints."""
        call = self._ranks.current
        call.same["tables"] = [table.state.name for table in tables]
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
        self.read_clock()
        (arrival,), _ = self._send([table], [route], [values])
        revisions = _revisions([table])
        self._ranks.current.decided = True
        work(arrival)
        self._ranks.last_round([table], _changed([table], revisions), times_only=times_only)

    def _reply(self, answer: Callable[[int], Any], *, last: bool = True) -> Bytes:
        answers = [[answer(rank)] for rank in range(self._world_size)]
        messages = self._ranks.current.exchange(answers, last=last)
        return np.concatenate([message.arrays[0] for message in messages])


def _room_for_result(call: TableCall) -> Any:
    table = call.table
    if call.grouped:
        return call.grouped.room
    return parallel.room_for_vectors(call.ids, call.bags, table.state.settings.dim, table.dtype)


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
