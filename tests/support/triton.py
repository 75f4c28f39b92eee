"""Triton model repositories, and the real server where one is installed."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent, indent

import pytest

from .triton_command import triton_command

VARIABLE = "STAGEWISE_TEST_TRITON"


def write_model(repository, name, config, files=None):
    """`files` maps paths in the model's folder to their text."""
    folder = Path(repository) / name
    for path, text in {"config.pbtxt": config, **(files or {})}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(dedent(text))
    if not files:
        (folder / "1").mkdir(exist_ok=True)
    return folder


def python_model(body, methods=""):
    """A model.py. `body` gets an input with `read(NAME)`, and returns a dict of outputs."""
    return f"""\
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
{indent(dedent(methods), " " * 4)}
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        def read(name):
            tensor = pb_utils.get_input_tensor_by_name(request, name)
            return None if tensor is None else tensor.as_numpy()

        try:
            outputs = self.compute(read, request)
        except ValueError as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])

    def compute(self, read, request):
{indent(dedent(body), " " * 8)}
"""


def step(model, inputs, outputs, version=-1):
    maps = [
        f'{side}_map {{ key: "{port}" value: "{tensor}" }}'
        for side, ports in (("input", inputs), ("output", outputs))
        for port, tensor in ports.items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def schedule(*steps):
    return '\nplatform: "ensemble"\nensemble_scheduling {\n' + "\n".join(steps) + "\n}\n"


def triton_environment():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"run by `make test-triton`, which sets {VARIABLE}")
    return Path(os.environ[VARIABLE])


@contextmanager
def serve_triton(repository, scratch, *flags):
    """Yields the gRPC address of a real Triton, which has only the Python backend."""
    from tritonclient.grpc import InferenceServerClient
    from tritonclient.utils import InferenceServerException

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, variables = triton_command(triton_environment(), repository, scratch, port)
    log = scratch / "triton.log"
    with log.open("w") as stream:
        server = subprocess.Popen([*command, *flags], env=variables, stdout=stream, stderr=stream)
    try:
        while True:
            assert server.poll() is None, log.read_text()[-4000:]
            try:
                with InferenceServerClient(f"127.0.0.1:{port}") as client:
                    if client.is_server_ready():
                        break
            except InferenceServerException:
                pass
            time.sleep(0.2)
        yield f"127.0.0.1:{port}"
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def write_double(repository):
    """A model for `remote` modules to call."""
    config = """
        backend: "python"
        max_batch_size: 8
        input [{name: "x" data_type: TYPE_FP32 dims: [4]},
               {name: "note" data_type: TYPE_STRING dims: [1] optional: true}]
        output [{name: "y" data_type: TYPE_FP32 dims: [4]},
                {name: "said" data_type: TYPE_STRING dims: [1]}]
        instance_group [{kind: KIND_CPU}]
    """
    body = """
        x, note = read("x"), read("note")
        if (x < 0).any():
            raise ValueError("negative")
        return {"y": 2 * x, "said": np.full((len(x), 1), b"-", object) if note is None else note}
    """
    write_model(repository, "double", config, {"1/model.py": python_model(body)})
