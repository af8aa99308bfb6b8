"""PyTorch's state dicts as plain data, which a commit's `extra` takes. Nothing is pickled."""

from typing import Any

import numpy as np
import torch


def to_data(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        array = state.numpy(force=True)
        return {"tensor": array.tobytes(), "dtype": array.dtype.str, "shape": array.shape}
    if isinstance(state, dict):
        return {"items": [[key, to_data(value)] for key, value in state.items()]}
    return [to_data(item) for item in state] if isinstance(state, list | tuple) else state


def from_data(data: Any) -> Any:
    if isinstance(data, dict) and "tensor" in data:
        return torch.tensor(np.frombuffer(data["tensor"], data["dtype"]).reshape(data["shape"]))
    if isinstance(data, dict):
        return {key: from_data(value) for key, value in data["items"]}
    return [from_data(item) for item in data] if isinstance(data, list) else data
