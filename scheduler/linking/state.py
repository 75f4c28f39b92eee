"""Checks a module's `state`, and finds the value that each session starts with."""

from collections.abc import Collection, Iterator
from math import prod

from msgspec.structs import replace

from ..graph import State
from ..signature import ITEM_SIZES, Signature, TensorType, format_shape
from ..values import Inline, TensorList, Texts, Value
from .draft import DraftModule
from .report import Report, did_you_mean
from .sources import list_ports
from .tensor_types import disagreement, filled, is_fixed

# Zeros ride in every session's first message.
_MOST_ZERO_BYTES = 64 << 20


def link_state(
    module: DraftModule, signature: Signature, streams: Collection[str], report: Report
) -> dict[str, State]:
    linked: dict[str, State] = {}
    for port, state in module.state.items():
        at, subject = (*module.key_path, "state", port), f"state {port!r} of module {module.name!r}"
        own, output = signature.inputs.get(port), signature.outputs.get(state.output)
        for key, ports in (("for_each", module.for_each), ("iterate", module.iterate)):
            if port in ports:
                text = f"input {port!r} of module {module.name!r} is `state`, and is passed whole"
                report.error((*module.key_path, key, ports.index(port)), text)
        if own is None or report.is_damaged((*at, "from")):
            continue
        if output is None:
            outputs = signature.outputs
            text = f"{subject} comes from {state.output!r}, which is not one of its outputs"
            guess = did_you_mean(report.guess(state.output, outputs))
            report.error(at, text, f"it has: {list_ports(outputs)}", guess)
            continue
        kind = filled(replace(own, optional=False), output)
        initial = state.initial
        if output.stream or (signature.yields and state.output in streams):
            text = f"{subject} comes from {state.output!r}, which is a stream"
            advice = "state must come from an output that is declared `final: true`"
            if module.for_each:
                advice += ", which a generator under `for_each` cannot have"
            report.error(at, text, advice)
        elif reason := disagreement(output, own):
            report.error(at, f"{subject} takes {own}, but {state.output!r} is {output}", reason)
        elif state.axis and kind.shape is not None and state.axis >= len(kind.shape):
            report.error(at, f"{subject} ({kind}) has no axis {state.axis}")
        elif state.axis and initial and state.axis >= len(shape := getattr(initial, "shape", ())):
            text = f"the first value of {subject} has no axis {state.axis}"
            report.error(at, text, f"its shape is {format_shape(shape)}")
        elif any(s.output == state.output and s.axis != state.axis for s in linked.values()):
            report.error(at, f"{subject} has another `axis` than other state from {state.output!r}")
        elif state.axis and (inner := next(_batched_inside(module), None)):
            text = f"{subject} has `axis: {state.axis}`, but {inner!r} inside is batched on axis 0"
            report.error(at, text, "put the `state` on the module that takes it")
        elif initial is None and not own.optional and report.is_sound(at):
            if isinstance(zeros := _zeros(kind, state.axis), str):
                text = f"{subject} has no first value, and none can be made from its type ({kind})"
                report.error(at, text, zeros, "give it `initial`, or the parameter a default")
            else:
                initial = zeros
        linked[port] = replace(state, initial=initial, type=kind)
    return linked


def _batched_inside(module: DraftModule) -> Iterator[str]:
    for inner in module.body.modules.values() if module.body else ():
        if inner.spec.joined:
            yield inner.name
        yield from _batched_inside(inner)


def _zeros(kind: TensorType, axis: int) -> Value | str:
    """Or why there are none."""
    if kind.sequence:
        return TensorList([])
    if kind.dtype not in (*ITEM_SIZES, "string", "bytes") or kind.shape is None:
        return "zeros need a shape, and a dtype other than json"
    shape = tuple(
        int(size) if is_fixed(size) else int(at == axis) for at, size in enumerate(kind.shape)
    )
    size = prod(shape) * ITEM_SIZES.get(kind.dtype, 8)
    if size > _MOST_ZERO_BYTES:
        return f"zeros would take over {_MOST_ZERO_BYTES >> 20} MB"
    if kind.dtype in ITEM_SIZES:
        return Inline(kind.dtype, shape, bytes(size))
    return Texts(kind.dtype, shape, [b""] * prod(shape))
