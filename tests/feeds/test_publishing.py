"""Publishing and pulling, when nothing goes wrong."""

import sys
from concurrent.futures import CancelledError

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore._base import places
from tests.feeds.support import Feed, check, link, state_of, train
from tests.support import Gates, arrow_files, contents, files_in

INT8 = {"with_state": False, "dtype": "int8"}


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read from any feed."""
    names = []
    for kind in (places.LocalPlace, places.RemotePlace):

        def read(place, name, limit, real=kind.read):
            names.append(name)
            return real(place, name, limit)

        monkeypatch.setattr(kind, "read", read)
    return names


def test_a_follower_gets_rows_step_and_extra_and_fetches_only_what_it_lacks(
    store, table, follower, feed, reads
):
    store.commit(step=1, extra={"dense": b"one"})
    assert feed.publish(store) is None
    assert not feed.is_delta
    assert feed.pull(follower) is True
    assert state_of(follower) == state_of(store)
    with es.Store(follower.path, read_only=True) as reader:
        train(table, [3, 5000])
        table.delete([4])
        store.commit(step=2, extra={"dense": b"two"})
        feed.publish(store)
        assert (feed.is_delta, feed.ids(), feed.ids("deleted")) == (True, [3], [4])
        live = follower["t"]._live()
        reads.clear()
        assert feed.pull(follower) is True
        assert {name.split("/")[0] for name in reads} == {"emberstore.feed", link(2)}
        assert len(reads) == len(set(reads))
        assert follower["t"]._live() is live
        assert reader.extra == {"dense": b"one"}
        assert reader.refresh()
        assert state_of(reader) == state_of(store)
        assert feed.pull(follower) is False
        assert not reader.refresh()
    assert store.feeds == follower.feeds == (feed.uri,)


def test_a_link_is_a_snapshot_and_publishing_does_not_commit(store, table, folder_feed, tmp_path):
    folder_feed.publish(store, **INT8)
    store.snapshot(tmp_path / "0", **INT8)
    train(table, [1])
    folder_feed.publish(store, **INT8)
    store.snapshot(tmp_path / "1", base=tmp_path / "0", **INT8)
    for number in (0, 1):
        folder = tmp_path / "feed" / link(number + 1)
        assert arrow_files(folder) == arrow_files(tmp_path / str(number))
        assert tools.verify(folder).ok
    assert not (store.path / "commits").exists()


def test_feeds_and_snapshots_each_cost_what_changed_since_their_own_base(
    store, table, tmp_path, path, clock
):
    feeds = [Feed(str(tmp_path / name)) for name in "abc"]
    hows = [{}, {}, INT8]
    store.snapshot(tmp_path / "backup")
    for feed, how in zip(feeds, hows, strict=True):
        feed.publish(store, **how)
    for n, (feed, how) in enumerate(zip(feeds, hows, strict=True), 1):
        train(table, [n])
        table.delete([100 + n])
        table.lookup(range(1000, 1200), train=False)  # the changed row leaves the cache
        feed.publish(store, **how)
        assert (feed.ids(), feed.ids("deleted")) == ([*range(1, n + 1)], [*range(101, 101 + n)])
        check(store)
    store.close()
    with es.Store(path, clock=clock) as store:
        assert store.feeds == tuple(feed.uri for feed in feeds)
        feeds[0].publish(store)
        assert (feeds[0].ids(), feeds[0].ids("deleted")) == ([2, 3], [102, 103])
        store.snapshot(tmp_path / "delta", base=tmp_path / "backup")
        assert tools.inspect(tmp_path / "delta").bases
    assert tools.verify(path).ok


def test_a_link_is_full_when_the_store_remembers_another_or_the_options_change(
    store, table, follower, folder_feed
):
    feed = folder_feed
    store.table("u", 2)

    def is_delta(publisher=store, **how):
        feed.publish(publisher, **how)
        return feed.is_delta

    assert [is_delta(), is_delta()] == [False, True]
    store.commit()
    assert is_delta()
    store.rollback()
    assert [is_delta(), is_delta()] == [False, True]
    for how in ({"dtype": "float16"}, {"with_state": False}, INT8, {"tables": ["t"]}, {}):
        assert [is_delta(**how), is_delta(**how)] == [False, True]
    follower.table("t", 2)
    assert [is_delta(follower), is_delta(), is_delta()] == [False, False, True]
    store.forget(f"file://{feed.uri}/")
    assert store.feeds == ()
    assert [is_delta(), is_delta()] == [False, True]
    store.commit()
    with es.Store(store.path, read_only=True) as reader:
        assert [is_delta(reader), is_delta(reader)] == [False, False]
        with pytest.raises(es.ReadOnlyError):
            feed.pull(reader)
    with pytest.raises(ValueError, match=r"remembers no feed .*other; it has \['.*feed'\]"):
        store.forget(f"{feed.uri}-other")


def test_a_new_chain_begins_once_the_deltas_outweigh_their_base_and_two_are_kept(
    store, table, follower, feed
):
    kinds = []
    for number in range(1, 9):
        train(table, range(1200))
        feed.publish(store)
        kinds.append(feed.is_delta)
        if number == 1:
            feed.pull(follower)
    assert kinds == [False, True, True, False, True, True, False, True]
    assert feed.links() == [4, 5, 6, 7, 8]
    assert feed.pull(follower)  # its own link is long gone
    assert state_of(follower) == state_of(store)


@pytest.mark.slow
@pytest.mark.parametrize(("place", "how"), [("folder_feed", {}), ("bucket_feed", INT8)])
def test_a_follower_that_was_away_for_many_links_catches_up(
    store, follower, clock, tmp_path, monkeypatch, request, place, how
):
    feed = request.getfixturevalue(place)
    monkeypatch.setattr("emberstore.format.snapshot.fetching.MAX_DELTAS", 3)
    rng, words = np.random.default_rng(0), np.array([f"word {n}" for n in range(60)])
    table = store.table("t", 64, capacity=50, admission=es.admit.MinCount(2))
    table.assign(range(4000), rng.random((4000, 64)))
    feed.publish(store, **how)
    feed.pull(follower)
    for step in range(10):
        clock.now += 1
        table.lookup(table.ids_of(rng.choice(words, 15)))
        table.delete([*es.hash_ids(rng.choice(words, 5)), step])
        store.commit(step, {"step": step})
        feed.publish(store, **how)
    assert feed.head["starts"] == [1]
    live = follower["t"]._live()
    with es.Store(tmp_path / "new") as new, es.Store(tmp_path / "reference") as reference:
        feed.files.get(feed.root, str(tmp_path / "copy"), recursive=True)
        reference.restore(tmp_path / "copy" / link(11))
        for each in (follower, new):
            assert feed.pull(each)
            assert state_of(each) == state_of(reference)
            assert each["t"].words(es.hash_ids(words)) == table.words(es.hash_ids(words))
            assert each["t"].stats().waiting == reference["t"].stats().waiting
            check(each)
    assert follower["t"]._live() is live
    assert not list(follower.path.glob("work/*/pull-*"))


def test_a_follower_gets_codes_that_are_close_to_the_vectors(store, table, follower, folder_feed):
    for ids in ([1], [2, 3]):
        train(table, ids)
        folder_feed.publish(store, **INT8)
        folder_feed.pull(follower)
        wanted = table.lookup(range(2000), train=False)
        half_a_level = np.ptp(wanted, axis=1, keepdims=True) / 255 / 2
        found = follower["t"].lookup(range(2000), train=False)
        assert (abs(found - wanted) <= half_a_level + 1e-4).all()
        assert follower["t"].state_token == table.state_token


def test_training_resumes_from_a_feed_and_continues_it(store, table, follower, feed):
    store.commit(7, {"epoch": 1})
    feed.publish(store)
    feed.pull(follower)
    for each in (store, follower):
        train(each["t"], [1, 2])
    assert contents(follower["t"]) == contents(table)
    feed.publish(follower)
    assert (feed.is_delta, feed.ids()) == (True, [1, 2])


def test_a_pull_replaces_local_changes_to_the_feeds_tables_alone(
    store, table, follower, folder_feed
):
    folder_feed.publish(store)
    follower.table("own", 2).lookup([1])
    for change in (lambda: None, lambda: train(follower["t"], [1]), lambda: follower.drop("t")):
        change()
        assert folder_feed.pull(follower)
        assert contents(follower["t"]) == contents(table)
        assert not follower.changed_since_commit
    follower["own"].lookup([2])
    assert not folder_feed.pull(follower)
    assert len(follower["own"]) == 2


def test_dropped_tables_go_even_if_the_follower_missed_that_link(
    store, table, follower, folder_feed, tmp_path
):
    for name in ("dropped", "left_out"):
        store.table(name, 2).lookup([1])
    folder_feed.publish(store)
    folder_feed.pull(follower)
    store.drop("dropped")
    folder_feed.publish(store)
    folder_feed.publish(store, tables=["t"])
    assert not folder_feed.is_delta
    assert folder_feed.pull(follower)
    assert set(follower.tables) == {"t", "left_out"}
    follower.table("dropped", 3)  # this one is the follower's own
    folder_feed.publish(store, tables=["t"])
    assert folder_feed.pull(follower)
    assert "dropped" in follower


def test_a_feed_without_tables_carries_extra(store, follower, folder_feed):
    for extra in (1, 2):
        store.commit(extra=extra)
        folder_feed.publish(store)
        assert [folder_feed.pull(follower), folder_feed.pull(follower)] == [True, False]
        assert follower.extra == extra


def test_a_follower_passes_deltas_on_and_its_own_work_goes_on(
    store, table, follower, folder_feed, tmp_path, monkeypatch
):
    onward, gates = Feed(str(tmp_path / "onward")), Gates(monkeypatch)
    folder_feed.publish(store)
    folder_feed.pull(follower)
    before, pending = state_of(follower), onward.publish(follower, wait=False)
    train(table, [1])
    table.delete([2])
    folder_feed.publish(store)
    folder_feed.pull(follower)
    gates.finish(pending).result()
    with es.Store(tmp_path / "last") as last:
        onward.pull(last)
        assert state_of(last) == before
        onward.publish(follower)
        assert (onward.is_delta, onward.ids(), onward.ids("deleted")) == (True, [1], [2])
        onward.pull(last)
        assert state_of(last) == state_of(store)
    check(follower)


def test_a_follower_moves_to_a_copy_of_the_feed_without_loading_again(
    store, table, follower, folder_feed, tmp_path
):
    folder_feed.publish(store)
    folder_feed.pull(follower)
    train(table, [1])
    folder_feed.publish(store)
    folder_feed.remove(link(1))
    assert follower.pull((tmp_path / "feed").rename(tmp_path / "moved"))
    assert state_of(follower) == state_of(store)


def test_in_the_background_the_moment_is_fixed_and_the_next_link_waits(
    store, table, follower, feed, monkeypatch
):
    gates, before = Gates(monkeypatch), state_of(store)
    first = feed.publish(store, wait=False)
    train(table, [1])
    assert store.feeds == ()
    with pytest.raises(es.NotAStoreError, match="no feed"):
        feed.pull(follower)
    second = feed.publish(store, wait=False)
    assert first.done()
    train(table, [2])
    feed.pull(follower)
    assert state_of(follower) == before
    assert gates.finish(second).result() is None
    assert (feed.is_delta, feed.ids()) == (True, [1])


def test_a_cancelled_link_is_never_named(store, table, folder_feed, monkeypatch):
    gates = Gates(monkeypatch)
    folder_feed.publish(store)
    store.commit()
    train(table, [1])
    pending = folder_feed.publish(store, wait=False)
    gates.advance(pending)
    store.rollback()
    with pytest.raises(CancelledError):
        pending.result()
    assert folder_feed.head["number"] == 1
    folder_feed.publish(store)
    assert (folder_feed.is_delta, folder_feed.ids()) == (True, [])


def test_a_table_has_sixteen_feeds_at_most(store, tmp_path, path):
    table, feeds = store.table("t", 2), [Feed(str(tmp_path / str(n))) for n in range(17)]
    table.lookup(range(100))
    for feed in feeds[:16]:
        feed.publish(store)
    with pytest.raises(ValueError, match=r"has 16 feeds.*forget"):
        feeds[16].publish(store)
    table.lookup([1])
    table.delete([2])
    store.forget(feeds[3].uri)
    feeds[16].publish(store)
    store.close()
    with es.Store(path) as store:
        feeds[15].publish(store)
        assert (feeds[15].ids(), feeds[15].ids("deleted")) == ([1], [2])
        check(store)


@pytest.mark.parametrize(
    ("uri", "options", "error", "message"),
    [
        (7, None, TypeError, "uri must be a string"),
        ("", None, ValueError, "uri is empty"),
        ("unheard-of://x", None, ValueError, "Protocol not known"),
        ("memory:/x", None, ValueError, "lost a slash"),
        ("memory://x?token=secret", None, ValueError, "cannot have a query"),
        ("memory://run[1]", None, ValueError, "pattern"),
        ("memory://" + "x" * 5000, None, ValueError, "over 4096"),
        ("memory://x", "secret", TypeError, "must be a dict"),
        ("feed", {"key": "secret"}, ValueError, "is a local folder"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_arguments_are_named(store, tmp_path, monkeypatch, uri, options, error, message):
    monkeypatch.chdir(tmp_path)
    for call in (store.publish, store.pull):
        with pytest.raises(error, match=message) as caught:
            call(uri, storage_options=options)
        assert "secret" not in str(caught.value)
    assert [folder.name for folder in tmp_path.iterdir()] == ["store"]


def test_a_folder_with_other_files_is_left_alone(store, table, feed):
    feed.files.makedirs(feed.root, exist_ok=True)
    feed.write("notes.txt", b"mine")
    with pytest.raises(es.NotAStoreError, match=r"holds other files, such as 'notes\.txt'"):
        feed.publish(store)
    assert feed.names() == ["notes.txt"]


def test_passwords_are_neither_stored_nor_shown_and_odd_names_commit(store, table, tmp_path):
    uri, odd = f"memory://me:secret@{tmp_path.name}/feed/", tmp_path / "\udcff"
    try:
        store.publish(uri)
    finally:
        Feed(uri).remove("")
    store.publish(odd)
    store.commit()
    assert store.feeds == (f"{tmp_path}/\\xff", f"memory://me@{tmp_path.name}/feed")
    assert not any(b"secret" in data for data in files_in(store.path).values())
    for name in store.feeds:
        store.forget(name)
    assert store.feeds == ()


def test_only_a_url_needs_fsspec(store, table, follower, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    store.publish(tmp_path / "feed")
    assert follower.pull(tmp_path / "feed")
    with pytest.raises(ImportError, match=r'pip install "\.\[remote\]"'):
        store.publish("memory://feed")


def test_a_filesystem_with_real_folders_gets_them_made(store, table, follower, tmp_path):
    uri = f"dir://runs/feed::file://{tmp_path}"
    (tmp_path / "runs").mkdir()  # the top folder stands where a bucket does, and is never made
    options = {"dir": {"path": str(tmp_path)}}
    store.publish(uri, storage_options=options)
    assert follower.pull(uri, storage_options=options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_followers_equal_the_publisher_whatever_it_does(tmp_path, clock, monkeypatch, seed):
    monkeypatch.setattr("emberstore.tiers.residency._MIN_NOTES", 40)  # some deltas scan
    monkeypatch.setattr("emberstore.format.snapshot.fetching.MAX_DELTAS", 2)
    rng, words = np.random.default_rng(seed), np.array([f"word {n}" for n in range(80)])
    every = es.hash_ids(words)
    trainer, near, far, slim = stores = [es.Store(tmp_path / n, clock=clock) for n in "abcd"]
    settings = {"capacity": 10, "admission": es.admit.MinCount(2), "max_cold_secs": 25}
    table = trainer.table("t", 4, optimizer=es.optim.Adagrad(), **settings)
    trainer.table("ballast", 64).lookup(range(300))
    trainer.commit()
    trainer.snapshot(tmp_path / "early")

    def seen(store):
        return state_of(store), store["t"].stats().waiting, store["t"].words(every)

    def some():
        return rng.choice(words, rng.integers(1, 30))

    changes = [
        *[lambda: table.lookup(table.ids_of(some()))] * 6,
        *[lambda: train(table, es.hash_ids(some()))] * 3,
        *[lambda: table.delete(es.hash_ids(some())), table.evict, trainer.commit] * 2,
        lambda: table.ids_of(some()),
        lambda: trainer.table("t", optimizer=es.optim.Adam(), reset_optimizer=True),
        lambda: trainer.restore(tmp_path / "early"),
        trainer.rollback,
    ]
    try:
        for _ in range(40):
            clock.now += 3
            for number in rng.integers(len(changes), size=3):
                changes[number]()
            if rng.random() < 0.7:
                trainer.publish(tmp_path / "full", wait=bool(rng.integers(2)))
                trainer.publish(tmp_path / "full")
                if rng.random() < 0.6:
                    near.pull(tmp_path / "full")
                    assert seen(near) == seen(trainer)
                    check(near)
                    if rng.random() < 0.6:
                        near.publish(tmp_path / "relayed")
                        far.pull(tmp_path / "relayed")
                        assert seen(far) == seen(trainer)
            if rng.random() < 0.4:
                trainer.publish(tmp_path / "slim", with_state=False)
                slim.pull(tmp_path / "slim")
                np.testing.assert_equal(slim["t"].to_numpy(), table.to_numpy())
                assert slim["t"].words(every) == table.words(every)
            check(trainer)
    finally:
        for store in stores:
            store.close(commit=False)
