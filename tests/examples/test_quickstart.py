import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.examples import CONFIGS

import stagewise

FOLDER = CONFIGS / "quickstart"
PIXELS = [[250, 10, 10], [0, 20, 90], [0, 0, 0], [240, 240, 250], [200, 190, 30]]


@pytest.fixture(scope="module", params=["parallel", "serial"])
def pipeline(request):
    with stagewise.Pipeline(FOLDER / "pipeline.yaml", mode=request.param) as pipeline:
        yield pipeline


def test_names_colours(pipeline):
    result = pipeline.infer({"pixels": PIXELS})
    assert list(result["name"]) == ["red", "dark blue", "black", "white", "yellow"]
    assert list(result["probabilities"].argmax(axis=1)) == [0, 2, 6, 6, 3]
    np.testing.assert_allclose(result["probabilities"].sum(axis=1), 1, rtol=1e-6)


def test_the_second_input_moves_the_line_between_dark_and_bright(pipeline):
    result = pipeline.infer({"pixels": PIXELS, "dark_below": 0.9})
    assert list(result["name"]) == ["red", "dark blue", "black", "white", "dark yellow"]


def test_no_pixels_give_no_names(pipeline):
    result = pipeline.infer({"pixels": np.empty((0, 3), np.uint8)})
    assert result["name"].shape == (0,)
    assert result["probabilities"].shape == (0, 7)


def test_the_model_is_the_one_that_its_script_writes(tmp_path):
    for name in ("make_model.py", "stages.py"):
        shutil.copy(FOLDER / name, tmp_path)
    subprocess.run([sys.executable, tmp_path / "make_model.py"], check=True)
    assert onnx.load(tmp_path / "palette.onnx") == onnx.load(FOLDER / "palette.onnx")
