"""Reads many features in one call. The collections, TorchRec's too, are built on this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emberstore._base.record import Ints
from emberstore.nn import _sharded
from emberstore.nn.torch import _autograd, _compiled, _inputs
from emberstore.nn.torch._layers import TableLayer
from emberstore.nn.torch._transfers import channel_to
from emberstore.store.store import Table

Feature = tuple[str, TableLayer, Any]  # its name, its layer and its input


def read(features: Sequence[Feature], observe: bool) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        operands = [_operands(layer, value, observe) for _, layer, value in features]
        if all([_compiled.can_take(each) for each in operands]):  # noqa: C419 (for the tracer)
            return _compiled.read(operands)
    return _read_eagerly(features, observe)


def prefetch(features: Sequence[Feature]) -> None:
    ids: dict[Table, list[Ints]] = {}
    for (_, layer, _), given in zip(features, _checked(features), strict=True):
        ids.setdefault(layer.table, []).append(given.request.ids)
    for table, parts in ids.items():
        table.prefetch(np.concatenate(parts))


def inverse_indices(features: Any) -> dict[str, Tensor] | None:
    """Where a `KeyedJaggedTensor` holds repeated bags once: each sample's bag, by feature."""
    if not hasattr(features, "inverse_indices_or_none"):
        return None
    found = features.inverse_indices_or_none()
    return None if found is None else dict(zip(found[0], found[1].unbind(), strict=True))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def refuse(error: Exception, layers: Sequence[TableLayer]) -> None:
    """Raise on every rank of a sharded store, since the others are about to read."""
    with _sharded.sharing_errors(layer.table.store for layer in layers):
        raise error


@_autograd.outside_compiler
def _read_eagerly(features: Sequence[Feature], observe: bool) -> Sequence[Tensor]:
    try:
        inputs = _checked(features)
        if observe is not True:
            inputs = [_inputs.with_options(given, observe) for given in inputs]
    except Exception as error:
        refuse(error, [layer for _, layer, _ in features])
    recording = _autograd.is_recording()
    pairs = zip(features, inputs, strict=True)
    return _autograd.run([layer._read(given, recording) for (_, layer, _), given in pairs])


def _checked(features: Sequence[Feature]) -> list[_inputs.Input]:
    """Convert every feature first, so that a bad one raises before any table is read."""
    _, layer, value = features[0]
    parts = _tensors_of(value) if layer._transfer == "distinct" else ()
    if parts and isinstance(parts[0], Tensor) and _is_remote(parts[0]):
        return _fetched(features, parts[0].device)
    return _converted(features)


def _is_remote(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _fetched(features: Sequence[Feature], device: torch.device) -> list[_inputs.Input]:
    """As `_converted`, with one copy and one wait for all that is on the device."""

    def is_fetched(part: object) -> bool:
        return (
            type(part) is Tensor
            and part.device == device
            and part.layout is torch.strided
            and not part.is_nested
        )

    given = [_tensors_of(value) for _, _, value in features]
    if not (remote := {id(part): part for parts in given for part in parts if is_fetched(part)}):
        return _converted(features)
    landed, wait = channel_to(device).download([*remote.values()])
    here, local = dict(zip(remote, landed, strict=True)), []
    for (name, layer, value), parts in zip(features, given, strict=True):
        moved = tuple(here.get(id(part), part) for part in parts)
        local.append((name, layer, moved[0] if len(moved) == 1 else moved or value))
    wait()
    inputs = _converted(local)
    for i, parts in enumerate(given):
        weights = (
            parts[2] if len(parts) == 3 and inputs[i].weights is not None else inputs[i].weights
        )
        inputs[i] = inputs[i]._replace(device=parts[0].device, weights=weights)
    return inputs


def _tensors_of(value: Any) -> tuple[Any, ...]:
    """A feature's ids, and any lengths and weights, unchecked."""
    return (value,) if isinstance(value, Tensor) else _inputs.parts_of(value) or ()


def _converted(features: Sequence[Feature]) -> list[_inputs.Input]:
    inputs = []
    for name, layer, value in features:
        mode, is_tensor = layer._pooling, isinstance(value, Tensor)
        try:
            if mode == "none":
                inputs.append(_inputs.of_ids(value) if is_tensor else _inputs.of_sequences(value))
            elif is_tensor:
                inputs.append(_inputs.of_bags(value, None, None, mode, closed=True))
            else:
                inputs.append(_inputs.of_lengths(value, mode))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"feature {name!r}: {error}") from None
    return inputs


def _operands(layer: TableLayer, value: Any, observe: bool) -> _compiled.Operands:
    if layer._pooling == "none":
        return _compiled.Operands(layer, "ids", value, None, None, observe)
    parts = None if isinstance(value, Tensor) else _inputs.parts_of(value)
    if parts is None:
        return _compiled.Operands(layer, "rows", value, None, None, observe)
    return _compiled.Operands(layer, "lengths", parts[0], parts[1], parts[2], observe)
