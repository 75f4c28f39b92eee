"""The protocol's REST form, through tritonclient's HTTP client and as bare JSON."""

import json

import ml_dtypes
import numpy as np
import pytest
import requests
import tritonclient.http as triton
from support.inference import MODELS
from support.servers import Server, write_pipeline
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def connect(server):
    return triton.InferenceServerClient(server.rest_url.removeprefix("http://"))


@pytest.fixture(scope="module")
def client(models_server):
    with connect(models_server) as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in arrays.items()
    ]


def refusal(call, *args, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*args, **options)
    return f"{caught.value.status()}: {caught.value.message()}"


def post(server, path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body)
    return requests.post(f"{server.rest_url}/v2/{path}", data, headers=headers, timeout=60)


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    return [json.loads(text.removeprefix("data: ")) for text in reply.text.split("\n\n")[:-1]]


def test_health_metadata_and_configuration(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("scale", "1")
    assert not client.is_model_ready("scale", "2") and not client.is_model_ready("scales")
    extensions = client.get_server_metadata()["extensions"]
    assert {"binary_tensor_data", "generate"} <= set(extensions)
    assert "system_shared_memory" not in extensions
    x = {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
    assert client.get_model_metadata("scale", "1")["inputs"][0] == x
    config = client.get_model_config("scale")
    note = {"name": "note", "data_type": "TYPE_STRING", "dims": [1], "optional": True}
    assert config["input"][1] == note
    assert config["max_batch_size"] == 0 and "sequence_batching" not in config
    assert refusal(client.get_model_metadata, "scales").startswith("404: there is no pipeline")


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back(client, binary):
    arrays = [np.array([True, False]), np.array([0.1, np.nan, -np.inf], "f4"), np.array(0.1)]
    arrays += [np.zeros((2, 0), "i4"), np.arange(30_000, dtype="f4").reshape(-1, 3)]
    for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        arrays.append(np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype))
    arrays.append(np.array([1.5, -2], "f2"))
    for x in arrays:
        wanted = [triton.InferRequestedOutput("y", binary)]
        y = client.infer("echo", inputs(binary, x=x), outputs=wanted).as_numpy("y")
        np.testing.assert_array_equal(y, x, strict=True)


def test_bfloat16_as_json(models_server):
    x = {"name": "x", "datatype": "BF16", "shape": [2], "data": [1.5, "NaN"]}
    assert post(models_server, "models/echo/infer", {"inputs": [x]}).json()["outputs"] == [
        x | {"name": "y"}
    ]
    asked = {"inputs": [x], "parameters": {"binary_data_output": True}}
    raw = post(models_server, "models/echo/infer", asked).content[-4:]
    assert np.frombuffer(raw, ml_dtypes.bfloat16)[0] == 1.5


def test_json_and_binary_tensors_mix_and_keep_their_order(client):
    given = inputs(False, note=np.array(["é"], object)) + inputs(x=X)
    wanted = [triton.InferRequestedOutput(n, n != "note") for n in ("x", "note", "y")]
    result = client.infer("scale", given, outputs=wanted, request_id="r1")
    reply = result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "scale", "1")
    assert [output["name"] for output in reply["outputs"]] == ["x", "note", "y"]
    assert result.get_output("note")["data"] == ["é"]
    assert np.array_equal(result.as_numpy("x"), X) and np.array_equal(result.as_numpy("y"), 2 * X)


@pytest.mark.parametrize("way", ["gzip", "deflate"])
def test_compression(client, way):
    options = {"request_compression_algorithm": way, "response_compression_algorithm": way}
    assert np.array_equal(client.infer("scale", inputs(x=X), **options).as_numpy("y"), 2 * X)


def test_failures_have_their_status_and_cause(client):
    assert refusal(client.infer, "scale", inputs(x=X.astype("f8"))).startswith("400: input 'x'")
    assert refusal(client.infer, "scale", inputs(x=X), model_version="2").startswith("404")
    assert refusal(client.infer, "scale", inputs(x=-X)).startswith("500: module 'scale' raised")
    assert refusal(client.infer, "echo", inputs(x=X), timeout=1).startswith("504")
    top = [triton.InferRequestedOutput("y", class_count=2)]
    assert "classification" in refusal(client.infer, "scale", inputs(x=X), outputs=top)
    blob, as_json = inputs(x=np.array([b"\xff"], object)), [triton.InferRequestedOutput("y", False)]
    assert "is not UTF-8" in refusal(client.infer, "echo", blob, outputs=as_json)
    assert client.infer("echo", blob).as_numpy("y").tolist() == [b"\xff"]
    assert "--allow-shared-memory" in refusal(client.register_system_shared_memory, "a", "/a", 8)


@pytest.mark.parametrize(
    ("changes", "tail", "expected"),
    [
        ({"data": [1, 2, 3]}, b"", "does not fit its shape"),
        ({"data": [[1, 2]], "shape": [2, 1]}, b"", "does not fit its shape"),
        ({"data": [[1], 2]}, b"", "uneven"),
        ({"data": [1, None]}, b"", "null"),
        ({"data": [1, 2.5]}, b"", "input 'x'"),
        ({"data": [1, 300]}, b"", "input 'x'"),
        ({"data": [1, "2"]}, b"", "input 'x'"),
        ({"data": [1, 1e39], "datatype": "FP32"}, b"", "input 'x'"),
        ({"data": ["a", 1], "datatype": "BYTES"}, b"", "must be strings"),
        ({"data": ["a", "\ud800"], "datatype": "BYTES"}, b"", "surrogate"),
        ({"name": "\ud800"}, b"", "not Unicode"),
        ({"datatype": "INT7"}, b"", "datatype 'INT7'"),
        ({"shape": [-2]}, b"", "negative"),
        ({"shape": "2"}, b"", "shape"),
        ({"data": None}, b"", "exactly one of"),
        ({"parameters": {"binary_data_size": 2}}, b"ab", "exactly one of"),
        ({}, b"ab", "2 bytes of the body belong to no input"),
        ({"data": None, "parameters": {"binary_data_size": 3}}, b"ab", "2 bytes are left"),
        ({"data": None, "parameters": {"binary_data_size": -1}}, b"ab", "2 bytes are left"),
        ({"data": None, "parameters": {"binary_data_size": 1}}, b"a", "takes 2"),
        ({"data": None, "parameters": {"binary_data_size": 0}, "shape": [2**70]}, b"", "64 bits"),
    ],
)
def test_a_bad_tensor_is_refused(models_server, changes, tail, expected):
    x = {"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2]} | changes
    text = json.dumps({"inputs": [x]}).encode()
    length = {"Inference-Header-Content-Length": str(len(text))}
    reply = post(models_server, "models/echo/infer", text + tail, **length)
    assert reply.status_code == 400 and expected in reply.json()["error"]


def test_a_bad_body_is_refused(models_server):
    deep = b'{"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], "data": %b1%b}]}'
    bodies = [b"[]", b"\xff", b"[" * 100_000, b"[" + b"0," * 5_000_001, b'{"\\ud800": 1, "x": 1']
    bodies += [deep % (b"[" * 100, b"]" * 100), b'{"inputs": [], "inputs": []}']
    for body in bodies:
        for path in ("models/echo/infer", "models/echo/generate", "repository/index"):
            if path != "repository/index" or b"data" not in body:
                assert post(models_server, path, body).status_code in (400, 413), (path, body[:30])
    for length in ("99", "-1", "x"):
        header = {"Inference-Header-Content-Length": length}
        assert (
            "up to the body's 2" in post(models_server, "models/echo/infer", b"{}", **header).text
        )


def test_statistics_and_the_repository(client):
    def count():
        return client.get_inference_statistics("scale")["model_stats"][0]["inference_count"]

    def state():
        return {m["name"]: m["state"] for m in client.get_model_repository_index()}["spare"]

    before = count()
    client.infer("scale", inputs(x=X))
    assert count() == before + 1
    assert "echo" in [model["name"] for model in client.get_inference_statistics()["model_stats"]]
    assert "own files" in refusal(client.load_model, "spare", config="{}")
    client.load_model("spare")
    assert state() == "READY"
    client.unload_model("spare")
    assert state() == "UNAVAILABLE"
    assert client.get_system_shared_memory_status() == client.get_cuda_shared_memory_status() == []
    client.unregister_cuda_shared_memory()


def test_requests_with_the_same_json_are_each_read_and_checked(tmp_path):
    (tmp_path / "minus.py").write_text("def minus(a, b):\n    return a - b\n")

    def write(dtype):
        ports = {"a": {"dtype": dtype}, "b": {"dtype": dtype}, "flag": {"optional": True}}
        minus = {"python": "minus.py:minus", "inputs": {"a": "inputs.a", "b": "inputs.b"}}
        outputs = {"y": "m.y", "flag": "inputs.flag"}
        config = {"inputs": ports, "modules": {"m": minus | {"outputs": ["y"]}}, "outputs": outputs}
        return write_pipeline(tmp_path, "minus", json.dumps(config))

    def send(tail, *tensors):
        given = [
            {"name": name, "datatype": datatype, "shape": [count]}
            | {"parameters": {"binary_data_size": count}}
            for name, datatype, count in (("b", "INT8", 1), ("a", "INT8", 2), *tensors)
        ]
        text = json.dumps({"inputs": given, "outputs": [{"name": "y"}]}).encode()
        length = {"Inference-Header-Content-Length": str(len(text))}
        reply = post(server, "models/minus/infer", text + bytes(tail), **length).json()
        return reply.get("error") or reply["outputs"][0]["data"]

    with Server(write("int8"), "--rest-port", "0") as server, connect(server) as client:
        assert [send([n, 10 * n, 20 * n]) for n in (1, 2, 3)] == [[9, 19], [18, 38], [27, 57]]
        assert "bytes are left" in send([1, 2])
        assert "belong to no input" in send([1, 2, 3, 4])
        assert send([1, 2, 3, 1], ("flag", "BOOL", 1)) == [1, 2]
        assert "other than 0 and 1" in send([1, 2, 3, 7], ("flag", "BOOL", 1))
        write("uint8")
        client.load_model("minus")
        assert "must be uint8" in send([1, 2, 3])


def test_tokens_on_a_model_whose_name_has_a_slash(tmp_path):
    path = write_pipeline(tmp_path, "scale", MODELS["scale"])
    path.write_text(path.read_text() + "\nname: team/scale\n")
    flags = ("--rest-port", "0", "--token", "user", "--admin-token", "admin")
    name = "team/scale"
    with Server(path, *flags) as server, connect(server) as client:
        user, admin = ({"authorization": f"Bearer {name}"} for name in ("user", "admin"))
        assert client.is_server_ready() and client.is_model_ready(name)
        assert refusal(client.infer, name, inputs(x=X)).startswith("401")
        assert refusal(client.get_model_config, name).startswith("401")
        assert np.array_equal(client.infer(name, inputs(x=X), headers=user).as_numpy("x"), X)
        assert refusal(client.load_model, name, user).startswith("403")
        assert refusal(client.unload_model, name, user).startswith("403")
        assert client.get_model_metadata(name, "1", user)["name"] == name
        client.unload_model(name, admin)
        assert not client.is_model_ready(name)


def test_sequences(streams_server):
    with connect(streams_server) as client:

        def add(x, name, **marks):
            result = client.infer("sum", inputs(x=np.array([x])), sequence_id=name, **marks)
            return result.as_numpy("y").item()

        assert [add(1, 71, sequence_start=True), add(10, "b71", sequence_start=True)] == [1, 10]
        assert [add(2, 71, sequence_end=True), add(20, "b71", sequence_end=True)] == [3, 30]
        assert refusal(add, 1, 71).startswith("404")
        assert "call generate_stream" in refusal(client.infer, "count", inputs(x=np.array([1])))


def test_generate(models_server):
    asked = {"x": [1, 2, 3, 4], "id": "g", "parameters": {"note": "hi", "stream": False}}
    head = {"id": "g", "model_name": "scale", "model_version": "1"}
    expected = head | {"y": [2, 4, 6, 8], "x": [1, 2, 3, 4], "note": "hi"}
    assert post(models_server, "models/scale/generate", asked).json() == expected
    assert events(post(models_server, "models/scale/versions/1/generate_stream", asked)) == [
        expected
    ]
    assert post(models_server, "models/echo/generate", {"x": [1, 2.5]}).json()["y"] == [1, 2.5]
    assert "does not fit" in post(models_server, "models/scale/generate", {"x": [1, 2, 3]}).text
    assert "'z' is no input" in post(models_server, "models/scale/generate", {"z": [1]}).text
    assert post(models_server, "models/fail/generate_stream", {"text": "no"}).status_code == 500


def test_generate_stream(streams_server):
    counted = events(post(streams_server, "models/count/generate_stream", {"x": 100}))
    assert [event["y"] for event in counted] == list(range(100))
    assert events(post(streams_server, "models/count/generate_stream", {"x": 0})) == []
    *chunks, last = events(post(streams_server, "models/spoilt/generate_stream", {"x": -2}))
    assert [chunk["y"] for chunk in chunks] == [0, 1] and "no 2" in last["error"]
    assert post(streams_server, "models/count/generate", {"x": 1}).status_code == 400
