"""What a replica needs to know in order to start."""

from msgspec import Struct

from ...scheduler.graph import Worker
from ...scheduler.machine.events import Start
from ...scheduler.machine.messages import ParamUpdate, RunTask
from ...scheduler.plan import Plan, Stage
from ..system.logs import LogSettings, log_settings


class Setup(Struct):
    """The first message to a replica."""

    worker: Worker
    concurrency: int
    # By number.
    stages: dict[int, Stage]
    params: dict[str, list[ParamUpdate]]
    log: LogSettings

    def is_concurrent(self, order: object) -> bool:
        """If not, the order is obeyed on the thread that loaded the modules."""
        return isinstance(order, RunTask) and self.stages[order.stage].head.calls_at_once > 1

    @classmethod
    def of(cls, plan: Plan, start: Start) -> "Setup":
        numbered = enumerate(plan.root.walk())
        stages = {number: stage for number, stage in numbered if stage.worker == start.worker}
        concurrency = plan.concurrency.get(start.worker, 1)
        return cls(plan.workers[start.worker], concurrency, stages, start.params, log_settings())
