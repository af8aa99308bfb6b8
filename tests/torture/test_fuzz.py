import numpy as np
import pytest

from emberstore.format.exchange import convert, formats
from torture import fuzz
from torture.damaging import fuzz_vectors, watched
from torture.trials import Broken


def test_seeded_mutations_are_read_or_refused(tmp_path):
    outcomes = watched.in_child(fuzz.each_trial, tmp_path, 15, seed=0)
    assert outcomes.total() == 15 * len(fuzz.TARGETS)
    refused = {name.split(": ")[0] for name in outcomes if not name.endswith(": read")}
    assert refused == set(fuzz.TARGETS)


def test_another_exception_or_a_bad_vector_fails(tmp_path, monkeypatch):
    target = fuzz.TARGETS["npy"](tmp_path)
    data = fuzz_vectors.npy_bytes(np.full((2, 2), np.nan))
    assert target.outcome(data) == "VectorFileError"
    monkeypatch.setattr(convert, "first", lambda _: None)
    with pytest.raises(Broken, match="not finite"):
        target.outcome(data)
    monkeypatch.setitem(formats.FORMATS, "npy", formats.Format(lambda *_: {}["frame"], "stream"))
    with pytest.raises(KeyError):
        target.outcome(data)


def npy(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + bytes(48)


def npy_of(dtype, shape="(4, 3)"):
    return npy(f"{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}}}")


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(npy_of("'M8[s/0]'"), id="a division by zero"),
        pytest.param(npy_of(r"'M8[s\x2f0]'"), id="the same, escaped"),
        pytest.param(npy_of("()"), id="an empty dtype"),
        pytest.param(npy_of("'<f4'", f"(0x{'f' * 5000}, 3)"), id="a number too long to print"),
        pytest.param(npy("-" * 5000 + "1"), id="a deep expression"),
    ],
)
def test_npy_headers_that_once_failed(tmp_path, data):
    assert fuzz.TARGETS["npy"](tmp_path).outcome(data) == "VectorFileError"


def test_a_setting_too_large_for_a_float(tmp_path):
    target = fuzz.TARGETS["exported settings"](tmp_path)
    assert target.outcome(target.seeds[0].replace(b"0.1", b"1" * 400)) == "VectorFileError"
