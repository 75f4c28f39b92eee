"""Where the rows go in operators that move elements or make shapes."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce

from onnx import TensorProto

from .facts import Fact, Mixed, Node, Unproved, index, uniform
from .folding import add, known, slices_of
from .sizes import ROWS, Shape, Size, counts_rows, product, quotient, unknown

# Gives the facts of a node's first outputs, or raises Unproved.
Rule = Callable[[Node], Fact | list[Fact]]

# The input that may hold the number of rows. Anywhere else it would change a result's values.
SIZE_INPUTS = {
    "ConstantOfShape": 0,
    "Expand": 1,
    "Range": 1,
    "Reshape": 1,
    "Resize": 3,
    "Shape": 0,
    "Slice": 2,
    "Tile": 1,
}
# Exporters write this, or more, for a slice that has no end.
_NO_END = 2**31 - 1


def broadcast(*facts: Fact) -> Fact:
    """For an elementwise operator, which broadcasts by NumPy's rules."""
    carriers = [fact for fact in facts if fact.axis is not None]
    if carriers and (first := carriers[0]).shape is None:
        alike = all(fact.ranked_as == first.ranked_as for fact in carriers)
        if alike and all(fact.shape in ((), (1,)) for fact in facts if fact.axis is None):
            return first
    rank = max(fact.rank for fact in facts)
    # Inputs with rows come first, so that the output keeps their symbolic sizes.
    shapes = [(1,) * (rank - fact.rank) + fact.sizes for fact in (*carriers, *facts)]
    shape = tuple(
        min(sizes, key=lambda size: (size == 1, not isinstance(size, int)))
        for sizes in zip(*shapes, strict=True)
    )
    if not carriers:
        return Fact(shape=shape)
    layouts = {(rank - f.rank + f.axis, f.layout) for f in facts if f.axis is not None}
    if len(layouts) > 1:
        raise Mixed
    ((axis, _),) = layouts
    if any(sizes[axis] != 1 and not counts_rows(sizes[axis]) for sizes in shapes):
        raise Unproved("lines the batch up with another axis")
    return carriers[0].with_shape(shape, axis)


def along(x: Fact, axes: Collection[int], shape: Shape | None = None) -> Fact:
    """For an operator that works along `axes`, and treats all positions on other axes alike."""
    if x.axis in axes:
        raise Mixed
    return x.with_shape(x.sizes if shape is None else shape, x.axis)


def resized_along(node: Node, axes: Collection[int]) -> list[Fact]:
    """Like `along` for a node's first input, where the outputs have other sizes on `axes`."""
    x, results = node[0], []
    for inferred in node.inferred:
        found = inferred.shape or tuple(unknown() for _ in x.sizes)
        shape = tuple(found[at] if at in axes else size for at, size in enumerate(x.sizes))
        results.append(along(x, axes, shape))
    return results


def check_same_rows(*facts: Fact) -> None:
    if len({None if fact.axis is None else (fact.axis, fact.layout) for fact in facts}) > 1:
        raise Unproved("takes inputs whose rows do not line up")


def _shape(node: Node) -> Fact:
    sizes = node[0].sizes[node.attribute("start", 0) : node.attribute("end")]
    return known(TensorProto.INT64, sizes)


def _reshape(node: Node) -> Fact:
    x, copies = node[0], not node.attribute("allowzero")
    shape = [x.sizes[at] if copies and s == 0 else s for at, s in enumerate(node[1].elements)]
    if -1 in shape:
        rest = quotient(product(x.sizes), product(size for size in shape if size != -1))
        shape[shape.index(-1)] = unknown() if rest is None else rest
    return x.reshaped(tuple(shape))


def _flatten(node: Node) -> Fact:
    sizes, axis = node[0].sizes, node.attribute("axis", 1)
    return node[0].reshaped((product(sizes[:axis]), product(sizes[axis:])))


def _squeeze(node: Node) -> Fact:
    x = node[0]
    axes = node.axes(1, x.rank)
    if not axes and not all(isinstance(size, int) for size in x.sizes):
        raise Unproved("names no axes, and so drops that of a batch of one")
    axes = axes or [axis for axis, size in enumerate(x.sizes) if size == 1]
    return x.reshaped(tuple(size for axis, size in enumerate(x.sizes) if axis not in axes))


def _unsqueeze(node: Node) -> Fact:
    shape = list(node[0].sizes)
    for axis in sorted(node.axes(1, len(shape) + len(node.setting("axes", 1)))):
        shape.insert(axis, 1)
    return node[0].reshaped(tuple(shape))


def _concat(node: Node) -> Fact:
    x, axis = node[0], node.axis(0)
    if any(fact.axis == axis for fact in node.given):
        raise Mixed
    check_same_rows(*node.given)
    size = reduce(add, (fact.sizes[axis] for fact in node.given))
    return along(x, [axis], (*x.sizes[:axis], size, *x.sizes[axis + 1 :]))


def _slice(node: Node) -> Fact:
    node.takes_rows_only_at(0)
    x, shape, axes = node[0], list(node[0].sizes), []
    for axis, start, end, step in slices_of(node):
        size, from_start = shape[axis], (start, step) == (0, 1)
        if from_start and (end == size or (isinstance(end, int) and end >= _NO_END)):
            continue
        if counts_rows(end):
            raise Unproved("takes as many elements as the batch has rows")
        axes.append(axis)
        bounds = [each for each in (start, end, step) if isinstance(each, int)]
        if isinstance(size, int) and len(bounds) == 3:
            shape[axis] = len(range(size)[slice(*bounds)])
        elif from_start and x.axis is None and not isinstance(end, int):
            # A table of positions, which must be as long as the input.
            shape[axis] = end
        else:
            shape[axis] = unknown("slice", size, start, end, step)
    return along(x, axes, tuple(shape))


def _split(node: Node) -> list[Fact]:
    node.takes_rows_only_at(0)
    return resized_along(node, [node.axis(0)])


def _pad(node: Node) -> list[Fact]:
    node.takes_rows_only_at(0)
    pads, axes = node.setting("pads", 1), node.axes(3, node[0].rank) or range(node[0].rank)
    return resized_along(node, [axes[at % len(axes)] for at, pad in enumerate(pads) if pad != 0])


def _resize(node: Node) -> list[Fact]:
    node.takes_rows_only_at(0)
    x = node[0]
    axes = [index(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    crops = node.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if crops or node.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        if any(fact.holds_row_count for fact in node.given):
            raise Unproved("computes with the number of rows")
        return resized_along(node, axes)
    if not (sizes := node.setting("sizes", 3)):
        scales = node.setting("scales", 1 if node.opset < 11 else 2)
        return resized_along(node, [a for a, scale in zip(axes, scales, strict=True) if scale != 1])
    changed = {a: size for a, size in zip(axes, sizes, strict=True) if size != x.sizes[a]}
    if any(map(counts_rows, changed.values())):
        raise Mixed
    return [along(x, changed, tuple(changed.get(at, size) for at, size in enumerate(x.sizes)))]


def _tile(node: Node) -> Fact:
    x, repeats = node[0], node[1].elements
    result = uniform(tuple(size * times for size, times in zip(x.sizes, repeats, strict=True)))
    return result if x.axis is None else replace(result, outer=repeats[x.axis] * x.outer)


def _gather(node: Node) -> Fact:
    x, at, axis = node[0], node[1], node.axis(0)
    shape = (*x.sizes[:axis], *at.sizes, *x.sizes[axis + 1 :])
    if x.axis is None:
        return at.with_shape(shape, None if at.axis is None else axis + at.axis)
    if at.holds_row_numbers:
        raise Unproved("takes indexes that may lead into another row")
    if x.axis == axis or at.axis is not None:
        raise Mixed
    return x.with_shape(shape, x.axis if x.axis < axis else x.axis + at.rank - 1)


def _gather_elements(node: Node) -> Fact:
    x, at, axis = node[0], node[1], node.axis(0)
    if x.axis is None and at.axis == axis:
        return at.with_shape(at.sizes, axis)
    check_same_rows(x, at)
    return along(at, [axis])


def _scatter_elements(node: Node) -> Fact:
    check_same_rows(*node.given)
    return along(node[0], [node.axis(0)])


def _gather_nd(node: Node) -> Fact:
    x, at, shared = node[0], node[1], node.attribute("batch_dims", 0)
    depth = at.sizes[-1]
    if not isinstance(depth, int):
        raise Unproved("takes indexes of a length that is not known")
    if x.axis is not None or shared:
        check_same_rows(x, at)
        along(x, range(shared, x.rank))
    return at.with_shape((*at.sizes[:-1], *x.sizes[shared + depth :]), at.axis)


def _one_hot(node: Node) -> Fact:
    node.takes_rows_only_at(0)
    x = node[0]
    axis = index(node.attribute("axis", -1), x.rank + 1)
    depth: Size = node.inferred[0].shape[axis] if node.inferred[0].shape else unknown()
    shape = (*x.sizes[:axis], depth, *x.sizes[axis:])
    return x.with_shape(shape, None if x.axis is None else x.axis + (x.axis >= axis))


def _range(node: Node) -> Fact:
    node.takes_rows_only_at()
    start, end, step = (fact.elements[0] for fact in node.given)
    is_plain = (start, step) == (0, 1) and not isinstance(end, int | float)
    if counts_rows(end) and not (is_plain and end == ROWS):
        raise Unproved("computes with the number of rows")
    return uniform((end,)) if is_plain else Fact(shape=node.inferred[0].shape or (unknown(),))


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": lambda node: uniform(tuple(node[0].elements)),
    "Expand": lambda node: broadcast(node[0], uniform(tuple(node[1].elements))),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "Shape": _shape,
    "Size": lambda node: known(TensorProto.INT64, product(node[0].sizes)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda node: node[0].transposed(
        node.attribute("perm") or list(reversed(range(node[0].rank)))
    ),
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
