"""A client whose tensors travel in shared memory, by Triton's system shared memory extension."""

import json
from pathlib import Path
from time import perf_counter

import numpy as np
from peers.workload import Workload

from .connections import Connection, Http1
from .load import Client, Timings
from .processes import Family
from .protocols import Script, Wire
from .running import Server

NAME = "bench"


class RegionClient(Client):
    """One region holds every input, written beforehand, and then an output for each caller."""

    def __init__(self, port: int, wire: Wire, workload: Workload) -> None:
        super().__init__(port, wire, Script(workload, wire))
        self._workload, self._answers = workload, workload.answers()
        inputs, callers = workload.requests(), range(workload.concurrency)
        self.file = Path(f"/dev/shm/stagewise-bench-{workload.folder.parent.name}-{port}")
        shape = (len(inputs) + len(callers), *inputs[0].shape)
        self._region = np.asarray(np.memmap(self.file, np.float32, "w+", shape=shape))
        self._region[: len(inputs)] = inputs
        self._outputs = self._region[len(inputs) :]
        self._requests = [
            [self._request(index, len(inputs) + caller) for index in range(len(inputs))]
            for caller in callers
        ]
        self._is_registered = False

    def _request(self, source: int, target: int) -> bytes:
        row = self._region[0]

        def place(slot: int) -> dict[str, object]:
            return {
                "shared_memory_region": NAME,
                "shared_memory_offset": slot * row.nbytes,
                "shared_memory_byte_size": row.nbytes,
            }

        given = {"name": self._workload.input, "datatype": "FP32", "shape": row.shape}
        call = {
            "inputs": [given | {"parameters": place(source)}],
            "outputs": [{"name": self._workload.output, "parameters": place(target)}],
        }
        return Http1.wrap(json.dumps(call).encode(), self._wire.path)

    async def closed_loop(self, concurrency: int, seconds: float, *, apart: bool) -> Timings:
        if not self._is_registered:
            region = {"key": f"/{self.file.name}", "offset": 0, "byte_size": self._region.nbytes}
            path = f"/v2/systemsharedmemory/region/{NAME}/register"
            connection = await Http1.open(self._port, path)
            try:
                await connection.call(Http1.wrap(json.dumps(region).encode(), path))
            finally:
                await connection.close()
            self._is_registered = True
        return await super().closed_loop(concurrency, seconds, apart=apart)

    async def _round(self, connection: Connection, caller: int) -> list[float]:
        index, output = next(self._numbers) % len(self._answers), self._outputs[caller]
        # So that an earlier answer cannot pass for this one.
        output[..., ::1024] = np.nan
        began = perf_counter()
        await connection.call(self._requests[caller][index])
        latency = perf_counter() - began
        self._workload.check(output, self._answers[index])
        return [latency]


class RegionServer(Server):
    def __init__(self, family: Family, client: RegionClient) -> None:
        super().__init__(family, client)
        self._file = client.file

    def stop(self) -> None:
        super().stop()
        self._file.unlink(missing_ok=True)
