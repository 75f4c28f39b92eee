"""Writes a request's outputs: for people, as JSON, or to a .npz file."""

import os
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from ..executor.tensors.arrays import Array, dtype_name
from ..executor.tensors.json_tensors import as_json
from ..executor.tensors.json_values import from_python
from ..scheduler.errors import InputError, ModuleError, StagewiseError
from ..scheduler.signature import JSON, format_shape

_SHOWN_ELEMENTS = 100
_SHOWN_CHARACTERS = 4000


def format_outputs(outputs: Mapping[str, object], json_names: Container[str] = ()) -> str:
    """Each output's type and values. Long ones are cut short."""
    return "\n".join(f"{name}: {_shown(array)}" for name, array in _flattened(outputs, json_names))


def number_elements(chunk: Mapping[str, object], counts: dict[str, int]) -> dict[str, object]:
    """Names each stream's element as a sequence's would be. `counts` has the streams so far."""
    named = {}
    for name, data in chunk.items():
        if name in counts:
            counts[name] += 1
            name, data = f"{name}[{counts[name] - 1}]", _as_array(data)
        named[name] = data
    return named


def outputs_as_json(outputs: Mapping[str, object]) -> bytes:
    return msgspec.json.encode({name: as_json(data) for name, data in outputs.items()})


def failure_as_json(line: int, error: StagewiseError) -> bytes:
    message = str(error).encode(errors="backslashreplace").decode()
    details = {"line": line, "type": type(error).__name__, "message": message}
    if isinstance(error, ModuleError):
        details["module"] = error.module
    return msgspec.json.encode({"error": details})


def check_writable(file: str) -> None:
    """Before the run, so that no result is lost to a mistyped folder."""
    path = Path(file)
    if path.is_dir():
        raise InputError(f"cannot write {file}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {file}: permission denied")


def save_chunks(
    chunks: Iterable[Mapping[str, object]], file: str, json_names: Container[str]
) -> None:
    """Writes each as it comes, with no pickle. The file is left alone until then, or the end."""
    savable = (
        {name: _savable(name, array) for name, array in _flattened(chunk, json_names)}
        for chunk in chunks
    )
    first = next(savable, {})
    # Not `np.savez`, which would take an output called "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for arrays in chain([first], savable):
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _flattened(
    outputs: Mapping[str, object], json_names: Container[str]
) -> Iterator[tuple[str, Array]]:
    """`json_names` are the outputs that are one JSON value, even if that is a list."""
    for name, data in outputs.items():
        if isinstance(data, list) and name not in json_names:
            yield from ((f"{name}[{index}]", _as_array(item)) for index, item in enumerate(data))
        else:
            yield name, _as_array(data)


def _as_array(data: object) -> Array:
    return data if isinstance(data, np.ndarray) else from_python(data)


def _shown(array: Array) -> str:
    if (dtype := dtype_name(array)) == JSON:
        text = msgspec.json.format(array.item().decode(), indent=0)
        return f"json\n{text[:_SHOWN_CHARACTERS]}{' ...' * (len(text) > _SHOWN_CHARACTERS)}"
    values = np.array2string(array, separator=", ", threshold=_SHOWN_ELEMENTS, max_line_width=100)
    return f"{dtype} {format_shape(array.shape)}\n{values}"


def _savable(name: str, array: Array) -> Array:
    dtype = dtype_name(array)
    if dtype == "bfloat16":
        return array.astype(np.float32)
    if dtype == JSON:
        return np.array(array.item().decode())
    if array.dtype != object:
        return array
    fixed_width = array.astype(np.str_ if dtype == "string" else np.bytes_)
    if fixed_width.tolist() == array.tolist():
        return fixed_width
    # NumPy's text dtypes drop trailing NULs, which binary data often has.
    if dtype == "bytes" and array.size == 1:
        return np.frombuffer(array.item(), np.uint8)
    raise InputError(f"output {name!r} has elements ending in NUL, which .npz drops; use --json")
