"""The disk tier's part of a commit: a folder of RocksDB's files, which never changes."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from emberstore._base.files import FileEntry, link_or_copy, sync
from emberstore.errors import CorruptionError
from emberstore.format.manifest import FooterEntry
from emberstore.tiers.disk.rocks_guards import footer_entry, is_whole_log
from emberstore.tiers.disk.sst.file import Damaged, SstFile, Unreadable


class Checkpoint(NamedTuple):
    folder: Path
    files: tuple[FileEntry, ...]  # as the commit's manifest lists them

    @classmethod
    def sealed(cls, folder: Path) -> Self:
        """List the files of a checkpoint that RocksDB has just made, and make them durable."""
        checkpoint = cls(folder, tuple(map(_seal, sorted(folder.iterdir()))))
        sync(folder)
        return checkpoint

    def check(self) -> None:
        """Raise unless each file is there and is the one that was listed.

        RocksDB would take a damaged MANIFEST at its word, and delete the files that it leaves out.
        """
        for file in self.files:
            file.check(self.folder)
            path = self.folder / file.name
            if isinstance(file, FooterEntry) and footer_entry(path) != file:
                raise CorruptionError(f"{path} is damaged, or another file has taken its place")

    def damaged_files(self) -> Iterator[Path]:
        """Read every block of the large files, of which `check` reads only the footers."""
        for file in self.files:
            try:
                if isinstance(file, FooterEntry):
                    SstFile.at(self.folder / file.name).check_all_blocks()
            except Damaged:
                yield self.folder / file.name
            except Unreadable:
                pass  # only RocksDB knows this layout, and it checks the blocks in a scan

    def copy_to(self, target: Path, *, read_only: bool) -> None:
        """Fill an empty folder, in which a `DiskTier` can open without touching the checkpoint."""
        for file in self.files:
            source = self.folder / file.name
            if not isinstance(file, FooterEntry):  # even a read-only open rewrites one of these
                shutil.copyfile(source, target / file.name)
            elif read_only:
                (target / file.name).symlink_to(source)
            else:
                link_or_copy(source, target / file.name)


def _seal(path: Path) -> FileEntry:
    if path.suffix == ".sst":  # these were synced when they were written
        return footer_entry(path)
    sync(path)
    data = bytearray(path.read_bytes())
    # RocksDB copies its list of files unread, and takes damage near its end for a stop in
    # mid-write. A checksum given to it now would make an older list pass for this commit's.
    if path.name.startswith("MANIFEST-") and not is_whole_log(np.frombuffer(data, np.uint8)):
        raise CorruptionError(
            f"RocksDB's {path.name} was damaged while the store was open, so nothing was "
            "committed; reopen the store, or roll it back"
        )
    return FileEntry.of(path.name, memoryview(data))
