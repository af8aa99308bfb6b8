"""The layers over one table."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.jit.marker import force_dynamic

from emberstore._base import checks
from emberstore.nn import _token
from emberstore.nn._link import Link
from emberstore.nn._request import checked_mode
from emberstore.nn.paddle import _autograd, _inputs
from emberstore.nn.paddle._mailbox import Mailbox
from emberstore.store.store import Table


class TableLayer(paddle.nn.Layer):
    def __init__(self, table: Table, *, freeze: bool = False) -> None:
        super().__init__()
        self._mailbox = Mailbox.of(Link.of(table))
        zero = paddle.nn.initializer.Constant(0)
        self.anchor = self.create_parameter([1], dtype="float32", default_initializer=zero)
        self.anchor.stop_gradient = checks.flag("freeze", freeze)

    @property
    def table(self) -> Table:
        return self._mailbox.link.table

    @property
    def embedding_dim(self) -> int:
        return self._mailbox.link.dim

    def prefetch(self, ids: Tensor) -> None:
        """A hint that these ids come soon. It lets `es.prefetched` take the layer."""
        self.table.prefetch(_inputs.every_id(ids))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *args: Any,
        **options: Any,
    ) -> Any:
        """Adds the table's token. A parent's `state_dict` and `set_state_dict` both come here."""
        state = super()._state_dict_impl(
            destination, include_sublayers, structured_name_prefix, *args, **options
        )
        if paddle.in_dynamic_mode():
            token = paddle.to_tensor(_token.of(self.table))
            token.name, token.set_value = f"{self.anchor.name}_state_token", self._require_state
            state[f"{structured_name_prefix}state_token"] = token
        return state

    def _require_state(self, saved: Any) -> None:
        workaround = "leave out the keys that end in 'state_token'"
        _token.require(self.table, np.asarray(saved), workaround)

    def _read(self, given: _inputs.Input, observe: bool, return_found: bool) -> Any:
        given = given._replace(request=given.request.with_options(observe, return_found))
        vectors = _autograd.read(self._mailbox, self.anchor, given, training=self.training)
        if not return_found:
            return vectors
        return vectors, _inputs.from_numpy(given.request.found_as_given(), given.place)


class Embedding(TableLayer):
    """`paddle.nn.Embedding` over a table. A `TableOptimizer` trains it.

    With `freeze`, it reads rows and keeps them from expiring, but makes and trains none.
    """

    def forward(self, ids: Tensor, *, observe: bool = True, return_found: bool = False) -> Any:
        """Vectors of shape `ids.shape + (dim,)`, in the place of the ids.

        With `observe=False`, as for sampled negatives, existing rows train, but no id is counted,
        admitted or marked as used. With `return_found` the result is a pair, whose second tensor
        says in the shape of `ids` which were read from a row of their own.
        """
        return self._read(_inputs.of_ids(ids), observe, return_found)


class EmbeddingBag(TableLayer):
    """One vector for each bag of ids in a table. `mode` is "sum", "mean" or "sqrtn".

    With `freeze`, it reads rows and keeps them from expiring, but makes and trains none.
    """

    def __init__(self, table: Table, mode: str = "mean", *, freeze: bool = False) -> None:
        super().__init__(table, freeze=freeze)
        self.mode = checked_mode(mode)

    def forward(
        self,
        ids: Tensor,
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
        return self._read(_inputs.of_bags(ids, offsets, weights, self.mode), observe, return_found)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


# `to_static` then ends its graph at these layers, and starts another after them.
force_dynamic(Embedding)
force_dynamic(EmbeddingBag)
