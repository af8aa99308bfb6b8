"""A table as it was at one moment, to be read without its lock while training goes on.

The disk tier keeps its part in a view. The cached records that the view lacks are *owed*: each
stays in its slot until it is read, unless it is about to change or leave first. Then it is copied
to a file. So a moment costs a byte for each cached record, and later only what changes is copied.
"""

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from emberstore._base.intrinsics import address, pread
from emberstore._base.jit import kernel
from emberstore._base.record import Chunk, Ints, Records, changed_since, select
from emberstore.cache.arena import Arena
from emberstore.cache.index import Words
from emberstore.errors import StorageError
from emberstore.format.streams import Meter, TableStream, chunk_records, counted, overlay
from emberstore.format.words import counted_words
from emberstore.tiers.residency import Residency

_SLOTS_PER_HOLD = 1 << 15


class Preserved:
    """The copies of owed records, for all of a snapshot's tables, in a file without a name."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file: IO[bytes] | None = None
        self._size = 0

    def append(self, records: Words) -> int:
        """Returns where they start."""
        with self._lock:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            start, self._size = self._size, self._size + records.nbytes
        data, done = records.data.cast("B"), 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], start + done)
        return start

    def read(self, starts: Ints, records: Words, positions: Ints) -> None:
        assert self._file is not None
        if not _read_each(self._file.fileno(), starts, records, positions):
            raise StorageError(f"cannot read back the rows that were set aside in {self._folder}")

    def close(self) -> None:
        if self._file:
            with self._file, contextlib.suppress(OSError):
                self._file.truncate(0)  # a forked child may hold it open for long
            self._file = None


@kernel
def _read_each(descriptor: int, starts: Ints, records: Words, positions: Ints) -> bool:
    size = records.strides[0]
    for i in range(len(starts)):
        if pread(np.int32(descriptor), address(records, positions[i]), size, starts[i]) != size:
            return False
    return True


class _FrozenArena:
    """An arena's `Keeper`. All that it shares with the table's calls is under the arena's lock."""

    def __init__(self, arena: Arena, preserved: Preserved, *, only_dirty: bool) -> None:
        self._arena, self._preserved = arena, preserved
        self._owed = arena.dirty[: arena.size].copy() if only_dirty else np.ones(arena.size, bool)
        self._copies: list[tuple[Ints, int]] = []  # ids, and where their records start in the file
        self._error: Exception | None = None
        if self._owed.any():
            with arena.lock:
                arena.keepers += (self,)

    def keep(self, slots: Ints) -> None:
        slots = slots[(slots >= 0) & (slots < len(self._owed))]
        if not len(slots := slots[self._owed[slots]]):
            return
        words = self._arena.words
        try:
            ids = words[:, 0][slots]
            order = ids.argsort()  # the file is then read from front to back in each part
            size = chunk_records(self._arena.dtype)
            for part in (order[start : start + size] for start in range(0, len(order), size)):
                start = self._preserved.append(words.take(slots[part], axis=0))
                self._copies.append((ids[part], start))
            self._owed[slots] = False
        except (OSError, MemoryError) as error:  # this fails the snapshot, and not the training
            self._error = error.with_traceback(None)
            self.close()

    def follow(self, former_size: int) -> None:
        arena, last = self._arena, self._owed[self._arena.size : former_size]
        moved = arena.size + np.flatnonzero(last)
        last[:] = False
        self._owed[arena.find(arena.words[:, 0][moved])[0]] = True

    def in_order(self, changed_after: int | None = None) -> Iterator[tuple[Records]]:
        """The owed records, of which some that have not `changed_after` that may be left out."""
        arena, ids, size = self._arena, self._list(changed_after), chunk_records(self._arena.dtype)
        starts = np.empty(len(ids), np.int64)
        for first in range(0, len(ids), size):
            part = ids[first : first + size]
            with arena.lock:
                if self._error:
                    raise self._error
                slots = arena.find(part)[0]
                owed = (slots >= 0) & (slots < len(self._owed))
                owed[owed] = self._owed[slots[owed]]
                self._owed[slots[owed]] = False
                if owed.any():
                    words = arena.words.take(np.where(owed, slots, 0), axis=0)
                else:
                    words = np.empty((len(part), arena.words.shape[1]), np.int64)
                copies, self._copies = self._copies, []
            for copied, start in copies:
                starts[ids.searchsorted(copied)] = start + words.strides[0] * np.arange(len(copied))
            if len(positions := np.flatnonzero(~owed)):
                self._preserved.read(starts[first + positions], words, positions)
            yield (words.reshape(-1).view(arena.dtype),)
        self.close()

    def close(self) -> None:
        with self._arena.lock:
            self._arena.keepers = tuple(k for k in self._arena.keepers if k is not self)
            self._owed = self._owed[:0].copy()

    def _list(self, changed_after: int | None) -> Ints:
        """The ids of the records that are owed or copied, ascending."""
        arena, parts = self._arena, [np.empty(0, np.int64)]
        # A record only ever moves to a lower slot, so this may meet one twice but misses none.
        for stop in range(len(self._owed), 0, -_SLOTS_PER_HOLD):
            start = max(0, stop - _SLOTS_PER_HOLD)
            with arena.lock:
                slots = start + np.flatnonzero(self._owed[start:stop])
                if changed_after is not None:
                    changed = arena.records["stamp"][slots] >> 1 > changed_after
                    self._owed[slots[~changed]], slots = False, slots[changed]
                found = arena.words[:, 0][slots]
            parts.append(np.sort(found))  # this also leaves the lock to others for a while
        with arena.lock:
            if self._error:
                raise self._error
            parts += (copied for copied, _ in self._copies)
        ids = np.concatenate(parts)
        del parts
        ids.sort()
        repeats = np.flatnonzero(ids[1:] == ids[:-1])
        return np.delete(ids, repeats) if len(repeats) else ids


class FrozenTable:
    """Make it with the table's lock held. `delta` is a chain, if it is to have only changes.

    Even then it has every learned word, if `all_learned`.
    """

    def __init__(
        self, table: Residency, preserved: Preserved, *, delta: int | None, all_learned: bool = True
    ) -> None:
        state = table.state
        # The settings are copied, since the optimizer's `lr` can be set in place.
        self.info = dataclasses.replace(state.info, settings=dataclasses.replace(state.settings))
        self.view = table.disk.freeze()
        self._dtype = table.rows.dtype
        self._chain, base = delta or 0, None if delta is None else state.bases[delta]
        self._since = base.snapshot_change if base else None
        self._has_words = not base or state.words_change > base.snapshot_change
        self._all_learned = all_learned or not base
        self._noted = base is not None and base.noted >= 0
        self._all_cached = table.all_cached and not self._noted
        self._arenas = [
            _FrozenArena(arena, preserved, only_dirty=not self._all_cached)
            for arena in table.arenas
        ]

    def stream(self, meter: Meter) -> TableStream:
        words, since = self.view.words() if self._has_words else (), self._since
        chunks = self._noted_records(meter) if self._noted else meter.watch(self._records())
        if self._all_learned:
            learned = counted_words(self.view.learned(), self.info.name, self.info.learned)
        else:
            learned = self.view.learned_changes(self._chain)
        stream = TableStream(
            self.info, chunks, words, learned=learned, all_learned=self._all_learned
        )
        if since is None:
            return stream
        changed = (chunk.where(lambda records: changed_since(records, since)) for chunk in chunks)
        return stream._replace(
            chunks=changed, deletions=self.view.deletions(self._chain), whole=False
        )

    def close(self) -> None:
        self.view.close()
        for arena in self._arenas:
            arena.close()

    def _records(self) -> Iterator[Chunk]:
        cached = [arena.in_order() for arena in self._arenas]
        on_disk = () if self._all_cached else self.view.scan()
        return counted(overlay([*cached, on_disk], self._dtype), self.info)

    def _noted_records(self, meter: Meter) -> Iterator[Chunk]:
        """Every record that changed since the last snapshot: it was dirty, or its id was noted."""
        cached = [arena.in_order(self._since) for arena in self._arenas]
        size = chunk_records(self._dtype)
        on_disk = (
            [select(kind, kind["id"].argsort()) for kind in self.view.read(ids[at : at + size])]
            for ids in self.view.changes(self._chain)
            for at in range(0, len(ids), size)
        )
        unread = self.info.rows + self.info.waiting
        for chunk in meter.watch(overlay([*cached, on_disk], self._dtype)):
            unread -= chunk.size
            yield chunk
        meter.add(unread)
