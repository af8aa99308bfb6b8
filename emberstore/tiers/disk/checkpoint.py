"""The disk tier's part of a commit: a folder of RocksDB's files, which never changes."""

import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from emberstore._base.files import FileEntry, link_or_copy, sync, write_synced
from emberstore.errors import CorruptionError
from emberstore.format.manifest import FooterEntry
from emberstore.tiers.disk import descriptor
from emberstore.tiers.disk.live_files import Files, footer_entry, is_as_listed
from emberstore.tiers.disk.rocks import Listed
from emberstore.tiers.disk.sst.file import Damaged, SstFile, Unreadable


class Checkpoint(NamedTuple):
    folder: Path
    files: tuple[FileEntry, ...]  # as the commit's manifest lists them

    @classmethod
    def write(cls, folder: Path, families: Mapping[str, Files]) -> Self:
        """Make a durable folder of links to table files, which were synced when they were made."""
        folder.mkdir()
        entries: list[FileEntry] = []
        for file in itertools.chain(*families.values()):
            file.check_footer()
            link_or_copy(file.path, f"{folder}/{file.footer.name}")
            entries.append(file.footer)
            file.committed = True
        for name, data in descriptor.small_files(families).items():
            write_synced(folder / name, data)
            entries.append(FileEntry.of(name, data))
        sync(folder)
        return cls(folder, tuple(sorted(entries, key=lambda entry: entry.name)))

    def check(self) -> None:
        """Raise unless each file is there and is the one that was listed.

        RocksDB would take a damaged MANIFEST at its word, and delete the files that it leaves out.
        """
        folder = str(self.folder)  # Making a `Path` for each file would take longer than its check.
        for file in self.files:
            if isinstance(file, FooterEntry) and is_as_listed(f"{folder}/{file.name}", file):
                continue
            file.check(self.folder)
            path = self.folder / file.name
            if isinstance(file, FooterEntry) and footer_entry(path) != file:
                raise CorruptionError(f"{path} is damaged, or another file has taken its place")

    def damaged_files(self) -> Iterator[Path]:
        """Read every block of the large files, of which `check` reads only the footers."""
        for file in self.files:
            try:
                if isinstance(file, FooterEntry):
                    SstFile(self.folder / file.name).check_all_blocks()
            except Damaged:
                yield self.folder / file.name
            except Unreadable:
                pass  # only RocksDB knows this layout, and it checks the blocks at the open

    def own_listing(self) -> dict[str, list[Listed]] | None:
        """Each family's files, or None where only RocksDB can tell."""
        for file in self.files:
            if file.name == descriptor.MANIFEST and file.crc32 is not None:
                return descriptor.files_in(file.read_bytes(self.folder), self.folder)
        return None

    def copy_to(self, target: Path, *, read_only: bool) -> None:
        """Fill an empty folder, in which a `DiskTier` can open without touching the checkpoint."""
        for file in self.files:
            source, copy = f"{self.folder}/{file.name}", f"{target}/{file.name}"
            if not isinstance(file, FooterEntry):  # even a read-only open rewrites one of these
                shutil.copyfile(source, copy)
            elif read_only:
                os.symlink(source, copy)
            else:
                link_or_copy(source, copy)
