"""`convert`: moves a model's embeddings into a store. It checks everything first."""

import contextlib
import dataclasses
import fnmatch
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor, nn

from emberstore import init
from emberstore._base import checks
from emberstore.nn import _sharded
from emberstore.nn._kept import checked_store
from emberstore.nn.torch import _declaring, _state
from emberstore.nn.torch._converted import ConvertedEmbedding, ConvertedEmbeddingBag, Model, parts
from emberstore.nn.torch._inputs import checked_transfer, to_numpy
from emberstore.nn.torch._layers import TableLayer
from emberstore.optim import Optimizer
from emberstore.store.store import Store, Table

Dense = nn.Embedding | nn.EmbeddingBag
Include = str | Iterable[str] | Callable[[str, nn.Module], bool] | None

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@dataclasses.dataclass
class _Source:
    """One of the model's embeddings."""

    module: Dense
    paths: list[str]
    config: Any = None  # TorchRec's, if the module is in one of its collections

    @property
    def name(self) -> str:
        return str(self.config.name) if self.config else self.paths[0] or "embedding"

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"{self.paths[0] or 'the model'} cannot be converted, since {reason}. Nothing was "
            "changed; to leave it as it is, name the other layers in include="
        )


def convert(
    model: Model,
    store: Store,
    *,
    optimizer: Optimizer | None,
    include: Include = None,
    prefix: str = "",
    transfer: str | None = None,
    **settings: Any,
) -> Model:
    """Replace a model's embeddings, in place, by layers over tables in `store`. Returns `model`.

    Each `nn.Embedding`, `nn.EmbeddingBag` and TorchRec collection keeps its weights, padding,
    pooling and sharing. Where a table exists its rows are kept, so a resumed job converts again.
    Weights on the meta device are never allocated: their rows are made as they are first used.

    `optimizer` is the tables' rule, from `emberstore.optim`, and `settings` are the other
    arguments of `Store.table`, such as `capacity`. A table's name is `prefix` plus TorchRec's
    name for it, or its first module path. `include` chooses the layers: a list of module paths or
    TorchRec's names, in which `*` matches anything, or a function of a path and its module.
    `transfer` is that of `Embedding`.

    What cannot be carried over raises `ValueError`, and then nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {checks.show(model)}")
    with _sharded.sharing_refusal([checked_store(store)]):
        transfer = checked_transfer(transfer)
        groups = _shared(_chosen(model, include))
        _require_no_ties(model, groups)
        wanted = [_wanted(group, store, prefix, settings) for group in groups]
    replacements: dict[nn.Module, nn.Module] = {}
    fresh = [_is_fresh(store, each.name) for each in wanted]
    declaring = _declaring.declared(store, wanted, settings | {"optimizer": optimizer})
    with declaring as tables, contextlib.ExitStack() as undo:
        for group, table, is_fresh in zip(groups, tables, fresh, strict=True):
            if is_fresh and not group[0].module.weight.is_meta:
                # A later call would take a table that is half filled for one that has trained.
                undo.callback(_empty, table, group[0].module.weight)
                _fill(table, group[0].module.weight)
            replacements |= {each.module: _layer(each.module, table, transfer) for each in group}
        undo.pop_all()
    collections = [c for c in _collections(model) if _can_be_whole(c, replacements)]
    _replace(model, replacements)
    if collections:
        from emberstore.nn.torch._torchrec import around

        replacements |= {collection: around(collection) for collection in collections}
        _replace(model, replacements)
    _state.guard(result := replacements.get(model, model))
    return cast(Model, result)


def _chosen(model: nn.Module, include: Include) -> list[_Source]:
    found: dict[nn.Module, _Source] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError("convert the model before wrapping it in DistributedDataParallel")
        if isinstance(module, Dense):
            found.setdefault(module, _Source(module, [])).paths.append(path)
    for collection in _collections(model):
        for config, module in _tables_of(collection):
            if module in found:
                found[module].config = config
    sources, converted = (
        list(found.values()),
        any(isinstance(m, TableLayer) for m in model.modules()),
    )
    if not (sources or converted):
        raise ValueError("the model has no nn.Embedding, nn.EmbeddingBag or TorchRec collection")
    if callable(include):
        sources = [s for s in sources if any(include(path, s.module) for path in s.paths)]
    elif include is not None:
        sources = _matching(sources, [include] if isinstance(include, str) else include)
    for source in sources:
        _require_plain(source)
    return sources


def _matching(sources: list[_Source], patterns: Iterable[str]) -> list[_Source]:
    given = list(patterns) if isinstance(patterns, Iterable) else [None]
    if not all(isinstance(pattern, str) for pattern in given):
        raise TypeError(f"include must be names or a function, not {checks.show(patterns)}")

    def matches(source: _Source, pattern: Any) -> bool:
        names = [source.name, *source.paths]
        return bool(fnmatch.filter(names, pattern) or fnmatch.filter(source.paths, f"{pattern}.*"))

    for pattern in given:
        if not any(matches(source, pattern) for source in sources):
            paths = [source.paths[0] for source in sources]
            raise ValueError(f"include has {pattern!r}, but the embeddings are at {paths}")
    return [source for source in sources if any(matches(source, pattern) for pattern in given)]


def _require_plain(source: _Source) -> None:
    module, weight = source.module, source.module.weight
    if type(module) not in (nn.Embedding, nn.EmbeddingBag) or "forward" in vars(module):
        source.refuse(f"it is a {type(module).__name__} with code of its own, which would be lost")
    if [*module._parameters] != ["weight"] or module._buffers or module._modules:
        source.refuse("it has other parameters, buffers or modules than its weight")
    if type(weight) is not nn.Parameter:
        source.refuse(
            f"its weight is a {type(weight).__name__}; convert a model before sharding it"
        )
    if any(getattr(module, hooks) for hooks in _HOOKS) or weight._backward_hooks:
        source.refuse("it has hooks, which would be lost; register them after converting")
    if module.max_norm is not None:
        source.refuse("it has max_norm, and a lookup here never rescales a row")
    if module.scale_grad_by_freq:
        source.refuse("it has scale_grad_by_freq, and gradients here are summed by id")
    if not weight.is_floating_point():
        source.refuse(f"its weight is of {weight.dtype}")


def _shared(sources: list[_Source]) -> list[list[_Source]]:
    """The sources of each table: those with the same weight."""
    groups: dict[object, list[_Source]] = {}
    for source in sources:
        weight = source.module.weight
        key = (_extent(weight), weight.shape, weight.stride()) if _extent(weight) else id(weight)
        groups.setdefault(key, []).append(source)
    return list(groups.values())


def _extent(tensor: Tensor) -> range:
    """The addresses of a tensor's memory. There are none for one that has no plain memory."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_meta or not tensor.numel():
        return range(0)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _require_no_ties(model: nn.Module, groups: list[list[_Source]]) -> None:
    others = [
        (f"{path}.{name}".lstrip("."), module, parameter, _extent(parameter))
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
    for group in groups:
        own, weight = {source.module for source in group}, group[0].module.weight
        ours = _extent(weight)
        for name, module, parameter, theirs in others:
            overlaps = max(ours.start, theirs.start) < min(ours.stop, theirs.stop)
            # Columns of one matrix lie between each other without sharing a number.
            tied = parameter is weight or (overlaps and weight.is_contiguous())
            if tied and module not in own:
                group[0].refuse(f"its weight is tied to {name}, which needs the whole matrix")


def _wanted(
    group: list[_Source], store: Store, prefix: str, settings: dict[str, Any]
) -> _declaring.Wanted:
    first = next((source for source in group if source.config), group[0])
    name, weight = _declaring.table_name(prefix, first.name), first.module.weight
    fresh, defaults = _is_fresh(store, name), dict[str, Any]()
    if weight.dtype is torch.float64:
        defaults["dtype"] = "float64"
    if first.config:
        needed = weight.is_meta and _declaring.needs_rule(store, name, settings)
        if initializer := _declaring.initializer_of(first.config, needed=needed):
            defaults["initializer"] = initializer
    elif weight.is_meta:
        defaults["initializer"] = init.Normal(0.0, 1.0)  # PyTorch's own
    if fresh and not weight.is_meta:
        for part in parts(*weight.shape):
            if not weight[part].isfinite().all():
                first.refuse("its weight has values that are not finite")
    stored = store[name].padding_id if name in store else None
    padding = _padding(group, settings.get("padding_id", stored), fresh=fresh)
    return _declaring.Wanted(name, weight.shape[1], defaults, padding)


def _padding(group: list[_Source], set_already: int | None, *, fresh: bool) -> int | None:
    """The table's `padding_id`. Without one, an `Embedding` holds its padding row still itself."""
    first, weight = group[0], group[0].module.weight
    indexes = {source.module.padding_idx for source in group}
    if indexes == {None}:
        return None
    if set_already is not None and indexes != {set_already}:
        first.refuse(f"its padding_idx is not its table's padding_id, {set_already}")
    index = first.module.padding_idx
    bags = [s.module for s in group if isinstance(s.module, nn.EmbeddingBag)]
    is_zero = len(indexes) == 1 and (weight.is_meta or not weight[index].any())
    if set_already is not None or (fresh and is_zero):
        return index
    if all(bag.padding_idx is None for bag in bags):
        return None
    if len(indexes) > 1 or not (is_zero or len(bags) == len(group)):
        first.refuse("a bag that shares its weight leaves out a row that another layer reads")
    return index


def _is_fresh(store: Store, name: str) -> bool:
    """Whether a table is new, or was only declared, as one is to give it settings of its own."""
    if (table := store.tables.get(name)) is None:
        return True
    rows = len(table) - (table.fallback_id is not None)  # That row comes with the setting.
    return not (store.read_only or rows or table.updates)


def _fill(table: Table, weight: Tensor) -> None:
    """Rank 0's weights count, as they do for `DistributedDataParallel`."""
    for part in parts(*weight.shape):
        part = part if _sharded.is_first(table.store) else slice(0, 0)
        table.assign(np.arange(part.start, part.stop), to_numpy(weight[part].detach()))


def _empty(table: Table, weight: Tensor) -> None:
    for part in parts(*weight.shape):
        table.delete(np.arange(part.start, part.stop))


def _layer(module: Dense, table: Table, transfer: str | None) -> TableLayer:
    layer: TableLayer = (
        ConvertedEmbedding(table, module, transfer)
        if isinstance(module, nn.Embedding)
        else ConvertedEmbeddingBag(table, module, transfer)
    )
    weight = module.weight
    zero = torch.zeros(1, dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)
    layer.anchor = nn.Parameter(zero, weight.requires_grad)
    return layer.train(module.training)


def _replace(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                parent.register_module(name, replacements[child])


def _collections(model: nn.Module) -> list[nn.Module]:
    """TorchRec's. A model has none unless that package was imported."""
    if (theirs := sys.modules.get("torchrec.modules.embedding_modules")) is None:
        return []
    kinds = theirs.EmbeddingBagCollection, theirs.EmbeddingCollection
    return [module for module in model.modules() if isinstance(module, kinds)]


def _tables_of(collection: Any) -> list[tuple[Any, nn.Module]]:
    if hasattr(collection, "embedding_bags"):
        return [(c, collection.embedding_bags[c.name]) for c in collection.embedding_bag_configs()]
    return [(c, collection.embeddings[c.name]) for c in collection.embedding_configs()]


def _can_be_whole(collection: nn.Module, replacements: dict[nn.Module, nn.Module]) -> bool:
    """Any other stays TorchRec's, and reads the layers that are put into it one by one."""
    plain = type(collection).__module__ == "torchrec.modules.embedding_modules"
    layers = [replacements.get(module, module) for _, module in _tables_of(collection)]
    whole = all(isinstance(layer, TableLayer) for layer in layers)
    return plain and whole and not any(getattr(collection, hooks) for hooks in _HOOKS)
