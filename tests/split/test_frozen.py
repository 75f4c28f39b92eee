"""What `split` wrote in version 0.1 still runs. Never regenerate `frozen/`: add beside it."""

from pathlib import Path

import stagewise


def test_a_split_from_version_0_1():
    with stagewise.Pipeline(Path(__file__).parent / "frozen/pipeline.yaml", mode="serial") as split:
        outputs = split.infer({"x": [[1, 2]], "late": [[1, 1]], "flag": True, "unused": [0]})
    # a = x * w * w, and y = (3a + 3a) + late - a.
    assert outputs["y"].tolist() == [[21, 91]]
