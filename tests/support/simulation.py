"""Drives the state machine by hand: no process, thread or clock.

Replicas are real runners, stepped one task at a time, and what they say is delivered whenever the
test chooses. A buffer is scribbled over as soon as the machine holds no lease on it.
"""

from collections import deque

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
from stagewise.scheduler.values import INLINE_BYTES, buffers_of


class SimulatedReplica(TaskContext):
    shares_memory = True

    def __init__(self, world, command):
        self.world, self.id = world, command.replica
        self.runner = Runner(Setup.of(world.plan, command), self)
        self.is_loaded = self.is_killed = False
        self.orders, self.unsaid, self.revoked = deque(), deque(), set()
        self.granted = None

    def read(self, buffer):
        assert buffer in self.world.machine.pool.leases, "read of a buffer with no lease"
        return self.world.memory_of(buffer)[:]

    write = read

    def is_revoked(self, task):
        return task in self.revoked

    def ask_for_buffer(self, task, output, size):
        self.granted = None
        self.unsaid.append(messages.NeedBuffer(task, output, size))
        while self.unsaid:
            self.world.hear(self)
        if self.granted is None:
            raise SystemExit("killed while it waited")
        return self.granted

    def step(self):
        if not self.is_loaded:
            self.is_loaded = True
            self.unsaid.append(self.runner.load())
        elif self.orders:
            order = self.orders[0]
            is_task = isinstance(order, messages.RunTask)
            reply = self.runner.run(order) if is_task else self.runner.apply(order)
            self.orders.popleft()
            self.unsaid.append(reply)

    def buffers_in_use(self):
        for order in self.orders:
            if isinstance(order, messages.RunTask):
                yield from order.grants.values()
                yield from (b for row in order.calls for value in row for b in buffers_of(value))


class World:
    def __init__(self, plan, max_bytes=1 << 40, **options):
        self.plan, self.now = plan, 0.0
        self.machine = Machine(plan, max_bytes, **options)
        self.replicas, self.memory, self.outcomes, self.param_answers = {}, {}, {}, []
        self.peak_bytes = 0
        self._leased = set()
        self.handle(events.Begin())

    def memory_of(self, buffer):
        if buffer not in self.memory:
            self.memory[buffer] = np.empty(capacity_of(buffer), np.uint8)
        return self.memory[buffer]

    def handle(self, event):
        in_use = {b for replica in self.replicas.values() for b in replica.buffers_in_use()}
        commands = self.machine.handle(event, self.now)
        for command in commands:
            self._carry_out(command, in_use)
        leased = set(self.machine.pool.leases)
        assert in_use <= leased, "a buffer was freed while a living replica could use it"
        for buffer in self._leased - leased:
            self.memory_of(buffer).fill(0xEE)
        self._leased = leased
        self.peak_bytes = max(self.peak_bytes, self.machine.pool.leased_bytes)
        return commands

    def _carry_out(self, command, in_use):
        if isinstance(command, events.Start):
            self.replicas[command.replica] = SimulatedReplica(self, command)
        elif isinstance(command, events.Kill):
            self.replicas[command.replica].is_killed = True
        elif isinstance(command, events.Finish):
            assert command.ticket not in self.outcomes, "a second outcome"
            self.outcomes[command.ticket] = command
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

    def submit(self, ticket, inputs, outputs, deadline=None):
        values = {}
        for name, array in inputs.items():
            source, packer = f"inputs.{name}", Packer(array)
            if packer.size > INLINE_BYTES:
                commands = self.handle(events.Reserve(source, packer.size))
                (buffer,) = (c.buffer for c in commands if isinstance(c, events.Reserved))
                values[source] = packer.pack_into(buffer, self.memory_of(buffer))
            else:
                values[source] = packer.pack()
        self.handle(events.Submit(ticket, values, tuple(outputs), deadline))

    def set_params(self, module, **params):
        self.handle(events.SetParams(module, {k: pack(np.array(v)) for k, v in params.items()}))

    def hear(self, replica):
        if replica.unsaid:
            self.handle(events.Received(replica.id, [replica.unsaid.popleft()]))

    def kill(self, replica, *, mid_call=False):
        """With `mid_call`, its next task has had its effects, and the report comes too late."""
        while replica.unsaid:
            self.hear(replica)
        if mid_call:
            replica.step()
        del self.replicas[replica.id]
        self.handle(events.Died(replica.id, "was killed"))
        while replica.unsaid:
            self.hear(replica)

    def wait(self, seconds):
        self.now += seconds
        self.handle(events.Tick())

    def settle(self):
        """Lets everything run its course, with no further fault."""
        while True:
            busy = [
                replica
                for replica in self.replicas.values()
                if replica.is_killed or replica.orders or replica.unsaid or not replica.is_loaded
            ]
            for replica in busy:
                if replica.is_killed:
                    self.kill(replica)
                else:
                    replica.step()
                    self.hear(replica)
            if not busy:
                if (when := self.machine.wake_at()) is None:
                    return
                self.now = max(self.now, when)
                self.wait(0)

    def fetch(self, ticket):
        outcome = self.outcomes[ticket]
        result = {k: np.array(unpack(v, self.memory_of)) for k, v in outcome.outputs.items()}
        self.handle(events.Release(outcome.buffers))
        return result


def world_of(path):
    """With its replicas ready. Every module of the file must have a worker."""
    world = World(separate_storage(lower(load_graph(path, mode="serial"))))
    world.settle()
    return world
