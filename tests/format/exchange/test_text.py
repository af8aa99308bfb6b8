import gzip

import numpy as np
import pytest

from emberstore.format.exchange import VectorReader

from .support import read, refusal, rows

PETS = [(b"cat", [0.5, -1.25]), ("café".encode(), [2.0, 0.125])]
CSV = "word,x,y\ncat,0.5,-1.25\ncafé,2,0.125\n"
BODY = CSV.partition("\n")[2]
GLOVE = BODY.replace(",", " ")

AS_SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-be"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no-final-newline.csv": CSV.rstrip(),
    "decimal-comma.csv": CSV.replace(",", ";").replace(".", ","),
    "sep-line.csv": "sep=;\n" + CSV.replace(",", ";"),
    "no-header.csv": BODY,
    "no-suffix": CSV,
    "title.csv": "Pets,,\nSaved,2024\n\n" + CSV,
    "title-no-header.csv": "Pets\n" + BODY,
    "blank-lines.csv": "\n" + CSV.replace("\n", "\n  \n,,\n"),
    "padded.csv": 'word, x, y \ncat, "0.5", -1.25 \ncafé , 2, 0.125 \n',
    "trailing-delimiter.csv": CSV.replace("\n", ",\n"),
    "quoted.csv": '"word","x","y"\n"cat","0.5","-1.25"\n"café","2","0.125"\n',
    "minus-sign.csv": CSV.replace("-", "\N{MINUS SIGN}"),
    "pandas-index.csv": ",name,x,y\n0,cat,0.5,-1.25\n1,café,2,0.125\n",
    "pandas-labels.csv": ",0,1\n" + BODY,
    "column-order.csv": "d1,Word,d0,note\n-1.25,cat,0.5,\n0.125,café,2,a\n",
    "list-cells.csv": 'text,embedding\ncat,"[0.5, -1.25]"\ncafé,"[2.\n 0.125]"\n',
    "zipped.CSV.gz": gzip.compress(CSV.encode()),
    "clean.tsv": CSV.replace(",", "\t"),
    "glove.txt": GLOVE,
    "word2vec.txt": "2 2\n" + GLOVE,
    "text.bin": "2 2\n" + GLOVE,
    "untidy.vec": ("\n2 2\n\n" + GLOVE).replace(" ", " \t").replace("\n", " \r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them(save, name):
    assert rows(save(name, AS_SAVED[name])) == PETS


WRONG = [
    ("a.csv", CSV + "\ndog,1\n", {}, ", line 5: the line has 2 cells, not 3"),
    ("a.csv", CSV + "dog,1,2,3\n", {}, ", line 4: the line has 4 cells, not 3"),
    ("a.csv", "dog,1\n" + BODY, {}, ", line 2: the line has 3 cells, not 2"),
    ("a.csv", CSV + "dog,1,\n", {}, ", line 4: value 2 of the vector is missing"),
    ("a.csv", CSV + ",1,2\n", {}, ", line 4: the key is missing"),
    ("a.csv", CSV + "dog,#N/A,2\n", {}, ", line 4: value 1 of the vector is '#N/A', not a"),
    ("a.csv", "dog,nan,inf\n" + BODY, {}, ", line 1: value 1 of the vector is 'nan', not a"),
    ("a.csv", CSV + "dog,1,1e39\n", {}, ", line 4: value 2 of the vector is '1e39', too large"),
    ("a.csv", CSV + 'dog,"1,234",2\n', {}, ", line 4: value 1 of the vector is '1,234', among"),
    ("a.csv", CSV + '"dog,1,2\n', {}, ", line 4: a quote is never closed"),
    ("a.csv", CSV + '"a,1,2\nb",3,4\n', {}, ", line 4: a quote runs on"),
    ("a.csv", CSV.encode("cp1252"), {}, ", line 3: 'caf\\\\xe9' is not UTF-8"),
    ("a.csv", CSV, {"encoding": "ascii"}, ", line 3: 'ascii' codec"),
    ("a.csv", CSV, {"keys": "integer"}, ", line 2: the key 'cat' is not a 64-bit integer"),
    ("a.csv", CSV, {"key_column": "name"}, ": there is no column 'name'"),
    ("a.csv", "a,0,1\nb,2,3\n", {}, ", line 1: the line could be a row or numbered column names"),
    ("a.csv", "id,d0,d2\n1,0.5,0.5\n", {}, ": the numbered columns 'd' skip or repeat a number"),
    ("a.csv", "id,x,x\n1,0.5,0.5\n", {}, ": two columns are called 'x'"),
    ("a.csv", ",item,x\n0,7,0.5\n", {}, ": the key could be any of the columns '', 'item'"),
    ("a.csv", ",0,1,label\n7,0.5,0.5,1\n", {}, ": the key could be any of the columns '', 'label'"),
    ("a.csv", "id,x\n7,0.5\nTotal,0.5\n", {}, ", line 3: the keys are numbers, but 'Total'"),
    ("a.csv", "id;x\n7;0,5\n1\xa0013;2\n", {}, ", line 3: the keys are numbers, but '1"),
    ("a.csv", "x,y\n0.5,0.25\n", {}, ": no column holds keys"),
    ("a.tsv", "0.5\t0.25\n", {}, ", line 1: the keys are numbers, but '0.5'"),
    ("a.csv", "\n \n", {}, ": the file is empty"),
    ("a.vec", "3 2\n" + GLOVE, {}, ", line 1: the header declares 3 rows and the file has 2"),
    ("a.vec", "1 2\n" + GLOVE, {}, ", line 1: the header declares 1 rows and the file has 2"),
    ("a.vec", "2 8193\n" + GLOVE, {}, ", line 1: a vector has 8193 values"),
    ("a.txt", GLOVE + "dog 1\n", {}, ", line 3: the line has 1 values after its key, not 2"),
    ("a.txt", "dog 1 2 3\n" + GLOVE, {}, ", line 1: either the line has more than 2 values"),
    ("a.txt", GLOVE, {"format": "word2vec"}, ", line 1: a word2vec file starts with"),
    ("a.txt.gz", gzip.compress(GLOVE.encode())[:-9], {}, ": the file is cut short or damaged"),
    ("a.txt", b"a" * 9_000_000, {}, ", line 1: the line is over"),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"), WRONG, ids=[case[3] for case in WRONG]
)
def test_wrong_and_ambiguous_files_name_the_line_and_cause(save, name, content, options, message):
    assert refusal(save(name, content), **options).startswith(message)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (CSV.encode("cp1252"), {"encoding": "cp1252"}, PETS),
        ("made 1 May,2024,x\n" + CSV, {"skip_lines": 1}, PETS),
        (CSV.replace(",", ":"), {"delimiter": ":"}, PETS),
        ("a,0,1\nb,2,3\n", {"header": True}, [(b"b", [2, 3])]),
        ("a,0,1\n", {"header": False}, [(b"a", [0, 1])]),
        ("0.5,a,0.25\n", {"key_column": "2"}, [(b"a", [0.5, 0.25])]),
        (CSV, {"vector_columns": ["y"]}, [(key, vector[1:]) for key, vector in PETS]),
        ("id,a0,a1,b0,b1\n7,1,2,3,4\n", {"vector_columns": ["b"]}, [(7, [3, 4])]),
        ('"a,0.5\nb",1.5\n', {"quoted": False}, [(b'"a', [0.5]), (b'b"', [1.5])]),
        ("0.5,2\n1.5,3\n", {"keys": "row"}, [(0, [0.5, 2]), (1, [1.5, 3])]),
        (
            "route 66 0.5\na 1\nb 2",
            {"format": "glove", "spaced_words": True},
            [(b"route 66", [0.5]), (b"a", [1]), (b"b", [2])],
        ),
    ],
)
def test_options_settle_what_a_file_leaves_open(save, content, options, expected):
    assert rows(save("a.csv", content), **options) == expected


def test_what_is_passed_over_is_noted(save):
    reader = VectorReader(save("a.csv", "Pets\nid,d0,d1,age,\n7,0.5,0.5,3,\n"))
    assert reader.notes == [
        "line 1 is taken for a title and not read",
        "column 5 is empty and not read",
        "columns not read: 'age'",
    ]


def test_words_keep_their_bytes(save):
    words = [b"a", b". . .", b"\xff\xfe", b"2024", b'"', "\N{NO-BREAK SPACE}".encode()]
    path = save("a.txt", b"".join(word + b" 0.5 2\n" for word in words))
    assert rows(path) == [(word, [0.5, 2]) for word in words]


def test_only_an_export_loses_its_apostrophes(save):
    assert rows(save("a.csv", "word,x\n'=a,1\n the,2\n")) == [(b"'=a", [1]), (b" the", [2])]


@pytest.mark.parametrize("separator", [",", " "])
def test_integer_keys_keep_all_64_bits(save, separator):
    ids = [0, -1, -(2**63), 2**53 + 1, 2**63 - 1, 2**63 + 1, 2**64 - 2]
    path = save("a.txt", "".join(f"{key}{separator}0.5\n" for key in ids))
    assert read(path)["id"].to_pylist() == [*ids[:5], -(2**63) + 1, -2]


@pytest.mark.parametrize("key", ["007", "+7", "7.0"])
def test_another_spelling_of_an_integer_is_not_guessed_at(save, key):
    path = save("a.txt", f"1 0.5\n{key} 0.5\n")
    assert refusal(path).startswith(f", line 2: the keys are numbers, but '{key}'")
    assert read(path, keys="integer")["id"].to_pylist() == [1, 7]
    assert read(path, keys="word")["word"].to_pylist() == [b"1", key.encode()]


@pytest.mark.parametrize("key", [2**64, -(2**63) - 1, 10**30, "1.2E+18", "0x10"])
def test_keys_that_are_not_64_bit_integers(save, key):
    assert "not a 64-bit integer" in refusal(save("a.txt", f"{key} 0.5\n"), keys="integer")


@pytest.mark.usefixtures("small_chunks")
def test_one_late_word_makes_every_key_a_word(save):
    keys = ["007", *map(str, range(100)), "</s>"]
    table = read(save("a.txt", "".join(f"{key} 0.5\n" for key in keys)))
    assert table.column_names == ["position", "word", "vector"]
    assert table["word"].to_pylist() == [key.encode() for key in keys]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_positions_count_blank_lines_and_lines_inside_quotes(save, encoding):
    text = "word,x\n" + "".join(f'"é\r\n""{n}",{n}.5\n\n' for n in range(40))
    path = save("a.csv", text.encode(encoding))
    assert read(path)["position"].to_pylist() == list(range(2, 122, 3))
    assert rows(path) == [(f'é\r\n"{n}'.encode(), [n + 0.5]) for n in range(40)]


@pytest.mark.parametrize("space", ["\x1d", "\x85", "\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE}"])
def test_a_line_of_other_white_space_is_named(save, space):
    path = save("a.csv", CSV.replace("\ncafé", f"\n{space}\ncafé"))
    assert "line 3: the line has 1 cells, not 3" in refusal(path)
    assert "only white space" in refusal(save("b.csv", f"{space}\n"), header=False)


def test_text_is_rounded_once(save):
    # Just above the midpoint of two float32 values, and rounded onto it by float64.
    text = "1.00000005960464477539062500001"
    path = save("a.txt", f"a {text}\n")
    assert rows(path) == [(b"a", [1 + 2**-23])]
    assert np.float32(float(text)) == 1
    assert rows(path, dtype="float64") == [(b"a", [float(text)])]


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"keys": "x"}, {"format": "x"}, {"delimiter": "ab"}, {"encoding": "x"}],
)
def test_bad_arguments(save, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        VectorReader(save("a.csv", CSV), **options)
