import fsspec
import msgpack
import numpy as np
import pyarrow as pa

from emberstore.format import envelope


class Feed:
    """A feed as another program sees it: through fsspec, msgpack and Arrow alone."""

    def __init__(self, uri, options=None):
        self.uri, self.options = uri, options
        self.files, self.root = fsspec.core.url_to_fs(
            uri, use_listings_cache=False, **options or {}
        )

    def publish(self, store, **how):
        return store.publish(self.uri, storage_options=self.options, **how)

    def pull(self, store):
        return store.pull(self.uri, storage_options=self.options)

    def read(self, name):
        return self.files.cat_file(f"{self.root}/{name}")

    def write(self, name, data):
        self.files.pipe_file(f"{self.root}/{name}", data)

    def remove(self, name):
        self.files.rm(f"{self.root}/{name}", recursive=True)

    def names(self):
        return [path.removeprefix(f"{self.root}/") for path in self.files.find(self.root)]

    def links(self):
        return sorted({int(name[5:17]) for name in self.names() if name.startswith("link-")})

    @property
    def head(self):
        return msgpack.unpackb(self.read("emberstore.feed"))

    def manifest(self, number=None):
        return msgpack.unpackb(self.read(f"{link(number or self.head['number'])}/manifest.msgpack"))

    @property
    def is_delta(self):
        return self.manifest()["base"] is not None

    def ids(self, kind="rows"):
        """Those in the newest link's files."""
        folder, files = link(self.head["number"]), self.manifest()["tables"][0]["files"]
        parts = (self.read(f"{folder}/{file['name']}") for file in files if file["kind"] == kind)
        return [i for part in parts for i in pa.ipc.open_file(part).read_all()["id"].to_pylist()]

    def forge(self, name, edit):
        """Edit a head or a manifest, and give it the right checksum."""
        content = msgpack.unpackb(self.read(name))
        del content["crc32"]
        edit(content)
        self.write(name, envelope.seal(content.pop("format"), content))


def link(number):
    return f"link-{number:012}"


def train(table, ids):
    table.update(ids, np.ones((len(ids), table.dim), np.float32))


def state_of(store):
    """All that a feed with state carries."""
    tables = {
        name: (table.scan().read_all().sort_by("id"), len(table), table.updates, table.state_token)
        for name, table in store.tables.items()
    }
    return tables, store.step, store.extra


def check(store):
    with store._session.whole() as engine:
        engine.check()
