"""A snapshot and the bases behind it, read as one whole moment."""

import contextlib
import os
from pathlib import Path

from emberstore._base import checks
from emberstore.errors import CorruptionError, EmberstoreError
from emberstore.format.shards import WHOLE, Shard
from emberstore.format.snapshot.history import History
from emberstore.format.snapshot.manifest import MANIFEST, Base
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Meter, TableStream, counted
from emberstore.format.words import counted_words


def base_of(folder: Path, base: Snapshot) -> Base:
    """How a delta at `folder` names its base: by a relative path, so that both can move."""
    return Base(base.manifest.id, os.path.relpath(base.folder.resolve(), folder.resolve().parent))


class Chain:
    def __init__(self, folder: Path, *, allow_gap: bool = False, lazy: bool = False) -> None:
        """With `allow_gap`, a missing base ends the chain and is noted in `gap`.

        With `lazy`, bases are opened only as far back as a `history` needs them.
        """
        self.snapshots = [Snapshot.open(folder)]  # newest first
        self.manifest = self.snapshots[0].manifest
        self.gap: CorruptionError | None = None
        self._neighbours: dict[Path, dict[str, Snapshot]] = {}
        self._seen = {self.manifest.id}
        try:
            while not lazy and self.snapshots[-1].manifest.base:
                self._add_base()
        except CorruptionError as error:
            if not allow_gap:
                raise
            self.gap = error

    def stream(self, name: str) -> TableStream:
        history = self.history(name)
        chunks = (changes.chunk for changes in history.changes(Meter(None, [])))
        info, learned = history.info, counted_words(history.learned(), name, history.info.learned)
        return TableStream(info, counted(chunks, info), history.words(), learned=learned)

    def history(self, name: str, held: str | None = None, shard: Shard = WHOLE) -> History:
        """A table's snapshots, back to the newest that has all of it or to the `held` one."""
        saved = self.manifest.tables[name]
        if not saved.whole and held == self.manifest.id:
            return History(saved.info, [], False, shard)
        length = 0
        while True:
            length += 1
            if length > len(self.snapshots) and not self._add_base():
                length = 0  # the chain now ends sooner, at a merged copy
                continue
            snapshot = self.snapshots[length - 1]
            table, base = snapshot.manifest.tables.get(name), snapshot.manifest.base
            alike = snapshot.manifest.form == self.manifest.form
            if not (alike and table and table.info.settings.layout == saved.info.settings.layout):
                raise CorruptionError(f"{snapshot.folder} lacks the rows that {name!r} builds on")
            if table.whole or (base and base.id == held):
                return History(saved.info, self.snapshots[:length], table.whole, shard)

    def _add_base(self) -> bool:
        """Open the last snapshot's base. If it is lost, end at a merged copy and return False."""
        delta = self.snapshots[-1]
        base = delta.manifest.base
        assert base is not None
        try:
            if base.id in self._seen:
                raise CorruptionError(f"{delta.folder / MANIFEST} leads back to itself")
            self._seen.add(base.id)
            self.snapshots.append(self._find(delta, base))
        except CorruptionError:
            if self._end_at_merged_copy():
                return False
            raise
        return True

    def _end_at_merged_copy(self) -> bool:
        """A chain's start may have been deleted once it was merged."""
        for position, base in enumerate(self.snapshots[1:], 1):
            merged = self._snapshots_in(base.folder.resolve().parent).get(base.manifest.id)
            if merged and not merged.manifest.base:
                self.snapshots[position:] = [merged]
                return True
        return False

    def _find(self, delta: Snapshot, base: Base) -> Snapshot:
        """The base where the delta says it is, or else beside the delta: renamed, or merged."""
        parent = delta.folder.resolve().parent
        expected = Path(os.path.normpath(parent / base.path))
        found, problem = None, "is missing"
        if os.path.exists(expected / MANIFEST):  # Path.exists would raise for some names
            try:
                found = Snapshot.open(expected)
            except CorruptionError as error:
                problem = f"cannot be read: {error}"
        if found and found.manifest.id != base.id:
            found, problem = None, "is another snapshot"
        found = found or self._snapshots_in(parent).get(base.id)
        if found is None:
            raise CorruptionError(
                f"{delta.folder} is a delta, and its base {checks.show(str(expected))} {problem}; "
                f"put the snapshot with id {base.id} there or beside the delta"
            )
        return found

    def _snapshots_in(self, parent: Path) -> dict[str, Snapshot]:
        """A folder's snapshots by id. A full one wins over the delta that it was merged from."""
        if parent not in self._neighbours:
            found = self._neighbours[parent] = {}
            for manifest in sorted(parent.glob(f"*/{MANIFEST}")):
                with contextlib.suppress(EmberstoreError, OSError):
                    snapshot = Snapshot.open(manifest.parent)
                    if snapshot.manifest.id not in found or not snapshot.manifest.base:
                        found[snapshot.manifest.id] = snapshot
        return self._neighbours[parent]
