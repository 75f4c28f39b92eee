"""Corners of the protocol. Each test runs on Stagewise, and under `make test-triton` on Triton."""

import queue

import grpc
import numpy as np
import pytest
from support.servers import Server
from support.triton import serve_triton, triton_environment
from support.triton_known import STATUSES, build_repository
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from stagewise.cli import main

MODELS = ("fails", "same")


@pytest.fixture(
    scope="module", params=["stagewise", pytest.param("triton", marks=pytest.mark.real_triton)]
)
def stub(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    models = build_repository(folder / "models", (*MODELS, "fail"))
    (models / "same/1").rename(models / "same/3")
    if request.param == "triton":
        triton_environment()
        with serve_triton(models, folder) as target, grpc.insecure_channel(target) as channel:
            yield service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return
    for name in MODELS:
        assert (
            main(["import", "triton", str(models), "--model", name, "-o", str(folder / name)]) == 0
        )
    with Server(*(folder / name / "pipeline.yaml" for name in MODELS)) as server:
        yield service_pb2_grpc.GRPCInferenceServiceStub(server.channel())


def call(model, values, version=""):
    request = pb.ModelInferRequest(model_name=model, model_version=version)
    request.inputs.add(name="x", datatype="FP32", shape=[len(values)])
    request.raw_input_contents.append(np.float32(values).tobytes())
    return request


def status(method, request):
    try:
        method(request, timeout=30)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_a_models_error_code_is_the_status(stub):
    found = [status(stub.ModelInfer, call("fails", [at])) for at in range(len(STATUSES))]
    assert found == list(STATUSES.values())


def test_the_version_is_the_models_own(stub):
    assert stub.ModelInfer(call("same", [1, 2, 3, 4])).model_version == "3"
    assert stub.ModelMetadata(pb.ModelMetadataRequest(name="same")).versions == ["3"]
    statistics = stub.ModelStatistics(pb.ModelStatisticsRequest(name="same")).model_stats
    assert [each.version for each in statistics] == ["3"]
    index = stub.RepositoryIndex(pb.RepositoryIndexRequest()).models
    assert [each.version for each in index if each.name == "same"] == ["3"]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (["", "3", "03", " +3", "3.5"], "OK"),
        (["1", "0", "30"], "NOT_FOUND"),
        (["-1", "latest", "9" * 19, "9" * 30], "INVALID_ARGUMENT"),
    ],
)
def test_requests_for_a_version(stub, versions, expected):
    for version in versions:
        asked = {"name": "same", "version": version}
        assert status(stub.ModelInfer, call("same", [1, 2, 3, 4], version)) == expected, version
        assert status(stub.ModelMetadata, pb.ModelMetadataRequest(**asked)) == expected
        assert status(stub.ModelConfig, pb.ModelConfigRequest(**asked)) == expected
        if expected == "INVALID_ARGUMENT":
            assert status(stub.ModelReady, pb.ModelReadyRequest(**asked)) == expected
        else:
            assert stub.ModelReady(pb.ModelReadyRequest(**asked)).ready == (expected == "OK")
            everything = stub.ModelStatistics(pb.ModelStatisticsRequest(version=version))
            assert {each.name for each in everything.model_stats} >= set(MODELS)


@pytest.mark.parametrize("kind", ["SystemSharedMemory", "CudaSharedMemory"])
def test_there_is_no_shared_memory_to_unregister(stub, kind):
    def ask(verb, name):
        return status(getattr(stub, kind + verb), getattr(pb, f"{kind}{verb}Request")(name=name))

    assert [ask("Unregister", ""), ask("Unregister", "region")] == ["OK", "OK"]
    assert [ask("Status", ""), ask("Status", "region")] == ["OK", "NOT_FOUND"]


@pytest.mark.parametrize(
    ("header", "second", "expected"),
    [
        ("true", call("fails", [2]), ["reply", "NOT_FOUND"]),
        ("true", call("fails", [1]), ["reply", "INTERNAL"]),
        ("false", call("fails", [2]), ["reply", "error", "reply"]),
        # These never reach a model.
        ("true", call("nothing", [2]), ["reply", "error", "reply"]),
        ("true", call("same", [2]), ["reply", "error", "reply"]),
    ],
)
def test_triton_grpc_error_ends_a_stream_with_a_models_status(stub, header, second, expected):
    requests, found = queue.Queue(), []
    metadata = [("triton_grpc_error", header)]
    replies = stub.ModelStreamInfer(iter(requests.get, None), metadata=metadata, timeout=30)
    try:
        for request in (call("same", [1, 2, 3, 4]), second, call("same", [1, 2, 3, 4])):
            requests.put(request)
            found.append("error" if next(replies).error_message else "reply")
    except grpc.RpcError as error:
        assert "told to fail" in error.details()
        found.append(error.code().name)
    finally:
        requests.put(None)
    assert found == expected
