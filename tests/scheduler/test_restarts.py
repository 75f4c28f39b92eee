"""Slow matters, on the simulation's clock."""

import numpy as np
import pytest
from support.behaviour import module
from support.simulation import world_of

from stagewise import UnavailableError


@pytest.fixture
def world(bench):
    world = world_of(bench.write({"m": module("Shift", args=bench.args, worker={})}))
    # Old enough that its death does not count as a failed start.
    world.wait(10)
    return world


def only_replica(world):
    (replica,) = world.replicas.values()
    return replica


def test_a_restart_that_hangs_fails_the_requests_that_wait_for_it(world):
    world.kill(only_replica(world))
    world.submit("waits", {"x": np.array(1)}, ["y"])
    world.wait(59)
    assert not only_replica(world).is_killed
    world.wait(1)
    assert only_replica(world).is_killed
    world.kill(only_replica(world))
    assert isinstance(world.outcomes["waits"].error, UnavailableError)
    assert "did not load within 60 s" in world.machine.problem
    world.settle()
    assert world.machine.problem is None


def test_failed_starts_back_off(bench, world):
    (bench.folder / "broken").touch()
    world.kill(only_replica(world))
    delays = []
    for _ in range(9):
        only_replica(world).step()
        world.kill(only_replica(world))
        delays.append(round(world.machine.wake_at() - world.now, 3))
        world.wait(delays[-1] + 1e-6)
    assert delays == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    assert "weights are gone" in world.machine.problem


def test_a_replica_that_keeps_dying_as_soon_as_it_is_ready_is_a_problem(world):
    problems = []
    world.kill(only_replica(world))
    for _ in range(5):
        world.settle()
        world.kill(only_replica(world))
        problems.append(world.machine.problem)
    assert problems[:4] == [None] * 4
    assert "just after it loaded" in problems[4]


def test_a_change_of_parameters_that_hangs_fails_and_lets_requests_go_on(world):
    world.set_params("m", by=5)
    world.submit("later", {"x": np.array(1)}, ["y"])
    world.wait(60)
    world.settle()
    assert "did not take its parameters within 60 s" in str(world.param_answers[0])
    assert world.fetch("later") == {"y": 1}


def test_requests_that_wait_to_enter_a_nested_pipeline_hear_of_its_lost_state(bench):
    bench.write({"count": module("Counter", args=bench.args, stateful=True, worker={})}, name="in")
    nested = {"pipeline": "in.yaml", "inputs": {"x": "inputs.x"}, "when": "inputs.go"}
    world = world_of(bench.write({"nested": nested}))
    for ticket in "abc":
        world.submit(ticket, {"x": np.array(1), "go": np.array(True)}, ["y"])
    world.kill(only_replica(world))
    assert ["state is lost" in str(world.outcomes[t].error) for t in "abc"] == [True] * 3
