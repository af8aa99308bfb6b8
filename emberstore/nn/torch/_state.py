"""Guards around `state_dict`, which holds a token in place of each table's rows.

A load beside the wrong rows is refused before any weight changes. A trainer that writes a
checkpoint of rows which no commit holds is warned, since nothing could load that checkpoint.
"""

import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from emberstore.nn import _callers, _token
from emberstore.store.store import Table

_FOLDERS = "Save inside emberstore.nn.torch.CheckpointFolders(store, path).saving(step)"
# Functions that write checkpoints, by their package and name, each with its remedy.
_WRITERS = {
    **dict.fromkeys(
        [("lightning", "dump_checkpoint"), ("pytorch_lightning", "dump_checkpoint")],
        "Add emberstore.nn.lightning.StoreCheckpoints(store) to the trainer's callbacks",
    ),
    ("lightning", "save"): _FOLDERS,
    ("accelerate", "save_state"): _FOLDERS,
    ("accelerate", "save_model"): _FOLDERS,
}
_DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"

# These go by identity, since a module may define its own hash, or be only half made.
_PARENTS: Any = WeakIdKeyDictionary()  # for each module, those that hold it
_TOKENS_IN_USE: Any = WeakIdKeyDictionary()
_WARNED: "weakref.WeakSet[object]" = weakref.WeakSet()


class HoldsTable(Module):
    """A module whose extra state is its table's token."""

    @property
    def table(self) -> Table:
        raise NotImplementedError

    def get_extra_state(self) -> Tensor:
        """The rows stay in the store, so a state dict records which state of them it goes with."""
        token = torch.from_numpy(_token.of(self.table))
        _TOKENS_IN_USE[token] = weakref.ref(self.table), self.table.state_token
        for frame in _callers.frames():
            module = _callers.module_of(frame)
            remedy = _WRITERS.get((module.partition(".")[0], frame.f_code.co_name))
            if remedy or module == _DCP_SAVER:
                _warn_if_uncommitted(self.table, remedy or _FOLDERS)
                break
        return token

    def set_extra_state(self, state: Tensor) -> None:
        """Raise unless the table is in the state that `get_extra_state` described."""
        workaround = "leave out the keys that end in '_extra_state' and pass strict=False"
        _token.require(self.table, state.tolist(), workaround)


def tokens_in(model: Module, state: Mapping[str, Any], prefix: str = "") -> Iterator[Any]:
    """Each of a model's table layers whose token a state dict has, with that token's key."""
    for path, module in model.named_modules(remove_duplicate=False):
        key = f"{prefix}{path}{'.' if path else ''}_extra_state"
        if isinstance(module, HoldsTable) and key in state:
            yield module, key


def guard(model: Module) -> None:
    """Make a model, and all that are known to hold it, check the tokens before they load."""
    if not _guards_of(model):
        model._register_load_state_dict_pre_hook(_check_tokens, with_module=True)  # type: ignore[no-untyped-call]
        for parent in list(_PARENTS.pop(model, {}).values()):
            guard(parent)


def unguard(model: Module) -> None:
    for module in model.modules():
        for key in _guards_of(module):
            del module._load_state_dict_pre_hooks[key]


def _guards_of(module: Module) -> list[int]:
    hooks = vars(module).get("_load_state_dict_pre_hooks", {})
    return [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _check_tokens]


def _check_tokens(model: Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    for layer, key in tokens_in(model, state, prefix):
        layer.set_extra_state(state[key])


def _note_parent(parent: Module, _name: str, child: Module | None) -> None:
    """PyTorch loads modules one after another, and a module does not know what holds it."""
    if child is None or torch.compiler.is_compiling() or isinstance(parent, torch.jit.ScriptModule):
        return
    if isinstance(child, HoldsTable) or _guards_of(child):
        guard(parent)
    else:  # It may get a layer later.
        _PARENTS.setdefault(child, weakref.WeakValueDictionary())[id(parent)] = parent


def _warn_if_uncommitted(table: Table, remedy: str) -> None:
    store = table.store
    if store not in _WARNED and not store.read_only and store.changed_since_commit:
        _WARNED.add(store)
        warnings.warn(
            f"this checkpoint holds no rows of table {table.name!r}, and no commit has them, so "
            f"it cannot be loaded unless the store is committed before training goes on. {remedy}",
            stacklevel=2,
        )


def _hear_of_save(record: logging.LogRecord) -> bool:
    """`torch.distributed.checkpoint` gets state dicts that are made already, and has no hook."""
    entry = record.msg if isinstance(record.msg, dict) else {}
    if entry.get("event") == "start" and entry.get("func_name") in ("save", "async_save"):
        for reference, token in list(_TOKENS_IN_USE.values()):
            table = reference()
            is_open = table and not table.store.closed and table in table.store.tables.values()
            if is_open and table.state_token == token:  # An older one is not being saved.
                _warn_if_uncommitted(table, _FOLDERS)
    return True


register_module_module_registration_hook(_note_parent)
logging.getLogger("c10d-NullHandler-dcp_logger").addFilter(_hear_of_save)
