"""The reflection service under both of its names, and the descriptors that it answers from."""

from collections.abc import Iterable

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ...executor.rpc.open_inference import SERVICE_NAME
from ...proto import open_inference_pb2
from . import health
from .calls import add_service

# The same messages as `v1alpha`, which is all that gRPC's Python package has.
_V1_SERVICE_NAME = "grpc.reflection.v1.ServerReflection"
_NAMES = (_V1_SERVICE_NAME, reflection.SERVICE_NAME)


def add_reflection(server: grpc.aio.Server, services: Iterable[str]) -> None:
    listed = [*services, *_NAMES]
    servicer = reflection.aio.ReflectionServicer(listed, pool=reflection_pool(listed))
    handler = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    for name in _NAMES:
        add_service(server, name, {"ServerReflectionInfo": handler})


def reflection_pool(services: Iterable[str]) -> descriptor_pool.DescriptorPool:
    """A private pool, since tritonclient may have the package `inference` in the default one."""
    pool = descriptor_pool.DescriptorPool()
    v1 = _moved(reflection_pb2.DESCRIPTOR.serialized_pb, _V1_SERVICE_NAME)
    v1.name = "grpc/reflection/v1/reflection.proto"
    v1.options.ClearField("deprecated")
    made = {
        SERVICE_NAME: _moved(open_inference_pb2.DESCRIPTOR.serialized_pb, SERVICE_NAME),
        _V1_SERVICE_NAME: v1,
        health.SERVICE_NAME: health.FILE,
    }
    for name in services:
        if name in made:
            pool.AddSerializedFile(made[name].SerializeToString())
        else:
            file = descriptor_pool.Default().FindFileContainingSymbol(name)
            pool.AddSerializedFile(file.serialized_pb)
    return pool


def _moved(serialized: bytes, service_name: str) -> FileDescriptorProto:
    """The file, in the package that gives its one service this name."""
    file = FileDescriptorProto.FromString(serialized)
    original, file.package = file.package, service_name.rpartition(".")[0]

    def renamed(name: str) -> str:
        return name.replace(f".{original}.", f".{file.package}.", 1)

    def rename_references(messages: Iterable[DescriptorProto]) -> None:
        for message in messages:
            for field in message.field:
                if field.type_name:
                    field.type_name = renamed(field.type_name)
            rename_references(message.nested_type)

    rename_references(file.message_type)
    for method in file.service[0].method:
        method.input_type = renamed(method.input_type)
        method.output_type = renamed(method.output_type)
    return file
