"""What a store's manifests say: which commits are live, and what each one holds.

A checksum shows only that a manifest is as it was written, so each field is checked as it is read.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

from emberstore._base import checks
from emberstore._base.files import FileEntry, new_id
from emberstore.errors import StorageError
from emberstore.format import extra
from emberstore.format.envelope import fields_of
from emberstore.format.settings import TableSettings
from emberstore.format.shards import MAX_SHARDS
from emberstore.format.streams import TableInfo

_MAX_CHANGE = 2**31 - 1  # a record's stamp holds twice this in 32 bits

# The chains of snapshots, with state and without. A table has a base for each that it has begun.
FULL, SLIM = CHAINS = range(2)
_NO_BASE = {"snapshot_id": None, "snapshot_change": 0, "snapshot_revision": -1, "noted": 0}
_NO_LEARNED_WORDS = {"learned": 0, "learned_bytes": 0, "words_noted": -1}

Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class FooterEntry(FileEntry):
    """A large file of a checkpoint. It checks its own blocks, so only its footer is checksummed."""

    footer_crc32: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("a footer's checksum", self.footer_crc32, 0, 2**32 - 1)


@dataclass
class TrackedBase:
    """The snapshot that a chain's next delta may follow."""

    snapshot_id: str
    snapshot_change: int  # the highest change number in it; -1 if the next delta has all rows
    snapshot_revision: int  # while `revision` equals this, the table is that snapshot's replica
    noted: int  # writes since then whose ids are noted in the disk tier; -1 unless all are
    deletions_left: int  # how many more are noted for it, once another chain has a later base
    words_noted: int = 0  # as `noted`, for learned words; with -1 the next delta has them all
    converted: bool = False  # the table was restored from it in other types, so any row may differ

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(**_checked(cls, {"converted": False} | _NO_LEARNED_WORDS | data))

    @property
    def tracks_changes(self) -> bool:
        """Whether a delta on it could hold less than the whole table."""
        return self.snapshot_change >= 0


@dataclass
class TableState:
    """All that is stored about a table besides its records. Only its `Residency` changes it."""

    name: str
    settings: TableSettings
    table_id: str = field(default_factory=new_id)  # tells it from a dropped table of its name
    family: str = field(default_factory=new_id)  # the name of its records in the disk tier
    rows: int = 0
    waiting: int = 0  # counters of ids without a row
    words: int = 0  # ids that have an imported word
    learned: int = 0  # other ids, whose word `ids_of` has learned
    learned_bytes: int = 0  # the size of those words
    updates: int = 0
    revision: int = 0  # calls that changed the table
    change: int = 1  # what changed records are stamped with; commits and snapshots raise it
    bases: dict[int, TrackedBase] = field(default_factory=dict)  # by chain
    words_change: int = 0  # the change number when an imported word was last set
    oldest_seen: int = checks.INT64_MAX  # nothing that can expire has a lower last_seen
    heat_clock: float = 0.0
    last_token: str = field(default_factory=new_id)
    token_revision: int = 0  # the revision that `last_token` stands for

    def token(self) -> str:
        """A name for the present rows. It is random, since a rollback repeats revisions."""
        if self.token_revision != self.revision:
            self.last_token, self.token_revision = new_id(), self.revision
        return self.last_token

    def emptied(self, settings: TableSettings) -> Self:
        """The state of a table that is to replace this one, before its records are loaded."""
        # Every row changes, so the next delta holds the whole table.
        bases = {chain: replace(base, snapshot_change=-1) for chain, base in self.bases.items()}
        empty = replace(self, rows=0, waiting=0, words=0, learned=0, learned_bytes=0)
        return replace(empty, settings=settings, family=new_id(), bases=bases)

    def new_base(self, snapshot_id: str, *, replica: bool = True) -> TrackedBase:
        """For a snapshot that holds the table as it is now, or without `replica` a part of it."""
        revision = self.revision if replica else -1
        return TrackedBase(snapshot_id, self.change, revision, 0, self.rows + self.waiting)

    def held_snapshot(self, chain: int) -> str | None:
        """The id of the chain's snapshot of which this table is a replica, if there is one."""
        base = self.bases.get(chain)
        unchanged = base and base.tracks_changes and self.revision == base.snapshot_revision
        return base.snapshot_id if base and unchanged else None

    @property
    def version(self) -> int:
        """The oldest format version that can hold this table."""
        return max(self.settings.version, 2 if self.learned or self.bases.keys() - {FULL} else 1)

    @property
    def info(self) -> TableInfo:
        counts = self.rows, self.waiting, self.words, self.updates
        return TableInfo(
            self.name, self.table_id, self.settings, *counts, self.token(), self.learned
        )

    def to_data(self) -> dict[str, Any]:
        self.token()  # what is stored must be the token that the live table goes on giving
        data = vars(self) | {"settings": self.settings.to_data()}
        data["bases"] = [{"chain": n, **vars(base)} for n, base in self.bases.items() if n != FULL]
        # Version 1 knows only the full chain, and has the keys of its base among the table's own.
        return data | (vars(self.bases[FULL]) if FULL in self.bases else _NO_BASE)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        # Release 0.1.0 notes no ids, and leaves these keys out of the commits that it makes.
        data = {"noted": -1, "deletions_left": data["rows"], "bases": []} | data
        data = _NO_LEARNED_WORDS | data
        state, full = cls(**_checked(cls, data)), TrackedBase.from_data(data)
        if full.snapshot_id is not None:
            state.bases[FULL] = full
        return state

    def copy(self) -> Self:
        """The copy is made from the stored form, so no commit holds what cannot be read back."""
        try:
            return self.from_data(self.to_data())
        except ValueError as error:
            raise StorageError(
                f"table {self.name!r} is beyond the format's limits: {error}"
            ) from None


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
    files: tuple[FileEntry, ...] = ()  # the disk tier's checkpoint
    extra: FileEntry | None = None

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {
            "version": max((table.version for table in self.tables), default=1),
            "tables": [table.to_data() for table in self.tables],
            "files": [asdict(file) for file in self.files],
            "extra": self.extra and asdict(self.extra),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        commit = cls(**_checked(cls, data))
        for what, names in (
            ("table", [table.name for table in commit.tables]),
            ("column family", [table.family for table in commit.tables]),
            ("file", [file.name for file in commit.files]),
        ):
            if len(set(names)) < len(names):
                raise ValueError(f"it lists a {what} twice")
        return commit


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
    id: str | None = None  # the same in the heads that a store's shards prepared together

    @property
    def live_commits(self) -> set[int]:
        return {self.latest, self.explicit or 0, *self.kept.values()}

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        head = cls(**_checked(cls, data))
        if head.rank >= head.world_size or max(head.live_commits) > head.latest:
            raise ValueError("it names a rank or a commit beyond the last")
        return head


def small_file(data: dict[str, Any]) -> FileEntry:
    """The entry of a file that is read whole."""
    file = FileEntry(**fields_of(FileEntry, data))
    if file.size > extra.MAX_BYTES or file.crc32 is None:
        raise ValueError(f"{file.name} is over 1 GiB, or has no checksum")
    return file


def _checkpoint_file(data: dict[str, Any]) -> FileEntry:
    if data["crc32"] is None and "footer_crc32" in data:
        return FooterEntry(**fields_of(FooterEntry, data))
    return small_file(data)


def _checked(record_type: type, data: dict[str, Any]) -> dict[str, Any]:
    return {key: _CHECKS[key](key, value) for key, value in fields_of(record_type, data).items()}


def _optional(check: Check) -> Check:
    return lambda key, value: None if value is None else check(key, value)


_count = partial(checks.integer, low=0, high=2**62)

# A key means the same in a table's state, a commit and a head, so they share these checks.
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(("name", "table_id", "family", "last_token", "store_id"), checks.name),
    **dict.fromkeys(("snapshot_id", "id"), _optional(checks.name)),
    **dict.fromkeys(
        ("rows", "waiting", "words", "learned", "learned_bytes", "number", "latest"), _count
    ),
    **dict.fromkeys(("parent", "explicit"), _optional(_count)),
    # A restored table may start at the highest count, and must still be able to go on.
    **dict.fromkeys(("updates", "revision"), partial(checks.integer, low=0, high=3 * 2**61)),
    **dict.fromkeys(("snapshot_revision", "token_revision", "oldest_seen"), checks.integer),
    **dict.fromkeys(("change", "words_change"), partial(checks.integer, low=0, high=_MAX_CHANGE)),
    "bases": lambda _, bases: {
        checks.integer("chain", base["chain"], SLIM, CHAINS[-1]): TrackedBase.from_data(base)
        for base in bases
    },
    "deletions_left": _count,
    **dict.fromkeys(("noted", "words_noted"), partial(checks.integer, low=-1)),
    "snapshot_change": partial(checks.integer, low=-1, high=_MAX_CHANGE),
    "heat_clock": partial(checks.real, at_least=0, at_most=2**31),
    "rank": partial(checks.integer, low=0, high=MAX_SHARDS - 1),
    "world_size": partial(checks.integer, low=1, high=MAX_SHARDS),
    "step": _optional(checks.integer),
    "time": checks.integer,
    **dict.fromkeys(("changed", "converted"), checks.flag),
    "settings": lambda _, settings: TableSettings.from_data(settings),
    "tables": lambda _, tables: tuple(map(TableState.from_data, tables)),
    "files": lambda _, files: tuple(map(_checkpoint_file, files)),
    "extra": _optional(lambda _, file: small_file(file)),
    "kept": lambda key, kept: {checks.name(key, k): _count(key, n) for k, n in kept.items()},
}
