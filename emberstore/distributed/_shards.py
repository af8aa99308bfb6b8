"""This rank's session among the others': its locks within a call, and what all ranks keep equal.

Between calls all ranks have the same tables, settings (but for capacity), update counts and state
tokens, and each knows how many rows the others hold. So reading any of these needs no round.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from emberstore._base.record import Ints
from emberstore.distributed._calls import Call, Message, Peers
from emberstore.distributed._hints import Hints
from emberstore.distributed._routing import Route
from emberstore.errors import ClosedError
from emberstore.format.settings import TableSettings
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import TieredTable

_MAX_REMEMBERED_IDS = 1 << 20


class Shards:
    def __init__(self, peers: Peers, session: Session) -> None:
        self.peers, self.session = peers, session
        self.shard = peers.wire.shard
        self.hints = Hints(session, self.shard.world_size)
        self._rows_elsewhere = weakref.WeakKeyDictionary[TieredTable, int]()
        self._last_routes = weakref.WeakKeyDictionary[TieredTable, Route]()

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[Call]:
        """All that can be refused belongs inside, so that the other ranks hear of it."""
        self.session.check_process()
        if self.session.closed:
            raise ClosedError(f"the store at {self.session.path} is closed")
        with self.peers.call(name) as call:
            origin = self.session.engine(healthy=False).origin
            call.same["store and commit"] = origin.store_id[:8], origin.number
            yield call

    def start_clock(self, call: Call) -> None:
        """Before a call's first round, which gives all ranks this time as `call.now`."""
        if self.shard.rank == 0:
            call.now = self.session.now()

    def decide(self, call: Call, engine: Engine, note: Any = None) -> list[Any]:
        """The round before the first change."""
        notes = call.agree(note)
        self.decided(call, engine)
        return notes

    def decided(self, call: Call, engine: Engine) -> None:
        """From here an error may leave the shards unequal, so it must stop their next commit."""
        call.when_cut_short = lambda error: engine.health.fail(
            f"a call over all ranks was cut short halfway by {error!r}"
        )

    def finish(
        self,
        call: Call,
        tables: Iterable[TieredTable],
        *,
        revisions: Sequence[int] = (),
        times_only: bool = False,
        arrays: Sequence[Sequence[Any]] | None = None,
        note: Any = None,
    ) -> list[Message]:
        """The last round. A table that has left its entry in `revisions` on any rank has on all."""
        tables = list(tables)
        changed = [t.state.revision != before for t, before in zip(tables, revisions, strict=False)]
        rows = {table.state.name: table.state.rows for table in tables}
        messages = call.exchange(arrays, (rows, changed, note), last=True)
        rows_by_rank, changed_by_rank, notes = zip(*(m.note for m in messages), strict=True)
        for table in tables:
            total = sum(counts[table.state.name] for counts in rows_by_rank)
            self._rows_elsewhere[table] = total - table.state.rows
        for i, changed_here in enumerate(changed):
            if any(flags[i] for flags in changed_by_rank):
                state = tables[i].state
                if not changed_here:
                    state.note_touch()
                if not times_only:
                    rename(tables[i], call)
        call.when_cut_short = None
        return [Message(note, m.arrays) for note, m in zip(notes, messages, strict=True)]

    def rows(self, table: TieredTable) -> int:
        return table.state.rows + self._rows_elsewhere.get(table, 0)

    def route(self, table: TieredTable, ids: Ints) -> Route:
        """An update usually has the ids of the lookup before it."""
        route = self._last_routes.get(table)
        if route is None or not route.batch.is_of(ids):
            route = Route.of(ids, self.shard.world_size)
            if len(ids) <= _MAX_REMEMBERED_IDS:
                self._last_routes[table] = route
        return route


def rename(table: TieredTable, call: Call) -> None:
    """Give a table's present state a token, the same one on every rank."""
    state = table.state
    state.last_token = hashlib.sha256(f"{call.nonce}/{state.name}".encode()).hexdigest()[:32]
    state.token_revision = state.revision


def shared_settings(settings: TableSettings) -> dict[str, Any]:
    return settings.to_data() | {"capacity": None}


def all_settings(engine: Engine) -> dict[str, Any]:
    return {name: shared_settings(table.state.settings) for name, table in engine.tables.items()}
