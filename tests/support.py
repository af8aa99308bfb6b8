import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from emberstore.store.tasks import Task

ROOT = Path(__file__).parent.parent
# For two ranks on this host. The launcher binds its own port, so no other test can take it first.
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
]
EDGE_IDS = [0, -1, -2, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]
ID_POOLS = {
    "random": lambda rng, n: np.append(rng.integers(-(2**63), 2**63, n), EDGE_IDS),
    "dense": lambda rng, n: np.arange(n) - n // 2,
    "round": lambda rng, n: (np.arange(n) - n // 2) << 40,  # shortened index keys fall on ids
    "clustered": lambda rng, n: rng.integers(-4, 4, n) << 60 | rng.integers(0, 4 * n, n),
}


class Clock:
    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now


def contents(table):
    """Every column of every row, by id. Floats compare exactly."""
    rows = table.scan().read_all().to_pylist()
    by_id = {row.pop("id"): row for row in rows}
    assert len(by_id) == len(rows) == len(table)
    return by_id


def colliding_salt(word, other):
    """The salt that gives a word of under 4 bytes the id that another has without one.

    Up to its last mixing, XXH64 takes such a word in steps that can each be undone.
    """
    p1, p5, mask = 0x9E3779B185EBCA87, 0x27D4EB2F165667C5, 2**64 - 1
    state = p5 + len(other)
    for byte in other.encode():
        state ^= byte * p5 & mask
        state = (state << 11 | state >> 53) * p1 & mask
    for byte in reversed(word.encode()):
        state = state * pow(p1, -1, 2**64) & mask
        state = (state >> 11 | state << 53) & mask ^ byte * p5 & mask
    return state - p5 - len(word) & mask


def column(table, name, ids):
    return table.rows(ids)[name].to_pylist()


def vectors_for(ids, dim, dtype=np.float32):
    """A different vector for each id."""
    return (np.asarray(ids)[:, None] % 9973 + np.arange(dim) / 8).astype(dtype)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def flip_bit(path, offset=None):
    """Damage a copy and put it in place, so that other links to the file stay whole."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 4
    path.unlink()
    path.write_bytes(data)


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@contextlib.contextmanager
def handling(number, handler):
    """Give a signal a handler for the block, which must leave that one in place."""
    former = signal.signal(number, handler)
    try:
        yield
    finally:
        left = signal.signal(number, former)
    assert left == handler


def signal_before(monkeypatch, owner, name, *numbers):
    """Raise signals just before the next call of a function."""
    function = getattr(owner, name)

    def signalled(*arguments):
        monkeypatch.setattr(owner, name, function)
        for number in numbers:
            signal.raise_signal(number)
        return function(*arguments)

    monkeypatch.setattr(owner, name, signalled)


def python(code, *arguments, **options):
    """Start another Python process in the project's folder."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, **options):
    with python(code, *arguments, **options) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


def public_data(name):
    folder = Path(os.environ.get("EMBERSTORE_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / name).exists():
        pytest.skip(f"{name} is not here; set EMBERSTORE_TEST_DATA to a folder that has it")
    return folder / name


class Background:
    """Takes the place of the prefetching threads, so that a test says what runs when."""

    def __init__(self, monkeypatch):
        self.reads, self.turns = [], []

        def hold(workers, job):
            (self.turns if workers._name == "emberstore-planner" else self.reads).append(job)

        monkeypatch.setattr("emberstore._base.threads.Workers.start", hold)

    def read(self, count=None):
        """Let some of the reads that were started finish, or all."""
        for _ in self.reads[:count]:
            self.reads.pop(0).help()

    def turn(self):
        """Let idle tables plan and land what they can."""
        while self.turns:
            self.turns.pop(0).help()

    def settle(self):
        while self.reads or self.turns:
            self.turn()
            self.read()


class Gates:
    """Stops each background task at its start and after each slice, until a test lets it go on.

    A task that the store waits for, or cancels, runs freely from then on.
    """

    def __init__(self, monkeypatch):
        self._gates = {}  # by future
        start, wait = Task.start, Task.wait

        def stop(task, _=0):
            if (gate := self._gates.get(task.future)) and not gate.free:
                gate.stopped.release()
                gate.go.acquire()
            task.check()

        def start_stopped(task, work):
            gate = self._gates[task.future] = SimpleNamespace(
                go=threading.Semaphore(0), stopped=threading.Semaphore(0), free=False
            )

            def stopped_work():
                with contextlib.suppress(CancelledError):  # the work has to tell the other ranks
                    stop(task)
                return work()

            start(task, stopped_work)
            task.future.add_done_callback(lambda _: gate.stopped.release())
            assert gate.stopped.acquire(timeout=300)

        monkeypatch.setattr(Task, "start", start_stopped)
        monkeypatch.setattr(Task, "rest", stop)
        monkeypatch.setattr(Task, "wait", lambda t, *secs: (self.free(t.future), wait(t, *secs)))

    def advance(self, future, slices=1):
        gate = self._gates[future]
        for _ in range(slices):
            if not (future.done() or gate.free):
                gate.go.release()
                assert gate.stopped.acquire(timeout=300)

    def free(self, future):
        if gate := self._gates.get(future):
            gate.free = True
            gate.go.release()
        return future

    def finish(self, future):
        """Let it run to its end, without collecting its outcome."""
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())  # the store's own callback comes before
        self.free(future)
        assert ended.wait(300)
        return future


def arrow_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.arrow")}


def in_small_slices(monkeypatch):
    """So that twenty ids span several sweeps, slices, chunks and files."""
    monkeypatch.setattr("emberstore.cache.arena._SWEEP_SLOTS", 4)
    monkeypatch.setattr("emberstore.tiers.expiry._SLOTS_PER_HOLD", 4)
    monkeypatch.setattr("emberstore.tiers.frozen._SLOTS_PER_HOLD", 4)
    monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", 3)
    for name in ("_BATCH_BYTES", "FILE_BYTES", "DELTA_FILE_BYTES"):
        monkeypatch.setattr(f"emberstore.format.snapshot.writer.{name}", 200)
