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
from emberstore.store.store import Table

Feature = tuple[str, TableLayer, Any]  # its name, its layer and its input


def read(features: Sequence[Feature]) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        operands = [_operands(layer, value) for _, layer, value in features]
        if all([_compiled.can_take(each) for each in operands]):  # noqa: C419 (for the tracer)
            return _compiled.read(operands)
    return _read_eagerly(features)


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
def _read_eagerly(features: Sequence[Feature]) -> Sequence[Tensor]:
    try:
        inputs = _checked(features)
    except Exception as error:
        refuse(error, [layer for _, layer, _ in features])
    recording = _autograd.is_recording()
    pairs = zip(features, inputs, strict=True)
    return _autograd.run([layer._read(given, recording) for (_, layer, _), given in pairs])


def _checked(features: Sequence[Feature]) -> list[_inputs.Input]:
    """Convert every feature first, so that a bad one raises before any table is read."""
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


def _operands(layer: TableLayer, value: Any) -> _compiled.Operands:
    if layer._pooling == "none":
        return _compiled.Operands(layer, "ids", value)
    parts = None if isinstance(value, Tensor) else _inputs.parts_of(value)
    if parts is None:
        return _compiled.Operands(layer, "rows", value)
    return _compiled.Operands(layer, "lengths", parts[0], parts[1], parts[2])
