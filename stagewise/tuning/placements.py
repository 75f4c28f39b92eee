"""The placements that `tune` tries for one file's modules. A nested pipeline counts as one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..executor.backends.registry import find_backend
from ..scheduler.graph import Graph, Module, Worker
from ..scheduler.passes.costs import counted
from ..scheduler.passes.workers import free_name
from ..scheduler.plan import Plan


@dataclass(frozen=True)
class Group:
    """A worker that the tuned file will name."""

    name: str = field(compare=False)
    modules: tuple[str, ...]
    replicas: int = 1
    threads: int = 1

    def __str__(self) -> str:
        size = f"{counted(self.replicas, 'replica')} of {counted(self.threads, 'thread')}"
        return f"{'+'.join(self.modules)} in {size}"


# Modules that are in no group keep the worker that the file gives them.
Placement = tuple[Group, ...]


class Placements:
    """Generates the placements to try."""

    def __init__(self, modules: Mapping[str, Module], taken: set[str], cores: int) -> None:
        """`modules` are those to place, and `taken` the names that workers cannot have."""
        self._modules = modules
        self._taken = taken
        self._cores = cores

    def like(self, plan: Plan) -> Placement:
        """The closest that a file can come to the plan. Modules leave the file's own workers."""
        worker_of = {part: stage.worker for stage in plan.root.walk() for part in stage.modules}
        members: dict[str, list[str]] = {}
        for name, module in self._modules.items():
            own = [leaf.name for leaf in module.leaves() if leaf.worker == module.worker]
            if workers := [home for leaf in own if (home := worker_of.get(leaf))]:
                largest = max(workers, key=lambda worker: plan.workers[worker].replicas)
                members.setdefault(largest, []).append(name)
        groups = []
        for name, modules in members.items():
            worker = plan.workers[name]
            groups.append(Group(name, tuple(modules), worker.replicas, worker.threads or 1))
        return self._finish(groups)

    def starting_points(self) -> Iterator[Placement]:
        """Whole-pipeline replicas of several sizes, and a worker for each module."""
        isolated = [
            Group(name, (name,)) for name, m in self._modules.items() if _needs_own_worker(m)
        ]
        rest = tuple(
            name for name, module in self._modules.items() if not _needs_own_worker(module)
        )
        for replicas in dict.fromkeys((self._cores, max(1, self._cores // 2), 1)):
            whole = Group("main", rest, replicas, self._cores // replicas)
            yield self._finish([whole, *isolated] if rest else isolated)
        yield self.apart()

    def apart(self) -> Placement:
        threads = max(1, self._cores // max(1, len(self._modules)))
        return self._finish([Group(name, (name,), 1, threads) for name in self._modules])

    def balanced(self, placement: Placement, busy: Mapping[str, float]) -> Placement:
        """The cores shared out as replicas, by how busy each worker was."""
        work = [busy.get(group.name, 0.0) * group.replicas for group in placement]
        replicas = (max(1, round(self._cores * own / (sum(work) or 1))) for own in work)
        pairs = zip(placement, replicas, strict=True)
        return self._finish([replace(group, replicas=n, threads=1) for group, n in pairs])

    def variations(self, placement: Placement, busy: Mapping[str, float]) -> Iterator[Placement]:
        """More replicas for all that are about as busy as the busiest; then other small changes."""
        most = max((busy.get(group.name, 0.0) for group in placement), default=0.0)
        hot = [group for group in placement if busy.get(group.name, 0.0) >= 0.8 * most]
        for more, threads in ((1, 1.0), (0, 2.0), (1, 0.5)):
            yield self._finish(
                [self._grown(g, more, threads) if g in hot else g for g in placement]
            )

    def _grown(self, group: Group, more: int, factor: float) -> Group:
        replicas = group.replicas + more * max(1, group.replicas // 2)
        threads = min(self._cores, max(1, int(group.threads * factor)))
        return replace(group, replicas=replicas, threads=threads)

    def _finish(self, groups: list[Group]) -> Placement:
        taken, finished = set(self._taken), []
        for group in sorted(groups, key=lambda g: list(self._modules).index(g.modules[0])):
            name = free_name(group.name.replace("/", "-"), taken)
            taken.add(name)
            is_stateful = any(self._modules[module].stateful for module in group.modules)
            finished.append(
                replace(group, name=name, replicas=1 if is_stateful else group.replicas)
            )
        return tuple(finished)


def modules_to_place(graph: Graph, *, replace_workers: bool) -> dict[str, Module]:
    def is_open(module: Module) -> bool:
        leaves = module.leaves()
        if all(leaf.worker != module.worker for leaf in leaves):
            return False
        # Such a kind takes many calls at once in the worker that the planner gives it.
        if any(find_backend(leaf.spec.kind).concurrency > 1 for leaf in leaves):
            return False
        if module.worker is None:
            return True
        worker = graph.workers[module.worker]
        return replace_workers and worker == Worker(worker.replicas, worker.threads)

    return {name: module for name, module in graph.modules.items() if is_open(module)}


def _needs_own_worker(module: Module) -> bool:
    return any(leaf.side_effects or leaf.timeout_s is not None for leaf in module.leaves())
