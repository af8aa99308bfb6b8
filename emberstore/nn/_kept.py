"""The kept commits behind the checkpoints that a trainer writes as files.

A commit is made before its checkpoint is written, and released only after that is gone, so a kill
never leaves a checkpoint without its rows. All that is known of a commit is in its name:

    checkpoint.<hash of the folder>.<hash of the file's name>.<random>

So any later run that uses the folder can tell which commits nothing there names any more.
"""

import hashlib
import re
from collections.abc import Callable, Iterable

from emberstore._base import checks
from emberstore._base.files import new_id
from emberstore.nn import _sharded
from emberstore.store import peek
from emberstore.store.store import Store

NAME = re.compile(r"checkpoint\.[0-9a-f]{12}\.[0-9a-f]{12}\.[0-9a-f]{16}")
_START = "checkpoint.start"


def checked_store(store: object) -> Store:
    if not isinstance(store, Store):
        raise TypeError(f"store must be a Store or a ShardedStore, not {checks.show(store)}")
    return store


def prefix_for(folder: str, file: str | None = None) -> str:
    parts = (folder,) if file is None else (folder, file)
    hashes = (hashlib.sha256(part.encode(errors="replace")).hexdigest()[:12] for part in parts)
    return f"checkpoint.{'.'.join(hashes)}."


def commit(store: Store, folder: str, file: str, step: int) -> str:
    """Make the commit for a checkpoint that is about to be written, and return its name."""
    name = _sharded.from_first(store, lambda: prefix_for(folder, file) + new_id()[:16])
    store.commit(step, keep=name)
    return name


def release(store: Store, choose: Callable[[], Iterable[str]]) -> None:
    """Release the commits that `choose` names on rank 0, which sees the files."""
    for name in _sharded.from_first(store, lambda: sorted(choose())):
        store.release(name)


def roll_back(store: Store, name: str, checkpoint: object) -> None:
    if name not in store.kept:
        raise ValueError(
            f"the rows of the checkpoint {checkpoint} are not in the store at {store.path}. It "
            "belongs to another store, or was moved out of its folder, which released them"
        )
    if not store.read_only:
        store.rollback(name)
    elif peek.of_commit(store, name, with_extra=False).tokens != peek.tokens_of(store):
        raise ValueError(
            f"a read-only store cannot roll back to the rows of {checkpoint}; open it with "
            f"at={name!r}"
        )


def begin_run(store: Store) -> None:
    """Start a run that resumes from nothing, and keep its first rows until `end_start`.

    A kill between a run's first commit and its first file leaves trained rows with no checkpoint.
    The next run starts its dense weights anew, and so the rows must go back as well.
    """
    if store.read_only:
        return
    if _START in store.kept:
        start, now = peek.of_commit(store, _START, with_extra=False), peek.tokens_of(store)
        for name in filter(NAME.fullmatch, store.kept):
            later = peek.of_commit(store, name, with_extra=False)
            is_later = (later.number or 0) > (start.number or 0)
            if is_later and later.tokens == now and start.tokens.keys() == now.keys():
                store.rollback(_START)
                break
    store.commit(keep=_START)


def end_start(store: Store) -> None:
    """Call once the run has a whole checkpoint, or is over."""
    if not store.read_only and _START in store.kept:
        store.release(_START)
