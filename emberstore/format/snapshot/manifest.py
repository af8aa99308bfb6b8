"""What a snapshot's manifest says. It is untrusted, so every field is checked as it is read."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from emberstore._base import checks
from emberstore._base.files import FileEntry, new_id
from emberstore.errors import CorruptionError, NotAStoreError
from emberstore.format import envelope
from emberstore.format.envelope import fields_of
from emberstore.format.manifest import FULL, SLIM, small_file
from emberstore.format.precision import CODE_BITS, DTYPES
from emberstore.format.settings import TableSettings
from emberstore.format.shards import MAX_SHARDS
from emberstore.format.streams import TableInfo
from emberstore.format.words import LEARNED_SCHEMA, WORDS_SCHEMA

MANIFEST = "manifest.msgpack"
UNFINISHED_SUFFIX = ".emberstore-partial"
MAX_FILE_BYTES = 128 << 20  # a file is checked and read in one piece
LEARNED_KINDS = ("learned", "forgotten")
KINDS = ("rows", "counters", "deleted", "words", *LEARNED_KINDS)


class Form(NamedTuple):
    """The arguments of `Store.snapshot` in which a delta matches its base."""

    with_state: bool = True
    dtype: str | None = None  # None if each table has its own

    @property
    def chain(self) -> int:
        return FULL if self.with_state else SLIM

    def settings_for(self, live: TableSettings) -> TableSettings:
        return live.in_precision(self.dtype, with_state=self.with_state)

    def check(self) -> Self:
        if self.dtype not in (None, *DTYPES):
            raise ValueError(f"dtype is {checks.show(self.dtype)}")
        if checks.flag("with_state", self.with_state) and self.dtype in CODE_BITS:
            raise ValueError(f'dtype="{self.dtype}" is for serving, and needs with_state=False')
        return self


def schema_of(kind: str, settings: TableSettings, form: Form) -> pa.Schema:
    rows = settings.layout.schema
    slim = pa.schema([field for field in rows if field.name not in ("count", "last_seen")])
    return {
        "rows": rows if form.with_state else slim,
        "counters": pa.schema([rows.field(name) for name in ("id", "count", "last_seen")]),
        "deleted": pa.schema([rows.field("id")]),
        "words": WORDS_SCHEMA,
        "learned": LEARNED_SCHEMA if form.with_state else WORDS_SCHEMA,
        "forgotten": pa.schema([rows.field("id")]),
    }[kind]


@dataclass(frozen=True)
class ArrowFile(FileEntry):
    kind: str
    rows: int
    rank: int = 0  # whose ids it holds

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("a file's size", self.size, 0, MAX_FILE_BYTES)
        checks.integer("a file's rows", self.rows, 0, self.size // 8)
        checks.integer("a file's rank", self.rank, 0, 0 if self.kind == "words" else MAX_SHARDS)
        if self.kind not in KINDS or self.crc32 is None:
            raise ValueError(f"{self.name} needs a checksum and one of the kinds {KINDS}")


@dataclass(frozen=True)
class SavedTable:
    info: TableInfo  # the whole table's, in a delta too
    whole: bool  # if not, the files hold only the changes since the base
    files: tuple[ArrowFile, ...]
    all_learned: bool = True  # as `whole`, for its learned words

    @property
    def has_learned(self) -> bool:
        return self.info.learned > 0 or any(file.kind in LEARNED_KINDS for file in self.files)

    def files_of(self, kind: str, rank: int = 0) -> list[ArrowFile]:
        return [file for file in self.files if file.kind == kind and file.rank == rank]

    def to_data(self) -> dict[str, Any]:
        return vars(self.info) | {
            "settings": self.info.settings.to_data(),
            "whole": self.whole,
            "all_learned": self.all_learned,
            "files": [asdict(file) for file in self.files],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        rows, waiting, words, updates = (
            checks.integer(key, data[key], 0, 2**62)
            for key in ("rows", "waiting", "words", "updates")
        )
        info = TableInfo(
            checks.name("a table's name", data["name"]),
            checks.name("a table's id", data["table_id"]),
            TableSettings.from_data(data["settings"]),
            *(rows, waiting, words, updates),
            checks.name("a table's token", data["token"]),
            checks.integer("learned", data.get("learned", 0), 0, 2**62),
        )
        files = tuple(ArrowFile(**fields_of(ArrowFile, file)) for file in data["files"])
        whole = checks.flag("whole", data["whole"])
        all_learned = checks.flag("all_learned", data.get("all_learned", True))
        if whole and not all_learned:
            raise ValueError(f"table {info.name!r} is whole, but its learned words are not")
        return cls(info, whole, files, all_learned)


@dataclass(frozen=True)
class Base:
    id: str
    path: str  # from the folder that holds the delta; only a hint, since the id must match

    def __post_init__(self) -> None:
        checks.name("the base's id", self.id)
        if not isinstance(self.path, str) or not 0 < len(self.path) < 4096 or "\0" in self.path:
            raise ValueError(f"the base's path is {checks.show(self.path)}")
        if Path(self.path).is_absolute():
            raise ValueError("the base's path must be relative")


@dataclass(frozen=True)
class Manifest:
    KIND: ClassVar[str] = "emberstore.snapshot"

    store_id: str
    time: int  # by the store's clock
    step: int | None
    id: str = field(default_factory=new_id)
    world_size: int = 1  # the number of ranks that wrote it
    base: Base | None = None
    dropped: tuple[str, ...] = ()  # tables of the chain's earlier snapshots that are gone
    left_out: tuple[str, ...] = ()  # their other tables, which a later delta may find gone
    extra: FileEntry | None = None
    tables: dict[str, SavedTable] = field(default_factory=dict)
    form: Form = Form()  # noqa: RUF009 (a tuple cannot change)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if folder.resolve().name.endswith(UNFINISHED_SUFFIX):
            raise CorruptionError(f"{folder} is a snapshot that was never finished; remove it")
        if not (folder / MANIFEST).exists() and not any(folder.glob("*.arrow")):
            raise NotAStoreError(f"there is no snapshot at {folder}")
        return envelope.read(folder / MANIFEST, cls.KIND, cls.from_data)

    @property
    def files(self) -> list[FileEntry]:
        files: list[FileEntry] = [file for table in self.tables.values() for file in table.files]
        return [*files, self.extra] if self.extra else files

    def to_data(self) -> dict[str, Any]:
        versions = [2 if t.has_learned else t.info.settings.version for t in self.tables.values()]
        # A reader of version 1 would write a delta of another form on this snapshot.
        form = {} if self.form == Form() else {"version": 2, **self.form._asdict()}
        return {key: value for key, value in vars(self).items() if key != "form"} | {
            "version": max(versions, default=1),
            **form,
            "base": self.base and asdict(self.base),
            "extra": self.extra and asdict(self.extra),
            "tables": [table.to_data() for table in self.tables.values()],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        tables = [SavedTable.from_data(table) for table in data["tables"]]
        manifest = cls(
            store_id=checks.name("the store's id", data["store_id"]),
            time=math.floor(checks.real("time", data["time"], at_least=-1e18, at_most=1e18)),
            step=None if data["step"] is None else checks.integer("step", data["step"]),
            id=checks.name("id", data["id"]),
            world_size=checks.integer("world_size", data["world_size"], 1, MAX_SHARDS),
            base=None if data["base"] is None else Base(**fields_of(Base, data["base"])),
            dropped=tuple(checks.name("a dropped table", name) for name in data["dropped"]),
            left_out=tuple(checks.name("a table", name) for name in data["left_out"]),
            extra=None if data["extra"] is None else small_file(data["extra"]),
            tables={table.info.name: table for table in tables},
            form=Form(data.get("with_state", True), data.get("dtype")).check(),
        )
        if not manifest.form.with_state and any(
            table.info.waiting or table.info.settings.state for table in tables
        ):
            raise ValueError("it is without state, but lists counters or an optimizer's state")
        if len({*manifest.tables, *manifest.dropped}) < len(tables) + len(manifest.dropped):
            raise ValueError("it lists a table twice")
        if len({file.name for file in manifest.files}) < len(manifest.files):
            raise ValueError("it lists a file twice")
        if any(file.rank >= manifest.world_size for table in tables for file in table.files):
            raise ValueError("it lists a file of a rank that it does not have")
        if manifest.base is None and not all(table.whole for table in tables):
            raise ValueError("it holds changes, but names no base")
        return manifest
