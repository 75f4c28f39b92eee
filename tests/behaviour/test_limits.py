"""Whatever a request can make grow has a limit, and past it the refusal is clear."""

import numpy as np
import pytest
from support.behaviour import in_both_modes, module

import stagewise


@in_both_modes
def test_too_many_items_or_an_impossible_shape_is_refused(bench, mode):
    outputs = {"y": {"dtype": "float32", "shape": ["n", "m", "m"]}}
    pipeline = bench.start(
        {"m": module("square", for_each=["x"], outputs=outputs)},
        inputs={"x": {"dtype": "float32", "shape": ["n", "m"]}},
        mode=mode,
    )
    with pytest.raises(stagewise.InputError, match=r"1,000,000,000,000,000 items.*is 1,000,000"):
        pipeline.infer({"x": np.zeros((10**15, 0), np.float32)})
    with pytest.raises(stagewise.ModuleError, match="shape overflows"):
        pipeline.infer({"x": np.zeros((0, 10**12), np.float32)})
    assert pipeline.infer({"x": [[1, 2]]})["y"].tolist() == [[[1, 2], [2, 4]]]


def test_each_element_of_a_sequence_counts(bench):
    pipeline = bench.start({"m": module("identity")}, limits={"max_memory_mb": 1})
    empty = np.zeros(0, np.float32)
    with pytest.raises(stagewise.OverloadedError, match="max_memory_mb"):
        pipeline.infer({"x": [empty] * 5000})
    with pytest.raises(stagewise.InputError, match="1,000,001 elements; the limit is 1,000,000"):
        pipeline.infer({"x": [empty] * 1_000_001})
    assert len(pipeline.infer({"x": [empty] * 1000})["y"]) == 1000


@pytest.mark.local_only
def test_an_output_larger_than_any_memory_fails_alone(bench):
    pipeline = bench.start({"m": module("broadcast")})
    with pytest.raises(stagewise.ModuleError, match="the limit is 128"):
        pipeline.infer({"x": 10**15})
    assert pipeline.infer({"x": 100_000})["y"].sum() == 100_000


@in_both_modes
def test_a_huge_for_each_that_calls_nothing_lets_its_deadline_and_others_run(bench, mode):
    bench.write({"never": module("identity", when="inputs.go")}, name="inner")
    nested = {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x", "go": "inputs.go"}}
    pipeline = bench.start({"nested": {**nested, "for_each": ["x"]}}, mode=mode)
    huge = {"x": np.zeros(1_000_000, np.int8), "go": False}
    with pytest.raises(stagewise.DeadlineError):
        pipeline.infer(huge, deadline=0.1)
    ticket = pipeline.run(huge)
    assert pipeline.infer({"x": [7], "go": True})["y"] == [7]
    assert pipeline.stats()["requests"]["running"] == 1
    pipeline.cancel(ticket)


@in_both_modes
@pytest.mark.parametrize("made_by", ["inputs.mask", "mask.y", "rows.y"])
def test_when_reads_the_rows_of_a_mask_of_any_size(bench, mode, made_by):
    bench.write({"keep": module("identity", when="inputs.go")}, name="inner")
    modules = {
        "mask": module("identity", {"x": "inputs.mask"}),
        "rows": module("flatten", {"x": "inputs.blocks"}, for_each=["x"]),
        "nested": {
            "pipeline": "inner.yaml",
            "inputs": {"x": "inputs.x", "go": made_by},
            "for_each": ["x", "go"],
        },
    }
    x = np.arange(32_770)
    mask = x % 10_000 == 1
    result = bench.start(modules, mode=mode).infer(
        {"x": x, "mask": mask, "blocks": mask.reshape(2, -1)}
    )
    assert result["y"].tolist() == [1, 10_001, 20_001, 30_001]


@in_both_modes
def test_a_large_input_is_copied_before_run_returns_and_keeps_its_order(bench, mode):
    pipeline = bench.start({"m": module("Counter", args=bench.args, stateful=True)}, mode=mode)
    x = np.full(20 << 20, 1, np.int8)
    pipeline.run({"x": x})
    x[:] = 9
    assert pipeline.infer({"x": 2})["y"].tolist() == [1, 2]
