"""`help` on a public call explains each of its arguments. nn/contract.py has the other layers."""

import dataclasses
import importlib

import pytest

from tests.support import unexplained_arguments

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:(?s).*fbgemm_gpu"
)
CORE = ["", ".admit", ".distributed", ".init", ".optim", ".random", ".tools"]
MADE_BY_US = {"Sampler", "ShardedTable", "Table", "Transformed"}
CALLED_BY_LIGHTNING = {"setup", "on_fit_start", "on_fit_end"}


@pytest.mark.parametrize("name", [*CORE, ".nn.torch", ".nn.torchrec", ".nn.lightning"])
def test_each_argument_is_named_in_its_calls_docstring(name):
    module = importlib.import_module(f"emberstore{name}")
    results = {
        name
        for name, value in vars(module).items()
        if name != "Bags" and dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen
    }
    assert not unexplained_arguments(module, MADE_BY_US | CALLED_BY_LIGHTNING | results)
