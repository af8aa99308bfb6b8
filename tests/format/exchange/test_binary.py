import gzip
import io
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emberstore.format.exchange import VectorReader
from torture.damaging.fuzz_vectors import ipc_bytes

from .support import lists, read, refusal, rows

pytestmark = pytest.mark.usefixtures("small_chunks")

VECTORS = np.arange(21, dtype=np.float32).reshape(7, 3) / 4
IDS = list(range(10, 17))
WORDS = list("abcdéfg")
BY_ROW = list(enumerate(VECTORS.tolist()))
BY_ID = list(zip(IDS, VECTORS.tolist(), strict=True))
BY_WORD = list(zip(map(str.encode, WORDS), VECTORS.tolist(), strict=True))


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def word2vec(count=7, ending=b""):
    body = (word + b" " + struct.pack("<3f", *vector) + ending for word, vector in BY_WORD)
    return b"%d 3\n" % count + b"".join(body)


@pytest.fixture(params=["parquet", "file", "stream"])
def save_table(request, tmp_path):
    def save_table(columns):
        path, table = tmp_path / "table", pa.table(columns)
        if request.param == "parquet":
            pq.write_table(table, path)
        else:
            with getattr(pa.ipc, f"new_{request.param}")(str(path), table.schema) as writer:
                writer.write_table(table)
        return path

    return save_table


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": IDS, "vector": lists(VECTORS.astype(np.float16))}, BY_ID),
        ({"item": pa.array(IDS, pa.uint8()), "emb": VECTORS.tolist()}, BY_ID),
        ({"ID": list(map(str, IDS)), "embedding": lists(VECTORS), "tags": [[1]] * 7}, BY_ID),
        ({"token": pa.array(WORDS).dictionary_encode(), "emb": lists(VECTORS)}, BY_WORD),
        ({**{str(n): VECTORS[:, n] for n in (2, 0, 1)}, "__index_level_0__": WORDS}, BY_WORD),
        ({"name": WORDS, **dict(zip("xyz", VECTORS.T, strict=True))}, BY_WORD),
        ({"item": IDS, "emb": lists(VECTORS), "__index_level_0__": range(7)}, BY_ID),
    ],
)
def test_tables_of_other_programs(save_table, columns, expected):
    assert rows(save_table(columns)) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1, 2], "v": [[1.0], [1.0, 2.0]]}, ", row 2: the vector has 2 values, not 1"),
        ({"id": [1, 2], "v": [None, [1.0]]}, ", row 1: the vector is missing"),
        ({"id": [1, 2], "v": [[1.0], [None]]}, ", row 2: value 1 of the vector is missing"),
        ({"id": [1, 2], "x": [1, 2], "y": [np.inf, 1]}, ", row 1: value 2 of the vector is 'inf'"),
        ({"id": [1, None], "v": [[1.0], [1.0]]}, ", row 2: the key is missing"),
        ({"id": [1.0], "v": [[1.0]]}, ": the keys in column 'id' are neither integers nor text"),
        ({"id": [1], "a": [[1.0]], "b": [[1.0]]}, ": the vector could be any of 'a', 'b'"),
        ({"a": [1], "b": ["x"], "v": [[1.0]]}, ": the key could be any of the columns 'a', 'b'"),
        ({"id": [1], "x": [0.5], "note": ["a"]}, ": column 'note' does not hold numbers"),
        ({"id": [1], "v": [[0.0] * 8193]}, ": a vector has 8193 values"),
    ],
)
def test_wrong_tables(save_table, columns, message):
    assert refusal(save_table(columns)).startswith(message)


def test_float64_is_kept_unless_the_caller_narrows_it(save_table):
    path = save_table({"id": pa.array([2**64 - 1], pa.uint64()), "vector": [[0.1, 1e39]]})
    assert rows(path) == [(-1, [0.1, 1e39])]
    assert "too large for float32" in refusal(path, dtype="float32")


def test_either_key_of_a_file_with_both_can_be_chosen(save_table):
    path = save_table({"id": IDS, "word": WORDS, "vector": lists(VECTORS)})
    assert read(path).column_names == ["position", "id", "word", "vector"]
    assert rows(path, keys="word") == BY_WORD
    assert not VectorReader(path, keys="integer").has_words


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("array", [VECTORS, VECTORS.astype(">f8"), np.asfortranarray(VECTORS)])
def test_npy_rows_are_numbered(save, array, pack):
    assert rows(save("a.npy", pack(npy(array)))) == BY_ROW


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"arr_0": VECTORS}, BY_ROW),
        ({"arr_0": IDS, "arr_1": np.asfortranarray(VECTORS)}, BY_ID),
        ({"embeddings": VECTORS, "words": WORDS, "epoch": 3}, BY_WORD),
    ],
)
def test_npz_of_other_programs(tmp_path, savez, arrays, expected):
    savez(tmp_path / "a.npz", **arrays)
    assert rows(tmp_path / "a.npz") == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [(np.array(WORDS, object), "is pickled"), (WORDS[1:], "has 6 rows and the vectors have 7")],
)
def test_wrong_npz(tmp_path, words, message):
    np.savez(tmp_path / "a.npz", words=words, vectors=VECTORS)
    assert message in refusal(tmp_path / "a.npz")


@pytest.mark.parametrize("by_column", [False, True])
def test_a_declared_size_is_not_trusted(save, by_column):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": by_column, "shape": (10**20, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    assert "cut short" in refusal(save("a.npy", header.getvalue() + bytes(64)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_word2vec_binary(save, pack, ending):
    assert rows(save("a.txt", pack(word2vec(ending=ending)))) == BY_WORD


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (word2vec()[:-1], "row 7: the file is cut short or damaged (the header declares 7 rows"),
        (word2vec(count=10**18), "row 8: the file is cut short"),
        (word2vec(count=6), "declares 6 rows and the file has 7"),
        (b"1 3\n" + bytes(70_000), "a word has no end"),
        (struct.pack("<2i", 793712314, 12), "fastText model; import the .vec file"),
        (pickle.dumps(WORDS), "a pickle"),
        (bytes(range(8)) * 9, "the format is none of"),
        (npy(VECTORS)[:-1], "cut short"),
        (npy(VECTORS)[:20], "no valid NumPy header"),
        (npy(VECTORS[0]), "there is no matrix of numbers, only float32 (3,)"),
        (gzip.compress(npy(VECTORS))[:-8] + bytes(8), "CRC check failed"),
        (gzip.compress(b"ARROW1\0\0"), "run gunzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(save, content, message):
    assert message in refusal(save("a.bin", content))


@pytest.mark.parametrize("rows", [0, 1, 3000])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd", "data_page_size": 100, "row_group_size": 1000},
        {"data_page_version": "2.0", "write_page_checksum": True, "write_page_index": True},
        {"use_dictionary": False, "version": "1.0"},
    ],
)
def test_parquet_pages_of_any_kind_pass_the_check_of_their_sizes(tmp_path, rows, options):
    words = pa.array([f"{n:04}" + "w" * 2000 for n in range(rows)], pa.string())  # long statistics
    table = pa.table({"word": words, "vector": lists(np.zeros((rows, 3), np.float32))})
    pq.write_table(table, tmp_path / "v.parquet", **options)
    assert len(read(tmp_path / "v.parquet")) == rows


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("version", [pa.ipc.MetadataVersion.V4, pa.ipc.MetadataVersion.V5])
@pytest.mark.parametrize("legacy", [False, True])
def test_arrow_of_any_age_passes_the_check_of_its_sizes(tmp_path, new, version, legacy):
    words = pa.array(["a", "b"]).dictionary_encode()
    table = pa.table({"word": words, "vector": lists(np.zeros((2, 3), np.float32))})
    options = {"metadata_version": version, "use_legacy_format": legacy}
    options["compression"] = "lz4" if version == pa.ipc.MetadataVersion.V5 else None
    (tmp_path / "v.arrow").write_bytes(ipc_bytes(table, new, **options))
    assert len(read(tmp_path / "v.arrow")) == 2
