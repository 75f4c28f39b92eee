"""Generated ensembles get the same answers from the real Triton and from their imports."""

import os
from collections import Counter

import pytest
from support import triton_generated, triton_known
from support.triton import serve_triton, triton_environment
from support.triton_answers import ask_pipeline, ask_server, imported
from tritonclient.grpc import InferenceServerClient

from stagewise.cli import main

pytestmark = pytest.mark.real_triton

SEEDS = os.environ.get("STAGEWISE_TEST_SEEDS", "1").split(",")
ENSEMBLES, REQUESTS = 60, 12


def test_the_known_answers_are_tritons(tmp_path):
    triton_environment()
    with serve_triton(triton_known.build_repository(tmp_path / "models"), tmp_path) as address:
        for model, cases in triton_known.ANSWERS.items():
            for request, expected in cases:
                assert ask_server(address, model, request) == expected, (model, request)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_ensembles(tmp_path, seed):
    triton_environment()
    ensembles = triton_generated.build_repository(tmp_path / "theirs", seed, ENSEMBLES, onnx=False)
    triton_generated.build_repository(tmp_path / "ours", seed, ENSEMBLES, onnx=True)
    flags = "--exit-on-error=false", "--strict-readiness=false"
    outcomes, differences = Counter(), []
    with serve_triton(tmp_path / "theirs", tmp_path, *flags) as address:
        for ensemble in ensembles:
            name, folder = ensemble.name, tmp_path / "out" / ensemble.name
            with InferenceServerClient(address) as client:
                is_loaded = client.is_model_ready(name)
            if not is_loaded:
                command = ["import", "triton", str(tmp_path / "ours"), "--model", name]
                assert main([*command, "-o", str(folder)]) == 2, f"Triton refuses {name}"
                continue
            with imported(tmp_path / "ours", name, folder) as pipeline:
                for request in triton_generated.requests_for(ensemble, REQUESTS):
                    expected = ask_server(address, name, request)
                    outcomes["answered" if isinstance(expected, dict) else expected] += 1
                    if (
                        expected is not None
                        and (found := ask_pipeline(pipeline, request)) != expected
                    ):
                        differences.append((name, request, expected, found))
    print(outcomes)
    assert differences == []
    assert outcomes["answered"] > ENSEMBLES * REQUESTS / 3
    assert outcomes["INVALID_ARGUMENT"] > outcomes[None]
