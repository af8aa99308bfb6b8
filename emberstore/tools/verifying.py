"""Read all of a store or a snapshot, and name what is damaged."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.errors import CorruptionError
from emberstore.format.snapshot.chain import Chain
from emberstore.format.streams import Meter, Progress
from emberstore.store.sources import Source, is_store, open_source
from emberstore.tiers.engine import Engine
from emberstore.tiers.store_folder import StoreFolder

_LOOKUP_EVERY = 64


@dataclass
class Verification:
    path: str
    rows: int = 0  # read and found whole, over all of a store's live commits
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @contextlib.contextmanager
    def _noting(self, context: str = "") -> Iterator[None]:
        try:
            yield
        except CorruptionError as error:
            self.problems.append(f"{context}{error}")


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Verification:
    """Check a snapshot with its bases, or every live commit of a store. Nothing is changed."""
    folder = checks.path("path", path)
    result = Verification(str(folder))
    with storage_errors(f"read {folder}"), result._noting():
        (_verify_store if is_store(folder) else _verify_snapshot)(folder, result, progress)
    return result


def _verify_snapshot(folder: Path, result: Verification, progress: Progress | None) -> None:
    chain = Chain(folder, allow_gap=True)
    if chain.gap:
        result.problems.append(str(chain.gap))
    for snapshot in chain.snapshots:
        listed = {file.name for file in snapshot.manifest.files}
        for file in snapshot.manifest.files:
            with result._noting():
                file.check(snapshot.folder)
        for stray in sorted(snapshot.folder.glob("*.arrow")):
            if stray.name not in listed:  # other programs would read it as part of the snapshot
                result.problems.append(f"{stray} is not in the manifest")
    if result.ok:
        chain.snapshots[0].extra()
        with open_source(folder) as source:
            _read_tables(source, result, progress)


def _verify_store(folder: Path, result: Verification, progress: Progress | None) -> None:
    with contextlib.closing(StoreFolder(folder, create=False, read_only=True)) as store:
        store.read_head()
        for number in sorted(store.head.live_commits - {0}):
            with result._noting():
                commit = store.read_commit(store.choose(number))
                with result._noting():
                    store.read_extra(commit)
                # This comes before the scan, which would blame another file for some damage.
                damaged = list(store.checkpoint(commit).damaged_files())
                result.problems += [
                    f"{path} is damaged: a checksum does not match" for path in damaged
                ]
                if not damaged:
                    with open_source(folder, commit.number) as source:
                        _read_tables(source, result, progress)


def _read_tables(source: Source, result: Verification, progress: Progress | None) -> None:
    meter = Meter(progress, source.tables.values())
    for name in source.tables:
        with result._noting(f"table {name!r}: "):
            stream = source.stream(name)
            origin = source.origin
            table = origin.tables[name].residency if isinstance(origin, Engine) else None
            for chunk in meter.watch(stream.chunks):
                # A scan passes by the filters that lookups depend on.
                sample = chunk.ids[::_LOOKUP_EVERY].copy()
                if table and table.peek(sample).size != len(sample):
                    raise CorruptionError("a lookup misses rows that a scan finds")
                result.rows += len(chunk.rows)
            deque(stream.words, 0)
            for learned in stream.learned:
                sample = learned.ids[::_LOOKUP_EVERY]
                if table and table.read_learned(sample).size != len(sample):
                    raise CorruptionError("a lookup misses words that a scan finds")
            if table:
                for chain in table.state.bases:
                    deque(table.disk.freeze().deletions(chain), 0)
                    deque(table.disk.freeze().learned_changes(chain), 0)
