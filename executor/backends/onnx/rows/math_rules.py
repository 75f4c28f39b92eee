"""Where the rows go in operators that compute. Non-standard operators are named with a domain."""

from collections.abc import Mapping
from functools import partial
from string import ascii_uppercase

from .facts import Fact, Mixed, Node, Unproved, index
from .shape_rules import Rule, along, broadcast, resized_along
from .sizes import Shape, Size, product, unknown


def _named(domain: str, names: str) -> list[str]:
    return [f"{domain}.{name}" if domain else name for name in names.split()]


_onnx = partial(_named, "")
_runtime = partial(_named, "com.microsoft")
_blocked = partial(_named, "com.microsoft.nchwc")
_classic = partial(_named, "ai.onnx.ml")

_ELEMENTWISE = [
    *_onnx("""
        Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot
        BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu
        Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
        LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow RandomNormalLike
        RandomUniformLike Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    """),
    *_runtime("""
        BiasGelu FastGelu Gelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearWhere
        QuickGelu
    """),
    *_classic("Binarizer CategoryMapper LabelEncoder"),
]
_REDUCTIONS = _onnx("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
# Their first input and their outputs are [batch, ...].
_BATCH_FIRST = [
    *_onnx("""
        AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
        GlobalLpPool GlobalMaxPool LRN LpPool MaxPool QLinearConv STFT SpaceToDepth
    """),
    *_runtime("NhwcMaxPool QLinearAveragePool QLinearConv QLinearGlobalAveragePool"),
    *_blocked("AveragePool GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput"),
]
# Each takes one scale from all the rows that it is given.
QUANTIZE_DYNAMICALLY = {
    "DynamicQuantizeLinear",
    *_runtime("DynamicQuantizeLSTM DynamicQuantizeMatMul"),
}


def _elementwise(node: Node) -> list[Fact]:
    return [broadcast(*node.given)] * len(node.inferred)


def _keeping_shape(node: Node, axes: list[int] | range) -> Fact:
    node.takes_rows_only_at(0)
    return along(node[0], axes)


def _softmax(node: Node) -> Fact:
    if node.opset < 13:
        return _keeping_shape(node, range(node.axis(1), node[0].rank))
    return _keeping_shape(node, [node.axis(-1)])


def _layer_norm(node: Node) -> Fact:
    return broadcast(_keeping_shape(node, range(node.axis(-1), node[0].rank)), *node.given[1:])


def _channel_norm(node: Node) -> Fact:
    if node.attribute("training_mode") or len(node.inferred) > 1:
        raise Mixed
    return _keeping_shape(node, range(1, node[0].rank))


def _skip_layer_norm(node: Node) -> list[Fact]:
    node.takes_rows_only_at(0, 1)
    total = broadcast(node[0], node[1])
    statistic = along(total, [total.rank - 1], (*total.sizes[:-1], 1))
    return [total, statistic, statistic, total]


def _quantize(node: Node) -> Fact:
    is_one_scale = node[1].shape in ((), (1,))
    return _keeping_shape(node, [] if is_one_scale else [node.axis(1)])


def _reduced(node: Node, axes: list[int]) -> Fact:
    node.takes_rows_only_at(0)
    x = node[0]
    kept = along(x, axes, tuple(1 if at in axes else size for at, size in enumerate(x.sizes)))
    if node.attribute("keepdims", 1):
        return kept
    return kept.reshaped(tuple(size for at, size in enumerate(x.sizes) if at not in axes))


def _reduce(node: Node) -> Fact:
    every = [] if node.attribute("noop_with_empty_axes") else list(range(node[0].rank))
    return _reduced(node, node.axes(1, node[0].rank) or every)


def _top_k(node: Node) -> list[Fact]:
    node.takes_rows_only_at(0)
    return resized_along(node, [node.axis(-1)])


def _multiplied(a: Fact, b: Fact) -> Fact:
    """The matrix product."""
    left = a if a.rank > 1 else a.reshaped((1, *a.sizes))
    right = b if b.rank > 1 else b.reshaped((*b.sizes, 1))
    result = broadcast(
        along(left, [left.rank - 1], (*left.sizes[:-1], 1)),
        along(right, [right.rank - 2], (*right.sizes[:-2], 1, right.sizes[-1])),
    )
    *others, height, width = result.sizes
    return result.reshaped((*others, *[height][: a.rank - 1], *[width][: b.rank - 1]))


def _matmul(node: Node, second: int = 1) -> Fact:
    node.takes_rows_only_at(0, second)
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise Unproved("transposes its batch axes")
    return _multiplied(_factor(node, 0, "transA"), _factor(node, second, "transB"))


def _factor(node: Node, position: int, flag: str) -> Fact:
    x = node[position]
    if node.attribute(flag) and x.rank > 1:
        return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return x


def _gemm(node: Node) -> Fact:
    result = _multiplied(_factor(node, 0, "transA"), _factor(node, 1, "transB"))
    return broadcast(result, *node.given[2:])


def _on_last_axis(node: Node, size: Size) -> Fact:
    node.takes_rows_only_at(0)
    return along(node[0], [node[0].rank - 1], (*node[0].sizes[:-1], size))


def _einsum(node: Node) -> Fact:
    equation = node.attribute("equation").decode().replace(" ", "")
    terms, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(label for label in terms if label.isalpha() and terms.count(label) == 1)
        result = "..." * ("..." in terms) + "".join(once)
    spare = "".join(label for label in ascii_uppercase if label not in equation)
    operands = list(zip(terms.split(","), node.given, strict=True))
    widths = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in operands]
    result = result.replace("...", spare[: max(widths)])
    aligned = []
    for (term, x), width in zip(operands, widths, strict=True):
        labels = term.replace("...", spare[max(widths) - width : max(widths)])
        row = None if x.axis is None else labels[x.axis]
        if row and (row not in result or labels.count(row) > 1):
            raise Mixed
        shape = tuple(x.sizes[labels.index(label)] if label in labels else 1 for label in result)
        aligned.append(x.with_shape(shape, result.index(row) if row else None))
    return broadcast(*aligned)


def _batch_at(inputs: Mapping[int, int], outputs: tuple[int, ...], node: Node) -> list[Fact]:
    """For an operator with a batch axis of its own: that axis by input, and for each output."""
    node.takes_rows_only_at(*inputs)
    x = node[0]
    for position, axis in inputs.items():
        if (fact := node.get(position)) is None:
            continue
        if fact.axis is None and x.axis is not None:
            if fact.rank >= -axis and fact.sizes[axis] != 1:
                raise Unproved("lines the batch up with another axis")
        elif fact.axis != index(axis, fact.rank) or fact.layout != x.layout:
            raise Mixed
    shapes = [inferred.shape for inferred in node.inferred]
    # ONNX cannot infer the operators of other domains. Their first output has the input's rank.
    shapes[0] = shapes[0] or tuple(unknown() for _ in x.sizes)
    known = shapes[: shapes.index(None)] if None in shapes else shapes
    return [x.with_shape(shape or (), axis) for shape, axis in zip(known, outputs, strict=False)]


def _recurrent(node: Node) -> list[Fact]:
    x, axis = node[0], 0 if node.attribute("layout") else 1
    directions = 2 if node.attribute("direction") == b"bidirectional" else 1
    length, hidden = x.sizes[1 - axis], node.attribute("hidden_size") or unknown()
    every: Shape
    last: Shape
    every, last = (length, directions, 1, hidden), (directions, 1, hidden)
    if axis == 0:
        every, last = (1, length, directions, hidden), (1, directions, hidden)
    _batch_at({0: axis, 4: 0, 5: axis, 6: axis}, (), node)
    return [x.with_shape(every, 2 * axis), x.with_shape(last, axis), x.with_shape(last, axis)]


def _embed_layer_norm(node: Node) -> list[Fact]:
    _batch_at({0: 0, 1: 0, 7: 0, 8: 0}, (), node)
    embedded = node[0].with_shape((*node[0].sizes, node[2].sizes[-1]), 0)
    return [embedded, node[0].with_shape((1,), 0), embedded]


def _predict(node: Node) -> list[Fact]:
    """A classifier gives labels and scores, and a regressor only the scores."""
    scores = _keeping_shape(node, range(1, node[0].rank) or [0]).with_shape((1, unknown()), 0)
    return [scores.with_shape((1,), 0), scores][-len(node.inferred) :]


def _extract_features(node: Node) -> Fact:
    x, at = node[0], node[1]
    if x.rank == 1 and x.axis is None:
        return at.reshaped((1, product(at.sizes)))
    return _on_last_axis(node, product(at.sizes))


def _one_hot_encode(node: Node) -> Fact:
    categories = node.attribute("cats_int64s") or node.attribute("cats_strings")
    return node[0].with_shape((*node[0].sizes, len(categories)), node[0].axis)


_GROUPS: list[tuple[list[str], Rule]] = [
    (_ELEMENTWISE, _elementwise),
    (_REDUCTIONS, _reduce),
    (_BATCH_FIRST, partial(_batch_at, {0: 0}, (0,))),
    ([*_runtime("FusedConv"), *_blocked("Conv")], partial(_batch_at, {0: 0, 3: 0}, (0,))),
    (_onnx("ArgMax ArgMin"), lambda node: _reduced(node, [node.axis(0)])),
    (_onnx("Attention"), partial(_batch_at, {0: 0, 1: 0, 2: 0, 3: -4, 4: 0, 5: 0}, (0, 0, 0))),
    (_onnx("BatchNormalization GroupNormalization InstanceNormalization"), _channel_norm),
    (_onnx("CastLike"), lambda node: broadcast(node[0])),
    (_onnx("CumSum"), lambda node: _keeping_shape(node, node.axes(1, node[0].rank))),
    (_onnx("DynamicQuantizeLinear"), lambda node: [broadcast(node[0]), *node.inferred[1:]]),
    (_onnx("Einsum"), _einsum),
    (_onnx("GridSample"), partial(_batch_at, {0: 0, 1: 0}, (0,))),
    (_onnx("Hardmax LogSoftmax Softmax"), _softmax),
    (_onnx("LayerNormalization RMSNormalization SimplifiedLayerNormalization"), _layer_norm),
    (_onnx("LpNormalization"), lambda node: _keeping_shape(node, [node.axis(-1)])),
    (_onnx("QLinearMatMul"), partial(_matmul, second=3)),
    (_onnx("RotaryEmbedding"), partial(_batch_at, {0: 0, 3: 0}, (0,))),
    (_onnx("TopK"), _top_k),
    (_onnx("Trilu"), lambda node: _keeping_shape(node, range(node[0].rank - 2, node[0].rank))),
    ([*_onnx("Gemm"), *_runtime("FusedGemm")], _gemm),
    ([*_onnx("GRU LSTM RNN"), *_runtime("DynamicQuantizeLSTM")], _recurrent),
    (_onnx("MatMul MatMulInteger"), _matmul),
    (_runtime("DynamicQuantizeMatMul FusedMatMul MatMulIntegerToFloat"), _matmul),
    (_onnx("DequantizeLinear QuantizeLinear"), _quantize),
    (_runtime("DequantizeLinear QuantizeLinear"), _quantize),
    (_runtime("Attention"), partial(_batch_at, {0: 0, 3: 0, 5: 0}, (0,))),
    (_runtime("EmbedLayerNormalization"), _embed_layer_norm),
    (_runtime("MatMulNBits"), lambda node: _on_last_axis(node, node.attribute("N"))),
    (_runtime("MultiHeadAttention"), partial(_batch_at, {0: 0, 1: 0, 2: 0, 4: 0, 5: 0}, (0,))),
    (_runtime("QAttention"), partial(_batch_at, {0: 0, 5: 0}, (0,))),
    (_runtime("SkipLayerNormalization SkipSimplifiedLayerNormalization"), _skip_layer_norm),
    (_classic("ArrayFeatureExtractor"), _extract_features),
    (_classic("Imputer Normalizer Scaler"), lambda node: _on_last_axis(node, node[0].sizes[-1])),
    (_classic("LinearClassifier SVMClassifier TreeEnsembleClassifier"), _predict),
    (_classic("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor"), _predict),
    (_classic("OneHotEncoder"), _one_hot_encode),
]
RULES = {name: rule for names, rule in _GROUPS for name in names}
