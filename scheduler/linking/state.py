"""Checks a module's `state`, and finds the value that each session starts with."""

from collections.abc import Collection, Iterator
from math import prod

from msgspec.structs import replace

from ..graph import State
from ..signature import ITEM_SIZES, Signature, TensorType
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
        if own is None:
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
            report.error(at, text, "declare that output `final: true`")
        elif reason := disagreement(output, own):
            report.error(at, f"{subject} takes {own}, but {state.output!r} is {output}", reason)
        elif state.axis and kind.shape is not None and state.axis >= len(kind.shape):
            report.error(at, f"{subject} ({kind}) has no axis {state.axis}")
        elif any(s.output == state.output and s.axis != state.axis for s in linked.values()):
            report.error(at, f"{subject} has another `axis` than other state from {state.output!r}")
        elif state.axis and (inner := next(_batched_inside(module), None)):
            text = f"{subject} has `axis: {state.axis}`, but {inner!r} inside is batched on axis 0"
            report.error(at, text, "put the `state` on the module that takes it")
        elif initial is None and not own.optional and report.is_sound(at):
            initial = _zeros(kind, state.axis)
            if initial is None:
                report.error(
                    at,
                    f"{subject} has no first value, and none can be made from its type ({kind})",
                    "give it `initial`, or the parameter a default, or declare a dtype and a shape",
                )
        linked[port] = replace(state, initial=initial, type=kind)
    return linked


def _batched_inside(module: DraftModule) -> Iterator[str]:
    for inner in module.body.modules.values() if module.body else ():
        if inner.spec.joined:
            yield inner.name
        yield from _batched_inside(inner)


def _zeros(kind: TensorType, axis: int) -> Value | None:
    if kind.sequence:
        return TensorList([])
    if kind.dtype not in (*ITEM_SIZES, "string", "bytes") or kind.shape is None:
        return None
    shape = tuple(
        int(size) if is_fixed(size) else int(at == axis) for at, size in enumerate(kind.shape)
    )
    size = prod(shape) * ITEM_SIZES.get(kind.dtype, 8)
    if size > _MOST_ZERO_BYTES:
        return None
    if kind.dtype in ITEM_SIZES:
        return Inline(kind.dtype, shape, bytes(size))
    return Texts(kind.dtype, shape, [b""] * prod(shape))
