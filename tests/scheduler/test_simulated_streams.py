"""Random pipelines with streams and sessions, under kills, cancels and stalled readers."""

import os
import random
from collections import Counter, defaultdict

import pytest
from support.simulation import World
from support.stream_graph_stages import row
from support.stream_graphs import StreamPipeline, numbers

from stagewise import CancelledError, TooLargeError
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.machine.events import Cancel
from stagewise.scheduler.machine.sessions import Session
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.storage import separate_storage, share_storage
from stagewise.scheduler.passes.workers import count_concurrency, share_threads

SEEDS = int(os.environ.get("STAGEWISE_TEST_SEEDS", "60"))
ACTIONS = {"submit": 2, "step": 40, "receive": 40, "read": 15, "tick": 10, "cancel": 0.3}


class Scenario:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.pipeline = StreamPipeline(self.random, folder)
        graph = load_graph(self.pipeline.write(), mode="serial")
        plan = merge_stages(share_threads(count_concurrency(lower(graph)), 2))
        self.max_bytes = self.random.choice([400_000, 1 << 40, 1 << 40])
        plan = share_storage(separate_storage(plan))
        self.world = World(plan, self.max_bytes, seed, limits=graph.limits)
        self.world.machine._flow.actions_per_event = self.random.choice([1, 3, 500])
        self.world.settle()
        self.sessions = [Session(str(key), key) for key in range(2)]
        self.requests, self.chunks = {}, defaultdict(list)
        self.cancelled, self.stalled = set(), set()
        self.kills = self.random.choice([0, 1, 4])

    def act(self):
        world, choose = self.world, self.random.choice
        (action,) = self.random.choices([*ACTIONS, "kill"], [*ACTIONS.values(), self.kills])
        replicas = list(world.replicas.values())
        if not self.requests or (action == "submit" and len(self.requests) < 5):
            self._submit()
        elif action == "cancel":
            self.cancelled.add(ticket := choose(list(self.requests)))
            world.handle(Cancel(ticket))
        elif action == "tick":
            world.wait(0.01)
        elif action == "read" and (unread := self._unread()):
            self._read(choose(unread))
        elif action == "step" and replicas:
            choose([r for r in replicas if r.orders or not r.is_loaded] or replicas).step()
        elif action == "receive" and replicas:
            world.receive(choose([r for r in replicas if r.unsent] or replicas))
        elif action == "kill" and (loaded := [r for r in replicas if r.has_run]):
            world.kill(choose(loaded), mid_call=self.random.random() < 0.5)

    def _submit(self):
        ticket, x = str(len(self.requests)), row(self.random.randrange(1000), 1)
        names = list(self.pipeline.outputs)
        outputs = {*self.random.choices(names, k=3), *self.pipeline.always_read}
        outputs = [name for name in names if name in outputs]
        streams, session = self.random.random() < 0.6, self.random.choice(self.sessions)
        if streams and self.random.random() < 0.3:
            self.stalled.add(ticket)
        self.requests[ticket] = x, outputs, streams, session
        self.world.submit(ticket, {"x": x}, outputs, streams=streams, session=session)

    def _unread(self):
        return [t for t, chunks in self.world.chunks.items() if chunks and t not in self.stalled]

    def _read(self, ticket):
        self.chunks[ticket].append(self.world.read_chunk(ticket))

    def run_out(self):
        """With no further fault, and before any stalled reader is given up."""
        while True:
            self.world.settle(within_s=15)
            if not (unread := self._unread()):
                return
            for ticket in unread:
                while self.world.chunks[ticket]:
                    self._read(ticket)

    def check_only_the_stalled_wait(self):
        has_state = any("state" in module for module in self.pipeline.modules.values())
        held_up = set()
        for ticket, (*_, session) in self.requests.items():
            if ticket not in self.world.outcomes:
                assert ticket in self.stalled or session in held_up, f"{ticket} is stuck"
                held_up |= {session} if has_state else set()

    def check_outcomes(self, seen):
        assert self.world.outcomes.keys() == self.requests.keys(), "a deadlock"
        states = defaultdict(dict)
        for ticket, (x, outputs, streams, session) in self.requests.items():
            try:
                expected, state = self.pipeline.evaluate(x, states[session])
            except ValueError:
                expected = None
            error, result = self.world.outcomes[ticket].error, self.world.fetch(ticket)
            for name in outputs if expected else ():
                wanted, is_stream = expected[name], isinstance(expected[name], list)
                got = [numbers(chunk[name]) for chunk in self.chunks[ticket] if name in chunk]
                if streams:
                    wanted = wanted if is_stream else [wanted]
                    assert got == (wanted[: len(got)] if error else wanted), name
                elif not error:
                    assert numbers(result[name]) == wanted, name
            if error is None:
                assert expected is not None
                states[session] = state
            elif isinstance(error, CancelledError):
                assert ticket in self.cancelled, error
            elif isinstance(error, TooLargeError) or "kept for a retry" in str(error):
                assert self.max_bytes < 1 << 40
            else:
                assert expected is None if "poison" in str(error) else "tried 3" in str(error), (
                    error
                )
            seen[type(error).__name__, streams] += 1

    def check_nothing_is_left(self):
        self.world.settle()
        machine = self.world.machine
        assert not machine.pool.leases and not machine._flow.gathered_bytes
        assert not machine._shared.replay_bytes
        assert not any(replica.runner._open_calls for replica in self.world.replicas.values())
        for worker in machine.workers.values():
            assert not worker.pinned and not any(r.open_calls for r in worker.replicas)
            assert not any(stage.lanes for stage in worker.stages)


def play(seed, folder, seen):
    scenario = Scenario(seed, folder)
    for _ in range(scenario.random.choice([100, 400])):
        scenario.act()
    scenario.run_out()
    scenario.check_only_the_stalled_wait()
    scenario.stalled.clear()
    scenario.run_out()
    scenario.check_outcomes(seen)
    scenario.check_nothing_is_left()


@pytest.mark.parametrize("part", range(3))
def test_every_element_arrives_once_and_no_state_crosses_sessions(tmp_path, part):
    seen = Counter()
    for seed in range(part * SEEDS, (part + 1) * SEEDS):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            play(seed, folder, seen)
        except BaseException as error:
            error.add_note(f"with seed {seed}, and the pipeline in {folder}")
            raise
    assert min(seen["NoneType", False], seen["NoneType", True]) > SEEDS / 2, seen
