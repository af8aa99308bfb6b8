"""The thread that merges files, what it merges next, and when writers have to wait for it.

Its reasons, by urgency: a partition has too many runs; the stale records of all tables together
take too much room, and then it takes the partition that frees most for each byte written; a small
table has outgrown its partitions; a user asks for it. A merge goes in steps of a few milliseconds,
and a small one may cut into a large one.
"""

import contextlib
import errno
import itertools
import shutil
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from emberstore._base import interrupts
from emberstore.errors import StorageError
from emberstore.format.streams import Progress
from emberstore.tiers.disk.families import Families, Family, scan_files
from emberstore.tiers.disk.keys import Space
from emberstore.tiers.disk.live_files import MAX_FILE_BYTES, Files, LiveFile, bytes_of, file_errors
from emberstore.tiers.disk.partitions import Partition
from emberstore.tiers.disk.sst.scan import MergingScan
from emberstore.tiers.runtime import Runtime

# These are shares of the live records' bytes. Partitions are merged in turn, so when one is, it has
# about twice the average share of stale records.
_MERGE_AT = 0.48  # of stale records and the next merge's output together
_LEAST_GAIN = 0.4  # for each byte written
_HOLD_AT = 0.5  # from here on, merges must free twice what writers add
_ROOM = 0.25  # with less than this free, the disk is nearly full, and then
_WHEN_FULL = 0.1  # this takes the place of the first three
_SLACK_BYTES = 1 << 16  # stale bytes that are never worth a merge
_HOLD_AT_CROWDING = 2
_ENTRIES_PER_STEP = 1 << 14


def is_out_of_room(error: BaseException | None) -> bool:
    cause = error and error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)


@dataclass(eq=False)
class _Compaction:
    """A user's wish to have all merged that a table had at one moment."""

    family: Family
    before_run: int
    ended: bool = False
    had_room: bool = True

    def partitions_left(self) -> list[Partition]:
        return [part for part in self.family.partitioning.partitions if self._wants(part)]

    def _wants(self, partition: Partition) -> bool:
        return partition.files[-1].run < self.before_run and any(
            partition.runs > 1
            or file.deletions
            or file.space is None
            or (self.family.timed and file.space == Space.RECORD and not file.sst.has_times)
            for file in partition.files
        )


@dataclass(eq=False)
class _Merge:
    family: Family
    files: Files  # always the newest runs of a partition, so that its output can be a new run
    output_bytes: int  # as far as is known
    bottom: bool  # whether no older run lies under them, so that deletions can go
    compaction: _Compaction | None = None
    read_bytes: int = 0

    @classmethod
    def whole(cls, family: Family, part: Partition, asked: _Compaction | None = None) -> "_Merge":
        return cls(family, part.files, part.kept_bytes, bottom=True, compaction=asked)

    @property
    def freed_so_far(self) -> float:
        return self.read_bytes * (1 - self.output_bytes / bytes_of(self.files))

    def count_bytes(self, size_bytes: int) -> None:
        self.read_bytes += size_bytes


class Merger:
    def __init__(self, families: Families, runtime: Runtime) -> None:
        self._families, self._runtime = families, runtime
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._merges: list[
            tuple[_Merge, Generator[None, None, None]]
        ] = []  # the last is being worked on
        self._compactions: list[_Compaction] = []
        self._woken = self._busy = self._stopped = False
        self._owed_bytes = 0  # what merges have yet to free before writers go on
        self._has_merged = False
        self._refused_room = False  # a merge has met a full disk, and nothing was freed since
        self._room_at_commit: int | None = None
        self._thread = threading.Thread(target=self._run, name="emberstore-merger", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Look for something to merge. Until the first call, a store merges nothing."""
        with self._lock:
            self._woken = self._busy = True
        self._families.unused.put(None)

    def admit(self, family: Family, size_bytes: int) -> None:
        """Hold a writer back for as long as its next run would leave merging too far behind."""

        def must_wait() -> bool:
            for part in (*family.partitioning.partitions, *family.mergeable_notes()):
                # A large merge may take minutes, so there only the runs on top of it count.
                counted = part if part.size_bytes < MAX_FILE_BYTES else self._unclaimed(part)
                if counted.crowding >= _HOLD_AT_CROWDING:
                    return True
            freeing = sum(merge.freed_so_far for merge, _ in self._merges)
            return self._owed_bytes > freeing and self._is_behind()

        behind = self._is_behind()
        with self._lock:
            self._owed_bytes = self._owed_bytes + 2 * size_bytes if behind else 0
        if must_wait():
            self.wake()
            self._wait_while(must_wait)

    def before_commit(self) -> None:
        """A job that is too short for merges would otherwise leave each to the next."""

        def is_behind() -> bool:
            crowding = (p.crowding for f in self._families.all() for p in f.partitioning.partitions)
            return max(crowding, default=0) > _HOLD_AT_CROWDING or self._is_behind()

        self._wait_while(lambda: not self._has_merged and is_behind())
        self._refused_room, self._room_at_commit = False, None

    def catch_up(self) -> None:
        """Wait until nothing is due, and the files that nobody uses are gone."""
        self.wake()
        self._wait_while(lambda: True)

    def compact(self, family: Family, progress: Progress) -> None:
        wish = _Compaction(family, next(self._families.runs))

        def bytes_left() -> int:
            with file_errors("compact"):
                left = sum(partition.size_bytes for partition in wish.partitions_left())
            return left - sum(m.read_bytes for m, _ in self._merges if m.compaction is wish)

        done, total = 0, bytes_left()
        try:
            self._refused_room = False  # the user may have made some
            self._compactions.append(wish)
            self.wake()
            while not wish.ended:
                done = min(max(done, total - bytes_left()), total)
                progress(done, total)
                self._wait_while(lambda: not wish.ended, steps=1)
        finally:
            wish.ended = True
        if not wish.had_room:
            raise StorageError(
                f"cannot compact: the disk of {self._families.folder} has no room for the next "
                "merge. What is merged so far is freed by the next commit; then try again"
            )
        progress(total, total)

    def stop(self) -> None:
        """End the thread, and abandon the merges that it has not finished."""
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        self._families.unused.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _wait_while(self, condition: Callable[[], bool], steps: float = float("inf")) -> None:
        """Wait for so many steps at most, and only while there is something to merge."""
        with interrupts.deferred, self._lock:
            while steps and self._busy and not self._stopped and condition():
                self._runtime.give_way()
                self._changed.wait()
                steps -= 1
        self._runtime.check_running()
        self._runtime.health.check()

    # These decide what to merge.

    def _is_behind(self) -> bool:
        stale, live = self._stale_and_live()
        share = _WHEN_FULL if self._is_nearly_full(self._room(), live) else _HOLD_AT
        return stale > share * live + _SLACK_BYTES

    def _stale_and_live(self) -> tuple[int, int]:
        tables = [family.partitioning for family in self._families.all()]
        return sum(table.stale_bytes for table in tables), sum(table.live_bytes for table in tables)

    def _room(self) -> int:
        with file_errors("measure the free room"):
            return shutil.disk_usage(self._families.folder).free

    def _is_nearly_full(self, room: int, live_bytes: int) -> bool:
        return room < _ROOM * live_bytes + 2 * self._runtime.resources.write_bytes

    def _fits(self, merge: _Merge, room: int) -> bool:
        """A merge must leave room for the writer."""
        return merge.output_bytes <= max(room // 2, room - self._runtime.resources.write_bytes)

    def _unclaimed(self, part: Partition) -> Partition:
        """The runs that are newer than any that is being merged."""
        claimed = [{*merge.files} & {*part.files} for merge, _ in self._merges]
        floor = max((file.run for files in claimed for file in files), default=0)
        return Partition.of(tuple(f for f in part.files if f.run > floor)) if floor else part

    def _for_fewer_runs(self) -> Iterator[_Merge]:
        crowded = [
            (family, free)
            for family in self._families.all()
            for part in (*family.partitioning.partitions, *family.mergeable_notes())
            if part.crowding > 1 and (free := self._unclaimed(part)).crowding > 1
        ]
        for family, part in sorted(crowded, key=lambda each: -each[1].crowding):
            if not self._merges:
                files = part.files if part.gain >= _LEAST_GAIN else part.newest_runs()
                whole = _Merge.whole(family, part)
                yield (
                    whole if files == part.files else _Merge(family, files, bytes_of(files), False)
                )
            elif (plain := part.above_mixed_files()).runs > 1:
                files, running = plain.newest_runs(), self._merges[-1][0]
                if 4 * bytes_of(files) < bytes_of(running.files) - running.read_bytes:
                    yield _Merge(family, files, bytes_of(files), bottom=False)

    def _for_space(self, room: int) -> Iterator[_Merge]:
        stale, live = self._stale_and_live()
        full = self._is_nearly_full(room, live)
        limit, least_gain = (_WHEN_FULL, _WHEN_FULL) if full else (_MERGE_AT, _LEAST_GAIN)
        # A commit may clear the attribute at any moment.
        room_at_commit = self._room_at_commit = max(room, self._room_at_commit or 0)
        worthwhile = [
            (family, part)
            for family in self._families.all()
            for part in family.partitioning.partitions
            if part.gain >= least_gain
        ]
        for family, part in sorted(worthwhile, key=lambda each: -each[1].gain):
            if min(stale, stale + part.kept_bytes - limit * live) <= _SLACK_BYTES:
                return
            # Until the next commit, to merge the files that the last one holds only takes room.
            taken = part.kept_bytes - bytes_of(file for file in part.files if not file.committed)
            if not full or taken <= max(0, room - room_at_commit // 2):
                yield _Merge.whole(family, part)

    def _for_splitting(self, room: int) -> Iterator[_Merge]:
        if not self._is_nearly_full(room, self._stale_and_live()[1]):
            for family in self._families.all():
                yield from (_Merge.whole(family, p) for p in family.partitioning.cheap_to_split)

    def _choose(self) -> _Merge | None:
        # Even a merge that seems to write nothing may have been refused, and must not repeat.
        room = -1 if self._refused_room else self._room()
        for merge in self._for_fewer_runs():
            if self._fits(merge, room):
                return merge
        if self._merges:
            return None
        for merge in itertools.chain(self._for_space(room), self._for_splitting(room)):
            if self._fits(merge, room):
                return merge
        for wish in self._compactions.copy():
            parts = [] if wish.ended else sorted(wish.partitions_left(), key=lambda p: -p.gain)
            for part in parts:
                if self._fits(merge := _Merge.whole(wish.family, part, wish), room):
                    return merge
            wish.had_room, wish.ended = not parts, True
            self._compactions.remove(wish)
        return None

    # These run on the thread.

    def _run(self) -> None:
        try:
            while not self._stopped:
                with file_errors("merge files"):
                    self._remove_unused()
                    self._step()
        except BaseException as error:
            if not self._runtime.closed:
                self._runtime.health.fail(f"a background merge failed: {error}", error)
        finally:
            self._runtime.merging = False
            while self._merges:
                self._merges.pop()[1].close()
            self.stop()

    def _remove_unused(self) -> None:
        """This is also where the thread sleeps."""
        unused = self._families.unused
        while not self._stopped and not (self._busy and unused.empty()):
            if path := unused.get():
                self._runtime.merging = False
                with contextlib.suppress(OSError):  # what resists goes with the working folder
                    path.unlink()
                self._refused_room = False

    def _step(self) -> None:
        with self._lock:
            woken, self._woken = self._woken, False
        if woken:
            # No run or version may come between choosing the files and numbering their successor.
            self._stale_and_live()  # this reads files, and so comes before the lock
            with self._families.lock:
                merge, run = self._choose(), next(self._families.runs)
            if merge:
                self._merges = [*self._merges, (merge, self._steps(merge, run))]
        self._runtime.merging = bool(self._merges)
        if self._merges:
            self._runtime.pace(merging=True)
            self._advance(*self._merges[-1])
        with self._lock:
            self._busy = self._woken or bool(self._merges)
            self._changed.notify_all()

    def _advance(self, merge: _Merge, steps: Generator[None, None, None]) -> None:
        try:
            if not (merge.family.dropped or (merge.compaction and merge.compaction.ended)):
                with file_errors("merge files"):
                    for _ in steps:
                        return
        except StorageError as error:
            if not is_out_of_room(error):
                raise
            self._refused_room = True
        steps.close()
        self._merges, self._woken = self._merges[:-1], True

    def _sync(self, file: LiveFile) -> None:
        """This only waits for the disk, so it takes no thread from the callers."""
        self._runtime.merging = False
        file.sync()
        self._runtime.merging = True

    def _steps(self, merge: _Merge, run: int) -> Generator[None, None, None]:
        families, memory_bytes = self._families, self._runtime.resources.merge_bytes
        notes = merge.files[0].space if merge.files[0].is_notes else None
        with families.writer(merge.family, sync=self._sync) as writer:
            for space in (Space(notes),) if notes else (Space.RECORD, Space.WORD):
                scan = MergingScan(space, _ENTRIES_PER_STEP, memory_bytes, not merge.bottom)
                for entries in scan_files(
                    merge.files, scan._replace(count_bytes=merge.count_bytes)
                ):
                    writer.add(entries)
                    yield
            made = writer.finish()
        families.replace(merge.family, merge.files, made, run)
        with self._lock:
            self._owed_bytes -= bytes_of(merge.files) - bytes_of(made)
            self._has_merged |= merge.bottom and not notes
