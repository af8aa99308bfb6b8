import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist


def everything(table):
    """All of a plain table's rows, by ascending id."""
    return table.scan().read_all().sort_by("id")


def assert_same_rows(found, expected, *, exact=False):
    assert found.schema == expected.schema
    for name in expected.column_names:
        ours, theirs = (rows[name].combine_chunks() for rows in (found, expected))
        if pa.types.is_fixed_size_list(ours.type) and not exact:
            np.testing.assert_allclose(ours.flatten(), theirs.flatten(), 1e-4, 1e-5, err_msg=name)
        else:
            assert ours.equals(theirs), name


def assert_same_table(sharded, plain, *, exact=False):
    """Collective. With the lengths equal, the sharded table can have no other rows."""
    expected = everything(plain)
    assert (len(sharded), sharded.updates) == (len(plain), plain.updates)
    assert_same_rows(sharded.rows(expected["id"]), expected, exact=exact)


def on_all(group, value):
    """Each rank's integer."""
    found = [torch.zeros(1, dtype=torch.int64) for _ in range(group.size())]
    dist.all_gather(found, torch.tensor([value]), group)
    return [int(item) for item in found]


def local_state(table):
    """All that this rank holds of a table."""
    stats = table.stats()
    return everything(table), len(table), stats.waiting, table.updates, table.state_token
