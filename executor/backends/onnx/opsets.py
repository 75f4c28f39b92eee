"""Moves a graph to a later operator set, but only where its results cannot change.

onnx.version_converter also takes steps that change results, so this keeps its own short list of
the ones that do not. Anything else is a reason not to fuse.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import count

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, defs, numpy_helper

from ....scheduler.errors import ConfigError
from .protos import attribute_of, domain_of, graphs_in, opsets_of

# The list below was checked against the operator sets up to this one.
LAST_CHECKED = 24


def _since(version: int, operators: str) -> dict[str, int]:
    return dict.fromkeys(operators.split(), version)


# After the version given, each revision of these operators only added types, or inputs and
# attributes whose defaults keep the old behaviour.
STEADY_SINCE = {
    **_since(
        1,
        """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool Cast CastLike Ceil
        Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace
        DequantizeLinear Det Div Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather
        GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GRU
        HardSigmoid HardSwish Identity If InstanceNormalization IsInf IsNaN LeakyRelu Less
        LessOrEqual Log Loop LRN LSTM MatMul Max MaxPool Mean Min Mish Mod Mul Neg NonMaxSuppression
        NonZero Not Or Pow PRelu QLinearMatMul QuantizeLinear Reciprocal Relu Reshape RNN Round
        ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Softplus Softsign
        SpaceToDepth Sqrt Sub Sum Tan Tanh ThresholdedRelu Tile Transpose Where Xor""",
    ),
    **_since(9, "Scan"),
    **_since(10, "Slice TopK"),
    **_since(11, "Clip Pad"),
    **_since(12, "Dropout"),
    **_since(13, "Hardmax LogSoftmax ReduceSum Resize Softmax Squeeze Unsqueeze"),
    **_since(14, "BatchNormalization"),
    **_since(18, "Split"),
}
# Earlier sets broadcast by other rules.
_FIRST_CONVERTIBLE = 7
_REDUCERS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
STEADY_SINCE |= {f"Reduce{name}": 18 for name in _REDUCERS.split()}

# Adds a constant to the graph, and gives its name.
_AddConstant = Callable[[list[int]], str]
# Rewrites an ONNX node for one revision, or returns False if it cannot.
_Step = Callable[[NodeProto, _AddConstant], bool]


def convert(model: ModelProto, targets: Mapping[str, int], module: str) -> None:
    """Modifies the graph's nodes. Raises ConfigError if that might change its results."""
    versions = opsets_of(model)
    names = (f".constant.{module}.{number}" for number in count())
    for graph in graphs_in(model.graph):
        add_constant = _constant_adder(graph, names)
        for node in graph.node:
            domain = domain_of(node)
            old = versions.get(domain, targets[domain])
            if old != (new := targets[domain]) and not _convert_node(node, old, new, add_constant):
                raise ConfigError(
                    f"module {module!r} cannot change its opset: its {node.op_type} may behave "
                    f"differently in {domain or 'ONNX'} opset {new} than in its own, {old}"
                )


def _convert_node(node: NodeProto, old: int, new: int, add_constant: _AddConstant) -> bool:
    domain = domain_of(node)
    try:
        schemas = [defs.get_schema(node.op_type, v, domain) for v in range(old, new + 1)]
    except defs.SchemaError:
        return False
    for version in sorted({schema.since_version for schema in schemas})[1:]:
        if domain or old < _FIRST_CONVERTIBLE or version > LAST_CHECKED:
            return False
        if version <= STEADY_SINCE.get(node.op_type, LAST_CHECKED):
            step = _STEPS.get((node.op_type, version))
            if step is None or not step(node, add_constant):
                return False
    return True


def _constant_adder(graph: GraphProto, names: Iterator[str]) -> _AddConstant:
    def add(values: list[int]) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), next(names)))
        return str(graph.initializer[-1].name)

    return add


def _unchanged(node: NodeProto, add_constant: _AddConstant) -> bool:
    return True


def _becomes_input(name: str) -> _Step:
    def step(node: NodeProto, add_constant: _AddConstant) -> bool:
        if attribute := next((each for each in node.attribute if each.name == name), None):
            if attribute.ints:
                node.input.append(add_constant(list(attribute.ints)))
            node.attribute.remove(attribute)
        return True

    return step


def _on_last_axis(node: NodeProto, add_constant: _AddConstant) -> bool:
    """Softmax used to flatten every axis from `axis` on, which is the same only for the last."""
    return bool(attribute_of(node, "axis") == -1)


def _in_inference_mode(node: NodeProto, add_constant: _AddConstant) -> bool:
    return len(node.output) == 1 and attribute_of(node, "spatial") is None


def _split_by_sizes(node: NodeProto, add_constant: _AddConstant) -> bool:
    """Without sizes, an uneven split used to be an error, and now has a short last part."""
    return len(node.input) > 1 and bool(node.input[1])


def _resize_without_dropped_mode(node: NodeProto, add_constant: _AddConstant) -> bool:
    return bool(attribute_of(node, "coordinate_transformation_mode") != b"tf_half_pixel_for_nn")


_STEPS: dict[tuple[str, int], _Step] = {
    ("BatchNormalization", 9): _in_inference_mode,
    ("BatchNormalization", 14): _in_inference_mode,
    ("Resize", 13): _resize_without_dropped_mode,
    ("Split", 11): _unchanged,
    ("Split", 13): _becomes_input("split"),
    ("Split", 18): _split_by_sizes,
}
for _name in ("Hardmax", "LogSoftmax", "Softmax"):
    _STEPS |= {(_name, 11): _unchanged, (_name, 13): _on_last_axis}
for _name in ("ReduceSum", "Squeeze", "Unsqueeze"):
    _STEPS |= {(_name, 11): _unchanged, (_name, 13): _becomes_input("axes")}
for _name in _REDUCERS.split():
    _STEPS |= {(f"Reduce{_name}", version): _unchanged for version in (11, 12, 13)}
    _STEPS[f"Reduce{_name}", 18] = _becomes_input("axes")
