"""Where a stress run may write: a folder with nothing of the user's in it, and room enough."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from emberstore._base.files import storage_errors
from emberstore._base.folders import Scratch
from emberstore.errors import StorageError
from emberstore.tools.stressing.history import EVENT
from emberstore.tools.stressing.options import StressOptions

_KEY_BYTES = 24  # with RocksDB's framing, index and filter
_COPIES = 3  # the table, a compaction's output, and the last commit's files
_SLACK_BYTES = 64 << 20


def needed_bytes(options: StressOptions) -> int:
    """An estimate of the most that a run has on disk at once."""
    updates = options.steps * min(options.batch, options.rows)
    records = _COPIES * options.rows + min(options.rows, updates)  # some in two versions
    return records * (options._record_bytes + _KEY_BYTES) + updates * EVENT.itemsize + _SLACK_BYTES


@contextlib.contextmanager
def store_folder(path: Path | None, options: StressOptions) -> Iterator[Path]:
    """`path`, which stays, or else a scratch folder."""
    if path is None:
        with scratch_folder() as folder:  # first, since it removes what a killed run left
            _require_room(Path(tempfile.gettempdir()), needed_bytes(options))
            yield folder
        return
    if path.exists() and not (path.is_dir() and _is_empty(path)):
        raise ValueError(f"path must be a new or empty folder, and {path} is not; it is untouched")
    _require_room(next(p for p in (path, *path.parents) if p.exists()), needed_bytes(options))
    with storage_errors(f"make {path}"):
        path.mkdir(parents=True, exist_ok=True)
    yield path


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    scratch = Scratch(parent)
    try:
        with storage_errors(f"make {scratch.folder}"):
            scratch.folder.mkdir()
        yield scratch.folder
    finally:
        scratch.remove()


def _is_empty(folder: Path) -> bool:
    return all(entry.name == "lost+found" for entry in folder.iterdir())


def _require_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StorageError(
            f"this run may need {needed / 2**30:,.2f} GiB of disk, and {folder} has "
            f"{free / 2**30:,.2f} GiB free; ask for fewer rows or steps, or choose another path"
        )
