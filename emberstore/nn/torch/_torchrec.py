"""The collections of `emberstore.nn.torchrec`. Nothing imports this unless TorchRec is in use."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrec.modules import embedding_configs as configs_of
from torchrec.modules import embedding_modules as modules
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from emberstore._base import checks
from emberstore.nn.torch import _declaring, _features
from emberstore.nn.torch._inputs import checked_transfer
from emberstore.nn.torch._layers import Embedding, EmbeddingBag
from emberstore.store.store import Store, Table


class _Collection(torch.nn.Module):
    """What the two collections share. `convert` makes them with `around`."""

    _layers_at: str  # the attribute that TorchRec keeps a module for each table in

    def _set_up(self, configs: Sequence[Any], layers: torch.nn.ModuleDict, option: bool) -> None:
        self._configs, self._option = list(configs), option
        self._names_by_table = modules.get_embedding_names_by_table(self._configs)
        self._names = [name for names in self._names_by_table for name in names]
        self._sources = [(f, config.name) for config in configs for f in config.feature_names]
        self._dims = [config.embedding_dim for config in configs for _ in config.feature_names]
        self._original: tuple[torch.nn.Module, ...] = ()  # A tuple keeps it out of `modules()`.
        setattr(self, self._layers_at, layers)

    @property
    def device(self) -> torch.device:
        """Where the vectors come out, unless the ids are on a GPU."""
        return next(self.parameters()).device

    def prefetch(self, features: KeyedJaggedTensor) -> None:
        """A hint that these features come soon. It lets `es.prefetched` take the collection."""
        _features.prefetch(
            [(name, layer, (j.values(), j.lengths())) for name, layer, j in self._split(features)]
        )

    def _split(self, features: Any) -> list[_features.Feature]:
        layers = getattr(self, self._layers_at)
        try:
            features = _keyed(features)
            by_name = features.to_dict()
            if missing := [name for name, _ in self._sources if name not in by_name]:
                raise KeyError(f"features lacks {missing}; it has {checks.show(features.keys())}")
            self._check(features)
        except (KeyError, TypeError, ValueError) as error:
            _features.refuse(error, list(layers.values()))
        return [(name, layers[table], by_name[name]) for name, table in self._sources]

    def _check(self, features: KeyedJaggedTensor) -> None:
        pass


class EmbeddingBagCollection(_Collection, modules.EmbeddingBagCollectionInterface):
    """TorchRec's `EmbeddingBagCollection`, with a table in `store` for each of `configs`.

    Each table is named `prefix` plus its config's name, and is made by `store.table` with
    `settings`, such as `optimizer` and `capacity`. Any int64 is an id, whatever `num_embeddings`
    is. With `is_weighted`, bags are weighed by their features' weights. `transfer` is that of
    `emberstore.nn.torch.Embedding`.
    """

    _layers_at = "embedding_bags"

    def __init__(
        self,
        configs: Sequence[configs_of.EmbeddingBagConfig],
        store: Store,
        *,
        is_weighted: bool = False,
        prefix: str = "",
        transfer: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        is_weighted, transfer = checks.flag("is_weighted", is_weighted), checked_transfer(transfer)
        configs = _checked(configs, configs_of.EmbeddingBagConfig)
        modes = [configs_of.pooling_type_to_str(config.pooling) for config in configs]
        layers = {
            config.name: EmbeddingBag(table, mode, include_last_offset=True, transfer=transfer)
            for config, table, mode in zip(
                configs, _tables(configs, store, prefix, settings), modes, strict=True
            )
        }
        self._set_up(configs, torch.nn.ModuleDict(layers), is_weighted)

    def forward(self, features: KeyedJaggedTensor, *, observe: bool = True) -> KeyedTensor:
        """The pooled vectors of each of the `features`, side by side, in float32.

        With `observe=False` existing rows train, but no id is counted, admitted or marked as used.
        """
        bags = [
            (name, layer, (each.values(), each.lengths(), each.weights() if self._option else None))
            for name, layer, each in self._split(features)
        ]
        pooled, inverse = _features.read(bags, observe), _features.inverse_indices(features)
        if inverse is not None:
            pooled = [
                torch.index_select(vectors, 0, inverse[name].to(vectors.device))
                for (name, _), vectors in zip(self._sources, pooled, strict=True)
            ]
        values = torch.cat([vectors.float() for vectors in pooled], dim=1)
        return KeyedTensor(keys=self._names, values=values, length_per_key=self._dims)

    def embedding_bag_configs(self) -> list[configs_of.EmbeddingBagConfig]:
        """The configs that it was made with."""
        return self._configs

    def is_weighted(self) -> bool:
        """Whether bags are weighed by their features' weights."""
        return self._option

    def _check(self, features: KeyedJaggedTensor) -> None:
        if self._option and features.weights_or_none() is None:
            raise ValueError("the collection has is_weighted=True, but features has no weights")
        if (inverse := features.inverse_indices_or_none()) is not None:
            if missing := [name for name, _ in self._sources if name not in inverse[0]]:
                raise ValueError(f"the inverse_indices of features lack {missing}")
        elif features.variable_stride_per_key():
            sizes = dict(zip(features.keys(), features.stride_per_key(), strict=True))
            if len({sizes[name] for name, _ in self._sources}) > 1:
                raise ValueError(f"batches of different sizes need inverse_indices: {sizes}")


class EmbeddingCollection(_Collection, modules.EmbeddingCollectionInterface):
    """TorchRec's `EmbeddingCollection`, with a table in `store` for each of `configs`.

    Each table is named `prefix` plus its config's name, and is made by `store.table` with
    `settings`, such as `optimizer` and `capacity`. Any int64 is an id, whatever `num_embeddings`
    is. With `need_indices`, each result has its ids as its weights. `transfer` is that of
    `emberstore.nn.torch.Embedding`.
    """

    _layers_at = "embeddings"

    def __init__(
        self,
        configs: Sequence[configs_of.EmbeddingConfig],
        store: Store,
        *,
        need_indices: bool = False,
        prefix: str = "",
        transfer: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        need_indices = checks.flag("need_indices", need_indices)
        transfer = checked_transfer(transfer)
        configs = _checked(configs, configs_of.EmbeddingConfig)
        if len(dims := {config.embedding_dim for config in configs}) > 1:
            raise ValueError(f"configs must all have one embedding_dim, not {sorted(dims)}")
        tables = _tables(configs, store, prefix, settings)
        layers = {
            c.name: Embedding(table, transfer=transfer)
            for c, table in zip(configs, tables, strict=True)
        }
        self._set_up(configs, torch.nn.ModuleDict(layers), need_indices)

    def forward(
        self, features: KeyedJaggedTensor, *, observe: bool = True
    ) -> dict[str, JaggedTensor]:
        """A float32 vector for each id of each of the `features`.

        With `observe=False` existing rows train, but no id is counted, admitted or marked as used.
        """
        split = self._split(features)
        found = _features.read(
            [(name, layer, each.values()) for name, layer, each in split], observe
        )
        return {
            name: JaggedTensor(
                values=vectors.float(),
                lengths=each.lengths(),
                weights=each.values() if self._option else None,
            )
            for name, (_, _, each), vectors in zip(self._names, split, found, strict=True)
        }

    def embedding_configs(self) -> list[configs_of.EmbeddingConfig]:
        """The configs that it was made with."""
        return self._configs

    def embedding_dim(self) -> int:
        """The length of a vector, which is the same in all tables."""
        return int(self._dims[0])

    def embedding_names_by_table(self) -> list[list[str]]:
        """The keys of the result. A feature of several tables has "@" and each one's name."""
        return list(self._names_by_table)

    def need_indices(self) -> bool:
        """Whether each result has its ids as its weights."""
        return self._option


def around(original: Any) -> _Collection:
    """A collection over the layers that `convert` has put into one of TorchRec's."""
    of_bags = isinstance(original, modules.EmbeddingBagCollection)
    kind = EmbeddingBagCollection if of_bags else EmbeddingCollection
    collection: _Collection = kind.__new__(kind)
    torch.nn.Module.__init__(collection)
    collection._set_up(
        original.embedding_bag_configs() if of_bags else original.embedding_configs(),
        getattr(original, kind._layers_at),
        original.is_weighted() if of_bags else original.need_indices(),
    )
    collection.training, collection._original = original.training, (original,)
    return collection


def _keyed(features: Any) -> KeyedJaggedTensor:
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"features must be a KeyedJaggedTensor, not {checks.show(features)}")
    return features


def _checked(configs: object, kind: type[Any]) -> list[Any]:
    given = list(configs) if isinstance(configs, Sequence) else []
    if not given or not all(isinstance(config, kind) for config in given):
        raise TypeError(f"configs must be a list of {kind.__name__}, not {checks.show(configs)}")
    names, empty = [config.name for config in given], torch.nn.ModuleDict()
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"configs has two tables named {twice[0]!r}")
    if bad := [name for name in names if not name or "." in name or hasattr(empty, name)]:
        raise ValueError(f"a config's name must suit a key of nn.ModuleDict, unlike {bad[0]!r}")
    for config in given:
        config.feature_names = config.feature_names or [config.name]  # TorchRec does the same.
    return given


def _tables(
    configs: Sequence[Any], store: Store, prefix: str, settings: dict[str, Any]
) -> list[Table]:
    wanted = []
    for config in configs:
        name = _declaring.table_name(prefix, config.name)
        first = _declaring.initializer_of(
            config, needed=_declaring.needs_rule(store, name, settings)
        )
        defaults = {"initializer": first} if first else {}
        wanted.append(_declaring.Wanted(name, config.embedding_dim, defaults))
    with _declaring.declared(store, wanted, settings) as tables:
        return tables
