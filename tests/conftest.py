import re

import pytest
from hypothesis import HealthCheck, settings

import emberstore as es
from tests.support import ROOT, Clock

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_itemcollected(item):
    if item.path.is_relative_to(ROOT / "tests/torture"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path, clock):
    store = es.Store(path, clock=clock)
    yield store
    store.close(commit=False)


@pytest.fixture
def run(capsys):
    """Runs an example's main, and gives the lines that it printed by their labels."""

    def run(main, *arguments):
        main([str(argument) for argument in arguments])
        return dict(re.findall(r"^(\S.*?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))

    return run
