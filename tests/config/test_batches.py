"""What the load says about `batch`, and about a `for_each` that drops rows."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.models import matmul_model, text_model

from stagewise import Pipeline
from stagewise.scheduler.describe import describe, format_description
from stagewise.scheduler.graph import Batch
from stagewise.scheduler.signature import RowProof

HEADER = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1, "ai.onnx.ml" : 3]>\n'
CONSTANTS = """<
    float nought = {0}, int64 first = {0}, int64[1] zero = {0}, int64[1] rest = {-1},
    int64[1] low = {-99}, int64[1] two = {2}, float[2, 2] w = {1, 2, 3, 4},
    int8[2, 2] small = {1, 2, 3, 4}, float[1] scale = {0.5}, float[1, 2, 2] kernel = {1, 2, 3, 4}
>"""


def pipeline(project, body, keys="", batch="max_size: 2", x="float[n, 2]"):
    """Its model claims that the output has the input's rows."""
    text_model(project.folder / "m.onnx", f"{HEADER}g ({x} x) => (y) {CONSTANTS} {{ {body} }}")
    return f"""
        modules: {{m: {{onnx: m.onnx, inputs: {{x: inputs.x}}, batch: {{{batch}}}, {keys}}}}}
        outputs: [m.y]
    """


# x[arange(n), at], as PyTorch exports it.
PICK = """
    s = Shape(x) n = Gather(s, first) d = Constant<value_int = 1>() r = Range(first, n, d)
    m = Mul(r, two) i = Add(m, at) f = Reshape(x, rest) y = Gather(f, i)
"""
POSITIVES = "c = Greater(x, nought) f = Reshape(c, rest) y = Compress(x, f)"
# The proof does not know the value of `k`, which is -1.
IF_MINUS_ONE = """
    k = Sign(low) c = Equal(k, rest)
    y = If(c) <
        then_branch = a () => (p) { p = Softmax<axis = 0>(x) },
        else_branch = b () => (q) { q = Neg(x) }
    >
"""


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (POSITIVES, "Compress node 'y' is not known to keep rows apart"),
        ("y = Softmax<axis = 0>(x)", "Softmax node 'y' works across the rows"),
        ("y = CumSum(x, first)", "CumSum node 'y' works across the rows"),
        ("y = Slice(x, rest, low, zero, rest)", "Slice node 'y' works across the rows"),
        ("m = ReduceMean(x, zero) y = Sub(x, m)", "ReduceMean node 'm' works across the rows"),
        ("k = Size(x) f = Cast<to = 1>(k) y = Div(x, f)", "computes with the number of rows"),
        ("t = Transpose(x) s = Shape(x) y = Reshape(t, s)", "no axis is the batch"),
        ("a = ReduceMax<keepdims = 0>(x, rest) at = Cast<to = 7>(a)" + PICK, "into another row"),
        ("y = Reshape(x, rest)", "it has several rows for each"),
        (IF_MINUS_ONE, "Softmax node 'p' works across the rows"),
        (
            "s = Shape<end = 1>(x) "
            'y = Resize<axes = [1], keep_aspect_ratio_policy = "not_larger">(x, , , s)',
            "computes with the number of rows",
        ),
    ],
)
def test_an_output_that_does_not_follow_the_rows_is_a_mistake(project, body, reason):
    error = project.error(pipeline(project, body))
    assert "module 'm' cannot be batched: axis 0 of output 'y' is not proved" in error
    assert reason in error
    assert "`outputs: {'y': {shape: [batch" in error


@pytest.mark.parametrize("outputs", ["[y]", "{y: {dtype: float32}}", "{y: {shape: [found]}}"])
def test_describing_an_output_does_not_declare_its_rows(project, outputs):
    assert "not proved" in project.error(pipeline(project, POSITIVES, f"outputs: {outputs}"))


@pytest.mark.parametrize("name", ["batch", "n"])
def test_a_declared_output_is_batched(project, name):
    graph = project.load(pipeline(project, POSITIVES, f"outputs: {{y: {{shape: [{name}]}}}}"))
    assert (graph.modules["m"].batch, graph.warnings) == (Batch(2), ())


def test_a_declared_output_that_mixes_rows_gets_a_warning(project):
    text = pipeline(project, "y = Softmax<axis = 0>(x)", "outputs: {y: {shape: [n, 2]}}")
    (warning,) = project.load(text).warnings
    assert "'y' depends on the other requests in the batch: its Softmax node" in warning


def test_only_outputs_that_are_read_need_proof(project):
    text_model(
        project.folder / "two.onnx",
        "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Softmax(x) }",
    )
    text = "modules: {m: {onnx: two.onnx, inputs: {x: inputs.x}, batch: {max_size: 2}}}\noutputs: "
    assert project.load(text + "[m.y]").warnings == ()
    assert "output 'z' is not proved" in project.error(text + "[m.y, m.z]")


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(x) u = MatMul(w, t) y = Transpose(u)",
        "f = Reshape(x, rest) g = Neg(f) s = Shape(x) y = Reshape(g, s)",
        "u = Unsqueeze(x, zero) r = Constant<value = "
        "float[1, 2, 2] {1, 0, 0, 1}>() a, h = RNN<hidden_size = 2>(u, kernel, r) "
        "y = Squeeze(h, zero)",
        "at = ArgMax<axis = 1, keepdims = 0>(x)" + PICK,
        "y = com.microsoft.FusedMatMul<transB = 1>(x, w)",
        "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0], intercepts = [0.0]>(x)",
    ],
)
def test_rows_are_followed_wherever_they_go(project, body):
    graph = project.load(pipeline(project, body))
    assert (graph.modules["m"].batch, graph.warnings) == (Batch(2), ())


@pytest.mark.parametrize(("axis", "loads"), [(0, False), (1, True)])
def test_rows_are_followed_into_a_models_own_functions(project, axis, loads):
    text = pipeline(project, "y = Neg(x)")
    text_model(
        project.folder / "m.onnx",
        f"""<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        g (float[n, 2] x) => (float[n, 2] y) {{ y = own.Relu(x) }}
        <domain: "own", opset_import: ["" : 18]>
        Relu (a) => (b) {{ b = Softmax<axis = {axis}>(a) }}""",
    )
    assert project.load(text).modules["m"].batch if loads else "Softmax" in project.error(text)


@pytest.mark.parametrize(
    "body",
    [
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, small, scale)",
    ],
)
def test_dynamic_quantization_gets_a_warning_only_when_batched(project, caplog, body):
    graph = project.load(pipeline(project, body))
    (warning,) = graph.warnings
    assert "'y' depends on the other requests in the batch: " in warning
    assert "DynamicQuantize" in warning and graph.modules["m"].batch
    Pipeline(project.folder / "main.yaml", mode="serial").stop()
    assert [(each.levelname, each.message) for each in caplog.records] == [("WARNING", warning)]
    assert project.load(pipeline(project, body, batch="max_size: 1")).warnings == ()


@pytest.mark.parametrize(("axis", "loads"), [(0, False), (1, True)])
def test_a_model_in_ort_format_is_proved_too(project, axis, loads):
    text = pipeline(project, f"m = MatMul(x, w) y = Softmax<axis = {axis}>(m)")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(project.folder / "m.ort")
    onnxruntime.InferenceSession(project.folder / "m.onnx", options)
    text = text.replace("m.onnx", "m.ort")
    assert project.load(text).modules["m"].batch if loads else "Softmax" in project.error(text)


@pytest.mark.parametrize(
    ("body", "operator"),
    [
        ("y = Softmax<axis = 1>(x)", "Softmax"),
        ("y = ReduceMean(x, rest)", "ReduceMean"),
        ("t = Transpose(x) m = ReduceMax(t, zero) u = Sub(t, m) y = Transpose(u)", "ReduceMax"),
        ("y = Softmax<axis = 1>(x)", None),
        ("y = Relu(x)", ""),
    ],
)
def test_working_along_a_padded_axis_gets_a_warning(project, body, operator):
    declared = "outputs: {y: {shape: [n, l]}}" if operator is None else ""
    text = pipeline(project, body, declared, "max_size: 2, pad: {x: 0}", "float[n, l]")
    graph = project.load(text)
    assert graph.modules["m"].batch and len(graph.warnings) == bool(operator)
    for warning in graph.warnings:
        assert f"its {operator} node" in warning and "along axis 1 of 'x'" in warning
        assert "declare 'y' in the module's `outputs`" in warning


def test_a_second_padded_input_may_be_a_mask(project):
    ports = "(float[n, l] x, float[n, l] mask) => (float[n, 1] y)"
    body = "m = Mul(x, mask) y = ReduceSum(m, rest)"
    text_model(project.folder / "m.onnx", f"{HEADER}g {ports} {CONSTANTS} {{ {body} }}")
    graph = project.load("""
        modules:
          m:
            onnx: m.onnx
            inputs: {x: inputs.x, mask: inputs.mask}
            batch: {max_size: 2, pad: {x: 1, mask: 0}}
        outputs: [m.y]
    """)
    assert graph.modules["m"].batch and graph.warnings == ()


def test_a_large_model_is_proved_once(project, monkeypatch):
    text = pipeline(project, "y = Neg(x)")
    matmul_model(project.folder / "m.onnx", np.ones((600, 600), np.float32))
    assert project.load(text).modules["m"].signature.rows == RowProof()
    monkeypatch.delattr("stagewise.executor.backends.onnx.rows.proof.prove_rows")
    assert project.load(text).modules["m"].signature.rows == RowProof()


def test_the_paddle_models_are_proved(project):
    models = Path(pytest.importorskip("rapidocr").__file__).with_name("models")
    paths = sorted(models.glob("*.onnx"))
    assert len(paths) >= 3
    for path in paths:
        module = f"{{onnx: '{path}', inputs: {{x: inputs.x}}, batch: {{max_size: 2}}}}"
        assert project.load(f"modules: {{m: {module}}}\noutputs: [m.0]").modules["m"].batch


SHARING = """
    modules:
      m: {onnx: scores.onnx, inputs: {x: inputs.x, table: inputs.table}, batch: {max_size: 4, %s}}
    outputs: [m.y]
"""


@pytest.fixture
def scores(project):
    graph = "g (float[n, 2] x, float[k, 2] table) => (float[n, k] y)"
    text_model(project.folder / "scores.onnx", graph + "{ y = Gemm<transB = 1>(x, table) }")


@pytest.mark.usefixtures("scores")
def test_a_shared_input_is_not_joined(project):
    graph = project.load(SHARING % "shared: table")
    assert graph.modules["m"].batch == Batch(4, shared=("table",))
    assert describe(graph)["modules"]["m"]["batch"]["shared"] == ["table"]
    assert "batches of up to 4 that share table" in format_description(describe(graph))


@pytest.mark.usefixtures("scores")
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "belongs in `batch: {shared: [INPUT]}`"),
        ("shared: [table, tabel]", "shares 'tabel', which is not one of its bound inputs"),
        ("shared: [table], pad: {table: 0}", "pads 'table', which is `shared`"),
        ("shared: [table, x]", "no input with an axis 0"),
    ],
)
def test_mistakes_in_sharing(project, keys, words):
    assert words in project.error(SHARING % keys)


def test_sharing_is_handed_down_with_what_follows_from_it(project):
    project.write(
        "inner.yaml",
        """
        modules:
          score: {python: "stages.py:two", inputs: {a: inputs.x, b: prepare.y}, outputs: [y]}
          prepare: {python: "stages.py:one", inputs: {x: inputs.table}, outputs: [y]}
          mix: {python: "stages.py:two", inputs: {a: inputs.table, b: score.y}, outputs: [y]}
        outputs: [mix.y]
        """,
    )
    graph = project.load("""
        modules:
          a:
            pipeline: inner.yaml
            inputs: {x: inputs.x, table: inputs.table}
            batch: {max_size: 4, shared: [table]}
        outputs: [a.0]
    """)
    shared = {module.name: module.batch and module.batch.shared for module in graph.leaves()}
    assert shared == {"a/prepare": None, "a/score": ("b",), "a/mix": ("a",)}
    assert graph.warnings == ()


@pytest.mark.parametrize(
    ("when", "output", "drops"),
    [
        ("test.y", "m.y", True),
        ("test.y", "[m.y, inputs.x]", False),
        ("inputs.flag", "m.y", False),
    ],
)
def test_a_for_each_that_drops_rows_gets_a_warning(project, when, output, drops):
    project.write(
        "inner.yaml",
        f"""
        inputs: [x, flag]
        modules:
          test: {{python: "stages.py:one", inputs: {{x: inputs.x}}, outputs: [y]}}
          m: {{python: "stages.py:one", inputs: {{x: test.y}}, outputs: [y], when: {when}}}
        outputs: {{y: {output}}}
        """,
    )
    graph = project.load("""
        modules:
          a: {pipeline: inner.yaml, inputs: {x: inputs.x, flag: inputs.flag}, for_each: x}
        outputs: [a.y]
    """)
    assert any("'a' drops the rows for which 'y' is absent" in w for w in graph.warnings) == drops
