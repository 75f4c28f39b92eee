"""An imported ensemble answers as the real Triton does."""

import numpy as np
import pytest
from support.ensemble import REQUESTS, build_repository
from support.triton import serve_triton, triton_environment
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

import stagewise
from stagewise.cli import main

pytestmark = pytest.mark.real_triton


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    triton_environment()
    folder = tmp_path_factory.mktemp("triton")
    with serve_triton(build_repository(folder / "models", onnx=False), folder) as address:
        yield address


def ask(address, request):
    inputs = []
    for name, array in request.items():
        inputs.append(InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with InferenceServerClient(address) as client:
        reply = client.infer("score", inputs)
    return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}


@pytest.mark.parametrize(
    ("onnx", "python"), [(False, "adapt"), (True, "adapt"), (True, "remote"), (False, "remote")]
)
def test_answers_equal_tritons(triton, tmp_path, monkeypatch, onnx, python):
    repository = build_repository(tmp_path / "models", onnx=onnx)
    command = ["import", "triton", str(repository), "--model", "score", "--python", python]
    assert main([*command, "-o", str(tmp_path / "out")]) == 0
    monkeypatch.setenv("TRITON_ADDRESS", triton)
    with stagewise.Pipeline(tmp_path / "out/pipeline.yaml") as pipeline:
        for request in REQUESTS:
            expected, found = ask(triton, request), pipeline.infer(request)
            assert found.keys() == expected.keys() == {"TOTAL", "COUNTS", "ECHO"}
            for name in expected:
                np.testing.assert_array_equal(found[name], expected[name], strict=True)
