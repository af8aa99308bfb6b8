"""Reads of tables as one autograd node. `_mailbox` explains the anchors that are its inputs."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emberstore._base.record import Floats
from emberstore.nn._link import Link, Use
from emberstore.nn._reads import read_all
from emberstore.nn.torch._inputs import Input, to_numpy
from emberstore.nn.torch._mailbox import Mailbox


class Read(NamedTuple):
    mailbox: Mailbox
    anchor: Tensor
    input: Input
    use: Use


def current_use(link: Link, *, training: bool, trainable: bool) -> Use:
    """A read's `Use` in autograd's present state. Checkpointing reads twice, but counts once."""
    # Reentrant checkpointing makes its first run inside a Function, where both kinds of gradient
    # are off. `no_grad` leaves the forward kind on.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    recording = torch.is_grad_enabled() or in_function
    if recording and trainable:
        link.expect_gradient()
    use = link.use(training=training and recording, trainable=trainable)
    in_backward = torch._C._current_graph_task_id() != -1
    return Use.REPEAT if use is Use.TRAIN and in_backward else use


def run(reads: Sequence[Read]) -> list[Tensor]:
    for read in reads:
        if read.use is Use.TRAIN:
            read.mailbox.settle()
    anchors = [read.anchor if read.use.learns else None for read in reads]
    weights = [read.input.weights if torch.is_grad_enabled() else None for read in reads]
    results = _ReadFunction.apply(reads, *anchors, *weights)  # type: ignore[no-untyped-call]
    return list(map(_nested, results, (read.input.offsets for read in reads)))


def _nested(values: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return values
    return torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device))


class _ReadFunction(torch.autograd.Function):
    """Its inputs are the reads, then each one's anchor or None, then each one's weights or None."""

    @staticmethod
    def forward(ctx: Any, reads: Sequence[Read], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        arrays = read_all([(read.mailbox.link, read.input.request, read.use) for read in reads])
        weighted = ctx.needs_input_grad[1 + len(reads) :]
        ctx.reads = reads
        ctx.entries = [
            read.mailbox.link.entries(read.input.request) if needed else None
            for read, needed in zip(reads, weighted, strict=True)
        ]
        results = list(map(_result, reads, arrays))
        ctx.set_materialize_grads(False)  # An unused result must not step its rows.
        ctx.mark_non_differentiable(
            *(results[i] for i, read in enumerate(reads) if not (read.use.learns or weighted[i]))
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        marks: list[Tensor | None] = [None] * len(grads)
        weight_grads: list[Tensor | None] = [None] * len(grads)
        edges = iter(ctx.next_functions)  # one for each input that is a tensor
        for i, (read, grad) in enumerate(zip(ctx.reads, grads, strict=True)):
            accumulator = next(edges)[0] if read.use.learns else None
            if grad is None:
                continue
            request, weights = read.input.request, read.input.weights
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            # The copy is made in this CUDA stream, since the callback may run in another.
            on_cpu = grad.cpu()
            if read.use.learns and read.anchor.requires_grad and _will_run(accumulator):
                marks[i] = read.mailbox.mark_for(read.anchor)
                deliver = functools.partial(read.mailbox.deliver, read.anchor, request, on_cpu)
                torch.autograd.Variable._execution_engine.queue_callback(deliver)
            elif read.use.learns:
                marks[i] = torch.zeros_like(read.anchor)
            if ctx.entries[i] is not None:
                flat = read.mailbox.link.weight_grads(request, ctx.entries[i], to_numpy(on_cpu))
                value = torch.from_numpy(flat).to(weights).view(weights.shape)
                weight_grads[i] = _OnceDifferentiable.apply(value, weights, grad, read.anchor)  # type: ignore[no-untyped-call]
        return None, *marks, *weight_grads


class _OnceDifferentiable(torch.autograd.Function):
    """Makes a second derivative raise. `create_graph` would take the gradient for a constant."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *_sources: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *_grads: Tensor) -> None:
        raise RuntimeError(
            "the gradient of an EmbeddingBag's weights cannot be differentiated again. Read the "
            "ids with an Embedding, and weigh its vectors in PyTorch"
        )


def _result(read: Read, array: Floats) -> Tensor:
    result, dtype = torch.from_numpy(array), read.anchor.dtype
    # Ids may stay on the CPU, which spares a model on a GPU their trip there and back.
    device = read.input.device if read.anchor.is_cpu else read.anchor.device
    return result if (result.device, result.dtype) == (device, dtype) else result.to(device, dtype)


def _will_run(accumulator: Any) -> bool:
    """Whether this pass accumulates into an anchor's `.grad`, which `autograd.grad` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # PyTorch raises this for a leaf whose gradient `autograd.grad` returns.
        return False
