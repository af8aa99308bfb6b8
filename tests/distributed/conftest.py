import pytest

from tests.distributed.ranks import Pool


@pytest.fixture(scope="package")
def pool():
    pool = Pool()
    yield pool
    pool.close()
