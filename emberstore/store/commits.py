"""`Store.commit`, `release`, `rollback` and `close`, given checked arguments.

A new head is prepared on every shard before any publishes it, so that a death between the two
phases leaves a state that all shards can reach.
"""

import logging

from emberstore._base import interrupts
from emberstore._base.files import storage_errors
from emberstore.errors import ClosedError
from emberstore.store import upkeep
from emberstore.store.coordinator import Coordinator, all_shared_settings
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers import expiry
from emberstore.tiers.engine import CommitRequest, Engine


def commit(engine: Engine, coordinator: Coordinator, request: CommitRequest) -> None:
    coordinator.require_same(
        {"step": request.step, "keep": request.keep, "settings": all_shared_settings(engine)}
    )
    request = request._replace(extra=coordinator.shared_extra(request.extra))
    for table in engine.tables.values() if request.explicit else ():
        expiry.demote_idle(table.residency, request.time)
    with interrupts.deferred, storage_errors("commit"):
        prepared = engine.prepare(request, coordinator.new_id())
        coordinator.decide()
        engine.publish(*prepared)


def release(engine: Engine, coordinator: Coordinator, name: str) -> None:
    coordinator.require_same({"name": name})
    with storage_errors(f"release {name!r}"):
        head = engine.prepare_release(name, coordinator.new_id())
        coordinator.decide()
        engine.publish(head)


def rollback(session: Session, coordinator: Coordinator, name: str | None) -> None:
    engine = session.engine(healthy=False)
    coordinator.require_same({"name": name})
    with storage_errors("roll back"):
        # This reads the head anew, since a commit that was cut short may have been published.
        chosen = coordinator.choose_commit(engine.folder, name)
        number = engine.folder.head.explicit if name is None else chosen
        if number is None:
            raise ValueError("there is nothing to roll back to: commit() was never called")
        target = engine.folder.read_commit(number)
        coordinator.decide()
        with interrupts.deferred:
            sweeps = session.tasks.running(upkeep.is_sweep)
            session.tasks.cancel(lambda _: True)
            if sweeps:  # this shows only if the engine stays as it is
                engine.health.fail("a rollback cancelled an evict, and then failed itself")
            engine.rollback(target)
    coordinator.conclude(engine.tables.values())


def close(session: Session, coordinator: Coordinator, *, committing: bool) -> None:
    def awaited(task: Task) -> bool:
        return committing or task.blocking

    unheard, tasks = None, session.tasks
    with interrupts.deferred, session.without_refreshes(), tasks.after(awaited, session.locked):
        try:
            saving = committing and not (session.read_only or session.scratch)
            if saving and session.lost_changes:
                session.stop_daemon_at_exit()
                raise ClosedError(
                    f"Python's exit has closed the store at {session.path} already, and the "
                    "changes since its last commit are lost. Register an exit handler that calls "
                    "close() only after opening the store"
                )
            if saving and not session.closed:
                with coordinator.call("close", session):
                    engine = session.engine()
                    unheard = upkeep.settle(session, coordinator)
                    if any(coordinator.gather(engine.has_unsaved_state)):
                        time = coordinator.gather(session.last_time)[0]
                        commit(engine, coordinator, CommitRequest(False, time))
            if unheard is None:
                unheard = [t for t in tasks.all if t.error and not t.future.collected]
            failure = tasks.report(unheard)
        finally:
            session.close()
    if failure and committing:
        raise failure
    if failure:  # an exception may be leaving a `with` block, and must not be replaced
        logging.getLogger("emberstore").error("%s", failure)
