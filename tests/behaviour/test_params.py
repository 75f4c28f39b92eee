"""`set_params`: between two requests, in all replicas or none, and for good."""

import os
import signal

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


def test_a_change_that_one_replica_refuses_is_undone_in_all(bench):
    pipeline = start_shift(bench)
    pipeline.set_params("group", {"by": 5})
    with pytest.raises(stagewise.ModuleError, match="FileExistsError"):
        pipeline.set_params("group", {"by": 13})
    wait_until(lambda: pipeline.stats()["workers"]["shift"]["ready"] == 2)
    assert shifts(pipeline) == {5}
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
