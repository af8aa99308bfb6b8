import csv
import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberstore.format.exchange import (
    VectorFileError,
    VectorReader,
    format_for,
    write_binary,
    write_vectors,
)

from .support import lists, matrix, read, refusal

BINARY = ["a.parquet", "a.arrow", "a.npz", "a.safetensors"]
WITH_STATE = [*BINARY, "a.csv", "a.tsv.gz"]
EVERY = [*WITH_STATE, "a.vec", "a.txt.gz"]
IDS = [0, -1, -(2**63), 2**63 - 1, 2**53 + 1, 7]


def any_floats(dtype, width, count=6):
    """Random bits, so every exponent occurs, after the extremes."""
    info = np.finfo(dtype)
    values = np.frombuffer(
        np.random.default_rng(width).bytes(count * width * info.bits // 8), dtype
    )
    values = np.where(np.isfinite(values), values, 0).astype(dtype)
    values[:3] = [-0.0, info.max, info.smallest_subnormal]
    return values.reshape(count, width)


def with_words(words):
    vectors = lists(np.ones((len(words), 1), np.float32))
    words = pa.array(words, pa.binary())
    return pa.table({"id": range(len(words)), "word": words, "vector": vectors})


def write(path, table, **options):
    return write_vectors(path, table.schema, table.to_batches(4), **options)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize(
    ("dtype", "dim"), [("float16", 3), ("float32", 1), ("float32", 1025), ("float64", 64)]
)
def test_the_same_bits_come_back(tmp_path, name, dtype, dim):
    vectors = any_floats(dtype, dim)
    assert write(tmp_path / name, pa.table({"id": IDS, "vector": lists(vectors)})) == len(IDS)
    wide = "float64" if dtype == "float64" else "float32"
    table = read(tmp_path / name, dtype=None if name in BINARY else wide)
    assert table["id"].to_pylist() == IDS
    assert matrix(table["vector"]).tobytes() == vectors.astype(wide).tobytes()
    assert os.listdir(tmp_path) == [name]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", WITH_STATE)
@pytest.mark.parametrize("count", [0, 6])
def test_words_counters_and_state_come_back(tmp_path, name, count):
    columns = {
        "id": IDS,
        "word": [None, "né".encode(), b"007", b"=1+1", b'a,"b"\r\n\tc ', b"a\0b"],
        "vector": lists(any_floats("float32", 2)),
        "count": range(6),
        "last_seen": IDS,
        "v": lists(any_floats("float32", 3)),
        "m_1": lists(any_floats("float32", 1)),
    }
    table = pa.table(columns, metadata={b"emberstore": b"\x00\xff"})[:count]
    write(tmp_path / name, table)
    reader = VectorReader(tmp_path / name)
    assert (reader.dim, reader.has_words, reader.notes) == (2, True, [])
    assert list(reader.state.items()) == [("v", 3), ("m_1", 1)]
    assert reader.metadata == (b"\x00\xff" if name in BINARY else None)
    assert read(tmp_path / name).drop_columns("position").equals(table)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    words=st.lists(st.none() | st.text("'\"=-@,;|\t\r\n 01.[]é\0"), min_size=1, max_size=5),
    name=st.sampled_from(["a.csv", "a.tsv"]),
)
def test_any_text_survives_csv(tmp_path_factory, words, name):
    path, table = tmp_path_factory.getbasetemp() / name, with_words(words)
    write(path, table, force=True)
    assert read(path)["word"].equals(table["word"])


def test_formulas_are_inert_in_a_spreadsheet(tmp_path):
    words = ["=cmd", "+1", "-a", "@a", "\t=a", " =a", "'=a", "it's", "'s"]
    write(tmp_path / "a.csv", with_words(words))
    with open(tmp_path / "a.csv", newline="") as file:
        cells = [row["word"] for row in csv.DictReader(file)]
    assert cells == ["'" + word for word in words[:7]] + words[7:]


@pytest.mark.parametrize("name", [*BINARY, "a.vec"])
def test_a_late_word_that_is_not_utf8_comes_back(tmp_path, name):
    words = [b"w%d" % n for n in range(9)] + [b"caf\xe9"] + [b"x%d" % n for n in range(9)]
    assert write(tmp_path / name, with_words(words)) == len(words)
    assert read(tmp_path / name)["word"].to_pylist() == words


def test_other_programs_read_the_files(tmp_path):
    for name in ("a.parquet", "a.npz", "a.vec.gz"):
        write(tmp_path / name, with_words(["é", "b"]))
    assert pq.read_table(tmp_path / "a.parquet", use_threads=False)["word"].to_pylist() == [
        "é",
        "b",
    ]
    with np.load(tmp_path / "a.npz") as arrays:
        assert {name: array.tolist() for name, array in arrays.items()} == {
            "id": [0, 1],
            "word": ["é", "b"],
            "vector": [[1], [1]],
        }
    assert gzip.decompress((tmp_path / "a.vec.gz").read_bytes()).decode() == "2 1\né 1\nb 1\n"


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("a.vec", with_words(["a", "b\nc"]), "of id 1 cannot be a word2vec key"),
        ("a.vec", with_words([None]), "of id 0 cannot be a word2vec key"),
        ("a.vec", with_words(["a"]).append_column("m", lists(np.ones((1, 1)))), "optimizer state"),
        ("a.csv", with_words([b"\xff"]), "is not UTF-8; write Parquet"),
        ("a.npz", with_words([b"a\0"]), "ends in NUL"),
        ("a.npz", with_words([b""]), "is empty"),
        ("a.arrow", pa.table({"id": [9], "vector": lists(np.float16([[np.inf]]))}), "id 9 holds"),
        ("a.npy", with_words(["a"]), "npy is only read"),
        ("a.parquet.gz", with_words(["a"]), "only text formats are gzipped"),
        ("a.xlsx", with_words(["a"]), "the suffix names no format"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, table, message):
    with pytest.raises(VectorFileError, match=message):
        write(tmp_path / name, table)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", EVERY)
def test_a_failed_write_leaves_the_old_file(save, name):
    path, table = save(name, "old"), with_words(["a"])

    def interrupted():
        yield from table.to_batches()
        raise KeyboardInterrupt

    with pytest.raises(FileExistsError):
        write_vectors(path, table.schema, interrupted())
    with pytest.raises(KeyboardInterrupt):
        write_vectors(path, table.schema, interrupted(), force=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    write(path, table, force=True)
    assert read(path)["word"].to_pylist() == [b"a"]


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path, save):
    table = with_words(["a"])

    def overtaken():
        save("a.csv", "theirs")
        yield from table.to_batches()

    with pytest.raises(FileExistsError):
        write_vectors(tmp_path / "a.csv", table.schema, overtaken())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", EVERY)
def test_rows_stream_with_progress(tmp_path, name):
    write(tmp_path / name, with_words([f"word{n}" for n in range(50)]))
    reader, calls = VectorReader(tmp_path / name), []
    batches = list(reader.batches(lambda *call: calls.append(call)))
    assert max(map(len, batches)) < 10
    positions = [position for batch in batches for position in batch["position"].to_pylist()]
    assert positions == [n + (2 if reader.position_unit == "line" else 1) for n in range(50)]
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 0


@pytest.mark.parametrize("name", [*BINARY, "a.tsv.gz"])
def test_a_truncated_file_is_refused(tmp_path, save, name):
    write(tmp_path / name, with_words(["a", "b"]))
    whole = (tmp_path / name).read_bytes()
    for size in range(10, len(whole), 23):
        assert "cut short or damaged" in refusal(save(name, whole[:size]))


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
def test_an_altered_value_is_refused(tmp_path, save, name):
    vectors = any_floats("float32", 64)
    write(tmp_path / name, pa.table({"id": IDS, "vector": lists(vectors)}))
    altered = (tmp_path / name).read_bytes().replace(vectors[1, 5].tobytes(), bytes(4))
    assert "damaged" in refusal(save(name, altered))


def test_safetensors_own_library_reads_an_export(tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    table = with_words(["é", None, "b"]).append_column("m", lists(np.float16([[1], [2], [3]])))
    write(tmp_path / "a.safetensors", table)
    assert {k: v.tolist() for k, v in load_file(tmp_path / "a.safetensors").items()} == {
        "id": [0, 1, 2],
        "word": [list("é".encode()), [0, 0], [ord("b"), 0]],
        "vector": [[1], [1], [1]],
        "m": [[1], [2], [3]],
    }


def test_parquet_groups_are_large_and_their_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(write_binary, "ROW_GROUP_BYTES", 1 << 20)
    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), 14)})
    before, held = pa.total_allocated_bytes(), []

    def batches():  # Each is 64 KiB, in Arrow's own memory.
        for start in range(0, 196 << 10, 1 << 10):
            held.append(pa.total_allocated_bytes() - before)
            vectors = pa.FixedSizeListArray.from_arrays(pa.repeat(np.float32(start), 14 << 10), 14)
            yield pa.record_batch([pa.array(range(start, start + 1024)), vectors], schema=schema)

    write_vectors(tmp_path / "a.parquet", schema, batches())
    footer = pq.read_metadata(tmp_path / "a.parquet")
    sizes = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
    assert sizes == [16 << 10] * 12 + [4 << 10]
    assert 1 << 19 < max(held) < 4 << 20  # The rows are over 12 MiB.
    assert read(tmp_path / "a.parquet")["id"].to_pylist() == list(range(196 << 10))


def test_format_for():
    assert format_for("v1.2.TSV.gz") == "tsv"
    assert format_for("a.txt") == "word2vec"
    assert format_for("a.txt", "csv") == "csv"
