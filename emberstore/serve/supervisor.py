"""A server's first process: it listens, keeps the workers running, and pulls the feed if any."""

import contextlib
import functools
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from emberstore._base.files import remove_tree
from emberstore._base.folders import private_folder
from emberstore.errors import EmberstoreError
from emberstore.serve.options import Options, require_protection
from emberstore.store.following import follow
from emberstore.store.store import Store

_PACKAGES = ("httptools", "orjson", "prometheus_client", "starlette", "uvicorn", "uvloop")
_DRAIN_SECS = 25  # Kubernetes kills a process 30 seconds after SIGTERM
_KEEP_ALIVE_SECS = 75  # longer than that of most proxies, so that they are the ones to close
_HUNG_SECS = 60  # a worker that compiles on a busy machine can be silent for some seconds


def serve(options: Options, announce: Callable[[str], None]) -> None:
    """Run until SIGTERM or Ctrl-C. `announce` is given the URL once connections are accepted.

    It takes over the signal handlers, and so needs a process of its own.
    """
    family, address = _resolve(options.host, options.port)
    has_token = options.token is not None
    require_protection(address[0], has_token=has_token, allow_anyone=options.allow_anyone)
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise ImportError(
            f'serving needs {missing[0]}. In a clone of emberstore, run: pip install ".[serve]"'
        )
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(address, family=family, backlog=2048))
        # Without a feed this only finds what is wrong before a worker does, with a traceback.
        store = Store(options.store, read_only=options.follow is None, memory=options.memory)
        stack.callback(store.close, commit=False)
        if options.follow is None:
            store.close()
        stack.enter_context(_folder_for_gauges())
        supervisor = _supervisor(options, listener)
        if options.follow is not None:
            stack.enter_context(_following(store, options, supervisor.should_exit))
        host, port = listener.getsockname()[:2]
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        supervisor.run()
    if supervisor.failed:
        raise EmberstoreError("a worker could not start; its message is above")


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """The address that is checked is the one that is bound, whatever a name resolves to later."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {host!r} has no address: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


@contextlib.contextmanager
def _folder_for_gauges() -> Iterator[None]:
    folder, lock = private_folder(Path(tempfile.gettempdir()), "emberstore-metrics-")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    try:
        yield
    finally:
        remove_tree(folder, ignore_errors=True)
        lock.release()


def _supervisor(options: Options, listener: socket.socket) -> Any:
    """Uvicorn's, which replaces a worker that dies. These imports wait for the gauges' folder."""
    from uvicorn.config import STARTUP_FAILURE, Config
    from uvicorn.supervisors import Multiprocess

    from emberstore.serve.app import make_app

    class Supervisor(Multiprocess):
        def terminate_all(self) -> None:
            listener.close()  # or a new client would wait in vain while the workers drain
            super().terminate_all()

        @property
        def failed(self) -> bool:
            return any(process.exitcode == STARTUP_FAILURE for process in self.processes)

    config = Config(
        functools.partial(make_app, options),
        factory=True,
        workers=options.workers,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECS,
        timeout_graceful_shutdown=_DRAIN_SECS,
        timeout_worker_healthcheck=_HUNG_SECS,
    )
    return Supervisor(config, [listener])


@contextlib.contextmanager
def _following(store: Store, options: Options, stop: threading.Event) -> Iterator[None]:
    """A follower that gives up, as it does for a wrong URL, ends the server with its error."""
    from emberstore.serve.gauges import FollowerGauges

    assert options.follow is not None
    with ThreadPoolExecutor(1, "following") as pool:
        report = FollowerGauges().follow
        pulling = pool.submit(
            follow, store, options.follow, every=options.every, stop=stop, report=report
        )
        pulling.add_done_callback(lambda _: stop.set())
        try:
            yield
        finally:
            stop.set()
        pulling.result()
