"""Turns a file's small entries into the graph's terms: types, workers, batches and outputs."""

import re
from itertools import count

from msgspec.structs import replace

from ...scheduler.graph import Batch, Binding, Limits, State, Worker
from ...scheduler.linking.report import KeyPath, did_you_mean
from ...scheduler.linking.tensor_types import UNKNOWN
from ...scheduler.signature import DTYPES, JSON, TensorType
from . import schema
from .source_file import SourceFile

MAX_CPU = 8191

# Triton's and NumPy's other spellings. `float` and `int` are left out: their width is in dispute.
_DTYPES = {
    **{name: name for name in DTYPES},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "bool_": "bool",
    "str": "string",
}
_LIKELY_DTYPES = {"float": "float32", "int": "int64", "long": "int64", "text": "string"}
_LIKELY_DTYPES |= {"dict": JSON, "object": JSON}
_DEVICE = re.compile(r"cpu|cuda(?::([0-9]{1,4}))?")
_CPU_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_INDEX = re.compile(r"0|[1-9][0-9]*")


def read_ports(
    file: SourceFile,
    ports: list[str] | dict[str, schema.Output] | dict[str, schema.Input],
    key_path: KeyPath,
) -> dict[str, TensorType]:
    if isinstance(ports, dict):
        return {
            name: replace(
                _read_type(file, entry, (*key_path, name)), final=getattr(entry, "final", False)
            )
            for name, entry in ports.items()
        }
    types = {}
    for index, name in enumerate(ports):
        if name in types:
            file.report.error((*key_path, index), f"{name!r} is listed twice")
        elif not name.isprintable():
            file.decoder.refuse((*key_path, index), "needs a name of printable characters")
        types[name] = UNKNOWN
    if not file.report.is_sound(key_path):
        # A name is lost, so nobody can be blamed for using it.
        file.report.damage(key_path)
    return types


def _read_type(file: SourceFile, entry: schema.Tensor, key_path: KeyPath) -> TensorType:
    dtype = None
    if entry.dtype is not None:
        word = entry.dtype.strip().lower().removeprefix("type_")
        dtype = _DTYPES.get(word)
        if dtype is None:
            guess = _LIKELY_DTYPES.get(word) or file.report.guess(word, DTYPES)
            advice = did_you_mean(guess) or f"the dtypes are: {', '.join(DTYPES)}"
            file.report.error((*key_path, "dtype"), f"there is no dtype {entry.dtype!r}", advice)
            file.report.damage((*key_path, "dtype"))
    if dtype == JSON and entry.shape:
        message, advice = "a json value has no shape", "for several values, write `sequence: true`"
        file.report.error((*key_path, "shape"), message, advice)
        file.report.damage((*key_path, "shape"))
    optional = entry.optional or (isinstance(entry, schema.Input) and entry.default is not None)
    if not file.report.is_sound(key_path):
        return TensorType(optional=optional)
    sequence = entry.sequence
    if sequence is None and (dtype or entry.shape is not None):
        sequence = False
    shape = () if dtype == JSON else None if entry.shape is None else tuple(entry.shape)
    return TensorType(dtype, shape, sequence, optional)


def read_binding(sources: str | list[str]) -> Binding:
    return (sources,) if isinstance(sources, str) else tuple(sources)


def read_outputs(file: SourceFile) -> dict[str, Binding]:
    outputs = file.entry.outputs
    if isinstance(outputs, list):
        for index in range(len(outputs)):
            # From here on, the output goes by its name.
            if not file.report.is_sound(("outputs", index)):
                file.report.damage(("outputs", str(index)))
        return {str(index): read_binding(sources) for index, sources in enumerate(outputs)}
    # Numbers that start at 0 are positions. Others, such as 887, are a model's own names.
    if "0" in outputs and all(map(_INDEX.fullmatch, outputs)):
        missing = next(index for index in count() if str(index) not in outputs)
        if missing < len(outputs):
            file.report.error(
                ("outputs",),
                f"the numbered outputs have a gap: there is no output {missing}",
                f"number them from 0 to {len(outputs) - 1}, or give them names",
                key=True,
            )
    return {name: read_binding(sources) for name, sources in outputs.items()}


def read_batch(file: SourceFile, entry: schema.Batch | None, key_path: KeyPath) -> Batch | None:
    if entry is None:
        return None
    pad = {}
    for port, filler in entry.pad.items():
        if isinstance(filler, int | float | str):
            pad[port] = filler
        else:
            file.decoder.refuse((*key_path, "pad", port), "must be one number, bool or text")
    shared = read_binding(entry.shared)
    return Batch(entry.max_size, entry.max_wait_ms / 1000, pad, shared, entry.mask)


def read_state(file: SourceFile, entry: schema.Module, key_path: KeyPath) -> dict[str, State]:
    """Without the first values, which need the module's signature."""
    state = {}
    for port, each in entry.state.items():
        if port in entry.inputs:
            text = f"input {port!r} is both bound and `state`"
            file.report.error((*key_path, "state", port), text, key=True)
        else:
            state[port] = (
                State(each) if isinstance(each, str) else State(each.output, axis=each.axis)
            )
    return state


def read_limits(entry: schema.Limits | None) -> Limits:
    if entry is None:
        return Limits()
    memory = None if entry.max_memory_mb is None else max(1, int(entry.max_memory_mb * 2**20))
    return Limits(
        entry.max_requests,
        memory,
        float(entry.result_ttl_s),
        entry.stream_window,
        entry.max_sessions,
        float(entry.session_ttl_s),
    )


def read_worker(file: SourceFile, entry: schema.Worker, key_path: KeyPath) -> Worker:
    device = "cpu"
    if not (match := _DEVICE.fullmatch(entry.device.strip().lower())):
        message = f"there is no device {entry.device!r}"
        file.report.error(
            (*key_path, "device"), message, "write `cpu`, or `cuda:N` for GPU number N"
        )
    elif match[0] != "cpu":
        device = f"cuda:{int(match[1] or 0)}"
    for name in entry.env:
        if "=" in name:
            file.decoder.refuse((*key_path, "env", name), "has `=` in its name", key=True)
    cpus = _read_cpus(file, entry, (*key_path, "cpu_affinity"))
    env = entry.env if file.report.is_sound((*key_path, "env")) else {}
    return Worker(entry.replicas, entry.threads, cpus, device, env, entry.resources)


def _read_cpus(file: SourceFile, entry: schema.Worker, key_path: KeyPath) -> tuple[int, ...]:
    if entry.cpu_affinity is None or entry.cpu_affinity == []:
        return ()
    parts = entry.cpu_affinity if isinstance(entry.cpu_affinity, list) else [entry.cpu_affinity]
    spans = []
    for part in ",".join(map(str, parts)).split(","):
        match = _CPU_RANGE.fullmatch(part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= MAX_CPU:
            if file.report.is_sound(key_path):
                file.report.error(
                    key_path,
                    f"`cpu_affinity` has {part.strip()!r}, which is not a CPU or a rising range",
                    f'write it like "0-3,8" or [0, 1, 2], with numbers up to {MAX_CPU}',
                )
            return ()
        spans.append((first, last))
    cpus: list[int] = []
    for first, last in sorted(spans):
        cpus.extend(range(max(first, cpus[-1] + 1 if cpus else 0), last + 1))
    return tuple(cpus)
