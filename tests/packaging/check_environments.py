"""Environments other than the pinned one. Too slow for `make test`: run `make test-installs`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.examples import CONFIGS, ROOT, PlainEncoder
from support.installs import copy_checkout, run

pytestmark = pytest.mark.timeout(1200)

UV = Path(sys.executable).with_name("uv")
NEWEST_PYTHON = "3.14"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
UNUSED_TOOLS = ("grpcio-tools", "mypy", "piper", "playwright", "ray", "ruff", "types-", "uv")
AT_LOWER_BOUNDS = """
    backends behaviour/test_tensors.py cli/test_values.py config/test_schema.py config/test_yaml.py
    examples/test_embed.py inference/test_tritonclient.py monitoring/test_http.py
    examples/test_rerank.py generate/test_batching.py generate/test_text.py server/test_apis.py
    monitoring/test_traces.py server/test_protocol.py server/test_proxy.py split
"""
ON_NEWEST_PYTHON = """
    backends/test_imports.py backends/test_python_backend.py behaviour/test_api.py
    behaviour/test_tensors.py examples/test_quickstart.py runtime server/test_client.py
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


class User:
    """Has a clone, and a new virtual environment that is activated."""

    def __init__(self, folder):
        self.clone = copy_checkout(folder / "clone")
        venv.create(folder / "venv", symlinks=True, with_pip=True)
        # Only the ports differ from the README, since other programs may have the usual ones.
        self.env = {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}", "STAGEWISE_PORT": "0"}

    def shell(self, text):
        return run("bash", "-ec", text, cwd=self.clone, env=self.env)

    def python(self, text):
        return run("python", "-c", text, cwd=self.clone, env=self.env)

    def embed(self, serve, curl, script):
        """What `curl` and each of the script's calls give, while the command `serve` runs."""
        serve = serve.replace("--rest-port 8000", "--rest-port 0")
        options = {"cwd": self.clone, "env": os.environ | self.env, "stdout": subprocess.PIPE}
        with subprocess.Popen(["bash", "-c", f"exec {serve}"], text=True, **options) as server:
            try:
                address = server.stdout.readline().removeprefix("serving HTTP on ").strip()
                target = server.stdout.readline().removeprefix("listening on ").strip()
                script = re.sub(r"(\S+\.infer\(.*)", r"print(*\1.ravel())", script)
                printed = self.python(script.replace("127.0.0.1:50051", target))
                reply = self.shell(curl.replace("127.0.0.1:8000", address))
            finally:
                server.terminate()
        return np.vstack(
            [json.loads(reply)["outputs"]["embedding"], np.loadtxt(printed.splitlines())]
        )


def test_a_new_user_follows_the_readme_then_adds_transformers_and_the_gpu_build(tmp_path):
    user = User(tmp_path)
    (commands,) = [block for block in blocks("README.md", "sh") if "pip install" in block]
    *setup, serve = commands.splitlines()
    (curl,) = [block for block in blocks("README.md", "sh") if block.startswith("curl")]
    script, expected = blocks("README.md", "python")[0], PlainEncoder()(["a cat"] * 3)
    user.shell("\n".join(setup))
    np.testing.assert_allclose(user.embed(serve, curl, script), expected, atol=1e-4)

    user.shell("pip install --no-compile transformers && pip check")
    np.testing.assert_allclose(user.embed(serve, curl, script), expected, atol=1e-4)

    (swap,) = [block for block in blocks("docs/deployment.md", "sh") if "pip uninstall" in block]
    user.shell(swap)
    providers = user.python("import onnxruntime; print(onnxruntime.get_available_providers())")
    assert "CUDAExecutionProvider" in providers
    np.testing.assert_allclose(user.embed(serve, curl, script), expected, atol=1e-4)

    # What an upgrade of Stagewise would do.
    user.shell("pip install --no-compile onnxruntime")
    config = user.clone / "configs/quickstart/pipeline.yaml"
    on_gpu = "onnx: palette.onnx\n    options: {providers: [CUDAExecutionProvider]}"
    config.write_text(config.read_text().replace("onnx: palette.onnx", on_gpu))
    error = user.shell(f"! stagewise run {config} -i 'pixels=[[1, 2, 3]]' 2>&1")
    assert "onnxruntime and onnxruntime-gpu are installed together" in error


def install_and_test(python, requirements, tests, folder):
    clone = copy_checkout(folder / "clone")
    tools = [tool for tool in EXTRAS["dev"] if not tool.startswith(UNUSED_TOOLS)]
    # uv takes seconds where pip takes a minute.
    run(UV, "pip", "install", "--python", python, *requirements, *tools, cwd=clone)
    options = ["-q", "--tb=short", "--durations=8", f"--basetemp={folder}/tmp"]
    print(run(python, "-m", "pytest", *options, *tests.split(), cwd=clone / "tests"))


def test_the_lower_bounds_are_true(tmp_path):
    bounds = PROJECT["dependencies"] + EXTRAS["audio"] + EXTRAS["examples"] + EXTRAS["otel"]
    bounds += EXTRAS["generate"]
    assert all(">=" in bound for bound in bounds)
    # `make test` covers Ray.
    assert EXTRAS["ray"][0].replace(">=", "==") in (ROOT / "constraints.txt").read_text()
    pins = [bound.replace(">=", "==") for bound in bounds]
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    install_and_test(python, [".", "cohere", *pins], AT_LOWER_BOUNDS, tmp_path)

    # Only this example uses OpenCV, and its models crash older runtimes if cached packed.
    env = {"OCR_MODELS": Path(find_spec("rapidocr").origin).with_name("models")}
    read = ["-m", "stagewise", "run", "pipeline.yaml", "--json", "-i", "image=@sample.png"]
    lowest, pinned = (
        json.loads(run(each, *read, cwd=CONFIGS / "ocr", env=env))["text"]
        for each in (python, sys.executable)
    )
    assert lowest == pinned != []


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_the_newest_python_from_conda_forge(tmp_path):
    create = ["create", "--yes", "--prefix", tmp_path / "conda", f"python={NEWEST_PYTHON}"]
    run("micromamba", *create, "--override-channels", "--channel=conda-forge", cwd=tmp_path)
    python = tmp_path / "conda/bin/python"
    install_and_test(python, [".[examples]"], ON_NEWEST_PYTHON, tmp_path)
