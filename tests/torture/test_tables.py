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
        families = store._session.engine()._disk._families
        for family in families.all():
            for key in range(40):  # This does not wake the merger.
                families.add_run(family, [Entries.of(Space.WORD, np.array([key]), [b"12345678."])])
        assert len(list(families.folder.glob("*.sst"))) == 320
        for name in names:
            assert not store[name].contains(range(40)).any()
        assert footprint.open_files() - before < 160


def test_tables_and_commits_rewrite_no_list_of_tables_in_the_working_folder(path):
    def small_files():
        files = (file for file in path.glob("work/*/*") if file.suffix != ".sst")
        return {file: file.read_bytes() for file in files}

    for name in "tu":  # Rewriting one would take a time that follows the number of tables.
        with es.Store(path) as store:
            before, table = small_files(), store.table(name, 4, capacity=1)
            for _ in range(4):
                table.lookup(range(10))
                store.commit()
            assert list(path.glob("work/*/*.sst"))
            assert small_files() == before
