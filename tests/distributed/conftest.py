import pytest

from tests.distributed.ranks import Pool, Process


@pytest.fixture(scope="package")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def pair():
    """Two processes of a test's own, for it to kill or to cut off."""
    processes = [Process(), Process()]
    yield processes
    for process in processes:
        process.kill()
