import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk.keys import Entries, Space
from torture import tables
from torture.straining import footprint
from torture.trials import Broken


def test_many_tables_keep_to_the_budget(tmp_path):
    assert tables.run(tmp_path, 12, seed=0)["rows checked"] > 0


def test_memory_beyond_the_budget_is_noticed(tmp_path):
    with pytest.raises(Broken, match="MiB, of"):
        tables.Trial(tmp_path, 1, 0, constant_bytes=0).run()


def test_open_files_do_not_follow_the_number_of_files(path):
    before, names = footprint.open_files(), [f"t{number}" for number in range(8)]
    with es.Store(path, disk_buffer="1MiB") as store:
        for name in names:
            store.table(name, 1)
        database = store._session.engine()._disk._database
        for family in database.families:
            for key in range(40):  # files that do not overlap are never merged
                database.ingest(family, [Entries.of(Space.WORD, np.array([key]), [b"."])])
        assert len(list(database.path.glob("*.sst"))) == 320
        assert footprint.open_files() - before < 160


def test_small_tables_leave_rocksdbs_options_alone(path):
    for _ in range(2):  # rewriting them takes a time that follows the number of tables
        with es.Store(path) as store:
            table = store.table("t", 4, capacity=1)
            options = sorted(path.glob("work/*/OPTIONS-*"))
            for _ in range(4):
                table.lookup(range(10))
                store.commit()
            assert sorted(path.glob("work/*/OPTIONS-*")) == options
