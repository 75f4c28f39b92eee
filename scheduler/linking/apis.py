"""The well-known APIs that a pipeline can be offered under, and the check that it fits them."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ..graph import Graph
from ..signature import ITEM_SIZES, JSON, TensorType
from .report import KeyPath, Report, did_you_mean, listing
from .tensor_types import FREE, disagreement

_INTEGERS = tuple(name for name in ITEM_SIZES if "int" in name)
_FLOATS = tuple(name for name in ITEM_SIZES if "float" in name)


class Role(NamedTuple):
    """What an API needs of one of a pipeline's ports."""

    # For messages.
    needs: str
    dtypes: tuple[str, ...]
    # Any one of them will do.
    shapes: tuple[tuple[int, ...], ...]
    is_input: bool = False
    optional: bool = False
    may_stream: bool = False


_TEXT_IN = Role("string []", ("string",), ((),), is_input=True)
_TEXTS_IN = Role("string [n]", ("string",), ((FREE,),), is_input=True)
_TEXT_OUT = Role("string [], or a stream of them", ("string",), ((),), may_stream=True)
_COUNT = Role("an integer, or one for each row", _INTEGERS, ((), (FREE,)), optional=True)
_GENERATED = {
    "text": _TEXT_OUT,
    "finish_reason": Role("string []", ("string",), ((),), optional=True),
    "prompt_tokens": _COUNT,
    "completion_tokens": _COUNT,
}

ROLES: dict[str, dict[str, Role]] = {
    "embeddings": {
        "text": _TEXTS_IN,
        "embedding": Role("floats [n, d]", _FLOATS, ((FREE, FREE),)),
        "prompt_tokens": _COUNT,
    },
    "rerank": {
        "query": _TEXT_IN,
        "documents": _TEXTS_IN,
        "score": Role("floats [n]", _FLOATS, ((FREE,), (FREE, 1))),
    },
    "chat": {"messages": Role(JSON, (JSON,), ((),), is_input=True), **_GENERATED},
    "completions": {"prompt": _TEXT_IN, **_GENERATED},
    "transcriptions": {
        "audio": Role("bytes []", ("bytes",), ((),), is_input=True),
        "text": _TEXT_OUT,
    },
    "speech": {
        "text": _TEXT_IN,
        "audio": Role(
            "floats [samples], or a stream of them", _FLOATS, ((FREE,),), may_stream=True
        ),
        "sample_rate": Role("an integer", _INTEGERS, ((),), may_stream=True),
    },
}
# The fields of each API's reply, which an output with no role cannot take.
_COMPLETION_FIELDS = ("id", "object", "created", "model", "choices", "usage", "error")
REPLY_FIELDS = {
    "embeddings": ("object", "data", "model", "usage", "error"),
    "rerank": ("id", "results", "meta"),
    "chat": _COMPLETION_FIELDS,
    "completions": _COMPLETION_FIELDS,
    "transcriptions": ("type", "text", "delta", "error"),
}


def link_apis(
    entry: list[str] | dict[str, dict[str, str]], graph: Graph, report: Report
) -> dict[str, dict[str, str]]:
    """For each API under the key `api`, the port of each role that the pipeline fills."""
    listed: list[tuple[str | int, str, dict[str, str]]]
    if isinstance(entry, dict):
        listed = [(api, api, names) for api, names in entry.items()]
    else:
        listed = [(index, api, {}) for index, api in enumerate(entry)]
    apis = {}
    for key, api, names in listed:
        at = ("api", key)
        if api not in ROLES:
            advice = did_you_mean(report.guess(api, ROLES)) or f"the APIs are: {listing(ROLES)}"
            report.error(at, f"there is no API {api!r}", advice, key=True)
            continue
        if graph.needs_session:
            text = f"API {api!r} has no sessions, but the pipeline needs one for its state"
            report.error(at, text, key=True)
        apis[api] = _link_roles(api, names, graph, report, at)
        for name in REPLY_FIELDS.get(api, ()):
            if name in graph.outputs and name not in apis[api].values():
                text = f"API {api!r} leaves out output {name!r}: its reply has a field of that name"
                report.warn(("outputs", name), text, serious=True)
    return apis


def _link_roles(
    api: str, names: Mapping[str, str], graph: Graph, report: Report, at: KeyPath
) -> dict[str, str]:
    roles = ROLES[api]
    if unknown := [name for name in names if name not in roles]:
        for name in unknown:
            advice = f"its roles are: {listing(roles)}", did_you_mean(report.guess(name, roles))
            report.error((*at, name), f"API {api!r} has no role {name!r}", *advice, key=True)
        return {}
    linked = {}
    for name, role in roles.items():
        port, where = names.get(name, name), (*at, name) if name in names else at
        side, ports = ("input", graph.inputs) if role.is_input else ("output", graph.output_types)
        if port in ports:
            linked[name] = port
            if not fits(ports[port], role):
                text = f"API {api!r} needs {role.needs} as its {name!r}"
                report.error(where, f"{text}, but {side} {port!r} is {ports[port]}")
        elif (name in names or not role.optional) and report.is_sound((f"{side}s",)):
            report.error(
                where,
                f"API {api!r} needs an {side} {port!r} ({role.needs}), which does not exist",
                f"the {side}s are: {listing(ports)}",
                did_you_mean(report.guess(port, ports))
                if name in names
                else f"to use another name, write `api: {{{api}: {{{name}: NAME}}}}`",
            )
    return linked


def fits(port: TensorType, role: Role) -> bool:
    """Whether a value of the type could fill the role. JSON is JSON only if it is declared so."""
    if port.dtype is None and JSON in role.dtypes:
        return False
    if port.stream and role.may_stream:
        port = replace(port, sequence=False)
    wanted = (TensorType(None, shape, False) for shape in role.shapes)
    return port.dtype in (None, *role.dtypes) and not all(disagreement(port, t) for t in wanted)
