"""Loading kernels by making the calls that use them, on small tables in a scratch store.

A list of kernels and their types would fall out of date, and a store's own tables must not change.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from emberstore._base.folders import Scratch
from emberstore.cache.arena import slot_bytes
from emberstore.cache.parallel import part_size
from emberstore.format.settings import TableSettings
from emberstore.store.coordinator import shared_settings

_IDS = np.arange(1, 257)
_CACHED_ROWS, _BATCH, _BATCHES = 64, 48, 64  # enough for the policy and a budget to hold reviews
_DISK_BUFFER = 1 << 20


def rehearse(
    tables: Iterable[TableSettings], open_store: Callable[..., Any], *, reader: bool, budget: bool
) -> None:
    """`open_store` is the class `Store`, which this module cannot import."""
    if reader:  # its kernels depend on nothing but the type
        tables = [TableSettings(8, dtype=settings.dtype) for settings in tables]
    for settings in {repr(shared_settings(each)): each for each in tables}.values():
        given = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
        del given["state"], given["capacity"]
        options = {"disk_buffer": _DISK_BUFFER, "huge_pages": False}
        if budget:
            row_bytes = slot_bytes(settings.layout.record.itemsize)
            options["memory"] = _DISK_BUFFER + _CACHED_ROWS * row_bytes
        capacity = {} if budget else {"capacity": _CACHED_ROWS}
        with contextlib.ExitStack() as stack:
            stack.callback((scratch := Scratch()).remove)
            writer = stack.enter_context(open_store(scratch.folder, **options))
            table = writer.table("t", **given | {"fallback_id": None}, **capacity)
            table.assign(_IDS, np.zeros((len(_IDS), settings.dim)))
            writer.commit()
            if reader:
                _serve(
                    table, stack.enter_context(open_store(writer.path, read_only=True, **options))
                )
            else:
                _look_up(table)
                _train(table)


def _look_up(table: Any) -> None:
    batches = np.random.default_rng(0).choice(_IDS, (_BATCHES, _BATCH))
    for ids in batches:
        table.lookup(ids, train=False)
    table.pool(batches[0], [0, _BATCH], mode="mean", weights=np.ones(_BATCH), train=False)
    table.lookup(np.resize(_IDS[:2], 2 * part_size(4 * table.dim)), train=False)  # in parts
    table.lookup(_IDS, train=False)


def _serve(written: Any, reader: Any) -> None:
    _look_up(table := reader["t"])
    table.lookup(_IDS[:_BATCH])
    written.delete(_IDS[:1])
    written.assign(_IDS[1:2], np.ones((1, written.dim)))
    written.store.commit()
    reader.refresh()
    table.lookup(_IDS[1:_BATCH])


def _train(table: Any) -> None:
    for start in (0, 1):
        ids = _IDS + len(_IDS) * start + _BATCH
        # The table may have no optimizer or lack a rule's function, and a rule may refuse such ids.
        with contextlib.suppress(ValueError):
            grads = np.zeros_like(table.lookup(ids))
            table.update(ids, grads)
            table.update(ids, grads)
            table.update_pooled(ids, [0, len(ids)], grads[:1], mode="mean")
        table.store.table("t", admission=None)  # it may have kept the initializer from running
    table.store.commit()
    table.store.compact()
