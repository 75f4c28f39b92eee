"""Calls are joined, and nobody can tell from the results."""

import json

import numpy as np
import pytest
from support.behaviour import in_both_modes, module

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
