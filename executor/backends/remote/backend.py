"""Calls a remote model from a thread that sleeps while the server works."""

from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache

import msgspec
from google.protobuf.message import DecodeError
from numpy import ndarray

from ....proto import open_inference_pb2 as pb
from ....proto.wire import split_field
from ....scheduler.errors import ConfigError, InputError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import JSON, Signature
from ...rpc.open_inference import decode_tensors, encode_tensors
from ...tensors.arrays import Data
from ..base import Backend, Call, Instance, Resources
from .connection import Connection, RemoteFailure
from .ports import find_signature
from .settings import read_settings, with_local_files

_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER


class RemoteBackend(Backend):
    """Inspects and loads a `remote` module."""

    concurrency = 64
    text_keys = ("target", "model", "version", "token")

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        for key in ("args", "files", "options"):
            if getattr(spec, key):
                raise ConfigError(f"a remote module has no `{key}`; its settings go under `remote`")
        settings = with_local_files(read_settings(spec.target), spec.folder)
        return msgspec.structs.replace(spec, target=msgspec.to_builtins(settings))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        with closing(Connection(read_settings(spec.target))) as connection:
            return find_signature(spec, connection)

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        return _RemoteModel(Connection(read_settings(spec.target)), signature, spec.side_effects)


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

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Data]:
        settings = self._connection.settings
        head = _request_head(settings.model, settings.version, call.outputs)
        for name, shape in self._json_shapes.items():
            if isinstance(text := inputs.get(name), ndarray):
                inputs = {**inputs, name: text.reshape(shape)}
        request = b"".join([head, *encode_tensors(inputs, _RAW_INPUTS, "input")])
        data = self._connection.infer(request, call, retry=not self._side_effects)
        try:
            rest, views = split_field(data, _RAW_OUTPUTS)
            reply = pb.ModelInferResponse.FromString(rest)
            raws = views or reply.raw_output_contents[:]
            return decode_tensors(reply.outputs, raws, self._signature.outputs, "output")
        except (DecodeError, InputError) as error:
            raise RemoteFailure(f"{settings!r} gave a reply that cannot be read: {error}") from None

    def close(self) -> None:
        self._connection.close()


@lru_cache(maxsize=256)
def _request_head(model: str, version: str, outputs: tuple[str, ...]) -> bytes:
    request = pb.ModelInferRequest(model_name=model, model_version=version)
    for name in outputs:
        request.outputs.add(name=name)
    return request.SerializeToString()
