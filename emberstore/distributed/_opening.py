"""Bringing all shards to one commit.

A commit is prepared on every rank, with one id in all their next heads, before any rank publishes
it. So if some have published a head and others have not, the others hold it as prepared and can
publish it too. One that no rank has published never happened.
"""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from emberstore._base.files import storage_errors
from emberstore.distributed._calls import Call
from emberstore.errors import CorruptionError, EmberstoreError, NotAStoreError
from emberstore.format import envelope
from emberstore.format.manifest import Head
from emberstore.tiers import store_folder
from emberstore.tiers.engine import Engine
from emberstore.tiers.runtime import Resources
from emberstore.tiers.store_folder import StoreFolder


class _Heads(NamedTuple):
    published: Head
    prepared: Head | None


def open_engine(
    call: Call,
    path: Path,
    resources: Resources,
    *,
    create: bool,
    read_only: bool,
    commit: str | None,
) -> Engine:
    """`path` is this rank's shard."""
    call.same |= {"read_only": read_only, "create": create, "at": commit}
    with storage_errors(f"open {path}"), contextlib.ExitStack() as on_failure:
        folder = None
        if path.is_dir() and store_folder.contents_of(path):
            folder = StoreFolder(path, create=False, read_only=read_only)
            on_failure.callback(folder.close)
            folder.read_head()
        found = call.agree(
            (str(path), bool(folder), [head.to_data() for head in _visible_heads(path, folder)])
        )
        store_id = _check_shards(found, may_create=create and not read_only) or call.nonce
        if folder is None:
            folder = StoreFolder(path, create=True, read_only=False)
            on_failure.callback(folder.close)
            folder.read_head(Head(store_id, *call.shard))
        engine = Engine(folder, resources, choose(call, folder, commit))
        on_failure.pop_all()
    return engine


def choose(call: Call, folder: StoreFolder, wanted: int | str | None) -> int:
    """As `StoreFolder.choose`, in the newest head that all ranks hold."""
    folder.wanted, before = wanted, None
    while True:
        folder.read_head()
        own = _Heads(folder.head, folder.read_prepared_head())
        heads = [
            _Heads(Head.from_data(published), prepared and Head.from_data(prepared))
            for published, prepared in call.agree([head and head.to_data() for head in own])
        ]
        if head := _common(heads, own):
            if not folder.read_only:
                if head is own.prepared:
                    folder.publish(head)
                return folder.number_of(wanted)
            folder.head = head
            number = folder.number_of(wanted)
            if all(held := call.agree(folder.try_hold(number))):
                return number
            problem = f"commit {number} is missing from the shard of rank {held.index(False)}"
        else:
            problem = (
                "the shards have no commit in common: by rank, they are at commits "
                f"{[published.latest for published, _ in heads]}. Some folder is from another "
                "time; put the right one back, or restore a snapshot into a new store"
            )
        if not folder.read_only or heads == before:  # a reader tries again while heads move
            raise CorruptionError(f"cannot open {folder.path.parent}: {problem}")
        before = heads


def _common(heads: list[_Heads], own: _Heads) -> Head | None:
    """This rank's head with the id that some rank has published and all hold."""
    for head_id in dict.fromkeys(published.id for published, _ in heads):
        if all(any(head and head.id == head_id for head in pair) for pair in heads):
            return own.published if own.published.id == head_id else own.prepared
    return None


def _visible_heads(path: Path, folder: StoreFolder | None) -> list[Head]:
    """This rank's head. Without one, those beside it tell a lost shard from a new store."""
    if folder:
        return [folder.head]
    parent = path.parent
    if parent.is_file():
        raise NotAStoreError(f"{parent} is a file, and a store is a folder")
    if not path.name.startswith("shard-"):
        return []  # it is a scratch store
    if (parent / store_folder.HEAD).exists():
        raise NotAStoreError(
            f"{parent} is a store that is not sharded. Open it with emberstore.Store, write a "
            "snapshot, and restore that into a new ShardedStore"
        )
    names = store_folder.contents_of(parent)
    if others := [name for name in names if not name.startswith("shard-")]:
        raise NotAStoreError(
            f"{parent} is not an emberstore store: it holds other files, such as "
            f"{min(others)!r}. Choose a new or empty folder"
        )
    heads = []
    for name in names:
        with contextlib.suppress(EmberstoreError):  # that shard's own rank reports the error
            heads.append(
                envelope.read(parent / name / store_folder.HEAD, Head.KIND, Head.from_data)
            )
    return heads


def _check_shards(found: list[Any], *, may_create: bool) -> str | None:
    """`found` has each rank's path, whether a shard is there, and the heads that it sees.

    Returns the store's id, if it has one yet.
    """
    store_id, committed = None, False
    for rank, (path, present, heads) in enumerate(found):
        for head in map(Head.from_data, heads):
            if head.world_size != len(found):
                raise NotAStoreError(
                    f"{Path(path).parent} has {head.world_size} shards, and the group has "
                    f"{len(found)} ranks. {store_folder.advice_for_shards(Path(path).parent)}"
                )
            if present and head.rank != rank:
                raise CorruptionError(f"{path} holds the shard of rank {head.rank}, not {rank}")
            if head.store_id != (store_id := store_id or head.store_id):
                raise CorruptionError(f"{Path(path).parent} of rank {rank} is of another store")
            committed |= head.latest > 0
    for rank, (path, present, _) in enumerate(found):
        # Before the first commit, a shard may be missing because creation was cut short.
        if not present and committed:
            raise CorruptionError(
                f"the shard of rank {rank} is missing from {path}. Each rank must run where its "
                "shard is; if that is lost, restore a snapshot into a new store"
            )
        if not present and not may_create:
            raise NotAStoreError(f"there is no store at {Path(path).parent} on rank {rank}")
    return store_id
