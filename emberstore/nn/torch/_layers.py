"""The layers over one table."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from emberstore._base import checks
from emberstore.nn import _sharded
from emberstore.nn._link import EVALUATE, REPEAT, TRAIN, Link, Use
from emberstore.nn.torch import _autograd, _compiled, _inputs
from emberstore.nn.torch._anchor import AnchorWatch
from emberstore.nn.torch._mailbox import Mailbox
from emberstore.nn.torch._state import HoldsTable
from emberstore.store.store import Table


class TableLayer(HoldsTable):
    _pooling = "none"

    def __init__(self, table: Table, *, freeze: bool = False, transfer: str | None = None) -> None:
        super().__init__()
        self._transfer = _inputs.checked_transfer(transfer)
        if not isinstance(table, Table):  # A wrapper expects to be asked for the vectors.
            self._transfer = "vectors"
        self._mailbox, self._watch = Mailbox.of(link := Link.of(table)), AnchorWatch()
        self._may_drift = not _sharded.is_sharded(table.store)
        # A compiled graph reads these, and could not follow the way through the table.
        self._handle = _compiled.handle_for(self)
        self._dim, self._read_only = link.dim, link.read_only
        self.anchor = torch.nn.Parameter(
            torch.zeros(1, dtype=getattr(torch, table.dtype.name)),
            requires_grad=not checks.flag("freeze", freeze),
        )

    @property
    def table(self) -> Table:
        """The table that holds this layer's rows."""
        return self._mailbox.link.table

    @property
    def embedding_dim(self) -> int:
        """The length of a vector."""
        return self._dim

    def prefetch(self, input: Tensor) -> None:
        """A hint that this input comes soon. It lets `es.prefetched` take the layer."""
        self.table.prefetch(_inputs.every_id(input))

    def extra_repr(self) -> str:
        """The table's name and dim, for the model's `repr`."""
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise self._has_no_weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise self._has_no_weight()
        if name == "anchor" and hasattr(value, "device_mesh"):
            self._watch.sharded = value
        super().__setattr__(name, value)

    def _has_no_weight(self) -> AttributeError:
        return AttributeError(
            f"a layer over table {self.table.name!r} has no weight, since its rows are in the "
            "store. Read rows by calling the layer with their ids, and set them with "
            "layer.table.assign(ids, vectors). To tie two layers, make both over the same table"
        )

    def _resting_anchor(self) -> Tensor:
        """The anchor that optimizers hold."""
        return self.anchor if self._watch.sharded is None else self._watch.sharded

    def _read(
        self, given: _inputs.Input, recording: bool, traced: tuple[bool, bool] | None = None
    ) -> _autograd.Read:
        """`traced` says whether the layer was training and trainable when it was compiled."""
        mailbox, watch, anchor = self._mailbox, self._watch, self._parameters.get("anchor")
        anchor = self.anchor if anchor is None else anchor  # A wrapper may have replaced it.
        target = None
        if self._transfer:
            target = _autograd.target_of(self._transfer, anchor, given.device)
        if not recording:
            return tuple.__new__(_autograd.Read, (mailbox, watch, anchor, given, EVALUATE, target))
        training, trainable = traced or (self.training, anchor.requires_grad)
        if trainable:
            mailbox.link.expect_gradient()
        use = mailbox.link.use(training=training, trainable=trainable)
        if use is TRAIN and torch._C._current_graph_task_id() != -1:
            use = REPEAT  # Checkpointing reads twice, but counts once.
        wrapper = DistributedDataParallel._active_ddp_module
        if (wrapper is not None or watch.sharded is not None) and self._may_drift:
            self._warn_if_replicated(wrapper, use)
        return tuple.__new__(_autograd.Read, (mailbox, watch, anchor, given, use, target))

    def _warn_if_replicated(self, wrapper: Any, use: Use) -> None:
        sharded: Any = self._watch.sharded
        ranks = sharded.device_mesh if wrapper is None else wrapper.process_group
        if use is TRAIN and ranks.size() > 1:
            self._may_drift = False
            warnings.warn(
                f"table {self.table.name!r} is in a plain Store, so each of the {ranks.size()} "
                "ranks trains rows of its own and they drift apart. Open the store with "
                "emberstore.distributed.ShardedStore",
                stacklevel=2,
            )


class Embedding(TableLayer):
    """`torch.nn.Embedding` over a table from `Store.table`. A `TableOptimizer` trains it.

    With `freeze`, it reads rows and keeps them from expiring, but makes and trains none.

    `transfer` says what crosses to the result's device: all "vectors", as by default, or the
    "distinct" rows, which are expanded there. The second has not yet run on a GPU.
    """

    def forward(self, input: Tensor, *, observe: bool = True, return_found: bool = False) -> Any:
        """Vectors of shape `input.shape + (dim,)`, on the GPU if the layer or the ids are.

        With `observe=False`, as for sampled negatives, existing rows train, but no id is counted,
        admitted or marked as used. With `return_found` the result is a pair, whose second tensor
        says in the shape of `input` which ids were read from a row of their own.
        """
        if torch.compiler.is_compiling():
            operands = _compiled.Operands(self, "ids", input, None, None, observe, return_found)
            if _compiled.can_take(operands):
                return _compiled.read_one(operands)
        return self._eager(input, observe, return_found)

    @_autograd.outside_compiler
    def _eager(self, input: Tensor, observe: bool, return_found: bool) -> Any:
        try:
            given = _inputs.of_ids(input)
            if observe is not True or return_found is not False:
                given = _inputs.with_options(given, observe, return_found)
        except Exception:
            with _sharded.sharing_errors([self.table.store]):
                raise
        read = self._read(given, _autograd.is_recording())
        return _autograd.run_finding(read, input) if return_found else _autograd.run_one(read)


class EmbeddingBag(TableLayer):
    """`torch.nn.EmbeddingBag` over a table from `Store.table`. A `TableOptimizer` trains it.

    `mode` is "sum", "mean", "sqrtn" or "max". With `include_last_offset`, offsets end with the
    number of ids. With `freeze`, it reads rows but makes and trains none. `transfer` is as for
    `Embedding`.
    """

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        freeze: bool = False,
        transfer: str | None = None,
    ) -> None:
        super().__init__(table, freeze=freeze, transfer=transfer)
        self.mode = _inputs.checked_mode(mode)
        self.include_last_offset = checks.flag("include_last_offset", include_last_offset)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        """A vector for each bag.

        `input` is flat ids with `offsets`, or has a bag in each row: padded ids, a nested tensor,
        or a COO or CSR matrix whose column numbers are ids and whose values are their weights.
        `per_sample_weights` has a weight for each id, in the form of `input`.

        `observe` and `return_found` are as for `Embedding`, but the second tensor is flat, with an
        entry for each id of each bag.
        """
        if torch.compiler.is_compiling():
            form = "offsets" if self.include_last_offset else "starts"
            form = "rows" if offsets is None else form
            operands = _compiled.Operands(
                self, form, input, offsets, per_sample_weights, observe, return_found
            )
            if _compiled.can_take(operands):
                return _compiled.read_one(operands)
        return self._eager(input, offsets, per_sample_weights, observe, return_found)

    def extra_repr(self) -> str:
        """The table's name, its dim and the mode, for the model's `repr`."""
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @property
    def _pooling(self) -> str:  # type: ignore[override]
        return self.mode

    @_autograd.outside_compiler
    def _eager(
        self,
        input: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        observe: bool,
        return_found: bool,
    ) -> Any:
        try:
            closed = self.include_last_offset
            given = _inputs.of_bags(input, offsets, weights, self.mode, closed=closed)
            if observe is not True or return_found is not False:
                given = _inputs.with_options(given, observe, return_found)
        except Exception:
            with _sharded.sharing_errors([self.table.store]):
                raise
        read = self._read(given, _autograd.is_recording())
        return _autograd.run_finding(read, input) if return_found else _autograd.run_one(read)
