"""A folder that appears whole or not at all, and never in place of another."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from emberstore.format.files import make_folders, storage_errors, sync
from emberstore.format.manifest import new_id
from emberstore.format.snapshot.manifest import UNFINISHED_SUFFIX
from emberstore.tiers.locks import FolderLock


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, which takes its name if the block ends well."""
    _refuse_taken(path)
    with storage_errors(f"write {path}"):
        path = path.resolve()
        make_folders(path.parent)
        _remove_abandoned(path.parent)
        draft = path.parent / f".{new_id()}{UNFINISHED_SUFFIX}"
        draft.mkdir()
        lock = FolderLock.try_take(draft)
    try:
        with storage_errors(f"write {path}"):
            yield draft
        _refuse_taken(path)
        with storage_errors(f"write {path}"):
            draft.rename(path)  # fails if a folder with files in it has just taken the name
            sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if lock:
            lock.release()


def _refuse_taken(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(errno.EEXIST, "A snapshot never overwrites anything", str(path))


def _remove_abandoned(parent: Path) -> None:
    """Drafts whose writers were killed. An empty one may be about to be locked."""
    for draft in parent.glob(f".*{UNFINISHED_SUFFIX}"):
        with contextlib.suppress(OSError):
            if any(draft.iterdir()) and (lock := FolderLock.try_take(draft)):
                shutil.rmtree(draft, ignore_errors=True)
                lock.release()
