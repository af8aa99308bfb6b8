"""How kernels are compiled, and how the compiled code is found again on disk."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable[..., Any])

# Never fastmath: sums keep their order, so results are the same bits at any capacity.
# The NumPy error model drops the zero check from each division, which lets loops vectorize.
_OPTIONS = {"error_model": "numpy"}
_INLINED = ("*.py", "_base/*.py", "_rules/*.py", "cache/*.py", "tiers/keys.py", "tiers/sst/*.py")

# A background thread may be loading a kernel. A child forked then would never get the lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _digest_sources() -> str:
    """Numba notices edits to a kernel's own file only, but kernels inline code from others."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{numba.config.BOUNDSCHECK} {sys.platform}".encode())
    for path in sorted(path for pattern in _INLINED for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:10]


_SOURCES = _digest_sources()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's own raises from the kernel's call if the disk is full or a file is cut short."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            found = super().load_overload(signature, context)
        except Exception:
            self._forget()
            return None
        # Two processes that compile at once can give one file name to different signatures.
        return found if found and found.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:
            self._forget()  # or the index could name a file that an older version left

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()


def _name_after_sources(function: Any) -> None:
    function.__qualname__ += f"_{_SOURCES}"  # numba names cache files after this


def compile_cached(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply a numba decorator that compiles at once, keeping the result on disk if it can."""
    _name_after_sources(function)
    try:
        return decorator(cache=True, **_OPTIONS)(function)
    except Exception:  # if the cache was not the cause, it is raised again
        return compile_uncached(decorator, function)


def kernel(function: Function) -> Function:
    """A batch loop, called from Python. It runs without the GIL and cannot allocate."""
    _name_after_sources(function)
    compiled = numba.njit(nogil=True, _nrt=False, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels and rules that call it."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def compile_for_user(function: Callable[..., Any]) -> Any:
    """A user's function, with its indexes checked. Where bounds are constant that is free."""
    return numba.njit(forceinline=True, boundscheck=True, **_OPTIONS)(function)


def compile_uncached(decorator: Callable[..., Any], function: Any) -> Any:
    """For code that holds a user's function, whose globals numba's cache would not watch."""
    return decorator(**_OPTIONS)(function)
