"""Layers over many features, whose tables may be shared or separate."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from emberstore._base import checks
from emberstore.nn.torch import _features
from emberstore.nn.torch._layers import Embedding, EmbeddingBag
from emberstore.store.store import Table

Layer = TypeVar("Layer", Embedding, EmbeddingBag)


class _Collection(torch.nn.Module, Generic[Layer]):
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

    def forward(self, features: Mapping[str, Any], *, observe: bool = True) -> dict[str, Tensor]:
        """The vectors of each of this collection's `features`. Other entries are passed over.

        `observe` is as for `Embedding`, and holds for all of them.
        """
        inverse = _features.inverse_indices(features)
        try:
            chosen = self._chosen(features)
            if inverse is not None and (missing := [f for f in self._layer_of if f not in inverse]):
                raise ValueError(f"the inverse_indices of features lack {missing}")
        except (TypeError, ValueError) as error:
            _features.refuse(error, list(self._layer_of.values()))
        results = dict(zip(self._layer_of, _features.read(chosen, observe), strict=True))
        if inverse is None:
            return results
        return {name: _repeated(each, inverse[name]) for name, each in results.items()}

    def prefetch(self, features: Mapping[str, Any]) -> None:
        """A hint that these features come soon. It lets `es.prefetched` take the collection."""
        _features.prefetch(self._chosen(features))

    def _chosen(self, features: Any) -> list[_features.Feature]:
        if not isinstance(features, dict) and hasattr(features, "to_dict"):
            features = features.to_dict()  # TorchRec's KeyedJaggedTensor
        if not isinstance(features, Mapping):
            raise TypeError(f"features must be a dict, not {checks.show(features)}")
        if missing := [feature for feature in self._layer_of if feature not in features]:
            raise ValueError(f"features lacks {missing}; it has {checks.show(list(features))}")
        return [(name, layer, features[name]) for name, layer in self._layer_of.items()]


def _repeated(result: Any, samples: Tensor) -> Tensor:
    """The bag or the sequence of each sample, given those that are distinct."""
    samples = samples.to(result.device)
    if not result.is_nested:
        return torch.index_select(result, 0, samples)
    starts, lengths = result.offsets()[samples], result.offsets().diff()[samples]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = (starts - offsets[:-1]).repeat_interleave(lengths)
    values = result.values()[torch.arange(len(shifts), device=shifts.device) + shifts]
    return torch.nested.nested_tensor_from_jagged(values, offsets)


class EmbeddingCollection(_Collection[Embedding]):
    """An `Embedding` for each feature, with one lookup for all of them.

    `tables` maps features to their tables, which they may share, and `freeze` and `transfer` hold
    for all. A feature's ids are a tensor, or values with lengths, which give a jagged tensor.
    """

    def __init__(
        self, tables: Mapping[str, Table], *, freeze: bool = False, transfer: str | None = None
    ) -> None:
        super().__init__(
            tables, lambda feature: Embedding(tables[feature], freeze=freeze, transfer=transfer)
        )


class EmbeddingBagCollection(_Collection[EmbeddingBag]):
    """An `EmbeddingBag` for each feature, with one lookup for all of them.

    `tables` maps features to their tables, which they may share. `mode` is one for all, or a dict
    with one for each, and `freeze` and `transfer` hold for all.

    A feature's bags are `(values, lengths)`, `(values, lengths, weights)`, TorchRec's
    `JaggedTensor`, or a tensor with a bag in each row.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        mode: str | Mapping[str, str] = "mean",
        *,
        freeze: bool = False,
        transfer: str | None = None,
    ) -> None:
        def layer_for(feature: str) -> EmbeddingBag:
            if isinstance(mode, Mapping) and feature not in mode:
                raise ValueError(f"mode has no entry for the feature {feature!r}")
            chosen = mode[feature] if isinstance(mode, Mapping) else mode
            return EmbeddingBag(tables[feature], chosen, freeze=freeze, transfer=transfer)

        super().__init__(tables, layer_for)
