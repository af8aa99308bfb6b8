"""`Store.table`'s work: create a table, or bring an existing one to the settings asked for."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base.files import new_id
from emberstore._base.record import Chunk
from emberstore.cache.arena import slot_bytes
from emberstore.errors import ReadOnlyError
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Meter, TableStream
from emberstore.tiers import bulk
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import capacity_rows
from emberstore.tiers.rules import TableRules
from emberstore.tiers.table import TieredTable


def declare(
    engine: Engine,
    name: str,
    given: dict[str, Any],
    *,
    reset_optimizer: bool,
    ready: Callable[[TableSettings], object] = lambda settings: None,
) -> None:
    """`given` has the arguments that the user did not leave out. `ready` precedes any change."""
    table = engine.tables.get(name)
    if table is None:
        if engine.folder.read_only:
            raise ReadOnlyError(
                f"there is no table {name!r}, and a read-only store cannot make one"
            )
        if "dim" not in given:
            raise TypeError(f"dim is needed to create table {name!r}")
        settings = TableSettings(**given)
        settings = dataclasses.replace(settings, state=settings.optimizer_state)
        _check_capacity(settings)
        with engine.staging() as staged:
            staged.add(TableState(name, settings))
            ready(settings)
            staged.install()
        return

    stored = table.state.settings
    settings = _merged(name, stored, given, reset_optimizer=reset_optimizer)
    if "capacity" in given or settings.state != stored.state:
        _check_capacity(settings)
    changed = dataclasses.replace(settings, capacity=stored.capacity).to_data() != stored.to_data()
    if engine.folder.read_only and (changed or reset_optimizer):
        raise ReadOnlyError(f"a read-only store can change only the capacity of table {name!r}")
    if settings.padding_id is not None and settings.padding_id != stored.padding_id:
        _check_padding_is_unused(table, settings.padding_id)
    if settings.state != stored.state or (reset_optimizer and stored.state):
        with engine.staging() as staged:
            staged.add(*_with_fresh_state(table, settings))
            ready(settings)
            staged.install()
        return
    ready(settings)
    if settings != stored:
        if settings.optimizer == stored.optimizer:  # whoever holds it can still set its lr
            object.__setattr__(settings, "optimizer", stored.optimizer)
        table.configure(settings)


def _merged(
    name: str, stored: TableSettings, given: dict[str, Any], *, reset_optimizer: bool
) -> TableSettings:
    settings = dataclasses.replace(stored, **given)
    for fixed in ("dim", "dtype"):
        if getattr(settings, fixed) != getattr(stored, fixed):
            raise ValueError(
                f"table {name!r} has {fixed} {getattr(stored, fixed)}, not "
                f"{getattr(settings, fixed)}; use another name, or drop the table first"
            )
    needed = settings.optimizer_state
    if reset_optimizer or not stored.state:
        return dataclasses.replace(settings, state=needed)
    if settings.optimizer and needed != stored.state:
        raise ValueError(
            f"table {name!r} holds the optimizer state {dict(stored.state)}, but "
            f"{type(settings.optimizer).__name__} needs {dict(needed)}; pass reset_optimizer=True "
            "to discard the old state"
        )
    return settings


def _with_fresh_state(
    table: TieredTable, settings: TableSettings
) -> tuple[TableState, TableStream]:
    # Every row changes, so the next delta holds the whole table.
    state = dataclasses.replace(table.state, settings=settings, family=new_id(), snapshot_change=-1)
    rules, stream = TableRules(state.name, settings), bulk.read(table.tiers, Meter(None, []))

    def restate(chunk: Chunk) -> Chunk:
        rows = rules.blank_rows(chunk.rows)
        rows["vector"] = chunk.rows["vector"]
        return Chunk(rows, chunk.counters)

    return state, stream._replace(chunks=map(restate, stream.chunks))


def _check_padding_is_unused(table: TieredTable, padding_id: int) -> None:
    if table.tiers.peek(np.array([padding_id])).size:
        raise ValueError(
            f"padding_id {padding_id} has a row or a count in table {table.state.name!r}; "
            "delete that id first"
        )


def _check_capacity(settings: TableSettings) -> None:
    wanted = (capacity_rows(settings) or 0) * slot_bytes(settings.layout.record.itemsize)
    available = _machine_bytes()
    if wanted > available:
        warnings.warn(
            f"capacity {settings.capacity!r} would take {wanted / 2**30:.1f} GiB when full, but "
            f"this machine has {available / 2**30:.1f} GiB of memory",
            stacklevel=4,
        )


def _machine_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or one without a limit
        return physical
