"""For any module, a batched call gives what it would give alone, or the load says why not."""

import os
from collections import Counter
from random import Random

import numpy as np
import pytest
from support.row_graphs import SIZE, random_feeds, random_graph, run

import stagewise

GRAPHS = int(os.environ.get("STAGEWISE_TEST_GRAPHS", "100"))
# A batch runs when it is full. One that is split by mistake fails the test instead of hanging it.
BATCH = {"max_size": SIZE, "max_wait_ms": 2000, "shared": ["table"]}
INPUTS = {name: f"inputs.{name}" for name in ("x", "z", "table")}
SPLITS = [(1, 1, 1, 1), (2, 2), (1, 3), (2, 1, 1)]

# What a Python module computes, and the shape that its author truthfully declares.
EXPRESSIONS = [
    ("x * 2 + z[:, :1]", ["n", "length"]),
    ("x.sum(1, keepdims=True) * table[0]", ["n", -1]),
    ("x[:, :, None] * z[:, None, :]", ["n", "length", "width"]),
    ("x[:, :, None] * x[:, None, :]", ["n", "length", "length"]),
    ("x.cumsum(1)", None),
    ("z @ table", ["batch", "width"]),
    ("z[z > 0]", ["found"]),
    ("z[z[:, 0] > 0]", ["found", "width"]),
    ("z @ z.T", ["n", "n"]),
    ("z.T", ["width", "n"]),
    ("z.sum(0)", [SIZE]),
    ("z.sum()", []),
]


def split(random, feeds):
    bounds = np.cumsum(random.choice(SPLITS))[:-1]
    pairs = zip(np.split(feeds["x"], bounds), np.split(feeds["z"], bounds), strict=True)
    return [{"x": x, "z": z, "table": feeds["table"]} for x, z in pairs]


def is_same(one, other):
    return one.shape == other.shape and np.allclose(one, other, 1e-3, 1e-4, equal_nan=True)


def cutting_is_wrong(model, calls, joined):
    try:
        alone = [run(model, call) for call in calls]
    except Exception:
        return True
    parts = np.split(joined, np.cumsum([len(call["x"]) for call in calls])[:-1])
    return not all(map(is_same, parts, alone))


def test_random_onnx_graphs(bench):
    seen, path = Counter(), bench.folder / "model.onnx"
    for seed in range(GRAPHS):
        random = Random(seed)
        feeds = random_feeds(random)
        text, joined = random_graph(random, path, feeds)
        calls, model = split(random, feeds), path.read_bytes()
        modules = {"m": {"onnx": path.name, "inputs": INPUTS, "batch": BATCH}}
        try:
            pipeline = stagewise.Pipeline(bench.write(modules), mode="serial")
        except stagewise.ConfigError as error:
            assert "module 'm' cannot be batched" in str(error), text
            seen["refused"] += 1
            seen["rightly"] += cutting_is_wrong(model, calls, joined)
            continue
        with pipeline:
            for ticket, call in [(pipeline.run(call), call) for call in calls]:
                assert is_same(pipeline.get_output(ticket)["y"], run(model, call)), text
            assert pipeline.stats()["stages"]["m"]["tasks"] == 1, text
        seen["batched"] += 1
    assert seen["batched"] > GRAPHS / 5, seen
    assert seen["rightly"] > 0.8 * seen["refused"] > GRAPHS / 5, seen


@pytest.mark.parametrize(("expression", "shape"), EXPRESSIONS)
def test_python_modules_on_random_calls(bench, caplog, expression, shape):
    (bench.folder / "made.py").write_text(f"def compute(x, z, table): return {expression}")
    batch = {**BATCH, "max_wait_ms": 5, "pad": {"x": 0}}
    module = {"inputs": INPUTS, "outputs": {"y": {"shape": shape}}, "batch": batch}
    inputs = {"x": {"shape": ["n", "length"]}, "z": {"shape": ["n", "width"]}, "table": {}}
    follows_rows = shape is None or (shape[:1] in (["n"], ["batch"]) and "n" not in shape[1:])
    try:
        modules = {"m": {"python": "made.py:compute", **module}}
        pipeline = bench.start(modules, mode="serial", inputs=inputs)
    except stagewise.ConfigError as error:
        assert "module 'm' cannot be batched" in str(error) and not follows_rows
        return
    assert ("module 'm' is not batched" in caplog.text) != follows_rows
    numbers = np.random.default_rng(0)
    tables = numbers.normal(size=(2, SIZE, SIZE))
    calls = [
        {
            "x": numbers.normal(size=(rows, numbers.integers(1, 6))),
            "z": numbers.normal(size=(rows, SIZE)),
            "table": tables[numbers.integers(2)],
        }
        for rows in numbers.integers(1, 3, 60)
    ]
    for call, result in zip(calls, pipeline.map(calls), strict=True):
        assert is_same(result["y"], eval(expression, dict(call)))
    counters = pipeline.stats()["stages"]["m"]
    assert (counters["tasks"] < counters["calls"]) == follows_rows
