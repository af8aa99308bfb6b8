"""The store of this process, which `init` opens."""

import itertools
import logging
import os
from dataclasses import dataclass, field
from typing import Any

from emberstore._base import checks
from emberstore.compat.mxrec._config import read_config
from emberstore.compat.mxrec._operations import Operations
from emberstore.store.store import Store


@dataclass
class Runtime:
    operations: Operations
    ranks: int
    durable: bool
    tables: dict[str, Any] = field(default_factory=dict)  # each `StaticEmbTable`, by name
    step_numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    @property
    def store(self) -> Store:
        return self.operations.store


_runtime: Runtime | None = None


def init(toml_path: str | os.PathLike[str], **overrides: Any) -> Store:
    """Open the store that the file's `[emberstore]` section describes, or else a scratch store.

    Under torchrun it is sharded. `overrides` are arguments of `Store`, and win over the file's.
    """
    global _runtime
    if _runtime and not _runtime.store.closed:
        raise RuntimeError("init was called already; to start again, close the store that it gave")
    config = read_config(checks.path("toml_path", toml_path))
    arguments, ranks = config.store | overrides, _ranks()
    if ranks > 1:
        from emberstore.compat.mxrec._ranks import ShardedOperations

        operations: Operations = ShardedOperations(arguments)
    else:
        operations = Operations(Store(**arguments))
    if config.log_level:
        logging.getLogger("emberstore").setLevel(config.log_level)
    durable = arguments.get("path") is not None and not operations.store.read_only
    _runtime = Runtime(operations, ranks, durable)
    return operations.store


def current() -> Runtime:
    if _runtime is None or _runtime.store.closed:
        raise RuntimeError("there is no open store; call mxrec.init(toml_path) first")
    return _runtime


def _ranks() -> int:
    size = os.environ.get("WORLD_SIZE", "1")
    if not size.isdecimal() or int(size) < 1:
        raise ValueError(f"WORLD_SIZE must be a number of ranks, not {checks.show(size)}")
    return int(size)
