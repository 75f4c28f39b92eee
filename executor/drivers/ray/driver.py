"""Carries out the state machine's commands on a Ray cluster."""

from collections.abc import Callable, Collection

import ray

from ....scheduler.graph import Graph, Worker
from ....scheduler.machine.events import Start
from ....scheduler.plan import Plan
from ...system.threads import in_thread
from ...worker.setup import Setup
from ..base import CLOSE_S, Driver, Owner
from .call_queue import CallQueue
from .connection import connect
from .launch import Job
from .link import ActorLink, LinkContext
from .needs import check_fit, needs_of
from .objects import Objects, final_outputs
from .shipping import Bundles


class RayDriver(Driver[ActorLink]):
    """Replicas as actors."""

    is_cluster = True

    def __init__(self, graph: Graph, plan: Plan, owner: Owner) -> None:
        super().__init__(plan, owner)
        self._graph = graph
        self.memory = self._objects = Objects()
        self._disconnect: Callable[[], None] | None = None

    async def open(self) -> None:
        self._jobs, self._disconnect = await in_thread(self._join, lambda joined: joined[1]())
        self._context = LinkContext(
            self._owner, CallQueue(), self._objects, final_outputs(self._plan)
        )

    async def close(self, busy: Collection[int]) -> None:
        if self._disconnect is None:
            return
        # At exit Ray may have shut down already, and the actors with it.
        if ray.is_initialized():
            await super().close(busy)
        self.links = {}
        # Results keep their own bytes. Other references are dropped while Ray is still up.
        for held in list(self._objects.held.values()):
            held.ref = None
        await self._context.call_queue.close(self._disconnect, CLOSE_S)

    def _connect(self, command: Start, setup: Setup) -> ActorLink:
        return ActorLink(command.replica, self._jobs[command.worker], setup, self._context)

    def _join(self) -> tuple[dict[str, Job], Callable[[], None]]:
        """Blocks until the cluster is joined, and known to be large enough."""
        assert self._graph.ray_address is not None
        jobs = _jobs_of(self._graph, self._plan)
        disconnect = connect(self._graph.ray_address)
        try:
            members = ray.nodes()  # type: ignore[no-untyped-call]
            nodes = [node["Resources"] for node in members if node["Alive"]]
            check_fit(
                {n: (self._plan.workers[n].replicas, job.needs) for n, job in jobs.items()}, nodes
            )
        except BaseException:
            disconnect()
            raise
        return jobs, disconnect


def _jobs_of(graph: Graph, plan: Plan) -> dict[str, Job]:
    bundles, jobs = Bundles(), {}
    for name in plan.workers:
        needs = needs_of(graph.workers.get(name, Worker()))
        # Snapshots the code and models now, so that a file that cannot be sent fails early.
        bundles.needed_by(Setup.of(plan, Start(0, name, 0, {})))
        jobs[name] = Job(name, needs, bundles)
    return jobs
