"""A snapshot chain or a store's commit, opened for reading in bulk."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from emberstore._base.files import storage_errors
from emberstore.errors import NotAStoreError
from emberstore.format.snapshot.chain import Chain
from emberstore.format.snapshot.manifest import MANIFEST
from emberstore.format.streams import TableInfo, TableStream
from emberstore.tiers import bulk, store_folder
from emberstore.tiers.engine import Engine
from emberstore.tiers.runtime import Resources


@dataclass(frozen=True)
class Source:
    origin: Chain | Engine
    step: int | None
    time: int  # by the store's clock, when this state was saved
    tables: dict[str, TableInfo]
    stream: Callable[[str], TableStream]

    def require_unsharded(self) -> None:
        if isinstance(self.origin, Engine):
            self.origin.folder.require_unsharded()


def is_store(path: Path) -> bool:
    """True for a store and False for a snapshot, damaged or not. Anything else raises."""
    if (path / store_folder.HEAD).exists() or any(path.glob(f"commits/*/{MANIFEST}")):
        return True
    if (path / MANIFEST).exists() or any(path.glob("*.arrow")):
        return False
    store_folder.refuse_shards(path)
    raise NotAStoreError(f"there is no store or snapshot at {path}")


@contextlib.contextmanager
def open_source(path: Path, commit: int | None = None) -> Iterator[Source]:
    """A store is read at a commit, by default its latest, and may be training meanwhile."""
    if not is_store(path):
        with storage_errors(f"read {path}"):
            chain = Chain(path)
        infos = {name: table.info for name, table in chain.manifest.tables.items()}
        yield Source(chain, chain.manifest.step, chain.manifest.time, infos, chain.stream)
        return
    resources = Resources.checked()
    engine = Engine.open(
        path, resources, create=False, read_only=True, commit=commit, allow_shard=True
    )
    try:
        yield Source(
            engine,
            engine.step,
            engine.origin.time,
            {name: table.state.info for name, table in engine.tables.items()},
            lambda name: bulk.read(engine.tables[name].residency),
        )
    finally:
        engine.close()
