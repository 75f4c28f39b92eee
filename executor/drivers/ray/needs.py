"""What a replica asks of the cluster, and whether the cluster has it."""

from collections.abc import Mapping
from typing import Any

from ....scheduler.errors import ConfigError
from ....scheduler.graph import Worker

Amounts = Mapping[str, float]

# Ray counts resources in ten-thousandths.
_EPSILON = 1e-5
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def needs_of(worker: Worker) -> dict[str, float]:
    """Resources by Ray's names. `worker` is as in the file, before the planner adds threads."""
    needs: dict[str, float] = {"CPU": worker.threads or 0}
    if worker.device != "cpu":
        needs["GPU"] = 1
    return {name: amount for name, amount in (needs | worker.resources).items() if amount}


def is_off_limits(node: Amounts) -> bool:
    """A node that was started with no CPUs, such as the server's, is not meant for replicas."""
    return not node.get("CPU")


def actor_options(needs: Amounts) -> dict[str, Any]:
    options: dict[str, Any] = {option: needs.get(name, 0) for name, option in _OPTIONS.items()}
    # Ray puts an actor that asks for nothing on a random node, whatever its strategy.
    options["memory"] = options["memory"] or 1
    return options | {"resources": {k: v for k, v in needs.items() if k not in _OPTIONS}}


def check_fit(demands: Mapping[str, tuple[int, Amounts]], nodes: list[Amounts]) -> None:
    """`demands` has each worker's replicas and needs. Refuses only what can never fit."""
    nodes = [node for node in nodes if not is_off_limits(node)]
    if demands and not nodes:
        raise ConfigError("the Ray cluster cannot hold the pipeline: no node has a CPU")
    problems = []
    for name, (replicas, needs) in demands.items():
        room = sum(_room(node, needs, replicas) for node in nodes)
        if room >= replicas:
            continue
        most = {key: max((node.get(key, 0) for node in nodes), default=0) for key in needs}
        if lacking := shortfall(needs, most):
            problem = f"but no node has more than {_listed({key: most[key] for key in lacking})}"
        elif room:
            problem = f"and the nodes have room for only {room} of its {replicas} replicas"
        else:
            problem = "but no one node has all of that"
        problems.append(f"worker {name!r} needs {_listed(needs)} for each replica, {problem}")
    if not problems:
        for key in sorted({key for _, needs in demands.values() for key in needs}):
            total = sum(replicas * needs.get(key, 0) for replicas, needs in demands.values())
            supply = sum(node.get(key, 0) for node in nodes)
            if total > supply + _EPSILON:
                users = ", ".join(repr(n) for n, (_, needs) in demands.items() if key in needs)
                problems.append(
                    f"workers {users} need {total:g} {key} in all, but the cluster has {supply:g}"
                )
    if problems:
        raise ConfigError("the Ray cluster cannot hold the pipeline:\n  " + "\n  ".join(problems))


def shortfall(needs: Amounts, supply: Amounts) -> list[str]:
    return [key for key, amount in needs.items() if amount > supply.get(key, 0) + _EPSILON]


def describe_wait(worker: str, needs: Amounts, free: Amounts) -> str:
    text = f"the Ray cluster has no room for a replica of worker {worker!r}"
    if lacking := shortfall(needs, free):
        reason = f"only {_listed({key: free.get(key, 0) for key in lacking})} is free"
    else:
        reason = "no one node has that free"
    return f"{text}: it needs {_listed(needs)}, and {reason}"


def _room(node: Amounts, needs: Amounts, enough: int) -> int:
    fits = (int((node.get(key, 0) + _EPSILON) / amount) for key, amount in needs.items())
    return min(fits, default=enough)


def _listed(amounts: Amounts) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items()) or "a process"
