"""Infinity, a server made for embeddings, on its ONNX Runtime engine and the same model file."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
from peers.setups import Setup
from peers.workload import Array, Workload

from .connections import Http1
from .protocols import Wire

VARIABLES = {
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Json(Http1):
    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        kind = b"\r\nContent-Type: application/json\r\n"
        return Http1.wrap(message, path).replace(b"\r\n", kind, 1)


def encode(workload: Workload, request: Array) -> bytes:
    return json.dumps({"input": request.tolist(), "encoding_format": "base64"}).encode()


def decode(reply: bytes) -> Array:
    rows = (base64.b64decode(each["embedding"]) for each in json.loads(reply)["data"])
    return np.array([np.frombuffer(row, np.float32) for row in rows])


WIRE = Wire(Json, "/embeddings", encode, decode)


def command(
    python: Path, workload: Workload, setup: Setup, folder: Path, port: int
) -> list[object]:
    """Also fills `folder` with the model's files. Infinity finds them only if it runs there."""
    folder.mkdir()
    for path in workload.files.values():
        shutil.copy(path, folder)
    return [
        *("env", "--chdir", folder, python.with_name("infinity_emb"), "v2", "--model-id", "."),
        *("--served-model-name", "embed", "--engine", "optimum", "--device", "cpu"),
        *("--pooling-method", "mean", "--batch-size", setup.batch, "--no-model-warmup"),
        *("--host", "127.0.0.1", "--port", port, "--log-level", "error"),
        *(["--onnx-disable-optimize"] if setup.direct else []),
    ]
