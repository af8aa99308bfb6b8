"""`Store.table`'s work: create a table, or bring an existing one to the settings asked for."""

import contextlib
import dataclasses
import warnings
from typing import Any

import numpy as np

from emberstore._base import checks, machine
from emberstore._base.record import Chunk
from emberstore.cache.arena import slot_bytes
from emberstore.errors import ReadOnlyError
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.optim import Optimizer
from emberstore.store import upkeep
from emberstore.store.coordinator import Coordinator, shared_settings
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers import bulk
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import NO_SLOTS, capacity_rows
from emberstore.tiers.table import TieredTable


def declaring(
    session: Session, coordinator: Coordinator, name: str, given: dict[str, Any]
) -> contextlib.AbstractContextManager[Engine]:
    """The engine for `declare`. A table's rows are not rewritten while a task works on them."""

    def awaited(task: Task) -> bool:
        if not (isinstance(name, str) and name in task.tables):
            return False
        table, optimizer = session.engine().tables.get(name), given.get("optimizer")
        if table and isinstance(optimizer, Optimizer) and not table.state.settings.state:
            gains_state = bool(optimizer._state_lengths(table.state.settings.dim))
        else:
            gains_state = False
        return gains_state or checks.flag("reset_optimizer", given.get("reset_optimizer", False))

    return upkeep.settled(session, coordinator, awaited, writing=False)


def declare(session: Session, coordinator: Coordinator, name: str, given: dict[str, Any]) -> None:
    """`given` has the other arguments of `Store.table` that the user did not leave out."""
    engine = session.engine()
    table = engine.tables.get(name := checks.name("name", name))
    reset = checks.flag("reset_optimizer", given.pop("reset_optimizer", False))
    if table is None:
        settings = _new_settings(name, given, read_only=engine.folder.read_only)
    else:
        settings = _changed_settings(table, given, reset=reset, read_only=engine.folder.read_only)
    budget = engine.resources.budget
    if budget:
        _check_share(engine, name, settings, is_given="capacity" in given)
    elif table is None or "capacity" in given or settings.layout != table.state.settings.layout:
        _check_capacity(settings)
    coordinator.require_same({"name": name, "reset_optimizer": reset, **shared_settings(settings)})
    with engine.staging() as staging:
        if table is None:
            target = staging.add(TableState(name, settings))
        elif settings.state != table.state.settings.state or (reset and settings.state):
            _load_with_fresh_state(target := staging.add(table.state.emptied(settings)), table)
        else:
            target = table
        fallback_row = np.empty(0, settings.layout.record)
        if settings.fallback_id not in (None, table and table.state.settings.fallback_id):
            now = coordinator.now(session)
            if coordinator.shard.owns(np.array([settings.fallback_id])).all():
                fallback_row = target.missing_fallback(settings, now)
        coordinator.decide()
        with engine.health.changing:
            if target is not table:
                staging.install()
            elif settings != (stored := target.state.settings):
                if settings.optimizer == stored.optimizer:  # whoever holds it can still set its lr
                    object.__setattr__(settings, "optimizer", stored.optimizer)
                target.configure(settings)
            target.add_fallback(fallback_row)
    if budget and "capacity" in given:
        _set_aside(engine, engine.tables[name])
    coordinator.conclude([engine.tables[name]], [table is None or len(fallback_row) > 0])


def _new_settings(name: str, given: dict[str, Any], *, read_only: bool) -> TableSettings:
    if read_only:
        raise ReadOnlyError(f"there is no table {name!r}, and a read-only store cannot make one")
    if "dim" not in given:
        raise TypeError(f"dim is needed to create table {name!r}")
    settings = TableSettings(**given)
    return dataclasses.replace(settings, state=settings.optimizer_state)


def _changed_settings(
    table: TieredTable, given: dict[str, Any], *, reset: bool, read_only: bool
) -> TableSettings:
    name, stored = table.state.name, table.state.settings
    settings = _merged(name, stored, given, reset_optimizer=reset)
    if read_only and (reset or shared_settings(settings) != shared_settings(stored)):
        raise ReadOnlyError(f"a read-only store can change only the capacity of table {name!r}")
    padding = settings.padding_id
    if padding not in (None, stored.padding_id) and table.residency.peek(np.array([padding])).size:
        raise ValueError(
            f"padding_id {padding} has a row or a count in table {name!r}; delete that id first"
        )
    return settings


def _merged(
    name: str, stored: TableSettings, given: dict[str, Any], *, reset_optimizer: bool
) -> TableSettings:
    shape = {key: given.get(key, getattr(stored, key)) for key in ("dim", "dtype")}
    for fixed, value in vars(TableSettings(**shape)).items():
        if fixed in shape and value != getattr(stored, fixed):
            converting = ", or restore a snapshot with dtype=" if fixed == "dtype" else ""
            raise ValueError(
                f"table {name!r} has {fixed} {getattr(stored, fixed)}, not {value}; use another "
                f"name, or drop the table first{converting}"
            )
    settings = dataclasses.replace(stored, **given)
    if settings.layout != stored.layout and not reset_optimizer:
        raise ValueError(
            f"table {name!r} has state_dtype {stored.layout.state_dtype}, not "
            f"{settings.layout.state_dtype}; pass reset_optimizer=True to discard the state, or "
            "restore a snapshot with state_dtype= to convert it"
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


def _load_with_fresh_state(empty: TieredTable, source: TieredTable) -> None:
    def with_fresh_state(chunk: Chunk) -> Chunk:
        rows = empty.rules.blank_rows(chunk.rows)
        rows["vector"] = chunk.rows["vector"]
        return Chunk(rows, chunk.counters)

    stream = bulk.read(source.residency)
    empty.residency.load(map(with_fresh_state, stream.chunks), stream.words, stream.learned)


class CapacityWatch:
    """Warns once if caches that each fit the machine do not fit it together.

    Only the tables that a program asks for count, since it may be about to lower the others'.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._seen: dict[str, TableSettings] = {}  # so that `store[name]` in a loop stays cheap
        self._warned = False

    def note(self, engine: Engine, name: str) -> None:
        settings = engine.tables[name].state.settings
        if self._warned or engine.resources.budget or self._seen.get(name) is settings:
            return
        self._seen[name], size = settings, _full_bytes(settings)
        self._sizes = {n: s for n, s in self._sizes.items() if n in engine.tables} | {name: size}
        sizes, available = self._sizes.values(), machine.memory_bytes()
        if sum(sizes) > available >= max(sizes):
            self._warned = True
            warnings.warn(
                f"the capacities of {len(sizes)} tables would take {sum(sizes) / 2**30:.1f} GiB "
                f"when full, but this machine has {available / 2**30:.1f} GiB of memory for this "
                'process. Give them one budget, as in Store(path, memory="8GiB"), or lower '
                'capacities; a table has "1GiB" by default',
                stacklevel=4,
            )


def _full_bytes(settings: TableSettings) -> int:
    """The size of a full cache; 0 if it has no bound."""
    return (capacity_rows(settings) or 0) * slot_bytes(settings.layout.record.itemsize)


def _check_capacity(settings: TableSettings) -> None:
    wanted, available = _full_bytes(settings), machine.memory_bytes()
    if wanted > available:
        warnings.warn(
            f"capacity {settings.capacity!r} would take {wanted / 2**30:.1f} GiB when full, but "
            f"this machine has {available / 2**30:.1f} GiB of memory for this process",
            stacklevel=4,
        )


def _check_share(engine: Engine, name: str, settings: TableSettings, *, is_given: bool) -> None:
    """Refuse a capacity that the memory budget cannot set aside."""
    budget, wanted = engine.resources.budget, _full_bytes(settings)
    assert budget is not None
    fixed = {n: t for n, t in engine.tables.items() if t.state.table_id in budget.fixed_tables}
    table = fixed.pop(name, None)
    if is_given and settings.capacity is None:
        raise ValueError(
            f"table {name!r} cannot have capacity=None in a store with a memory budget; leave "
            "capacity out, and the table shares the budget"
        )
    others = sum(_full_bytes(other.state.settings) for other in fixed.values())
    grows = wanted > _full_bytes(table.state.settings) if table else is_given
    if grows and wanted + others > budget.pool_bytes:
        taken = f" and the capacities of {', '.join(fixed)} take {others:,}" if fixed else ""
        raise ValueError(
            f"capacity {settings.capacity!r} of table {name!r} takes {wanted:,} bytes, but of "
            f"memory={engine.resources.memory_bytes:,} disk_buffer takes "
            f"{engine.resources.disk_buffer_bytes:,}{taken}, which leaves "
            f"{max(0, budget.pool_bytes - others):,}. Lower it, leave it out, or raise memory"
        )


def _set_aside(engine: Engine, table: TieredTable) -> None:
    """Take a table's capacity from the budget, at once, since every table's lock is held."""
    assert engine.resources.budget is not None
    engine.resources.budget.fixed_tables.add(table.state.table_id)
    table.configure(table.state.settings)
    for other in engine.tables.values():
        while other.residency.owes:
            other.residency.trim(NO_SLOTS)
