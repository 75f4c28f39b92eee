"""The floor for a Python gRPC server: it returns each request unparsed, after one trip to a worker.

The trip carries one byte, as if the tensor were already in shared memory.
"""

import asyncio
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import grpc
import uvloop


class Worker(asyncio.Protocol):
    def __init__(self) -> None:
        self.waiting: deque[asyncio.Future[None]] = deque()

    def data_received(self, data: bytes) -> None:
        for _ in data:
            if not (trip := self.waiting.popleft()).cancelled():
                trip.set_result(None)


async def serve(port: int, channel: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    transport, worker = await loop.create_unix_connection(Worker, sock=channel)

    async def echo(request: bytes, context: object) -> bytes:
        worker.waiting.append(trip := loop.create_future())
        transport.write(b".")
        await trip
        return request

    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(echo)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


def run_with_worker(serve: Callable[[int, socket.socket], Coroutine[Any, Any, None]]) -> None:
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        uvloop.run(serve(int(sys.argv[1]), ours))
    else:
        ours.close()
        while data := theirs.recv(4096):
            theirs.sendall(data)


if __name__ == "__main__":
    run_with_worker(serve)
