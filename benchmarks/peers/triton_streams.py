"""The streams and sessions workloads as models of Triton's Python backend."""

from typing import Any

import triton_python_backend_utils as pb_utils

from .stream_steps import ELEMENTS, accumulate, count, double
from .workload import Array


def input_of(request: Any) -> Array:
    return request.inputs()[0].as_numpy()


def response_of(y: Array) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])


class Count:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            for number, y in enumerate(count(input_of(request)), 1):
                # With the last element, which saves a message.
                flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if number == ELEMENTS else 0
                sender.send(response_of(y), flags)


class Double:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [response_of(double(input_of(request))) for request in requests]


class Accumulate:
    """The state stays in this process: the cheapest way, though a death would lose it."""

    def initialize(self, args: dict[str, str]) -> None:
        self._totals: dict[int, Array] = {}

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        # The direct strategy fills a batch's empty slots with requests of no sequence.
        session = request.correlation_id()
        result = accumulate(input_of(request), self._totals.pop(session, 0))
        if session and not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self._totals[session] = result["so_far"]
        return response_of(result["y"])
