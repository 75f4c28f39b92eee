"""What reflection answers from: the Open Inference service under its standard package name."""

from collections.abc import Iterable

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

from ...executor.rpc.open_inference import SERVICE_NAME
from ...proto import open_inference_pb2

_OURS = f".{open_inference_pb2.DESCRIPTOR.package}."
_STANDARD_PACKAGE = SERVICE_NAME.rpartition(".")[0]


def reflection_pool(services: Iterable[str]) -> descriptor_pool.DescriptorPool:
    """A private pool, since tritonclient may have that package in the default one."""
    pool = descriptor_pool.DescriptorPool()
    for name in services:
        if name == SERVICE_NAME:
            pool.AddSerializedFile(_in_standard_package().SerializeToString())
        else:
            _copy(descriptor_pool.Default().FindFileContainingSymbol(name), pool)
    return pool


def _copy(file: FileDescriptor, pool: descriptor_pool.DescriptorPool) -> None:
    for dependency in file.dependencies:
        _copy(dependency, pool)
    pool.AddSerializedFile(file.serialized_pb)


def _in_standard_package() -> FileDescriptorProto:
    file = FileDescriptorProto.FromString(open_inference_pb2.DESCRIPTOR.serialized_pb)
    file.package = _STANDARD_PACKAGE
    _rename_references(file.message_type)
    for method in file.service[0].method:
        method.input_type = _renamed(method.input_type)
        method.output_type = _renamed(method.output_type)
    return file


def _rename_references(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        for field in message.field:
            if field.type_name:
                field.type_name = _renamed(field.type_name)
        _rename_references(message.nested_type)


def _renamed(name: str) -> str:
    return name.replace(_OURS, f".{_STANDARD_PACKAGE}.", 1)
