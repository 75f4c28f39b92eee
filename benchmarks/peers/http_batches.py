"""The floors for a server on embed: bare uvicorn, with no check or limit, and the rewritten model.

Each batch waits until it is as full as the load allows. With `direct`, two processes each serve and
run the steps, and would die with a model. Without it, one serves, and two workers run the steps.
"""

import asyncio
import multiprocessing
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

import uvicorn

from .steps import from_body, only, steps_of
from .workload import assignment

WORKERS = 2
# For the end of a turn, when some callers send no more.
_LONGEST_WAIT_S = 0.005


def build() -> Callable[[list[bytes]], list[bytes]]:
    workload, setup = assignment()
    functions = [step.build() for step in steps_of(workload, setup)]

    def run(bodies: list[bytes]) -> list[bytes]:
        batch = [from_body(workload, body) for body in bodies]
        for function in functions:
            batch = function(batch)
        return [only(outputs).tobytes() for outputs in batch]

    return run


def work(pipe: Connection) -> None:
    run = build()
    while True:
        pipe.send(run(pipe.recv()))


def in_workers() -> Callable[[list[bytes]], Awaitable[list[bytes]]]:
    idle: asyncio.Queue[Connection] = asyncio.Queue()
    for _ in range(WORKERS):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=work, args=(theirs,), daemon=True).start()
        idle.put_nowait(ours)

    async def run(bodies: list[bytes]) -> list[bytes]:
        pipe, loop, done = await idle.get(), asyncio.get_running_loop(), asyncio.Event()
        pipe.send(bodies)
        loop.add_reader(pipe, done.set)
        await done.wait()
        loop.remove_reader(pipe)
        idle.put_nowait(pipe)
        return pipe.recv()

    return run


def in_process() -> Callable[[list[bytes]], Awaitable[list[bytes]]]:
    os.fork()
    steps = build()

    async def run(bodies: list[bytes]) -> list[bytes]:
        return steps(bodies)

    return run


def main() -> None:
    run, shares = (in_process(), 1) if assignment()[1].direct else (in_workers(), WORKERS)
    waiting: dict[asyncio.Future[bytes], bytes] = {}
    batches: set[asyncio.Task[None]] = set()

    async def answer(batch: dict[asyncio.Future[bytes], bytes]) -> None:
        for future, reply in zip(batch, await run(list(batch.values())), strict=True):
            future.set_result(reply)

    def start_batch(member: asyncio.Future[bytes]) -> None:
        if member in waiting:
            batches.add(task := asyncio.create_task(answer(dict(waiting))))
            task.add_done_callback(batches.discard)
            waiting.clear()

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        body, loop = (await receive())["body"], asyncio.get_running_loop()
        waiting[future := loop.create_future()] = body
        if len(waiting) * shares >= len(server.server_state.connections):
            start_batch(future)
        elif len(waiting) == 1:
            loop.call_later(_LONGEST_WAIT_S, start_batch, future)
        reply = await future
        headers = [(b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply})

    off = dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False)
    server = uvicorn.Server(uvicorn.Config(serve, lifespan="off", ws="none", **off))
    server.run([socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port=True)])


if __name__ == "__main__":
    main()
