"""Sends one request's chunks as they come, as server-sent events or as plain bytes."""

import asyncio
import re
from collections import deque
from collections.abc import Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...executor.engine.engine import Engine
from ...executor.engine.request import DONE, Outcome
from ...executor.engine.request import Request as EngineRequest
from ...executor.tensors.arrays import Data
from ...scheduler.errors import StagewiseError
from ..submission import as_stagewise_error
from .calls import encode_outputs, header

EVENT_STREAM = "text/event-stream"
_BURST_BYTES = 64 * 1024
_WEIGHT = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")


def wants_events(accept: str) -> bool:
    """Whether an Accept header names events, and ranks them no lower than JSON."""
    if EVENT_STREAM not in (accept := accept.lower()):
        return False
    weights = {}
    for item in accept.split(","):
        weight = _WEIGHT.search(item)
        weights[item.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    events = weights.get(EVENT_STREAM, 0)
    return events > 0 and events >= weights.get("application/json", 0)


def event(value: object, kind: str | None = None) -> bytes:
    """One server-sent event, whose data is `value` as JSON."""
    data = b"data: %b\n\n" % msgspec.json.encode(value)
    return data if kind is None else b"event: %b\n%b" % (kind.encode(), data)


async def event_stream(
    request: Request,
    engine: Engine,
    engine_request: EngineRequest,
    encode_chunk: Callable[[dict[str, Data]], bytes],
    encode_end: Callable[[], bytes],
    encode_error: Callable[[StagewiseError], bytes] | None,
    media_type: str = EVENT_STREAM,
) -> Response:
    """Submits a request made with `streams=True`. Raises an error that precedes the first bytes.

    The encoders give bytes as they go out: see `event`. With no `encode_error`, a late error
    breaks the connection, so that the caller cannot take what it has for the whole.
    """
    engine_request.traceparent = header(request, "traceparent") or None
    chunks = _Chunks(engine, engine_request, encode_chunk, encode_end)
    try:
        first = await chunks.read()
    except BaseException:
        chunks.close()
        raise
    return _Stream(chunks, first, encode_error, media_type)


class _Chunks:
    def __init__(
        self,
        engine: Engine,
        request: EngineRequest,
        encode_chunk: Callable[[dict[str, Data]], bytes],
        encode_end: Callable[[], bytes],
    ) -> None:
        self._engine = engine
        self._encode_chunk, self._encode_end = encode_chunk, encode_end
        self._ready: deque[Outcome] = deque()
        self._changed = asyncio.Event()
        self._taken = 0
        self._error: Exception | None = None
        self.has_ended = False
        request.on_chunk = self._on_chunk
        self._request = engine.submit(request)
        self._request.watch(DONE, self._changed.set)

    async def read(self) -> bytes:
        """All that is ready. Asking for more is what counts the earlier chunks as read."""
        burst = bytearray()
        while not burst:
            if self._error:
                raise self._error
            if taken := self._taken:
                self._taken = 0
                self._engine.credit(self._request, taken)
            while not self._ready and self._request.state != DONE:
                self._changed.clear()
                await self._changed.wait()
            if not self._ready:
                self._engine.fetch(self._request).result()
                self.has_ended = True
                return self._encode_end()
            try:
                while self._ready and len(burst) < _BURST_BYTES:
                    self._taken += 1
                    burst += await encode_outputs(
                        self._encode_chunk, self._request, self._ready.popleft()
                    )
            except Exception as error:
                self._error = error
        return bytes(burst)

    def close(self) -> None:
        self._request.on_chunk = None
        self._ready.clear()
        self._engine.abandon(self._request)
        if self._request.state == DONE:
            self._engine.fetch(self._request)

    def _on_chunk(self, chunk: Outcome) -> None:
        self._ready.append(chunk)
        self._changed.set()


class _Stream(Response):
    def __init__(
        self,
        chunks: _Chunks,
        first: bytes,
        encode_error: Callable[[StagewiseError], bytes] | None,
        media_type: str,
    ) -> None:
        self._chunks, self._first, self._encode_error = chunks, first, encode_error
        self.status_code, self.media_type = 200, media_type
        # The second keeps nginx from holding chunks back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks, data = self._chunks, self._first
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while not chunks.has_ended:
                # This waits while the caller is behind, which holds the pipeline back.
                await send({"type": "http.response.body", "body": data, "more_body": True})
                # Or a serial pipeline that is always ready would keep the loop to itself.
                await asyncio.sleep(0)
                try:
                    data = await chunks.read()
                except Exception as failure:
                    error = as_stagewise_error(failure)
                    if self._encode_error is None:
                        return scope["state"]["break_off"]()  # type: ignore[no-any-return]
                    data = self._encode_error(error)
                    break
        finally:
            chunks.close()
        await send({"type": "http.response.body", "body": data})
