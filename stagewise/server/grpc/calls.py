"""The way of a call through any of the server's services: admission, the wait, the status."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from msgspec import Struct

from ...executor.engine.engine import Engine
from ...executor.engine.request import Request
from ...executor.rpc.status import ERROR_BYTES_HEADER, MAX_ERROR_BYTES, status_of
from ...executor.tensors.arrays import Data
from ...scheduler.errors import InputError, StagewiseError
from ..access import Access
from .bursts import Bursts

M = TypeVar("M", bound=Message)
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
# All take the caller's `traceparent` last. A reply may be a message or its bytes.
UnaryMethod = Callable[[M, str | None], Awaitable[Message | bytes]]
RequestMethod = Callable[[bytes, str | None], Awaitable[bytes]]
StreamMethod = Callable[[Context, str | None], Awaitable[None]]


class Submission(Struct, gc=False):
    """A request as a client made it, whatever the protocol."""

    engine: Engine
    inputs: Mapping[str, Data]
    outputs: Sequence[str] | None = None
    deadline: float | None = None
    request_id: str | None = None
    traceparent: str | None = None

    def submit(self, *, keep: bool = False) -> Request:
        return self.engine.submit(
            self.inputs,
            outputs=self.outputs,
            deadline=self.deadline,
            request_id=self.request_id,
            keep=keep,
            traceparent=self.traceparent,
        )

    async def infer(self) -> tuple[Request, dict[str, Data]]:
        """Submits and waits. gRPC cancels the wait when the caller hangs up or runs out of time."""
        request = self.submit()
        try:
            await request.finished()
        except asyncio.CancelledError:
            # A caller who names a request means to come back for it.
            if self.request_id is None:
                self.engine.cancel(request)
            raise
        return request, self.engine.fetch(request)


class Gate:
    """Makes gRPC handlers that check access first, and turn our errors into statuses."""

    def __init__(self, access: Access, *, traced: bool) -> None:
        self._access = access
        self._bursts = Bursts()
        self._reads_metadata = traced or access.needs_token

    def unary(
        self, method: UnaryMethod[M], request_type: type[M], *, control: bool = False
    ) -> Handler:
        reads_metadata = control or self._reads_metadata

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                traceparent = self._admit(context, control) if reads_metadata else None
                reply = await method(parse(request_type, data), traceparent)
            except StagewiseError as error:
                _fail(context, error)
                return b""
            return reply if isinstance(reply, bytes) else reply.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    def request(self, method: RequestMethod) -> Handler:
        """For a unary call that brings a request to a pipeline."""

        async def handle(data: bytes, context: Context) -> bytes:
            start = self._bursts.enter(len(data))
            try:
                if start:
                    await start
                traceparent = self._admit(context, False) if self._reads_metadata else None
                return await method(data, traceparent)
            except StagewiseError as error:
                _fail(context, error)
                return b""
            finally:
                self._bursts.leave()

        return grpc.unary_unary_rpc_method_handler(handle)

    def stream(self, method: StreamMethod) -> Handler:
        """The method reads and writes serialized messages on the context."""

        async def handle(_: object, context: Context) -> None:
            try:
                await method(context, self._admit(context, control=False))
            except StagewiseError as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _admit(self, context: Context, control: bool) -> str | None:
        headers = _headers(context)
        self._access.check(headers.get("authorization"), control=control)
        return headers.get("traceparent")


def add_service(server: grpc.aio.Server, name: str, handlers: dict[str, Handler]) -> None:
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    server.add_registered_method_handlers(name, handlers)


def parse(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        name = message_type.DESCRIPTOR.name
        raise InputError(f"the message is not a valid {name}, or a string is not UTF-8") from None


def _headers(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


def _fail(context: Context, error: StagewiseError) -> None:
    # Not `abort`, whose exception keeps the request's bytes alive in a reference cycle.
    wanted = _headers(context).get(ERROR_BYTES_HEADER, "")[:18]
    status = status_of(error, min(int(wanted), MAX_ERROR_BYTES) if wanted.isdecimal() else 0)
    context.set_code(status.code)
    context.set_details(status.text)
    context.set_trailing_metadata(status.trailers)
