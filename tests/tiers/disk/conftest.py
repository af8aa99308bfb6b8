import contextlib

import pytest

from tests.tiers.disk.support import Tier


@pytest.fixture
def open_tier(path):
    with contextlib.ExitStack() as stack:
        yield lambda at=path, **how: stack.enter_context(contextlib.closing(Tier(at, **how)))


@pytest.fixture
def small_partitions(monkeypatch):
    """A table of a megabyte then behaves as one of a gigabyte does."""
    monkeypatch.setattr("emberstore.tiers.disk.merger._SLACK_BYTES", 0)
    monkeypatch.setattr("emberstore.tiers.disk.partitions._MIN_PARTITION_BYTES", 20_000)
    monkeypatch.setattr("emberstore.tiers.disk.sst.write._BLOCKS_PER_INDEX", 1)
    monkeypatch.setattr("emberstore.tiers.disk.write_buffer._CHUNK_BYTES", 5000)
    monkeypatch.setattr("emberstore.tiers.disk.merger._ENTRIES_PER_STEP", 50)
