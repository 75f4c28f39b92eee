"""`dtype: json` through a real server: `Client`, the bare protocols, and `remote` modules."""

import json

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from support.inference import triton_inputs
from support.servers import Server, write_pipeline
from tritonclient.utils import InferenceServerException

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb

DOCS = """
    mode: serial
    inputs:
      x: {dtype: json, optional: true}
      many: {dtype: json, sequence: true, optional: true}
    modules:
      echo: {python: stages.py:echo, inputs: {x: inputs.x}, outputs: {y: {dtype: json}}}
    outputs: {y: echo.y, many: inputs.many}
"""
# As another server would offer it: one text, with an axis.
TEXT = """
    mode: serial
    inputs: {x: {dtype: bytes, shape: [1]}}
    modules:
      echo:
        python: stages.py:echo
        inputs: {x: inputs.x}
        outputs: {y: {dtype: bytes, shape: [1]}}
    outputs: {y: echo.y}
"""
VALUE = {"猫": [1, 2.0, None, 2**70], "ok": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("json")
    with Server(write_pipeline(folder, "docs", DOCS), write_pipeline(folder, "text", TEXT)) as it:
        yield it


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client


def ask(client, array):
    return client.infer("docs", triton_inputs(x=array), outputs=[triton.InferRequestedOutput("y")])


@pytest.mark.parametrize("value", [VALUE, [], "text", 0, [VALUE] * 5000], ids=range(5))
def test_client(server, value):
    docs = server.client().pipeline("docs")
    request = {"x": value, "many": [value, None]}
    expected = repr({"y": value, "many": [value, None]})
    assert repr(docs.infer(request)) == repr(next(docs.map([request]))) == expected


def test_the_native_protocol_carries_text(server):
    def infer(**fields):
        request = pb.RunRequest(pipeline="docs", inputs=[pb.Tensor(name="x", **fields)])
        return server.stub().Infer(request).outputs

    (y,) = infer(dtype="json", strings=[json.dumps(VALUE, indent=1)])
    assert (y.dtype, y.shape, json.loads(*y.strings)) == ("json", [], VALUE)
    assert not infer(dtype="json", strings=[" null "])
    for cause, fields in {
        "must be json, but is string": {"dtype": "string", "strings": ["{}"]},
        "must be json, but is a sequence": {"sequence": pb.Sequence()},
        "must be a scalar": {"dtype": "json", "shape": [2], "strings": ["1", "2"]},
        "not valid JSON": {"dtype": "json", "strings": ["{"]},
        "nested more than 64 deep": {"dtype": "json", "strings": ["[" * 100_000]},
    }.items():
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*input 'x' .*{cause}"):
            infer(**fields)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_tritonclient(client, shape):
    (port,) = client.get_model_metadata("docs").inputs
    assert (port.name, port.datatype) == ("x", "BYTES")
    reply = ask(client, np.full(shape, json.dumps(VALUE).encode(), object))
    assert json.loads(reply.as_numpy("y").item()) == VALUE


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([b"1", b"2"], object), r"one element of BYTES, not BYTES \[2\]"),
        (np.array([1], np.int32), "one element of BYTES, not INT32"),
        (np.array([b"words"], object), "not valid JSON"),
    ],
)
def test_tritonclient_is_told_the_cause(client, array, cause):
    with pytest.raises(InferenceServerException, match=cause):
        ask(client, array)


@pytest.mark.parametrize(
    ("model", "inputs", "declared"),
    [("docs", {}, {}), ("text", {"dtype": "json"}, {"outputs": {"y": {"dtype": "json"}}})],
)
def test_a_remote_module(server, tmp_path, model, inputs, declared):
    far = {"remote": {"target": server.target, "model": model}, "inputs": {"x": "inputs.x"}}
    config = {"inputs": {"x": inputs}, "modules": {"far": far | declared}, "outputs": ["far.y"]}
    path = write_pipeline(tmp_path, "caller", json.dumps(config))
    with stagewise.Pipeline(path, mode="serial") as pipeline:
        assert repr(pipeline.infer({"x": VALUE})["0"]) == repr(VALUE)
