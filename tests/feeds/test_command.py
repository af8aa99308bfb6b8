"""`emberstore follow`, and what every other command and call makes of a URL."""

import json
import signal
from pathlib import Path

import pytest

import emberstore as es
from emberstore.tools.cli import main
from tests.feeds.support import state_of, train
from tests.support import python

URL = "memory://me:secret@bucket/x.csv"


def test_once_pulls_or_fails(store, table, folder_feed, tmp_path, capsys):
    command = ["follow", folder_feed.uri, str(tmp_path / "served"), "--once"]
    assert main(command) == 1
    assert "there is no feed at" in capsys.readouterr().err
    store.commit(step=7)
    folder_feed.publish(store)
    assert [main(command), main(command)] == [0, 0]
    assert capsys.readouterr().out == "pulled link 1 at step 7\n"
    assert main(["follow", "unheard-of://x", str(tmp_path / "other")]) == 1
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_it_follows_a_bucket_until_sigterm(store, table, bucket_feed, tmp_path):
    code = "import sys; from emberstore.tools.cli import main; sys.exit(main())"
    arguments = "follow", bucket_feed.uri, tmp_path / "served", "--every", 0.05, "--json"
    with python(code, *arguments) as process:
        try:
            lines = map(json.loads, process.stdout)
            assert "no feed" in next(lines)["error"]
            for step in (1, 2):
                train(table, [step])
                store.commit(step, {"step": step})
                bucket_feed.publish(store)
                line = next(line for line in lines if line["changed"])
                assert (line["link"], line["step"], line["lag_links"]) == (step, step, 0)
                with es.Store(tmp_path / "served", read_only=True) as reader:
                    assert state_of(reader) == state_of(store)
            process.send_signal(signal.SIGTERM)
            assert process.wait(100) == 0
        finally:
            process.kill()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a store, a snapshot and a file, which must gain nothing."""
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    with es.Store("store") as store:
        store.table("t", 2).lookup([1])
        store.snapshot("snapshot")
    Path("rows.csv").write_text("1,0.5,0.5\n")
    before = set(folder.iterdir())
    yield
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    "line",
    [
        *("inspect URL", "verify URL", "compact URL", "nearest URL 1", "follow feed URL"),
        *("export URL out.csv", "export store URL", "merge URL out", "merge snapshot URL"),
        *("import URL new --table t", "import rows.csv URL --table t", "plan URL"),
        *("plan rows.csv --plot URL", "stress --rows 10 --path URL", "stress --rows 10 --plot URL"),
    ],
)
def test_no_command_takes_a_url_for_a_folder(here, capsys, line):
    assert main(line.replace("URL", URL).split()) == 1
    message = capsys.readouterr().err
    assert "is a URL" in message
    assert "publish" in message
    assert "secret" not in message


@pytest.mark.parametrize("url", [URL, Path(URL), f"simplecache::{URL}"], ids=repr)
def test_nor_does_any_call(here, store, tmp_path, url):
    (config := tmp_path / "store.toml").write_text(f'[store]\npath = "{url}"')
    for call in (
        lambda: es.Store(url),
        lambda: es.Store.from_config(url),
        lambda: es.Store.from_config(config),
        lambda: store.snapshot(url),
        lambda: store.snapshot("delta", base=url),
        lambda: store.restore(url),
    ):
        with pytest.raises(ValueError, match=r"is a URL.*publish"):
            call()


def test_a_folder_may_still_have_a_colon(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run:1/a", "runs/memory:/b", "./memory:/c", "12:30/d"):
        store.snapshot(name)
        assert (tmp_path / name / "manifest.msgpack").exists()
