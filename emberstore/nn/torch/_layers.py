"""The layers over one table."""

import torch
from torch import Tensor

from emberstore._base import checks
from emberstore.nn import _sharded, _token
from emberstore.nn._link import Link
from emberstore.nn._request import checked_mode
from emberstore.nn.torch import _autograd, _inputs
from emberstore.nn.torch._mailbox import Mailbox
from emberstore.store.store import Table


class TableLayer(torch.nn.Module):
    def __init__(self, table: Table, *, freeze: bool = False) -> None:
        super().__init__()
        self._mailbox = Mailbox.of(Link.of(table))
        self.anchor = torch.nn.Parameter(
            torch.zeros(1, dtype=getattr(torch, table.dtype.name)),
            requires_grad=not checks.flag("freeze", freeze),
        )

    @property
    def table(self) -> Table:
        return self._mailbox.link.table

    @property
    def embedding_dim(self) -> int:
        return self._mailbox.link.dim

    def prefetch(self, input: Tensor) -> None:
        """A hint that this input comes soon. It lets `es.prefetched` take the layer."""
        self.table.prefetch(_inputs.every_id(input))

    def get_extra_state(self) -> Tensor:
        """The rows stay in the store, so a state dict records which state of them it goes with."""
        return torch.from_numpy(_token.of(self.table))

    def set_extra_state(self, state: Tensor) -> None:
        workaround = "leave out the keys that end in '_extra_state' and pass strict=False"
        _token.require(self.table, state.tolist(), workaround)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _read(self, given: _inputs.Input) -> _autograd.Read:
        use = _autograd.current_use(
            self._mailbox.link, training=self.training, trainable=self.anchor.requires_grad
        )
        return _autograd.Read(self._mailbox, self.anchor, given, use)


class Embedding(TableLayer):
    """`torch.nn.Embedding` over a table. A `TableOptimizer` trains it."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        """Vectors of shape `input.shape + (dim,)`, on the GPU if the layer or the ids are."""
        with _sharded.sharing_refusal([self.table.store]):
            given = _inputs.of_ids(input)
        return _autograd.run([self._read(given)])[0]


class EmbeddingBag(TableLayer):
    """`torch.nn.EmbeddingBag` over a table. `mode` is "sum", "mean" or "sqrtn"."""

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        freeze: bool = False,
    ) -> None:
        super().__init__(table, freeze=freeze)
        self.mode = checked_mode(mode)
        self.include_last_offset = checks.flag("include_last_offset", include_last_offset)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """A vector for each bag.

        `input` is flat ids with `offsets`, or has a bag in each row: padded ids, a nested tensor,
        or a COO or CSR matrix whose column numbers are ids and whose values are their weights.
        """
        with _sharded.sharing_refusal([self.table.store]):
            given = _inputs.of_bags(
                input, offsets, per_sample_weights, self.mode, closed=self.include_last_offset
            )
        return _autograd.run([self._read(given)])[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
