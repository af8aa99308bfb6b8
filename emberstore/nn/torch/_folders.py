"""Checkpoints that another library writes as folders, each with a kept commit of its rows."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from emberstore._base import checks
from emberstore._base.files import make_folders, remove_tree, sync, write_synced
from emberstore.errors import CorruptionError
from emberstore.nn import _kept, _sharded
from emberstore.store.store import Store

_WHOLE, _UNFINISHED = "emberstore.json", "emberstore.unfinished"


class _Entry(NamedTuple):
    order: int
    folder: Path
    step: int
    commit: str


class CheckpointFolders:
    """A folder of checkpoints at `path`, for Accelerate or `torch.distributed.checkpoint` to write.

    Each has a kept commit of `store`, and counts only once it is whole. With `keep`, only that many
    of the newest stay. Over a sharded store all ranks make each call, and share `path`.
    """

    def __init__(
        self, store: Store, path: str | os.PathLike[str], *, keep: int | None = None
    ) -> None:
        self._store, self._path = _kept.checked_store(store), checks.path("path", path).resolve()
        self._keep = None if keep is None else checks.integer("keep", keep, 1)
        self._step: int | None = None

    @property
    def step(self) -> int | None:
        """The step of the checkpoint that was last resumed from or saved."""
        return self._step

    def resume(self, folder: str | os.PathLike[str] | None = None) -> Path | None:
        """Roll the store back to the newest whole checkpoint, and return its folder to load from.

        It returns None if there is none. Call it before training even then, since it undoes what a
        run that was killed in its first save has left. `folder` chooses another checkpoint.
        """

        def choose() -> tuple[str, int, str] | None:
            entries = self._whole() if folder is None else [_read(checks.path("folder", folder))]
            return (str(entries[-1].folder), *entries[-1][2:]) if entries else None

        if (chosen := _sharded.from_first(self._store, choose)) is None:
            _kept.begin_run(self._store)
            return None
        path, step, commit = chosen
        _kept.roll_back(self._store, commit, path)
        _kept.end_start(self._store)
        self._step = step
        return Path(path)

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Commit the store at `step`, and give a new folder for the `with` block to save in.

        The checkpoint counts once the block has ended without an error.
        """
        store = self._store
        commit = _kept.commit(store, str(self._path), "", step := checks.integer("step", step))
        folder = Path(_sharded.from_first(store, lambda: str(self._begin(step, commit))))
        with _sharded.sharing_refusal([store]):
            yield folder
        _sharded.from_first(store, lambda: _finish(folder))
        self._step = step
        _kept.end_start(store)
        _kept.release(store, self._tidy)

    def _whole(self) -> list[_Entry]:
        """From the oldest to the newest."""
        return sorted(_read(marker.parent) for marker in self._path.glob(f"*/{_WHOLE}"))

    def _begin(self, step: int, commit: str) -> Path:
        self._remove_unfinished()
        order = max((entry.order for entry in self._whole()), default=0) + 1
        folder = self._path / f"step-{step}"
        if folder.exists() and any(folder.iterdir()):  # The older one stays until this is whole.
            folder = self._path / f"step-{step}.{order}"
        make_folders(folder)
        entry = {"order": order, "step": step, "commit": commit}
        write_synced(folder / _UNFINISHED, json.dumps(entry).encode())
        return folder

    def _tidy(self) -> list[str]:
        """Remove the checkpoints beyond `keep`, and return the commits that none names."""
        for entry in self._whole()[: -self._keep] if self._keep else ():
            os.replace(entry.folder / _WHOLE, entry.folder / _UNFINISHED)
            sync(entry.folder)
        self._remove_unfinished()
        named, prefix = {entry.commit for entry in self._whole()}, _kept.prefix_for(str(self._path))
        return [name for name in self._store.kept if name.startswith(prefix) and name not in named]

    def _remove_unfinished(self) -> None:
        for marker in list(self._path.glob(f"*/{_UNFINISHED}")):
            for part in set(marker.parent.iterdir()) - {marker}:  # The marker goes last.
                remove_tree(part) if part.is_dir() and not part.is_symlink() else part.unlink()
            remove_tree(marker.parent)


def _finish(folder: Path) -> None:
    parts = [part for part in folder.rglob("*") if part.name != _UNFINISHED]
    if not parts:
        raise ValueError(
            f"nothing was saved in {folder}. Pass that folder to the call that saves, and turn off "
            "Accelerate's automatic_checkpoint_naming"
        )
    for part in (*parts, folder):
        sync(part)
    os.replace(folder / _UNFINISHED, folder / _WHOLE)
    sync(folder)
    sync(folder.parent)


def _read(folder: Path) -> _Entry:
    try:
        entry = json.loads((folder / _WHOLE).read_bytes())
        return _Entry(int(entry["order"]), folder, int(entry["step"]), str(entry["commit"]))
    except FileNotFoundError:
        raise ValueError(f"{folder} is not a whole checkpoint of CheckpointFolders") from None
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptionError(f"{folder / _WHOLE} is damaged: {error!r}") from None
