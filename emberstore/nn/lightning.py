"""A Lightning callback that gives each checkpoint its rows. See docs/trainers.md."""

import contextlib
import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from emberstore.nn._frameworks import require

require("lightning")

import lightning.pytorch as pl  # noqa: E402
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol, get_filesystem  # noqa: E402

from emberstore._base.files import sync  # noqa: E402
from emberstore.nn import _kept, _sharded  # noqa: E402
from emberstore.store.store import Store  # noqa: E402

__all__ = ["StoreCheckpoints"]

_KEY = "emberstore.commits"  # in a checkpoint: the name of a kept commit for each store


class StoreCheckpoints(pl.Callback):
    """Keeps a commit of `store` for each checkpoint that the trainer saves.

    Loading a checkpoint rolls the store back to its commit, which is released once the file is
    gone or replaced. `store` may be a function that gives the store, for one that is opened only
    after Lightning has started its ranks.
    """

    def __init__(self, store: Store | Callable[[], Store]) -> None:
        self._given = store if callable(store) else _kept.checked_store(store)
        self._trainer: pl.Trainer | None = None
        self._saving: str | None = None
        self._unseen: list[str] = []  # commits of this run whose files may be under way
        self._folders: set[str] = set()
        self._contents: dict[str, tuple[object, set[str] | None]] = {}  # by path, with its version

    @property
    def store(self) -> Store:
        """The store whose rows go with the checkpoints."""
        if callable(self._given):
            self._given = _kept.checked_store(self._given())
        return self._given

    def rollback(self, path: str | os.PathLike[str]) -> None:
        """Roll the store back to the checkpoint at `path`, as `load_from_checkpoint` needs."""
        names = _sharded.from_first(self.store, lambda: sorted(_names_in(_located(path)) or ()))
        self._roll_back(names, path)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Called by Lightning."""
        if trainer is not self._trainer:
            self._trainer = trainer
            self._attach(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Called by Lightning."""
        if trainer.ckpt_path is not None:
            _kept.end_start(self.store)
        elif trainer.checkpoint_callbacks and not trainer.global_step:
            _kept.begin_run(self.store)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Called by Lightning."""
        _kept.end_start(self.store)
        self._release_unused()

    def _attach(self, trainer: Any) -> None:
        """A callback's own hooks are not told a checkpoint's path, are left out for weights alone,
        and hear of a load only after the model has refused it. So these methods are wrapped."""
        strategy, save = trainer.strategy, trainer.save_checkpoint
        write, read = strategy.save_checkpoint, strategy.load_checkpoint
        remove = strategy.remove_checkpoint

        def save_checkpoint(filepath: Any, *arguments: Any, **options: Any) -> None:
            with self._committed(filepath, trainer.global_step):
                save(filepath, *arguments, **options)

        def write_checkpoint(checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
            if self._saving:
                checkpoint.setdefault(_KEY, []).append(self._saving)
            write(checkpoint, *arguments, **options)

        def load_checkpoint(checkpoint_path: Any, *arguments: Any, **options: Any) -> Any:
            checkpoint = read(checkpoint_path, *arguments, **options)
            if _KEY in checkpoint:  # Without it, the layers' tokens decide.
                self._roll_back(checkpoint[_KEY], checkpoint_path)
                self._folders.add(posixpath.dirname(_located(checkpoint_path)))
            return checkpoint

        def remove_checkpoint(filepath: Any) -> None:
            remove(filepath)
            self._release_unused()

        trainer.save_checkpoint, strategy.save_checkpoint = save_checkpoint, write_checkpoint
        strategy.load_checkpoint, strategy.remove_checkpoint = load_checkpoint, remove_checkpoint

    @contextlib.contextmanager
    def _committed(self, filepath: Any, step: int) -> Iterator[None]:
        if self.store.read_only:
            yield
            return
        folder, file = posixpath.split(path := _located(filepath))
        self._saving = name = _kept.commit(self.store, folder, file, step)
        self._folders.add(folder)
        self._contents.pop(path, None)
        try:
            yield
        finally:
            self._saving = None
        self._unseen.append(name)
        self._release_unused()
        _kept.end_start(self.store)

    def _roll_back(self, names: list[str], path: object) -> None:
        if not names:
            raise ValueError(f"{path} is not a checkpoint that was saved with StoreCheckpoints")
        name = next((name for name in names if name in self.store.kept), names[0])
        _kept.roll_back(self.store, name, path)

    def _release_unused(self) -> None:
        if not self.store.read_only:
            _kept.release(self.store, self._unused)

    def _unused(self) -> set[str]:
        kept, unused = self.store.kept, set[str]()
        for folder in self._folders:
            unused.update(name for name in kept if name.startswith(_kept.prefix_for(folder)))
        for folder in self._folders:
            for file, names in self._listing(folder):
                if names is None:  # It cannot be read, so it may hold any commit made for it.
                    names = {n for n in kept if n.startswith(_kept.prefix_for(folder, file))}
                elif seen := [i for i, name in enumerate(self._unseen) if name in names]:
                    del self._unseen[: seen[-1] + 1]  # Files are written in order.
                unused -= names
        return unused - set(self._unseen)

    def _listing(self, folder: str) -> Iterator[tuple[str, set[str] | None]]:
        """Each file's name, with the commits that it names."""
        files = get_filesystem(folder)
        for entry in files.ls(folder, detail=True) if files.exists(folder) else ():
            path = posixpath.join(folder, file := posixpath.basename(entry["name"].rstrip("/")))
            if path not in self._contents or self._contents[path][0] != entry:
                self._contents[path] = entry, (names := _names_in(path))
                if names and _is_local_file_protocol(path):
                    # After a power cut, the file that this replaced must not come back.
                    sync(Path(path))
                    sync(Path(folder))
            yield file, self._contents[path][1]


def _located(path: str | os.PathLike[str]) -> str:
    """One spelling for a path or a URL. A link at its end is not followed."""
    if not _is_local_file_protocol(text := os.fspath(path)):
        return text
    local: str = get_filesystem(text)._strip_protocol(text)
    folder, file = os.path.split(os.path.abspath(local))
    return os.path.join(os.path.realpath(folder), file)


def _names_in(path: str) -> set[str] | None:
    """The commits that a checkpoint names, found without unpickling. None if unreadable."""
    files = get_filesystem(path)
    if files.isdir(path):  # Sharded strategies write a folder.
        path = posixpath.join(path, "meta.pt")
    try:
        if not files.isfile(path):
            return None
        with files.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            parts = [archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl")]
    except (OSError, zipfile.BadZipFile):
        return None
    return set(_kept.NAME.findall(b"".join(parts).decode("latin-1")))
