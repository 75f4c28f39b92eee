"""Finds the ONNX nodes that work position by position, with the rules of the row proof.

A node does if it keeps the rows apart, and also keeps apart the positions of a single row.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping

from onnx import ModelProto, NodeProto

from ..rows.facts import Fact
from ..rows.proof import Facts, Walker, reads_of
from ..rows.sizes import ROWS, Size


def has_positions(fact: Fact, length: Size) -> bool:
    """Whether the tensor is [rows, positions, ...]."""
    return fact.axis == 0 and (fact.shape or ())[:2] == (ROWS, length)


def is_dense(node: NodeProto) -> bool:
    return "MatMul" in node.op_type or node.op_type == "Einsum"


def nodes_to_pack(model: ModelProto, facts: Facts, mask: str) -> Iterator[int]:
    """Each dense layer, and what follows it for as long as that works position by position."""
    walker, length = Walker(model), facts[mask].sizes[1]
    # A node that applies the mask itself stays as it is: its zeros may be summed later.
    from_data = {port.name for port in model.graph.input} - {mask}
    packed: set[str] = set()
    for number, node in enumerate(model.graph.node):
        if node.op_type != "Shape" and not from_data.isdisjoint(reads_of(node)):
            from_data.update(node.output)
        if not is_dense(node) and packed.isdisjoint(node.input):
            continue
        varying = {name: facts[name] for name in node.input if name and facts[name].varies}
        results = [facts[name] for name in node.output if name]
        if (
            varying.keys() <= from_data
            and all(has_positions(fact, length) for fact in (*varying.values(), *results))
            and _keeps_positions_apart(walker, node, varying, facts)
        ):
            packed.update(filter(None, node.output))
            yield number


def _keeps_positions_apart(
    walker: Walker, node: NodeProto, varying: Mapping[str, Fact], facts: Facts
) -> bool:
    """Follows the positions of one long row as if they were the rows."""
    long_rows = {name: Fact(x.dtype, (1, ROWS, *x.sizes[2:]), 1) for name, x in varying.items()}
    return all(
        result.axis == 1 and result.sizes[:2] == (1, ROWS) and not result.mixed
        for result in walker.step(node, ChainMap(long_rows, facts))
    )
