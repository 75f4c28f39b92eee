"""Makes calls on one channel, and raises their failures as Stagewise errors."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ..executor.engine.inbox import Mailbox
from ..executor.rpc.channels import bearer_metadata, open_channel
from ..executor.rpc.status import ERROR_BYTES_HEADER, MAX_ERROR_BYTES, error_of
from ..proto import pipeline_executor_pb2 as pb
from ..scheduler.errors import StoppedError

M = TypeVar("M", bound=Message)

_SERVICE = pb.DESCRIPTOR.services_by_name["PipelineExecutor"]
_OPTIONS = (
    ("grpc.max_metadata_size", 2 * MAX_ERROR_BYTES),
    ("grpc.absolute_max_metadata_size", 2 * MAX_ERROR_BYTES),
    # Or a wait for a result could outlast the server's machine for ever.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Connection:
    def __init__(
        self,
        target: str,
        credentials: grpc.ChannelCredentials | None,
        token: str | None,
        max_message_mb: int,
    ) -> None:
        self.target = target
        self._metadata = (*bearer_metadata(token), (ERROR_BYTES_HEADER, str(MAX_ERROR_BYTES)))
        self._closed = False
        self._channel = open_channel(
            target, credentials, max_message_mb=max_message_mb, options=_OPTIONS
        )
        # With no serializers: messages that hold tensors are written and read with few copies.
        self._methods: dict[str, Any] = {}
        for method in _SERVICE.methods:
            bind: Any = self._channel.unary_unary
            if method.client_streaming:
                bind = self._channel.stream_stream
            elif method.server_streaming:
                bind = self._channel.unary_stream
            self._methods[method.name] = bind(f"/{_SERVICE.full_name}/{method.name}")

    def call(self, method: str, request: Message, reply_type: type[M]) -> M:
        return reply_type.FromString(self.send(method, request.SerializeToString()))

    def send(self, method: str, request: bytes) -> bytes:
        try:
            reply: bytes = self._methods[method](request, metadata=self._metadata)
        except (grpc.RpcError, ValueError) as failure:
            raise self.explain(failure) from None
        return reply

    async def asend(self, method: str, request: bytes) -> bytes:
        """Works on any event loop, where a grpc.aio channel would be tied to one."""
        ended: Mailbox[None] = Mailbox()
        try:
            call = self._methods[method].future(request, metadata=self._metadata)
            call.add_done_callback(lambda _: ended.put(None))
            try:
                await ended.aget()
            except asyncio.CancelledError:
                call.cancel()
                raise
            reply: bytes = call.result()
        except (grpc.RpcError, ValueError) as failure:
            raise self.explain(failure) from None
        return reply

    def start(self, method: str, request: Message) -> Any:
        """The call's future, which cancels it if dropped. None if the client is closed."""
        with suppress(ValueError):
            data = request.SerializeToString()
            return self._methods[method].future(data, metadata=self._metadata)
        return None

    def stream(self, method: str, requests: bytes | Iterator[bytes]) -> Any:
        """The gRPC call, which iterates over serialized replies and can be cancelled."""
        try:
            return self._methods[method](requests, metadata=self._metadata)
        except ValueError as failure:
            raise self.explain(failure) from None

    def explain(self, failure: Exception) -> Exception:
        if self._closed:
            return StoppedError("the client is closed")
        return error_of(failure, self.target) if isinstance(failure, grpc.RpcError) else failure

    def close(self) -> None:
        self._closed = True
        self._channel.close()
