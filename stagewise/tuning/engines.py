"""Finds each model's fastest engine and precision that keeps the outputs within a tolerance.

The costliest model chooses first, and each is tried with the earlier choices in place, so an error
is always that of the whole pipeline. Half of the samples are kept back to check the result.
"""

import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from math import inf
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

from ..executor.backends.onnx import int8, protos
from ..executor.backends.onnx.settings import BFLOAT16, FLOAT32, INT8, ONNX_RUNTIME, OPENVINO
from ..executor.backends.openvino import runtime as openvino
from ..executor.pipeline import Pipeline
from ..executor.tensors.packing import Packer
from ..scheduler.errors import ConfigError, StagewiseError
from ..scheduler.graph import Graph, Module
from ..scheduler.passes.costs import counted
from .accuracy import error_of
from .load import Requests

# With fewer, more than one new request in ten may have a larger error than any that was checked.
_ENOUGH_SAMPLES = 20
# The outputs of them all are kept.
_MOST_SAMPLES = 1000
# A choice must beat the one before by this much, in all rounds but one. The two take turns, since
# a machine's speed drifts by more than that between measurements.
_MARGIN = 1.08
_ROUNDS = 7
# A model with less of the pipeline's time than this gets the defaults.
_LEAST_SHARE = 0.03


class Choice(NamedTuple):
    """A module's `engine` and `precision`."""

    engine: str = ONNX_RUNTIME
    precision: str = FLOAT32

    def __str__(self) -> str:
        return f"{self.engine} in {self.precision}"


Choices = dict[str, Choice]


@dataclass(frozen=True)
class _Step:
    """A choice that was faster than the one before it, and within the tolerance."""

    choice: Choice
    gain: float = 1.0
    # Of the pipeline with this choice, and how much of that came with it.
    error: float = 0.0
    added_error: float = 0.0


class _Refused(Exception):
    """A run failed, or its outputs were too far off."""


class EngineSearch:
    """One search, on one set of samples."""

    def __init__(
        self,
        graph: Graph,
        start: Callable[[Choices], AbstractContextManager[Pipeline]],
        requests: Requests,
        tolerance: float,
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        """`start` runs the pipeline with each module as a stage of its own."""
        self._graph, self._start, self._say = graph, start, say
        self._tolerance, self._seconds = tolerance, seconds
        self._models = {name: m for name, each in graph.modules.items() if (m := _models_in(each))}
        self._samples = list({_digest(r): r for r in requests}.values())[:_MOST_SAMPLES]
        self._searched = self._samples[: (len(self._samples) + 1) // 2]
        self._reference: list[dict[str, Any]] = []
        self._steps = {name: [_Step(Choice())] for name in self._models}

    def run(self) -> tuple[Choices, list[str]]:
        """The choices, and a report of them."""
        if not self._models:
            return {}, ["No module has an engine or a precision to choose."]
        warnings = []
        if len(self._samples) < _ENOUGH_SAMPLES:
            warnings.append(
                f"Too few samples to trust: {counted(len(self._samples), 'different request')}. "
                f"Give {_ENOUGH_SAMPLES} or more with --jsonl."
            )
            self._say(f"warning: {warnings[0]}")
        with self._start(self._choices()) as pipeline:
            self._reference = list(self._results(pipeline, self._samples))
            times = self._time(pipeline, self._searched, self._seconds)
        costs = {name: self._cost(name, times) for name in self._models}
        candidates, error = _candidates(self._say), 0.0
        for name in sorted(costs, key=costs.__getitem__, reverse=True):
            if costs[name] > _LEAST_SHARE * sum(times.values()):
                error = self._choose(name, candidates, error)
        checked = self._check()
        lines = [f"- {_describe(name, steps[-1])}" for name, steps in self._steps.items()]
        title = (
            f"Within a tolerance of {self._tolerance:g}, on {len(self._searched)} of the samples:"
        )
        return self._choices(), [title, *lines, *checked, *warnings]

    def _choices(self) -> Choices:
        return {name: steps[-1].choice for name, steps in self._steps.items()}

    def _choose(self, name: str, candidates: list[Choice], before: float) -> float:
        """Returns the pipeline's error afterwards."""
        steps = self._steps[name]
        is_dense = any(map(_has_dense_layers, self._models[name]))
        for choice in (each for each in candidates if is_dense or each.precision != INT8):
            try:
                with self._running(self._choices() | {name: choice}) as pipeline:
                    error = max(self._errors(pipeline, self._searched))
                    gains = self._race(name, pipeline)
            except _Refused as refusal:
                self._say(f"{name}: {choice} is left out: {refusal}")
                continue
            step = _Step(choice, steps[-1].gain * median(gains), error, error - before)
            if sum(gain <= _MARGIN for gain in gains) <= len(gains) // _ROUNDS:
                self._say(_describe(name, step))
                steps.append(step)
            else:
                self._say(f"{_describe(name, step)}: no clear gain on {steps[-1].choice}")
        return steps[-1].error if len(steps) > 1 else before

    def _race(self, name: str, candidate: Pipeline) -> list[float]:
        """For each round, how many times as fast the module is as with its present choice."""
        searched, gains = self._searched, []
        with self._start(self._choices()) as present:
            # The candidate is warm already.
            self._time(present, searched, 0)
            for turn in range(_ROUNDS):
                # Rounds share the samples out, unless a session must have them all.
                part = searched if self._graph.needs_session else searched[turn::_ROUNDS]
                costs = {}
                for pipeline in (present, candidate) if turn % 2 else (candidate, present):
                    times = self._time(pipeline, part or searched, self._seconds / _ROUNDS)
                    costs[pipeline] = self._cost(name, times)
                # A condition may keep a round's samples from the module.
                if costs[candidate]:
                    gains.append(costs[present] / costs[candidate])
        return gains or [1.0]

    def _check(self) -> list[str]:
        """Takes choices back until all samples pass, and says how it went."""
        lines = []
        while changed := [name for name, steps in self._steps.items() if len(steps) > 1]:
            if len(self._samples) == 1:
                return ["No sample is left to check this on."]
            try:
                with self._running(self._choices()) as pipeline:
                    errors = list(self._errors(pipeline, self._samples))[len(self._searched) :]
            except _Refused as refusal:
                name = max(changed, key=lambda name: self._steps[name][-1].added_error)
                choice = self._steps[name].pop().choice
                lines.append(f"{name}: {choice} was taken back: in the check, {refusal}.")
            else:
                unused = f"{counted(len(errors), 'sample')} that the search did not use"
                return [*lines, f"On {unused}, the largest error is {max(errors):.2g}."]
        return lines

    @contextmanager
    def _running(self, choices: Choices) -> Iterator[Pipeline]:
        try:
            with self._start(choices) as pipeline:
                yield pipeline
        except StagewiseError as error:
            raise _Refused(str(error).splitlines()[0]) from None

    def _results(self, pipeline: Pipeline, samples: Requests) -> Generator[dict[str, Any]]:
        if self._graph.needs_session:
            with pipeline.session() as session:
                yield from map(session.infer, samples)
        else:
            yield from pipeline.map(samples)

    def _errors(self, pipeline: Pipeline, samples: Requests) -> Iterator[float]:
        with closing(self._results(pipeline, samples)) as results:
            for result, reference in zip(results, self._reference, strict=False):
                error, output = error_of(result, reference)
                if not error <= self._tolerance:
                    how = "differs" if error == inf else f"has an error of {error:.2g}"
                    raise _Refused(f"output {output!r} {how}")
                yield error

    def _time(self, pipeline: Pipeline, samples: Requests, seconds: float) -> dict[str, float]:
        """Each stage's least time for the samples, which are sent at least once."""
        least: dict[str, float] = {}
        end = monotonic() + seconds
        while not least or monotonic() < end:
            before = pipeline.stats()["stages"]
            for _ in self._results(pipeline, samples):
                pass
            for name, after in pipeline.stats()["stages"].items():
                took = after["compute_s"] - before[name]["compute_s"]
                least[name] = min(took, least.get(name, inf))
        return least

    def _cost(self, name: str, times: Mapping[str, float]) -> float:
        return sum(times.get(model.name, 0.0) for model in self._models[name])


def _models_in(module: Module) -> list[Module]:
    return [leaf for leaf in module.leaves() if leaf.traits.has_engines]


def _has_dense_layers(module: Module) -> bool:
    try:
        return any(int8.dense_layers(protos.parse(module.spec.target)))
    except ConfigError:  # It is in ORT format.
        return False


def _candidates(say: Callable[[str], None]) -> list[Choice]:
    """The most precise first, so that it wins a tie."""
    try:
        capabilities = openvino.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except ConfigError as error:
        say(f"note: only ONNX Runtime is tried: {error}")
        return [Choice(precision=INT8)]
    precisions = (FLOAT32, BFLOAT16, INT8) if "BF16" in capabilities else (FLOAT32, INT8)
    return [*(Choice(OPENVINO, precision) for precision in precisions), Choice(precision=INT8)]


def _describe(name: str, step: _Step) -> str:
    if step.choice == Choice():
        return f"{name}: {step.choice}, the default"
    return f"{name}: {step.choice}, {step.gain:.2f} times as fast, error {step.error:.2g}"


def _digest(request: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(name for name, data in request.items() if data is not None):
        digest.update(name.encode())
        Packer(request[name]).digest_into(digest.update)
    return digest.digest()
