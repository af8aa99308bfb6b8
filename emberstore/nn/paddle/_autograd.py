"""A table's read in Paddle's autograd graph.

The table and the weights have a node each. `paddle.grad` raises if a node returns a gradient that
was not asked for, and does not tell the node which those are.
"""

from typing import Any

import paddle
from paddle import Tensor

from emberstore.nn._link import Link, Use
from emberstore.nn._request import IdRequest
from emberstore.nn.paddle._inputs import Input, from_numpy, to_numpy
from emberstore.nn.paddle._mailbox import Mailbox


def read(mailbox: Mailbox, anchor: Tensor, given: Input, *, training: bool) -> Tensor:
    link, grad_enabled = mailbox.link, paddle.is_grad_enabled()
    if grad_enabled and not anchor.stop_gradient:
        link.expect_gradient()
    use = link.use(training=training and grad_enabled, trainable=not anchor.stop_gradient)
    if use is Use.TRAIN:
        if paddle.core.eager._is_run_in_backward():
            raise RuntimeError(
                f"table {link.table.name!r} was read again in a backward pass, and its new rows "
                "would not be those of the first read. Keep its layer outside recompute"
            )
        mailbox.settle()
        vectors = _Rows.apply(anchor, mailbox, given.request, given.place)
    else:
        vectors = from_numpy(link.read(given.request, use), given.place)
    if grad_enabled and given.weights is not None and not given.weights.stop_gradient:
        vectors = vectors + _Weights.apply(given.weights, link, given.request)
    # An anchor starts as float32, so another type comes from a cast of the model.
    return vectors if anchor.dtype == paddle.float32 else vectors.astype(anchor.dtype)


class _Rows(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, mailbox: Mailbox, request: IdRequest, place: Any
    ) -> Tensor:
        ctx.anchor, ctx.mailbox, ctx.request = anchor, mailbox, request
        return from_numpy(mailbox.link.read(request, Use.TRAIN), place)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Tensor:
        return ctx.mailbox.deliver(ctx.anchor, ctx.request, grads)


class _Weights(paddle.autograd.PyLayer):
    """Zeros to add to the vectors, so that their gradient comes here too."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, link: Link, request: IdRequest) -> Tensor:
        ctx.weights, ctx.link, ctx.request = weights, link, request
        ctx.entries = link.entries(request)
        return paddle.zeros([*request.shape, link.dim], link.dtype.name, device=weights.place)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Tensor:
        weights = ctx.weights
        flat = ctx.link.weight_grads(ctx.request, ctx.entries, to_numpy(grads))
        values = paddle.to_tensor(flat, place=weights.place).astype(weights.dtype)
        if weights.is_sparse():
            return paddle.sparse.sparse_csr_tensor(
                weights.crows(), weights.cols(), values, weights.shape, place=weights.place
            )
        return values.reshape(weights.shape)
