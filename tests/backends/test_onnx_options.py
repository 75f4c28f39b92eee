"""`options.session`: attributes, configuration entries, and custom operator libraries."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import support.models
from support.backends import floats, inspect, load
from support.behaviour import in_both_modes
from support.models import add_model, matmul_model, text_model

import stagewise
from stagewise.cli import main
from stagewise.executor.backends.onnx import runtime
from stagewise.executor.backends.onnx.session_keys import ATTRIBUTES, LIBRARIES
from stagewise.executor.backends.onnx.settings import read_settings
from stagewise.executor.backends.registry import find_backend
from stagewise.executor.config.loader import load_graph
from stagewise.executor.planning.planner import make_plan
from stagewise.tuning.rewrite import PipelineFile

# The optimiser makes (1 / a) * b into b / a, which shows with integers: 0 * 6 against 6 / 2.
QUOTIENT = """
g (int64[n] a, int64[n] b) => (int64[n] y) <int64 one = {1}> {
    c = Abs(b)
    q = Div(one, a)
    y = Mul(q, c)
}
"""
SCALE = """
<ir_version: 10, opset_import: ["" : 18, "test" : 1]>
g (float[n] x) => (float[n] y) <float[1] w = {1}> {
    a = test.Scale(x)
    b = test.Scale(w)
    y = Add(a, b)
}
"""


def used(tmp_path, **session):
    settings = read_settings({"session": session})
    opened = runtime.open_session(str(add_model(tmp_path / "m.onnx")), settings, 1)
    return opened.get_session_options()


def test_attributes_reach_the_session(tmp_path):
    session = {"enable_cpu_mem_arena": False, "session.enable_mem_pattern": "false", "logid": "a"}
    options = used(tmp_path, **session, intra_op_num_threads=2, execution_order="priority_based")
    assert (options.enable_cpu_mem_arena, options.enable_mem_pattern) == (False, False)
    assert (options.intra_op_num_threads, options.logid) == (2, "a")
    assert options.execution_order.name == "PRIORITY_BASED"


@pytest.mark.parametrize("value", ["ORT_ENABLE_BASIC", "basic", "enable_basic", 1, "1"])
def test_an_enum_is_given_by_name_or_number(tmp_path, value):
    level = used(tmp_path, graph_optimization_level=value).graph_optimization_level
    assert level.name == "ORT_ENABLE_BASIC"


def test_every_attribute_of_onnx_runtime_is_listed():
    options = runtime.library().SessionOptions()
    for name, member in vars(type(options)).items():
        if isinstance(member, property):
            kind, listed = type(getattr(options, name)), ATTRIBUTES[name]
            members = {key: int(each) for key, each in getattr(kind, "__members__", {}).items()}
            assert members.items() <= listed.items() if members else listed is kind


@pytest.mark.parametrize(
    ("session", "message"),
    [
        ({"graph_optimization_level": "most"}, "must be one of ORT_DISABLE_ALL, .*not 'most'"),
        ({"enable_cpu_mem_arena": "maybe"}, "must be true or false"),
        ({"intra_op_num_threads": 1.5}, "must be a whole number"),
        ({LIBRARIES: 3}, "must be a path or a list of paths"),
        ({LIBRARIES: "missing.so"}, "missing.so"),
        ({LIBRARIES: __file__}, "test_onnx_options.py"),
    ],
)
def test_a_wrong_value_is_a_mistake(tmp_path, session, message):
    with pytest.raises(stagewise.ConfigError, match=message):
        inspect("onnx", add_model(tmp_path / "m.onnx"), options={"session": session})


@pytest.mark.parametrize(("level", "expected"), [("all", 3), ("disable_all", 0)])
def test_the_optimisation_level_holds_in_a_fused_and_cached_graph(bench, level, expected):
    text_model(bench.folder / "quotient.onnx", QUOTIENT)
    add_model(bench.folder / "add.onnx", 0, dtype="int64", shape=["n"])
    options = {"session": {"graph_optimization_level": level}}
    modules = {
        "first": {"onnx": "add.onnx", "inputs": {"x": "inputs.a"}, "options": options},
        "second": {
            "onnx": "quotient.onnx",
            "inputs": {"a": "first.y", "b": "inputs.b"},
            "options": options,
        },
    }
    assert steps_of(bench.write(modules), bench.folder) == [("first", "second")]
    for _ in range(2):
        pipeline = bench.start(modules, mode="serial")
        assert pipeline.infer({"a": [2], "b": [6]})["y"].tolist() == [expected]


def test_the_optimised_model_is_written_where_the_user_says(tmp_path):
    path = matmul_model(tmp_path / "m.onnx", np.ones((600, 600), np.float32))
    load("onnx", path, options={"session": {"optimized_model_filepath": str(tmp_path / "out")}})
    assert [node.op_type for node in onnx.load(tmp_path / "out").graph.node] == ["MatMul"]


def test_check_warns_of_a_key_that_nothing_knows(bench, capsys):
    add_model(bench.folder / "m.onnx")
    known = {"session.disable_prepacking": 1, "enable_mem_reuse": False, "ep.cuda.use_tf32": 0}
    session = known | {"graph_optimisation_level": 0, "session.disable_prepaking": 1}
    module = {"onnx": "m.onnx", "inputs": {"x": "inputs.x"}, "options": {"session": session}}
    assert main(["check", str(bench.write({"m": module}, mode="serial"))]) == 0
    first, second = capsys.readouterr().err.splitlines()
    assert "'graph_optimisation_level'" in first and "mean 'graph_optimization_level'" in first
    assert "'session.disable_prepaking'" in second and "'session.disable_prepacking'" in second


def build_library(path, factor):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = Path(support.models.__file__).with_name("custom_operator.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-DFACTOR={factor}", source, "-o", path], check=True)


def steps_of(path, folder):
    plan = make_plan(load_graph(path, mode="serial"), optimize=True, scratch=str(folder / "spare"))
    return [step.parts for stage in plan.root.walk() for step in stage.steps]


@pytest.fixture
def scaling(bench):
    """Two modules, each y = FACTOR * (x + 1)."""
    build_library(bench.folder / "scale.so", 2)
    text_model(bench.folder / "scale.onnx", SCALE)
    keys = {"onnx": "scale.onnx", "options": {"session": {LIBRARIES: "scale.so"}}}
    return {"a": {**keys, "inputs": {"x": "inputs.x"}}, "b": {**keys, "inputs": {"x": "a.y"}}}


@in_both_modes
def test_custom_operators_run_fused(bench, scaling, mode):
    assert steps_of(bench.write(scaling), bench.folder) == [("a", "b")]
    assert bench.start(scaling, mode=mode).infer({"x": [1, 2]})["y"].tolist() == [10, 14]


def test_the_cache_keeps_nothing_that_an_older_library_computed(bench, scaling):
    assert bench.start(scaling).infer({"x": floats(1)})["y"].tolist() == [10]
    build_library(bench.folder / "new.so", 3)
    (bench.folder / "new.so").replace(bench.folder / "scale.so")
    assert bench.start(scaling).infer({"x": floats(1)})["y"].tolist() == [21]


def test_a_library_follows_its_module_to_a_node(bench, scaling):
    graph = load_graph(bench.write(scaling), mode="serial")
    plan = make_plan(graph, optimize=True, scratch=str(bench.folder / "spare"))
    for module in (graph.modules["a"], plan.root.stages[0].head):
        backend = find_backend(module.spec.kind)
        moved = backend.relocate(module.spec, module.signature, lambda _, path: f"/node{path}")
        assert read_settings(moved.options).libraries == (f"/node{bench.folder}/scale.so",)
        assert f"/node{bench.folder}/scale.onnx" in str(moved.target)


def test_a_file_that_tune_writes_elsewhere_finds_the_library(bench, scaling):
    (out := bench.folder / "out").mkdir()
    (out / "p.yaml").write_text(PipelineFile(bench.write(scaling), "p", out).format(()))
    with stagewise.Pipeline(out / "p.yaml", mode="serial") as pipeline:
        assert pipeline.infer({"x": [1]})["y"].tolist() == [10]
