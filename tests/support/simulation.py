"""Drives the state machine by hand: no process, thread or clock.

Replicas are real runners, stepped one task at a time, and what they say is delivered whenever the
test chooses. A buffer is scribbled over as soon as the machine holds no lease on it, and the
machine's invariants are checked after every event. A seed decides all that the machine sees.
"""

import random
from collections import Counter, defaultdict, deque
from copy import deepcopy
from math import inf

import numpy as np

from stagewise.executor.config.loader import load_graph
from stagewise.executor.tensors.packing import Packer, pack, store, unpack
from stagewise.executor.worker.context import TaskContext
from stagewise.executor.worker.runner import Runner
from stagewise.executor.worker.setup import Setup
from stagewise.scheduler.machine import events, messages
from stagewise.scheduler.machine.buffers import capacity_of
from stagewise.scheduler.machine.core import Machine
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.storage import separate_storage
from stagewise.scheduler.passes.workers import count_concurrency
from stagewise.scheduler.values import INLINE_BYTES, buffers_of

from .invariants import check_invariants


class SimulatedReplica(TaskContext):
    shares_memory = True

    def __init__(self, world, command):
        self.world, self.id = world, command.replica
        self.runner = Runner(Setup.of(world.plan, command), self)
        self.is_loaded = self.is_killed = self.has_run = False
        self.orders, self.unsent, self.revoked = deque(), deque(), set()
        self.granted = None

    def read(self, buffer):
        assert buffer in self.world.machine.pool.leases, "read of a buffer with no lease"
        return self.world.memory_of(buffer)[:]

    write = read

    def is_revoked(self, task):
        return task in self.revoked

    def announce(self, reply):
        assert isinstance(reply, messages.Yielded), "no simulated module gets on between its steps"
        self.unsent.append(reply)

    def ask_for_buffer(self, task, output, size):
        self.granted = None
        self.unsent.append(messages.NeedBuffer(task, output, size))
        while self.unsent:
            self.world.receive(self)
        if self.granted is None:
            raise SystemExit("killed while it waited")
        return self.granted

    def step(self):
        if not self.is_loaded:
            self.is_loaded = True
            self.unsent.append(self.runner.load())
        elif self.orders:
            order = self.orders[0]
            is_task = isinstance(order, messages.RunTask)
            if is_task and order.step:
                self.longest_step_s = self.world.random.choice([-1, inf, inf])
            reply = self.runner.obey(order)
            if is_task:
                self.has_run = True
                # In place of the real clock, by which the machine would judge a stage brief.
                reply.started_at = self.world.now
                reply.compute_s = self.world.random.choice(self.world.durations)
                reply.ended_at = reply.started_at + reply.compute_s
            self.orders.popleft()
            self.unsent.append(reply)

    def buffers_in_use(self):
        for order in self.orders:
            if isinstance(order, messages.RunTask):
                yield from order.grants.values()
                yield from (b for row in order.calls for value in row for b in buffers_of(value))


class World:
    def __init__(self, plan, max_bytes=1 << 40, seed=0, **options):
        self.plan, self.now = plan, 0.0
        self.machine = Machine(plan, max_bytes, **options)
        self.replicas, self.memory, self.outcomes, self.param_answers = {}, {}, {}, []
        # By ticket, the chunks that have been sent and not read.
        self.chunks = defaultdict(deque)
        self.peak_bytes = 0
        self.random, self.durations = random.Random(seed), [0.0001]
        # Every event with its commands, to compare runs by.
        self.trace = []
        # The leases that the machine has given out.
        self.lent = Counter()
        self._leased, self._sent, self._burst = set(), {}, []
        self.handle(events.Begin())

    def memory_of(self, buffer):
        if buffer not in self.memory:
            self.memory[buffer] = np.empty(capacity_of(buffer), np.uint8)
        return self.memory[buffer]

    def handle(self, event):
        self._submit_burst()
        in_use = {b for replica in self.replicas.values() for b in replica.buffers_in_use()}
        commands = self.machine.handle(event, self.now)
        self.trace.append((event, commands))
        if isinstance(event, events.Release):
            self.lent.subtract(event.buffers)
        elif isinstance(event, events.Submit | events.SubmitAll):
            for each in getattr(event, "requests", [event]):
                self.lent.subtract({b for value in each.inputs.values() for b in buffers_of(value)})
        self._check_no_needless_rerun(event)
        for command in commands:
            self._carry_out(command, in_use)
        check_invariants(self.machine, self.lent)
        leased = set(self.machine.pool.leases)
        assert in_use <= leased, "a buffer was freed while a living replica could use it"
        for buffer in self._leased - leased:
            self.memory_of(buffer).fill(0xEE)
        self._leased = leased
        self.peak_bytes = max(self.peak_bytes, self.machine.pool.leased_bytes)
        return commands

    def _check_no_needless_rerun(self, event):
        """A call is sent again only if its replica died, or if it was in a batch."""
        living = {r for worker in self.machine.workers.values() for r in worker.replicas}
        for task in (task for replica in living for task in replica.tasks.values()):
            for call in task.calls:
                before, was_batched = self._sent.get(call, (task, False))
                lost = before.replica not in living or before.replica.node
                assert before is task or was_batched or lost, "a call ran twice with no death"
                self._sent[call] = task, len(task.calls) > 1

    def _carry_out(self, command, in_use):
        if isinstance(command, events.Reserved):
            self.lent[command.buffer] += 1
        elif isinstance(command, events.Start):
            self.replicas[command.replica] = SimulatedReplica(self, command)
        elif isinstance(command, events.Kill):
            self.replicas[command.replica].is_killed = True
        elif isinstance(command, events.Finish):
            assert command.ticket not in self.outcomes, "a second outcome"
            self.outcomes[command.ticket] = command
            self.lent.update(command.buffers)
        elif isinstance(command, events.Chunk):
            assert command.ticket not in self.outcomes, "a chunk after the outcome"
            self.chunks[command.ticket].append(command)
            self.lent.update(command.buffers)
        elif isinstance(command, events.KeepState):
            command.session.state = command.session.state | {
                key: pack(unpack(value, self.memory_of)) for key, value in command.values.items()
            }
        elif isinstance(command, events.Store):
            store(command.tensor, self.memory_of(command.buffer), self.memory_of)
        elif isinstance(command, events.ParamsSet):
            self.param_answers.append(command.error)
        elif isinstance(command, events.Send):
            replica, order = self.replicas[command.replica], command.order
            if isinstance(order, messages.Revoke):
                replica.revoked.add(order.task)
            elif isinstance(order, messages.Grant):
                assert order.buffer not in in_use, "a buffer was granted twice"
                replica.granted = order.buffer
            else:
                assert in_use.isdisjoint(getattr(order, "grants", {}).values())
                replica.orders.append(order)

    def submit(self, ticket, inputs, outputs, deadline=None, *, is_followed=False, **options):
        values = {}
        for name, array in inputs.items():
            source, packer = f"inputs.{name}", Packer(array)
            if packer.size > INLINE_BYTES:
                commands = self.handle(events.Reserve(source, packer.size))
                (buffer,) = (c.buffer for c in commands if isinstance(c, events.Reserved))
                values[source] = packer.pack_into(buffer, self.memory_of(buffer))
            else:
                values[source] = packer.pack()
        event = events.Submit(ticket, values, tuple(outputs), deadline, **options)
        if is_followed:
            self._burst.append(event)
        else:
            self.handle(event)

    def _submit_burst(self):
        burst, self._burst = self._burst, []
        if burst:
            self.handle(events.SubmitAll(burst))

    def set_params(self, module, **params):
        update = messages.ParamUpdate({k: pack(np.array(v)) for k, v in params.items()})
        self.handle(events.SetParams(0, module, update))

    def receive(self, replica):
        if replica.unsent:
            self.handle(events.Received(replica.id, [replica.unsent.popleft()]))

    def kill(self, replica, *, mid_call=False):
        """With `mid_call`, its next task has had its effects, and the report comes too late."""
        self._submit_burst()
        while replica.unsent:
            self.receive(replica)
        if mid_call:
            replica.step()
        del self.replicas[replica.id]
        # Their threads would wait for ever.
        for call in replica.runner._open_calls.values():
            call.close()
        self.handle(events.Died(replica.id, "was killed"))
        while replica.unsent:
            self.receive(replica)

    def wait(self, seconds):
        # As the dispatcher would have by now, if the machine has asked for one at once.
        if (when := self.machine.wake_at()) is not None and when <= self.now:
            self.handle(events.Tick())
        self.now += seconds
        self.handle(events.Tick())

    def settle(self, within_s=inf):
        """Lets everything run its course, with no further fault."""
        self._submit_burst()
        while True:
            busy = [
                replica
                for replica in self.replicas.values()
                if replica.is_killed or replica.orders or replica.unsent or not replica.is_loaded
            ]
            for replica in busy:
                if replica.is_killed:
                    self.kill(replica)
                else:
                    replica.step()
                    self.receive(replica)
            if not busy:
                if (when := self.machine.wake_at()) is None or when > self.now + within_s:
                    return
                self.now = max(self.now, when)
                self.wait(0)

    def fetch(self, ticket):
        return self._copy_out(self.outcomes[ticket])

    def read_chunk(self, ticket):
        chunk = self._copy_out(self.chunks[ticket].popleft())
        self.handle(events.Credit(ticket, 1))
        return chunk

    def _copy_out(self, command):
        result = {k: deepcopy(unpack(v, self.memory_of)) for k, v in command.outputs.items()}
        self.handle(events.Release(command.buffers))
        return result


def world_of(path, **options):
    """With its replicas ready. Every module of the file must have a worker."""
    graph = load_graph(path, mode="serial")
    world = World(separate_storage(count_concurrency(lower(graph))), limits=graph.limits, **options)
    world.settle()
    return world
