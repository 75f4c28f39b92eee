"""A remote model's signature: what its server says, and what the pipeline file declares."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
from grpc import StatusCode
from msgspec.structs import replace

from ....proto import open_inference_pb2 as pb
from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.linking.tensor_types import disagreement, filled
from ....scheduler.signature import JSON, TEXT_DTYPES, Signature, TensorType
from ...rpc.open_inference import DTYPES, SIGNATURE_PARAMETER, why_not_carried
from ..declared import no_such_output
from .connection import Connection, RemoteFailure

_ANSWER_S = 5.0
_TENSOR = TensorType(sequence=False)
# These mean that the server is not up yet, or offers no metadata.
_NO_METADATA = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNIMPLEMENTED)


def find_signature(spec: ModuleSpec, connection: Connection) -> Signature:
    advice = "to load without the server, declare the module's `outputs`"
    try:
        theirs = _ask_server(connection)
    except RemoteFailure as failure:
        if failure.code not in _NO_METADATA:
            raise ConfigError(str(failure)) from None
        if not spec.outputs:
            raise ConfigError(f"{failure}\n{advice}") from None
        theirs = Signature({}, {})
    if not theirs.outputs and not spec.outputs:
        raise ConfigError(f"{connection.settings!r} lists no outputs; declare the module's own")
    inputs = theirs.inputs or dict.fromkeys(spec.inputs, _TENSOR)
    outputs = {name: _output(name, spec, theirs) for name in spec.outputs} or theirs.outputs
    if yields := theirs.yields or connection.settings.decoupled:
        if connection.settings.is_rest:
            text = "is decoupled, which REST cannot carry; give its gRPC port as the `target`"
            raise ConfigError(f"{connection.settings!r} {text}")
        outputs = _in_replies(outputs)
    refused = {
        name: f"it {reason}"
        for name, port in (*inputs.items(), *outputs.items())
        if (reason := why_not_carried(port))
    }
    return Signature(
        {name: _input(port) for name, port in inputs.items()},
        {
            name: replace(filled(port, _TENSOR), final=port.final)
            for name, port in outputs.items()
            if name not in refused
        },
        refused,
        yields=yields,
    )


def _in_replies(outputs: dict[str, TensorType]) -> dict[str, TensorType]:
    """Each reply of a decoupled model may hold any of its streams."""
    are_several = sum(not port.final for port in outputs.values()) > 1
    return {
        name: replace(port, optional=True) if are_several and not port.final else port
        for name, port in outputs.items()
    }


def _ask_server(connection: Connection) -> Signature:
    metadata, config = connection.describe(_ANSWER_S)
    yields = config.model_transaction_policy.decoupled
    if SIGNATURE_PARAMETER in config.parameters:
        with suppress(msgspec.DecodeError):
            text = config.parameters[SIGNATURE_PARAMETER].string_value
            signature = msgspec.json.decode(text, type=Signature)
            return _as_generator(signature) if yields else signature
    optional = {port.name for port in config.input if port.optional}
    inputs, outputs = _read_ports(metadata.inputs, optional), _read_ports(metadata.outputs, set())
    return Signature(inputs, outputs, yields=yields)


def _as_generator(pipeline: Signature) -> Signature:
    outputs = {
        name: replace(port, sequence=False, stream=False)
        if port.stream
        else replace(port, final=True)
        for name, port in pipeline.outputs.items()
    }
    return Signature(pipeline.inputs, outputs, yields=True)


def _read_ports(
    tensors: Iterable[pb.ModelMetadataResponse.TensorMetadata], optional: set[str]
) -> dict[str, TensorType]:
    """An empty shape may be a scalar's, or one that the server does not know."""
    return {
        t.name: TensorType(
            DTYPES.get(t.datatype), tuple(t.shape) or None, False, t.name in optional
        )
        for t in tensors
    }


def _input(port: TensorType) -> TensorType:
    """BYTES takes `string`, `bytes` and `json` alike, so the source decides."""
    return filled(replace(port, dtype=None) if port.dtype in TEXT_DTYPES else port, _TENSOR)


def _output(name: str, spec: ModuleSpec, theirs: Signature) -> TensorType:
    declared = spec.outputs[name]
    if not theirs.outputs:
        return declared
    if (port := theirs.outputs.get(name)) is None:
        raise ConfigError(no_such_output(name, theirs.outputs))
    if port.dtype in TEXT_DTYPES and declared.dtype in (*TEXT_DTYPES, JSON):
        port = replace(port, dtype=declared.dtype)
    if disagreement(port, declared):
        raise ConfigError(f"output {name!r} is declared {declared}, but the model's is {port}")
    optional, final = declared.optional or port.optional, declared.final or port.final
    return replace(filled(declared, port), optional=optional, final=final)
