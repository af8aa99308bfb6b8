"""A checkpoint as RocksDB itself opens it. No other module imports rocksdict.

RocksDB says which files each table has, and reads those that the `sst` package cannot. It is only
ever opened to read, and every rocksdict object keeps it open, so none leaves this module.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rocksdict

from emberstore._base.threads import skip_destructors_at_exit
from emberstore.errors import CorruptionError, EmberstoreError, StorageError
from emberstore.tiers.disk.keys import KEY_BYTES, NOTES, Entries, Space, id_of

_MAX_OPEN_FILES = 32
_SPACES = {*Space, *NOTES}
_ENTRIES_PER_READ = 256  # a word may have 64 KiB
_LISTED = re.compile(
    r" (\d+):\d+\[(\d+) \.\. (\d+)\]\['([0-9A-F]{18})' .*? \.\. '([0-9A-F]{18})' .*"
)

_threads_started = False


class Listed(NamedTuple):
    path: Path
    first: int  # its lowest key
    last: int
    sequence: tuple[int, int]


@contextlib.contextmanager
def _translated(doing: str) -> Iterator[None]:
    """rocksdict raises plain Exception, with RocksDB's status as the text."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EmberstoreError | MemoryError):
            raise
        damaged = any(sign in str(error) for sign in ("Corruption", "No such file"))
        # A reader goes through links in a temporary folder, whose name would help nobody.
        cause = re.sub(r"/\S+\.sst", lambda path: os.path.realpath(path[0]), str(error))
        raise (CorruptionError if damaged else StorageError)(f"cannot {doing}: {cause}") from None


class Database:
    """It has one column family for each table."""

    def __init__(self, path: Path) -> None:
        """Even to read, rocksdict rewrites a file in `path`, so that must be a private copy."""
        global _threads_started
        self._path, _threads_started = path, True
        options = rocksdict.Options(raw_mode=True)  # any other mode would unpickle
        options.set_max_open_files(_MAX_OPEN_FILES)
        options.set_max_file_opening_threads(1)
        options.set_skip_stats_update_on_db_open(True)
        options.set_stats_dump_period_sec(0)
        with _translated(f"open {path}"):
            names = rocksdict.Rdict.list_cf(str(path), options)
            # A family that is not given options here gets those that are on disk.
            each, access = dict.fromkeys(names, options), rocksdict.AccessType.read_only(False)
            self._database = rocksdict.Rdict(str(path), options, each, access)
        self.families = [name for name in names if name != "default"]

    def files(self, name: str) -> list[Listed] | None:
        """A family's files in the order that a read tries them; None if RocksDB's list is odd."""
        with _translated("list a table's files"):
            text = self._database.get_column_family(name).property_value("rocksdb.sstables") or ""
        files, level = [], -1
        for line in text.splitlines():
            if line.startswith(f"--- level {level + 1} "):
                level += 1
            elif level >= 0 and (match := _LISTED.fullmatch(line)):
                keys, sequence = (
                    (int(match[4], 16), int(match[5], 16)),
                    (int(match[2]), int(match[3])),
                )
                files.append(Listed(self._path / f"{match[1]:0>6}.sst", *keys, sequence))
            else:
                return None
        return files if level >= 0 else None

    def entries(self, name: str) -> Iterator[Entries]:
        """All that a family holds, in the order of the keys."""
        pairs = self._pairs(name)
        while True:
            with _translated("read a table"):
                batch = list(itertools.islice(pairs, _ENTRIES_PER_READ))
            if not batch:
                return
            for space, same in itertools.groupby(batch, lambda pair: pair[0][:1]):
                keys, values = zip(*same, strict=True)
                if {*map(len, keys)} != {KEY_BYTES} or space[0] not in _SPACES or b"" in values:
                    raise CorruptionError(f"{self._path} holds an entry of no known kind")
                if space[0] != Space.END:
                    ids = np.array([id_of(int.from_bytes(key)) for key in keys], np.int64)
                    yield Entries.of(Space(space[0]), ids, values)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # it cannot flush, and has nothing to
            self._database.close()
        del self._database

    def _pairs(self, name: str) -> Iterator[tuple[bytes, bytes]]:
        family = self._database.get_column_family(name)
        iterator: Any = family.iter()
        iterator.seek_to_first()
        while iterator.valid():
            yield iterator.key(), iterator.value()
            iterator.next()
        iterator.status()  # a damaged block looks like the end until this is asked


def _in_child() -> None:
    """A child inherits none of RocksDB's idle threads, and would crash on joining them at exit."""
    if _threads_started:
        skip_destructors_at_exit()


os.register_at_fork(after_in_child=_in_child)
