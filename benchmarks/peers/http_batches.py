"""The floor for a server on embed: bare uvicorn in each of two processes, which run the steps too.

They have the model as Stagewise rewrites it, and no worker, check or limit. Each waits until all
of its callers have a request there, which makes the fullest batches that the load allows.
"""

import asyncio
import os
import socket
import sys
from typing import Any

import uvicorn

from .steps import Tensors, from_body, only, steps_of
from .workload import assignment

# For the end of a turn, when some callers send no more.
_LONGEST_WAIT_S = 0.005


def main() -> None:
    os.fork()
    workload, setup = assignment()
    functions = [step.build() for step in steps_of(workload, setup)]
    waiting: dict[asyncio.Future[bytes], Tensors] = {}

    def run_batch(first: "asyncio.Future[bytes]") -> None:
        if first.done():
            return
        batch = list(waiting.values())
        for function in functions:
            batch = function(batch)
        for future, outputs in zip(waiting, batch, strict=True):
            future.set_result(only(outputs).tobytes())
        waiting.clear()

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        request, loop = from_body(workload, (await receive())["body"]), asyncio.get_running_loop()
        waiting[answer := loop.create_future()] = request
        if len(waiting) >= len(server.server_state.connections):
            run_batch(answer)
        elif len(waiting) == 1:
            loop.call_later(_LONGEST_WAIT_S, run_batch, answer)
        reply = await answer
        headers = [(b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply})

    off = dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False)
    server = uvicorn.Server(uvicorn.Config(serve, lifespan="off", ws="none", **off))
    server.run([socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port=True)])


if __name__ == "__main__":
    main()
