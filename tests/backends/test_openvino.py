"""The `openvino` kind."""

import os
import subprocess
import sys
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from support.backends import floats, inspect, load
from support.models import add_model, matmul_model, text_model, unary_model
from support.openvino_models import to_ir

import stagewise
from stagewise.backends import Resources, TensorType
from stagewise.executor.backends.openvino import runtime
from stagewise.executor.backends.registry import find_backend

# Stands in for the package that OpenVINO reports through.
TELEMETRY = "open(__file__ + '.loaded', 'w').close()\nraise ImportError"
RUN = "import sys, stagewise\nwith stagewise.Pipeline(sys.argv[1]) as p: print(p.infer({'x': [1]}))"


def test_the_signature_is_read_and_results_are_float32_and_stay_unchanged(tmp_path):
    weights, x = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    model = load("openvino", to_ir(matmul_model(tmp_path / "m.onnx", weights)))
    assert model.signature.inputs == {"x": TensorType("float32", (-1, 64), sequence=False)}
    x.flags.writeable = False
    first, _ = model(x=x.T)["y"], model(x=x)
    np.testing.assert_allclose(first, x.T @ weights, atol=1e-4)
    assert model(x=x[:0])["y"].shape == (0, 64)
    with pytest.raises(stagewise.ModuleError, match="module 'm' failed: input 'x'"):
        model(x=x[:, :3])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16"])
def test_ports_keep_their_types_at_any_rank(tmp_path, dtype):
    for value in ([[0, 1, 3]], 1):
        x = np.array(value, getattr(ml_dtypes, dtype, dtype))
        model = load(
            "openvino", to_ir(unary_model(tmp_path / "m.onnx", dtype=dtype, shape=x.shape))
        )
        (y,) = model.run(dict.fromkeys(model.signature.inputs, x)).values()
        np.testing.assert_array_equal(y, x, strict=True)


def test_an_integer_that_would_be_cut_to_32_bits_is_refused(tmp_path):
    model = load("openvino", to_ir(add_model(tmp_path / "m.onnx", dtype="int64", shape=["n"])))
    assert model(x=np.array([-(2**31)]))["y"] == 1 - 2**31
    with pytest.raises(stagewise.ModuleError, match=f"'x' holds {2**40}"):
        model(x=np.array([1, 2**40]))


def test_the_thread_budget_and_options_reach_the_runtime(tmp_path):
    path = to_ir(add_model(tmp_path / "m.onnx", shape=["n"]))

    def threads(**fields):
        compiled = load("openvino", path, **fields).instance._runner._request.get_compiled_model()
        assert not compiled.get_property("ENABLE_CPU_PINNING")
        return compiled.get_property("INFERENCE_NUM_THREADS")

    assert threads() == 1
    assert threads(resources=Resources(threads=2)) == min(2, len(os.sched_getaffinity(0)))
    assert threads(resources=Resources(threads=2), options={"INFERENCE_NUM_THREADS": 1}) == 1


def test_mistakes_are_named_at_load(tmp_path):
    path = to_ir(add_model(tmp_path / "m.onnx", shape=["n"]))
    for fields, text in [
        ({"options": {"NO_SUCH": 1}}, "NO_SUCH"),
        ({"outputs": {"y": TensorType("int8")}}, "declared int8"),
        ({"resources": Resources(device="cuda:0")}, "runs on the CPU"),
    ]:
        with pytest.raises(stagewise.ConfigError, match=text):
            inspect("openvino", path, **fields)
    with pytest.raises(stagewise.ConfigError, match=r"an \.xml model"):
        inspect("openvino", tmp_path / "m.onnx")
    path.write_text(path.read_text()[:200])
    with pytest.raises(stagewise.ConfigError, match=r"cannot load .*m\.xml: "):
        inspect("openvino", path)
    path.with_suffix(".bin").unlink()
    with pytest.raises(stagewise.ConfigError, match=r"m\.bin' does not exist"):
        inspect("openvino", path)


def test_a_model_with_state_of_its_own_is_refused(tmp_path):
    text = "g (float[1] x, float[1] h) => (float[1] y, float[1] k) { y = Add(x, h) k = Neg(y) }"
    model = runtime.core().read_model(text_model(tmp_path / "m.onnx", text))
    passes = import_module("openvino.passes")
    manager = passes.Manager()
    manager.register_pass(passes.MakeStateful({"h": "k"}))
    manager.run_passes(model)
    runtime.library().save_model(model, tmp_path / "m.xml")
    with pytest.raises(stagewise.ConfigError, match="keeps state between calls"):
        inspect("openvino", tmp_path / "m.xml")


def test_an_edit_reaches_neither_a_running_replica_nor_a_new_one(tmp_path):
    model = load("openvino", to_ir(add_model(tmp_path / "m.onnx", 1, shape=["n"])))
    to_ir(add_model(tmp_path / "m.onnx", 2, shape=["n"]))
    assert model(x=floats(1))["y"] == 2
    with pytest.raises(stagewise.ConfigError, match="has changed since it was loaded"):
        find_backend("openvino").load(model.spec, model.signature, Resources())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(stagewise.ConfigError, match=r"pip install 'stagewise\[openvino\]'"):
        runtime.library.__wrapped__()


def test_telemetry_never_loads_in_any_process(tmp_path):
    to_ir(add_model(tmp_path / "m.onnx", shape=["n"]))
    (tmp_path / "stages.py").write_text("import openvino\ndef same(x): return x")
    (tmp_path / "p.yaml").write_text(
        "modules:\n"
        "  a: {python: 'stages.py:same', inputs: {x: inputs.x}, outputs: [x], worker: w}\n"
        "  b: {openvino: m.xml, inputs: {x: a.x}, worker: w, batch: {max_size: 4}}\n"
        "inputs: {x: {dtype: float32, shape: [n]}}\nworkers: {w: {}}\noutputs: {y: b.y}\n"
    )
    (tmp_path / "site").mkdir()
    (tmp_path / "site/openvino_telemetry.py").write_text(TELEMETRY)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def python(*arguments):
        return subprocess.check_output([sys.executable, "-c", *arguments], env=env, cwd=tmp_path)

    assert b"[2.]" in python(RUN, "p.yaml")
    assert not list(tmp_path.glob("site/*.loaded"))
    python("import openvino")
    assert list(tmp_path.glob("site/*.loaded"))
