"""A table's deltas, brought to a local folder and merged there until they are few.

A delta is read twice before it is applied, and to read a history takes memory for each of its
deltas. A snapshot that has the whole table is read once, so it stays where it is.
"""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from emberstore._base.files import remove_tree
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.history import History
from emberstore.format.snapshot.manifest import Form
from emberstore.format.snapshot.reader import Snapshot, SnapshotFiles
from emberstore.format.streams import Meter, TableStream

MAX_DELTAS = 16


def fetched(history: History, folder: Path, check: Callable[[], None]) -> History:
    """The same changes, with the deltas under `folder`. `check` may raise to stop the work."""
    count = len(history.snapshots) - history.whole
    remote, base = history.snapshots[:count], history.snapshots[count:]

    def gather(deltas: Sequence[SnapshotFiles]) -> list[Snapshot]:
        if len(deltas) <= MAX_DELTAS:
            return [_copied(history, delta, folder, check) for delta in deltas]
        size = MAX_DELTAS
        while size * MAX_DELTAS < len(deltas):
            size *= MAX_DELTAS
        groups = (deltas[start : start + size] for start in range(0, len(deltas), size))
        return [_merged(history, gather(group), folder, check) for group in groups]

    return history._replace(snapshots=[*gather(remote), *base])


def _copied(
    history: History, delta: SnapshotFiles, folder: Path, check: Callable[[], None]
) -> Snapshot:
    copy = Snapshot(Path(tempfile.mkdtemp(dir=folder)), delta.manifest)
    copy.where, ranks = delta.where, history.shard.among(delta.manifest.world_size)
    for file in delta.manifest.tables[history.info.name].files:
        check()
        if file.rank in ranks or file.kind == "words":
            (copy.folder / file.name).write_bytes(delta.read(file))
    return copy


def _merged(
    history: History, deltas: list[Snapshot], folder: Path, check: Callable[[], None]
) -> Snapshot:
    """One delta in place of some. It is in the full form, where each row keeps its own time."""
    newest = deltas[0].manifest
    part = History(newest.tables[history.info.name].info, deltas, False, history.shard)
    meter, target = Meter(lambda *_: check(), []), Path(tempfile.mkdtemp(dir=folder))
    stream = TableStream(
        part.info,
        (changes.chunk for changes in part.changes(meter)),
        part.words(),
        (changes.deleted.copy() for changes in part.changes(meter)),
        whole=False,
        learned=part.learned(),
        all_learned=part.all_learned,
    )
    (table,) = writer.write_tables(lambda n, data: (target / n).write_bytes(data), [stream], Form())
    for delta in deltas:
        remove_tree(delta.folder)
    tables = {table.info.name: table}
    return Snapshot(target, dataclasses.replace(newest, world_size=1, tables=tables, form=Form()))
