"""Runs the contract suite, and the tests in only/, in a process for each framework.

EMBERSTORE_PYTHON_<FRAMEWORK> names an interpreter other than this one. A framework that is not
installed is skipped, unless EMBERSTORE_ALL_FRAMEWORKS is set.
"""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

FRAMEWORKS = sorted(file.stem for file in (ROOT / "tests/nn/adapters").glob("[a-z]*.py"))
DEVICE_AGNOSTIC = [
    f"test_torch_{name}"
    for name in ("layers", "collections", "gradients", "optimizer", "dense", "convert", "compile")
]


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_contract_holds(framework, tmp_path):
    run_in(framework, "tests/nn/contract.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("framework", [name for name in FRAMEWORKS if name != "torch"])
def test_what_is_special_to_a_framework(framework, tmp_path):
    run_in(framework, f"tests/nn/only/{framework}.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["contract", *DEVICE_AGNOSTIC])
def test_pytorchs_layers_do_the_same_when_they_move_distinct_rows(file, tmp_path):
    run_in("torch", f"tests/nn/{file}.py", tmp_path, "-p", "tests.nn.distinct_by_default")


def run_in(framework, file, folder, *options):
    """Without a `folder` each, two runs at once would both clear out pytest's old ones."""
    python = os.environ.get(f"EMBERSTORE_PYTHON_{framework.upper()}")
    wanted = python or os.environ.get("EMBERSTORE_ALL_FRAMEWORKS")
    if not wanted and importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed; make test-all installs it")
    result = subprocess.run(
        [python or sys.executable, "-m", "pytest", "-q", f"--basetemp={folder}", *options, file],
        cwd=ROOT,
        env=os.environ | {"EMBERSTORE_FRAMEWORK": framework},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert not re.search(r"\d+ (skipped|xfailed)", result.stdout), result.stdout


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
    assert f'pip install ".[{framework}]"' in run_python(code, framework)


def test_the_neutral_package_imports_no_framework():
    loaded = run_python("import sys, emberstore.nn; print(*sys.modules)").split()
    assert "emberstore.nn" in loaded
    assert not {"torch", "tensorflow", "keras", "paddle", "mindspore"} & set(loaded)
