"""Finding records by when they were last seen."""

import itertools

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk.sst import times
from tests.support import flip_bit
from tests.tiers.disk.support import compact, family_of, read_so_far

IDS = es.hash_ids(np.arange(40_000))


def write(table, ids, seen):
    residency = table._live().residency
    rows = np.zeros(len(ids), residency.rows.dtype)
    rows["id"], rows["last_seen"] = ids, seen
    residency.disk.write(ids, rows, np.arange(len(ids)))
    residency.disk._buffers.drain()
    return residency.disk


def found(disk, start, stop):
    parts = list(disk.freeze().seen_between(start, stop))
    assert all((part[1:] > part[:-1]).all() for part in parts)
    return {*np.concatenate([IDS[:0], *parts]).tolist()}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("spread", [1, 300, 2**31, 2**45, 2**63 - 1])
def test_every_record_of_a_span_is_found(store, monkeypatch, spread, indexed):
    monkeypatch.setattr("emberstore.tiers.disk.merger.Merger.wake", lambda _: None)
    rng, table = np.random.default_rng(0), store.table("t", 2, max_cold_secs=5 if indexed else None)
    seen = rng.integers(-spread, spread, len(IDS))
    write(table, IDS, seen)
    store.table("t", max_cold_secs=5)
    former, seen = seen, np.where(IDS % 3, seen, rng.integers(-spread, spread, len(IDS)))
    disk = write(table, IDS[IDS % 3 == 0], seen[IDS % 3 == 0])
    edges = [
        -(2**63),
        *np.sort(seen)[[0, 1, 40, 1023, 1024, 1025, 3000, 30_000, -1]].tolist(),
        2**63,
    ]
    for start, stop in [*itertools.pairwise(edges), (edges[0], edges[-1]), (5, -5)]:
        now, once = ({*IDS[(start <= s) & (s < stop)].tolist()} for s in (seen, former))
        ids = found(disk, start, stop)
        assert now <= ids
        assert len(ids - now - once) <= (0 if spread <= 2**31 else 4 * times.IDS_PER_BLOCK)


def test_few_are_found_without_reading_the_rest_also_after_a_merge(store):
    table = store.table("t", 16)
    write(table, IDS, np.arange(len(IDS)))
    store.table("t", max_cold_secs=5)
    compact(table)  # this gives the older file its index
    disk = table._live().residency.disk
    found(disk, 0, 1)  # this loads the kernels
    before = read_so_far("rchar")
    assert found(disk, 20_000, 20_040) == {*IDS[20_000:20_040].tolist()}
    assert read_so_far("rchar") - before < disk.size_bytes / 100


def test_damage_in_the_index_raises(store):
    table = store.table("t", 2, max_cold_secs=5)
    disk = write(table, IDS, np.arange(len(IDS)))
    (file,) = family_of(table).files
    flip_bit(file.path, file.sst.time_blocks()[0][1] >> 24)
    with pytest.raises(es.CorruptionError, match="checksum"):
        found(disk, 0, 10)
    with pytest.raises(Exception, match="checksum"):
        file.sst.check_all_blocks()
