"""Small transformer encoders, written as the exporters of three families write them."""

import numpy as np
import onnx
from onnx import numpy_helper

WIDTH, WORDS = 8, 50
PORTS = "(int64[n, length] ids, int64[n, length] mask) => (float[n, length, 8] y, float[n, 8] z)"
CONSTANTS = """<
    int64 zero = {0}, int64 one = {1}, int64[1] second = {1},
    int64[4] heads = {0, 0, 2, 4}, int64[3] whole = {0, 0, 8}, int64[4] keys = {0, 1, 1, -1},
    int64[3] column = {0, 0, 1}, float unit = {1}, float two = {2}, float low = {-10000},
    float lowest = {-3e38}, float tiny = {1e-5}
>"""
# In a layer, `@` starts the names of its own tensors and weights.
SCORES = """
    @q1 = Reshape(@q, heads) @k1 = Reshape(@k, heads) @v1 = Reshape(@v, heads)
    @q2 = Transpose<perm = [0, 2, 1, 3]>(@q1) @k2 = Transpose<perm = [0, 2, 3, 1]>(@k1)
    @v2 = Transpose<perm = [0, 2, 1, 3]>(@v1) @scores = MatMul(@q2, @k2)
"""
MIX = """
    @shares = Softmax<axis = 3>(@masked) @m1 = MatMul(@shares, @v2)
    @m2 = Transpose<perm = [0, 2, 1, 3]>(@m1) @mixed = Reshape(@m2, whole)
"""
START = """
    words = Gather(table, ids) sizes = Shape(ids) length = Gather(sizes, one)
    at = Range(zero, length, one) places = Gather(table, at) x0 = Add(words, places)
    by_key = Reshape(mask, keys) real = Cast<to = 1>(by_key) seen = Cast<to = 9>(by_key)
    unreal = Sub(unit, real) penalty = Mul(unreal, low)
"""
# The opset, a layer, and how `z` is pooled from `y`.
FAMILIES = {
    # The norm and GELU spelt out, an added mask, and the first position as the result.
    "bert": (
        11,
        f"""
        @q0 = MatMul(IN, @wq) @q = Add(@bias, @q0) @k = MatMul(IN, @wk) @v = MatMul(IN, @wv)
        {SCORES} @masked = Add(@scores, penalty) {MIX}
        @o = MatMul(@mixed, @wo) @r = Add(@o, IN) @mean = ReduceMean<axes = [-1]>(@r)
        @d = Sub(@r, @mean) @p = Pow(@d, two) @var = ReduceMean<axes = [2]>(@p)
        @var1 = Add(@var, tiny) @sd = Sqrt(@var1) @n = Div(@d, @sd)
        @u = MatMul(@n, @wu) @e = Erf(@u) @g = Mul(@u, @e) OUT = Add(@g, @n)
        """,
        "z = Gather<axis = 1>(y, zero)",
    ),
    # A mask that selects, and a masked sum as the result.
    "distilbert": (
        17,
        f"""
        @q = MatMul(IN, @wq) @k = MatMul(IN, @wk) @v = MatMul(IN, @wv)
        {SCORES} @masked = Where(seen, @scores, lowest) {MIX}
        @o = MatMul(@mixed, @wo) @r = Add(@o, IN) @n = LayerNormalization(@r, @bias)
        @u = MatMul(@n, @wu) @g = Relu(@u) OUT = Add(@g, @n)
        """,
        """m1 = Reshape(mask, column) m2 = Cast<to = 1>(m1) kept = Mul(y, m2)
        z = ReduceSum<keepdims = 0>(kept, second)""",
    ),
    # The norm first, a gate from a Split, and a dense layer as an Einsum.
    "modernbert": (
        18,
        f"""
        @n = LayerNormalization(IN, @bias) @q = MatMul(@n, @wq) @k = MatMul(@n, @wk)
        @v = Einsum<equation = "nld,de->nle">(@n, @wv)
        {SCORES} @masked = Add(@scores, penalty) {MIX}
        @o = MatMul(@mixed, @wo) @r = Add(@o, IN) @u = MatMul(@r, @wu)
        @a, @b = Split<axis = 2, num_outputs = 2>(@u) @s = Sigmoid(@a) @g = Mul(@s, @b)
        @both = Concat<axis = -1>(@g, @s) OUT = Add(@both, @r)
        """,
        "z = Gather<axis = 1>(y, zero)",
    ),
}


def encoder(path, family, *, pool=None, words=WORDS, external=False):
    opset, layer, own_pool = FAMILIES[family]
    layers = [
        layer.replace("@", f"l{at}_").replace("IN", f"x{at}").replace("OUT", result)
        for at, result in enumerate(["x1", "y"])
    ]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g {PORTS} {CONSTANTS}'
        f"{{ {START} {' '.join(layers)} {pool or own_pool} }}"
    )
    shapes = {"table": (words, WIDTH)}
    for at in range(len(layers)):
        shapes |= {f"l{at}_w{name}": (WIDTH, WIDTH) for name in "qkvou"} | {f"l{at}_bias": WIDTH}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, path, save_as_external_data=external)
    return path


def random_masks(rng, count):
    """Each row has padding on the right, on the left, in holes, everywhere or nowhere."""
    for _ in range(count):
        rows, length = rng.integers(1, 6), rng.integers(1, 20)
        at, cuts = np.arange(length), rng.integers(0, length + 1, rows)
        kinds = [[at < cut, at >= cut, rng.random(length) < rng.random()] for cut in cuts]
        yield np.array([row[rng.integers(3)] for row in kinds], np.int64)
