"""Runs the contract suite once for each adapter. Some frameworks cannot share a process.

EMBERSTORE_PYTHON_<FRAMEWORK> names an interpreter other than this one. A framework that is not
installed is skipped, unless EMBERSTORE_ALL_FRAMEWORKS is set.
"""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

FRAMEWORKS = sorted(file.stem for file in (ROOT / "tests/nn/adapters").glob("[a-z]*.py"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_contract_holds(framework):
    python = os.environ.get(f"EMBERSTORE_PYTHON_{framework.upper()}")
    wanted = python or os.environ.get("EMBERSTORE_ALL_FRAMEWORKS")
    if not wanted and importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    result = subprocess.run(
        [python or sys.executable, "-m", "pytest", "-q", "tests/nn/contract.py"],
        cwd=ROOT,
        env=os.environ | {"EMBERSTORE_FRAMEWORK": framework},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_missing_framework_names_the_extra(framework):
    code = """
        import importlib, sys
        sys.modules[sys.argv[1]] = None  # Python then finds no such module
        try:
            importlib.import_module(f"emberstore.nn.{sys.argv[1]}")
        except ImportError as error:
            print(error)
    """
    assert f"emberstore[{framework}]" in run_python(code, framework)


def test_the_neutral_package_imports_no_framework():
    loaded = run_python("import sys, emberstore.nn; print(*sys.modules)").split()
    assert "emberstore.nn" in loaded
    assert not {"torch", "tensorflow", "keras", "paddle", "mindspore"} & set(loaded)
