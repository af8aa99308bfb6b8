"""The store of this process, the tables that `sparse_embedding` has named, and their step."""

import os
import threading
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emberstore._base import checks
from emberstore.admit import Admission
from emberstore.compat.paddle import _initializers
from emberstore.format.settings import TableSettings
from emberstore.nn._link import Link
from emberstore.nn._stepper import Stepper
from emberstore.optim import Adagrad, Optimizer
from emberstore.store.store import Store


class Wanted(NamedTuple):
    """What one call of `sparse_embedding` says of its table."""

    name: str
    rows: int
    dim: int
    dtype: str
    spills: bool
    admission: Admission | None
    initializer: Any
    is_test: bool


@dataclass
class _Named:
    link: Link
    spills: bool
    admission: Admission | None


class Runtime:
    def __init__(self, store: Store) -> None:
        self.store, self.configured = store, False
        self.capacity: int | str = "1GiB"
        self.optimizer: Optimizer | None = None
        self.tables: dict[str, _Named] = {}
        self._due: dict[Link, None] = {}

    def link(self, wanted: Wanted) -> Link:
        """The first call with a name declares its table. Later ones may add an entry, or spill."""
        with _LOCK:
            if wanted.name not in self.tables:
                self.tables[wanted.name] = self._declare(wanted)
            named = self.tables[wanted.name]
            _require_agreement(named, wanted)
            if wanted.admission and not named.admission and not self.store.read_only:
                self.store.table(wanted.name, admission=wanted.admission)
                named.admission = wanted.admission
            if wanted.spills and not named.spills:
                self.store.table(wanted.name, capacity=self.capacity)
                named.spills = True
            return named.link

    def note_gradient(self, link: Link) -> None:
        with _LOCK:
            self._due[link] = None

    def discard(self) -> None:
        with _LOCK:
            for link in self._due:
                link.discard(stepped=True)
            self._due = {}

    def step(self) -> None:
        """At the end of a backward pass: one summed step for each table that it reached."""
        with _LOCK:
            if not (links := list(self._due)):
                return
            try:
                for link in links:
                    if link.table.optimizer is None:  # new, or restored without one
                        link.table.optimizer = self.optimizer or _default_optimizer()
                Stepper([(link, True) for link in links]).step()
            finally:  # the program has no way to clear them, and they would refuse later steps
                self.discard()

    def _declare(self, wanted: Wanted) -> _Named:
        store, name, is_new = self.store, wanted.name, wanted.name not in self.store
        settings: dict[str, Any] = {"dim": wanted.dim, "dtype": wanted.dtype}
        settings["capacity"] = self.capacity if wanted.spills else None
        start = _initializers.translate(wanted.initializer, wanted.rows, wanted.dim)
        if not store.read_only:
            settings |= {"initializer": start.rule, "seed": start.seed}
            if wanted.admission or not wanted.is_test:
                settings["admission"] = wanted.admission
            if self.optimizer or is_new:
                settings["optimizer"] = self.optimizer or _default_optimizer()
        table = store.table(name, **settings)
        if is_new and start.pretrained is not None:
            try:
                table.assign(np.arange(len(start.pretrained)), start.pretrained)
            except BaseException:  # or the next call would find the table, and leave it empty
                store.drop(name)
                raise
        return _Named(Link.of(table), wanted.spills, wanted.admission)


_LOCK = threading.RLock()
_runtime: Runtime | None = None


def configure(
    store: Store | str | os.PathLike[str] | None = None,
    *,
    capacity: int | str | None = None,
    optimizer: Optimizer | None = None,
) -> Store:
    """Choose where the tables live and how they train. Returns the store, to commit or snapshot.

    `store` is a `Store` or its path, and `capacity` the cache of each "SSDSparseTable". What is
    left out stays as it is: at first a scratch store, "1GiB" and `Adagrad(lr=0.05)`.
    """
    global _runtime
    checked = TableSettings(1, capacity=capacity, optimizer=optimizer)
    with _LOCK:
        runtime = _runtime = _with_store(store)
        for name, named in runtime.tables.items():
            if checked.optimizer and not runtime.store.read_only:
                runtime.store.table(name, optimizer=checked.optimizer)
            if checked.capacity and named.spills:
                runtime.store.table(name, capacity=checked.capacity)
        runtime.capacity = checked.capacity or runtime.capacity
        runtime.optimizer = checked.optimizer or runtime.optimizer
        runtime.configured = True
        return runtime.store


def current(*, training: bool) -> Runtime:
    global _runtime
    with _LOCK:
        _runtime = _runtime or Runtime(Store())
        if _runtime.store.closed:  # a new one would quietly start from empty tables
            raise RuntimeError("the tables' store is closed; call configure to open another")
        if training and not _runtime.configured:
            _runtime.configured = True
            warnings.warn(
                "sparse_embedding trains its tables by Adagrad(lr=0.05) in a scratch store, which "
                "is lost at exit. Call emberstore.compat.paddle.configure(path, optimizer=...) "
                "first, and commit the store that it returns",
                stacklevel=4,
            )
        return _runtime


def _with_store(store: Store | str | os.PathLike[str] | None) -> Runtime:
    wanted = store if store is None or isinstance(store, Store) else checks.path("store", store)
    present = _runtime if _runtime and not _runtime.store.closed else None
    if present and wanted in (None, present.store, present.store.path):
        return present
    if present and present.tables:
        raise RuntimeError(
            f"the tables {list(present.tables)} are in {present.store!r} already. Call configure "
            "before the first sparse_embedding, or close that store first"
        )
    runtime = Runtime(wanted if isinstance(wanted, Store) else Store(wanted))
    if present:
        runtime.capacity, runtime.optimizer = present.capacity, present.optimizer
    return runtime


def _default_optimizer() -> Optimizer:
    return Adagrad(lr=0.05)


def _require_agreement(named: _Named, wanted: Wanted) -> None:
    link = named.link
    if (link.dim, link.dtype.name) != (wanted.dim, wanted.dtype):
        raise ValueError(
            f"table {wanted.name!r} has vectors of {link.dim} {link.dtype.name}, not of "
            f"{wanted.dim} {wanted.dtype}; use another name"
        )
    if named.admission and wanted.admission not in (None, named.admission):
        raise ValueError(
            f"table {wanted.name!r} admits by {named.admission}, and cannot also admit by "
            f"{wanted.admission}; give all of its lookups the same entry"
        )
