"""What JSON can hold is kept exactly, and all else is refused with its cause."""

import collections
import datetime
import decimal
import enum
import json
import types

import ml_dtypes
import numpy as np
import pytest

from stagewise import InputError
from stagewise.executor.tensors.json_values import from_python, from_text, to_python


class Role(enum.StrEnum):
    USER = "user"


def nested(depth):
    value = 1
    for level in range(depth):
        value = [value] if level % 2 else {"a": value}
    return value


def cyclic_list():
    value = []
    value += [value, {"again": value}]
    return value


def cyclic_array():
    array = np.empty((), object)
    holder = np.empty(1, object)
    holder[0] = array
    np.copyto(array, holder.reshape(()))
    return array


CONVERTED = [
    ({Role.USER: [Role.USER, enum.IntEnum("N", "A").A]}, {"user": ["user", 1]}),
    (collections.OrderedDict(b=1, a=types.MappingProxyType({})), {"b": 1, "a": {}}),
    ([np.float64(0.1), np.uint64(2**64 - 1), np.str_("a")], [0.1, 2**64 - 1, "a"]),
    (np.array([1.5], ml_dtypes.bfloat16), [1.5]),
    (np.array([["a"]], object), [["a"]]),
    ([[1]] * 2, [[1], [1]]),
    (nested(64), nested(64)),
]
REFUSED = {
    "nested more than 64 deep": [nested(65), nested(100_000), cyclic_array(), [np.ones([1] * 64)]],
    r"a list or dict that contains itself at \[0\]$": [cyclic_list()],
    "more than 5,000,000 elements": [np.broadcast_to(0, 10**12), [[None] * 3_000_000] * 2],
    r"a key that is not a string \(int\) at \['a'\]$": [{"a": {"b": 1, 1: 2}}],
    r"a key that is not a string \(NoneType\)$": [{None: 1}],
    r"NaN at \[1\]": [[0, float("nan")], np.array([0, np.nan], np.float16)],
    "an infinite number": [float("-inf")],
    "a lone surrogate": ["\ud800", {"\udc00": 1}],
    "an integer of more than 4,000 digits": [10**4000, -(10**9000)],
    "a value of type bytes": [b"a", np.array([b"a"]), np.bytes_(b"a")],
    "a value of type (set|complex|date|Decimal|range)": [
        *({1}, np.complex64(1), datetime.date(2020, 1, 1), decimal.Decimal(1), range(2))
    ],
    "a value of dtype": [np.datetime64(1, "ns"), np.clongdouble(1), np.zeros(1, [("a", "i4")])],
}


@pytest.mark.parametrize(("value", "plain"), CONVERTED, ids=range(len(CONVERTED)))
def test_values_become_plain(value, plain):
    assert repr(to_python(from_python(value))) == repr(plain)


@pytest.mark.parametrize("cause", REFUSED)
def test_values_that_json_cannot_hold(cause):
    for value in REFUSED[cause]:
        with pytest.raises(InputError, match=cause):
            from_python(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("{} {}", "not valid JSON"),
        ('{"a": 1, "a": 2}', "the key 'a' is given twice"),
        ("[NaN]", "NaN"),
        ("1e999", "an infinite number"),
        ('"\\ud800"', "a lone surrogate"),
        (b'"\xff"', "not valid UTF-8"),
        ("9" * 5000, "digits"),
        ("[" * 65 + "]" * 65, "nested more than 64 deep"),
        ("[" * 100_000, "nested more than 64 deep"),
        ("[" + "[]," * 6_000_000, "more than 5,000,000 elements"),
    ],
    ids=range(11),
)
def test_bad_text(text, cause):
    with pytest.raises(InputError, match=cause):
        from_text(text)


def test_commas_in_a_string_are_no_elements():
    value = ['"' + "," * 11_000_000]
    assert to_python(from_text(json.dumps(value))) == value
