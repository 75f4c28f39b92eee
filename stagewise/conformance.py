"""The rules that every module kind keeps, as a check that a plug-in's tests can call."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
from msgspec.structs import replace

from .executor.backends.base import Call, Instance, Resources
from .executor.backends.registry import find_backend
from .executor.config.loader import load_graph
from .executor.pipeline import Pipeline
from .executor.tensors.arrays import conform, conform_request, decode_json_inputs
from .executor.tensors.device import DeviceTensor, is_on_a_device
from .executor.tensors.json_values import to_python
from .scheduler.errors import ConfigError
from .scheduler.graph import Graph, Worker, split_source
from .scheduler.signature import TensorType

Values = Mapping[str, Any]
# A request, and the outputs that it must give.
Example = tuple[Values, Values]


def check_kind(
    pipeline: str | os.PathLike[str], examples: Sequence[Example], *, tolerance: float = 1e-5
) -> None:
    """Raises AssertionError, naming the rule, if the kind of the file's one module breaks one.

    `tolerance` is both the relative and the absolute error allowed in floating-point outputs.
    """
    if len(examples) < 2:
        raise ValueError("give at least two examples, so that one call's effect on another shows")
    graph = load_graph(pipeline, mode="serial")
    if len(graph.modules) != 1:
        raise ValueError(f"{pipeline} must have one module, and has {len(graph.modules)}")
    _Direct(graph, examples, tolerance).check()
    for mode in ("serial", "parallel"):
        rule = f"requests that run together in {mode} mode each get their own outputs"
        with _rule(rule), Pipeline(pipeline, mode=mode) as running:
            tickets = [(running.run(inputs), outputs) for inputs, outputs in [*examples] * 2]
            for ticket, outputs in tickets:
                _compare(running.get_output(ticket), outputs, tolerance)


class _Direct:
    """Calls the backend as a worker does, to see what a pipeline would hide."""

    def __init__(self, graph: Graph, examples: Sequence[Example], tolerance: float) -> None:
        self._graph, self._examples, self._tolerance = graph, examples, tolerance
        (self._module,) = graph.modules.values()

    def check(self) -> None:
        spec, examples = self._module.spec, self._examples
        backend = find_backend(spec.kind)
        if isinstance(spec.target, str) and os.path.exists(spec.target):
            folder, name = os.path.split(spec.target)
            missing = replace(spec, target=os.path.join(folder, "missing", name), files={})
            with _rule("a missing file is a ConfigError"), suppress(ConfigError):
                backend.inspect(backend.locate(missing), Resources())
                raise AssertionError("it was accepted")
        cores, worker = _cores(), self._graph.workers.get(self._module.worker or "", Worker())
        resources = Resources(1, self._module.device or worker.device, self._module.calls_at_once)
        with _rule("a module loads again from its signature"):
            instance = backend.load(spec, self._module.signature, resources)
        try:
            with _rule("a call gives the example's outputs, and leaves its inputs unchanged"):
                results = [self._run(instance, *example) for example in examples]
            if instance.gives_up_outputs:
                with _rule("with `gives_up_outputs`, later calls leave a result unchanged"):
                    for result, (_, outputs) in zip(results, examples, strict=True):
                        _compare(result, outputs, self._tolerance)
            inputs, outputs = examples[0]
            with _rule("a call may ask for one output"):
                for name in outputs:
                    self._run(instance, inputs, {name: outputs[name]})
            with _rule("a call that fails does not spoil the next"):
                with suppress(Exception):
                    self._run(instance, inputs, outputs, spoilt=True)
                self._run(instance, inputs, outputs)
            with _rule("any thread may make a call"), ThreadPoolExecutor(1) as other:
                other.submit(self._run, instance, inputs, outputs).result()
            with _rule("a kind pins no thread to a core"):
                np.testing.assert_equal(_cores(), cores)
        finally:
            instance.close()

    def _run(
        self, instance: Instance, request: Values, expected: Values, *, spoilt: bool = False
    ) -> Values:
        module, signature = self._module, self._module.signature
        given = conform_request(deepcopy(request), self._graph.inputs)
        names = {port: split_source(binding[0])[1] for port, binding in module.inputs.items()}
        inputs: dict[str, Any] = {port: given[n] for port, n in names.items() if n in given}
        if spoilt:
            inputs = {port: np.zeros((1,) * 7, np.complex64) for port in inputs}
        for data in inputs.values():
            for array in data if isinstance(data, list) else [data]:
                array.flags.writeable = False
        arrays, before = dict(inputs), deepcopy(inputs)
        if not instance.takes_json_text:
            decode_json_inputs(inputs, signature.inputs.items())
        ports = {name: split_source(self._graph.outputs[name][0])[1] for name in expected}
        results = instance.run(inputs, Call(tuple(ports.values())))
        elements = list(results) if signature.yields else [results]
        np.testing.assert_equal(arrays, before, "an input has changed")
        found = {}
        for name, port in ports.items():
            kind = signature.outputs[port]
            is_stream = signature.yields and not kind.final
            kind = replace(kind, sequence=None, stream=False) if is_stream else kind
            values = [_plain(each[port], kind) for each in elements if each.get(port) is not None]
            if is_stream or values:
                found[name] = values if is_stream else values[-1]
        _compare(found, expected, self._tolerance)
        return found


def _plain(value: object, port: TensorType) -> object:
    if is_on_a_device(value):
        value = np.asarray(DeviceTensor(value, lambda size: None))
    return to_python(conform(value, port, "an output"))


def _compare(found: Values, expected: Values, tolerance: float) -> None:
    for name, wanted in expected.items():
        if name not in found:
            raise AssertionError(f"output {name!r} is missing")
        value, label = found[name], f"output {name!r}"
        if isinstance(value, list):
            np.testing.assert_equal(len(value), len(wanted), f"the length of {label}")
            for item, wanted_item in zip(value, wanted, strict=True):
                _compare({name: item}, {name: wanted_item}, tolerance)
            continue
        np.testing.assert_equal(np.shape(value), np.shape(wanted), f"the shape of {label}")
        # The kind of bfloat16 is V.
        if np.asarray(value).dtype.kind in "fcV":
            value, wanted = np.asarray(value, complex), np.asarray(wanted, complex)
            np.testing.assert_allclose(value, wanted, tolerance, tolerance, err_msg=label)
        else:
            np.testing.assert_equal(np.asarray(value).tolist(), np.asarray(wanted).tolist(), label)


def _cores() -> object:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


@contextmanager
def _rule(text: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"broken rule: {text}\n{type(error).__name__}: {error}") from error
