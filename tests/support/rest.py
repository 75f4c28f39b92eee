"""Pipelines for the REST port, and HTTP by hand for what a stock client will not send."""

import json
import shutil
import socket
from urllib.parse import urlsplit

from . import stream_stages
from .servers import write_pipeline

PORTS = {
    "half": "{dtype: float16, shape: [2, n]",
    "real": "{dtype: float32, shape: [m]",
    "whole": "{dtype: int64, shape: []",
    "pixels": "{dtype: uint8, shape: [p]",
    "flag": "{dtype: bool, shape: []",
    "text": "{dtype: string, shape: [t]",
    "file": "{dtype: bytes, shape: []",
    "doc": "{dtype: json",
    "rows": "{dtype: int8, shape: [r], sequence: true",
    "free": "{shape: null",
}


def write_mirror(folder):
    """`mirror` gives back each of PORTS. Its one module, on `whole`, cannot fail."""
    inputs = ", ".join(f"{name}: {port}, optional: true}}" for name, port in PORTS.items())
    outputs = ", ".join(f"{name}: inputs.{name}" for name in PORTS if name != "whole")
    text = f"""
        mode: serial
        inputs: {{{inputs.replace("shape: null, ", "")}}}
        modules:
          echo: {{python: stages.py:echo, inputs: {{x: inputs.whole}}, outputs: [y]}}
        outputs: {{whole: echo.y, {outputs}}}
    """
    return write_pipeline(folder, "mirror", text)


def write_count(folder, name, **args):
    """Streams 0, 1, ... up to x, or for ever if x is -1. It notes its work in `folder / name`."""
    shutil.copy(stream_stages.__file__, folder / "streaming.py")
    (folder / name).mkdir()
    text = f"""
        mode: serial
        modules:
          count:
            python: streaming.py:count
            args: {json.dumps({"folder": str(folder / name), **args})}
            inputs: {{x: inputs.x}}
            outputs: [y]
        outputs: {{y: count.y}}
    """
    return write_pipeline(folder, name, text)


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.rest_url).port), 60)
    connection.sendall(data)
    return connection


def head(name, length, *headers):
    lines = [f"POST /pipelines/{name} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode()


def post_bytes(name, inputs, *headers):
    body = json.dumps({"inputs": inputs}).encode()
    return head(name, len(body), *headers) + body


def read_to_end(connection):
    received = b""
    try:
        while data := connection.recv(1 << 20):
            received += data
    except ConnectionResetError:
        pass
    return received


def events(text):
    """Each server-sent event's type and data."""
    blocks = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")]
    fields = [dict(line.split(": ", 1) for line in lines) for lines in blocks]
    return [(field.get("event"), json.loads(field["data"])) for field in fields]
