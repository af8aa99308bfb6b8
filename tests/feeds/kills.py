"""Kill a publisher or a follower at each of its steps in turn, and print the step then served.

Each victim is a fork of this process. An S3 client finds the mock by the environment.
"""

import itertools
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import s3fs

import emberstore as es
from emberstore._base import places
from tests.feeds.support import Feed, state_of, train

_CHANGES = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir"}


def killed_at(point, folder, work):
    """Whether a process that opens a store had so many steps in its `work`, and so was killed."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        return code != 0
    try:
        store, steps = es.Store(folder), itertools.count()
        work(store, lambda: next(steps) == point and os.kill(os.getpid(), signal.SIGKILL))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def advance(store, step):
    for table in store.tables.values():
        train(table, [step])
        table.delete([100 + step])
    store.commit(step, {"step": step})


def start(feed, folder):
    """Two chains that end at step 1, where the follower is. Gives the states of steps 1 and 2."""
    os.fsync = lambda _: None  # what is written outlasts a kill anyway, and syncs take most time
    with es.Store(folder / "trainer") as store, es.Store(folder / "follower") as follower:
        for name in "ab":
            store.table(name, 16, optimizer=es.optim.SGD(1)).lookup(range(500))
        advance(store, 1)
        feed.publish(store, dtype="float16")
        feed.publish(store)
        feed.pull(follower)
        first = state_of(store)
        advance(store, 2)
        return {1: first, 2: state_of(store)}


def copy_of(folder):
    shutil.rmtree(copy := folder.with_name(f"{folder.name}-copy"), ignore_errors=True)
    return shutil.copytree(folder, copy)


def kill_publisher(uri, folder):
    """In a folder it writes a delta, and in a bucket a full link, after which it prunes."""
    feed, folder = Feed(uri), Path(folder)
    states = start(feed, folder)
    files = {name: feed.read(name) for name in feed.names()}

    def publish(store, step):
        write, call = places.write_synced, s3fs.S3FileSystem._call_s3

        def write_in_halves(path, data):
            for size in (0, len(data) // 2):
                step()
                write(path, data[:size])
            step()
            write(path, data)

        def call_after_a_step(files, method, *arguments, **options):
            if method.startswith(("put", "delete")):
                step()
            return call(files, method, *arguments, **options)

        places.write_synced, s3fs.S3FileSystem._call_s3 = write_in_halves, call_after_a_step
        if uri.startswith("s3:"):
            store.forget(uri)
        feed.publish(store)

    for point in itertools.count():
        trainer = copy_of(folder / "trainer")
        if not killed_at(point, trainer, publish):
            return
        with es.Store(copy_of(folder / "follower")) as follower, es.Store(trainer) as store:
            feed.pull(follower)
            assert state_of(follower) == states[follower.step]
            print(follower.step, flush=True)
            advance(store, 3)
            feed.publish(store)
            assert feed.pull(follower)
            assert state_of(follower) == state_of(store)
        feed.remove("")
        for name, data in files.items():
            if not uri.startswith("s3:"):
                Path(uri, name).parent.mkdir(parents=True, exist_ok=True)
            feed.write(name, data)


def kill_follower(uri, folder):
    """One table takes a delta, and the other, which was changed there, is loaded whole."""
    feed, folder = Feed(uri), Path(folder)
    states = start(feed, folder)
    with es.Store(folder / "trainer") as store:
        feed.publish(store)
    stride = 6 if uri.startswith("s3:") else 2  # many steps are alike, such as linking each file

    def pull(store, step):
        def watch(event, arguments):
            if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                step()

        store["b"].delete([7])
        sys.addaudithook(watch)
        feed.pull(store)

    for point in itertools.count(0, stride):
        follower = copy_of(folder / "follower")
        if not killed_at(point, follower, pull):
            return
        with es.Store(follower) as store:
            step = store.step
            assert state_of(store) == states[step]
            print(step, flush=True)
            assert feed.pull(store) == (step == 1)
            assert state_of(store) == states[2]
        assert not list(follower.glob("work/*/pull-*"))
