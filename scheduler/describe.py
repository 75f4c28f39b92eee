"""A graph's signatures and dependency map, for clients and for people.

Clients see this, so it has nothing that may be secret: no args, env, options, targets, paths or
default values.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from .graph import INPUTS, Graph, Module, Worker, source_of
from .linking.report import printable
from .signature import TensorType

Json = dict[str, Any]


def describe(graph: Graph) -> Json:
    """Plain data, ready for JSON."""
    return {
        "name": graph.name,
        "mode": graph.mode,
        **({"needs_session": True} if graph.needs_session else {}),
        **_structure(graph),
        "workers": {name: describe_worker(worker) for name, worker in graph.workers.items()},
        "params": dict(graph.params),
        **({"api": {api: dict(ports) for api, ports in graph.apis.items()}} if graph.apis else {}),
    }


def format_description(description: Mapping[str, Any]) -> str:
    """The dependency map as text."""
    sessions = ", needs a session" if description.get("needs_session") else ""
    lines = [f"pipeline {description['name']} ({description['mode']}{sessions})"]
    lines += _format_structure(description)
    if description["workers"]:
        lines.append("workers")
        for name, worker in description["workers"].items():
            settings = ", ".join(f"{key} {value}" for key, value in worker.items() if value)
            lines.append(f"  {name}: {settings}")
    if description["params"]:
        lines.append("params")
        lines += (f"  {group}: {module}" for group, module in description["params"].items())
    if "api" in description:
        lines.append("api")
        for api, ports in description["api"].items():
            roles = (role if role == port else f"{port} as {role}" for role, port in ports.items())
            lines.append(f"  {api}: {', '.join(roles)}")
    return "\n".join(map(printable, lines))


def _structure(graph: Graph) -> Json:
    readers: dict[str, list[str]] = {}
    for module in graph.modules.values():
        for port, binding in module.inputs.items():
            for source in binding:
                readers.setdefault(source, []).append(source_of(module.name, port))
        for port, state in module.state.items():
            next_call = f"{source_of(module.name, port)} (state)"
            readers.setdefault(source_of(module.name, state.output), []).append(next_call)
        for source in module.when.binding if module.when else ():
            readers.setdefault(source, []).append(f"{module.name} (when)")
    for name, binding in graph.outputs.items():
        for source in binding:
            readers.setdefault(source, []).append(source_of("outputs", name))
    return {
        "inputs": {
            name: {**_type(port), "feeds": readers.get(source_of(INPUTS, name), [])}
            for name, port in graph.inputs.items()
        },
        "modules": {name: _module(module, readers) for name, module in graph.modules.items()},
        "outputs": {
            name: {**_type(graph.output_types[name]), "sources": list(binding)}
            for name, binding in graph.outputs.items()
        },
    }


def _module(module: Module, readers: Mapping[str, list[str]]) -> Json:
    signature, batch, when = module.signature, module.batch, module.when
    settings = {
        "worker": module.worker,
        "when": when and ("" if when.expected else "not ") + " or ".join(when.binding),
        "for_each": list(module.for_each),
        "iterate": list(module.iterate),
        "state": {port: {"from": s.output, "axis": s.axis} for port, s in module.state.items()},
        "concurrency": module.concurrency,
        "batch": batch
        and {
            "max_size": batch.max_size,
            "max_wait_ms": batch.max_wait_s * 1000,
            "pad": list(batch.pad),
            "shared": list(batch.shared),
            **({"mask": batch.mask} if batch.mask else {}),
        },
        "timeout_ms": module.timeout_s and module.timeout_s * 1000,
        "side_effects": module.side_effects,
        "stateful": module.stateful or (module.per_session and "session"),
        "pipeline": module.body and _structure(module.body),
    }
    outputs = signature.outputs | {
        port: replace(signature.outputs[port], sequence=True, stream=True)
        for port in module.streams
    }
    return {
        "kind": module.spec.kind,
        "inputs": {
            port: {**_type(signature.inputs[port]), "sources": list(binding)}
            for port, binding in module.inputs.items()
        },
        "outputs": {
            port: {**_type(output), "feeds": readers.get(source_of(module.name, port), [])}
            for port, output in outputs.items()
        },
        **{key: value for key, value in settings.items() if value},
    }


def _type(port: TensorType) -> Json:
    return {
        "dtype": port.dtype,
        "shape": None if port.shape is None else list(port.shape),
        "sequence": port.sequence,
        "optional": port.optional,
        **({"stream": True} if port.stream else {}),
        **({"final": True} if port.final else {}),
    }


def describe_worker(worker: Worker) -> Json:
    return {
        "replicas": worker.replicas,
        "threads": worker.threads,
        "device": worker.device,
        "cpu_affinity": list(worker.cpu_affinity),
    }


def _format_structure(structure: Mapping[str, Any]) -> Iterator[str]:
    yield "inputs"
    yield from (f"  {_format_port(name, port)}" for name, port in structure["inputs"].items())
    yield "modules"
    for name, module in structure["modules"].items():
        yield f"  {name} ({', '.join(_format_settings(module))})"
        inputs = module["inputs"] | {
            port: module["inputs"][port] | {"optional": False, "sources": [_format_state(state)]}
            for port, state in module.get("state", {}).items()
        }
        for ports in (inputs, module["outputs"]):
            yield from (f"    {_format_port(name, port)}" for name, port in ports.items())
        if "pipeline" in module:
            yield from (f"    | {line}" for line in _format_structure(module["pipeline"]))
    yield "outputs"
    yield from (f"  {_format_port(name, port)}" for name, port in structure["outputs"].items())


def _format_settings(module: Mapping[str, Any]) -> Iterator[str]:
    yield module["kind"]
    yield from (f"{key} {module[key]}" for key in ("worker", "when") if key in module)
    if "for_each" in module:
        yield f"for each {' and '.join(module['for_each'])}"
    if "iterate" in module:
        yield f"iterates over {' and '.join(module['iterate'])}"
    if "concurrency" in module:
        yield f"concurrency {module['concurrency']}"
    if "batch" in module:
        shared = " and ".join(module["batch"].get("shared", ()))
        yield f"batches of up to {module['batch']['max_size']}{shared and f' that share {shared}'}"
    if "timeout_ms" in module:
        yield f"timeout {module['timeout_ms']:g} ms"
    if module.get("stateful") == "session":
        yield "stateful for each session"
    elif "side_effects" in module:
        yield "stateful" if "stateful" in module else "side effects"


def _format_state(state: Mapping[str, Any]) -> str:
    axis = f", sessions on axis {state['axis']}" if state["axis"] else ""
    return f"the session's last {state['from']}{axis}"


def _format_port(name: str, port: Mapping[str, Any]) -> str:
    kind = TensorType(port["dtype"], port["shape"], port["sequence"], stream="stream" in port)
    text = ", ".join([f"{name}: {kind}", *(key for key in ("final", "optional") if port.get(key))])
    if "sources" in port:
        return f"{text} <- {' or '.join(port['sources'])}"
    return f"{text} -> {', '.join(port['feeds']) or '(unused)'}"
