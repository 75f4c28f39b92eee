"""What is within the stated limits works, and many mistakes cost little more than few."""

import os

import pytest
from support.behaviour import module

import stagewise
from stagewise.executor.config.drafting import MAX_NESTING
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.linking import report

KEYS = {
    "plain": {},
    "when": {"when": "inputs.go"},
    "for_each": {"for_each": "x"},
    "both": {"when": "inputs.go", "for_each": "x"},
}


@pytest.mark.parametrize("mode", ["parallel", "serial"])
@pytest.mark.parametrize("keys", KEYS)
def test_the_deepest_nesting_runs(bench, keys, mode):
    (bench.folder / "stages.py").write_text("def double(x): return x * 2")
    inputs = {"x": {"dtype": "int64", "shape": ["n"]}, "go": {"dtype": "bool", "shape": []}}
    inner = module("double")
    for level in range(MAX_NESTING):
        bench.write({"m": inner}, name=f"level{level}", inputs=inputs)
        bindings = {"x": "inputs.x", "go": "inputs.go"}
        inner = {"pipeline": f"level{level}.yaml", "inputs": bindings, **KEYS[keys]}
    pipeline = bench.start({"m": inner}, inputs=inputs, mode=mode)
    assert pipeline.infer({"x": [1, 2, 3], "go": True})["y"].tolist() == [2, 4, 6]
    assert ("y" in pipeline.infer({"x": [1], "go": False})) == ("when" not in KEYS[keys])
    assert "/".join("m" * (MAX_NESTING + 1)) in str(pipeline.describe())


def test_missing_files_do_not_each_search_their_folder(bench, monkeypatch):
    for number in range(100):
        (bench.folder / f"model{number}.onnx").touch()
    modules = {f"m{n}": {"onnx": f"modle{n}.onnx"} for n in range(2000)}
    listed, searches = [], []
    listdir, closest = os.listdir, report.closest
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    monkeypatch.setattr(report, "closest", lambda *a: searches.append(a) or closest(*a))
    with pytest.raises(stagewise.ConfigError) as caught:
        load_graph(bench.write(modules))
    assert "did you mean 'model0.onnx'?" in str(caught.value)
    assert str(caught.value).endswith("and 1000 more")
    assert listed.count(str(bench.folder)) == 1 and len(searches) <= 20
