"""`help` on a public call of the PyTorch layers explains each of its arguments."""

import importlib
import inspect
import re

import pytest

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:(?s).*fbgemm_gpu"
)
CALLED_BY_LIGHTNING = {"setup", "on_fit_start", "on_fit_end"}


def calls_of(module):
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        for member, method in (
            inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
        ):
            is_ours = method.__module__.startswith("emberstore")
            if is_ours and not member.startswith("_") and member not in CALLED_BY_LIGHTNING:
                yield f"{name}.{member}", method


@pytest.mark.parametrize("module", ["torch", "torchrec", "lightning"])
def test_each_argument_is_named_in_its_calls_docstring(module):
    unexplained = {}
    for name, call in calls_of(importlib.import_module(f"emberstore.nn.{module}")):
        words = set(re.findall(r"\w+", call.__doc__ or ""))
        missing = inspect.signature(call).parameters.keys() - words - {"self"}
        if missing or not words:
            unexplained[name] = missing
    assert not unexplained
