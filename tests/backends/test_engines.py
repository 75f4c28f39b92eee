"""`engine` and `precision` of ONNX modules."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.backends import floats, inspect, load
from support.encoders import WORDS, encoder
from support.models import add_model, matmul_model, port, save_model, text_model
from support.openvino_models import to_ir

import stagewise
from stagewise.backends import Call, Resources
from stagewise.executor.backends.onnx import engines
from stagewise.executor.backends.openvino.runtime import core
from stagewise.executor.config.loader import load_graph

HAS_BFLOAT16 = "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
# With the least and the most relative error.
CHOICES = {
    ("openvino", "float32"): (0, 1e-5),
    ("openvino", "bfloat16"): (1e-4 * HAS_BFLOAT16, 0.02),
    ("openvino", "int8"): (1e-3, 0.05),
    ("onnxruntime", "int8"): (1e-3, 0.05),
}
W, V, X = np.random.default_rng(0).normal(size=(3, 128, 128)).astype(np.float32)


def two_layers(path, **save):
    nodes = [
        helper.make_node("Constant", [], ["v"], value=numpy_helper.from_array(V)),
        helper.make_node("Gemm", ["x", "w", "b"], ["h"], transB=1),
        helper.make_node("MatMul", ["h", "v"], ["z"]),
        helper.make_node("Identity", ["z"], ["zz"]),
    ]
    inputs = [port("unused", shape=[1]), port("x", shape=["n", 128])]
    outputs = [port(name, shape=["n", 128]) for name in ("zz", "z")]
    return save_model(path, nodes, inputs, outputs, {"w": W, "b": X[0] * 10}, **save)


def errors(given, right):
    return np.linalg.norm(given - right, axis=1) / np.linalg.norm(right, axis=1)


@pytest.mark.parametrize("engine, precision", CHOICES)
@pytest.mark.parametrize("save", [{"opset": 11}, {"external": True}])
def test_it_computes_as_asked_and_its_ports_stay(tmp_path, engine, precision, save):
    path, (least, most) = two_layers(tmp_path / "m.onnx", **save), CHOICES[engine, precision]
    model = load("onnx", path, engine=engine, precision=precision)
    assert model.signature == inspect("onnx", path)[1]
    # A large row must not cost the others in its batch their precision.
    x = X[:8] * floats(1, 1, 1, 1, 1, 1, 0, 1000)[:, None]
    results = model(x=x, unused=floats(0))
    for name in ("z", "zz"):
        assert results[name].dtype == np.float32
        assert least <= errors(results[name], (x @ W.T + X[0] * 10) @ V).max() < most
    with pytest.raises(stagewise.ModuleError, match="module 'm' failed: input 'x'"):
        model(x=x[:, :5], unused=floats(0))

    model.instance.set_params({"w": -W})
    assert errors(model(x=x, unused=floats(0))["z"], (X[0] * 10 - x @ W.T) @ V).max() < most


@pytest.mark.parametrize("engine, precision", CHOICES)
def test_a_model_is_converted_once(tmp_path, monkeypatch, engine, precision):
    path, choice = matmul_model(tmp_path / "m.onnx", W), {"engine": engine, "precision": precision}
    first = load("onnx", path, **choice)(x=X)["y"]
    with monkeypatch.context() as patch:
        patch.setattr(engines, "convert", None)
        model = load("onnx", path, **choice)
        np.testing.assert_array_equal(model(x=X)["y"], first)
        lone = Call(("y",))
        lone.lone_threads = 2
        assert errors(model.instance.run({"x": X}, lone)["y"], first).max() < 0.01
    assert errors(load("onnx", path)(x=X)["y"], X @ W).max() < 1e-5
    matmul_model(path, V)
    assert errors(load("onnx", path, **choice)(x=X)["y"], X @ V).max() < 0.05


@pytest.mark.parametrize("engine, precision", CHOICES)
def test_padding_is_skipped_as_well(bench, tmp_path, engine, precision):
    path, rng = encoder(tmp_path / "m.onnx", "bert"), np.random.default_rng(0)
    module = {"onnx": str(path), "inputs": {"ids": "inputs.ids", "mask": "inputs.mask"}}
    module["batch"] = {"max_size": 8, "pad": {"ids": 0, "mask": 0}, "mask": "mask"}
    module |= {"engine": engine, "precision": precision}
    inputs = {"ids": rng.integers(0, WORDS, (2, 4)), "mask": np.array([[1, 1, 0, 0], [1] * 4])}
    y = bench.start({"m": module}, {"y": "m.y"}, mode="serial").infer(inputs)["y"]
    # A position that is not computed repeats the one before it.
    np.testing.assert_array_equal(y[0, 1], y[0, 3])
    (least, most), real = CHOICES[engine, precision], inputs["mask"] != 0
    assert least <= errors(y[real], load("onnx", path).run(inputs)["y"][real]).max() < 4 * most


def test_a_cached_model_takes_the_threads_of_its_replica(tmp_path):
    path = matmul_model(tmp_path / "m.onnx", W)
    for threads in (2, 1):
        model = load("onnx", path, engine="openvino", resources=Resources(threads))
        compiled = model.instance._caller._session._runner._request.get_compiled_model()
        most = core().get_property("CPU", "RANGE_FOR_STREAMS")[1]
        assert compiled.get_property("INFERENCE_NUM_THREADS") == min(threads, most)


@pytest.mark.parametrize(
    "graph, text",
    [
        ("(double[n] x) => (double[n] y) { y = Neg(x) }", "'x' is float64"),
        ("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }", "random operator"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "cannot carry|cannot convert"),
        ("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", "cannot c"),
        ("(float[1] x) => (float[1] y) <float[1] x = {1}> { y = Neg(x) }", "cannot carry 'x'"),
        ("(int64[n] x) => (int64[n] y) <int64 c = {2}> { y = Div(x, c) }", "Divide on integers"),
        ("(int64[n] x) => (int64[n] y) { s = Mul(x, x) y = Abs(s) }", "Multiply on integers"),
    ],
)
def test_what_openvino_would_get_wrong_is_refused(tmp_path, graph, text):
    path = text_model(tmp_path / "m.onnx", f"g {graph}")
    with pytest.raises(stagewise.ConfigError, match=text):
        inspect("onnx", path, engine="openvino", inputs=("x",))


@pytest.mark.parametrize(
    "keys, text",
    [
        ("onnx: m.onnx, precision: bfloat16", "add `engine: openvino`"),
        ("onnx: m.onnx, precision: float8", "must be bfloat16 or float32 or int8"),
        ("onnx: m.onnx, engine: openvino, options: {session: {}}", "takes none"),
        ("onnx: m.onnx, engine: openvino, worker: {device: cuda}", "only on the CPU"),
        ("python: 'math:sqrt', outputs: [y], engine: openvino", "`engine` is for ONNX models"),
    ],
)
def test_mistakes_in_the_file(tmp_path, keys, text):
    add_model(tmp_path / "m.onnx", shape=["n"])
    module = f"{{{keys}, inputs: {{x: inputs.x}}}}"
    (tmp_path / "p.yaml").write_text(f"modules: {{m: {module}}}\noutputs: [m.y]")
    with pytest.raises(stagewise.ConfigError, match=text):
        load_graph(tmp_path / "p.yaml", mode="serial")


def test_a_nested_pipeline_hands_them_down_and_fusion_keeps_them(tmp_path):
    matmul_model(tmp_path / "m.onnx", W)
    (tmp_path / "inner.yaml").write_text(
        "modules:\n  a: {onnx: m.onnx, inputs: {x: inputs.x}, precision: float32}\n"
        "  b: {onnx: m.onnx, inputs: {x: a.y}}\noutputs: {y: b.y}"
    )
    (path := tmp_path / "p.yaml").write_text(
        "modules: {m: {pipeline: inner.yaml, inputs: {x: inputs.x}, precision: int8}}\n"
        "outputs: {y: m.y}\nmode: serial"
    )
    assert [m.spec.precision for m in load_graph(path).leaves()] == ["float32", "int8"]
    with stagewise.Pipeline(path) as pipeline:
        assert 1e-3 < errors(pipeline.infer({"x": X})["y"], X @ W @ W).max() < 0.05


@pytest.mark.parametrize(
    "lookup",
    [
        "y = Gather(table, i)",
        "j = Sub(i, zero) y = Gather<axis = -1>(table, j)",
        "at = Cast<to = 1>(i) x = Concat<axis = 0>(table, at, at) y = Gather(x, i)",
    ],
)
def test_an_index_out_of_range_fails_as_on_onnx_runtime(tmp_path, lookup):
    constants = "<float[3] table = {1, 2, 3}, int64 zero = {0}>"
    path = text_model(
        tmp_path / "m.onnx", f"g (int64[n] i) => (float[n] y) {constants} {{{lookup}}}"
    )
    plain = load("onnx", path)
    for model in (load("onnx", path, engine="openvino"), load("openvino", to_ir(path))):
        assert list(model.signature.outputs) == ["y"]
        for index in (7, -8):
            with pytest.raises(stagewise.ModuleError, match=f"index {index}, for an axis of size"):
                model(i=np.array([0, index]))
        for good in (np.array([2, -3, 0]), np.array([], np.int64)):
            np.testing.assert_array_equal(model(i=good)["y"], plain(i=good)["y"])


@pytest.mark.parametrize("body", ["y = GatherElements(t, i)", "f = Cast<to = 1>(i) y = Add(t, f)"])
def test_a_call_that_fails_inside_openvino_says_so_and_spoils_no_other(tmp_path, body):
    body = f"<float[3] t = {{1, 2, 3}}> {{ {body} }}"
    path = text_model(tmp_path / "m.onnx", f"g (int64[n] i) => (float[m] y) {body}")
    plain = load("onnx", path)
    for model in (load("onnx", path, engine="openvino"), load("openvino", to_ir(path))):
        for good in np.array([[0, 1, 2], [2, 2, 0], [1, 0, 0]]):
            np.testing.assert_array_equal(model(i=good)["y"], plain(i=good)["y"])
            with pytest.raises(stagewise.ModuleError, match="module 'm' failed"):
                model(i=np.array([0, 7]))


def test_a_constant_index_past_a_short_input_fails(tmp_path):
    text = "g (float[n] x) => (float y) <int64 i = {2}> { y = Gather(x, i) }"
    model = load("onnx", text_model(tmp_path / "m.onnx", text), engine="openvino")
    assert model(x=floats(1, 2, 3))["y"] == 3
    with pytest.raises(stagewise.ModuleError, match="index 2, for an axis of size 2"):
        model(x=floats(1, 2))
