"""Makes `pipeline.schema.json`, for editors. Run this module to write it anew."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ...scheduler.linking.apis import ROLES
from ...scheduler.signature import DTYPES
from . import schema

PATH = Path(__file__).with_name("pipeline.schema.json")

_VARIABLE = r"\$\{.+\}"
_QUOTED = {
    "integer": r"^[-+]?[0-9]+$",
    "number": r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$",
    "boolean": r"^(true|false|yes|no|on|off)$",
}


def json_schema() -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([schema.Pipeline])
    for definition in definitions.values():
        _as_typed(definition)
    module = definitions["Module"]
    module["properties"] |= {k: {"description": text} for k, text in schema.EXTRA_KINDS.items()}
    module["oneOf"] = [{"required": [kind]} for kind in (*schema.KINDS, *schema.EXTRA_KINDS)]
    for name in ("Output", "Input"):
        definitions[name]["properties"]["dtype"]["examples"] = list(DTYPES)
    root = definitions.pop("Pipeline")
    as_list, as_mapping = root["properties"]["api"]["anyOf"]
    as_list["items"]["examples"] = list(ROLES)
    as_mapping["propertyNames"] = {"enum": list(ROLES)}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _as_typed(node: dict[str, Any]) -> None:
    """Widens the schema to accept a valid file as an editor's YAML parser reads it."""
    children = [*node.get("anyOf", ()), *node.get("properties", {}).values()]
    for child in (*children, node.get("items"), node.get("additionalProperties")):
        if isinstance(child, dict):
            _as_typed(child)
    kind = node.get("type")
    if kind == "string":
        # 887, true and null are names.
        node["type"] = ["string", "number", "boolean", "null"]
    elif kind in _QUOTED:
        node["type"] = [kind, "string"]
        node["pattern"] = f"{_QUOTED[kind]}|{_VARIABLE}"
    elif kind == "object":
        # A key with nothing after it.
        node["type"] = ["object", "null"]
    elif "enum" in node:
        node["anyOf"] = [{"enum": node.pop("enum")}, {"type": "string", "pattern": _VARIABLE}]


if __name__ == "__main__":
    PATH.write_text(json.dumps(json_schema(), indent=2) + "\n")
