"""A lookup in dynamic mode. The tables step when the backward pass ends."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from emberstore.compat.paddle._lookup import Lookup
from emberstore.nn.paddle._inputs import from_numpy, to_numpy


def read(lookup: Lookup, ids: Tensor) -> Tensor:
    if not (lookup.use.learns and paddle.is_grad_enabled()):
        vectors = lookup.read(to_numpy(ids), evaluating=not paddle.is_grad_enabled())
        return from_numpy(vectors, ids.place)
    if paddle.core.eager._is_run_in_backward():
        raise RuntimeError(
            f"table {lookup.link.table.name!r} was read again in a backward pass, and its new rows "
            "would not be those of the first read. Keep sparse_embedding outside recompute"
        )
    # Autograd calls back only a node that has an input to differentiate.
    anchor = paddle.zeros([1], "float32")
    anchor.stop_gradient = False
    return _Rows.apply(anchor, lookup, ids.numpy(), ids.place)


class _Rows(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, lookup: Lookup, ids: Any, place: Any) -> Tensor:
        ctx.lookup, ctx.ids = lookup, ids
        return from_numpy(lookup.read(ids), place)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Tensor:
        lookup = ctx.lookup
        values = lookup.gather(ctx.ids, to_numpy(grads).copy())
        if not np.isfinite(values).all():  # Paddle would wrap the step's error in a SystemError.
            lookup.runtime.discard()
            raise ValueError(
                f"the gradients of table {lookup.link.table.name!r} must be finite. No table was "
                "changed"
            )
        paddle.core.eager._add_backward_final_hook(lookup.runtime.step)
        return paddle.zeros([1], "float32")
