"""Branches, conditions, fan-out, nesting, state and output selection."""

import numpy as np
import pytest
from support.behaviour import MODES, in_both_modes, module
from support.models import unary_model

import stagewise


def test_independent_branches_run_at_once(bench):
    modules = {
        "left": module("meet", args={**bench.args, "name": "left", "other": "right"}),
        "right": module("meet", args={**bench.args, "name": "right", "other": "left"}),
        "join": module("add", {"a": "left.y", "b": "right.y"}),
    }
    assert bench.start(modules).infer({"x": 2}, deadline=60)["y"] == 4


def test_stages_overlap_and_a_slow_call_holds_up_only_its_replica(bench):
    modules = {
        "first": module("identity", worker={}),
        "second": module("gated", {"x": "first.y"}, args=bench.args, worker={"replicas": 2}),
    }
    pipeline = bench.start(modules)
    list(pipeline.map([{"x": 0}] * 20))
    bench.hold(pipeline)
    assert [r["y"] for r in pipeline.map({"x": x} for x in range(50))] == list(range(50))


@in_both_modes
def test_conditions_and_joins(bench, mode):
    modules = {
        "positive": module("is_positive"),
        "double": module("scale", {"x": "inputs.x", "by": "inputs.by"}, when="positive.y"),
        "after": module("identity", {"x": "double.y"}),
        "otherwise": module("slow_if_odd", {"x": "inputs.other"}, when="not positive.y"),
    }
    inputs = {"x": {}, "by": {"optional": True}, "other": {"dtype": "int64", "default": 8}}
    outputs = {"y": ["otherwise.y", "after.y"], "after": "after.y"}
    pipeline = bench.start(modules, outputs, inputs=inputs, mode=mode)
    assert pipeline.infer({"x": 3}) == {"y": 6, "after": 6}
    assert pipeline.infer({"x": 3, "by": 5}) == {"y": 15, "after": 15}
    assert pipeline.infer({"x": -3}) == {"y": 8}
    with pytest.raises(stagewise.ModuleError, match="unlucky"):
        pipeline.infer({"x": -3, "other": 13})


@in_both_modes
def test_only_the_modules_needed_run(bench, mode):
    def logging(name, source="inputs.x", **keys):
        return module("logged", {"x": source}, args={**bench.args, "name": name}, **keys)

    modules = {
        "a": logging("a", worker="w"),
        "b": logging("b", "a.y", worker="w"),
        "idle": logging("idle"),
        "audit": logging("audit", side_effects=True),
    }
    pipeline = bench.start(modules, {"a": "a.y", "b": "b.y"}, workers={"w": {}}, mode=mode)
    assert pipeline.infer({"x": 1}, outputs=["a"]) == {"a": 1}
    assert pipeline.infer({"x": 2}, outputs=["b"]) == {"b": 2}
    ran = {name: bench.lines(name) for name in modules}
    assert ran == {"a": ["1", "2"], "b": ["2"], "idle": [], "audit": ["1", "2"]}
    with pytest.raises(stagewise.InputError, match="no output 'c'"):
        pipeline.run({"x": 1}, outputs=["c"])


@in_both_modes
def test_for_each_over_rows(bench, mode):
    each = module("add", {"a": "inputs.a", "b": "inputs.b"}, for_each=["a", "b"])
    each |= {"outputs": {"y": {"dtype": "int64", "shape": [1, 3]}}, "worker": {"replicas": 2}}
    pipeline = bench.start({"each": each}, mode=mode)
    rows = np.arange(6000).reshape(-1, 3)
    assert np.array_equal(
        pipeline.infer({"a": rows[:1500], "b": rows[:1500]})["y"], 2 * rows[:1500]
    )
    empty = pipeline.infer({"a": rows[:0], "b": rows[:0]})["y"]
    assert (empty.dtype, empty.shape) == (np.int64, (0, 3))
    assert pipeline.stats()["stages"]["each"]["calls"] == 1500
    with pytest.raises(stagewise.InputError, match="'a' has 2, 'b' has 1"):
        pipeline.infer({"a": rows[:2], "b": rows[:1]})


@in_both_modes
def test_for_each_over_a_sequence(bench, mode):
    modules = {"each": module("batched", args=bench.args, for_each=["x"], worker={"replicas": 2})}
    pipeline = bench.start(modules, inputs={"x": {"sequence": True}}, mode=mode)
    items = [np.full((n, 3000), n) for n in (3, 1, 2)]
    results = pipeline.infer({"x": items})["y"]
    assert all(np.array_equal(y, x + 1) for x, y in zip(items, results, strict=True))
    assert pipeline.infer({"x": []}) == {"y": []}
    with pytest.raises(stagewise.ModuleError, match=r"item 1: module 'each'.*unlucky"):
        pipeline.infer({"x": [np.array([1]), np.array([13])]})


@pytest.mark.local_only
def test_a_huge_request_is_fed_in_bit_by_bit_and_lets_small_ones_pass(bench):
    pipeline = bench.start({"each": module("scale", for_each=["x"], batch={"max_size": 64})})
    huge = pipeline.run({"x": np.arange(100_000)})
    assert pipeline.infer({"x": [4]})["y"].tolist() == [8]
    stage = pipeline.stats()["stages"]["each"]
    assert stage["queued"] <= 64 * 2 * 16
    assert np.array_equal(pipeline.get_output(huge)["y"], np.arange(100_000) * 2)


@in_both_modes
def test_nested_pipelines(bench, mode):
    bench.write({"core": module("slow_if_odd")}, name="inner")
    nested = {"pipeline": "inner.yaml", "inputs": {"x": "double.y"}}
    bench.write({"double": module("scale", args={"by": 1}), "inner": nested}, name="middle")
    modules = {
        "once": {"pipeline": "middle.yaml", "inputs": {"x": "inputs.x"}, "worker": "w"},
        "each": {"pipeline": "middle.yaml", "inputs": {"x": "inputs.items"}, "for_each": ["x"]},
    }
    inputs = {"x": {}, "items": {"sequence": True, "dtype": "int64"}}
    outputs = {"once": "once.y", "each": "each.y"}
    pipeline = bench.start(modules, outputs, inputs=inputs, workers={"w": {}}, mode=mode)
    assert pipeline.infer({"x": 2, "items": [1, 2, 3]}) == {"once": 2, "each": [1, 2, 3]}
    assert "once/double+once/inner/core" in pipeline.stats()["stages"]
    with pytest.raises(stagewise.ModuleError) as failure:
        pipeline.infer({"x": 13, "items": []})
    assert failure.value.module == "once/inner/core"


@in_both_modes
def test_a_stateful_module_is_called_in_the_order_of_acceptance(bench, mode):
    modules = {
        "shuffle": module("slow_if_odd", worker={"replicas": 3}),
        "wanted": module("is_positive"),
        "count": module("Counter", {"x": "shuffle.y"}, args=bench.args, stateful=True),
    }
    modules["count"]["when"] = "wanted.y"
    pipeline = bench.start(modules, mode=mode)
    tickets = [pipeline.run({"x": x}) for x in (1, 2, 13, 3, 0, 4, 6)]
    assert pipeline.get_output(tickets[-1])["y"].tolist() == [1, 2, 3, 4, 6]


@in_both_modes
def test_a_conditional_nested_pipeline_needs_only_the_inputs_that_it_reads(bench, mode):
    inner = {"a": module("identity"), "b": module("identity", {"x": "inputs.other"})}
    bench.write(inner, {"a": "a.y", "b": "b.y"}, name="inner")
    inputs = {"x": "inputs.x", "other": "fails.y"}
    modules = {
        "wanted": module("is_positive"),
        "fails": module("slow_if_odd"),
        "nested": {"pipeline": "inner.yaml", "inputs": inputs, "when": "wanted.y"},
    }
    pipeline = bench.start(modules, {"a": "nested.a", "b": "nested.b"}, mode=mode)
    assert pipeline.infer({"x": 13}, outputs=["a"]) == {"a": 13}


@pytest.mark.local_only
def test_gathered_results_move_on_through_shared_memory(bench):
    row = {"dtype": "int64", "shape": ["n", "width"]}
    modules = {
        "each": module("scale", for_each=["x"], outputs={"y": row}, worker={}),
        "whole": module("add", {"a": "each.y", "b": "inputs.x"}, worker={}),
    }
    pipeline = bench.start(modules, inputs={"x": row})
    x = np.arange(50_000).reshape(50, -1)
    assert np.array_equal(pipeline.infer({"x": x})["y"], 3 * x)
    assert pipeline.stats()["memory"]["managed_bytes"] == 3 * x.nbytes
    assert pipeline.infer({"x": x[:0]})["y"].shape == (0, 1000)


@pytest.mark.parametrize("where", ["beside", "inside", "around"])
def test_an_empty_output_takes_the_type_of_its_reader(bench, where):
    unary_model(bench.folder / "neg.onnx", "Neg", dtype="int64", shape=["n", 3])
    each, reader = module("scale", for_each=["x"]), {"onnx": "neg.onnx", "inputs": {"x": "each.y"}}
    if where == "inside":
        bench.write({"each": each}, name="inner")
        each = {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x"}}
    elif where == "around":
        bench.write({"m": module("scale")}, name="inner")
        each = {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x"}, "for_each": ["x"]}
    pipeline = bench.start({"each": each, "reader": reader}, mode=MODES[-1])
    empty = pipeline.infer({"x": np.zeros((0, 3), np.int64)})["y"]
    assert (empty.dtype, empty.shape) == (np.int64, (0, 3))
    assert pipeline.infer({"x": [[1, 2, 3]]})["y"].tolist() == [[-2, -4, -6]]


def test_a_nested_when_filters_rows_and_the_load_says_so(bench, caplog):
    caplog.set_level("INFO", "stagewise")
    (bench.folder / "made.py").write_text("def positive(x): return x > 0")
    test = module("") | {"python": "made.py:positive"}
    bench.write({"test": test, "m": module("scale", when="test.y")}, name="inner")
    each = {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x"}, "for_each": ["x"]}
    pipeline = bench.start({"each": each}, mode=MODES[-1])
    assert pipeline.infer({"x": [1, -2, 3]})["y"].tolist() == [2, 6]
    assert "module 'each' drops the rows" in caplog.text
