"""Every way in which a program reads a store or a snapshot, as steps that each give an answer."""

import contextlib
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa

import emberstore as es
from emberstore import tools
from emberstore.store.sources import open_source
from emberstore.tiers.runtime import Resources
from torture.damaging import specimens
from torture.damaging.specimens import IDS, TWIN_IDS, WAITING

_TABLES = ("items", "twins", "words")
_PROBES = {
    "items": np.concatenate([IDS, WAITING, IDS[::7] + 3]),
    "twins": TWIN_IDS,
    "words": es.hash_ids([f"word{n}" for n in range(60)]),
}


@dataclass
class Scene:
    folder: Path  # has the copies that the use needs
    tick: Callable[..., None]  # damage may arrive whenever this is called
    now: float = specimens.NOW
    opened: es.Store | None = None
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def store(self) -> es.Store:
        assert self.opened is not None
        return self.opened

    def open(self, name: str = "store", **options: Any) -> None:
        self.opened = es.Store(self.folder / name, clock=lambda: self.now, **options)
        self.cleanup.callback(self.opened.close, commit=False)

    def wait_for_merges(self) -> None:
        if self.opened is not None and not self.opened.closed:
            merger = self.opened._session.engine(healthy=False)._disk._merger
            while merger._busy and not merger._stopped:
                time.sleep(0.001)


class Step(NamedTuple):
    name: str
    call: Callable[[Scene], object]
    changes: bool = False  # if so, nothing follows its failure


class Use(NamedTuple):
    name: str
    harmed: str  # "store" or "chain"
    steps: list[Step]
    writes: str | None = None  # the store that it may change


def digest(value: Any) -> int:
    if isinstance(value, pa.Table):
        columns = [column.combine_chunks() for column in value.sort_by("id").columns]
        flat = [c.flatten() if pa.types.is_fixed_size_list(c.type) else c for c in columns]
        return zlib.crc32(b"".join(column.to_numpy().tobytes() for column in flat))
    return zlib.crc32(np.ascontiguousarray(value).tobytes())


def state_of(store: es.Store) -> object:
    tables = {name: digest(table.scan().read_all()) for name, table in store.tables.items()}
    return store.step, store.extra, tables


def _saved_state(path: Path) -> object:
    with open_source(path) as source:
        state: list[object] = [source.step]
        for stream in map(source.stream, source.tables):
            chunks, schema = list(stream.chunks), stream.info.settings.layout.schema
            state += [digest(np.concatenate([c.rows[n] for c in chunks])) for n in schema.names]
            state += [digest(np.concatenate([c.counters["count"] for c in chunks]))]
            state += [word for batch in stream.words for word in batch.to_pylist()]
        return state


def _lookup(name: str, scene: Scene) -> object:
    return digest(scene.store[name].lookup(_PROBES[name], train=False))


def _scan(name: str, scene: Scene) -> object:
    return digest(scene.store[name].scan().read_all())


def _open_without_memory_for_indexes(scene: Scene) -> None:
    scene.cleanup.enter_context(mock.patch.object(Resources, "index_bytes", 0))
    scene.open(read_only=True)


def _prefetched(scene: Scene) -> object:
    scene.store["items"].prefetch(IDS[::3])
    return digest(scene.store["items"].lookup(IDS[::3], train=False))


def _expire(scene: Scene) -> object:
    scene.now += 1000
    scene.store["items"].touch(IDS[::30])
    # The files of the first have a time index, and those of the second have none.
    return [scene.store.table(name, max_cold_secs=10).evict() for name in ("items", "twins")]


def _add_rows(offset: int, scene: Scene) -> None:
    """New ids between the old ones: filters answer for them, so only a merge reads the files."""
    ids = IDS[::3] + 3 + 4 * offset
    scene.store["items"].assign(ids, np.ones((len(ids), 4)))
    scene.store.commit()
    scene.wait_for_merges()


def _train_beside(scene: Scene) -> None:
    with es.Store(scene.folder / "store", clock=specimens.clock) as writer:
        writer["twins"].assign(TWIN_IDS, np.ones((len(TWIN_IDS), 4)))


def _snapshot(scene: Scene) -> object:
    scene.store.snapshot(scene.folder / "out", progress=scene.tick)
    return _saved_state(scene.folder / "out")


def _merge(scene: Scene) -> object:
    tools.merge(scene.folder / "chain/2", scene.folder / "out", progress=scene.tick)
    return _saved_state(scene.folder / "out")


def _export(source: str, name: str, scene: Scene) -> object:
    out = scene.folder / f"{name}.arrow"
    options: Any = {"table": name, "with_state": True, "progress": scene.tick}
    try:
        tools.export_table(scene.folder / source, out, **options)
    except es.CorruptionError:
        assert not out.exists()
        raise
    return pa.ipc.open_file(out.read_bytes()).read_all().combine_chunks()


def _inspect(source: str, scene: Scene) -> object:
    return tools.inspect(scene.folder / source, progress=scene.tick).tables


def _verify(source: str, scene: Scene) -> object:
    result = tools.verify(scene.folder / source)
    if not result.ok:
        raise es.CorruptionError(result.problems[0])
    return result.rows


def _restore(scene: Scene) -> None:
    scene.store.restore(scene.folder / "chain/2", progress=scene.tick)


def _opening(name: str = "store", **options: Any) -> Step:
    return Step("open", lambda scene: scene.open(name, **options), changes=True)


def _changing(name: str, call: Callable[[es.Store], object]) -> Step:
    return Step(name, lambda scene: call(scene.store), changes=True)


def _tools(harmed: str, source: str) -> list[Use]:
    exports = [Step("export", partial(_export, source, name)) for name in _TABLES]
    return [
        Use("verify", harmed, [Step("verify", partial(_verify, source))]),
        Use("export", harmed, [*exports, Step("inspect", partial(_inspect, source))]),
    ]


_READS = [
    Step("describe", lambda s: (s.store.step, s.store.extra, [len(s.store[n]) for n in _TABLES])),
    *(Step(f"lookup of {name}", partial(_lookup, name)) for name in _TABLES),
    *(Step(f"scan of {name}", partial(_scan, name)) for name in _TABLES),
]
_OTHER_READS = [
    Step("contains", lambda scene: digest(scene.store["items"].contains(_PROBES["items"]))),
    Step("rows", lambda scene: digest(scene.store["twins"].rows(TWIN_IDS))),
    Step("prefetch", _prefetched),
]
_COMMIT = _changing("commit", lambda store: store.commit(9))
_COMPACT = _changing("compact", lambda store: store.compact())
_TRAINING = [
    _changing("training lookup", lambda store: digest(store["items"].lookup(_PROBES["items"]))),
    _changing("update", lambda store: store["items"].update(IDS[::5], np.ones((len(IDS) // 5, 4)))),
    _changing("training lookup", lambda store: digest(store["twins"].lookup(TWIN_IDS[::2]))),
    _changing("delete", lambda store: store["items"].delete(IDS[::9])),
    _COMMIT,
]
_ROLLBACKS = [
    *(_changing("rollback to best", lambda store: store.rollback("best")), *_READS),
    *(_changing("rollback", lambda store: store.rollback()), *_READS[:3], _COMMIT),
]
_MERGES = [Step("commit and merge", partial(_add_rows, n), changes=True) for n in range(3)]
_REFRESH = [
    *(_READS[2], Step("a writer's commit", _train_beside, changes=True)),
    *(_changing("refresh", lambda store: store.refresh()), *_READS[:3]),
]
_RESTORE = [Step("restore", _restore, changes=True), _READS[0], _READS[1], _COMMIT]

USES = [
    Use("writer", "store", [_opening(), *_READS, *_OTHER_READS], "store"),
    Use("reader", "store", [_opening(read_only=True), *_OTHER_READS, *_READS]),
    Use("direct reader", "store", [_opening(read_only=True, direct_io=True), *_READS[1:3]]),
    Use("refresh", "store", [_opening(read_only=True), *_REFRESH], "store"),
    Use("paged reader", "store", [Step("open", _open_without_memory_for_indexes, True), *_READS]),
    Use("kept reader", "store", [_opening(read_only=True, at="best"), *_READS]),
    Use("trainer", "store", [_opening(), *_TRAINING, *_READS[1:3], _COMMIT], "store"),
    Use("expiry", "store", [_opening(), Step("evict", _expire, changes=True), _COMMIT], "store"),
    Use("rollback", "store", [_opening(), *_ROLLBACKS], "store"),
    Use("merges", "store", [_opening(), *_MERGES, _COMMIT], "store"),
    Use("compaction", "store", [_opening(), _COMPACT, *_READS[1:3], _COMMIT], "store"),
    Use("snapshot", "store", [_opening(), Step("snapshot", _snapshot, changes=True)], "store"),
    *_tools("store", "store"),
    Use("restore", "chain", [_opening(), *_RESTORE], "store"),
    Use("restore in place", "chain", [_opening("follower"), *_RESTORE], "follower"),
    Use("merge", "chain", [Step("merge", _merge)]),
    *_tools("chain", "chain/2"),
]
