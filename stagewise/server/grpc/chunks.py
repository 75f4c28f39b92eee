"""The server's end of InferChunks: writes one request's chunks as they come.

A chunk counts as read once gRPC has taken it, which it does only while the caller's flow-control
window is open. That window is in bytes, so a caller may also limit the number, with `credit`.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from ...executor.engine.request import DONE, RUNNING, Outcome, Request
from ...executor.rpc.status import ACCEPTED_HEADER
from ...scheduler.machine.taps import left_unread
from ..submission import Submission, encode_for, run_anywhere
from .calls import Context
from .stream import BURST_BYTES

# Gives bytes that can be joined end to end into one message.
Encoder = Callable[[Request, Outcome], bytes]


class ChunkWriter:
    """One call, from its request's submission to its last chunk."""

    def __init__(
        self, context: Context, submission: Submission, credit: float, encode: Encoder
    ) -> None:
        self._context = context
        self._engine, self._request = submission
        self._encode = encode
        self.name = self._request.ticket
        self._credit = credit
        self._written = self._counted_as_read = 0
        self._ready: deque[Outcome] = deque()
        self._changed = asyncio.Event()

    async def serve(self) -> None:
        """Raises the request's error after the chunks that came before it."""
        engine, request = self._engine, self._request
        request.on_chunk, has_large_inputs = self._on_chunk, bool(request.unpacked)
        try:
            self._request = request = engine.submit(request)
            if has_large_inputs:
                # Or the caller's next request could overtake this one while its inputs are copied.
                await request.until(RUNNING)
            await self._context.send_initial_metadata(((ACCEPTED_HEADER, self.name),))
            request.watch(DONE, self._changed.set)
            while self._ready or request.state != DONE:
                await self._changed.wait()
                self._changed.clear()
                await self._write_ready()
            outcome = engine.fetch(request)
            if outcome.error or not (request.streams or request.is_empty):
                self._ready.append(outcome)
                await self._write_ready()
        finally:
            request.on_chunk = None
            self._ready.clear()
            engine.abandon(request)
            if request.streams and request.state == DONE:
                # Nobody can come back for it.
                engine.fetch(request)

    def raise_credit(self, credit: int) -> None:
        self._credit = max(self._credit, credit)
        self._count_read()

    def _on_chunk(self, chunk: Outcome) -> None:
        self._ready.append(chunk)
        self._changed.set()

    async def _write_ready(self) -> None:
        burst: list[bytes] = []
        request, size = self._request, 0
        # Not those that come meanwhile, which would keep the first waiting.
        for _ in range(len(self._ready)):
            try:
                entry = await run_anywhere(
                    encode_for, request, self._encode, request, self._ready.popleft()
                )
            except Exception:
                await self._write(burst)
                raise
            if size + len(entry) > BURST_BYTES:
                await self._write(burst)
                burst, size = [], 0
            burst.append(entry)
            size += len(entry)
        await self._write(burst)

    async def _write(self, burst: list[bytes]) -> None:
        if not burst:
            return
        # The engine has the same limit, but that ends with the request, and its chunks may not.
        ttl_s = self._request.graph.limits.result_ttl_s
        try:
            async with asyncio.timeout(ttl_s):
                await self._context.write(b"".join(burst))
        except TimeoutError:
            raise left_unread(ttl_s) from None
        self._written += len(burst)
        self._count_read()

    def _count_read(self) -> None:
        if more := int(min(self._written, self._credit)) - self._counted_as_read:
            self._counted_as_read += more
            self._engine.credit(self._request, more)
