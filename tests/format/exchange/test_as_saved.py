"""Each way in which data frames, Spark and a plain `print` save the same three rows."""

import gzip
import itertools
import json
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emberstore.format.exchange import VectorReader
from torture.damaging.fuzz_vectors import ipc_bytes, parquet_bytes

from .support import refusal, rows

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
safetensors = pytest.importorskip("safetensors.numpy")

IDS, WORDS = [101, 205, 307], ["cat", "new york", "owl"]
VECTORS = [[0.5, 1.25, -2.0], [2.5, 3.5, 0.125], [-1.5, 0.75, 4.5]]
MATRIX = np.float32(VECTORS)
BY_ID, BY_ROW = list(zip(IDS, VECTORS, strict=True)), list(enumerate(VECTORS))
BY_WORD = list(zip(map(str.encode, WORDS), VECTORS, strict=True))
XYZ = dict(zip("xyz", MATRIX.T, strict=True))
CELLS = [
    *(lambda v, gap=gap: gap.join(map(str, v)) for gap in (",", ", ", " ", ";", "|", "\t")),
    *(str, lambda v: str(tuple(v)), lambda v: str(v).replace("[", "{").replace("]", "}")),
    *(lambda v, f=f: f(np.float32(v)) for f in (str, repr, lambda a: str(list(a)))),
    lambda v: f"tensor({v}, grad_fn=<SelectBackward0>)",
    lambda v: str([v]),
    lambda v: " ".join(map(str, v)).replace(".", ","),
]


@pytest.mark.parametrize(
    "mark", ["\t", " ", ":", ": ", " : ", ",", ", ", ";", "|", "=", " -> ", "::", ":\t", "\x01"]
)
@pytest.mark.parametrize(("keys", "expected"), [(IDS, BY_ID), (WORDS, BY_WORD)])
def test_any_separator_after_the_key_with_any_between_the_values(save, mark, keys, expected):
    for cell, name in zip(CELLS, itertools.cycle(["a.txt", "a.csv"])):
        if "," in mark and cell is CELLS[-1]:
            continue  # Decimal commas cannot be told from the one after the key.
        text = "".join(f"{k}{mark}{cell(v)}\n" for k, v in zip(keys, VECTORS, strict=True))
        assert rows(save(name, text)) == expected, text


@pytest.mark.parametrize("cell", CELLS)
def test_a_vector_in_one_cell(tmp_path, cell):
    frame = pd.DataFrame({"item": IDS, "emb": map(cell, VECTORS), "price": [1.5, 2, 3]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.tsv", index=False, sep="\t")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        assert rows(path) == BY_ID, path


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "id,embedding\n7,[0.5, 2]\n9,[1, 3]\n", [(7, [0.5, 2]), (9, [1, 3])]),
        ("a.csv", "item 1,0.5,2\nitem 2,1,3\n", [(b"item 1", [0.5, 2]), (b"item 2", [1, 3])]),
        ("a.csv", "name,x,y\nv 1.5,0.5,2\n", [(b"v 1.5", [0.5, 2])]),
        ("a.txt", "u:1 0.5 2\nu:2 1 3\n", [(b"u:1", [0.5, 2]), (b"u:2", [1, 3])]),
        ("a.txt", "u:1:0.5 2\nu:2:1 3\n", [(b"u:1", [0.5, 2]), (b"u:2", [1, 3])]),
        ("a.txt", "route 66\t0.5 2\n", [(b"route 66", [0.5, 2])]),
        ("a.txt", "route 66 0.5,2\n", [(b"route 66", [0.5, 2])]),
        ("a.txt", "user\temb\na\t0.5 2\n", [(b"a", [0.5, 2])]),
        ("a.txt", '"a b" 0.5 2\nc 1 3\n', [(b"a b", [0.5, 2]), (b"c", [1, 3])]),
        ("a.txt", '"a" 0.5 2\nc 1 3\n', [(b'"a"', [0.5, 2]), (b"c", [1, 3])]),
        ("a.txt", "duck|NOUN 0.5 2\n", [(b"duck|NOUN", [0.5, 2])]),
        ("a.txt", "duck|NOUN 0.5,2\n", [(b"duck|NOUN", [0.5, 2])]),
        ("a.txt", "id 0 1\n7 0.5 2\n", [(7, [0.5, 2])]),
        ("a.csv", "# id,x,y\n7,0.5,2\n", [(7, [0.5, 2])]),
        ("a.csv", 'id,codes\n7,"1 2 3"\n', [(7, [1, 2, 3])]),
        ("a.csv", 'id,e0,e1,day\n7,0.5,2,"2024 12 31"\n', [(7, [0.5, 2])]),
        ("a.txt", "Heat (1995)\t[0.5, 2]\n", [(b"Heat (1995)", [0.5, 2])]),
        ("a.csv", "title,v\nHeat (1995),[0.5]\n", [(b"Heat (1995)", [0.5])]),
        ("a.txt", "10:00:00 5 2\n10:01:00 1 3\n", [(b"10:00:00", [5, 2]), (b"10:01:00", [1, 3])]),
        ("a.txt", "7|6\t0.5 2\n9|4\t1 3\n", [(b"7|6", [0.5, 2]), (b"9|4", [1, 3])]),
        ("a.txt", "v:1.5 0.5\nv:2.5 3\n", [(b"v:1.5", [0.5]), (b"v:2.5", [3])]),
        ("a.txt", 'a 0.5\n" 1\nb 2\n', [(b"a", [0.5]), (b'"', [1]), (b"b", [2])]),
        ("a.txt", "\x1b 0.5\n", [(b"\x1b", [0.5])]),
        ("a.csv", "pair,x,y\n7|6,0.5,2\n", [(b"7|6", [0.5, 2])]),
        ("a.csv", "a==1.5,5,2\nb==2.1,1,3\n", [(b"a==1.5", [5, 2]), (b"b==2.1", [1, 3])]),
        ("a.txt", "a>=1.5 5\nb>=2.1 1\n", [(b"a>=1.5", [5]), (b"b>=2.1", [1])]),
        ("a.csv", "GO:015,0.5\nGO:004,0\n", [(b"GO:015", [0.5]), (b"GO:004", [0])]),
        ("a.csv", ",0,1\n1,0.5,2\n2,1,3\n", [(1, [0.5, 2]), (2, [1, 3])]),
        ("a.csv", "u7,0\nu9,0.5\n", [(b"u7", [0]), (b"u9", [0.5])]),
        ("a.csv", "name,x\nlr_0.5,2\n", [(b"lr_0.5", [2])]),
        ("a.csv", "x,y,item\n0.5,2.5,7\n", [(7, [0.5, 2.5])]),
        ("a.csv", "0,0,0.5\n1,10,0.5\n", [(0, [0, 0.5]), (1, [10, 0.5])]),
        ("a.csv", "id,user_id,x,y\n7,8,0.5,2\n", [(7, [0.5, 2])]),
    ],
)
def test_what_only_looks_like_another_form(save, name, text, expected):
    assert rows(save(name, text)) == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("7:5 1 2\n9:3 4 6\n", "could be '7' or '7:5'", {"delimiter": ":"}, (7, [5, 1, 2])),
        ("7:5 8 2\n9:3 4 6\n", 'delimiter=" " for', {"delimiter": " "}, (b"7:5", [8, 2])),
        ("0,7,0.5,2\n1,9,1.5,3\n", "only count the rows", {"key_column": "2"}, (7, [0.5, 2])),
        ("0 7 0.5 2\n1 9 1.5 3\n", "only count the rows", {"key_column": "2"}, (7, [0.5, 2])),
        ("0 7 0.5 2\n1 9 1.5 3\n", 'key_column="1"', {"key_column": "1"}, (0, [7, 0.5, 2])),
        ("id,key,x\n7,9,0.5\n", "columns 'id', 'key'", {"key_column": "KEY"}, (9, [0.5])),
        (",title,e0,e1\n7,a,0.5,2\n", "columns '', 'title'", {"key_column": "1"}, (7, [0.5, 2])),
        ("word,x,y,note\na,1,2,ok\n", "'note' does not", {"vector_columns": "x-y"}, (b"a", [1, 2])),
        ("id,x,y,z,t\n7,.5,.5,.5,[1 2]\n", "'t', 'x'", {"vector_columns": "x,y"}, (7, [0.5, 0.5])),
        ("item_id\te0\te1\n7.0\t0.5\t2\n", 'keys="integer"', {"keys": "integer"}, (7, [0.5, 2])),
        ("0,a,0.5 2\n1,b,1 3\n", "key_column=", {"key_column": "2"}, (b"a", [0.5, 2])),
        ("a 1 3\n" * 40 + '"b c" 1 3', 'delimiter=" "', {"delimiter": " "}, (b"a", [1, 3])),
        ("4 2\na 0.5 2\n", "skip_lines=1 to take", {"skip_lines": 1}, (b"a", [0.5, 2])),
        ("7#0.5,2\n9#1.5,3\n", "such as '7#0.5' end", {"delimiter": "#"}, (7, [0.5, 2])),
        ("a@0.5 2\nb@1.5 3\n", "as delimiter=", {"delimiter": "@"}, (b"a", [0.5, 2])),
        ("a@0.5 2\nb@1.5 3\n", 'keys="word"', {"keys": "word"}, (b"a@0.5", [2])),
        ("2 1\n7: 0.5\n9: 2\n", "such as '7:' end", {"keys": "word"}, (b"7:", [0.5])),
        ("v:1.5 0.5 2\n", "'v' or 'v:1.5'", {"delimiter": ":"}, (b"v", [1.5, 0.5, 2])),
        ("7 1,0.5\n9 2,1.5\n", "'7' or '7 1'", {"delimiter": " "}, (7, [1, 0.5])),
        (",0,1,2\n0,7,.5,.5\n1,9,.5,.5\n", "columns '', '0'", {"key_column": "0"}, (7, [0.5, 0.5])),
        ("user,item,x\n7,9,0.5\n", "'user', 'item'", {"key_column": "item"}, (9, [0.5])),
        (",item,emb\n0,7.0,[0.5 2]\n", 'keys="integer"', {"keys": "integer"}, (7, [0.5, 2])),
        ("5 70 -0.5\n2 90 1.5\n", "such as 70, may", {"keys": "integer"}, (5, [70, -0.5])),
        (
            "5 70 -0.5\n2 90 1.5\n",
            "key_column= and the rest in vector_columns=",
            {"key_column": "2", "vector_columns": "3"},
            (70, [-0.5]),
        ),
        ("item,0\na,0.5\n", "header=True", {"header": True}, (b"a", [0.5])),
    ],
)
def test_two_readings_are_named_with_the_option_that_picks(save, text, message, options, first):
    assert message in refusal(save("a.txt", text))
    assert rows(save("a.txt", text), **options)[0] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"id,embedding\n7,{np.full(2000, 0.5)}\n", "NumPy shortened the arrays"),
        ('id,embedding\n7,"[0.5, 2]"\n9,"[0.5, 2"\n', "line 3: a bracket is never closed"),
        ("(7, [0.5, 2])\n", "'(7' is more than a key"),
        ("7 (0.5, 2) (1, 3)\n", "value 2 of the vector is '2)'"),
        ("7 [0.5 2\n 1 3]\n9 [0.5 2\n", "line 3: a bracket is never closed"),
        ("0 cat [0.5, 2]\n", "'0 cat' is more than a key"),
        ("b'cat' [0.5, 2]\n", "is more than a key"),
        ("tensor(7) tensor([0.5, 2])\n", "'tensor(7)' is more than a key"),
        ("id=7 vec=[0.5, 2]\n", "'id=7 vec' is more than a key"),
        ('{"cat": [0.5], "dog": [2]}', "save a row to a line"),
        ("7 0.5,2\n9 0.5,2,3\n", "line 2: the vector has 3 values"),
        ("id,embedding,e0,e1\n7,ada,0.5,2\n", "'embedding' does not hold numbers"),
    ],
)
def test_text_that_has_no_right_reading(save, text, message):
    assert message in refusal(save("a.txt", text))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("cell", [str, repr])
@pytest.mark.parametrize("mark", [" ", "\t", ",", ": "])
def test_printed_arrays_that_numpy_wraps(save, cell, mark):
    for dim in (8, 14, 400):
        vectors = np.arange(3 * dim, dtype=np.float32).reshape(3, dim) / 8 - 1
        text = "".join(f"{key}{mark}{cell(v)}\n" for key, v in zip(IDS, vectors, strict=True))
        assert rows(save("a.txt", text)) == list(zip(IDS, vectors.tolist(), strict=True))


def test_ids_as_savetxt_writes_them_unless_they_have_lost_digits(tmp_path, save):
    np.savetxt(path := tmp_path / "a.txt", np.column_stack([IDS, VECTORS]))
    assert rows(path, keys="integer") == BY_ID
    np.savetxt(path, [[2**60 + 1, 0.5]])
    assert "not a 64-bit integer" in refusal(path, keys="integer")
    assert "not a 64-bit integer" in refusal(save("a.txt", "1.23457E+11 0.5"), keys="integer")


def test_integers_that_are_taken_for_values_are_noted(save):
    [note] = VectorReader(save("a.csv", "id,x,y,label\n7,0.5,1.5,1\n")).notes
    assert note.startswith("integers are taken for values in 'label'")


@pytest.mark.parametrize("ids", [IDS, [1, 2, 3], [30, 20, 10]])
@pytest.mark.parametrize("name", [None, "id", "item"])
def test_an_index_saved_once_twice_or_reset(tmp_path, ids, name):
    frame, expected = (
        pd.DataFrame(MATRIX, pd.Index(ids, name=name)),
        [*zip(ids, VECTORS, strict=True)],
    )
    frame.to_parquet(tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == expected
    for _ in range(3):
        frame.to_csv(tmp_path / "a.csv")
        assert rows(tmp_path / "a.csv") == expected
        frame = pd.read_csv(tmp_path / "a.csv")
    pd.DataFrame({"id": ids, **XYZ}).reset_index().reset_index().to_csv(tmp_path / "a.csv")
    assert rows(tmp_path / "a.csv") == expected


@pytest.mark.parametrize("index", [pd.RangeIndex(1, 4, name="item"), pd.Index([1, 2, 3], name="n")])
def test_a_named_index_is_the_key_unless_a_column_is_named_so(tmp_path, index):
    frame, path = pd.DataFrame({"title": WORDS, "emb": VECTORS}, index), tmp_path / "a.parquet"
    frame.to_parquet(path)
    assert rows(path) == list(enumerate(VECTORS, 1))
    assert rows(path, key_column="title") == BY_WORD
    frame.assign(id=IDS).to_parquet(path)
    assert rows(path) == BY_ID


def test_an_index_that_no_longer_fits_the_rows(save):
    table = pa.table(pd.DataFrame({"emb": VECTORS}, pd.RangeIndex(1, 4, name="id")))
    assert "after pandas saved the index" in refusal(save("a.parquet", parquet_bytes(table[1:])))


def spark(*vectors):
    names = ("type", "size", "indices", "values")
    return pa.array([dict(zip(names, vector, strict=True)) for vector in vectors])


UUIDS = [uuid.UUID(int=n) for n in IDS]
DECIMALS = [[Decimal(str(value)) for value in vector] for vector in VECTORS]


@pytest.mark.parametrize("pack", [parquet_bytes, ipc_bytes])
@pytest.mark.parametrize(
    ("keys", "vectors", "expected"),
    [
        (
            pa.array(IDS, pa.decimal128(20)),
            pa.array(DECIMALS, pa.list_(pa.decimal128(9, 4))),
            BY_ID,
        ),
        (
            pa.array(IDS).dictionary_encode(),
            pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX),
            BY_ID,
        ),
        (
            pa.array(WORDS, pa.string_view()),
            pa.array(VECTORS, pa.large_list(pa.float32())),
            BY_WORD,
        ),
        (
            IDS,
            spark(*((1, None, None, v) for v in VECTORS[:2]), (0, 3, [0, 1, 2], VECTORS[2])),
            BY_ID,
        ),
        ([7, 9], spark((0, 3, [1], [0.5]), (0, 3, [], [])), [(7, [0, 0.5, 0]), (9, [0, 0, 0])]),
        (
            pa.array([key.bytes for key in UUIDS], pa.uuid()),
            VECTORS,
            [(str(key).encode(), vector) for key, vector in zip(UUIDS, VECTORS, strict=True)],
        ),
    ],
)
def test_arrow_types(save, pack, keys, vectors, expected):
    others = {"title": WORDS[: len(keys)], "tags": [[1, 2]] * len(keys)}
    assert rows(save("a", pack(pa.table({"id": keys, "embedding": vectors, **others})))) == expected
    assert rows(save("a", pack(pa.table({"item": keys, "features": vectors})))) == expected


def test_views_runs_and_polars_categories(tmp_path, save):
    keys = pa.RunEndEncodedArray.from_arrays([1, 2, 3], IDS)
    table = pa.table({"item": keys, "v": pa.array(VECTORS, pa.list_view(pa.float32()))})
    assert rows(save("a.arrow", ipc_bytes(table))) == BY_ID
    frame = pl.DataFrame({"word": pl.Series(WORDS, dtype=pl.Categorical), "embedding": MATRIX})
    frame.write_ipc(tmp_path / "a.arrow")
    assert rows(tmp_path / "a.arrow") == BY_WORD


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [True], "title": ["a"], "v": [[0.5]]}, "the keys in column 'id' are neither"),
        ({"ids": [[7]], "title": ["a"], "vector": [[0.5]]}, "the keys in column 'ids' are neither"),
        ({"title": ["a"], "item_id": [7.0], "v": [[0.5]]}, "columns 'title', 'item_id'"),
        ({"day": pa.array([7], pa.date32()), "title": ["a"], "v": [[0.5]]}, "'day', 'title'"),
        ({"id": [7], "embedding": [[[0.5]]], "tags": [[1]]}, "'embedding' does not hold numbers"),
        ({"id": [7], "feature": [{"a": [0.5]}], "tags": [[1]]}, "any of 'tags', 'feature'"),
        ({"id": [7], "emb": [b"\0\0\0?"], "tags": [[1]]}, "any of 'tags', 'emb'"),
        ({"id": [7], "features": [["0.5"]], "e0": [0.5], "e1": [0.5]}, "any of 'e', 'features'"),
        ({"id": [7], "tags": [[1]], "x": [0.5], "y": [0.5]}, "any of 'tags', 'x'"),
        ({"id": [7], "v": spark((0, 3, [3], [0.5]))}, "a sparse vector does not have 3 values"),
    ],
)
def test_a_column_of_an_unknown_type_is_not_passed_over(save, columns, message):
    assert message in refusal(save("a.parquet", parquet_bytes(pa.table(columns))))


def test_integer_lists_beside_the_vector_are_not_state(save):
    table = pa.table({"id": IDS, "vector": VECTORS, "tag_ids": [[1, 2], [], [3]]})
    reader = VectorReader(save("a.parquet", parquet_bytes(table)))
    assert (reader.state, reader.notes) == ({}, ["columns not read: 'tag_ids'"])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_folders_and_patterns_of_parts(tmp_path, save, suffix):
    frame = pl.DataFrame({"id": IDS, **XYZ})
    (tmp_path / "day=1").mkdir()
    for name, part in {"0": frame[:0], "2": frame[:2], "10": frame[2:]}.items():
        getattr(part, f"write_{suffix}")(tmp_path / f"day=1/part-{name}.{suffix}")
    for name in ("_SUCCESS", f".part-2.{suffix}.crc"):
        save(name, "other")
    assert rows(tmp_path) == rows(tmp_path / f"*/*.{suffix}") == BY_ID
    assert rows(tmp_path, keys="row") == BY_ROW
    getattr(frame.with_columns(w=0.5), f"write_{suffix}")(tmp_path / f"day=1/part-11.{suffix}")
    assert f"part-11.{suffix}: its format or its columns differ" in refusal(tmp_path)


def test_an_empty_part_does_not_settle_the_dim_nor_one_part_the_keys(tmp_path):
    table = pa.table({"id": ["7", "9", "owl"], "features": VECTORS})
    for n, part in enumerate([table[:0], table[:2], table[2:]]):
        pq.write_table(part, tmp_path / f"{n}.parquet")
    assert rows(tmp_path) == list(zip([b"7", b"9", b"owl"], VECTORS, strict=True))


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("_delta_log", "were deleted"),
        ("_temporary", "not finished"),
        ("item=7", "names of"),
        ("users", "may hold another table"),
    ],
)
def test_folders_whose_files_are_not_the_table(tmp_path, folder, message):
    assert "no file with rows" in refusal(tmp_path)
    (tmp_path / folder).mkdir()
    pq.write_table(pa.table({"title": WORDS, "v": VECTORS}), tmp_path / folder / "0.parquet")
    assert message in refusal(tmp_path)


def test_json_lines_keep_every_digit_and_name_a_faulty_line(save):
    text = f'{{"id": {2**64 - 1}, "v": [1.00000005960464477539062500001], "x": {{}}}}\n\n'
    assert rows(save("a", text)) == [(-1, [1 + 2**-23])]
    good = "".join(json.dumps({"id": n, "v": [0.5]}) + "\n" for n in range(40))
    for bad in ('{"id": 1, "v": ["a"]}', '{"id": 1.5, "v": [1]}', '{"id": 1}', "{", "[]"):
        assert refusal(save("a.jsonl", f"{good}{bad}\n{good}")).startswith(", line 41: ")
    assert "lines=True" in refusal(save("a.json", '[{"id": 1, "v": [0.5]}]'))


def test_safetensors(tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.save_file({"weight": MATRIX, "bias": MATRIX[0]}, path)
    assert rows(path) == BY_ROW
    safetensors.save_file({"a": MATRIX * 2, "b": MATRIX.astype("f2"), "ids": np.int32(IDS)}, path)
    assert "the vector could be any of 'a', 'b'" in refusal(path)
    assert rows(path, vector_columns="b") == BY_ID


def test_safetensors_in_torchs_narrow_types(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "a.safetensors"
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file({"weight": torch.tensor(VECTORS).bfloat16()}, path)
    assert rows(path) == BY_ROW
    save_file({"weight": torch.tensor(VECTORS).to(torch.float8_e4m3fn)}, path)
    assert "holds F8_E4M3" in refusal(path)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("metadata.tsv", "cat\nnew york\nowl\n", BY_WORD),
        ("metadata.tsv", "Word\tCount\ncat\t5\nnew york\t4\nowl\t3\n", BY_WORD),
        ("ids.txt", "101\r\n205\r\n307".encode("utf-16"), BY_ID),
        ("ids.csv", pd.Series(IDS).to_csv(), BY_ID),
        ("ids.csv", pd.Series(IDS).to_csv(index=False), BY_ID),
        ("ids.csv", pd.DataFrame({"item_id": IDS}).to_csv(index=False), BY_ID),
        ("ids.jsonl", pd.DataFrame({"n": IDS}).to_json(orient="records", lines=True), BY_ID),
        ("ids.parquet", parquet_bytes(pa.table({"item": IDS})), BY_ID),
        ("vocab.txt", 'word\n"\n,\n', list(zip([b"word", b'"', b","], VECTORS, strict=True))),
    ],
    ids=itertools.count(),
)
def test_a_file_of_keys(tmp_path, save, name, content, expected):
    np.save(tmp_path / "a.npy", MATRIX)
    np.savetxt(tmp_path / "vectors.tsv", MATRIX, delimiter="\t")
    for matrix in ("a.npy", "vectors.tsv"):
        assert rows(tmp_path / matrix, keys_file=save(name, content)) == expected


def test_a_file_of_keys_must_have_one_for_each_row(tmp_path, save):
    np.save(path := tmp_path / "a.npy", MATRIX)
    np.save(tmp_path / "ids.npy", IDS)
    assert rows(path, keys_file=tmp_path / "ids.npy") == BY_ID
    for text, count in (("a\nb\n", 2), ("a\nb\nc\nd\n", 4)):
        assert f"has {count} keys" in refusal(path, keys_file=save("keys.txt", text))
    with pytest.raises(ValueError, match=r"keys\.txt, line 2: the key is missing"):
        rows(path, keys_file=save("keys.txt", "a\n\nb\nc\n"))


def test_a_zip_archive_is_to_be_unzipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("vectors.txt", "a 0.5\n")
    assert refusal(tmp_path / "a.zip").endswith("unzip it")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b,c,d,e\n1,2,3,4,5\n", {"vector_columns": "1-2", "key_column": "3"}, (3, [1, 2])),
        ("a,,c,d,e\n1,,3,4,5\n", {"vector_columns": "1-3", "key_column": "4"}, (4, [1, 3])),
        ("id,1,2,3\n7,1,2,3\n", {"vector_columns": "2-3"}, (7, [2, 3])),
        ("7 1 2 3\n", {"vector_columns": "3-4"}, (7, [2, 3])),
    ],
)
def test_numbers_count_all_of_a_files_columns_unless_they_name_some(save, text, options, expected):
    assert rows(save("a.txt", text), **options) == [expected]


def test_a_column_is_not_both_key_and_value(save):
    path = save("a.csv", "a,b\n1,2\n")
    assert "both key and value" in refusal(path, key_column="a", vector_columns="a-b")


def test_ids_stacked_before_a_matrix_are_not_values(tmp_path):
    np.save(tmp_path / "a.npy", stacked := np.column_stack([IDS, VECTORS]))
    pd.DataFrame(stacked).to_csv(tmp_path / "a.csv")
    for path in tmp_path.iterdir():
        assert "such as 101, may be its id" in refusal(path)
        assert rows(path, keys="row") == list(enumerate(stacked.tolist()))
    assert rows(tmp_path / "a.csv", key_column="0", keys="integer") == BY_ID


def test_a_column_named_like_an_id_rivals_an_index_that_is_not(tmp_path):
    frame, path = pd.DataFrame({"item_id": IDS, "emb": VECTORS}), tmp_path / "a.parquet"
    frame.set_index(pd.Index(WORDS, name="title")).to_parquet(path)
    assert "any of the columns 'title', 'item_id'" in refusal(path)
    frame.assign(shop_id=1).set_index("item_id").to_parquet(path)
    assert rows(path) == BY_ID


def test_whole_floats_become_words_as_the_integers_would(save):
    path = save("a.parquet", parquet_bytes(pa.table({"id": [1e15], "v": [[0.5]]})))
    assert rows(path, keys="word") == [(b"1000000000000000", [0.5])]


def test_a_type_that_pyarrow_lacks_is_not_called_damage(tmp_path):
    pl.DataFrame({"id": pl.Series(IDS, dtype=pl.Int128), **XYZ}).write_ipc(tmp_path / "a.arrow")
    assert "pyarrow cannot read it (Integers" in refusal(tmp_path / "a.arrow")


def test_parts_without_rows_settle_nothing_and_a_later_title_is_noted(tmp_path, save):
    save("0.csv", "id,embedding\n")
    save("1.csv.gz", gzip.compress(b""))
    save("2.csv", "id,embedding\n7,0.5 2\n")
    save("3.csv", "Pets\nid,embedding\n9,1 3\n")
    assert rows(tmp_path) == [(7, [0.5, 2]), (9, [1, 3])]
    assert VectorReader(tmp_path).notes == ["in 3.csv, line 1 is taken for a title and not read"]


@pytest.mark.parametrize("other", [[0.5], ["a"], [[0.5]], [True], [{"a": 1}], [["a"]], [None]])
@pytest.mark.parametrize("column", ["word", "v"])
def test_a_part_whose_column_has_another_type_is_refused(tmp_path, column, other):
    columns = {"word": ["cat"], "v": [[0.5, 2]]}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    pq.write_table(pa.table(columns | {column: other}), tmp_path / "1.parquet")
    if (column, other) == ("word", ["a"]):
        assert rows(tmp_path) == [(b"cat", [0.5, 2]), (b"a", [0.5, 2])]
    else:
        assert refusal(tmp_path).startswith("/1.parquet")


def test_sparks_vectors_as_json(save):
    dense = {"type": 1, "values": [0.5, 1, 2]}
    sparse = {"type": 0, "size": 3, "indices": [1], "values": [0.5]}
    text = "\n".join(json.dumps({"id": n, "features": v}) for n, v in enumerate([sparse, dense]))
    assert rows(save("a.json", text)) == [(0, [0, 0.5, 0]), (1, [0.5, 1, 2])]


def test_safetensors_with_integers_that_may_be_keys_or_codes(tmp_path):
    safetensors.save_file({"weight": MATRIX, "n": np.int64(IDS)}, path := tmp_path / "a")
    assert "'n' may hold the keys" in refusal(path)
    assert (rows(path, key_column="n"), rows(path, keys="row")) == (BY_ID, BY_ROW)
    safetensors.save_file({"weight": np.int8([[1, 2]]), "weight_scale": MATRIX[0, :1]}, path)
    assert "quantized codes" in refusal(path)
    assert rows(path, vector_columns="weight") == [(0, [1, 2])]
