"""Carries out the state machine's commands on a Ray cluster."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection
from time import monotonic

import ray

from ....scheduler.graph import Graph, Worker
from ....scheduler.machine.events import Died, Received, Start
from ....scheduler.machine.messages import Order
from ....scheduler.plan import Plan
from ...worker.setup import Setup
from ..base import BUSY_CLOSE_S, CLOSE_S, Driver
from .call_queue import CallQueue
from .connection import connect
from .launch import Job
from .link import Link, LinkContext
from .needs import check_fit, needs_of
from .objects import Objects, final_outputs
from .shipping import Bundles


class RayDriver(Driver):
    is_cluster = True

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        loop: AbstractEventLoop,
        deliver: Callable[[Received | Died], None],
    ) -> None:
        """Blocks until the cluster is joined, and known to be large enough."""
        super().__init__(plan, loop, deliver)
        assert graph.ray_address is not None
        self._jobs = _jobs_of(graph, plan)
        self._disconnect = connect(graph.ray_address)
        try:
            members = ray.nodes()  # type: ignore[no-untyped-call]
            nodes = [node["Resources"] for node in members if node["Alive"]]
            demands = {n: (plan.workers[n].replicas, job.needs) for n, job in self._jobs.items()}
            check_fit(demands, nodes)
        except BaseException:
            self._disconnect()
            raise
        self.memory = objects = Objects()
        self._call_queue = CallQueue()
        self._context = LinkContext(loop, deliver, self._call_queue, objects, final_outputs(plan))
        self._links: dict[int, Link] = {}

    def start(self, command: Start) -> None:
        self._links = {n: link for n, link in self._links.items() if not link.ended.is_set()}
        job, setup = self._jobs[command.worker], Setup.of(self._plan, command)
        self._links[command.replica] = Link(command.replica, job, setup, self._context)

    def send(self, replica: int, order: Order) -> None:
        # A link that has ended is about to say so.
        if link := self._links.get(replica):
            link.send(order)

    def kill(self, replica: int) -> None:
        if link := self._links.get(replica):
            link.kill()

    def pid(self, replica: int) -> int | None:
        """On the replica's own node."""
        return self._links[replica].pid if replica in self._links else None

    def close(self, busy: Collection[int]) -> None:
        # At exit Ray may have gone first, and the actors with it.
        if ray.is_initialized():
            self._end_actors(busy)
        self._call_queue.close(CLOSE_S)
        # A result keeps its own bytes. Ray is told of the rest while it is still there.
        for held in list(self._context.objects.held.values()):
            held.ref = None
        self._links = {}
        self._disconnect()

    def _end_actors(self, busy: Collection[int]) -> None:
        began = monotonic()
        for link in self._links.values():
            link.dismiss()
        for number, link in sorted(self._links.items(), key=lambda entry: entry[0] not in busy):
            patience = BUSY_CLOSE_S if number in busy else CLOSE_S
            if not link.ended.wait(began + patience - monotonic()):
                link.kill()
        deadline = monotonic() + CLOSE_S
        for link in self._links.values():
            if link.ended.wait(deadline - monotonic()) and link.waiter:
                link.waiter.join()


def _jobs_of(graph: Graph, plan: Plan) -> dict[str, Job]:
    bundles, jobs = Bundles(), {}
    for name in plan.workers:
        needs = needs_of(graph.workers.get(name, Worker()))
        # Fixes the code and models now, and finds what cannot be sent before any actor starts.
        bundles.needed_by(Setup.of(plan, Start(0, name, 0, {})))
        jobs[name] = Job(name, needs, bundles)
    return jobs
