"""From a checkpoint to the files of each table, and a working folder beside them.

Release 0.1.0 had RocksDB merge and checkpoint the files. Those are used as they are, and what they
need is added in the working folder alone, so their commit stays as it was.
"""

import bisect
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from emberstore.errors import CorruptionError
from emberstore.format.manifest import FooterEntry
from emberstore.tiers.disk import descriptor
from emberstore.tiers.disk.checkpoint import Checkpoint
from emberstore.tiers.disk.families import Families, Family, scan_files
from emberstore.tiers.disk.keys import NOTES, Entries, Space
from emberstore.tiers.disk.live_files import Files, LiveFile, file_errors, footer_entry
from emberstore.tiers.disk.rocks import Database, Listed
from emberstore.tiers.disk.sst.file import Unreadable
from emberstore.tiers.disk.sst.scan import MergingScan

_NOTES_PER_BATCH = 1 << 14


def open_families(
    folder: Path, checked: Checkpoint | None, *, direct_io: bool, read_only: bool
) -> Families:
    """A reader uses the checkpoint's files where they lie, if it needs no RocksDB to list them."""
    footers: dict[str, FooterEntry] = {}
    if checked:
        footers = {file.name: file for file in checked.files if isinstance(file, FooterEntry)}
        if read_only and (own := checked.own_listing()) is not None:
            with file_errors(f"open {checked.folder}"):
                files = {name: _in_runs(listed, footers, direct_io) for name, listed in own.items()}
            return Families(folder, files, direct_io=direct_io)
        checked.copy_to(folder, read_only=read_only)
    if not (folder / "CURRENT").exists():
        return Families(folder, {}, direct_io=direct_io)
    by_rocksdb = not (folder / descriptor.MANIFEST).exists()
    with file_errors(f"open {folder}"), contextlib.closing(Database(folder)) as database:
        listings = {name: database.files(name) for name in database.families}
        files = {
            name: _in_runs(listed or [], footers, direct_io) for name, listed in listings.items()
        }
        families = Families(folder, files, direct_io=direct_io)
        for family in families.all():
            if listings[family.name] is None or (by_rocksdb and not _is_readable(family.files)):
                _rewrite(families, family, database)
            elif by_rocksdb and not read_only:
                _separate_notes(families, family)
    return families


def _in_runs(
    listing: list[Listed], footers: dict[str, FooterEntry], direct_io: bool
) -> list[LiveFile]:
    """From the oldest file on, a run takes each that overlaps none of its own."""
    files: list[LiveFile] = []
    bounds: list[int] = []  # the first and the last key of each file in the run, in order
    run = 1
    for path, first, last, sequence in reversed(listing):
        at = bisect.bisect_left(bounds, first)
        if at % 2 or at != bisect.bisect(bounds, last):
            run, bounds, at = run + 1, [], 0
        bounds[at:at] = first, last
        footer = footers.get(path.name) or footer_entry(path)
        files.append(LiveFile(path, footer, first, last, direct_io, run, sequence, committed=True))
    return files


def _is_readable(files: Files) -> bool:
    try:
        for file in files:
            file.sst.try_filter(file.first)
            file.sst.try_filter(file.last)
    except (Unreadable, CorruptionError):
        return False
    return True


def _rewrite(families: Families, family: Family, database: Database) -> None:
    """Another version of RocksDB may lay its files out in another way. Damage raises here."""
    logging.getLogger("emberstore").warning(
        "%s: a table is being copied, because only RocksDB can read its files. Once a writer has "
        "committed, that is no longer needed.",
        families.folder,
    )
    old = family.files
    families.add_run(family, database.entries(family.name), cuts=())
    families.replace(family, old)


def _separate_notes(families: Families, family: Family) -> None:
    """Move notes into files that hold nothing else, so that dropping those forgets them."""

    def notes(files: Files) -> Iterator[Entries]:
        for space in NOTES:
            yield from scan_files(files, MergingScan(space, _NOTES_PER_BATCH))

    def deletions(files: Files) -> Iterator[Entries]:
        count = 0
        for entries in notes(files):
            count += len(entries.ids)
            yield entries._replace(sizes=np.zeros_like(entries.sizes))
        if count:  # with a second space, this file does not pass for notes, and is never forgotten
            yield Entries.of(Space.END, np.zeros(1, np.int64), [b"."])

    old = family.files
    families.replace(family, tuple(file for file in old if file.is_notes))
    families.add_run(family, deletions(family.files), cuts=(), one_space=False)
    families.add_run(family, notes(old))
