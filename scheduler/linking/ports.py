"""Checks what a module binds against the ports that it has."""

from collections.abc import Mapping

from ..graph import INPUTS, split_source
from ..signature import Signature, TensorType
from .draft import Draft, DraftModule
from .report import KeyPath, Report, did_you_mean, listing
from .sources import Source, list_ports
from .tensor_types import disagreement, is_fixed, item_of


def check_input_names(module: DraftModule, signature: Signature, report: Report) -> None:
    """Every bound input exists, and every required one is bound."""
    key_path = (*module.key_path, "inputs")
    unbound = {port: None for port in signature.inputs if port not in module.inputs}
    takes = f"{module.name!r} takes: {list_ports(signature.inputs)}"
    misnamed = 0
    for port in module.inputs:
        verb, key = ("has `state` for", "state") if port in module.state else ("binds", "inputs")
        subject, at = f"module {module.name!r} {verb} input {port!r}", (*module.key_path, key, port)
        if reason := signature.refused.get(port):
            report.error(at, f"{subject}, which cannot be used", reason, key=True)
        elif port not in signature.inputs:
            guess = report.guess(port, unbound)
            if guess is None and len(unbound) == 1:
                guess = next(iter(unbound))
            if guess is None:
                misnamed += 1
            else:
                del unbound[guess]
            message = f"{subject}, which it does not have"
            report.error(at, message, takes, did_you_mean(guess), key=True)
    missing = [port for port in unbound if not signature.inputs[port].optional]
    # Inputs that are bound under a wrong name are not missing as well.
    for port in missing if len(missing) > misnamed else ():
        subject = f"module {module.name!r} input {port!r}"
        if reason := signature.refused.get(port):
            report.error(key_path, f"{subject} is required, but cannot be used", reason, key=True)
        else:
            advice = f"add `{port}: SOURCE` to the module's `inputs`"
            report.error(key_path, f"{subject} is not bound", takes, advice, key=True)


def report_unbound(
    module: DraftModule, verb: str, port: str, at: KeyPath, report: Report, *, key: bool = False
) -> None:
    """For a setting that names an input which the module does not bind."""
    if not report.is_damaged((*module.key_path, "inputs")):
        text = f"module {module.name!r} {verb} {port!r}, which is not one of its bound inputs"
        guess = did_you_mean(report.guess(port, module.inputs))
        report.error(at, text, f"it binds: {listing(module.inputs)}", guess, key=key)


def check_input_type(
    draft: Draft, module: DraftModule, port: str, wanted: TensorType, source: Source
) -> None:
    per_item = port in (*module.for_each, *module.iterate)
    given = item_of(source.type) if per_item else source.type
    if reason := disagreement(given, wanted):
        owner, name = split_source(source.name)
        asker = draft.inferred_from.get(name) if owner == INPUTS else None
        draft.report.error(
            source.key_path,
            f"module {module.name!r} input {port!r} takes {wanted}, "
            f"but {'each item of ' if per_item else ''}{source.name!r} is {given}",
            reason,
            f"{source.name!r} takes its type from {asker}" if asker else "",
        )


def check_condition(module: DraftModule, source: Source, report: Report) -> None:
    given = source.type
    several = any(is_fixed(axis) and axis != 1 for axis in given.shape or ())
    if given.stream:
        report.error(
            source.key_path,
            f"the `when` of module {module.name!r} takes one bool, but {source.name!r} is a stream",
            "put the module in a nested pipeline, with `when` inside it and `for_each` on it",
        )
    elif given.dtype not in (None, "bool") or given.sequence or several:
        report.error(
            source.key_path,
            f"the `when` of module {module.name!r} takes one bool, but {source.name!r} is {given}",
        )


def check_for_each(module: DraftModule, wholes: Mapping[str, TensorType], report: Report) -> None:
    """`wholes` has the type of what each input is bound to."""
    subject = f"module {module.name!r} runs for each item of"
    counts: dict[int | str, str] = {}
    for index, port in enumerate(module.for_each):
        key_path = (*module.key_path, "for_each", index)
        whole = wholes.get(port)
        if whole is None:
            report_unbound(module, "runs for each item of", port, key_path, report)
        elif whole.sequence is False and whole.shape == ():
            report.error(key_path, f"{subject} {port!r}, which is a scalar ({whole}) and has none")
        elif whole.sequence is False and whole.shape and is_fixed(rows := whole.shape[0]):
            counts.setdefault(rows, port)
    if len(counts) > 1:
        sizes = " and ".join(f"{port!r} ({rows} rows)" for rows, port in counts.items())
        report.error((*module.key_path, "for_each"), f"{subject} {sizes}, which cannot be zipped")
