"""What a scalar's text means: YAML 1.2's core schema, and `${VARIABLE}` expansion."""

import json
import os
import re
from contextlib import suppress
from urllib.parse import quote

from ...scheduler.redaction import DISTINCTIVE_LENGTH, Redactor

Plain = bool | int | float | str | None

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_OTHER_BASE = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_MAX_INTEGER_LENGTH = 64

_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\}")
_DOLLAR = re.compile(rf"{_VARIABLE.pattern}|\$[${{]")
# Shorter values are not treated as secrets, since hiding every "1" would ruin a message.
_MIN_SECRET_LENGTH = 4


class BadValue(Exception):
    """The text is not a valid value for its key. The arguments are a predicate and notes."""


def resolve(text: str) -> Plain:
    """The value of an unquoted scalar."""
    if text in _NULLS:
        return None
    if text in _BOOLS:
        return _BOOLS[text]
    if (decimal := _DECIMAL.fullmatch(text)) or _OTHER_BASE.fullmatch(text):
        if len(text) <= _MAX_INTEGER_LENGTH:
            number = int(text, 10 if decimal else 0)
            if -(2**63) <= number < 2**64:
                return number
        raise BadValue("is an integer of more than 64 bits", "quote it if it is text")
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def is_null(text: str) -> bool:
    return text in _NULLS


def is_one_variable(text: str) -> bool:
    return _VARIABLE.fullmatch(text) is not None


class Variables:
    """Expands variables, and remembers their values in order to keep them out of messages."""

    def __init__(self) -> None:
        # What to show instead of each text.
        self.secrets: dict[str, str] = {}
        self._redactor: Redactor | None = None

    def expand(self, text: str) -> str:
        return _DOLLAR.sub(_substitute, text) if "$" in text else text

    def keep_secret(self, text: str) -> None:
        """Remembers the variables of `text`, whose values a module or library may quote."""
        for match in _DOLLAR.finditer(text):
            value = os.environ.get(match[1], "") if match[1] else ""
            if len(value) < _MIN_SECRET_LENGTH or value in _BOOLS or value in _NULLS:
                continue
            self._hide(value, f"${{{match[1]}}}")
            with suppress(BadValue):
                if len(value) < DISTINCTIVE_LENGTH and match[0] != text:
                    # Here it may not stand alone.
                    self._hide(self.expand(text), _VARIABLE.sub(r"${\1}", text))
                elif isinstance(number := resolve(value), int):
                    self._hide(str(number), f"${{{match[1]}}}")

    def redact(self, message: str) -> str:
        self._redactor = self._redactor or Redactor(self.secrets)
        return self._redactor.redact(message)

    def _hide(self, value: str, shown: str) -> None:
        # A path may come back tidied, and any text may come back quoted or as part of a URL.
        for form in (value, value.strip(), os.path.normpath(value)):
            in_url = quote(form, safe="", errors="replace")
            for text in (form, repr(form)[1:-1], json.dumps(form)[1:-1], in_url):
                if len(form) >= _MIN_SECRET_LENGTH and text not in self.secrets:
                    self.secrets[text] = shown
                    self._redactor = None


def _substitute(match: re.Match[str]) -> str:
    name, default = match.groups()
    if match[0] == "$$":
        return "$"
    if name is None:
        advice = "write ${NAME} or ${NAME:-default}, or $$ for a dollar sign"
        raise BadValue("has a `${` that does not start a variable", advice)
    value = os.environ.get(name)
    if not value and default is not None:
        return default.replace("$$", "$")
    if value is None:
        advice = f"set it, or give a default: ${{{name}:-VALUE}}"
        raise BadValue(f"uses the environment variable {name}, which is not set", advice)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadValue(f"uses the environment variable {name}, which is not UTF-8") from None
    return value
