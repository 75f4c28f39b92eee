"""Slow matters, on the simulation's clock."""

import numpy as np
import pytest
from support.behaviour import module
from support.simulation import World

from stagewise import UnavailableError
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.storage import separate_storage


@pytest.fixture
def world(bench):
    path = bench.write({"m": module("Shift", args=bench.args, worker={})})
    world = World(separate_storage(lower(load_graph(path, mode="serial"))))
    world.settle()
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
