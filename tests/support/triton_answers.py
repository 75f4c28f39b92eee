"""Asks Triton, and an imported pipeline, in a way that makes their answers comparable.

An answer is the name of a failure's gRPC status, or each output's dtype, shape and values.
"""

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import stagewise
from stagewise.cli import main
from stagewise.executor.rpc.status import status_of


def answer(**outputs):
    return {name: (a.dtype.name, a.shape, a.tolist()) for name, a in outputs.items()}


def imported(repository, model, folder, *flags):
    command = ["import", "triton", str(repository), "--model", model, "-o", str(folder), *flags]
    assert main(command) == 0
    return stagewise.Pipeline(folder / "pipeline.yaml", mode="serial")


def ask_pipeline(pipeline, request):
    try:
        return answer(**pipeline.infer(request))
    except stagewise.StagewiseError as error:
        return status_of(error).code.name


def ask_server(address, model, request):
    """None if the reply is malformed, which Triton's is when it reshapes a result that strays."""
    inputs = [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in request.items()
    ]
    try:
        with InferenceServerClient(address) as client:
            reply = client.infer(model, inputs, client_timeout=60)
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")
    try:
        return answer(**{o.name: reply.as_numpy(o.name) for o in reply.get_response().outputs})
    except ValueError:
        return None


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
