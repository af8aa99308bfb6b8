"""`save` and `load`: a model's dense state and its rows as one commit."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from emberstore._base import checks, interrupts
from emberstore.errors import VersionError
from emberstore.nn import _sharded
from emberstore.nn._kept import checked_store
from emberstore.nn.torch import _encoding, _state
from emberstore.nn.torch._layers import TableLayer
from emberstore.store import peek
from emberstore.store.store import Store

_KEY = "emberstore.nn"
_FORMAT = 1


def save(
    store: Store,
    objects: Mapping[str, Any],
    *,
    step: int,
    keep: str | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Commit the `state_dict()` of each of `objects` with the rows of `store`, as one moment.

    `objects` is a dict of models, optimizers, schedulers, random generators and whatever else has
    `state_dict` and `load_state_dict`. `step` is what `load` returns. `keep` holds the commit under
    a name, for `load(..., at=keep)`. `extra` is a dict of your own for `store.extra`, which keeps
    its entries if it is left out. Over a sharded store all ranks call this, and rank 0's objects
    are saved.
    """
    with _sharded.sharing_refusal([checked_store(store)]):
        _check_objects(store, objects)
        step, own = checks.integer("step", step), _own_extra(store, extra)
        states = {
            name: _encoding.encode(_state_of(each), f"the state of objects[{name!r}]")
            for name, each in objects.items()
        }
        saved = {"format": _FORMAT, "step": step, "objects": states}
    store.commit(step, own | {_KEY: saved} if _sharded.is_first(store) else None, keep=keep)


def load(store: Store, objects: Mapping[str, Any], *, at: str | None = None) -> int | None:
    """Roll `store` back to its last `save`, put the states back in `objects`, return the step.

    It returns None, and changes nothing, if nothing was ever saved. `at` names a kept save instead.
    `objects` may be some of those that were saved. Everything is checked first, so an error leaves
    the store and the objects as they were. A read-only store must be open at that save already.
    """
    with interrupts.whole_call(), contextlib.ExitStack() as undo:
        with _sharded.sharing_errors([checked_store(store)]):
            _check_objects(store, objects)
            found = _chosen(store, None if at is None else checks.name("at", at))
            if found is None:
                return None
            saved = _saved_in(found)
            states = _checked_states(store, objects, found, saved)
            # Only its own load can check any other object, so those go first and can be put back.
            for name, each in objects.items():
                if not isinstance(each, nn.Module):
                    undo.callback(_put, each, copy.deepcopy(_state_of(each)))
                    _put(each, states[name])
        if found.number is not None:
            store.rollback(at)
        undo.pop_all()
        for name, each in objects.items():
            if isinstance(each, nn.Module):
                _unwrapped(each).load_state_dict(states[name])
                for layer in _layers_of(each):
                    layer._mailbox.discard()  # Those gradients were for rows that are gone.
    return int(saved["step"])


def _check_objects(store: Store, objects: object) -> None:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise TypeError(
            f'objects must be a dict such as {{"model": model}}, not {checks.show(objects)}'
        )
    for name, each in objects.items():
        stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (stateful or isinstance(each, torch.Generator)):
            raise TypeError(
                f"objects[{name!r}] has no state_dict and load_state_dict; plain values go in extra"
            )
        for layer in _layers_of(each):
            if layer.table.store is not store and _trains(layer):
                raise ValueError(
                    f"objects[{name!r}] trains table {layer.table.name!r} of another store, whose "
                    "rows this commit cannot hold"
                )


def _trains(layer: TableLayer) -> bool:
    return layer.anchor.requires_grad and not layer.table.read_only


def _layers_of(each: object) -> list[TableLayer]:
    modules = each.modules() if isinstance(each, nn.Module) else ()
    return [module for module in modules if isinstance(module, TableLayer)]


def _own_extra(store: Store, extra: object) -> dict[Any, Any]:
    if extra is None:
        before = store.extra
        if before is not None and not isinstance(before, dict):
            raise TypeError(
                "the store's extra is not a dict, so a save would replace it. Pass extra=, with "
                "that value under a key if you need it"
            )
        return before or {}
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict, not {checks.show(extra)}")
    return dict(extra)


def _state_of(each: Any) -> Any:
    if isinstance(each, torch.Generator):
        return each.get_state()
    return _unwrapped(each).state_dict()


def _put(each: Any, state: Any) -> None:
    if isinstance(each, torch.Generator):
        each.set_state(state)
    else:
        each.load_state_dict(state)


def _unwrapped(each: Any) -> Any:
    """A model without the wrappers that put a prefix before its keys."""
    while True:
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            each = each.module
        elif isinstance(each, torch._dynamo.OptimizedModule):
            each = each._orig_mod
        else:
            return each


def _has_save(found: peek.Preview) -> bool:
    return isinstance(found.extra, dict) and _KEY in found.extra


def _chosen(store: Store, at: str | None) -> peek.Preview | None:
    if at is None:
        found = peek.of_present(store) if peek.stands_alone(store) else peek.of_commit(store, None)
        if _has_save(found):
            return found
        if names := [name for name in store.kept if _has_save(peek.of_commit(store, name))]:
            raise ValueError(f"the last commit was not made by save; pass at=, with one of {names}")
        return None
    if not _has_save(found := peek.of_commit(store, at)):
        raise ValueError(f"the commit that is kept as {at!r} was not made by save")
    if not store.read_only:
        return found
    if found.tokens != peek.tokens_of(store):
        raise ValueError(f"a read-only store cannot roll back; open it with at={at!r}")
    return found._replace(number=None)


def _saved_in(found: peek.Preview) -> dict[str, Any]:
    saved: dict[str, Any] = found.extra[_KEY]
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise VersionError("this save is in a format that this release cannot read; upgrade")
    return saved


def _checked_states(
    store: Store, objects: Mapping[str, Any], found: peek.Preview, saved: dict[str, Any]
) -> dict[str, Any]:
    if missing := [name for name in objects if name not in saved["objects"]]:
        raise ValueError(f"the save has no {missing}; it has {list(saved['objects'])}")
    states = {name: _encoding.decode(saved["objects"][name]) for name in objects}
    for name, each in objects.items():
        if isinstance(each, nn.Module):
            _fit_model(name, _unwrapped(each), states[name])
            for layer, key in _state.tokens_in(_unwrapped(each), states[name]):
                table, token = layer.table, bytes(states[name][key].tolist()).hex()
                present = (
                    found.tokens.get(table.name) if table.store is store else table.state_token
                )
                if token != present:
                    raise RuntimeError(
                        f"table {table.name!r} does not have the rows that objects[{name!r}] was "
                        f"saved with at step {saved['step']}: it is another table, or was changed "
                        "and committed since. Load a kept save with at=. Nothing was changed"
                    )
        elif isinstance(each, torch.optim.Optimizer):
            _fit_optimizer(name, each, states[name])
    return states


def _fit_model(name: str, model: nn.Module, state: Any) -> None:
    """Check a state against its model, and shard it as the model is."""
    own = model.state_dict()
    keys = state.keys() if isinstance(state, dict) else set()
    if own.keys() != keys:
        raise ValueError(
            f"objects[{name!r}] is not the model that was saved: the save lacks "
            f"{checks.show(sorted(own.keys() - keys))}, and the model lacks "
            f"{checks.show(sorted(keys - own.keys(), key=str))}. Nothing was changed"
        )
    for key, value in own.items():
        is_weight = isinstance(value, Tensor) and not key.endswith("_extra_state")
        if is_weight and not nn.parameter.is_lazy(value):
            if (shape := getattr(state[key], "shape", None)) != value.shape:
                raise ValueError(
                    f"objects[{name!r}] has {key} of shape {tuple(value.shape)}, but it was saved "
                    f"with {shape and tuple(shape)}. Nothing was changed"
                )
            state[key] = _placed_like(value, state[key])


def _fit_optimizer(name: str, optimizer: torch.optim.Optimizer, state: Any) -> None:
    """As `_fit_model`. PyTorch would take one kind of optimizer's state for another's."""
    saved = state.get("param_groups", []) if isinstance(state, dict) else []
    sizes = [[len(group["params"]) for group in each] for each in (optimizer.param_groups, saved)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"objects[{name!r}] has groups of {sizes[0]} parameters, but was saved with "
            f"{sizes[1]}. Nothing was changed"
        )
    for group, theirs in zip(optimizer.param_groups, saved, strict=True):
        if missing := (group.keys() & optimizer.defaults.keys()) - theirs.keys():
            raise ValueError(
                f"objects[{name!r}] is another kind of optimizer than was saved, which had no "
                f"{sorted(missing)}. Nothing was changed"
            )
        for parameter, number in zip(group["params"], theirs["params"], strict=True):
            own = state["state"].get(number, {})
            for key, value in own.items():
                if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                    own[key] = _placed_like(parameter, value)


def _placed_like(model: Any, whole: Tensor) -> Tensor:
    if not hasattr(model, "device_mesh"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)
