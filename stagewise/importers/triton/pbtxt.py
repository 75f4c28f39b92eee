"""Reads protobuf's text format without a schema, and remembers which fields were looked at.

So a field from any version of Triton parses, and one that the importer never used can be listed.
"""

import codecs
import re
from collections.abc import Iterator
from typing import NoReturn, TypeVar

from ...scheduler.errors import ConfigError

_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
      | (?P<text>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | (?P<word>[\w.+-]+)
      | (?P<mark>.)""",
    re.VERBOSE | re.ASCII,
)
_INTEGER = re.compile(r"-?(?:(?P<hex>0[xX][0-9a-fA-F]+)|(?P<octal>0[0-7]+)|[0-9]{1,30})")
_FLOAT = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?[fF]?")
_TRUTHS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}
_CLOSERS = {"{": "}", "<": ">"}
_DEEPEST = 50

Scalar = str | int | float | bool
T = TypeVar("T")


class Message:
    """An enum's value is its name, as text."""

    def __init__(self, location: str = "") -> None:
        self.location = location
        self.fields: dict[str, list[Scalar | Message]] = {}
        self._read: set[str] = set()
        self._dismissed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def all(self, name: str, kind: type[T]) -> list[T]:
        self._read.add(name)
        found: list[T] = []
        for value in self.fields.get(name, []):
            if kind is bool and value in (0, 1):
                value = bool(value)
            if not isinstance(value, kind):
                wanted = {Message: "a block in braces", str: "text", int: "a whole number"}
                raise ConfigError(
                    f"{self.location}: {name} must be {wanted.get(kind, 'a boolean')}"
                )
            found.append(value)
        return found

    def get(self, name: str, default: T) -> T:
        return [default, *self.all(name, type(default))][-1]

    def child(self, name: str) -> "Message":
        return self.get(name, Message(self.location))

    def pairs(self, name: str) -> dict[str, str]:
        """A map from text to text."""
        return {pair.get("key", ""): pair.get("value", "") for pair in self.all(name, Message)}

    def dismiss(self, *names: str) -> None:
        """These fields, and everything in them, are accounted for."""
        self._dismissed.update(names)

    def unread(self) -> Iterator[str]:
        for name, values in self.fields.items():
            if name in self._dismissed or not values:
                continue
            if name not in self._read:
                yield name
                continue
            for value in values:
                if isinstance(value, Message):
                    yield from (f"{name}.{inner}" for inner in value.unread())


def parse(text: str, filename: str) -> Message:
    return _Parser(text, filename).message("", depth=0)


class _Parser:
    def __init__(self, text: str, filename: str) -> None:
        self._filename = filename
        self._tokens = (match for match in _TOKEN.finditer(text) if match.lastgroup != "skip")
        self._source, self._offset, self._line = text, 0, 1
        self._kind: str | None = None
        self._token = ""
        self._advance()

    def message(self, closer: str, depth: int) -> Message:
        if depth > _DEEPEST:
            self._fail("fewer nested blocks")
        message = Message(f"{self._filename}:{self._line}")
        while not self._take(closer):
            if self._kind != "word":
                self._fail(f"a field's name or {closer!r}" if closer else "a field's name")
            values = message.fields.setdefault(self._advance(), [])
            if not self._take(":") and self._token not in ("[", *_CLOSERS):
                self._fail("':' or '{'")
            if self._take("["):
                while not self._take("]"):
                    values.append(self._value(depth))
                    if not self._take(",") and self._token != "]":
                        self._fail("',' or ']'")
            else:
                values.append(self._value(depth))
            if self._token in (",", ";"):
                self._advance()
        return message

    def _value(self, depth: int) -> Scalar | Message:
        if self._token in _CLOSERS:
            return self.message(_CLOSERS[self._advance()], depth + 1)
        if self._kind == "text":
            return self._text()
        if self._kind != "word":
            self._fail("a value")
        word = self._advance()
        if match := _INTEGER.fullmatch(word):
            return int(word, 16 if match["hex"] else 8 if match["octal"] else 10)
        return float(word.rstrip("fF")) if _FLOAT.fullmatch(word) else _TRUTHS.get(word, word)

    def _text(self) -> str:
        data = b""
        while self._kind == "text":
            try:
                data += b"".join(
                    map(_unescape, re.split(r"(\\\\|\\u....|\\U.{8})", self._token[1:-1]))
                )
            except ValueError:
                self._fail("text with valid escapes")
            self._advance()
        return data.decode(errors="replace")

    def _take(self, token: str) -> bool:
        if found := self._token == token:
            self._advance()
        return found

    def _advance(self) -> str:
        taken, match = self._token, next(self._tokens, None)
        self._kind, self._token = (match.lastgroup, match[0]) if match else (None, "")
        if match:
            self._line += self._source.count("\n", self._offset, match.start())
            self._offset = match.start()
        return taken

    def _fail(self, expected: str) -> NoReturn:
        found = repr(self._token[:40]) if self._token else "the end of the file"
        raise ConfigError(f"{self._filename}:{self._line}: expected {expected}, but found {found}")


def _unescape(piece: str) -> bytes:
    """Escapes stand for bytes, apart from those that name a Unicode character."""
    decoded = codecs.decode(piece.encode(), "unicode_escape")
    return decoded.encode("utf-8" if piece.startswith(("\\u", "\\U")) else "latin-1")
