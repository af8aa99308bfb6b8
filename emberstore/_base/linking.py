"""Helpers that are compiled only as far as a kernel needs them.

Numba makes each function whole: it gets wrappers for Python and for C, and machine code. A helper
is only ever linked into its callers, so most of that work would be thrown away, and it would be
done again at each level of a chain of helpers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

_BARE = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return _Helper(function, targetoptions=options | _BARE, pipeline_class=_HelperCompiler)


class _Helper(CPUDispatcher):  # type: ignore[misc]
    """It has no machine code of its own, so a call from Python goes to a twin that has."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._twin(*arguments, **named)

    @functools.cached_property
    def _twin(self) -> Any:
        options = {key: value for key, value in self.targetoptions.items() if key not in _BARE}
        return numba.njit(**options)(self.py_func)


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, library: Any, *arguments: Any) -> None:
        super().__init__(typing, target, _Unemitted(target.codegen(), "helper"), *arguments)


class _Unemitted(JITCodeLibrary):  # type: ignore[misc]
    """A library that stays as LLVM's code, and is never given to the execution engine."""

    @property
    def codegen(self) -> Any:
        return _WithoutEngine(self._codegen)

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _WithoutEngine:
    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        """Only wrappers read an environment, and the engine has no variable for this one."""
