"""Calls a remote model from a thread that sleeps while the server works."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache

import msgspec
from numpy import ndarray

from ....proto import open_inference_pb2 as pb
from ....proto.wire import split_field
from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec, Traits
from ....scheduler.signature import JSON, Signature
from ...rpc.open_inference import (
    EMPTY_FINAL_PARAMETER,
    FINAL_PARAMETER,
    decode_tensors,
    encode_tensors,
    raw_tensors,
    sequence_id_of,
)
from ...tensors.arrays import Data
from ...tensors.raw import Piece
from ..base import Backend, Call, Instance, Resources
from .connection import Connection, RemoteFailure
from .grpc_calls import GrpcConnection
from .ports import find_signature
from .rest_calls import RestConnection
from .settings import read_settings, with_local_files

_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_WANTS_FINAL = pb.ModelInferRequest(
    parameters={EMPTY_FINAL_PARAMETER: pb.InferParameter(bool_param=True)}
).SerializeToString()
# The key, in a session's state, of the mark that the server has started its sequence.
_STARTED = "started"


class RemoteBackend(Backend):
    """Inspects and loads a `remote` module."""

    traits = Traits(streams_may_come_apart=True)
    concurrency = 64
    text_keys = ("target", "model", "version", "token")

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        for key in ("args", "files", "options"):
            if getattr(spec, key):
                raise ConfigError(f"a remote module has no `{key}`; its settings go under `remote`")
        settings = with_local_files(read_settings(spec.target), spec.folder)
        return msgspec.structs.replace(spec, target=msgspec.to_builtins(settings))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        with closing(_connect(spec)) as connection:
            return find_signature(spec, connection)

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        return _RemoteModel(_connect(spec), signature, spec.side_effects)


def _connect(spec: ModuleSpec) -> Connection:
    settings = read_settings(spec.target)
    return RestConnection(settings) if settings.is_rest else GrpcConnection(settings)


class _RemoteModel(Instance):
    takes_json_text = True

    def __init__(self, connection: Connection, signature: Signature, side_effects: bool) -> None:
        self._connection = connection
        self._signature = signature
        self._side_effects = side_effects
        # Another server may want the one text with axes.
        self._json_shapes = {
            name: (1,) * len(port.shape)
            for name, port in signature.inputs.items()
            if port.dtype == JSON and port.shape
        }

    def run(
        self, inputs: Mapping[str, Data], call: Call
    ) -> Mapping[str, Data] | Iterator[Mapping[str, Data]]:
        settings = self._connection.settings
        head = _request_head(settings.model, settings.version, call.outputs) + _sequence_of(call)
        for name, shape in self._json_shapes.items():
            if isinstance(text := inputs.get(name), ndarray):
                inputs = {**inputs, name: text.reshape(shape)}
        pieces = [head, *encode_tensors(raw_tensors(inputs, "input"), _RAW_INPUTS)]
        if self._signature.yields:
            return self._elements(b"".join([_WANTS_FINAL, *pieces]), call)
        data = self._connection.infer(b"".join(pieces), call, retry=not self._side_effects)
        _note_answer(call)
        with self._connection.reading():
            rest, views = split_field(data, _RAW_OUTPUTS)
            return self._outputs_of(pb.ModelInferResponse.FromString(rest), views)

    def _elements(self, request: bytes, call: Call) -> Iterator[Mapping[str, Data]]:
        connection, ports = self._connection, self._signature.outputs
        assert isinstance(connection, GrpcConnection)
        finals: dict[str, Data] = {}
        with closing(connection.stream(request, call, retry=not self._side_effects)) as replies:
            for data in replies:
                with connection.reading():
                    message = pb.ModelStreamInferResponse.FromString(data)
                    reply = message.infer_response
                    outputs = self._outputs_of(reply, ())
                if text := message.error_message:
                    raise RemoteFailure(f"{connection.settings!r} gave: {connection.redact(text)}")
                _note_answer(call)
                outputs = {name: outputs[name] for name in ports if name in outputs}
                finals |= {name: outputs.pop(name) for name in list(outputs) if ports[name].final}
                if outputs:
                    yield outputs
                if reply.parameters[FINAL_PARAMETER].bool_param:
                    break
            else:
                raise RemoteFailure(f"{connection.settings!r} ended before its final reply")
        if finals:
            yield finals

    def _outputs_of(self, reply: pb.ModelInferResponse, views: Sequence[Piece]) -> dict[str, Data]:
        raws = views or reply.raw_output_contents[:]
        return decode_tensors(reply.outputs, raws, self._signature.outputs, "output")

    def close(self) -> None:
        self._connection.close()


@lru_cache(maxsize=256)
def _request_head(model: str, version: str, outputs: tuple[str, ...]) -> bytes:
    request = pb.ModelInferRequest(model_name=model, model_version=version)
    for name in outputs:
        request.outputs.add(name=name)
    return request.SerializeToString()


def _sequence_of(call: Call) -> bytes:
    """The part of a request that passes a `stateful: session` module's session on."""
    if call.session is None:
        return b""
    request = pb.ModelInferRequest()
    parameters = request.parameters
    if isinstance(name := sequence_id_of(call.session.id), int):
        parameters["sequence_id"].int64_param = name
    else:
        parameters["sequence_id"].string_param = name
    parameters["sequence_start"].bool_param = _STARTED not in call.session.state
    parameters["sequence_end"].bool_param = call.ends_session
    return request.SerializeToString()


def _note_answer(call: Call) -> None:
    if call.session:
        call.session.state[_STARTED] = True
