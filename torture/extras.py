"""The main job of each extra, where only the package and that extra are installed.

    python extras.py CLONE EXTRA

Where the manual has a program for an extra, that program is the job.
"""

import json
import re
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import emberstore as es

# A page, and the sections of it whose Python blocks make one program. None is its beginning.
MANUAL = {
    "torch": ("README.md", [None]),
    "lightning": ("docs/trainers.md", [None, "Lightning"]),
    "tensorflow": ("docs/frameworks.md", ["Keras and TensorFlow"]),
    "paddle": ("docs/frameworks.md", ["Paddle"]),
    "mindspore": ("docs/frameworks.md", ["MindSpore"]),
}
_PATIENCE_SECS = 240


def run_the_manual(page: Path, headings: list[str | None]) -> None:
    beginning, *rest = page.read_text("utf-8").split("\n## ")
    sections = {None: beginning} | {part.partition("\n")[0]: part for part in rest}
    text = "".join(sections[heading] for heading in headings)
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    # From a file, since TensorFlow and MindSpore read the source of the functions that they trace.
    Path("manual.py").write_text("\n".join(blocks), "utf-8")
    runpy.run_path("manual.py")


def publish(feed: str) -> None:
    with es.Store("trainer") as store:
        store.table("t", 2).assign([7], [[1, 2]])
        store.commit(step=1)
        store.publish(feed, with_state=False, dtype="float16")


def remote() -> None:
    import fsspec

    assert fsspec.get_filesystem_class("s3")
    publish("memory://feed")
    with es.Store("replica") as store:
        assert store.pull("memory://feed")
        assert store["t"].lookup([7], train=False).tolist() == [[1, 2]]


def serve() -> None:
    publish("feed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("emberstore")
    ids = {"name": "ids", "datatype": "INT64", "shape": [1], "data": [7]}
    url, body = f"http://127.0.0.1:{port}/v2/models/t/infer", json.dumps({"inputs": [ids]}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    server = subprocess.Popen(
        [program, "serve", "replica", "--follow", "feed", "--port", str(port)]
    )
    try:
        deadline = time.monotonic() + _PATIENCE_SECS
        while True:
            try:
                with direct.open(url, body, _PATIENCE_SECS) as answer:
                    assert json.load(answer)["outputs"][0]["data"] == [1, 2]
                    break
            except OSError:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
    finally:
        server.terminate()
        server.wait()


JOBS = {"remote": remote, "serve": serve}


def main(clone: str, extra: str) -> None:
    if extra in JOBS:
        JOBS[extra]()
    else:
        page, headings = MANUAL[extra]
        run_the_manual(Path(clone, page), headings)


if __name__ == "__main__":
    main(*sys.argv[1:])
