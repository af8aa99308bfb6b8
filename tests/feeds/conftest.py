import logging
import os
import uuid

import pytest

import emberstore as es
from tests.feeds.support import Feed


@pytest.fixture(scope="package")
def s3():
    """A mock of S3 on loopback. The environment leads every client to it, and nowhere else."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [n for n in os.environ if n.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        try:
            yield {"endpoint_url": endpoint}
        finally:
            server.stop()
            server._server.server_close()


@pytest.fixture
def bucket_feed(s3):
    feed = Feed(f"s3://{uuid.uuid4().hex}/runs/feed", s3)
    feed.files.mkdir(feed.root.split("/")[0])
    return feed


@pytest.fixture
def folder_feed(tmp_path):
    return Feed(str(tmp_path / "feed"))


@pytest.fixture(params=["folder_feed", pytest.param("bucket_feed", marks=pytest.mark.slow)])
def feed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def follower(tmp_path, clock):
    store = es.Store(tmp_path / "follower", clock=clock)
    yield store
    store.close(commit=False)


@pytest.fixture
def table(store):
    """Large enough that a few dozen small deltas do not outweigh it."""
    table = store.table("t", 16, capacity=100, optimizer=es.optim.Adagrad())
    table.lookup(range(2000))
    return table
