"""A large `extra` is plain msgpack, though msgpack never gets its large values."""

import contextlib
import sys
from collections import OrderedDict

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberstore._base.files import FileEntry
from emberstore.format import extra

BLOBS = st.sampled_from([0, 255, 256, 65_535, 65_536]).map(np.random.default_rng(0).bytes)
KEYS = st.text(max_size=40) | st.integers(-(2**63), 2**64 - 1) | BLOBS
OTHERS = st.sampled_from([None, True, 0.5, msgpack.ExtType(0, b"x" * 24), msgpack.Timestamp(5)])
VALUES = st.recursive(
    KEYS | OTHERS | BLOBS.map(bytearray),
    lambda inner: (
        st.lists(inner, max_size=20)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(OrderedDict)
    ),
)


@given(VALUES, st.sampled_from([0, 3, 1000]))
def test_the_bytes_and_the_value_are_msgpacks_own(value, items):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extra, "_PIECE_BYTES", 100)
        patch.setattr(extra, "_MAX_ITEMS", items)
        data = extra.pack(value)
        assert data == msgpack.packb(value)
        assert repr(extra.unpack(data)) == repr(msgpack.unpackb(data, strict_map_key=False))
        assert extra.is_valid(data)
        for damaged in (data[:-1], data[: len(data) // 2], data + b"\0", b"\x92\xc1" + data):
            assert not extra.is_valid(damaged)


def test_what_could_not_be_read_back_is_refused():
    circle, deep = [], []
    circle.append(circle)
    for _ in range(1025):
        deep = [deep]
    for value in (circle, deep, {(1, 2): bytes(999)}, [bytes(999), object()]):
        with pytest.raises(TypeError, match="extra must be made of"):
            extra.pack(value)


@contextlib.contextmanager
def copies(monkeypatch):
    """Gives the sizes of what is copied under the GIL in one go, by those that could."""
    sizes, packb, unpackb, read = [], msgpack.packb, msgpack.unpackb, FileEntry.read

    def noted(data):
        sizes.append(len(data))
        return data

    def note_write(frame, event, function):
        if event in ("c_call", "c_return") and function.__qualname__ == "BytesIO.write":
            sizes.append(function.__self__.tell() - (sizes.pop() if event == "c_return" else 0))

    monkeypatch.setattr(msgpack, "packb", lambda value, **how: noted(packb(value, **how)))
    monkeypatch.setattr(msgpack, "unpackb", lambda data, **how: unpackb(noted(data), **how))
    monkeypatch.setattr(FileEntry, "read", lambda *where: noted(read(*where)))  # it gives a view
    sys.setprofile(note_write)
    try:
        yield sizes
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data,
        lambda data: {"step": 1, "a": data[::2], "nested": {"b": [data[1::2]]}},
        lambda data: {f"w{i}": data[i : i + 8192] for i in range(0, len(data), 8192)},
    ],
    ids=["one", "several", "many"],
)
def test_no_call_copies_a_large_extra_in_one_go(store, tmp_path, monkeypatch, make):
    value = make(np.random.default_rng(0).bytes(12 << 20))
    with copies(monkeypatch) as sizes:
        store.commit(extra=value)
        committed = store.extra
        store.snapshot(tmp_path / "snapshot")
        store.restore(tmp_path / "snapshot")
        restored = store.extra
    assert max(sizes) <= 4 << 20
    assert committed == restored == value
    assert (tmp_path / "snapshot/extra.msgpack").read_bytes() == msgpack.packb(value)
