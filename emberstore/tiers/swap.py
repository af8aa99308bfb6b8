"""Tables that are built beside the live ones, and then take their place all at once."""

import contextlib
from collections.abc import Iterable

from emberstore._base import interrupts
from emberstore.format.manifest import TableState
from emberstore.format.streams import TableStream
from emberstore.tiers import bulk
from emberstore.tiers.disk import Disk
from emberstore.tiers.table import TieredTable


class Staged:
    """Closing it discards whatever was not installed."""

    def __init__(self, disk: Disk, live: dict[str, TieredTable]) -> None:
        self._disk, self._live = disk, live
        self._tables: dict[str, TieredTable] = {}
        self._unused_families: set[str] = set()

    def add(self, state: TableState, stream: TableStream | None = None) -> TieredTable:
        self._unused_families.add(state.family)
        self._disk.database.create_family(state.family)
        table = self._tables[state.name] = TieredTable(state, self._disk)
        if stream:
            bulk.load(table.tiers, stream)
        return table

    def install(self, dropping: Iterable[str] = ()) -> None:
        with self._disk.health.changing:
            replaced = [self._live[n] for n in (*self._tables, *dropping) if n in self._live]
            self._unused_families = {table.state.family for table in replaced}
            self._live.update(self._tables)
            for name in self._live.keys() & set(dropping):
                del self._live[name]

    def close(self) -> None:
        # If this fails, the next open drops any family that no table names.
        with interrupts.deferred, contextlib.suppress(Exception):
            for family in self._unused_families:
                self._disk.drop_family(family)
