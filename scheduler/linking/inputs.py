"""Finds the types of a pipeline's inputs, where the file leaves them to the consumers."""

from collections.abc import Iterator

from ..graph import INPUTS, Binding, split_source
from ..signature import TensorType
from .draft import Draft
from .tensor_types import UNKNOWN, disagreement, filled, whole_for, without_axis_names

_CONDITION = TensorType("bool", sequence=False)


def infer_inputs(draft: Draft) -> None:
    """Fills `draft.inputs`. Nested pipelines come first, since they are consumers too."""
    types = dict(draft.declared_inputs or {})
    for binding, wanted, consumer in _demands(draft):
        for owner, name in map(split_source, binding):
            if owner != INPUTS or not name:
                continue
            if draft.declared_inputs is None:
                types.setdefault(name, UNKNOWN)
            # A consumer that disagrees is reported when its binding is checked.
            if name in types and not disagreement(types[name], wanted):
                known = types[name]
                types[name] = filled(known, without_axis_names(wanted))
                if types[name] != known:
                    draft.inferred_from.setdefault(name, consumer)
    draft.inputs = types


def _demands(draft: Draft) -> Iterator[tuple[Binding, TensorType, str]]:
    for module in draft.modules.values():
        ports = module.signature.inputs if module.signature else {}
        if module.body:
            ports = module.body.inputs
        for port, binding in module.inputs.items():
            wanted = ports.get(port, UNKNOWN)
            wanted = whole_for(wanted) if port in (*module.for_each, *module.iterate) else wanted
            yield binding, wanted, f"module {module.name!r} input {port!r}"
        if module.when:
            yield (module.when,), _CONDITION, f"the `when` of module {module.name!r}"
    for binding in draft.outputs.values():
        yield binding, UNKNOWN, ""
