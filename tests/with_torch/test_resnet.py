"""ResNet-18, with its published weights, on each runtime, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import stagewise
from stagewise.backends import check_kind

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        import resnet_kinds
    resnet_kinds.build(folder := tmp_path_factory.mktemp("resnet"))
    return folder


@pytest.fixture(scope="module")
def examples(folder):
    rng, session = np.random.default_rng(0), onnxruntime.InferenceSession(folder / "resnet.onnx")
    # Squares of colour, since noise of any seed gets much the same answer.
    images = rng.normal(size=(2, 1, 3, 7, 7)).repeat(32, 3).repeat(32, 4).astype(np.float32)
    logits = [session.run(None, {"image": image})[0] for image in images]
    assert np.abs(logits[0] - logits[1]).max() > 1
    return [({"image": x}, {"logits": y}) for x, y in zip(images, logits, strict=True)]


@pytest.mark.parametrize("name", ["torch", "torchscript", "openvino"])
def test_the_kind_conforms_in_batches(folder, examples, name):
    path = folder / f"{name}.yaml"
    batch = "  classify:\n    batch: {max_size: 4, max_wait_ms: 50}\n"
    path.write_text(path.read_text().replace("  classify:\n", batch))
    check_kind(path, examples, tolerance=1e-3)


def test_tvm_gives_the_same(folder, examples):
    """Untuned, a call is too slow for the whole suite, which test_tvm_kind.py runs."""
    with stagewise.Pipeline(folder / "tvm.yaml", mode="serial") as pipeline:
        for inputs, outputs in examples:
            np.testing.assert_allclose(
                pipeline.infer(inputs)["logits"], outputs["logits"], atol=1e-3
            )
