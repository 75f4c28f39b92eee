"""How each protocol spells a request, and where the answer is in its reply."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from peers.workload import Array, Workload, WrongAnswer

from stagewise.proto import open_inference_pb2 as inference
from stagewise.proto import pipeline_executor_pb2 as native

from .connections import CallFailed, Connection, GrpcBursts, GrpcUnary, Http1
from .http1 import Events, Pool, Tensors, split_json
from .streaming import GrpcChunks, GrpcStreams
from .workloads import REQUESTS_A_SESSION


@dataclass(frozen=True)
class Wire:
    connection: type[Connection]
    path: str
    encode: Callable[[Workload, Array], bytes]
    # None for a server that only echoes.
    decode: Callable[[Any], Array] | None
    # Adds to a request its session's number, and whether that starts or ends.
    mark: Callable[[bytes, int, bool, bool], bytes] | None = None
    # For an open loop, if `connection` carries one request at a time.
    pool: type[Connection] | None = None


class Script:
    """A workload's requests, encoded once, and the check of every reply."""

    def __init__(self, workload: Workload, wire: Wire) -> None:
        self._workload, self._decode, self._answers = workload, wire.decode, workload.answers()
        messages = [wire.encode(workload, request) for request in workload.requests()]
        for index in range(len(messages)) if wire.mark else ():
            session, turn = divmod(index, REQUESTS_A_SESSION)
            ends = turn == REQUESTS_A_SESSION - 1
            messages[index] = wire.mark(messages[index], session + 1, turn == 0, ends)
        self.requests = [wire.connection.wrap(message, wire.path) for message in messages]
        self._known_right: list[object] = [None if wire.decode else each for each in messages]

    def check(self, index: int, reply: bytes | list[bytes]) -> None:
        # Nearly every reply is, to the byte, one that was decoded and found right before.
        if reply != self._known_right[index]:
            if self._decode is None:
                raise WrongAnswer("the echo differs from its request")
            self._workload.check(self._decode(reply), self._answers[index])
            self._known_right[index] = reply


def encode_body(workload: Workload, request: Array) -> bytes:
    if request.dtype != object:
        return request.tobytes()
    return request.item() if request.ndim == 0 else request[0].encode()


def decode_body(reply: bytes) -> Array:
    return np.frombuffer(reply, np.float32)[None]


def encode_inference(workload: Workload, request: Array, *, text_shape: tuple[int, ...]) -> bytes:
    message, body = inference.ModelInferRequest(), encode_body(workload, request)
    message.model_name = workload.folder.name
    if request.dtype == object:
        message.inputs.add(
            name=workload.input, datatype="BYTES", shape=text_shape if request.ndim else ()
        )
        body = len(body).to_bytes(4, "little") + body
    else:
        message.inputs.add(name=workload.input, datatype="FP32", shape=request.shape)
    message.raw_input_contents.append(body)
    return message.SerializeToString()


def decode_lines(raw: bytes) -> Array:
    lines = []
    while raw:
        end = 4 + int.from_bytes(raw[:4], "little")
        lines.append(raw[4:end].decode())
        raw = raw[end:]
    return np.array(lines, object)


def decode_inference(reply: bytes) -> Array:
    return output_of(inference.ModelInferResponse.FromString(reply))


def decode_streamed(reply: bytes) -> Array:
    return output_of(inference.ModelStreamInferResponse.FromString(reply).infer_response)


def mark_inference(request: bytes, session: int, starts: bool, ends: bool) -> bytes:
    message = inference.ModelInferRequest()
    message.parameters["sequence_id"].int64_param = session
    message.parameters["sequence_start"].bool_param = starts
    message.parameters["sequence_end"].bool_param = ends
    return request + message.SerializeToString()


def output_of(message: inference.ModelInferResponse) -> Array:
    if lines := [n for n, output in enumerate(message.outputs) if output.name == "text"]:
        return decode_lines(message.raw_output_contents[lines[0]])
    if [output.datatype for output in message.outputs] != ["FP32"]:
        raise WrongAnswer(f"expected one FP32 output, and got {message.outputs}")
    array = np.frombuffer(message.raw_output_contents[0], np.float32)
    return array.reshape(tuple(message.outputs[0].shape))


def encode_native(workload: Workload, request: Array) -> bytes:
    tensor = native.Tensor(name=workload.input, shape=request.shape)
    if request.dtype == object:
        tensor.dtype = "string"
        tensor.strings.extend(request)
    else:
        tensor.dtype, tensor.data = "float32", request.tobytes()
    return native.RunRequest(pipeline=workload.folder.name, inputs=[tensor]).SerializeToString()


def decode_native(reply: bytes) -> Array:
    return native_output_of(native.OutputReply.FromString(reply))


def decode_chunks(replies: list[bytes]) -> Array:
    bursts = map(native.StreamReplies.FromString, replies)
    return np.array([native_output_of(reply) for burst in bursts for reply in burst.replies])


def mark_native(request: bytes, session: int, starts: bool, ends: bool) -> bytes:
    fields = native.RunRequest(session=str(session), session_start=starts, session_end=ends)
    return request + fields.SerializeToString()


def native_output_of(message: native.OutputReply) -> Array:
    if message.HasField("error"):
        raise CallFailed(message.error.message)
    (tensor,) = message.outputs
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tuple(tensor.shape))


def encode_tensors(workload: Workload, request: Array) -> bytes:
    """As tritonclient spells it."""
    message = inference.ModelInferRequest.FromString(
        encode_inference(workload, request, text_shape=(1,))
    )
    (tensor,), (raw,) = message.inputs, message.raw_input_contents
    given = {"name": tensor.name, "shape": tensor.shape[:], "datatype": tensor.datatype}
    given["parameters"] = {"binary_data_size": len(raw)}
    return compact({"inputs": [given], "parameters": {"binary_data_output": True}}) + raw


def mark_tensors(request: bytes, session: int, starts: bool, ends: bool) -> bytes:
    call, length = split_json(request)
    call["parameters"] |= {"sequence_id": session, "sequence_start": starts, "sequence_end": ends}
    return compact(call) + request[length:]


def decode_tensors(reply: bytes) -> Array:
    head, length = split_json(reply)
    if [output["datatype"] for output in head["outputs"]] != ["FP32"]:
        raise WrongAnswer(f"expected one FP32 output, and got {head}")
    return np.frombuffer(reply, np.float32, offset=length).reshape(head["outputs"][0]["shape"])


def decode_events(events: list[bytes]) -> Array:
    return np.array([[json.loads(event.removeprefix(b"data:"))["y"]] for event in events], "f4")


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def open_inference(*text_shape: int) -> Wire:
    return Wire(
        GrpcUnary,
        "/inference.GRPCInferenceService/ModelInfer",
        lambda workload, request: encode_inference(workload, request, text_shape=text_shape),
        decode_inference,
    )


OPEN_INFERENCE = open_inference(1)
# A Triton model that batches needs an axis after the batch's.
OPEN_INFERENCE_BATCHED = open_inference(1, 1)
INFER_STREAM = Wire(
    GrpcBursts, "/stagewise.v1.PipelineExecutor/InferStream", encode_native, decode_native
)
HTTP = Wire(Http1, "/inference", encode_body, decode_body)
REST = Wire(Tensors, "/v2/models/{}/infer", encode_tensors, decode_tensors, pool=Pool)
GENERATE_STREAM = Wire(
    Events,
    "/v2/models/streams/generate_stream",
    lambda workload, request: compact({workload.input: request[0].tolist()}),
    decode_events,
)

MODEL_STREAM_INFER = replace(
    OPEN_INFERENCE, connection=GrpcStreams, path="/inference.GRPCInferenceService/ModelStreamInfer"
)
ELEMENTS = replace(
    MODEL_STREAM_INFER, decode=lambda replies: np.array([*map(decode_streamed, replies)])
)
SEQUENCES = replace(MODEL_STREAM_INFER, decode=decode_streamed, mark=mark_inference)
CHUNKS = Wire(
    GrpcChunks, "/stagewise.v1.PipelineExecutor/InferChunks", encode_native, decode_chunks
)


def wire_for(workload: Workload, usual: Wire) -> Wire:
    """What takes the place of a system's usual protocol for streams and for sessions."""
    if usual is REST:
        mark = mark_tensors if workload.kind == "sessions" else None
        own = replace(REST, path=REST.path.format(workload.folder.name), mark=mark)
        return GENERATE_STREAM if workload.kind == "streams" else own
    if workload.kind == "streams":
        return CHUNKS if usual is INFER_STREAM else ELEMENTS
    if workload.kind == "sessions":
        return replace(usual, mark=mark_native) if usual is INFER_STREAM else SEQUENCES
    return usual
