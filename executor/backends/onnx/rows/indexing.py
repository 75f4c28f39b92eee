"""Follows the numbers of the rows, by which exporters let each row index into itself.

`x[arange(n), i]` becomes a Gather at `row * length + i` from the flattened `x`. That stays in its
row only if `i` is known to lie in `[0, length)`.
"""

from .facts import Fact, Index, Node, Unproved
from .folding import INTEGERS
from .sizes import ROWS, unknown

_ROW_NUMBER = Index(1, 1)
_MOVES = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def read_own_rows(node: Node) -> Fact | None:
    """The result of a node in which each row gathers from, or scatters into, only itself."""
    operator = node.proto.op_type
    if operator not in ("Gather", "GatherND", "ScatterND"):
        return None
    x, at = node[0], node[1]
    if at.index is None or at.axis is None or x.axis is None:
        return None
    if any(fact.holds_row_numbers for fact in node.given if fact is not at) or x is at:
        return None
    if operator == "Gather":
        step, below, leads = at.index
        if (
            leads
            or below not in (1, step)
            or (x.axis, x.layout) != (node.axis(0), (ROWS * step, 1))
        ):
            return None
        shape = (*x.sizes[: x.axis], *at.sizes, *x.sizes[x.axis + 1 :])
        return at.with_shape(shape, x.axis + at.axis)
    depth = at.sizes[-1]
    starts_with_row = at.index == Index(1, 1, leads=True) or (at.index, depth) == (_ROW_NUMBER, 1)
    if not starts_with_row or not isinstance(depth, int) or node.attribute("batch_dims"):
        return None
    if (x.axis, x.layout) != (0, (ROWS, 1)):
        return None
    if operator == "GatherND":
        return at.with_shape((*at.sizes[:-1], *x.sizes[depth:]), at.axis)
    if node[2].axis != at.axis or node[2].layout != at.layout:
        raise Unproved("takes inputs whose rows do not line up")
    return x.with_shape(x.sizes, 0)


def index_of(node: Node, result: Fact) -> Index | None:
    """What is known of the result's elements as indexes."""
    operator = node.proto.op_type
    if operator in ("Shape", "Size"):
        return None
    if index := _known_index(node, operator, result):
        return index
    # Whatever else is made of the rows' numbers depends on them in a way that nothing can use.
    return Index(unknown(), unknown()) if any(x.holds_row_numbers for x in node.given) else None


def _known_index(node: Node, operator: str, result: Fact) -> Index | None:
    x, *others = node.given
    if operator == "Range" and (x.elements, node[2].elements) == ([0], [1]):
        return Index(0, result.sizes[0]) if result.axis is None else _ROW_NUMBER
    if operator == "ArgMax" and not x.holds_row_numbers:
        return Index(0, x.sizes[node.axis(0)])
    if operator in _MOVES or (operator == "Cast" and node.attribute("to") in INTEGERS):
        return None if x.index and x.index.leads else x.index
    if operator == "Concat" and x.index == _ROW_NUMBER and node.axis(0) == x.rank - 1:
        is_first_alone = x.sizes[-1] == 1 and not any(y.holds_row_numbers for y in others)
        return Index(1, 1, leads=True) if is_first_alone else None
    if operator not in ("Add", "Mul"):
        return None
    numbers, other = (x, others[0]) if x.holds_row_numbers else (others[0], x)
    if not numbers.index or not numbers.index.step or numbers.index[1:] != (1, False):
        return None
    if operator == "Add" and other.index and not other.index.step:
        return Index(numbers.index.step, other.index.below)
    if operator == "Mul" and other.values is not None and other.values.size == 1:
        return Index(numbers.index.step * other.elements[0], 1)
    return None
