"""Ray Serve with a deployment for each step. The first also takes the HTTP request."""

import signal
import sys
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from .ray_cluster import start_ray
from .steps import Tensors, from_body, only, steps_of
from .workload import assignment


class Stage:
    def __init__(self, index: int) -> None:
        self._workload, setup = assignment()
        step = steps_of(self._workload, setup)[index]
        self._function, self._batches = step.build(), step.batch > 1
        self._run_batch.set_max_batch_size(step.batch)

    @serve.batch(batch_wait_timeout_s=0)
    async def _run_batch(self, requests: list[Tensors]) -> list[Tensors]:
        return self._function(requests)

    async def run(self, tensors: Tensors) -> Tensors:
        return await self._run_batch(tensors) if self._batches else self._function([tensors])[0]


class Ingress(Stage):
    def __init__(self, later: list[Any]) -> None:
        super().__init__(0)
        self._later, self._by_reference = later, assignment()[1].by_reference

    async def __call__(self, request: Request) -> Response:
        tensors = await self.run(from_body(self._workload, await request.body()))
        for stage in self._later:
            response = stage.run.remote(tensors)
            is_passed_on = self._by_reference and stage is not self._later[-1]
            tensors = response if is_passed_on else await response
        return Response(only(tensors).tobytes())


def deploy(target: type, index: int, replicas: int) -> Any:
    return serve.deployment(
        name=f"step{index}",
        num_replicas=replicas,
        max_ongoing_requests=64,
        ray_actor_options={"num_cpus": 0},
        # The harness pauses Ray between its turns.
        health_check_timeout_s=3600,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )(target)


def main() -> None:
    steps = steps_of(*assignment())
    start_ray()
    serve.start(
        http_options={"host": "127.0.0.1", "port": int(sys.argv[1])},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    later = [deploy(Stage, at, step.instances).bind(at) for at, step in enumerate(steps) if at]
    serve.run(deploy(Ingress, 0, 1).bind(later))
    signal.pause()


if __name__ == "__main__":
    main()
