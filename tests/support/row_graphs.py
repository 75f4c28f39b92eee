"""Random small ONNX graphs, of operators that keep the rows of a batch apart and that do not."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from stagewise.executor.backends.onnx.rows.proof import prove_rows

# Every axis has this size, as the batch does, so that shapes alone cannot tell them apart.
SIZE = 4
CONSTANTS = """
    float[4] v = {1, -2, 3, 5}, float[1] half = {0.5}, float nought = {0},
    float[4, 4] w = {1, 2, 0, -1, 3, 1, 1, 0, -2, 0, 1, 4, 1, 1, -3, 2},
    int64[4] order = {2, 0, 3, 1}, int64 first = {0}, int64[1] zero = {0}, int64[1] one = {1},
    int64[1] two = {2}, int64[1] four = {4}, int64[1] rest = {-1}, int64[1] low = {-99},
    int64[2] ones = {1, 1}
"""
# `@` is the new tensor, `A` the latest and `B` any earlier one. `I` is an axis of A, and `J` of B;
# `$i` holds I as a list, `$s` as a scalar, and `$j` holds J.
NUMBERS = "@n = Shape(A) @k = Gather(@n, $s) @d = Squeeze(one) @r = Range(first, @k, @d)"
STEPS = [
    "@ = Tanh(A)",
    "@ = Add(A, B)",
    "@ = Mul(A, v)",
    "@ = Add(A, w)",
    "@ = Add(A, table)",
    "@ = MatMul(A, w)",
    "@ = MatMul(A, v)",
    "@ = MatMul(w, A)",
    "@ = MatMul(A, B)",
    "@ = MatMul(A, table)",
    "@ = Gemm<transA = 1>(A, w)",
    "@ = Gemm<transB = 1>(A, B)",
    "@ = Gemm<transB = 1>(w, A, v)",
    '@ = Einsum<equation = "i...,i...->i...">(A, B)',
    '@ = Einsum<equation = "...j,kj->...k">(A, B)',
    '@ = Einsum<equation = "ji">(A)',
    "@ = Transpose<perm = PERM>(A)",
    "@ = Softmax<axis = I>(A)",
    "@ = LpNormalization<axis = I>(A)",
    "@ = LayerNormalization<axis = I>(A, v)",
    "@ = CumSum(A, $s)",
    "@ = Trilu(A)",
    "@ = ReduceSum<keepdims = 0>(A, $i)",
    "@m = ReduceMean(A, $i) @ = Sub(A, @m)",
    "@m = ReduceMax(A) @ = Sub(A, @m)",
    "@m = ArgMax<axis = I>(A) @ = Cast<to = 1>(@m)",
    "@, @k = TopK<axis = I>(A, one)",
    "@n = Shape(A) @k = Gather(@n, $i) @, @at = TopK<axis = I>(A, @k)",
    "@ = Concat<axis = I>(A, B)",
    "@, @other = Split<axis = I, num_outputs = 2>(A)",
    "@ = Slice(A, rest, low, $i, rest)",
    "@ = Slice(A, zero, two, $i)",
    "@n = Shape(B) @k = Gather(@n, $j) @ = Slice(A, zero, @k, $i)",
    "@p = Pad(A, ones, nought, $i) @n = Shape(A) @k = Gather(@n, $i) @ = Slice(@p, zero, @k, $i)",
    "@ = Pad(A, ones, nought, $i)",
    "@ = Gather<axis = I>(A, order)",
    "@ = Gather<axis = I>(A, first)",
    "@at = ArgMax<axis = J, keepdims = 0>(B) @ = Gather<axis = I>(A, @at)",
    "@at = ArgMax<axis = I, keepdims = 0>(A) @ = Gather(w, @at)",
    "@at = ArgMax<axis = J>(B) @ = GatherElements<axis = I>(A, @at)",
    "@at = ArgMax<axis = -1>(A) @ = GatherND<batch_dims = I>(B, @at)",
    "@ = Unsqueeze(A, $i)",
    "@ = Squeeze(A)",
    "@ = Flatten<axis = I>(A)",
    "@n = Shape(B) @ = Reshape(A, @n)",
    "@n = Concat<axis = 0>(rest, four) @ = Reshape(A, @n)",
    "@n = Concat<axis = 0>(four, rest) @ = Reshape(A, @n)",
    "@n = Concat<axis = 0>(zero, rest, two) @ = Reshape(A, @n)",
    "@n = Shape(B) @k = Gather(@n, $j) @t = Concat<axis = 0>(@k, rest) @ = Reshape(A, @t)",
    "@n = Shape(B) @k = Gather(@n, $j) @t = Concat<axis = 0>(rest, @k) @ = Reshape(A, @t)",
    "@n = Shape(B) @ = Expand(A, @n)",
    "@n = Shape(A) @c = Expand(v, @n) @ = Concat<axis = I>(@c, A)",
    "@n = Shape(A) @ = Tile(A, @n)",
    "@t = Concat<axis = 0>(two, one) @ = Tile(A, @t)",
    "@n = Shape(B) @k = Gather(@n, $j) @f = Cast<to = 1>(@k) @ = Div(A, @f)",
    "@k = Size(A) @f = Cast<to = 1>(@k) @ = Add(A, @f)",
    f"{NUMBERS} @f = Cast<to = 1>(@r) @ = Add(A, @f)",
    f"{NUMBERS} @ = Gather<axis = J>(B, @r)",
    f"{NUMBERS} @f = Cast<to = 1>(@r) @ = Mul(@f, half)",
    f"{NUMBERS} @u = Unsqueeze(@r, one) @ = GatherND(B, @u)",
    f"{NUMBERS} @u = Unsqueeze(@r, one) @ = ScatterND(A, @u, B)",
    f"{NUMBERS} @u = Unsqueeze(@r, one) @at = ArgMax<axis = 1>(z)"
    " @t = Concat<axis = 1>(@u, @at) @ = GatherND(B, @t)",
    f"{NUMBERS} @u = Unsqueeze(@r, one) @at = ArgMax<axis = 1>(z)"
    " @t = Concat<axis = 1>(@at, @u) @ = GatherND(B, @t)",
    *(
        f"{NUMBERS} @m = Mul(@r, {step}) @at = ArgMax<axis = J, keepdims = 0>(B)"
        " @t = Add(@m, @at) @f = Flatten<axis = 2>(A) @ = Gather(@f, @t)"
        for step in ("two", "four")
    ),
    "@c = Greater(A, nought) @ = Where(@c, A, B)",
    "@c = Greater(A, nought) @f = Reshape(@c, rest) @ = Compress(A, @f)",
    "@c = Greater(A, nought) @at = NonZero(@c) @t = Transpose(@at) @ = GatherND(A, @t)",
    "@m = ReduceMin<keepdims = 0>(B) @c = Less(@m, nought) @ = If(@c) <"
    " then_branch = a () => (@a) { @a = Neg(A) }, else_branch = b () => (@b) { @b = Abs(A) }>",
    "@m = ReduceMin<keepdims = 0>(table) @c = Less(@m, nought) @ = If(@c) <then_branch ="
    " a () => (@a) { @a = Softmax<axis = I>(A) }, else_branch = b () => (@b) { @b = Abs(A) }>",
]


def random_graph(random, path, feeds):
    """Writes a model that runs on `feeds`, and whose output claims to have their rows.

    Returns its text, and its output.
    """
    ranks, lines, result = {"x": feeds["x"].ndim, "z": feeds["z"].ndim}, [], None
    latest, length = "x", random.randint(1, 5)
    # Few graphs would keep their rows by chance, so the proof under test steers most steps.
    free_step = random.choice([length - 1, random.randrange(length), None])
    while len(lines) < length:
        name, other = f"t{len(lines)}", random.choice(list(ranks))
        line = _fill(random, random.choice(STEPS), name, (latest, other), ranks)
        model = _model(_text([*lines, line], name, feeds))
        proof = prove_rows(onnx.load_from_string(model), feeds, {"x": 0, "z": 0}, {})
        doubt = proof.unproved.get("y", "")
        is_steered = free_step is None or len(lines) < free_step
        is_lost = " node " in doubt or (doubt and len(lines) == length - 1)
        if is_steered and is_lost and random.random() < 0.95:
            continue
        try:
            candidate = run(model, feeds)
        except Exception:  # The step does not fit these shapes.
            continue
        if 0 < candidate.ndim <= 4 and 0 < candidate.size <= 1024:
            lines.append(line)
            latest, ranks[name], result = name, candidate.ndim, candidate
    text = _text(lines, latest, feeds, ["n", *"?" * (result.ndim - 1)])
    Path(path).write_bytes(_model(text))
    return text, result


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options).run(None, feeds)[0]


def _fill(random, step, name, operands, ranks):
    i, j = (random.randrange(ranks[operand]) for operand in operands)
    order = random.sample(range(ranks[operands[0]]), ranks[operands[0]])
    step = (
        f"$i = Constant<value_ints = [{i}]>() $s = Constant<value_int = {i}>() "
        f"$j = Constant<value_ints = [{j}]>() {step}"
    )
    for mark, text in {"= I": f"= {i}", "= J": f"= {j}", "PERM": str(order)}.items():
        step = re.sub(rf"{mark}\b", text, step)
    step = re.sub(r"\b[AB]\b", lambda match: operands[match[0] == "B"], step)
    return step.replace("$", f"{name}_axis_").replace("@", name)


def _text(lines, output, feeds, shape=None):
    x, z = (", ".join(["n", *map(str, feeds[name].shape[1:])]) for name in "xz")
    return (
        f"g (float[{x}] x, float[{z}] z, float[{SIZE}, {SIZE}] table)"
        f" => (float[{', '.join(shape or ())}] y) <{CONSTANTS}> {{\n"
        + "\n".join([*lines, f"y = Identity({output})", "}"])
    )


def _model(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]>\n{text}')
    return model.SerializeToString()


def random_feeds(random):
    numbers = np.random.default_rng(random.getrandbits(32))
    ranks = {"x": random.randint(1, 3), "z": random.randint(1, 2), "table": 2}
    return {name: numbers.normal(size=[SIZE] * rank).astype("f") for name, rank in ranks.items()}
