"""Tasks that wait at a busy replica, on the simulation's clock."""

import numpy as np
from support.behaviour import module
from support.models import add_model
from support.simulation import world_of

from stagewise.scheduler.machine.events import Died
from stagewise.scheduler.machine.messages import RunTask


def warm_world(bench, **keys):
    """Two replicas of a module that has been quick so far."""
    world = world_of(bench.write({"m": module("identity", worker={"replicas": 2}, **keys)}))
    (stage,) = world.machine.workers["m"].stages
    stage.typical_s = 0.0
    for number in range(6):
        world.submit(str(number), {"x": np.array(number)}, ["y"])
    return world


def drain(world, replica):
    while replica.orders:
        replica.step()
        world.hear(replica)


def test_brief_calls_reach_their_replicas_together(bench):
    world = warm_world(bench)
    assert [len(replica.orders) for replica in world.replicas.values()] == [3, 3]


def test_calls_behind_one_that_turns_out_slow_go_to_another_replica(bench):
    world = warm_world(bench)
    slow, other = world.replicas.values()
    drain(world, other)
    world.wait(0.011)
    world.submit("later", {"x": np.array(6)}, ["y"])
    drain(world, other)
    assert {"1", "2", "3", "4", "5", "later"} <= world.outcomes.keys()
    assert "0" not in world.outcomes
    assert [o.task in slow.revoked for o in slow.orders] == [False, True, True]
    world.settle()
    assert [world.fetch(str(number))["y"] for number in range(6)] == [*range(6)]
    assert world.machine.stage_stats()["m"]["calls"] == 7


def test_a_call_with_side_effects_never_waits_where_it_could_be_taken_back(bench):
    world = warm_world(bench, side_effects=True)
    orders = [order for replica in world.replicas.values() for order in replica.orders]
    assert [type(order) for order in orders] == [RunTask] * 2


def test_a_death_is_blamed_on_the_task_reached_and_not_on_reports_held_back(bench):
    add_model(bench.folder / "add.onnx", 1.0, shape=[1])
    model = {"onnx": "add.onnx", "inputs": {"x": "inputs.x"}, "worker": {}}
    world = world_of(bench.write({"m": model}))
    world.wait(10)
    world.machine.workers["m"].stages[0].typical_s = 0.0
    for ticket in ("before", "poison", "after"):
        world.submit(ticket, {"x": np.zeros(1, np.float32)}, ["y"])
    for _ in range(3):
        (replica,) = world.replicas.values()
        assert [order.is_brief for order in replica.orders] == [True] * 3
        del world.replicas[replica.id]
        world.handle(Died(replica.id, "crashed", task=replica.orders[1].task))
        (successor,) = world.replicas.values()
        successor.step()
        world.hear(successor)
    world.settle()
    assert "tried 3 times" in str(world.outcomes["poison"].error)
    assert [world.fetch(ticket)["y"] for ticket in ("before", "after")] == [1, 1]


def test_brief_calls_do_not_starve_one_that_needs_an_idle_replica(bench):
    modules = {
        "brief": module("identity", worker="w"),
        "effect": module("identity", worker="w", side_effects=True, when="inputs.act"),
    }
    world = world_of(bench.write(modules, {"y": "brief.y"}, workers={"w": {"replicas": 2}}))
    for number in range(60):
        world.machine.workers["w"].stages[0].typical_s = 0.0
        world.submit(str(number), {"x": np.array(0), "act": np.array(number == 10)}, ["y"])
        if number >= 10:
            replica = list(world.replicas.values())[number % 2]
            replica.step()
            world.hear(replica)
    assert "10" in world.outcomes
