"""Background work under torchrun, whose ranks meet at a server and not in a file."""

import datetime
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import emberstore as es
from tests.distributed.test_upkeep import IDS, opened
from tests.support import arrow_files

folder = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=240))
store, table = opened(dist.group.WORLD, folder)
with store:
    store.snapshot(folder / "twin", track=False)
    futures = [
        store.snapshot(folder / "0", wait=False),
        table.evict(wait=False),
        store.compact(wait=False),
    ]
    for _ in range(3):
        table.update(IDS[50:], table.lookup(IDS[50:]))
    if store.rank == 1:
        assert [future.result() for future in futures] == [None, 60, None]
        assert arrow_files(folder / "0") == arrow_files(folder / "twin")
    store.commit()
    with pytest.raises(es.StorageError, match="a folder that all ranks share"):
        store.snapshot(folder / f"rank{store.rank}/s", wait=False)
    assert not store._session.tasks.all
    store.snapshot(folder / "1", base=folder / "0", wait=False)
dist.barrier()
meeting = store._coordinator.wire.meeting_place()[0]
assert not [key for key in meeting.list_keys() if "emberstore/" in key]
dist.destroy_process_group()
