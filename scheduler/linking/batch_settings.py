"""Gives each module the `batch` that applies to it: its own, or that of a pipeline around it."""

from msgspec.structs import replace

from ..graph import INPUTS, Batch, source_of, split_source
from .draft import Draft, DraftModule
from .order import dependency_order
from .ports import report_unbound
from .report import KeyPath, Report


def settle_batches(
    draft: Draft, given: Batch | None = None, given_at: tuple[Report, KeyPath] | None = None
) -> None:
    """Comes before inspection, since a backend is told which inputs are joined."""
    # Sources, and modules with all their outputs, that follow from shared inputs alone.
    shared = {source_of(INPUTS, name) for name in given.shared} if given else set()
    order, _ = dependency_order({name: module.needs() for name, module in draft.modules.items()})
    draft.report.begin_use()
    for name in order:
        module = draft.modules[name]
        whole = tuple(
            port
            for port, binding in module.inputs.items()
            if any(source in shared or split_source(source)[0] in shared for source in binding)
        )
        if is_constant := bool(whole) and len(whole) == len(module.inputs):
            shared.add(name)
        if module.batch:
            module.batch = _with_bound_names(module, module.batch, draft.report)
        elif given and not is_constant:
            direct = [
                (port, source)
                for port, binding in module.inputs.items()
                for owner, source in map(split_source, binding)
                if owner == INPUTS and port not in whole
            ]
            pad = {port: given.pad[source] for port, source in direct if source in given.pad}
            mask = next((port for port, source in direct if source == given.mask), None)
            module.batch = replace(given, pad=pad, shared=whole, mask=mask)
            module.batch_from = given_at
        if module.batch:
            module.spec = replace(module.spec, mask=module.batch.mask)
        if module.body:
            at = module.batch_from or (draft.report, (*module.key_path, "batch"))
            settle_batches(module.body, module.batch, at)
        elif module.batch and module.batch.max_size > 1:
            joined = tuple(port for port in module.inputs if port not in module.batch.shared)
            moved = {port: state for port, state in module.state.items() if state.axis}
            module.spec = replace(
                module.spec,
                joined=joined,
                padded=tuple(port for port in joined if port in module.batch.pad),
                input_axes={port: state.axis for port, state in moved.items()},
                output_axes={state.output: state.axis for state in moved.values()},
            )


def _with_bound_names(module: DraftModule, batch: Batch, report: Report) -> Batch:
    """Reports the inputs that `batch` names and that cannot be there, and leaves them out."""
    key_path, bound = (*module.key_path, "batch"), module.inputs
    named: list[tuple[str, str, KeyPath]]
    named = [("pads", port, (*key_path, "pad", port)) for port in batch.pad]
    for index, port in enumerate(batch.shared):
        named.append(("shares", port, (*key_path, "shared", index)))
    if batch.mask is not None:
        named.append(("has the mask", batch.mask, (*key_path, "mask")))
    for verb, port, at in named:
        subject = f"module {module.name!r} {verb} {port!r}"
        if port not in bound and not report.is_damaged((*module.key_path, "inputs")):
            report_unbound(module, verb, port, at, report, key=True)
        elif verb != "shares" and port in batch.shared:
            report.error(at, f"{subject}, which is `shared` and so is passed whole", key=True)
        elif verb == "pads" and port == batch.mask and batch.pad[port] != 0:
            report.error(at, f"{subject}, its mask, with another filler than 0")
    shared = tuple(dict.fromkeys(port for port in batch.shared if port in bound))
    pad = {port: filler for port, filler in batch.pad.items() if port in bound}
    return replace(batch, pad=pad, shared=shared, mask=batch.mask if batch.mask in bound else None)
