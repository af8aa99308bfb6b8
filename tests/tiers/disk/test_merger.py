"""What is merged and when, how much room that takes, and who waits for it."""

import errno
import threading

import numpy as np
import pytest

import emberstore as es
from emberstore.format.manifest import CHAINS, FULL, SLIM
from emberstore.tiers.disk import merger
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.live_files import RunWriter, bytes_of
from emberstore.tiers.disk.merger import Merger
from emberstore.tiers.disk.partitions import Partitioning
from tests.support import ID_POOLS, contents, vectors_for
from tests.tiers.disk.support import catch_up, compact, disk_of, family_of

IDS = es.hash_ids(np.arange(4000))
ROW_BYTES = 32 + 4 * 64 + 24  # in a file


@pytest.fixture
def merges(monkeypatch):
    """The bytes that each finished merge read and wrote."""
    done, steps = [], Merger._steps

    def watched(self, merge, run):
        yield from steps(self, merge, run)
        made = (file for file in merge.family.files if file.run == run)
        done.append((bytes_of(merge.files), bytes_of(made)))

    monkeypatch.setattr(Merger, "_steps", watched)
    return done


@pytest.fixture
def lazy(monkeypatch):
    """Merges take a step only while someone waits for them, which is the worst that can happen."""
    step, wait, waiting = Merger._advance, Merger._wait_while, []
    changed = threading.Condition()

    def advance(self, *arguments):
        with changed:
            while not (self in waiting or self._stopped):
                changed.wait(0.01)  # a close sends no word
            waiting[:] = [other for other in waiting if other is not self]
        step(self, *arguments)

    def wait_while(self, condition, **how):
        def asking():
            if answer := condition():
                with changed:
                    waiting.append(self)
                    changed.notify_all()
            return answer

        wait(self, asking, **how)

    monkeypatch.setattr(Merger, "_advance", advance)
    monkeypatch.setattr(Merger, "_wait_while", wait_while)


def filled(store, name="t", ids=IDS):
    table = store.table(name, 64, capacity=10)
    table.assign(ids, vectors_for(ids, 64))
    store.commit()
    return table


def rewrite(table, rng, share, ids=IDS):
    table.touch(rng.choice(ids, int(share * len(ids)), replace=False))
    table.store.commit()


def multiple(*tables):
    return sum(t.stats().disk_bytes for t in tables) / sum(len(t) * ROW_BYTES for t in tables)


@pytest.mark.parametrize("pool", ID_POOLS)
def test_the_newest_run_wins_while_merges_go_on(open_tier, small_partitions, merges, pool):
    tier = open_tier()
    ids = ID_POOLS[pool](tier.rng, 3000)
    for run in range(120):
        some = ids[: 25 * run + 25] if run % 3 else ids[25 * run : 25 * run + 25]
        tier.write(
            tier.rng.choice(some, 400 if run % 7 else 3), ("row", "row", "counter", "deletion")
        )
        tier.disk._merger.wake()
        tier.check(ids, with_rocksdb=run % 15 == 14)
    tier.disk._merger.catch_up()
    assert len(merges) > 20
    assert max(part.crowding for part in tier.family.partitioning.partitions) <= 1
    assert {*tier.disk.path.glob("*.sst")} == {file.path for file in tier.family.files}


def test_a_merge_takes_a_small_share_of_the_table_and_frees_about_what_it_writes(
    store, small_partitions, merges, monkeypatch
):
    monkeypatch.setattr("emberstore.tiers.disk.partitions._FEWEST_RUNS", 40)
    table, rng, sizes = filled(store), np.random.default_rng(0), []
    for _ in range(60):
        rewrite(table, rng, 0.05)
        catch_up(store)
        sizes.append(multiple(table))
    live = len(IDS) * ROW_BYTES
    assert 1.35 < min(sizes[30:]) < max(sizes) < 1.5
    assert max(written for _, written in merges) < live / 6
    assert sum(written for _, written in merges) < 1.5 * 60 * (sizes[1] - sizes[0]) * live


@pytest.mark.parametrize("pool", ID_POOLS)
def test_a_table_that_is_filled_in_small_steps_gets_even_partitions(store, small_partitions, pool):
    table, rng = store.table("t", 64, capacity=10), np.random.default_rng(0)
    for part in np.array_split(rng.permutation(ID_POOLS[pool](rng, 6000)), 60):
        table.lookup(part)
        store.commit()
        catch_up(store)
    sizes = [part.size_bytes for part in family_of(table).partitioning.partitions]
    assert len(sizes) <= 32
    assert max(sizes) < sum(sizes) / 10


def test_the_bound_is_for_all_tables_together(store, small_partitions, merges, monkeypatch):
    monkeypatch.setattr("emberstore.tiers.disk.partitions._FEWEST_RUNS", 40)
    large, small = filled(store), filled(store, "small", IDS[:400])
    rng, sizes = np.random.default_rng(0), []
    for _ in range(12):
        rewrite(small, rng, 1, IDS[:400])
        catch_up(store)
        sizes.append(multiple(small))
        assert multiple(large, small) < 1.55
    assert max(sizes) > 4


def test_new_rows_alone_are_merged_only_to_keep_runs_few(store, merges):
    table = store.table("t", 64, capacity=10)
    for part in np.split(IDS, 100):
        table.lookup(part)
        store.commit()
        catch_up(store)
        assert len(family_of(table).files) <= 4
    assert sum(written for _, written in merges) < 6 * len(IDS) * ROW_BYTES


def test_commits_of_rising_ids_do_not_leave_a_file_each(store):
    table = store.table("t", 4)
    for step in range(30):
        table.lookup(np.arange(10) + 10 * step)
        store.commit()
        catch_up(store)
        assert len(family_of(table).files) <= 4
    assert len(contents(table)) == 300


def test_deleted_rows_are_merged_away_unasked_and_only_where_they_were(
    store, small_partitions, merges
):
    table = filled(store)
    kept = {file for file in family_of(table).files if file.first > Space.RECORD.key(2**62)}
    table.delete(IDS[IDS < 2**60])
    store.commit()
    catch_up(store)
    assert family_of(table).partitioning.stale_bytes < 0.5 * len(table) * ROW_BYTES
    assert {*family_of(table).files} > kept > set()


def test_jobs_that_are_too_short_for_merges_keep_to_the_bound(path, small_partitions, lazy):
    with es.Store(path) as store:
        filled(store)
    rng = np.random.default_rng(0)
    for _ in range(25):
        with es.Store(path) as store:
            rewrite(store["t"], rng, 0.1)
            assert multiple(store["t"]) < 1.7
            assert max(p.crowding for p in family_of(store["t"]).partitioning.partitions) <= 2


def test_a_writer_waits_when_merges_fall_behind(path, small_partitions, lazy, monkeypatch):
    monkeypatch.setattr("emberstore.tiers.disk.partitions._FEWEST_RUNS", 1000)
    with es.Store(path, disk_buffer="1MiB") as store:
        table, sizes = filled(store), []
        for part in 5 * np.split(IDS, 20):
            table.touch(part)
            sizes.append(multiple(table))
    assert 1.5 < max(sizes) < 1.5 + 0.25  # a write buffer is a sixth of this table


def test_a_small_merge_cuts_into_a_large_one(store, lazy, merges, monkeypatch):
    monkeypatch.setattr(merger, "_ENTRIES_PER_STEP", 20)
    monkeypatch.setattr(Merger, "before_commit", lambda _: None)
    table, rng = filled(store), np.random.default_rng(0)
    rewrite(table, rng, 0.5)
    disk_of(store)._merger._wait_while(lambda: not disk_of(store)._merger._merges)
    for step in range(30):
        table.assign(IDS[:3], np.full((3, 64), step))
        table.delete(IDS[3 + step])
        store.commit()
    assert 0 < len(merges) == sum(read < 50_000 for read, _ in merges)
    catch_up(store)
    assert max(merges)[0] > len(IDS) * ROW_BYTES
    assert (table.lookup(IDS[:40], train=False)[:, 0] > 0).tolist() == [True] * 3 + [False] * 30 + [
        True
    ] * 7
    assert len(contents(table)) == len(IDS) - 30


def test_compacting_leaves_each_row_once_and_reports_progress(store, small_partitions):
    table, seen = filled(store), []
    table.delete(IDS[:400])
    table._live().residency.disk.compact(lambda *progress: seen.append(progress))
    assert multiple(table) == pytest.approx(1, abs=0.04)
    assert {*store.path.glob("work/*/*.sst")} == {file.path for file in family_of(table).files}
    assert sorted(seen) == seen
    assert seen[0][0] < seen[-1][0] == seen[-1][1]
    before = family_of(table).files
    compact(table)
    assert family_of(table).files == before


def test_a_compaction_that_is_given_up_leaves_no_file_behind(store, lazy, monkeypatch):
    monkeypatch.setattr(merger, "_ENTRIES_PER_STEP", 20)
    table, calls = filled(store), iter(range(5))
    rewrite(table, np.random.default_rng(0), 0.1)
    before = {*store.path.glob("work/*/*.sst")}
    with pytest.raises(StopIteration):
        table._live().residency.disk.compact(lambda *_: next(calls))
    assert {*store.path.glob("work/*/*.sst")} > before
    catch_up(store)
    assert {*store.path.glob("work/*/*.sst")} == before


def test_a_file_stays_for_as_long_as_a_scan_needs_it(store):
    table = filled(store)
    scan, (file,) = table.scan(), store.path.glob("work/*/*.sst")
    table.delete(IDS)
    compact(table)
    store.drop("t")
    assert file.exists()
    assert scan.read_all().num_rows == len(IDS)
    del scan
    catch_up(store)
    assert not file.exists()


def with_capacity(monkeypatch, store, size_bytes):
    """A disk of this size, as far as the merger and the writing of table files can tell."""

    def room(_=None):
        sizes = {}
        for file in store.path.rglob("*.sst"):
            try:
                sizes[file.name] = file.stat().st_size
            except FileNotFoundError:
                continue
        return size_bytes - sum(sizes.values())

    def add(self, entries, real=RunWriter.add):
        if room() < entries.sizes.sum():
            raise OSError(errno.ENOSPC, "No space left on device")
        real(self, entries)

    monkeypatch.setattr(Merger, "_room", room)
    monkeypatch.setattr(RunWriter, "add", add)


def test_a_nearly_full_disk_slows_a_writer_and_does_not_fail_it(
    path, small_partitions, lazy, monkeypatch
):
    monkeypatch.setattr("emberstore.tiers.disk.partitions._FEWEST_RUNS", 1000)
    with es.Store(path, disk_buffer="1MiB") as store:
        table, rng = filled(store), np.random.default_rng(0)
        compact(table)
        store.commit()
        with_capacity(monkeypatch, store, 1.55 * table.stats().disk_bytes)
        for _ in range(60):
            rewrite(table, rng, 0.02)
        assert len(contents(table)) == len(IDS)


def test_a_merge_that_runs_out_of_room_harms_nothing(store, monkeypatch):
    table = filled(store)
    rewrite(table, np.random.default_rng(0), 0.2)
    before = {*store.path.glob("work/*/*.sst")}
    with monkeypatch.context() as patch:
        with_capacity(patch, store, table.stats().disk_bytes + 1000)
        for _ in range(2):  # first it knows, and then it has to find out
            with pytest.raises(es.StorageError, match="no room"):
                compact(table)
            assert {*store.path.glob("work/*/*.sst")} == before
            patch.setattr(Merger, "_room", lambda _: 1 << 40)
    store.commit()
    compact(table)
    assert multiple(table) < 1.02


def test_a_view_forgets_the_notes_from_before_it_and_no_others(store):
    disk = store.table("t", 4)._live().residency.disk

    def note(ids):
        for row_id in ids:
            for chain in CHAINS:
                disk.note_changes(chain, np.array([row_id]))
                disk.note_deletions(chain, np.array([row_id]))
            store.commit()

    def noted(source, chain=FULL):
        changes, deletions = (
            [*map(int, np.concatenate([[], *s]))]
            for s in (source.changes(chain), source.deletions(chain))
        )
        assert changes == deletions
        return changes

    note(range(10))
    disk.note_changes(FULL, np.array([10]))
    disk.note_deletions(FULL, np.array([10]))
    view = disk.freeze()
    note(range(5, 25))
    catch_up(store)
    assert (noted(view), noted(disk.freeze())) == ([*range(11)], [*range(25)])
    assert len(disk._family.files) < 30 * len(CHAINS)
    view.close()
    view.forget_notes(FULL)
    assert noted(disk.freeze()) == [*range(5, 25)]
    assert noted(disk.freeze(), SLIM) == [*range(25)]


@pytest.mark.parametrize("filling", ["at once", "by rising ids"])
def test_a_table_of_many_small_files_is_still_merged_in_parts(
    store, small_partitions, merges, monkeypatch, filling
):
    """A file has 128 MiB at most, so in a large table each is far smaller than a partition."""
    for module in ("partitions", "tier"):
        monkeypatch.setattr(f"emberstore.tiers.disk.{module}.MAX_FILE_BYTES", 6000)
    monkeypatch.setattr(merger, "_ENTRIES_PER_STEP", 10)
    monkeypatch.setattr("emberstore.tiers.disk.partitions._FEWEST_RUNS", 40)
    table, rng = store.table("t", 64, capacity=10), np.random.default_rng(0)
    for part in np.split(np.sort(IDS), 1 if filling == "at once" else 40):
        table.lookup(part)
        store.commit()
    for _ in range(2):
        merges.clear()
        rewrite(table, rng, 0.1)
        compact(table)
        assert max(written for _, written in merges) < len(IDS) * ROW_BYTES / 6


def test_a_commit_may_come_while_a_merge_is_chosen_on_a_nearly_full_disk(store, monkeypatch):
    monkeypatch.setattr(Merger, "wake", lambda _: None)
    table, chooser = filled(store), disk_of(store)._merger
    rewrite(table, np.random.default_rng(0), 1)

    def overtaken(files):
        chooser.before_commit()
        return bytes_of(files)

    monkeypatch.setattr(merger, "bytes_of", overtaken)
    assert len([*chooser._for_space(10 * len(IDS) * ROW_BYTES)]) == 1


def test_a_merge_that_seemed_to_need_no_room_is_not_tried_for_ever(open_tier, monkeypatch):
    tier, tries = open_tier(), []
    tier.write(np.arange(1000))
    tier.write(np.arange(999), ("deletion",))
    tier.family._partitioning = Partitioning(tier.family.files, 0, 1000)  # all seems stale

    def add(*_):
        tries.append(None)
        assert len(tries) < 5
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RunWriter, "add", add)
    with pytest.raises(es.StorageError, match="no room"):
        tier.merge_all()
    monkeypatch.undo()
    tier.check(np.arange(1000))
    tier.merge_all()
    assert len(tier.family.files) == 1


def test_a_table_with_released_files_does_not_wait_for_the_large_merge_of_another(
    open_tier, lazy, merges, monkeypatch
):
    monkeypatch.setattr(merger, "_ENTRIES_PER_STEP", 20)
    tier = open_tier()
    tier.disk.create("large")
    large, ids = tier.families.by_name["large"], np.arange(10_000)
    for _ in range(7):
        tier.families.add_run(large, [Entries.of(Space.RECORD, ids, [bytes(48)] * len(ids))])
    ending = [Entries.of(space, ids[:1], [bytes(48)]) for space in (Space.RECORD, Space.END)]
    tier.families.add_run(tier.family, ending, one_space=False)
    tier.disk._merger.wake()
    tier.disk._merger._wait_while(lambda: not tier.disk._merger._merges)
    for _ in range(20):
        tier.disk._merger.admit(tier.family, 1)
        tier.write(ids[:5], ("row", "deletion"))
    assert 0 < max(merges)[0] < 50_000
    tier.check(ids[:5], with_rocksdb=False)


def test_a_commit_of_many_small_tables_does_not_have_all_looked_at_for_each(store, monkeypatch):
    wakes = []
    for number in range(30):
        store.table(f"t{number}", 4).lookup(IDS[:5])
    monkeypatch.setattr(Merger, "wake", lambda _: wakes.append(None))
    store.commit()
    assert len(wakes) == 1
