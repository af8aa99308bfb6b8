"""A lookup in a static program, as a `py_func`.

A program has one parameter of ours, the anchor, and one gate: an operation that hands the anchor
to every training lookup. So `minimize` differentiates the lookups, and the gate's own backward
operation, which comes after all of theirs, steps the tables.
"""

from typing import Any

import numpy as np
import paddle
from paddle import static

from emberstore.compat.paddle._lookup import Lookup
from emberstore.compat.paddle._runtime import Runtime

_ANCHOR, _GATE = "emberstore.anchor", "emberstore.gate"


def require_python() -> None:
    if paddle.base.dygraph.base.in_to_static_mode():
        raise RuntimeError(
            "sparse_embedding calls Python, so paddle.jit.to_static cannot put it in a graph. "
            "Convert only the layers after it, or pass full_graph=False"
        )
    if paddle.framework.in_pir_mode():
        raise RuntimeError(
            "sparse_embedding calls Python, which static programs can do only in Paddle's older "
            "format. Set FLAGS_enable_pir_api=0 in the environment before paddle is imported"
        )
    if static.default_main_program().current_block_idx:
        raise RuntimeError(
            "sparse_embedding cannot be inside cond or while_loop; look the ids up before it"
        )


def read(lookup: Lookup, ids: Any) -> Any:
    def forward(*inputs: Any) -> Any:
        ids, evaluating = inputs[:2]
        vectors = lookup.read(np.array(ids), evaluating=bool(np.array(evaluating)[0]))
        result = paddle.base.core.DenseTensor()
        result.set(vectors, paddle.CPUPlace())
        result.set_lod(ids.lod())
        return result

    def backward(ids: Any, grads: Any) -> Any:
        if grads is not None:
            lookup.gather(np.array(ids), np.array(grads))
        return None, None, _zero()

    vectors = (
        static.default_main_program()
        .global_block()
        .create_var(
            name=paddle.utils.unique_name.generate("sparse_embedding.tmp"),
            dtype=lookup.link.dtype.name,
            shape=[*ids.shape, lookup.link.dim],
            lod_level=ids.lod_level,
            stop_gradient=not lookup.use.learns,
        )
    )
    evaluating = _evaluating()
    if not lookup.use.learns:
        return static.py_func(forward, [ids, evaluating], vectors)
    gate = _gate(lookup.runtime, lookup.link.dtype.name)
    unused = [evaluating, gate, vectors]
    return static.py_func(forward, [ids, evaluating, gate], vectors, backward, unused)


def _evaluating() -> Any:
    """A flag that is 1 only in a `clone(for_test=True)`, which affects dropout but no `py_func`."""
    flag = paddle.nn.functional.dropout(paddle.ones([1], "float32"), p=1.0)
    flag.stop_gradient = True
    return flag


def _gate(runtime: Runtime, dtype: str) -> Any:
    """The anchor has the table's `dtype`, since parameters must have the loss's type."""
    block = static.default_main_program().global_block()
    if block.has_var(_GATE):
        return block.var(_GATE)

    def backward(_grads: Any) -> Any:
        runtime.step()
        return np.zeros(1, dtype)

    anchor = static.create_parameter(
        [1], dtype, attr=paddle.ParamAttr(_ANCHOR, paddle.nn.initializer.Constant(0))
    )
    gate = block.create_var(name=_GATE, dtype="float32", shape=[1])
    return static.py_func(lambda _anchor: _zero(), anchor, gate, backward, [anchor, gate])


def _zero() -> Any:
    return np.zeros(1, np.float32)
