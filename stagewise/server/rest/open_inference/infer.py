"""`/v2/models/NAME/infer`: JSON and binary tensors, to the request that gRPC makes too."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import msgspec
from google.protobuf.internal.containers import MessageMap
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ....executor.engine.request import Outcome
from ....executor.rpc.open_inference_json import (
    LENGTH_HEADER,
    JsonTensor,
    Parameters,
    read_json,
    read_tensors,
    split_body,
    write_tensor,
)
from ....executor.tensors.raw import Piece
from ....proto import open_inference_pb2 as pb
from ....scheduler.errors import InputError, StagewiseError
from ...catalog import Catalog
from ...inference.requests import InferCall
from ...parts import check_parts
from ...submission import (
    LONG_WORK_ELEMENTS,
    Backlog,
    Submission,
    encode_for,
    inline_outputs,
    leave_loop,
    result_of,
    run_anywhere,
)
from ..bodies import QUICK_BYTES, read_buffer
from ..calls import answer, header
from ..errors import message_of
from .repeats import Repeat

NO_STREAMS = (
    "this route doesn't support models with decoupled transaction policy: "
    "pipeline {!r} has stream outputs, so call generate_stream, or ModelStreamInfer over gRPC"
)
# Up to this size, joining a reply's pieces costs less than sending them one by one.
_JOINED_BYTES = 64 * 1024
_REMEMBERED_BYTES = 2048
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


class Wanted(msgspec.Struct):
    """An output that a request asks for."""

    name: str
    parameters: Parameters | None = None


class Header(msgspec.Struct):
    """The JSON of an inference request."""

    inputs: list[JsonTensor]
    outputs: list[Wanted] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class _Form(NamedTuple):
    """How the caller wants its outputs."""

    binary: bool
    by_output: dict[str, bool]
    shared: set[str]


class _Parsed(msgspec.Struct):
    """A request's JSON, read."""

    asked: Header
    form: _Form
    # A ModelInferRequest with no data.
    message: bytes
    # Whether all of its inputs follow the JSON, and all of its outputs go in the reply.
    is_binary: bool
    repeat: Repeat | None = None


def error_body(error: StagewiseError) -> object:
    return {"error": message_of(error)}


async def infer(catalog: Catalog, request: Request) -> Response:
    path = request.path_params
    # Before the body too, which need not be read for a pipeline that is not there, or is full.
    engine = catalog.accepting_engine(path["name"])
    # A request that only ends its session needs no room.
    if not engine.version.has_state:
        engine.check_room()
    length = header(request, LENGTH_HEADER) or None
    call, form, submission = await catalog.decode(_read, await read_buffer(request), path, length)
    outcome = await answer(request, *submission)
    text, raws = await run_anywhere(encode_for, submission.request, _encode, call, form, outcome)
    if not raws:
        return Response(text, media_type="application/json")
    return _BinaryReply(text, raws, catalog.backlog)


def call_of(catalog: Catalog, path: dict[str, str], asked: Header, tail: Piece) -> InferCall:
    name = path["name"]
    message = _message_of(asked, name, path.get("version", ""), catalog.max_bytes_of(name))
    return InferCall(catalog, message, read_tensors(asked.inputs, tail, "input"))


def _message_of(asked: Header, name: str, version: str, max_bytes: int) -> pb.ModelInferRequest:
    outputs = asked.outputs or ()
    check_parts(len(asked.inputs) + len(outputs), 0, max_bytes)
    try:
        message = pb.ModelInferRequest(model_name=name, model_version=version, id=asked.id or "")
        if asked.parameters:
            _copy(asked.parameters, message.parameters)
        for tensor in asked.inputs:
            added = message.inputs.add(
                name=tensor.name, datatype=tensor.datatype, shape=tensor.shape
            )
            if tensor.parameters:
                _copy(tensor.parameters, added.parameters)
        for output in outputs:
            wanted = message.outputs.add(name=output.name)
            if output.parameters:
                _copy(output.parameters, wanted.parameters)
    except (ValueError, OverflowError) as error:
        text = "the request has a number beyond 64 bits, or text that is not Unicode"
        raise InputError(f"{text}: {str(error)[:200]}") from None
    return message


def reply_head(call: InferCall) -> dict[str, object]:
    message = call.message
    head: dict[str, object] = {"id": message.id} if message.id else {}
    return head | {"model_name": message.model_name, "model_version": message.model_version}


def _read(
    catalog: Catalog, body: Piece, path: dict[str, str], length: str | None
) -> tuple[InferCall, _Form, Submission]:
    text, tail = split_body(body, length)
    if len(text) > QUICK_BYTES:
        leave_loop()
    name = path["name"]
    is_repeated = len(text) <= _REMEMBERED_BYTES and (tail or b"shared_memory_region" in text)
    parse = _parse_once if is_repeated else _parse
    parsed = parse(text, name, path.get("version", ""), catalog.max_bytes_of(name))
    if repeat := parsed.repeat:
        engine = catalog.accepting_engine(name)
        if request := repeat.request(engine.version, tail):
            return repeat.call, parsed.form, Submission(engine, request)
    raws = read_tensors(parsed.asked.inputs, tail, "input")
    call = InferCall(catalog, pb.ModelInferRequest.FromString(parsed.message), raws)
    engine, request = submission = call.submission(None, no_streams=NO_STREAMS)
    # On a thread, a reload may have come in between.
    if is_repeated and parsed.is_binary and (version := engine.version).graph is request.graph:
        parsed.repeat = Repeat.of(call, version, request)
    return call, parsed.form, submission


def _parse(text: bytes, name: str, version: str, max_bytes: int) -> _Parsed:
    asked = read_json(text, Header)
    form = _Form(_flag(asked.parameters or {}, "binary_data_output", False), {}, set())
    for output in asked.outputs or ():
        if parameters := output.parameters:
            form.by_output[output.name] = _flag(parameters, "binary_data", form.binary)
            if parameters.get("shared_memory_region"):
                form.shared.add(output.name)
    message = _message_of(asked, name, version, max_bytes).SerializeToString()
    is_binary = all(
        (each.parameters or {}).get("binary_data_size") is not None for each in asked.inputs
    )
    return _Parsed(asked, form, message, is_binary and not form.shared)


# With binary tensors or shared memory, a caller sends the same JSON again and again.
_parse_once = lru_cache(maxsize=256)(_parse)


def _copy(parameters: Parameters, target: "MessageMap[str, pb.InferParameter]") -> None:
    for name, value in parameters.items():
        # Those of the binary extension mean nothing beyond this file.
        if value is not None and not name.startswith("binary_data"):
            is_large = type(value) is int and value >= 1 << 63
            field = "uint64_param" if is_large else _PARAMETER_FIELDS[type(value)]
            setattr(target[name], field, value)


def _flag(parameters: Parameters, name: str, default: bool) -> bool:
    if not isinstance(value := parameters.get(name, default), bool):
        raise InputError(f"parameter {name!r} must be a bool")
    return value


def _encode(call: InferCall, form: _Form, outcome: Outcome) -> tuple[bytes, list[Piece]]:
    records: list[dict[str, object]] = []
    raws: list[Piece] = []
    for tensor in call.deliver(inline_outputs(outcome) or result_of(outcome)):
        name, datatype, shape, raw = tensor
        if name in form.shared:
            # Triton's C++ client takes any `parameters` here to mean a binary tensor.
            records.append({"name": name, "datatype": datatype, "shape": shape})
            continue
        if binary := form.by_output.get(name, form.binary):
            raws.append(raw)
        elif prod(shape) > LONG_WORK_ELEMENTS:
            leave_loop()
        records.append(write_tensor(tensor, binary, "output"))
    return msgspec.json.encode(reply_head(call) | {"outputs": records}), raws


class _BinaryReply(Response):
    """Large tensors go to the socket straight from where the pipeline left them."""

    def __init__(self, text: bytes, raws: Sequence[Piece], backlog: Backlog) -> None:
        self._pieces, self._backlog = [text, *raws], backlog
        self.status_code = 200
        self._size = sum(map(len, self._pieces))
        self.raw_headers = [
            (b"content-type", b"application/octet-stream"),
            (b"content-length", b"%d" % self._size),
            (LENGTH_HEADER.encode(), b"%d" % len(text)),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._size <= _JOINED_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(self._pieces)})
        # It counts until the caller has taken it: the last `send` waits for that.
        self._backlog.take(self._size, force=True)
        try:
            for piece in self._pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            self._backlog.release(self._size)
