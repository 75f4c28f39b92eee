"""Health's `List`, and reflection's two names, as a client that knows only reflection sees them."""

import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support.servers import Server, write_pipeline

SERVING, NOT_SERVING = 1, 2
TOKEN = "a-long-enough-token"


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    write_pipeline(folder, "fail")
    with Server(write_pipeline(folder, "echo"), folder, "--token", TOKEN) as server:
        yield server.channel()


def method_of(channel, name):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    service, _, method = name.rpartition("/")
    return pool.FindServiceByName(service).methods_by_name[method]


def test_health_lists_services_and_for_a_token_pipelines(channel):
    name = "grpc.health.v1.Health/List"
    reply = message_factory.GetMessageClass(method_of(channel, name).output_type)
    ask = channel.unary_unary(f"/{name}", response_deserializer=reply.FromString)

    def statuses(**options):
        return {key: value.status for key, value in ask(b"", **options).statuses.items()}

    names = ("", "stagewise.v1.PipelineExecutor", "inference.GRPCInferenceService")
    services = dict.fromkeys(names, SERVING)
    assert statuses() == services
    pipelines = {"echo": SERVING, "fail": NOT_SERVING}
    assert statuses(metadata=[("authorization", f"Bearer {TOKEN}")]) == services | pipelines


@pytest.mark.parametrize("package", ["grpc.reflection.v1", "grpc.reflection.v1alpha"])
def test_reflection_answers_under_both_names(channel, package):
    name = f"{package}.ServerReflection/ServerReflectionInfo"
    assert method_of(channel, name).input_type.full_name == f"{package}.ServerReflectionRequest"
    request = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    (data,) = channel.stream_stream(f"/{name}")(iter([request]))
    listed = reflection_pb2.ServerReflectionResponse.FromString(data).list_services_response
    assert {f"{package}.ServerReflection", "stagewise.v1.PipelineExecutor"} <= {
        service.name for service in listed.service
    }
