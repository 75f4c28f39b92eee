"""Calls a pipeline's modules on samples, one at a time on one thread, and times each.

A module that fails or may not be called leaves its outputs unknown. An ONNX model after it gets
made-up inputs. Other code only gets values computed from the user's own samples.
A stream is a list here, of its first elements. State has its first value in every call.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from time import monotonic, process_time
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...scheduler.graph import INPUTS, Binding, Module, source_of, split_source
from ...scheduler.passes.costs import Cost, has_fixed_size
from ...scheduler.plan import Block, Stage
from ..backends.base import Call, Instance, Resources
from ..backends.registry import find_backend
from ..tensors.arrays import Array, Data, conform, decode_json_inputs
from ..tensors.json_values import is_json
from ..tensors.packing import unpack
from ..worker.feeds import Feed
from .messages import Answer, Began, Failed, Measure, Measured, Timed
from .meter import Stopwatch, private_bytes, uses_a_gpu
from .samples import make_up

# The first call is often slow, so each sample is run again while there is time.
_ROUNDS = 4
_REPEAT_WITHIN_S = 0.25
# Samples that have not had their first run by then are left out.
_SAMPLES_WITHIN_S = 1.0
# A call this short mostly shows cold caches, so a model is called again at once.
_BRIEF_S = 0.0005
# A generator may be endless, so it is closed at the first of these limits.
_MOST_ELEMENTS = 64
_MOST_STREAM_BYTES = 64 << 20
_STREAM_WITHIN_S = 0.25

# None is absent, and a name that is missing is unknown.
Values = dict[str, Data | None]


class Profiler:
    """Answers one `Measure`, inside the helper process."""

    def __init__(self, question: Measure, send: Callable[[Answer], None]) -> None:
        self._question = question
        self._send = send
        self._allowed = set(question.modules)
        self._instances: dict[str, Instance] = {}
        self._memory: dict[str, int] = {}
        self._tally: dict[str, Cost] = {}
        self._loading_s = 0.0
        self._request_bytes = 0
        # Modules whose outputs follow from made-up inputs.
        self._made_up: set[str] = set()
        # Modules that have given, or follow from, only the start of a stream.
        self._cut_short: set[str] = set()

    def run(self) -> None:
        root, began = self._question.root, monotonic()
        samples: list[Values] = [
            {name: unpack(sample[name]) if name in sample else None for name in root.inputs}
            for sample in self._question.samples
        ]
        numbered = list(enumerate(samples or [{}]))
        for run, (number, sample) in enumerate(numbered * _ROUNDS):
            allowance_s = _SAMPLES_WITHIN_S if run < len(numbered) else _REPEAT_WITHIN_S
            if run and monotonic() - began - self._loading_s > allowance_s:
                break
            self._request_bytes = sum(map(_size_of, sample.values()))
            results = self._run_block(root, sample, number)
            self._request_bytes += sum(map(_size_of, results.values()))
        for name, instance in reversed(self._instances.items()):
            self._send(Began(name))
            with suppress(Exception):
                instance.close()
        self._instances.clear()
        self._send(Measured(self._request_bytes))

    def _run_block(self, block: Block, inputs: Values, sample: int | None = None) -> Values:
        """Only the root block has a `sample`: a nested one's costs add up over its calls."""
        values: Values = {source_of(INPUTS, name): data for name, data in inputs.items()}
        for source, value in block.defaults.items():
            if values.get(source) is None:
                values[source] = unpack(value)
        for stage in block.stages:
            results = self._run_stage(stage, values)
            values |= {source_of(stage.head.name, port): data for port, data in results.items()}
            if sample is not None and self._tally:
                self._send(Timed(sample, self._tally))
                self._tally = {}
        return _resolve(block.outputs, values)

    def _run_stage(self, stage: Stage, values: Values) -> Values:
        module = stage.head
        inputs = _resolve(module.inputs, values)
        inputs |= {p: unpack(s.initial) for p, s in module.state.items() if s.initial is not None}
        if any(split_source(source)[0] in self._cut_short for source in module.reads):
            inner = stage.body.walk() if stage.body else ()
            self._cut_short.update(each.head.name for each in (stage, *inner))
        if _is_skipped(module, inputs, values):
            return dict.fromkeys(module.signature.outputs)
        condition = {"when": module.when.binding} if module.when else {}
        is_known = len(inputs) == len(module.inputs)
        is_real = is_known and len(_resolve(condition, values)) == len(condition)
        if not is_real or any(split_source(s)[0] in self._made_up for s in module.reads):
            if stage.body:
                self._run_block(stage.body, {})
            if not stage.steps[0].is_model:
                return {}
            self._made_up.add(module.name)
        try:
            is_whole = module.name not in self._cut_short
            calls = (
                _calls_of(module, inputs, is_whole) if is_known else [self._make_up(module, inputs)]
            )
            results = [self._call(stage, call) for call in calls]
            if stage.body and any(s.head.name in self._cut_short for s in stage.body.stages):
                self._cut_short.add(module.name)
            return _gather(module, inputs, results) if module.for_each else results[0]
        except Exception as error:
            if module.name in self._allowed:
                self._allowed.remove(module.name)
                self._tally.pop(module.name, None)
                kind = "a made-up" if module.name in self._made_up else "a warm-up"
                self._send(Failed(module.name, f"it failed on {kind} sample: {error}"))
            return {}

    def _make_up(self, module: Module, known: Values) -> Values:
        made_up = {
            port: make_up(module.signature.inputs[port])
            for port in module.inputs
            if port not in known or port in module.for_each
        }
        for port, data in made_up.items():
            if split_source(module.inputs[port][0])[0] == INPUTS:
                self._request_bytes += _size_of(data)
        return known | made_up

    def _call(self, stage: Stage, inputs: Values) -> Values:
        module, name = stage.head, stage.head.name
        if stage.body:
            return self._run_block(stage.body, dict.fromkeys(stage.body.inputs) | inputs)
        if name not in self._allowed:
            return {}
        ports, types = module.signature.inputs, module.signature.outputs
        feed = {port: data for port, data in inputs.items() if data is not None}
        outputs = tuple(port for port in types if port not in module.signature.refused)
        self._send(Began(name))
        instance, before = self._instance_of(module), private_bytes()
        stopwatch = Stopwatch()
        given: dict[str, Any] = dict(feed)
        iterated = [port for port in module.iterate if port in given]
        given |= {port: _items_of(given[port]) for port in iterated}
        if not instance.takes_json_text:
            decode_json_inputs(given, ports.items())
        given |= {port: _iterator_of(given[port]) for port in iterated}
        returned = instance.run(given, Call(outputs))
        streamed = self._read_stream(module, returned) if module.signature.yields else None
        cpu_s, wait_s = stopwatch.read()
        # A replica would not hold a stream's elements all at once.
        self._memory[name] += (
            private_bytes() - before - sum(map(_size_of, (streamed or {}).values()))
        )

        is_model = stage.steps[0].is_model
        if is_model and streamed is None and cpu_s < _BRIEF_S:
            cpu_s = min(cpu_s, *(_cpu_s(instance, feed, outputs) for _ in range(3)))
        if not is_model and uses_a_gpu():
            # Its replicas would each take the device's memory, which is not measured.
            self._allowed.remove(name)
            self._send(Failed(name, "a GPU is in use"))
        is_fixed = not module.for_each and all(has_fixed_size(ports[port]) for port in feed)
        so_far = self._tally.get(name, Cost())
        self._tally[name] = Cost(
            cpu_s=so_far.cpu_s + cpu_s,
            wait_s=0.0 if is_model else so_far.wait_s + wait_s,
            read_bytes=so_far.read_bytes + sum(map(_size_of, feed.values())),
            memory_bytes=max(0, self._memory[name]),
            is_guess=name in self._cut_short or (name in self._made_up and not is_fixed),
        )
        if streamed is not None:
            return streamed
        return {
            port: None if (data := returned.get(port)) is None else _kept(data, module, port)
            for port in outputs
        }

    def _read_stream(self, module: Module, elements: Iterator[Mapping[str, Any]]) -> Values:
        """The final outputs of a stream that is cut short stay unknown."""
        types = module.signature.outputs
        streams: dict[str, list[Any]] = {port: [] for port in types if not types[port].final}
        finals: Values = {port: None for port in types if port not in streams}
        stop_at, size = monotonic() + _STREAM_WITHIN_S, 0
        try:
            for count, results in enumerate(elements, start=1):
                for port in types:
                    if (result := results.get(port)) is None:
                        continue
                    size += _size_of(data := _kept(result, module, port))
                    if port in streams:
                        streams[port].append(data)
                    else:
                        finals[port] = data
                if count == _MOST_ELEMENTS or size > _MOST_STREAM_BYTES or monotonic() > stop_at:
                    self._cut_short.add(module.name)
                    return {**streams}
        finally:
            if close := getattr(elements, "close", None):
                close()
        return {**streams, **finals}

    def _instance_of(self, module: Module) -> Instance:
        if module.name not in self._instances:
            began, before = monotonic(), private_bytes()
            instance = find_backend(module.spec.kind).load(
                module.spec, module.signature, Resources()
            )
            self._instances[module.name] = instance
            self._memory[module.name] = private_bytes() - before
            self._loading_s += monotonic() - began
        return self._instances[module.name]


def _cpu_s(instance: Instance, inputs: dict[str, Data], outputs: tuple[str, ...]) -> float:
    began = process_time()
    instance.run(inputs, Call(outputs))
    return process_time() - began


def _resolve(bindings: dict[str, Binding], values: Values) -> Values:
    resolved: Values = {}
    for name, binding in bindings.items():
        first = next((s for s in binding if s not in values or values[s] is not None), None)
        if first is None or first in values:
            resolved[name] = None if first is None else values[first]
    return resolved


def _is_skipped(module: Module, inputs: Values, values: Values) -> bool:
    if module.when:
        for truth in _resolve({"when": module.when.binding}, values).values():
            if truth is None or bool(np.all(truth)) != module.when.expected:
                return True
    return any(
        data is None and (port in module.for_each or not module.signature.inputs[port].optional)
        for port, data in inputs.items()
    )


def _items_of(data: Data) -> list[Array]:
    return data if isinstance(data, list) else [data[row : row + 1] for row in range(len(data))]


def _iterator_of(elements: list[Any]) -> Feed:
    feed = Feed(threading.Condition(), lambda: None)
    feed.push(elements, ends=True)
    return feed


def _calls_of(module: Module, inputs: Values, is_whole: bool) -> list[Values]:
    if not module.for_each:
        return [inputs]
    columns = [_items_of(data) for port in module.for_each if (data := inputs[port]) is not None]
    rows = zip(*columns, strict=is_whole)
    return [inputs | dict(zip(module.for_each, row, strict=True)) for row in rows]


def _gather(module: Module, inputs: Values, results: list[Values]) -> Values:
    as_sequence = any(isinstance(inputs.get(port), list) for port in module.for_each)
    gathered: Values = {}
    for port in module.signature.outputs:
        found = [data for result in results if (data := result.get(port)) is not None]
        items = [item for data in found for item in (data if isinstance(data, list) else [data])]
        if as_sequence or any(isinstance(data, list) or is_json(data) for data in found):
            if found:
                gathered[port] = items
        elif found:
            gathered[port] = _read_only(np.concatenate([np.atleast_1d(item) for item in items]))
    return gathered


def _kept(result: object, module: Module, port: str) -> Data:
    """A checked, read-only copy of the result, as the next module would get it."""
    kind = module.signature.outputs[port]
    # A model's own annotations may be wrong where its results are right.
    data = conform(result, replace(kind, shape=None), f"output {port!r}")
    return list(map(_read_only, data)) if isinstance(data, list) else _read_only(data)


def _read_only(array: Array) -> Array:
    array = array.copy()
    array.flags.writeable = False
    return array


def _size_of(data: Data | None) -> int:
    if isinstance(data, list):
        return sum(map(_size_of, data))
    if data is None:
        return 0
    return sum(map(len, data.flat)) if data.dtype == object else data.nbytes
