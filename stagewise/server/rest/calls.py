"""The way of a request through any route: access, the wait, the reply, the status."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...executor.engine.engine import Engine
from ...executor.engine.request import Outcome
from ...executor.engine.request import Request as EngineRequest
from ...executor.tensors.arrays import Data
from ...scheduler.values import size_of
from ..access import Access
from ..catalog import Catalog
from ..http.gate import Gate, headers_of
from ..settings import Settings
from ..submission import as_stagewise_error, encode_for, on_thread, result_of, run_anywhere
from .bodies import QUICK_BYTES
from .errors import ErrorBody, error_response, plain_error

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]

_LARGE_REPLY_BYTES = 256 * 1024
# A pipeline advances a step in each turn of the loop, so a turn full of refusals would starve it.
_REFUSALS_AT_ONCE = 8


class Front:
    """What every protocol on the REST port is built from."""

    def __init__(self, catalog: Catalog, access: Access, gate: Gate, settings: Settings) -> None:
        self.catalog = catalog
        self.access = access
        self.gate = gate
        self.settings = settings
        self.refusing = asyncio.Semaphore(_REFUSALS_AT_ONCE)

    def route(
        self,
        path: str,
        handler: Handler,
        methods: Sequence[str] | None,
        *,
        control: bool = False,
        error_body: ErrorBody = plain_error,
        probe: bool = False,
    ) -> Route:
        """Checks access before the body is read. A health `probe` needs no token and no TLS."""
        endpoint = Endpoint(self, handler, control, error_body, probe)
        return Route(path, endpoint, methods=methods)


class Endpoint(msgspec.Struct):
    """A handler as an ASGI application."""

    front: Front
    handler: Handler
    control: bool
    error_body: ErrorBody
    probe: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        front = scope["front"] = self.front
        headers = scope["header_values"] = headers_of(scope)
        try:
            front.gate.check_host(host := headers.get("host"))
            front.gate.check_origin(headers.get("origin"), host)
            if not self.probe:
                front.gate.check_tls(scope)
                front.access.check(headers.get("authorization"), control=self.control)
            response = await self.handler(Request(scope, receive))
        except Exception as error:
            response = error_response(as_stagewise_error(error), self.error_body)
            # The caller may be holding its body back, and its next request would be read as that.
            if "expect" in headers:
                response.headers["Connection"] = "close"
        if response.status_code == 429:
            async with front.refusing:
                await asyncio.sleep(0)
        if type(response) is not Response or len(response.body) < _LARGE_REPLY_BYTES:
            return await response(scope, receive, send)
        # It counts until the caller has taken it: the last `send` waits for that.
        start = {"status": response.status_code, "headers": response.raw_headers}
        front.catalog.backlog.take(len(response.body), force=True)
        try:
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            front.catalog.backlog.release(len(response.body))


def header(request: Request, name: str) -> str:
    """Empty if it is absent. `name` is in lower case."""
    value: str = request.scope["header_values"].get(name, "")
    return value


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def answer(request: Request, engine: Engine, engine_request: EngineRequest) -> Outcome:
    """Submits and waits. A hang-up cancels this task, and so the work."""
    engine_request.traceparent = header(request, "traceparent") or None
    engine_request.is_followed = engine.is_busy
    return await engine.outcome(engine.submit(engine_request))


async def encode_outputs(
    encode: Callable[[dict[str, Data]], T], request: EngineRequest, outcome: Outcome
) -> T:
    """Raises the outcome's error. Large outputs are encoded on a thread."""
    is_large = sum(map(size_of, outcome.outputs.values())) > QUICK_BYTES // 2
    run = on_thread if is_large else run_anywhere
    return await run(encode_for, request, lambda: encode(result_of(outcome)))
