"""Whatever is wrong with a feed, a follower serves a whole link, and moves on when it can."""

import errno
import itertools
import shutil
import threading
from dataclasses import astuple

import pytest

import emberstore as es
from emberstore._base import places
from tests.feeds.support import Feed, link, state_of, train
from tests.support import Gates, run_python

ROWS, MANIFEST = "000-t-rows-00000.arrow", "manifest.msgpack"


def publish_step(feed, store, step):
    train(store["t"], [step])
    store.commit(step, {"step": step})
    feed.publish(store)


@pytest.fixture
def served(store, table, follower, feed):
    """The follower is at the first of three links."""
    publish_step(feed, store, 1)
    feed.pull(follower)
    for step in (2, 3):
        publish_step(feed, store, step)
    return state_of(follower)


def assert_refused(feed, follower, served, message):
    with pytest.raises(es.CorruptionError, match=message):
        feed.pull(follower)
    assert not follower.changed_since_commit
    with es.Store(follower.path, read_only=True) as reader:
        assert state_of(reader) == state_of(follower) == served


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def test_a_damaged_or_missing_file_changes_nothing_and_is_taken_once_it_is_whole(
    store, follower, feed, served
):
    for name, harm in [
        (f"{link(2)}/{ROWS}", flipped),
        (f"{link(3)}/{ROWS}", lambda data: data + b"."),
        (f"{link(3)}/{ROWS}", None),
        (f"{link(3)}/extra.msgpack", lambda _: b""),
        (f"{link(2)}/{MANIFEST}", flipped),
        (f"{link(3)}/{MANIFEST}", None),
    ]:
        whole = feed.read(name)
        feed.write(name, harm(whole)) if harm else feed.remove(name)
        assert_refused(feed, follower, served, f"{feed.uri}/{name} is (damaged|missing)")
        feed.write(name, whole)
    assert feed.pull(follower)
    assert state_of(follower) == state_of(store)


def test_the_publisher_notices_a_lost_link_and_begins_a_chain(store, follower, feed, served):
    feed.remove(link(2))
    assert_refused(feed, follower, served, "is missing")
    publish_step(feed, store, 4)
    assert not feed.is_delta
    assert feed.pull(follower)
    assert state_of(follower) == state_of(store)


@pytest.mark.parametrize("name", [f"{link(1)}/{ROWS}", f"{link(3)}/{MANIFEST}"])
def test_no_delta_is_built_on_a_file_that_was_cut_short(store, table, folder_feed, name):
    for step in (1, 2, 3):
        publish_step(folder_feed, store, step)
    folder_feed.write(name, folder_feed.read(name)[:-1])
    publish_step(folder_feed, store, 4)
    assert not folder_feed.is_delta


def test_a_long_feed_is_listed_less_often(store, table, folder_feed, monkeypatch):
    listings, sizes = [], places.LocalPlace.sizes
    monkeypatch.setattr("emberstore.format.feed._LINKS_PER_LISTING", 4)
    monkeypatch.setattr(
        places.LocalPlace,
        "sizes",
        lambda p: listings.append(folder_feed.head["number"]) or sizes(p),
    )
    for _ in range(13):
        folder_feed.publish(store)
    assert listings == [1, 2, 3, 4, 6, 8, 9, 12]


def test_a_chain_that_is_pruned_during_a_pull_fails_only_that_pull(
    store, table, follower, feed, monkeypatch
):
    publish_step(feed, store, 1)
    feed.pull(follower)
    served, real = state_of(follower), places.Place.read_listed
    feed.publish(store, dtype="float16")

    def overtaken(*arguments):
        monkeypatch.setattr(places.Place, "read_listed", real)
        thread = threading.Thread(
            target=lambda: [feed.publish(store, dtype=dtype) for dtype in ("bfloat16", None)]
        )
        thread.start()
        thread.join()
        return real(*arguments)

    monkeypatch.setattr(places.Place, "read_listed", overtaken)
    assert_refused(feed, follower, served, f"{link(2)}/.* is missing")
    assert feed.links() == [3, 4]
    assert feed.pull(follower)
    assert state_of(follower) == state_of(store)


def test_one_head_is_enough_and_a_publisher_replaces_both(store, follower, feed, served):
    feed.write("emberstore.feed", b"")
    assert feed.pull(follower)
    served = state_of(store)
    assert state_of(follower) == served
    feed.write("emberstore.feed.spare", b"damaged")
    assert_refused(feed, follower, served, r"emberstore\.feed is damaged")
    publish_step(feed, store, 4)
    assert (feed.head["number"], feed.is_delta) == (4, False)
    assert feed.pull(follower)


def test_the_only_whole_head_is_replaced_last(store, table, folder_feed, monkeypatch):
    written, write = [], places.write_synced
    monkeypatch.setattr(places, "write_synced", lambda p, d: written.append(p.name) or write(p, d))
    folder_feed.publish(store)
    for torn, whole in itertools.permutations(["emberstore.feed", "emberstore.feed.spare"]):
        folder_feed.write(torn, b"")
        folder_feed.publish(store)
        assert (written[-2:], folder_feed.is_delta) == ([torn, whole], True)


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", "memory://x", ".."])
def test_a_manifests_file_names_cannot_leave_the_feed(store, table, follower, folder_feed, name):
    check_name_is_refused(store, follower, folder_feed, name)


def check_name_is_refused(store, follower, feed, name):
    publish_step(feed, store, 1)
    manifest = f"{link(1)}/{MANIFEST}"
    whole, before = feed.read(manifest), state_of(follower)
    for entry in (lambda m: m["tables"][0]["files"][0], lambda m: m["extra"]):
        feed.write(manifest, whole)
        feed.forge(manifest, lambda m, entry=entry: entry(m).update(name=name))
        assert_refused(feed, follower, before, "not a plain file name")


@pytest.mark.slow
def test_nor_can_they_in_a_bucket(store, table, follower, bucket_feed):
    check_name_is_refused(store, follower, bucket_feed, "../../outside")


def test_a_bases_path_and_a_heads_numbers_lead_nowhere_else(store, follower, feed, served):
    outside = Feed(f"{feed.uri}-outside", feed.options)
    outside.files.makedirs(outside.root, exist_ok=True)
    for name in (ROWS, MANIFEST, "extra.msgpack"):
        outside.write(name, feed.read(f"{link(2)}/{name}"))
    feed.remove(link(2))
    feed.forge(f"{link(3)}/{MANIFEST}", lambda m: m["base"].update(path="../feed-outside"))
    assert_refused(feed, follower, served, f"{link(2)}/{MANIFEST} is missing")
    for head in ("emberstore.feed", "emberstore.feed.spare"):
        feed.forge(head, lambda h: h.update(number="../feed-outside"))
    assert_refused(feed, follower, served, "number must be an integer")
    feed.forge("emberstore.feed", lambda h: h.update(version=3))
    for call in (feed.pull, feed.publish):
        with pytest.raises(es.VersionError, match="upgrade"):
            call(follower)


@pytest.mark.parametrize("name", [link(1), f"{link(1)}/{ROWS}", f"{link(1)}/{MANIFEST}"])
def test_symbolic_links_are_not_followed(store, table, follower, folder_feed, tmp_path, name):
    folder_feed.publish(store)
    inside = tmp_path / "feed" / name
    inside.symlink_to(outside := inside.rename(tmp_path / "outside"))
    assert_refused(folder_feed, follower, state_of(follower), "symbolic link")
    for dtype in ("float16", "bfloat16", None):
        folder_feed.publish(store, dtype=dtype)
    assert any(outside.iterdir()) if outside.is_dir() else outside.read_bytes()


def test_a_failed_link_leaves_the_base_and_is_written_over(
    store, table, follower, folder_feed, monkeypatch
):
    def full(path, data, real=places.write_synced):
        if path.name == MANIFEST:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, data)

    folder_feed.publish(store)
    table.delete([1])
    with monkeypatch.context() as patch:
        patch.setattr(places, "write_synced", full)
        with pytest.raises(es.StorageError, match="No space left"):
            folder_feed.publish(store)
        Gates(patch).finish(folder_feed.publish(store, wait=False))
    with pytest.raises(es.BackgroundError, match=f"{folder_feed.uri}.*No space left"):
        store.commit()
    folder_feed.write(f"{link(2)}/000-t-rows-00009.arrow", b"left over")
    folder_feed.publish(store)
    assert (folder_feed.head["number"], folder_feed.ids("deleted")) == (2, [1])
    assert f"{link(2)}/000-t-rows-00009.arrow" not in folder_feed.names()


def test_old_links_that_resist_are_removed_later(store, table, folder_feed, monkeypatch, caplog):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        for dtype in ("float16", "bfloat16", None):
            folder_feed.publish(store, dtype=dtype)
    assert "old links stay for now" in caplog.text
    folder_feed.publish(store)
    assert (folder_feed.links(), folder_feed.is_delta) == ([2, 3, 4], True)


@pytest.mark.slow
def test_a_missing_bucket_is_not_made(store, table, s3):
    feed = Feed("s3://mistyped/feed", s3)
    with pytest.raises(es.StorageError, match=r"s3://mistyped/feed.*bucket does not exist"):
        feed.publish(store)
    assert not feed.files.exists("mistyped")


def follow_through(follower, feed, steps):
    """Follow, and take one step after each try. Gives the statuses."""
    statuses, stop, steps = [], threading.Event(), iter([*steps, lambda: stop.set()])

    def report(status):
        statuses.append(status)
        next(steps)()

    es.follow(follower, feed.uri, every=0, stop=stop, storage_options=feed.options, report=report)
    return statuses


def test_the_loop_outlasts_failures_and_tells_its_lag(store, table, follower, feed, clock, caplog):
    def publish_damaged():
        clock.now += 10
        publish_step(feed, store, 2)
        feed.write(f"{link(2)}/{ROWS}", flipped(feed.read(f"{link(2)}/{ROWS}")))

    def publish_on_top():
        clock.now += 10
        publish_step(feed, store, 3)

    def begin_a_chain():
        assert follower.step == 1
        store.forget(feed.uri)
        publish_step(feed, store, 4)

    steps = [lambda: publish_step(feed, store, 1), publish_damaged, publish_on_top, begin_a_chain]
    statuses = follow_through(follower, feed, steps)
    figures = [(1, 1, 0, 0), (2, 1, 0, 0), (3, 2, 1, 10), (4, 3, 2, 20), (5, 3, 0, 0)]
    assert [astuple(status)[:4] for status in statuses] == figures
    kinds = [status.error and status.error.split(":")[0] for status in statuses]
    assert kinds == ["NotAStoreError", None, "CorruptionError", "CorruptionError", None]
    assert follower._session.following.status == statuses[-1]
    assert caplog.text.count("a pull failed") == 2  # the same cause is logged once
    assert state_of(follower) == state_of(store)


@pytest.mark.parametrize(
    "broken", ["tiers.residency.Residency.apply_delta", "tiers.store_folder.StoreFolder.prepare"]
)
def test_the_loop_outlasts_its_own_disk(store, table, follower, folder_feed, monkeypatch, broken):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk():
        publish_step(folder_feed, store, 2)
        monkeypatch.setattr(f"emberstore.{broken}", full)

    publish_step(folder_feed, store, 1)
    statuses = follow_through(follower, folder_feed, [fill_the_disk, monkeypatch.undo])
    assert [status.lag_links for status in statuses] == [0, 1, 0]
    with es.Store(follower.path, read_only=True) as reader:
        assert state_of(reader) == state_of(store)


def test_stop_abandons_a_pull(store, table, follower, folder_feed, monkeypatch):
    stop, real = threading.Event(), places.Place.read_listed
    folder_feed.publish(store)
    monkeypatch.setattr(places.Place, "read_listed", lambda *given: stop.set() or real(*given))
    es.follow(follower, folder_feed.uri, every=1000, stop=stop)
    assert not follower.tables


def test_the_loop_raises_what_time_cannot_mend(follower, folder_feed):
    stop = threading.Event()
    with pytest.raises(ValueError, match="Protocol not known"):
        es.follow(follower, "unheard-of://x", every=0, stop=stop)
    with pytest.raises(ValueError, match="every must be"):
        es.follow(follower, folder_feed.uri, every=-1, stop=stop)
    with es.Store(follower.path, read_only=True) as reader, pytest.raises(es.ReadOnlyError):
        es.follow(reader, folder_feed.uri, every=0, stop=stop)
    with pytest.raises(es.ClosedError):
        follow_through(follower, folder_feed, itertools.repeat(follower.close, 1))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["publisher", "follower"])
def test_a_kill_at_any_point_exposes_no_half_of_a_link(feed, tmp_path, victim):
    code = f"import sys; from tests.feeds import kills; kills.kill_{victim}(*sys.argv[1:])"
    steps = run_python(code, feed.uri, tmp_path).split()
    assert steps == sorted(steps)
    assert steps.count("1") > 3
    assert "2" in steps
