"""Errors name a clash of ONNX Runtime's builds. `make test-installs` has the real GPU build."""

import sys

import pytest
from support.backends import load
from support.examples import CONFIGS
from support.installs import run
from support.models import add_model

from stagewise import ConfigError

CLASH = "onnxruntime and onnxruntime-gpu are installed together"
CURE = "`pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
LOAD = """
import sys, types, stagewise
sys.modules["onnxruntime"] = types.ModuleType("onnxruntime")  # What an empty folder imports as.
try:
    stagewise.Pipeline(sys.argv[1], mode="serial")
except stagewise.ConfigError as error:
    print(error)
"""


def register(folder, name):
    (info := folder / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")


@pytest.mark.parametrize("name", ["onnxruntime-gpu", "onnxruntime-genai"])
def test_a_missing_provider_is_blamed_on_a_clash_if_there_is_one(tmp_path, monkeypatch, name):
    register(tmp_path, name)
    monkeypatch.syspath_prepend(tmp_path)
    model = add_model(tmp_path / "m.onnx", 1)
    with pytest.raises(ConfigError, match="CUDAExecutionProvider is not available") as caught:
        load("onnx", model, options={"providers": ["CUDAExecutionProvider"]})
    assert (CLASH in str(caught.value) and CURE in str(caught.value)) == name.endswith("gpu")


def test_so_is_a_runtime_that_has_lost_its_files(tmp_path):
    command = [sys.executable, "-c", LOAD, CONFIGS / "quickstart/pipeline.yaml"]
    error = run(*command, cwd=tmp_path)
    assert "cannot import ONNX Runtime" in error and "if another build was uninstalled" in error
    register(tmp_path, "onnxruntime-gpu")
    assert CLASH in run(*command, cwd=tmp_path)
