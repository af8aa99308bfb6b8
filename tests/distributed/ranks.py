"""Processes that run a test's functions as the ranks of a gloo group."""

import contextlib
import datetime
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

PATIENCE_SECS = 240  # for what should never happen

# The server imports torch once. It never opens a store, so its children can write them.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "emberstore.distributed", "tests.distributed.warm"])

_GROUPS = {}


def join(meeting, rank, size, interface="lo", timeout_secs=PATIENCE_SECS):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout_secs)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, size, rank)


def set_timeout(group, seconds):
    """Shorten a group's timeout only where a test expects to run into it."""
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds), group)


def group_of(size):
    """The first `size` ranks of the pool."""
    return _GROUPS[size]


class Process:
    """Runs functions in another process, one after the other."""

    def __init__(self):
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, function, *arguments):
        self.pipe.send((function, arguments))

    def result(self):
        assert self.pipe.poll(PATIENCE_SECS), "a rank hangs"
        failure, value = self.pipe.recv()
        assert not failure, failure
        return value

    def call(self, function, *arguments):
        self.start(function, *arguments)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def results(processes):
    """Each one's result. The first failure is raised at once, since the others may wait for it."""
    waiting, found = {process.pipe: process for process in processes}, {}
    while waiting:
        ready = multiprocessing.connection.wait(list(waiting), PATIENCE_SECS)
        assert ready, "the ranks hang"
        for pipe in ready:
            found[pipe] = waiting.pop(pipe).result()
    return [found[process.pipe] for process in processes]


def on_both(pair, function, *arguments):
    for rank, process in enumerate(pair):
        process.start(function, rank, *arguments)
    return results(pair)


class Pool:
    """Four ranks that serve one test after another, and are replaced when a test fails."""

    SIZE = 4

    def __init__(self):
        self._processes, self._meeting = [], contextlib.ExitStack()

    def run(self, size, function, *arguments):
        try:
            if not self._processes:
                self._start()
            for process in self._processes[:size]:
                process.start(function, *arguments)
            return results(self._processes[:size])
        except BaseException:
            self.close()
            raise

    def close(self):
        while self._processes:
            self._processes.pop().kill()
        self._meeting.close()

    def _start(self):
        self._processes = [Process() for _ in range(self.SIZE)]
        folder = self._meeting.enter_context(tempfile.TemporaryDirectory())
        for rank, process in enumerate(self._processes):
            process.start(_join_pool, f"{folder}/meeting", rank)
        results(self._processes)


def on_ranks(*sizes):
    """Make a test of `body(group, folder)`, which runs on each rank of a group of each size."""

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        def test(pool, tmp_path, size):
            pool.run(size, _run_body, body.__module__, body.__name__, size, tmp_path)

        test.body, test.__doc__ = body, body.__doc__
        return test

    return decorate


def _run_body(module, name, size, folder):
    getattr(importlib.import_module(module), name).body(group_of(size), folder)


def _join_pool(meeting, rank):
    join(meeting, rank, Pool.SIZE)
    for size in range(1, Pool.SIZE):
        _GROUPS[size] = dist.new_group(range(size), datetime.timedelta(seconds=PATIENCE_SECS))
    _GROUPS[Pool.SIZE] = dist.group.WORLD
    dist.barrier()


def _serve(pipe):
    warnings.simplefilter("error")
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            outcome = None, function(*arguments)
        except BaseException:
            outcome = traceback.format_exc(), None
        pipe.send(outcome)
