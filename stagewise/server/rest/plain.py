"""`/pipelines`: requests as plain JSON or as forms, and what there is to call."""

from codecs import BOM_UTF8
from collections import defaultdict
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...executor.engine.engine import Engine
from ...executor.engine.request import Request as EngineRequest
from ...executor.engine.request import SessionUse
from ...executor.tensors.arrays import Data
from ...scheduler.describe import describe
from ...scheduler.errors import InputError, StagewiseError
from .bodies import decode, parse_object, read_body
from .calls import Front, answer, encode_outputs, header, json_response
from .errors import plain_error
from .events import event, event_stream, wants_events
from .forms import Part, parse_form
from .values import from_parts, inputs_from_json, outputs_as_json

# No request can meet a shorter one, so it is the caller's mistake, and no 504 to retry.
LEAST_DEADLINE_S = 0.001


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    inputs: Any = None
    outputs: list[str] | None = None
    deadline: Annotated[float, msgspec.Meta(ge=LEAST_DEADLINE_S)] | None = None
    request_id: str | None = None
    session: str | None = None
    session_start: bool = False
    session_end: bool = False


def routes(front: Front) -> list[Route]:
    catalog = front.catalog

    async def infer(request: Request) -> Response:
        name = request.path_params["name"]
        # Before the body too, which need not be read for a pipeline that is not there.
        catalog.accepting_engine(name)
        body = await read_body(request)
        engine = catalog.accepting_engine(name)
        streams = wants_events(header(request, "accept"))
        kind = header(request, "content-type")
        call = await decode(request, len(body), _read, engine, body, kind, streams)
        del body
        if streams:
            return await event_stream(request, engine, call, _chunk, _done, _error)
        reply = await encode_outputs(_reply, call, await answer(request, engine, call))
        return Response(reply, media_type="application/json")

    async def description(request: Request) -> Response:
        return json_response(describe(catalog.engine(request.path_params["name"]).graph))

    async def listing(_: Request) -> Response:
        await catalog.rescan()
        return json_response({"pipelines": list(map(catalog.status, catalog.names))})

    return [
        front.route("/pipelines/{name:path}", infer, ["POST"]),
        front.route("/pipelines/{name:path}", description, ["GET"]),
        front.route("/pipelines", listing, ["GET"]),
    ]


def _read(engine: Engine, body: bytes, content_type: str, streams: bool) -> EngineRequest:
    version = engine.version
    ports = version.graph.inputs
    # Whatever else the type says: `curl -d` calls JSON a form.
    if content_type[:10].lower() != "multipart/":
        call = _checked(_fields_of(body))
        inputs = {} if call.inputs is None else inputs_from_json(call.inputs, ports)
    else:
        named = defaultdict(list)
        for part in parse_form(body, content_type):
            named[part.name].append(part)
        fields: dict[str, object] = {}
        inputs = {}
        for name, parts in named.items():
            if name in ports:
                inputs[name] = from_parts(parts, ports[name], name)
            elif name in _Call.__struct_fields__[1:]:
                fields[name] = _field(name, parts)
            else:
                inputs[name] = None
        call = _checked(fields)
    session = None
    if call.session is not None:
        session = SessionUse(call.session, call.session_start, call.session_end)
    elif call.session_start or call.session_end:
        raise InputError("session_start and session_end need a `session`")
    # A form sends a field that was left blank as empty text.
    request_id = call.request_id or None
    return version.checker.request(
        inputs, call.outputs, call.deadline, request_id, session=session, streams=streams
    )


def _fields_of(body: bytes) -> dict[str, Any]:
    try:
        return parse_object(body)
    except InputError as error:
        if body.removeprefix(BOM_UTF8).lstrip()[:1] in b"{[":
            raise
        raise InputError(f"{error}; send a file in a form, as with curl -F INPUT=@FILE") from None


def _field(name: str, parts: list[Part]) -> object:
    """One of a form's parts that is no input."""
    if name != "outputs" and len(parts) > 1:
        raise InputError(f"`{name}` is given {len(parts)} times")
    if name in ("deadline", "session_start", "session_end"):
        return parts[0].json(f"`{name}`")
    try:
        texts = [part.data.decode() for part in parts]
    except UnicodeDecodeError:
        raise InputError(f"`{name}` is not UTF-8") from None
    return texts if name == "outputs" else texts[0]


def _checked(fields: dict[str, Any]) -> _Call:
    try:
        return msgspec.convert(fields, _Call)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise InputError(
            f'{str(error)[:300]}; a request is {{"inputs": {{NAME: VALUE}}}}, and may have '
            + ", ".join(_Call.__struct_fields__[1:])
        ) from None


def _reply(outputs: dict[str, Data]) -> bytes:
    return msgspec.json.encode({"outputs": outputs_as_json(outputs)})


def _chunk(outputs: dict[str, Data]) -> bytes:
    return event({"outputs": outputs_as_json(outputs)})


def _done() -> bytes:
    return event({}, "done")


def _error(error: StagewiseError) -> bytes:
    return event(plain_error(error), "error")
