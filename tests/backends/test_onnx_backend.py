import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.backends import AllocatingCall, floats, inspect, load
from support.models import add_model, lookup_model, matmul_model, text_model, unary_model

from stagewise import ConfigError, InputError, ModuleError
from stagewise.backends import Resources, TensorType
from stagewise.executor.backends.onnx import runtime
from stagewise.executor.backends.onnx.settings import read_settings

ML = '<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>'
LARGE = 40_000


@pytest.fixture
def model(tmp_path):
    return lambda text, **fields: load("onnx", text_model(tmp_path / "m.onnx", text), **fields)


def test_the_signature_is_the_models(model):
    loaded = model("""
        g (float[n, ?, 3] a, int64 scalar, float[] any, seq(float[]) many, optional(float[2]) maybe,
           float[1] w)
        => (float[n, ?, 3] y, int64 s, float[] z, seq(float[]) m, optional(float[2]) o)
        <float[1] w = {2}>
        { y = Mul(a, w) s = Neg(scalar) z = Neg(any) m = Identity(many) o = Identity(maybe) }""")
    assert loaded.signature.inputs == {
        "a": TensorType("float32", ("n", -1, 3), False),
        "scalar": TensorType("int64", (), False),
        "any": TensorType("float32", None, False),
        "many": TensorType("float32", None, True),
        "maybe": TensorType("float32", (2,), False, True),
        "w": TensorType("float32", (1,), False, True),
    }
    assert [kind.shape for kind in loaded.signature.outputs.values()][1:3] == [(), None]
    inputs = {"a": np.ones((1, 1, 3), "f"), "scalar": np.array(4), "any": floats(1), "many": []}
    result = loaded.run(inputs)
    assert (result["y"].max(), result["s"].shape, result["m"], result["o"]) == (2, (), [], None)
    result = loaded.run(inputs | {"w": floats(5), "many": [floats(1, 2)], "maybe": floats(3, 4)})
    assert (result["y"].max(), result["m"][0].tolist(), result["o"].tolist()) == (5, [1, 2], [3, 4])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "string"])
def test_views_arrive_exact_and_results_are_not_views(tmp_path, dtype):
    names = {"input": "in/put.1:0", "output": "887"}
    loaded = load("onnx", unary_model(tmp_path / "m.onnx", dtype=dtype, **names))
    base = np.arange(12).reshape(3, 4)
    if dtype == "string":
        base = base.astype(str).astype(object) + "é\0"
    else:
        base = base.astype(getattr(ml_dtypes, dtype, dtype))
    base.flags.writeable = False
    for view in (
        base,
        base.T,
        base[::2, ::-1],
        base[:0],
        base[1, 1, ...],
        np.broadcast_to(base, (2, 3, 4)),
    ):
        result = loaded.run({"in/put.1:0": view})["887"]
        assert (result.dtype, result.shape) == (view.dtype, view.shape)
        assert result.tolist() == view.tolist() and not np.shares_memory(result, base)


def test_outputs_that_are_inputs_or_constants_are_copies(model):
    loaded = model("g (float[n] x) => (float[n] x, float[1] c) <float[1] c = {4}> {}")
    x = np.ones(LARGE, "f")
    result = loaded.instance.run({"x": x}, AllocatingCall("x", "c"))
    assert not np.shares_memory(result["x"], x) and (result["x"] == 1).all()
    result["c"][0] = 0
    assert loaded(x=x)["c"] == 4
    assert model("g () => (float y) { y = Constant<value_float = 3.0>() }")()["y"] == 3


def test_ports_that_cannot_carry_a_tensor_are_refused(model):
    loaded = model(f"""{ML} g (float[n, 2] x) => (seq(map(int64, float)) scores, float[n, 2] y)
        {{ scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) y = Neg(x) }}""")
    assert "ZipMap" in loaded.signature.refused["scores"]
    assert list(loaded.signature.outputs) == ["scores", "y"]
    assert loaded.run({"x": np.ones((1, 2), "f")}, ["y"])["y"].tolist() == [[-1, -1]]
    loaded = model("""g (string[1] x) => (bfloat16[1] y, float[1] z)
        { z = Cast<to = 1>(x) y = Cast<to = 16>(z) }""")
    assert "beside string inputs" in loaded.signature.refused["y"]
    loaded = model(f"""{ML} g (map(int64, float) x) => (float[1, ?] y)
        {{ y = ai.onnx.ml.CastMap(x) }}""")
    assert "map(int64," in loaded.signature.refused["x"]
    assert not loaded.signature.inputs["x"].optional


def test_a_batch_size_left_in_an_output_annotation_is_not_believed(model):
    loaded = model("g (float[n, 4] x) => (float[1, 4] y, float z) { y = Neg(x) z = Abs(x) }")
    assert [kind.shape for kind in loaded.signature.outputs.values()] == [("n", 4), None]


def test_a_declaration_refines_the_model(tmp_path):
    path = add_model(tmp_path / "m.onnx", shape=["n", "m", 3])
    _, signature = inspect("onnx", path, outputs={"y": TensorType(shape=(-1, 2, "k"))})
    assert signature.outputs["y"] == TensorType("float32", ("n", 2, 3), False)
    for wrong in (TensorType("int64"), TensorType(shape=(1,)), TensorType(shape=(1, 1, 4))):
        with pytest.raises(ConfigError, match=r"declared .* gives float32 \[n, m, 3\]"):
            inspect("onnx", path, outputs={"y": wrong})
    with pytest.raises(ConfigError, match=r"no output 'yy'.*did you mean 'y'"):
        inspect("onnx", path, outputs=["yy"])


def test_ort_format(tmp_path):
    library = runtime.library()
    options = library.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
    library.InferenceSession(add_model(tmp_path / "m.onnx"), options, ["CPUExecutionProvider"])
    loaded = load("onnx", tmp_path / "m.ort")
    assert loaded(x=floats(1))["y"] == 2 and not loaded.signature.accepts_params


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.onnx", None, "does not exist"),
        ("m.onnx", lambda data: b"", "is empty"),
        ("m.onnx", lambda data: data[:40], "corrupt, cut short"),
        ("m.onnx", lambda data: b"hello", "not an ONNX file"),
        ("m.onnx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.onnx", lambda data: data.replace(b"MatMul", b"MatMux"), "MatMux"),
        ("m.onnx", lambda data: data.replace(b"m.onnx.data", b"../onx.data"), "outside its folder"),
        ("m.onnx.data", None, r"m.onnx.data does not exist"),
        ("m.onnx.data", lambda data: data[:100], "cannot load.*(bounds|size)"),
        ("m.onnx.data", lambda data: b"version https://git-lfs.github.com/", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, damage, message):
    path = matmul_model(tmp_path / "m.onnx", np.eye(40, dtype="f"), external=True)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(data))
    with pytest.raises(ConfigError, match=message):
        inspect("onnx", path)


def test_weights_may_not_link_out_of_a_plain_models_folder(tmp_path):
    path = matmul_model(tmp_path / "model" / "m.onnx", np.eye(40, dtype="f"), external=True)
    weights = path.with_name("m.onnx.data")
    weights.symlink_to(weights.rename(tmp_path / "elsewhere"))
    with pytest.raises(ConfigError, match="outside the model's folder"):
        inspect("onnx", path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"resources": Resources(device="cuda:99")}, "CUDA"),
        ({"resources": Resources(device="tpu")}, "must be cpu or cuda:N"),
        ({"options": {"providers": ["CpuExecutionProvider"]}}, "mean 'CPUExecutionProvider'"),
        ({"options": {"provider": []}}, "did you mean 'providers'"),
        ({"options": {"providers": "CPUExecutionProvider"}}, "must be a list"),
        ({"options": {"providers": [3]}}, "a provider must be"),
        ({"options": {"session": {"a": []}}}, "text or a number"),
        ({"args": {"a": 1}}, "takes no `args`"),
    ],
)
def test_bad_settings(tmp_path, fields, message):
    with pytest.raises(ConfigError, match=message):
        inspect("onnx", add_model(tmp_path / "m.onnx"), **fields)


def test_settings_reach_the_session(tmp_path):
    options = {"session": {"session.set_denormal_as_zero": False}}
    path = str(add_model(tmp_path / "m.onnx"))
    used = runtime.open_session(path, read_settings(options), 3).get_session_options()
    assert used.intra_op_num_threads == 3
    assert used.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert used.get_session_config_entry("session.set_denormal_as_zero") == "0"
    providers = {"providers": [{"CUDAExecutionProvider": {"use_tf32": False}}]}
    assert read_settings(providers, "cuda:1").providers == (
        ("CUDAExecutionProvider", {"use_tf32": "0", "device_id": "1"}),
    )
    with pytest.raises(ConfigError, match="does not run there"):
        read_settings({"providers": ["CPUExecutionProvider"]}, "cuda:0")


def test_a_failed_call_says_why_and_prints_nothing(tmp_path, capfd):
    loaded = load("onnx", lookup_model(tmp_path / "m.onnx"))
    with pytest.raises(ModuleError, match="Gather node: indices element out of data bounds"):
        loaded(x=np.array([9]))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("float[n]", np.ones(1), "must be float32, but is float64"),
        ("float[2]", floats(1), r"must have shape \[2\]"),
        ("string[n]", np.array([b"a"], object), "must be string, but is bytes"),
        ("seq(float[])", [np.ones(1)], "item 0 must be float32, but is float64"),
    ],
)
def test_a_wrong_input_is_named(model, kind, value, message):
    with pytest.raises(ModuleError, match=f"input 'x' {message}"):
        model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")(x=value)


def test_set_params_is_cumulative_and_all_or_nothing(model):
    # The optimiser folds a and b into one constant.
    loaded = model("""g (float[1] x) => (float[1] y) <float[1] a = {2}, float[1] bias = {3}>
        { c = Mul(a, bias) y = Add(x, c) }""")
    loaded.instance.set_params({"a": (kept := floats(10))})
    kept[0] = 0
    loaded.instance.set_params({"bias": floats(5)})
    mistakes = [
        ({"bais": floats(1)}, "did you mean 'bias'"),
        ({"bias": np.ones(1)}, "must be float32, but is float64"),
        ({"bias": floats(1, 2)}, r"shape \[1\], but has \[2\]"),
    ]
    for params, message in mistakes:
        with pytest.raises(InputError, match=message):
            loaded.instance.set_params({"a": floats(7)} | params)
    loaded.instance.set_params({})
    assert loaded(x=floats(1))["y"] == 51


@pytest.mark.parametrize("external", [False, True])
def test_set_params_on_a_cached_model(tmp_path, external):
    weights, x = np.eye(600, dtype="f"), np.ones((1, 600), "f")
    path = matmul_model(tmp_path / "m.onnx", weights, external=external)
    loaded = load("onnx", path)
    loaded.instance.set_params({"w": weights * 3})
    assert (loaded(x=x)["y"] == 3).all() and (load("onnx", path)(x=x)["y"] == 1).all()
    matmul_model(path, weights * 2, external=external)
    loaded.instance.set_params({})
    assert (loaded(x=x)["y"] == 3).all()


def test_large_outputs_are_written_in_place(model):
    loaded = model("""g (float[n, 2] x) => (float[n, 2] y, int64[2, ?] found, float total)
        { y = Neg(x) found = NonZero(x) total = ReduceSum<keepdims = 0>(x) }""")
    results = []
    for rows in (LARGE, 3, LARGE + 1):
        x = np.ones((2, rows), "f").T
        x.flags.writeable = False
        result = loaded.instance.run({"x": x}, call := AllocatingCall("total", "y", "found"))
        assert list(call.allocated) == (["y"] if rows > 3 else [])
        assert rows == 3 or result["y"] is call.allocated["y"]
        results.append((x, result))
    loaded.instance.close()
    for x, result in results:
        assert np.array_equal(result["y"], -x) and result["total"] == x.size
        assert np.array_equal(result["found"], np.nonzero(x))


def test_results_keep_no_shared_buffer_in_use(model):
    loaded = model("""g (float[n] x) => (float[n] y, float[] z)
        { y = Neg(x) z = Unique(x) }""")
    x, call = np.ones(LARGE, "f"), AllocatingCall("y", "z")
    kept = loaded.instance.run({"x": x}, call)["z"]
    buffers = [weakref.ref(x), weakref.ref(call.allocated["y"])]
    assert not np.shares_memory(kept, x)
    del x, call
    assert [buffer() for buffer in buffers] == [None, None]


@pytest.mark.parametrize("body", ["y = Concat<axis = 0>(x, x)", "y = Unique(x)"])
def test_a_lying_annotation_costs_one_rerun(model, body):
    loaded = model(f"g (float[n] x) => (float[n] y) {{ {body} }}")
    x = np.ones(LARGE, "f")
    for allocations in (1, 0):
        result = loaded.instance.run({"x": x}, call := AllocatingCall("y"))
        assert np.array_equal(result["y"], loaded(x=x)["y"]) and len(result["y"]) != LARGE
        assert len(call.allocated) == allocations


def test_a_bad_request_does_not_turn_binding_off(tmp_path):
    loaded = load("onnx", lookup_model(tmp_path / "m.onnx"))
    with pytest.raises(ModuleError):
        loaded.instance.run({"x": np.full(LARGE, 9)}, AllocatingCall("y"))
    result = loaded.instance.run({"x": np.full(LARGE, 1)}, call := AllocatingCall("y"))
    assert result["y"] is call.allocated["y"] and (result["y"] == 20).all()


def test_old_models_list_initializers_as_inputs(tmp_path):
    proto = onnx.load(add_model(tmp_path / "m.onnx", opset=8))
    proto.ir_version = 3
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, []))
    onnx.save(proto, tmp_path / "m.onnx")
    loaded = load("onnx", tmp_path / "m.onnx")
    loaded.instance.set_params({"w": np.array(4, "f")})
    assert list(loaded.signature.inputs) == ["x"] and loaded(x=floats(1))["y"] == 5
