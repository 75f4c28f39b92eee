"""Reads the tensors that a file writes out: input defaults and warm-up requests."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...scheduler.errors import ConfigError, InputError
from ...scheduler.graph import INPUTS, source_of
from ...scheduler.linking.draft import Draft
from ...scheduler.linking.report import KeyPath, did_you_mean
from ...scheduler.linking.sources import list_ports
from ...scheduler.linking.tensor_types import UNKNOWN, filled
from ...scheduler.signature import JSON, TEXT_DTYPES, Signature, TensorType
from ...scheduler.values import Value
from ..system.files import resolve_file
from ..tensors.arrays import conform, conform_request, from_npy
from ..tensors.json_values import from_text, to_python
from ..tensors.packing import pack, unpack
from .source_file import SourceFile


def read_defaults(file: SourceFile, draft: Draft) -> dict[str, Value]:
    defaults = {}
    entries = file.entry.inputs if isinstance(file.entry.inputs, dict) else {}
    for name, entry in entries.items():
        if entry.default is not None and file.report.is_sound((INPUTS, name)):
            port = draft.inputs[name]
            value = _read(file, (INPUTS, name, "default"), port, f"the default of input {name!r}")
            if value is not None:
                defaults[source_of(INPUTS, name)] = value
    return defaults


def read_initial_state(file: SourceFile, draft: Draft) -> None:
    """Gives each module's `state` the first values that the file has for it."""
    for name, module in draft.modules.items():
        signature = module.signature or Signature(module.body.inputs if module.body else {}, {})
        for port, state in module.state.items():
            entry, at = file.entry.modules[name].state[port], (*module.key_path, "state", port)
            if port in signature.inputs and getattr(entry, "initial", None) is not None:
                kind = filled(signature.inputs[port], signature.outputs.get(state.output, UNKNOWN))
                initial = _read(file, (*at, "initial"), kind, f"the first value of {port!r}")
                module.state[port] = replace(state, initial=initial)
                if initial is None:
                    file.report.damage(at)


def read_warmup(file: SourceFile, draft: Draft) -> tuple[dict[str, Value], ...]:
    """Each sample has the inputs that it gives, by name."""
    if not file.report.is_sound((INPUTS,)):
        return ()
    samples = []
    for index, entry in enumerate(file.entry.warmup):
        key_path = ("warmup", index)
        sample = {}
        given = [name for name, value in entry.items() if value is not None]
        for name in given:
            if name not in draft.inputs:
                file.report.error(
                    (*key_path, name),
                    f"the warm-up request gives {name!r}, which is not an input",
                    f"the pipeline's inputs are: {list_ports(draft.inputs)}",
                    did_you_mean(file.report.guess(name, draft.inputs)),
                    key=True,
                )
                continue
            value = _read(file, (*key_path, name), draft.inputs[name], f"warm-up input {name!r}")
            if value is not None:
                sample[name] = value
        if len(sample) == len(given) and file.report.is_sound(key_path):
            try:
                conform_request({name: unpack(sample[name]) for name in sample}, draft.inputs)
            except InputError as error:
                file.report.error(key_path, f"in the warm-up request, {error}")
            samples.append(sample)
    return tuple(samples)


def _read(file: SourceFile, key_path: KeyPath, port: TensorType, label: str) -> Value | None:
    # Where text is wanted, 010 and true are text.
    literal = file.untyped(key_path, as_text=port.dtype in TEXT_DTYPES)
    if not file.report.is_sound(key_path):
        return None
    try:
        if port.dtype == JSON:
            content = _json_content(literal, file.folder)
        elif isinstance(literal, dict):
            content = _load(literal, port, file.folder, whole=True)
        else:
            content = _with_files(literal, port, file.folder)
        return pack(conform(content, port, label), port.dtype)
    except ConfigError as error:
        file.report.error(key_path, f"{label}: {error}")
    except InputError as error:
        file.report.error(key_path, str(error))
    return None


def _json_content(literal: Any, folder: str) -> Any:
    """Only a whole value that is `{file: PATH}` names a file. Any other mapping is itself."""
    match literal:
        case {"file": str(name), **others} if not others:
            advice = "; to give the mapping `{file: ...}` itself, put it in a JSON file"
        case _:
            return literal
    try:
        path = Path(resolve_file(name, folder))
        if not path.is_file():
            raise ConfigError(f"{path} is not a file")
        content = to_python(from_text(path.read_text("utf-8-sig")))
    except ConfigError as error:
        raise ConfigError(f"{error}{advice}") from None
    except InputError as error:
        raise ConfigError(f"{path} {error}{advice}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    if content is None:
        raise ConfigError(f"{path} holds only null, which means no value")
    return content


def _with_files(literal: Any, port: TensorType, folder: str) -> Any:
    if isinstance(literal, list):
        return [_with_files(item, port, folder) for item in literal]
    if isinstance(literal, dict):
        return _load(literal, port, folder, whole=bool(port.sequence))
    return literal.encode() if port.dtype == "bytes" else literal


def _load(reference: dict[str, Any], port: TensorType, folder: str, *, whole: bool) -> Any:
    """A file's content. Text that is a `whole` tensor takes the port's rank."""
    if list(reference) != ["file"] or not isinstance(reference["file"], str):
        raise ConfigError("a mapping here must be {file: PATH}, unless the dtype is json")
    path = Path(resolve_file(reference["file"], folder))
    try:
        if not path.is_file():
            raise ConfigError(f"{path} is not a file")
        # By the name as typed: a cached download may have another.
        if reference["file"].lower().endswith(".npy"):
            # Mapping the file checks the header's shape against its size before any allocation.
            array = np.array(np.lib.format.open_memmap(path, mode="r"))
            return from_npy(array, port)
        if port.dtype == "uint8":
            return np.fromfile(path, np.uint8)
        if port.dtype not in (None, *TEXT_DTYPES):
            raise ConfigError(f"a file for a {port.dtype} input must be .npy, and {path} is not")
        content = path.read_text("utf-8-sig") if port.dtype == "string" else path.read_bytes()
    except (OSError, ValueError, EOFError, OverflowError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    if not whole:
        return content
    return np.array(content, dtype=object).reshape([1] * len(port.shape or ()))
