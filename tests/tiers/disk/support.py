import os
import time


class Merges:
    """Lets a test say when RocksDB merges a family's files, and wait for those that it owes."""

    def __init__(self, database, name=None):
        self._database, self._name = database, name or database.families[0]

    @property
    def _family(self):  # not kept, since it would hold the database open
        return self._database._families[self._name]

    @property
    def due(self):
        """Whether enough runs wait for RocksDB to look for a merge."""
        return bool(self._family.property_int_value("rocksdb.compaction-pending"))

    def files(self):
        return self._database.files(self._name)

    def runs(self):
        return len({file.run for file in self.files()})

    def hold(self):
        self._family.set_options({"disable_auto_compactions": "true"})

    def release(self):
        self._family.set_options({"disable_auto_compactions": "false"})

    def merge_all(self):
        """Rewrite the family as one run. The old files are gone on return."""
        self._family.compact_range(None, None)
        _wait_until(lambda: not self._database.running_jobs())

    def catch_up(self):
        """Let held merges run to their end, and hold them again. It needs runs of like sizes.

        RocksDB may find nothing to merge among unlike ones, and they would then stay due.
        """
        self.release()
        _wait_until(lambda: not (self.due or self._database.running_jobs()))
        self.hold()

    def wait_for_runs(self, most):
        """Whatever their sizes, RocksDB merges until it has no more runs than it was set to."""
        _wait_until(lambda: self.runs() <= most)


def _wait_until(condition):
    """RocksDB has no call that waits for its merges. The deadline only ends a hang."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "RocksDB does not do the merges that it owes"
        os.sched_yield()
