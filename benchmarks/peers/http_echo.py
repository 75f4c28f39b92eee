"""The floor for a server on uvicorn: it returns each body unparsed, after one trip to a worker."""

import asyncio
import socket
from typing import Any

import uvicorn

from .grpc_echo import Worker, run_with_worker


async def serve(port: int, channel: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    transport, worker = await loop.create_unix_connection(Worker, sock=channel)

    async def echo(scope: Any, receive: Any, send: Any) -> None:
        pieces = [(message := await receive()).get("body", b"")]
        while message.get("more_body"):
            pieces.append((message := await receive()).get("body", b""))
        body = b"".join(pieces)
        worker.waiting.append(trip := loop.create_future())
        transport.write(b".")
        await trip
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    off = dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False)
    config = uvicorn.Config(echo, "127.0.0.1", port, lifespan="off", ws="none", **off)
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    run_with_worker(serve)
