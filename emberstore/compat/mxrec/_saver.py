"""Saving tables by step, as snapshots."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.compat.mxrec._tables import BaseEmbeddingTable, checked_table
from emberstore.format.snapshot.manifest import Manifest

_PREFIX = "sparse-"


class EmbeddingTableSaver:
    """Each step is a snapshot in the folder `<save_path>/sparse-<global_step>`."""

    def __init__(self, emb_tables: Iterable[BaseEmbeddingTable]) -> None:
        if not isinstance(emb_tables, Iterable) or isinstance(emb_tables, str):
            raise TypeError(f"emb_tables must be a list of tables, not {checks.show(emb_tables)}")
        self.emb_tables = [checked_table("each of emb_tables", table) for table in emb_tables]
        if not self.emb_tables:
            raise ValueError("emb_tables is empty; make the saver after the tables")
        self._runtime = self.emb_tables[0]._runtime

    def save(
        self, sess: tf.compat.v1.Session, save_path: str | os.PathLike[str], global_step: int
    ) -> None:
        """Delete the cold ids, write the snapshot, and commit a store that has a path."""
        folder, store = _folder(sess, save_path, global_step), self._runtime.store
        if folder.is_dir() and any(folder.iterdir()):  # This must come before any id is deleted.
            raise FileExistsError(errno.EEXIST, "A saved step is never overwritten", str(folder))
        if not store.read_only:
            for table in self.emb_tables:
                table.table.evict()
        store.snapshot(folder, tables=[table.name for table in self.emb_tables], track=False)
        if self._runtime.durable:
            store.commit(step=global_step)

    def load(
        self, sess: tf.compat.v1.Session, save_path: str | os.PathLike[str], global_step: int
    ) -> None:
        """Replace the tables' rows, counts and optimizer state: of all tables, or of none."""
        folder = _folder(sess, save_path, global_step)
        self._require_saved(folder)
        self._runtime.store.restore(folder, tables=[table.name for table in self.emb_tables])
        for table in self.emb_tables:
            table._declare()  # The program's settings win over the snapshot's.

    def _require_saved(self, folder: Path) -> None:
        if not folder.exists():
            steps = [each.name.removeprefix(_PREFIX) for each in folder.parent.glob(f"{_PREFIX}*")]
            found = sorted(int(step) for step in steps if step.isdecimal())
            raise FileNotFoundError(
                errno.ENOENT, f"That step was not saved; the saved steps are {found}", str(folder)
            )
        with storage_errors(f"read {folder}"):
            saved = Manifest.read(folder).tables
        for table in self.emb_tables:
            if table.name not in saved:
                raise ValueError(f"{folder} has no table {table.name!r}, only {list(saved)}")
            settings = saved[table.name].info.settings
            if settings.dim != table.dim or settings.layout.wide.dtype != "float32":
                raise ValueError(
                    f"table {table.name!r} has dimension {table.dim} and float32, but in {folder} "
                    f"it has {settings.dim} and {settings.dtype}"
                )


def _folder(sess: object, save_path: object, global_step: object) -> Path:
    if not callable(getattr(sess, "run", None)):  # A MonitoredSession is not a Session.
        raise TypeError(f"sess must be a TensorFlow session, not {checks.show(sess)}")
    step = checks.integer("global_step", global_step, 0, 2**32 - 1)
    return checks.path("save_path", save_path) / f"{_PREFIX}{step}"
