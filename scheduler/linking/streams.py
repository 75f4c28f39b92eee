"""Finds which outputs are streams, and checks what is done with them."""

from collections.abc import Mapping
from itertools import combinations

from ..graph import source_of, split_source
from ..signature import Signature, TensorType
from .draft import DraftModule
from .ports import report_unbound
from .report import KeyPath, Report
from .sources import Source


def stream_outputs(
    module: DraftModule, signature: Signature, wholes: Mapping[str, TensorType]
) -> tuple[str, ...]:
    """`wholes` has the type of what each input is bound to."""
    outputs = signature.outputs
    if module.body:
        own = tuple(name for name, port in outputs.items() if port.stream)
    else:
        own = tuple(name for name, port in outputs.items() if signature.yields and not port.final)
    reads_stream = any(wholes[port].stream for port in module.for_each if port in wholes)
    return tuple(outputs) if module.for_each and (own or reads_stream) else own


def check_module(
    module: DraftModule, signature: Signature, wholes: Mapping[str, TensorType], report: Report
) -> None:
    at, subject = module.key_path, f"module {module.name!r}"
    for index, port in enumerate(module.iterate):
        here, whole = (*at, "iterate", index), wholes.get(port)
        if module.body:
            report.error(here, f"{subject} is a pipeline; `iterate` belongs on a module inside it")
        elif module.traits.is_model:
            report.error(here, f"{subject} is a model, which cannot iterate; use `for_each`")
        elif module.for_each:
            advice = "put the module that iterates in a nested pipeline, and `for_each` on that"
            report.error(here, f"{subject} has both `iterate` and `for_each`", advice)
        elif whole is None:
            report_unbound(module, "iterates over", port, here, report)
        elif whole.sequence is False and whole.shape == ():
            report.error(here, f"{subject} iterates over {port!r}, which is a scalar ({whole})")
    if module.batch and not module.batch_from and (reason := why_not_batched(module, signature)):
        report.error((*at, "batch"), f"{subject} cannot be batched: {reason}", key=True)
    # A remote generator's outputs need not be declared.
    for name, output in (signature if signature.yields else module.spec).outputs.items():
        here = (*at, "outputs", name)
        if output.final and not signature.yields:
            report.error(here, f"output {name!r} is `final`, but {subject} is no generator")
        elif output.final and module.for_each:
            report.error(here, f"output {name!r} is `final`, but {subject} has `for_each`")
        elif output.sequence and signature.yields and not output.final:
            text = f"{subject} yields a sequence as {name!r}, and sequences cannot be nested"
            report.error(here, text, "the declared type is that of one element")
    if signature.is_async and module.concurrency is None and not module.side_effects:
        text = f"{subject} is async, but takes one call at a time; `concurrency: N` lets it take N"
        report.warn(at, text)


class Zips:
    """Warns of a zip that would skip every item, if a model sent its streams in turn."""

    def __init__(self, report: Report) -> None:
        self._report = report
        # By stream: the streams of such models from which it has its skipped elements.
        self._origins: dict[str, set[str]] = {}

    def add(
        self, module: DraftModule, bound: Mapping[str, list[Source]], streams: tuple[str, ...]
    ) -> None:
        ports = [
            {origin for source in bound[port] for origin in self._origins.get(source.name, ())}
            for port in module.for_each
            if port in bound
        ]
        joined = set[str]().union(*ports)
        for first, second in combinations(sorted(joined), 2):
            is_new = not any({first, second} <= origins for origins in ports)
            if is_new and split_source(first)[0] == split_source(second)[0]:
                text = (
                    f"module {module.name!r} zips {first!r} with {second!r}, but only elements "
                    "that come in the same reply are paired, and the others are skipped; to pair "
                    "those of separate replies, read both with `iterate`"
                )
                self._report.warn((*module.key_path, "for_each"), text, serious=True)
                break
        yields = module.signature is not None and module.signature.yields
        for name in (source_of(module.name, output) for output in streams):
            own = {name} if yields and module.traits.streams_may_come_apart else set()
            self._origins[name] = joined | own


def why_not_batched(module: DraftModule, signature: Signature) -> str | None:
    if module.body:
        return None
    if signature.yields or module.iterate:
        return "it is a generator" if signature.yields else "it has `iterate`"
    return "each of its calls belongs to one session" if module.per_session else None


def check_binding(sources: list[Source], key_path: KeyPath, report: Report) -> None:
    """A stream can stand in only for another, or for a sequence."""
    if stream := next((source for source in sources if source.type.stream), None):
        for source in sources:
            if source.type.sequence is False:
                report.error(
                    key_path,
                    f"{stream.name!r} is a stream, and its alternative {source.name!r} is a tensor",
                    "make that a generator too, or declare it `sequence: true`",
                )
