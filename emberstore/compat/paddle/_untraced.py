"""Keeps `paddle.jit.to_static` out of a call, which it would trace down into the store."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle
from paddle.jit.marker import force_dynamic

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a traced graph end at each call of `function`, and another start after it."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        tracer = paddle.framework.core.set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            paddle.framework.core.set_eval_frame(tracer)

    force_dynamic(call)
    return call
