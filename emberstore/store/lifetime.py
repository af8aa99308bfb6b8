"""How an opening of a store ends: by `close`, by being dropped, with its process, or at a fork."""

import contextlib
import os
import threading
import weakref

from emberstore._base.folders import Scratch
from emberstore._base.threads import off_own_threads
from emberstore.store.leases import Leases
from emberstore.store.locks import Locks
from emberstore.tiers import forks

_PATIENCE_SECS = 5.0  # of an exit, with a call that a daemon thread is making

_ALL: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()


class Lifetime:
    """It ends with its `owner` at the latest, and never commits: only `close` knows to."""

    def __init__(
        self, owner: object, leases: Leases, locks: Locks, scratch: Scratch | None
    ) -> None:
        self.closed = self.forked = False
        self.lost_changes = False  # by ending without a `close`
        self._leases, self._locks, self._scratch = leases, locks, scratch
        self._abandoned = False
        self._process = os.getpid()
        _ALL.add(self)
        self._finalizer = weakref.finalize(owner, off_own_threads, self._abandon)  # at exit too

    def stop_daemon_at_exit(self) -> None:
        """In place of an error. A traceback that is printed during an exit can abort it."""
        if self._abandoned and threading.current_thread().daemon:
            raise SystemExit

    def end(self) -> None:
        """Call with every lock held."""
        self.closed = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._finalizer.detach)
            stack.callback(self._remove_scratch)
            # Even after Ctrl-C, the store can be opened again.
            stack.callback(self._leases.newest.engine.folder.close)
            self._leases.close()

    def disown(self) -> None:
        """In a forked child. Freeing a RocksDB handle here would write to the parent's files."""
        self.forked = self.closed = True
        self._finalizer.detach()
        for lease in self._leases.live():
            lease.disown()

    def _abandon(self) -> None:
        if os.getpid() != self._process:  # forked before this could be disowned
            return
        self._abandoned = self.closed = True
        with self._locks.every_one_within(_PATIENCE_SECS) as idle:
            self.lost_changes = not idle or self._leases.newest.engine.has_unsaved_state
            if idle:
                self.end()
            else:  # closing under a call could damage what it commits, which a kill cannot
                forks.skip_destructors_at_exit()
                self._remove_scratch()

    def _remove_scratch(self) -> None:
        if self._scratch:
            self._scratch.remove()


def _disown_all() -> None:
    for lifetime in list(_ALL):
        lifetime.disown()


os.register_at_fork(after_in_child=_disown_all)
