"""Parses YAML into a tree whose scalars are still text, and whose nodes have their locations.

The tree is built from the parser's events, without recursion, so that a file past a limit is
refused as soon as the limit is reached.
"""

import os
import re
from dataclasses import dataclass, field

import yaml

from ...scheduler.linking.report import Findings, KeyPath, Location, printable

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 64
# With aliases expanded. A long text counts once more for every so many characters.
MAX_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 100

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_CORE}str")
_TAGS = {None, *_TEXT_TAGS, *(_CORE + t for t in ("int", "float", "bool", "null", "seq", "map"))}
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH}"
_NO_BREAK_SPACE = re.compile(rb"(?:[^#:]*:| *)\xc2?\xa0")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(slots=True)
class Scalar:
    """A YAML scalar, as the text that was typed."""

    at: Location
    text: str
    # Not quoted, so it may be a number, a bool or null.
    plain: bool = True
    # Tagged `!!str`, so it is text even if it is one whole variable.
    always_text: bool = False


@dataclass(slots=True)
class Sequence:
    """A YAML list."""

    at: Location
    items: "list[Node]" = field(default_factory=list)


@dataclass(slots=True)
class Mapping:
    """A YAML mapping."""

    at: Location
    entries: "dict[str, Node]" = field(default_factory=dict)
    keys_at: dict[str, Location] = field(default_factory=dict)


Node = Scalar | Sequence | Mapping


class _Unreadable(Exception):
    """A mistake that ends the parse. Its arguments are a location, a message and notes."""


def read_document(path: str, shown: str, findings: Findings) -> tuple[Node, int] | None:
    """The file's tree and its count of values; or None, with the reason in `findings`.

    Messages call the file `shown`.
    """
    start = Location(shown)
    try:
        # Paths reach workers as UTF-8.
        os.path.abspath(path).encode()
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except UnicodeEncodeError:
        findings.add(Location(printable(shown)), "the file's path is not UTF-8", "rename it")
        return None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        findings.add(start, f"the pipeline file cannot be read: {reason}")
        return None
    try:
        if len(data) > MAX_FILE_BYTES:
            raise _Unreadable(
                start, f"the file is larger than the limit, {MAX_FILE_BYTES >> 20} MB"
            )
        if data.startswith(_LFS_POINTER):
            raise _Unreadable(start, "the file is a Git LFS pointer", "run `git lfs pull`")
        return _Builder(shown, findings).build(data)
    except _Unreadable as error:
        findings.add(*error.args)
    except yaml.MarkedYAMLError as error:
        findings.add(*_explain_syntax(error, data, shown))
    except UnicodeDecodeError:
        findings.add(start, "the file is not valid YAML: a tag's escapes are not UTF-8")
    except yaml.reader.ReaderError as error:
        findings.add(
            Location(shown, data.count(b"\n", 0, error.position) + 1),
            f"the file is not UTF-8 or UTF-16 text: {error.reason}",
            "save it as UTF-8",
        )
    return None


def find(root: Node, key_path: KeyPath) -> tuple[Node, Location, bool]:
    """The deepest YAML node on `key_path`, its key's location, and whether the path ends there."""
    node, key_at = root, root.at
    for step in key_path:
        if isinstance(node, Mapping) and isinstance(step, str) and step in node.entries:
            key_at = node.keys_at[step]
            node = node.entries[step]
        elif isinstance(node, Sequence) and str(step).isdecimal() and int(step) < len(node.items):
            node = node.items[int(step)]
            key_at = node.at
        else:
            return node, key_at, False
    return node, key_at, True


def locate(root: Node, key_path: KeyPath, key: bool) -> Location:
    node, key_at, found = find(root, key_path)
    # A missing key is reported at the mapping's name.
    return key_at if key or (not found and isinstance(node, Mapping)) else node.at


@dataclass(slots=True)
class _Open:
    """A sequence or mapping whose end has not come yet."""

    node: Sequence | Mapping
    anchor: str | None
    values_before: int
    height: int = 1
    key: Scalar | None = None
    merged: list[Mapping] = field(default_factory=list)


class _Builder:
    def __init__(self, file: str, findings: Findings) -> None:
        self._file = file
        self._findings = findings
        self._root: Node | None = None
        self._open: list[_Open] = []
        # Each with the number of values in it, and its height.
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._values = 0

    def build(self, data: bytes) -> tuple[Node, int]:
        for event in yaml.parse(data, _LOADER):
            if isinstance(event, yaml.NodeEvent):
                mark = event.start_mark
                assert mark is not None
                self._start(event, Location(self._file, mark.line + 1, mark.column + 1))
            elif isinstance(event, yaml.CollectionEndEvent):
                self._end(self._open.pop())
        if self._root is None:
            advice = "a pipeline needs `modules` and `outputs`"
            raise _Unreadable(Location(self._file), "the file is empty", advice)
        return self._root, self._values

    def _start(self, event: yaml.NodeEvent, at: Location) -> None:
        tag = getattr(event, "tag", None)
        if tag not in _TAGS:
            name = str(tag).replace(_CORE, "!!")
            raise _Unreadable(
                at, f"the tag {name!r} is not supported", "quote text that starts with !"
            )
        if isinstance(event, yaml.ScalarEvent):
            always_text = tag in _TEXT_TAGS
            plain = not always_text and (tag is not None or not event.style)
            values = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            self._count(values, 0, at)
            self._add(Scalar(at, event.value, plain, always_text), event.anchor, values, 0)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor is None or event.anchor not in self._anchors:
                raise _Unreadable(at, f"the alias *{event.anchor} has no complete anchor before it")
            node, values, height = self._anchors[event.anchor]
            self._count(values, height, at)
            self._add(node, None, values, height)
        else:
            opened = Mapping(at) if isinstance(event, yaml.MappingStartEvent) else Sequence(at)
            self._open.append(_Open(opened, event.anchor, self._values))
            self._count(1, 0, at)

    def _count(self, values: int, height: int, at: Location) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            message = f"with aliases expanded, the file has more than the limit of {MAX_VALUES:,}"
            raise _Unreadable(at, f"{message} values")
        if len(self._open) + height > MAX_DEPTH:
            raise _Unreadable(at, _TOO_DEEP)

    def _end(self, closed: _Open) -> None:
        if isinstance(node := closed.node, Mapping):
            for other in closed.merged:
                for key, value in other.entries.items():
                    node.entries.setdefault(key, value)
                    node.keys_at.setdefault(key, other.keys_at[key])
        self._add(node, closed.anchor, self._values - closed.values_before, closed.height)

    def _add(self, node: Node, anchor: str | None, values: int, height: int) -> None:
        if anchor is not None:
            self._anchors[anchor] = node, values, height
        if not self._open:
            self._set_root(node)
            return
        parent = self._open[-1]
        parent.height = max(parent.height, height + 1)
        if isinstance(parent.node, Sequence):
            parent.node.items.append(node)
        elif parent.key is not None:
            self._set_entry(parent.node, parent.key, node, parent.merged)
            parent.key = None
        elif isinstance(node, Scalar):
            parent.key = node
        else:
            raise _Unreadable(node.at, "a key must be a name, not a list or a mapping")

    def _set_root(self, node: Node) -> None:
        if isinstance(node, Scalar) and node.plain and not node.text:
            return
        if self._root is not None:
            raise _Unreadable(node.at, "a second YAML document starts here; a file is one pipeline")
        self._root = node

    def _set_entry(self, mapping: Mapping, key: Scalar, value: Node, merged: list[Mapping]) -> None:
        if key.text == "<<" and key.plain:
            for other in value.items if isinstance(value, Sequence) else [value]:
                if not isinstance(other, Mapping):
                    raise _Unreadable(key.at, "`<<` takes a mapping, or a list of them")
                merged.append(other)
        elif first := mapping.keys_at.get(key.text):
            message = f"duplicate key {key.text!r}, first given on line {first.line}"
            self._findings.add(key.at, message, "remove or rename one of them")
            # Most often one section was written in two parts, and the rest relies on both.
            if isinstance(kept := mapping.entries[key.text], Mapping) and isinstance(
                value, Mapping
            ):
                mapping.entries[key.text] = Mapping(
                    kept.at, value.entries | kept.entries, value.keys_at | kept.keys_at
                )
        else:
            mapping.entries[key.text] = value
            mapping.keys_at[key.text] = key.at


def _explain_syntax(
    error: yaml.MarkedYAMLError, data: bytes, file: str
) -> tuple[Location, str, str]:
    """The line itself is not quoted: it may hold a secret."""
    mark = error.problem_mark or error.context_mark
    at = Location(file, mark.line + 1, mark.column + 1) if mark else Location(file)
    lines = data.replace(b"\0", b"").splitlines()
    line = lines[at.line - 1] if at.line <= len(lines) else b""
    if b"\t" in line[: len(line) - len(line.lstrip())]:
        return at, "the line is indented with a tab", "YAML is indented with spaces only"
    # Usually text copied from a web page. The parser often fails only on a later line.
    for number, earlier in enumerate(lines[: at.line], start=1):
        if _NO_BREAK_SPACE.match(earlier):
            return Location(file, number), "the line has a no-break space", "type a plain one"
    if line.startswith(b"```"):
        return at, "the line is a Markdown code fence", "remove it"
    if "nesting depth" in str(error.problem):
        # The scanner reads ahead, and may meet its own limit first.
        return at, _TOO_DEEP, ""
    advice = ""
    if b"${" in line:
        advice = 'inside [...] or {...}, a variable needs quotes: "${NAME}"'
    elif error.context and error.context_mark:
        advice = f"{error.context} that starts on line {error.context_mark.line + 1}"
    return at, f"the file is not valid YAML: {error.problem}", advice
