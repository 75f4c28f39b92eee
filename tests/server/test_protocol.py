"""What a client in another language sees: generated stubs, default settings, status codes."""

import re
import shutil
import subprocess
import threading
from itertools import islice
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support.servers import Server, environment, write_pipeline

from stagewise.proto import pipeline_executor_pb2 as pb

ROOT = Path(__file__).parents[2]
ONE = pb.Tensor(name="x", dtype="float32", shape=[1], data=b"\0\0\x80\x3f")


def text_request(pipeline, name, text):
    return pb.RunRequest(
        pipeline=pipeline, inputs=[pb.Tensor(name=name, dtype="string", strings=[text])]
    )


def failure_of(method, request):
    with pytest.raises(grpc.RpcError) as failure:
        method(request)
    error = pb.Error.FromString(dict(failure.value.trailing_metadata())["stagewise-error-bin"])
    return failure.value.code(), pb.Error.Kind.Name(error.kind), failure.value.details()


@pytest.fixture(scope="module")
def stub(server):
    stub = server.stub()
    for name in ("scale", "fail"):
        stub.Init(pb.InitRequest(pipeline=name))
    return stub


def test_errors_have_their_status_codes(stub, folder):
    write_pipeline(folder, "broken", "modules: {a: {onnx: missing.onnx}}\noutputs: [a.0]")
    wide = pb.Tensor(name="x", dtype="float64", shape=[1], data=bytes(8))
    cases = [
        (stub.Infer, pb.RunRequest(pipeline="nope"), "NOT_FOUND", "NOT_FOUND", "'nope'"),
        (
            stub.Infer,
            pb.RunRequest(pipeline="scale", inputs=[wide]),
            *("INVALID_ARGUMENT", "INPUT", "must be float32, but is float64"),
        ),
        (stub.Infer, text_request("fail", "text", "oh"), "INTERNAL", "MODULE", "ValueError: oh"),
        (stub.GetOutput, pb.GetOutputRequest(pipeline="scale"), "NOT_FOUND", "NOT_FOUND", "ticket"),
        (stub.Init, pb.InitRequest(pipeline="broken"), "FAILED_PRECONDITION", "CONFIG", "missing"),
        (stub.Run, pb.RunRequest(pipeline="broken"), "FAILED_PRECONDITION", "STOPPED", "Init"),
    ]
    for method, request, code, kind, words in cases:
        got_code, got_kind, text = failure_of(method, request)
        assert (got_code.name, got_kind) == (code, kind)
        assert words in text


def test_a_long_error_fits_a_default_client_and_keeps_both_ends(stub):
    request = text_request("fail", "text", "猫" * 10_000 + "the end")
    for _ in range(10):  # Between 8 and 16 KB, gRPC refuses trailers at random.
        code, _, text = failure_of(stub.Infer, request)
        assert code == StatusCode.INTERNAL
        assert re.search("grumpy.*bytes left out.*the end", text, re.DOTALL)


def test_bytes_that_are_no_message_are_an_invalid_argument(server):
    infer = server.channel().unary_unary("/stagewise.v1.PipelineExecutor/Infer")
    assert failure_of(infer, b"\xff\xff")[:2] == (StatusCode.INVALID_ARGUMENT, "INPUT")


def test_a_stream_gives_one_reply_a_request_in_order_and_outlives_failures(stub):
    good = pb.RunRequest(pipeline="scale", inputs=[ONE])
    short = pb.RunRequest(pipeline="scale", inputs=[pb.Tensor(name="x", dtype="float32")])
    bursts = [
        [good, short],
        [],
        [text_request("fail", "text", "oh"), pb.RunRequest()],
        [good] * 600,
    ]
    messages = stub.InferStream(pb.StreamRequests(requests=burst) for burst in bursts)
    replies = [reply for message in messages for reply in message.replies]
    kinds = [pb.Error.Kind.Name(r.error.kind) if r.HasField("error") else "ok" for r in replies]
    assert kinds == ["ok", "INPUT", "MODULE", "NOT_FOUND", *["ok"] * 600]
    assert replies[-1].outputs[0].data == b"\0\0\0\x40"


def test_requests_are_not_left_waiting_for_a_last_one_that_is_refused(stub):
    good, done = pb.RunRequest(pipeline="scale", inputs=[ONE]), threading.Event()

    def one_message():
        yield pb.StreamRequests(requests=[good, good, pb.RunRequest()])
        done.wait()

    messages = stub.InferStream(one_message(), timeout=30)
    try:
        replies = islice((reply for message in messages for reply in message.replies), 3)
        assert [reply.HasField("error") for reply in replies] == [False, False, True]
    finally:
        done.set()


def test_reflection_lists_the_services(server):
    database = ProtoReflectionDescriptorDatabase(server.channel())
    assert {"stagewise.v1.PipelineExecutor", "grpc.health.v1.Health"} <= {*database.get_services()}
    assert database.FindFileContainingSymbol("stagewise.v1.Tensor").package == "stagewise.v1"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_the_documented_grpcurl_session_works():
    page = (ROOT / "docs/grpc.md").read_text()
    script, printed = re.search(
        r"## With grpcurl.*?```sh\n(grpcurl.*?)```.*?```json\n(.*?)```", page, re.DOTALL
    ).groups()
    with Server(ROOT / "configs") as server:
        session = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script.replace("127.0.0.1:50051", server.target)],
            env=environment(),
            capture_output=True,
            text=True,
        )
        assert session.returncode == 0, session.stderr
        assert "".join(printed.split()) in "".join(session.stdout.split())
        assert server.client().list()["quickstart"] == "stopped"
