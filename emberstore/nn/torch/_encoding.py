"""State dicts as plain data, which a commit's `extra` takes. Nothing is pickled.

None, bools, 64-bit integers, floats, text and bytes stand for themselves. Every other value is a
list that starts with the name of its kind.
"""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emberstore._base import checks
from emberstore.errors import VersionError

_SEQUENCES: dict[str, Any] = {
    "list": list,
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {
    "counter": collections.Counter,
    "ordered": collections.OrderedDict,
    "dict": dict,
}


def encode(value: Any, where: str) -> Any:
    """`where` names the value in an error. A tensor that is sharded is gathered from all ranks."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.dtype.str, list(value.shape), value.tobytes()]
    if isinstance(value, int) and not checks.INT64_MIN <= value <= checks.INT64_MAX:
        return ["integer", hex(value)]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        return _encode_tensor(value, where)
    if isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, str(value)]
    if isinstance(value, Mapping):
        kind = next((name for name, each in _MAPPINGS.items() if isinstance(value, each)), "dict")
        items = [[encode(k, where), encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
        return [kind, items, encode(getattr(value, "_metadata", None), where)]
    for kind, each in _SEQUENCES.items():
        if isinstance(value, each):
            return [kind, [encode(item, f"{where}[{i}]") for i, item in enumerate(value)]]
    raise TypeError(
        f"{where} is {checks.show(value)}, which cannot be saved without pickling it. A state dict "
        "may hold tensors, arrays, numbers, text, bytes, lists, tuples, sets and dicts"
    )


def decode(data: Any) -> Any:
    match data:
        case ["tensor", dtype, shape, content]:
            flat = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
            empty = torch.empty(shape, dtype=_dtype(dtype), device="cpu") if not content else None
            return flat.view(_dtype(dtype)).view(shape) if empty is None else empty
        case ["sparse", indices, values, shape]:
            return torch.sparse_coo_tensor(
                decode(indices), decode(values), shape, check_invariants=True
            )
        case ["array" | "scalar" as kind, dtype, shape, content]:
            array = np.frombuffer(content, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case ["integer", digits]:
            return int(digits, 16)
        case ["dtype", name]:
            return _dtype(name)
        case ["device", name]:
            return torch.device(name)
        case [kind, items, metadata] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({decode(key): decode(value) for key, value in items})
            if metadata is not None and kind == "ordered":
                mapping._metadata = decode(metadata)  # It has the versions of a model's modules.
            return mapping
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind]([decode(item) for item in items])
        case list():
            raise VersionError(f"this release cannot load a saved {checks.show(data[:1])}")
    return data


def _encode_tensor(tensor: Any, where: str) -> Any:
    tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return ["sparse", *(_encode_tensor(part, where) for part in parts), list(tensor.shape)]
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
        raise TypeError(f"{where} is not a plain tensor with values, so it cannot be saved")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    content = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return ["tensor", str(tensor.dtype), list(tensor.shape), content]


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise VersionError(f"this PyTorch has no dtype {checks.show(name)}")
    return dtype
