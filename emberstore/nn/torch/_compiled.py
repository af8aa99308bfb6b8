"""Reads of tables as custom operators, which `torch.compile` keeps in its graph.

Both operators are declared to have ordered effects. So the compiler never drops, merges, repeats or
reorders them, any of which would change a table's counts or its gradients.

A graph can hold no Python object, so a layer appears in it as a tensor with a number, its handle.
The graph is then the same for all layers of one shape.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from emberstore.nn import _sharded
from emberstore.nn._link import Use
from emberstore.nn.torch import _autograd, _inputs

_LAYERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Operands(NamedTuple):
    """One read. `form` says what `bounds` holds, if anything: see `_input`."""

    layer: Any
    form: str
    ids: Any
    bounds: Any = None
    weights: Any = None


class _Plan(NamedTuple):
    """All of a read that is fixed when it is compiled. The operators get it as text."""

    form: str
    mode: str
    dim: int
    recording: int
    training: int
    trainable: int
    has_weights: int
    weights_learn: int


def handle_for(layer: Any) -> Tensor:
    _LAYERS[number := next(_NUMBERS)] = layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def can_take(operands: Operands) -> bool:
    """Other inputs, bad ones among them, are read outside the graph."""
    if _is_exporting():
        raise RuntimeError(
            "an exported program cannot reach a store. Export emberstore.nn.torch.materialize("
            "model), or look the vectors up first and pass them in"
        )
    if _in_subgraph():
        return False
    _, form, ids, bounds, weights = operands
    for each in (ids, bounds, weights):
        plain = isinstance(each, Tensor) and each.layout == torch.strided and not each.is_nested
        if not (plain or each is None):
            return False
    if ids is None or form == "ids":
        return ids is not None
    return bool(ids.dim() > 1 if form == "rows" else bounds is not None and bounds.dim() == 1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Older releases of PyTorch take this to be true wherever they trace it."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _in_subgraph() -> bool:
    """As inside `checkpoint`, where PyTorch loses track of an operator's effects."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return InstructionTranslator.current_tx().output.current_tracer.parent is not None
    except AttributeError:
        return False


def read(reads: Sequence[Operands]) -> list[Tensor]:
    """What `_autograd.run` gives. This function is traced, and the operators' bodies are not."""
    plans, handles, anchors, ids, bounds, weights = [], [], [], [], [], []
    recording = torch.is_grad_enabled()
    for layer, form, each_ids, each_bounds, each_weights in reads:
        anchor, has_weights = layer.anchor, each_weights is not None
        weights_learn = recording and has_weights and each_weights.requires_grad
        flags = recording, layer.training, anchor.requires_grad, has_weights, weights_learn
        numbers = " ".join(["1" if flag else "0" for flag in flags])
        plans.append(f"{form} {layer._pooling} {layer._dim} {numbers}")
        handles.append(layer._handle)
        anchors.append(anchor if layer.training and not layer._read_only else anchor.detach())
        ids.append(each_ids)
        bounds.append(each_ids if each_bounds is None else each_bounds)
        weights.append(each_weights if has_weights else each_ids)
    results: list[Tensor] = _read(",".join(plans), handles, anchors, ids, bounds, weights)
    return results[: len(reads)]


def _parsed(plans: str) -> list[_Plan]:
    words = [plan.split() for plan in plans.split(",")]
    return [_Plan(form, mode, *map(int, numbers)) for form, mode, *numbers in words]


def _input(plan: _Plan, ids: Tensor, bounds: Tensor, weights: Tensor) -> _inputs.Input:
    given = weights if plan.has_weights else None
    if plan.form == "ids":
        return _inputs.of_ids(ids)
    if plan.form == "lengths":
        return _inputs.of_lengths((ids, bounds, given), plan.mode)
    offsets = None if plan.form == "rows" else bounds
    return _inputs.of_bags(ids, offsets, given, plan.mode, closed=plan.form != "starts")


@torch.library.custom_op("emberstore::read", mutates_args=())
def _read(
    plans: str,
    handles: list[Tensor],
    anchors: list[Tensor],
    ids: list[Tensor],
    bounds: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor]:
    """The results, and then for each what its backward pass needs, which may be nothing."""
    parsed, layers, reads = _parsed(plans), [_LAYERS[int(handle)] for handle in handles], []
    with _sharded.sharing_refusal(layer.table.store for layer in layers):
        inputs = [*map(_input, parsed, ids, bounds, weights)]
    for plan, layer, anchor, given in zip(parsed, layers, anchors, inputs, strict=True):
        recording = bool(plan.recording) or _autograd.is_recording()
        read = layer._read(given, recording, (bool(plan.training), bool(plan.trainable)))
        reads.append(read._replace(anchor=anchor))
    weighted = [i for i, plan in enumerate(parsed) if plan.weights_learn]
    results, kept = _autograd.forward(reads, weighted)
    if len(results) > 1:  # An operator's results may not share memory.
        results = [result.clone() for result in results]
    for i, plan in enumerate(parsed):
        needed = torch.from_numpy(kept[i]) if i in kept else torch.empty(0, device="cpu")
        results.append(needed.double() if plan.weights_learn else needed.long())
    return results


@torch.library.register_fake("emberstore::read")  # type: ignore[untyped-decorator]
def _(
    plans: str,
    handles: list[Tensor],
    anchors: list[Tensor],
    ids: list[Tensor],
    bounds: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor]:
    results, kept = [], []
    for plan, anchor, each, ends in zip(_parsed(plans), anchors, ids, bounds, strict=True):
        if plan.form in ("ids", "rows"):
            shape = each.shape if plan.form == "ids" else each.shape[:-1]
        else:
            shape = torch.Size([ends.shape[0] - int(plan.form == "offsets")])
        device = each.device if anchor.device.type == "cpu" else anchor.device
        results.append(anchor.new_empty((*shape, plan.dim), device=device))
        if plan.weights_learn:
            kept.append(torch.empty((each.numel(), plan.dim), dtype=torch.float64, device="cpu"))
        else:
            size = (results[-1].numel() // plan.dim, plan.dim) if plan.mode == "max" else (0,)
            kept.append(torch.empty(size, dtype=torch.int64, device="cpu"))
    return results + kept


@torch.library.custom_op("emberstore::gather", mutates_args=())
def _gather(
    plan: str,
    handle: Tensor,
    anchor: Tensor,
    ids: Tensor,
    bounds: Tensor,
    weights: Tensor,
    kept: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor]:
    """Give a table the gradient of one read. Returns those of the anchor and of the weights."""
    (parsed,), layer = _parsed(plan), _LAYERS[int(handle)]
    given, link = _input(parsed, ids, bounds, weights), layer._mailbox.link
    read = _autograd.Read(layer._mailbox, layer._watch, layer.anchor, given, Use.TRAIN)
    grad = grad.to("cpu", copy=True)  # The graph reuses its memory.
    learns = link.use(training=bool(parsed.training), trainable=bool(parsed.trainable)).learns
    if learns and read.anchor.requires_grad and _accumulates(read.anchor):
        _autograd.send(read, grad, kept.numpy())
    if not parsed.weights_learn:
        return anchor.new_zeros(anchor.shape), anchor.new_empty(0)
    entries = kept.numpy().astype(link.dtype)
    return anchor.new_zeros(anchor.shape), _autograd.weight_gradient(read, grad, entries)


@torch.library.register_fake("emberstore::gather")  # type: ignore[untyped-decorator]
def _(
    plan: str,
    handle: Tensor,
    anchor: Tensor,
    ids: Tensor,
    bounds: Tensor,
    weights: Tensor,
    kept: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor]:
    learns = _parsed(plan)[0].weights_learn
    of_weights = weights.new_empty(weights.shape) if learns else anchor.new_empty(0)
    return anchor.new_empty(anchor.shape), of_weights


def _accumulates(anchor: Tensor) -> bool:
    for node, _ in getattr(torch._C._current_autograd_node(), "next_functions", ()):
        if getattr(node, "variable", None) is anchor:
            return _autograd.will_run(node)
    return True


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.plans, handles, anchors, ids, bounds, weights = inputs
    count = len(handles)
    # Copies leave the caller free to change the ids before the backward pass.
    copies = [each.clone() for each in (*ids, *bounds)]
    blanks = [anchor.new_empty(anchor.shape) for anchor in anchors]
    ctx.save_for_backward(*handles, *blanks, *copies, *weights, *output[count:])
    ctx.set_materialize_grads(False)
    learns = [a.requires_grad or w.requires_grad for a, w in zip(anchors, weights, strict=True)]
    ctx.mark_non_differentiable(
        *output[count:], *(output[i] for i in range(count) if not learns[i])
    )


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    plans, saved = ctx.plans.split(","), ctx.saved_tensors
    nothing: list[Tensor | None] = [None] * len(plans)
    of_anchors, of_weights = nothing.copy(), nothing.copy()
    for i, plan in enumerate(plans):
        if grads[i] is not None:
            of_anchors[i], of_each = _gather(plan, *saved[i :: len(plans)], grads[i])
            of_weights[i] = of_each if _parsed(plan)[0].weights_learn else None
    return None, nothing, of_anchors, nothing, nothing, of_weights


torch.library.register_autograd("emberstore::read", _backward, setup_context=_keep_inputs)
_register_effectful_op(torch.ops.emberstore.read.default, _EffectType.ORDERED)
_register_effectful_op(torch.ops.emberstore.gather.default, _EffectType.ORDERED)
