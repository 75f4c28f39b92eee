"""The real tritonclient against a real server."""

import asyncio
import json
import os
import queue
import re
import shutil
import subprocess

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from support.inference import MODELS, triton_inputs
from support.servers import Door, Server, write_pipeline
from support.waiting import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def client(models_server):
    with triton.InferenceServerClient(models_server.target) as client:
        yield client


@pytest.fixture(scope="module")
def stub(models_server):
    return service_pb2_grpc.GRPCInferenceServiceStub(models_server.channel())


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return f"{caught.value.status().removeprefix('StatusCode.')}: {caught.value.message()}"


def asking_for(*names):
    return [triton.InferRequestedOutput(name) for name in names]


def texts(*items):
    return np.array(items, object)


def key_of(door, key):
    return triton_inputs(key=np.array(door.request(key)["key"], object))


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("scale") and client.is_model_ready("scale", "1")
    assert not client.is_model_ready("scale", "2") and not client.is_model_ready("nothing")
    assert client.get_server_metadata().name == "stagewise"
    metadata = client.get_model_metadata("scale")
    found = [(port.name, port.datatype, port.shape) for port in metadata.inputs]
    assert found == [("x", "FP32", [-1, 4]), ("note", "BYTES", [1])]
    assert [port.name for port in metadata.outputs] == ["y", "note", "x"]
    config = client.get_model_config("scale", as_json=True)["config"]
    note = {"name": "note", "data_type": "TYPE_STRING", "dims": ["1"], "optional": True}
    assert config["input"][1] == note
    assert "did you mean 'scale'" in refusal(client.get_model_metadata, "scales")
    assert refusal(client.get_model_config, "scale", "2").startswith("NOT_FOUND")


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1024, 1024)])
def test_every_datatype_comes_back_unchanged(client, shape):
    dtypes = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    for dtype in dtypes.split():
        x = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
        y = client.infer("echo", triton_inputs(x=x)).as_numpy("y")
        np.testing.assert_array_equal(y, x, strict=True)


def test_bfloat16(stub):
    raw = np.array([1.5, -3], ml_dtypes.bfloat16).tobytes()
    request = service_pb2.ModelInferRequest(model_name="echo", raw_input_contents=[raw])
    request.inputs.add(name="x", datatype="BF16", shape=[2])
    reply = stub.ModelInfer(request)
    assert (reply.outputs[0].datatype, reply.raw_output_contents) == ("BF16", [raw])


def test_bytes_serve_string_and_bytes_inputs(client):
    inputs = triton_inputs(words=texts("straße", ""), blobs=texts(b"\xff\0", b"a" * 70_000))
    reply = client.infer("text", inputs, outputs=asking_for("words", "blobs"))
    assert reply.as_numpy("words").tolist() == [b"STRASSE", b""]
    assert reply.as_numpy("blobs").tolist() == [b"\0\xff", b"a" * 70_000]
    assert "output 'pieces' is a sequence" in refusal(client.infer, "text", inputs)
    inputs = triton_inputs(words=texts(b"\xff"), blobs=texts(b""))
    assert refusal(client.infer, "text", inputs, outputs=asking_for("words")) == (
        "INVALID_ARGUMENT: input 'words' must be string, but is not valid UTF-8"
    )


def test_outputs_come_as_asked_and_absent_ones_are_left_out(client):
    reply = client.infer("scale", triton_inputs(x=X)).get_response()
    assert [output.name for output in reply.outputs] == ["y", "x"]
    assert (reply.model_name, reply.model_version) == ("scale", "1")
    result = client.infer("scale", triton_inputs(x=X), outputs=asking_for("x", "note", "y"))
    assert [output.name for output in result.get_response().outputs] == ["x", "y"]
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X)


def test_an_id_is_echoed_and_never_deduplicated(client):
    for x in (X, X + 1):
        result = client.infer("scale", triton_inputs(x=x), request_id="même")
        assert result.get_response().id == "même"
        np.testing.assert_array_equal(result.as_numpy("y"), 2 * x)


def echo_request(raw=(), **tensor):
    request = service_pb2.ModelInferRequest(model_name="echo", raw_input_contents=raw)
    request.inputs.add(name="x", **tensor)
    return request


@pytest.mark.parametrize(
    ("datatype", "contents", "raw"),
    [
        ("BOOL", {"bool_contents": [True, False]}, b"\1\0"),
        ("INT8", {"int_contents": [-1, 2]}, b"\xff\2"),
        ("UINT64", {"uint64_contents": [2**64 - 1, 0]}, b"\xff" * 8 + bytes(8)),
        ("FP32", {"fp32_contents": [1.5, 2]}, np.float32([1.5, 2]).tobytes()),
        ("BYTES", {"bytes_contents": [b"ab", b""]}, b"\2\0\0\0ab\0\0\0\0"),
    ],
)
def test_typed_contents_are_answered_raw(stub, datatype, contents, raw):
    reply = stub.ModelInfer(echo_request(datatype=datatype, shape=[2], contents=contents))
    assert reply.raw_output_contents == [raw]


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ({"datatype": "FP33"}, "has datatype 'FP33'"),
        ({"raw": [b"abc"]}, "has 3 bytes, but int8 [2] takes 2"),
        ({"raw": [b"ab", b"cd"]}, "more entries of raw contents"),
        ({"raw": [b""], "shape": [-1]}, "negative size"),
        ({"raw": [b""], "shape": [2**62, 2**62, 0]}, "overflows"),
        ({}, "has 0 elements, but [2] takes 2"),
        ({"contents": {"int_contents": [1, 300]}}, "holds a number that INT8 cannot"),
        ({"contents": {"fp32_contents": [1, 2]}}, "belong in `int_contents`"),
        ({"datatype": "FP16"}, "belong in raw contents"),
        ({"datatype": "BYTES", "raw": [b"\xff\xff\xff\xffa"]}, "cut short in element 0"),
        ({"datatype": "BYTES", "raw": [bytes(6)]}, "cut short in element 1"),
        ({"datatype": "BYTES", "raw": [bytes(12)]}, "bytes left over"),
        ({"datatype": "BYTES", "raw": [bytes(4)], "shape": [2**40]}, "has 1 elements"),
    ],
)
def test_a_malformed_tensor_is_refused_with_the_cause(stub, tensor, expected):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(echo_request(**{"datatype": "INT8", "shape": [2]} | tensor))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert expected in caught.value.details()


def test_mistakes_and_failures_have_their_statuses(client):
    good = triton_inputs(x=X)
    assert refusal(client.infer, "scale", triton_inputs(x=X.astype("f8"))) == (
        "INVALID_ARGUMENT: input 'x' must be float32, but is float64"
    )
    assert "'x' is given twice" in refusal(client.infer, "scale", good * 2)
    assert "no output 'z'" in refusal(client.infer, "scale", good, outputs=asking_for("z"))
    assert refusal(client.infer, "scale", good, model_version="2").startswith("NOT_FOUND")
    # As in Triton, a model with no state passes over a sequence id.
    assert np.array_equal(client.infer("scale", good, sequence_id=7).as_numpy("x"), X)
    top = [triton.InferRequestedOutput("y", class_count=2)]
    assert "classification" in refusal(client.infer, "scale", good, outputs=top)
    shared = [triton.InferInput("x", [2, 4], "FP32").set_shared_memory("region", 32)]
    assert "shared memory" in refusal(client.infer, "scale", shared)
    failure = refusal(client.infer, "fail", triton_inputs(text=np.array("no!", object)))
    assert failure.startswith("INTERNAL: module 'grumpy' raised: ValueError: no!")


def test_limits_deadlines_and_cancels_are_the_native_ones(client, models_server, tmp_path):
    door, native, replies = Door(tmp_path), models_server.client().pipeline("hold"), queue.Queue()
    cancelled_before = native.stats()["requests"]["cancelled"]
    try:
        tickets = [native.run(door.request(key)) for key in range(3)]
        late = refusal(client.infer, "hold", key_of(door, "late"), timeout=1000)
        assert late.startswith("DEADLINE_EXCEEDED")
        call = client.async_infer("hold", key_of(door, "dropped"), lambda **r: replies.put(r))
        wait_until(lambda: native.stats()["requests"]["running"] == 4)
        assert refusal(client.infer, "hold", key_of(door, 9)).startswith("RESOURCE_EXHAUSTED")
        call.cancel()
        wait_until(lambda: native.stats()["requests"]["cancelled"] == cancelled_before + 1)
    finally:
        door.open()
    for ticket in tickets:
        native.get_output(ticket)
    assert door.starts("late") == door.starts("dropped") == 0


def test_a_stream_outlives_a_failed_request(client):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for number in range(50):
        x = X - 1 if number == 3 else X + number
        model = "nothing" if number == 5 else "scale"
        client.async_stream_infer(model, triton_inputs(x=x), request_id=str(number))
    client.stop_stream()
    for number in range(50):
        reply = replies.get(timeout=60)
        if number in (3, 5):
            assert {3: "negative", 5: "no pipeline 'nothing'"}[number] in reply.message()
        else:
            assert reply.get_response().id == str(number)
            assert reply.get_response().parameters["triton_final_response"].bool_param
            np.testing.assert_array_equal(reply.as_numpy("y"), 2 * (X + number))


def test_a_failure_on_a_stream_names_its_request(stub):
    (reply,) = stub.ModelStreamInfer(iter([service_pb2.ModelInferRequest(id="7")]))
    assert reply.error_message and reply.infer_response.id == "7"


def test_the_asyncio_client(models_server):
    async def requests():
        for number in range(3):
            yield {"model_name": "scale", "inputs": triton_inputs(x=X + number)}

    async def main():
        async with triton_aio.InferenceServerClient(models_server.target) as client:
            calls = [client.infer("scale", triton_inputs(x=X + number)) for number in range(3)]
            streamed = [result async for result, _ in client.stream_infer(requests())]
            return [*await asyncio.gather(*calls), *streamed]

    assert [result.as_numpy("y")[0, 0] for result in asyncio.run(main())] == [0, 2, 4] * 2


def test_load_statistics_and_unload(client, models_server):
    def state():
        return {m.name: m.state for m in client.get_model_repository_index().models}["spare"]

    assert state() == "UNAVAILABLE" and not client.is_model_ready("spare")
    assert "send no config" in refusal(client.load_model, "spare", config=json.dumps({}))
    assert refusal(client.load_model, "../spare").startswith("NOT_FOUND")
    client.load_model("spare")
    assert state() == "READY"
    client.infer("spare", triton_inputs(x=X))
    models_server.client().pipeline("spare").infer({"x": X})
    refusal(client.infer, "spare", triton_inputs(x=X - 1))
    (stats,) = client.get_inference_statistics("spare").model_stats
    times = stats.inference_stats
    assert (stats.inference_count, times.success.count, times.fail.count) == (2, 2, 1)
    assert 0 < times.compute_infer.ns < times.success.ns + times.fail.ns
    assert len(client.get_inference_statistics().model_stats) == len(MODELS) + 1

    changed = MODELS["scale"].replace("stages.py:Scale", "stages.py:Scale\n            args: ARGS")
    write_pipeline(models_server.folder, "spare", changed.replace("ARGS", "{factor: 3}"))
    client.load_model("spare")
    np.testing.assert_array_equal(client.infer("spare", triton_inputs(x=X)).as_numpy("y"), 3 * X)
    client.unload_model("spare")
    assert state() == "UNAVAILABLE" and client.is_server_ready()
    assert "stopped" in refusal(client.infer, "spare", triton_inputs(x=X))


def test_tokens(tmp_path):
    path = write_pipeline(tmp_path, "scale", MODELS["scale"])
    user, admin = ({"authorization": f"Bearer {token}"} for token in ("user", "admin"))
    with (
        Server(path, "--token", "user", "--admin-token", "admin") as server,
        triton.InferenceServerClient(server.target) as client,
    ):
        assert client.is_server_live() and client.is_model_ready("scale")
        for call, *arguments in [
            (client.infer, "scale", triton_inputs(x=X)),
            (client.get_server_metadata,),
            (client.get_model_metadata, "scale"),
            (client.get_model_config, "scale"),
            (client.get_inference_statistics,),
            (client.get_model_repository_index,),
        ]:
            assert refusal(call, *arguments).startswith("UNAUTHENTICATED")
            assert call(*arguments, headers=user)
        stream = service_pb2_grpc.GRPCInferenceServiceStub(server.channel()).ModelStreamInfer
        assert stream(iter([])).code() is grpc.StatusCode.UNAUTHENTICATED
        for call in (client.load_model, client.unload_model):
            assert refusal(call, "scale", headers=user).startswith("PERMISSION_DENIED")
            call("scale", headers=admin)
        assert not client.is_model_ready("scale")


@pytest.mark.parametrize(
    ("protocol", "flags"), [("grpc", []), ("grpc", ["--async", "--streaming"]), ("http", [])]
)
def test_perf_analyzer(models_server, protocol, flags):
    program = shutil.which(os.environ.get("STAGEWISE_TEST_PERF_ANALYZER", "perf_analyzer"))
    if not program:
        pytest.skip("perf_analyzer is not on PATH, nor named by STAGEWISE_TEST_PERF_ANALYZER")
    http = models_server.rest_url.removeprefix("http://")
    target = http if protocol == "http" else models_server.target
    command = [program, "-i", protocol, "-u", target, "-m", "scale", *flags]
    command += ["--shape", "x:2,4", "--input-data", "zero", "--concurrency-range", "2"]
    command += ["--measurement-interval", "300", "--stability-percentage", "999"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert int(re.search(r"Successful request count: (\d+)", done.stdout)[1]) > 0
