"""A table's read in MindSpore's autograd graph, in PyNative mode.

Each layer has one trainable parameter, its anchor: a single number that nothing reads. A gradient
function that is given the anchor calls the layer back.
"""

import inspect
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
    if use.learns and _recomputed():
        raise RuntimeError(
            f"table {link.table.name!r} is read under recompute, whose two reads would differ in "
            "their new rows and counts. Keep its layer outside recompute"
        )
    if recording and use.learns:
        vectors = _Rows.apply(anchor, link, given)
    else:
        vectors = from_numpy(link.read(given.request, use), given.device)
    if recording and given.weights is not None:
        vectors = _Weights.apply(vectors, given.weights, link, given)
    return vectors


def _recomputed() -> bool:
    """Search the stack for `recompute`, since MindSpore has no way to read its own flag."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "mindspore.common.recompute":
        frame = frame.f_back
    return frame is not None


class _Rows(ms._Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, link: Link, given: Input) -> Tensor:
        ctx.anchor, ctx.link, ctx.request = anchor, link, given.request
        return from_numpy(link.read(given.request, Use.TRAIN), given.device)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        # It is copied, since the same memory may become the gradient of a dense parameter.
        ctx.link.gather(ctx.request, to_numpy(grads).copy())
        return ms.ops.zeros_like(ctx.anchor), None, None


class _Weights(ms._Function):
    """The weights have their own node, so that asking only for their gradient skips the table."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weights: Tensor, link: Link, given: Input) -> Tensor:
        ctx.link, ctx.given = link, given
        ctx.entries = link.entries(given.request) if ctx.needs_input_grad[1] else None
        return from_numpy(to_numpy(vectors), given.device)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        (request, device, weights), weight_grads = ctx.given, None
        if ctx.entries is not None:
            flat = ctx.link.weight_grads(request, ctx.entries, to_numpy(grads))
            weight_grads = from_numpy(flat.reshape(weights.shape), device).astype(weights.dtype)
        return grads, weight_grads, None, None
