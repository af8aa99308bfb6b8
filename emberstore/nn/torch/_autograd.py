"""Reads of tables as one autograd node. `_anchor` explains the anchors that are its inputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from emberstore._base.record import Floats
from emberstore.nn import _maxima
from emberstore.nn._link import REPEAT, TRAIN, Use
from emberstore.nn._reads import read_all
from emberstore.nn.torch._anchor import AnchorWatch
from emberstore.nn.torch._device import Trip
from emberstore.nn.torch._inputs import CPU, Input, found_in, to_numpy
from emberstore.nn.torch._mailbox import Mailbox

Function = TypeVar("Function", bound=Callable[..., Any])

_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback


class Read(NamedTuple):
    mailbox: Mailbox
    watch: AnchorWatch
    anchor: Tensor
    input: Input
    use: Use
    target: torch.device | None  # where its distinct rows go; None if its vectors are made here


def outside_compiler(function: Function) -> Function:
    """As `torch.compiler.disable`, whose wrapper is spared where no compiler is at work."""
    disabled = torch.compiler.disable(function)  # type: ignore[no-untyped-call]

    @functools.wraps(function)
    def choose(*arguments: Any, **options: Any) -> Any:
        is_plain = not torch.compiler.is_compiling() and _frame_compiler() is None
        return (function if is_plain else disabled)(*arguments, **options)

    return cast(Function, choose)


def is_recording() -> bool:
    """Whether a backward pass may follow what is computed now."""
    # Reentrant checkpointing makes its first run inside a Function, where both kinds of gradient
    # are off. `no_grad` leaves the forward kind on.
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def target_of(transfer: str | None, anchor: Tensor, of_ids: torch.device) -> torch.device | None:
    """A read's `target`."""
    if transfer != "distinct":
        return None
    return of_ids if anchor.is_cpu else anchor.device


def trip_for(reads: Sequence[Read]) -> Trip | None:
    """None unless all of the reads move distinct rows, to one device."""
    target = reads[0].target
    if target is None or any(read.target != target for read in reads):
        return None
    return Trip([(read.mailbox.link, read.input, read.use) for read in reads], target)


def run(reads: Sequence[Read]) -> Sequence[Tensor]:
    """The result of each read, which autograd can differentiate."""
    learning, anchors, weighted, weights, nested = [], [], [], [], False
    for i, (_, _, anchor, (_, _, own_weights, offsets, _), use, _) in enumerate(reads):
        if use is TRAIN or use is REPEAT:
            learning.append(i)
            anchors.append(anchor)
        if own_weights is not None and own_weights.requires_grad:
            weighted.append(i)
            weights.append(own_weights)
        nested = nested or offsets is not None
    trip = trip_for(reads)
    if (anchors or weights) and torch.is_grad_enabled():
        # The Python around this serves only `torch.func`, which the inputs have refused already.
        function: Any = super(torch.autograd.Function, _ReadFunction)
        plan = reads, learning, weighted, trip
        results: Sequence[Tensor] = function.apply(plan, *anchors, *weights)
    else:
        results = forward(reads, (), trip)[0]
    if not nested:
        return results
    moved = trip.offsets if trip else {}
    return [_nested(results[i], moved.get(i, r.input.offsets)) for i, r in enumerate(reads)]


def run_one(read: Read) -> Tensor:
    """As `run`. A lone read that is neither nested, weighted nor of maxima has a shorter way."""
    _, _, anchor, (_, _, weights, offsets, maxima), use, target = read
    is_plain = weights is None and offsets is None and maxima is None and target is None
    if use is TRAIN and is_plain and torch.is_grad_enabled():
        function: Any = super(torch.autograd.Function, _ReadOneFunction)
        return function.apply(read, anchor)  # type: ignore[no-any-return]
    return run([read])[0]


def run_finding(read: Read, ids: Tensor) -> tuple[Tensor, Tensor]:
    """As `run_one`, and which of the `ids` had a row."""
    vectors = run_one(read)
    offsets = None if read.input.offsets is None else vectors.offsets()  # type: ignore[attr-defined]
    return vectors, _nested(found_in(read.input, ids).to(vectors.device), offsets)


def forward(
    reads: Sequence[Read], weighted: Sequence[int], trip: Trip | None, *, summing: bool = False
) -> tuple[list[Tensor], dict[int, Any]]:
    """The results, and by position the arrays that some need for their backward pass.

    `weighted` has the positions of the reads whose weights want a gradient. `summing` says that
    the backward pass will use the same `trip`.
    """
    wanted = []
    for mailbox, _, _, given, use, _ in reads:
        if use is TRAIN and mailbox.watches:
            mailbox.settle()
        wanted.append((mailbox.link, given.request, use))
    if trip:
        return trip.forward([read.anchor.dtype for read in reads], weighted, summing=summing)
    kept: dict[int, Any] = dict.fromkeys(weighted)
    arrays, results = read_all(wanted, kept), []
    for i, (mailbox, _, anchor, given, _, _) in enumerate(reads):
        array = arrays[i]
        if given.maxima is not None:
            array, kept[i] = _maxima.pool(given.maxima, array, mailbox.link.table.padding_id)
        results.append(_result(array, anchor, given.device))
    return results, kept


def backward(
    reads: Sequence[Read],
    of_rows: Mapping[int, Tensor],
    of_weights: Mapping[int, Tensor],
    kept: Mapping[int, Any],
    trip: Trip | None,
) -> dict[int, Tensor]:
    """Give the tables their gradients when this backward pass ends, and return the weights'.

    Both mappings have gradients of the reads' results, by position.
    """
    if trip is None:
        for i, grad in of_rows.items():
            _send(reads[i], _on_cpu(grad), kept.get(i))
        return {i: _weight_gradient(reads[i], _on_cpu(g), kept[i]) for i, g in of_weights.items()}
    with torch.no_grad():  # `create_graph` leaves gradients on.
        of_rows = {i: _dense(grad) for i, grad in of_rows.items()}
        of_weights = {i: _dense(grad) for i, grad in of_weights.items()}
        sums, weights = trip.backward(of_rows, of_weights, kept)
    for positions, gradient, wait in sums:
        mailbox = reads[positions[0]].mailbox
        layers = [(reads[i].watch, reads[i].anchor) for i in positions]
        _post(mailbox, functools.partial(_deliver_sums, mailbox, gradient, wait, layers))
    return weights


def _send(read: Read, grad: Tensor, kept: Any) -> None:
    mailbox, watch, anchor, given, _, _ = read
    if given.maxima is not None:
        grad = torch.from_numpy(_maxima.spread(to_numpy(grad), kept, len(given.request.ids)))
    _post(mailbox, functools.partial(_deliver, mailbox, watch, anchor, given.request, grad))


def _post(mailbox: Mailbox, deliver: Callable[[], None]) -> None:
    if mailbox.watches:
        mailbox.settle()
    # DDP and FSDP put the anchor's gradient in place in callbacks of their own, so this goes last.
    in_group = _MAY_HAVE_RANKS and torch.distributed.is_initialized()
    _at_end_of_pass(functools.partial(_at_end_of_pass, deliver) if in_group else deliver)


def _weight_gradient(read: Read, grad: Tensor, entries: Floats) -> Tensor:
    request, weights = read.input.request, read.input.weights
    assert weights is not None
    flat = read.mailbox.link.weight_grads(request, entries, to_numpy(grad))
    return torch.from_numpy(flat).to(weights).view(weights.shape)


def will_run(accumulator: Any) -> bool:
    """Whether this pass accumulates into an anchor's `.grad`, which `autograd.grad` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # PyTorch raises this for a leaf whose gradient `autograd.grad` returns.
        return False


class _ReadFunction(torch.autograd.Function):
    """Its tensors are the anchors of the reads that learn, and then the weights that do."""

    @staticmethod
    def forward(ctx: Any, plan: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        reads, learning, weighted, trip = plan
        results, kept = forward(reads, weighted, trip, summing=True)
        ctx.plan = *plan, kept
        ctx.set_materialize_grads(False)  # An unused result must not step its rows.
        if len(learning) < len(reads):
            constant = set(range(len(reads))).difference(learning, weighted)
            ctx.mark_non_differentiable(*(results[i] for i in constant))
        return tuple(results)

    @staticmethod
    @outside_compiler
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reads, learning, weighted, trip, kept = ctx.plan
        results: list[Tensor | None] = [None]
        of_rows, of_weights = {}, {i: grad for i in weighted if (grad := grads[i]) is not None}
        for i, (accumulator, _) in zip(learning, ctx.next_functions, strict=False):
            read, grad = reads[i], grads[i]
            if grad is not None and read.anchor.requires_grad and will_run(accumulator):
                of_rows[i] = grad
            results.append(None if grad is None else read.watch.zero_for(read.anchor))
        values = backward(reads, of_rows, of_weights, kept, trip)
        for i in weighted:
            read, grad = reads[i], grads[i]
            if grad is not None:
                grad = _OnceDifferentiable.apply(values[i], read.input.weights, grad, read.anchor)  # type: ignore[no-untyped-call]
            results.append(grad)
        return tuple(results)


class _ReadOneFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: Read, anchor: Tensor) -> Tensor:
        mailbox, _, _, given, _, _ = ctx.read = read
        if mailbox.watches:
            mailbox.settle()
        ctx.set_materialize_grads(False)
        return _result(mailbox.link.read(given.request, TRAIN), anchor, given.device)

    @staticmethod
    @outside_compiler
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is None:
            return None, None
        read = ctx.read
        if read.anchor.requires_grad and will_run(ctx.next_functions[0][0]):
            _send(read, _on_cpu(grad), None)
        return None, read.watch.zero_for(read.anchor)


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


# Where a compiled function calls `backward`, the compiler would trace autograd's callbacks too.
_deliver, _deliver_sums = outside_compiler(Mailbox.deliver), outside_compiler(Mailbox.deliver_sums)
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback
_MAY_HAVE_RANKS = torch.distributed.is_available()


def _result(array: Floats, anchor: Tensor, device_of_ids: torch.device) -> Tensor:
    result, dtype = torch.from_numpy(array), anchor.dtype
    if device_of_ids is CPU and result.dtype is dtype and anchor.is_cpu:
        return result
    # Ids may stay on the CPU, which spares a model on a GPU their trip there and back.
    device = device_of_ids if anchor.is_cpu else anchor.device
    return result.to(device, dtype)


def _nested(values: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return values
    return torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device))


def _dense(grad: Tensor) -> Tensor:
    return grad if grad.layout is torch.strided else grad.to_dense()


def _on_cpu(grad: Tensor) -> Tensor:
    """The copy is made in this CUDA stream, since a callback may run in another."""
    grad = _dense(grad)
    return grad if grad.is_cpu else grad.cpu()
