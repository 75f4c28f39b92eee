"""A TorchScript file. Its schema says what is a tensor, but no dtype or shape."""

import re
from typing import Any

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import Signature, TensorType
from ..models import by_position
from .ports import Forward, output_names

_TENSOR = TensorType(sequence=False)
_TYPES = {
    "Tensor": _TENSOR,
    "List[Tensor]": TensorType(sequence=True),
    "int": TensorType("int64", (), False),
    "float": TensorType("float64", (), False),
    "bool": TensorType("bool", (), False),
    "str": TensorType("string", (), False),
    "List[int]": TensorType("int64", (-1,), False),
    "List[float]": TensorType("float64", (-1,), False),
    "List[str]": TensorType("string", (-1,), False),
}


def signature(spec: ModuleSpec) -> Signature:
    schema = _open(spec, "cpu").forward.schema
    return Signature(_inputs(schema, spec), _outputs(schema.returns[0].type, spec))


def load(spec: ModuleSpec, device: str) -> Forward:
    module = _open(spec, device)
    schema = module.forward.schema
    inputs, outputs = _inputs(schema, spec), _outputs(schema.returns[0].type, spec)
    defaults = {each.name for each in schema.arguments if each.has_default_value()}
    takes_dict = _takes_dict(schema)
    spreads_list = _spreads_list(schema.returns[0].type, spec)

    def forward(values: list[Any]) -> dict[str, Any]:
        given = {
            # Only what is no tensor has a dtype here.
            name: value.tolist() if port.dtype and value is not None else value
            for (name, port), value in zip(inputs.items(), values, strict=True)
            if value is not None or name not in defaults
        }
        result = module(given) if takes_dict else module(**given)
        if isinstance(result, dict):
            return {str(key): value for key, value in result.items()}
        return by_position(outputs, result if spreads_list else _leaves(result))

    return forward


def _open(spec: ModuleSpec, device: str) -> Any:
    import torch

    return torch.jit.load(spec.target, map_location=device).eval()


def _takes_dict(schema: Any) -> bool:
    return [str(each.type) for each in schema.arguments[1:]] == ["Dict[str, Tensor]"]


def _inputs(schema: Any, spec: ModuleSpec) -> dict[str, TensorType]:
    if _takes_dict(schema):
        return dict.fromkeys(spec.options.get("inputs") or spec.inputs, _TENSOR)
    inputs = {}
    for each in schema.arguments[1:]:
        port = _type_of(each.name, each.type)
        inputs[each.name] = replace(port, optional=port.optional or each.has_default_value())
    return inputs


def _outputs(returned: Any, spec: ModuleSpec) -> dict[str, TensorType]:
    if returned.kind() == "DictType":
        if not spec.outputs:
            raise ConfigError("the model returns a dict, so `outputs` must list its keys")
        return {name: _type_of(name, returned.getValueType()) for name in spec.outputs}
    if _spreads_list(returned, spec):
        return dict.fromkeys(spec.outputs, _TENSOR)
    types = _leaf_types(returned)
    is_flat = returned.kind() == "TupleType" and types == returned.elements()
    names = _fields(returned) if is_flat else []
    if not set(names) & set(spec.outputs) and (spec.outputs or not names):
        names = output_names(len(types), spec)
    return {name: _type_of(name, each) for name, each in zip(names, types, strict=True)}


def _leaf_types(returned: Any) -> list[Any]:
    if returned.kind() != "TupleType":
        return [returned]
    return [leaf for each in returned.elements() for leaf in _leaf_types(each)]


def _leaves(result: Any) -> list[Any]:
    if not isinstance(result, tuple):
        return [result]
    return [leaf for each in result for leaf in _leaves(each)]


def _spreads_list(returned: Any, spec: ModuleSpec) -> bool:
    """Whether a list of tensors is one output each, and not one sequence."""
    is_sequence = not spec.outputs or any(port.sequence for port in spec.outputs.values())
    return str(returned) == "List[Tensor]" and not is_sequence


def _fields(returned: Any) -> list[str]:
    """A named tuple's type shows them only in its text, as `NamedTuple(first : Tensor, ...)`."""
    return re.findall(r"(\w+) : ", returned.str())


def _type_of(name: str, scripted: Any) -> TensorType:
    if scripted.kind() == "OptionalType":
        return replace(_type_of(name, scripted.getElementType()), optional=True)
    if str(scripted) not in _TYPES:
        raise ConfigError(f"the model's {name!r} is {scripted}; a port takes: {', '.join(_TYPES)}")
    return _TYPES[str(scripted)]
