"""Reads a document's tree as the schema's types.

msgspec's own conversion stops at the first mistake, and cannot know that `010` was typed as a name.
This one reports the mistake, marks its key path as damaged, uses a blank value, and goes on.
"""

from collections.abc import Collection
from functools import cache
from math import isfinite
from typing import Any

from msgspec import inspect as types

from ...scheduler.linking.report import KeyPath, Report, did_you_mean
from . import schema
from .document import Mapping, Node, Scalar, Sequence
from .scalars import BadValue, Variables, is_null, is_one_variable, resolve

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_FORMS: dict[type, str] = {
    types.StructType: "a mapping",
    types.DictType: "a mapping",
    types.ListType: "a list",
    types.StrType: "text",
    types.IntType: "a whole number",
    types.FloatType: "a number",
    types.BoolType: "true or false",
}
# Keys that are often written one level too high.
_HOMES = {
    "worker": schema.Worker.__struct_fields__,
    "batch": schema.Batch.__struct_fields__,
    "limits": schema.Limits.__struct_fields__,
    "options": ("providers", "session"),
}
_MAX_QUOTED = 60


class Decoder:
    """Converts YAML nodes to the schema's types, and reports every mistake."""

    def __init__(self, report: Report, variables: Variables, kinds: Collection[str]) -> None:
        """`kinds` are keys that a module may have beside the schema's. They are not read."""
        self._report = report
        self._variables = variables
        self._kinds = kinds

    def pipeline(self, root: Node) -> schema.Pipeline:
        entry: schema.Pipeline = self._decode(root, _pipeline_type(), ())
        return entry

    def untyped(self, node: Node, key_path: KeyPath, *, as_text: bool = False) -> Any:
        """Plain Python data. Keys stay as typed, and with `as_text` so do scalars."""
        if isinstance(node, Sequence):
            items = enumerate(node.items)
            return [self.untyped(item, (*key_path, i), as_text=as_text) for i, item in items]
        if isinstance(node, Mapping):
            entries = node.entries.items()
            return {key: self.untyped(v, (*key_path, key), as_text=as_text) for key, v in entries}
        try:
            text = self._expand(node)
            typed = node.plain
            if "$" in node.text:
                typed = bool(text) and is_one_variable(node.text) and not node.always_text
            return resolve(text) if typed and not as_text else text
        except BadValue as error:
            self.refuse(key_path, *error.args)
            return None

    def refuse(self, key_path: KeyPath, predicate: str, *notes: str, key: bool = False) -> None:
        """Reports a mistake without any variable's value, and marks its key path as damaged."""
        if not self._report.is_damaged(key_path):
            location = self._report.locate(key_path, key=key)
            self._report.findings.add(location, f"{_name(key_path)} {predicate}", *notes)
            self._report.damage(key_path)

    def _expand(self, node: Scalar) -> str:
        if "$" in node.text:
            self._variables.keep_secret(node.text)
        return self._variables.expand(node.text)

    def _decode(self, node: Node, wanted: types.Type, key_path: KeyPath) -> Any:
        choices = _choices(wanted)
        if isinstance(choices[0], types.AnyType):
            return self.untyped(node, key_path)
        try:
            if isinstance(node, Scalar) and not _is_left_out(node, choices):
                return self._scalar(node, choices)
            for choice in choices:
                if isinstance(choice, types.StructType) and not isinstance(node, Sequence):
                    mapping = node if isinstance(node, Mapping) else Mapping(node.at)
                    return self._struct(mapping, choice, key_path)
                if isinstance(choice, types.DictType) and isinstance(node, Mapping):
                    return self._dict(node, choice, key_path)
                if isinstance(choice, types.DictType) and _is_left_out(node, choices):
                    return {}
                if isinstance(choice, types.ListType) and isinstance(node, Sequence):
                    return self._list(node, choice, key_path)
            raise _wrong_form(node, choices)
        except BadValue as error:
            self.refuse(key_path, *error.args)
            return _blank(wanted)

    def _struct(self, node: Mapping, wanted: types.StructType, key_path: KeyPath) -> Any:
        fields = {field.encode_name: field for field in wanted.fields}
        kinds = self._kinds if wanted.cls is schema.Module else ()
        values = {}
        for key, value in node.entries.items():
            if key in fields:
                if not _is_left_out(value, _choices(fields[key].type)):
                    values[key] = self._decode(value, fields[key].type, (*key_path, key))
            elif key not in kinds:
                self._unknown_key(node, key, list(dict.fromkeys((*fields, *kinds))), key_path)
        for key, field in fields.items():
            if field.required and key not in values:
                self.refuse((*key_path, key), "is missing", _description(field.type))
                values[key] = _blank(field.type)
        return wanted.cls(**{fields[key].name: value for key, value in values.items()})

    def _unknown_key(self, node: Mapping, key: str, known: list[str], key_path: KeyPath) -> None:
        home = next((home for home in _HOMES if home in known and key in _HOMES[home]), None)
        unused = [name for name in known if name not in node.entries]
        guess = None if home else self._report.guess(key, unused)
        advice = f"it belongs under `{home}`" if home else did_you_mean(guess)
        self._report.findings.add(
            node.keys_at[key],
            f"{_name(key_path)} has an unknown key {key!r}",
            advice or f"its keys are: {', '.join(known)}",
        )
        self._report.damage((*key_path, key))
        if guess:
            self._report.damage((*key_path, guess))

    def _dict(self, node: Mapping, wanted: types.DictType, key_path: KeyPath) -> dict[str, Any]:
        values = {}
        for key, value in node.entries.items():
            if not key or not key.isprintable():
                self.refuse((*key_path, key), "needs a name of printable characters", key=True)
            values[key] = self._decode(value, wanted.value_type, (*key_path, key))
        return values

    def _list(self, node: Sequence, wanted: types.ListType, key_path: KeyPath) -> list[Any]:
        if wanted.min_length and not node.items:
            raise BadValue("must not be an empty list")
        if wanted.max_length and len(node.items) > wanted.max_length:
            raise BadValue(f"has {len(node.items)} entries; the limit is {wanted.max_length}")
        items = enumerate(node.items)
        return [self._decode(item, wanted.item_type, (*key_path, index)) for index, item in items]

    def _scalar(self, node: Scalar, choices: tuple[types.Type, ...]) -> Any:
        text = self._variables.expand(node.text)
        word = text.strip().lower()
        for choice in choices:
            if isinstance(choice, types.BoolType) and word in _TRUTHS:
                return _TRUTHS[word]
            if isinstance(choice, types.LiteralType):
                for value in choice.values:
                    if word == str(value):
                        return value
            if isinstance(choice, types.IntType | types.FloatType):
                number = resolve(word)
                if isinstance(number, int | float) and not isinstance(number, bool):
                    return _in_range(number, choice, node)
        for choice in choices:
            if isinstance(choice, types.StrType):
                if choice.min_length and not text:
                    raise BadValue("must not be empty")
                if "\0" in text:
                    raise BadValue("must not hold a NUL character")
                return self._expand(node)
        raise _wrong_form(node, choices)


@cache
def _pipeline_type() -> types.Type:
    return types.type_info(schema.Pipeline)


def _choices(wanted: types.Type) -> tuple[types.Type, ...]:
    if isinstance(wanted, types.Metadata):
        return _choices(wanted.type)
    if isinstance(wanted, types.UnionType):
        return tuple(choice for member in wanted.types for choice in _choices(member))
    return () if isinstance(wanted, types.NoneType) else (wanted,)


def _description(wanted: types.Type) -> str:
    extra = wanted.extra_json_schema if isinstance(wanted, types.Metadata) else None
    return str((extra or {}).get("description", ""))


def _is_left_out(node: Node, choices: tuple[types.Type, ...]) -> bool:
    """Where a name is expected, `null` is a name."""
    if not (isinstance(node, Scalar) and node.plain and is_null(node.text)):
        return False
    takes_names = any(isinstance(choice, types.StrType) for choice in choices)
    return not takes_names or node.text in ("", "~")


def _in_range(number: float, wanted: types.IntType | types.FloatType, node: Scalar) -> float:
    whole = isinstance(wanted, types.IntType)
    if not isfinite(number) or (whole and number != int(number)):
        raise _wrong_form(node, (wanted,))
    if wanted.ge is not None and number < wanted.ge:
        raise BadValue(f"must be at least {wanted.ge}, but is {_show(node)}")
    if wanted.gt is not None and number <= wanted.gt:
        raise BadValue(f"must be more than {wanted.gt}, but is {_show(node)}")
    if wanted.le is not None and number > wanted.le:
        raise BadValue(f"must be at most {wanted.le}, but is {_show(node)}")
    return int(number) if whole else float(number)


def _wrong_form(node: Node, choices: tuple[types.Type, ...]) -> BadValue:
    forms = (
        " or ".join(map(str, choice.values))
        if isinstance(choice, types.LiteralType)
        else _FORMS[type(choice)]
        for choice in choices
    )
    return BadValue(f"must be {' or '.join(dict.fromkeys(forms))}, but is {_show(node)}")


def _blank(wanted: types.Type) -> Any:
    """A harmless value of the type."""
    choice = _choices(wanted)[0]
    if isinstance(choice, types.StructType):
        return choice.cls(**{f.name: _blank(f.type) for f in choice.fields if f.required})
    if isinstance(choice, types.LiteralType):
        return choice.values[0]
    blanks = {types.DictType: {}, types.ListType: [], types.StrType: "", types.BoolType: False}
    return blanks.get(type(choice), 1)


def _show(node: Node) -> str:
    """The YAML node as it was typed, with variables unexpanded."""
    if not isinstance(node, Scalar):
        return "a list" if isinstance(node, Sequence) else "a mapping"
    cut = "..." if len(node.text) > _MAX_QUOTED else ""
    return repr(node.text[:_MAX_QUOTED] + cut) if node.text else "empty"


def _name(key_path: KeyPath) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key_path)
    return repr(path.removeprefix(".")) if key_path else "the pipeline"
