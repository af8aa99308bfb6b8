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


class TableSpec(NamedTuple):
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
class _Declared:
    link: Link
    spills: bool
    admission: Admission | None


class Runtime:
    def __init__(self, store: Store) -> None:
        self.store, self.configured = store, False
        self.capacity: int | str = "1GiB"
        self.optimizer: Optimizer | None = None
        self.tables: dict[str, _Declared] = {}
        self._pending: dict[Link, None] = {}

    def link(self, spec: TableSpec) -> Link:
        """The first call with a name declares its table. Later ones may add an entry, or spill."""
        with _LOCK:
            if spec.name not in self.tables:
                self.tables[spec.name] = self._declare(spec)
            declared = self.tables[spec.name]
            _require_agreement(declared, spec)
            if spec.admission and not declared.admission and not self.store.read_only:
                self.store.table(spec.name, admission=spec.admission)
                declared.admission = spec.admission
            if spec.spills and not declared.spills:
                self.store.table(spec.name, capacity=self.capacity)
                declared.spills = True
            return declared.link

    def note_gradient(self, link: Link) -> None:
        with _LOCK:
            self._pending[link] = None

    def discard(self) -> None:
        with _LOCK:
            for link in self._pending:
                link.discard(stepped=True)
            self._pending = {}

    def step(self) -> None:
        """After a backward pass, give one summed step to each table that it reached."""
        with _LOCK:
            if not (links := list(self._pending)):
                return
            try:
                for link in links:
                    if link.table.optimizer is None:  # It is new, or was restored without one.
                        link.table.optimizer = self.optimizer or _default_optimizer()
                Stepper([(link, True) for link in links]).step()
            finally:  # The program cannot clear bad gradients, which would fail every later step.
                self.discard()

    def _declare(self, spec: TableSpec) -> _Declared:
        store, name, is_new = self.store, spec.name, spec.name not in self.store
        settings: dict[str, Any] = {"dim": spec.dim, "dtype": spec.dtype}
        if not is_new and store[name].dtype == spec.dtype:  # It may be stored in a narrower type.
            del settings["dtype"]
        settings["capacity"] = self.capacity if spec.spills else None
        start = _initializers.translate(spec.initializer, spec.rows, spec.dim)
        if not store.read_only:
            settings |= {"initializer": start.rule, "seed": start.seed}
            if spec.admission or not spec.is_test:
                settings["admission"] = spec.admission
            if self.optimizer or is_new:
                settings["optimizer"] = self.optimizer or _default_optimizer()
        table = store.table(name, **settings)
        if is_new and start.pretrained is not None:
            try:
                table.assign(np.arange(len(start.pretrained)), start.pretrained)
            except BaseException:  # The next call would find the table and leave it empty.
                store.drop(name)
                raise
        return _Declared(Link.of(table), spec.spills, spec.admission)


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
        for name, declared in runtime.tables.items():
            if checked.optimizer and not runtime.store.read_only:
                runtime.store.table(name, optimizer=checked.optimizer)
            if checked.capacity and declared.spills:
                runtime.store.table(name, capacity=checked.capacity)
        runtime.capacity = checked.capacity or runtime.capacity
        runtime.optimizer = checked.optimizer or runtime.optimizer
        runtime.configured = True
        return runtime.store


def current(*, training: bool) -> Runtime:
    global _runtime
    with _LOCK:
        _runtime = _runtime or Runtime(Store())
        if _runtime.store.closed:  # A new store would quietly start from empty tables.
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
    chosen = store if store is None or isinstance(store, Store) else checks.path("store", store)
    present = _runtime if _runtime and not _runtime.store.closed else None
    if present and chosen in (None, present.store, present.store.path):
        return present
    if present and present.tables:
        raise RuntimeError(
            f"the tables {list(present.tables)} are in {present.store!r} already. Call configure "
            "before the first sparse_embedding, or close that store first"
        )
    runtime = Runtime(chosen if isinstance(chosen, Store) else Store(chosen))
    if present:
        runtime.capacity, runtime.optimizer = present.capacity, present.optimizer
    return runtime


def _default_optimizer() -> Optimizer:
    return Adagrad(lr=0.05)


def _require_agreement(declared: _Declared, spec: TableSpec) -> None:
    link = declared.link
    if (link.dim, link.dtype.name) != (spec.dim, spec.dtype):
        raise ValueError(
            f"table {spec.name!r} has vectors of {link.dim} {link.dtype.name}, not of "
            f"{spec.dim} {spec.dtype}; use another name"
        )
    if declared.admission and spec.admission not in (None, declared.admission):
        raise ValueError(
            f"table {spec.name!r} admits by {declared.admission}, and cannot also admit by "
            f"{spec.admission}; give all of its lookups the same entry"
        )
