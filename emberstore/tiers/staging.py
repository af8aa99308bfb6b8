"""A folder that appears whole or not at all, and never in place of another."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from emberstore._base.files import storage_errors, sync_way_to
from emberstore._base.folders import draft_folder
from emberstore.format.snapshot.manifest import UNFINISHED_SUFFIX


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, which takes its name if the block ends well."""
    _refuse_taken(path)
    with storage_errors(f"write {path}"):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
    with (
        storage_errors(f"write {path}", but=(FileExistsError,)),
        draft_folder(path.parent, ".", UNFINISHED_SUFFIX) as draft,
    ):
        yield draft
        _refuse_taken(path)
        draft.rename(path)  # fails if a folder with files in it has just taken the name
        sync_way_to(path)


def _refuse_taken(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(errno.EEXIST, "A snapshot never overwrites anything", str(path))
