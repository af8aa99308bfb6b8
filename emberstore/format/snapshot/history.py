"""One table through the snapshots that make it up, merged into one stream."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from emberstore._base.record import Records, select
from emberstore.errors import CorruptionError
from emberstore.format.shards import WHOLE, Shard
from emberstore.format.snapshot.manifest import LEARNED_KINDS
from emberstore.format.snapshot.reader import Snapshot
from emberstore.format.streams import Changes, Meter, TableInfo, about_table, overlay_changes
from emberstore.format.words import WordBatch, overlay_words, remembered

# Within a delta, a record wins over a deletion: its id was deleted and came back.
_KINDS = ("rows", "counters", "deleted")


class History(NamedTuple):
    info: TableInfo  # the whole table's, with the precision that `changes` gives
    snapshots: list[Snapshot]  # newest first
    whole: bool  # if not, they are deltas on a snapshot that the caller holds
    shard: Shard = WHOLE  # the ids to give

    @property
    def size(self) -> int:
        """The number of records that `changes` reads."""
        return sum(
            file.rows
            for snapshot, rank in self._sources()
            for kind in _KINDS
            for file in snapshot.manifest.tables[self.info.name].files_of(kind, rank)
        )

    def changes(self, meter: Meter) -> Iterator[Changes]:
        layout = self.info.settings.layout

        def layer(snapshot: Snapshot, rank: int, kind: str) -> Iterator[tuple[Records]]:
            saved = snapshot.manifest.tables[self.info.name].info.settings.layout
            for (records,) in snapshot.records(self.info.name, kind, rank):
                own = records
                if self.shard != WHOLE:
                    own = select(records, self.shard.owns(records["id"]))
                with about_table(self.info.name):
                    own = layout.converted(own, saved) if kind == "rows" else own
                yield (own,)
                meter.add(len(records))

        layers = [layer(*source, kind) for source in self._sources() for kind in _KINDS]
        return overlay_changes(layers, layout.record)

    def words(self) -> Iterator[pa.RecordBatch]:
        """Imported words are written whole, only when they have changed, and never sharded."""
        name, count = self.info.name, 0
        holder = next(
            (s for s in self.snapshots if s.manifest.tables[name].files_of("words")), None
        )
        batches: Iterable[pa.RecordBatch] = holder.batches(name, "words") if holder else ()
        for batch in batches:
            count += len(batch)
            yield batch
        if (holder or self.whole) and count != self.info.words:
            raise CorruptionError(
                f"table {name!r} should have {self.info.words} words, not {count}"
            )

    @property
    def all_learned(self) -> bool:
        """Whether `learned` gives all such words, and not the changes to those of the caller."""
        return any(s.manifest.tables[self.info.name].all_learned for s in self.snapshots)

    def learned(self) -> Iterator[WordBatch]:
        name = self.info.name

        def layer(snapshot: Snapshot, rank: int, kind: str) -> Iterator[WordBatch]:
            for batch in snapshot.batches(name, kind, rank):
                words = WordBatch.from_arrow(batch, snapshot.manifest.time)
                yield words if self.shard == WHOLE else words.take(self.shard.owns(words.ids))

        wholes = (n for n, s in enumerate(self.snapshots, 1) if s.manifest.tables[name].all_learned)
        sources = self._replace(snapshots=self.snapshots[: next(wholes, None)])._sources()
        changes = overlay_words([layer(*each, kind) for each in sources for kind in LEARNED_KINDS])
        return remembered(changes) if self.all_learned else changes

    def _sources(self) -> list[tuple[Snapshot, int]]:
        """Only ranks with files are listed, so that a declared number of ranks costs nothing."""
        return [
            (snapshot, rank)
            for snapshot in self.snapshots
            for rank in sorted({f.rank for f in snapshot.manifest.tables[self.info.name].files})
            if rank in self.shard.among(snapshot.manifest.world_size)
        ]
