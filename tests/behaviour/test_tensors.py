"""Tensors arrive exact, and nobody can change one that somebody else holds."""

import ml_dtypes
import numpy as np
import pytest
from support.behaviour import MODES, Bench, in_both_modes, module

import stagewise

LARGE = np.arange(300 * 200, dtype=np.float32).reshape(300, 200)
TENSORS = {
    "scalar": np.array(2.5),
    "bool": np.array(True),
    "empty": np.zeros((0, 3), np.int16),
    "transposed": LARGE[:3, :4].T,
    "large transposed": LARGE.T,
    "large sliced": LARGE[::-2, 1::2],
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "large broadcast": np.broadcast_to(np.arange(300), (300, 300)),
    "strings": np.array([["", "naïve 猫"], ["a\0", "\n"]], object),
    "string scalar": np.array("alone", object),
    "many strings": np.array([f"word {n}" * (n % 5) for n in range(9000)], object),
    "bytes": np.array([b"\0\xff\0", b""], object),
    "large bytes": np.array(bytes(range(256)) * 999, object),
    "float16": np.array([65504, -0.0, np.nan], np.float16),
    "bfloat16": np.array([3e38, 1.5], ml_dtypes.bfloat16),
    "large bfloat16": LARGE.astype(ml_dtypes.bfloat16).T,
    "uint64": np.array([2**64 - 1], np.uint64),
    "complex": np.array([1 + 2j], np.complex64),
    "50 MB": np.arange(50 << 17),
}


@pytest.fixture(scope="module", params=MODES)
def echo(request, tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("echo"))
    modules = {"a": module("identity", worker={}), "b": module("identity", {"x": "a.y"}, worker={})}
    yield bench.start(modules, {"y": "b.y", "straight": "inputs.x"}, mode=request.param)
    bench.close()


def assert_exact(actual, sent):
    assert (actual.dtype, actual.shape) == (sent.dtype, sent.shape)
    if sent.dtype == object:
        assert actual.tolist() == sent.tolist()
    else:
        assert actual.tobytes() == sent.tobytes()


@pytest.mark.parametrize("name", TENSORS)
def test_tensors_arrive_exact(echo, name):
    for actual in echo.infer({"x": TENSORS[name]}).values():
        assert_exact(actual, TENSORS[name])


def test_inputs_are_captured_and_results_never_change(echo):
    sent = LARGE.copy()
    ticket = echo.run({"x": sent})
    sent[...] = -1
    result = echo.get_output(ticket)
    result["straight"] += 1
    for _ in range(10):
        echo.infer({"x": sent})
    assert_exact(result["y"], LARGE)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": np.ones(2), "b": [1, 2]}, "'a' must be float32, but is float64"),
        ({"a": [1], "b": [1, 2]}, "axis 'n' is 1 in input 'a' but 2 in input 'b'"),
        ({"a": [[1]], "b": [1]}, r"must have shape \[n\], but has \[1, 1\]"),
        ({"a": [1], "b": [1.5]}, "'b' must be uint8"),
        ({"a": [1], "b": [300]}, "'b' must be uint8"),
        ({"a": [1e300], "b": [1]}, "too large for float32"),
        ({"a": ["1"], "b": [1]}, "must be float32, but is string"),
        ({"a": [[1], []], "b": [1]}, "'a' is not a tensor"),
        ({"a": [None], "b": [1]}, "must be float32"),
        ({"a": [1]}, "input 'b' .* is missing"),
        ({"a": [1], "bb": [1]}, "did you mean 'b'"),
        ([1], "must be a mapping"),
    ],
)
@pytest.mark.local_only
def test_inputs_that_do_not_fit_are_refused(bench, inputs, message):
    ports = {"a": {"dtype": "float32", "shape": ["n"]}, "b": {"dtype": "uint8", "shape": ["n"]}}
    modules = {"m": module("add", {"a": "inputs.a", "b": "inputs.b"})}
    pipeline = bench.start(modules, inputs=ports, mode="serial")
    with pytest.raises(stagewise.InputError, match=message):
        pipeline.run(inputs)
    assert_exact(pipeline.infer({"a": [1], "b": [2.0]})["y"], np.array([3], np.float32))


@in_both_modes
def test_inputs_are_read_only(bench, mode):
    modules = {
        "direct": module("overwrite", worker="w"),
        "made": module("scale", worker="w"),
        "within_a_task": module("overwrite", {"x": "made.y"}, worker="w"),
    }
    outputs = {"direct": "direct.y", "within": "within_a_task.y"}
    pipeline = bench.start(modules, outputs, workers={"w": {}}, mode=mode)
    for x in (LARGE, LARGE[0]):
        for output in outputs:
            with pytest.raises(stagewise.ModuleError, match="read-only"):
                pipeline.infer({"x": x}, outputs=[output])


@in_both_modes
@pytest.mark.local_only
def test_native_code_that_writes_to_an_input_is_told_to_copy(bench, mode):
    # With side effects, a call that ends its process is not tried again.
    once = {"side_effects": True}
    modules = {
        "direct": module("overwrite_from_c", worker="w", **once),
        "items": module("overwrite_items_from_c", {"x": "inputs.xs"}, worker="w", **once),
    }
    for name in modules:
        pipeline = bench.start(
            {name: modules[name]},
            {"y": f"{name}.y", "x": modules[name]["inputs"]["x"]},
            workers={"w": {}},
            mode=mode,
        )
        for x in (np.ones(1, np.uint8), LARGE[0], LARGE):
            with pytest.raises(stagewise.ModuleError, match=f"'{name}'.*copy it first"):
                pipeline.infer({"x": x} if name == "direct" else {"xs": [x, x]})


@in_both_modes
def test_native_code_cannot_change_what_a_later_step_reads(bench, mode):
    modules = {
        "made": module("scale", worker="w"),
        "writer": module("overwrite_from_c", {"x": "made.y"}, worker="w"),
        "reader": module("total", {"x": "made.y", "after": "writer.y"}, worker="w"),
    }
    pipeline = bench.start(modules, workers={"w": {}}, mode=mode)
    for x in (LARGE[0], LARGE):
        with pytest.raises(stagewise.ModuleError, match=r"'writer'.*copy it first"):
            pipeline.infer({"x": x})


class Lazy:
    """As a variable of a netCDF file."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


MASKED = np.ma.masked_less([1.0, -1.0], 0)


@pytest.mark.parametrize(
    "value",
    [MASKED, [MASKED], [[1.0, 2.0], MASKED], ([MASKED.data], [MASKED]), list(MASKED), Lazy()],
    ids=["alone", "sequence", "after a literal", "nested", "its elements", "behind __array__"],
)
def test_a_masked_input_is_refused(echo, value):
    with pytest.raises(stagewise.InputError, match=r"input 'x'.* a masked array"):
        echo.infer({"x": value})


@pytest.mark.local_only
def test_a_masked_output_is_refused(bench):
    pipeline = bench.start({"m": module("masked")}, mode="serial")
    with pytest.raises(stagewise.ModuleError, match=r"'m'.*output 'y' is a masked array"):
        pipeline.infer({"x": [1, -1]})


def test_a_list_that_holds_itself_is_refused(echo):
    endless = [1]
    endless.append(endless)
    with pytest.raises(stagewise.InputError, match="nested too deeply"):
        echo.infer({"x": endless})


@in_both_modes
@pytest.mark.parametrize("keeper_worker", ["w", {}], ids=["same task", "another process"])
def test_an_array_that_a_module_keeps_never_changes(bench, mode, keeper_worker):
    modules = {
        "recycler": module("Recycler", worker="w"),
        "keeper": module("Keeper", {"x": "recycler.y"}, worker=keeper_worker),
    }
    pipeline = bench.start(modules, workers={"w": {}}, mode=mode)
    for number in range(8):
        assert_exact(pipeline.infer({"x": LARGE + number})["y"], LARGE)


@pytest.mark.local_only
def test_an_output_is_checked_against_its_declaration(bench):
    declared = {"y": {"dtype": "float32"}}
    pipeline = bench.start({"m": module("identity", outputs=declared)}, mode="serial")
    with pytest.raises(stagewise.ModuleError, match=r"'m'.*'y' must be float32, but is int64"):
        pipeline.infer({"x": [1]})


@in_both_modes
def test_unchecked_outputs_may_stray_or_be_left_out(bench, mode):
    declared = {name: {"dtype": "float32", "shape": [2]} for name in "yz"}
    (bench.folder / "stray.py").write_text("def stray(x):\n    return {'y': x}\n")
    stray = module("", python="stray.py:stray", outputs=declared, check_outputs=False)
    pipeline = bench.start({"a": stray}, {"y": "a.y", "z": "a.z"}, mode=mode)
    assert pipeline.describe()["outputs"]["y"]["dtype"] == "float32"
    for name in ("strings", "50 MB"):
        outputs = pipeline.infer({"x": TENSORS[name]})
        assert list(outputs) == ["y"]
        np.testing.assert_array_equal(outputs["y"], TENSORS[name], strict=True)
