"""The routes, and the calls that are only a gRPC method's messages as JSON."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....executor.rpc.open_inference_json import read_json
from ....proto import open_inference_pb2 as pb
from ....scheduler.errors import InputError, TooLargeError
from ...inference.service import OpenInference
from ..bodies import QUICK_BYTES, read_body
from ..calls import Front, Handler, json_response
from .generate import generate, generate_stream
from .infer import error_body, infer

M = TypeVar("M", bound=Message)
R = TypeVar("R", bound=Message)


def routes(front: Front) -> list[Route]:
    catalog = front.catalog
    service = OpenInference(catalog, "binary_tensor_data", "generate")
    found: list[Route] = []

    def add(method: str, handler: Handler, *paths: str, **access: bool) -> None:
        for path in paths:
            route = front.route(f"/v2{path}", handler, [method], error_body=error_body, **access)
            found.append(route)

    def model(verb: str) -> tuple[str, str]:
        """A name may have slashes, so the longer form must be tried first."""
        return f"/models/{{name:path}}/versions/{{version}}{verb}", f"/models/{{name:path}}{verb}"

    def memory(kind: str, verb: str) -> tuple[str, str]:
        return f"/{kind}sharedmemory/{verb}", f"/{kind}sharedmemory/region/{{name:path}}/{verb}"

    # First, since routes are tried in order.
    add("POST", partial(infer, catalog), *model("/infer"))
    add("POST", partial(generate, catalog), *model("/generate"))
    add("POST", partial(generate_stream, catalog), *model("/generate_stream"))

    add("GET", _call(service.server_live, pb.ServerLiveRequest), "/health/live", probe=True)
    ready = _call(service.server_ready, pb.ServerReadyRequest, _readiness)
    add("GET", ready, "/health/ready", probe=True)
    ready = _call(service.model_ready, pb.ModelReadyRequest, _readiness)
    add("GET", ready, *model("/ready"), probe=True)

    add("GET", _call(service.server_metadata, pb.ServerMetadataRequest), "")
    statistics = _call(service.statistics, pb.ModelStatisticsRequest)
    add("GET", statistics, "/models/stats", *model("/stats"))
    config = _call(service.model_config, pb.ModelConfigRequest, _only("config"))
    add("GET", config, *model("/config"))
    add("GET", _call(service.model_metadata, pb.ModelMetadataRequest), *model(""))

    index = _call(service.index, pb.RepositoryIndexRequest, _only("models"))
    add("POST", index, "/repository/index")
    load = _call(service.load, pb.RepositoryModelLoadRequest)
    add("POST", load, "/repository/models/{model_name:path}/load", control=True)
    unload = _call(service.unload, pb.RepositoryModelUnloadRequest)
    add("POST", unload, "/repository/models/{model_name:path}/unload", control=True)

    register = _call(service.register, pb.SystemSharedMemoryRegisterRequest)
    add("POST", register, memory("system", "register")[1])
    status = _call(service.regions, pb.SystemSharedMemoryStatusRequest, _regions)
    add("GET", status, *memory("system", "status"))
    unregister = _call(service.unregister, pb.SystemSharedMemoryUnregisterRequest)
    add("POST", unregister, *memory("system", "unregister"))
    status = _call(service.cuda_regions, pb.CudaSharedMemoryStatusRequest, _regions)
    add("GET", status, *memory("cuda", "status"))
    unregister = _call(service.cuda_unregister, pb.CudaSharedMemoryUnregisterRequest)
    add("POST", unregister, *memory("cuda", "unregister"))
    return found


def _call(
    method: Callable[[M], Awaitable[R]],
    request_type: type[M],
    respond: Callable[[dict[str, Any]], Response] = json_response,
) -> Handler:
    """The request's fields come from the body and the path."""

    async def handle(request: Request) -> Response:
        if len(body := await read_body(request)) > QUICK_BYTES:
            raise TooLargeError(f"this call's body may have at most {QUICK_BYTES >> 10} KB")
        fields = (read_json(body, dict) if body.strip() else {}) | request.path_params
        if isinstance(parameters := fields.get("parameters"), dict):
            # Only their presence matters, and JSON does not wrap their values as the message does.
            fields["parameters"] = {name: {} for name in parameters}
        try:
            call = ParseDict(fields, request_type(), ignore_unknown_fields=True)
        except (ParseError, ValueError) as error:
            raise InputError(str(error)[:300]) from None
        return respond(_as_json(await method(call)))

    return handle


def _readiness(reply: dict[str, Any]) -> Response:
    response = json_response(reply)
    response.status_code = 200 if reply["ready"] else 400
    return response


def _only(field: str) -> Callable[[dict[str, Any]], Response]:
    return lambda reply: json_response(reply[field])


def _regions(reply: dict[str, Any]) -> Response:
    return json_response(list(reply.get("regions", {}).values()))


def _as_json(message: Message) -> dict[str, Any]:
    """Not protobuf's own form, in which a 64-bit number is a string."""
    record: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            record[field.name] = {key: _as_json(item) for key, item in value.items()}
        elif field.is_repeated:
            record[field.name] = [_element(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            record[field.name] = _element(field, value)
    return record


def _element(field: Any, value: Any) -> object:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return _as_json(value) if field.message_type else value
