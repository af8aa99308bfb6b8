"""A sharded store as its users see it. Most calls are `Store`'s, with another coordinator."""

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self, cast

from emberstore._base import checks
from emberstore._base.record import Floats, Ints
from emberstore.distributed._coordinator import RankCoordinator
from emberstore.distributed._router import NO_IDS, Router
from emberstore.distributed._table import ShardedTable
from emberstore.distributed._wire import Wire
from emberstore.format.manifest import TableState
from emberstore.store import multi_table
from emberstore.store.config import read_config
from emberstore.store.declare import declare, declaring
from emberstore.store.multi_table import TableCall
from emberstore.store.overlap import Overlap, Updates
from emberstore.store.store import Store
from emberstore.tiers.store_folder import shard_folder
from emberstore.tiers.table import TieredTable

_TABLE_SIGNATURE = inspect.signature(Store.table)


class ShardedStore(Store):
    """A `Store` whose ids are spread over the ranks of a torch.distributed `group`.

    By default that is the default group or, if that is NCCL's, a Gloo group that the store makes.
    Each rank keeps its shard in a folder of its own under `path`, and takes the other `options`
    of `Store` for that shard. Calls are collective: all ranks make them, in one order, and an
    error on one is raised on all. `store[name]`, `tables` and the properties are not, nor are
    `metrics` and `warm_up`, which cover this rank's shard.

    A commit is one moment across all ranks; give its `extra` on rank 0 alone, or the same on all.
    All ranks write one snapshot, in a folder that they share. In a restore each takes its own ids,
    whatever number of ranks wrote the snapshot. A refresh moves all ranks to one commit, and
    lookups wait for it.
    """

    _coordinator: RankCoordinator

    def __init__(
        self, path: str | os.PathLike[str] | None = None, group: Any = None, **options: Any
    ) -> None:
        ranks = self._coordinator = RankCoordinator(Wire(group))
        with contextlib.ExitStack() as on_failure:
            with ranks.rounds("ShardedStore"):
                root = None if path is None else checks.path("path", path)
                ranks.require_same({"kind of store": "a path" if root else "scratch"})
                super().__init__(root and shard_folder(root, self.rank), **options)
                on_failure.callback(self._session.close)
                self._session.path = root or self._session.path
                self._router = Router(ranks, self._session)
                ranks.conclude(self._session.engine().tables.values())
            on_failure.pop_all()

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """As `Store.from_config`. Each rank reads its own copy of the file."""
        with RankCoordinator(Wire(overrides.get("group"))).rounds("from_config"):
            read_config(checks.path("file", file))
        return super().from_config(file, **overrides)

    @property
    def rank(self) -> int:
        """This process's rank in the store's group."""
        return self._coordinator.shard.rank

    @property
    def world_size(self) -> int:
        return self._coordinator.shard.world_size

    def table(self, *arguments: Any, **settings: Any) -> ShardedTable:
        """As `Store.table`, with its `arguments` and `settings`. `capacity` is this rank's own."""
        with self._collective("table"):
            given = _TABLE_SIGNATURE.bind(self, *arguments, **settings).arguments
            name, _ = given.pop("name"), given.pop("self")
            with declaring(self._session, self._coordinator, name, given) as engine:
                declare(self._session, self._coordinator, name, given)
                return cast(ShardedTable, self._hand_out(engine, name))

    def lookup(
        self, ids: Mapping[str, Any], *, train: bool | None = None, return_found: bool = False
    ) -> dict[str, Any]:
        with self._collective("lookup"):
            return_found = checks.flag("return_found", return_found)
            training = not self.read_only if train is None else checks.flag("train", train)
            with multi_table.using(self._session, "ids", ids, writing=training) as engine:
                names = sorted(ids)
                for name in names if train else ():
                    engine.tables[name].require_trainable()
                calls = [multi_table.checked_lookup(engine.tables[n], ids[n]) for n in names]
                reads = self._router.lookup(calls, train=training)
        results = {
            n: c.result(r, return_found) for n, c, r in zip(names, calls, reads, strict=True)
        }
        return {name: results[name] for name in ids}

    def update(self, updates: Mapping[str, tuple[Any, Any]], *, observe: bool = True) -> None:
        with self._updating("update", updates) as pairs:
            self._router.update([multi_table.checked_update(*pair, observe) for pair in pairs])

    def close(self, commit: bool = True) -> None:
        """It is collective only if it commits, so a rank can always leave with `commit=False`."""
        # The group's lock comes before the store's, and in a forked child nobody may wait for it.
        with contextlib.nullcontext() if self._session.forked else self._coordinator.wire.lock:
            super().close(commit)

    def _title(self) -> str:
        state = ", closed" if self.closed else ""
        return (
            f"emberstore.distributed.ShardedStore {self.path} "
            f"(rank {self.rank} of {self.world_size}{state})"
        )

    def _update_with_mean(
        self, updates: Mapping[str, tuple[Any, Any] | None], observe: bool
    ) -> None:
        """This and the next three are for layers: see nn/_sharded.py."""
        with self._updating("step", updates) as pairs:
            calls = [_optional_update(*pair)._replace(observe=observe) for pair in pairs]
            self._router.update(calls, average=True)

    def _update_overlapped(
        self, names: Collection[str], fetch: Callable[[], Updates], observe: bool
    ) -> None:
        # Rounds from two threads on one group could each meet the other's on another rank.
        overlap = Overlap(fetch, parallel=self._coordinator.wire.has_own_group)

        def check(table: TieredTable, update: Any) -> TableCall:
            return _optional_update(table, update)._replace(observe=observe)

        def update() -> None:
            with self._updating("step", dict.fromkeys(names)) as pairs:
                self._router.read_clock()
                with overlap.released([table for table, _ in pairs], check) as calls:
                    self._router.update(calls, average=True, timed=True)

        self._session.check_caller()
        overlap.start(update)

    def _mean_gradient(
        self, name: str, update: tuple[Any, Any] | None
    ) -> tuple[Ints, Floats] | None:
        with self._updating("grad", {name: update}) as (pair,):
            return self._router.averaged(_optional_update(*pair))

    def _sharing_errors(self) -> contextlib.AbstractContextManager[object]:
        return self._collective("step")

    @contextlib.contextmanager
    def _updating(
        self, call: str, updates: Mapping[str, Any]
    ) -> Iterator[list[tuple[TieredTable, Any]]]:
        """Gives each table with its update, in an order that is the same on every rank."""
        with (
            self._collective(call),
            multi_table.using(self._session, "updates", updates, writing=True) as engine,
        ):
            yield [(engine.tables[name], updates[name]) for name in sorted(updates)]

    def _new_table(self, state: TableState) -> ShardedTable:
        return ShardedTable(self, state, self._router)


def gather_notes(store: ShardedStore, call_name: str, note: Any) -> list[Any]:
    """Each rank's note. It is collective, and comes in order among the store's own calls."""
    with store._collective(call_name):
        return store._coordinator.current.agree(note, last=True)


def _optional_update(table: TieredTable, update: tuple[Any, Any] | None) -> TableCall:
    return (
        multi_table.checked_update(table, update, True)
        if update
        else TableCall(table, NO_IDS, (0,))
    )
