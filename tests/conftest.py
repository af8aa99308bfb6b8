import pytest
from hypothesis import HealthCheck, settings

import emberstore as es
from tests.support import Clock

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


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
