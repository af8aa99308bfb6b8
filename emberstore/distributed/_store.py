"""A sharded store as its users see it."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore._base.record import Floats, Ints
from emberstore.distributed import _batches, _opening, _saving
from emberstore.distributed._calls import Call, Peers
from emberstore.distributed._shards import Shards, all_settings, rename, shared_settings
from emberstore.distributed._table import ShardedTable
from emberstore.format import extra as extra_format
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Progress
from emberstore.store import restoring, serving, several
from emberstore.store.committing import SCRATCH_WARNING
from emberstore.store.config import read_config
from emberstore.store.declare import declare
from emberstore.store.store import Store
from emberstore.tiers import expiry
from emberstore.tiers.commits import shard_folder
from emberstore.tiers.engine import CommitRequest, Engine
from emberstore.tiers.resources import Resources
from emberstore.tiers.table import TieredTable
from emberstore.tiers.together import Request

_TABLE_SIGNATURE = inspect.signature(Store.table)


class ShardedStore(Store):
    """A `Store` whose ids are spread over the ranks of a torch.distributed `group`.

    Each rank keeps its shard in a folder of its own under `path`, and takes the other arguments
    of `Store` for that shard. Calls are collective: all ranks make them, in one order, and an
    error on one is raised on all. `store[name]`, `tables` and the properties are not.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, group: Any = None, **options: Any
    ) -> None:
        peers = Peers(group)
        with contextlib.ExitStack() as on_failure:
            with peers.call("ShardedStore") as self._opening:
                call, root = self._opening, None if path is None else checks.path("path", path)
                call.same["kind of store"] = "a path" if root else "scratch"
                super().__init__(root and shard_folder(root, call.shard.rank), **options)
                on_failure.callback(self._session.close)
                self._session.path = root or self._session.path
                self._shards = Shards(peers, self._session)
                self._shards.finish(call, self._session.engine().tables.values())
            on_failure.pop_all()

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """As `Store.from_config`. Each rank reads its own copy of the file."""
        with Peers(overrides.get("group")).call("from_config"):
            read_config(checks.path("file", file))
        return super().from_config(file, **overrides)

    @property
    def rank(self) -> int:
        """This process's rank in the store's group."""
        return self._shards.shard.rank

    @property
    def world_size(self) -> int:
        return self._shards.shard.world_size

    def table(self, *arguments: Any, **settings: Any) -> ShardedTable:
        """As `Store.table`. `capacity` is this rank's, and the only setting that may differ."""
        with self._calling("table") as (call, engine):
            given = _TABLE_SIGNATURE.bind(self, *arguments, **settings).arguments
            name, _ = checks.name("name", given.pop("name")), given.pop("self")
            reset = checks.flag("reset_optimizer", given.pop("reset_optimizer", False))

            def ready(settings: TableSettings) -> None:
                call.same |= {"name": name, "reset_optimizer": reset, **shared_settings(settings)}
                self._shards.decide(call, engine)

            is_new = name not in engine.tables
            declare(engine, name, given, reset_optimizer=reset, ready=ready)
            if is_new:
                rename(engine.tables[name], call)
            self._shards.finish(call, [engine.tables[name]])
            return cast(ShardedTable, self._handle(engine, name))

    def drop(self, name: str) -> None:
        with self._calling("drop", writing=True) as (call, engine):
            call.same["name"] = self._handle(engine, name).name
            self._shards.decide(call, engine)
            super().drop(name)

    def lookup(self, ids: Mapping[str, Any], *, train: bool | None = None) -> dict[str, Floats]:
        with self._shards.call("lookup") as call:
            train = not self.read_only if train is None else checks.flag("train", train)
            with several.using(self._session, "ids", ids, writing=train) as engine:
                asked = {
                    name: several.request_of(engine.tables[name], ids[name]) for name in sorted(ids)
                }
                requests = [request for request, _ in asked.values()]
                found = dict(
                    zip(
                        asked,
                        _batches.lookup(self._shards, call, requests, train=train),
                        strict=True,
                    )
                )
        return {name: found[name].reshape(*asked[name][1], found[name].shape[1]) for name in ids}

    def update(self, updates: Mapping[str, tuple[Any, Any]]) -> None:
        with (
            self._shards.call("update") as call,
            several.using(self._session, "updates", updates, writing=True) as engine,
        ):
            requests = [
                several.step(engine.tables[name], updates[name]) for name in sorted(updates)
            ]
            _batches.update(self._shards, call, requests)

    def commit(
        self, step: int | None = None, extra: Any = None, *, keep: str | None = None
    ) -> None:
        """One moment across all ranks. Give `extra` on rank 0 alone, or the same on all."""
        with self._calling("commit", writing=True) as (call, engine):
            step = None if step is None else checks.integer("step", step)
            keep = None if keep is None else checks.name("keep", keep)
            packed = None if extra is None else extra_format.pack(extra)
            if self._session.scratch:
                warnings.warn(SCRATCH_WARNING, stacklevel=2)
            self._shards.start_clock(call)
            call.same |= {"step": step, "keep": keep, "settings": all_settings(engine)}
            packed = _saving.shared_extra(call, packed)
            for table in engine.tables.values():
                expiry.demote_idle(table.tiers, call.now)
            request = CommitRequest(True, call.now, step, packed, keep)
            _saving.commit(self._shards, call, engine, request)

    def rollback(self, name: str | None = None) -> None:
        with self._calling("rollback", writing=True, healthy=False) as (call, engine):
            call.same = {"name": None if name is None else checks.name("name", name)}
            with storage_errors("roll back"):
                # A commit that was cut short may have been published on some ranks.
                kept = _opening.choose(call, engine.folder, name)
                number = engine.folder.head.explicit if name is None else kept
                if number is None:
                    raise ValueError("there is nothing to roll back to: commit() was never called")
                engine.folder.read_commit(number)
            self._shards.decide(call, engine)
            engine.rollback(number)
            self._shards.finish(call, engine.tables.values())

    def release(self, name: str) -> None:
        with self._calling("release", writing=True) as (call, engine):
            call.same["name"] = checks.name("name", name)
            call.agree()
            with storage_errors(f"release {name!r}"):
                head = engine.prepare_release(name, call.nonce)
                self._shards.decide(call, engine)
                engine.publish_release(head)

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        tables: Iterable[str] | None = None,
        track: bool = True,
        progress: Progress | None = None,
    ) -> None:
        """All ranks write one snapshot, in a folder that they share."""
        with self._calling("snapshot", writing=base is not None) as (call, engine):
            _saving.snapshot(
                self._shards,
                call,
                engine,
                checks.path("path", path),
                base_path=None if base is None else checks.path("base", base),
                tables=tables,
                track=checks.flag("track", track) and not self.read_only,
                progress=progress,
            )

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Each rank takes its own ids, whatever number of ranks wrote the snapshot."""
        with self._calling("restore", writing=True) as (call, engine):

            def summed(what: dict[str, Any], counts: restoring.Counts) -> restoring.Counts:
                call.same |= what
                by_table = zip(*call.agree(counts), strict=True)
                return [(sum(r for r, _ in ranks), sum(w for _, w in ranks)) for ranks in by_table]

            restoring.restore(
                engine,
                checks.path("path", path),
                tables=tables,
                progress=progress,
                shard=call.shard,
                summed=summed,
                decided=lambda: self._shards.decide(call, engine),
            )
            self._shards.finish(call, engine.tables.values())

    def refresh(self, *, warm: bool = True) -> bool:
        """All ranks move to one commit. Being collective, it takes its turn among the lookups."""
        with self._shards.call("refresh") as call, serving.refreshing(self._session) as present:
            warm = checks.flag("warm", warm)
            following = _opening.successor(call, present)
            if following is not None:
                tables = following.tables.values()
                serving.move(
                    self._session,
                    following,
                    warm=warm,
                    ready=lambda: self._shards.finish(call, tables),
                )
        return following is not None

    def close(self, commit: bool = True) -> None:
        """Collective only if it commits, so a rank can always leave with `commit=False`."""
        session, commit = self._session, checks.flag("commit", commit)
        if session.forked:
            return
        with self._shards.peers.lock:
            try:
                if commit and not (session.closed or session.read_only or session.scratch):
                    with self._calling("close") as (call, engine):
                        call.same["settings"], call.now = all_settings(engine), session.last_time
                        if any(call.agree(engine.has_unsaved_state)):
                            request = CommitRequest(False, call.now)
                            _saving.commit(self._shards, call, engine, request)
            finally:
                super().close(commit=commit and session.life.lost_changes)  # which then raises

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return (
            f"<emberstore.distributed.ShardedStore {self.path} "
            f"(rank {self.rank} of {self.world_size}{state})>"
        )

    @contextlib.contextmanager
    def _calling(
        self, name: str, *, writing: bool = False, healthy: bool = True
    ) -> Iterator[tuple[Call, Engine]]:
        with (
            self._shards.call(name) as call,
            self._session.whole(writing=writing, healthy=healthy) as engine,
        ):
            yield call, engine

    def _update_with_mean(self, updates: Mapping[str, tuple[Any, Any] | None]) -> None:
        """For layers, as are the next two: see nn/_sharded.py."""
        with (
            self._shards.call("step") as call,
            several.using(self._session, "updates", updates, writing=True) as engine,
        ):
            requests = [_step(engine.tables[name], updates[name]) for name in sorted(updates)]
            _batches.update(self._shards, call, requests, average=True)

    def _mean_gradient(
        self, name: str, update: tuple[Any, Any] | None
    ) -> tuple[Ints, Floats] | None:
        with (
            self._shards.call("grad") as call,
            several.using(self._session, "name", {name: update}, writing=True) as engine,
        ):
            return _batches.averaged(self._shards, call, _step(engine.tables[name], update))

    def _sharing_errors(self) -> contextlib.AbstractContextManager[object]:
        return self._shards.call("step")

    def _open_engine(self, folder: Path, resources: Resources, **how: Any) -> Engine:
        return _opening.open_engine(self._opening, folder, resources, **how)

    def _new_table(self, name: str, table_id: str) -> ShardedTable:
        return ShardedTable(self, name, table_id)


def gather_notes(store: ShardedStore, call_name: str, note: Any) -> list[Any]:
    """Each rank's note. It is collective, and takes its turn among the store's own calls."""
    with store._shards.call(call_name) as call:
        return call.agree(note, last=True)


def _step(table: TieredTable, update: tuple[Any, Any] | None) -> Request:
    return several.step(table, update) if update else Request(table, _batches.NO_IDS, None)
