"""`Store.commit`, `rollback` and `close`, given checked arguments."""

import warnings

from emberstore._base import interrupts
from emberstore._base.files import storage_errors
from emberstore.errors import ClosedError
from emberstore.store.session import Session
from emberstore.tiers import expiry
from emberstore.tiers.engine import CommitRequest

SCRATCH_WARNING = "this is a scratch store, so nothing is kept after close; give Store a path"


def commit(session: Session, step: int | None, extra: bytes | None, keep: str | None) -> None:
    with session.whole(writing=True) as engine:
        if session.scratch:
            warnings.warn(SCRATCH_WARNING, stacklevel=3)
        now = session.now()
        for table in engine.tables.values():
            expiry.demote_idle(table.tiers, now)
        engine.commit(CommitRequest(True, now, step, extra, keep))


def rollback(session: Session, name: str | None) -> None:
    with session.whole(writing=True, healthy=False) as engine:
        with storage_errors("roll back"):
            engine.folder.read_head()  # a commit that was cut short may have been published
        number = engine.folder.head.explicit if name is None else engine.folder.number_of(name)
        if number is None:
            raise ValueError("there is nothing to roll back to: commit() was never called")
        engine.rollback(number)


def close(session: Session, *, commit: bool) -> None:
    if session.forked:
        return
    with interrupts.deferred, session.without_refreshes(), session.locked():
        try:
            saving = commit and not (session.read_only or session.scratch)
            if saving and session.life.lost_changes:
                session.life.stop_daemon_at_exit()
                raise ClosedError(
                    f"Python's exit has closed the store at {session.path} already, and the "
                    "changes since its last commit are lost. Register an exit handler that calls "
                    "close() only after opening the store"
                )
            if saving and not session.closed:
                engine = session.engine()
                if engine.has_unsaved_state:
                    engine.commit(CommitRequest(False, session.last_time))
        finally:
            session.close()
