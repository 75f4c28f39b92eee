"""The way of a call through any of the gRPC services: access, limits, the wait, the status."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ...executor.rpc.status import ERROR_BYTES_HEADER, MAX_ERROR_BYTES, status_of
from ...proto.wire import Buffer, count_parts, leading_text
from ...scheduler.errors import InputError
from ..access import Access
from ..catalog import Catalog
from ..parts import check_parts
from ..submission import as_stagewise_error, leave_loop, run_anywhere
from .bursts import Bursts

M = TypeVar("M", bound=Message)
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
# A reply may be a message or its bytes.
UnaryMethod = Callable[[M], Awaitable[Message | bytes]]
# These bring requests to a pipeline, and take the caller's `traceparent` last.
RequestMethod = Callable[[bytes, str | None], Awaitable[bytes]]
StreamMethod = Callable[[Context, str | None], Awaitable[None]]

# A message up to this size has too few parts to hold up the loop, or to fill the memory.
QUICK_BYTES = 32 * 1024
# The health check, and the methods whose calls come in floods.
_OWN_QUEUES = ("Check", "Run", "GetOutput", "Infer", "InferChunks", "ModelInfer")


class Handlers:
    """Makes gRPC handlers that check access first, and turn our errors into statuses."""

    def __init__(self, catalog: Catalog, access: Access, *, traced: bool) -> None:
        self._catalog = catalog
        self._access = access
        self._bursts = Bursts()
        self._reads_metadata = traced or access.needs_token

    def unary(
        self,
        method: UnaryMethod[M],
        request_type: type[M],
        *,
        control: bool = False,
        frees: bool = False,
    ) -> Handler:
        """A call that `frees` the server of work is taken however many others wait."""

        async def answer(data: bytes, _traceparent: str | None) -> bytes:
            is_exempt = frees and len(data) <= QUICK_BYTES
            with nullcontext() if is_exempt else self._catalog.backlog.hold(len(data)):
                call = await run_anywhere(parse, self._catalog, request_type, data)
                reply = await method(call)
            return reply if isinstance(reply, bytes) else reply.SerializeToString()

        return self._unary(answer, control)

    def request(self, method: RequestMethod) -> Handler:
        """For a unary call that brings a request to a pipeline."""
        return self._unary(method, False, self._bursts)

    def stream(self, method: StreamMethod) -> Handler:
        """The method reads and writes serialized messages on the context."""

        async def handle(_: object, context: Context) -> None:
            try:
                traceparent = self._admit(context, control=False)
                with self._catalog.backlog.hold():
                    await method(context, traceparent)
            except Exception as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _unary(self, method: RequestMethod, control: bool, bursts: Bursts | None = None) -> Handler:
        reads_metadata = control or self._reads_metadata

        async def handle(data: Any, context: Context) -> bytes:
            try:
                traceparent = None
                if reads_metadata:
                    traceparent = self._admit(context, control)
                    data = await read_message(context)
                if bursts is None:
                    return await method(data, traceparent)
                start = bursts.enter(len(data))
                try:
                    if start:
                        await start
                    return await method(data, traceparent)
                finally:
                    bursts.leave()
            except Exception as error:
                _fail(context, error)
                return b""

        # The same on the wire, but the message is read only once its token has been checked.
        if reads_metadata:
            return grpc.stream_unary_rpc_method_handler(handle)
        return grpc.unary_unary_rpc_method_handler(handle)

    def _admit(self, context: Context, control: bool) -> str | None:
        headers = headers_of(context)
        self._access.check(headers.get("authorization"), control=control)
        return headers.get("traceparent")


async def read_message(context: Context) -> bytes:
    if not isinstance(data := await context.read(), bytes):
        raise InputError("the call has no message")
    return data


def add_service(server: grpc.aio.Server, name: str, handlers: dict[str, Handler]) -> None:
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    # A registered method has its own queue, so that a flood of calls holds up no health check.
    # But grpc.aio looks at every such queue for each call, so the rarer methods share one.
    own = {method: handlers[method] for method in _OWN_QUEUES if method in handlers}
    server.add_registered_method_handlers(name, own)


def parse(catalog: Catalog, message_type: type[M], data: Buffer) -> M:
    """For `run_anywhere`. A message's parts are counted first: each takes memory, even if empty."""
    if len(data) > QUICK_BYTES:
        max_bytes = catalog.max_bytes_of(leading_text(data))
        messages = strings = 0
        for count, is_message in enumerate(count_parts(data, message_type.DESCRIPTOR)):
            if count == 1024 or len(data) > 256 * QUICK_BYTES:
                leave_loop()
            messages += is_message
            strings += not is_message
            check_parts(messages, strings, max_bytes)
    try:
        return message_type.FromString(bytes(data))
    except DecodeError:
        name = message_type.DESCRIPTOR.name
        raise InputError(f"the message is not a valid {name}, or a string is not UTF-8") from None


def headers_of(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


def _fail(context: Context, error: Exception) -> None:
    # A write to a caller who has gone. gRPC logs it as a fault, if it has not seen the hang-up.
    if isinstance(error, grpc.aio.InternalError):
        raise asyncio.CancelledError from None
    # gRPC's own, for a call that has ended.
    if isinstance(error, grpc.aio.BaseError):
        raise error
    # Not `abort`, whose exception keeps the request's bytes alive in a reference cycle.
    wanted = headers_of(context).get(ERROR_BYTES_HEADER, "")[:18]
    size = min(int(wanted), MAX_ERROR_BYTES) if wanted.isdecimal() else 0
    status = status_of(as_stagewise_error(error), size)
    context.set_code(status.code)
    context.set_details(status.text)
    context.set_trailing_metadata(status.trailers)
