"""`set_params`: between two requests, in all replicas or none, and for good."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.behaviour import in_both_modes, module
from support.models import add_model
from support.waiting import wait_until

import stagewise


def start_shift(bench, mode="parallel"):
    modules = {
        "before": module("identity", worker={}),
        "shift": module("Shift", {"x": "before.y"}, args=bench.args, worker={"replicas": 2}),
    }
    return bench.start(modules, params={"group": "shift"}, mode=mode)


def shifts(pipeline):
    return {int(result["y"]) for result in pipeline.map([{"x": 0}] * 30)}


@in_both_modes
def test_earlier_requests_see_the_old_values_and_later_ones_the_new(bench, mode):
    pipeline = start_shift(bench, mode)
    earlier = [pipeline.run({"x": 0}) for _ in range(40)]
    pipeline.set_params("group", {"by": 5})
    assert shifts(pipeline) == {5}
    assert {int(pipeline.get_output(ticket)["y"]) for ticket in earlier} == {0}


def test_a_change_that_one_replica_refuses_is_undone_in_all(bench, caplog):
    pipeline = start_shift(bench)
    pipeline.set_params("group", {"by": 5})
    with pytest.raises(stagewise.ModuleError, match="FileExistsError"):
        pipeline.set_params("group", {"by": 13})
    wait_until(lambda: pipeline.stats()["workers"]["shift"]["ready"] == 2)
    assert shifts(pipeline) == {5}
    assert "`set_params` that failed" in caplog.text and "lack of memory" not in caplog.text
    with pytest.raises(stagewise.InputError, match="did you mean 'group'"):
        pipeline.set_params("grup", {"by": 1})


@pytest.mark.local_only
def test_initializers_are_set_and_survive_a_restart(bench):
    add_model(bench.folder / "add.onnx", np.ones(2))
    modules = {
        "a": {"onnx": "add.onnx", "inputs": {"x": "inputs.x"}, "worker": "w"},
        "b": {"onnx": "add.onnx", "inputs": {"x": "a.y"}, "worker": "w"},
    }
    pipeline = bench.start(modules, params={"second": "b"}, workers={"w": {}})
    pipeline.set_params("second", {"w": np.array([10, 20], np.float32)})
    for wrong in ({"v": np.ones(2, np.float32)}, {"w": np.ones(2)}, {"w": np.ones(3, np.float32)}):
        with pytest.raises(stagewise.InputError):
            pipeline.set_params("second", wrong)
    assert pipeline.infer({"x": [0, 0]})["y"].tolist() == [11, 21]
    os.kill(pipeline.stats()["workers"]["w"]["pids"][0], signal.SIGKILL)
    assert pipeline.infer({"x": [0, 0]})["y"].tolist() == [11, 21]
    assert pipeline.stats()["workers"]["w"]["restarts"] == 1


@pytest.mark.local_only
@pytest.mark.parametrize(("incremental", "after"), [(True, [1, 2, 3]), (False, [3])])
def test_a_new_replica_gets_every_incremental_change_in_order(bench, incremental, after):
    pipeline = bench.start({"m": module("Index", worker={})}, params={"index": "m"})
    for row in (1, 2, 3):
        pipeline.set_params("index", {"rows": [row]}, incremental=incremental)
    assert pipeline.infer({"x": 0})["y"].tolist() == [1, 2, 3]
    os.kill(pipeline.stats()["workers"]["m"]["pids"][0], signal.SIGKILL)
    assert pipeline.infer({"x": 0})["y"].tolist() == after


def test_incremental_changes_count_against_the_memory_limit(bench):
    limits = {"max_memory_mb": 1}
    pipeline = bench.start({"m": module("Index")}, params={"index": "m"}, limits=limits)
    rows = {"rows": np.ones(600_000, np.int8)}
    pipeline.set_params("index", rows, incremental=True)
    with pytest.raises(stagewise.OverloadedError, match="incremental changes of module 'm'"):
        pipeline.set_params("index", rows, incremental=True)
    assert len(pipeline.infer({"x": 0})["y"]) == 600_000


@pytest.mark.parametrize("shares_a_worker", [False, True])
def test_only_requests_that_need_the_module_wait_for_a_change(bench, shares_a_worker):
    modules = {
        "slow": module("gated", args=bench.args, worker="w"),
        "shift": module(
            "Shift", {"x": "slow.y"}, args=bench.args, worker="w" if shares_a_worker else {}
        ),
        "other": module("identity", worker="w"),
    }
    outputs, workers = {"y": "shift.y", "z": "other.y"}, {"w": {"replicas": 2}}
    pipeline = bench.start(modules, outputs, params={"group": "shift"}, workers=workers)
    earlier = bench.hold(pipeline)
    with ThreadPoolExecutor(1) as thread:
        try:
            change = thread.submit(pipeline.set_params, "group", {"by": 5})
            wait_until(lambda: pipeline._engine._changes)
            later = pipeline.run({"x": 1})
            assert pipeline.infer({"x": 2}, outputs=["z"]) == {"z": 2}
            assert not change.done()
        finally:
            bench.open_gate()
    assert [pipeline.get_output(ticket)["y"] for ticket in (earlier, later)] == [-1, 6]
