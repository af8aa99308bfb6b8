"""The bodies of the KServe v2 protocol: JSON, which Triton's extension follows with raw tensors.

Every limit is checked against the declared shapes, before any tensor is read.
"""

import itertools
import math
import re
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from emberstore._base import checks
from emberstore.serve.options import Limits

HEADER_LENGTH = "inference-header-content-length"
VERSION = "1"  # a table has one version, whichever commit is served
Parts = list[bytes | memoryview]

_DTYPES = {"INT64": "<i8", "UINT64": "<u8", "INT32": "<i4", "FP32": "<f4"}
_INTEGERS = ("INT64", "UINT64", "INT32")
_INPUTS = {"ids": _INTEGERS, "offsets": _INTEGERS, "weights": ("FP32",)}
_OUTPUTS = {"vectors": "FP32", "found": "BOOL"}
_MAX_AXES = 8
_JSON_BYTES = {"vectors": 16, "found": 6}  # about the most that a value takes as text
_DIGITS = re.compile(r"-?[0-9]{1,20}")
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


class Refusal(Exception):
    """A request that gets this status, and the message as its error."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Query(NamedTuple):
    id: str | None
    ids: NDArray[Any]
    offsets: NDArray[Any] | None
    weights: NDArray[Any] | None
    mode: str
    outputs: dict[str, bool]  # those that are asked for, and whether as raw bytes


def parse(body: bytes, header_length: str | None, dim: int, limits: Limits) -> Query:
    request, raw = _split(body, header_length)
    parameters, tensors = _member(request, "parameters", dict, {}), _inputs(request, limits)
    outputs = _outputs(request, _member(parameters, "binary_data_output", bool, False))
    for name, given in (("weights", tensors), ("mode", parameters)):
        if name in given and "offsets" not in tensors:
            raise Refusal(f"{name} is for bags, which need the input offsets")
    _require_room(tensors, outputs, dim, limits)
    arrays = {}
    for name, tensor in tensors.items():
        arrays[name], raw = _array(tensor, raw)
    if len(raw):
        raise Refusal(f"the body has {len(raw):,} bytes that belong to no input")
    mode, request_id = _member(parameters, "mode", str, "sum"), _member(request, "id", str, None)
    return Query(
        request_id, arrays["ids"], arrays.get("offsets"), arrays.get("weights"), mode, outputs
    )


def answer(
    model: str, query: Query, results: dict[str, NDArray[Any]], parameters: dict[str, Any]
) -> Parts:
    """The parts of the body: its JSON, and then each raw tensor."""
    outputs, raw = [], []
    for name, is_raw in query.outputs.items():
        flat = results[name].reshape(-1)
        output = {"name": name, "datatype": _OUTPUTS[name], "shape": results[name].shape}
        if is_raw:
            raw.append(flat.view(np.uint8).data)
        outputs.append(
            output
            | ({"parameters": {"binary_data_size": flat.nbytes}} if is_raw else {"data": flat})
        )
    response = {"model_name": model, "model_version": VERSION, "parameters": parameters}
    if query.id is not None:
        response["id"] = query.id
    text = orjson.dumps(response | {"outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
    return [text, *raw]


def metadata(model: str, dim: int) -> dict[str, Any]:
    inputs = [
        {"name": name, "datatype": kinds[0], "shape": [-1]} for name, kinds in _INPUTS.items()
    ]
    outputs = [
        {"name": name, "datatype": kind, "shape": [-1, dim] if name == "vectors" else [-1]}
        for name, kind in _OUTPUTS.items()
    ]
    names = {"name": model, "versions": [VERSION], "platform": "emberstore"}
    return names | {"inputs": inputs, "outputs": outputs}


def config(model: str, dim: int) -> dict[str, Any]:
    """Triton's own form of the metadata, which alone can say that an input is optional."""
    described = metadata(model, dim)
    inputs, outputs = (
        [
            {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"]}
            for t in side
        ]
        for side in (described["inputs"], described["outputs"])
    )
    inputs = [tensor | {"optional": tensor["name"] != "ids"} for tensor in inputs]
    names = {"name": model, "platform": described["platform"], "max_batch_size": 0}
    return names | {"input": inputs, "output": outputs}


def _split(body: bytes, header_length: str | None) -> tuple[dict[str, Any], memoryview]:
    length, view = len(body), memoryview(body)
    if header_length is not None:
        if not (_DIGITS.fullmatch(header_length) and 0 < int(header_length) <= length):
            raise Refusal(
                f"Inference-Header-Content-Length must be from 1 to the body's {length:,} bytes, "
                f"not {checks.show(header_length)}"
            )
        length = int(header_length)
    try:
        request = orjson.loads(view[:length])
    except orjson.JSONDecodeError as error:
        raise Refusal(f"the request is not JSON: {error}") from None
    if type(request) is not dict:
        raise Refusal('the request must be an object with "inputs"')
    return request, view[length:]


def _member(owner: Any, key: str, kind: type, default: Any = ...) -> Any:
    """Some clients write null for what they leave out."""
    if type(owner) is not dict:
        raise Refusal(f"expected an object with {key!r}, not {checks.show(owner)}")
    value = owner.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        raise Refusal(f"{key} must be {_KINDS[kind]}, not {checks.show(value)}")
    return value


def _inputs(request: dict[str, Any], limits: Limits) -> dict[str, dict[str, Any]]:
    tensors: dict[str, dict[str, Any]] = {}
    for tensor in _member(request, "inputs", list):
        name = _member(tensor, "name", str)
        if name not in _INPUTS or name in tensors:
            raise Refusal(
                f"the inputs are {', '.join(_INPUTS)}, each once, not {checks.show(name)}"
            )
        if (kind := _member(tensor, "datatype", str)) not in _INPUTS[name]:
            kinds = " or ".join(_INPUTS[name])
            raise Refusal(f"the datatype of {name} must be {kinds}, not {checks.show(kind)}")
        shape = _member(tensor, "shape", list)
        if len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
            raise Refusal(
                f"the shape of {name} must be up to {_MAX_AXES} lengths, not {checks.show(shape)}"
            )
        if math.prod(filter(None, shape)) > limits.ids + (name == "offsets"):
            raise Refusal(
                f"{name} has the shape {shape}, and a request takes {limits.ids:,} ids or bags "
                "at most (--max-ids)",
                413,
            )
        tensors[name] = tensor
    if "ids" not in tensors:
        raise Refusal("the input ids is missing")
    return tensors


def _outputs(request: dict[str, Any], all_raw: bool) -> dict[str, bool]:
    outputs = {}
    for output in _member(request, "outputs", list, []):
        name, parameters = _member(output, "name", str), _member(output, "parameters", dict, {})
        if name not in _OUTPUTS:
            raise Refusal(f"the outputs are {', '.join(_OUTPUTS)}, not {checks.show(name)}")
        if others := parameters.keys() - {"binary_data"}:
            raise Refusal(f"an output takes only binary_data, not {checks.show(min(others))}")
        outputs[name] = _member(parameters, "binary_data", bool, all_raw)
    return outputs or dict.fromkeys(_OUTPUTS, all_raw)


def _require_room(
    tensors: dict[str, dict[str, Any]], outputs: dict[str, bool], dim: int, limits: Limits
) -> None:
    """Vectors that are not asked for count too, since they are made all the same."""
    ids = math.prod(tensors["ids"]["shape"])
    vectors = math.prod(tensors["offsets"]["shape"]) - 1 if "offsets" in tensors else ids
    size_bytes = vectors * dim * (4 if outputs.get("vectors", True) else _JSON_BYTES["vectors"])
    if "found" in outputs:
        size_bytes += ids * (1 if outputs["found"] else _JSON_BYTES["found"])
    if size_bytes > limits.result_bytes:
        advice = "fewer ids" if all(outputs.values()) else "fewer ids, or for binary data"
        raise Refusal(
            f"the result would take {size_bytes:,} bytes, and {limits.result_bytes:,} is the most "
            f"(--max-result); ask for {advice}",
            413,
        )


def _array(tensor: dict[str, Any], raw: memoryview) -> tuple[NDArray[Any], memoryview]:
    """An input's values, and the raw bytes that are left for the next."""
    name, shape, dtype = tensor["name"], tensor["shape"], np.dtype(_DTYPES[tensor["datatype"]])
    count, stated = (
        math.prod(shape),
        _member(tensor, "parameters", dict, {}).get("binary_data_size"),
    )
    if stated is None:
        return _from_json(name, _member(tensor, "data", list), count, dtype).reshape(shape), raw
    if not stated == (size_bytes := count * dtype.itemsize) <= len(raw):
        raise Refusal(
            f"{name} of shape {shape} takes {size_bytes:,} bytes, but its binary_data_size is "
            f"{checks.show(stated)} and the body has {len(raw):,} left"
        )
    # Kernels would be compiled once more for an array that cannot be written to.
    return np.frombuffer(raw[:size_bytes], dtype).reshape(shape).copy(), raw[size_bytes:]


def _from_json(name: str, values: list[Any], count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An integer never passes through a float. It may be a string, as JavaScript needs."""
    while (kinds := set(map(type, values))) == {list}:
        values = list(itertools.chain.from_iterable(values))
    if len(values) != count:
        raise Refusal(f"{name} has {len(values):,} values, but its shape has {count:,}")
    if dtype.kind == "f":
        if not kinds <= {int, float}:
            raise Refusal(f"{name} must be numbers")
        with np.errstate(over="ignore"):  # the lookup refuses what is not finite
            return np.array(values, dtype)
    if kinds - {int}:
        values = [_integer(name, value) for value in values]
    for value in (min(values, default=0), max(values, default=0)):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise Refusal(f"{name} holds {value}, which is outside {dtype.name.upper()}")
    return np.array(values, dtype)


def _integer(name: str, value: Any) -> int:
    if type(value) is int or (type(value) is str and _DIGITS.fullmatch(value)):
        return int(value)
    raise Refusal(
        f"{name} must be integers of 64 bits, as numbers or in strings, not {checks.show(value)}; "
        "floats lose digits above 2**53"
    )
