import numpy as np
import pytest

import emberstore as es
from tests.support import contents


@pytest.mark.parametrize("capacity", [2, None])
def test_touch_changes_only_when_rows_were_last_seen(store, clock, capacity):
    table = store.table("t", 2, capacity=capacity, max_cold_secs=10, optimizer=es.optim.Adam())
    table.update(np.arange(20), table.lookup(np.arange(20)))
    store.commit()
    before = contents(table)
    clock.now += 50
    table.touch([[3, 4, 4], [5, 6, 77]])
    assert store.changed_since_commit
    store.commit()
    store.rollback()
    assert table.evict() == 16
    assert contents(table) == {i: before[i] | {"last_seen": clock.now} for i in (3, 4, 5, 6)}


def test_a_reader_cannot_touch(store, path):
    assert not store.table("t", 2).read_only
    store.commit()
    with es.Store(path, read_only=True) as reader:
        assert reader["t"].read_only
        with pytest.raises(es.ReadOnlyError):
            reader["t"].touch([1])
