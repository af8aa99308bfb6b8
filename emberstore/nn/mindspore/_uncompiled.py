"""Stops the compiler at a layer. It would fail obscurely, or read the table with no gradient."""

from typing import Any

import mindspore as ms


class _Uncompiled(ms.ops.PrimitiveWithInfer):
    """An identity operation whose type inference raises. Only the compiler runs inference."""

    def __init__(self) -> None:
        super().__init__("EmberstoreUncompiled")

    def __call__(self, value: Any) -> Any:
        return value

    def __infer__(self, value: Any) -> Any:
        raise RuntimeError(
            "emberstore's layers call Python, so they run only in PyNative mode. Give "
            "mindspore.jit the layers after them"
        )


uncompiled = _Uncompiled()
