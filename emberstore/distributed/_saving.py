"""Commits and snapshots that are one moment across all ranks. The caller holds the whole store."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from emberstore._base.files import storage_errors, sync
from emberstore.distributed._calls import Call
from emberstore.distributed._shards import Shards, all_settings
from emberstore.errors import CorruptionError, StorageError
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.manifest import SavedTable
from emberstore.format.streams import Progress
from emberstore.store import snapshots
from emberstore.tiers.engine import CommitRequest, Engine
from emberstore.tiers.staging import staged_folder

_EXTRA_BYTES_PER_ROUND = 8 << 20


def commit(shards: Shards, call: Call, engine: Engine, request: CommitRequest) -> None:
    """See _opening.py for what a death between the two phases leads to."""
    with storage_errors("commit"):
        prepared = engine.prepare(request._replace(head_id=call.nonce))
        shards.decide(call, engine)
        engine.publish(*prepared)


def shared_extra(call: Call, packed: bytes | None) -> bytes | None:
    """Rank 0's extra. Another rank may leave it out, but one that differs would be lost."""
    digests = call.agree(packed and (len(packed), hashlib.sha256(packed).digest()))
    for rank, digest in enumerate(digests):
        if digest not in (None, digests[0]):
            raise ValueError(
                f"a store has one extra, rank 0's, and rank {rank} gave another. Pass it on rank 0 "
                "alone, or the same on all ranks; nothing was committed"
            )
    if digests[0] is None or None not in digests:
        return packed
    data, parts = np.frombuffer(packed or b"", np.uint8), []
    for start in range(0, digests[0][0], _EXTRA_BYTES_PER_ROUND):
        part = data[start : start + _EXTRA_BYTES_PER_ROUND]
        arrays = [[part] if call.shard.rank == 0 and not digest else [] for digest in digests]
        parts += call.exchange(arrays)[0].arrays
    return packed or np.concatenate(parts).tobytes()


def snapshot(
    shards: Shards,
    call: Call,
    engine: Engine,
    path: Path,
    *,
    base_path: Path | None,
    tables: Iterable[str] | None,
    track: bool,
    progress: Progress | None,
) -> None:
    """Rank 0 makes the hidden folder, all write into it, and rank 0 names it."""
    shards.start_clock(call)
    planned, leading = (
        snapshots.plan(engine, path, call.now, base_path, tables),
        not call.shard.rank,
    )
    call.same |= {
        "name": path.name,
        "base": planned.manifest.base and planned.manifest.base.id,
        "tables": [tiers.state.name for tiers in planned.tables],
        "track": track,
        "settings": all_settings(engine),
    }
    with staged_folder(path) if leading else contextlib.nullcontext(path) as made:
        draft = path.resolve().parent / call.agree(made.name)[0]
        if not draft.is_dir():
            raise StorageError(
                f"a snapshot needs a folder that all ranks share, and {path.parent} is not the one "
                "that rank 0 writes to"
            )
        manifest = dataclasses.replace(
            planned.manifest, id=call.nonce, world_size=call.shard.world_size
        )
        with storage_errors(f"write {path}"):
            own = writer.write_tables(draft, planned.streams(progress), call.shard)
            sync(draft)
        by_rank = call.agree([table.to_data() for table in own])
        if leading:
            saved = [_joined(draft, parts) for parts in zip(*by_rank, strict=True)]
            writer.finish(draft, manifest, saved, engine.extra)
    shards.decide(call, engine)
    if track:
        planned._replace(manifest=manifest).track()


def _joined(draft: Path, parts: Sequence[dict[str, object]]) -> SavedTable:
    """One table, from each rank's account of its own files."""
    tables = [SavedTable.from_data(part) for part in parts]
    if len({table.whole for table in tables}) > 1:
        raise CorruptionError(f"the shards of {tables[0].info.name!r} follow different snapshots")
    info = dataclasses.replace(
        tables[0].info,
        rows=sum(table.info.rows for table in tables),
        waiting=sum(table.info.waiting for table in tables),
    )
    files = tuple(file for table in tables for file in table.files)
    for file in files:
        file.check_size(draft)
    return SavedTable(info, tables[0].whole, files)
