"""Computes the small tensors from which a graph makes its shapes."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from .facts import Fact, Node, Unproved
from .sizes import Product, Size, counts_rows, product, quotient, unknown

MAX_ELEMENTS = 64
INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def constant(tensor: TensorProto) -> Fact:
    is_small = prod(tensor.dims) <= MAX_ELEMENTS and tensor.data_location != TensorProto.EXTERNAL
    if is_small and tensor.data_type in (*INTEGERS, *_FLOATS, TensorProto.BOOL):
        return known(tensor.data_type, numpy_helper.to_array(tensor))
    return Fact(tensor.data_type, tuple(tensor.dims))


def known(dtype: int, elements: Any) -> Fact:
    values = np.asarray(elements).astype(object)
    return Fact(dtype, values.shape, values=values)


def fold(node: Node) -> Fact | None:
    """The node's one output, if it follows from the known elements of its inputs."""
    compute = _FOLDS.get(node.proto.op_type)
    if compute is None or any(fact.values is None for fact in node.given):
        return None
    try:
        return known(node.inferred[0].dtype, compute(node, *(fact.values for fact in node.given)))
    except (Unproved, TypeError, ValueError, IndexError, ArithmeticError):
        # A size is unknown, and this operator needs a number.
        return None


def _opaque(*parts: object) -> Size:
    if any(map(counts_rows, parts)):
        raise ValueError
    return unknown(*parts)


def add(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return a if b == 0 else b if a == 0 else _opaque("+", a, b)


def _divide(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if a * b >= 0 else -1)
    exact = quotient(a, b)
    return _opaque("/", a, b) if exact is None else exact


def _remainder(a: Size, b: Size) -> Size:
    # The two conventions agree on numbers that are not negative.
    if isinstance(a, int) and isinstance(b, int) and min(a, b) >= 0:
        return a % b
    return _opaque("%", a, b) if quotient(a, b) is None else 0


def _equal(are_shapes: bool, a: Size, b: Size) -> Size:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    number, other = (a, b) if isinstance(a, int) else (b, a)
    # Exporters compare a shape with -1, which no size is. A lone value may be a caller's setting.
    is_size = isinstance(other, Product) and other.factor > 0 and (are_shapes or counts_rows(other))
    return False if is_size and isinstance(number, int) and number < 0 else _opaque("=", a, b)


def _on_integers(operation: Callable[[Size, Size], Size], node: Node, a: Any, b: Any) -> Any:
    if node[0].dtype not in INTEGERS:
        raise TypeError
    return np.frompyfunc(operation, 2, 1)(a, b)


def _cast(node: Node, x: Any) -> Any:
    if node.attribute("to") == TensorProto.BOOL:
        return x.astype(float) != 0
    if node.attribute("to") not in (*INTEGERS, *_FLOATS):
        raise TypeError
    convert = int if node.attribute("to") in INTEGERS else float
    return np.frompyfunc(lambda v: v if isinstance(v, Product) else convert(v), 1, 1)(x)


def _slice(node: Node, x: Any, *_: Any) -> Any:
    picks = [slice(None)] * x.ndim
    for axis, *bounds in slices_of(node):
        picks[axis] = slice(*bounds)
    return x[tuple(picks)]


def slices_of(node: Node) -> list[tuple[int, Size, Size, Size]]:
    """A Slice node's axis, start, end and step, for each axis that it names."""
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes = node.axes(3, node[0].rank) or range(len(starts))
    return list(zip(axes, starts, ends, node.setting("steps", 4) or [1] * len(ends), strict=True))


def _filled(node: Node, shape: Any) -> Any:
    value = node.attribute("value")
    if prod(shape.astype(int).tolist()) > MAX_ELEMENTS:
        raise ValueError
    return np.full(shape.astype(int), constant(value).elements[0] if value else 0.0, object)


def _product(node: Node, x: Any, *_: Any) -> Any:
    if x.ndim != 1 or node[0].dtype not in INTEGERS or node.attribute("noop_with_empty_axes"):
        raise ValueError
    return [product(x)] if node.attribute("keepdims", 1) else product(x)


_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": partial(_on_integers, add),
    "Sub": partial(_on_integers, lambda a, b: add(a, -1 * b)),
    "Mul": partial(_on_integers, lambda a, b: a * b),
    "Div": partial(_on_integers, _divide),
    "Mod": partial(_on_integers, _remainder),
    "Equal": lambda node, a, b: _on_integers(partial(_equal, a.size > 1), node, a, b),
    "Not": lambda _, x: x.astype(int) == 0,
    "Where": lambda _, which, a, b: np.where(which.astype(int), a, b),
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node.axis(0)),
    "ConstantOfShape": _filled,
    "Gather": lambda node, x, at: np.take(x, at.astype(int), node.axis(0)),
    "Identity": lambda _, x: x,
    "ReduceProd": _product,
    "Reshape": lambda _, x, shape: x.reshape(shape.astype(int)),
    "Slice": _slice,
    "Squeeze": lambda node, x, *_: x.squeeze(tuple(node.setting("axes", 1)) or None),
    "Transpose": lambda node, x: x.transpose(node.attribute("perm")),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, node.setting("axes", 1)),
}
