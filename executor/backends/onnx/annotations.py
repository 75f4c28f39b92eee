"""Finds the output shapes that a model declares wrongly.

A model exported for one batch size and given a variable input afterwards often still says that its
output is [1, 1000]. ONNX Runtime runs it at any size, so its signature must allow that too.
"""

from collections.abc import Container

from onnx import ModelProto, TensorProto, TypeProto, shape_inference

from .protos import LARGE_TENSOR_BYTES, tensors_in

Shape = tuple[int | str, ...]
_UNNAMED = "unnamed axis "


def shape_of(kind: TypeProto) -> Shape | None:
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value if axis.HasField("dim_value") else axis.dim_param or -1
        for axis in kind.tensor_type.shape.dim
    )


def drop_weights(model: ModelProto) -> None:
    """Keeps only the weights' types, since some of ONNX's tools copy the whole model."""
    for tensor in tensors_in(model):
        if len(tensor.raw_data) >= LARGE_TENSOR_BYTES:
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL


def derive_output_shapes(model: ModelProto) -> dict[str, Shape | None]:
    """Infers the output shapes from the inputs alone. Modifies `model`.

    An axis is a size, an input axis (by name, or "" if it has none), or -1 if it is not known.
    """
    graph = model.graph
    drop_weights(model)
    for value in (*graph.output, *graph.value_info):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    names: dict[int | str, str] = {}
    for axis in (axis for value in graph.input for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param:
            names[axis.dim_param] = axis.dim_param
        elif not axis.HasField("dim_value") or axis.dim_value < 0:
            axis.dim_param = f"{_UNNAMED}{len(names)}"
            names[axis.dim_param] = ""
    try:
        outputs = shape_inference.infer_shapes(model, data_prop=True).graph.output
    except Exception:  # ONNX Runtime has accepted the model, so only this check is lost.
        return {}
    shapes = {value.name: shape_of(value.type) for value in outputs}
    return {
        name: shape
        and tuple(axis if isinstance(axis, int) else names.get(axis, -1) for axis in shape)
        for name, shape in shapes.items()
    }


def reconcile(
    annotated: Shape | None, derived: Shape | None, input_axes: Container[int | str]
) -> Shape | None:
    """The declared shape, without what the inferred shape contradicts.

    That may be a size, or the name of an input axis, by which padding would be trimmed.
    """
    if annotated is None or derived is None:
        return annotated
    if len(annotated) != len(derived):
        return None
    axes = []
    for said, found in zip(annotated, derived, strict=True):
        if isinstance(said, str):
            axes.append(found if said in input_axes and found not in (-1, "") else said)
        else:
            axes.append(said if found in (-1, said) else _variable(found))
    return tuple(axes)


def _variable(found: int | str) -> int | str:
    return found if isinstance(found, str) and found else -1
