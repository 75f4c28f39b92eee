"""What `import` wrote in version 0.1 still runs. Never regenerate `frozen/`: add beside it."""

from pathlib import Path

import stagewise

FROZEN = Path(__file__).parent / "frozen"


def test_a_triton_import_from_version_0_1():
    with stagewise.Pipeline(FROZEN / "triton/out/pipeline.yaml", mode="serial") as pipeline:
        outputs = pipeline.infer({"TEXT": [[b"a cat"]], "BONUS": [[1]]})
    assert outputs["TOTAL"].tolist() == [[855]]
    assert outputs["ECHO"].tolist() == [[b"a cat", b"a cat"]]


def test_a_tvm_import_from_version_0_1():
    with stagewise.Pipeline(FROZEN / "tvm/out/pipeline.yaml", mode="serial") as pipeline:
        assert pipeline.infer({"data_a": [1, 2], "data_b": [2, 3]})["0"].tolist() == [16, 12]
