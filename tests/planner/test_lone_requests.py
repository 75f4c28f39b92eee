"""A request that is alone borrows the cores of idle replicas."""

import os

import numpy as np
import pytest
from support.models import matmul_model

from stagewise.executor.planning import planner as planning

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (600, 600)).astype(np.float32)
X = np.ones((64, 600), np.float32)


@pytest.fixture
def start(bench, monkeypatch):
    monkeypatch.setattr(planning, "cpu_budget", lambda: 2)
    matmul_model(bench.folder / "m.onnx", WEIGHTS)

    def start(**worker):
        module = {"onnx": "m.onnx", "inputs": {"x": "inputs.x"}, "worker": worker}
        return bench.start({"m": module}, params={"weights": "m"})

    return start


def threads_added_by_a_lone_request(pipeline):
    def count():
        pids = pipeline.stats()["workers"]["m"]["pids"]
        return sum(len(os.listdir(f"/proc/{pid}/task")) for pid in pids)

    before = count()
    assert np.array_equal(pipeline.infer({"x": X})["y"], X @ WEIGHTS)
    return count() - before


def test_it_gets_a_wider_session_until_the_parameters_change(start):
    pipeline = start(replicas=2)
    assert threads_added_by_a_lone_request(pipeline) == 1
    pipeline.set_params("weights", {"w": -WEIGHTS})
    assert np.array_equal(pipeline.infer({"x": X})["y"], -X @ WEIGHTS)


def test_threads_that_the_file_gives_are_kept(start):
    assert threads_added_by_a_lone_request(start(replicas=2, threads=1)) == 0
