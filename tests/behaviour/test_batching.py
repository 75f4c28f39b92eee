"""Calls are joined, and nobody can tell from the results."""

import json

import numpy as np
import pytest
from support.behaviour import MODES, in_both_modes, module
from support.models import text_model
from support.waiting import wait_until

import stagewise

RAGGED = {"x": {"dtype": "int64", "shape": ["n", "length"]}}


def start(bench, batch, mode="parallel", inputs=None, **keys):
    modules = {"m": module("batched", args=bench.args, batch=batch, **{"worker": {}, **keys})}
    return bench.start(modules, mode=mode, inputs=inputs or ["x"])


def run_behind_a_held_call(bench, pipeline, arrays):
    bench.hold(pipeline, [[-1]])
    tickets = [pipeline.run({"x": array}) for array in arrays]
    bench.open_gate()
    return tickets


def check(pipeline, tickets, arrays):
    for ticket, array in zip(tickets, arrays, strict=True):
        assert np.array_equal(pipeline.get_output(ticket)["y"], array + 1)


def shapes(bench):
    return [tuple(json.loads(line)) for line in bench.lines("shapes")]


@in_both_modes
def test_waiting_calls_are_joined_up_to_max_size_rows(bench, mode):
    pipeline = start(bench, {"max_size": 8}, mode)
    sizes = [(2, 5000), (3, 5000), (1, 7), (9, 5000), (3, 5000), (1, 5000)]
    arrays = [np.full(size, number) for number, size in enumerate(sizes)]
    check(pipeline, run_behind_a_held_call(bench, pipeline, arrays), arrays)
    assert shapes(bench) == [(1, 1), (8, 5000), (1, 7), (9, 5000), (1, 5000)]


@in_both_modes
def test_one_bad_call_does_not_fail_its_neighbours(bench, mode):
    pipeline = start(bench, {"max_size": 8}, mode)
    arrays = [np.array([[number]]) for number in (1, 13, 2)]
    first, bad, last = run_behind_a_held_call(bench, pipeline, arrays)
    check(pipeline, [first, last], arrays[::2])
    with pytest.raises(stagewise.ModuleError, match="unlucky"):
        pipeline.get_output(bad)
    assert shapes(bench)[1:] == [(3, 1), (1, 1), (1, 1), (1, 1)]


@in_both_modes
def test_padding_groups_similar_lengths_and_is_trimmed_back(bench, mode):
    outputs = {"y": RAGGED["x"]}
    pipeline = start(bench, {"max_size": 8, "pad": {"x": 0}}, mode, RAGGED, outputs=outputs)
    arrays = [np.full((1, length), 1) for length in (20, 500, 22, 480, 21)]
    check(pipeline, run_behind_a_held_call(bench, pipeline, arrays), arrays)
    assert shapes(bench)[1:] == [(3, 22), (2, 500)]


def test_padding_that_cannot_be_traced_never_reaches_a_result(bench):
    pipeline = start(bench, {"max_size": 8, "pad": {"x": 0}}, inputs=RAGGED)
    arrays = [np.full((1, length), 1) for length in (20, 22)]
    check(pipeline, run_behind_a_held_call(bench, pipeline, arrays), arrays)


def test_a_full_batch_is_shared_among_idle_replicas(bench):
    pipeline = start(bench, {"max_size": 8, "max_wait_ms": 600_000}, worker={"replicas": 2})
    arrays = [np.array([[number]]) for number in range(8)]
    check(pipeline, [pipeline.run({"x": array}) for array in arrays], arrays)
    assert shapes(bench) == [(4, 1), (4, 1)]


def test_a_batch_that_does_not_fill_runs_after_max_wait(bench):
    pipeline = start(bench, {"max_size": 8, "max_wait_ms": 30})
    assert pipeline.infer({"x": [[1]]})["y"].tolist() == [[2]]
    assert pipeline.stats()["stages"]["m"]["queue_s"] >= 0.03


def test_calls_with_different_scalars_are_not_joined(bench):
    inputs, batch = {"x": "inputs.x", "by": "inputs.by"}, {"max_size": 4, "max_wait_ms": 300}
    pipeline = bench.start({"m": module("scale", inputs, batch=batch, worker={})})
    results = pipeline.map({"x": [1], "by": by} for by in (2, 3, 2, 3))
    assert [result["y"].tolist() for result in results] == [[2], [3], [2], [3]]


def test_an_axis_name_that_no_input_has_hides_no_padding(bench):
    outputs = {"y": {"shape": ["n", "other"]}}
    pipeline = start(bench, {"max_size": 8, "pad": {"x": 0}}, inputs=RAGGED, outputs=outputs)
    arrays = [np.full((1, length), 1) for length in (20, 22)]
    check(pipeline, run_behind_a_held_call(bench, pipeline, arrays), arrays)


def test_an_output_with_rows_on_two_axes_cannot_be_batched(bench):
    with pytest.raises(stagewise.ConfigError, match="rows on another axis"):
        start(bench, {"max_size": 8}, inputs=RAGGED, outputs={"y": {"shape": ["n", "n"]}})


def test_a_cancelled_call_leaves_the_batch_that_it_would_have_joined(bench):
    pipeline = start(bench, {"max_size": 2}, side_effects=True)
    bench.hold(pipeline, [[-1]])
    cancelled, kept = pipeline.run({"x": [[1]]}), pipeline.run({"x": [[2]]})
    pipeline.cancel(cancelled)
    bench.open_gate()
    pipeline.get_output(kept)
    assert bench.lines() == ["-1", "2"]


def write_stage(bench, parameters, result):
    """A gated module that notes its input's shape."""
    (bench.folder / "made.py").write_text(
        "import numpy as np\nfrom stages import batched\n"
        f"def compute({parameters}, folder):\n    batched(x, folder)\n    return {result}\n"
    )
    inputs = {name: f"inputs.{name}" for name in parameters.split(", ")}
    return {"python": "made.py:compute", "args": bench.args, "inputs": inputs, "outputs": ["y"]}


def results_behind(bench, pipeline, held, requests):
    pipeline.run(held)
    wait_until(bench.lines)
    tickets = [pipeline.run(request) for request in requests]
    bench.open_gate()
    return [pipeline.get_output(ticket)["y"] for ticket in tickets]


@in_both_modes
@pytest.mark.parametrize("size", [3, 100_000])
def test_calls_are_joined_only_where_a_shared_input_is_equal(bench, mode, size):
    stage = write_stage(bench, "x, table", "x * table[-1] + len(table)")
    batch = {"max_size": 8, "shared": ["table"]}
    pipeline = bench.start({"m": {**stage, "batch": batch, "side_effects": True}}, mode=mode)
    lasts = [2, 3, 2, 3, 2]
    requests = [
        {"x": [[number]], "table": np.append(np.full(size - 1, np.nan), last)}
        for number, last in enumerate(lasts)
    ]
    results = results_behind(bench, pipeline, {"x": [[-1]], "table": [0]}, requests)
    assert [y.tolist() for y in results] == [[[x * last + size]] for x, last in enumerate(lasts)]
    assert shapes(bench)[1:] == [(3, 1), (2, 1)]
    assert pipeline.stats()["stages"]["m"]["calls"] == 6


def test_a_stateful_module_keeps_its_order_when_shared_inputs_differ(bench):
    stage = write_stage(bench, "x, table", "x")
    batch = {"max_size": 8, "shared": ["table"]}
    pipeline = bench.start({"m": {**stage, "batch": batch, "stateful": True}})
    requests = [{"x": [[x]], "table": np.full(9000, last)} for x, last in enumerate([2, 2, 3, 2])]
    results_behind(bench, pipeline, {"x": [[-1]], "table": [0]}, requests)
    assert bench.lines() == ["-1", "0", "2", "3"]
    assert shapes(bench)[1:] == [(2, 1), (1, 1), (1, 1)]


def test_a_shared_input_may_be_a_sequence_of_texts(bench):
    stage = write_stage(bench, "x, labels", "x + labels[1][0].count('b')")
    modules = {"m": {**stage, "batch": {"max_size": 8, "shared": ["labels"]}}}
    pipeline = bench.start(
        modules, inputs={"x": {}, "labels": {"dtype": "string", "sequence": True}}
    )
    requests = [{"x": [[0]], "labels": [["a" * 50_000], [word]]} for word in ("ab", "bb", "ab")]
    results = results_behind(bench, pipeline, {"x": [[-1]], "labels": [["a"], ["a"]]}, requests)
    assert [y.item() for y in results] == [1, 2, 1]
    assert shapes(bench)[1:] == [(2, 1), (1, 1)]


@in_both_modes
def test_a_module_that_was_seen_to_give_other_rows_is_no_longer_batched(bench, mode):
    stage = write_stage(bench, "x", "x[x > 0]")
    pipeline = bench.start({"m": {**stage, "batch": {"max_size": 2}}}, mode=mode)
    results = results_behind(bench, pipeline, {"x": [[-1]]}, [{"x": [[7, 8]]}, {"x": [[0, 0]]}])
    assert [y.tolist() for y in results] == [[7, 8], []]


@pytest.mark.parametrize(
    ("result", "shape"),
    [
        ("x", ["n", "length", "width"]),
        ("x.sum(1)", ["n", "width"]),
        ("np.tile(x[:, :, :1], 4)", ["n", "length", "hidden"]),
        ("np.tile(x.sum((1, 2))[:, None], 4)", ["n", -1]),
    ],
)
def test_a_padded_length_may_equal_another_axis(bench, result, shape):
    batch = {"max_size": 8, "max_wait_ms": 1, "pad": {"x": 0}}
    keys = {"batch": batch, "outputs": {"y": {"shape": shape}}}
    inputs = {"x": {"shape": ["n", "length", "width"]}}
    modules = {"m": write_stage(bench, "x", result) | keys}
    pipeline = bench.start(modules, mode=MODES[-1], inputs=inputs)
    arrays = [np.arange(length * 4).reshape(1, length, 4) % 7 for length in (3, 4)]
    results = results_behind(bench, pipeline, {"x": [[[-1]]]}, [{"x": x} for x in arrays])
    for x, y in zip(arrays, results, strict=True):
        assert np.array_equal(y, eval(result, {"np": np, "x": x}))
    assert shapes(bench)[1:] == [(2, 4, 4)]


@pytest.mark.parametrize(
    "sizes",
    [
        [((1, 1, 1), (1, 1)), ((1, 0, 50_000_000), (1, 1))],
        [((1, 1, 3000), (1, 1)), ((1, 3000, 1), (1, 1))],
        [((1, 1, 3000), (1, 1)), ((1, 1, 3000), (1, 3000))],
    ],
)
def test_calls_are_not_joined_where_padding_would_dwarf_one(bench, sizes):
    (bench.folder / "made.py").write_text(
        "from stages import note\n"
        "def compute(x, z, folder):\n    note(folder, 'shapes', list(x.shape))\n    return z[:, 0]"
    )
    batch = {"max_size": 2, "max_wait_ms": 100, "pad": {"x": 0, "z": 0}}
    stage = module("", {"x": "inputs.x", "z": "inputs.z"}, args=bench.args, batch=batch)
    pipeline = bench.start({"m": stage | {"python": "made.py:compute"}}, mode=MODES[-1])
    results = pipeline.map({"x": np.ones(x), "z": np.ones(z)} for x, z in sizes)
    assert [result["y"].tolist() for result in results] == [[1], [1]]
    assert shapes(bench) == [x for x, _ in sizes]


def test_an_output_is_not_trimmed_by_a_name_that_its_model_gets_wrong(bench):
    graph = "g (float[n, length, width] x) => (float[n, length] y) <int64[1] one = {1}>"
    text_model(bench.folder / "m.onnx", graph + "{ y = ReduceSum<keepdims = 0>(x, one) }")
    batch = {"max_size": 2, "max_wait_ms": 60_000, "pad": {"x": 0}}
    modules = {"m": {"onnx": "m.onnx", "inputs": {"x": "inputs.x"}, "batch": batch}}
    pipeline = bench.start(modules, mode=MODES[-1])
    results = pipeline.map({"x": np.ones((1, length, 4), np.float32)} for length in (3, 4))
    assert [result["y"].tolist() for result in results] == [[[3] * 4], [[4] * 4]]
    assert pipeline.stats()["stages"]["m"]["tasks"] == 1
