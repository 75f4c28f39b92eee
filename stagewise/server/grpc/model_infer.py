"""ModelInfer and ModelStreamInfer: a request's way in, and its reply's way out."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from ...executor.engine.request import Outcome, Request, SessionUse
from ...executor.rpc.open_inference import (
    EMPTY_FINAL_PARAMETER,
    FINAL_PARAMETER,
    decode_tensors,
    encode_tensors,
    why_not_carried,
)
from ...executor.rpc.status import encode_error
from ...executor.tensors.arrays import Data
from ...executor.tensors.raw import Piece
from ...proto import open_inference_pb2 as pb
from ...proto.wire import field_header, joined_field, split_field
from ...scheduler.errors import CodedError, InputError, StagewiseError
from ...scheduler.signature import MAX_RANK
from ..catalog import Catalog
from ..submission import LONG_WORK_ELEMENTS, Submission, leave_loop, result_of, run_anywhere
from .calls import check_parts, parse
from .model_metadata import check_version, is_decoupled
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
# To pass over one of these would give an answer other than the one asked for.
_REFUSED_PARAMETERS = {
    "shared_memory_region": "tensors in a client's shared memory",
    "classification": "the classification extension",
}


class InferCall(NamedTuple):
    """A parsed `ModelInferRequest`."""

    message: pb.ModelInferRequest
    # Kept apart, since going through the message would copy each of them twice.
    raws: Sequence[Piece]


def parse_call(catalog: Catalog, data: bytes) -> InferCall:
    rest, raws = split_field(data, _RAW_INPUTS)
    message = parse(catalog, pb.ModelInferRequest, rest)
    return InferCall(message, raws or message.raw_input_contents[:])


async def infer(catalog: Catalog, data: bytes, traceparent: str | None) -> bytes:
    call, (engine, request) = await catalog.decode(_read, data, traceparent)
    outcome = await engine.outcome(engine.submit(request))
    return await run_anywhere(_encode_unary_reply, call, outcome)


def _read(
    catalog: Catalog, data: bytes, traceparent: str | None
) -> tuple[pb.ModelInferRequest, Submission]:
    call = parse_call(catalog, data)
    return call.message, _submission(catalog, call, traceparent, is_unary=True)


def _encode_unary_reply(call: pb.ModelInferRequest, outcome: Outcome) -> bytes:
    return b"".join(_encode_reply(call, result_of(outcome)))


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
        session = _value_of(parameters["sequence_id"]) if "sequence_id" in parameters else None
        if session:
            return engine.name, str(session)
        return object() if version.has_stream_outputs else None

    def prepare(self, message: InferCall, received_at: float) -> Submission:
        return _submission(self.catalog, message, self.traceparent, received_at)

    def encode_reply(self, message: InferCall, request: Request, outcome: Outcome) -> bytes:
        call, outputs = message.message, result_of(outcome)
        is_empty = request.streams or (request.is_empty and is_decoupled(request.graph))
        if is_empty and not _flag(call.parameters, EMPTY_FINAL_PARAMETER):
            return b""
        return _wrap(_encode_reply(call, outputs))

    def encode_chunk(self, message: InferCall, chunk: Outcome) -> bytes:
        return _wrap(_encode_reply(message.message, result_of(chunk)), _NOT_FINAL)

    def pack(self, replies: list[bytes]) -> list[bytes]:
        return [reply for reply in replies if reply]

    def encode_failure(self, message: InferCall, error: StagewiseError) -> bytes:
        call = message.message
        failure = pb.ModelStreamInferResponse(error_message=encode_error(error).message)
        which = pb.ModelInferResponse(model_name=call.model_name, id=call.id)
        return failure.SerializeToString() + _wrap([which.SerializeToString()])


def _submission(
    catalog: Catalog,
    call: InferCall,
    traceparent: str | None,
    received_at: float | None = None,
    *,
    is_unary: bool = False,
) -> Submission:
    message, raws = call
    name = message.model_name
    engine = catalog.accepting_engine(name)
    version = engine.version
    graph = version.graph
    check_version(graph, message.model_version)
    if (streams := version.has_stream_outputs) and is_unary:
        raise CodedError(
            "ModelInfer RPC doesn't support models with decoupled transaction policy: "
            f"pipeline {name!r} has stream outputs, so call ModelStreamInfer",
            status="UNIMPLEMENTED",
        )
    if streams:
        _flag(message.parameters, EMPTY_FINAL_PARAMETER)
    # For the reply, which a reload may come before.
    message.model_version = str(graph.model_version)
    inputs, outputs = message.inputs[:], message.outputs[:]
    for tensors in (inputs, outputs):
        for tensor in tensors:
            if tensor.parameters:
                _check_parameters(tensor.parameters)
    wanted = [output.name for output in outputs] or None
    for output, port in graph.output_types.items():
        if (reason := why_not_carried(port)) and (wanted is None or output in wanted):
            raise InputError(f"output {output!r} {reason}; ask for the others by name")
    for tensor in inputs:
        if tensor.datatype == "BYTES" or not raws:
            if (count := prod(tensor.shape[:MAX_RANK])) > LONG_WORK_ELEMENTS:
                leave_loop()
            # One whose shape overstates its contents is refused as such below.
            if tensor.datatype == "BYTES" and 4 * count <= sum(map(len, raws)):
                check_parts(0, count, version.max_bytes)
    parameters = message.parameters
    request = version.checker.request(
        decode_tensors(inputs, raws, graph.inputs, "input"),
        wanted,
        _read_deadline(parameters) if parameters else None,
        None,
        received_at,
        # As in Triton, a model with no state passes over a sequence id.
        session=_read_session(parameters) if version.has_state else None,
        streams=streams,
    )
    request.traceparent = traceparent
    return Submission(engine, request)


def _check_parameters(parameters: Mapping[str, pb.InferParameter]) -> None:
    for name, feature in _REFUSED_PARAMETERS.items():
        if name in parameters and _value_of(parameters[name]):
            raise InputError(f"parameter {name!r} asks for {feature}, which Stagewise lacks")


def _read_deadline(parameters: Mapping[str, pb.InferParameter]) -> float | None:
    _check_parameters(parameters)
    microseconds = _value_of(parameters["timeout"]) if "timeout" in parameters else 0
    if type(microseconds) is not int or microseconds < 0:
        raise InputError("parameter 'timeout' must be a whole number of microseconds, at least 0")
    return microseconds / 1e6 or None


def _read_session(parameters: Mapping[str, pb.InferParameter]) -> SessionUse | None:
    name = _value_of(parameters["sequence_id"]) if "sequence_id" in parameters else None
    if not name:
        return None
    if type(name) not in (int, str):
        raise InputError("parameter 'sequence_id' must be a whole number or a string")
    starts, ends = _flag(parameters, "sequence_start"), _flag(parameters, "sequence_end")
    return SessionUse(str(name), starts, ends, restarts=True)


def _flag(parameters: Mapping[str, pb.InferParameter], name: str) -> bool:
    value = _value_of(parameters[name]) if name in parameters else False
    if not isinstance(value, bool):
        raise InputError(f"parameter {name!r} must be a bool")
    return value


def _value_of(parameter: pb.InferParameter) -> object:
    field = parameter.WhichOneof("parameter_choice")
    return getattr(parameter, field) if field else None


def _encode_reply(call: pb.ModelInferRequest, outputs: dict[str, Data]) -> list[Piece]:
    pieces: list[Piece] = [_reply_head(call.model_name, call.model_version)]
    if request_id := call.id.encode():
        pieces += (field_header(pb.ModelInferResponse.ID_FIELD_NUMBER, len(request_id)), request_id)
    if len(outputs) > 1 and call.outputs:
        # Some clients take outputs by position, in the order in which they asked.
        names = [output.name for output in call.outputs]
        outputs = {name: outputs[name] for name in names if name in outputs}
    return pieces + encode_tensors(outputs, _RAW_OUTPUTS, "output")


@lru_cache(maxsize=1024)
def _reply_head(name: str, version: str) -> bytes:
    return pb.ModelInferResponse(model_name=name, model_version=version).SerializeToString()


def _wrap(reply: list[Piece], mark: bytes = _FINAL) -> bytes:
    return joined_field(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, [mark, *reply])
