"""Layers over many features, whose tables may be shared or separate."""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.nn import _sharded
from emberstore.nn.torch import _autograd, _inputs
from emberstore.nn.torch._layers import Embedding, EmbeddingBag
from emberstore.store.store import Table

Layer = TypeVar("Layer", Embedding, EmbeddingBag)


class _Collection(torch.nn.Module, Generic[Layer], abc.ABC):
    def __init__(self, tables: Mapping[str, Table], layer_for: Callable[[str], Layer]) -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not tables:
            raise TypeError(f"tables must map features to tables, not be {checks.show(tables)}")
        layers: dict[object, Layer] = {}
        self._layer_of: dict[str, Layer] = {}
        for feature, table in tables.items():
            layer = layer_for(feature)
            kind = id(table), getattr(layer, "mode", None)
            self._layer_of[feature] = layers.setdefault(kind, layer)
        self.layers = torch.nn.ModuleList(layers.values())

    def __getitem__(self, feature: str) -> Layer:
        """The layer that serves this feature, and any others of its table and mode."""
        if feature not in self._layer_of:
            raise KeyError(f"no feature {checks.show(feature)}; there are {list(self)}")
        return self._layer_of[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layer_of)

    def __len__(self) -> int:
        return len(self._layer_of)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Mapping[str, Any]) -> dict[str, Tensor]:
        """The vectors of each of this collection's features. Other entries are passed over."""
        with _sharded.sharing_refusal(layer.table.store for layer in self._layer_of.values()):
            reads = [layer._read(given) for layer, given in self._checked(features)]
        return dict(zip(self, _autograd.run(reads), strict=True))

    def prefetch(self, features: Mapping[str, Any]) -> None:
        """A hint that these features come soon. It lets `es.prefetched` take the collection."""
        ids: dict[Table, list[Ints]] = {}
        for layer, given in self._checked(features):
            ids.setdefault(layer.table, []).append(given.request.ids)
        for table, parts in ids.items():
            table.prefetch(np.concatenate(parts))

    def _checked(self, features: Any) -> list[tuple[Layer, _inputs.Input]]:
        """Convert every feature first, so that a bad one raises before any table is read."""
        if hasattr(features, "to_dict"):  # TorchRec's KeyedJaggedTensor
            features = features.to_dict()
        if not isinstance(features, Mapping):
            raise TypeError(f"features must be a dict, not {checks.show(features)}")
        if missing := [feature for feature in self if feature not in features]:
            raise ValueError(f"features lacks {missing}; it has {checks.show(list(features))}")
        inputs = []
        for feature, layer in self._layer_of.items():
            try:
                inputs.append((layer, self._input(layer, features[feature])))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"feature {feature!r}: {error}") from None
        return inputs

    @abc.abstractmethod
    def _input(self, layer: Layer, value: object) -> _inputs.Input: ...


class EmbeddingCollection(_Collection[Embedding]):
    """An `Embedding` for each feature of `tables`, with one lookup for each table.

    A feature's ids are a tensor, or values with lengths, which give a jagged nested tensor.
    """

    def __init__(self, tables: Mapping[str, Table], *, freeze: bool = False) -> None:
        super().__init__(tables, lambda feature: Embedding(tables[feature], freeze=freeze))

    def _input(self, layer: Embedding, value: object) -> _inputs.Input:
        return _inputs.of_ids(value) if isinstance(value, Tensor) else _inputs.of_sequences(value)


class EmbeddingBagCollection(_Collection[EmbeddingBag]):
    """An `EmbeddingBag` for each feature of `tables`. `mode` is one for all, or one for each.

    A feature's bags are `(values, lengths)`, `(values, lengths, weights)`, TorchRec's
    `JaggedTensor`, or a tensor with a bag in each row.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        mode: str | Mapping[str, str] = "mean",
        *,
        freeze: bool = False,
    ) -> None:
        def layer_for(feature: str) -> EmbeddingBag:
            if isinstance(mode, Mapping) and feature not in mode:
                raise ValueError(f"mode has no entry for the feature {feature!r}")
            chosen = mode[feature] if isinstance(mode, Mapping) else mode
            return EmbeddingBag(tables[feature], chosen, freeze=freeze)

        super().__init__(tables, layer_for)

    def _input(self, layer: EmbeddingBag, value: object) -> _inputs.Input:
        if isinstance(value, Tensor):
            return _inputs.of_bags(value, None, None, layer.mode, closed=True)
        return _inputs.of_lengths(value, layer.mode)
