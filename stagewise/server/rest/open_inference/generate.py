"""Triton's generate extension: one JSON object of inputs, and one of outputs for each reply."""

from functools import partial
from math import prod
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ....executor.rpc.open_inference import DATATYPES, why_not_carried
from ....executor.rpc.open_inference_json import JsonTensor, elements_of, nested_array, read_json
from ....executor.tensors.arrays import Data, dtype_name
from ....executor.tensors.json_values import from_python
from ....scheduler.errors import InputError
from ....scheduler.signature import JSON, TensorType
from ...catalog import Catalog
from ...inference.requests import InferCall
from ...submission import Submission, leave_loop
from ..bodies import QUICK_BYTES, read_body
from ..calls import answer, encode_outputs
from ..events import EVENT_STREAM, event, event_stream
from .infer import NO_STREAMS, Header, call_of, error_body, reply_head

# For a port that declares no dtype, by the types of its elements: the first that occurs.
_DATATYPES = {str: "BYTES", float: "FP64", int: "INT64", bool: "BOOL"}


async def generate(catalog: Catalog, request: Request) -> Response:
    call, submission = await _accept(catalog, request, NO_STREAMS)
    outcome = await answer(request, *submission)
    text = await encode_outputs(
        lambda outputs: msgspec.json.encode(_reply(call, outputs)), submission.request, outcome
    )
    return Response(text, media_type="application/json")


async def generate_stream(catalog: Catalog, request: Request) -> Response:
    call, submission = await _accept(catalog, request, "")
    if not submission.request.streams:
        outcome = await answer(request, *submission)
        text = await encode_outputs(partial(_event, call), submission.request, outcome)
        return Response(text, media_type=EVENT_STREAM)
    return await event_stream(
        request, *submission, partial(_event, call), bytes, lambda error: event(error_body(error))
    )


async def _accept(
    catalog: Catalog, request: Request, no_streams: str
) -> tuple[InferCall, Submission]:
    catalog.accepting_engine(request.path_params["name"])
    return await catalog.decode(_read, await read_body(request), request.path_params, no_streams)


def _read(
    catalog: Catalog, body: bytes, path: dict[str, str], no_streams: str
) -> tuple[InferCall, Submission]:
    if len(body) > QUICK_BYTES:
        leave_loop()
    graph = catalog.accepting_engine(path["name"]).graph
    for name, port in graph.output_types.items():
        if reason := why_not_carried(port):
            raise InputError(f"output {name!r} {reason}; call /pipelines/{graph.name} instead")
    ports = graph.inputs
    fields: dict[str, Any] = read_json(body, dict)
    if "parameters" not in ports:
        if not isinstance(more := fields.pop("parameters", None) or {}, dict):
            raise InputError("`parameters` must be an object")
        if twice := fields.keys() & more.keys():
            raise InputError(f"{min(twice)[:200]!r} is given twice")
        fields |= more
    asked = Header([], parameters=(parameters := {}))
    for name, value in fields.items():
        if name not in ports:
            if isinstance(value, list | dict):
                raise InputError(
                    f"{name[:200]!r} is no input, and a parameter must be a number, a string or "
                    f"a bool; the inputs are: {', '.join(ports)}"
                )
            parameters[name] = value
        elif value is not None:
            try:
                asked.inputs.append(_tensor(name, value, ports[name]))
            except InputError as error:
                raise InputError(f"input {name!r} {error}") from None
    if isinstance(request_id := parameters.get("id"), str):
        asked.id = request_id
    call = call_of(catalog, path, asked, b"")
    return call, call.submission(None, no_streams=no_streams)


def _tensor(name: str, value: object, port: TensorType) -> JsonTensor:
    if port.dtype == JSON:
        return JsonTensor(name, "BYTES", [], data=from_python(value).item().decode())
    nested = nested_array(value)
    if (datatype := DATATYPES.get(port.dtype or "")) is None:
        kinds = set(map(type, nested.reshape(-1)))
        datatype = next((_DATATYPES[kind] for kind in _DATATYPES if kind in kinds), "FP64")
    shape = list(nested.shape)
    if port.shape is not None and nested.ndim <= 1:
        # A flat list fills the last free axis.
        shape = [axis if isinstance(axis, int) and axis >= 0 else 1 for axis in port.shape]
        if free := [i for i, axis in enumerate(port.shape) if axis != shape[i]]:
            shape[free[-1]] = nested.size // max(prod(shape), 1)
    return JsonTensor(name, datatype, shape, data=value)


def _reply(call: InferCall, outputs: dict[str, Data]) -> dict[str, object]:
    """As in Triton, a tensor is a flat list, or its one element."""
    reply = reply_head(call)
    for tensor in call.deliver(outputs):
        name, items = tensor[0], elements_of(tensor, "output")
        array = outputs[name]
        if not isinstance(array, list) and dtype_name(array) == JSON:
            reply[name] = msgspec.Raw(bytes(array.item()))
        else:
            reply[name] = items[0] if len(items) == 1 else items
    return reply


def _event(call: InferCall, outputs: dict[str, Data]) -> bytes:
    return event(_reply(call, outputs))
