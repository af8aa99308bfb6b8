"""What a store's manifests say: which commits are live, and what each one holds."""

import secrets
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

from emberstore import _checks
from emberstore.format.files import FileEntry
from emberstore.format.settings import TableSettings
from emberstore.format.streams import TableInfo


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass
class TableState:
    """All that is stored about a table besides its records."""

    name: str
    settings: TableSettings
    table_id: str = field(default_factory=new_id)  # tells it from a dropped table of its name
    family: str = field(default_factory=new_id)  # its RocksDB column family
    rows: int = 0
    waiting: int = 0  # counters of ids without a row
    words: int = 0  # entries in its vocabulary
    updates: int = 0
    revision: int = 0  # calls that changed the table
    change: int = 1  # what changed records are stamped with; commits and snapshots raise it
    snapshot_id: str | None = None  # the snapshot that a delta may follow
    snapshot_change: int = 0  # the highest change number in it; -1 if all rows are rewritten
    snapshot_revision: int = -1  # while `revision` equals this, the table is that snapshot's
    words_change: int = 0  # the change number of the vocabulary
    oldest_seen: int = _checks.INT64_MAX  # no record's last_seen is below this
    heat_clock: float = 0.0
    last_token: str = field(default_factory=new_id)
    token_revision: int = 0  # the revision that `last_token` stands for

    def token(self) -> str:
        """A name for the present rows. Drawn at random, since a rollback repeats revisions."""
        if self.token_revision != self.revision:
            self.last_token, self.token_revision = new_id(), self.revision
        return self.last_token

    def note_touch(self) -> None:
        """Count a change of times alone, which keeps the token."""
        self.revision += 1
        self.token_revision += 1

    @property
    def tracks_changes(self) -> bool:
        """Whether a delta on its last snapshot could hold less than the whole table."""
        return self.snapshot_id is not None and self.snapshot_change >= 0

    @property
    def held_snapshot(self) -> str | None:
        """The id of a snapshot that has exactly this table's records, if there is one."""
        unchanged = self.tracks_changes and self.revision == self.snapshot_revision
        return self.snapshot_id if unchanged else None

    @property
    def info(self) -> TableInfo:
        counts = self.rows, self.waiting, self.words, self.updates
        return TableInfo(self.name, self.table_id, self.settings, *counts, self.token())

    def to_data(self) -> dict[str, Any]:
        self.token()  # what is stored must be the token that the live table goes on giving
        return vars(self) | {"settings": self.settings.to_data()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {"settings": TableSettings.from_data(data["settings"])}
        return cls(**data | parsed)

    def copy(self) -> Self:
        return self.from_data(self.to_data())


@dataclass(frozen=True)
class Commit:
    """One whole moment of a store. Commit 0 is the empty store, and has no files."""

    KIND: ClassVar[str] = "emberstore.commit"

    store_id: str
    number: int = 0
    rank: int = 0
    world_size: int = 1
    parent: int | None = None  # the commit that this one's state grew from
    step: int | None = None
    time: int = 0  # by the store's clock
    changed: bool = False  # whether the tables had moved on from the last explicit commit
    tables: tuple[TableState, ...] = ()
    files: tuple[FileEntry, ...] = ()  # the RocksDB checkpoint
    extra: FileEntry | None = None

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {
            "tables": [table.to_data() for table in self.tables],
            "files": [asdict(file) for file in self.files],
            "extra": self.extra and asdict(self.extra),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "tables": tuple(map(TableState.from_data, data["tables"])),
            "files": tuple(FileEntry(**file) for file in data["files"]),
            "extra": data["extra"] and FileEntry(**data["extra"]),
        }
        return cls(**data | parsed)


@dataclass(frozen=True)
class Head:
    """The root of a store. Replacing this file is what publishes a commit."""

    KIND: ClassVar[str] = "emberstore.store"

    store_id: str = field(default_factory=new_id)
    rank: int = 0
    world_size: int = 1
    latest: int = 0  # the commit that the store opens at
    explicit: int | None = None  # the commit that `rollback()` returns to
    kept: dict[str, int] = field(default_factory=dict)
    id: str | None = None  # in a sharded store, the same in the heads that were prepared together

    @property
    def live_commits(self) -> set[int]:
        return {self.latest, self.explicit or 0, *self.kept.values()}

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(**data)
