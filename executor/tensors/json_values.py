"""Values of dtype `json`: checked Python data to text, and back.

On its way, such a value is a scalar object array that holds its `JsonText`. Text cannot be
changed, so it is shared freely, and each reader decodes a copy of its own.
"""

import codecs
import json
import re
from collections.abc import Mapping
from math import inf, isfinite, nan, prod
from typing import Any, NoReturn

import msgspec
import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from ...scheduler.errors import InputError, TooLargeError

MAX_DEPTH = 64
# Decoded, an element of three bytes may take a hundred.
MAX_ELEMENTS = 5_000_000
# Each element accounts for two commas or brackets at most.
MAX_MARKS = 2 * MAX_ELEMENTS + 1
# JSON has no such numbers, so they are written as these words.
NOT_FINITE = {"NaN": nan, "Infinity": inf, "-Infinity": -inf}
# Python converts no more than 4,300 digits between text and int.
_MAX_DIGITS = 4000
_TOO_LARGE = 10**_MAX_DIGITS
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"holds more than {MAX_ELEMENTS:,} elements, which is the limit for json"
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_CONTAINERS = (dict, list, tuple, Mapping)
_SHOWN_STEPS = 8


class JsonText(bytes):
    """One checked JSON value, in UTF-8."""

    __slots__ = ()


class _NotJson(Exception):
    """Its text says what was found, and `steps` lead from there up to the whole value."""

    def __init__(self, found: str) -> None:
        super().__init__(found)
        self.steps: list[str | int] = []


def is_json(array: NDArray[Any]) -> bool:
    return array.dtype.hasobject and not array.ndim and type(array.item()) is JsonText


def is_null(data: object) -> bool:
    """Whether it is JSON's null, which as a whole input or output means absence."""
    return type(data) is ndarray and is_json(data) and data.item() == b"null"


def json_array(text: bytes) -> NDArray[Any]:
    """`text` must have been checked."""
    array = np.empty((), object)
    array[()] = JsonText(text)
    array.flags.writeable = False
    return array


def from_python(value: object) -> NDArray[Any]:
    """The InputError's text follows the value's name."""
    if type(value) is ndarray and is_json(value):
        return value
    try:
        return json_array(msgspec.json.encode(_Checker().plain(value)))
    except _NotJson as error:
        steps = "".join(f"[{step!r:.60}]" for step in error.steps[::-1][:_SHOWN_STEPS])
        more = "..." if len(error.steps) > _SHOWN_STEPS else ""
        where = f" at {steps}{more}" if steps else ""
        raise InputError(f"must be json, but has {error}{where}") from None
    except UnicodeEncodeError:
        raise InputError("must be json, but has a string with a lone surrogate") from None
    except RecursionError:  # Object arrays that hold each other.
        raise InputError(_TOO_DEEP) from None


def from_text(text: str | bytes) -> NDArray[Any]:
    """Text that someone else wrote. The InputError's text follows the value's name."""
    try:
        text = text if isinstance(text, str) else text.decode()
    except UnicodeDecodeError:
        raise InputError("must be json, but is not valid UTF-8") from None
    if has_too_many_elements(text):
        raise InputError(_TOO_MANY)
    try:
        value = _LENIENT.decode(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except (InputError, ValueError) as error:
        raise InputError(f"is not valid JSON: {error}") from None
    return from_python(value)


def parse_json(data: bytes, what: str = "the body", *, allow_nan: bool = False) -> Any:
    """`allow_nan` takes the bare words NaN and Infinity, as the very objects in NOT_FINITE."""
    try:
        text = data.removeprefix(codecs.BOM_UTF8).decode()
        if has_too_many_elements(text):
            raise TooLargeError(f"{what} holds more than {2 * MAX_ELEMENTS:,} JSON values")
        return (_LENIENT if allow_nan else _STRICT).decode(text)
    except RecursionError:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep") from None
    except (InputError, ValueError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None


def has_too_many_elements(text: str) -> bool:
    """Before the parser builds them."""
    return len(text) > MAX_MARKS and count_marks(text) > MAX_MARKS


def count_marks(text: str) -> int:
    """The commas and opening brackets outside of strings."""
    return sum(map(_STRING.sub("", text).count, ",[{"))


def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record: dict[str, object] = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"the key {key[:200]!r} is given twice")
        record[key] = value
    return record


def _refuse_word(word: str) -> NoReturn:
    raise InputError(f'write {word} as the string "{word}"')


# Not msgspec, which keeps the last of two equal keys without a word.
_STRICT = json.JSONDecoder(object_pairs_hook=without_duplicates, parse_constant=_refuse_word)
_LENIENT = json.JSONDecoder(object_pairs_hook=without_duplicates, parse_constant=NOT_FINITE.get)


def to_python(data: object) -> Any:
    """A module's input: JSON as new Python data, and anything else as it is."""
    if type(data) is ndarray:
        return msgspec.json.decode(data.item()) if is_json(data) else data
    return [to_python(item) for item in data] if type(data) is list else data


def own_copy(data: NDArray[Any] | list[NDArray[Any]]) -> Any:
    """A caller's output: JSON as new Python data, and arrays as writable copies."""
    if isinstance(data, list):
        return [own_copy(item) for item in data]
    return msgspec.json.decode(data.item()) if is_json(data) else data.copy()


class _Checker:
    """One walk over a value. msgspec alone would make null of NaN, and text of much else."""

    def __init__(self) -> None:
        self._parents: set[int] = set()
        self._elements = 0

    def plain(self, value: Any) -> object:
        """`value` in JSON's own types."""
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            if abs(value) >= _TOO_LARGE:
                raise _NotJson(f"an integer of more than {_MAX_DIGITS:,} digits")
            return value
        if kind is float:
            if not isfinite(value):
                raise _NotJson("NaN" if value != value else "an infinite number")
            return value
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        return self.plain(_converted(value))

    def _container(self, value: Any) -> object:
        parents = self._parents
        if id(value) in parents:
            raise _NotJson("a list or dict that contains itself")
        if len(parents) == MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        self._elements += len(value)
        if self._elements > MAX_ELEMENTS:
            raise InputError(_TOO_MANY)
        parents.add(id(value))
        checked: Any
        step: Any = None
        try:
            if isinstance(value, list | tuple):
                checked = list(value)
                for step, item in enumerate(checked):
                    checked[step] = self.plain(item)
            else:
                checked = {}
                for step, item in value.items():
                    if not isinstance(step, str):
                        kind, step = type(step).__name__, None
                        raise _NotJson(f"a key that is not a string ({kind})")
                    checked[str.__str__(step)] = self.plain(item)
        except _NotJson as error:
            if step is not None:
                error.steps.append(step)
            raise
        parents.remove(id(value))
        return checked


def _converted(value: Any) -> object:
    """A subclass's value as the base class, and an array's as lists."""
    if isinstance(value, JsonText):
        return msgspec.json.decode(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if all(hasattr(value, name) for name in ("__array__", "shape", "tolist")):
        dtype = getattr(value, "dtype", None)
        # As lists, times would be bare numbers and records would lose their names.
        if isinstance(dtype, np.dtype) and (
            dtype.kind in "mM" or dtype.names or dtype.char in "gG"
        ):
            raise _NotJson(f"a value of dtype {dtype}")
        if prod(filter(None, value.shape)) > MAX_ELEMENTS:
            raise InputError(_TOO_MANY)
        return value.tolist()
    raise _NotJson(f"a value of type {type(value).__name__}")
