"""Runs each front's tests in its framework's process."""

import pytest

from tests.nn.test_frameworks import run_in
from tests.support import run_python


@pytest.mark.slow
@pytest.mark.parametrize("file", ["mxrec_tables", "mxrec_training", "mxrec_programs"])
def test_mxrec(file, tmp_path):
    run_in("tensorflow", f"tests/compat/{file}.py", tmp_path)


@pytest.mark.slow
def test_paddle(monkeypatch, tmp_path):
    monkeypatch.setenv("FLAGS_enable_pir_api", "0")
    run_in("paddle", "tests/compat/paddle_front.py", tmp_path)


@pytest.mark.slow
def test_paddle_programs(tmp_path):
    run_in("paddle", "tests/compat/paddle_programs.py", tmp_path)


def test_the_package_imports_no_framework():
    loaded = run_python("import sys, emberstore.compat; print(*sys.modules)").split()
    assert "emberstore.compat" in loaded
    assert not {"torch", "tensorflow", "keras", "paddle", "mindspore"} & set(loaded)


@pytest.mark.parametrize(("front", "framework"), [("mxrec", "tensorflow"), ("paddle", "paddle")])
def test_a_missing_framework_names_the_extra(front, framework):
    code = """
        import importlib, sys
        sys.modules[sys.argv[2]] = None  # Python then finds no such module
        try:
            importlib.import_module(f"emberstore.compat.{sys.argv[1]}")
        except ImportError as error:
            print(error)
    """
    assert f'pip install ".[{framework}]"' in run_python(code, front, framework)
