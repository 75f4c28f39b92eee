"""Our copy of the protocol against tritonclient's."""

import subprocess
import sys

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from stagewise.proto import open_inference_pb2 as pb
from stagewise.proto.wire import split_field

THEIRS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def assert_same_message(ours, theirs):
    assert ours.name == theirs.name
    for field in ours.fields:
        twin = theirs.fields_by_name[field.name]
        for trait in ("number", "type", "is_repeated", "has_presence"):
            assert getattr(field, trait) == getattr(twin, trait), (field.full_name, trait)
        if field.message_type:
            assert_same_message(field.message_type, twin.message_type)
        if field.enum_type:
            values = [{v.name: v.number for v in f.enum_type.values} for f in (field, twin)]
            assert values[0] == values[1]


def assert_same_service(ours):
    assert len(ours.methods) == 17
    for method in ours.methods:
        twin = THEIRS.methods_by_name[method.name]
        assert method.client_streaming == twin.client_streaming
        assert method.server_streaming == twin.server_streaming
        assert_same_message(method.input_type, twin.input_type)
        assert_same_message(method.output_type, twin.output_type)


def test_every_field_has_tritonclients_number_and_type():
    assert_same_service(pb.DESCRIPTOR.services_by_name["GRPCInferenceService"])


def test_reflection_shows_the_standard_service(models_server):
    database = ProtoReflectionDescriptorDatabase(models_server.channel())
    assert THEIRS.full_name in database.get_services()
    service = descriptor_pool.DescriptorPool(database).FindServiceByName(THEIRS.full_name)
    assert service.methods_by_name["ModelInfer"].input_type.full_name == (
        "inference.ModelInferRequest"
    )
    assert_same_service(service)
    assert models_server.health(THEIRS.full_name) == "SERVING"


@pytest.mark.parametrize("order", [1, -1])
def test_either_may_be_imported_first(order):
    imports = ["import tritonclient.grpc", "import stagewise.server.server"][::order]
    use = "stagewise.server.grpc.reflection.reflection_pool(['inference.GRPCInferenceService'])"
    subprocess.run([sys.executable, "-W", "error", "-c", ";".join([*imports, use])], check=True)


def read_whole(data):
    try:
        return pb.ModelInferRequest.FromString(data)
    except DecodeError:
        return None


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=200), max_size=3), st.binary(max_size=12), st.integers(0, 20))
def test_splitting_off_the_tensors_agrees_with_protobuf(raws, tail, cut):
    request = pb.ModelInferRequest(model_name="m", raw_input_contents=[bytes(70_000), *raws])
    sound = request.SerializeToString()
    assert [bytes(view) for view in split_field(sound, 7)[1]] == request.raw_input_contents
    for data in (sound + tail, sound[: len(sound) - cut]):
        rest, views = split_field(data, 7)
        if (found := read_whole(rest)) is not None:
            found.raw_input_contents.extend(map(bytes, views))
        assert found == read_whole(data)
