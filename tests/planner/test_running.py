"""What the passes come to in a running pipeline."""

import numpy as np
import pytest
from support.models import add_model, lookup_model, unary_model

import stagewise

MB4 = 1 << 20


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_chained_models_are_one_session_that_still_knows_its_modules(write, tmp_path, mode):
    unary_model(tmp_path / "same.onnx", dtype="int64", shape=["n"])
    lookup_model(tmp_path / "lookup.onnx")
    add_model(tmp_path / "add.onnx", shape=["n"])
    modules = {"same": {"onnx": "same.onnx"}, "lookup": {"onnx": "lookup.onnx"}}
    modules |= {name: {"onnx": "add.onnx"} for name in "abcdef"}
    outputs = {"y": "f.y", "middle": "b.y"}
    path = write(modules, inputs=["x"], outputs=outputs, params={"bias": "c"})
    with stagewise.Pipeline(path, mode=mode) as pipeline:
        (stage,) = pipeline._engine.plan.root.stages
        assert [step.parts for step in stage.steps] == [tuple(modules)]
        result = pipeline.infer({"x": [0, 2]})
        assert (result["y"].tolist(), result["middle"].tolist()) == ([16, 36], [12, 32])
        pipeline.set_params("bias", {"w": np.float32(101)})
        assert pipeline.infer({"x": [0]})["y"].tolist() == [116]
        with pytest.raises(stagewise.ModuleError) as caught:
            pipeline.infer({"x": [9]})
        assert caught.value.module == "lookup"


def test_a_fused_stage_is_skipped_as_a_whole(write, tmp_path):
    add_model(tmp_path / "add.onnx", shape=[1])
    modules = {"a": {"onnx": "add.onnx", "when": "inputs.go"}, "b": {"onnx": "add.onnx"}}
    inputs = {"x": {"dtype": "float32"}, "go": {"dtype": "bool", "shape": []}}
    with stagewise.Pipeline(write(modules, inputs=inputs)) as pipeline:
        assert pipeline._engine.plan.root.stages[0].steps[0].parts == ("a", "b")
        assert pipeline.infer({"x": [1], "go": True})["y"].tolist() == [3]
        assert pipeline.infer({"x": [1], "go": False}) == {}


def test_a_tensor_goes_to_a_worker_once_however_many_read_it_there(write):
    modules = {"make": {"python": "same", "worker": "one"}}
    for name in "bc":
        modules[name] = {"python": "same", "inputs": {"x": "make.y"}, "worker": "two"}
    modules["sum"] = {"python": "add", "inputs": {"a": "b.y", "b": "c.y"}, "worker": "two"}
    path, x = write(modules, workers={"one": {}, "two": {}}), np.ones(MB4, np.float32)
    moved = {}
    for optimize in (True, False):
        with stagewise.Pipeline(path, optimize=optimize) as pipeline:
            np.testing.assert_array_equal(pipeline.infer({"x": x})["y"], 2 * x)
            stats = pipeline.stats()
        tasks = sum(stage["tasks"] for stage in stats["stages"].values())
        moved[optimize] = tasks, stats["memory"]["copies"], stats["memory"]["bytes_moved"]
    # In from the caller, out of `make`, and out of `sum`.
    assert moved[True] == (2, 3, 3 * x.nbytes)
    assert moved[False] == (4, 5, 5 * x.nbytes)


def test_a_chain_of_processes_reuses_its_storage_and_then_maps_no_more(write):
    path = write({name: {"python": "same", "worker": {}} for name in "abcdef"})
    x = np.arange(MB4, dtype=np.float32)
    with stagewise.Pipeline(path) as pipeline:
        assert len(set(pipeline._engine.plan.storage.values())) == 4
        readings = []
        for _ in range(8):
            np.testing.assert_array_equal(pipeline.infer({"x": x})["y"], x)
            readings.append(pipeline.stats()["memory"])
    assert readings[-1]["buffers_created"] == readings[3]["buffers_created"]
    assert readings[-1]["reused_tensors"] > readings[3]["reused_tensors"]
    assert readings[-1]["managed_bytes"] < 7 * x.nbytes
