"""A remote model's calls over REST, made from the same messages as those over gRPC."""

import select
import socket
import ssl
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote, urlsplit

import grpc
import msgspec
from google.protobuf.json_format import ParseDict
from grpc import StatusCode

from ....proto import open_inference_pb2 as pb
from ....proto.wire import split_field
from ....scheduler.errors import InputError
from ...rpc.channels import channel_credentials, message_limit
from ...rpc.open_inference import encode_tensors
from ...rpc.open_inference_json import (
    LENGTH_HEADER,
    JsonTensor,
    read_json,
    read_tensors,
    split_body,
    write_tensor,
)
from ...tensors.raw import Piece
from .connection import Connection, Interrupt, if_offered
from .settings import Settings

_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
# A cancel cannot end the making of a connection, so that has a limit of its own.
_CONNECT_S = 5.0
_ERROR_CHARACTERS = 4000
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    502: StatusCode.UNAVAILABLE,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}


class _Reply(msgspec.Struct):
    outputs: list[JsonTensor] = []


class _Failure(grpc.RpcError):
    """An HTTP failure as gRPC would give it, so that both are retried by one rule."""

    def __init__(self, code: StatusCode, text: str) -> None:
        self._code, self._text = code, text

    def code(self) -> StatusCode:
        return self._code

    def details(self) -> str:
        return self._text


class RestConnection(Connection):
    """Keeps a socket for each call that has been in flight at once."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        url = urlsplit(settings.target)
        self._address = url.netloc
        self._path = f"{url.path.rstrip('/')}/v2/models/{quote(settings.model, safe='')}"
        if settings.version:
            self._path += f"/versions/{quote(settings.version, safe='')}"
        self._tls = _tls_context(settings) if url.scheme == "https" else None
        self._idle: deque[HTTPConnection] = deque()

    def describe(self, timeout: float) -> tuple[pb.ModelMetadataResponse, pb.ModelConfig]:
        metadata, config = pb.ModelMetadataResponse(), pb.ModelConfig()
        with self.reading():
            text, _ = self._exchange("", (), {}, timeout, Interrupt())
            ParseDict(read_json(text, dict), metadata, ignore_unknown_fields=True)
            with if_offered():
                text, _ = self._exchange("/config", (), {}, timeout, Interrupt())
                ParseDict(read_json(text, dict), config, ignore_unknown_fields=True)
        return metadata, config

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _attempt(self, request: bytes, timeout: float | None, interrupt: Interrupt) -> bytes:
        pieces = _request_body(request, self.settings.binary)
        headers = {"content-type": "application/json"}
        if self.settings.binary:
            headers = {"content-type": "application/octet-stream"}
            headers[LENGTH_HEADER] = str(len(pieces[0]))
        body, length = self._exchange("/infer", pieces, headers, timeout, interrupt)
        try:
            text, tail = split_body(body, length)
            outputs = read_json(text, _Reply).outputs
            raws = zip(outputs, read_tensors(outputs, tail, "output"), strict=True)
            tensors = [(t.name, t.datatype, tuple(t.shape), raw) for t, raw in raws]
            return b"".join(encode_tensors(tensors, _RAW_OUTPUTS))
        except (InputError, ValueError) as error:
            raise self._unreadable(error) from None

    def _exchange(
        self,
        path: str,
        pieces: Sequence[Piece],
        headers: dict[str, str],
        timeout: float | None,
        interrupt: Interrupt,
    ) -> tuple[bytes, str | None]:
        """The reply's body and its LENGTH_HEADER. With no `pieces` the call is a GET."""
        headers = {**headers, **dict(self._metadata), "content-length": str(sum(map(len, pieces)))}
        limit, link = message_limit(self.settings.max_message_mb), self._take_link()
        try:
            if timeout is not None and timeout <= 0:
                raise TimeoutError("the deadline has passed")
            if link.sock is None:
                link.connect()
            link.sock.settimeout(timeout)
            interrupt.set_target(partial(_hang_up, link.sock))
            # A server may refuse a request, and hang up, before it has read the body.
            with suppress(BrokenPipeError, ConnectionResetError):
                link.request("POST" if pieces else "GET", self._path + path, pieces, headers)
            with link.getresponse() as reply:
                body = reply.read(limit + 1)
                if len(body) <= limit and reply.length:
                    raise HTTPException("the reply is cut short")
        except (OSError, HTTPException) as error:
            is_late = isinstance(error, TimeoutError) and link.sock is not None
            link.close()
            if interrupt.is_set():
                raise grpc.FutureCancelledError from None
            code = StatusCode.DEADLINE_EXCEEDED if is_late else StatusCode.UNAVAILABLE
            raise _Failure(code, str(error)) from None
        # Or a late cancel would hang up on the socket's next call.
        interrupt.set_target(None)
        if reply.status == 200 and len(body) <= limit and not interrupt.is_set():
            self._idle.append(link)
        else:
            link.close()
        if len(body) > limit:
            raise _Failure(StatusCode.RESOURCE_EXHAUSTED, "the reply is larger than max_message_mb")
        if reply.status != 200:
            text = f"HTTP {reply.status}: {self.redact(_error_text(body))[:_ERROR_CHARACTERS]}"
            raise _Failure(_CODES.get(reply.status, StatusCode.UNKNOWN), text)
        return body, reply.getheader(LENGTH_HEADER)

    def _take_link(self) -> HTTPConnection:
        with suppress(IndexError):
            while (link := self._idle.pop()).sock is None or _is_closed(link.sock):
                link.close()
            return link
        if self._tls:
            return HTTPSConnection(self._address, timeout=_CONNECT_S, context=self._tls)
        return HTTPConnection(self._address, timeout=_CONNECT_S)


def _request_body(request: bytes, binary: bool) -> list[Piece]:
    rest, views = split_field(request, _RAW_INPUTS)
    message = pb.ModelInferRequest.FromString(rest)
    raws: Sequence[Piece] = views or message.raw_input_contents[:]
    parameters = {name: value.ListFields()[0][1] for name, value in message.parameters.items()}
    header = {
        "inputs": [
            write_tensor((t.name, t.datatype, tuple(t.shape), raw), binary, "input")
            for t, raw in zip(message.inputs, raws, strict=True)
        ],
        "outputs": [
            {"name": output.name, "parameters": {"binary_data": binary}}
            for output in message.outputs
        ],
        "parameters": parameters | {"binary_data_output": binary},
    }
    return [msgspec.json.encode(header), *(raws if binary else ())]


def _error_text(body: bytes) -> str:
    with suppress(InputError, KeyError):
        return str(read_json(body, dict)["error"])
    return body.decode(errors="replace")


def _tls_context(settings: Settings) -> ssl.SSLContext:
    # For its errors, which say what is wrong with which file.
    channel_credentials(ca=settings.tls_ca, cert=settings.tls_cert, key=settings.tls_key)
    context = ssl.create_default_context(cafile=settings.tls_ca)
    if settings.tls_cert:
        context.load_cert_chain(settings.tls_cert, settings.tls_key)
    return context


def _is_closed(idle: socket.socket) -> bool:
    """An idle socket has nothing to read but its end."""
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))


def _hang_up(link: socket.socket) -> None:
    with suppress(OSError):
        # Not a TLS socket's own method, which drops state that the reading thread needs.
        socket.socket.shutdown(link, socket.SHUT_RDWR)
