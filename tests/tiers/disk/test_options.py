"""The options that RocksDB says it runs with."""

import re
import shutil

import pytest

import emberstore as es
from tests.support import ROOT

BY_AGE = r"(?m)(?:Options\.|^ +)(ttl|periodic_compaction_seconds)(?:=|: )(\d+)$"


@pytest.mark.parametrize("origin", ["new", "reopened", "released"])
def test_no_file_is_merged_for_its_age(path, origin):
    if origin == "released":  # whose files of options say 30 days
        shutil.copytree(ROOT / "tests/released/0.1.0/store", path)
    elif origin == "reopened":
        with es.Store(path) as store:
            store.table("old", 4).lookup([1])
    with es.Store(path) as store:
        store.table("t", 4).lookup([1])
        store.commit()
        # The log has them as of the open, when RocksDB would start such a merge at once.
        (log,) = path.glob("work/*/LOG")
        for report in (log, max(path.glob("commits/*/db/OPTIONS-*"))):
            found = set(re.findall(BY_AGE, report.read_text()))
            assert found == {("ttl", "0"), ("periodic_compaction_seconds", "0")}
