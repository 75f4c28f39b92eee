"""Random operators draw fresh numbers in every ONNX session, unless the model has a seed."""

import os
import signal

import numpy as np
import onnx
import pytest
from support.backends import load
from support.behaviour import in_both_modes
from support.models import matmul_model, text_model, unary_model
from support.servers import worker_pids

from stagewise.backends import Call
from stagewise.executor.backends.onnx.runtime import library

X = np.ones((1, 128), np.float32)
GRAPH = "g (float[1, 128] x) => (float[1, 128] y) <float half = {0.5}, bool on = {1}> {\n%s\n}"
BODIES = [
    "y = RandomNormalLike(x)",
    "y = RandomUniformLike(x)",
    "y = RandomNormal<shape = [1, 128]>()",
    "y = RandomUniform<shape = [1, 128]>()",
    "p = Mul(x, half) y = Bernoulli(p)",
    "i = Multinomial<sample_size = 128>(x) y = Cast<to = 1>(i)",
    "y = Dropout(x, half, on)",
]
BRANCH = "b () => (float[1, 128] r) { r = RandomNormalLike(x) }"
IN_A_SUBGRAPH = f"""
s = ReduceMax<keepdims = 0>(x)
flag = Equal(s, s)
y = If(flag) <then_branch = {BRANCH}, else_branch = {BRANCH}>
"""


def all_differ(arrays):
    return len({array.tobytes() for array in arrays}) == len(arrays) > 1


def start(bench, body, **keys):
    """The random model, and one after it that may be fused with it."""
    text_model(bench.folder / "noise.onnx", GRAPH % body)
    unary_model(bench.folder / "neg.onnx", "Neg")
    modules = {
        "noise": {"onnx": "noise.onnx", "inputs": {"x": "inputs.x"}, "worker": "w"},
        "neg": {"onnx": "neg.onnx", "inputs": {"x": "noise.y"}, "worker": "w"},
    }
    outputs = {"noise": "noise.y", "neg": "neg.y"}
    return bench.start(modules, outputs, workers={"w": {}}, **keys)


def ask_in_turn(pipeline):
    return [pipeline.infer({"x": X}, outputs=names)["noise"] for names in [None, ["noise"]] * 2]


@pytest.mark.parametrize("body", BODIES)
def test_the_sessions_of_a_fused_module_draw_their_own(bench, body):
    first, second = (start(bench, body, mode="serial") for _ in range(2))
    assert all_differ(ask_in_turn(first) + ask_in_turn(second))


def test_so_does_a_replica_that_restarts(bench):
    pipeline = start(bench, BODIES[0])
    before = ask_in_turn(pipeline)
    os.kill(*worker_pids(pipeline), signal.SIGKILL)
    assert all_differ(before + ask_in_turn(pipeline))


def test_so_do_sessions_from_the_cache_and_after_set_params(tmp_path):
    weights = np.eye(128, 4096, dtype=np.float32)
    model = onnx.load(path := matmul_model(tmp_path / "m.onnx", weights))
    model.graph.node[0].output[0] = "product"
    model.graph.node.append(onnx.helper.make_node("RandomNormalLike", ["product"], ["y"]))
    onnx.save(model, path)
    loaded, lone = load("onnx", path), Call(("y",))
    lone.lone_threads = 2
    drawn = [loaded(x=X)["y"], loaded.instance.run({"x": X}, lone)["y"]]
    assert loaded.instance._lone.get(2)
    for _ in range(2):
        loaded.instance.set_params({"w": weights})
        drawn.append(loaded(x=X)["y"])
    assert all_differ(drawn)


def test_subgraphs_of_two_modules_draw_their_own(bench):
    text_model(bench.folder / "noise.onnx", GRAPH % IN_A_SUBGRAPH)
    modules = {
        "a": {"onnx": "noise.onnx", "inputs": {"x": "inputs.x"}},
        "b": {"onnx": "noise.onnx", "inputs": {"x": "a.y"}},
    }
    pipeline = bench.start(modules, {"a": "a.y", "b": "b.y"}, mode="serial")
    assert all_differ(list(pipeline.infer({"x": X}).values()))


@in_both_modes
def test_a_seed_gives_the_sequence_of_onnx_runtime(bench, mode):
    pipeline = start(bench, "y = RandomNormalLike<seed = 7.0>(x)", mode=mode)
    plain = library().InferenceSession(bench.folder / "noise.onnx")
    expected = [plain.run(None, {"x": X})[0] for _ in range(4)]
    np.testing.assert_array_equal(ask_in_turn(pipeline), expected)
