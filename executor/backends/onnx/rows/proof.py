"""Walks a graph from the batched inputs to the outputs.

Only the inputs' ranks and fixed sizes are trusted, since ONNX Runtime enforces no other annotation.
Nothing is proved after an operator that has no rule.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import replace
from math import prod

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
)

from .....scheduler.signature import RowProof
from ..annotations import drop_weights, shape_of
from ..protos import domain_of, graphs_in, nodes_in, opsets_of, subgraphs_of
from . import indexing, math_rules, shape_rules
from .facts import Fact, Mixed, Node, Unproved
from .folding import INTEGERS, MAX_ELEMENTS, constant, fold, known
from .sizes import ROWS, Product, Size, unknown

Facts = MutableMapping[str, Fact]

_RULES = shape_rules.RULES | math_rules.RULES
_UNDEFINED = Fact(unproved="the graph uses a tensor before it is made")


def prove_rows(
    model: ModelProto, bound: Collection[str], joined: Mapping[str, int], cut: Mapping[str, int]
) -> RowProof:
    """Modifies `model`. `cut` has the row axis of the outputs where it is not 0."""
    model, facts = follow_rows(model, bound, joined)
    outputs = {port.name: facts.get(port.name, _UNDEFINED) for port in model.graph.output}
    reasons = {name: _why_not_cut(fact, cut.get(name, 0)) for name, fact in outputs.items()}
    return RowProof(
        {name: reason for name, reason in reasons.items() if reason},
        {name: fact.mixed for name, fact in outputs.items() if fact.mixed},
    )


def follow_rows(
    model: ModelProto, bound: Collection[str], joined: Mapping[str, int]
) -> tuple[ModelProto, Facts]:
    """The model with its functions inlined, and what is known of each tensor. Modifies `model`.

    `joined` has each joined input's row axis. Other bound inputs are equal in the calls of a batch.
    """
    if model.functions:
        drop_weights(model)
        model = inliner.inline_local_functions(model)
    facts = _constants(model.graph)
    for port in model.graph.input:
        if port.name in bound or port.name not in facts:
            facts[port.name] = _with_unknown_values(_input(port, joined.get(port.name)))
    Walker(model).walk(model.graph, facts)
    return model, facts


def reached_by_filler(
    model: ModelProto, bound: Collection[str], padded: str, row_axis: int
) -> dict[str, str]:
    """The outputs seen to mix positions on a padded axis, found by following those as rows."""
    shape = next((shape_of(port.type) for port in model.graph.input if port.name == padded), None)
    found = {}
    for axis, size in enumerate(shape or ()):
        if axis != row_axis and not isinstance(_input_size(size), int):
            for name, reason in prove_rows(model, bound, {padded: axis}, {}).mixed.items():
                if (node := reason.removesuffix(str(Mixed()))) != reason:
                    found[name] = f"{node}works along axis {axis} of {padded!r}"
    return found


def _why_not_cut(output: Fact, axis: int) -> str:
    if output.unproved:
        return output.unproved
    if output.holds_row_numbers:
        return "its values depend on where their rows lie in the batch"
    if output.axis is None:
        return "its rows do not come from those of the inputs"
    if output.axis != axis:
        return f"the batch is its axis {output.axis}"
    return "" if not output.shape or output.shape[axis] == ROWS else "it has several rows for each"


def _constants(graph: GraphProto) -> dict[str, Fact]:
    facts = {tensor.name: constant(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = Fact(sparse.values.data_type, tuple(sparse.dims))
    return facts


def _input(port: ValueInfoProto, axis: int | None) -> Fact:
    dtype, annotated = port.type.tensor_type.elem_type, shape_of(port.type)
    if annotated is None:
        return Fact(dtype, axis=axis, ranked_as=port.name)
    shape = tuple(map(_input_size, annotated))
    if axis is None or axis >= len(shape):
        return Fact(dtype, shape)
    return Fact(dtype, (*shape[:axis], ROWS, *shape[axis + 1 :]), axis)


def _input_size(axis: int | str) -> Size:
    if isinstance(axis, int):
        return axis if axis >= 0 else unknown()
    return unknown() if axis == "?" else unknown(axis)


def _with_unknown_values(fact: Fact) -> Fact:
    """Gives a small integer tensor symbolic values, so that it can be part of a shape."""
    shape = [size for size in fact.shape or () if isinstance(size, int)]
    if fact.values is not None or fact.varies or tuple(shape) != fact.shape:
        return fact
    if fact.dtype not in INTEGERS or not 0 < prod(shape) <= MAX_ELEMENTS:
        return fact
    return replace(fact, values=np.array([unknown() for _ in range(prod(shape))]).reshape(shape))


def _operator(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


def _nodes_in(node: NodeProto) -> Iterator[NodeProto]:
    yield node
    for subgraph in subgraphs_of(node):
        yield from nodes_in(subgraph)


def reads_of(node: NodeProto) -> Iterator[str]:
    yield from (name for inner in _nodes_in(node) for name in inner.input)
    for subgraph in subgraphs_of(node):
        yield from (port.name for graph in graphs_in(subgraph) for port in graph.output)


class Walker:
    """Applies the operators' rules to the nodes of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._imports = list(model.opset_import)
        self._opsets = opsets_of(model)

    def walk(self, graph: GraphProto, facts: Facts) -> None:
        for proto in graph.node:
            facts.update(zip(proto.output, self.step(proto, facts), strict=False))

    def step(self, proto: NodeProto, facts: Facts) -> list[Fact]:
        if proto.op_type == "Constant" and proto.attribute[0].name == "value":
            return [constant(proto.attribute[0].t)]
        label = f"its {proto.op_type} node {proto.name or proto.output[0]!r}"
        inputs = [facts.get(name, _UNDEFINED) if name else None for name in proto.input]
        read = [*filter(None, inputs), *(facts[n] for n in reads_of(proto) if n and n in facts)]
        varies = any(fact.varies for fact in read)
        unproved = next((fact.unproved for fact in read if fact.unproved), "")
        mixed = next((fact.mixed for fact in read if fact.mixed), "")
        operators = {_operator(inner) for inner in _nodes_in(proto)}
        if varies and not mixed and (found := operators & math_rules.QUANTIZE_DYNAMICALLY):
            mixed = f"{min(found)} takes one scale from all the rows"
        if unproved:
            return [Fact(unproved=unproved, mixed=mixed)] * len(proto.output)

        opset = self._opsets.get(domain_of(proto), 1)
        node = Node(proto, opset, inputs, self._infer(proto, opset, inputs))
        try:
            results, reason = self._apply(node, facts), "has an output that is not followed"
        except Unproved as error:
            results, reason = [], str(error)
            if varies and not mixed and isinstance(error, Mixed):
                mixed = f"{label} {reason}"
        for inferred in node.inferred[len(results) :]:
            results.append(Fact(unproved=f"{label} {reason}") if varies else inferred)
        first_dtype = node.given[0].dtype if node.given else 0
        return [
            _with_unknown_values(
                replace(fact, dtype=inferred.dtype or first_dtype, mixed=mixed or fact.mixed)
            )
            for fact, inferred in zip(results, node.inferred, strict=False)
        ]

    def _apply(self, node: Node, facts: Facts) -> list[Fact]:
        operator = _operator(node.proto)
        if operator == "Constant" and node.proto.attribute[0].name.startswith("value_"):
            return [known(0, helper.get_attribute_value(node.proto.attribute[0]))]
        if operator == node.proto.op_type and (folded := fold(node)):
            return [folded]
        for position, fact in enumerate(node.inputs):
            if fact and fact.holds_row_count and position != shape_rules.SIZE_INPUTS.get(operator):
                raise Unproved("computes with the number of rows")
        if operator == "If":
            return self._either_branch(node, facts)
        try:
            if own := indexing.read_own_rows(node):
                return [own]
            if operator not in _RULES:
                raise Unproved("is not known to keep rows apart")
            found = _RULES[operator](node)
            results = found if isinstance(found, list) else [found]
            return [replace(fact, index=indexing.index_of(node, fact)) for fact in results]
        except (LookupError, TypeError, ValueError):
            # ONNX Runtime checks most ranks and sizes only when the node runs.
            raise Unproved("has inputs that do not fit it") from None

    def _either_branch(self, node: Node, facts: Facts) -> list[Fact]:
        node.takes_rows_only_at()
        names = ["else_branch", "then_branch"]
        if node[0].values is not None and isinstance(choice := node[0].elements[0], int):
            names = [names[choice]]
        outcomes = []
        for branch in map(node.attribute, names):
            inner = ChainMap(_constants(branch), facts)
            self.walk(branch, inner)
            outcomes.append([inner.get(port.name, _UNDEFINED) for port in branch.output])
        return [_either(*options) for options in zip(*outcomes, strict=True)]

    def _infer(self, proto: NodeProto, opset: int, inputs: list[Fact | None]) -> list[Fact]:
        """ONNX's own inference, given what is known here. It says nothing about rows."""
        sizes: dict[str, Size] = {}
        given = {name: fact for name, fact in zip(proto.input, inputs, strict=True) if fact}
        types = {name: _type_of(fact, sizes) for name, fact in given.items()}
        data = {name: tensor for name, fact in given.items() if (tensor := _tensor_of(fact))}
        try:
            schema = defs.get_schema(proto.op_type, opset, proto.domain)
            found = shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=self._imports
            )
        except Exception:  # Another domain's operator, or too little is known.
            found = {}
        results = []
        for kind in (found.get(name, TypeProto()) for name in proto.output):
            shape = shape_of(kind)
            ours = (sizes.get(a, -1) if isinstance(a, str) else a for a in shape or ())
            filled = tuple(unknown() if size == -1 else size for size in ours)
            results.append(Fact(kind.tensor_type.elem_type, None if shape is None else filled))
        return results


def _either(one: Fact, other: Fact | None = None) -> Fact:
    if other is None or one.unproved:
        return one
    if other.unproved:
        return other
    mixed = one.mixed or other.mixed
    if not one.varies and not other.varies and not _have_one_rank(one, other):
        return Fact(mixed=mixed)
    if any(fact.holds_row_count or fact.holds_row_numbers for fact in (one, other)):
        raise Unproved("has a branch that counts or numbers the rows")
    if not _have_one_rank(one, other):
        raise Unproved("has branches that give different shapes")
    shape_rules.check_same_rows(one, other)
    pairs = zip(one.sizes, other.sizes, strict=True)
    shape = tuple(a if a == b else unknown() for a, b in pairs)
    return replace(one.with_shape(shape, one.axis), mixed=mixed)


def _have_one_rank(one: Fact, other: Fact) -> bool:
    return one.shape is not None and other.shape is not None and one.rank == other.rank


def _type_of(fact: Fact, sizes: dict[str, Size]) -> TypeProto:
    """Adds the names that it gives to unknown sizes to `sizes`."""
    sizes |= {repr(size): size for size in fact.shape or () if isinstance(size, Product)}
    shape = [size if isinstance(size, int) else repr(size) for size in fact.shape or ()]
    return helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else shape)


def _tensor_of(fact: Fact) -> TensorProto | None:
    if fact.values is None or not fact.dtype or any(isinstance(v, Product) for v in fact.elements):
        return None
    return numpy_helper.from_array(fact.values.astype(helper.tensor_dtype_to_np_dtype(fact.dtype)))
