"""Keeps a part's residual blocks as fast as they were in the whole model.

On a CPU, ONNX Runtime runs convolutions in a blocked layout, and folds a residual sum into one only
if both terms are in that layout. A graph's input is not, so a cut between two blocks would unfuse
every block up to the next downsampling. Pooling over a window of one changes no number, and gives
the runtime a reason to convert the input.
"""

import onnx_ir as ir

from ..scheduler.passes.workers import free_name
from .model import name_of

_IMAGE_RANK = 4
_SUMS = ("Add", "Sum")


def keep_blocked_layout(part: ir.Model) -> None:
    graph = part.graph
    for value in graph.inputs:
        is_image = value.dtype == ir.DataType.FLOAT and len(value.shape or ()) == _IMAGE_RANK
        uses = [use for use in value.uses() if use.node.graph is graph and not use.node.domain]
        sums = [use for use in uses if use.node.op_type in _SUMS]
        if is_image and sums and any(use.node.op_type == "Conv" and not use.idx for use in uses):
            pool = ir.node("AveragePool", [value], {"kernel_shape": [1, 1]})
            taken = ir.convenience.create_value_mapping(graph)
            pool.outputs[0].name = free_name(f"{name_of(value)}/blocked", taken)
            graph.insert_before(graph[0], pool)
            for use in sums:
                use.node.replace_input_with(use.idx, pool.outputs[0])
