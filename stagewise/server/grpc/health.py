"""The standard gRPC health service, answered from the catalog as it is at that moment."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ..catalog import Catalog

SERVICE_NAME: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

_WATCH_INTERVAL_S = 0.25


def add_health(server: grpc.aio.Server, catalog: Catalog, services: Collection[str]) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(_Health(catalog, services), server)


class _Health(health_pb2_grpc.HealthServicer):
    """A name is a pipeline's. No name, or a service's, stands for the whole server."""

    def __init__(self, catalog: Catalog, services: Collection[str]) -> None:
        self._catalog = catalog
        self._services = services

    async def Check(
        self, call: HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> HealthCheckResponse:
        reply = self._status(call.service)
        if reply.status == HealthCheckResponse.SERVICE_UNKNOWN:
            context.set_code(grpc.StatusCode.NOT_FOUND)
        return reply

    async def Watch(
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
