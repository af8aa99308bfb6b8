"""A table's read in MindSpore's autograd graph, in PyNative mode.

Each layer has one trainable parameter, its anchor: a single number that nothing reads. A gradient
function that is given the anchor calls the layer back.
"""

from typing import Any

import mindspore as ms
from mindspore import Tensor
from mindspore.graph.api import _pynative_executor as executor

from emberstore.nn._link import Link, Use
from emberstore.nn.mindspore._inputs import Input, from_numpy, to_numpy


def read(link: Link, anchor: Tensor, given: Input, *, training: bool | None) -> Tensor:
    """With `training` None, it trains only inside a gradient function."""
    recording = executor.requires_grad()
    training = recording if training is None else training and executor.enable_grad()
    if recording and anchor.requires_grad:
        link.expect_gradient()
    use = link.use(training=bool(training), trainable=anchor.requires_grad)
    if not recording or not (use.learns or given.weights is not None):
        return from_numpy(link.read(given.request, use), given.device)
    return _Read.apply(anchor if use.learns else None, given.weights, link, given, use)


class _Read(ms._Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, weights: Tensor | None, link: Link, given: Input, use: Use
    ) -> Tensor:
        vectors = link.read(given.request, use)
        ctx.anchor, ctx.link, ctx.given = anchor, link, given
        ctx.entries = link.entries(given.request) if ctx.needs_input_grad[1] else None
        return from_numpy(vectors, given.device)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        (request, device, weights), values = ctx.given, to_numpy(grads)
        anchor_grad = weight_grads = None
        if ctx.anchor is not None:
            # A copy, since the same memory may become the gradient of a dense parameter.
            ctx.link.gather(request, values.copy())
            anchor_grad = ms.ops.zeros_like(ctx.anchor)
        if ctx.entries is not None:
            flat = ctx.link.weight_grads(request, ctx.entries, values)
            weight_grads = from_numpy(flat.reshape(weights.shape), device).astype(weights.dtype)
        return anchor_grad, weight_grads, None, None, None
