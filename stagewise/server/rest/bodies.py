"""Reads a request's body within the server's limits: as bytes, or as JSON."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.requests import Request

from ...executor.tensors.json_values import parse_json
from ...executor.tensors.raw import Piece
from ...scheduler.errors import CancelledError, InputError, OverloadedError, TooLargeError
from ..submission import Backlog, on_thread

T = TypeVar("T")

# A body up to this size is decoded on the loop, in about a millisecond at worst.
QUICK_BYTES = 32 * 1024
# A body gets the room that it announces only once it has sent this much.
_GATHERED_BYTES = 128 * 1024
_STEP_BYTES = 4 << 20
_WINDOW_BITS = {"gzip": 31, "deflate": 15}


async def read_body(request: Request) -> bytes:
    """Whole, and no longer compressed."""
    return bytes(await read_buffer(request))


async def read_buffer(request: Request) -> Piece:
    """As `read_body`. A large one is put together as it comes, while each piece is in the cache."""
    scope = request.scope
    headers, front = scope["header_values"], scope["front"]
    limit: int = front.settings.max_message_mb << 20
    backlog: Backlog = front.catalog.backlog
    if (length := int(headers.get("content-length", "0")[-20:])) > limit:
        raise _too_large(limit)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise InputError(f"Content-Encoding must be gzip or deflate, not {encoding[:40]!r}")
    pieces: list[bytes] = []
    whole: memoryview | None = None
    size = 0

    def append(target: memoryview, piece: bytes) -> bool:
        """For the connection. A piece that is refused here comes by `receive`."""
        nonlocal size
        try:
            backlog.take(len(piece))
        except OverloadedError:
            return False
        size += len(piece)
        target[size - len(piece) : size] = piece
        return True

    try:
        while True:
            message = await request.receive()
            if message["type"] != "http.request":
                raise CancelledError("the caller hung up")
            piece = message["body"]
            if size + len(piece) > limit:
                raise _too_large(limit)
            backlog.take(len(piece))
            size += len(piece)
            if whole is not None:
                whole[size - len(piece) : size] = piece
            else:
                pieces.append(piece)
                if _GATHERED_BYTES < size < length:
                    whole = np.empty(length, np.uint8).data
                    whole[:size] = b"".join(pieces)
                    pieces.clear()
                    scope["state"]["append_body"] = partial(append, whole)
            if not message["more_body"]:
                break
        body = b"".join(pieces) if whole is None else whole[:size].toreadonly()
        pieces.clear()
        return body if encoding == "identity" else await _inflated(body, encoding, limit, backlog)
    finally:
        scope["state"].pop("append_body", None)
        backlog.release(size)


async def decode(request: Request, size: int, work: Callable[..., T], *args: Any) -> T:
    """Calls `work(*args)`, which reads `size` bytes of a request: on a thread if they are many."""
    if size <= QUICK_BYTES:
        return work(*args)
    with request.scope["front"].catalog.backlog.hold(size):
        return await on_thread(work, *args)


def parse_object(data: bytes) -> dict[str, Any]:
    if not isinstance(value := parse_json(data), dict):
        raise InputError("the body must be a JSON object")
    return value


async def _inflated(body: Piece, encoding: str, limit: int, backlog: Backlog) -> bytes:
    """In steps, so that the backlog counts the bytes that there really are."""
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    rest, pieces, size = memoryview(body), [], 0
    try:
        while not inflater.eof:
            given = rest[:_STEP_BYTES]
            piece = await on_thread(inflater.decompress, given, _STEP_BYTES)
            if not (given or piece):
                break
            rest = rest[len(given) - len(inflater.unconsumed_tail) :]
            if size + len(piece) > limit:
                raise _too_large(limit)
            backlog.take(len(piece))
            size += len(piece)
            pieces.append(piece)
        if not inflater.eof or inflater.unused_data or rest:
            raise InputError(f"the body is not one whole {encoding} stream")
        return pieces[0] if len(pieces) == 1 else await on_thread(b"".join, pieces)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    finally:
        backlog.release(size)


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"the body is larger than the server's --max-message-mb of {limit >> 20}")
