"""A real server in processes of its own, on loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import triton_to_np_dtype

ROOT = Path(__file__).parent.parent.parent
PATIENCE_SECS = 300  # a worker may have to compile


class Server:
    def __init__(self, process, token):
        self.process = process
        self.address = process.stdout.readline().rpartition("http://")[2].strip()
        assert self.address.startswith("127.0.0.1:")
        self._token = token

    @property
    def headers(self):
        """A new dict each time, since Triton's client adds to it."""
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def client(self):
        return triton.InferenceServerClient(self.address, network_timeout=PATIENCE_SECS)

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=PATIENCE_SECS))

    def request(self, path, body=None, headers=None):
        """The status and the text of the answer."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connection() as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        """By name without the prefix, followed by the labels' values."""
        families = text_string_to_metric_families(self.request("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        assert all(sample.name.startswith("emberstore_") for sample in samples)
        return {
            " ".join([name[11:], *(labels[key] for key in sorted(labels))]): value
            for name, labels, value, *_ in samples
        }

    def workers(self):
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [
            int(n) for n in children if b"spawn_main" in Path(f"/proc/{n}/cmdline").read_bytes()
        ]


@contextlib.contextmanager
def serving(store, *flags, token=None, **options):
    command = [sys.executable, "-m", "emberstore", "serve", *map(str, [store, "--port", 0, *flags])]
    environment = {name: value for name, value in os.environ.items() if name != "EMBERSTORE_TOKEN"}
    environment |= {"EMBERSTORE_TOKEN": token} if token else {}
    options |= {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield Server(process, token)
        finally:
            process.terminate()


def tensor(name, values, datatype="INT64", *, binary=True):
    array = np.asarray(values, triton_to_np_dtype(datatype))
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary)


def until(condition):
    """Other processes keep their own time, so there is no clock to inject."""
    deadline = time.monotonic() + PATIENCE_SECS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
