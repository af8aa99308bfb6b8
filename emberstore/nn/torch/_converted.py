"""The layers that `convert` makes, and `materialize`, which turns them back."""

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from emberstore._base import checks
from emberstore.nn import _sharded
from emberstore.nn.torch import _state
from emberstore.nn.torch._layers import Embedding, EmbeddingBag, TableLayer
from emberstore.store.store import Table

Model = TypeVar("Model", bound=torch.nn.Module)

_PART_VALUES = 1 << 22  # Rows move this many numbers at a time.


class ConvertedEmbedding(Embedding):
    def __init__(self, table: Table, original: torch.nn.Embedding, transfer: str | None) -> None:
        super().__init__(table, transfer=transfer)
        self.num_embeddings, self.padding_idx = original.num_embeddings, original.padding_idx
        self.sparse = original.sparse
        # A table's own padding reads zeros, so a padding row that holds other values stays a row.
        self._held_row = None if self.padding_idx == table.padding_id else self.padding_idx

    def forward(self, input: Tensor, *, observe: bool = True, return_found: bool = False) -> Any:
        result = super().forward(input, observe=observe, return_found=return_found)
        if self._held_row is None:
            return result
        vectors = result[0] if return_found else result
        is_padding = (input == self._held_row).to(vectors.device)
        vectors = torch.where(is_padding.unsqueeze(-1), vectors.detach(), vectors)
        return (vectors, result[1] & ~is_padding) if return_found else vectors

    def _original(self) -> torch.nn.Module:
        return torch.nn.Embedding(
            self.num_embeddings, self._dim, self.padding_idx, sparse=self.sparse, device="meta"
        )


class ConvertedEmbeddingBag(EmbeddingBag):
    def __init__(self, table: Table, original: torch.nn.EmbeddingBag, transfer: str | None) -> None:
        closed = original.include_last_offset
        super().__init__(table, original.mode, include_last_offset=closed, transfer=transfer)
        self.num_embeddings, self.padding_idx = original.num_embeddings, original.padding_idx
        self.sparse = original.sparse

    def _original(self) -> torch.nn.Module:
        return torch.nn.EmbeddingBag(
            self.num_embeddings,
            self._dim,
            mode=self.mode,
            sparse=self.sparse,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            device="meta",
        )


Converted = ConvertedEmbedding | ConvertedEmbeddingBag


def parts(rows: int, dim: int) -> list[slice]:
    size = max(1, _PART_VALUES // dim)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def materialize(model: Model) -> Model:
    """A copy of a converted `model` with its original kinds of layer, holding the trained rows.

    The copy needs no store, so it can be exported or pickled. An id without a row gets what it
    reads in evaluation, which is zeros or the fallback row. It raises if a table has any other row
    outside its layer's `num_embeddings`, or if `convert` did not make a layer. Over a sharded store
    it is collective.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {checks.show(model)}")
    layers = []
    for path, module in model.named_modules():
        if isinstance(module, Converted):
            layers.append(module)
        elif isinstance(module, TableLayer):
            raise ValueError(
                f"the layer {path or 'that is the model'} over table {module.table.name!r} was not "
                "made by convert, so there is no original to go back to. Read its rows with "
                "table.scan()"
            )
    weights: dict[object, torch.nn.Parameter] = {}
    copies: dict[int, Any] = {}
    for layer in layers:
        key = layer.table, layer.num_embeddings, layer.anchor.requires_grad
        if key not in weights:
            weights[key] = torch.nn.Parameter(_matrix(layer), layer.anchor.requires_grad)
        copies[id(layer)] = original = layer._original().train(layer.training)
        original.weight = weights[key]
    for module in model.modules():
        for collection in vars(module).get("_original", ()) if _is_ours(module) else ():
            copies[id(module)] = rebuilt = copy.deepcopy(collection, copies)
            rebuilt.training, rebuilt._device = module.training, module.device
    result = copy.deepcopy(model, copies)
    _state.unguard(result)
    return result


def _is_ours(module: torch.nn.Module) -> bool:
    return type(module).__module__ == "emberstore.nn.torch._torchrec"


def _matrix(layer: Converted) -> Tensor:
    table, rows, anchor = layer.table, layer.num_embeddings, layer.anchor
    pieces = parts(rows, table.dim)
    inside = sum(int(table.contains(np.arange(p.start, p.stop)).sum()) for p in pieces)
    spare_fallback = table.fallback_id is not None and not 0 <= table.fallback_id < rows
    if outside := len(table) - inside - spare_fallback:
        raise ValueError(
            f"table {table.name!r} has {outside:,} rows outside its layer's num_embeddings of "
            f"{rows:,}{_example(table, rows)}. Delete them, or raise layer.num_embeddings"
        )
    matrix = torch.empty((rows, table.dim), dtype=anchor.dtype, device=anchor.device)
    for part in pieces:
        matrix[part] = torch.from_numpy(table.lookup(np.arange(part.start, part.stop), train=False))
    return matrix


def _example(table: Table, rows: int) -> str:
    for batch in () if _sharded.is_sharded(table.store) else table.scan(["id"]):
        ids = batch["id"].to_numpy()
        if len(outside := ids[((ids < 0) | (ids >= rows)) & (ids != table.fallback_id)]):
            return f", such as id {outside[0]}"
    return ""
