"""The standard gRPC health service, answered from the catalog as it is at that moment."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ...scheduler.errors import AuthError
from ..access import Access
from ..catalog import Catalog
from .calls import add_service, headers_of

SERVICE_NAME: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

_WATCH_INTERVAL_S = 0.25
# The standard has `List`, but gRPC's Python package does not yet.
_LIST_MESSAGES = """
message_type { name: "HealthListRequest" }
message_type {
  name: "HealthListResponse"
  field { name: "statuses" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
          type_name: ".grpc.health.v1.HealthListResponse.StatusesEntry" }
  nested_type {
    name: "StatusesEntry"
    field { name: "key" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
    field { name: "value" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE
            type_name: ".grpc.health.v1.HealthCheckResponse" }
    options { map_entry: true }
  }
}
"""


def _file_with_list() -> FileDescriptorProto:
    file = FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
    if "HealthListRequest" not in health_pb2.DESCRIPTOR.message_types_by_name:
        text_format.Merge(_LIST_MESSAGES, file)
        stem = f".{file.package}.HealthList"
        file.service[0].method.add(
            name="List", input_type=f"{stem}Request", output_type=f"{stem}Response"
        )
    return file


FILE = _file_with_list()


def add_health(
    server: grpc.aio.Server, catalog: Catalog, access: Access, services: Collection[str]
) -> None:
    health = _Health(catalog, access, services)
    read, write = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
    handlers = {
        "Check": grpc.unary_unary_rpc_method_handler(health.check, read, write),
        "List": grpc.unary_unary_rpc_method_handler(health.list),
        "Watch": grpc.unary_stream_rpc_method_handler(health.watch, read, write),
    }
    add_service(server, SERVICE_NAME, handlers)


class _Health:
    """A name is a pipeline's. No name, or a service's, stands for the whole server."""

    def __init__(self, catalog: Catalog, access: Access, services: Collection[str]) -> None:
        self._catalog = catalog
        self._access = access
        self._services = services
        file = descriptor_pool.DescriptorPool().AddSerializedFile(FILE.SerializeToString())
        listing = file.message_types_by_name["HealthListResponse"]
        self._listing: Callable[..., Message] = message_factory.GetMessageClass(listing)

    async def check(
        self, call: HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> HealthCheckResponse:
        reply = self._status(call.service)
        if reply.status == HealthCheckResponse.SERVICE_UNKNOWN:
            context.set_code(grpc.StatusCode.NOT_FOUND)
        return reply

    async def list(self, _: bytes, context: "grpc.aio.ServicerContext[Any, Any]") -> bytes:
        names = ["", *self._services]
        # Anyone may ask after a pipeline by name, but learning the names takes the token.
        with suppress(AuthError):
            self._access.check(headers_of(context).get("authorization"))
            names += self._catalog.names
        statuses = {name: {"status": self._status(name).status} for name in names}
        return self._listing(statuses=statuses).SerializeToString()

    async def watch(
        self, call: HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        sent = None
        while True:
            is_last = self._catalog.closing.is_set()
            if (reply := self._status(call.service)) != sent:
                await context.write(sent := reply)
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._catalog.closing.wait(), _WATCH_INTERVAL_S)

    def _status(self, name: str) -> HealthCheckResponse:
        if not name or name in self._services:
            serving = self._catalog.healthy
        elif name in self._catalog.names:
            serving = self._catalog.is_serving(name)
        else:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        )
