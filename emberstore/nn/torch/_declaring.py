"""Declares the tables of a whole model: all of them, or none."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from emberstore import init
from emberstore._base import checks
from emberstore.nn._kept import checked_store
from emberstore.store.store import Store, Table

_FIXED = {"dim", "dtype", "state_dtype", "reset_optimizer"}  # These cannot be set back.


class Wanted(NamedTuple):
    name: str
    dim: int
    defaults: dict[str, Any]  # for a new table, where the user's settings are silent
    padding_id: int | None = None


def table_name(prefix: object, name: str) -> str:
    """A module's path may have characters that a table's name may not."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {checks.show(prefix)}")
    return checks.name("a table's name", prefix + re.sub(r"[^0-9A-Za-z_.]", "_", name))


def needs_rule(store: Store, name: str, settings: Mapping[str, Any]) -> bool:
    """Whether nothing but the model says how a table's rows start."""
    return "initializer" not in settings and name not in checked_store(store)


def initializer_of(config: Any, *, needed: bool) -> init.Initializer | None:
    """The rule that draws rows as a TorchRec config's `init_fn` does, if there is one."""
    function = config.init_fn
    is_partial = isinstance(function, functools.partial) and not function.args
    inner, options = (function.func, function.keywords) if is_partial else (function, {})
    if inner is torch.nn.init.uniform_:
        return init.Uniform(options.get("a", 0.0), options.get("b", 1.0))
    if inner is torch.nn.init.normal_:
        return init.Normal(options.get("mean", 0.0), options.get("std", 1.0))
    if inner is torch.nn.init.zeros_:
        return init.Constant(0.0)
    if needed:
        raise ValueError(
            f"the init_fn of table {config.name!r} fills a whole matrix, and rows are made one at "
            "a time here. Pass initializer=, with a rule from emberstore.init"
        )
    return None


@contextlib.contextmanager
def declared(
    store: Store, wanted: Sequence[Wanted], settings: Mapping[str, Any]
) -> Iterator[list[Table]]:
    """The tables. If the block raises, new ones are dropped and others get their settings back."""
    if fixed := settings.keys() & {"name", "dim"}:
        raise TypeError(f"{min(fixed)} cannot be set, since it comes from the model")
    names, present = [each.name for each in wanted], checked_store(store).tables
    for each in wanted:
        if names.count(each.name) > 1:
            raise ValueError(
                f"two tables would be named {each.name!r}. Convert their modules in separate "
                "calls, each with include= and a prefix= of its own"
            )
        if each.name in present and present[each.name].dim != each.dim:
            raise ValueError(
                f"table {each.name!r} has dim {present[each.name].dim}, but the model's has "
                f"{each.dim}; use a prefix, or drop the table first"
            )
    tables = {}
    with contextlib.ExitStack() as undo:
        # New tables come first, since they show bad settings and leave nothing to put back.
        for name, dim, defaults, padding_id in sorted(wanted, key=lambda w: w.name in present):
            given = dict(settings)
            if padding_id is not None:
                given["padding_id"] = padding_id
            if store.read_only:  # A reader serves the stored rules.
                given = {key: value for key, value in given.items() if key == "capacity"}
            if old := present.get(name):
                before = {k: getattr(old, k) for k in given.keys() - _FIXED if hasattr(old, k)}
                tables[name] = store.table(name, dim, **given)
                undo.callback(store.table, name, **before)
            else:
                tables[name] = store.table(name, dim, **defaults | given)
                undo.callback(store.drop, name)
        yield [tables[name] for name in names]
        undo.pop_all()
