"""The cells over one table."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from emberstore._base import checks
from emberstore.nn._link import Link
from emberstore.nn._request import checked_mode
from emberstore.nn.mindspore import _autograd, _inputs
from emberstore.nn.mindspore._saving import TokenParameter
from emberstore.nn.mindspore._uncompiled import uncompiled
from emberstore.store.store import Table


class TableLayer(ms.nn.Cell):
    def __init__(self, table: Table, *, freeze: bool = False) -> None:
        super().__init__()
        self._link = Link.of(table)
        # The mode is unknown until `set_train`: cells start with False, yet MindSpore's own learn.
        self.training = None
        self.anchor = ms.Parameter(
            Tensor(np.zeros(1, np.float32)), "anchor", not checks.flag("freeze", freeze)
        )
        self.state_token = TokenParameter(table)

    @property
    def table(self) -> Table:
        return self._link.table

    @property
    def embedding_size(self) -> int:
        return self._link.dim

    def prefetch(self, ids: Any) -> None:
        """A hint that these ids come soon. It lets `es.prefetched` take the layer."""
        self.table.prefetch(_inputs.every_id(ids))

    def extend_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_size}"

    def _save_to_state_dict(self, *args: Any, **options: Any) -> None:
        self.state_token.refresh()
        super()._save_to_state_dict(*args, **options)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **options: Any) -> None:
        """`load_state_dict` writes to a parameter without calling its `set_data`."""
        if (saved := state.get(f"{prefix}state_token")) is not None:
            self.state_token.set_data(saved)
        super()._load_from_state_dict(state, prefix, *args, **options)

    def _read(self, given: _inputs.Input, observe: bool, return_found: bool) -> Any:
        given = given._replace(request=given.request.with_options(observe, return_found))
        vectors = _autograd.read(self._link, self.anchor, given, training=self.training)
        if not return_found:
            return vectors
        return vectors, _inputs.from_numpy(given.request.found_as_given(), given.device)


class Embedding(TableLayer):
    """`mindspore.nn.Embedding` over a table. A `TableOptimizer` trains it.

    With `freeze`, it reads rows and keeps them from expiring, but makes and trains none.
    """

    def construct(self, ids: Tensor, *, observe: bool = True, return_found: bool = False) -> Any:
        """Vectors of shape `ids.shape + (dim,)`, on the device of the ids.

        With `observe=False`, as for sampled negatives, existing rows train, but no id is counted,
        admitted or marked as used. With `return_found` the result is a pair, whose second tensor
        says in the shape of `ids` which were read from a row of their own.
        """
        return self._read(_inputs.of_ids(uncompiled(ids)), observe, return_found)


class EmbeddingBag(TableLayer):
    """One vector for each bag of ids in a table. `mode` is "sum", "mean" or "sqrtn".

    With `freeze`, it reads rows and keeps them from expiring, but makes and trains none.
    """

    def __init__(self, table: Table, mode: str = "mean", *, freeze: bool = False) -> None:
        super().__init__(table, freeze=freeze)
        self.mode = checked_mode(mode)

    def construct(
        self,
        ids: Any,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        """`ids` is flat with `offsets`, or padded or sparse with a bag in each row.

        In a COO or CSR matrix, the column numbers are the ids and the values their weights.

        `observe` and `return_found` are as for `Embedding`, but the second tensor is flat, with an
        entry for each id of each bag.
        """
        return self._read(
            _inputs.of_bags(uncompiled(ids), offsets, weights, self.mode), observe, return_found
        )

    def extend_repr(self) -> str:
        return f"{super().extend_repr()}, mode={self.mode!r}"
