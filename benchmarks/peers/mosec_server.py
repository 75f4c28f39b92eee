"""A mosec server with a stage for each step. mosec reads its own flags."""

import os
from typing import Any

from mosec import Server, Worker

from .steps import Tensors, from_body, only, steps_of
from .workload import assignment


class Stage(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._workload, setup = assignment()
        step = steps_of(self._workload, setup)[int(os.environ["BENCH_STEP"])]
        self._function, self._batches = step.build(), step.batch > 1

    def deserialize(self, data: bytes) -> Tensors:
        return from_body(self._workload, data)

    def serialize(self, data: Tensors) -> bytes:
        return only(data).tobytes()

    def forward(self, data: Any) -> Any:
        return self._function(data) if self._batches else self._function([data])[0]


def main() -> None:
    server = Server()
    for index, step in enumerate(steps_of(*assignment())):
        server.append_worker(
            Stage,
            num=step.instances,
            max_batch_size=step.batch,
            max_wait_time=1,  # The least that it takes, in milliseconds.
            env=[{"BENCH_STEP": str(index)}] * step.instances,
        )
    server.run()


if __name__ == "__main__":
    main()
