"""A server under load, while it follows a feed on a mock of S3 to which a trainer publishes.

What each id holds at each step is a formula, so every answer can be held against its own step.
"""

import contextlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import tritonclient.http as triton

import emberstore as es
from tests.serve.support import Server, serving, tensor, until
from torture.trials import main, require

ROWS, GROUPS, CLIENTS = 20_000, 25, 3
CAPACITIES = {"cached": ROWS, "spilled": ROWS // 10}
FEED = "s3://torture/feed"


def rows_at(step: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step rewrites one group of ids, and deletes a seventh of it until its next turn.

    The vectors hold 0 and 255, so int8 keeps their whole numbers exact.
    """
    written = np.maximum(step - (step - ids) % GROUPS, 0)
    found = (ids < ROWS) & ((ids // GROUPS + written // GROUPS) % 7 != 0)
    digits = [number >> shift & 255 for number in (written, ids) for shift in (0, 8, 16)]
    vectors = np.stack([0 * ids, 0 * ids + 255, *digits], axis=1).astype(np.float32)
    return vectors * found[:, None], found


def publish(trainer: es.Store, step: int) -> None:
    ids = np.arange(step % GROUPS, ROWS, GROUPS) if step else np.arange(ROWS)
    vectors, found = rows_at(step, ids)
    for name, capacity in CAPACITIES.items():
        table = trainer.table(name, vectors.shape[1], capacity=capacity)
        table.assign(ids[found], vectors[found])
        table.delete(ids[~found])
    trainer.commit(step)
    trainer.publish(FEED, with_state=False, dtype="int8")


def check(result: triton.InferResult, ids: np.ndarray, bag: int) -> int:
    step = result.get_response()["parameters"]["step"]
    vectors, found = rows_at(step, ids)
    pooled = vectors.reshape(len(ids) // bag, bag, -1).sum(axis=1)
    require(np.array_equal(result.as_numpy("found"), found), f"other rows than step {step} has")
    require(np.array_equal(result.as_numpy("vectors"), pooled), f"vectors not all of step {step}")
    return step


def load(server: Server, seed: int, done: threading.Event) -> tuple[Counter[str], set[int]]:
    """Any error, of the server or of the connection, ends the run."""
    rng, outcomes, steps = np.random.default_rng(seed), Counter[str](), set()
    while not done.is_set():
        with server.client() as client:  # each connection may go to another worker
            last = 0
            for _ in range(50):
                size, bag = rng.choice([32, 256, 1024]), rng.choice([1, 1, 4])
                ids = (1.05 * ROWS * rng.random(size) ** 4).astype(np.int64)
                name, binary = str(rng.choice([*CAPACITIES])), bool(rng.random() < 0.8)
                inputs = [tensor("ids", ids, binary=binary)]
                if bag > 1:
                    inputs.append(tensor("offsets", range(0, size + 1, bag)))
                outputs = [triton.InferRequestedOutput(n, binary) for n in ("vectors", "found")]
                step = check(client.infer(name, inputs, outputs=outputs), ids, bag)
                require(step >= last, f"a worker went back from step {last} to {step}")
                steps.add(last := step)
                outcomes.update({"answers checked": 1, "ids checked": len(ids)})
    return outcomes, steps


@contextlib.contextmanager
def bucket() -> Iterator[None]:
    """A mock of S3 on loopback. The environment leads every client to it, and nowhere else."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
    environment |= {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, environment, clear=True):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        files = fsspec.get_filesystem_class("s3")
        files.clear_instance_cache()  # one that was made earlier has another endpoint
        try:
            files().mkdir(FEED.split("/")[2])
            yield
        finally:
            files.clear_instance_cache()
            server.stop()
            server._server.server_close()


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Check every answer of a server with two workers, while int8 deltas reach it through S3."""
    step, done = 0, threading.Event()
    with contextlib.ExitStack() as stack:
        stack.enter_context(bucket())
        publish(trainer := stack.enter_context(es.Store(folder / "trainer")), step)
        flags = "--follow", FEED, "--workers", 2, "--every", 0.1
        server = stack.enter_context(serving(folder / "replica", *flags))
        until(lambda: server.metrics().get("cached_rows cached") == 2 * len(trainer["cached"]))
        workers, pool = server.workers(), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(done.set)
        jobs = [pool.submit(load, server, CLIENTS * seed + n, done) for n in range(CLIENTS)]
        end = time.monotonic() + count
        while time.monotonic() < end and not any(job.done() for job in jobs):
            publish(trainer, step := step + 1)
        until(lambda: server.metrics()["step"] == step or any(job.done() for job in jobs))
        done.set()
        tallies, steps = zip(*(job.result() for job in jobs), strict=True)
        figures = server.metrics()
        require(server.workers() == workers, "a worker was replaced")
        for name in ("failed_refreshes_total", "failed_pulls_total"):
            require(not figures[name], f"{name} is {figures[name]}")
    require(server.process.returncode == 0, "the server did not end well on SIGTERM")
    seen = {"links published": step + 1, "steps seen in answers": len(set().union(*steps))}
    return sum(tallies, Counter(seen))


if __name__ == "__main__":
    main(run, count=600, unit="seconds")
