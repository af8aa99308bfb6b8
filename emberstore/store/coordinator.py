"""How a call on one shard of a store agrees with the same call on the others.

Each call on a whole store or a whole table is written once, against this interface:

    with coordinator.call(name, session):
        ...                         check, and work out all that can be refused
        coordinator.decide()        every shard has come this far
        ...                         make the change
        coordinator.conclude(...)   the shards learn of each other's counts

The class below is that of a store with no other shard, so it has nothing to do.
`emberstore.distributed` has the one that talks to other ranks.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base.files import new_id
from emberstore._base.record import Bytes
from emberstore.format.settings import TableSettings
from emberstore.format.shards import WHOLE
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers.engine import Engine
from emberstore.tiers.runtime import Resources
from emberstore.tiers.store_folder import StoreFolder
from emberstore.tiers.table import TieredTable


class Coordinator:
    shard = WHOLE

    def call(
        self, name: str, session: Session, *, same_commit: bool = True
    ) -> contextlib.AbstractContextManager[object]:
        """The block of one call. An error in it is raised on every shard."""
        return contextlib.nullcontext()

    def aside(
        self, session: Session, task: Task
    ) -> contextlib.AbstractContextManager["Coordinator"]:
        """The block of the present call's background work, with a coordinator of its own."""
        return contextlib.nullcontext(self)

    def is_with_all_shards(self) -> bool:
        """Whether this thread is in a call that every shard makes."""
        return True

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Refuse the call, at the latest in `decide`, unless all shards give these values."""

    def gather(self, note: Any) -> list[Any]:
        """Each shard's note, by rank. A note is any value that msgpack takes."""
        return [note]

    def exchange(self, arrays: Sequence[Sequence[Any]]) -> list[list[Bytes]]:
        """Send each shard its own arrays. Returns the bytes of those that each sent here."""
        return [[np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays[0]]]

    def decide(self) -> None:
        """Raise if any shard has refused the call. This comes just before the first change."""

    def conclude(self, tables: Iterable[TieredTable], changed: Sequence[bool] = ()) -> None:
        """End a call that may have changed these tables; `changed` says if it did on this shard."""

    def total_rows(self, table: TieredTable) -> int:
        return table.state.rows

    def note_expired(self, table: TieredTable, elsewhere: int) -> None:
        """Count the rows that a sweep has deleted on the other shards."""

    def shared_extra(self, packed: bytes | None) -> bytes | None:
        """The `extra` that all shards commit, given this one's."""
        return packed

    def open_engine(self, path: Path, resources: Resources, **how: Any) -> Engine:
        return Engine.open(path, resources, **how)

    def choose_commit(self, folder: StoreFolder, wanted: int | str | None) -> int:
        """As `StoreFolder.choose`, with the same answer on every shard."""
        return folder.choose(wanted)

    @property
    def leads(self) -> bool:
        """Whether this shard does what only one of them must."""
        return self.shard.rank == 0

    def now(self, session: Session) -> int:
        """The time on the leading shard's clock."""
        now: int = self.gather(session.now() if self.leads else None)[0]
        return now

    def new_id(self) -> str:
        """A random id that is the same on every shard."""
        return str(self.gather(new_id())[0])


def shared_settings(settings: TableSettings) -> dict[str, Any]:
    """The settings that must be equal on all shards: all but the capacity."""
    return settings.to_data() | {"capacity": None}


def all_shared_settings(engine: Engine) -> dict[str, Any]:
    return {name: shared_settings(table.state.settings) for name, table in engine.tables.items()}
