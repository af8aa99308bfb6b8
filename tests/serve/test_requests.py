"""What one server answers: to Triton's own client, and to requests that are wrong."""

import gzip
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import emberstore as es
from tests.serve.support import serving, tensor
from tests.support import EDGE_IDS, files_in

pytestmark = pytest.mark.slow

IDS = np.array([*EDGE_IDS, *range(10, 500)])
VECTORS = np.random.default_rng(0).standard_normal((len(IDS), 8), np.float32)
INFER = "/v2/models/items/infer"
TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with es.Store(folder := tmp_path_factory.mktemp("served")) as store:
        store.table("items", 8).assign(IDS, VECTORS)
        store.table("spilled.v2", 8, capacity=20, dtype="float64").assign(IDS, VECTORS)
        store.table("wide", 4096)
        store.table("tiled", 256).assign(IDS, np.tile(VECTORS, 32))
        store.commit(step=2**53 + 1)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    before = files_in(folder)
    limits = "--max-body", "64KiB", "--max-ids", 1000, "--max-result", "1MiB"
    with serving(folder, *limits, token=TOKEN) as server:
        yield server
    assert server.process.returncode == 0
    assert files_in(folder) == before


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def ids_of(data, shape=None, **more):
    shape = [len(data)] if shape is None else shape
    return {"name": "ids", "datatype": "INT64", "shape": shape, "data": data} | more


@pytest.mark.parametrize("model", ["items", "spilled.v2"])
@pytest.mark.parametrize("binary", [True, False])
def test_lookups_give_the_same_bits_as_json_and_as_binary(server, client, model, binary):
    ids = np.append(IDS, [7, 2**53 + 2, 10]).reshape(2, -1)
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("found", "vectors")]
    inputs = [tensor("ids", ids, binary=binary)]
    result = client.infer(model, inputs, "1", outputs, "née\n", headers=server.headers)
    expected = np.concatenate([VECTORS, np.zeros((2, 8)), VECTORS[IDS == 10]]).reshape(2, -1, 8)
    assert result.as_numpy("vectors").dtype == np.float32
    assert np.array_equal(result.as_numpy("vectors"), expected)
    assert np.array_equal(result.as_numpy("found"), np.isin(ids, IDS))
    response = result.get_response()
    assert (response["id"], response["parameters"]["step"]) == ("née\n", 2**53 + 1)


@pytest.mark.parametrize("count", [0, 500, 900])
def test_an_answer_is_whole_whether_it_is_sent_in_one_part_or_several(server, client, count):
    places = np.arange(count) % len(IDS)
    for _ in range(2):  # A wrong length would spoil the connection's next answer.
        result = client.infer("tiled", [tensor("ids", IDS[places])], headers=server.headers)
        assert np.array_equal(result.as_numpy("vectors").ravel(), np.tile(VECTORS, 32)[places].flat)
        assert result.as_numpy("found").tolist() == [True] * count


@pytest.mark.parametrize("mode", [None, "sum", "mean", "sqrtn"])
@pytest.mark.parametrize("binary", [True, False])
def test_bags_are_pooled(server, client, mode, binary):
    weights = np.array([1, 2, 0.5, 3], np.float32)
    inputs = [
        tensor("weights", weights, "FP32", binary=binary),
        tensor("ids", [*IDS[:3], 7]),
        tensor("offsets", [0, 2, 2, 4], binary=binary),
    ]
    result = client.infer(
        "items", inputs, parameters=mode and {"mode": mode}, headers=server.headers
    )
    sums = [VECTORS[0] + 2 * VECTORS[1], np.zeros(8), 0.5 * VECTORS[2]]
    divisors = {"mean": [3, 1, 3.5], "sqrtn": np.sqrt([5, 1, 9.25])}.get(mode, [1, 1, 1])
    assert np.allclose(result.as_numpy("vectors"), sums / np.array(divisors)[:, None], atol=1e-6)
    assert result.as_numpy("found").tolist() == [True, True, True, False]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(
    ("ids", "datatype", "rows"),
    [([], "INT64", []), ([2**64 - 1], "UINT64", [1]), ([-2], "INT32", [2])],
)
def test_other_forms_of_request(server, client, compression, ids, datatype, rows):
    options = {"headers": server.headers, "request_compression_algorithm": compression}
    result = client.infer("items", [tensor("ids", ids, datatype)], **options)
    assert np.array_equal(result.as_numpy("vectors"), VECTORS[rows])


def test_json_ids_may_be_nested_or_in_strings(server):
    data = [[str(2**53 + 1), 2**53], [-(2**63), str(2**63 - 1)]]
    status, text = server.request(INFER, {"inputs": [ids_of(data, [2, 2])], "outputs": None})
    vectors, found = json.loads(text)["outputs"]
    assert (status, vectors["shape"], found["data"]) == (200, [2, 2, 8], [True] * 4)
    assert np.array_equal(np.float32(vectors["data"]), VECTORS[[6, 5, 3, 4]].reshape(-1))


def test_the_client_can_ask_what_is_served(server, client):
    auth = {"headers": server.headers}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("items", **auth)
    assert not client.is_model_ready("items", "2", **auth)
    assert not client.is_model_ready("users", **auth)
    assert client.get_server_metadata(**auth)["version"] == es.__version__
    assert [m["name"] for m in client.get_model_repository_index(**auth)] == [
        "items",
        "spilled.v2",
        "wide",
        "tiled",
    ]
    assert client.get_model_metadata("wide", **auth)["outputs"] == [
        {"name": "vectors", "datatype": "FP32", "shape": [-1, 4096]},
        {"name": "found", "datatype": "BOOL", "shape": [-1]},
    ]
    assert [t["optional"] for t in client.get_model_config("wide", **auth)["input"]] == [
        False,
        True,
        True,
    ]
    with pytest.raises(InferenceServerException, match="only looks up"):
        client.unload_model("items", **auth)
    with pytest.raises(InferenceServerException, match=r"404.*no table 'users'.*items"):
        client.infer("users", [tensor("ids", [1])], **auth)


@pytest.mark.parametrize("path", [INFER, "/metrics", "/v2", "/v2/models/items", "/nothing"])
@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"])
def test_all_but_the_probes_needs_the_token(server, path, given):
    body = {"inputs": [ids_of([1])]} if path == INFER else None
    status, text = server.request(path, body, {"Authorization": given})
    assert (status, "token" in text, TOKEN in text) == (401, True, False)


OFFSETS = ids_of([0, 1], name="offsets")
WEIGHTS = ids_of([1e300], name="weights", datatype="FP32")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 400, "not JSON"),
        ("[" * 5000, 400, "not JSON"),
        ("[]", 400, "must be an object"),
        ({}, 400, "inputs must be an array"),
        ({"inputs": []}, 400, "ids is missing"),
        ({"inputs": [5]}, 400, "expected an object"),
        ({"inputs": [ids_of([1], name="id")]}, 400, "not 'id'"),
        ({"inputs": [ids_of([1])] * 2}, 400, "each once"),
        ({"inputs": [ids_of([1], datatype="FP64")]}, 400, "must be INT64"),
        *(
            ({"inputs": [ids_of([odd])]}, 400, "must be integers")
            for odd in (1.0, True, None, "1e3", 2**64)
        ),
        ({"inputs": [ids_of([1, [2]])]}, 400, "must be integers"),
        ({"inputs": [ids_of([2**63])]}, 400, "outside INT64"),
        ({"inputs": [ids_of([-1], datatype="UINT64")]}, 400, "outside UINT64"),
        ({"inputs": [ids_of([1], [2])]}, 400, "1 values, but its shape has 2"),
        *(({"inputs": [ids_of([1], odd)]}, 400, "shape of ids") for odd in ([-1], [1.0], [1] * 9)),
        ({"inputs": [ids_of([], [1], parameters={"binary_data_size": 8})]}, 400, "has 0 left"),
        ({"inputs": [ids_of([1])], "outputs": [{"name": "x"}]}, 400, "not 'x'"),
        ({"inputs": [ids_of([1])], "id": 5}, 400, "id must be a string"),
        ({"inputs": [ids_of([1])], "parameters": {"mode": "sum"}}, 400, "need the input offsets"),
        ({"inputs": [ids_of([1]), OFFSETS], "parameters": {"mode": "max"}}, 400, "mode must be"),
        ({"inputs": [ids_of([1, 2]), OFFSETS]}, 400, "offsets[1] is 1"),
        ({"inputs": [ids_of([1]), OFFSETS, WEIGHTS]}, 400, "must be finite"),
        ({"inputs": [ids_of([1]), OFFSETS, WEIGHTS | {"data": ["1"]}]}, 400, "must be numbers"),
        *(({"inputs": [ids_of([], odd)]}, 413, "--max-ids") for odd in ([1001], [2**62, 0])),
        (" " * (2**16 + 1), 413, "--max-body"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_wrong_request_is_told_the_cause(server, body, status, cause):
    answer = server.request(INFER, body)
    assert answer[0] == status
    assert cause in json.loads(answer[1])["error"]


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({"Content-Length": 10**12}, b"", 413, "--max-body"),  # it does not wait for the body
        ({}, iter([b" " * 2**15] * 3), 413, "--max-body"),
        ({"Content-Encoding": "gzip"}, gzip.compress(b" " * 2**20), 413, "--max-body"),
        ({"Content-Encoding": "gzip"}, b"{}", 400, "not whole gzip"),
        ({"Content-Encoding": "br"}, b"{}", 415, "gzip or deflate"),
        *(({"Inference-Header-Content-Length": n}, b"{}", 400, "body's 2") for n in (3, -1, "x")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_body_is_told_the_cause(server, headers, body, status, cause):
    answer = server.request(INFER, body, headers)
    assert (answer[0], cause in answer[1]) == (status, True)


def test_a_result_is_limited_by_its_bytes(server, client):
    outputs = [triton.InferRequestedOutput("vectors")]
    result = client.infer(
        "wide", [tensor("ids", IDS[:64])], outputs=outputs, headers=server.headers
    )
    assert result.as_numpy("vectors").nbytes == 2**20
    with pytest.raises(InferenceServerException, match=r"413.*--max-result"):
        client.infer("wide", [tensor("ids", IDS[:65])], outputs=outputs, headers=server.headers)
    status, text = server.request("/v2/models/wide/infer", {"inputs": [ids_of([1] * 17)]})
    assert (status, "for binary data" in text) == (413, True)


def test_metrics_count_the_requests(server):
    before = server.metrics()
    for model, data in (("items", [10, 10, 11, 7]), ("items", [0.5]), ("made-up", [1])):
        server.request(f"/v2/models/{model}/infer", {"inputs": [ids_of(data)]})
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert {name: more for name, more in grown.items() if more and "_total" in name} == {
        "hits_total items": 2,
        "misses_total items": 1,
        "unknown_ids_total items": 1,
        "requests_total 200 items": 1,
        "requests_total 400 items": 1,
        "requests_total 404 ": 1,
    }
    assert grown["request_seconds_count items"] == 1
    assert (after["rows items"], after["cached_rows spilled.v2"]) == (len(IDS), 20)
    assert (after["step"], after["commit"]) == (2**53, 1)
    assert after["disk_bytes items"] > VECTORS.nbytes
    assert {"commit_age_seconds", "hit_rate items", "disk_reads_total items"} <= after.keys()
