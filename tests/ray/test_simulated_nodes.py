"""Random pipelines on simulated nodes, which die with their buffers and their unsent reports."""

import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from support import graph_stages
from support.behaviour import module
from support.random_graphs import RandomPipeline, assert_same
from support.simulation import SimulatedReplica, World

from stagewise.executor.config.loader import load_graph
from stagewise.executor.drivers.ray.clock import NodeClock
from stagewise.scheduler.machine import events, messages
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.storage import separate_storage
from stagewise.scheduler.passes.workers import place_apart
from stagewise.scheduler.values import buffers_of

ACTIONS = ["submit"] * 3 + ["step"] * 12 + ["receive"] * 12
NODES = ["a", "b", "c"]
# Fewer than the attempts of a call, so nothing may fail for having been tried too often.
LOSSES = 2


class ReplicaOnNode(SimulatedReplica):
    def step(self):
        if not self.is_loaded:
            super().step()
            self.unsent[-1].node = self.node
            return
        rows = getattr(self.orders[0], "calls", []) if self.orders else []
        needed = {buffer for row in rows for value in row for buffer in buffers_of(value)}
        if lost := needed & self.world.lost:
            self.unsent.append(messages.InputsLost(self.orders.popleft().task, list(lost)))
            self.world.losses_found += 1
        else:
            super().step()


class Nodes(World):
    def __init__(self, plan, max_bytes, choose):
        self.choose, self.lost, self.losses_found = choose, set(), 0
        self.asked_after = []
        super().__init__(plan, max_bytes, is_cluster=True)

    def _carry_out(self, command, in_use):
        if isinstance(command, events.Start):
            replica = self.replicas[command.replica] = ReplicaOnNode(self, command)
            replica.node = self.choose(NODES)
        elif isinstance(command, events.Send) and isinstance(command.order, messages.CheckAlive):
            self.asked_after.append(command.order.task)
        elif isinstance(command, events.Discard):
            self.lost.discard(command.buffer)
        else:
            super()._carry_out(command, in_use)

    def lose(self, node):
        self.lost |= {buffer for buffer, home in self.machine.pool.homes.items() if home == node}
        for replica in [replica for replica in self.replicas.values() if replica.node == node]:
            replica.unsent.clear()
            self.kill(replica)


def play(seed, folder):
    dice = random.Random(seed)
    pipeline = RandomPipeline(dice, folder)
    plan = merge_stages(place_apart(lower(load_graph(pipeline.write(), mode="serial")), 2))
    world = Nodes(separate_storage(plan), dice.choice([1, 1 << 40, 1 << 40]), dice.choice)
    world.settle()
    graph_stages.effects.clear()
    requests = []
    for _ in range(LOSSES):
        for action in dice.choices(ACTIONS, k=60):
            replicas = list(world.replicas.values())
            if action == "submit":
                requests.append(pipeline.request(dice, len(requests)))
                inputs, outputs = requests[-1]
                world.submit(str(len(requests) - 1), inputs, outputs or pipeline.outputs)
            elif action == "step" and (
                busy := [r for r in replicas if r.orders or not r.is_loaded]
            ):
                dice.choice(busy).step()
            elif action == "receive" and (talking := [r for r in replicas if r.unsent]):
                world.receive(dice.choice(talking))
        world.lose(dice.choice(list(world.machine.pool.homes.values()) or NODES))
    world.settle()
    return pipeline, world, requests


def test_a_lost_node_costs_only_requests_with_side_effects(tmp_path):
    losses_found = refused = 0
    for seed in range(250):
        (folder := tmp_path / str(seed)).mkdir()
        pipeline, world, requests = play(seed, folder)
        losses_found += world.losses_found
        for number, (inputs, outputs) in enumerate(requests):
            error, result = world.outcomes[str(number)].error, world.fetch(str(number))
            if error is None:
                # The reference also runs, and may fail in, modules that a nested pipeline ignores.
                with suppress(ValueError):
                    assert_same(result, pipeline.evaluate(inputs, outputs, 0))
            else:
                causes = ("poison", "side effects", "state is lost")
                assert any(cause in str(error) for cause in causes), (seed, error)
                refused += "lost with its node" in str(error)
        for (label, number), calls in Counter(graph_stages.effects).items():
            rows = len(requests[number][0]["x"])
            assert calls <= (rows if "for_each" in pipeline.modules[label] else 1), seed
        for name, entry in pipeline.modules.items():
            numbers = [number for label, number in graph_stages.effects if label == name]
            assert not entry.get("stateful") or numbers == sorted(numbers), seed
        pool = world.machine.pool
        assert (pool.leases, pool.managed_bytes, pool.homes) == ({}, 0, {}), seed
    assert 0 < refused < losses_found / 2


@pytest.fixture
def timed(bench):
    """A world with one replica of a module that has 100 ms."""
    config = bench.write({"m": module("identity", timeout_ms=100)})
    plan = separate_storage(place_apart(lower(load_graph(config, mode="serial")), 1))
    world = Nodes(plan, 1 << 40, random.Random(0).choice)
    world.settle()
    world.wait(10)
    return world


def say(world, reply):
    (replica,) = world.replicas.values()
    world.handle(events.Received(replica.id, [reply]))


def test_a_timeout_does_not_cover_the_wait_for_an_input(timed):
    timed.submit("t", {"x": np.zeros(100_000)}, ["y"])
    timed.wait(60)
    assert not timed.asked_after and not timed.outcomes
    say(timed, messages.InputsFetched(1))
    timed.wait(0.2)
    assert timed.asked_after == [1] and not timed.outcomes
    say(timed, messages.Overran(1))
    assert "timeout_ms" in str(timed.outcomes["t"].error)


def test_a_timed_call_whose_node_falls_silent_is_run_again(timed):
    timed.submit("t", {"x": np.array(7)}, ["y"])
    timed.wait(0.2)
    timed.wait(15)
    timed.lose(next(iter(timed.replicas.values())).node)
    timed.settle()
    assert timed.fetch("t") == {"y": 7}


def test_a_timed_call_that_cannot_even_be_asked_after_fails_in_the_end(timed):
    timed.submit("t", {"x": np.array(7)}, ["y"])
    timed.wait(0.2)
    timed.wait(30)
    assert "timeout_ms" in str(timed.outcomes["t"].error)


def test_sending_a_node_its_files_has_no_part_in_the_limit_on_a_start(timed):
    timed.kill(next(iter(timed.replicas.values())))
    (replica,) = timed.replicas.values()
    timed.wait(3600)
    assert not replica.is_killed
    say(timed, messages.Loading())
    timed.wait(60)
    assert replica.is_killed


def test_a_nodes_clock_is_learned_to_within_the_quickest_message():
    clock, dice, ahead = NodeClock(), random.Random(0), 12345.0
    for sent_at in range(200):
        there, back = dice.uniform(0.001, 0.05), dice.uniform(0.001, 0.05)
        started_at = sent_at + there
        report = messages.Report(
            1, started_at=started_at + ahead, ended_at=started_at + ahead + 0.1
        )
        clock.convert(report, sent_at, started_at + 0.1 + back)
        assert sent_at - 1e-6 <= report.started_at <= started_at + back + 1e-6
    assert abs(report.started_at - started_at) < 0.003


def test_a_timed_call_that_ends_late_without_a_sign_of_life_still_fails(timed):
    timed.submit("t", {"x": np.array(7)}, ["y"])
    (replica,) = timed.replicas.values()
    replica.step()
    replica.unsent[0].compute_s = 10.0
    timed.wait(10)
    timed.settle()
    assert "timeout_ms" in str(timed.outcomes["t"].error)
