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
    observe: Any = True
    return_found: Any = False


class _Plan(NamedTuple):
    """All of a read that is fixed when it is compiled. The operators get it as text."""

    form: str
    mode: str
    transfer: str
    dim: int
    recording: int
    training: int
    trainable: int
    has_weights: int
    weights_learn: int
    observe: int
    return_found: int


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
    _, form, ids, bounds, weights, observe, return_found = operands
    if not (isinstance(observe, bool) and isinstance(return_found, bool)):
        return False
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
    """What `_autograd.run` gives."""
    return _call(reads)[: len(reads)]


def read_one(operands: Operands) -> Any:
    """What a layer's call gives."""
    results = _call([operands])
    return (results[0], results[2]) if operands.return_found else results[0]


def _call(reads: Sequence[Operands]) -> list[Tensor]:
    """This function is traced, and the operators' bodies are not."""
    plans, handles, anchors, ids, bounds, weights = [], [], [], [], [], []
    recording = torch.is_grad_enabled()
    for layer, form, each_ids, each_bounds, each_weights, observe, return_found in reads:
        anchor, has_weights = layer.anchor, each_weights is not None
        weights_learn = recording and has_weights and each_weights.requires_grad
        flags = recording, layer.training, anchor.requires_grad, has_weights, weights_learn
        numbers = " ".join(["1" if flag else "0" for flag in (*flags, observe, return_found)])
        plans.append(
            f"{form} {layer._pooling} {layer._transfer or 'vectors'} {layer._dim} {numbers}"
        )
        handles.append(layer._handle)
        anchors.append(anchor if layer.training and not layer._read_only else anchor.detach())
        ids.append(each_ids)
        bounds.append(each_ids if each_bounds is None else each_bounds)
        weights.append(each_weights if has_weights else each_ids)
    results: list[Tensor] = _read(",".join(plans), handles, anchors, ids, bounds, weights)
    return results


def _parsed(plans: str) -> list[_Plan]:
    words = [plan.split() for plan in plans.split(",")]
    return [_Plan(form, mode, way, *map(int, numbers)) for form, mode, way, *numbers in words]


def _target(plans: list[_Plan], anchors: list[Tensor], ids: list[Tensor]) -> torch.device | None:
    """The device that all of the reads move distinct rows to, if there is one."""
    targets = {
        _autograd.target_of(plan.transfer, anchor, each.device)
        for plan, anchor, each in zip(plans, anchors, ids, strict=True)
    }
    return targets.pop() if len(targets) == 1 else None


def _input(plan: _Plan, ids: Tensor, bounds: Tensor, weights: Tensor) -> _inputs.Input:
    factors = weights if plan.has_weights else None
    if plan.form == "ids":
        given = _inputs.of_ids(ids)
    elif plan.form == "lengths":
        given = _inputs.of_lengths((ids, bounds, factors), plan.mode)
    else:
        offsets = None if plan.form == "rows" else bounds
        given = _inputs.of_bags(ids, offsets, factors, plan.mode, closed=plan.form != "starts")
    return _inputs.with_options(given, bool(plan.observe), bool(plan.return_found))


@torch.library.custom_op("emberstore::read", mutates_args=())
def _read(
    plans: str,
    handles: list[Tensor],
    anchors: list[Tensor],
    ids: list[Tensor],
    bounds: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor]:
    """The results; for each what its backward pass needs, which may be nothing; and any `found`."""
    parsed, layers, reads = _parsed(plans), [_LAYERS[int(handle)] for handle in handles], []
    with _sharded.sharing_refusal(layer.table.store for layer in layers):
        inputs = [*map(_input, parsed, ids, bounds, weights)]
    target = _target(parsed, anchors, ids)
    for plan, layer, anchor, given in zip(parsed, layers, anchors, inputs, strict=True):
        recording = bool(plan.recording) or _autograd.is_recording()
        read = layer._read(given, recording, (bool(plan.training), bool(plan.trainable)))
        reads.append(read._replace(anchor=anchor, target=target))
    weighted = [i for i, plan in enumerate(parsed) if plan.weights_learn]
    results, kept = _autograd.forward(reads, weighted, _autograd.trip_for(reads))
    if len(results) > 1:  # An operator's results may not share memory.
        results = [result.clone() for result in results]
    for i, plan in enumerate(parsed):
        needed = torch.as_tensor(kept.get(i, ()), device=target or "cpu")
        results.append(needed.double() if plan.weights_learn else needed.long())
    if parsed[0].return_found:
        results.append(_inputs.found_in(inputs[0], ids[0]).to(results[0].device))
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
    results, kept, place = [], [], _target(_parsed(plans), anchors, ids) or "cpu"
    for plan, anchor, each, ends in zip(_parsed(plans), anchors, ids, bounds, strict=True):
        if plan.form in ("ids", "rows"):
            shape = each.shape if plan.form == "ids" else each.shape[:-1]
        else:
            shape = torch.Size([ends.shape[0] - int(plan.form == "offsets")])
        device = each.device if anchor.device.type == "cpu" else anchor.device
        results.append(anchor.new_empty((*shape, plan.dim), device=device))
        if plan.weights_learn:
            kept.append(torch.empty((each.numel(), plan.dim), dtype=torch.float64, device=place))
        else:
            size = (results[-1].numel() // plan.dim, plan.dim) if plan.mode == "max" else (0,)
            kept.append(torch.empty(size, dtype=torch.int64, device=place))
    if (first := _parsed(plans)[0]).return_found:
        found = ids[0].shape if first.form == "ids" else (ids[0].numel(),)
        kept.append(results[0].new_empty(found, dtype=torch.bool))
    return results + kept


@torch.library.custom_op("emberstore::gather", mutates_args=())
def _gather(
    plans: str,
    handles: list[Tensor],
    anchors: list[Tensor],
    ids: list[Tensor],
    bounds: list[Tensor],
    weights: list[Tensor],
    kept: list[Tensor],
    grads: list[Tensor],
    target: torch.device | None,
) -> list[Tensor]:
    """Give tables the gradients of reads. Returns those of the anchors, and then the weights'."""
    parsed, reads, needed = _parsed(plans), [], dict[int, Any]()
    of_rows, of_weights = {}, {}
    for i, plan in enumerate(parsed):
        layer, given = _LAYERS[int(handles[i])], _input(plan, ids[i], bounds[i], weights[i])
        link, anchor = layer._mailbox.link, layer.anchor
        use = link.use(training=bool(plan.training), trainable=bool(plan.trainable))
        reads.append(_autograd.Read(layer._mailbox, layer._watch, anchor, given, use, target))
        grad = grads[i] if target else grads[i].to("cpu", copy=True)  # The graph reuses its memory.
        if use.learns and anchor.requires_grad and _accumulates(anchor):
            of_rows[i] = grad
        each = kept[i]
        if plan.weights_learn:
            of_weights[i], each = grad, each.to(getattr(torch, link.dtype.name))
        needed[i] = each if target else each.numpy()
    found = _autograd.backward(reads, of_rows, of_weights, needed, _autograd.trip_for(reads))
    zeros = [anchor.new_zeros(anchor.shape) for anchor in anchors]
    return zeros + [found[i] if i in found else a.new_empty(0) for i, a in enumerate(anchors)]


@torch.library.register_fake("emberstore::gather")  # type: ignore[untyped-decorator]
def _(
    plans: str,
    handles: list[Tensor],
    anchors: list[Tensor],
    ids: list[Tensor],
    bounds: list[Tensor],
    weights: list[Tensor],
    kept: list[Tensor],
    grads: list[Tensor],
    target: torch.device | None,
) -> list[Tensor]:
    of_weights = [
        each.new_empty(each.shape) if plan.weights_learn else anchor.new_empty(0)
        for plan, anchor, each in zip(_parsed(plans), anchors, weights, strict=True)
    ]
    return [anchor.new_empty(anchor.shape) for anchor in anchors] + of_weights


def _accumulates(anchor: Tensor) -> bool:
    for node, _ in getattr(torch._C._current_autograd_node(), "next_functions", ()):
        if getattr(node, "variable", None) is anchor:
            return _autograd.will_run(node)
    return True


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.plans, handles, anchors, ids, bounds, weights = inputs
    count, ctx.target = len(handles), _target(_parsed(ctx.plans), anchors, ids)
    # Copies leave the caller free to change the ids before the backward pass.
    copies = [each.clone() for each in (*ids, *bounds)]
    blanks = [anchor.new_empty(anchor.shape) for anchor in anchors]
    ctx.save_for_backward(*handles, *blanks, *copies, *weights, *output[count : 2 * count])
    ctx.set_materialize_grads(False)
    learns = [a.requires_grad or w.requires_grad for a, w in zip(anchors, weights, strict=True)]
    ctx.mark_non_differentiable(
        *output[count:], *(output[i] for i in range(count) if not learns[i])
    )


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    plans, saved = ctx.plans.split(","), ctx.saved_tensors
    nothing: list[Tensor | None] = [None] * len(plans)
    of_anchors, of_weights = nothing.copy(), nothing.copy()
    if used := [i for i in range(len(plans)) if grads[i] is not None]:
        tensors = [[saved[start + i] for i in used] for start in range(0, len(saved), len(plans))]
        chosen = ",".join(plans[i] for i in used)
        results = _gather(chosen, *tensors, [grads[i] for i in used], ctx.target)
        for n, (i, plan) in enumerate(zip(used, _parsed(chosen), strict=True)):
            of_anchors[i] = results[n]
            of_weights[i] = results[len(used) + n] if plan.weights_learn else None
    return None, nothing, of_anchors, nothing, nothing, of_weights


torch.library.register_autograd("emberstore::read", _backward, setup_context=_keep_inputs)
_register_effectful_op(torch.ops.emberstore.read.default, _EffectType.ORDERED)
_register_effectful_op(torch.ops.emberstore.gather.default, _EffectType.ORDERED)
