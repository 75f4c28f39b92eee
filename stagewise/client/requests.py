"""Turns a caller's arguments into messages, and replies into arrays."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ..executor.rpc.status import decode_error
from ..executor.rpc.tensors import decode_tensors, encode_tensors, split_tensors
from ..executor.tensors.arrays import conform_request
from ..executor.tensors.json_values import own_copy
from ..proto import pipeline_executor_pb2 as pb
from ..proto.wire import Buffer, split_field
from ..scheduler.errors import InputError
from ..scheduler.signature import TensorType

Inputs = Mapping[str, object]
Outputs = dict[str, Any]
Ports = dict[str, TensorType]


class Sent(NamedTuple):
    """A serialized RunRequest, and what it was made from."""

    data: bytes
    inputs: Inputs
    ports: Ports

    def is_unchanged(self, options: bytes) -> bool:
        """False if the caller has since written to its inputs, as one who reuses a buffer does."""
        try:
            return encode_request(options, self.inputs, self.ports) == self.data
        except InputError:
            return False


def encode_request(options: bytes, inputs: Inputs, ports: Ports) -> bytes:
    """A whole RunRequest. Lists and scalars are converted here, since the server never does."""
    field = pb.RunRequest.INPUTS_FIELD_NUMBER
    return b"".join([options, *encode_tensors(field, conform_request(inputs, ports), ports)])


def split_replies(message: bytes) -> Sequence[Buffer]:
    """The serialized OutputReplies in a StreamReplies."""
    _, views = split_field(message, pb.StreamReplies.REPLIES_FIELD_NUMBER)
    return views or [r.SerializeToString() for r in pb.StreamReplies.FromString(message).replies]


def decode_reply(data: Buffer) -> Outputs:
    """The arrays of a serialized OutputReply, or its error."""
    rest, views = split_tensors(data, pb.OutputReply.OUTPUTS_FIELD_NUMBER)
    reply = pb.OutputReply.FromString(rest)
    if reply.HasField("error"):
        raise decode_error(reply.error)
    outputs = decode_tensors(reply.outputs, "output", views)
    return {name: own_copy(output) for name, output in outputs.items()}


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid Unicode") from None
    return text


def checked_seconds(seconds: object, what: str) -> float:
    if not isinstance(seconds, Real):
        raise InputError(f"{what} must be a number of seconds, not {seconds!r}")
    return float(seconds)
