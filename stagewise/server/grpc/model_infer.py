"""ModelInfer and ModelStreamInfer: a request's way in, and its reply's way out."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

from ...executor.engine.request import Outcome, Request
from ...executor.rpc.open_inference import (
    EMPTY_FINAL_PARAMETER,
    FINAL_PARAMETER,
    encode_tensors,
)
from ...executor.rpc.status import encode_error
from ...executor.tensors.raw import Piece
from ...proto import open_inference_pb2 as pb
from ...proto.wire import field_header, joined_field, split_field
from ...scheduler.errors import StagewiseError
from ..catalog import Catalog
from ..inference.requests import InferCall, flag, value_of
from ..submission import Submission, encode_for, inline_outputs, result_of, run_anywhere
from .calls import parse
from .stream import Stream

_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
# Triton's clients count a stream's requests as finished by this mark.
_FINAL, _NOT_FINAL = (
    pb.ModelInferResponse(
        parameters={FINAL_PARAMETER: pb.InferParameter(bool_param=is_final)}
    ).SerializeToString()
    for is_final in (True, False)
)
_NO_STREAMS = (
    "ModelInfer RPC doesn't support models with decoupled transaction policy: "
    "pipeline {!r} has stream outputs, so call ModelStreamInfer"
)


def parse_call(catalog: Catalog, data: bytes) -> InferCall:
    rest, raws = split_field(data, _RAW_INPUTS)
    message = parse(catalog, pb.ModelInferRequest, rest)
    return InferCall(catalog, message, raws or message.raw_input_contents[:])


async def infer(catalog: Catalog, data: bytes, traceparent: str | None) -> bytes:
    call, (engine, request) = await catalog.decode(_read, data, traceparent)
    outcome = await engine.outcome(engine.submit(request))
    return await run_anywhere(encode_for, request, _encode_unary_reply, call, outcome)


def _read(catalog: Catalog, data: bytes, traceparent: str | None) -> tuple[InferCall, Submission]:
    call = parse_call(catalog, data)
    return call, call.submission(traceparent, no_streams=_NO_STREAMS)


def _encode_unary_reply(call: InferCall, outcome: Outcome) -> bytes:
    return b"".join(_encode_reply(call, outcome))


class InferStream(Stream[InferCall]):
    def unpack(self, data: bytes) -> Sequence[InferCall]:
        return (parse_call(self.catalog, data),)

    def lane_of(self, message: InferCall) -> Hashable:
        call = message.message
        if (engine := self.catalog.engines.get(call.model_name)) is None:
            return None
        version = engine.version
        if not (version.has_stream_outputs or version.has_state):
            return None
        parameters = call.parameters
        session = value_of(parameters["sequence_id"]) if "sequence_id" in parameters else None
        if session:
            return engine.name, str(session)
        return object() if version.has_stream_outputs else None

    def prepare(self, message: InferCall, received_at: float) -> Submission:
        return message.submission(self.traceparent, received_at)

    def encode_reply(self, message: InferCall, request: Request, outcome: Outcome) -> bytes:
        parameters = message.message.parameters
        is_empty = request.streams or (request.is_empty and request.graph.has_stream_outputs)
        if is_empty and not outcome.error and not flag(parameters, EMPTY_FINAL_PARAMETER):
            return b""
        return _wrap(_encode_reply(message, outcome))

    def encode_chunk(self, message: InferCall, chunk: Outcome) -> bytes:
        return _wrap(_encode_reply(message, chunk), _NOT_FINAL)

    def pack(self, replies: list[bytes]) -> list[bytes]:
        return [reply for reply in replies if reply]

    def encode_failure(self, message: InferCall, error: StagewiseError) -> bytes:
        call = message.message
        failure = pb.ModelStreamInferResponse(error_message=encode_error(error).message)
        which = pb.ModelInferResponse(model_name=call.model_name, id=call.id)
        return failure.SerializeToString() + _wrap([which.SerializeToString()])


def _encode_reply(call: InferCall, outcome: Outcome) -> list[Piece]:
    message, outputs = call.message, inline_outputs(outcome) or result_of(outcome)
    pieces: list[Piece] = [_reply_head(message.model_name, message.model_version)]
    if request_id := message.id.encode():
        pieces += (field_header(pb.ModelInferResponse.ID_FIELD_NUMBER, len(request_id)), request_id)
    return pieces + encode_tensors(call.deliver(outputs), _RAW_OUTPUTS)


@lru_cache(maxsize=1024)
def _reply_head(name: str, version: str) -> bytes:
    return pb.ModelInferResponse(model_name=name, model_version=version).SerializeToString()


def _wrap(reply: list[Piece], mark: bytes = _FINAL) -> bytes:
    return joined_field(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, [mark, *reply])
