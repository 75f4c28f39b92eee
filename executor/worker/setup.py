"""What a replica needs to know in order to start."""

from msgspec import Struct

from ...scheduler.graph import Worker
from ...scheduler.machine.events import Start
from ...scheduler.plan import Plan, Stage
from ...scheduler.values import Value

# Two shared words, in which a process notes the step and the task that it has reached.
PROGRESS_BYTES = 16


class Setup(Struct):
    worker: Worker
    concurrency: int
    # By number.
    stages: dict[int, Stage]
    params: dict[str, dict[str, Value]]

    @classmethod
    def of(cls, plan: Plan, start: Start) -> "Setup":
        numbered = enumerate(plan.root.walk())
        stages = {number: stage for number, stage in numbered if stage.worker == start.worker}
        concurrency = plan.concurrency.get(start.worker, 1)
        return cls(plan.workers[start.worker], concurrency, stages, start.params)


class Launch(Struct):
    """The first message to a replica that is a process."""

    setup: Setup
    sys_path: list[str]
