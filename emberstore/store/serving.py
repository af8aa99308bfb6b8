"""`Store.refresh`: a newer commit is opened and warmed beside the one that is being served."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import numpy as np

from emberstore._base.record import Records, select
from emberstore.format.manifest import TableState
from emberstore.store.leases import Pin
from emberstore.store.session import Session
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import Residency, carried_over
from emberstore.tiers.table import TieredTable

# Short enough that a lookup never waits long for a table's lock or for the GIL.
_SLOTS_PER_TURN = 4096
_IDS_PER_READ = 256


def refresh(session: Session, *, warm: bool) -> bool:
    with refreshing(session) as present:
        following = present.successor()
        if following is not None:
            move(session, following, warm=warm)
        return following is not None


@contextlib.contextmanager
def refreshing(session: Session) -> Iterator[Engine]:
    """Keep out other refreshes and a close, but no lookup. Gives the newest engine."""
    require_reader(session, "refresh")
    with session.without_refreshes():
        session.check_open()
        yield session.leases.newest.engine


@contextlib.contextmanager
def pinned(session: Session) -> Iterator[None]:
    with session.leases.pinned() as pin:
        try:
            yield
        finally:
            if not session.forked:
                _unpin(session, pin)


def _unpin(session: Session, pin: Pin) -> None:
    """Send the tasks that inherited a pin to the newest commit, but none in mid-call."""
    lease = pin.lease  # so that its engine closes after the locks are released
    with session.leases.changing:
        if lease is session.leases.newest:
            pin.lease = None
            return
    with session.locks.whole():
        pin.lease = None


def require_reader(session: Session, call: str) -> None:
    session.check_process()
    session.check_open()
    if not session.read_only:
        raise ValueError(
            f"{call}() is for a store opened with read_only=True; a writer always sees its own "
            "present state"
        )


def move(
    session: Session, following: Engine, *, warm: bool, ready: Callable[[], object] = lambda: None
) -> None:
    """Serve another engine from now on. If this fails, or `ready` does, that engine is closed."""
    former, lease = session.leases.newest, session.leases.add(following)
    try:
        pairs = [
            (old, new)
            for name, new in following.tables.items()
            if (old := former.engine.tables.get(name)) and old.state.table_id == new.state.table_id
        ]
        # Elsewhere a rollback may lie between them, after which revisions repeat.
        is_child = following.origin.parent == former.engine.origin.number
        for old, new in pairs:
            _keep_capacity(old, new)
            if warm and not former.engine.health.fault:
                with session.locks.store:
                    lock = session.table_lock(old.state.name)
                unchanged = is_child and _version(old.state) == _version(new.state)
                _warm(old.tiers, new.tiers, lock, unchanged)
        ready()
        with session.locked():
            for old, new in pairs:
                _keep_capacity(old, new)  # it may have been set meanwhile
                new.tiers.traffic = old.tiers.traffic
            with session.leases.changing:
                session.leases.newest = lease
    finally:
        if session.leases.newest is not lease:
            lease.end()


def _keep_capacity(old: TieredTable, new: TieredTable) -> None:
    if new.state.settings.capacity != old.state.settings.capacity:
        new.configure(carried_over(new.state.settings, old.state.settings))


def _warm(old: Residency, new: Residency, lock: threading.RLock, unchanged: bool) -> None:
    """Cache in `new` the rows that `old` has cached, which goes on serving under `lock`."""
    # Rows keep their heat: what is hot for this reader counts, not what was for the trainer.
    new.state.heat_clock = old.state.heat_clock
    for rows in _copies(old, lock) if unchanged else _read_again(old, new, lock):
        unseen = select(rows, new.rows.find(rows["id"].copy())[0] < 0)
        new.rows.append(unseen[: new.rows.capacity - new.rows.size], dirty=False)


def _version(state: TableState) -> object:
    return state.family, state.revision, state.token()


def _copies(old: Residency, lock: threading.RLock) -> Iterator[Records]:
    """Rows move between turns, so a few may be missed or come twice."""
    for start in range(0, old.rows.size, _SLOTS_PER_TURN):
        with lock:
            rows = old.rows.take(np.arange(start, min(start + _SLOTS_PER_TURN, old.rows.size)))
        yield rows


def _read_again(old: Residency, new: Residency, lock: threading.RLock) -> Iterator[Records]:
    cached = [(rows["id"].copy(), rows["heat"].copy()) for rows in _copies(old, lock)]
    if not cached:
        return
    every_id, heat = map(np.concatenate, zip(*cached, strict=True))
    ids, positions = np.unique(every_id, return_index=True)
    for start in range(0, len(ids), _IDS_PER_READ):
        rows = new.cold.read_here(ids[start : start + _IDS_PER_READ]).rows
        rows["heat"] = heat[positions[ids.searchsorted(rows["id"])]]
        yield rows
