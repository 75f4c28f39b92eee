"""The `tvm` kind, on small compiled libraries."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import tvm
from support.backends import Loaded, floats, inspect, load
from tvm.relax.frontend.onnx import from_onnx

import stagewise
from stagewise.backends import Resources, TensorType, check_kind

GRAPH = """<ir_version: 9, opset_import: ["": 17]>
g (float[n] x, float[n] by) => (float[n] y, int64[1] size) {{ y = {}(x, by) size = Shape(x) }}"""
NAMES = ["y", "size"]
GIVEN = {"by": floats(1, 2), "x": floats(10, 20)}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tvm")
    for op, function in {"Sub": "main", "Add": "other"}.items():
        main = from_onnx(onnx.parser.parse_model(GRAPH.format(op)))["main"]
        graph = tvm.IRModule({function: main.with_attr("global_symbol", function)})
        tvm.compile(graph, target="llvm").export_library(str(folder / f"{op}.so"))
    return folder


def test_the_kind_conforms_in_batches(bench, libraries):
    module = {
        "tvm": str(libraries / "Sub.so"),
        "inputs": {"by": "inputs.b", "x": "inputs.a"},
        "outputs": {"0": {"dtype": "float32", "shape": ["batch"]}},
        "batch": {"max_size": 8, "max_wait_ms": 50},
    }
    port = {"dtype": "float32", "shape": ["batch"]}
    path = bench.write({"m": module}, {"y": "m.0"}, inputs={"a": port, "b": port})
    examples = [({"a": [5], "b": [1]}, {"y": [4]}), ({"a": [1, 2], "b": [3, 7]}, {"y": [-2, -5]})]
    check_kind(path, examples)


def test_inputs_go_by_name_and_outputs_by_position(libraries):
    model = load("tvm", libraries / "Add.so", outputs=NAMES, options={"function": "other"})
    assert list(model.signature.inputs) == ["x", "by"]
    outputs = model.run(GIVEN)
    np.testing.assert_array_equal(outputs["y"], floats(11, 22), strict=True)
    np.testing.assert_array_equal(outputs["size"], np.array([2]), strict=True)


def test_a_call_that_does_not_fit_says_why(bench, libraries):
    inputs = {"x": "inputs.x", "by": "inputs.x"}
    modules = {
        name: {"tvm": str(libraries / "Sub.so"), "inputs": inputs, "outputs": outputs}
        for name, outputs in {"few": ["y"], "typed": {"y": {"dtype": "int8"}, "n": {}}}.items()
    }
    pipeline = bench.start(modules, {name: f"{name}.y" for name in modules}, mode="serial")
    for output, x, message in [
        ("few", floats(1), "gave 2 tensors for 1 outputs"),
        ("typed", floats(1), "output 'y' must be int8, but is float32"),
        ("typed", np.ones(1), r"param=x.*float32 but get float64"),
        ("typed", ["text"], "TVM cannot take input 'x'"),
    ]:
        with pytest.raises(stagewise.ModuleError, match=message):
            pipeline.infer({"x": x}, outputs=[output])


def test_mistakes_are_found_at_load(libraries, tmp_path):
    (tmp_path / "bad.so").write_text("no library")
    for path, keys, message in [
        (libraries / "Add.so", {}, "has no function 'main'"),
        (libraries / "Sub.so", {"outputs": {}}, "list them in `outputs`"),
        (libraries / "Sub.so", {"resources": Resources(device="cuda:99")}, "cuda:99 is not there"),
        (tmp_path / "bad.so", {}, r"cannot load .*bad\.so"),
    ]:
        with pytest.raises(stagewise.ConfigError, match=message):
            inspect("tvm", path, **{"outputs": {"0": TensorType()}} | keys)


def test_a_replaced_library_is_loaded_afresh_and_never_by_a_late_replica(libraries, tmp_path):
    path = shutil.copy(libraries / "Sub.so", tmp_path / "m.so")
    old = load("tvm", path, outputs=NAMES)
    shutil.copy(libraries / "Add.so", path)
    new = load("tvm", path, outputs=NAMES, options={"function": "other"})
    assert [model.run(GIVEN)["y"].tolist() for model in (old, new)] == [[9, 18], [11, 22]]
    with pytest.raises(stagewise.ConfigError, match="has changed since it was loaded"):
        Loaded(old.spec, old.signature)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_thread_budget_is_kept_and_no_thread_is_pinned(libraries, threads):
    model = load("tvm", libraries / "Sub.so", outputs=NAMES, resources=Resources(threads))

    def run():
        model.run(GIVEN)
        return tvm.get_global_func("runtime.NumThreads")(), os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(run).result() == (threads, os.sched_getaffinity(0))
