"""`Store.refresh`: a newer commit is opened and warmed beside the one that is being served."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from emberstore._base.files import storage_errors
from emberstore._base.record import Records
from emberstore.format.manifest import TableState
from emberstore.store.coordinator import Coordinator
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine, quotas_of
from emberstore.tiers.residency import NO_SLOTS, Residency, carried_over
from emberstore.tiers.store_folder import StoreFolder
from emberstore.tiers.table import TieredTable

# These are small enough that a lookup never waits long for a table's lock or for the GIL.
_SLOTS_PER_COPY = 4096
_IDS_PER_READ = 256


def refresh(session: Session, coordinator: Coordinator, *, warm: bool) -> bool:
    """This keeps out other refreshes and a close, but no lookup."""
    require_reader(session, "refresh")
    with session.without_refreshes():
        session.check_open()
        successor = _open_successor(session.newest.engine, coordinator)
        if successor is not None:
            _switch(session, coordinator, successor, warm=warm)
        return successor is not None


def require_reader(session: Session, call: str) -> None:
    session.check_process()
    session.check_open()
    if not session.read_only:
        raise ValueError(
            f"{call}() is for a store opened with read_only=True; a writer always sees its own "
            "present state"
        )


def _open_successor(present: Engine, coordinator: Coordinator) -> Engine | None:
    """Another engine, if the commit that the reader asked for is now a different one."""
    with storage_errors(f"open {present.folder.path}"):
        folder = StoreFolder(present.folder.path, create=False, read_only=True)
        try:
            number = coordinator.choose_commit(folder, present.folder.wanted)
            if (folder.head.store_id, number) != (present.origin.store_id, present.origin.number):
                return Engine(folder, present.resources, number)
        except BaseException:
            folder.close()
            raise
        present.folder.head = folder.head  # its kept commits may be others
        folder.close()
        return None


def _switch(session: Session, coordinator: Coordinator, successor: Engine, *, warm: bool) -> None:
    """Serve another engine from now on. If this fails, that engine is closed."""
    former, lease = session.newest, session.lease(successor)
    try:
        pairs = [
            (old, new)
            for name, new in successor.tables.items()
            if (old := former.engine.tables.get(name)) and old.state.table_id == new.state.table_id
        ]
        for old, new in pairs:
            _keep_capacity(old, new)
        warmed = pairs if warm and not former.engine.health.fault else []
        # Unless one grew from the other, a rollback may lie between them and revisions may repeat.
        is_child = successor.origin.parent == former.engine.origin.number
        quotas = zip(*(quotas_of(pair[i] for pair in warmed) for i in (0, 1)), strict=True)
        budget = successor.resources.budget
        with budget.doubling(quotas) if budget else contextlib.nullcontext():
            for old, new in warmed:
                with session.locks.store:
                    lock = session.locks.of_table(old.state.name)
                _make_room(old.residency, lock)
                unchanged = is_child and _version(old.state) == _version(new.state)
                _warm(old.residency, new.residency, lock, unchanged)
            coordinator.conclude(successor.tables.values())
            with session.locked():
                for old, new in pairs:
                    _keep_capacity(old, new)  # it may have been set meanwhile
                    new.residency.traffic = old.residency.traffic
                with session.locks.newest:
                    session.newest = lease
                if budget:
                    budget.retire(quotas_of(former.engine.tables.values()))
                    successor.join_budget()
    finally:
        if session.newest is not lease:
            lease.end()


def _keep_capacity(old: TieredTable, new: TieredTable) -> None:
    if new.residency.quotas or new.state.settings.capacity != old.state.settings.capacity:
        new.configure(carried_over(new.state.settings, old.state.settings))


def _make_room(old: Residency, lock: threading.RLock) -> None:
    """Under a budget, the coldest rows give way to the copies of the others."""
    while old.owes:
        with lock:
            old.trim(NO_SLOTS)


def _warm(old: Residency, new: Residency, lock: threading.RLock, unchanged: bool) -> None:
    """Cache in `new` the rows that `old` has cached, which goes on serving under `lock`."""
    # Rows keep their heat: what is hot for this reader counts, not what was for the trainer.
    for rows in _copies(old, lock) if unchanged else _read_again(old, new, lock):
        new.preload(rows, old.state.heat_clock)


def _version(state: TableState) -> object:
    return state.family, state.revision, state.token()


def _copies(old: Residency, lock: threading.RLock) -> Iterator[Records]:
    """Rows move between two copies, so a few may be missed or come twice."""
    for start in range(0, old.rows.size, _SLOTS_PER_COPY):
        with lock:
            rows = old.rows.take(np.arange(start, min(start + _SLOTS_PER_COPY, old.rows.size)))
        yield rows


def _read_again(old: Residency, new: Residency, lock: threading.RLock) -> Iterator[Records]:
    cached = [(rows["id"].copy(), rows["heat"].copy()) for rows in _copies(old, lock)]
    if not cached:
        return
    every_id, heat = map(np.concatenate, zip(*cached, strict=True))
    ids, positions = np.unique(every_id, return_index=True)
    for start in range(0, len(ids), _IDS_PER_READ):
        rows = new.disk.read_here(ids[start : start + _IDS_PER_READ]).rows
        rows["heat"] = heat[positions[ids.searchsorted(rows["id"])]]
        yield rows
