"""A Ray Compiled Graph with an actor for each step, and a graph for each instance."""

import itertools
from typing import Any

import ray
from ray.dag import InputNode

from .ray_cluster import start_ray
from .steps import Tensors, only, steps_of
from .turns import take_turns
from .workload import assignment


@ray.remote(num_cpus=0)
class Stage:
    def __init__(self, index: int) -> None:
        self._function = steps_of(*assignment())[index].build()

    def run(self, tensors: Tensors) -> Tensors:
        return self._function([tensors])[0]


def compile_chain(length: int, concurrency: int, request_bytes: int) -> Any:
    with InputNode() as node:
        for index in range(length):
            node = Stage.remote(index).run.bind(node)
    return node.experimental_compile(
        _max_inflight_executions=concurrency,
        _buffer_size_bytes=request_bytes + (1 << 20),
        _submit_timeout=60,
    )


def main() -> None:
    workload, setup = assignment()
    start_ray()
    length, size = len(steps_of(workload, setup)), workload.requests()[0].nbytes
    graphs = itertools.cycle(
        [compile_chain(length, workload.concurrency, size) for _ in range(setup.instances)]
    )
    take_turns(
        workload,
        lambda request: next(graphs).execute({workload.input: request}),
        lambda reference: only(ray.get(reference, timeout=60)),
    )


if __name__ == "__main__":
    main()
