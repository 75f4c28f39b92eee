"""Writes the pipeline files that commands generate, for people to read and edit afterwards.

What is written reads back as the same value, in YAML 1.1 as well as 1.2: text that could pass
for a number, a truth value or a variable is quoted or escaped.
"""

import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

WIDTH = 100
_TAG = "tag:yaml.org,2002:"
_PLAIN = re.compile(r"[A-Za-z_/][\w./:@-]*|\.\.?/[\w./@-]+", re.ASCII)
_RESERVED = {"yes", "no", "on", "off", "true", "false", "null"}


class Verbatim(str):
    """Text whose `${VARIABLE}` is meant to be expanded when the file is read."""


def format_pipeline(
    document: Mapping[str, Any],
    *,
    header: Iterable[str] = (),
    notes: Mapping[str, Iterable[str]] | None = None,
) -> str:
    """The text of a pipeline file, with `header` and each module's `notes` as comments."""
    scalars: dict[str, Any] = {"version": 1}
    sections = []
    for key, value in document.items():
        if not isinstance(value, Mapping | list | tuple):
            scalars[key] = value
        elif key == "modules" and isinstance(value, Mapping) and value:
            sections.append("modules:\n" + _modules(value, notes or {}))
        else:
            sections.append(_entry(key, value, indent=0))
    top = "".join(_entry(key, value, indent=0) for key, value in scalars.items())
    return "\n".join([_comment(header, indent=0) + top, *sections])


def _modules(modules: Mapping[str, Any], notes: Mapping[str, Iterable[str]]) -> str:
    return "".join(
        _comment(notes.get(name, ()), indent=2) + _entry(name, module, indent=2)
        for name, module in modules.items()
    )


def _comment(paragraphs: Iterable[str], indent: int) -> str:
    lines = []
    for paragraph in paragraphs:
        # A line break in a name would end the comment, and the rest would be read as YAML.
        text = "".join(char if char.isprintable() else " " for char in paragraph)
        hanging = "  " if text.startswith("- ") else ""
        lines += textwrap.wrap(
            text,
            WIDTH - indent - 2,
            subsequent_indent=hanging,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [""]
    return "".join(f"{' ' * indent}# {line}".rstrip() + "\n" for line in lines)


def _entry(key: str, value: object, indent: int) -> str:
    """`key: value`, with a mapping's own entries on a line each."""
    node = _node(value)
    _fold(node, indent + 2, taken=WIDTH if isinstance(value, Mapping) else len(key))
    text = _serialize(yaml.MappingNode(_TAG + "map", [(_text(key), node)], flow_style=False))
    return textwrap.indent(text, " " * indent)


def _fold(node: yaml.Node, indent: int, taken: int) -> None:
    """Spreads over several lines whatever does not fit on one."""
    if not isinstance(node, yaml.CollectionNode) or not node.value:
        return
    if indent + taken + len(_serialize(node)) <= WIDTH:
        return
    node.flow_style = False
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            _fold(item[1], indent + 2, taken=len(item[0].value))
        else:
            _fold(item, indent + 2, taken=0)


def _serialize(node: yaml.Node) -> str:
    return yaml.serialize(node, Dumper=yaml.SafeDumper, width=sys.maxsize, allow_unicode=True)


def _node(value: object) -> yaml.Node:
    if isinstance(value, yaml.ScalarNode):
        return value
    if isinstance(value, str):
        return _text(value if isinstance(value, Verbatim) else value.replace("$", "$$"))
    if isinstance(value, Mapping):
        entries = [(_text(str(key)), _node(item)) for key, item in value.items()]
        return yaml.MappingNode(_TAG + "map", entries, flow_style=True)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return yaml.SequenceNode(_TAG + "seq", [_node(item) for item in value], flow_style=True)
    if value is None or type(value) in (bool, int, float):
        return yaml.representer.SafeRepresenter().represent_data(value)
    raise TypeError(f"a pipeline file cannot hold {type(value).__name__}")


def _text(text: str) -> yaml.ScalarNode:
    plain = _PLAIN.fullmatch(text) and text.lower() not in _RESERVED
    return yaml.ScalarNode(_TAG + "str", str(text), style=None if plain else '"')
