"""`batch.mask`: an ONNX model skips its padding, and gives the results that it gave before."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from support.encoders import FAMILIES, WORDS, encoder, random_masks
from support.examples import counters_of
from support.models import text_model

from stagewise import ConfigError, ModuleError
from stagewise.executor.backends.onnx.padding import cached
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.passes.lower import lower

INPUTS = {"ids": "inputs.ids", "mask": "inputs.mask"}
OUTPUTS = {"y": "m.y", "z": "m.z"}
BATCH = {"max_size": 8, "pad": {"ids": 0, "mask": 0}, "mask": "mask"}
# Makes a model large enough for the compile cache.
MANY_WORDS = 40_000
PADDED = {"ids": np.array([[5, 6, 7, 8]]), "mask": np.array([[1, 1, 0, 0]])}
LEAK = "h = MatMul(x, w) s = CumSum(h, at)"


def modules(path, **batch):
    return {"m": {"onnx": str(path), "inputs": INPUTS, "batch": BATCH | batch}}


def reasons(bench, modules, outputs=OUTPUTS):
    return lower(load_graph(bench.write(modules, outputs), mode="serial")).reasons


def original(path):
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: dict(zip("yz", session.run(None, inputs), strict=True))


def assert_same(found, expected, mask):
    np.testing.assert_allclose(found["y"][mask != 0], expected["y"][mask != 0], atol=1e-4)
    np.testing.assert_allclose(found["z"], expected["z"], atol=1e-4)


def skips(pipeline):
    """A position that is not computed repeats the one before it."""
    (y,) = pipeline.infer(PADDED)["y"]
    return np.array_equal(y[1], y[3])


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_the_originals_for_any_mask(bench, tmp_path, family):
    path, rng = encoder(tmp_path / "m.onnx", family), np.random.default_rng(1)
    (reason,) = reasons(bench, modules(path))
    assert reason.startswith("'m' skips its padding: ")
    assert "10 of 14 matrix products" in reason
    pipeline, plain = bench.start(modules(path), OUTPUTS, mode="serial"), original(path)
    assert skips(pipeline)
    for mask in random_masks(rng, 80):
        inputs = {"ids": rng.integers(0, WORDS, mask.shape), "mask": mask}
        assert_same(pipeline.infer(inputs), plain(inputs), mask)


@pytest.mark.parametrize(
    ("engine", "precision", "error"),
    [("openvino", "float32", 1e-3), ("onnxruntime", "int8", 0.1), ("openvino", "int8", 0.1)],
)
def test_a_converted_model_skips_its_padding_too(bench, tmp_path, engine, precision, error):
    path, rng = encoder(tmp_path / "m.onnx", "distilbert"), np.random.default_rng(1)
    converted = {"m": modules(path)["m"] | {"engine": engine, "precision": precision}}
    pipeline, plain = bench.start(converted, OUTPUTS, mode="serial"), original(path)
    assert skips(pipeline)
    for mask in random_masks(rng, 10):
        inputs = {"ids": rng.integers(0, WORDS, mask.shape), "mask": mask}
        found, expected = (run(inputs)["y"][mask != 0] for run in (pipeline.infer, plain))
        assert np.linalg.norm(found - expected) <= error * np.linalg.norm(expected)


def test_calls_of_very_different_lengths_are_joined(bench, tmp_path):
    path, rng = encoder(tmp_path / "m.onnx", "bert"), np.random.default_rng(2)
    lengths = [2, 30, 9, 17]
    calls = [{"ids": rng.integers(0, WORDS, (1, n)), "mask": np.ones((1, n), int)} for n in lengths]
    # The wait ends when the batch is full.
    pipeline = bench.start(modules(path, max_size=4, max_wait_ms=60_000), OUTPUTS, mode="serial")
    for inputs, ticket in zip(calls, [pipeline.run(inputs) for inputs in calls], strict=True):
        assert_same(pipeline.get_output(ticket), original(path)(inputs), inputs["mask"])
    assert counters_of(pipeline, "m")["tasks"] == 1


def test_a_nan_stays_in_its_row(bench, tmp_path):
    model = onnx.load(path := encoder(tmp_path / "m.onnx", "bert", words=MANY_WORDS))
    (table,) = (tensor for tensor in model.graph.initializer if tensor.name == "table")
    table.raw_data = table.raw_data[:-4] + np.float32("nan").tobytes()
    onnx.save(model, path)
    pipeline = bench.start(modules(path), OUTPUTS, mode="serial")
    assert skips(pipeline)
    y = pipeline.infer({"ids": [[-1] * 3, [1, 2, 3]], "mask": [[1, 1, 1], [0, 1, 0]]})["y"]
    assert np.isnan(y[0]).all()
    assert not np.isnan(y[1]).any()


@pytest.mark.parametrize(
    "pool",
    [
        "z = ReduceMean<axes = [1], keepdims = 0>(y)",
        "z = ReduceMax<axes = [1], keepdims = 0>(y)",
        "z = Gather<axis = 1>(y, one)",
        "end = Neg(one) z = Gather<axis = 1>(y, end)",
    ],
)
def test_a_model_that_reads_its_padding_runs_as_it_is(bench, tmp_path, pool):
    path = encoder(tmp_path / "m.onnx", "bert", pool=pool)
    assert reasons(bench, modules(path), {"y": "m.y"}) == (
        "'m' computes on its padding: padded positions affect its output 'z'",
    )
    graph = load_graph(bench.write(modules(path), OUTPUTS), mode="serial")
    assert graph.modules["m"].batch is None
    assert "not batched: padded positions affect its output 'z'" in graph.serious_warnings[0]
    found = bench.start(modules(path), OUTPUTS, mode="serial").infer(PADDED)
    assert_same(found, original(path)(PADDED), np.ones((1, 4)))


@pytest.mark.parametrize(
    ("opset", "mask", "body", "reason"),
    [
        (18, "n, t", "y = Neg(x)", "no dense layer is seen to work on the positions of 'mask'"),
        (18, "n, u", "y = MatMul(x, w)", "no dense layer is seen"),
        (18, "n, t", "e = Hardmax<axis = 0>(x) y = MatMul(e, w)", "Hardmax node 'e'"),
        (18, "n, t", "h = MatMul(x, w) y = CumSum(h, at)", "padded positions affect its output"),
        (18, "n, t", "h = MatMul(x, w) y = Softmax<axis = 1>(h)", "padded positions affect"),
        (18, "n, t", f"{LEAK} y = Mul(s, tiny)", "padded positions affect"),
        (18, "n, t", f"{LEAK} a = Abs(s) b = Neg(a) y = Log(b)", "an output has no finite value"),
        (18, "n, t", "h = MatMul(x, w) y = Gather<axis = 1>(h, far)", "made-up inputs: Gather"),
        (18, "n, 1, t", "y = MatMul(x, w)", "'mask' is not an input of numbers with the shape"),
        (10, "n, t", "y = MatMul(x, w)", "the model's opset is below 11"),
    ],
)
def test_the_plan_says_why_nothing_is_skipped(bench, tmp_path, opset, mask, body, reason):
    path = text_model(
        tmp_path / "m.onnx",
        f"""<ir_version: 10, opset_import: ["" : {opset}]>
        g (float[n, t, 2] x, float[{mask}] mask) => (y)
        <float[2, 2] w = {{1, 2, 3, 4}}, int64 at = {{1}}, int64 far = {{99}},
        float tiny = {{1e-7}}> {{ {body} }}""",
    )
    inputs, batch = {"x": "inputs.x", "mask": "inputs.mask"}, {"max_size": 1, "mask": "mask"}
    (said,) = reasons(bench, {"m": {"onnx": str(path), "inputs": inputs, "batch": batch}}, ["m.y"])
    assert said.startswith("'m' computes on its padding: ")
    assert reason in said


def test_another_kind_computes_on_its_padding(bench, tmp_path):
    (tmp_path / "f.py").write_text("def f(ids, mask): return ids")
    module = {"python": "f.py:f", "inputs": INPUTS, "outputs": ["y"], "batch": BATCH}
    assert reasons(bench, {"m": module}, ["m.y"]) == (
        "'m' computes on its padding: its kind cannot be rewritten",
    )


def test_a_pipelines_mask_goes_to_the_module_that_reads_it(bench, tmp_path):
    inner = {"onnx": str(encoder(tmp_path / "m.onnx", "bert")), "inputs": INPUTS}
    bench.write({"inner": inner}, {"y": "inner.y", "z": "inner.z"}, name="nested")
    (reason,) = reasons(bench, {"m": {"pipeline": "nested.yaml", "inputs": INPUTS, "batch": BATCH}})
    assert reason.startswith("'m/inner' skips its padding")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"mask": "masc"}, "has the mask 'masc', which is not one of its bound inputs"),
        ({"pad": {"ids": 0, "mask": 1}}, "pads 'mask', its mask, with another filler than 0"),
        ({"pad": {}, "shared": "mask"}, "has the mask 'mask', which is `shared`"),
    ],
)
def test_mistakes(bench, tmp_path, batch, message):
    with pytest.raises(ConfigError, match=message):
        reasons(bench, modules(encoder(tmp_path / "m.onnx", "bert"), **batch))


def test_an_input_longer_than_the_mask_is_not_cut_short(bench, tmp_path):
    (tmp_path / "f.py").write_text("def cut(mask): return mask[:, :3]")
    cut = {"python": "f.py:cut", "inputs": {"mask": "inputs.mask"}, "outputs": ["mask"]}
    model = modules(encoder(tmp_path / "m.onnx", "bert"))["m"]
    model["inputs"] = INPUTS | {"mask": "cut.mask"}
    with pytest.raises(ModuleError, match="ids must have the rows and positions of mask"):
        bench.start({"cut": cut, "m": model}, OUTPUTS, mode="serial").infer(PADDED)


def test_new_parameters_run_on_the_original(bench, tmp_path):
    path = encoder(tmp_path / "m.onnx", "bert")
    pipeline = bench.start(modules(path), OUTPUTS, mode="serial", params={"group": "m"})
    before = pipeline.infer(PADDED)["z"]
    pipeline.set_params("group", {"l0_bias": np.ones(8, np.float32)})
    assert not np.allclose(pipeline.infer(PADDED)["z"], before)
    assert not skips(pipeline)


@pytest.mark.parametrize("external", [False, True])
def test_a_large_model_is_examined_once(bench, tmp_path, cache_folder, monkeypatch, external):
    path = encoder(tmp_path / "m.onnx", "distilbert", words=MANY_WORDS, external=external)
    reasons(bench, modules(path))
    monkeypatch.delattr(cached, "_decide")
    # The compiled models are evicted, and the rewrite is made again from the decision.
    models = [model.parent for model in cache_folder.glob("*/model.onnx")]
    assert len(models) == 2
    for model in models:
        shutil.rmtree(model)
    pipeline = bench.start(modules(path), OUTPUTS, mode="serial")
    assert skips(pipeline)
    assert_same(pipeline.infer(PADDED), original(path)(PADDED), PADDED["mask"])
    unmasked = {"m": {"onnx": str(path), "inputs": INPUTS}}
    assert not skips(bench.start(unmasked, OUTPUTS, mode="serial"))
