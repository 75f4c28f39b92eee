"""Fuses adjacent steps of a stage into one step, if their kind can fuse."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from ..graph import Module
from ..plan import Block, Plan, Stage, Step
from .ancestry import producers_of
from .merge import own_rule

# Takes modules and the outputs that others read. Returns the fused module, or why there is none.
Fuser = Callable[[Sequence[Module], Sequence[str]], Module | str]


def fuse_models(plan: Plan, fuser: Fuser) -> Plan:
    reasons: list[str] = []
    root = plan.root.rewrite(lambda block: _Fusion(block, plan, fuser, reasons).rewritten())
    return replace(plan, root=root).noting(*dict.fromkeys(reasons))


class _Fusion:
    def __init__(self, block: Block, plan: Plan, fuser: Fuser, reasons: list[str]) -> None:
        self._block = block
        self._workers = plan.workers
        self._fuser = fuser
        self._reasons = reasons
        modules = [step.module for stage in block.stages for step in stage.steps]
        self._readers = Counter(source for module in modules for source in module.reads)
        self._readers.update(source for binding in block.outputs.values() for source in binding)
        # For each source, the modules that run to make it, as a bit mask.
        self._needs: dict[str, int] = {}
        self._bits = {module.name: 1 << position for position, module in enumerate(modules)}
        for module in modules:
            mask = self._bits[module.name] | self._needed_by(module)
            self._needs |= dict.fromkeys(module.writes, mask)

    def rewritten(self) -> Block:
        self._reasons += _across_stages(self._block)
        stages = (replace(s, steps=tuple(self._steps_of(s))) for s in self._block.stages)
        return replace(self._block, stages=tuple(stages))

    def _steps_of(self, stage: Stage) -> Iterator[Step]:
        for can_fuse, steps in groupby(stage.steps, lambda step: step.can_fuse):
            run = list(steps)
            yield from self._fuse(run) if can_fuse else run

    def _fuse(self, run: list[Step]) -> list[Step]:
        """Fuses all the steps if possible; otherwise splits them at the pairs that cannot fuse."""
        if len(run) < 2:
            return run
        whole = self._try(run)
        if isinstance(whole, Step):
            names = ", ".join(map(repr, whole.parts))
            self._reasons.append(f"{names} are fused into one ONNX graph and one ONNX session")
            return [whole]
        pairs = [whole] if len(run) == 2 else [self._try(pair) for pair in pairwise(run)]
        obstacles = {cut: pair for cut, pair in enumerate(pairs, 1) if isinstance(pair, str)}
        obstacles = obstacles or {len(run) // 2: whole}
        for cut, obstacle in obstacles.items():
            self._reasons.append(_not_fused(run[cut - 1].module, run[cut].module, obstacle))
        pieces = pairwise([0, *obstacles, len(run)])
        return [step for start, end in pieces for step in self._fuse(run[start:end])]

    def _try(self, run: Sequence[Step]) -> Step | str:
        modules, head = [step.module for step in run], run[0]
        if any(module.device != head.module.device for module in modules):
            return "they are on different devices"
        inside = Counter(source for module in modules for source in module.reads)
        outputs = [s for module in modules for s in module.writes if self._readers[s] > inside[s]]
        if obstacle := self._needless_work(modules, outputs):
            return obstacle
        # The stage's condition is checked before its task is sent, whatever its first step is.
        first = replace(head.module, when=None)
        if first.device is None and first.worker in self._workers:
            first = replace(first, device=self._workers[first.worker].device)
        fused = self._fuser([first, *modules[1:]], outputs)
        if isinstance(fused, str):
            return fused
        return Step(
            replace(fused, when=head.module.when, traits=first.traits, device=head.module.device),
            {source: source for source in outputs},
            tuple(module.name for module in modules),
        )

    def _needless_work(self, modules: list[Module], outputs: list[str]) -> str | None:
        """A fused step waits for all its inputs, even in a request that picks a few outputs."""
        if len(self._block.outputs) < 2:
            return None
        own = sum(self._bits[module.name] for module in modules)
        for module in modules:
            before = self._needed_by(module) & ~own
            for source in outputs:
                if before & ~self._needs[source]:
                    return f"a request for {source!r} alone would run what feeds {module.name!r}"
        return None

    def _needed_by(self, module: Module) -> int:
        mask = 0
        for source in module.reads:
            mask |= self._needs.get(source, 0)
        return mask


def _across_stages(block: Block) -> Iterator[str]:
    """Why a model is not fused with one in another stage that it reads from."""
    positions = producers_of(block)
    steps = [step for stage in block.stages for step in stage.steps if step.can_fuse]
    models = {source: step.module for step in steps for source in step.outputs.values()}
    for stage in block.stages:
        for step in stage.steps:
            for source in step.module.reads if step.can_fuse else ():
                if source in models and (other := block.stages[positions[source]]) is not stage:
                    obstacle = why_apart(other, stage, step.module)
                    yield _not_fused(models[source], step.module, obstacle)


def why_apart(first: Stage, second: Stage, reader: Module) -> str:
    if first.worker != second.worker:
        return "they are in different workers"
    for module in (first.head, reader):
        if key := own_rule(module):
            return f"module {module.name!r} has `{key}`, which applies to it alone"
    if reader.when:
        return f"module {reader.name!r} has `when`, which applies to it alone"
    return "as one task they would hold up a parallel branch, or one may be skipped alone"


def _not_fused(first: Module, second: Module, obstacle: str) -> str:
    return f"{first.name!r} and {second.name!r} are not fused: {obstacle}"
