"""Random pipelines under random faults: one outcome each, the right one, and no buffer lost."""

import hashlib
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import graph_stages
from support.random_graphs import RandomPipeline, assert_same
from support.simulation import World

from stagewise import CancelledError, DeadlineError, ModuleError, UnavailableError
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.machine.events import Cancel
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.storage import separate_storage, share_storage
from stagewise.scheduler.passes.workers import place_apart, share_threads

PROGRESS = ["submit"] * 2 + ["step"] * 8 + ["receive"] * 8 + ["cancel", "set_params", "pause"]
FAULTS = ["kill", "kill_mid_call", "stall"]


class Scenario:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.pipeline = RandomPipeline(self.random, folder, timeouts=True)
        graph = load_graph(self.pipeline.write(), mode="serial")
        plan = merge_stages(share_threads(place_apart(lower(graph), 2), 2))
        max_bytes = self.random.choice([1, 500_000, 1 << 40])
        self.world = World(share_storage(separate_storage(plan)), max_bytes, seed)
        self.world.durations = self.random.choice([[0.0001], [0.01], [0.0001, 0.01]])
        self.world.machine._flow.actions_per_event = self.random.choice([1, 3, 500])
        self.world.settle()
        self.requests, self.offsets = {}, []
        self.cancelled, self.with_deadline = set(), set()
        self.has_had_faults = False
        graph_stages.effects.clear()

    def act(self, action):
        world, choose = self.world, self.random.choice
        replicas = list(world.replicas.values())
        self.has_had_faults |= action in FAULTS
        if action == "submit":
            for _ in range(count := choose([1, 1, 1, 3])):
                self._submit(is_followed=count > 1)
        elif action == "cancel" and self.requests:
            self.cancelled.add(ticket := choose(list(self.requests)))
            world.handle(Cancel(ticket))
        elif action == "set_params" and self.pipeline.params:
            self.offsets.append(self.random.randint(1, 99))
            world.set_params(self.pipeline.params["offset"], offset=self.offsets[-1])
        elif action in ("pause", "stall"):
            world.wait(0.003 if action == "pause" else 0.6)
        elif action == "step" and replicas:
            choose([r for r in replicas if r.orders or not r.is_loaded] or replicas).step()
        elif action == "receive" and replicas:
            world.receive(choose([r for r in replicas if r.unsent] or replicas))
        elif action.startswith("kill") and replicas:
            victim = choose([r for r in replicas if r.orders] or replicas)
            world.kill(victim, mid_call=action == "kill_mid_call")

    def _submit(self, is_followed):
        ticket = str(len(self.requests))
        inputs, outputs = self.pipeline.request(self.random, len(self.requests))
        self.requests[ticket] = inputs, outputs, len(self.offsets)
        deadline = None
        if self.random.random() < 0.2:
            self.with_deadline.add(ticket)
            deadline = self.world.now + self.random.choice([0, 0.002, 1])
        outputs = outputs or self.pipeline.outputs
        self.world.submit(ticket, inputs, outputs, deadline, is_followed=is_followed)

    def check_outcomes(self):
        world = self.world
        assert world.outcomes.keys() == self.requests.keys()
        assert len(world.param_answers) == len(self.offsets)
        for ticket, (inputs, outputs, changes) in self.requests.items():
            answers = zip(self.offsets[:changes], world.param_answers, strict=False)
            offset = [0, *(offset for offset, error in answers if error is None)][-1]
            try:
                expected = self.pipeline.evaluate(inputs, outputs, offset)
            except ValueError:
                expected = None
            error, result = world.outcomes[ticket].error, world.fetch(ticket)
            if error is None:
                assert expected is not None
                assert_same(result, expected)
            elif isinstance(error, CancelledError):
                assert ticket in self.cancelled
            elif isinstance(error, DeadlineError):
                assert ticket in self.with_deadline
            elif "poison" in str(error):
                assert expected is None
            else:
                assert self.has_had_faults, error
                assert isinstance(error, ModuleError | UnavailableError)
                causes = ("tried 3 times", "side effects", "state is lost", "timeout_ms", "loaded")
                assert any(cause in str(error) for cause in causes), error

    def check_effects(self):
        for (label, number), calls in Counter(graph_stages.effects).items():
            rows = len(self.requests[str(number)][0]["x"])
            assert calls <= (rows if "for_each" in self.pipeline.modules[label] else 1)
        for name, module in self.pipeline.modules.items():
            numbers = [number for label, number in graph_stages.effects if label == name]
            assert not module.get("stateful") or numbers == sorted(numbers)


def play(seed, steps, faults):
    with tempfile.TemporaryDirectory() as folder:
        scenario = Scenario(seed, Path(folder))
    for _ in range(steps):
        scenario.act(scenario.random.choice(PROGRESS * (3 - faults) + FAULTS * bool(faults)))
    scenario.world.settle()
    return scenario


def digest_of_runs():
    text = "".join(repr(play(seed, 200, seed % 3).world.trace) for seed in range(12))
    return hashlib.sha256(re.sub(r"/tmp\w+/", "/", text).encode()).hexdigest()


def test_a_seed_replays_every_event_and_command_in_any_process():
    code = f"import runpy; print(runpy.run_path({__file__!r})['digest_of_runs']())"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-P", "-c", code]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == digest_of_runs(), done.stderr


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(seed=st.integers(0, 2**32), steps=st.integers(20, 300), faults=st.integers(0, 2))
def test_every_request_gets_its_own_outcome_once(seed, steps, faults):
    scenario = play(seed, steps, faults)
    scenario.check_outcomes()
    scenario.check_effects()
    scenario.world.settle()
    pool = scenario.world.machine.pool
    assert (pool.leases, pool.leased_bytes, pool.managed_bytes) == ({}, 0, 0)
