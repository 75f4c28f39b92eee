"""`remote` modules against another Stagewise, a scripted server, and the real Triton."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from support.inference import MODELS, caller
from support.servers import Door, Server, command_line, issue_certificates, write_pipeline
from support.triton import serve_triton, write_double
from support.waiting import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

import stagewise

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WITH_NOTE = {"mode": "parallel", "inputs": {"x": {}, "note": {"optional": True}}}
SECRET = "s3cr3t-t0ken"


def load_error(path):
    with pytest.raises(stagewise.ConfigError) as caught:
        stagewise.Pipeline(path)
    return str(caught.value)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


class Scripted(service_pb2_grpc.GRPCInferenceServiceServicer):
    """A server with ModelInfer alone. `script(context)` runs first, and may abort or wait."""

    def __init__(self):
        self.calls = []
        self.script = lambda context: None

    def ModelMetadata(self, request, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "")

    def ModelInfer(self, request, context):
        self.calls.append(context.time_remaining())
        if reply := self.script(context):
            return reply
        reply = service_pb2.ModelInferResponse()
        values = np.frombuffer(request.raw_input_contents[0], np.float32)
        shape, contents = request.inputs[0].shape, {"fp32_contents": values + 1}
        reply.outputs.add(name="y", datatype="FP32", shape=shape, contents=contents)
        return reply

    def fail(self, code, times, text="not now"):
        self.script = lambda context: len(self.calls) <= times and context.abort(code, text)


@contextmanager
def scripted_server(port=0):
    scripted, server = Scripted(), grpc.server(ThreadPoolExecutor(40))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(scripted, server)
    scripted.remote = {"target": f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"}
    scripted.remote["model"] = "m"
    server.start()
    try:
        yield scripted
    finally:
        server.stop(0).wait()


@pytest.fixture
def scripted():
    with scripted_server() as scripted:
        yield scripted


def test_only_a_missing_extension_excuses_the_configuration(tmp_path, monkeypatch):
    metadata = service_pb2.ModelMetadataResponse(outputs=[{"name": "y", "datatype": "FP32"}])
    codes = [grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.INTERNAL]
    monkeypatch.setattr(Scripted, "ModelMetadata", lambda *_: metadata)
    monkeypatch.setattr(Scripted, "ModelConfig", lambda *args: args[-1].abort(codes[0], ""))
    with scripted_server() as scripted:
        stagewise.Pipeline(path := caller(tmp_path, scripted.remote)).stop()
        del codes[0]
        assert "INTERNAL" in load_error(path)


def test_the_signature_and_answers_come_from_another_stagewise(models_server, tmp_path):
    remote = {"target": models_server.target, "model": "scale", "version": 1}
    path = caller(tmp_path, remote, ("x", "note"), ("y", "note"), WITH_NOTE)
    with stagewise.Pipeline(path) as pipeline:
        large = np.ones((300_000, 4), np.float32)
        result = pipeline.infer({"x": large, "note": ["é"]})
        np.testing.assert_array_equal(result["y"], 2 * large, strict=True)
        assert result["note"].tolist() == ["é"]
        assert pipeline.infer({"x": X}).keys() == {"y"}
        with pytest.raises(stagewise.InputError, match="must be float32"):
            pipeline.infer({"x": X.astype("f8")})
        with pytest.raises(stagewise.ModuleError, match=r"(?s)'far' failed.*INTERNAL.*negative"):
            pipeline.infer({"x": -X})


def test_text_goes_as_string_or_bytes(models_server, tmp_path):
    remote, ports = {"target": models_server.target, "model": "text"}, ("words", "blobs")
    declared = {"words": {"dtype": "bytes"}, "blobs": {"dtype": "string"}}
    with stagewise.Pipeline(caller(tmp_path, remote, ports, ports, declared=declared)) as pipeline:
        result = pipeline.infer({"words": [b"ab"], "blobs": ["cd"]})
    assert (result["words"].tolist(), result["blobs"].tolist()) == ([b"AB"], ["dc"])
    assert "is a sequence" in load_error(caller(tmp_path, remote, ports, ["pieces"]))


@pytest.mark.parametrize(
    ("settings", "keys", "expected"),
    [
        ({"model": "scales"}, {"declared": ["y"]}, "NOT_FOUND: there is no pipeline 'scales'"),
        ({"version": 2}, {}, "has no version '2'"),
        ({}, {"inputs": ["z"]}, "binds input 'z', which it does not have"),
        ({}, {"declared": ["yy"]}, "the model has no output 'yy'"),
        ({}, {"declared": {"y": {"dtype": "int8"}}}, "declared int8, but the model's is float32"),
        ({}, {"args": {"a": 1}}, "has no `args`"),
        ({"target": "localhost"}, {}, "must be HOST:PORT"),
        ({"target": f"http://me:{SECRET}@127.0.0.1:1"}, {}, "must be HOST:PORT"),
        ({"modle": "m"}, {}, "did you mean 'model: ...'"),
        ({"retry_s": -1}, {}, "retry_s"),
        ({f"token:{SECRET}": None}, {}, "has no key 'token'"),
        ({"token": f"{SECRET} x"}, {}, "no spaces"),
        ({"token_file": SECRET}, {}, "`token_file` must be the path of a file"),
    ],
)
def test_mistakes_are_found_at_load(models_server, tmp_path, settings, keys, expected):
    remote = {"target": models_server.target, "model": "scale"} | settings
    text = load_error(caller(tmp_path, remote, **keys))
    assert expected in text and SECRET not in text and "Traceback" not in text


def test_a_server_that_is_down_fails_the_load_unless_outputs_are_declared(closed_port, tmp_path):
    remote = {"target": closed_port, "model": "m", "retry_s": 0.2}
    text = load_error(caller(tmp_path, remote))
    assert f"model 'm' at {closed_port} gave UNAVAILABLE" in text and "declare" in text
    with (
        stagewise.Pipeline(caller(tmp_path, remote, declared=["y"])) as pipeline,
        pytest.raises(stagewise.ModuleError, match=r"UNAVAILABLE after \d+ attempts"),
    ):
        pipeline.infer({"x": X})


def test_a_call_waits_for_a_server_that_comes_back(tmp_path):
    with scripted_server() as first:
        remote = first.remote | {"retry_s": 120}
        pipeline = stagewise.Pipeline(caller(tmp_path, remote, declared=["y"]))
        pipeline.infer({"x": X})
    with pipeline:
        ticket = pipeline.run({"x": X})
        with pytest.raises(stagewise.WaitTimeout):
            pipeline.get_output(ticket, timeout=0.2)
        with scripted_server(remote["target"].split(":")[1]):
            np.testing.assert_array_equal(pipeline.get_output(ticket)["y"], X + 1)


@pytest.mark.parametrize(
    ("code", "keys", "attempts"),
    [
        ("UNAVAILABLE", {}, 3),
        ("RESOURCE_EXHAUSTED", {}, 3),
        ("UNAVAILABLE", {"side_effects": True}, 1),
        ("UNAVAILABLE", {"stateful": True}, 1),
        ("INTERNAL", {}, 1),
    ],
)
def test_what_is_retried(scripted, tmp_path, code, keys, attempts):
    scripted.fail(grpc.StatusCode[code], times=2)
    with stagewise.Pipeline(caller(tmp_path, scripted.remote, declared=["y"], **keys)) as pipeline:
        if attempts == 1:
            with pytest.raises(stagewise.ModuleError, match=f"gave {code}: not now"):
                pipeline.infer({"x": X})
        else:
            np.testing.assert_array_equal(pipeline.infer({"x": X})["y"], X + 1)
    assert len(scripted.calls) == attempts


def test_rows_are_spread_and_batched_as_for_any_module(scripted, tmp_path):
    keys = {"for_each": ["x"], "batch": {"max_size": 4, "max_wait_ms": 60_000}, "declared": ["y"]}
    x = np.arange(8, dtype=np.float32).reshape(8, 1)
    path = caller(tmp_path, scripted.remote, top={"mode": "parallel"}, **keys)
    with stagewise.Pipeline(path) as pipeline:
        np.testing.assert_array_equal(pipeline.infer({"x": x})["y"], x + 1)
    assert len(scripted.calls) == 2


def test_a_bad_reply_or_a_quoted_token_makes_a_clean_error(scripted, tmp_path):
    path = caller(tmp_path, scripted.remote | {"token": SECRET}, declared=["y"])
    with stagewise.Pipeline(path) as pipeline:
        scripted.fail(grpc.StatusCode.UNAUTHENTICATED, 1, f"bad header: Bearer {SECRET}")
        with pytest.raises(stagewise.ModuleError, match=r"bad header: Bearer \[token\]$"):
            pipeline.infer({"x": X})
        short = service_pb2.ModelInferResponse(raw_output_contents=[b"abc"])
        short.outputs.add(name="y", datatype="FP32", shape=[1])
        scripted.script = lambda context: short
        with pytest.raises(stagewise.ModuleError, match="output 'y' has 3 bytes"):
            pipeline.infer({"x": X})


def test_calls_overlap_in_one_replica_and_carry_their_deadline(scripted, tmp_path):
    everyone = threading.Barrier(32, timeout=60)
    path = caller(tmp_path, scripted.remote, top={"mode": "parallel"}, declared=["y"])
    with stagewise.Pipeline(path) as pipeline:
        scripted.calls.clear()
        scripted.script = lambda context: everyone.wait() and None
        tickets = [pipeline.run({"x": X + number}, deadline=500) for number in range(32)]
        assert [pipeline.get_output(t)["y"][0, 0] for t in tickets] == list(range(1, 33))
        assert [worker["replicas"] for worker in pipeline.stats()["workers"].values()] == [1]
    assert all(400 < seconds < 510 for seconds in scripted.calls)


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_cancels_and_deadlines_reach_the_other_server(models_server, tmp_path, mode):
    door, far = Door(tmp_path), models_server.client().pipeline("hold")
    remote = {"target": models_server.target, "model": "hold"}
    path = caller(tmp_path, remote, ["key"], ["key"], {"mode": mode})
    with stagewise.Pipeline(path) as pipeline:
        try:
            ticket = pipeline.run(door.request("first"))
            wait_until(lambda: door.starts("first"))
            pipeline.cancel(ticket)
            wait_until(lambda: far.stats()["requests"]["running"] == 0, seconds=20)
            with pytest.raises(stagewise.DeadlineError):
                pipeline.infer(door.request("late"), deadline=0.3)
            wait_until(lambda: far.stats()["requests"]["running"] == 0, seconds=20)
        finally:
            door.open()
        assert pipeline.infer(door.request("last"))["key"].item().endswith(b"last")
    assert door.starts("late") == 0


def test_mutual_tls_and_a_token(tmp_path, monkeypatch):
    issue_certificates(tmp_path)
    (tmp_path / "token").write_text(SECRET + "\n")
    monkeypatch.setenv("FAR_TOKEN", SECRET)
    flags = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.key"]
    flags += ["--tls-client-ca", tmp_path / "ca.pem", "--token", SECRET]
    with Server(write_pipeline(tmp_path, "scale", MODELS["scale"]), *flags) as server:
        remote = {"target": server.target, "model": "scale", "tls_ca": "ca.pem"}
        assert "UNAVAILABLE" in load_error(caller(tmp_path, remote | {"token": SECRET}))
        remote |= {"tls_cert": "client.pem", "tls_key": "client.key"}
        assert "UNAUTHENTICATED" in load_error(caller(tmp_path, remote | {"token": "010"}))
        for token in ({"token_file": "token"}, {"token": "${FAR_TOKEN}"}):
            with stagewise.Pipeline(path := caller(tmp_path, remote | token)) as pipeline:
                np.testing.assert_array_equal(pipeline.infer({"x": X})["y"], 2 * X)
                assert SECRET not in json.dumps([pipeline.describe(), pipeline.stats()])
        checked = command_line("check", path, "--json")
        assert checked.returncode == 0 and SECRET not in checked.stdout + checked.stderr


@pytest.mark.real_triton
def test_the_real_triton(tmp_path):
    write_double(tmp_path / "models")
    with serve_triton(tmp_path / "models", tmp_path) as target:
        remote = {"target": target, "model": "double"}
        assert "NOT_FOUND" in load_error(caller(tmp_path, remote | {"model": "nothing"}))
        path = caller(tmp_path, remote, ("x", "note"), ("y", "said"), WITH_NOTE)
        with stagewise.Pipeline(path) as pipeline:
            results = list(pipeline.map({"x": X + number} for number in range(100)))
            assert [result["y"][0, 0] for result in results] == list(range(0, 200, 2))
            said = pipeline.infer({"x": X, "note": [["é"], [""]]})["said"]
            assert said.tolist() == [["é".encode()], [b""]]
            with pytest.raises(stagewise.InputError, match=r"shape \[-1, 4\]"):
                pipeline.infer({"x": X.T})
            with pytest.raises(stagewise.ModuleError, match="negative"):
                pipeline.infer({"x": -X})


def streams_caller(folder, server, model, **keys):
    return stagewise.Pipeline(caller(folder, {"target": server.target, "model": model}, **keys))


def test_a_decoupled_model_is_a_generator(streams_server, tmp_path):
    outputs = ("y", "square", "total")
    with streams_caller(tmp_path, streams_server, "totals", outputs=outputs) as pipeline:
        elements = [{"y": y, "square": y * y} for y in range(3)]
        assert list(pipeline.stream({"x": [3]})) == [*elements, {"total": 3}]
        assert pipeline.infer({"x": [3]}, outputs=["square"]) == {"square": [0, 1, 4]}
    with streams_caller(tmp_path, streams_server, "spoilt") as pipeline:
        chunks = pipeline.stream({"x": [-2]})
        assert [next(chunks), next(chunks)] == [{"y": 0}, {"y": 1}]
        with pytest.raises(stagewise.ModuleError, match="ValueError: no 2"):
            next(chunks)


def test_a_remote_source_waits_for_its_reader_and_is_closed_with_it(streams_server, tmp_path):
    log, closed = (streams_server.folder / name for name in ("log", "closed"))
    log.write_text("")
    closed.unlink(missing_ok=True)
    with streams_caller(tmp_path, streams_server, "large", top={"mode": "parallel"}) as pipeline:
        chunks = pipeline.stream({"x": [-1]})
        # Two windows of 16, less a turn of up to 8 chunks, which counts once all are written.
        wait_until(lambda: len(log.read_text().split()) >= 24)
        for y in range(100):
            assert next(chunks)["y"][0] == y
            # Two windows, and what gRPC's flow control lets through.
            assert len(log.read_text().split()) < y + 100
        chunks.close()
        wait_until(closed.exists)


def test_a_session_is_passed_on_only_by_a_module_that_says_so(streams_server, tmp_path):
    with streams_caller(tmp_path, streams_server, "sum", stateful="session") as pipeline:
        with pipeline.session() as a, pipeline.session("12") as b:
            turns = (a, 1), (b, 10), (a, 2), (b, 20)
            assert [session.infer({"x": [x]})["y"] for session, x in turns] == [1, 10, 3, 30]
        with pipeline.session("12") as again:
            assert again.infer({"x": [5]})["y"] == 5
    with (
        streams_caller(tmp_path, streams_server, "sum") as pipeline,
        pytest.raises(stagewise.ModuleError, match="a request needs one"),
    ):
        pipeline.session().infer({"x": [1]})


@pytest.mark.parametrize(
    ("a", "b", "is_doubtful"),
    [("far.y", "far.square", True), ("near.y", "far.square", True), ("near.y", "far.y", False)],
)
def test_a_zip_of_two_remote_streams_is_warned_of(
    streams_server, tmp_path, caplog, a, b, is_doubtful
):
    (tmp_path / "zips.py").write_text("def add(a, b=0): return a + b")
    add = {"python": "zips.py:add", "outputs": ["y"]}
    remote = {"target": streams_server.target, "model": "totals"}
    modules = {
        "far": {"remote": remote, "inputs": {"x": "inputs.x"}},
        "near": add | {"inputs": {"a": "far.y"}, "for_each": ["a"]},
        "zip": add | {"inputs": {"a": a, "b": b}, "for_each": ["a", "b"]},
    }
    path = caller(tmp_path, remote, top={"modules": modules, "outputs": {"y": "zip.y"}})
    with stagewise.Pipeline(path) as pipeline:
        assert pipeline.infer({"x": [3]})["y"] == ([0, 2, 6] if is_doubtful else [0, 2, 4])
    assert ("zips 'far.square' with 'far.y'" in caplog.text) == is_doubtful
