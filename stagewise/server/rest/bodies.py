"""Reads a request's body within the server's limits: as bytes, as JSON, or as a form."""

import codecs
import json
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from ...executor.tensors.json_values import (
    MAX_DEPTH,
    MAX_ELEMENTS,
    has_too_many_elements,
    without_duplicates,
)
from ...executor.tensors.raw import Piece
from ...scheduler.errors import CancelledError, InputError, OverloadedError, TooLargeError
from ..submission import Backlog, on_thread

T = TypeVar("T")

# A body up to this size is decoded on the loop, in about a millisecond at worst.
QUICK_BYTES = 32 * 1024
MAX_PARTS = 1024
# A body gets the room that it announces only once it has sent this much.
_GATHERED_BYTES = 128 * 1024
_WINDOW_BITS = {"gzip": 31, "deflate": 15}


class Part(NamedTuple):
    """One field of a multipart form. Only an upload has a `filename`."""

    name: str
    data: bytes
    filename: str | None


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


async def read_json(request: Request) -> dict[str, Any]:
    """The body, which must be one JSON object."""
    body = await read_body(request)
    return await decode(request, len(body), parse_object, body)


async def read_form(request: Request) -> list[Part]:
    body = await read_body(request)
    content_type = request.scope["header_values"].get("content-type", "")
    return await decode(request, len(body), parse_form, body, content_type)


def parse_object(data: bytes, *, allow_nan: bool = False) -> dict[str, Any]:
    if not isinstance(value := parse_json(data, allow_nan=allow_nan), dict):
        raise InputError("the body must be a JSON object")
    return value


def parse_json(data: bytes, what: str = "the body", *, allow_nan: bool = False) -> Any:
    """`allow_nan` takes the bare words NaN and Infinity, which are not JSON."""
    try:
        text = data.removeprefix(codecs.BOM_UTF8).decode()
        if has_too_many_elements(text):
            raise TooLargeError(f"{what} holds more than {2 * MAX_ELEMENTS:,} JSON values")
        return (_LENIENT if allow_nan else _STRICT).decode(text)
    except RecursionError:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep") from None
    except (InputError, ValueError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None


def parse_form(body: bytes, content_type: str) -> list[Part]:
    """Not with Starlette's parser, which takes half a form for a whole one, and writes to disk."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError("the body must be multipart/form-data, with a boundary")
    form = _Form()
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": lambda data, start, end: form.field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: form.value.extend(data[start:end]),
                "on_header_end": form.end_header,
                "on_part_data": lambda data, start, end: form.data.append(data[start:end]),
                "on_part_end": form.end_part,
                "on_end": form.end,
            },
        )
        parser.write(body)
    except (FormParserError, UnicodeError) as error:
        raise InputError(f"the form cannot be read: {error}") from None
    if not form.is_whole:
        raise InputError("the form ends before its last boundary")
    return form.parts


class _Form:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_whole = False
        self.field, self.value = bytearray(), bytearray()
        self.data: list[bytes] = []
        self._options: dict[bytes, bytes] = {}

    def end_header(self) -> None:
        if self.field.lower() == b"content-disposition":
            self._options = parse_options_header(bytes(self.value))[1]
        self.field, self.value = bytearray(), bytearray()

    def end_part(self) -> None:
        if b"name" not in self._options:
            raise InputError("a part of the form has no name")
        if len(self.parts) == MAX_PARTS:
            raise TooLargeError(f"a form may have at most {MAX_PARTS:,} parts")
        file = self._options.get(b"filename")
        filename = None if file is None else file.decode(errors="replace")
        self.parts.append(Part(self._options[b"name"].decode(), b"".join(self.data), filename))
        self.data, self._options = [], {}

    def end(self) -> None:
        self.is_whole = True


async def _inflated(body: Piece, encoding: str, limit: int, backlog: Backlog) -> bytes:
    # Deflate makes at most 1,032 bytes of one.
    with backlog.hold(min(limit, 1032 * len(body))):
        return await on_thread(_inflate, body, encoding, limit)


def _inflate(body: Piece, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    if len(data) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise InputError(f"the body is not one whole {encoding} stream")
    return data


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"the body is larger than the server's --max-message-mb of {limit >> 20}")


def _refuse_word(word: str) -> NoReturn:
    raise InputError(f'write {word} as the string "{word}"')


# Not msgspec, which keeps the last of two equal keys without a word.
_STRICT = json.JSONDecoder(object_pairs_hook=without_duplicates, parse_constant=_refuse_word)
_LENIENT = json.JSONDecoder(object_pairs_hook=without_duplicates)
