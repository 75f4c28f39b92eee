"""The floor for a server that also runs the models: bare uvicorn, in one process, with no checks.

It has no worker, so a model that crashes ends it. As in Stagewise, a client's region is read and
written by descriptor.
"""

import json
import os
import sys
from typing import Any

import numpy as np
import uvicorn

from .steps import from_body, only, steps_of
from .workload import Array, assignment


def main() -> None:
    workload, setup = assignment()
    functions = [step.build() for step in steps_of(workload, setup)]
    regions: list[int] = []

    def run(data: bytes) -> Array:
        batch = [from_body(workload, data)]
        for function in functions:
            batch = function(batch)
        return only(batch[0]).reshape(-1).view(np.uint8)

    def answer(path: str, body: bytes) -> bytes | memoryview:
        if not path.startswith("/v2/"):
            return run(body).data
        call = json.loads(body)
        if path.endswith("/register"):
            regions.append(os.open(f"/dev/shm{call['key']}", os.O_RDWR))
        else:
            source, target = (call[side][0]["parameters"] for side in ("inputs", "outputs"))
            place = source["shared_memory_byte_size"], source["shared_memory_offset"]
            output = run(os.pread(regions[-1], *place))
            os.pwrite(regions[-1], output.data, target["shared_memory_offset"])
        return b"{}"

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        pieces = [(message := await receive()).get("body", b"")]
        while message.get("more_body"):
            pieces.append((message := await receive()).get("body", b""))
        reply = answer(scope["path"], b"".join(pieces))
        headers = [(b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply})

    off = dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False)
    uvicorn.run(serve, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", ws="none", **off)


if __name__ == "__main__":
    main()
