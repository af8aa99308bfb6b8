"""How kernels are compiled, and how the compiled code is found again on disk.

Numba's cache notices edits to a kernel's own file only, but a kernel holds helpers and constants
from other files. So a cache file is named after the CPU and after a fingerprint of everything that
the kernel reads by name, directly or through its helpers. An `@overload` is found by no name, so
kernels must use `inline` or an intrinsic instead.
"""

import contextlib
import dis
import functools
import hashlib
import os
import sys
import time
import typing
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from emberstore._base import interrupts, linking

Function = TypeVar("Function", bound=Callable[..., Any])

# Never fastmath: sums keep their order, so results are the same bits at any capacity.
# The NumPy error model drops the zero check from each division, which lets loops vectorize.
_OPTIONS = {"error_model": "numpy"}

# The code of these packages is known by its name and their versions, and is not looked into.
LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
_VERSIONS = (sys.version, llvmlite.__version__, numba.__version__, np.__version__)
# Numba settles on a target once. Asked later, it would report settings that came too late to count.
_TRIPLE, _CPU_NAME, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()

# A background thread may be loading a kernel. A child forked then would never get the lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def kernel(function: Function) -> Function:
    """A batch loop, called from Python. It runs without the GIL and cannot allocate."""
    return _cached_kernel(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL, since getting it back would take longer than the work."""
    return _cached_kernel(function, nogil=False)


def _cached_kernel(function: Function, *, nogil: bool) -> Function:
    compiled = _uninterrupted(
        numba.njit(nogil=nogil, _nrt=False, no_cfunc_wrapper=True, **_OPTIONS)(function)
    )
    compiled._cache = _NoCache()
    with contextlib.suppress(RuntimeError):  # Numba raises this if no folder is writable.
        compiled._cache = _KernelCache(compiled)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels and rules that call it."""
    return cast(Function, linking.helper(function, {"forceinline": True, **_OPTIONS}))


def compile_for_user(function: Callable[..., Any]) -> Any:
    """A user's function, with its indexes checked. Where bounds are constant that is free."""
    return _uninterrupted(numba.njit(forceinline=True, boundscheck=True, **_OPTIONS)(function))


def compile_cached(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply a numba decorator that compiles at once, keeping the result on disk if it can."""
    try:
        function.__qualname__ += f"_{_cache_tag(function)}"  # Numba names the files after this.
        with interrupts.deferred:
            return decorator(cache=True, **_OPTIONS)(function)
    except Exception:  # An error that the cache did not cause is raised again.
        return compile_uncached(decorator, function)


def compile_uncached(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply a numba decorator and save nothing, because users' code is never stored."""
    with interrupts.deferred:
        return decorator(**_OPTIONS)(function)


def _uninterrupted(dispatcher: Any) -> Any:
    """Ctrl-C while numba loads or compiles can leave it unable to do either again."""

    def compile(signature: Any) -> Any:
        with interrupts.deferred:
            return type(dispatcher).compile(dispatcher, signature)

    dispatcher.compile = compile
    return dispatcher


class _Notice:
    """Tells a person who is watching why the program has stalled: once for each spell of it."""

    CACHED = "The result is kept, so later runs start at once."
    UNCACHED = "No folder can keep the result, so every run does this; set NUMBA_CACHE_DIR."
    _SPELL_SECS = 5.0  # Kernels that are compiled within this of the last belong to its spell.

    def __init__(self) -> None:
        self._last: float | None = None

    def begin(self, outlook: str) -> None:
        is_new = self._last is None or time.monotonic() - self._last > self._SPELL_SECS
        self.end()
        with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no stderr.
            if is_new and (sys.stderr.isatty() or "ipykernel" in sys.modules):
                message = f"emberstore: compiling kernels, which takes some seconds. {outlook}"
                print(message, file=sys.stderr, flush=True)

    def end(self) -> None:
        self._last = time.monotonic()


_NOTICE = _Notice()


class _NoCache(NullCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> None:
        _NOTICE.begin(_NOTICE.UNCACHED)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        _NOTICE.end()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A kernel's files. If one cannot be written or read, the kernel is compiled instead."""

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled.py_func)
        self._compiled = compiled
        del self._cache_file  # The name must wait for the helpers defined below the kernel.

    @functools.cached_property
    def _cache_file(self) -> Any:
        tag, function = _cache_tag(self._compiled), self._py_func
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}_{tag}"
        return IndexDataCacheFile(self._cache_path, name, source_stamp=tag)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba would take a named tuple for the same type after its fields had changed places.
        return signature, repr([_field_names(argument) for argument in signature])

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            found = super().load_overload(signature, context)
        except Exception:
            self._forget()
            found = None
        # Two processes that compile at once can give one file name to different signatures.
        if found and found.signature.args == tuple(signature):
            return found
        _NOTICE.begin(_NOTICE.CACHED)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        _NOTICE.end()
        try:
            super().save_overload(signature, compiled)
        except Exception:
            self._forget()  # Otherwise the index could name a file that holds other code.

    def _forget(self) -> None:
        with contextlib.suppress(Exception):
            self.flush()


def _cache_tag(function: Any) -> str:
    """The CPU's name and a fingerprint. Raises TypeError if the function cannot be described."""
    target = (_TRIPLE, _CPU_NAME, _CPU_FEATURES, _VERSIONS, _OPTIONS, numba.config.BOUNDSCHECK)
    return f"{_CPU_NAME}_{fingerprint((target, _describe(function, {})))}"


def fingerprint(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _describe(value: Any, seen: dict[int, int]) -> Any:
    """All that compiled code can take from a value, in a form that is the same in any process."""

    def each(*parts: Any) -> list[Any]:
        return [_describe(part, seen) for part in parts]

    kind = type(value).__name__
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, tuple | list):
        return kind, getattr(value, "_fields", ()), each(*value)
    if isinstance(value, set | frozenset):
        return kind, each(*sorted(value, key=repr))
    if isinstance(value, Mapping):
        return kind, each(*value.items())
    if isinstance(value, property):
        return kind, each(value.fget)
    if isinstance(value, MethodType):
        return kind, each(value.__func__, value.__self__)
    if isinstance(value, numba.types.Type):  # Only its key has an external function's signature.
        return repr(value), repr(value.key)
    if not isinstance(value, FunctionType | ModuleType) and hasattr(value, "__wrapped__"):
        return kind, each(value.__wrapped__, getattr(value, "targetoptions", None))
    if package_of(value) in LIBRARIES:
        # Every named tuple holds `tuple.__new__`, whose text has an address in it.
        if isinstance(value, FunctionType | ModuleType) or value is tuple.__new__:
            return package_of(value), value.__name__
        if " at 0x" in repr(value):
            raise TypeError(f"{value!r} has no description that another process would share")
        return repr(value)
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, FunctionType):
        if any(opname == "IMPORT_NAME" for opname, *_ in _reads(value.__code__)):
            raise TypeError(f"what {value.__qualname__} imports in its body cannot be followed")
        fields = [_field_names(annotation) for annotation in value.__annotations__.values()]
        return describe_code(value.__code__), fields, each(*values_read_by(value))
    # Python's own entries in a module or a class hold paths and caches, which no kernel reads.
    members = {n: m for n, m in vars(value).items() if callable(m) or not n.startswith("__")}
    return each(value.__bases__ if isinstance(value, type) else type(value), members)


def _field_names(kind: Any) -> Any:
    """The named tuples in an annotation or in one of numba's types, each with its fields."""
    named = getattr(kind, "instance_class", kind)
    if isinstance(kind, numba.types.BaseTuple):
        members = kind.types
    else:
        members = typing.get_args(kind) or getattr(kind, "__annotations__", {}).values()
    own = (named.__module__, named._fields) if hasattr(named, "_fields") else ()
    return own, [_field_names(member) for member in members]


def package_of(value: Any) -> str:
    """The top-level package that defines a module, function or class, or else a value's class."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    return (getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def describe_code(code: Any) -> Any:
    """What a code object or one of its constants holds, without its file and line numbers."""
    if isinstance(code, CodeType):
        names = (code.co_argcount, code.co_varnames, code.co_freevars, code.co_names)
        return code.co_code, code.co_exceptiontable, names, [*map(describe_code, code.co_consts)]
    # The order of a set of strings differs from one process to the next.
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


def values_read_by(function: FunctionType) -> list[Any]:
    """A function's defaults and the globals and captured variables that it reads.

    Where it reads `module.name`, that member is given and not the whole module.
    """
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for opname, name, *attributes in _reads(function.__code__):
        scope = captured if opname.endswith("DEREF") else function.__globals__
        if name in scope:
            values.append(functools.reduce(_member, attributes, scope[name]))
    return values


def _member(value: Any, name: str) -> Any:
    return getattr(value, name, None) if isinstance(value, ModuleType) else value


@functools.cache  # Many kernels share a helper, and `dis` is slow.
def _reads(code: CodeType) -> list[tuple[str, ...]]:
    """Each use of an outside name: the instruction, the name and any attributes that follow."""
    reads: list[tuple[str, ...]] = []
    in_chain = False
    for step in dis.get_instructions(code):
        if in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reads[-1] += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            in_chain = step.opname.endswith(("GLOBAL", "NAME", "DEREF"))
            if in_chain:
                reads.append((step.opname, step.argval))
    nested = [read for c in code.co_consts if isinstance(c, CodeType) for read in _reads(c)]
    return [*dict.fromkeys(reads + nested)]
