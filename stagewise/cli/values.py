"""Reads inputs as people type them: `NAME=VALUE` on the command line, and JSON Lines."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from ..executor.tensors.arrays import Array, from_npy, unknown_name
from ..executor.tensors.json_tensors import from_base64, with_rank
from ..executor.tensors.json_values import from_text, to_python, without_duplicates
from ..scheduler.errors import InputError
from ..scheduler.signature import JSON, TEXT_DTYPES, TensorType

Ports = Mapping[str, TensorType]


def parse_inputs(assignments: Iterable[str], ports: Ports) -> dict[str, object]:
    inputs: dict[str, object] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"an input is NAME=VALUE, not {assignment!r}")
        if name not in ports:
            raise InputError(unknown_name("input", name, ports))
        if name in inputs:
            raise InputError(f"input {name!r} is given twice")
        inputs[name] = _parse_value(text, ports[name], name)
    return inputs


@contextmanager
def open_lines(file: str) -> Iterator[TextIO]:
    """A file, or standard input for `-`, in UTF-8 or, if it starts with that mark, UTF-16."""
    with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as binary:
        is_wide = binary.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Bad UTF-8 is kept as surrogates, for `parse_line` to fail that line alone.
        encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape")
        yield io.TextIOWrapper(binary, encoding, errors)


def numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """All but the blank lines. Files that were joined have a byte order mark in the middle too."""
    for number, line in enumerate(lines, 1):
        if text := line.removeprefix("\ufeff").strip():
            yield number, text


def parse_line(text: str, ports: Ports) -> dict[str, object]:
    try:
        text.encode()
        record = json.loads(text, object_pairs_hook=without_duplicates)
    except UnicodeEncodeError:
        raise InputError("this is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"this is not a whole JSON object: {error.msg} at column {error.colno}"
        ) from None
    except RecursionError:
        raise InputError("this JSON cannot be read: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"this JSON cannot be read: {error}") from None
    if not isinstance(record, dict):
        raise InputError("a line must be one JSON object, with a key for each input")
    return {
        name: _adapt(value, ports[name], name) if name in ports else value
        for name, value in record.items()
    }


def _parse_json(text: str, name: str) -> object:
    try:
        content = Path(text[1:]).read_bytes() if text.startswith("@") else None
    except (OSError, ValueError) as error:
        raise _unreadable(text[1:], error) from None
    try:
        return to_python(
            from_text(text if content is None else content.removeprefix(codecs.BOM_UTF8))
        )
    except InputError as error:
        raise InputError(f"input {name!r} {error}") from None


def _parse_value(text: str, port: TensorType, name: str) -> object:
    if port.dtype == JSON:
        return _parse_json(text, name)
    if text.startswith("@"):
        return with_rank(_read_file(text[1:], port, name), port)
    if text.lower().endswith(".npy"):
        array = _load_array(text, port)
        return list(np.atleast_1d(array)) if port.sequence else array
    is_text = port.dtype in TEXT_DTYPES
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        if port.dtype is not None and not is_text:
            raise InputError(
                f"input {name!r} is {port}, so its value must be JSON, such as 1.5, true or "
                f"[[1, 2]], or a .npy file; not {text[:80]!r}"
            ) from None
        value = text
    # For a text input, 42 is a word, and so is [1] at the start of a footnote.
    return _adapt(text if is_text and not _is_texts(value) else value, port, name)


def _is_texts(value: object) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        return value.keys() in ({"file"}, {"base64"})
    return isinstance(value, str | list)


def _adapt(value: object, port: TensorType, name: str) -> object:
    """What JSON can say, as what the port takes."""
    if port.dtype == JSON:
        return value
    try:
        return with_rank(_resolve(value, port, name), port) if value is not None else None
    except RecursionError:
        raise InputError(f"input {name!r} is nested too deeply") from None


def _resolve(value: object, port: TensorType, name: str) -> object:
    if isinstance(value, list):
        is_numbers = bool(value) and isinstance(value[0], int | float)
        return value if is_numbers else [_resolve(item, port, name) for item in value]
    if isinstance(value, str) and port.dtype == "bytes":
        try:
            return value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise InputError(f"input {name!r} is not valid Unicode") from None
    match value:
        case {"file": str(file)}:
            is_array = file.lower().endswith(".npy")
            return _load_array(file, port) if is_array else _read_file(file, port, name)
        case {"base64": str(encoded)}:
            return from_base64(encoded, name)
        case dict():
            raise InputError(f'an object in input {name!r} must have the key "file" or "base64"')
    return value


def _read_file(file: str, port: TensorType, name: str) -> object:
    try:
        data = Path(file).read_bytes()
        if port.dtype == "string":
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"input {name!r} is a string, but {file!r} is not UTF-8") from None
    except (OSError, ValueError) as error:
        raise _unreadable(file, error) from None
    return np.frombuffer(data, np.uint8) if port.dtype == "uint8" else data


def _load_array(file: str, port: TensorType) -> Array:
    try:
        # Mapped, so that a header that claims more than the file holds allocates nothing.
        array = np.array(np.lib.format.open_memmap(file, "r"))
    except (OSError, ValueError, OverflowError, EOFError) as error:
        raise _unreadable(file, error) from None
    return from_npy(array, port)


def _unreadable(file: str, error: Exception) -> InputError:
    return InputError(f"cannot read {file!r}: {getattr(error, 'strerror', None) or error}")
