"""Tasks that wait at a busy replica, on the simulation's clock."""

import numpy as np
from support.behaviour import module
from support.simulation import world_of


def warm_world(bench, replicas, **keys):
    """A module that has been quick so far, and six requests."""
    world = world_of(bench.write({"m": module("identity", worker={"replicas": replicas}, **keys)}))
    (stage,) = world.machine.workers["m"].stages
    stage.typical_s = 0.0
    for number in range(6):
        world.submit(str(number), {"x": np.array(number)}, ["y"])
    return world


def drain(world, replica):
    while replica.orders:
        replica.step()
        world.receive(replica)


def test_brief_calls_reach_a_lone_replica_together(bench):
    assert [len(replica.orders) for replica in warm_world(bench, 1).replicas.values()] == [6]


def test_calls_behind_one_that_turns_out_slow_go_to_another_replica(bench):
    world = warm_world(bench, 2)
    _, other = world.replicas.values()
    drain(world, other)
    world.submit("later", {"x": np.array(6)}, ["y"])
    drain(world, other)
    assert {"1", "2", "3", "4", "5", "later"} == world.outcomes.keys()
    world.settle()
    assert [world.fetch(str(number))["y"] for number in range(6)] == [*range(6)]
    assert world.machine.stage_stats()["m"]["calls"] == 7


def test_a_death_is_blamed_on_the_running_task_and_not_on_those_behind_it(bench):
    world = world_of(bench.write({"m": module("identity", worker={})}))
    world.wait(10)
    world.machine.workers["m"].stages[0].typical_s = 0.0
    for ticket in ("before", "poison", "after"):
        world.submit(ticket, {"x": np.array(1)}, ["y"])
    (replica,) = world.replicas.values()
    replica.step()
    for _ in range(3):
        world.kill(replica)
        (replica,) = world.replicas.values()
        replica.step()
        world.receive(replica)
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
            world.receive(replica)
    assert "10" in world.outcomes


def test_a_replica_that_is_ending_a_brief_task_gets_its_share_of_a_batch(bench):
    modules = {
        "brief": module("identity", worker="w"),
        "joined": module("identity", {"x": "brief.y"}, worker="w", batch={"max_size": 16}),
    }
    world = world_of(bench.write(modules, workers={"w": {"replicas": 2}}))
    world.wait(10)
    world.machine.workers["w"].stages[0].typical_s = 0.0
    for number in range(9):
        world.submit(str(number), {"x": np.array([number])}, ["y"])
    busiest = max(world.replicas.values(), key=lambda replica: len(replica.orders))
    for _ in range(8):
        busiest.step()
        world.receive(busiest)
    assert [len(order.calls) for order in busiest.orders] == [4]


def test_a_batch_leaves_a_share_for_a_replica_that_is_busy_with_a_small_one(bench):
    batched = module("identity", worker={"replicas": 2}, batch={"max_size": 16})
    world = world_of(bench.write({"m": batched}))
    for number in range(17):
        world.submit(str(number), {"x": np.array([number])}, ["y"])
    sizes = []
    for replica in world.replicas.values():
        replica.step()
        world.receive(replica)
        sizes += [len(order.calls) for order in replica.orders]
    # Fifteen were waiting, and the other replica had one.
    assert sizes == [8, 7]
    world.settle()
    assert [world.fetch(str(number))["y"] for number in range(17)] == [*range(17)]
