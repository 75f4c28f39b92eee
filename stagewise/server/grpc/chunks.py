"""The server's end of InferChunks: writes one request's chunks as they come.

A chunk counts as read once gRPC has taken it, which it does only while the caller's flow-control
window is open. So a caller that stops reading suspends the source.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from ...executor.engine.request import DONE, RUNNING, Outcome, Request
from ...executor.rpc.status import ACCEPTED_HEADER
from ...scheduler.errors import CancelledError
from ..catalog import Catalog
from ..submission import Submission, run_anywhere
from .calls import Context
from .stream import BURST_BYTES

# Gives bytes that can be joined end to end into one message.
Encoder = Callable[[Request, Outcome], bytes]


async def send_chunks(
    catalog: Catalog, context: Context, submission: Submission, encode: Encoder
) -> None:
    """Submits the request. Raises its error after the chunks that came before that."""
    engine, request = submission
    ready: deque[Outcome] = deque()
    changed = asyncio.Event()

    def on_chunk(chunk: Outcome) -> None:
        ready.append(chunk)
        changed.set()

    async def write(burst: list[bytes]) -> None:
        # The engine has the same limit, but it ends with the request, and `ready` may not.
        ttl_s = request.graph.limits.result_ttl_s
        try:
            async with asyncio.timeout(ttl_s):
                await context.write(b"".join(burst))
        except TimeoutError:
            text = f"a chunk of the stream was left unread for limits.result_ttl_s of {ttl_s:g} s"
            raise CancelledError(text) from None
        engine.credit(request, len(burst))

    async def write_ready() -> None:
        burst: list[bytes] = []
        size = 0
        # Not those that come meanwhile, which would keep the first waiting.
        for _ in range(len(ready)):
            try:
                entry = await run_anywhere(encode, request, ready.popleft())
            except Exception:
                if burst:
                    await write(burst)
                raise
            if burst and size + len(entry) > BURST_BYTES:
                await write(burst)
                burst, size = [], 0
            burst.append(entry)
            size += len(entry)
        if burst:
            await write(burst)

    request.on_chunk, has_large_inputs = on_chunk, bool(request.unpacked)
    request = engine.submit(request)
    catalog.streams += 1
    try:
        if has_large_inputs:
            # Or the caller's next request could overtake this one while its inputs are copied.
            await request.until(RUNNING)
        await context.send_initial_metadata(((ACCEPTED_HEADER, "1"),))
        request.watch(DONE, changed.set)
        while ready or request.state != DONE:
            await changed.wait()
            changed.clear()
            await write_ready()
        outcome = engine.fetch(request)
        if outcome.error or not (request.streams or request.is_empty):
            ready.append(outcome)
            await write_ready()
    finally:
        catalog.streams -= 1
        ready.clear()
        engine.abandon(request)
        if request.streams and request.state == DONE:
            # Nobody can come back for it.
            engine.fetch(request)
