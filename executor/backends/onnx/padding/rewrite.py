"""Makes the chosen ONNX nodes run on one long row, which holds a batch's real positions.

A tensor is packed, from [rows, positions, ...] to [1, real positions, ...], before the first such
node that reads it, and unpacked for any other reader. A padded position then repeats the position
before it, so nothing passes between rows, not even a NaN.

Two kinds of padding count as real, since a model may read them whatever the mask says: a row's
first position, from which classifiers take their result, and a row that has nothing else.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from ..model_file import Packing
from ..rows.proof import reads_of

# Starts the names that the rewrite adds.
_OURS = "stagewise.mask/"
_PACK, _UNPACK = f"{_OURS}pack", f"{_OURS}unpack"


def skip_padding(model: ModelProto, packing: Packing) -> ModelProto:
    """Modifies `model`."""
    if model.functions:
        model = inliner.inline_local_functions(model)
    graph, nodes, chosen = model.graph, _index_nodes(packing), dict(packing.nodes)
    read_unpacked = {port.name for port in graph.output}
    for number, node in enumerate(graph.node):
        if number not in chosen:
            read_unpacked.update(reads_of(node))

    packed: dict[str, str] = {}
    for number, node in enumerate(graph.node):
        if number not in chosen:
            nodes.append(node)
            continue
        for position in chosen[number]:
            if (name := node.input[position]) not in packed:
                packed[name] = f"{_OURS}packed/{name}"
                nodes.append(helper.make_node("GatherND", [name, _PACK], [packed[name]]))
            node.input[position] = packed[name]
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name:
                node.output[position] = packed[name] = f"{_OURS}packed/{name}"
                if name in read_unpacked:
                    nodes.append(helper.make_node("GatherND", [packed[name], _UNPACK], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _index_nodes(packing: Packing) -> list[NodeProto]:
    """Computes the two indexes, with operators that are the same in every opset from 11 on."""
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: Any, to_name: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        output = to_name or f"{_OURS}{len(nodes)}"
        nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(value: Any) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    is_real = add("Cast", packing.mask, to=TensorProto.BOOL)
    for name in packing.masked:
        # Fails, where packing would silently cut a longer input short.
        sizes = add("Slice", add("Shape", name), [0], [2])
        label = f"{name} must have the rows and positions of {packing.mask}"
        is_real = add("Reshape", is_real, sizes, name=label)
    real, shape = add("Cast", is_real, to=TensorProto.INT64), add("Shape", is_real)
    around = add("Add", add("CumSum", real, 1), add("CumSum", real, 1, reverse=1))
    position = add("CumSum", add("Expand", 1, shape), 1, exclusive=1)
    is_kept = add("Or", is_real, add("Equal", add("Mul", around, position), 0))
    add("Reshape", add("Transpose", add("NonZero", is_kept)), [1, -1, 2], to_name=_PACK)

    kept = add("Reshape", add("Cast", is_kept, to=TensorProto.INT64), [-1])
    place = add("Sub", add("CumSum", kept, 0), 1)
    place = add("Reshape", place, add("Concat", shape, [1], axis=0))
    add("Mul", place, [0, 1], to_name=_UNPACK)
    return nodes
