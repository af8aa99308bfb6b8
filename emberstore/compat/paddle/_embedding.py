"""`sparse_embedding`: its arguments, checked and translated."""

import warnings
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base.data_feeder import convert_dtype

from emberstore._base import checks
from emberstore.compat.paddle import _dynamic, _runtime, _static
from emberstore.compat.paddle._entries import admission_of
from emberstore.compat.paddle._lookup import Lookup
from emberstore.compat.paddle._untraced import untraced
from emberstore.format.settings import MAX_DIM

_TABLE_CLASSES = ("CommonSparseTable", "MemorySparseTable", "SSDSparseTable")


@untraced
def sparse_embedding(
    input: Any,
    size: Sequence[int],
    padding_idx: int | None = None,
    is_test: bool = False,
    entry: Any = None,
    table_class: str = "CommonSparseTable",
    param_attr: Any = None,
    dtype: Any = "float32",
    slot: int | None = None,
) -> Any:
    """Vectors of shape `input.shape + [size[1]]`, from the table that `param_attr` names.

    Any int64 is an id, whatever `size[0]` is. Each backward pass ends with one step of the tables,
    by the optimizer of `configure`. `slot` is accepted and has no effect.
    """
    dynamic = paddle.in_dynamic_mode()
    if not dynamic:
        _static.require_python()
    _require_ids(input, paddle.Tensor if dynamic else paddle.static.Variable)
    rows, dim = _size(size)
    padding, is_test = _padding(padding_idx, rows), checks.flag("is_test", is_test)
    if table_class not in _TABLE_CLASSES:
        raise ValueError(
            f"table_class must be one of {', '.join(_TABLE_CLASSES)}, not "
            f"{checks.show(table_class)}"
        )
    attr = _attr(param_attr)
    spec = _runtime.TableSpec(
        name=_name(attr, dynamic=dynamic),
        rows=rows,
        dim=dim,
        dtype=_dtype(dtype),
        spills=table_class == "SSDSparseTable",
        admission=admission_of(entry),
        initializer=attr.initializer,
        is_test=is_test,
    )
    runtime = _runtime.current(training=attr.trainable and not is_test)
    link = runtime.link(spec)
    use = link.use(training=not is_test, trainable=attr.trainable)
    return (_dynamic if dynamic else _static).read(Lookup(runtime, link, padding, use), input)


def _require_ids(ids: Any, kind: Any) -> None:
    if not isinstance(ids, kind):
        raise TypeError(f"input must be a tensor of ids, not {checks.show(ids)}")
    if (dtype := convert_dtype(ids.dtype)) not in ("int32", "int64"):
        raise TypeError(f"input must hold int64 or int32 ids, not {dtype}")


def _size(size: object) -> tuple[int, int]:
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise ValueError(f"size must be [number of ids, vector length], not {checks.show(size)}")
    return checks.integer("size[0]", size[0], 1), checks.integer("size[1]", size[1], 1, MAX_DIM)


def _padding(padding_idx: object, rows: int) -> int | None:
    if padding_idx is None:
        return None
    index = checks.integer("padding_idx", padding_idx)
    return index % rows if -rows <= index < rows else None


def _dtype(dtype: Any) -> str:
    try:
        name: str | None = convert_dtype(dtype)
    except (TypeError, ValueError):
        name = None
    if name is None or name not in ("float32", "float64"):
        raise ValueError(f'dtype must be "float32" or "float64", not {checks.show(dtype)}')
    return name


def _attr(given: object) -> Any:
    kinds = paddle.ParamAttr, str, paddle.nn.initializer.Initializer
    if given is not None and not isinstance(given, kinds):
        raise TypeError(
            f"param_attr must be a ParamAttr, a name or an initializer, not {checks.show(given)}"
        )
    attr = paddle.ParamAttr._to_attr(given)
    if attr.learning_rate != 1 or attr.regularizer is not None:
        warnings.warn(
            "the learning_rate and regularizer of param_attr do not reach a table; give "
            "configure an optimizer with that lr and weight_decay",
            stacklevel=4,
        )
    return attr


def _name(attr: Any, *, dynamic: bool) -> str:
    if attr.name is not None:
        return checks.name("the name in param_attr", attr.name)
    if dynamic:
        raise ValueError(
            "in dynamic mode a table needs a name, by which the next call finds it: pass "
            'param_attr=paddle.ParamAttr(name="...")'
        )
    return f"{paddle.utils.unique_name.generate('sparse_embedding')}.w_0"
