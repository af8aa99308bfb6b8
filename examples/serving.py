"""The whole way: train, publish int8 deltas, follow them, serve, and query with Triton's client.

It needs the extra `serve` and `tritonclient[http]`. The feed is a folder here; a URL such as
s3://bucket/feed works alike, with the trainer and the server on different machines.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import flags
import numpy as np
import tritonclient.http as triton
from reporting import rmse, show

import emberstore as es

DIM, BATCH_SIZE, STEPS_PER_ROUND = 16, 512, 10
PATIENCE_SECS = 300  # a first run compiles


class Trainer:
    """It fits each item's vector to a hidden one, on traffic in which a few items are popular."""

    def __init__(self, store: es.Store, items: int) -> None:
        self.rng = np.random.default_rng(0)
        self.ids = es.hash_ids([f"item {number}" for number in range(items)])
        self.hidden = self.rng.standard_normal((items, DIM), np.float32)
        self.table = store.table("items", DIM, optimizer=es.optim.Adagrad(lr=0.3))
        self.table.lookup(self.ids)

    def train(self) -> None:
        for _ in range(STEPS_PER_ROUND):
            batch = (self.rng.zipf(1.3, BATCH_SIZE) - 1) % len(self.ids)
            errors = self.table.lookup(self.ids[batch]) - self.hidden[batch]
            self.table.update(self.ids[batch], errors)
        self.table.store.commit(step=self.table.updates)


@contextlib.contextmanager
def server_of(feed: Path, replica: Path) -> Iterator[triton.InferenceServerClient]:
    """Run `emberstore serve REPLICA --follow FEED`, and give a client of it."""
    command = [sys.executable, "-m", "emberstore", "serve", replica, "--follow", feed]
    command += ["--port", "0", "--every", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (address := server.stdout.readline().rpartition("http://")[2].strip()):
                raise SystemExit("the server did not start")
            with triton.InferenceServerClient(address, network_timeout=PATIENCE_SECS) as client:
                yield client
        finally:
            server.terminate()


def query(client: triton.InferenceServerClient, ids: np.ndarray, step: int) -> triton.InferResult:
    """Ask until the answer is of this step, which takes a pull and a refresh."""
    tensor = triton.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)
    deadline = time.monotonic() + PATIENCE_SECS
    while time.monotonic() < deadline:
        if client.is_server_ready():
            result = client.infer("items", [tensor])
            if result.get_response()["parameters"]["step"] == step:
                return result
        time.sleep(0.05)
    raise SystemExit(f"the server never came to step {step}")


def size_of(feed: Path) -> int:
    return sum(file.stat().st_size for file in feed.rglob("*.arrow"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=flags.positive_integer, default=100_000)
    parser.add_argument("--rounds", type=flags.positive_integer, default=4)
    args = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store, feed = stack.enter_context(es.Store(folder / "trainer")), folder / "feed"
        client = stack.enter_context(server_of(feed, folder / "replica"))
        trainer = Trainer(store, args.items)
        ids, hidden = trainer.ids[:100], trainer.hidden[:100]
        for _ in range(args.rounds):
            trainer.train()
            before = size_of(feed)
            store.publish(feed, with_state=False, dtype="int8")
            served = query(client, ids, store.step).as_numpy("vectors")
            rounding = np.abs(served - trainer.table.lookup(ids, train=False)).max()
            show(
                f"Step {store.step}",
                f"the feed grew by {size_of(feed) - before:,} bytes; served with an error of "
                f"{rmse(hidden, served):.3f}, within {rounding:.4f} of the trainer's vectors",
            )
        found = query(client, es.hash_ids(["item 0", "no such item"]), store.step).as_numpy("found")
        show("Found", f"'item 0': {found[0]}, 'no such item': {found[1]}")


if __name__ == "__main__":
    main()
