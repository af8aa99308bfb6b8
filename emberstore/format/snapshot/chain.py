"""A snapshot and the bases behind it, read as one whole moment."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from emberstore import _checks
from emberstore.errors import CorruptionError, EmberstoreError
from emberstore.format.snapshot.manifest import MANIFEST, Base
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import TableStream, counted, overlay


def base_of(folder: Path, base: Snapshot) -> Base:
    """How a delta at `folder` names its base: by a relative path, so that both can move."""
    return Base(base.manifest.id, os.path.relpath(base.folder.resolve(), folder.resolve().parent))


class Chain:
    def __init__(self, folder: Path, *, allow_gap: bool = False) -> None:
        """With `allow_gap`, a missing base ends the chain and is noted in `gap`."""
        self.snapshots = [Snapshot.open(folder)]  # newest first
        self.manifest = self.snapshots[0].manifest
        self.gap: CorruptionError | None = None
        self._neighbours: dict[Path, dict[str, Snapshot]] = {}
        try:
            self._follow_bases()
        except CorruptionError as error:
            if not self._end_at_merged_copy():
                if not allow_gap:
                    raise
                self.gap = error

    def _follow_bases(self) -> None:
        seen = {self.manifest.id}
        while base := (delta := self.snapshots[-1]).manifest.base:
            if base.id in seen:
                raise CorruptionError(f"{delta.folder / MANIFEST} leads back to itself")
            seen.add(base.id)
            self.snapshots.append(self._find(delta, base))

    def _end_at_merged_copy(self) -> bool:
        """A chain's start may have been deleted once it was merged."""
        for position, base in enumerate(self.snapshots[1:], 1):
            merged = self._snapshots_in(base.folder.resolve().parent).get(base.manifest.id)
            if merged and not merged.manifest.base:
                self.snapshots[position:] = [merged]
                return True
        return False

    def stream(self, name: str) -> TableStream:
        info, history = self.manifest.tables[name].info, self._history(name)
        # Within a delta, a record wins over a deletion: its id was deleted and came back.
        kinds = ("rows", "counters", "deleted")
        layers = [snapshot.records(name, kind) for snapshot in history for kind in kinds]
        chunks = counted(overlay(layers, info.settings.layout.record), info)
        return TableStream(info, chunks, self._words(name, history))

    def _history(self, name: str) -> list[Snapshot]:
        """The snapshots back to the newest that has the whole table."""
        history, layout = [], self.manifest.tables[name].info.settings.layout
        for snapshot in self.snapshots:
            table = snapshot.manifest.tables.get(name)
            if table is None or table.info.settings.layout != layout:
                raise CorruptionError(f"{snapshot.folder} lacks the rows that {name!r} builds on")
            history.append(snapshot)
            if table.whole:
                break
        return history

    def _words(self, name: str, history: list[Snapshot]) -> Iterator[pa.RecordBatch]:
        """A vocabulary is written whole, and only when it has changed."""
        holders = (s for s in history if s.manifest.tables[name].files_of("words"))
        count, expected = 0, self.manifest.tables[name].info.words
        for batch in next(holders, history[0]).batches(name, "words"):
            count += len(batch)
            yield batch
        if count != expected:
            raise CorruptionError(f"table {name!r} should have {expected} words, not {count}")

    def _find(self, delta: Snapshot, base: Base) -> Snapshot:
        """The base where the delta says it is, or else beside the delta: renamed, or merged."""
        parent = delta.folder.resolve().parent
        expected = Path(os.path.normpath(parent / base.path))
        found, problem = None, "is missing"
        if (expected / MANIFEST).exists():
            try:
                found = Snapshot.open(expected)
            except CorruptionError as error:
                problem = f"cannot be read: {error}"
        if found and found.manifest.id != base.id:
            found, problem = None, "is another snapshot"
        found = found or self._snapshots_in(parent).get(base.id)
        if found is None:
            raise CorruptionError(
                f"{delta.folder} is a delta, and its base {_checks.show(str(expected))} {problem}; "
                f"put the snapshot with id {base.id} there or beside the delta"
            )
        return found

    def _snapshots_in(self, parent: Path) -> dict[str, Snapshot]:
        """By id. A full snapshot is preferred to the delta that it was merged from."""
        if parent not in self._neighbours:
            found = self._neighbours[parent] = {}
            for manifest in sorted(parent.glob(f"*/{MANIFEST}")):
                with contextlib.suppress(EmberstoreError, OSError):
                    snapshot = Snapshot.open(manifest.parent)
                    if snapshot.manifest.id not in found or not snapshot.manifest.base:
                        found[snapshot.manifest.id] = snapshot
        return self._neighbours[parent]
