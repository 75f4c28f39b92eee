"""Starts and loads one replica's actor. This blocks, so each launch gets a thread."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic
from typing import Any

import ray
from msgspec import msgpack
from msgspec.structs import replace
from ray.exceptions import GetTimeoutError

from ....scheduler.errors import ConfigError
from ....scheduler.machine.messages import Ready, StartFailed
from ...system.child import environment_for
from ...system.import_path import inherited_path
from ...worker.setup import Setup
from .actor import CONTROL, StagewiseReplica
from .needs import Amounts, actor_options, describe_wait, is_off_limits, shortfall
from .objects import Ref
from .shipping import Bundle, Bundles

_POLL_S = 0.25
# A replica that is being replaced, or a node that is joining, may still make room in this time.
_NO_ROOM_S = 20.0
# Where the cluster seems to have room, the actor may only be slow to start.
_PLACEMENT_S = 120.0
_CHUNKS_UNDER_WAY = 4

_GROUPS: dict[str, Any] = {"concurrency_groups": {CONTROL: 2}}
_Actor: Any = ray.remote(**_GROUPS)(StagewiseReplica)
# A lock for each node, so that its files are sent once while its other replicas wait.
_upload_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Abandoned(Exception):
    """The replica is no longer wanted."""


@dataclass(frozen=True)
class Job:
    """What all replicas of one worker have in common."""

    worker: str
    needs: Amounts
    bundles: Bundles


class Launcher:
    """Starts an actor, sends it its files, and has it load its modules."""

    def __init__(self, job: Job, setup: Setup, killed: threading.Event) -> None:
        self._job = job
        self._setup = setup
        self._killed = killed
        self.actor: Any = None
        self.pid: int | None = None

    def launch(self, on_loading: Callable[[], object]) -> Ready | StartFailed:
        setup = self._setup
        # With no connection, a call to Ray would make one, or even start a cluster.
        if not ray.is_initialized():
            raise ConfigError("this process has left the Ray cluster")
        had_room = not shortfall(self._job.needs, ray.available_resources())
        self.actor = _Actor.options(
            max_concurrency=setup.concurrency,
            # Spread replicas over nodes, so that some survive the loss of one.
            scheduling_strategy="SPREAD",
            label_selector=_allowed_nodes(),
            runtime_env={"env_vars": environment_for(setup.worker, inherited={})},
            enable_task_events=False,
            **actor_options(self._job.needs),
        ).remote()
        node, self.pid, theirs = self._await_placement(self.actor.introduce.remote(), had_room)
        if theirs != (ours := version("stagewise")):
            raise ConfigError(f"node {node[:8]} has Stagewise {theirs}, and the server has {ours}")
        with _upload_locks[node]:
            for bundle in self._job.bundles.needed_by(setup):
                self._ship(bundle)
        if "GPU" in self._job.needs and setup.worker.device != "cpu":
            # Ray chooses the GPU, and hides the others.
            setup = replace(setup, worker=replace(setup.worker, device="cuda:0"))
        on_loading()
        reply = self._result(self.actor.load.remote(msgpack.encode(setup), inherited_path()))
        outcome: Ready | StartFailed = msgpack.decode(reply, type=Ready | StartFailed)
        return Ready(node) if isinstance(outcome, Ready) else outcome

    def _await_placement(self, introduction: Ref, had_room: bool) -> Any:
        job, began = self._job, monotonic()
        while True:
            try:
                return self._result(introduction, monotonic() + _NO_ROOM_S)
            except GetTimeoutError:
                free = ray.available_resources()
                # If the room has gone since, this actor may be the one that took it.
                is_full = not had_room and shortfall(job.needs, free)
                if is_full or monotonic() - began > _PLACEMENT_S:
                    raise ConfigError(describe_wait(job.worker, job.needs, free)) from None

    def _ship(self, bundle: Bundle) -> None:
        if self._result(self.actor.look_for.remote(bundle.manifest)):
            return
        # If a model has been overwritten, its backend uses its own copy, or reports the error.
        if not bundle.can_be_sent():
            return
        under_way: deque[Ref] = deque()
        for chunk in bundle.chunks():
            under_way.append(self.actor.receive.remote(*chunk))
            if len(under_way) == _CHUNKS_UNDER_WAY:
                self._result(under_way.popleft())
        for receipt in under_way:
            self._result(receipt)
        self._result(self.actor.seal.remote(bundle.manifest))

    def _result(self, ref: Ref, deadline: float | None = None) -> Any:
        while not self._killed.is_set() and ray.is_initialized():
            try:
                return ray.get(ref, timeout=_POLL_S)
            except GetTimeoutError:
                if deadline is not None and monotonic() > deadline:
                    raise
        raise Abandoned


def _allowed_nodes() -> dict[str, str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    barred = [n["NodeID"] for n in nodes if n["Alive"] and is_off_limits(n["Resources"])]
    return {"ray.io/node-id": f"!in({','.join(barred)})"} if barred else {}
