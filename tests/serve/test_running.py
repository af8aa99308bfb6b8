"""Starting, following, losing a worker, and stopping."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from emberstore.serve.options import read_token, require_protection
from emberstore.tools.cli import main
from tests.serve.support import serving, tensor, until
from tests.support import ROOT, flip_bit
from tests.test_docs import blocks_of, commands_of, run_python_of

IDS = np.arange(2000)
BODY = json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1], "data": [5]}]})


def advance(store, step):
    store["t"].assign(IDS[:10], np.full((10, 4), step))
    store.commit(step)


@pytest.fixture
def trainer(store):
    store.table("t", 4).assign(IDS, np.zeros((len(IDS), 4)))
    advance(store, 1)
    return store


def served_step(server):
    """On a new connection, which any worker may take."""
    with server.client() as client:
        result = client.infer("t", [tensor("ids", IDS[:10])])
    step = result.get_response()["parameters"]["step"]
    assert (result.as_numpy("vectors") == step).all()
    return step


def refuses_connections(server):
    host, port = server.address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) != 0


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1", "2001:db8::1"])
def test_beyond_loopback_needs_a_token_or_the_flag(address):
    with pytest.raises(ValueError, match=r"EMBERSTORE_TOKEN.*--token-file.*--allow-anyone"):
        require_protection(address, has_token=False, allow_anyone=False)
    require_protection(address, has_token=True, allow_anyone=False)
    require_protection(address, has_token=False, allow_anyone=True)
    for loopback in ("127.0.0.1", "127.8.0.1", "::1"):
        require_protection(loopback, has_token=False, allow_anyone=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a bearer token"),
        (["--host", "0"], "can reach 0.0.0.0"),
        (["--port", "70000"], "--port must be"),
        (["--workers", "0"], "--workers must be"),
        (["--every", "0"], "--every must be"),
        (["--max-body", "lots"], "--max-body"),
        (["--token-file", os.devnull], "must be 1 to 4,096"),
    ],
)
def test_wrong_flags_are_refused_before_it_listens(path, monkeypatch, capsys, flags, cause):
    monkeypatch.delenv("EMBERSTORE_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    assert main(["serve", str(path), *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_store_or_a_port_that_cannot_be_had_is_named(trainer, path, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([path, "--port", taken.getsockname()[1]], "already in use"),
            ([tmp_path / "none", "--port", 0], "there is no store"),
            ([path, "--port", 0, "--memory", "lots"], "memory must be"),
            ([path, "--port", 0, "--follow", tmp_path / "feed"], "open"),
        ):
            assert main(["serve", *map(str, arguments)]) == 1
            assert cause in capsys.readouterr().err


def test_the_token_comes_from_a_file_or_else_the_environment(tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("from-file\n")
    monkeypatch.delenv("EMBERSTORE_TOKEN", raising=False)
    assert read_token(None) is None
    monkeypatch.setenv("EMBERSTORE_TOKEN", "from-variable")
    assert (read_token(file), read_token(None)) == (b"from-file", b"from-variable")
    monkeypatch.setenv("EMBERSTORE_TOKEN", "")
    with pytest.raises(ValueError, match="EMBERSTORE_TOKEN must be"):
        read_token(None)


@pytest.mark.slow
def test_it_follows_commits_past_a_damaged_one_and_drains_on_sigterm(trainer, path):
    with serving(path, "--every", 0.02, stderr=subprocess.PIPE) as server:
        assert served_step(server) == 1
        advance(trainer, 2)
        until(lambda: served_step(server) == 2)
        (worker,) = server.workers()
        os.kill(worker, signal.SIGSTOP)  # so that it never sees this commit whole
        try:
            advance(trainer, 3)
            flip_bit(path / f"commits/{3:012}/manifest.msgpack")
        finally:
            os.kill(worker, signal.SIGCONT)
        until(lambda: server.metrics()["failed_refreshes_total"] > 1)
        assert served_step(server) == 2
        advance(trainer, 4)
        until(lambda: served_step(server) == 4)
        with server.connection() as connection:
            connection.putrequest("POST", "/v2/models/t/infer")
            connection.putheader("Content-Length", len(BODY))
            connection.endheaders(BODY[:9].encode())
            served_step(server)  # by now it has read those bytes
            server.process.terminate()
            until(lambda: refuses_connections(server))
            connection.send(BODY[9:].encode())
            assert json.load(connection.getresponse())["outputs"][0]["data"] == [4] * 4
        (line,) = server.process.communicate(timeout=60)[1].splitlines()
        assert (server.process.returncode, "a refresh failed" in line) == (0, True)


@pytest.mark.slow
def test_workers_follow_a_feed_are_replaced_and_end_with_their_parent(trainer, tmp_path):
    feed, flags = tmp_path / "feed", ("--every", 0.05, "--workers", 2, "--memory", "64MiB")
    with serving(tmp_path / "replica", "--follow", feed, *flags) as server:
        assert server.request("/v2/health/live")[0] == 200
        assert server.request("/v2/health/ready")[0] == 503
        trainer.publish(feed)
        until(lambda: server.metrics().get("cached_rows t") == 2 * len(IDS))
        until(lambda: server.request("/v2/health/ready")[0] == 200)
        assert served_step(server) == 1

        os.kill(server.workers()[0], signal.SIGKILL)
        server.process.send_signal(signal.SIGSTOP)  # so that it never sees this link whole
        try:
            advance(trainer, 2)
            before = set(feed.rglob("*.arrow"))
            trainer.publish(feed)
            file = min(set(feed.rglob("*.arrow")) - before)
            file.rename(tmp_path / "away")
        finally:
            server.process.send_signal(signal.SIGCONT)
        until(lambda: server.metrics()["feed_lag_links"] == 1)
        assert (served_step(server), server.metrics()["failed_pulls_total"] > 0) == (1, True)
        (tmp_path / "away").rename(file)
        wanted = {"step": 2, "feed_lag_links": 0, "cached_rows t": 2 * len(IDS)}
        until(lambda: wanted.items() <= server.metrics().items())
        assert served_step(server) == 2

        workers = server.workers()
        server.process.kill()
        until(lambda: refuses_connections(server))
        until(lambda: not any(map(is_running, workers)))


@pytest.mark.slow
def test_the_page_s_command_and_clients_work_on_what_its_trainer_published(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_of(page := ROOT / "docs/serving.md")
    ((_, *arguments),) = commands_of(page, "emberstore")
    ((url, _, body),) = commands_of(page, "curl")
    with serving(*(tmp_path / word if "/" in word else word for word in arguments)) as server:
        until(lambda: server.metrics().get("cached_rows items") == 2 * 2)
        (client,) = blocks_of(page, "py")
        exec(client.replace("127.0.0.1:8000", server.address), {})
        status, text = server.request(url.removeprefix("127.0.0.1:8000"), body)
        assert (status, json.loads(text)["outputs"][1]["data"]) == (200, [True, False])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_a_feed_that_can_never_be_pulled_ends_it(path):
    with serving(path, "--follow", "nonsense://feed", stderr=subprocess.PIPE) as server:
        errors = server.process.communicate(timeout=120)[1]
    assert (server.process.returncode, "nonsense" in errors) == (1, True)
