"""Compiled code on disk is used again exactly when it is still right."""

import os
import re
import sys
import tomllib
from importlib import import_module, invalidate_caches

import numba
import pytest

from emberstore._base import jit
from tests.support import ROOT, run_python

# A package outside emberstore, whose kernel reaches each file in another way.
SOURCES = {
    "__init__": "",
    "constants": """
import numpy as np
BY_NAME = 1
BY_ATTRIBUTE = 2
DEFAULT = 3
IN_INTRINSIC = 4
TABLE = np.arange(5000)
RECORD = np.dtype([("a", "i8"), ("b", "i8")])
UNUSED = 5
""",
    "pairs": """
from typing import NamedTuple
class Pair(NamedTuple):
    first: int; second: int
class Made(NamedTuple):
    low: int; high: int
""",
    "helpers": """
from numba import types
from numba.extending import intrinsic
from emberstore._base.jit import inline
from .constants import DEFAULT, IN_INTRINSIC, RECORD
class Emitter:
    def number(self):
        return IN_INTRINSIC + 10 + RECORD.fields["b"][1]
def make(captured):
    def emit(_):
        number = Emitter().number() + captured
        return types.int64(), lambda context, *_: context.get_constant(types.int64, number)
    return intrinsic(emit)
emitted = make(20)
@inline
def far(extra=DEFAULT):
    return emitted() + extra + 30
def plain():
    return 40
""",
    "kernels": """
from emberstore._base.jit import inline, kernel
from . import constants, helpers
from .constants import BY_NAME
from .pairs import Made
def beside():
    return 50
@kernel
def total(pair):
    return below() + BY_NAME + constants.BY_ATTRIBUTE + constants.TABLE[2500] + pair.first
@inline
def below():
    return helpers.far() + Made(6, 0).high
""",
}


@pytest.fixture
def run_edited(tmp_path, monkeypatch):
    """Gives the kernel's result after an edit, and whether its code came from the disk."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "compiled"))
    (tmp_path / "sample").mkdir()

    def run(old="", new=""):
        assert any(old in source for source in SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / "sample" / f"{name}.py").write_text(source.replace(old, new))
        invalidate_caches()
        try:
            total = import_module("sample.kernels").total
            return total(import_module("sample.pairs").Pair(100, 200)), bool(total.stats.cache_hits)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]

    return run


@pytest.mark.slow
def test_an_edit_to_anything_that_a_kernel_holds_compiles_it_again(run_edited):
    before, _ = run_edited()
    assert run_edited() == (before, True)
    for old, new, gain in [
        ("BY_NAME = 1", "BY_NAME = 2", 1),
        ("BY_ATTRIBUTE = 2", "BY_ATTRIBUTE = 4", 2),
        ("DEFAULT = 3", "DEFAULT = 6", 3),
        ("IN_INTRINSIC = 4", "IN_INTRINSIC = 8", 4),
        ("np.arange(5000)", "np.arange(5000); TABLE[2500] += 5", 5),
        ('("a", "i8")', '("a", "i4")', -4),
        ("low: int; high: int", "high: int; low: int", 6),
        ("+ 10 +", "+ 17 +", 7),
        ("make(20)", "make(28)", 8),
        ("extra + 30", "extra + 39", 9),
        ("first: int; second: int", "second: int; first: int", 100),
    ]:
        assert run_edited(old, new) == (before + gain, False), new


def test_other_edits_compile_nothing(run_edited):
    before, _ = run_edited()
    for old, new in [
        ("UNUSED = 5", "UNUSED = 6"),
        ("return 40", "return 41\n\n"),
        ("return 50", "return 51\n\n"),
    ]:
        assert run_edited(old, new) == (before, True), new


@pytest.mark.parametrize(
    "hidden", ["from .constants import IN_INTRINSIC", "IN_INTRINSIC = OPAQUE()"]
)
def test_a_kernel_whose_parts_cannot_be_followed_is_never_cached(run_edited, hidden):
    old = "class Emitter:\n    def number(self):\n"
    opaque = "import functools\nOPAQUE = functools.partial(lambda: IN_INTRINSIC)\n"
    before, _ = run_edited()
    for _ in range(2):
        assert run_edited(old, f"{opaque}{old}        {hidden}\n") == (before, False)


def test_every_kernel_has_a_file_name_that_other_processes_share():
    script = """
        import gc, importlib, pathlib, re, sys
        from numba.core.registry import CPUDispatcher

        files = sorted(pathlib.Path("emberstore").rglob("*.py"), reverse=sys.argv[1] == "1")
        for file in files:
            if re.search("^@(brief_)?kernel$", file.read_text(), re.M):
                importlib.import_module(".".join(file.with_suffix("").parts))
        for thing in gc.get_objects():
            if type(thing) is CPUDispatcher and "nogil" in thing.targetoptions:
                if thing.py_func.__module__.startswith("emberstore"):
                    print(thing._cache._cache_file._index_name)
    """
    first, second = (
        sorted(run_python(script, seed, env=os.environ | {"PYTHONHASHSEED": seed}).split())
        for seed in "12"
    )
    sources = [file.read_text() for file in (ROOT / "emberstore").rglob("*.py")]
    assert len(first) == len(re.findall("^@(brief_)?kernel$", "".join(sources), re.M))
    assert first == second


@pytest.mark.slow
def test_each_cpu_has_files_of_its_own_for_kernels_and_rules(tmp_path):
    script = """
        import os, sys
        import emberstore as es
        from emberstore._rules.abi import Compiled, Shape

        os.environ.update(dict.fromkeys(sys.argv[1:], "generic"))
        es.hash_ids("a")
        Compiled(es.admit.Never._apply, Shape("float32", 1, ()), (), "float64", True).call([], 0, 0)
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_CPU")}

    def files(*set_too_late, **settings):
        folder = tmp_path / str(len(os.listdir(tmp_path)))
        run_python(script, *set_too_late, env=inherited | settings | {"NUMBA_CACHE_DIR": folder})
        return {file.name for file in folder.rglob("*.nb?")}

    host = files()
    other_features = files(NUMBA_CPU_FEATURES="")
    other_name = files(NUMBA_CPU_FEATURES="", NUMBA_CPU_NAME="generic")
    assert len(host | other_features | other_name) == 3 * len(host) == 12
    assert files("NUMBA_CPU_NAME") == host  # Numba has chosen its target by then.


@pytest.mark.parametrize("package", ["llvmlite", "numba"])
def test_the_packages_whose_internals_are_used_have_an_upper_bound(package):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(re.fullmatch(rf"{package}>=[\d.]+,<[\d.]+", line) for line in requirements)


@pytest.mark.slow
def test_compiling_is_announced_on_a_terminal_once_for_each_spell(tmp_path):
    code = """
        import sys, types
        import numpy as np
        from emberstore._base import hashing, jit
        from emberstore.cache.batch import Batch
        now = [0]
        jit.time = types.SimpleNamespace(monotonic=lambda: now[0])
        batch = Batch.of(np.arange(3))
        batch.members()
        now[0] += 60
        print("later", file=sys.stderr)
        hashing.hash_ids(1)
    """

    def told(cache, *, terminal):
        reading, writing = os.openpty() if terminal else os.pipe()
        run_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}, stderr=writing)
        lines = os.read(reading, 4096).decode().splitlines()
        for descriptor in (reading, writing):
            os.close(descriptor)
        return ["compiling" in line for line in lines]

    assert told(tmp_path / "a", terminal=True) == [True, False, True]
    assert told(tmp_path / "a", terminal=True) == [False]
    assert told(tmp_path / "b", terminal=False) == [False]


def test_a_helper_can_be_called_from_compiled_code_and_from_python():
    @jit.inline
    def doubled(number):
        return 2 * number

    caller = numba.njit(lambda number: doubled(number) + 1)
    assert (caller(3), doubled(4), doubled(0.25)) == (7, 8, 0.5)
