"""The OpenAPI document of `/pipelines`, with the types of each pipeline that is running."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...scheduler.graph import Graph
from ...scheduler.signature import JSON, TensorType
from .calls import Front, json_response
from .events import EVENT_STREAM
from .plain import LEAST_DEADLINE_S

Schema = dict[str, Any]

_JSON_TYPE = "application/json"
_TEXT: Schema = {"type": "string"}
_FLOAT: Schema = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
_FIELDS: Schema = {
    "deadline": {"type": "number", "minimum": LEAST_DEADLINE_S, "description": "Seconds from now."},
    "request_id": {**_TEXT, "maxLength": 1024, "description": "Makes a retry safe."},
    "session": {**_TEXT, "minLength": 1, "maxLength": 1024},
    "session_start": {"type": "boolean"},
    "session_end": {"type": "boolean"},
}
_FAILURES = {
    "400": "The request does not fit the pipeline",
    "401": "The token is missing or wrong",
    "403": "The request needs TLS, or comes from another web origin",
    "404": "There is no such pipeline or session",
    "413": "The request is too large",
    "429": "The pipeline is full; see Retry-After",
    "500": "A module failed",
    "503": "The pipeline is not running, or the request was cancelled",
    "504": "The deadline passed",
}


def routes(front: Front) -> list[Route]:
    release = version("stagewise")

    async def serve(_: Request) -> Response:
        graphs = [engine.graph for engine in front.catalog.running.values()]
        return json_response(_document(graphs, release, front.access.needs_token))

    return [front.route("/openapi.json", serve, ["GET"])]


def _document(graphs: Iterable[Graph], release: str, needs_token: bool) -> Schema:
    state = {"enum": ["ready", "starting", "stopped", "unhealthy"]}
    entry = _object({"name": _TEXT, "state": state, "problem": _TEXT}, ["name", "state"])
    listing = _object({"pipelines": _list(entry)}, ["pipelines"])
    paths = {"/pipelines": {"get": _operation("list", "List the pipelines", listing)}}
    for graph in graphs:
        summary = f"Describe the ports and modules of {graph.name}"
        paths[f"/pipelines/{quote(graph.name, safe='')}"] = {
            "get": _operation(f"describe_{graph.name}", summary, {"type": "object"}),
            "post": _inference(graph),
        }
    details = {"message": _TEXT, "type": _TEXT, "module": {"type": ["string", "null"]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stagewise", "version": release},
        "paths": paths,
        "components": {
            "schemas": {"Error": _object({"error": _object(details, details)}, ["error"])},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if needs_token else [],
    }


def _operation(name: str, summary: str, reply: Schema) -> Schema:
    error = {_JSON_TYPE: {"schema": {"$ref": "#/components/schemas/Error"}}}
    responses = {"200": {"description": "Success", "content": {_JSON_TYPE: {"schema": reply}}}}
    responses |= {code: {"description": text, "content": error} for code, text in _FAILURES.items()}
    return {"operationId": name, "summary": summary, "responses": responses}


def _inference(graph: Graph) -> Schema:
    # No output is required, since a request may ask for only some.
    reply = _object({"outputs": _object(_ports(graph.output_types, is_output=True))}, ["outputs"])
    operation = _operation(f"infer_{graph.name}", f"Run {graph.name}", reply)
    operation["responses"]["200"]["content"][EVENT_STREAM] = {"schema": _TEXT}

    needed = [name for name, port in graph.inputs.items() if not port.optional]
    session = ["session"] if graph.needs_session else []
    fields = {"outputs": _list({"enum": list(graph.outputs)}), **_FIELDS}
    inputs = _object(_ports(graph.inputs, is_output=False), needed)
    # A request that only ends its session has no inputs.
    body = _object({"inputs": inputs, **fields}, session or (["inputs"] if needed else []))
    parts = {name: _part(port) for name, port in graph.inputs.items()}
    form = _object(fields | parts, session or needed)
    content = {_JSON_TYPE: {"schema": body}, "multipart/form-data": {"schema": form}}
    return operation | {"requestBody": {"required": True, "content": content}}


def _ports(ports: Mapping[str, TensorType], *, is_output: bool) -> Schema:
    return {
        name: _value(port, is_output) | {"description": str(port)} for name, port in ports.items()
    }


def _value(port: TensorType, is_output: bool) -> Schema:
    schema: Schema = {}
    if port.dtype != JSON:
        if port.shape is None or port.sequence is None:
            if port.dtype is not None:
                schema = {"anyOf": [_element(port.dtype, is_output), {"type": "array"}]}
        else:
            schema = _element(port.dtype, is_output)
            for size in reversed(port.shape):
                schema = _list(schema, size)
    return _list(schema) if port.sequence else schema


def _element(dtype: str | None, is_output: bool) -> Schema:
    if dtype is None:
        return {}
    if dtype == "bool":
        return {"type": "boolean"}
    if dtype == "string":
        return _TEXT
    if dtype == "bytes":
        return _object({"base64": {**_TEXT, "contentEncoding": "base64"}}, ["base64"])
    if "int" in dtype:
        span = np.iinfo(dtype)
        return {"type": "integer", "minimum": int(span.min), "maximum": int(span.max)}
    return _list(_FLOAT, 2) if is_output and "complex" in dtype else _FLOAT


def _part(port: TensorType) -> Schema:
    if port.dtype in ("bytes", "uint8"):
        return {**_TEXT, "format": "binary", "description": f"{port}, as a file"}
    return {**_TEXT, "description": f"{port}, as {'text' if port.dtype == 'string' else 'JSON'}"}


def _list(items: Schema, size: int | str = -1) -> Schema:
    fixed = {"minItems": size, "maxItems": size} if isinstance(size, int) and size >= 0 else {}
    return {"type": "array", "items": items, **fixed}


def _object(properties: Schema, required: Iterable[str] = ()) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": names} if (names := list(required)) else {})
