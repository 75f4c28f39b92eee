"""A LitServe server. It has no pipelines, so each worker runs all the steps."""

import sys
from typing import Annotated, Any

from fastapi import Body, Response
from litserve import LitAPI, LitServer

from .steps import Tensors, from_body, only, steps_of
from .workload import assignment


class Steps(LitAPI):
    def setup(self, device: str) -> None:
        self._workload, setup = assignment()
        self._functions = [step.build() for step in steps_of(self._workload, setup)]

    def decode_request(self, request: Annotated[bytes, Body()]) -> Tensors:
        return from_body(self._workload, request)

    def predict(self, given: Any) -> Any:
        requests = given if self.max_batch_size > 1 else [given]
        for function in self._functions:
            requests = function(requests)
        return requests if self.max_batch_size > 1 else requests[0]

    def encode_response(self, output: Tensors) -> Response:
        return Response(only(output).tobytes())


if __name__ == "__main__":
    _, setup = assignment()
    api = Steps(setup.batch, 0.001 if setup.batch > 1 else 0, api_path="/inference")
    server = LitServer(api, "cpu", 1, setup.instances, fast_queue=setup.direct)
    server.run("127.0.0.1", int(sys.argv[1]), log_level="error", generate_client_file=False)
