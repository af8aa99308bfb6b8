"""The table files in a working folder: writing a run of them, and what is known of each.

A file never changes. It stays on disk for as long as anything refers to its `LiveFile`, so whoever
holds a tuple of them holds a moment of the table.
"""

import bisect
import contextlib
import itertools
import operator
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from emberstore._base.files import drop_from_page_cache, start_writing_back, storage_errors, sync
from emberstore.errors import CorruptionError
from emberstore.format.manifest import FooterEntry
from emberstore.tiers.disk.keys import NOTES, Entries, Space, id_of, space_of
from emberstore.tiers.disk.sst.file import SstFile, Unreadable
from emberstore.tiers.disk.sst.format import FOOTER_BYTES, FOOTER_END, MAX_RANK
from emberstore.tiers.disk.sst.write import SstWriter

MAX_FILE_BYTES = 128 << 20
_BYTES_PER_WRITE_BACK = 4 << 20
_size_of = operator.attrgetter("size_bytes")
_MAX_TIMED_ENTRIES = 1 << 18  # their times are sorted in memory when the file ends


@contextlib.contextmanager
def file_errors(doing: str) -> Iterator[None]:
    """Turn what reading or writing table files raises into the library's errors."""
    with storage_errors(doing):
        try:
            yield
        except Unreadable as error:
            raise CorruptionError(f"cannot {doing}: {error}") from None
        except FileNotFoundError as error:
            missing = os.path.realpath(error.filename or "")
            raise CorruptionError(f"cannot {doing}: {missing} is missing") from None


def leaving_errors_to_reads() -> contextlib.suppress:
    """For work that only helps. What fails in it fails again for a read, which has whom to tell."""
    return contextlib.suppress(Unreadable, CorruptionError, OSError)


def footer_entry(path: Path) -> FooterEntry:
    """A table file's footer holds a number that is drawn for each file and enters the checksum of
    every block. So it stands for the whole file, which a commit has no time to read."""
    size, checksum = _size_and_checksum(path)
    return FooterEntry(path.name, size, None, checksum)


def is_as_listed(path: str, listed: FooterEntry) -> bool:
    """A quick check, which does not say what is wrong. A link, or a pipe, is not as listed."""
    with contextlib.suppress(OSError, CorruptionError):
        found = _size_and_checksum(path, os.O_NOFOLLOW | os.O_NONBLOCK)
        return found == (listed.size, listed.footer_crc32)
    return False


def _size_and_checksum(path: Path | str, flags: int = 0) -> tuple[int, int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        footer = os.pread(descriptor, FOOTER_BYTES, max(0, size - FOOTER_BYTES))
    finally:
        os.close(descriptor)
    if not footer.endswith(FOOTER_END):
        raise CorruptionError(
            f"{os.path.realpath(path)} is damaged: it does not end as a table does"
        )
    return size, zlib.crc32(footer)


@dataclass(eq=False)
class LiveFile:
    path: Path
    footer: FooterEntry  # as it was when the file was written, or its commit opened
    first: int  # its lowest key
    last: int
    direct_io: bool
    run: int = 0  # where two files have a key, that of the higher run counts
    sequence: tuple[int, int] = (0, 0)  # the lowest and highest of RocksDB's numbers for its keys
    committed: bool = False  # whether a commit links to it, so that a merge frees none of it
    listed_as: bytes = b""  # what every commit's MANIFEST says of it, once one has
    _deletions: int | None = None
    _sst: SstFile | None = None

    def __post_init__(self) -> None:
        self.size_bytes, first = self.footer.size, space_of(self.first)
        # This is the space of all its keys, or None: release 0.1.0 wrote files that have several.
        self.space = first if first == space_of(self.last) else None
        self.has_records, self.is_notes = first == Space.RECORD, self.space in NOTES

    @property
    def sst(self) -> SstFile:
        if self._sst is None:
            self.check_footer()
            space = Space.WORD if self.space == Space.WORD else Space.RECORD
            sst = SstFile(self.path, direct_io=self.direct_io, space=space)
            # Another thread may have been faster, and its search holds addresses into its own.
            self._sst = self._sst or sst
        return self._sst

    @property
    def deletions(self) -> int:
        if self._deletions is None:
            count = 0
            with leaving_errors_to_reads():
                count = self.sst.count_deletions()
            self._deletions = count
        return self._deletions

    @property
    def spaced_ranks(self) -> list[int]:
        """Ranks that part its records into equal amounts, of a megabyte or so."""
        with leaving_errors_to_reads():
            if self.has_records:
                return [rank for rank in self.sst.index_blocks[:, 0].tolist() if rank < MAX_RANK]
        return []

    def covers(self, space: Space) -> bool:
        return space_of(self.first) <= space <= space_of(self.last)

    def check_footer(self) -> None:
        if _size_and_checksum(self.path) != (self.size_bytes, self.footer.footer_crc32):
            raise CorruptionError(
                f"{self.path.resolve()} is damaged, or another file has taken its place"
            )

    def sync(self) -> None:
        sync(self.path)
        if self.direct_io:
            with self.path.open("rb", buffering=0) as file:
                drop_from_page_cache(file)

    def share_memory_of(self, twin: "LiveFile") -> None:
        if twin._sst:
            self._sst = twin._sst.at(self.path)

    def release_memory(self) -> None:
        if self._sst:
            self._sst.filters = self._sst.index = None


Files: TypeAlias = tuple[LiveFile, ...]  # the newest run first, and each in the order of its keys


def in_order(files: Iterable[LiveFile]) -> Files:
    return tuple(sorted(files, key=lambda file: (-file.run, file.first)))


def bytes_of(files: Iterable[LiveFile]) -> int:
    return sum(map(_size_of, files))


def runs_of(files: Files) -> list[Files]:
    return [tuple(run) for _, run in itertools.groupby(files, lambda file: file.run)]


def clusters_of(files: Iterable[LiveFile]) -> list[Files]:
    """The files in as many groups as can be without two groups' keys overlapping, by key."""
    clusters: list[list[LiveFile]] = []
    reach = -1
    for file in sorted(files, key=lambda file: file.first):
        if file.first > reach:
            clusters.append([])
        clusters[-1].append(file)
        reach = max(reach, file.last)
    return list(map(in_order, clusters))


def bottom_of(cluster: Files) -> Files:
    """The oldest run, under which there is nothing."""
    return tuple(file for file in cluster if file.run == cluster[-1].run)


class RunWriter:
    """Ascending entries become synced files, which `close` removes unless `finish` gave them."""

    def __init__(
        self,
        paths: Iterator[Path],
        *,
        direct_io: bool,
        timed: bool = False,
        file_bytes: int = MAX_FILE_BYTES,
        cuts: Sequence[int] = (),
        one_space: bool = True,
        sync: Callable[[LiveFile], object] = LiveFile.sync,
    ) -> None:
        """A new file starts at each of the ascending keys in `cuts`, and with each space."""
        self._paths, self._direct_io, self._timed, self._sync = paths, direct_io, timed, sync
        self._file_bytes, self._cuts, self._one_space = file_bytes, cuts, one_space
        self._made: list[Path] = []
        self._finished: list[LiveFile] = []
        self._open: tuple[BinaryIO, SstWriter] | None = None
        self._first, self._last, self._count, self._started_bytes = -1, -1, 0, 0

    def add(self, entries: Entries) -> None:
        start = 0
        while start < len(entries.ids):
            key, stop = entries.space.key(entries.ids[start]), len(entries.ids)
            if key <= self._last:
                raise ValueError("keys must ascend")
            later = bisect.bisect(self._cuts, key)
            if later < len(self._cuts) and space_of(self._cuts[later]) == entries.space:
                stop = max(start + 1, int(entries.ids.searchsorted(id_of(self._cuts[later]))))
            file, writer = self._open_for(key)
            writer.add(entries.part(start, stop))
            # A sync of a whole large file would keep the disk from all others for its length.
            if writer.size_bytes - self._started_bytes >= _BYTES_PER_WRITE_BACK:
                start_writing_back(file)
                self._started_bytes = writer.size_bytes
            self._last = entries.space.key(entries.ids[stop - 1])
            self._count, start = self._count + stop - start, stop

    def finish(self) -> list[LiveFile]:
        self._end_file()
        self._made.clear()
        return self._finished

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what resists goes with the working folder
            if self._open:
                self._open[0].close()
        for path in self._made:
            with contextlib.suppress(OSError):
                path.unlink()

    def _open_for(self, key: int) -> tuple[BinaryIO, SstWriter]:
        if self._open and (
            self._open[1].size_bytes >= self._file_bytes
            or (self._timed and self._count >= _MAX_TIMED_ENTRIES)
            or (self._one_space and space_of(key) != space_of(self._first))
            or bisect.bisect(self._cuts, key) != bisect.bisect(self._cuts, self._first)
        ):
            self._end_file()
        if not self._open:
            file = (path := next(self._paths)).open("xb", buffering=0)
            self._made.append(path)
            self._open = file, SstWriter(file, timed=self._timed and space_of(key) == Space.RECORD)
            self._first, self._count, self._started_bytes = key, 0, 0
        return self._open

    def _end_file(self) -> None:
        if self._open:
            (file, writer), path = self._open, self._made[-1]
            writer.finish()
            start_writing_back(file)
            file.close()
            keys, footer = (self._first, self._last), footer_entry(path)
            self._open = None
            made = LiveFile(path, footer, *keys, self._direct_io, _deletions=writer.deletions)
            self._finished.append(made)
            self._sync(made)
