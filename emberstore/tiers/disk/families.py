"""Which files each table has now. Only `Families.replace` changes that."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from emberstore._base import interrupts
from emberstore._base.record import HEADER
from emberstore.format.manifest import TableState
from emberstore.tiers.disk.keys import CHANGES, DELETIONS, Entries, rank_of, space_of
from emberstore.tiers.disk.live_files import (
    Files,
    LiveFile,
    RunWriter,
    bytes_of,
    clusters_of,
    file_errors,
    in_order,
    runs_of,
)
from emberstore.tiers.disk.partitions import Partition, Partitioning
from emberstore.tiers.disk.sst import times
from emberstore.tiers.disk.sst.scan import MergingScan, Run

_FRAMING_BYTES = 24  # about what a file adds to a record: its key, and its share of the blocks
_PADDING_BYTES = 4  # about what follows a learned word
# A table's learned words are the records of a second family, whose name is its own and this.
LEARNED = "-learned"


class Fence:
    """A moment among a table's runs. While it lives, no merge mixes notes from its two sides."""

    run: int | None = None


class Version:
    """A table's files at one moment, as soon as the writes that waited then are among them."""

    def __init__(self) -> None:
        self.files: Files | None = None
        self.fence = Fence()


class Family:
    def __init__(self, name: str, files: Iterable[LiveFile] = ()) -> None:
        self.name, self.files = name, in_order(files)
        self.state: TableState | None = None  # its table's, which is only read here
        self.fences: list[weakref.ref[Fence]] = []
        self.dropped = False
        self._partitioning: Partitioning | None = None

    @property
    def timed(self) -> bool:
        """Whether its files need a time index."""
        return self.state is not None and self.state.settings.max_cold_secs is not None

    @property
    def partitioning(self) -> Partitioning:
        known, files, state = self._partitioning, self.files, self.state
        if known is None or known.files is not files:
            live_bytes, row_bytes = bytes_of(files), 0
            if state:
                framing = _FRAMING_BYTES + self.timed * times.ENTRY.itemsize
                header_bytes = HEADER.itemsize + framing
                if self.name.endswith(LEARNED):
                    live_bytes = (
                        state.learned * (header_bytes + _PADDING_BYTES) + state.learned_bytes
                    )
                    row_bytes = max(header_bytes, live_bytes // max(1, state.learned))
                else:
                    row_bytes = state.settings.layout.record.itemsize + framing
                    live_bytes = state.rows * row_bytes + state.waiting * header_bytes
            known = self._partitioning = Partitioning(files, live_bytes, row_bytes)
        return known

    def mergeable_notes(self) -> list[Partition]:
        """For each kind of note, the files that came after every fence."""
        if not (notes := [file for file in self.files if file.is_notes]):
            return []
        floor = max((fence.run or 0 for held in self.fences if (fence := held())), default=0)
        return [
            Partition.of(tuple(file for file in notes if file.space == space and file.run > floor))
            for space in {file.space for file in notes}
        ]


class Families:
    def __init__(self, folder: Path, files: dict[str, list[LiveFile]], *, direct_io: bool) -> None:
        self.folder, self._direct_io = folder, direct_io
        self.by_name = {name: Family(name, own) for name, own in files.items()}
        # The lock is entered directly, since a condition's own `with` is Python code that Ctrl-C
        # can cut in half.
        self.lock = threading.RLock()
        self.unused: SimpleQueue[Path | None] = SimpleQueue()  # files to remove; None only wakes
        self.on_change: Callable[[Family], None] = lambda _: None
        every = [file for own in files.values() for file in own]
        self.runs = itertools.count(1 + max((max(f.run, *f.sequence) for f in every), default=0))
        # The numbers below these name a checkpoint's small files.
        taken = (int(name[:-4]) for name in os.listdir(folder) if name.endswith(".sst"))
        numbers = itertools.count(1 + max(taken, default=2))
        self._paths = map(lambda number: folder / f"{number:06}.sst", numbers)  # noqa: C417

    def all(self) -> list[Family]:
        return [*self.by_name.values()]

    def writer(self, family: Family, **how: Any) -> contextlib.closing[RunWriter]:
        """Makes files that fit a family's partitions."""
        partitioning = family.partitioning
        how.setdefault("file_bytes", partitioning.file_bytes)
        how.setdefault("cuts", partitioning.cuts)
        return contextlib.closing(
            RunWriter(self._paths, direct_io=self._direct_io, timed=family.timed, **how)
        )

    def add_run(self, family: Family, chunks: Iterable[Entries], **how: Any) -> list[LiveFile]:
        """Write entries whose keys ascend across all chunks, as the newest run.

        What `chunks` raises is not the disk's fault, so it passes as it is.
        """
        with self.writer(family, **how) as writer:
            for chunk in chunks:
                with file_errors("write rows"):
                    writer.add(chunk)
            with file_errors("write rows"):
                self.replace(family, (), made := writer.finish())
        return made

    def replace(
        self, family: Family, old: Files, new: Sequence[LiveFile] = (), run: int | None = None
    ) -> None:
        """Put new files, by default as the newest run, in the place of old ones.

        If any of those is gone, because it was dropped or forgotten, the new ones go instead.
        """
        with interrupts.deferred:
            with self.lock:
                run = next(self.runs) if run is None else run
                for file in new:
                    file.run, file.sequence = run, (run, run)
                if family.dropped or not {*old} <= {*family.files}:
                    old = tuple(new)
                elif old or new:
                    family.files = in_order({*family.files, *new} - {*old})
                    family._partitioning = None  # it would keep the old files on disk
            for file in old:
                file.release_memory()
                # A finalizer may run on any thread at any time, so it only hands the file on.
                if file.path.parent == self.folder:  # A reader's may lie in the commit itself.
                    weakref.finalize(file, self.unused.put, file.path).atexit = False
            self.on_change(family)

    def drop(self, family: Family) -> None:
        with self.lock:
            del self.by_name[family.name]
            self.replace(family, family.files)
            family.dropped = True

    def fix(self, family: Family, version: Version) -> None:
        """Give a version the files that its family has now."""
        with self.lock:
            version.fence.run, version.files = next(self.runs), family.files
            family.fences = [
                *(held for held in family.fences if held()),
                weakref.ref(version.fence),
            ]

    def forget_notes(self, family: Family, chain: int, before_run: int) -> None:
        spaces = DELETIONS[chain], CHANGES[chain]
        with self.lock:
            self.replace(
                family, tuple(f for f in family.files if f.space in spaces and f.run < before_run)
            )


def scan_files(files: Files, scan: MergingScan) -> Iterator[Entries]:
    """Clusters are merged one after the other, so that each id is compared with few runs."""
    wanted = (
        file
        for file in files
        if file.covers(scan.space)
        and (space_of(file.last), rank_of(file.last)) >= (scan.space, scan.lowest_rank)
    )
    for cluster in clusters_of(wanted):
        yield from scan.of([Run((f.sst for f in run), bytes_of(run)) for run in runs_of(cluster)])
