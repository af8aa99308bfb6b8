"""The compiled search of RocksDB's files, against RocksDB's own reads and a dict."""

import os
import random
import resource

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk import opening
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.sst.format import TRAILER_BYTES
from emberstore.tiers.runtime import Resources
from tests.support import ID_POOLS, vectors_for
from tests.tiers.disk.support import read_so_far
from torture.damaging.forgery import mutated_bytes
from torture.damaging.harms import flipped, regions_of


def outcome(tier, ids):
    """The values that a first search of the files finds, or None if it reports damage."""
    tier.forget_what_was_read()
    try:
        return tier.search(ids)
    except es.CorruptionError:
        return None


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("words", "size"), [pytest.param(5, 20_000, marks=pytest.mark.slow), (68, 3000), (1500, 300)]
)
@pytest.mark.parametrize("pool", ID_POOLS)
def test_it_finds_what_rocksdb_finds(
    open_tier, small_partitions, monkeypatch, pool, words, size, in_memory
):
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    tier = open_tier(words=words)
    ids = ID_POOLS[pool](tier.rng, size)
    probes = np.concatenate([ids, ids + 1, ids - 1])
    tier.check(probes)
    for run in range(5):
        kinds = ("row", "counter", "deletion") if run else ("row",)
        some = tier.rng.choice(ids, size // (1 + run))
        tier.write(some, kinds, other_spaces=[Space.DELETION, Space.WORD][: run % 3])
        tier.check(probes)
        for one in tier.rng.choice(probes, 10):
            tier.check([one], with_rocksdb=False)
        if run == 2:
            tier.merge_all()
            tier.check(probes)
    assert bool(tier.catalog.held_bytes) == in_memory


def test_a_search_keeps_the_files_that_a_merge_replaces_under_it(open_tier, monkeypatch):
    tier = open_tier()
    for _ in range(3):
        tier.write(tier.rng.integers(0, 300, 100), ("row", "counter", "deletion"))
    paths, proceed = [file.path for file in tier.family.files], tier.catalog._search
    monkeypatch.setattr(tier.catalog, "_search", lambda *call: tier.merge_all() or proceed(*call))
    tier.check(np.arange(300))
    tier.disk._merger.catch_up()
    assert [path.exists() for path in paths] == [False] * 3


@pytest.mark.parametrize("in_memory", [True, False])
def test_filters_spare_nearly_all_reads_of_new_ids(open_tier, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    tier = open_tier(words=68)
    tier.write(np.arange(0, 20_000, 2))
    tier.check([0])
    before = read_so_far("syscr")
    assert tier.search(np.arange(1, 20_000, 20)) == []
    assert read_so_far("syscr") - before < 40


@pytest.mark.slow
def test_no_damaged_byte_gives_a_wrong_answer(open_tier):
    tier = open_tier(words=20)
    ids = np.arange(0, 120, 2)
    tier.write(ids)
    expected, (file,) = tier.search(ids), tier.family.files
    whole, outcomes = file.path.read_bytes(), []
    offsets = [*range(0, len(whole) - 1500, 97), *range(len(whole) - 1500, len(whole))]
    damaged = [flipped(whole, at, at % 8) for at in offsets]
    for data in (*damaged, whole[:-1], whole[:5000], b""):
        file.path.write_bytes(data)
        outcomes.append(outcome(tier, ids))
    assert all(each in (None, expected) for each in outcomes)
    assert outcomes[:90] == [None] * 90  # those in the rows themselves


@pytest.mark.parametrize("in_memory", [True, False])
def test_nonsense_under_a_right_checksum_never_crashes_the_search(
    open_tier, monkeypatch, in_memory
):
    xxhash = pytest.importorskip("xxhash")
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    tier, rng = open_tier(), random.Random(0)
    tier.write(np.arange(0, 400, 2))
    (listed,) = tier.family.files
    whole, salt, regions = listed.path.read_bytes(), listed.sst.salt, regions_of(listed.path)
    del regions["footer"], regions["properties"]
    answered = dict.fromkeys(regions, 0)
    for region in list(regions) * 100:
        span = rng.choice(regions[region])
        size = len(span) - TRAILER_BYTES
        block = mutated_bytes(whole[span.start : span.start + size], rng).ljust(size)[:size] + b"\0"
        checksum = (xxhash.xxh64_intdigest(block) + (salt ^ span.start)) % 2**32
        forged = block + checksum.to_bytes(4, "little")
        listed.path.write_bytes(whole[: span.start] + forged + whole[span.stop :])
        answered[region] += outcome(tier, np.arange(400)) is not None
    assert all(answered.values())  # so the checksums were right


def test_a_record_of_another_size_is_damage(open_tier):
    tier = open_tier()
    tier.add([Entries.of(Space.RECORD, np.array([1]), [b"short"])])
    with pytest.raises(es.CorruptionError, match="wrong size"):
        tier.search([1])


def test_a_filter_with_another_hash_is_not_trusted(open_tier):
    tier = open_tier()
    tier.write(np.arange(100))
    assert opening._is_readable(tier.family.files)
    tier.family.files[0].first = Space.RECORD.key(-5)
    assert not opening._is_readable(tier.family.files)


def test_a_store_reads_through_it_and_leaves_no_file_open(store, monkeypatch):
    ids, table = np.arange(5000), store.table("t", 8, capacity=10)
    table.assign(ids, vectors_for(ids, 8))
    store.commit()
    before = len(os.listdir("/dev/fd"))
    assert (table.lookup(ids, train=False) == vectors_for(ids, 8)).all()
    assert len(os.listdir("/dev/fd")) == before


def test_running_out_of_descriptors_is_not_taken_for_damage(open_tier):
    tier, limits = open_tier(), resource.getrlimit(resource.RLIMIT_NOFILE)
    tier.write([1])
    tier.check([1])
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        with pytest.raises(es.StorageError, match="Too many open files") as raised:
            tier.search([1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not isinstance(raised.value, es.CorruptionError)
    tier.check([1])
